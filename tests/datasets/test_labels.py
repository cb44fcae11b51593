"""Resolution and conversion of label schemes."""

import json

import numpy as np
import pytest
from helpers import write_nifti

from recontrast import RecontrastError, Volume, load
from recontrast.datasets.labels import (
    LABEL_SCHEMES,
    convert_labels,
    load_label_scheme,
    resolve_label_scheme,
    standardize_labels,
)
from recontrast.errors import UsageError

DECATHLON_LABELS = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}


def make_volume(values, name="the volume"):
    """Return a volume whose planes along axis 0 have the constant `values`."""
    return Volume(np.multiply.outer(values, np.ones((2, 2))), np.eye(4), name)


def get_standard_values(labels, *arguments, **options):
    converted, _ = standardize_labels(labels, resolve_label_scheme(labels, *arguments, **options))
    return converted.data[:, 0, 0].tolist()


def write_dataset(directory, labels):
    (path := directory / "dataset.json").write_text(json.dumps({"labels": labels}))
    return path


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("VSD.Brain_3more.XX.O.OT.54517.mha", [1, 2, 3, 4], [1, 2, 1, 3]),
        ("brats_tcia_pat105_0001/seg.mha", [1, 2, 3, 4], [1, 2, 1, 3]),
        ("Brats18_2013_2_1_seg.nii", [1, 2, 4], [1, 2, 3]),
        ("BraTS19_CBICA_ASK_1_seg.nii", [1, 2, 4], [1, 2, 3]),
        ("BraTS20_Training_001_seg.nii", [1, 2, 4], [1, 2, 3]),
        ("data/BraTS2021_00495/seg.nii", [1, 2, 4], [1, 2, 3]),
        ("UCSF-PDGM-0004_tumor_segmentation.nii", [1, 2, 4], [1, 2, 3]),
        ("sub-BraTSSSA00002000_dseg.nii", [1, 2, 3], [1, 2, 3]),
        ("BraTS-GLI-00005-000-seg.nii", [1, 2, 3], [1, 2, 3]),
        ("BraTS-GLI-00005-100-seg.nii", [1, 2, 4], [1, 2, 0]),
        ("BraTS-PED-00001-000-seg.nii", [1, 2, 3, 4], [3, 1, 1, 2]),
        ("BRATS_001.nii.gz", [1, 2, 3], [2, 1, 3]),
    ],
)
def test_resolve_label_scheme_uses_collection_id(name, values, expected):
    assert get_standard_values(make_volume(values, name)) == expected


@pytest.mark.parametrize(
    ("name", "values", "expected_reason"),
    [
        ("p01_seg.nii", [1, 2, 4], "is unknown"),
        ("BraTS2021_00495/old/seg.nii", [1, 2, 4], "is unknown"),
        ("BraTS2021_00495.nii", [1, 2, 3], "labels 1, 2, 3 contradict the collection's scheme, brats2021"),
        ("BraTS-GLI-00005-000-seg.nii", [1, 2, 4], "contradict"),
        ("BraTS-PED-00001-000-seg.nii", [1, 2, 3], "may be brats2023 or brats-ped2024"),
    ],
)
def test_resolve_label_scheme_keeps_only_whole_tumour_if_ambiguous(name, values, expected_reason):
    labels = make_volume([0, *values], name)
    assert expected_reason in resolve_label_scheme(labels).warning
    assert get_standard_values(labels) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("t1c_values", "expected_name"),
    [([1, 0.8, 1, 1.6], "brats2023"), ([1, 1.6, 1, 0.5], "brats-ped2024"), ([1, 1, 1, 1.02], "whole")],
)
def test_resolve_label_scheme_separates_paediatric_schemes_by_t1c(t1c_values, expected_name):
    labels = make_volume([0, 1, 2, 3], "BraTS-PED-00001-000-seg.nii")
    assert resolve_label_scheme(labels, t1c=make_volume(t1c_values)).name == expected_name


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (DECATHLON_LABELS, [2, 1, 3]),
        ({"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}, [2, 1, 3]),
        ({"background": 0, "ET": [1], "TC": [1, 3], "WT": [1, 2, 3]}, [3, 2, 1]),
        ({"non_enhancing_FLAIR_hyperintensity": 1, "Resection cavity": "2", "Contrast-enhancing": 3}, [2, 0, 3]),
        ({"background": 0, "NCR/NET": 1, "peritumoral oedema": 2, "ignore": 3}, [1, 2, 0]),
        ({"background": 0, "class 1": 1, "class 2": 2, "enhancing": 3}, [1, 1, 1]),
        ({"background": 0, "whole tumor": [1, 2, 3], "enhancing tumor": 3}, [1, 1, 1]),
    ],
)
def test_resolve_label_scheme_prefers_dataset_json_to_collection(tmp_path, entries, expected):
    write_dataset(tmp_path, entries)
    path = write_nifti(tmp_path / "labelsTr" / "BraTS-GLI-00005-000.nii", make_volume([1, 2, 3]).data, np.eye(4))
    assert get_standard_values(load(path)) == expected
    assert get_standard_values(load(path), "BraTS2023") == [1, 2, 3]


def test_resolve_label_scheme_rejects_undefined_values():
    with pytest.raises(RecontrastError, match=r"labels 1, 2\.5, 4, but the scheme brats2023 defines 1, 2, 3"):
        resolve_label_scheme(make_volume([1, 2.5, 4]), "brats2023")


def test_load_label_scheme_rejects_invalid_source(tmp_path):
    with pytest.raises(UsageError, match=r"must be one of brats2015.*got 'brats'"):
        load_label_scheme("brats")
    with pytest.raises(UsageError, match='"labels" is missing'):
        load_label_scheme(write_dataset(tmp_path, None))
    with pytest.raises(RecontrastError, match="'edema' must be an integer"):
        load_label_scheme(write_dataset(tmp_path, {"edema": [[1]]}))


@pytest.mark.parametrize(
    ("source", "entries", "expected"),
    [
        ("brats2024", DECATHLON_LABELS, [0, 2, 1, 3, 0]),
        ("brats-ped2024", DECATHLON_LABELS, [0, 3, 2, 2, 1]),
        ("brats2024", {"background": 0, "enhancing": 1}, [0, 0, 0, 1, 0]),
        ("brats2024", {"background": 0, "tumour": 2}, [0, 2, 2, 2, 0]),
        ("whole", {"background": 0, "tumour": 1}, [0, 1, 1, 1, 1]),
    ],
)
def test_convert_labels_writes_values_of_target(tmp_path, source, entries, expected):
    target = load_label_scheme(write_dataset(tmp_path, entries))
    assert convert_labels(make_volume(range(5)), LABEL_SCHEMES[source], target).data[:, 0, 0].tolist() == expected


def test_convert_labels_rejects_unknown_subregions():
    labels = make_volume([1, 2, 4])
    with pytest.raises(RecontrastError, match="cannot be converted to those of decathlon"):
        convert_labels(labels, resolve_label_scheme(labels), LABEL_SCHEMES["decathlon"])
