"""Comparison of the anatomy in two scans, by normalised gradient fields (Haber and Modersitzki, 2006).

Two scans of one brain have parallel intensity gradients, whatever their contrasts. Only gradients inside both brains
are compared, because outlines that result from one mask or one atlas match even if the anatomy does not.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import ndimage

from recontrast.transforms.resample import compute_isotropic_grid, resample_brain, sample_points
from recontrast.volume import FloatArray, Volume

Array = NDArray[np.float64]

MAX_OFFSET_MM = 1.25
"""The largest `AlignmentScore.offset_mm` of two scans that count as aligned."""
MAX_COREGISTERED_OFFSET_MM = 2.25
"""The same limit for scans that were already registered. BraTS's registrations leave up to 1.8 mm in validation."""

_MIN_SIMILARITY = 0.12
_SPACING_MM = 2.0
_COARSE_SPACING_MM = 4.0
_MIN_BRAIN_FRACTION = 0.9
_SAMPLE_COUNT = 4000
_MIN_SAMPLE_COUNT = 500
_NOISE_LEVEL = 2.0  # times the median squared gradient; a gradient of this size has half of the maximum weight
_STEP_MM = 1.0
_MAX_ITERATIONS = 3
_CONVERGENCE_MM = 0.4
_ROTATION_RADIUS_MM = 50.0  # a rotation parameter is the displacement at this radius
_BASELINE_OFFSETS_MM = 6 / np.sqrt(3) * np.array([[1, 1, 1], [-1, -1, 1], [1, -1, -1], [-1, 1, -1]])


@dataclass(frozen=True)
class GradientField:
    """A brain's intensity gradient along the voxel axes, of shape (3, X, Y, Z). It is NaN outside the interior."""

    components: FloatArray
    affine: Array

    @classmethod
    def from_brain(cls, brain: Volume) -> "GradientField":
        """Compute the field of `brain`, which has a background of 0, on a 2 mm grid."""
        shape, affine = compute_isotropic_grid(brain, _SPACING_MM, margin=0)
        values, brain_fraction = resample_brain(brain, np.maximum(shape, 2).tolist(), affine)
        values = np.where(brain_fraction > _MIN_BRAIN_FRACTION, values, np.float32(np.nan))
        return cls(np.array(np.gradient(values)), affine)

    def sample_gradients(self, points: Array) -> Array:
        """Interpolate the gradient, in world axes, at the world coordinates `points` of shape (..., 3)."""
        inverse = np.linalg.inv(self.affine)
        indices = np.moveaxis(apply_affine(inverse, points), -1, 0)
        values = [ndimage.map_coordinates(component, indices, order=1, cval=np.nan) for component in self.components]
        return np.stack(values, axis=-1) @ inverse[:3, :3]


class AlignmentScore(NamedTuple):
    """The agreement of two brains at the nearest optimum of their rigid alignment.

    Attributes:
        similarity: The weighted mean squared cosine between their gradients, minus its value at an offset of 6 mm.
            It is typically 0.35 for one patient, and under 0.1 for two patients or beyond the capture range of 3 mm.
        offset_mm: The root-mean-square displacement from the current alignment to the optimum.
    """

    similarity: float
    offset_mm: float

    def is_match(self, max_offset_mm: float) -> bool:
        """Return whether the brains are one patient's, and within `max_offset_mm` of their optimal alignment."""
        return self.similarity >= _MIN_SIMILARITY and self.offset_mm <= max_offset_mm


def measure_alignment(fixed: GradientField, moving: GradientField) -> AlignmentScore:
    """Find the nearest rigid alignment of `moving` with `fixed`, and score it. The similarity is 0 without overlap."""
    points, reference = _sample_overlap(fixed, moving)
    if len(points) < _MIN_SAMPLE_COUNT:
        return AlignmentScore(0, np.inf)
    radius_vectors = (points - points.mean(axis=0)) / _ROTATION_RADIUS_MM
    translations = [np.broadcast_to(axis, points.shape) for axis in np.eye(3)]
    directions = np.stack(translations + [np.cross(axis, radius_vectors) for axis in np.eye(3)])
    steps = _STEP_MM * np.concatenate([np.zeros((1, *points.shape)), directions, -directions])
    optimum = points
    for _ in range(_MAX_ITERATIONS):
        gradients = moving.sample_gradients(optimum + steps)
        gradients[:, ~np.isfinite(gradients).all(axis=(0, 2))] = np.nan  # compare all steps on the same points
        scores = _compute_mean_squared_cosine(reference, gradients)
        update = _STEP_MM * _find_parabola_peaks(scores[7:], scores[0], scores[1:7])
        optimum = optimum + np.tensordot(update, directions, 1)
        if np.linalg.norm(update) < _CONVERGENCE_MM:
            break
    gradients = moving.sample_gradients(optimum + np.vstack([np.zeros(3), _BASELINE_OFFSETS_MM])[:, None])
    scores = _compute_mean_squared_cosine(reference, gradients)
    return AlignmentScore(
        similarity=float(scores[0] - max(scores[1:].mean(), 1 / 3)),  # 1/3 is the value for random directions
        offset_mm=float(np.sqrt(np.square(optimum - points).sum(axis=1).mean())),
    )


def measure_correlation(first: GradientField, second: GradientField) -> float:
    """Return the signed correlation of the fields as they are aligned. It is near 1 only for copies of one scan."""
    points, first_gradients = _sample_overlap(first, second)
    second_gradients = second.sample_gradients(points)
    norm_product = float(np.linalg.norm(first_gradients) * np.linalg.norm(second_gradients))
    return float(np.vdot(first_gradients, second_gradients)) / max(norm_product, 1e-12)


def measure_coverage[Key](brains: Mapping[Key, Volume]) -> dict[Key, float]:
    """Return, per item of `brains`, the smallest fraction of any brain's interior that it covers."""
    if len(brains) == 1:
        return dict.fromkeys(brains, 1.0)
    masks = [_downsample_mask(brain) for brain in brains.values()]
    interiors = [apply_affine(mask.affine, np.argwhere(ndimage.binary_erosion(mask.data))) for mask in masks]
    return {
        key: min((float(np.mean(sample_points(mask, points) > 0)) for points in interiors if len(points)), default=1)
        for key, mask in zip(brains, masks, strict=True)
    }


def _sample_overlap(fixed: GradientField, moving: GradientField) -> tuple[Array, Array]:
    """Return random world coordinates in the interior of both fields, and the gradients of `fixed` at them."""
    rng = np.random.default_rng(0)
    interior = np.flatnonzero(np.isfinite(fixed.components.sum(axis=0)))
    count = 3 * _SAMPLE_COUNT if interior.size else 0
    indices = np.transpose(np.unravel_index(rng.choice(interior, count), fixed.components.shape[1:]))
    # Sub-voxel jitter prevents interpolation from favouring any one displacement.
    points = apply_affine(fixed.affine, indices + rng.uniform(-0.5, 0.5, indices.shape))
    gradients = fixed.sample_gradients(points)
    selected = np.flatnonzero(np.isfinite(gradients + moving.sample_gradients(points)).all(axis=1))[:_SAMPLE_COUNT]
    return points[selected], gradients[selected]


def _compute_mean_squared_cosine(reference: Array, gradients: Array) -> Array:
    """Compare `reference` (N, 3) with every item of `gradients` (M, N, 3). Weak gradients have a low weight."""
    squared_norms = [np.nan_to_num(np.einsum("...i,...i", vectors, vectors)) for vectors in (reference, gradients)]
    first, second = (
        norms + _NOISE_LEVEL * (np.median(norms[norms > 0]) if norms.any() else 1) for norms in squared_norms
    )
    weights = squared_norms[0] * squared_norms[1] / (first * second)
    weighted_cosines = np.nan_to_num(np.einsum("ni,mni->mn", reference, gradients)) ** 2 / (first * second)
    return weighted_cosines.sum(axis=1) / np.maximum(weights.sum(axis=1), 1e-9)


def _find_parabola_peaks(before: Array, centre: float, after: Array) -> Array:
    """Return the peak positions of the parabolas through the values at -1, 0 and 1, clipped to that interval."""
    return np.clip((after - before) / np.maximum(2 * (2 * centre - before - after), 1e-9), -1, 1)


def _downsample_mask(brain: Volume) -> Volume:
    steps = np.maximum(np.rint(_COARSE_SPACING_MM / brain.spacing), 1).astype(int)
    mask = np.pad(brain.data[*(slice(None, None, step) for step in steps)] > 0, (0, 1))
    return Volume(mask.astype(np.float32), brain.affine @ np.diag([*steps, 1]))
