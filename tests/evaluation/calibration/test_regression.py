"""The fit and the term selection, on simulated voxel samples."""

import numpy as np
import pytest

from recontrast import Contrast
from recontrast.evaluation.calibration.regression import fit_direction
from recontrast.evaluation.calibration.samples import VoxelSamples
from recontrast.evaluation.score_table import ScoreDirection
from recontrast.metrics.image import INTERVAL_90_FACTOR

DIRECTION = ScoreDirection((Contrast.T1,), Contrast.T2)
VOXEL_COUNT = 10_000
NOISE_SCALE = 0.03
EFFECTS = {
    "tone": lambda variables: 0.3 * (variables["prediction"] - 1),
    "mix": lambda variables: 0.3 * (variables["t1"] - 1),
    "blur": lambda variables: 0.5 * variables["blur_z"],
    "shading": lambda variables: 0.2 * variables["prediction"] * variables["z"],
}


def fit_simulated_site(term, strengths, uncertainty=NOISE_SCALE):
    """Fit one exam per item of `strengths`, which scales the effect of `term`. The noise is Laplacian."""
    rng = np.random.default_rng(0)
    patients = []
    for strength in strengths:
        names = ("prediction", "t1", "blur_x", "blur_y", "blur_z", "x", "y", "z")
        variables = {name: rng.uniform(-0.5, 0.5, VOXEL_COUNT) + (name in ("prediction", "t1")) for name in names}
        prediction = variables["prediction"]
        reference = prediction + strength * EFFECTS[term](variables) + rng.laplace(0, NOISE_SCALE, VOXEL_COUNT)
        uncertainties = uncertainty and np.full(VOXEL_COUNT, uncertainty)
        normalized = (values / values.mean() for values in (reference, prediction))
        patients.append([VoxelSamples(variables, *normalized, uncertainties, 2.0)])
    return fit_direction(DIRECTION, patients)


@pytest.mark.parametrize("term", EFFECTS)
def test_fit_direction_keeps_only_simulated_term(term):
    correction = fit_simulated_site(term, [1, 1, 1])
    assert list(correction.weights) == [term]
    noise_psnr = 20 * np.log10(2.0 / (np.sqrt(2) * NOISE_SCALE))
    assert correction.psnr_before + 3 < correction.psnr_after == pytest.approx(noise_psnr, abs=0.2)


@pytest.mark.parametrize("strengths", [[0, 0, 0], [1, -1], [1, 0.5, -1, 0]])
def test_fit_direction_rejects_effect_that_differs_between_patients(strengths):
    correction = fit_simulated_site("tone", strengths)
    assert correction.weights == {}
    assert correction.psnr_after == correction.psnr_before


def test_fit_direction_reports_patient_that_loses():
    correction = fit_simulated_site("tone", [1] * 9 + [0])
    assert correction.min_gain < 0 < correction.psnr_after - correction.psnr_before


def test_fit_direction_rejects_flattening_of_bright_tissue():
    assert "tone" not in fit_simulated_site("tone", [-1, -1, -1]).weights


def test_fit_direction_never_sharpens():
    assert fit_simulated_site("blur", [-1, -1, -1]).weights == {}


@pytest.mark.parametrize("scale", [0.5, 2])
def test_fit_direction_scales_uncertainty_to_nominal_coverage(scale):
    correction = fit_simulated_site("tone", [1, 1, 1], NOISE_SCALE / scale)
    assert correction.uncertainty_scale == pytest.approx(scale * np.log(10) / INTERVAL_90_FACTOR, rel=0.05)
    assert correction.coverage_after == pytest.approx(0.9, abs=0.01)


def test_fit_direction_without_uncertainty_head():
    correction = fit_simulated_site("tone", [1, 1], None)
    assert (correction.uncertainty_scale, correction.coverage_after) == (1, None)
