"""The 2 mm grid on which the skull stripper and the contrast classifier work."""

import numpy as np

from recontrast.transforms.resample import compute_isotropic_grid, resample_volume
from recontrast.volume import Volume, compute_bounding_box, estimate_background

SPACING_MM = 2.0

_MAX_INTENSITY = 4.0  # times the foreground's 99th percentile; brighter voxels are spikes
_FOREGROUND = 0.05  # times that percentile


def resample_to_coarse_grid(volume: Volume) -> Volume:
    """Return `volume` with canonical axes, 2 mm voxels and finite non-negative values, cropped to its foreground."""
    volume = volume.to_canonical()
    background = estimate_background(volume.data)
    sample = volume.data[::2, ::2, ::2] - background
    sample = sample[np.isfinite(sample) & (sample > 0)]
    peak = np.float32(np.percentile(sample, 99) if sample.size else 1)
    if (foreground := volume.data > background + _FOREGROUND * peak).any():
        volume = volume.crop(compute_bounding_box(foreground, margin=1))
    data = np.fmin(np.fmax((volume.data - background) / peak, 0), _MAX_INTENSITY)
    shape, affine = compute_isotropic_grid(volume, SPACING_MM, margin=0)
    if min(shape) < 2:
        shape, affine = compute_isotropic_grid(volume, SPACING_MM, margin=1)
    return Volume(np.maximum(resample_volume(volume.with_data(data), shape, affine), 0), affine, volume.name)
