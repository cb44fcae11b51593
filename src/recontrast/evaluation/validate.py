"""Validation of a model, or of another tool's predictions, on a cohort."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from recontrast.contrast import Contrast, parse_contrasts
from recontrast.datasets.discovery import discover_subjects
from recontrast.datasets.labels import load_label_scheme
from recontrast.datasets.runner import map_subjects
from recontrast.errors import RecontrastError, UsageError
from recontrast.evaluation.held_out import validate_routes
from recontrast.evaluation.predictions import find_predictions
from recontrast.evaluation.report import OUTPUT_FILE_NAMES, ReportWriter
from recontrast.evaluation.score_table import SCORES_FILE_NAME
from recontrast.evaluation.segmenter import Segmenter
from recontrast.evaluation.subject import SubjectValidator
from recontrast.evaluation.summary import build_summary_table
from recontrast.io.atomic import require_absent, stage_directory
from recontrast.io.inputs import protect_inputs
from recontrast.models.model import Model
from recontrast.preprocessing.cache import resolve_cache_directory
from recontrast.preprocessing.checks import Check, parse_checks
from recontrast.preprocessing.tumour_labels import override_label_scheme
from recontrast.typing import PathLike


@dataclass(frozen=True)
class Validation:
    """The outputs of `validate`.

    Attributes:
        scores: The table of every subject's scores.
        report: The HTML report.
        summary: The summary table, as Markdown.
        failed: The error message of each failed subject, by id.
    """

    scores: Path
    report: Path
    summary: str
    failed: Mapping[str, str]


def validate(
    cohort: PathLike,
    output: PathLike,
    *,
    model: Model | PathLike | None = None,
    predictions: PathLike | None = None,
    sources: str | Iterable[Contrast | str] | None = None,
    routes: str = "main",
    uncertainty: bool = False,
    best: bool = False,
    labels: PathLike | None = None,
    participant_labels: Collection[str] = (),
    segmenter: str | None = None,
    segmenter_labels: PathLike | None = None,
    slices: bool = False,
    brasyn: bool = False,
    blind: bool = False,
    allow: Iterable[Check | str] = (),
    cache: PathLike | None = None,
    allow_seen: bool = False,
    allow_synthetic: bool = False,
    overwrite: bool = False,
) -> Validation:
    """Hold out each acquired contrast, predict it from T1 alone and from all others, and score it and two baselines.

    Args:
        cohort: A directory of subjects, or a table from `scan`.
        output: The output directory for the score table, the report and the figures.
        model: A `Model` or its path. By default, the bundled model.
        predictions: A directory of another tool's synthetic scans, to score instead of the model's.
        sources: The input contrasts of `predictions`, if known.
        routes: The inputs to predict each contrast from: `t1`, `main` (T1, and all others), or `all` subsets.
        uncertainty: Also plot and score the model's uncertainty maps.
        best: Use test-time augmentation, as in `synthesize`.
        labels: The label scheme of all tumour labels, as for `score`. By default, that of each subject's dataset.
        participant_labels: The patients to validate on. By default, all.
        segmenter: A command with `{t1}`, `{t1c}`, `{t2}`, `{flair}` and `{out}`, run on acquired and synthetic scans.
        segmenter_labels: The label scheme of its output. By default, that of a `dataset.json` that it writes.
        slices: Add the paper's slice-wise scores and box plots.
        brasyn: Add the BraSyn challenge's SSIM, for subjects with tumour labels.
        blind: Also write a blinded reader study.
        allow: The input checks to override, as in `synthesize`.
        cache: A directory for brain masks and registrations. By default, a hidden directory in `output`.
        allow_seen: Score and flag subjects that the model was trained on.
        allow_synthetic: Accept synthetic scans as ground truth, and flag their subjects.
        overwrite: Replace an existing validation in `output`.

    Raises:
        RecontrastError: No subject could be scored. Otherwise, failed subjects are listed in the result.
    """
    if sources and predictions is None:
        raise UsageError("sources (--from) requires predictions (--predictions)")
    if predictions is not None and (uncertainty or best or routes != "main"):
        raise UsageError(
            "--routes, --uncertainty and --best apply to a model, and cannot be combined with --predictions"
        )
    if segmenter_labels and segmenter is None:
        raise UsageError("segmenter_labels (--segmenter-labels) requires segmenter (--segmenter)")
    if labels:
        load_label_scheme(labels)
    model = model if isinstance(model, Model) else Model(model)
    if uncertainty:
        model.require_heads()
    output_directory = Path(output).expanduser()
    checks = parse_checks(allow)
    source_contrasts = parse_contrasts(sources)
    segmenter_command = None if segmenter is None else Segmenter(segmenter, segmenter_labels)
    if not overwrite:
        require_absent(output_directory / name for name in OUTPUT_FILE_NAMES)
    subjects = override_label_scheme(discover_subjects(cohort, participant_labels=participant_labels), labels)
    prediction_paths = None if predictions is None else find_predictions(Path(predictions).expanduser(), subjects)
    validator = SubjectValidator(
        model=model,
        predictions=prediction_paths,
        sources=source_contrasts,
        routes=validate_routes(routes),
        inference_options={"uncertainty": uncertainty, "test_time_augmentation": best},
        segmenter=segmenter_command,
        protocols={"slices": slices, "brasyn": brasyn},
        allow=checks,
        cache_directory=resolve_cache_directory(cache, output_directory),
        allow_seen=allow_seen,
        allow_synthetic=allow_synthetic,
    )
    input_files = [
        *(location for subject in subjects for location in (*subject.files.values(), subject.labels)),
        *(path for paths in (prediction_paths or {}).values() for path in paths.values()),
    ]
    with (
        protect_inputs(cohort, model.path, segmenter_labels, *input_files),
        stage_directory(output_directory, replacing=OUTPUT_FILE_NAMES, overwrite=overwrite) as staging_directory,
    ):
        writer = ReportWriter(staging_directory, validator, subjects, reader_study=blind)
        results = map_subjects(validator, subjects, "Validating", on_result=writer.add_result)
        if not writer.table.values:
            last = results[-1]
            raise RecontrastError(f"no subject could be scored; {last.id}: {last.error or last.notes[-1]}")
        summary = build_summary_table(writer.table)
        writer.finish(summary)
    errors = {result.id: result.error for result in results if result.error}
    return Validation(
        output_directory / SCORES_FILE_NAME, output_directory / "report.html", summary.to_markdown(), errors
    )
