"""Site calibration: an additive correction of the network's output, and its record in the model card.

The correction is a linear combination of features of a few variables per voxel. Every variable is clipped to the range
that it had in the fit, so the correction is constant beyond that range. All features are invariant to a left-right
flip and to a shift of the grid, so the correction commutes with test-time augmentation.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from recontrast.contrast import Contrast, join_labels
from recontrast.preprocessing.network_input import NetworkInput
from recontrast.utils.schema import StrictModel
from recontrast.volume import FloatArray

Term = Literal["tone", "mix", "blur", "shading"]
TERMS: tuple[Term, ...] = get_args(Term)

Variables = Mapping[str, FloatArray]
Ranges = Mapping[str, tuple[float, float]]

_BLUR_NAMES = ("blur_x", "blur_y", "blur_z")
_POSITION_NAMES = ("x", "y", "z")
_BLUR_OFFSETS = (-2, -1, 1, 2)  # with the centre voxel, a 5 mm box filter
_POSITION_UNIT_MM = 100
_CHUNK_VOXELS = 2**15  # sized to fit the CPU cache


class DirectionCorrection(StrictModel):
    """The calibration of one target synthesised from one set of sources, and its leave-one-patient-out scores.

    Attributes:
        ranges: The interval to which each variable is clipped.
        weights: The feature weights of each term that improved the score.
        uncertainty_scale: The factor for the uncertainty map.
        psnr_before, psnr_after: The mean brain PSNR in dB, estimated from a sample of voxels.
        min_gain: The lowest PSNR gain of any patient, in dB.
        coverage_before, coverage_after: The mean coverage of the 90% interval, if the model has an uncertainty head.
    """

    sources: list[Contrast] = Field(min_length=1)
    target: Contrast
    ranges: dict[str, tuple[float, float]]
    weights: dict[Term, list[float]]
    uncertainty_scale: float = Field(gt=0)
    patient_count: int
    psnr_before: float
    psnr_after: float
    min_gain: float
    coverage_before: float | None = None
    coverage_after: float | None = None

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        names = {"prediction", *self.sources, *_BLUR_NAMES, *_POSITION_NAMES}
        if self.ranges.keys() != names or any(low > high for low, high in self.ranges.values()):
            raise ValueError(f"ranges must have an ascending interval for each of {', '.join(sorted(names))}")
        features = build_features({name: np.zeros(0, np.float32) for name in names}, self.ranges, self.sources)
        for term, weights in self.weights.items():
            if len(weights) != len(features[term]):
                raise ValueError(f"the {term} term needs {len(features[term])} weights, got {len(weights)}")
        return self

    @property
    def is_identity(self) -> bool:
        """Whether the correction changes neither the image nor the uncertainty map."""
        return not self.weights and self.uncertainty_scale == 1

    def apply(self, network_input: NetworkInput, image: FloatArray, uncertainty_map: FloatArray | None = None) -> None:
        """Correct the network's output `image` and `uncertainty_map` for `network_input`, in place."""
        if uncertainty_map is not None:
            uncertainty_map *= self.uncertainty_scale
        if not self.weights:
            return
        sampler = VariableSampler(network_input, image, self.sources)
        brain_indices = np.flatnonzero(sampler.brain_mask)
        for start in range(0, len(brain_indices), _CHUNK_VOXELS):
            indices = brain_indices[start : start + _CHUNK_VOXELS]
            features = build_features(sampler.sample_variables(indices), self.ranges, self.sources)
            correction = sum(
                weight * feature
                for term, weights in self.weights.items()
                for weight, feature in zip(weights, features[term], strict=True)
            )
            image.put(indices, image.take(indices) + sampler.brain_mean * correction)


class SiteCalibration(StrictModel):
    """The corrections that `calibrate` fitted to one site's exams.

    Attributes:
        subjects: Per exam, the `Volume.compute_fingerprint` of every scan.
    """

    subjects: list[dict[Contrast, str]]
    directions: list[DirectionCorrection]

    def format_summary(self) -> str:
        """Format the leave-one-patient-out scores as a plain-text table with one row per direction."""
        from tabulate import tabulate

        headers = ["From", "To", "Patients", "Brain PSNR", "Gain (dB)", "Lowest", "90% coverage", "Corrected"]
        rows = [
            (
                join_labels(row.sources),
                row.target.label,
                row.patient_count,
                f"{row.psnr_before:.2f} -> {row.psnr_after:.2f}",
                f"{row.psnr_after - row.psnr_before:+.2f}",
                f"{row.min_gain:+.2f}",
                "" if row.coverage_before is None else f"{row.coverage_before:.0%} -> {row.coverage_after:.0%}",
                ", ".join([*row.weights, *(["uncertainty"] if row.uncertainty_scale != 1 else [])]) or "nothing",
            )
            for row in self.directions
        ]
        table = tabulate(rows, headers, tablefmt="plain", disable_numparse=True)
        return (
            f"Calibrated on {len(self.subjects)} exams. Scores are by leave-one-patient-out. "
            f"Other directions are unchanged.\n{table}"
        )


class VariableSampler:
    """Computes the variables of a correction from `network_input` and the network's output `image`."""

    def __init__(self, network_input: NetworkInput, image: FloatArray, sources: Sequence[Contrast]) -> None:
        self.brain_mask = network_input.images.any(axis=0)
        clipped = np.maximum(image, 0)
        self.brain_mean = float(clipped[self.brain_mask].mean(dtype=np.float64)) or 1.0
        self._image = np.ascontiguousarray(np.where(self.brain_mask, clipped / self.brain_mean, np.nan))
        self._inputs = {source: np.ascontiguousarray(network_input.images[source.channel]) for source in sources}
        self._origin = network_input.origin

    def sample_variables(self, indices: NDArray[np.intp]) -> dict[str, FloatArray]:
        """Return each variable at the flat `indices` of brain voxels. Intensities are relative to the brain's mean."""
        shape = self._image.shape
        centre = self._image.take(indices)
        variables = {"prediction": centre}
        for source, image in self._inputs.items():
            values = image.take(indices)
            variables[source.value] = np.where(values > 0, values, 1)  # outside this scan's brain, its features are 0
        for name, stride in zip(_BLUR_NAMES, (shape[1] * shape[2], shape[2], 1), strict=True):
            # An index that wraps around lands in the grid's margin, which is NaN like all voxels outside the brain.
            neighbours = np.stack(
                [self._image.take(indices + offset * stride, mode="wrap") for offset in _BLUR_OFFSETS]
            )
            variables[name] = np.nansum(neighbours - centre, axis=0) / (len(_BLUR_OFFSETS) + 1)
        for name, position, origin in zip(_POSITION_NAMES, np.unravel_index(indices, shape), self._origin, strict=True):
            variables[name] = (position.astype(np.float32) + origin) / _POSITION_UNIT_MM
        variables["x"] = np.abs(variables["x"])
        return variables


def build_features(variables: Variables, ranges: Ranges, sources: Sequence[Contrast]) -> dict[Term, list[FloatArray]]:
    """Clip `variables` to `ranges`, and return the features of each term in the order of its stored weights."""
    clipped = {name: np.clip(values, *ranges[name]) for name, values in variables.items()}
    prediction = clipped["prediction"]
    x, y, z = (clipped[name] for name in _POSITION_NAMES)
    return {
        "tone": [np.ones_like(prediction), *_compute_powers(prediction - 1)],
        "mix": [power for source in sources for power in _compute_powers(clipped[source] - 1)],
        "blur": [clipped[name] for name in _BLUR_NAMES],
        "shading": [prediction * field for field in (y, z, x * x, y * y, z * z, y * z)],
    }


def _compute_powers(values: FloatArray) -> list[FloatArray]:
    squares = values * values
    return [values, squares, squares * values]
