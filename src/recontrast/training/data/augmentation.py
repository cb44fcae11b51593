"""Spatial and intensity augmentation. Parameters are drawn on the host, and voxels are processed on any device."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from recontrast.training.data.cache import UNKNOWN
from recontrast.training.data.store import Subsample
from recontrast.training.data.transfer import to_tensor
from recontrast.training.recipe import AugmentationConfig
from recontrast.transforms.intensity import DETAIL_LAGS, INTENSITY_PERCENTILES, MIN_BRAIN_INTENSITY

_CONTROL_POINT_SPACING_MM = 32
_BIAS_FIELD_SCALE_MM = 60  # the distance over which the log gain changes by `shading`
_COIL_RADIUS_MM = 70
_COIL_LOG_GAIN_RANGE = (-0.3, 0.9)  # of the periphery over the centre
_COIL_OFFSET_MM = 10
_SLICE_SPACING_RANGE_MM = (2.0, 6.5)
_MAX_NOISE_STD = 0.06


class Warp(NamedTuple):
    """A matrix from a patch's axes to the subject's, and displacements (3, N, N, N) in mm at its control points."""

    matrix: NDArray[np.float64]
    displacements: NDArray[np.float64]

    def get_radius(self, size: int) -> NDArray[np.float64]:
        """Return how far from its centre a patch of `size` reads the subject along each axis, in voxels."""
        return np.abs(self.matrix).sum(axis=1) * size / 2 + 1.5 * np.abs(self.displacements).max() + 1


class IntensityTransform(NamedTuple):
    """One simulated acquisition.

    Attributes:
        gamma: The exponent of the intensities.
        log_gain: Shape (3, 2): the linear and the quadratic coefficient along each axis, in mm from the centre.
        thick_axis: The axis of the thick slices, or None.
        slice_spacing: Their spacing in mm.
        slice_offset: The first one's position, as a fraction of the spacing.
        noise_std: In units of the brain's mean.
    """

    gamma: float
    log_gain: NDArray[np.float64]
    thick_axis: int | None
    slice_spacing: float
    slice_offset: float
    noise_std: float

    def compute_gains(self, positions: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return the bias field's factor along each axis at `positions` (3, N)."""
        linear, quadratic = self.log_gain.T[:, :, None]
        return np.exp(positions * (linear + positions * quadratic))


def sample_warp(config: AugmentationConfig, size: int, rng: np.random.Generator) -> Warp:
    """Draw a rotation, an anisotropic scaling and an elastic deformation for a patch of `size`."""
    rotation = Rotation.from_rotvec(rng.uniform(-1, 1, 3) * config.turn, degrees=True).as_matrix()
    matrix = rotation * np.exp(rng.uniform(-1, 1, 3) * config.stretch)
    count = size // _CONTROL_POINT_SPACING_MM + 2
    return Warp(matrix, rng.normal(0, rng.uniform(0, config.elastic), (3, count, count, count)))


def apply_warp(
    images: Tensor, regions: Tensor, warp: Warp, center: NDArray[np.floating], size: int
) -> tuple[Tensor, Tensor]:
    """Interpolate a cube of `size` around the voxel position `center` of `images` (C, X, Y, Z) and `regions`."""
    count = warp.displacements.shape[1]
    offsets = np.stack(np.meshgrid(*[np.linspace(-1, 1, count) * (size - 1) / 2] * 3, indexing="ij"), axis=-1)
    positions = offsets @ warp.matrix.T + np.moveaxis(warp.displacements, 0, -1) + center
    control_points = to_tensor(((2 * positions + 1) / regions.shape - 1)[..., ::-1], images.device)  # last axis first
    spline = _build_spline_matrix(count, size, images.device)
    grid = torch.einsum("xi,yj,zk,ijkc->xyzc", spline, spline, spline, control_points)[None]

    volumes = torch.cat([images, images > 0])[None].float()
    values, coverage = functional.grid_sample(volumes, grid, align_corners=False)[0].chunk(2)
    labels = functional.grid_sample((regions - UNKNOWN)[None, None].float(), grid, "nearest", align_corners=False)
    return values / coverage.clamp(min=0.5) * (coverage >= 0.5), labels[0, 0] + UNKNOWN  # the brain keeps a hard edge


def sample_intensity_transform(config: AugmentationConfig, rng: np.random.Generator) -> IntensityTransform:
    """Draw gamma, a linear bias field, a receive array's radial gain, thick slices and Gaussian noise."""
    log_gain = np.zeros((3, 2))
    log_gain[:, 0] = rng.normal(0, config.shading / _BIAS_FIELD_SCALE_MM, 3)
    if rng.random() < config.coil:
        curvature = rng.uniform(*_COIL_LOG_GAIN_RANGE) * rng.uniform(0.4, 1.2, 3) / _COIL_RADIUS_MM**2
        log_gain[:, 0] -= 2 * curvature * rng.normal(0, _COIL_OFFSET_MM, 3)
        log_gain[:, 1] = curvature
    return IntensityTransform(
        gamma=float(np.exp(config.contrast * rng.normal())),
        log_gain=log_gain,
        thick_axis=int(rng.choice(3, p=[0.25, 0.25, 0.5])) if rng.random() < config.thick else None,
        slice_spacing=rng.uniform(*_SLICE_SPACING_RANGE_MM),
        slice_offset=rng.random(),
        noise_std=rng.uniform(0, _MAX_NOISE_STD) * (rng.random() < config.noisy),
    )


def apply_intensity_transforms(
    images: Tensor,
    transforms: Sequence[IntensityTransform],
    origins: Sequence[NDArray[np.floating]],
    subsamples: Sequence[Subsample],
    seed: int,
) -> tuple[Tensor, Tensor]:
    """Apply one of `transforms` to each of `images` (N, S, S, S), and keep each whole scan's mean at 1.

    Args:
        images: Patches of single contrasts.
        transforms: One for each patch.
        origins: Each patch's first voxel, in mm from the brain's centre.
        subsamples: The whole scan that each patch is from.
        seed: Of the noise.

    Returns:
        The patches, and the factors (N, 16) by which the whole scans' intensity statistics change.
    """
    size, device = images.shape[1], images.device
    means, percentile_ratios = zip(*map(_measure_transform, transforms, subsamples), strict=True)
    gains = [t.compute_gains(origin[:, None] + np.arange(size)) for t, origin in zip(transforms, origins, strict=True)]
    x, y, z = to_tensor(gains, device).unbind(1)
    scalars = [(t.gamma, 1 / mean, t.noise_std) for t, mean in zip(transforms, means, strict=True)]
    gamma, scale, noise_std = to_tensor(scalars, device).T[..., None, None, None]

    brain = images > 0
    result = images**gamma * (scale * x[:, :, None, None] * y[:, None, :, None]) * z[:, None, None, :]
    for index, transform in enumerate(transforms):
        if transform.thick_axis is not None:
            stacked = torch.stack([result[index], brain[index]]).movedim(transform.thick_axis + 1, -1)
            total, coverage = stacked @ to_tensor(_build_thick_slice_matrix(transform, size).T, device)
            result[index] = (total / coverage.clamp(min=MIN_BRAIN_INTENSITY)).movedim(-1, transform.thick_axis)
    noise = torch.randn(result.shape, generator=torch.Generator(device).manual_seed(seed), device=device)
    result = result.addcmul_(noise_std, noise).clamp_(min=MIN_BRAIN_INTENSITY) * brain
    detail_ratios = _measure_detail(result) / _measure_detail(images)
    return result, torch.cat([to_tensor(percentile_ratios, device), detail_ratios], dim=1)


def _measure_transform(transform: IntensityTransform, subsample: Subsample) -> tuple[float, NDArray[np.float64]]:
    """Return the whole scan's mean after `transform`, and the ratio of each percentile once that mean is restored."""
    brain = subsample.intensities > 0
    if not brain.any():
        return 1.0, np.ones(len(INTENSITY_PERCENTILES))
    before = subsample.intensities[brain]
    after = before**transform.gamma * transform.compute_gains(subsample.positions[:, brain]).prod(axis=0)
    mean = float(after.mean() / before.mean())
    ranks = (np.array(INTENSITY_PERCENTILES) / 100 * (len(before) - 1)).astype(int)
    return mean, np.sort(after)[ranks] / np.sort(before)[ranks] / mean


def _measure_detail(images: Tensor) -> Tensor:
    """Return the summed absolute second differences (N, 6) of the intensity statistics, on a subset of lines."""
    lines = torch.stack([images.movedim(axis, 3)[:, ::4, ::4] for axis in (1, 2, 3)], dim=1)
    sums = []
    for lag in DETAIL_LAGS:
        before, center, after = lines[..., : -2 * lag], lines[..., lag:-lag], lines[..., 2 * lag :]
        sums.append(((before + after - 2 * center).abs() * (before * center * after > 0)).sum((2, 3, 4)))
    return torch.cat(sums, dim=1) + MIN_BRAIN_INTENSITY


def _build_thick_slice_matrix(transform: IntensityTransform, size: int) -> NDArray[np.float64]:
    """Return the matrix that averages a line of voxels over each slice, and interpolates linearly between slices."""
    spacing = transform.slice_spacing
    centers = np.arange(-transform.slice_offset * spacing, size + spacing, spacing)
    distances = np.abs(centers[:, None] - np.arange(size))
    profiles = np.clip(spacing / 2 + 0.5 - distances, 0, 1) / spacing
    return np.clip(1 - distances / spacing, 0, 1).T @ profiles


@cache
def _build_spline_matrix(count: int, size: int, device: torch.device) -> Tensor:
    """Return the (size, count) weights of a natural cubic spline, which reproduces affine functions exactly."""
    spline = CubicSpline(np.linspace(0, 1, count), np.eye(count), bc_type="natural")
    return to_tensor(spline(np.linspace(0, 1, size)), device)
