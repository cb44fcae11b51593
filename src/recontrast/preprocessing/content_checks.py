"""Checks that a scan's voxels show what it was passed as: an anatomical image of that contrast, with correct axes."""

import numpy as np

from recontrast.contrast import Contrast
from recontrast.preprocessing.scan_statistics import ScanStatistics
from recontrast.transforms.alignment import GradientField, measure_correlation
from recontrast.transforms.classification import Classification
from recontrast.transforms.ghosting import measure_autocorrelation_peak
from recontrast.volume import Volume

# The contrast and ghosting thresholds were chosen on val2; see benchmarks/input_checks.py.
_MIN_CONTRAST_PROBABILITY = 0.3
_MIN_TRUNCATED_CONTRAST_PROBABILITY = 0.1
_MIN_AXES_PROBABILITY = 0.1  # one correct val scan has 0.17
_MAX_GHOSTING_PROBABILITY = 0.2
_MAX_AUTOCORRELATION = 0.055  # val2 reaches 0.051
_MIN_CLASSIFIED_EXTENT_MM = 45
_MIN_DISTINCT_VALUE_COUNT = 16
_DISTINCT_VALUE_SAMPLE_COUNT = 20_000
_MAX_CORRELATION = 0.98  # an acquired T1 and T1c reach 0.91


def find_discrete_value_problem(brain: Volume) -> str | None:
    """Return an error message if the foreground of `brain` has as few distinct values as a label map or a mask."""
    values = brain.data[brain.data > 0]
    value_count = len(np.unique(values[:: max(values.size // _DISTINCT_VALUE_SAMPLE_COUNT, 1)]))
    if value_count >= _MIN_DISTINCT_VALUE_COUNT:
        return None
    return (
        f"{brain.name}: it looks like a label map or a mask (distinct foreground values: {value_count}); "
        f"expected an anatomical scan with at least {_MIN_DISTINCT_VALUE_COUNT}"
    )


def find_axes_problem(name: str, classification: Classification, statistics: ScanStatistics) -> str | None:
    """Return an error message if the anatomy of the scan `name` contradicts its header's axes.

    The classifier is unreliable for a truncated brain or a non-anatomical image, so these are not tested.
    """
    is_testable = not statistics.is_truncated.any() and classification.other < 0.5
    if not is_testable or classification.correct_axes >= _MIN_AXES_PROBABILITY:
        return None
    return (
        f"{name}: its anatomy does not match the axes in its header, which appear permuted or flipped; "
        "correct the affine, or convert the scan from DICOM again"
    )


def find_contrast_problem(
    name: str, classification: Classification, declared: Contrast, statistics: ScanStatistics
) -> str | None:
    """Return an error message if `classification` contradicts the `declared` contrast of the scan `name`.

    No other contrast is named for a slab that is too thin for a reliable classification.
    """
    predicted, probability = max(classification.contrasts.items(), key=lambda item: item[1])
    threshold = _MIN_TRUNCATED_CONTRAST_PROBABILITY if statistics.is_truncated.any() else _MIN_CONTRAST_PROBABILITY
    is_conflict = classification.contrasts[declared] < min(threshold, max(probability, classification.other))
    if not is_conflict:
        return None
    if (thickness_mm := statistics.extent_mm.min()) < _MIN_CLASSIFIED_EXTENT_MM:
        return (
            f"{name}: a slab of {thickness_mm:.0f} mm is too thin to confirm that it is {declared.label}; "
            f"expected at least {_MIN_CLASSIFIED_EXTENT_MM} mm"
        )
    if classification.other > probability:
        return (
            f"{name}: it was passed as {declared.label} but looks like none of the four contrasts; "
            "it may be a label map, a proton density scan, a field map or a CT"
        )
    return (
        f"{name}: it was passed as {declared.label} but looks like {predicted.label} (probability {probability:.2f}); "
        f"pass it as --{predicted}"
    )


def find_duplicate_problem(names: tuple[str, str], fields: tuple[GradientField, GradientField]) -> str | None:
    """Return an error message if the aligned scans with these `names` and gradient `fields` are copies of one scan."""
    if (correlation := measure_correlation(*fields)) <= _MAX_CORRELATION:
        return None
    return (
        f"{names[0]} and {names[1]} are the same scan (gradient correlation {correlation:.2f}); "
        "expected different contrasts. Remove the mislabelled one"
    )


def has_ghosting(brain: Volume, classification: Classification) -> bool:
    """Return whether `classification` indicates motion ghosting, or `brain` contains displaced copies of itself."""
    return (
        classification.ghosting > _MAX_GHOSTING_PROBABILITY
        or measure_autocorrelation_peak(brain) > _MAX_AUTOCORRELATION
    )
