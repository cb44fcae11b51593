"""Ridge regression of one direction's correction, with its terms selected by leave-one-patient-out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

from recontrast.evaluation.calibration.samples import VoxelSamples
from recontrast.evaluation.score_table import ScoreDirection
from recontrast.metrics.image import INTERVAL_90_FACTOR
from recontrast.models.calibration import TERMS, DirectionCorrection, Ranges, Term, build_features
from recontrast.volume import FloatArray

MIN_PATIENT_COUNT = 2

_RANGE_PERCENTILES = (0.5, 99.5)
_RIDGE_PENALTY = 0.01  # relative to each feature's mean square
_MIN_GAIN_DB = 0.02  # per term
_CONFIDENCE_LEVEL = 0.9
_MAX_CONTRAST_LOSS = 0.1  # least squares can raise the PSNR by flattening the lesions
_NOMINAL_COVERAGE = 0.9
_STORED_DECIMALS = 6

Float64Array = NDArray[np.float64]


class _UncertaintyFit(NamedTuple):
    scale: float = 1.0
    coverage_before: float | None = None
    coverage_after: float | None = None


@dataclass(frozen=True)
class _Patient:
    """One patient's exams, their feature matrices, and the normal equations averaged over them."""

    exams: Sequence[VoxelSamples]
    features: Sequence[FloatArray]
    gram: Float64Array
    moments: Float64Array

    def compute_psnr(self, weights: Float64Array) -> float:
        """Return the mean brain PSNR of the exams with the correction `weights`."""
        return float(np.mean([exam.compute_psnr(correction) for exam, correction in self._pair_corrections(weights)]))

    def compute_bright_contrast(self, weights: Float64Array) -> float:
        """Return the mean contrast of the exams' brightest tissue with the correction `weights`."""
        pairs = self._pair_corrections(weights)
        return float(np.mean([exam.compute_bright_contrast(correction) for exam, correction in pairs]))

    def compute_error_ratios(self, weights: Float64Array) -> FloatArray:
        """Return the absolute errors with the correction `weights`, relative to the unscaled 90% interval."""
        ratios = [exam.compute_error_ratios(correction) for exam, correction in self._pair_corrections(weights)]
        return np.concatenate(ratios) / INTERVAL_90_FACTOR

    def _pair_corrections(self, weights: Float64Array) -> list[tuple[VoxelSamples, FloatArray]]:
        corrections = (weights.astype(np.float32) @ features for features in self.features)
        return list(zip(self.exams, corrections, strict=True))


def fit_direction(direction: ScoreDirection, patient_exams: Sequence[Sequence[VoxelSamples]]) -> DirectionCorrection:
    """Fit the correction of `direction` to `patient_exams`, which has the exams of at least two patients.

    It has the subset of `TERMS` with the highest leave-one-patient-out PSNR, among those whose gain is significant and
    that retain the contrast of the brightest tissue. Every patient has the same weight.
    """
    ranges = _compute_ranges([exam for exams in patient_exams for exam in exams])
    patients = [_build_patient(exams, ranges, direction) for exams in patient_exams]
    features = build_features(patient_exams[0][0].variables, ranges, direction.sources)
    column_terms = np.array([term for term in TERMS for _ in features[term]])

    terms: list[Term] = []
    fold_weights = np.zeros((len(patients), len(column_terms)))
    initial_psnr = _score_folds(patients, fold_weights)
    initial_contrast = _compute_bright_contrast(patients, fold_weights)
    min_contrast = initial_contrast - _MAX_CONTRAST_LOSS * abs(initial_contrast)
    psnr = initial_psnr
    for subset in (subset for size in range(1, len(TERMS) + 1) for subset in combinations(TERMS, size)):
        candidate_weights = np.array(
            [_solve_ridge(_omit_item(patients, index), column_terms, subset) for index in range(len(patients))]
        )
        candidate_psnr = _score_folds(patients, candidate_weights)
        if (
            (candidate_psnr - psnr).mean() > _MIN_GAIN_DB * (len(subset) - len(terms))
            and _is_significant(candidate_psnr - initial_psnr)
            and _compute_bright_contrast(patients, candidate_weights) >= min_contrast
        ):
            terms = list(subset)
            fold_weights = candidate_weights
            psnr = candidate_psnr

    weights = _solve_ridge(patients, column_terms, terms).round(_STORED_DECIMALS)
    uncertainty = _fit_uncertainty_scale(patients, fold_weights)
    return DirectionCorrection(
        sources=list(direction.sources),
        target=direction.target,
        ranges=ranges,
        weights={term: weights[column_terms == term].tolist() for term in terms},
        uncertainty_scale=uncertainty.scale,
        patient_count=len(patients),
        psnr_before=round(float(initial_psnr.mean()), 4),
        psnr_after=round(float(psnr.mean()), 4),
        min_gain=round(float((psnr - initial_psnr).min()), 4),
        coverage_before=uncertainty.coverage_before,
        coverage_after=uncertainty.coverage_after,
    )


def _compute_ranges(exams: Sequence[VoxelSamples]) -> dict[str, tuple[float, float]]:
    """Return each variable's range: the medians over `exams` of its `_RANGE_PERCENTILES`."""
    ranges = {}
    for name in exams[0].variables:
        low, high = np.median([np.percentile(exam.variables[name], _RANGE_PERCENTILES) for exam in exams], axis=0)
        ranges[name] = round(float(low), _STORED_DECIMALS), round(float(high), _STORED_DECIMALS)
    return ranges


def _build_patient(exams: Sequence[VoxelSamples], ranges: Ranges, direction: ScoreDirection) -> _Patient:
    matrices = []
    grams = []
    moments = []
    for exam in exams:
        features = build_features(exam.variables, ranges, direction.sources)
        matrix = np.array([feature for term in TERMS for feature in features[term]], np.float64)
        residual = np.minimum(exam.reference, exam.intensity_max) - np.minimum(exam.prediction, exam.intensity_max)
        matrices.append(matrix.astype(np.float32))
        grams.append(matrix @ matrix.T / len(residual))
        moments.append(matrix @ residual / len(residual))
    return _Patient(exams, matrices, np.mean(grams, axis=0), np.mean(moments, axis=0))


def _solve_ridge(patients: Sequence[_Patient], column_terms: NDArray[np.str_], terms: Collection[Term]) -> Float64Array:
    """Return the weights that fit `patients` best, with 0 for the columns that are not in `terms`.

    The blur weights are constrained to [0, 1], because a negative one would sharpen and so amplify small lesions.
    """
    weights = np.zeros(len(column_terms))
    gram = np.mean([patient.gram for patient in patients], axis=0)
    moments = np.mean([patient.moments for patient in patients], axis=0)
    columns = np.isin(column_terms, list(terms)) & (gram.diagonal() > 0)
    if columns.any():
        gram = gram[np.ix_(columns, columns)]
        factor = linalg.cholesky(gram + _RIDGE_PENALTY * np.diag(gram.diagonal()))
        is_blur = column_terms[columns] == "blur"
        bounds = (np.where(is_blur, 0, -np.inf), np.where(is_blur, 1, np.inf))
        projection = linalg.solve_triangular(factor, moments[columns], trans="T")
        weights[columns] = optimize.lsq_linear(factor, projection, bounds, method="bvls").x
    return weights


def _score_folds(patients: Sequence[_Patient], fold_weights: Float64Array) -> Float64Array:
    return np.array([patient.compute_psnr(weights) for patient, weights in zip(patients, fold_weights, strict=True)])


def _compute_bright_contrast(patients: Sequence[_Patient], fold_weights: Float64Array) -> float:
    """Return the mean over `patients` of `compute_bright_contrast`, each with the weights of its fold."""
    pairs = zip(patients, fold_weights, strict=True)
    return float(np.mean([patient.compute_bright_contrast(weights) for patient, weights in pairs]))


def _is_significant(gains: Float64Array) -> bool:
    """Return whether the mean of the patients' `gains` is positive by a one-sided t-test at `_CONFIDENCE_LEVEL`."""
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > special.stdtrit(len(gains) - 1, _CONFIDENCE_LEVEL) * standard_error)


def _fit_uncertainty_scale(patients: Sequence[_Patient], fold_weights: Float64Array) -> _UncertaintyFit:
    """Scale the 90% interval to the held-out errors, if that brings the held-out patients' coverage closer to 90%."""
    if patients[0].exams[0].uncertainty is None:
        return _UncertaintyFit()
    ratios = [patient.compute_error_ratios(weights) for patient, weights in zip(patients, fold_weights, strict=True)]
    quantiles = [float(np.quantile(values, _NOMINAL_COVERAGE)) for values in ratios]
    initial = [np.mean(patient.compute_error_ratios(0 * fold_weights[0]) <= 1) for patient in patients]
    unscaled = np.array([np.mean(values <= 1) for values in ratios])
    scaled = np.array([np.mean(values <= np.mean(_omit_item(quantiles, index))) for index, values in enumerate(ratios)])
    is_closer = np.abs(scaled - _NOMINAL_COVERAGE).mean() < np.abs(unscaled - _NOMINAL_COVERAGE).mean()
    return _UncertaintyFit(
        scale=float(f"{np.mean(quantiles):.4g}") if is_closer else 1.0,
        coverage_before=round(float(np.mean(initial)), 4),
        coverage_after=round(float(np.mean(scaled if is_closer else unscaled)), 4),
    )


def _omit_item[Item](items: Sequence[Item], index: int) -> list[Item]:
    return [*items[:index], *items[index + 1 :]]
