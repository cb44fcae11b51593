"""One subject's validated, registered scans and their extracted brains."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import apply_orientation, io_orientation
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError
from recontrast.preprocessing.checks import Check
from recontrast.transforms.alignment import measure_coverage
from recontrast.transforms.resample import MASK_THRESHOLD, resample_volume
from recontrast.volume import BoolArray, Volume, compute_bounding_box, estimate_background

_FULL_COVERAGE_FRACTION = 0.99
_MIN_REFERENCE_COVERAGE_FRACTION = 0.95
_LABEL_TOLERANCE_MM = 2.0  # about the disagreement between two raters' outlines


@dataclass(frozen=True)
class Exam:
    """The result of `preprocess_subject`.

    Attributes:
        scans: The unmodified voxels, with affines updated by registration where necessary.
        brains: The output of `extract_brain` per scan: in canonical orientation, cropped, and with a mean of 1.
        original_scans: The scans with their original affines. The registration target is first.
        mask: The brain mask, unless all scans were already skull-stripped.
        requested_reference: The contrast that the user selected for the output grid.
        overrides: The checks that failed and were overridden.
        notes: Descriptions of the preprocessing steps that were applied.
    """

    scans: Mapping[Contrast, Volume]
    brains: Mapping[Contrast, Volume] = field(default_factory=dict)
    original_scans: Mapping[Contrast, Volume] = field(default_factory=dict)
    mask: Volume | None = None
    requested_reference: Contrast | None = None
    overrides: frozenset[Check] = frozenset()
    notes: tuple[str, ...] = ()

    @cached_property
    def partial_coverage(self) -> dict[Contrast, float]:
        """The covered fraction of every scan that lacks part of another scan's brain, in ascending order.

        The scan with the highest coverage is always excluded.
        """
        fractions = sorted(measure_coverage(self.brains).items(), key=lambda item: item[1])
        return {contrast: fraction for contrast, fraction in fractions[:-1] if fraction < _FULL_COVERAGE_FRACTION}

    @property
    def reference(self) -> Contrast:
        """The contrast that defines the output grid: the requested one, or the highest-resolution whole-brain scan."""
        if self.requested_reference and self.requested_reference in self.scans:
            return self.requested_reference

        def get_sort_key(contrast: Contrast) -> tuple[bool, float, int]:
            is_partial = self.partial_coverage.get(contrast, 1) < _MIN_REFERENCE_COVERAGE_FRACTION
            return is_partial, round(float(np.log(self.scans[contrast].spacing.prod())), 2), contrast.channel

        return min(self.scans, key=get_sort_key)

    def select_contrasts(self, contrasts: Collection[Contrast]) -> "Exam":
        """Return a copy whose `scans` and `brains` contain only `contrasts`."""
        return replace(
            self,
            scans={contrast: self.scans[contrast] for contrast in contrasts},
            brains={contrast: self.brains[contrast] for contrast in contrasts},
        )

    def apply_registration(self, volume: Volume) -> Volume:
        """Apply to `volume` the transform of the first original scan on its grid, or of the registration target."""
        return volume.apply_transform(self._get_transform(self._find_contrasts_on_grid(volume)[0]))

    def transform_labels(self, labels: Volume, drawn_on: Contrast | None) -> Volume:
        """Apply to `labels` the registration of the scan that they were drawn on.

        Args:
            labels: A label map in the world coordinates of that original scan.
            drawn_on: That scan's contrast. If it is None or not an input, the candidates are the scans on the grid of
                `labels`, or all scans if there is none.

        Raises:
            RecontrastError: The candidates' registrations map a labelled voxel to positions that differ too much.
        """
        if drawn_on is not None and drawn_on in self.original_scans and drawn_on in self.scans:
            return labels.apply_transform(self._get_transform(drawn_on))
        first, *others = self._find_contrasts_on_grid(labels)
        transform = self._get_transform(first)
        for other in others:
            difference = self._get_transform(other) - transform
            if np.allclose(difference, 0, atol=1e-6):
                continue
            points = apply_affine(labels.affine, np.argwhere(labels.data > 0))
            distance_mm = np.linalg.norm(apply_affine(difference, points), axis=1).max(initial=0)
            if distance_mm > _LABEL_TOLERANCE_MM:
                raise RecontrastError(
                    f"{labels.name}: the {other.label} was displaced from the {first.label} by up to "
                    f"{distance_mm:.1f} mm at the labels, and it is unknown which scan they were drawn on; "
                    "name that contrast in the cohort table's seg_reference column"
                )
        return labels.apply_transform(transform)

    def _find_contrasts_on_grid(self, volume: Volume) -> list[Contrast]:
        """Return the contrasts whose original scan is on the grid of `volume`, or all of them if there is none."""
        grid = volume.to_canonical()
        scans = {contrast: scan for contrast, scan in self.original_scans.items() if contrast in self.scans}
        return [contrast for contrast, scan in scans.items() if scan.to_canonical().has_same_grid(grid)] or list(scans)

    def _get_transform(self, contrast: Contrast) -> NDArray[np.float64]:
        return self.scans[contrast].affine @ np.linalg.inv(self.original_scans[contrast].affine)

    def apply_brain_mask(self, scan: Volume) -> Volume:
        """Subtract the background from `scan` and set the voxels outside the mask to 0, without rescaling."""
        scan = subtract_background(scan)
        return scan if self.mask is None else scan.with_data(scan.data * resample_mask(self.mask, scan))


def subtract_background(scan: Volume) -> Volume:
    """Subtract the estimated background from `scan`, and replace non-finite values with 0."""
    if background := estimate_background(scan.data):
        scan = scan.with_data(scan.data - background)
    return scan if np.isfinite(scan.data).all() else scan.with_data(np.nan_to_num(scan.data, posinf=0, neginf=0))


def resample_mask(mask: Volume, scan: Volume) -> BoolArray:
    """Binarise `mask` and resample it to the grid of `scan`. Raise `RecontrastError` if the result is empty."""
    mask = mask.to_canonical()
    grid = scan.to_canonical()
    is_probability_map = np.fmax.reduce(mask.data, axis=None) <= 1  # otherwise labels or a skull-stripped scan
    mask = mask.with_data(mask.data > (0.5 if is_probability_map else 0))
    resampled = np.zeros(scan.shape, bool, order="F")
    if mask.data.any():
        mask = mask.crop(compute_bounding_box(mask.data > 0, margin=2))
        box = grid.get_bounding_box(mask)
        if grid.data[box].size:
            box_affine = grid.affine @ from_matvec(np.eye(3), [axis_slice.start for axis_slice in box])
            canonical_view = apply_orientation(resampled, io_orientation(scan.affine))
            canonical_view[box] = resample_volume(mask, grid.data[box].shape, box_affine) >= MASK_THRESHOLD
    if not resampled.any():
        raise RecontrastError(f"{mask.name}: the mask is empty, or does not overlap {scan.name}")
    return resampled
