"""Shared fixtures. Most tests use the ICBM152 template and a tiny untrained model, so they need no external data."""

import json
import os
import shutil
from importlib.resources import files
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import (
    SHARED_DIRECTORY,
    STORED_DIRECTORY,
    build_tiny_generator,
    simulate_contrasts,
    subsample_volume,
    write_model,
    write_nifti,
)
from hypothesis import settings
from typer.testing import CliRunner

import recontrast
from recontrast.cli.main import app
from recontrast.cli.process import configure_process
from recontrast.utils import optional

os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest-xdist already runs one process per core
configure_process("pytest")  # page faults are slow on virtual machines; subprocesses do not inherit this
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def template():
    """The template T1 at 1 mm."""
    return recontrast.load(str(files("recontrast") / "data" / "icbm152_2009a_t1.nii.gz"))


@pytest.fixture(scope="session")
def t1(template):
    """The template, subsampled by 2 and scaled to 1.5 mm voxels, which reduces the inference time."""
    data = template.data[20:178:2, 20:214:2, :164:2]
    affine = nib.affines.from_matvec(1.5 * np.eye(3), [-58.5, -80, -50])
    return recontrast.Volume(np.pad(data, 2), affine, "t1")


@pytest.fixture(scope="session")
def scans(t1):
    return simulate_contrasts(t1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return recontrast.Model(write_model(build_tiny_generator(), tmp_path_factory.mktemp("model") / "model.onnx"))


@pytest.fixture(scope="session")
def model_with_heads():
    """A tiny model with heads, trained for a few steps on scans like `scans`."""
    return recontrast.Model(STORED_DIRECTORY / "model-2.onnx")


@pytest.fixture(scope="session")
def bundled_model():
    return recontrast.Model()


@pytest.fixture(scope="session")
def synthesize_t2(model):
    """Return a function that synthesises a T2 with the tiny model and no watermark."""
    return lambda t1=None, **options: recontrast.synthesize(t1=t1, to="t2", model=model, mark=False, **options)["t2"]


@pytest.fixture(scope="session")
def baseline_t2(synthesize_t2, t1):
    return synthesize_t2(t1)


@pytest.fixture
def no_extras(monkeypatch):
    """Simulate an installation without extras."""
    monkeypatch.setattr(optional, "is_extra_installed", lambda extra: False)


@pytest.fixture(scope="session")
def coarse_t1(t1):
    """The `t1` fixture at 3 mm, for tests with many subjects."""
    return subsample_volume(t1)


@pytest.fixture
def t1_file(t1, tmp_path):
    return write_nifti(tmp_path / "p01_t1.nii", t1.data, t1.affine)


@pytest.fixture(scope="session")
def run_cli():
    def invoke_cli(*arguments):
        return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)

    return invoke_cli


@pytest.fixture
def run_synth(run_cli, model, tmp_path):
    """Run `synth --json` with the tiny model into `tmp_path/out`, and return the output paths and the first sidecar."""

    def invoke_synth(*arguments):
        result = run_cli("synth", *arguments, "--model", model.path, "-o", tmp_path / "out", "--json")
        assert result.exit_code == 0, result.stderr
        outputs = {name: Path(path) for name, path in json.loads(result.stdout)["subjects"][0]["outputs"].items()}
        sidecar = next(iter(outputs.values())).with_suffix("").with_suffix(".json")
        return outputs, json.loads(sidecar.read_text())

    return invoke_synth


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip(f"the real scans are missing: no directory {SHARED_DIRECTORY}")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def brats_paths(shared_directory):
    """The paths of one BraTS subject's scans and segmentation."""
    name = "BraTS2021_00002"
    suffixes = {"t1": "t1", "t1c": "t1ce", "t2": "t2", "flair": "flair", "seg": "seg"}
    return {
        kind: shared_directory / "data" / "brats" / name / f"{name}_{suffix}.nii.gz"
        for kind, suffix in suffixes.items()
    }


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium, with background networking disabled."""
    binary = shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    root_switches = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for switch in (
        "--headless",
        "--no-first-run",
        "--window-size=1400,900",
        *root_switches,
        *(f"--disable-{feature}" for feature in disabled_features),
    ):
        options.add_argument(switch)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium
