"""Compute a scan's variance-weighted high-pass residual, and fold it into one tile."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recontrast.provenance.watermark.carriers import TILE_SIZE
from recontrast.volume import BoolArray, FloatArray


class Residual(NamedTuple):
    """The weighted residual, weights and valid mask, without the outermost voxels and padded to whole tiles."""

    detail: FloatArray
    weights: FloatArray
    valid_mask: BoolArray

    @property
    def folded_weights(self) -> FloatArray:
        return fold_tiles(_weight_blocks(self.valid_mask, self.weights))


def compute_residual(data: FloatArray, mask: BoolArray) -> Residual:
    """High-pass filter `data` and divide by the local variance, where the 3³ neighbourhood is inside `mask`."""
    sizes = [size - 2 for size in data.shape]
    shape = [size + -size % TILE_SIZE for size in sizes]
    unpadded = tuple(map(slice, sizes))
    detail = np.zeros(shape, np.float32)
    valid_mask = np.zeros(shape, bool)
    valid_mask[unpadded] = _reduce_neighbourhoods(mask, np.logical_and)
    np.multiply(apply_high_pass(data), valid_mask[unpadded], out=detail[unpadded])
    power = _reduce_neighbourhoods(np.pad(_sum_blocks(detail * detail), 1), np.add)
    valid_count = _reduce_neighbourhoods(np.pad(_sum_blocks(valid_mask.view(np.uint8)), 1), np.add)
    variance = power / np.maximum(valid_count, 1)
    median_variance = (
        np.median(variance[::2, ::2, ::2][valid_count[::2, ::2, ::2] > 0]) if valid_count[::2, ::2, ::2].any() else 0
    )
    weights = (1 / (variance + (median_variance or variance.mean() or 1) / 4)).astype(np.float32)
    return Residual(_weight_blocks(detail, weights), weights, valid_mask)


def apply_high_pass(data: FloatArray) -> FloatArray:
    """Subtract the 3³ neighbourhood mean from `data`. The result excludes the outermost voxels."""
    mean = _reduce_neighbourhoods(data, np.add)
    mean *= np.float32(-1 / 27)
    mean += data[1:-1, 1:-1, 1:-1]
    return mean


def fold_tiles(data: FloatArray) -> FloatArray:
    """Sum the tiles of `data`, whose shape must be a multiple of `TILE_SIZE`."""
    for axis in range(3):
        data = data.reshape(*data.shape[:axis], -1, TILE_SIZE, *data.shape[axis + 1 :]).sum(axis=axis)
    return data


def _reduce_neighbourhoods[Array: NDArray[Any]](data: Array, combine: np.ufunc) -> Array:
    """Reduce every 3³ neighbourhood of `data` with `combine`. Slicing is several times faster than SciPy's filters."""
    for axis in range(3):
        first, second, third = (data[(slice(None),) * axis + (slice(start, start - 2 or None),)] for start in range(3))
        data = combine(first, second)
        combine(data, third, out=data)
    return data


def _sum_blocks[Array: NDArray[Any]](data: Array) -> Array:
    """Sum each 2³ block of `data`."""
    data = data[::2] + data[1::2]
    data = data[:, ::2] + data[:, 1::2]
    return data[:, :, ::2] + data[:, :, 1::2]


def _weight_blocks(data: NDArray[Any], weights: FloatArray) -> FloatArray:
    """Multiply each 2³ block of `data` by its entry in `weights`."""
    x, y, _ = weights.shape
    return (data.reshape(x, 2, y, 2, -1) * weights.repeat(2, axis=2)[:, None, :, None]).reshape(data.shape)
