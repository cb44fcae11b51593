"""Plausibility checks that reject scans for which a model's output would look realistic but be invalid."""

from collections.abc import Collection, Iterable
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from recontrast.errors import RecontrastError, UsageError
from recontrast.preprocessing.scan_statistics import ScanStatistics
from recontrast.volume import Volume

_FIELD_OF_VIEW_LIMITS_MM = (6, 400)

# Brains in the training corpus measure 114 to 189 mm and up to 1,930 ml, with an intensity dip of up to 0.09.
_LONGEST_AXIS_LIMITS_MM = (100, 230)
_MIN_AXIS_LENGTH_MM = 70
_MAX_BRAIN_VOLUME_ML = 2400
_TYPICAL_BRAIN_VOLUME_ML = 1450
_MAX_ESTIMATED_COVERAGE_FRACTION = 0.95
_MAX_HEAD_AND_NECK_LENGTH_MM = 300
_MAX_INTENSITY_DIP = 0.2
_MAX_BONE_INTENSITY_RATIO = 0.4  # at 9 to 12 mm, relative to deeper layers; detects a skull under a dark scalp


class Check(StrEnum):
    """A check that can reject a scan, and that the user can override by name."""

    SKULL = "skull"
    SIZE = "size"
    CONTRAST = "contrast"
    AXES = "axes"
    ALIGNMENT = "alignment"


def parse_checks(names: Iterable[Check | str]) -> frozenset[Check]:
    """Convert `names`, or a single name, to checks. Raise `UsageError` for an unknown name."""
    try:
        return frozenset(map(Check, [names] if isinstance(names, str) else names))
    except ValueError as error:
        raise UsageError(f"{error}: choose from {', '.join(Check)}") from None


def enforce_check(check: Check, problem: str | None, allow: Collection[Check]) -> list[Check]:
    """Raise `RecontrastError` for `problem` unless `check` is in `allow`. Return `[check]` if it was overridden."""
    if problem and check not in allow:
        raise RecontrastError(f"{problem} (or override this with --allow {check})")
    return [check] if problem else []


def check_field_of_view(scan: Volume) -> None:
    """Raise `RecontrastError` if the extent of `scan` is out of range. This check cannot be overridden."""
    extent_mm = scan.spacing * scan.shape
    if extent_mm.min() < _FIELD_OF_VIEW_LIMITS_MM[0] or extent_mm.max() > _FIELD_OF_VIEW_LIMITS_MM[1]:
        raise RecontrastError(_format_size_problem(scan.name, extent_mm))


def check_shape(name: str, statistics: ScanStatistics, allow: Collection[Check]) -> list[Check]:
    """Reject the scan `name` if `statistics` indicate a skull or an implausible size.

    Returns:
        The checks in `allow` that failed.
    """
    overrides = enforce_check(Check.SKULL, _find_skull_problem(name, statistics), allow)
    return overrides + enforce_check(Check.SIZE, _find_size_problem(name, statistics), allow)


def estimate_coverage(statistics: ScanStatistics) -> float | None:
    """Return a truncated brain's volume as a fraction of a typical brain's, or None if the brain is whole."""
    if not statistics.is_truncated.any():
        return None
    return min(statistics.volume_ml / _TYPICAL_BRAIN_VOLUME_ML, _MAX_ESTIMATED_COVERAGE_FRACTION)


def may_include_skull(statistics: ScanStatistics) -> bool:
    """Return whether `statistics` indicate bone, or more tissue than a brain within the length of a head and neck."""
    return _has_bone(statistics.layer_intensities) or bool(
        statistics.volume_ml > _MAX_BRAIN_VOLUME_ML and statistics.extent_mm.max() <= _MAX_HEAD_AND_NECK_LENGTH_MM
    )


def _has_bone(layer_intensities: NDArray[np.float64]) -> bool:
    outer_maxima = np.maximum.accumulate(layer_intensities)
    inner_maxima = np.maximum.accumulate(layer_intensities[::-1])[::-1]
    dips = np.minimum(outer_maxima, inner_maxima) - layer_intensities
    is_dark = layer_intensities[2:4] < _MAX_BONE_INTENSITY_RATIO * layer_intensities[4:].max(initial=0)
    return bool(dips.max() > _MAX_INTENSITY_DIP or is_dark.any())


def _find_skull_problem(name: str, statistics: ScanStatistics) -> str | None:
    if not may_include_skull(statistics):
        return None
    return f"{name}: it appears to include the skull; skull-strip it first, or pass a brain mask with --mask"


def _find_size_problem(name: str, statistics: ScanStatistics) -> str | None:
    extent_mm = statistics.extent_mm
    has_short_axis = (extent_mm[~statistics.is_truncated] < _MIN_AXIS_LENGTH_MM).any()
    if has_short_axis or not _LONGEST_AXIS_LIMITS_MM[0] <= extent_mm.max() <= _LONGEST_AXIS_LIMITS_MM[1]:
        return _format_size_problem(name, extent_mm)
    return None


def _format_size_problem(name: str, extent_mm: NDArray[np.float64]) -> str:
    size = "×".join(f"{length:.3g}" for length in extent_mm)
    return (
        f"{name}: {size} mm is an implausible size for a brain; expected at least {_MIN_AXIS_LENGTH_MM} mm per axis "
        f"and {_LONGEST_AXIS_LIMITS_MM[0]} to {_LONGEST_AXIS_LIMITS_MM[1]} mm on the longest. "
        "Check the voxel size in the header, and the mask if there is one"
    )
