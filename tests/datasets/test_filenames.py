"""Tests for parsing subject IDs and image kinds from file names."""

import pytest

from recontrast.datasets.filenames import get_patient_id, parse_filename


@pytest.mark.parametrize(
    ("name", "subject", "kind"),
    [
        ("BraTS2021_00002_t1.nii.gz", "BraTS2021_00002", "t1"),
        ("BraTS2021_00002_t1ce.nii.gz", "BraTS2021_00002", "t1c"),
        ("BraTS-GLI-00005-000-t1n.nii.gz", "BraTS-GLI-00005-000", "t1"),
        ("BraTS-GLI-00005-000-t1c.nii.gz", "BraTS-GLI-00005-000", "t1c"),
        ("BraTS-GLI-00005-000-t2f.nii.gz", "BraTS-GLI-00005-000", "flair"),
        ("BraTS-GLI-00005-000-t2w.nii.gz", "BraTS-GLI-00005-000", "t2"),
        ("007_T2_FLAIR.NII", "007", "flair"),
        ("007_T1POST.mgz", "007", "t1c"),
        ("007_t1_gd.hdr", "007", "t1c"),
        ("007_post_t1.nii", "007", "t1c"),
        ("007_T1+C.nii", "007", "t1c"),
        ("GD_007_t1.nii", "GD_007", "t1"),
        ("007_t1_brain.nii", "007", "t1"),
        ("007_t1_brain_mask.nii", "007", "mask"),
        ("007_Seg.nii", "007", "seg"),
        ("sub-04_ses-1_ce-gad_run-1_T1w.nii.gz", "sub-04_ses-1", "t1c"),
        ("sub-04_acq-fast_T1w.nii.gz", "sub-04", "t1"),
        ("pt 01.v2 é_t2.nii", "pt 01.v2 é", "t2"),
        ("pt 01.v2.nii", "pt 01.v2", None),
        ("T2.nii", "", "t2"),
        ("007_gd_ax_t1.nii", "007", "t1c"),
        ("007_pre_gd_t1.nii", "007", "t1"),
        ("sub-04_acq-postop_T1w.nii.gz", "sub-04", "t1"),
        ("sub-a+b_ses-post_T1w.nii.gz", "sub-a+b_ses-post", "t1"),
        ("007_Ax_T1_FLAIR.nii", "007", "t1"),
        ("COR_FLAIR.nii", "", "flair"),
        ("GBM-01_11_segm.nii", "GBM-01_11", "seg"),
        ("VSD.Brain.XX.O.MR_T1c.54514.mha", "", "t1c"),
        ("VSD.Brain_3more.XX.O.OT.54517.mha", "", "seg"),
    ],
)
def test_parse_filename_returns_subject_and_kind(name, subject, kind):
    assert parse_filename(name) == (subject, kind)


def test_get_patient_id_strips_session():
    assert (
        get_patient_id("BraTS-GLI-00005-000")
        == get_patient_id("BraTS-GLI-00005-001")
        != get_patient_id("BraTS-GLI-00006-000")
    )
    assert get_patient_id("sub-04_ses-1") == get_patient_id("sub-04_ses-2") != get_patient_id("sub-040_ses-1")
