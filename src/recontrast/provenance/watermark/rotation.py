"""Estimate and undo a rotation from the lattice of peaks in the watermark's spectrum."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from recontrast.provenance.watermark.carriers import TILE_SIZE, get_frequency_bins
from recontrast.provenance.watermark.residual import compute_residual
from recontrast.volume import BoolArray, FloatArray

MAX_DEGREES = 20

_WINDOW_VOXELS = 96  # centred in the scan
_FFT_SIZE = 192
_STEP_DEGREES = 1.5
_PEAK_Z_THRESHOLD = 6  # relative to the scores of all candidate rotations

Array = NDArray[np.float64]


def undo_rotation(data: FloatArray, mask: BoolArray, spacing: Array) -> Iterator[tuple[FloatArray, BoolArray]]:
    """Yield `data` and `mask` with the rotation undone, if one is detected. Assumes that `spacing` is unchanged."""
    if min(data.shape) < 8:
        return
    power = _compute_power_spectrum(data, mask)
    lattice = get_frequency_bins() / TILE_SIZE

    def build_frequency_matrices(rotations: Array) -> Array:
        """Convert `rotations`, rotation vectors in degrees, to matrices that act on frequencies in cycles per voxel."""
        return spacing[:, None] * Rotation.from_rotvec(rotations, degrees=True).as_matrix() / spacing

    def score_rotations(rotations: Array, order: int) -> Array:
        coordinates = (
            _FFT_SIZE * (build_frequency_matrices(batch) @ lattice.T + 0.5)
            for batch in np.array_split(rotations, len(rotations) // 100 + 1)
        )
        return np.concatenate(
            [ndimage.map_coordinates(power, batch.swapaxes(0, 1), order=order).mean(axis=1) for batch in coordinates]
        )

    step_count = int(MAX_DEGREES / _STEP_DEGREES) + 1
    rotations = _STEP_DEGREES * (np.indices((2 * step_count + 1,) * 3).reshape(3, -1).T - step_count)
    rotations = rotations[np.linalg.norm(rotations, axis=1) <= step_count * _STEP_DEGREES]
    scores = score_rotations(rotations, 0)
    if scores.max() <= scores.mean() + _PEAK_Z_THRESHOLD * scores.std():
        return
    best_rotation = rotations[scores.argmax()]
    neighbour_offsets = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
    for step in (0.8, 0.4, 0.2, 0.1, 0.05):
        best_rotation = (
            best_rotation
            + step * neighbour_offsets[score_rotations(best_rotation + step * neighbour_offsets, 1).argmax()]
        )
    matrix = np.linalg.inv(build_frequency_matrices(best_rotation[None])[0]).T
    centre = np.divide(data.shape, 2)
    derotated = ndimage.affine_transform(
        np.where(mask, data, np.nan), matrix, centre - matrix @ centre, order=1, cval=np.nan
    )
    yield np.nan_to_num(derotated), np.isfinite(derotated)


def _compute_power_spectrum(data: FloatArray, mask: BoolArray) -> FloatArray:
    """Return the power spectrum of the central residual divided by its local mean, with zero frequency centred."""
    window = tuple(
        slice(start := max((size - _WINDOW_VOXELS) // 2, 0), start + _WINDOW_VOXELS + 2) for size in data.shape
    )
    detail = compute_residual(data[window], mask[window]).detail
    power = fft.fftshift(np.abs(fft.fftn(detail, (_FFT_SIZE,) * 3)) ** 2)
    return np.minimum(power / (ndimage.uniform_filter(power, 2 * _FFT_SIZE // TILE_SIZE + 1) + np.float32(1e-20)), 10)
