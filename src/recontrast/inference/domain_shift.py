"""Detection of inputs whose intensity features are outside the range of a model's training data."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from recontrast.contrast import Contrast
from recontrast.models.card import TrainingData
from recontrast.transforms.intensity import summarize_intensity_statistics
from recontrast.volume import FloatArray

FeatureLimits = dict[Contrast, dict[str, tuple[float, float]]]

_TOLERANCE_FACTOR = 1.15  # without it, about 10% of new scans from the training scanners are out of range


class FeatureRange(NamedTuple):
    """The value of one intensity feature, and its range over the training scans of the same contrast."""

    value: float
    low: float
    high: float

    @property
    def is_in_range(self) -> bool:
        return self.low / _TOLERANCE_FACTOR <= self.value <= self.high * _TOLERANCE_FACTOR


DomainShiftReport = Mapping[Contrast, Mapping[str, FeatureRange]]


def extend_feature_ranges(ranges: FeatureLimits, statistics: Iterable[tuple[Contrast, FloatArray]]) -> FeatureLimits:
    """Return a copy of `ranges`, extended to include the features of each scan's intensity `statistics`."""
    extended = {contrast: dict(limits) for contrast, limits in ranges.items()}
    for contrast, scan_statistics in statistics:
        limits = extended.setdefault(contrast, {})
        for name, value in summarize_intensity_statistics(scan_statistics).items():
            values = (value, *limits.get(name, ()))
            limits[name] = min(values), max(values)
    return extended


def measure_domain_shift(
    training_data: TrainingData, contrasts: Iterable[Contrast], statistics: FloatArray
) -> DomainShiftReport:
    """Compare the features of `statistics` with their ranges in `training_data`, for `contrasts` that have ranges."""
    report = {}
    for contrast in contrasts:
        if contrast in training_data.ranges:
            features = summarize_intensity_statistics(statistics[contrast.channel])
            limits = training_data.ranges[contrast]
            report[contrast] = {
                name: FeatureRange(features[name], *limits[name]) for name in limits if name in features
            }
    return report


def format_domain_shift_warnings(report: DomainShiftReport) -> list[str]:
    """Return a warning for each scan in `report` that has a feature out of range."""
    warnings = []
    for contrast, features in report.items():
        outliers = "; ".join(
            f"{name} {feature.value:.2g}, against {feature.low:.2g} to {feature.high:.2g}"
            for name, feature in features.items()
            if not feature.is_in_range
        )
        if outliers:
            warnings.append(f"{contrast.label}: it is unlike the training scans ({outliers}), so expect more error")
    return warnings
