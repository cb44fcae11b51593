"""Compute overlap and surface distance metrics for segmentations."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from recontrast.volume import BoolArray, FloatArray, compute_bounding_box

ENHANCEMENT_THRESHOLD = 1.3
"""The intensity above which a T1c voxel counts as enhancing, as a multiple of the mean in the brain."""
MIN_ENHANCING_VOLUME_ML = 1

_TUMOUR_MARGIN_VOXELS = 2
_ENHANCING_MARGIN_VOXELS = 3


def get_tumour_regions(labels: FloatArray) -> dict[str, BoolArray]:
    """Return masks of the three nested regions in `labels`, which have the values of BraTS 2023."""
    return {"whole": labels > 0, "core": (labels == 1) | (labels == 3), "enhancing": labels == 3}


def compute_enhancement_scores(
    t1c: FloatArray, brain: BoolArray, tumour: BoolArray, enhancing: BoolArray, voxel_volume_ml: float
) -> dict[str, dict[str, float]]:
    """Score the voxels of `t1c` that are above `ENHANCEMENT_THRESHOLD` times its mean in `brain`.

    Returns:
        If `enhancing` exceeds `MIN_ENHANCING_VOLUME_ML`, `enhancement`: the `dice` of it and those voxels within 2
        voxels of the non-empty `tumour`. Otherwise `false_enhancement`: their `ml` inside `tumour`, and more than 3
        voxels from `enhancing`. Distances are counted in steps to face neighbours.
    """
    box = compute_bounding_box(tumour, margin=_TUMOUR_MARGIN_VOXELS)
    bright_mask = t1c[box] > ENHANCEMENT_THRESHOLD * t1c[brain].mean(dtype=np.float64)
    if np.count_nonzero(enhancing[box]) * voxel_volume_ml > MIN_ENHANCING_VOLUME_ML:
        bright_mask &= ndimage.binary_dilation(tumour[box], iterations=_TUMOUR_MARGIN_VOXELS)
        return {"enhancement": {"dice": compute_dice(enhancing[box], bright_mask)}}
    bright_mask &= tumour[box] & ~ndimage.binary_dilation(enhancing[box], iterations=_ENHANCING_MARGIN_VOXELS)
    return {"false_enhancement": {"ml": int(np.count_nonzero(bright_mask)) * voxel_volume_ml}}


def compute_dice(a: BoolArray, b: BoolArray) -> float:
    """Return the Dice coefficient of `a` and `b`, or NaN if both are empty."""
    voxel_count = int(np.count_nonzero(a) + np.count_nonzero(b))
    return 2 * int(np.count_nonzero(a & b)) / voxel_count if voxel_count else math.nan


def compute_hd95(a: BoolArray, b: BoolArray, spacing: Sequence[float]) -> float:
    """Return the symmetric 95th-percentile Hausdorff distance of `a` and `b` in mm, or NaN if either is empty."""
    from scipy import spatial  # deferred to reduce import time

    if not (a.any() and b.any()):
        return math.nan
    box = compute_bounding_box(a | b)
    surface_a, surface_b = (np.argwhere(mask[box] & ~ndimage.binary_erosion(mask[box])) * spacing for mask in (a, b))
    directed = (
        spatial.KDTree(target).query(source)[0] for source, target in ((surface_a, surface_b), (surface_b, surface_a))
    )
    return max(float(np.percentile(distances, 95)) for distances in directed)
