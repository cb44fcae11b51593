"""Resampling of volumes between grids."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from scipy import ndimage

from recontrast.volume import BoolArray, FloatArray, Volume, compute_bounding_box

MASK_THRESHOLD = 0.499
"""The fraction above which a voxel is in a mask. It is below 0.5, a common value, to be robust to rounding."""

_TOLERANCE_VOXELS = 2e-3  # a smaller shift or shear is attributed to rounding in the header


def compute_isotropic_grid(
    volume: Volume, spacing: float, *, margin: int, multiple: int = 1
) -> tuple[tuple[int, ...], NDArray[np.float64]]:
    """Return the shape and affine of an isotropic grid that covers `volume` and is parallel to its axes.

    An axis with a voxel size within 1% of `spacing` is left unchanged, which avoids interpolation.

    Args:
        volume: The volume to cover.
        spacing: The output voxel size, in mm.
        margin: The minimum padding at both ends of every axis, in voxels.
        multiple: A number that must divide the output size along every axis.
    """
    steps = spacing / volume.spacing
    steps[np.abs(steps - 1) < 0.01] = 1
    sizes = np.ceil(np.divide(volume.shape, steps) - _TOLERANCE_VOXELS).astype(int) + 2 * margin
    mapping = from_matvec(np.diag(steps), steps * (0.5 - margin) - 0.5)
    return tuple(int(size + -size % multiple) for size in sizes), volume.affine @ mapping


def resample_volume(volume: Volume, shape: Sequence[int], affine: NDArray[np.float64]) -> FloatArray:
    """Resample `volume` to the grid (`shape`, `affine`), with anti-aliasing and a fill value of 0.

    Interpolation is cubic (Catmull-Rom) between parallel grids, and otherwise linear with a sharpening prefilter.
    """
    mapping = np.linalg.inv(volume.affine) @ affine
    matrix = mapping[:3, :3]
    offset = mapping[:3, 3]
    steps = np.diag(matrix)
    if (np.abs(matrix - np.diag(steps)) @ shape).max() > 25 * _TOLERANCE_VOXELS:
        return ndimage.affine_transform(
            _apply_prefilter(volume.data, matrix), matrix, offset, tuple(shape), order=1, mode="grid-constant"
        )
    data = volume.data
    for axis in np.argsort(np.divide(shape, volume.shape), kind="stable"):  # downsample first
        data = _resample_axis(data, int(axis), offset[axis] + steps[axis] * np.arange(shape[axis]), abs(steps[axis]))
    return data


def resample_brain(volume: Volume, shape: Sequence[int], affine: NDArray[np.float64]) -> tuple[FloatArray, FloatArray]:
    """Resample the skull-stripped `volume` to the grid (`shape`, `affine`) without darkening the brain's edge.

    Returns:
        The values, averaged over brain voxels only, and the brain fraction of every output voxel.
    """
    brain_fraction = resample_volume(volume.with_data(volume.data > 0), shape, affine)
    values = np.divide(resample_volume(volume, shape, affine), np.maximum(brain_fraction, 0.05), dtype=np.float32)
    return values, brain_fraction


def threshold_brain_fraction(brain_fraction: FloatArray) -> BoolArray:
    """Binarise `brain_fraction` at `MASK_THRESHOLD`, or at its maximum if that is lower, so the mask is never empty."""
    return brain_fraction >= min(MASK_THRESHOLD, float(brain_fraction.max()))


def resample_labels(volume: Volume, shape: Sequence[int], affine: NDArray[np.float64]) -> FloatArray:
    """Resample `volume` to the grid (`shape`, `affine`) with nearest-neighbour interpolation and a fill value of 0."""
    mapping = np.linalg.inv(volume.affine) @ affine
    if volume.shape == tuple(shape) and np.allclose(mapping, np.eye(4), atol=_TOLERANCE_VOXELS / max(shape)):
        return volume.data
    return ndimage.affine_transform(volume.data, mapping, output_shape=tuple(shape), order=0, mode="grid-constant")


def resample_to_reference(volume: Volume, reference: Volume, *, labels: bool = False) -> Volume:
    """Resample `volume` to the grid and orientation of `reference`, with nearest-neighbour interpolation if `labels`.

    The result is a view if the grids differ in orientation only.
    """
    source = volume.to_canonical()
    target = reference.to_canonical()
    if not source.has_same_grid(target):
        data = (resample_labels if labels else resample_volume)(source, target.shape, target.affine)
        source = replace(source, data=data, affine=target.affine)
    return replace(source.reorient_like(reference), affine=reference.affine, stored_geometry=reference.stored_geometry)


def resample_brain_to_reference(brain: Volume, reference: Volume) -> Volume:
    """Resample the skull-stripped `brain` to the grid of `reference` with `resample_brain`, and 0 outside the brain."""
    source = brain.to_canonical()
    target = reference.to_canonical()
    if not source.has_same_grid(target) and (source.data > 0).any():
        source = source.crop(compute_bounding_box(source.data > 0, margin=2))
        data = np.zeros(target.shape, np.float32)
        box = target.get_bounding_box(source)
        if data[box].size:
            box_affine = target.affine @ from_matvec(np.eye(3), [axis_slice.start for axis_slice in box])
            values, brain_fraction = resample_brain(source, data[box].shape, box_affine)
            data[box] = np.where(brain_fraction >= MASK_THRESHOLD, np.maximum(values, 1e-4 * values.max()), 0)
        source = replace(source, data=data, affine=target.affine)
    return resample_to_reference(source, reference)


def sample_points(volume: Volume, points: NDArray[np.float64], *, order: int = 1, fill_value: float = 0) -> FloatArray:
    """Interpolate `volume` at world coordinates `points`, of shape (..., 3), with spline `order` and `fill_value`."""
    indices = np.moveaxis(apply_affine(np.linalg.inv(volume.affine), points), -1, 0)
    return ndimage.map_coordinates(volume.data, indices, order=order, mode="grid-constant", cval=fill_value)


def _apply_prefilter(data: FloatArray, matrix: NDArray[np.float64]) -> FloatArray:
    """Smooth `data` along the axes that `matrix` downsamples. Sharpen the others to offset linear interpolation."""
    for axis, step in enumerate(np.linalg.norm(matrix, axis=1)):
        if step > 1.2:
            data = ndimage.gaussian_filter1d(data, np.sqrt((step**2 - 1) / 12), axis, mode="constant")
        else:
            data = ndimage.correlate1d(data, [-1 / 12, 14 / 12, -1 / 12], axis, mode="constant")
    return data


def _resample_axis(data: FloatArray, axis: int, positions: NDArray[np.float64], step: float) -> FloatArray:
    """Interpolate `data` along `axis` at `positions`, `step` voxels apart, with one matrix product for speed."""
    size = data.shape[axis]
    start = round(positions[0])
    if np.abs(positions - start - np.arange(len(positions))).max() < _TOLERANCE_VOXELS:
        pad_before = max(-start, 0)
        pad_after = max(start + len(positions) - size, 0)
        if pad_before or pad_after:
            data = np.pad(data, [(pad_before, pad_after) if other == axis else (0, 0) for other in range(3)])
        return data[(slice(None),) * axis + (slice(start + pad_before, start + pad_before + len(positions)),)]
    width = max(step, 1.0)
    radius = 2 * math.ceil(width)
    taps = np.floor(positions)[:, None].astype(int) + np.arange(1 - radius, radius + 1)
    x = np.abs(positions[:, None] - taps) / width
    catmull_rom = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))
    weights = np.zeros((len(positions), size + 1), np.float32)  # the extra column absorbs out-of-range taps
    np.put_along_axis(weights, np.clip(taps, -1, size), catmull_rom / catmull_rom.sum(axis=1, keepdims=True), axis=1)
    return np.moveaxis(np.tensordot(weights[:, :size], data, (1, axis)), 0, axis)
