"""Tests for the assignment of files to patients, sessions and exams."""

import pytest
from io_helpers import create_empty_files, summarize_subjects

from recontrast import scan
from recontrast.datasets.discovery import discover_subjects
from recontrast.errors import UsageError


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a/AX_T1 a/COR_FLAIR", {"a": "t1 flair"}),
        ("a/assiale_T1 a/koronar_FLAIR", {"a": "t1 flair"}),
        ("a/T1 a/CT1 a/3DFLAIR a/tumor_seg", {"a": "t1 t1c flair seg"}),
        ("P01_t1 P01_koronar_t2 P01T2FLAIR P02_t2", {"P01": "t1 t2 flair", "P02": "t2"}),
        ("P01/5_t1_mprage P01/6_t2_tse", {"P01": "t1 t2"}),
        ("site/001_t1 site/002_t2", {"001": "t1", "002": "t2"}),
        ("P01_t1_t1 P01_t1_t2 P01_t1_flair", {"P01_t1": "t1 t2 flair"}),
        ("G-01-t1n.nii/7_brain_t1 G-01-t2w.nii/8_brain_t2 G-01-seg.nii/9_final_seg", {"G-01": "t1 t2 seg"}),
        ("P01/T1/a P01/3_t2_tse_tra/b", {"P01": "t1 t2"}),
        ("P01/t1 P01/t1_gd/t1", {"P01": "t1 t1c"}),
        ("P01/anat/t1 P02/anat/t1", {"P01": "t1", "P02": "t1"}),
        ("site1/001/t1 site2/001/t1 HGG/a/t1", {"site1_001": "t1", "site2_001": "t1", "a": "t1"}),
        ("data/20190101/t1 20200101/t1", {"20190101": "t1", "20200101": "t1"}),
    ],
)
def test_discover_subjects_groups_files(tmp_path, names, expected):
    create_empty_files(tmp_path, *(f"{name}.nii" for name in names.split()))
    assert summarize_subjects(tmp_path) == expected


@pytest.mark.parametrize(
    ("names", "patient", "sessions"),
    [
        ("P04/baseline/t1 P04/followup/t1", "P04", "baseline followup"),
        ("GBM7/erst/t1 GBM7/zweit/t1", "GBM7", "erst zweit"),
        ("GBM7/1/t1 GBM7/2/t1 GBM8/1/t1", "GBM7", "1 2"),
        ("smith/2019-01-31/anat/t1 smith/2020-02-01/anat/t1", "smith", "2019-01-31 2020-02-01"),
        ("P04/a/P04_t1 P04/b/P04_t1", "P04", "a b"),
        ("preop/X1_t1 preop/X2_t1 postop/X1_t1", "X1", "postop preop"),
        ("P04_baseline_t1 P04_fu2_t1", "P04", "baseline fu2"),
        ("sub-1/ses-a/anat/sub-1_ses-a_T1w sub-1/ses-b/anat/sub-1_ses-b_T1w", "sub-1", "a b"),
    ],
)
def test_discover_subjects_finds_sessions_of_patient(tmp_path, names, patient, sessions):
    create_empty_files(tmp_path, "other_t1.nii", *(f"{name}.nii" for name in names.split()))
    subjects = discover_subjects(tmp_path, participant_labels=[patient.removeprefix("sub-")])
    assert [(subject.patient, subject.session, subject.problem) for subject in subjects] == [
        (patient, session, "") for session in sessions.split()
    ]


def test_discover_subjects_rejects_unknown_participant_label(tmp_path):
    create_empty_files(tmp_path, "a_t1.nii")
    with pytest.raises(UsageError, match="matches no patient: b; expected one such as a"):
        discover_subjects(tmp_path, participant_labels=["a", "sub-b"])


def test_scan_accounts_for_every_image(tmp_path, capsys):
    names = "P1_t1.nii P1_adc.nii P1_tumor_mask.nii P1_t2.mnc P2_t1.nii P2_t1_brain_seg.nii P3_seg.nii atlas.nii"
    create_empty_files(tmp_path / "data", *names.split())
    subjects = scan(tmp_path / "data", output=tmp_path / "cohort.csv")
    assert all(name in (tmp_path / "cohort.csv").read_text() for name in names.split())
    assert "P3_seg.nii: its name matches no subject's" in capsys.readouterr().err
    for cohort in (subjects, discover_subjects(tmp_path / "cohort.csv")):
        assert [{file.location.name: set(file.possible_contrasts) for file in row.unused} for row in cohort] == [
            {"P1_adc.nii": set(), "P1_tumor_mask.nii": set(), "P1_t2.mnc": {"t2"}},
            {"P2_t1_brain_seg.nii": set()},
        ]
