"""The skull, size, contrast and alignment checks, their overrides, and user-supplied masks."""

import numpy as np
import pytest
from helpers import apply_rigid_transform, compute_mean_absolute_difference, write_nifti
from nibabel.affines import from_matvec
from scipy import ndimage

from recontrast import RecontrastError, Volume, load
from recontrast.preprocessing.checks import may_include_skull
from recontrast.preprocessing.scan_statistics import compute_scan_statistics
from recontrast.transforms.intensity import extract_brain


def add_skull(volume, bone_mm=4, scalp_mm=5):
    """Surround the brain in `volume` with dark bone, a bright scalp and background noise."""
    distance = ndimage.distance_transform_edt(volume.data == 0, volume.spacing)
    mean_intensity = volume.data[volume.data > 0].mean()
    noise = np.abs(np.random.default_rng(0).normal(0, 0.02, volume.shape))
    scalp_mask = (distance > bone_mm) & (distance <= bone_mm + scalp_mm)
    return volume.with_data(volume.data + mean_intensity * (distance > 0) * (noise + 1.2 * scalp_mask))


@pytest.fixture(scope="module")
def padded_t1(t1):
    return Volume(np.pad(t1.data, 6), t1.affine, "t1")


@pytest.mark.parametrize(("bone_mm", "scalp_mm"), [(4, 5), (2, 4)])
def test_may_include_skull_detects_bone_and_scalp(padded_t1, bone_mm, scalp_mm):
    assert may_include_skull(compute_scan_statistics(extract_brain(add_skull(padded_t1, bone_mm, scalp_mm))))
    assert not may_include_skull(compute_scan_statistics(extract_brain(padded_t1)))


@pytest.mark.parametrize("mask_value", [1, 255, 0.9])
def test_skull_check_passes_with_mask(synthesize_t2, padded_t1, mask_value):
    mask = padded_t1.with_data(np.where(padded_t1.data > 0, mask_value, 0.1 if mask_value < 1 else 0))
    prediction = synthesize_t2(add_skull(padded_t1), mask=mask)
    assert compute_mean_absolute_difference(prediction, synthesize_t2(padded_t1)) < 1e-3


def test_resample_mask_accepts_other_grid_and_rejects_empty_mask(synthesize_t2, padded_t1):
    mask = Volume(padded_t1.data[::2, ::2, ::2] > 0, padded_t1.affine @ np.diag([2, 2, 2, 1]), "mask")
    assert np.mean((synthesize_t2(add_skull(padded_t1), mask=mask).data > 0) != (padded_t1.data > 0)) < 0.02
    with pytest.raises(RecontrastError, match="mask: the mask is empty"):
        synthesize_t2(padded_t1, mask=mask.with_data(0 * mask.data))


def test_skull_check_override_is_recorded_in_sidecar(run_synth, padded_t1, tmp_path):
    head_path = write_nifti(tmp_path / "t1.nii", add_skull(padded_t1).data, padded_t1.affine)
    _, sidecar = run_synth("--t1", head_path, "--to", "t2", "--allow", "skull", "--allow", "size")
    assert sidecar["Overrides"] == ["skull"]
    assert sidecar["SkullStripped"] is False


@pytest.mark.parametrize("slices", [slice(0, None), slice(22, 34)])
@pytest.mark.parametrize("suffix", ["T1w", "T2w", "FLAIR"])
def test_may_include_skull_detects_real_heads_and_slabs(shared_directory, suffix, slices):
    head = load(shared_directory / f"data/wild/bids/sub-04/ses-1/anat/sub-04_ses-1_{suffix}.nii.gz")
    head = head.crop((slice(0, None), slice(0, None), slices)).to_canonical()
    assert may_include_skull(compute_scan_statistics(extract_brain(head)))


def test_check_scan_accepts_freesurfer_brain(synthesize_t2, shared_directory):
    brain = load(shared_directory / "data/wild/brainmask.mgz")
    prediction = synthesize_t2(brain)
    assert prediction.has_same_grid(brain)
    assert np.mean((prediction.data > 0) != (brain.data > 0)) < 1e-3


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1, 1, 0.02), (4, 4, 10)])
def test_size_check_rejects_wrong_voxel_size(synthesize_t2, template, spacing):
    with pytest.raises(RecontrastError, match="implausible size"):
        synthesize_t2(Volume(template.data[::2, ::2, ::5], np.diag([*spacing, 1])))


def test_size_check_rejects_wrong_slice_thickness_and_accepts_slab(synthesize_t2, t1):
    with pytest.raises(RecontrastError, match="implausible size"):
        synthesize_t2(Volume(t1.data[:, :, ::4], t1.affine))
    assert synthesize_t2(Volume(t1.data[:, :, 35:55], t1.affine)).data.any()


def test_contrast_check_rejects_t2_passed_as_t1_unless_allowed(synthesize_t2, scans):
    with pytest.raises(RecontrastError, match=r"t2: it was passed as T1 but looks like T2.*--allow contrast"):
        synthesize_t2(scans["t2"])
    assert synthesize_t2(scans["t2"], allow=["contrast"]).data.any()


@pytest.mark.parametrize(
    "transform", [{"shift": (2, 0, 0)}, {"shift": (0, 0, -2)}, {"degrees": (0, 3, 0)}, {"shift": (300, 0, 0)}]
)
def test_alignment_check_without_extra_names_both_scans(no_extras, synthesize_t2, scans, transform):
    with pytest.raises(RecontrastError, match=r"flair: it is not aligned with t1; register.*\[clinical\]"):
        synthesize_t2(scans["t1"], flair=apply_rigid_transform(scans["flair"], **transform))


def test_alignment_check_detects_shift_under_shared_mask(no_extras, synthesize_t2, scans):
    mask = scans["t1"].with_data(ndimage.binary_erosion(scans["t1"].data > 0, iterations=3))
    with pytest.raises(RecontrastError, match="not aligned"):
        synthesize_t2(scans["t1"], flair=apply_rigid_transform(scans["flair"], shift=(0, 2, 0)), mask=mask)


def test_alignment_check_detects_2_mm_shift_of_real_thick_slices(no_extras, synthesize_t2, brats_paths):
    flair = load(brats_paths["flair"])
    thick_data = flair.data.reshape(240, 240, 31, 5).mean(axis=3)
    thick_flair = Volume(thick_data, flair.affine @ from_matvec(np.diag([1, 1, 5]), [0, 0, 2]))
    assert synthesize_t2(brats_paths["t1"], flair=thick_flair).has_same_grid(flair)
    with pytest.raises(RecontrastError, match="not aligned"):
        synthesize_t2(brats_paths["t1"], flair=apply_rigid_transform(thick_flair, shift=(0, 0, 2)))
