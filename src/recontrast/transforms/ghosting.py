"""Detection of ghosts: displaced copies of the anatomy, which periodic motion adds along the phase-encoding axis."""

import numpy as np

from recontrast.volume import Volume

_DIFFERENCE_STEP_MM = 2.0
_LINE_SPACING_MM = 2.9  # every line of a 2 mm scan, and every third of a 1 mm scan
_MIN_LAG_MM = 18.0  # at shorter lags, gyri and the interpolation of thick slices are correlated too
_MAX_DIFFERENCE = 0.5  # relative to the brain's mean; limits the influence of vessels
_MIN_SAMPLE_COUNT = 35_000


def measure_autocorrelation_peak(brain: Volume) -> float:
    """Return the largest absolute autocorrelation of the second differences of `brain` at a long in-plane lag.

    A ghost's peak is about its amplitude times its overlap with the brain. The superior axis is excluded, because it is
    rarely phase-encoded and interleaved slices add periodic bands along it.

    Args:
        brain: A scan in canonical orientation, with a mean of 1 and a background of 0.
    """
    return max(_measure_axis_peak(brain, axis) for axis in (0, 1))


def _measure_axis_peak(brain: Volume, axis: int) -> float:
    strides = np.maximum(np.rint(_LINE_SPACING_MM / brain.spacing), 1).astype(int)
    strides[axis] = 1
    lines = np.moveaxis(brain.data[*(slice(None, None, stride) for stride in strides)], axis, -1)
    step = max(round(_DIFFERENCE_STEP_MM / brain.spacing[axis]), 1)
    before = lines[..., : -2 * step]
    centre = lines[..., step:-step]
    after = lines[..., 2 * step :]
    is_interior = (before > 0) & (centre > 0) & (after > 0)
    if np.count_nonzero(is_interior) < _MIN_SAMPLE_COUNT:
        return 0
    differences = np.clip(before + after - 2 * centre, -_MAX_DIFFERENCE, _MAX_DIFFERENCE) * is_interior
    differences = differences[is_interior.any(axis=-1)]
    products = differences.T @ differences
    lags = range(int(np.ceil(_MIN_LAG_MM / brain.spacing[axis])), len(products))
    return max((abs(float(products.trace(lag))) for lag in lags), default=0) / max(float(products.trace()), 1e-9)
