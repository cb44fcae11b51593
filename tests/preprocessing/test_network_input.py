"""The round trip from any orientation, voxel size and header to the network's grid and back."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from helpers import apply_rigid_transform, compute_mean_absolute_difference, make_sphere, write_nifti
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from recontrast import Contrast, RecontrastError, Volume, load
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.network_input import build_network_input
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.transforms.pose import estimate_pose

ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def resample_with_scipy(volume, shape, spacing):
    """Resample `volume` to an axis-aligned grid of `shape` and `spacing` with the same centre."""
    affine = from_matvec(np.diag(spacing), volume.get_corners().mean(axis=0) - np.subtract(shape, 1) * spacing / 2)
    mapping = np.linalg.inv(volume.affine) @ affine
    return Volume(ndimage.affine_transform(volume.data, mapping, output_shape=shape, order=0), affine, volume.name)


def test_synthesize_is_equivariant_to_all_48_orientations(synthesize_t2, t1):
    healthy = resample_with_scipy(t1, (42, 52, 44), [3.0, 3.0, 3.0])
    _, lesion_distance = make_sphere(healthy.shape, healthy.affine, 1, centre=(-25, -10, 20))
    image = nib.Nifti1Image(healthy.data * np.where(lesion_distance < 12, 0.5, 1), healthy.affine)
    expected = synthesize_t2(Volume(image.get_fdata(), image.affine))
    difference = np.abs(expected.data - synthesize_t2(healthy).data)
    assert lesion_distance.flat[difference.argmax()] < 15
    for orientation in ORIENTATIONS:
        reoriented = image.as_reoriented(orientation)
        prediction = synthesize_t2(Volume(reoriented.get_fdata(), reoriented.affine))
        assert np.array_equal(prediction.affine, reoriented.affine)
        assert np.allclose(prediction.data, nib.apply_orientation(expected.data, orientation), atol=0.01)


@pytest.mark.parametrize(
    ("sform_code", "qform_code", "expected_note"),
    [(1, 0, None), (0, 1, None), (1, 1, "10.0 mm"), (2, 1, "10.0 mm"), (0, 0, "no orientation")],
)
def test_synth_preserves_sform_and_qform(run_synth, t1, tmp_path, sform_code, qform_code, expected_note):
    oblique = apply_rigid_transform(t1, (8, 0, 5))
    image = nib.Nifti1Image(t1.data, None)
    image.header.set_sform(oblique.affine, sform_code)
    image.header.set_qform(apply_rigid_transform(oblique, shift=(10, 0, 0)).affine, qform_code)
    input_path = tmp_path / "t1.nii"
    nib.save(image, input_path)
    outputs, sidecar = run_synth("--t1", input_path, "--to", "t2")

    assert np.array_equal(nib.load(outputs["t2"]).affine, nib.load(input_path).affine)
    assert np.allclose(load(input_path).affine, nib.load(input_path).affine)
    input_image = SimpleITK.ReadImage(input_path)
    output_image = SimpleITK.ReadImage(outputs["t2"])
    for getter in ("GetOrigin", "GetDirection", "GetSpacing", "GetSize"):
        assert getattr(output_image, getter)() == getattr(input_image, getter)()
    assert [expected_note in note for note in sidecar["Notes"]] == ([True] if expected_note else [])


def test_synth_preserves_header_in_metres(run_synth, t1, baseline_t2, tmp_path):
    image = nib.Nifti1Image(t1.data, np.diag([1e-3, 1e-3, 1e-3, 1]) @ t1.affine)
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "t1.nii")
    outputs, _ = run_synth("--t1", tmp_path / "t1.nii", "--to", "t2", "--no-mark")
    assert np.allclose(nib.load(outputs["t2"]).affine, image.affine)
    assert compute_mean_absolute_difference(load(outputs["t2"]), baseline_t2) < 1e-4


def test_synthesize_tolerates_affine_rounding(synthesize_t2, scans):
    t1 = apply_rigid_transform(scans["t1"], (10, 5, 0))
    t1c = apply_rigid_transform(scans["t1c"], (10, 5, 0))
    rounded_t1c = Volume(t1c.data, t1c.affine + np.pad(np.full((3, 4), 1e-5), ((0, 1), (0, 0))))
    prediction = synthesize_t2(t1, t1c=rounded_t1c)
    assert np.array_equal(prediction.affine, t1.affine)
    assert compute_mean_absolute_difference(prediction, synthesize_t2(t1, t1c=t1c)) < 1e-3


def test_reference_defaults_to_highest_resolution(synthesize_t2, scans):
    thick_t1 = Volume(scans["t1"].data[:, :, ::2], scans["t1"].affine @ np.diag([1, 1, 2, 1]))
    prediction = synthesize_t2(thick_t1, flair=scans["flair"])
    assert prediction.has_same_grid(scans["flair"])
    assert compute_mean_absolute_difference(prediction, synthesize_t2(scans["t1"], flair=scans["flair"])) < 0.1


def test_reference_defaults_to_t1_at_equal_resolution(synthesize_t2, scans):
    reoriented = nib.Nifti1Image(scans["flair"].data, scans["flair"].affine).as_reoriented(ORIENTATIONS[13])
    prediction = synthesize_t2(scans["t1"], flair=Volume(reoriented.get_fdata(), reoriented.affine))
    assert prediction.has_same_grid(scans["t1"])
    assert compute_mean_absolute_difference(prediction, synthesize_t2(scans["t1"], flair=scans["flair"])) < 1e-5


@pytest.mark.parametrize("use_mask", [False, True])
def test_synthesize_uses_partial_scan_only_within_its_coverage(no_extras, synthesize_t2, baseline_t2, scans, use_mask):
    def synthesize_with_partial_t1c(first_slice_index):
        t1c = scans["t1c"].with_data(scans["t1c"].data * (np.arange(baseline_t2.shape[2]) >= first_slice_index))
        return synthesize_t2(scans["t1"], t1c=t1c, mask=scans["t1"] if use_mask else None)

    prediction = synthesize_with_partial_t1c(35)
    with_full_t1c = synthesize_with_partial_t1c(0)
    brain_mask = baseline_t2.data > 0
    assert np.array_equal(prediction.data > 0, brain_mask)

    def compute_correlation(volume, region):
        return np.corrcoef(prediction.data[region][brain_mask[region]], volume.data[region][brain_mask[region]])[0, 1]

    for region, expected, alternative in (
        (np.s_[..., :35], baseline_t2, with_full_t1c),
        (np.s_[..., 50:], with_full_t1c, baseline_t2),
    ):
        assert compute_correlation(expected, region) > max(compute_correlation(alternative, region), 0.999)
    with pytest.raises(RecontrastError, match=r"t1c: it covers only \d+% of the brain"):
        synthesize_with_partial_t1c(62)


@pytest.mark.parametrize("degrees", [(35, 0, 0), (0, -25, 20)])
def test_build_network_input_corrects_tilt(t1, degrees):
    upright_input = build_network_input(preprocess_subject({Contrast.T1: t1}))
    assert np.array_equal(upright_input.affine[:3, :3], np.eye(3))
    tilted = resample_with_scipy(apply_rigid_transform(t1, degrees), (110, 110, 110), np.full(3, 1.5))
    network_input = build_network_input(preprocess_subject({Contrast.T1: tilted}))
    tilt = Rotation.from_euler("xyz", degrees, degrees=True)
    residual_rotation = Rotation.from_matrix(network_input.affine[:3, :3]) * tilt.inv()
    assert np.degrees(residual_rotation.magnitude()) == pytest.approx(estimate_pose(t1).degrees, abs=2)
    [restored] = network_input.restore_outputs(network_input.images[:1])
    assert restored.has_same_grid(tilted)
    assert np.corrcoef(restored.data[tilted.data > 0], tilted.data[tilted.data > 0])[0, 1] > 0.97


def test_build_network_input_preserves_sphere_in_thick_coronal_slices(synthesize_t2):
    affine = np.array([[-0.5, 0, 0, 70], [0, 0, 5, -80], [0, -0.5, 0, 75], [0, 0, 0, 1.0]])
    centre = (6, -9, 11)
    scan, distance = make_sphere((256, 256, 30), affine, 56, centre)
    network_input = build_network_input(preprocess_subject({Contrast.T1: scan}, allow=[Check.CONTRAST]))
    points = apply_affine(network_input.affine, np.argwhere(network_input.images[0] > 0))
    assert np.allclose(points.mean(axis=0), centre, atol=0.3)
    assert np.allclose(points.std(axis=0), 56 / np.sqrt(5), rtol=0.01)

    prediction = synthesize_t2(scan, allow=[Check.CONTRAST])
    assert prediction.has_same_grid(scan)
    assert np.array_equal(prediction.data > 0, distance < 56)
    [restored] = network_input.restore_outputs(network_input.images[:1])
    assert np.abs(restored.data / 1000 - scan.data / scan.data[distance < 56].mean()).max() < 0.05


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((240, 240, 155), (1, 1, 1)), ((181, 217, 181), (1, 1, 1)), ((64, 64, 9), (3, 3, 15)), ((64, 64, 9), (3, 3, 5))],
)
def test_synthesize_preserves_input_shape(synthesize_t2, t1, shape, spacing):
    scan = resample_with_scipy(t1, shape, np.array(spacing, float))
    prediction = synthesize_t2(scan)
    assert prediction.shape == shape
    assert np.mean((prediction.data > 0) != (scan.data > 0)) < 1e-3
    assert prediction.data[prediction.data > 0].mean() == pytest.approx(1000, rel=1e-3)


def test_synthesize_accepts_only_singleton_fourth_axis(synthesize_t2, t1, baseline_t2, tmp_path):
    singleton_path = write_nifti(tmp_path / "one.nii", t1.data[..., None], t1.affine)
    assert np.array_equal(synthesize_t2(singleton_path).data, baseline_t2.data)
    with pytest.raises(RecontrastError, match=r"two\.nii: .*4D"):
        synthesize_t2(write_nifti(tmp_path / "two.nii", np.stack([t1.data] * 2, axis=-1), t1.affine))
