"""Compute image similarity metrics on arrays."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from recontrast.errors import UsageError
from recontrast.volume import BoolArray, FloatArray, compute_bounding_box

METRICS = ("mae", "pmae", "rmse", "psnr", "pcc", "ssim")
SSIM_RADIUS = 5
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
INTERVAL_90_FACTOR = 2.5
"""Half-width of the 90% interval, in expected absolute errors. Laplace gives 2.3, but errors are larger on new data."""

_SSIM_SIGMA = 1.5
_BLOCK_SIZE = 32
_MAX_RANKED_VOXELS = 100_000  # evenly strided
_SLAB_PLANES = 16  # sized to fit the CPU cache
_CHUNK_VOXELS = 2**15
_BRASYN_PERCENTILES = (0.5, 99.5)


def make_gaussian_matrix(size: int) -> FloatArray:
    """Return the `size` × `size` matrix that applies SSIM's Gaussian window along one axis, with zero padding."""
    distance = np.subtract.outer(np.arange(size), np.arange(size))
    total = np.exp(-0.5 * (np.arange(-SSIM_RADIUS, SSIM_RADIUS + 1) / _SSIM_SIGMA) ** 2).sum()
    weights = np.exp(-0.5 * (distance / _SSIM_SIGMA) ** 2) / total
    return np.where(np.abs(distance) <= SSIM_RADIUS, weights, 0).astype(np.float32)


def ssim(a: ArrayLike, b: ArrayLike, data_range: float = 1, *, border: bool = False) -> float:
    """Compute the mean SSIM of two 2D images or two volumes, with a Gaussian window of σ 1.5.

    It equals scikit-image's with `gaussian_weights=True, sigma=1.5, use_sample_covariance=False`.

    Args:
        a: A 2D or 3D array.
        b: An array of the same shape.
        data_range: The range of possible values, such as 255.
        border: Include the 5 voxels along each face, whose windows are zero-padded.
    """
    first = np.asarray(a)
    second = np.asarray(b)
    margin = 0 if border else SSIM_RADIUS
    if first.shape != second.shape or first.ndim not in (2, 3) or min(first.shape) <= 2 * margin:
        raise UsageError(
            f"SSIM needs two 2D or 3D arrays of one shape, with every size > {2 * margin}, "
            f"got {first.shape} and {second.shape}"
        )
    if not 0 < data_range < math.inf:
        raise UsageError(f"SSIM's data_range must be above 0 and finite, got {data_range}")
    if first.flags.f_contiguous:
        first = first.T
        second = second.T
    planar = first.ndim == 2
    margins = [0, margin, margin] if first.ndim == 2 else [margin] * 3
    first, second = (data.reshape(-1, *data.shape[-2:]) for data in (first, second))
    if not (nonzero_mask := (first != 0) | (second != 0)).any():
        return 1.0
    box = compute_bounding_box(nonzero_mask, margin=SSIM_RADIUS)  # SSIM is 1 outside the box
    ssim_map = compute_ssim_map(
        *(np.divide(data[box], data_range, dtype=np.float32) for data in (first, second)), planar=planar
    )
    included = [
        slice(max(width - extent.start, 0), length - width - extent.start)
        for width, extent, length in zip(margins, box, nonzero_mask.shape, strict=True)
    ]
    ssim_map = ssim_map[*included]
    voxel_count = math.prod(size - 2 * width for size, width in zip(nonzero_mask.shape, margins, strict=True))
    return float(1 - (ssim_map.size - ssim_map.sum(dtype=np.float64)) / voxel_count)


def compute_ssim_map(a: FloatArray, b: FloatArray, *, planar: bool = False) -> FloatArray:
    """Compute the local SSIM of volumes `a` and `b` in [0, 1], with zero padding.

    If `planar`, treat each plane along the first axis as an independent 2D image.
    """
    ssim_map = np.empty(a.shape, np.float32)
    for block, support, window in _build_filter_bands(len(a), _SLAB_PLANES):
        x, y = (data[block if planar else support] for data in (a, b))
        fields = (x, y, x * y, x * x + y * y)
        mean_x, mean_y, cross, power = (_apply_gaussian_filter(field, None if planar else window) for field in fields)
        product = mean_x * mean_y
        squares = mean_x * mean_x + mean_y * mean_y
        numerator = (2 * product + SSIM_C1) * (2 * (cross - product) + SSIM_C2)
        np.divide(numerator, (squares + SSIM_C1) * (power - squares + SSIM_C2), out=ssim_map[block])
    return ssim_map


def _apply_gaussian_filter(slab: FloatArray, plane_filter: FloatArray | None) -> FloatArray:
    """Filter `slab` with `plane_filter` along axis 0, then along axes 1 and 2, using banded matrix products."""
    _, height, width = slab.shape
    if plane_filter is not None:
        slab = (plane_filter @ slab.reshape(len(slab), -1)).reshape(-1, height, width)
    columns = np.empty_like(slab, order="C")
    rows = np.empty_like(slab, order="C")
    for block, support, window in _build_filter_bands(height, _BLOCK_SIZE):
        np.matmul(window, slab[:, support], out=columns[:, block])
    for block, support, window in _build_filter_bands(width, _BLOCK_SIZE):
        np.matmul(columns.reshape(-1, width)[:, support], window.T, out=rows.reshape(-1, width)[:, block])
    return rows


@lru_cache(maxsize=16)
def _build_filter_bands(size: int, block_size: int) -> list[tuple[slice, slice, FloatArray]]:
    """Split an axis of length `size` into blocks. Return each block's slice, support and filter matrix."""
    matrix = make_gaussian_matrix(block_size + 2 * SSIM_RADIUS)[SSIM_RADIUS:]
    bands = []
    for start in range(0, size, block_size):
        stop = min(start + block_size, size)
        origin = start - SSIM_RADIUS
        low = max(origin, 0)
        high = min(stop + SSIM_RADIUS, size)
        bands.append(
            (slice(start, stop), slice(low, high), matrix[: stop - start, low - origin : high - origin].copy())
        )
    return bands


def compute_region_metrics(
    reference: FloatArray, prediction: FloatArray, ssim: FloatArray, *, peak: float, zeros: int = 0
) -> dict[str, float]:
    """Compute MAE, PMAE, RMSE, PSNR, PCC and SSIM of one region. PMAE excludes voxels where `reference` is 0.

    Args:
        reference: The region's ground-truth values, in [0, 1], as a 1D array.
        prediction: The predicted values at the same voxels.
        ssim: The local SSIM at the same voxels.
        peak: The scale factor for MAE and RMSE.
        zeros: The number of additional voxels whose entire SSIM window is zero in both volumes.
    """
    voxel_count = reference.size + zeros
    positive_count = np.count_nonzero(reference > 0)
    sums = np.zeros(8)
    for start in range(0, reference.size, _CHUNK_VOXELS):
        a, b = (data[start : start + _CHUNK_VOXELS].astype(np.float64) for data in (reference, prediction))
        error = np.abs(a - b)
        relative_error = np.divide(error, a, out=np.zeros_like(a), where=a > 0)
        products = [np.einsum("i,i", *pair) for pair in ((error, error), (a, a), (b, b), (a, b))]
        sums += [error.sum(), relative_error.sum(), a.sum(), b.sum(), *products]
    absolute_sum, relative_sum, sum_a, sum_b, squared_sum, sum_aa, sum_bb, sum_ab = map(float, sums)
    rmse = math.sqrt(squared_sum / voxel_count)
    variance_product = (sum_aa - sum_a**2 / voxel_count) * (sum_bb - sum_b**2 / voxel_count)
    return {
        "mae": peak * absolute_sum / voxel_count,
        "pmae": 100 * relative_sum / int(positive_count) if positive_count else math.nan,
        "rmse": peak * rmse,
        "psnr": compute_psnr(rmse),
        "pcc": (sum_ab - sum_a * sum_b / voxel_count) / math.sqrt(variance_product)
        if variance_product > 0
        else math.nan,
        "ssim": float((ssim.sum(dtype=np.float64) + zeros) / voxel_count),
    }


def compute_psnr(rmse: float) -> float:
    """Return the PSNR in dB for `rmse`, expressed as a fraction of the peak value."""
    return -20 * math.log10(rmse) if rmse else math.inf


def compute_lesion_contrast(data: FloatArray, brain: BoolArray, lesion: BoolArray, tumour: BoolArray) -> float:
    """Return the mean of `data` in `lesion` minus its mean in healthy brain, divided by its mean in `brain`."""
    lesion_mean, healthy_mean, brain_mean = (
        data[region].mean(dtype=np.float64) for region in (lesion, brain & ~tumour, brain)
    )
    return float((lesion_mean - healthy_mean) / brain_mean)


def compute_calibration(error: FloatArray, expected: FloatArray) -> dict[str, float]:
    """Return the Spearman correlation of `error` with `expected`, and the coverage of the 90% intervals."""
    from scipy import stats  # deferred to reduce import time

    subsample = slice(None, None, len(error) // _MAX_RANKED_VOXELS + 1)
    is_constant = any(np.ptp(values[subsample]) == 0 for values in (error, expected))
    spearman = math.nan if is_constant else float(stats.spearmanr(error[subsample], expected[subsample]).statistic)
    return {"spearman": spearman, "coverage": float(np.mean(error <= INTERVAL_90_FACTOR * expected))}


def compute_mean_gradients(volumes: Sequence[FloatArray], brain: BoolArray, spacing: Sequence[float]) -> list[float]:
    """Return each volume's mean gradient magnitude per mm, from central differences inside `brain`."""
    interior = (slice(1, -1),) * 3
    neighbour_pairs = [
        [(*interior[:axis], end, *interior[axis + 1 :]) for end in (slice(2, None), slice(-2))] for axis in range(3)
    ]
    totals = np.zeros(len(volumes))
    count = 0
    for start in range(0, len(brain) - 2, _SLAB_PLANES):
        slab = slice(start, start + _SLAB_PLANES + 2)
        valid_mask = np.logical_and.reduce(
            [brain[slab][neighbour] for pair in neighbour_pairs for neighbour in (interior, *pair)]
        )
        count += int(np.count_nonzero(valid_mask))
        for index, data in enumerate(volume[slab] for volume in volumes):
            derivatives = [
                (data[forward] - data[backward]) / (2 * float(step_mm))
                for (forward, backward), step_mm in zip(neighbour_pairs, spacing, strict=True)
            ]
            totals[index] += np.sqrt(derivatives[0] ** 2 + derivatives[1] ** 2 + derivatives[2] ** 2)[valid_mask].sum(
                dtype=np.float64
            )
    return [float(total) / count if count else math.nan for total in totals]


def compute_slice_scores(
    a: FloatArray, b: FloatArray, shape: tuple[int, ...]
) -> tuple[dict[str, float], dict[str, FloatArray], dict[str, int]]:
    """Compute `METRICS` with 2D SSIM for each axial slice in which `a` is non-zero.

    Args:
        a: The canonical reference in [0, 1], cropped to the non-zero extent of both volumes, with SSIM's margin.
        b: The prediction, with the same scaling and crop.
        shape: Their shape before the crop.

    Returns:
        The means, the finite scores of the slices, and the counts of excluded empty slices and non-finite scores.
    """
    a, b = (np.ascontiguousarray(np.moveaxis(data, 2, 0)) for data in (a, b))
    zeros = shape[0] * shape[1] - a[0].size
    slices = [
        compute_region_metrics(reference.ravel(), prediction.ravel(), ssim_map.ravel(), peak=255, zeros=zeros)
        for reference, prediction, ssim_map in zip(a, b, compute_ssim_map(a, b, planar=True), strict=True)
        if reference.any()
    ]
    finite = {
        name: [slice_scores[name] for slice_scores in slices if math.isfinite(slice_scores[name])] for name in METRICS
    }
    means = {name: fmean(values) if values else slices[0][name] for name, values in finite.items()}
    undefined_count = sum(len(slices) - len(values) for values in finite.values())
    arrays = {name: np.array(values, np.float32) for name, values in finite.items()}
    return means, arrays, {"empty_slices": shape[2] - len(slices), "undefined_slice_scores": undefined_count}


def compute_brasyn_scores(a: FloatArray, b: FloatArray, tumour: BoolArray) -> dict[str, float]:
    """Compute the BraSyn challenge's whole-volume SSIM of `a` and `b`, masked by `tumour` and by its complement."""
    a = _normalize_percentile_range(a)
    b = _normalize_percentile_range(b)
    regions = {"ssim_tumour": tumour, "ssim_healthy": ~tumour}
    return {name: ssim(a * region, b * region, border=True) for name, region in regions.items() if region.any()}


def _normalize_percentile_range(data: FloatArray) -> FloatArray:
    data = np.nan_to_num(data, posinf=0, neginf=0)
    low, high = np.percentile(data, _BRASYN_PERCENTILES).astype(np.float32)
    return (np.clip(data, low, high) - low) / ((high - low) or 1)
