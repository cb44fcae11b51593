"""Tests for subject discovery in directories."""

import json

import numpy as np
import pytest
from helpers import write_nifti
from io_helpers import create_empty_files, summarize_subjects

from recontrast import RecontrastError, load, save, scan
from recontrast.datasets.discovery import discover_subjects


def test_discover_subjects_recurses_and_ignores_unrelated_files(tmp_path):
    create_empty_files(
        tmp_path, "HGG/a/a_t1.nii.gz", "HGG/a/a_t2.nii.gz", "HGG/a/a_seg.nii.gz", "007/T1.hdr", "007/T1.img"
    )
    create_empty_files(
        tmp_path, "007/mask.nii", "HGG/a/._a_flair.nii.gz", "notes.txt", "out/sub-a_desc-synth_FLAIR.nii.gz"
    )
    create_empty_files(
        tmp_path, "T1/pt 01.v2.nii", "T2/pt 01.v2.nii", "José_T2_FLAIR.NII", "__MACOSX/b_t1.nii", "HGG/a/a_adc.nii"
    )
    (tmp_path / "HGG" / "loop").symlink_to(tmp_path)
    assert summarize_subjects(tmp_path) == {"007": "t1 mask", "José": "flair", "a": "t1 t2 seg", "pt 01.v2": "t1 t2"}
    with pytest.raises(RecontrastError, match="no scans found"):
        discover_subjects(tmp_path / "out")


def test_discover_subjects_in_all_brats_layouts(tmp_path):
    legacy_names = (
        "VSD.Brain.XX.O.MR_T1.1",
        "VSD.Brain.XX.O.MR_T1c.2",
        "VSD.Brain.XX.O.MR_Flair.3",
        "VSD.Brain_3more.XX.O.OT.4",
    )
    create_empty_files(tmp_path, *(f"brats_2013_pat0001_1/{name}/{name}.mha" for name in legacy_names))
    create_empty_files(
        tmp_path, *(f"Brats18_2013_2_1/Brats18_2013_2_1_{suffix}.nii.gz" for suffix in ("t1", "t1ce", "flair", "seg"))
    )
    create_empty_files(tmp_path, *(f"x/BraTS-GLI-00005-000-{suffix}.nii.gz" for suffix in ("t1n", "t1c", "t2f", "seg")))
    assert summarize_subjects(tmp_path) == dict.fromkeys(
        ["brats_2013_pat0001_1", "Brats18_2013_2_1", "BraTS-GLI-00005-000"], "t1 t1c flair seg"
    )


def test_discover_subjects_in_bids_reads_sidecars_and_skips_derived_scans(tmp_path):
    create_empty_files(
        tmp_path, "dataset_description.json", "derivatives/prep/sub-1/anat/sub-1_desc-preproc_T1w.nii.gz"
    )
    create_empty_files(
        tmp_path,
        *(f"sub-1/anat/sub-1_{suffix}.nii.gz" for suffix in ("T1w", "ce-gad_T1w", "T2starw", "part-phase_T2w")),
    )
    create_empty_files(
        tmp_path, "sub-2/ses-a/anat/sub-2_ses-a_T1w.nii", "derivatives/prep/sub-1/anat/sub-1_desc-brain_mask.nii"
    )
    (tmp_path / "sub-2/ses-a/anat/sub-2_ses-a_T1w.json").write_text('{"ContrastBolusIngredient": "GADOLINIUM"}')
    assert summarize_subjects(tmp_path) == {"sub-1": "t1 t1c mask", "sub-2_ses-a": "t1c"}


def test_discover_subjects_by_sequence_description(tmp_path):
    create_empty_files(
        tmp_path,
        "a/t2_space_dark-fluid_sag.nii",
        "a/t1_mprage_tra.nii",
        "a/5_head.nii",
        "b_t2_tse_tra.nii",
        "c_t1_se_ax_gd.nii",
    )
    (tmp_path / "a/5_head.json").write_text('{"SeriesDescription": "head", "RepetitionTime": 4, "EchoTime": 0.1}')
    assert summarize_subjects(tmp_path) == {"a": "t1 t2 flair", "b": "t2", "c": "t1c"}


def test_discover_subjects_reads_channel_order_from_dataset_json(tmp_path):
    data = np.arange(1.0, 5) * np.ones((4, 5, 6, 4))
    datasets = {"decathlon": {"modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}}}
    datasets["nnunet"] = {"channel_names": {"0": "T2", "1": "ADC", "2": "T1"}}
    write_nifti(tmp_path / "decathlon/imagesTr/BRATS_001.nii.gz", data, np.eye(4))
    write_nifti(tmp_path / "decathlon/labelsTr/BRATS_001.nii.gz", data[..., 0], np.eye(4))
    for channel in range(3):
        write_nifti(tmp_path / f"nnunet/imagesTs/case_7_{channel:04}.nii.gz", data[..., channel], np.eye(4))
    for name, fields in datasets.items():
        (tmp_path / name / "dataset.json").write_text(json.dumps(fields))
    scan(tmp_path, output=tmp_path / "cohort.csv")
    for cohort in (tmp_path, tmp_path / "cohort.csv"):
        values = {
            subject.id: {kind: load(file).data.mean() for kind, file in subject.files.items()}
            for subject in discover_subjects(cohort)
        }
        assert values == {"BRATS_001": {"flair": 1, "t1": 2, "t1c": 3, "t2": 4, "seg": 1}, "case_7": {"t2": 1, "t1": 3}}
    with pytest.raises(RecontrastError, match=r"must be in \[0, 3\], got 4"):
        load(tmp_path / "decathlon/imagesTr/BRATS_001.nii.gz#4")


def test_discover_subjects_separates_same_id_in_different_directories(tmp_path):
    create_empty_files(tmp_path, "one/scan_t1.nii", "two/scan_t2.nii", "p1/visit/T1.nii", "p2/visit/T2.nii")
    assert list(summarize_subjects(tmp_path)) == ["one/scan", "p1_ses-visit", "p2_ses-visit", "two/scan"]


def test_discover_subjects_flags_output_name_collisions(tmp_path):
    create_empty_files(tmp_path, "007_t1.nii", "sub-007_T1w.nii", "b_t1.nii")
    assert ["same output name" in text for text in summarize_subjects(tmp_path).values()] == [True, False, True]


def test_discover_subjects_detects_renamed_synthetic_scan(baseline_t2, t1, tmp_path):
    for name in ("a_t1.nii", "a_T2w.nii", "b_t1.nii"):
        write_nifti(tmp_path / name, t1.data, t1.affine)
    for name in ("a_t2.nii", "b_t2.nii"):
        save(baseline_t2, tmp_path / name)
    a, b = discover_subjects(tmp_path)
    assert (a.scans["t2"].name, list(b.scans), list(b.synthetic)) == ("a_T2w.nii", ["t1"], ["t2"])
    assert [(file.location.name, file.reason) for file in b.unused] == [("b_t2.nii", "it is synthetic")]
