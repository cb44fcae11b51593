"""The per-subject state files of a cohort run, which make it resumable and are the input of `export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, Self

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ValidationError, model_validator

from recontrast.contrast import Contrast
from recontrast.datasets.manifest import subject_to_cells
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError
from recontrast.io.atomic import remove_path, write_text
from recontrast.io.bids import (
    STATE_DIRECTORY,
    get_bids_directory,
    make_bids_prefix,
    make_output_stem,
    make_uncertainty_filename,
)
from recontrast.io.inputs import compute_content_digest
from recontrast.io.location import compute_file_fingerprint, format_relative_location
from recontrast.io.reader import load
from recontrast.preprocessing.checks import Check
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.pipeline import preprocess_subject
from recontrast.utils.hashing import compute_digest
from recontrast.volume import Volume

STATE_FORMAT_VERSION = 2

_SUBJECTS_DIRECTORY = Path(STATE_DIRECTORY, "subjects")


class SubjectState(BaseModel):
    """The stored state of one subject. Paths are relative to the output directory.

    Attributes:
        prefix: The BIDS prefix of the outputs, which also names the state file.
        cohort: The directory or table that the subject came from. Empty in version 1.
        removed: Whether the subject was absent from its cohort in the latest run.
        cells: The subject's row of the cohort table.
        unused: The locations of the subject's unused images.
        digests: The content digest of each scan and of the mask.
        inputs: In version 1, instead of `digests`: a fingerprint of their sizes and modification times.
        settings: The fingerprint of the model and of the options that affect the outputs.
        acquired: The contrasts that were verified to be acquired scans.
        outputs: The path of each synthetic scan.
        sizes: The size in bytes of each output file, or -1 while it is being written.
    """

    version: int = STATE_FORMAT_VERSION
    id: str
    prefix: str = ""
    cohort: str = ""
    removed: bool = False
    status: Literal["started", "ok", "failed"] = "started"
    error: str = ""
    cells: dict[str, str] = {}
    unused: list[str] = []
    digests: dict[str, str] = {}
    inputs: str = ""
    settings: str = ""
    allow: list[Check] = []
    reference: Contrast | None = None
    acquired: list[Contrast] = []
    outputs: dict[Contrast, str] = {}
    sizes: dict[str, int] = {}
    notes: list[str] = []

    @model_validator(mode="after")
    def _set_version_1_prefix(self) -> Self:
        self.prefix = make_bids_prefix(self.prefix or self.id)
        return self

    @classmethod
    def from_subject(cls, subject: Subject, cohort: str, directory: Path) -> Self:
        """Create the pending state of `subject` in the output `directory`."""
        return cls(
            id=subject.id,
            prefix=subject.bids_prefix,
            cohort=cohort,
            cells=subject_to_cells(subject, directory),
            unused=[format_relative_location(file.location, directory) for file in subject.unused],
        )

    @property
    def has_results(self) -> bool:
        """Whether a run completed the subject, or wrote any file for it."""
        return self.status == "ok" or bool(self.sizes)

    def has_common_scan(self, cells: Mapping[str, str]) -> bool:
        """Return whether `cells` has the location of one of this subject's scans."""
        return any(cells.get(contrast) in map(self.cells.get, Contrast) for contrast in Contrast if cells.get(contrast))

    def write(self, directory: Path) -> None:
        """Write the state file into the run's output `directory`."""
        state = self.model_copy(update={"version": STATE_FORMAT_VERSION})
        write_text(_get_state_path(directory, self.prefix), state.model_dump_json(indent=1), overwrite=True)

    def is_intact(self, directory: Path) -> bool:
        """Return whether the subject completed and its files in `directory` have their recorded sizes."""
        return self.status == "ok" and all(
            get_size_bytes(directory / name) == size for name, size in self.sizes.items()
        )

    def is_current(self, expected: Self, directory: Path) -> bool:
        """Return whether the outputs in `directory` are intact and have the fingerprints of `expected`."""
        return (self.digests, self.settings) == (expected.digests, expected.settings) and self.is_intact(directory)


def read_subject_state(directory: Path, prefix: str) -> SubjectState | None:
    """Read a subject's state from the output `directory`. Return None if the file is missing or corrupt."""
    return _read_state_file(_get_state_path(directory, prefix))


def read_subject_states(directory: Path) -> Iterator[SubjectState]:
    """Yield the valid states in the output `directory`, sorted by filename."""
    return filter(None, map(_read_state_file, sorted((directory / _SUBJECTS_DIRECTORY).glob("sub-*.json"))))


def lock_subject(directory: Path, prefix: str) -> BaseFileLock:
    """Return the file lock that serialises concurrent runs on one subject in the output `directory`."""
    return FileLock(_get_state_path(directory, prefix).with_suffix(".lock"))


def list_output_names(prefix: str) -> set[str]:
    """Return all paths, relative to the output directory, that the outputs with the BIDS `prefix` can have."""
    names: set[str] = set()
    for contrast in Contrast:
        stem = (get_bids_directory(prefix) / make_output_stem(prefix, contrast)).as_posix()
        map_path = (get_bids_directory(prefix) / make_uncertainty_filename(prefix, contrast)).as_posix()
        names |= {stem, f"{stem}.json", f"{stem}.nii.gz", map_path, map_path.replace(".nii.gz", ".json")}
    return names


def remove_obsolete_outputs(directory: Path, prefix: str, relative_paths: set[str]) -> None:
    """Delete those `relative_paths` that are valid output names, so that a state file cannot delete other files."""
    for name in relative_paths & list_output_names(prefix):
        remove_path(directory / name)


def compute_input_digests(subject: Subject) -> dict[str, str]:
    """Return the content digests of the scans and the mask of `subject`, by image kind."""
    return {str(kind): compute_content_digest(location) for kind, location in subject.files.items() if kind != "seg"}


def has_same_inputs(subject: Subject, state: SubjectState) -> bool:
    """Return whether the scans and the mask of `subject` are those that `state` recorded."""
    if state.digests:
        return state.digests == compute_input_digests(subject)
    return state.inputs == compute_digest(
        [(str(kind), compute_file_fingerprint(location)) for kind, location in subject.files.items() if kind != "seg"]
    )


def get_size_bytes(path: Path) -> int:
    """Return the size of the file or DICOM series directory at `path`, or -1 if it is inaccessible."""
    try:
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    except OSError:
        return -1


def load_completed_subject(
    subject: Subject, state: SubjectState, directory: Path, cache_directory: Path | None
) -> tuple[Exam, dict[Contrast, Volume]]:
    """Preprocess the acquired scans as recorded in `state`, and load the synthetic scans from `directory`."""
    if state.status == "failed":
        raise RecontrastError(f"`synth` failed for this subject: {state.error}")
    if state.status == "started":
        raise RecontrastError("`synth` has not completed this subject; rerun `synth`")
    subject.get_scan_locations()  # raises if the subject's files are ambiguous or missing
    if not has_same_inputs(subject, state) or not state.is_intact(directory):
        raise RecontrastError("input or output files were modified or moved after synthesis; rerun `synth`")
    sources = {contrast: subject.scans[contrast] for contrast in state.acquired}
    exam = preprocess_subject(sources, subject.mask, state.allow, reference=state.reference, cache=cache_directory)
    return exam, {contrast: load(directory / name) for contrast, name in state.outputs.items()}


def _get_state_path(directory: Path, prefix: str) -> Path:
    return directory / _SUBJECTS_DIRECTORY / f"{prefix}.json"


def _read_state_file(path: Path) -> SubjectState | None:
    try:
        state = SubjectState.model_validate_json(path.read_bytes())
    except (ValidationError, FileNotFoundError, NotADirectoryError):
        return None
    if state.version > STATE_FORMAT_VERSION:
        raise RecontrastError(
            f"{path.parents[2]}: written by a newer recontrast (state version {state.version}, "
            f"expected at most {STATE_FORMAT_VERSION}); upgrade recontrast"
        )
    return state
