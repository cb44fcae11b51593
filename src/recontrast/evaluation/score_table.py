"""Per-subject scores, and their serialisation as `scores.csv`."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from recontrast.contrast import Contrast, join_labels
from recontrast.datasets.filenames import get_patient_id
from recontrast.errors import RecontrastError
from recontrast.io.tables import read_table, write_table
from recontrast.metrics.statistics import PatientSample

SCORES_FILE_NAME = "scores.csv"
SCORES_FORMAT_VERSION = 2
"""The version of the file's columns and of the scoring protocols."""

MODEL = "model"
ACQUIRED = "acquired"
BASELINES = ("copy", "lookup")
METHOD_TITLES = {MODEL: "Model", "copy": "Copy of the input", "lookup": "Look-up table", ACQUIRED: "Acquired scan"}
FLAG_TITLES = {"seen": "the model was trained on it", "synthetic_truth": "its truth is itself synthetic"}
UNKNOWN_LABELS = "unknown_labels"
UNKNOWN_SEGMENTER_LABELS = "unknown_segmenter_labels"

_COLUMNS = ("subject", "sources", "target", "method", "protocol", "metric", "value", "flags", "patient", "version")


class ScoreDirection(NamedTuple):
    """The source contrasts and the target of a prediction. `sources` is empty if unknown."""

    sources: tuple[Contrast, ...]
    target: Contrast

    @property
    def source_label(self) -> str:
        return join_labels(self.sources) or "unstated"

    def __str__(self) -> str:
        return f"{self.target.label} from {self.source_label}" if self.sources else self.target.label


class Measure(NamedTuple):
    """A metric under a protocol, as `score` returns it."""

    protocol: str
    metric: str

    @property
    def title(self) -> str:
        text = f"{self.protocol} {self.metric}".replace("_", " ").capitalize().replace("Brasyn", "BraSyn")
        text = text.replace("dice", "Dice").replace(" ml", ", ml")
        return re.sub(r"\b(p?mae|rmse|psnr|pcc|ssim|hd95)\b", lambda match: match[0].upper(), text)

    @property
    def decimals(self) -> int:
        """The number of decimals to display."""
        is_unit_range = self.metric.startswith(("ssim", "pcc", "dice")) or self.protocol in ("brain", "tumour")
        return 3 if is_unit_range and self.metric not in ("psnr", "pmae") else 2


class ScoreKey(NamedTuple):
    direction: ScoreDirection
    method: str
    measure: Measure


@dataclass
class ScoreTable:
    """Each subject's value for each direction, method and measure, and its validity flags (see `FLAG_TITLES`).

    `patients` maps subjects to patients. The patient of any other subject is parsed from its id.
    """

    values: dict[ScoreKey, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    flags: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    patients: dict[str, str] = field(default_factory=dict)

    def add(
        self, subject: str, direction: ScoreDirection, method: str, scores: Mapping[str, Mapping[str, float]]
    ) -> None:
        for protocol, metrics in scores.items():
            for metric, value in metrics.items():
                self.values[ScoreKey(direction, method, Measure(protocol, metric))][subject] = value

    def get_routes(self) -> list[ScoreDirection]:
        """Return the directions, sorted by source count, then by target with T1 last."""
        directions = {key.direction for key in self.values}
        return sorted(
            directions,
            key=lambda direction: (
                len(direction.sources),
                (direction.target.channel - 1) % len(Contrast),
                direction.source_label,
            ),
        )

    def get_measures(self) -> list[Measure]:
        return list(dict.fromkeys(key.measure for key in self.values))

    def get_finite_values(self, key: ScoreKey) -> dict[str, float]:
        """Return the finite values of `key` by subject."""
        return {subject: value for subject, value in self.values.get(key, {}).items() if math.isfinite(value)}

    def get_patient_sample(self, key: ScoreKey, subjects: Collection[str]) -> PatientSample:
        """Return the numerator and denominator of the mean of `key` over `subjects`, summed per patient.

        Lesion contrast retention is a ratio of sums, because one subject's denominator can be near 0.
        """
        terms = [self.values.get(key, {}), dict.fromkeys(subjects, 1.0)]
        if key.measure == ("lesion_contrast", "kept"):
            keys = (key._replace(measure=key.measure._replace(metric=metric)) for metric in ("prediction", "truth"))
            terms = [self.values.get(term_key, {}) for term_key in keys]
        subject_ids = sorted(subjects)
        patient_indices = np.unique([self.get_patient(name) for name in subject_ids], return_inverse=True)[1]
        return np.array(
            [np.bincount(patient_indices, [term.get(name, math.nan) for name in subject_ids]) for term in terms]
        )

    def get_patient(self, subject: str) -> str:
        """Return the patient of `subject`."""
        return self.patients.get(subject) or get_patient_id(subject)

    def get_subject_ids(self) -> set[str]:
        """Return the subjects that have at least one score."""
        return {subject for values in self.values.values() for subject in values}

    def write(self, path: Path) -> None:
        """Write the table to `path` in long format, with one row per value."""
        write_table(path, _COLUMNS, self._iterate_rows())

    def _iterate_rows(self) -> Iterator[tuple[object, ...]]:
        for subject in sorted(self.get_subject_ids()):
            flags = " ".join(sorted(self.flags.get(subject, ())))
            subject_cells = (flags, self.get_patient(subject), SCORES_FORMAT_VERSION)
            for ((sources, target), method, measure), values in self.values.items():
                if subject in values:
                    value = "" if math.isnan(values[subject]) else float(f"{values[subject]:.7g}")
                    yield subject, "+".join(sources), target, method, *measure, value, *subject_cells

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse the `scores.csv` at `path`. Raise `RecontrastError` with the line number of an invalid row."""
        table = cls()
        for line, cells in read_table(path, _COLUMNS[:7], "a table from `recontrast validate`"):
            try:
                if (version := _parse_number(cells.get("version") or "1")) > SCORES_FORMAT_VERSION:
                    raise ValueError(
                        f"written by a newer recontrast (version {version:g}, expected at most "
                        f"{SCORES_FORMAT_VERSION}); upgrade recontrast"
                    )
                if not cells["target"]:
                    raise ValueError("target is empty, expected a contrast; delete the row")
                sources = tuple(Contrast.parse(name) for name in cells["sources"].split("+") if name)
                method, *measure = (cells[name].lower() for name in ("method", "protocol", "metric"))
                if method not in METHOD_TITLES:
                    raise ValueError(f"method must be one of {', '.join(METHOD_TITLES)}, got {method!r}")
                if not re.fullmatch(r"\w+\.\w+", name := ".".join(measure), re.ASCII):
                    raise ValueError(f"expected a protocol and a metric such as brain.psnr, got {name!r}")
                direction = ScoreDirection(sources, Contrast.parse(cells["target"]))
                values = table.values[ScoreKey(direction, method, Measure(*measure))]
                if not cells["subject"] or cells["subject"] in values:
                    raise ValueError(f"subject must be non-empty and unique for each score, got {cells['subject']!r}")
                values[cells["subject"]] = _parse_number(cells["value"])
            except (ValueError, RecontrastError) as error:
                raise RecontrastError(f"{path}, line {line}: {error}") from error
            table.flags[cells["subject"]].update(cells.get("flags", "").lower().split())
            table.patients[cells["subject"]] = cells.get("patient", "")
        return table


def _parse_number(text: str) -> float:
    """Parse `text` with a decimal point or comma. An empty cell and R's `NA` are NaN."""
    try:
        return math.nan if text.upper() in ("", "NA", "N/A") else float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        raise ValueError(f"expected a number, got {text!r}") from None
