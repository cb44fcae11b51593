"""Reliability information: uncertainty maps, validation scores in sidecars, and domain shift."""

import json

import numpy as np
import pytest
from helpers import compute_mean_absolute_difference, read_csv, write_subject
from scipy import stats

from recontrast import RecontrastError, Volume, load, score, synthesize, synthesize_cohort, validate, verify
from recontrast.datasets.discovery import discover_subjects
from recontrast.metrics.image import INTERVAL_90_FACTOR


@pytest.fixture(scope="module")
def synthesis(model_with_heads, t1):
    return synthesize(t1=t1, model=model_with_heads, uncertainty=True, mark=False)


def test_synthesize_uncertainty_map_has_scan_grid_and_units(synthesis, model_with_heads, t1, scans):
    without_maps = synthesize(t1=t1, model=model_with_heads, mark=False)
    assert not without_maps.errors
    for contrast, error in synthesis.errors.items():
        assert np.array_equal(synthesis[contrast].data, without_maps[contrast].data)
        assert np.array_equal(error.data > 0, synthesis[contrast].data > 0)
    for contrast in ("t2", "flair"):  # the stored model never saw the simulated T1c's vessels
        error = synthesis.errors[contrast]
        ground_truth = scans[contrast].data[error.data > 0]
        actual = np.abs(synthesis[contrast].data[error.data > 0] - 1000 * ground_truth / ground_truth.mean()).mean()
        assert 0.5 < error.data[error.data > 0].mean() / actual < 2


def test_score_uncertainty_matches_laplace_coverage(t1):
    rng = np.random.default_rng(0)
    brain = t1.data > 0
    scale = np.exp(rng.normal(0, 0.6, t1.shape)) * brain
    noise = rng.laplace(0, 1, t1.shape) * scale
    ground_truth = t1.with_data((t1.data + 100) * brain)
    calibration = score(ground_truth, t1.with_data(3 * (ground_truth.data + noise)), error=t1.with_data(3 * scale))[
        "uncertainty"
    ]
    assert calibration["coverage"] == pytest.approx(stats.expon.cdf(INTERVAL_90_FACTOR), abs=0.003)
    assert calibration["spearman"] == pytest.approx(stats.spearmanr(np.abs(noise[brain]), scale[brain])[0], abs=0.01)


def test_make_sidecar_includes_validation_scores_and_uncertainty_map(synthesis, model_with_heads, tmp_path):
    path = synthesis.save(tmp_path, "a")["t1c"]
    sidecar = json.loads(path.with_suffix("").with_suffix(".json").read_text())
    [direction_scores] = [
        scores for scores in model_with_heads.card.scores if (scores.sources, scores.target) == (["t1"], "t1c")
    ]
    assert sidecar["Validation"]["LesionContrastKept"] == direction_scores.lesion_contrast_kept
    assert "cannot rule out enhancement" in sidecar["Description"]
    assert sidecar["InputCheck"]["t1"]["Familiar"]
    renamed = (tmp_path / sidecar["ExpectedError"]["File"]).rename(tmp_path / "b_t1c.nii.gz")
    assert np.array_equal(load(renamed).data, synthesis.errors["t1c"].data)
    assert verify(renamed).synthetic
    assert [subject.scans for subject in discover_subjects(tmp_path)] == [{}]


def test_measure_domain_shift_flags_noisy_input(synthesis, model_with_heads, t1, tmp_path):
    assert not synthesis.notes
    noisy = t1.with_data(t1.data * np.random.default_rng(0).uniform(0.75, 1.25, t1.shape))
    path = synthesize(t1=noisy, to="t2", model=model_with_heads).save(tmp_path, "a", report=True)["t2"]
    input_check = json.loads(path.with_suffix("").with_suffix(".json").read_text())["InputCheck"]["t1"]
    assert not input_check["Familiar"]
    assert input_check["Traits"]["detail and noise"]["Value"] > input_check["Traits"]["detail and noise"]["Trained"][1]
    assert "T1: it is unlike the training scans" in next(tmp_path.glob("*.html")).read_text(encoding="utf-8")


def test_synthesize_uncertainty_requires_model_with_heads(model, t1):
    with pytest.raises(RecontrastError, match="--uncertainty"):
        synthesize(t1=t1, model=model, uncertainty=True)


def test_generate_contrasts_inverts_test_time_augmentations(synthesis, model_with_heads, t1):
    best = synthesize(t1=t1, to="t2", model=model_with_heads, best=True, mark=False)["t2"]
    shifted = Volume(np.roll(synthesis["t2"].data, 1, axis=0), t1.affine)
    assert (
        0
        < compute_mean_absolute_difference(best, synthesis["t2"])
        < compute_mean_absolute_difference(shifted, synthesis["t2"]) / 5
    )


def test_synthesize_cohort_removes_obsolete_uncertainty_maps(model_with_heads, coarse_t1, tmp_path):
    write_subject(tmp_path / "cohort", "a", coarse_t1, ["t1"])
    for uncertainty in (True, False):
        synthesize_cohort(
            tmp_path / "cohort", tmp_path / "out", model=model_with_heads, to="t2", uncertainty=uncertainty
        )
        assert len(list((tmp_path / "out").rglob("*.nii.gz"))) == 1 + uncertainty


def test_validate_scores_uncertainty_for_all_subsets(model_with_heads, coarse_t1, tmp_path):
    write_subject(tmp_path / "cohort", "a", coarse_t1, ["t1", "t2", "flair"])
    options = {"model": model_with_heads, "routes": "all", "uncertainty": True, "allow": ["contrast"]}
    validation = validate(tmp_path / "cohort", tmp_path / "out", **options)
    directions = {(row["sources"], row["target"]) for row in read_csv(validation.scores) if row["metric"] == "coverage"}
    assert len(directions) == 9
    assert validation.report.read_text(encoding="utf-8").count('<figure class="error">') == 9
