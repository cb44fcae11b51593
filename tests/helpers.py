"""Builders of small test inputs, and shared comparison functions."""

import csv
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import recontrast

REPOSITORY_ROOT = Path(__file__).parents[1]
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"


def write_nifti(path, data, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(data, affine), path)
    return path


def simulate_contrasts(t1):
    """Return `t1` and three other contrasts that are piecewise linear functions of it. The T1c also has vessels."""
    intensity = t1.data / t1.data[t1.data > 0].mean()
    curves = {"t1c": [0.2, 0.7, 1.0, 1.1], "t2": [3.0, 2.4, 1.0, 0.65], "flair": [0.1, 0.4, 1.2, 0.9]}
    knots = [0, 0.5, 0.95, 1.25]
    simulated = {name: np.interp(intensity, knots, curve) * (intensity > 0) for name, curve in curves.items()}
    simulated["t1c"] += 0.9 * _make_vessel_mask(t1, intensity)
    return {"t1": t1} | {name: recontrast.Volume(100 * data, t1.affine, name) for name, data in simulated.items()}


def _make_vessel_mask(t1, intensity):
    """Return the parts of a lattice of winding tubes that are in fluid or on the surface of the brain in `t1`."""
    x, y, z = (
        indices * spacing for indices, spacing in zip(np.indices(t1.shape, sparse=True), t1.spacing, strict=True)
    )
    tubes = (np.abs(np.sin(x / 5 + 2 * np.sin(y / 7))) < 0.5) & (np.abs(np.sin(z / 5 + 2 * np.sin(y / 9))) < 0.5)
    brain_mask = intensity > 0
    return tubes & brain_mask & ((intensity < 0.8) | ~ndimage.binary_erosion(brain_mask))


def write_subject(directory, name, t1, contrasts=tuple(recontrast.Contrast), *, power=1.0, seg=True):
    """Write a simulated subject with a tumour to `directory`. The gamma exponent `power` makes subjects distinct."""
    labels = np.zeros(t1.shape, np.uint8)
    labels[20:30, 45:55, 40:50] = 2
    labels[23:27, 48:52, 43:47] = 3
    scans = simulate_contrasts(recontrast.Volume(t1.data**power * np.where(labels > 0, 0.7, 1), t1.affine))
    arrays = {contrast: scans[contrast].data for contrast in contrasts} | ({"seg": labels} if seg else {})
    return {kind: write_nifti(directory / f"{name}_{kind}.nii", data, t1.affine) for kind, data in arrays.items()}


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def apply_rigid_transform(volume, degrees=(0, 0, 0), shift=(0, 0, 0)):
    transform = nib.affines.from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), shift)
    return recontrast.Volume(volume.data, transform @ volume.affine, volume.name)


def subsample_volume(volume, stride=2):
    data = volume.data[::stride, ::stride, ::stride]
    return recontrast.Volume(data, volume.affine @ np.diag([stride, stride, stride, 1]), volume.name)


def make_sphere(shape, affine, radius, centre=(0, 0, 0)):
    """Return a sphere phantom of `radius` mm with a radial gradient, and every voxel's distance from `centre`."""
    x, y, z = np.ogrid[tuple(map(slice, shape))]
    coordinates = (row[0] * x + row[1] * y + row[2] * z + row[3] for row in affine[:3])
    distance = np.sqrt(sum((values - offset) ** 2 for values, offset in zip(coordinates, centre, strict=True)))
    return recontrast.Volume((distance < radius) * (120 - 30 * (distance / radius) ** 2), affine), distance


def compute_mean_absolute_difference(actual, expected):
    """Return the mean absolute difference over the union of both brains, relative to the output mean of 1,000."""
    return np.abs(actual.data - expected.data)[(actual.data > 0) | (expected.data > 0)].mean() / 1000


def build_tiny_generator(widths=(4, 8), blocks=(0, 1, 0)):
    """Build a U-Net with random weights whose output depends on intensity, neighbourhood and position."""
    import torch

    from recontrast.models.card import UNetConfig
    from recontrast.training.networks.unet import UNet

    torch.manual_seed(0)
    generator = UNet(UNetConfig(widths=widths, blocks=blocks))
    with torch.no_grad():
        generator.offsets.weight *= 3
        generator.scan_gains.bias += 0.5
        generator.profile_mean += 1
    return generator.eval()


def write_model(generator, path):
    from recontrast.models.card import ModelCard, TrainingData
    from recontrast.training.export import serialize_model, to_onnx

    architecture = generator.architecture
    card = ModelCard(
        preparation=1,
        contrasts=list(recontrast.Contrast),
        architecture=architecture,
        stride=architecture.stride,
        halo=architecture.halo,
        command="",
        recipe={},
        steps=0,
        minutes=0,
        data=TrainingData(terms="Untrained.", subjects=[]),
        scores=[],
    )
    path.write_bytes(serialize_model(to_onnx(generator), card))
    return path
