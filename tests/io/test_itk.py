"""Tests for NRRD and MetaImage files."""

import pytest
import SimpleITK
from helpers import apply_rigid_transform, write_nifti
from io_helpers import assert_volumes_close

from recontrast import RecontrastError, Volume, load, save


@pytest.mark.parametrize("extension", [".nrrd", ".mha"])
def test_itk_round_trip_preserves_geometry_and_label(baseline_t2, tmp_path, extension):
    oblique = apply_rigid_transform(baseline_t2, (10, 20, 5))
    SimpleITK.WriteImage(
        SimpleITK.ReadImage(write_nifti(tmp_path / "a.nii", oblique.data, oblique.affine)), tmp_path / f"a{extension}"
    )
    assert_volumes_close(load(tmp_path / f"a{extension}"), oblique, 0)
    save(Volume(oblique.data, oblique.affine, label=baseline_t2.label), tmp_path / f"b{extension}")
    assert load(tmp_path / f"b{extension}").label == baseline_t2.label
    assert_volumes_close(load(tmp_path / f"b{extension}"), oblique, 0)
    for name in "ab":
        (path := tmp_path / f"{name}{extension}").write_bytes(path.read_bytes()[:-9000])
        with pytest.raises(RecontrastError, match="truncated or damaged"):
            load(path)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.nrrd", "NRRD0004\ntype: double\ndimension: 3\nsizes: 640 640 640\nendian: little\nencoding: gzip\n\n"),
        (
            "a.mha",
            "NDims = 3\nCompressedData = True\nDimSize = 640 640 640\nElementType = MET_DOUBLE\n"
            "ElementDataFile = LOCAL\n",
        ),
    ],
    ids=["nrrd", "mha"],
)
def test_load_rejects_header_that_exceeds_file_size(tmp_path, name, header):
    (tmp_path / name).write_text(f"{header}voxels")
    with pytest.raises(RecontrastError, match="requires 2,097,152,000 bytes"):
        load(tmp_path / name)
