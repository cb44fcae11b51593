"""Tests for discovery in BIDS datasets."""

import pytest
from io_helpers import create_empty_files, summarize_subjects

from recontrast.datasets.discovery import discover_subjects


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sub-1/anat/sub-1_acq-postop_T1w", "t1"),
        ("sub-1/anat/sub-1_acq-pregad_part-mag_T1w", "t1"),
        ("sub-1/anat/sub-1_ce-none_T1w", "t1"),
        ("sub-1/anat/sub-1_ce-gadovist_T1w", "t1c"),
        ("sub-1/anat/sub-1_part-real_T1w", None),
        ("sub-1/anat/sub-1_inv-1_MP2RAGE", None),
        ("sub-1/anat/sub-1_T1map", None),
        ("sub-1/fmap/sub-1_magnitude1", None),
        ("derivatives/x/sub-1/anat/sub-1_desc-preproc_T1w", None),
        ("derivatives/x/sub-1/anat/sub-1_desc-brain_mask", "mask"),
        ("derivatives/x/sub-1/anat/sub-1_space-MNI152Lin_desc-brain_mask", None),
        ("derivatives/x/sub-1/func/sub-1_task-rest_desc-brain_mask", None),
        ("derivatives/x/sub-1/anat/sub-1_label-L_desc-lesion_mask", None),
        ("derivatives/x/sub-1/anat/sub-1_dseg", None),
        ("derivatives/x/sub-1/anat/sub-1_desc-tumor_dseg", "seg"),
    ],
)
def test_discover_subjects_reads_entities_and_suffix(tmp_path, name, kind):
    create_empty_files(tmp_path / "raw", "dataset_description.json", "sub-1/anat/sub-1_T2w.nii", f"{name}.nii")
    [subject] = discover_subjects(tmp_path)
    assert set(subject.files) == {"t2", kind} - {None}
    assert [file.possible_contrasts for file in subject.unused] == ([] if kind else [frozenset()])


def test_discover_subjects_inherits_sidecars(tmp_path):
    create_empty_files(tmp_path, *(f"sub-{label}/anat/sub-{label}_T1w.nii" for label in ("1", "2", "a+b")))
    (tmp_path / "T1w.json").write_text('{"ContrastBolusIngredient": "GADOLINIUM"}')
    (tmp_path / "acq-other_T1w.json").write_text('{"Modality": "CT"}')
    (tmp_path / "sub-2/sub-2_T1w.json").write_text('{"ContrastBolusIngredient": "n/a"}')
    assert summarize_subjects(tmp_path) == {"sub-1": "t1c", "sub-2": "t1", "sub-a+b": "t1c"}


def test_discover_subjects_rejects_sidecars_that_differ_in_patient_id(tmp_path):
    for suffix in ("T1w", "T2w"):
        create_empty_files(tmp_path, f"sub-1_{suffix}.nii")
        (tmp_path / f"sub-1_{suffix}.json").write_text(f'{{"PatientID": "{suffix}"}}')
    assert "differ in PatientID" in summarize_subjects(tmp_path)["sub-1"]
