"""Tests for when discovery reads voxels, and how it combines them with names and tags."""

import numpy as np
import pytest
from dicom_helpers import T1_TAGS, write_dicom_series
from helpers import read_csv, write_nifti
from io_helpers import summarize_subjects

from recontrast import Contrast, Volume, load, scan
from recontrast.datasets import voxels
from recontrast.datasets.discovery import discover_subjects
from recontrast.transforms.classification import Classification

PROBABILITIES = {
    **{contrast.value: {contrast: 1.0} for contrast in Contrast},
    "other": {},
    "uncertain": {Contrast.T1: 0.4, Contrast.T1C: 0.6},
}


def make_volume(content):
    """Return a volume whose constant intensity encodes `content`, a key of `PROBABILITIES`."""
    return Volume(np.full((10, 10, 10), 1.0 + list(PROBABILITIES).index(content)), np.diag([8.0, 8, 8, 1]))


def write_volumes(root, contents):
    for name, content in contents.items():
        write_nifti(root / f"{name}.nii", make_volume(content).data, make_volume(content).affine)


@pytest.fixture
def classified(monkeypatch):
    """Replace the classifier with the inverse of `make_volume`, and return the list of contents that it has seen."""
    contents = []

    def classify_scan(volume):
        contents.append(content := list(PROBABILITIES)[round(volume.data.max()) - 1])
        probabilities = dict.fromkeys(Contrast, 0.0) | PROBABILITIES[content]
        return Classification(probabilities, 1 - sum(probabilities.values()), 1, 0)

    monkeypatch.setattr(voxels, "classify_scan", classify_scan)
    return contents


@pytest.mark.parametrize(
    ("contents", "read_count"),
    [
        ({"t1": "t1", "t1ce": "t1c", "AX_T2": "t2", "T2_FLAIR": "flair"}, 0),
        ({"T1": "t1", "T1_med_kontrast": "t1c"}, 1),
        ({"T1_utan_contrast": "t1", "Ax_T1_FLAIR_gd": "t1c"}, 2),
        ({"T1": "t1", "sequence7": "flair"}, 1),
        ({"first": "t2", "second": "t1"}, 2),
        ({"sub-1_run-1_T1w": "t1", "sub-1_run-2_T1w": "t1c"}, 2),
        ({"sub-1_acq-postgd_T1w": "t1c", "sub-1_FLAIR": "flair"}, 1),
    ],
)
def test_discover_subjects_reads_only_open_scans(classified, tmp_path, contents, read_count):
    write_volumes(tmp_path / "P1", contents)
    [subject] = discover_subjects(tmp_path)
    assert {path.stem: kind for kind, path in subject.files.items()} == contents
    assert len(classified) == read_count


def test_discover_subjects_skips_voxels_that_cannot_change_selection(classified, tmp_path):
    write_volumes(tmp_path, {f"a_{contrast}": contrast for contrast in Contrast} | {"a_x": "t2", "a_t2_old": "t2"})
    [subject] = discover_subjects(tmp_path)
    assert (classified, [file.possible_contrasts for file in subject.unused]) == ([], [set(), set()])


def test_discover_subjects_separates_unnamed_scans_of_one_contrast(classified, tmp_path):
    write_volumes(tmp_path / "scans", {"IXI002": "t1", "IXI012": "t1"})
    assert summarize_subjects(tmp_path) == {"IXI002": "t1", "IXI012": "t1"}


def test_discover_subjects_lists_possible_contrasts_of_unused_files(classified, tmp_path):
    write_volumes(tmp_path, {"a_t2": "t2", "a_x": "uncertain", "a_flair_roi": "other"})
    write_nifti(tmp_path / "a_y.nii", np.ones((4, 4, 4, 9)), np.eye(4))
    write_nifti(tmp_path / "a_mask.nii", np.ones((30, 30, 30)), np.eye(4))
    (tmp_path / "a_z.nii").write_bytes((tmp_path / "a_x.nii").read_bytes()[:500])
    [subject] = discover_subjects(tmp_path)
    assert list(subject.files) == ["t2"]
    assert {file.location.stem: set(file.possible_contrasts) for file in subject.unused} == {
        **dict.fromkeys(["a_flair_roi", "a_mask", "a_y"], frozenset()),
        "a_x": {"t1", "t1c"},
        "a_z": {"t1", "t1c", "flair"},
    }


@pytest.mark.parametrize(("content", "reading"), [("t2", "T2, p = 1.00"), ("uncertain", "T1c, p = 0.60")])
def test_scan_marks_conflict_ambiguous_until_manifest_is_edited(classified, tmp_path, content, reading):
    write_volumes(tmp_path / "data", {"a_t1_xyz": content})
    [subject] = scan(tmp_path / "data", output=(table := tmp_path / "cohort.csv"))
    assert f"T1 by its name or tags, but by its voxels {reading}" in subject.problem
    assert "is ambiguous" in discover_subjects(table)[0].problem
    assert read_csv(table)[0]["t1"] == "? data/a_t1_xyz.nii"
    table.write_text(table.read_text().replace("? ", ""))
    assert summarize_subjects(table) == {"a": "t1"}


@pytest.mark.parametrize(
    ("series", "read_count"),
    [
        ({"t1": {"SeriesDescription": "T1 bez kontrastu", "ContrastBolusAgent": "Gadovist"}}, 1),
        ({"t1c": {"SeriesDescription": "T1 造影", "SpecificCharacterSet": "ISO_IR 192"}}, 1),
        ({"t1": {"ContrastBolusAgent": "keine"}}, 1),
        ({"t1": {"SeriesDescription": "T2"}}, 1),
        ({"t1": {}, "t1c": {}}, 2),
        ({"t1": {"ContrastBolusAgent": "N/A"}, "t1c": {"ContrastBolusIngredient": "GADOLINIUM"}}, 0),
        ({"t1": {"SeriesDescription": "T1 xyz"}, "t1c": {"SeriesDescription": "T1 xyz", "ContrastBolusVolume": 9}}, 0),
        ({"t1c": {"SeriesDescription": "T1 post", "PatientName": "GBM_POST_012"}}, 0),
    ],
)
def test_discover_subjects_reads_only_open_series(classified, tmp_path, series, read_count):
    for content, tags in series.items():
        write_dicom_series(tmp_path, make_volume(content), T1_TAGS | tags)
    [subject] = discover_subjects(tmp_path)
    assert list(subject.scans) == list(series)
    assert all(load(subject.scans[name]).data.max() == pytest.approx(make_volume(name).data.max()) for name in series)
    assert len(classified) == read_count
    assert "post" not in " ".join(subject.reasons)


def test_discover_subjects_classifies_real_scans_without_names(brats_paths, tmp_path):
    for index, path in enumerate(brats_paths.values()):
        (tmp_path / f"image{index}.nii.gz").symlink_to(path)
    [subject] = discover_subjects(tmp_path)
    assert {kind: path.resolve() for kind, path in subject.files.items()} == {
        contrast: brats_paths[contrast].resolve() for contrast in Contrast
    }
    assert [(file.location.name, file.possible_contrasts) for file in subject.unused] == [("image4.nii.gz", set())]
