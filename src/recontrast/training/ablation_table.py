"""The Markdown and CSV tables of an ablation study."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats
from tabulate import tabulate

from recontrast.contrast import join_labels
from recontrast.io.atomic import write_atomically
from recontrast.models.card import ModelCard

FULL_VARIANT = "full"

# The column title and the number of decimals, by field of `DirectionScores`.
_METRIC_FORMATS = {
    "brain_psnr": ("Brain PSNR", 2),
    "brain_ssim": ("Brain SSIM", 3),
    "lesion_contrast_kept": ("Lesion kept", 2),
}


class MeanEstimate(NamedTuple):
    """A mean over seeds, and the half-width of its 95% confidence interval."""

    mean: float
    margin: float


_Estimates = Mapping[tuple[str, str], tuple[MeanEstimate, MeanEstimate]]
"""The score and its paired difference from the full recipe, by variant and metric."""


def estimate_mean(values: Sequence[float]) -> MeanEstimate:
    """Return the mean of `values` with its 95% Student's t interval."""
    return MeanEstimate(fmean(values), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)))


def write_ablation_table(cards: Mapping[str, Sequence[ModelCard]], output_directory: Path) -> Path:
    """Write `ablation.md` and `ablation.csv` from `cards`, one per variant and seed. Return the Markdown path."""
    scores = {
        (variant, metric): np.array([_average_over_directions(card, metric) for card in variant_cards])
        for variant, variant_cards in cards.items()
        for metric in _METRIC_FORMATS
    }
    estimates = {
        (variant, metric): (estimate_mean(list(values)), estimate_mean(list(values - scores[FULL_VARIANT, metric])))
        for (variant, metric), values in scores.items()
        if np.isfinite(values).all()  # the lesion contrast is NaN without tumour labels
    }
    markdown_path = output_directory / "ablation.md"
    write_atomically(
        {
            markdown_path: lambda path: path.write_text(_format_markdown(estimates, cards), encoding="utf-8"),
            markdown_path.with_suffix(".csv"): lambda path: _write_csv(estimates, len(cards[FULL_VARIANT]), path),
        },
        overwrite=True,
    )
    return markdown_path


def _average_over_directions(card: ModelCard, metric: str) -> float:
    values = [value for scores in card.scores if (value := getattr(scores, metric)) is not None]
    return fmean(values) if values else math.nan


def _format_markdown(estimates: _Estimates, cards: Mapping[str, Sequence[ModelCard]]) -> str:
    formats = {metric: value for metric, value in _METRIC_FORMATS.items() if (FULL_VARIANT, metric) in estimates}
    headers = ["Variant", *(header for title, _ in formats.values() for header in (title, "Change"))]
    rows = []
    for variant in cards:
        row = [variant.replace("-", " ")]
        for metric, (_, decimals) in formats.items():
            score, change = estimates[variant, metric]
            row.append(f"{score.mean:.{decimals}f} ± {score.margin:.{decimals}f}")
            row.append(
                "" if variant == FULL_VARIANT else f"{change.mean:+z.{decimals}f} ± {change.margin:.{decimals}f}"
            )
        rows.append(row)
    card = cards[FULL_VARIANT][0]
    directions = ", ".join(f"{join_labels(scores.sources)} to {scores.target.label}" for scores in card.scores)
    return (
        f"{tabulate(rows, headers, tablefmt='github', disable_numparse=True)}\n\n"
        f"Means over {directions}, after {card.steps} steps. A change is from the full recipe with the same seed.\n"
        f"± is a 95% t interval over {len(cards[FULL_VARIANT])} seeds; "
        "it does not cover the choice of validation subjects.\n"
    )


def _write_csv(estimates: _Estimates, seed_count: int, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["variant", "measure", "seeds", "mean", "low", "high", "change", "change_low", "change_high"])
        for (variant, metric), estimate_pair in estimates.items():
            values = (round(mean + sign * margin, 5) for mean, margin in estimate_pair for sign in (0, -1, 1))
            writer.writerow([variant, metric, seed_count, *values])
