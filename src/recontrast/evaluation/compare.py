"""Paired statistical comparison of methods on the same subjects."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from recontrast.errors import RecontrastError, UsageError
from recontrast.evaluation.score_table import (
    BASELINES,
    METHOD_TITLES,
    MODEL,
    SCORES_FILE_NAME,
    Measure,
    ScoreDirection,
    ScoreKey,
    ScoreTable,
)
from recontrast.evaluation.summary import PRIMARY_MEASURES, collect_warnings
from recontrast.io.atomic import write_text
from recontrast.io.inputs import protect_inputs
from recontrast.io.tables import format_csv
from recontrast.metrics.statistics import (
    ConfidenceInterval,
    adjust_p_values_holm,
    compute_bootstrap_interval,
    compute_wilcoxon_p_value,
)
from recontrast.typing import PathLike
from recontrast.visualization.tables import TextTable, format_interval

FORMATS = ("markdown", "csv", "latex")

_FORMAT_BY_EXTENSION = {".csv": "csv", ".tex": "latex"}


class Difference(NamedTuple):
    """The means of A and B and the difference B − A, with 95% intervals, for one direction and measure."""

    a_name: str
    b_name: str
    route: ScoreDirection
    measure: Measure
    subjects: int
    a: ConfidenceInterval
    b: ConfidenceInterval
    difference: ConfidenceInterval
    p: float
    p_holm: float = math.nan


@dataclass(frozen=True)
class Comparison:
    """The differences, notes on their validity, and the `paths` of the compared tables."""

    differences: Sequence[Difference]
    notes: Sequence[str]
    paths: Sequence[Path] = ()

    def text(self, format: str = "markdown") -> str:
        """Format the comparison as a table in `format`: `markdown`, `csv` or `latex`."""
        if format not in FORMATS:
            raise UsageError(f"format (--format) must be one of {', '.join(FORMATS)}, got {format!r}")
        if format == "csv":
            means = [name + suffix for name in ("a", "b", "difference") for suffix in ("", "_low", "_high")]
            header = ["a_name", "b_name", "sources", "target", "protocol", "metric", "subjects", *means, "p", "p_holm"]
            return format_csv(header, map(_format_csv_row, self.differences))
        text_table = self._build_table()
        return text_table.to_latex() if format == "latex" else text_table.to_markdown()

    def save(self, path: Path, format: str, *, overwrite: bool = False) -> None:
        """Write the table in `format` to `path` atomically. A compared table is never replaced."""
        with protect_inputs(*self.paths):
            write_text(path, self.text(format), overwrite=overwrite)

    def _build_table(self) -> TextTable:
        pairs = list(dict.fromkeys((row.a_name, row.b_name) for row in self.differences))
        header = ["From", "To", "Measure", "Subjects", "A", "B", "B − A", "p", "Holm's p"]
        notes = ["A is {}, and B is {}.".format(*pairs[0])] if len(pairs) == 1 else []
        notes.append("Intervals are 95% bootstrap intervals over the patients. p is from Wilcoxon's signed-rank test.")
        rows = [
            ([] if len(pairs) == 1 else [f"{row.a_name}; {row.b_name}"]) + _format_text_row(row)
            for row in self.differences
        ]
        return TextTable(header if len(pairs) == 1 else ["A; B", *header], rows, [*notes, *self.notes])


class _Method(NamedTuple):
    """One operand of a comparison: the scores of `method` in `table`, displayed as `name`."""

    name: str
    table: ScoreTable
    method: str = MODEL


def compare(*tables: PathLike, measures: Sequence[str] = ()) -> Comparison:
    """Compare each table's model with the first table's, or a single table's model with its baselines.

    Args:
        *tables: The `scores.csv` files that `validate` wrote, or their directories.
        measures: Names such as `brain.psnr`. By default, the primary measures and the segmenter's Dice scores.
    """
    if not tables:
        raise UsageError("tables must contain at least one table from `recontrast validate`, got none")
    paths = [Path(table).expanduser() for table in tables]
    paths = [path / SCORES_FILE_NAME if path.is_dir() else path for path in paths]
    score_tables = [ScoreTable.read(path) for path in paths]
    patients = {subject: patient for table in score_tables for subject, patient in table.patients.items() if patient}
    for table in score_tables:
        table.patients = patients  # paired samples must group the subjects identically
    first, *others = (_Method(name, table) for name, table in zip(_make_names(paths), score_tables, strict=True))
    pairs = [(first, other) for other in others]
    pairs = pairs or [(_Method(METHOD_TITLES[method].lower(), first.table, method), first) for method in BASELINES]
    selected = _select_measures(measures, [measure for table in score_tables for measure in table.get_measures()])
    differences: list[Difference] = []
    notes = collect_warnings(score_tables)
    for a, b in pairs:
        if not (pair_differences := list(_compute_differences(a, b, selected))):
            raise RecontrastError(f"{a.name} and {b.name} have no subject with the same direction and measure")
        differences += pair_differences
        if unmatched := a.table.get_subject_ids() ^ b.table.get_subject_ids():
            notes.append(f"Left out: {len(unmatched)} subjects that only one of {a.name} and {b.name} has.")
    adjusted = adjust_p_values_holm([row.p for row in differences])
    return Comparison([row._replace(p_holm=p) for row, p in zip(differences, adjusted, strict=True)], notes, paths)


def resolve_table_format(format: str | None, path: Path | None) -> str:
    """Return `format` in lower case. By default, infer it from the extension of `path`, or use `markdown`."""
    return (format or _FORMAT_BY_EXTENSION.get(path.suffix.lower() if path else "", "markdown")).lower()


def _make_names(paths: Sequence[Path]) -> list[str]:
    """Return a display name for each of `paths`: its directory name or stem if those are unique, or the full path."""
    names = [path.absolute().parent.name if path.name == SCORES_FILE_NAME else path.stem for path in paths]
    return names if len(set(names)) == len(names) else [str(path) for path in paths]


def _select_measures(names: Sequence[str], available: Sequence[Measure]) -> list[Measure]:
    by_name = {".".join(measure): measure for measure in available}
    if unknown := [name for name in names if name.lower() not in by_name]:
        raise UsageError(f"measures (--measure) must be among {', '.join(by_name)}, got {unknown[0]!r}")
    defaults = [*PRIMARY_MEASURES, *(measure for measure in by_name.values() if measure.metric.startswith("dice"))]
    return list(dict.fromkeys(by_name[name.lower()] for name in names)) or defaults


def _compute_differences(a: _Method, b: _Method, measures: Sequence[Measure]) -> Iterator[Difference]:
    """Compare `a` and `b` in each common direction. Unknown sources match every direction with the same target."""
    for direction_a, direction_b in product(a.table.get_routes(), b.table.get_routes()):
        has_sources = direction_a.sources and direction_b.sources
        if direction_a.target is not direction_b.target or (has_sources and direction_a != direction_b):
            continue
        for measure in measures:
            key_a = ScoreKey(direction_a, a.method, measure)
            key_b = ScoreKey(direction_b, b.method, measure)
            if subjects := a.table.get_finite_values(key_a).keys() & b.table.get_finite_values(key_b):
                sample_a = a.table.get_patient_sample(key_a, subjects)
                sample_b = b.table.get_patient_sample(key_b, subjects)
                yield Difference(
                    a.name,
                    b.name,
                    direction_a if direction_a.sources else direction_b,
                    measure,
                    len(subjects),
                    compute_bootstrap_interval(sample_a),
                    compute_bootstrap_interval(sample_b),
                    compute_bootstrap_interval(sample_b, sample_a),
                    compute_wilcoxon_p_value(sample_a, sample_b),
                )


def _format_text_row(row: Difference) -> list[str]:
    decimals = row.measure.decimals
    means = [
        format_interval(row.a, decimals),
        format_interval(row.b, decimals),
        format_interval(row.difference, decimals, signed=True),
    ]
    p_values = ("< 0.001" if p < 0.001 else f"{p:.3f}" for p in (row.p, row.p_holm))
    return [row.route.source_label, row.route.target.label, row.measure.title, str(row.subjects), *means, *p_values]


def _format_csv_row(row: Difference) -> list[object]:
    numbers = (*row.a, *row.b, *row.difference, row.p, row.p_holm)
    labels = [row.a_name, row.b_name, "+".join(row.route.sources), row.route.target, *row.measure, row.subjects]
    return [*labels, *("" if math.isnan(number) else float(f"{number:.6g}") for number in numbers)]
