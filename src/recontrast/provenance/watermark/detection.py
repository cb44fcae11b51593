"""Detect the watermark in scans that were rescaled, cropped, padded or rotated."""

from collections.abc import Iterator

import numpy as np

from recontrast.provenance.watermark.codec import WatermarkDetection, decode_watermark
from recontrast.volume import BoolArray, FloatArray, Volume, compute_bounding_box, estimate_background

_FAST_WINDOW_VOXELS = 82


def is_synthetic(volume: Volume, key: str | None = None) -> bool:
    """Return whether `volume` has the synthetic label, the public watermark, or the watermark of `key`."""
    detections = (detect_watermark_fast(volume, candidate) for candidate in dict.fromkeys([None, key]))
    return bool(volume.label) or any(detection.mark != "none" for detection in detections)


def detect_watermark_fast(volume: Volume, key: str | None = None) -> WatermarkDetection:
    """Search only a central window of `volume` for the watermark. Rotated watermarks are not detected."""
    data = volume.data.T if volume.data.flags.f_contiguous else volume.data
    subsampled = np.nan_to_num(data[::4, ::4, ::4], posinf=0, neginf=0)
    if not (foreground_indices := np.argwhere(subsampled > subsampled.mean(dtype=np.float64))).size:
        return WatermarkDetection()
    starts = np.maximum(4 * np.median(foreground_indices, axis=0).astype(int) - _FAST_WINDOW_VOXELS // 2, 0)
    return decode_watermark(
        *_normalize_foreground(data[*(slice(start, start + _FAST_WINDOW_VOXELS) for start in starts)], data), key
    )


def detect_watermark(volume: Volume, key: str | None = None) -> WatermarkDetection:
    """Return the first decoded watermark among the search candidates for `volume`, or the highest z-score."""
    best = WatermarkDetection()
    for data, mask in _generate_candidates(volume):
        if (detection := decode_watermark(data, mask, key)).mark == "decoded":
            return detection
        best = max(best, detection, key=lambda candidate: candidate.z)
    return best


def _generate_candidates(volume: Volume) -> Iterator[tuple[FloatArray, BoolArray]]:
    """Yield (data, mask) candidates: the non-background voxels, the thresholded foreground, and its derotation."""
    from scipy import ndimage  # deferred: `score` uses only `detect_watermark_fast`

    from recontrast.provenance.watermark.rotation import undo_rotation

    data, mask = _normalize_foreground(volume.data, volume.data)
    if not mask.any():
        return
    data, mask = _crop_to_mask(data, mask)
    yield data, mask
    smoothed = ndimage.uniform_filter(data, 5)  # noise or ringing may have filled the background
    low, high = np.percentile(smoothed[::2, ::2, ::2], [2, 98])
    if (mask := mask & (smoothed > low + 0.15 * (high - low))).any():
        data, mask = _crop_to_mask(data, mask)
        yield data, mask
        yield from undo_rotation(data, mask, volume.spacing)


def _crop_to_mask(data: FloatArray, mask: BoolArray) -> tuple[FloatArray, BoolArray]:
    box = compute_bounding_box(mask)
    return np.ascontiguousarray(data[box]), np.ascontiguousarray(mask[box])


def _normalize_foreground(window: FloatArray, full_data: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Subtract the background of `full_data` from `window` and scale it to unit median. Return it with its mask."""
    background = estimate_background(full_data)
    mask = np.isfinite(window) & (window != background)
    data = np.where(mask, window - background, np.float32(0))
    values = np.abs(data[::3, ::3, ::3][mask[::3, ::3, ::3]])
    median = np.float32(np.median(values)) if values.size else np.float32(1)
    with np.errstate(over="ignore"):
        return np.clip(data / median, -1e6, 1e6, out=data), mask
