"""Tests for transfer syntaxes and slice geometry in DICOM input, and for the validity of DICOM output."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_helpers import T1_TAGS, write_dicom_series
from helpers import apply_rigid_transform
from io_helpers import assert_volumes_close
from pydicom import uid

from recontrast import Contrast, RecontrastError, Volume, load
from recontrast.io.dicom.writer import write_series

VOLUME = Volume(np.random.default_rng(0).integers(1, 100, (12, 14, 10)), np.diag([2.0, 2, 3, 1]))


@pytest.mark.parametrize("file_count", [1, 10])
def test_load_reads_deflated_files(tmp_path, file_count):
    for path in sorted(write_dicom_series(tmp_path, VOLUME, T1_TAGS).iterdir())[:file_count]:
        dataset = pydicom.dcmread(path)
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        dataset.save_as(path)
    assert_volumes_close(load(tmp_path), VOLUME, 0.06)


def test_load_reports_exit_status_and_transfer_syntax(tmp_path):
    for path in write_dicom_series(tmp_path, VOLUME, T1_TAGS).iterdir():
        dataset = pydicom.dcmread(path)
        dataset.compress(uid.RLELossless)
        dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
        dataset.save_as(path)
    with pytest.raises(RecontrastError, match=r"exited with status 2: .*MPEG2"):
        load(tmp_path)


@pytest.mark.parametrize("axis", [0, 1])
def test_load_rejects_sheared_stack(tmp_path, axis):
    affine = VOLUME.affine.copy()
    affine[axis, 2] = -0.5
    sheared = apply_rigid_transform(Volume(VOLUME.data, affine), (10, 0, 5))
    with pytest.raises(RecontrastError, match=r"sheared: .* up to 4\.5 mm"):
        load(write_dicom_series(tmp_path, sheared, T1_TAGS))


@pytest.mark.parametrize("method", ["absent", "empty", "code"])
def test_write_series_is_valid_for_deidentified_study(tmp_path, method):
    code = pydicom.Dataset()
    code.update({"CodeValue": "113100", "CodingSchemeDesignator": "DCM", "CodeMeaning": "Basic Profile"})
    tags = {"empty": {"DeidentificationMethod": ""}, "code": {"DeidentificationMethodCodeSequence": [code]}}
    tags = T1_TAGS | {"PatientIdentityRemoved": "YES"} | tags.get(method, {})
    source = load(write_dicom_series(tmp_path / "in", VOLUME, tags))
    write_series(replace(source, label="SYNTHETIC scan"), Contrast.T2, source.dicom_file, "sub-1", tmp_path / "out")
    written = pydicom.dcmread(path := tmp_path / "out/0001.dcm")
    assert written.DeidentificationMethodCodeSequence == [code] if method == "code" else written.DeidentificationMethod
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy (dicom3tools) is not installed")
    lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr.splitlines()
    assert "MRImage" in lines
    # Releases of dciodvfy before 2024 do not know Synthetic Data (0008,001C).
    assert [line for line in lines if line.startswith("Error") and "0x001c" not in line] == []
