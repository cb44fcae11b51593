"""Tests for duplicate, damaged and foreign files in the DICOM index."""

import os

import numpy as np
import pytest
from dicom_helpers import T1_TAGS, T2_TAGS, write_dicom_series

from recontrast import Contrast, RecontrastError, Volume, load, synthesize
from recontrast.datasets.discovery import discover_subjects

VOLUME = Volume(np.arange(1.0, 1201).reshape(10, 10, 12), np.diag([8.0, 8, 8, 1]))


def test_load_uses_slice_that_is_stored_twice(tmp_path):
    write_dicom_series(tmp_path, VOLUME, T1_TAGS, uid="1.2.5")
    write_dicom_series(tmp_path, VOLUME, T1_TAGS, uid="1.2.5", skip=range(1, 12))
    assert np.allclose(load(tmp_path).reorient_like(VOLUME).data, VOLUME.data)


def test_discover_subjects_reports_different_slices_at_one_position(tmp_path):
    write_dicom_series(tmp_path, VOLUME, T1_TAGS)
    write_dicom_series(tmp_path, VOLUME, T2_TAGS, uid="1.2.5")
    write_dicom_series(tmp_path, VOLUME.with_data(VOLUME.data + 1), T2_TAGS, uid="1.2.5", skip=range(1, 12))
    [subject] = discover_subjects(tmp_path)
    assert [file.possible_contrasts for file in subject.unused] == [{"t2"}]


@pytest.mark.parametrize("size", [140, 180, 400, 700])
def test_load_rejects_series_with_truncated_last_files(tmp_path, size):
    write_dicom_series(tmp_path, VOLUME, T1_TAGS, uid="1.2.5", skip=range(9))
    for path in tmp_path.iterdir():
        os.truncate(path, size)
    write_dicom_series(tmp_path, VOLUME, T1_TAGS, uid="1.2.5", skip=range(9, 12))
    assert "3 of its files are truncated or damaged" in discover_subjects(tmp_path)[0].problem
    with pytest.raises(RecontrastError, match="3 of its files are truncated"):
        load(tmp_path)


def test_load_ignores_truncated_copy_of_intact_file(tmp_path):
    path = next(write_dicom_series(tmp_path, VOLUME, T1_TAGS).iterdir())
    (tmp_path / "A").write_bytes(path.read_bytes()[:400])
    (tmp_path / "B").write_bytes(path.read_bytes()[:-50])
    assert load(tmp_path).shape == VOLUME.shape


def test_discover_subjects_attributes_unreadable_series_to_study_without_its_path(tmp_path):
    write_dicom_series(tmp_path / "Mueller" / "1", VOLUME, T1_TAGS)
    for path in write_dicom_series(tmp_path / "Mueller" / "2", VOLUME, T2_TAGS).iterdir():
        os.truncate(path, 400)
    [subject] = discover_subjects(tmp_path)
    assert [(file.location, file.possible_contrasts) for file in subject.unused] == [(tmp_path, {*Contrast} - {"t1"})]


def test_synthesize_rejects_series_that_differ_in_patient_id(coarse_t1, model, tmp_path):
    t1 = write_dicom_series(tmp_path / "1", coarse_t1, T1_TAGS)
    t2 = write_dicom_series(tmp_path / "2", coarse_t1, T2_TAGS | {"PatientID": "2"})
    with pytest.raises(RecontrastError, match="differ in PatientID"):
        synthesize(t1=t1, t2=t2, model=model)
