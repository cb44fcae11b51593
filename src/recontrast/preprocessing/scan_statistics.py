"""Shape and intensity statistics of a scan, on which the plausibility checks are based."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from recontrast.transforms.resample import compute_isotropic_grid, resample_brain, threshold_brain_fraction
from recontrast.volume import BoolArray, Volume, compute_bounding_box

_SPACING_MM = 3.0


@dataclass(frozen=True)
class ScanStatistics:
    """The measurements that the plausibility checks use.

    Attributes:
        extent_mm: The size of the tissue's bounding box along the three axes.
        is_truncated: Per axis, whether the tissue ends in a flat face, as in a slab.
        volume_ml: The volume enclosed by the tissue's outline.
        layer_intensities: The median intensity of every 3 mm layer below the surface, to a depth of 24 mm, relative
            to the median tissue intensity.
    """

    extent_mm: NDArray[np.float64]
    is_truncated: BoolArray
    volume_ml: float
    layer_intensities: NDArray[np.float64]


def compute_scan_statistics(scan: Volume) -> ScanStatistics:
    """Compute the statistics of `scan`, which must be in canonical orientation with a background of 0."""
    data, brain_fraction = resample_brain(scan, *compute_isotropic_grid(scan, _SPACING_MM, margin=3))
    foreground = threshold_brain_fraction(brain_fraction)
    median_intensity = np.median(data[foreground & (data >= 0.5 * data[foreground].mean())])
    tissue_mask = ndimage.binary_closing(foreground & (data > 0.15 * median_intensity), iterations=2)
    tissue_mask |= foreground & (data >= median_intensity)
    tissue_mask = ndimage.binary_fill_holes(tissue_mask, ndimage.generate_binary_structure(2, 1)[:, :, None])
    cropped_mask = tissue_mask[compute_bounding_box(tissue_mask)]
    slice_areas = [cropped_mask.sum(axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1))]
    is_truncated = np.array([max(areas[0], areas[-1]) > 0.4 * areas.max() for areas in slice_areas])
    # A truncated face is not the head's surface, so depth is measured from it only if all axes are truncated.
    sampling = np.where(is_truncated & ~is_truncated.all(), 100, 1)
    depth_mm = ndimage.distance_transform_edt(tissue_mask, sampling) * _SPACING_MM
    layer_indices = np.rint(depth_mm / _SPACING_MM)
    data = np.where(foreground, data, 0) / median_intensity
    layer_intensities = [np.median(data[layer_indices == index]) for index in np.unique(layer_indices)[1:9]]
    return ScanStatistics(
        extent_mm=np.multiply(cropped_mask.shape, _SPACING_MM),
        is_truncated=is_truncated,
        volume_ml=float(tissue_mask.sum() * _SPACING_MM**3 / 1000),
        layer_intensities=np.array(layer_intensities),
    )
