"""The output files of a validation. Figures are written per subject, so memory use is independent of cohort size."""

import json
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from recontrast.datasets.redaction import redact_directories
from recontrast.datasets.runner import SubjectResult
from recontrast.datasets.subject import Subject
from recontrast.evaluation.score_table import (
    BASELINES,
    FLAG_TITLES,
    METHOD_TITLES,
    MODEL,
    SCORES_FILE_NAME,
    SCORES_FORMAT_VERSION,
    Measure,
    ScoreKey,
    ScoreTable,
)
from recontrast.evaluation.subject import EvaluationData, SubjectValidator
from recontrast.evaluation.summary import PSNR, build_detail_tables
from recontrast.metrics.image import METRICS
from recontrast.metrics.statistics import BOOTSTRAP_RESAMPLE_COUNT
from recontrast.visualization.boxplots import BoxplotData, save_boxplots
from recontrast.visualization.html import ThumbnailCache, embed_montage, write_page
from recontrast.visualization.reader_study import ReaderStudy
from recontrast.visualization.slices import save_montage
from recontrast.visualization.tables import TextTable
from recontrast.volume import FloatArray

OUTPUT_FILE_NAMES = (SCORES_FILE_NAME, "protocol.json", "report.html", "blind.html", "figures")

_MAX_PSNR_DB = 100  # keeps a mean finite if a prediction is exact
_BOXPLOT_TITLES = {"brain": "In the brain", "tumour": "In the tumour", "slices": "By slice, as in the paper"}
_PROTOCOL_DESCRIPTIONS = {
    "gain": "The prediction is scaled to the truth's mean in the brain, which is where the truth is above 0.",
    "brain": "Both are divided by the truth's 99.9th percentile in the brain, clipped to [0, 1], and scored there.",
    "tumour": "The same, in the whole tumour, which excludes a resection cavity.",
    "enhancement": "For a T1c with over 1 ml of enhancing tumour, the Dice of that label and the voxels above 1.3 "
    "times the prediction's mean in the brain, within 2 voxels of the whole tumour.",
    "false_enhancement": "For any other T1c, the ml above that level in the whole tumour, and more than 3 voxels from "
    "any enhancing label.",
    "volume": "0 to 255 by the truth's maximum, background included.",
    "ssim": "3D, with a Gaussian window of sigma 1.5 voxels.",
    "baselines": "The first input of T1, T1c, T2 and FLAIR, as it is and through a 64-bin table fitted on BraTS.",
    "intervals": f"95% percentile intervals from {BOOTSTRAP_RESAMPLE_COUNT} resamples of the patients.",
}


class ReportWriter:
    """Accumulates the subjects' results, and writes the validation's output files to `directory`."""

    def __init__(
        self, directory: Path, validator: SubjectValidator, subjects: Sequence[Subject], *, reader_study: bool
    ) -> None:
        self.table = ScoreTable(patients={subject.id: subject.patient for subject in subjects})
        self._subjects = {subject.id: subject for subject in subjects}
        self._slice_scores: dict[ScoreKey, list[FloatArray]] = defaultdict(list)
        self._directory = directory
        self._validator = validator
        self._subject_records: list[dict[str, Any]] = []  # the `subjects` of protocol.json, also passed to the template
        self._thumbnails = ThumbnailCache(directory / ".pictures")
        self._reader_study = ReaderStudy() if reader_study else None
        (directory / "figures").mkdir()

    def add_result(self, result: SubjectResult) -> None:
        """Add the scores in `result` to the table, and write its figures."""
        subject = self._subjects[result.id]
        data: EvaluationData = result.payload or EvaluationData()
        for (direction, method), scores in data.scores.items():
            self.table.add(result.id, direction, method, scores)
        for (direction, method), slice_scores in data.slice_scores.items():
            for metric, values in slice_scores.items():
                self._slice_scores[ScoreKey(direction, method, Measure("slices", metric))].append(values)
        self.table.flags[result.id] = data.flags
        if data.montage:
            save_montage(data.montage, self._directory / "figures" / subject.bids_prefix)
            self._thumbnails.add(result.id, embed_montage(data.montage))
        if self._reader_study:
            self._reader_study.add_montage(data.montage)
        status = "scored" if result.status == "ok" else result.status
        prediction_paths = (self._validator.predictions or {}).get(subject.id, {}).values()
        messages = dict.fromkeys([*result.notes, *filter(None, [result.error])])
        notes = [redact_directories(message, subject, prediction_paths) for message in messages]
        self._subject_records.append({"id": result.id, "status": status, "flags": sorted(data.flags), "notes": notes})

    def finish(self, summary: TextTable) -> None:
        """Write the score table, the protocol, the box plots and the HTML pages. `summary` heads the report."""
        protocol = self._build_protocol()
        self.table.write(self._directory / SCORES_FILE_NAME)
        (self._directory / "protocol.json").write_text(json.dumps(protocol, indent=2) + "\n", encoding="utf-8")
        figures = {
            title: save_boxplots(boxplot_data, self._directory / "figures" / name, show_points=name != "slices")
            for name, title in _BOXPLOT_TITLES.items()
            if (boxplot_data := self._build_boxplot_data([Measure(name, metric) for metric in METRICS]))
        }
        write_page(
            self._directory / "report.html",
            "validation.html",
            protocol=protocol,
            summary=summary,
            details=build_detail_tables(self.table),
            figures=figures,
            subjects=self._rank_subjects(),
            unscored=[record for record in self._subject_records if record["status"] != "scored"],
            flag_titles=FLAG_TITLES,
            album=self._thumbnails,
        )
        if self._reader_study:
            self._reader_study.write(self._directory / "blind.html")

    def _build_protocol(self) -> dict[str, Any]:
        validator = self._validator
        return {
            "version": SCORES_FORMAT_VERSION,
            "recontrast": version("recontrast"),
            "model": validator.model.id if validator.predictions is None else None,
            "best": validator.inference_options["test_time_augmentation"],
            "added_protocols": [name for name, enabled in validator.protocols.items() if enabled],
            "segmenter": validator.segmenter is not None,
            "protocol": _PROTOCOL_DESCRIPTIONS,
            "subjects": self._subject_records,
        }

    def _build_boxplot_data(self, measures: list[Measure]) -> BoxplotData:
        return {
            measure.title: {
                f"{direction.target.label}\n{'from ' + direction.source_label if direction.sources else ''}": {
                    METHOD_TITLES[method]: self._get_boxplot_values(ScoreKey(direction, method, measure))
                    for method in (MODEL, *BASELINES)
                }
                for direction in self.table.get_routes()
            }
            for measure in measures
            if measure in self.table.get_measures()
        }

    def _get_boxplot_values(self, key: ScoreKey) -> Sequence[float] | FloatArray:
        """Return the finite values of `key`: one per slice for the `slices` protocol, and otherwise one per subject."""
        if key in self._slice_scores:
            return np.concatenate(self._slice_scores[key])
        return list(self.table.get_finite_values(key).values())

    def _rank_subjects(self) -> list[tuple[dict[str, Any], float]]:
        """Return each subject's record and mean brain PSNR, sorted by its mean deviation from the directions' means."""
        psnrs = defaultdict(list)
        deviations = defaultdict(list)
        for direction in self.table.get_routes():
            if values := self.table.values[ScoreKey(direction, MODEL, PSNR)]:
                mean_psnr = fmean(min(psnr, _MAX_PSNR_DB) for psnr in values.values())
                for subject_id, psnr in values.items():
                    psnrs[subject_id].append(psnr)
                    deviations[subject_id].append(psnr - mean_psnr)
        records = [record for record in self._subject_records if record["id"] in psnrs]
        records.sort(key=lambda record: fmean(deviations[record["id"]]))
        return [(record, fmean(psnrs[record["id"]])) for record in records]
