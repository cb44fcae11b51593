"""Compute confidence intervals and paired tests over patients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

BOOTSTRAP_RESAMPLE_COUNT = 10_000

PatientSample = NDArray[np.float64]
"""Shape (2, patients). Its mean is the first row's sum over the second's: each patient's sum of scores and number of
subjects, or the two sides of a ratio. So a patient's visits are resampled together."""


class ConfidenceInterval(NamedTuple):
    """An estimate with its 95% bootstrap interval, whose ends are NaN for a single patient."""

    mean: float
    low: float
    high: float


def compute_sample_mean(sample: PatientSample) -> float:
    """Return the ratio of the two row sums of `sample`."""
    return float(_divide_sums(*sample))


def compute_bootstrap_interval(sample: PatientSample, baseline: PatientSample | None = None) -> ConfidenceInterval:
    """Estimate the mean of `sample`, minus that of the paired `baseline` if provided, with a seeded bootstrap."""

    def compute_statistic(*rows: NDArray[np.float64], axis: int = -1) -> NDArray[np.float64]:
        return _divide_sums(rows[0], rows[1], axis) - (0 if baseline is None else _divide_sums(rows[2], rows[3], axis))

    rows = (*sample, *(() if baseline is None else baseline))
    mean = float(compute_statistic(*rows))
    if sample.shape[1] < 2 or not math.isfinite(mean):
        return ConfidenceInterval(mean, math.nan, math.nan)
    rng = np.random.default_rng(0)
    result = stats.bootstrap(
        rows,
        compute_statistic,
        n_resamples=BOOTSTRAP_RESAMPLE_COUNT,
        batch=1000,
        paired=True,
        method="percentile",
        rng=rng,
    )
    return ConfidenceInterval(mean, *map(float, result.confidence_interval))


def compute_wilcoxon_p_value(a: PatientSample, b: PatientSample) -> float:
    """Return the two-sided p-value of the Wilcoxon signed-rank test on the paired samples `a` and `b`."""
    with np.errstate(all="ignore"):
        differences = np.nan_to_num(a[0] / a[1] - b[0] / b[1], posinf=0, neginf=0)
    differences = differences[differences != 0]
    return float(stats.wilcoxon(differences).pvalue) if len(differences) > 1 else 1.0


def adjust_p_values_holm(p_values: Sequence[float]) -> list[float]:
    """Apply the Holm-Bonferroni correction to `p_values`."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def compute_binomial_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval for `successes` out of `trials`."""
    low, high = stats.binomtest(successes, trials).proportion_ci()
    return float(low), float(high)


def _divide_sums(
    numerator: NDArray[np.float64], denominator: NDArray[np.float64], axis: int = -1
) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        return numerator.sum(axis=axis) / denominator.sum(axis=axis)
