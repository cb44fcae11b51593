"""The cohort runner and the result type of `synth`, `export` and `validate`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from recontrast.contrast import Contrast
from recontrast.datasets.subject import Subject, UnusedFile
from recontrast.errors import RecontrastError, format_error, translate_memory_errors
from recontrast.utils.parallel import map_in_threads
from recontrast.utils.progress import open_progress_display

_MAX_LISTED_IDS = 5
_NUMBER_PATTERN = re.compile(r"(?<![\w.])-?\d+(\.\d+)?|\(.*\)")  # and parenthesised details


@dataclass(frozen=True)
class SubjectResult:
    """The result of processing one subject.

    Attributes:
        id: The subject's id.
        status: `ok`; `failed`, with an `error`; or, in a validation, `skipped`, with the reason as the last note.
        outputs: The path of each output scan.
        notes: The preprocessing steps that were applied, and any warnings.
        error: The error message, if the subject failed.
        reused: Whether the outputs of a previous run were up to date.
        unused: The subject's images that were not used, each with the reason.
        out_of_memory: Whether the error was a failed memory allocation.
        payload: Command-specific data for the `on_result` callback of `map_subjects`.
    """

    id: str
    status: Literal["ok", "failed", "skipped"]
    outputs: Mapping[Contrast, Path] = field(default_factory=dict)
    notes: Sequence[str] = ()
    error: str = ""
    reused: bool = False
    unused: Sequence[UnusedFile] = ()
    out_of_memory: bool = field(default=False, repr=False)
    payload: Any = field(default=None, repr=False)

    @classmethod
    def from_error(cls, subject_id: str, error: Exception) -> Self:
        """Create the result of a subject that failed with `error`."""
        return cls(subject_id, "failed", error=format_error(error), out_of_memory=isinstance(error, MemoryError))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `--json` prints."""
        details = {"error": self.error} if self.error else {"notes": list(self.notes), "reused": self.reused}
        outputs = {contrast: str(path) for contrast, path in self.outputs.items()}
        unused = [{"file": str(file.location), "reason": file.reason} for file in self.unused]
        return (
            {"id": self.id, "status": self.status, "outputs": outputs}
            | details
            | ({"unused": unused} if unused else {})
        )


SubjectFunction = Callable[[Subject], SubjectResult]


def run_subject(function: SubjectFunction, subject: Subject) -> SubjectResult:
    """Apply `function` to `subject`, and convert an input, I/O or memory error to a failed result."""
    try:
        with translate_memory_errors():
            return function(subject)
    except (RecontrastError, OSError) as error:
        return SubjectResult.from_error(subject.id, error)


def map_subjects(
    function: SubjectFunction,
    subjects: Sequence[Subject],
    description: str,
    *,
    thread_count: int = 2,
    executor: Callable[[Sequence[Subject]], Iterable[SubjectResult]] | None = None,
    on_result: Callable[[SubjectResult], None] | None = None,
    format_success: Callable[[SubjectResult], str] | None = None,
) -> list[SubjectResult]:
    """Apply `function` to every subject, with a progress bar. One subject's failure does not stop the others.

    At the end, the unused files and the notes are summarised on standard error.

    Args:
        function: Processes one subject, in a worker thread.
        subjects: The cohort.
        description: The label of the progress bar.
        thread_count: The number of worker threads. A subject that runs out of memory is retried alone at the end.
        executor: Replaces the worker threads, for example with a cluster. It yields results in any order.
        on_result: Called with each result in the calling thread. An exception in it aborts the run.
        format_success: Formats the log message of a successful subject. By default, only the others are logged.

    Returns:
        The results in the order of `subjects`, without their payloads.
    """
    unused_files = {subject.id: subject.unused for subject in subjects}
    results: dict[str, SubjectResult] = {}
    with open_progress_display() as display, display.track_progress(description, len(subjects)) as advance:
        for result in executor(subjects) if executor else _run_in_threads(function, subjects, thread_count):
            result = replace(result, unused=unused_files[result.id])
            if on_result:
                on_result(result)
            results[result.id] = replace(result, payload=None)
            prefix = f"[{len(results)}/{len(subjects)}] {result.id}"
            if result.status != "ok":
                display.log_message(f"{prefix}: {result.status}: {result.error or result.notes[-1]}")
            elif format_success:
                display.log_message(f"{prefix}: {format_success(result)}")
            advance()
        ordered_results = [results[subject.id] for subject in subjects]
        for line in _format_summary(ordered_results):
            display.log_message(line)
    return ordered_results


def _format_summary(results: Sequence[SubjectResult]) -> Iterator[str]:
    """Yield a line per unused file, and a line per group of notes that differ only in their numbers and details."""
    note_groups: dict[str, dict[str, str]] = defaultdict(dict)
    for result in results:
        yield from (f"Unused in {result.id}: {file.location}: {file.reason}" for file in result.unused)
        for note in result.notes if result.status == "ok" else ():
            note_groups[_NUMBER_PATTERN.sub("", note)][result.id] = note
    for notes in note_groups.values():
        first_id, *other_ids = notes
        listing = ", ".join(other_ids[:_MAX_LISTED_IDS]) + (", ..." if len(other_ids) > _MAX_LISTED_IDS else "")
        suffix = f" [likewise for {len(other_ids)} more: {listing}]" if other_ids else ""
        yield f"Note for {first_id}: {notes[first_id]}{suffix}"


def _run_in_threads(
    function: SubjectFunction, subjects: Sequence[Subject], thread_count: int
) -> Iterator[SubjectResult]:
    """Process `subjects` concurrently, then retry sequentially those that ran out of memory."""
    retry_queue = []
    results = map_in_threads(partial(run_subject, function), subjects, thread_count)
    for subject, result in zip(subjects, results, strict=True):
        if result.out_of_memory and len(subjects) > 1:
            retry_queue.append(subject)
        else:
            yield result
    yield from (run_subject(function, subject) for subject in retry_queue)
