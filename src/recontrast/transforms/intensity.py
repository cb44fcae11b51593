"""Intensity normalisation of a brain, and the global intensity statistics on which the network is conditioned."""

import numpy as np
from scipy import ndimage

from recontrast.errors import RecontrastError
from recontrast.volume import BoolArray, FloatArray, Volume, compute_bounding_box, estimate_background

MIN_BRAIN_INTENSITY = 1e-3
"""The minimum intensity of a brain voxel, relative to the brain's mean, so that `> 0` is always the brain mask."""

_TISSUE_THRESHOLD = 0.02  # relative to the median; darker voxels that are not enclosed are interpolation ringing
_OUTLIER_FACTOR = 4.0  # relative to the 99.9th percentile; the training corpus reaches 2.9
_SAMPLE_COUNT = 200_000
INTENSITY_PERCENTILES = (1, 5, 15, 30, 50, 70, 85, 95, 99, 99.9)

DETAIL_LAGS = (1, 3)
INTENSITY_STATISTICS_LENGTH = len(INTENSITY_PERCENTILES) + 3 * len(DETAIL_LAGS)
INTENSITY_MAX_INDEX = len(INTENSITY_PERCENTILES) - 1
"""The index of the 99.9th percentile in the intensity statistics."""
FINE_DETAIL_SLICE = slice(INTENSITY_MAX_INDEX + 1, INTENSITY_MAX_INDEX + 4)
"""The indices of the per-axis second differences at 1 mm, which are low across thick slices."""


def is_placeholder(volume: Volume) -> bool:
    """Return whether `volume` is constant, like the placeholders that some datasets use for a missing scan."""
    return not np.fmax.reduce(volume.data, axis=None) > np.fmin.reduce(volume.data, axis=None)


def extract_brain(volume: Volume, mask: BoolArray | None = None) -> Volume:
    """Crop `volume` to the brain and normalise it: positive with a mean of 1 inside, and exactly 0 outside.

    Args:
        volume: A scan in any intensity scale.
        mask: The region to search, on the grid of `volume`. Its voxels that exceed the background are the brain.
    """
    background = estimate_background(volume.data)
    foreground = (volume.data > background) | (volume.data < background) if mask is None else mask
    if not foreground.any():
        raise RecontrastError(f"{volume.name}: it is blank; all voxels equal the background value {background:g}")
    box = compute_bounding_box(foreground)
    volume = volume.crop(box)
    data = np.subtract(volume.data, background, order="C")
    foreground = np.ascontiguousarray(foreground[box])
    samples = _sample_finite_values(data, foreground)
    if not (samples > 0).any():
        region = "" if mask is None else " inside the mask"
        raise RecontrastError(f"{volume.name}: no voxel{region} exceeds the background value {background:g}")
    median = _estimate_tissue_median(samples[samples > 0])
    tissue_samples = samples[samples > _TISSUE_THRESHOLD * median]
    max_intensity = _OUTLIER_FACTOR * float(np.percentile(tissue_samples, 99.9, method="lower"))
    if _is_z_scored(np.clip(samples, -median, median), np.minimum(tissue_samples, max_intensity), background):
        raise RecontrastError(
            f"{volume.name}: intensities appear z-scored (background {background:g}); expected a magnitude image. "
            "Use the unnormalised scan"
        )
    brain_mask = keep_largest_components(foreground & (data > _TISSUE_THRESHOLD * median))
    _replace_outliers(data, brain_mask & ~(np.abs(data) <= max_intensity), max_intensity)
    data = np.where(brain_mask, np.maximum(data, MIN_BRAIN_INTENSITY * median), np.float32(0))
    data /= data.sum(dtype=np.float64) / np.count_nonzero(brain_mask)
    return volume.with_data(data).crop(compute_bounding_box(brain_mask))


def _sample_finite_values(data: FloatArray, mask: BoolArray) -> FloatArray:
    values = data[mask]
    values = values[:: max(values.size // _SAMPLE_COUNT, 1)]
    return values[np.isfinite(values)]


def _estimate_tissue_median(samples: FloatArray) -> np.float32:
    """Return the median of the positive `samples`, excluding those below 10% of the 99th percentile."""
    return np.float32(np.median(samples[samples >= 0.1 * np.percentile(samples, 99, method="lower")]))


def _is_z_scored(samples: FloatArray, tissue_samples: FloatArray, background: np.float32) -> bool:
    """Return whether `samples` extend far below `background`, or `tissue_samples` start far above a negative one."""
    has_negative_tail = -samples[samples < 0].sum() > 0.1 * samples[samples > 0].sum()
    has_offset = (
        background < -0.5 * np.median(tissue_samples) and np.percentile(tissue_samples, 0.1) > 4 * tissue_samples.std()
    )
    return bool(has_negative_tail or has_offset)


def keep_largest_components(mask: BoolArray) -> BoolArray:
    """Remove the connected components of `mask` that are smaller than 1% of the largest, and fill enclosed holes."""
    labels, component_count = ndimage.label(mask)
    if component_count > 1:
        sizes = np.bincount(labels[mask])
        mask = (sizes >= 0.01 * sizes.max())[labels]
    background_labels, _ = ndimage.label(np.pad(~mask, 1, constant_values=True), np.ones((3, 3, 3)))
    return np.asarray(background_labels[1:-1, 1:-1, 1:-1] != background_labels[0, 0, 0])


def _replace_outliers(data: FloatArray, outlier_mask: BoolArray, max_intensity: float) -> None:
    """Set the voxels of `data` in `outlier_mask` to the mean of their neighbours in (0, `max_intensity`], in place."""
    if not outlier_mask.any():
        return
    box = compute_bounding_box(outlier_mask, margin=1)
    valid_mask = (data[box] > 0) & (data[box] <= max_intensity)
    weighted_sum = ndimage.uniform_filter(np.where(valid_mask, data[box], np.float32(0)), 3)
    valid_fraction = ndimage.uniform_filter(valid_mask.astype(np.float32), 3)
    data[box][outlier_mask[box]] = (weighted_sum / np.maximum(valid_fraction, 1 / 27))[outlier_mask[box]]


def compute_intensity_statistics(image: FloatArray) -> FloatArray:
    """Compute ten percentiles of the brain, then its mean absolute second difference per axis at 1 mm and at 3 mm.

    Args:
        image: A brain on the 1 mm grid, with a mean of 1 and a zero margin of at least 3 voxels.
    """
    values = image.ravel()
    brain_indices = np.flatnonzero(values > 0)
    statistics = list(np.percentile(np.sort(values[brain_indices]), INTENSITY_PERCENTILES))
    brain_indices = brain_indices[:: max(brain_indices.size // _SAMPLE_COUNT, 1)]
    centre = values[brain_indices]
    for lag in DETAIL_LAGS:
        for stride in (image.shape[1] * image.shape[2], image.shape[2], 1):
            previous = values.take(brain_indices - lag * stride, mode="clip")
            following = values.take(brain_indices + lag * stride, mode="clip")
            is_interior = (previous > 0) & (following > 0)
            differences = np.abs(previous + following - 2 * centre)[is_interior]
            statistics.append(np.float64(differences.sum()) / max(differences.size, 1))
    return np.array(statistics, np.float32)


def summarize_intensity_statistics(statistics: FloatArray) -> dict[str, float]:
    """Reduce `statistics` to four features relative to the brain's mean. The names are stored in model cards."""
    features = {
        "tissue contrast": statistics[INTENSITY_PERCENTILES.index(85)] - statistics[INTENSITY_PERCENTILES.index(15)],
        "peak brightness": statistics[INTENSITY_MAX_INDEX],
        "detail across slices": statistics[FINE_DETAIL_SLICE].min(),
        "detail and noise": statistics[FINE_DETAIL_SLICE].max(),
    }
    return {name: round(float(value), 4) for name, value in features.items()}
