"""Tests for a subject's patient, session and output prefix."""

from pathlib import Path

import pytest

from recontrast.datasets.subject import Subject


@pytest.mark.parametrize(
    ("subject_id", "patient", "session"),
    [
        ("007", "007", None),
        ("Brats18_2013_2_1", "Brats18_2013_2_1", None),
        ("BraTS-GLI-00005-001", "BraTS-GLI-00005", "001"),
        ("UPENN-GBM-00001_21", "UPENN-GBM-00001", "21"),
        ("sub-04_ses-pre+op", "sub-04", "pre+op"),
        ("P04_follow-up2", "P04", "follow-up2"),
    ],
)
def test_subject_parses_patient_and_session_from_id(subject_id, patient, session):
    subject = Subject(subject_id, {})
    assert (subject.patient, subject.session) == (patient, session)


def test_bids_prefix_has_patient_and_session():
    assert Subject("exam17", {}, patient="P04", session="baseline").bids_prefix == "sub-P04_ses-baseline"
    assert Subject("sub-a+b", {}).bids_prefix == "sub-a+b"


@pytest.mark.parametrize(("subject_id", "expected"), [("BraTS2021_00002", "t1c"), ("P04", None)])
def test_seg_reference_defaults_to_t1c_only_for_brats(subject_id, expected):
    assert Subject(subject_id, {"t1c": Path("a.nii")}, seg=Path("b.nii")).seg_reference == expected
