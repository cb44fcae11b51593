"""Tests for saving volumes."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK

from recontrast import RecontrastError, Volume, load, save

DATA = np.arange(990, dtype=np.float32).reshape(9, 10, 11)
AFFINE = np.array([[0, 0, -2.5, 30], [1.2, 0, 0, -40], [0, 0.8, 0, 5], [0, 0, 0, 1]])


def test_save_geometry_matches_simpleitk(tmp_path):
    save(Volume(DATA, AFFINE), tmp_path / "a.nii.gz")
    image = SimpleITK.ReadImage(tmp_path / "a.nii.gz")
    assert image[2, 3, 4] == DATA[2, 3, 4]
    lps = image.TransformIndexToPhysicalPoint((2, 3, 4))
    assert np.allclose(np.multiply(lps, [-1, -1, 1]), nib.affines.apply_affine(AFFINE, (2, 3, 4)), atol=1e-4)


def test_save_drops_source_header_text(tmp_path):
    image = nib.Nifti1Image(DATA, AFFINE)
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = "SECRET"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"SECRET"))
    nib.save(image, tmp_path / "a.nii")
    save(load(tmp_path / "a.nii"), tmp_path / "b.nii")
    assert b"SECRET" not in (tmp_path / "b.nii").read_bytes()


def test_save_preserves_label_or_raises(tmp_path):
    volume = Volume(DATA, AFFINE, label="SYNTHETIC T2")
    save(volume, tmp_path / "a.hdr")
    assert load(tmp_path / "a.hdr").label == volume.label
    with pytest.raises(RecontrastError, match="cannot store the synthetic label"):
        save(volume, tmp_path / "a.mgz")
