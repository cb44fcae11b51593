"""Split images into blocks and apply orthonormal DCT and Haar transforms.

Blocks have shape (block_size, block_size, block_count) in 2D, with one more leading axis in 3D. With the block axis
last, a transform is one large matrix product per axis.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating[Any]]


def to_blocks(data: NDArray[Any], block_size: int, dimensions: int) -> NDArray[Any]:
    """Split the first `dimensions` axes of `data` into edge-padded blocks. Each channel yields separate blocks."""
    if data.ndim == dimensions:
        data = data[..., None]
    padded = np.pad(data, [*((0, -length % block_size) for length in data.shape[:-1]), (0, 0)], mode="edge")
    split = padded.reshape(*(size for length in padded.shape[:-1] for size in (length // block_size, block_size)), -1)
    return split.transpose(_get_axis_order(dimensions)).reshape(*[block_size] * dimensions, -1)


def from_blocks(blocks: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Invert `to_blocks` for data of `shape`."""
    block_size = len(blocks)
    dimensions = blocks.ndim - 1
    counts = [-(-length // block_size) for length in shape[:dimensions]]
    split = blocks.reshape(*blocks.shape[:-1], *counts, -1).transpose(np.argsort(_get_axis_order(dimensions)).tolist())
    return split.reshape(*(block_size * count for count in counts), -1)[*map(slice, shape[:dimensions])].reshape(shape)


def apply_dct(blocks: Array, *, inverse: bool = False) -> Array:
    """Apply the orthonormal DCT-II, or its inverse, to `blocks`."""
    matrix = _build_dct_matrix(len(blocks))
    return _apply_separable(matrix.T if inverse else matrix, blocks)


def apply_haar(blocks: Array, *, inverse: bool = False) -> Array:
    """Apply the full-depth Haar pyramid, or its inverse, to `blocks`. Each level splits the approximation band."""
    block_size = len(blocks)
    if block_size == 1:
        return blocks
    matrix = _build_haar_matrix(block_size)
    approximation = (slice(block_size // 2),) * (blocks.ndim - 1)
    result = blocks.copy() if inverse else _apply_separable(matrix, blocks)
    result[approximation] = apply_haar(result[approximation], inverse=inverse)
    return _apply_separable(matrix.T, result) if inverse else result


def _apply_separable(matrix: Array, blocks: Array) -> Array:
    shape = blocks.shape
    matrix = np.ascontiguousarray(matrix, blocks.dtype)
    for axis in range(len(shape) - 1):
        blocks = matrix @ blocks.reshape(shape[0] ** axis, shape[0], -1)
    return blocks.reshape(shape)


def _get_axis_order(dimensions: int) -> list[int]:
    return [*range(1, 2 * dimensions, 2), *range(0, 2 * dimensions + 1, 2)]


@cache
def _build_dct_matrix(block_size: int) -> Array:
    matrix = np.cos(np.pi * np.outer(np.arange(block_size), np.arange(block_size) + 0.5) / block_size)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


@cache
def _build_haar_matrix(block_size: int) -> Array:
    return np.concatenate([np.kron(np.eye(block_size // 2), pair) for pair in ([1, 1], [1, -1])]) / np.sqrt(2)
