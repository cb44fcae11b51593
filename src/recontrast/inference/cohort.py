"""Synthesis of the missing contrasts of a cohort."""

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from recontrast.datasets.discovery import discover_subjects, select_participants
from recontrast.datasets.redaction import redact_directories
from recontrast.datasets.runner import SubjectResult, map_subjects
from recontrast.datasets.subject import Subject
from recontrast.errors import UsageError
from recontrast.inference.cluster import run_on_cluster
from recontrast.inference.job import SynthesisJob
from recontrast.inference.membership import find_cohort_aliases, update_membership
from recontrast.inference.options import SynthesisOptions
from recontrast.inference.result import parse_output_format
from recontrast.inference.run_state import list_output_names
from recontrast.io.atomic import require_absent, write_atomically, write_text
from recontrast.io.bids import STATE_DIRECTORY, write_dataset_description
from recontrast.io.inputs import compute_content_digest, protect_inputs, require_unprotected
from recontrast.io.location import format_relative_location
from recontrast.models.model import Model
from recontrast.preprocessing.cache import resolve_cache_directory
from recontrast.typing import PathLike
from recontrast.utils.hashing import compute_digest
from recontrast.visualization.html import write_page

_THREAD_COUNT = 3  # overlaps reading, inference and writing


def synthesize_cohort(
    cohort: PathLike,
    output: PathLike,
    *,
    model: Model | PathLike | None = None,
    format: str = "nifti",
    report: bool = False,
    participant_labels: Collection[str] = (),
    shard: str | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[SubjectResult]:
    """Synthesise every subject's missing contrasts as a BIDS derivative. A rerun skips outputs that are up to date.

    Args:
        cohort: A directory of subjects, or a table from `scan`.
        output: The output directory.
        model: A `Model` or its path. By default, the bundled model.
        format: `nifti` or `dicom`.
        report: Also write an HTML report with slices of each subject.
        participant_labels: Process only these patients, with or without `sub-`. By default, all.
        shard: `I/N`, to process the I-th of N disjoint subsets of the cohort, counted from 1.
        scheduler: The address of a Dask scheduler whose workers share this file system.
        overwrite: Reprocess every subject, and replace files that no run of this cohort recorded as its outputs.
        **options: As for `synthesize`: `to`, `allow`, `reference`, `cache`, `mark`, `key`, `memory_gb`, and so on.

    Returns:
        The result of each subject, in cohort order. One subject's failure does not stop the others.
    """
    output_directory = Path(output).expanduser().absolute()
    shard_number, shard_count = _parse_shard(shard)
    options["cache"] = resolve_cache_directory(options.get("cache"), output_directory).absolute()
    cohort_path = Path(cohort).expanduser().absolute()
    job = SynthesisJob(
        format_relative_location(cohort_path.resolve(), output_directory),
        output_directory,
        SynthesisOptions.parse(**options),
        parse_output_format(format),
        report,
        overwrite,
    )
    model = model if isinstance(model, Model) else Model(model)
    if job.options.uncertainty:
        model.require_heads()
    all_subjects = discover_subjects(cohort_path)
    selected = select_participants(all_subjects, participant_labels)
    report_path = output_directory / _make_report_filename(shard, participant_labels)
    aliases = find_cohort_aliases(output_directory, job.cohort, all_subjects)
    with protect_inputs(
        cohort_path, model.path, *(file for subject in all_subjects for file in subject.files.values())
    ):
        if report:
            require_unprotected([report_path])
        if report and not overwrite and not _is_own_report(report_path, aliases):
            require_absent([report_path])
        write_dataset_description(output_directory)
        update_membership(output_directory, job.cohort, aliases, all_subjects, selected)
        subjects = [
            _flag_protected_outputs(subject, output_directory)
            for subject in selected
            if _compute_shard_number(subject.id, shard_count) == shard_number
        ]
        results = map_subjects(
            partial(job.run, model=model),
            subjects,
            "Synthesising",
            thread_count=_THREAD_COUNT,
            executor=partial(run_on_cluster, scheduler, job, model) if scheduler else None,
            format_success=_format_success,
        )
        if report:
            write_atomically({report_path: partial(_write_report, job, model, subjects, results)}, overwrite=True)
    return results


def _flag_protected_outputs(subject: Subject, output_directory: Path) -> Subject:
    """Set the `problem` of `subject` if one of its output paths is an input. Dask workers could not detect that."""
    try:
        require_unprotected(output_directory / name for name in sorted(list_output_names(subject.bids_prefix)))
    except UsageError as error:
        return replace(subject, problem=subject.problem or str(error))
    return subject


def _format_success(result: SubjectResult) -> str:
    labels = ", ".join(contrast.label for contrast in result.outputs)
    return "up to date" if result.reused else f"synthesised {labels or 'nothing'}"


def _parse_shard(shard: str | None) -> tuple[int, int]:
    """Parse `I/N` into the shard number and the shard count."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"shard (--shard) must be I/N with I in [1, N], such as 1/8, got {shard!r}")
    return int(match[1]), int(match[2])


def _compute_shard_number(subject_id: str, shard_count: int) -> int:
    """Hash `subject_id` to [1, `shard_count`], so that shards stay disjoint if the cohort changes between runs."""
    return int.from_bytes(hashlib.sha256(subject_id.encode(errors="replace")).digest()[:8]) % shard_count + 1


def _make_report_filename(shard: str | None, participant_labels: Collection[str]) -> str:
    """Return `report.html`, with a suffix for a subset of the cohort, so that concurrent jobs write distinct files."""
    shard_suffix = "" if shard is None else "-{}-of-{}".format(*_parse_shard(shard))
    participant_suffix = f"-{compute_digest(sorted(participant_labels))}" if participant_labels else ""
    return f"report{shard_suffix}{participant_suffix}.html"


def _get_report_marker(output_directory: Path, report_path: Path, cohort: str) -> Path:
    """Return the path of the empty file which records that a run of `cohort` wrote the content of `report_path`."""
    return (
        output_directory / STATE_DIRECTORY / "reports" / compute_digest([cohort, compute_content_digest(report_path)])
    )


def _is_own_report(path: Path, cohorts: Collection[str]) -> bool:
    """Return whether `path` is an unmodified report of one of `cohorts`."""
    return path.is_file() and any(_get_report_marker(path.parent, path, cohort).exists() for cohort in cohorts)


def _write_report(
    job: SynthesisJob, model: Model, subjects: Sequence[Subject], results: Sequence[SubjectResult], path: Path
) -> None:
    thumbnails = job.thumbnails
    sections = (
        (
            result.id,
            [f"Failed: {redact_directories(result.error, subject)}"] if result.error else result.notes,
            thumbnails[subject.bids_prefix] if result.outputs and subject.bids_prefix in thumbnails else [],
        )
        for subject, result in zip(subjects, results, strict=True)
    )
    write_page(path, "synthesis.html", model=model, subjects=sections)
    write_text(_get_report_marker(job.output_directory, path, job.cohort), "", overwrite=True)
