"""`calibrate` on a simulated site, and the use of its file by the other commands."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import STORED_DIRECTORY, simulate_contrasts, write_nifti

from recontrast import Contrast, Model, RecontrastError, Volume, calibrate, score, synthesize, validate

BASE_MODEL_PATH = STORED_DIRECTORY / "model-2.onnx"


def write_site_exam(directory, name, t1, power):
    """Write a T1 and a T2 with a site's tone curve and shading. The gamma exponent `power` makes exams distinct."""
    scans = simulate_contrasts(Volume(t1.data**power, t1.affine))
    t2 = scans["t2"].data ** 0.7 * np.linspace(0.75, 1.25, t1.shape[2])
    arrays = {"t1": scans["t1"].data, "t2": t2}
    return {kind: write_nifti(directory / f"{name}_{kind}.nii", data, t1.affine) for kind, data in arrays.items()}


@pytest.fixture(scope="module")
def cohort(coarse_t1, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lakeside")
    for name, power in {"jansen": 0.95, "okafor": 1.05}.items():
        write_site_exam(directory, name, coarse_t1, power)
    return directory


@pytest.fixture(scope="module")
def calibration(cohort, tmp_path_factory):
    return calibrate(cohort, tmp_path_factory.mktemp("output") / "site.onnx", model=BASE_MODEL_PATH, routes="t1")


def test_calibrate_improves_new_patient_by_reported_gain(calibration, coarse_t1, tmp_path):
    files = write_site_exam(tmp_path, "new", coarse_t1, 1.0)
    syntheses = (
        synthesize(t1=files["t1"], to="t2", model=path, mark=False, uncertainty=True)
        for path in (BASE_MODEL_PATH, calibration.path)
    )
    before, after = (score(files["t2"], synthesis["t2"], error=synthesis.errors["t2"]) for synthesis in syntheses)
    [direction] = calibration.directions
    assert {"tone", "shading"} <= direction.weights.keys()
    assert before["brain"]["psnr"] == pytest.approx(direction.psnr_before, abs=0.5)
    assert before["brain"]["psnr"] + 3 < after["brain"]["psnr"] == pytest.approx(direction.psnr_after, abs=1)
    assert 0.85 < after["uncertainty"]["coverage"] < 0.95


def test_calibrate_stores_no_id_or_path(calibration):
    content = calibration.path.read_bytes()
    assert [name for name in (b"jansen", b"okafor", b"lakeside", b"site.onnx") if name in content] == []
    assert list(calibration.path.parent.iterdir()) == [calibration.path]


def test_load_generator_of_calibrated_model_has_base_weights(calibration):
    from recontrast.training import load_generator

    expected = load_generator(BASE_MODEL_PATH).state_dict()
    actual = load_generator(calibration.path).state_dict()
    assert all(tensor.equal(actual[name]) for name, tensor in expected.items())


def test_validate_rejects_calibration_patients(calibration, cohort, tmp_path):
    with pytest.raises(RecontrastError, match="calibrated on it"):
        validate(cohort, tmp_path, model=calibration.path)


def test_card_command_shows_calibration(calibration, run_cli):
    assert calibration.summary in run_cli("card", calibration.path).stdout


def test_calibrate_command_replaces_calibration_without_torch_or_onnx(calibration, cohort, tmp_path):
    directory = shutil.copytree(cohort, tmp_path / "cohort")
    for contrast in ("t1", "t2"):
        (directory / f"zoe_{contrast}.nii").write_bytes(b"damaged")
    arguments = ["calibrate", directory, "-o", tmp_path / "site.onnx", "--model", calibration.path, "--routes", "t1"]
    command = [sys.executable, "-X", "importtime", "-m", "recontrast", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "zoe: failed" in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"torch", "onnx", "onnxruntime"} == {"onnxruntime"}
    assert "Gain (dB)" in result.stdout
    actual = Model(tmp_path / "site.onnx").card.calibration
    assert len(actual.subjects) == 2
    assert actual.directions[0].psnr_before == pytest.approx(calibration.directions[0].psnr_before, abs=0.3)


@pytest.mark.parametrize("powers", [{"sub-1_ses-1": 0.95, "sub-1_ses-2": 1.05}, {"original": 1, "copy": 1}])
def test_calibrate_counts_sessions_and_copies_as_one_patient(coarse_t1, tmp_path, powers):
    for name, power in powers.items():
        write_site_exam(tmp_path / "cohort", name, coarse_t1, power)
    with pytest.raises(RecontrastError, match=r"at least 2 patients.*usable patients: 1"):
        calibrate(tmp_path / "cohort", tmp_path / "site.onnx", model=BASE_MODEL_PATH, routes="t1")
    assert not (tmp_path / "site.onnx").exists()


def test_calibrate_rejects_training_subjects(calibration, cohort, tmp_path):
    model = Model(BASE_MODEL_PATH)
    data = model.card.data.model_copy(update={"subjects": Model(calibration.path).card.calibration.subjects})
    model.card = model.card.model_copy(update={"data": data})
    assert set(data.subjects[0]) == {Contrast.T1, Contrast.T2}
    with pytest.raises(RecontrastError, match="trained on it"):
        calibrate(cohort, tmp_path / "site.onnx", model=model)


def test_calibrate_rejects_invalid_output(calibration, cohort, tmp_path):
    with pytest.raises(RecontrastError, match="already exists"):
        calibrate(cohort, calibration.path, model=BASE_MODEL_PATH)
    with pytest.raises(RecontrastError, match="is an input"):
        calibrate(cohort, calibration.path, model=calibration.path, overwrite=True)
    with pytest.raises(RecontrastError, match=r"ends in \.onnx"):
        calibrate(cohort, tmp_path, model=BASE_MODEL_PATH, overwrite=True)
