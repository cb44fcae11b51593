"""Estimation of a head's rotation relative to the scan axes, from the brain's shape alone, for any contrast."""

import itertools
import json
import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from nibabel.eulerangles import euler2mat
from numpy.typing import NDArray
from scipy import ndimage, optimize

from recontrast.volume import Volume

Array = NDArray[np.float64]

MAX_BRAIN_RESIDUAL_MM = 4.5
"""The largest `Pose.residual_mm` that is accepted as a brain's shape. The training corpus reaches 3.5."""

_SAMPLING_STEP_MM = 4.0
_POINT_COUNT = 600
_OUTLIER_SCALE_MM = 3.0
_TRANSLATION_UNIT_MM = 50  # gives translations the same magnitude as rotations in radians
_LOG_SCALE_PENALTY_MM = 150  # per unit of log scale; prevents anisotropic scaling from replacing a rotation
# Monomial exponents for a direction's components. The first is even, because the mean brain is left-right symmetric.
_EXPONENTS = np.array(
    [exponents for exponents in itertools.product(range(0, 7, 2), range(7), range(7)) if sum(exponents) in (5, 6)]
)


class Pose(NamedTuple):
    """The rotation from a brain to the mean shape, the aligned surface points, and their mean distance to it."""

    rotation: Array
    aligned_points: Array
    residual_mm: float

    @property
    def degrees(self) -> float:
        """The rotation angle."""
        return math.degrees(math.acos(np.clip((np.trace(self.rotation) - 1) / 2, -1, 1)))


def estimate_pose(brain: Volume) -> Pose:
    """Fit `brain`, in canonical orientation, to the mean shape that `tools/fit_shape.py` computed."""
    return fit_pose(sample_surface_points(brain), _load_mean_shape())


def sample_surface_points(brain: Volume) -> Array:
    """Sample points on the surface of `brain`, in mm from its centroid along its axes."""
    steps = np.maximum(np.rint(_SAMPLING_STEP_MM / brain.spacing), 1).astype(int)
    mask = np.pad(brain.data[*(slice(None, None, step) for step in steps)] > 0, 2)
    mask = ndimage.binary_closing(mask, iterations=2)
    points = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    centroid = np.argwhere(mask).sum(axis=0) / max(int(np.count_nonzero(mask)), 1)
    return (np.random.default_rng(0).permutation(points)[:_POINT_COUNT] - centroid) * steps * brain.spacing


def compute_shape_basis(points: Array) -> Array:
    """Evaluate the monomials whose weighted sum is a shape's radius in the direction of `points`."""
    directions = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-6)
    x, y, z = (np.vander(directions[:, axis], 7, increasing=True)[:, _EXPONENTS[:, axis]] for axis in range(3))
    return x * y * z


def fit_pose(points: Array, shape_coefficients: Array) -> Pose:
    """Fit a rotation, translation and per-axis scale that map `points` onto the shape with `shape_coefficients`.

    The soft L1 loss limits the influence of resection cavities and truncated faces.
    """
    if len(points) < _POINT_COUNT / 4:
        return Pose(np.eye(3), points, math.inf)

    def transform_points(parameters: Array) -> Array:
        angles, translation, log_scales = parameters.reshape(3, 3)
        return (points @ euler2mat(*angles).T + _TRANSLATION_UNIT_MM * translation) * np.exp(log_scales)

    def compute_residuals(parameters: Array) -> Array:
        transformed = transform_points(parameters)
        distances = np.linalg.norm(transformed, axis=1) - compute_shape_basis(transformed) @ shape_coefficients
        return np.concatenate([distances, _LOG_SCALE_PENALTY_MM * parameters[6:]])

    fit = optimize.least_squares(
        compute_residuals, np.zeros(9), loss="soft_l1", f_scale=_OUTLIER_SCALE_MM, x_scale=0.2, ftol=1e-4
    )
    return Pose(euler2mat(*fit.x[:3]), transform_points(fit.x), float(np.abs(fit.fun).mean()))


@cache
def _load_mean_shape() -> Array:
    return np.array(json.loads((files("recontrast") / "data" / "shape.json").read_bytes()))
