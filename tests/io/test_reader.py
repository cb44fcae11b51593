"""Tests for loading volumes, compared with nibabel, and for invalid files."""

import gzip
import tempfile
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recontrast import RecontrastError, load, save

DATA = np.random.default_rng(0).uniform(0, 100, (9, 10, 11)).astype(np.float32)
AFFINE = np.array([[0, 0, -2.5, 30], [1.2, 0, 0, -40], [0, 0.8, 0, 5], [0, 0, 0, 1]])
NIFTI_BYTES = nib.Nifti1Image(DATA, AFFINE).to_bytes()


@pytest.mark.parametrize(
    ("name", "image_class"),
    [
        ("a.nii", nib.Nifti1Image),
        ("pt 01.v2 é.NII.GZ", nib.Nifti1Image),
        ("a.nii.gz", nib.Nifti2Image),
        ("a.hdr", nib.Nifti1Pair),
        ("a.img", nib.Nifti2Pair),
        ("a.mgz", nib.MGHImage),
    ],
)
def test_load_and_save_match_nibabel(tmp_path, name, image_class):
    image_class(DATA, AFFINE).to_filename(tmp_path / name)
    volume = load(tmp_path / name)
    assert np.array_equal(volume.data, DATA)
    assert np.allclose(volume.affine, AFFINE, atol=1e-5)

    save(volume, tmp_path / "copy" / name, nifti2="2" in image_class.__name__)
    copy = nib.load(tmp_path / "copy" / name)
    assert type(copy) is image_class
    assert np.array_equal(copy.get_fdata(), DATA)
    assert np.allclose(copy.affine, AFFINE, atol=1e-5)


def test_load_scaled_big_endian_integers(tmp_path):
    image = nib.Nifti1Image(DATA, AFFINE, nib.Nifti1Header(endianness=">"))
    image.set_data_dtype(">i2")
    nib.save(image, tmp_path / "a.nii")
    assert np.allclose(load(tmp_path / "a.nii").data, DATA, atol=0.01)


def test_load_analyze_warns_of_missing_orientation(tmp_path):
    nib.AnalyzeImage(DATA, np.diag([-2, 2, 2, 1])).to_filename(tmp_path / "a.hdr")
    volume = load(tmp_path / "a.img")
    assert np.array_equal(volume.data, DATA)
    assert "no orientation" in volume.notes[0]


def replace_header_field(name, value):
    header = nib.Nifti1Header(NIFTI_BYTES[:348])
    header[name] = value
    return header.binaryblock + NIFTI_BYTES[348:]


def flip_bit(content):
    return content[:2000] + bytes([content[2000] ^ 1]) + content[2001:]


INVALID_FILES = {
    "empty.nii.gz": (b"", "empty"),
    "text.nii.gz": (b"not a scan\n" * 99, "not a readable image"),
    "picture.png": (b"\x89PNG" + bytes(500), "not a readable image"),
    "cut.nii": (NIFTI_BYTES[:-100], "truncated"),
    "cut.nii.gz": (gzip.compress(NIFTI_BYTES)[:-500], "truncated"),
    "cut_early.nii.gz": (gzip.compress(NIFTI_BYTES)[:100], "damaged"),
    "cut.mgz": (gzip.compress(nib.MGHImage(DATA, AFFINE).to_bytes())[:-500], "truncated"),
    "bit.nii.gz": (flip_bit(gzip.compress(NIFTI_BYTES, 0)), "damaged"),
    "huge.nii": (replace_header_field("dim", [3, 30000, 30000, 30000, 1, 1, 1, 1]), "above the limit"),
    "negative.nii": (replace_header_field("dim", [3, -9, 10, 11, 1, 1, 1, 1]), "3D"),
    "flat.nii": (replace_header_field("dim", [2, 9, 10, 1, 1, 1, 1, 1]), "3D"),
    "type.nii": (replace_header_field("datatype", 999), "header is damaged"),
    "singular.nii": (replace_header_field("srow_x", 0), "not an invertible"),
    "nan.nii": (replace_header_field("srow_x", np.nan), "not an invertible"),
    "complex.nii": (nib.Nifti1Image(DATA.astype(np.complex64), AFFINE).to_bytes(), "not real numbers"),
    "lone.hdr": (nib.Nifti1Pair(DATA, AFFINE).header.binaryblock, "pair is missing"),
    "absent.nii": (None, "no such file"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_load_invalid_file_reports_path_and_cause_in_one_line(run_cli, tmp_path, name):
    content, cause = INVALID_FILES[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = run_cli("synth", "--t1", tmp_path / name, "-o", tmp_path / "out")
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"Error: {tmp_path / name}: ")
    assert cause in line.split(name)[1]
    assert not (tmp_path / "out").exists()


@settings(max_examples=300)
@given(changes=st.dictionaries(st.integers(0, 351), st.integers(0, 255), min_size=1, max_size=6))
def test_load_corrupted_header_raises_only_recontrast_error(changes):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "a.nii")
        path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(NIFTI_BYTES)))
        try:
            name_or_error = load(path).name
        except RecontrastError as error:
            name_or_error = str(error)
    assert name_or_error.startswith(str(path))
    assert "\n" not in name_or_error


@given(slope=st.integers(1, 1000), intercept=st.integers(-1000, 1000), description=st.binary(max_size=80))
def test_load_applies_valid_header_mutations(tmp_path_factory, slope, intercept, description):
    header = nib.Nifti1Header(NIFTI_BYTES[:348])
    header.set_slope_inter(slope, intercept)
    header["descrip"] = description
    path = tmp_path_factory.getbasetemp() / "mutated.nii"
    path.write_bytes(header.binaryblock + NIFTI_BYTES[348:])
    volume = load(path)
    assert np.allclose(volume.data, DATA.astype(float) * slope + intercept, atol=1e-3)
    assert np.allclose(volume.affine, AFFINE)


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
def test_load_rejects_oversized_header_before_allocating(tmp_path, name):
    header = nib.Nifti1Header()
    header.set_data_shape((640, 640, 640))
    header.set_data_dtype(np.float64)
    header["vox_offset"] = 352
    content = header.binaryblock + bytes(1000)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    tracemalloc.start()
    try:
        with pytest.raises(RecontrastError, match=r"truncated .* 2,097,152,000 bytes"):
            load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
