"""Incremental, crash-safe synthesis of one subject of a cohort."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.datasets.runner import SubjectResult
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError, format_error, translate_memory_errors
from recontrast.inference.options import SynthesisOptions
from recontrast.inference.result import Synthesis
from recontrast.inference.run_state import (
    SubjectState,
    compute_input_digests,
    get_size_bytes,
    has_same_inputs,
    load_completed_subject,
    lock_subject,
    read_subject_state,
    remove_obsolete_outputs,
)
from recontrast.inference.subject import synthesize_from_scans
from recontrast.io.atomic import remove_temporary_files, require_absent, write_atomically
from recontrast.io.bids import STATE_DIRECTORY, get_bids_directory, make_uncertainty_filename
from recontrast.io.reader import load
from recontrast.models.model import Model
from recontrast.preprocessing.pipeline import load_scans
from recontrast.utils.hashing import compute_digest
from recontrast.visualization.html import ThumbnailCache, build_synthesis_montage


@dataclass(frozen=True)
class SynthesisJob:
    """The settings of a cohort run. It is picklable, so that it can be sent to Dask workers.

    Attributes:
        cohort: The path of the cohort's directory or table, relative to `output_directory`.
    """

    cohort: str
    output_directory: Path
    options: SynthesisOptions
    format: str
    report: bool
    overwrite: bool

    @property
    def thumbnails(self) -> ThumbnailCache:
        return ThumbnailCache(self.output_directory / STATE_DIRECTORY / "pictures")

    def run(self, subject: Subject, model: Model) -> SubjectResult:
        """Update the outputs of `subject` under its lock. An error is recorded in its state file and re-raised."""
        with lock_subject(self.output_directory, subject.bids_prefix):
            try:
                with translate_memory_errors():
                    return self._update_subject(subject, model)
            except (RecontrastError, OSError) as error:
                self.record_failure(subject, format_error(error))
                raise

    def record_failure(self, subject: Subject, message: str) -> None:
        """Store the error `message` in the state file of `subject`, unless another cohort's outputs own it."""
        with suppress(RecontrastError, OSError):  # a second error must not mask the first
            state = SubjectState.from_subject(subject, self.cohort, self.output_directory)
            previous = read_subject_state(self.output_directory, state.prefix)
            if previous and previous.has_results:
                if _is_foreign(previous, state, subject):
                    return
                state = previous.model_copy(update={"cohort": self.cohort, "removed": False})
            state.model_copy(update={"status": "failed", "error": message}).write(self.output_directory)

    def _update_subject(self, subject: Subject, model: Model) -> SubjectResult:
        subject.get_scan_locations()  # raises if the subject's files are ambiguous
        state = SubjectState.from_subject(subject, self.cohort, self.output_directory)
        previous = read_subject_state(self.output_directory, state.prefix) or state.model_copy()
        if previous.has_results and not self.overwrite and _is_foreign(previous, state, subject):
            raise RecontrastError(
                f"{self.output_directory} has the outputs of other scans with this id, from another cohort; "
                "use another output directory, or pass --overwrite"
            )
        state.digests = compute_input_digests(subject)
        state.settings = compute_digest([model.id, self.format, self.options.get_output_fingerprint()])
        state.allow = sorted(self.options.allow)
        uncertain = {contrast for file in subject.unused for contrast in file.possible_contrasts}
        is_current = (
            not self.overwrite
            and uncertain.isdisjoint(previous.outputs)
            and previous.is_current(state, self.output_directory)
        )
        if is_current:
            state = previous.model_copy(update=state.model_dump(include={"id", "cohort", "removed", "cells", "unused"}))
        targets = set(self.options.to or model.targets)
        reused = is_current and targets <= {*state.acquired, *state.outputs}
        if not reused:
            targets |= (previous.outputs.keys() & model.targets) - uncertain  # so that no previous output becomes stale
            state.acquired, synthesis = self._synthesize_missing(subject, model, targets - state.outputs.keys())
            self._commit_outputs(synthesis, state, previous)
        elif state != previous:
            state.write(self.output_directory)
        if self.report and state.outputs and state.prefix not in self.thumbnails:
            self._rebuild_thumbnails(subject, state)
        requested = self.options.to or Contrast
        outputs = {
            contrast: self.output_directory / name for contrast, name in state.outputs.items() if contrast in requested
        }
        return SubjectResult(subject.id, "ok", outputs, state.notes, reused=reused)

    def _synthesize_missing(
        self, subject: Subject, model: Model, targets: Collection[Contrast]
    ) -> tuple[list[Contrast], Synthesis]:
        """Synthesise the `targets` that `subject` lacks. Return its acquired contrasts and the synthesis."""
        scans, synthetic, notes = load_scans(subject.scans, self.options.key)
        for contrast in subject.synthetic | synthetic:
            notes.append(f"{contrast.label}: it is synthetic, and was treated as missing")
        if not scans:
            raise RecontrastError("all scans are synthetic; expected at least one acquired scan")
        missing = [contrast for contrast in Contrast if contrast in targets and contrast not in scans]
        _require_not_acquired(subject, missing)
        return list(scans), synthesize_from_scans(scans, notes, missing, subject.mask, model, self.options)

    def _commit_outputs(self, synthesis: Synthesis, state: SubjectState, previous: SubjectState) -> None:
        """Write `synthesis`, remove the obsolete outputs of `previous`, and store `state` as complete."""
        self._write_outputs(synthesis, state, previous)
        remove_obsolete_outputs(self.output_directory, state.prefix, previous.sizes.keys() - state.sizes.keys())
        self.thumbnails.discard(state.prefix)
        if self.report and synthesis and synthesis.keys() == state.outputs.keys():
            montage = build_synthesis_montage(synthesis.exam.brains, synthesis.volumes, synthesis.errors)
            self.thumbnails.add(state.prefix, montage)
        state.notes = list(synthesis.notes)
        state.reference = synthesis.exam.reference if synthesis else None
        state.status = "ok"
        state.write(self.output_directory)

    def _write_outputs(self, synthesis: Synthesis, state: SubjectState, previous: SubjectState) -> None:
        """Write the files of `synthesis` atomically, and add their paths and sizes to `state`."""
        root = self.output_directory
        volume_paths, writers = synthesis.make_writers(
            root / get_bids_directory(state.prefix), state.prefix, self.format
        )
        paths = {path.relative_to(root).as_posix(): path for path in writers}
        if not self.overwrite:
            require_absent(path for name, path in paths.items() if name not in previous.sizes)
        # Record the paths before writing, so that a run after a crash recognises them as incomplete outputs.
        sizes = previous.sizes | dict.fromkeys(paths, -1)
        state.model_copy(update={"status": "started", "outputs": previous.outputs, "sizes": sizes}).write(root)
        for path in writers:
            remove_temporary_files(path)
        write_atomically(writers, overwrite=True)
        state.sizes |= {name: get_size_bytes(path) for name, path in paths.items()}
        state.outputs |= {contrast: path.relative_to(root).as_posix() for contrast, path in volume_paths.items()}

    def _rebuild_thumbnails(self, subject: Subject, state: SubjectState) -> None:
        """Build the report's thumbnails from the outputs on disk."""
        exam, synthetic = load_completed_subject(subject, state, self.output_directory, self.options.cache)
        directory = self.output_directory / get_bids_directory(state.prefix)
        uncertainty_maps = {
            contrast: load(directory / make_uncertainty_filename(state.prefix, contrast))
            for contrast in synthetic
            if self.options.uncertainty
        }
        self.thumbnails.add(state.prefix, build_synthesis_montage(exam.brains, synthetic, uncertainty_maps))


def _is_foreign(previous: SubjectState, state: SubjectState, subject: Subject) -> bool:
    """Return whether `previous` is from another cohort, and has no scan of `subject`, by path or by content."""
    if previous.cohort == state.cohort or previous.has_common_scan(state.cells):
        return False
    if not previous.digests:
        return not has_same_inputs(subject, previous)
    return {previous.digests.get(contrast) for contrast in previous.acquired}.isdisjoint(
        compute_input_digests(subject).values()
    )


def _require_not_acquired(subject: Subject, targets: Collection[Contrast]) -> None:
    """Raise `RecontrastError` if an unused file of `subject` may be an acquisition of one of `targets`."""
    for file in subject.unused:
        if contrasts := [contrast for contrast in targets if contrast in file.possible_contrasts]:
            labels = " or ".join(contrast.label for contrast in contrasts)
            raise RecontrastError(
                f"{file.location}: it may be the acquired {labels}, but it is unused ({file.reason}); assign or delete "
                "it in the table that `recontrast scan` writes, or exclude that contrast with --to"
            )
