"""Export of acquired and synthetic scans on a common grid, in the BraTS or nnU-Net layout."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from recontrast.contrast import Contrast, join_labels
from recontrast.datasets.filenames import IMAGE_KINDS
from recontrast.datasets.labels import LABEL_SCHEMES, LabelScheme, convert_labels, load_label_scheme, read_label_scheme
from recontrast.datasets.nnunet import DATASET_FILE_NAME, read_nnunet_dataset
from recontrast.datasets.runner import SubjectResult, map_subjects
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError, UsageError
from recontrast.inference.membership import load_current_subjects
from recontrast.inference.origins import ORIGINS_FILE_NAME, OriginRow, read_origins, write_origins
from recontrast.inference.run_state import SubjectState, load_completed_subject, read_subject_states
from recontrast.io.atomic import Writer, remove_path, remove_temporary_files, require_absent, write_atomically
from recontrast.io.bids import STATE_DIRECTORY
from recontrast.io.header_label import parse_label
from recontrast.io.inputs import is_protected, protect_inputs, require_unprotected
from recontrast.io.writer import make_volume_writers
from recontrast.preprocessing.cache import resolve_cache_directory
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.tumour_labels import load_registered_labels, override_label_scheme
from recontrast.transforms.resample import resample_brain_to_reference, resample_to_reference
from recontrast.typing import PathLike
from recontrast.volume import Volume

_CASE_ID_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_BRATS_SUFFIXES = {Contrast.T1: "t1n", Contrast.T1C: "t1c", Contrast.T2: "t2w", Contrast.FLAIR: "t2f"}
_BRATS_SCHEME = LABEL_SCHEMES["brats2024"]  # the values of 2023, and 4 for a resection cavity
_NNUNET_EXTENSIONS = (".nii.gz", ".nii", ".nrrd", ".mha")


@dataclass(frozen=True)
class _Layout:
    """The relative paths of a case's files, as format strings in which `{0}` is the case id.

    Attributes:
        label_scheme: The label values that a `dataset.json` requires, if any.
    """

    scans: Mapping[Contrast, str]
    seg: str
    label_scheme: LabelScheme | None = None


_BRATS_LAYOUT = _Layout(
    {contrast: f"{{0}}/{{0}}-{suffix}.nii.gz" for contrast, suffix in _BRATS_SUFFIXES.items()}, "{0}/{0}-seg.nii.gz"
)


def export(
    synthesized: PathLike,
    output: PathLike,
    *,
    nnunet: PathLike | None = None,
    labels: PathLike | None = None,
    participant_labels: Collection[str] = (),
    cache: PathLike | None = None,
    overwrite: bool = False,
) -> list[SubjectResult]:
    """Write each subject's acquired and synthetic scans, skull-stripped and on one grid, and a table of their origins.

    Args:
        synthesized: The output directory of `synthesize_cohort`.
        output: The output directory.
        nnunet: An nnU-Net `dataset.json` that sets the channel order, the file extension and the label values. By
            default, the layout and the label values of BraTS 2023.
        labels: The scheme of the subjects' tumour labels: a name or a `dataset.json`. By default, the cohort's.
        participant_labels: Export only these patients. By default, all.
        cache: The cache directory that was passed to `synthesize_cohort`, if any.
        overwrite: Replace an earlier export, and delete its files of subjects that left the cohort. An interrupted
            export resumes without it. Inputs are never replaced.

    Returns:
        The result of each subject. A failed subject does not stop the others.
    """
    input_directory = Path(synthesized).expanduser()
    output_directory = Path(output).expanduser()
    cache_directory = resolve_cache_directory(cache, input_directory)
    dataset_path = None if nnunet is None else Path(nnunet).expanduser()
    if dataset_path and dataset_path.is_dir():
        dataset_path /= DATASET_FILE_NAME
    layout = _read_nnunet_layout(dataset_path) if dataset_path else _BRATS_LAYOUT
    if labels:
        load_label_scheme(labels)  # validates the argument before any subject is processed
    all_states = list(read_subject_states(input_directory))
    if not all_states:
        raise RecontrastError(f"{input_directory}: expected an output directory of `recontrast synth COHORT`")
    members = load_current_subjects(input_directory, all_states, participant_labels)
    subjects = override_label_scheme([subject for subject, _ in members], labels)
    states = {subject.id: state for subject, state in members}
    rows: dict[str, list[OriginRow]] = {}

    def export_subject(subject: Subject) -> SubjectResult:
        require_unprotected(output_directory / name.format(_make_case_id(subject)) for name in layout.scans.values())
        exam, synthetic = load_completed_subject(subject, states[subject.id], input_directory, cache_directory)
        return _write_case(subject, exam, synthetic, layout, output_directory, overwrite)

    input_files = (file for subject in subjects for file in subject.files.values())
    with protect_inputs(dataset_path, labels, *input_files, *_list_recorded_paths(input_directory, all_states)):
        require_unprotected([output_directory / ORIGINS_FILE_NAME])
        exported_ids = {row.subject for row in read_origins(output_directory)}
        if not (overwrite or (participant_labels and exported_ids and exported_ids.isdisjoint(states))):
            require_absent([output_directory / ORIGINS_FILE_NAME])
        results = map_subjects(
            export_subject, subjects, "Exporting", on_result=lambda result: rows.update({result.id: result.payload})
        )
        if not participant_labels:
            _remove_cases([state for state in all_states if state.id not in states], layout, output_directory)
        # Jobs for different participants may update the table concurrently.
        with FileLock(input_directory / STATE_DIRECTORY / "export.lock") if participant_labels else nullcontext():
            _update_origins(output_directory, [row for result in results for row in rows[result.id] or ()])
    return results


def _list_recorded_paths(directory: Path, states: Sequence[SubjectState]) -> Iterator[Path]:
    """Yield the paths of the cohort tables, images and synthetic scans in the `states` of the run in `directory`."""
    root = directory.resolve()
    for state in states:
        cells = (state.cells.get(kind, "") for kind in IMAGE_KINDS)
        candidates = (name.removeprefix("? ") for cell in cells for name in {cell, *cell.split(" | ")})
        yield from (root / name for name in (state.cohort, *candidates, *state.unused, *state.sizes))


def _remove_cases(states: Sequence[SubjectState], layout: _Layout, output_directory: Path) -> None:
    """Delete the files of `states` that the origins table in `output_directory` records, unless they are inputs."""
    states_by_id = {state.id: state for state in states}
    for row in read_origins(output_directory):
        is_layout_path = row.file in (template.format(row.case) for template in layout.scans.values())
        if row.subject not in states_by_id or not (is_layout_path and _CASE_ID_PATTERN.fullmatch(row.case)):
            continue
        names = [row.file, layout.seg.format(row.case)] if states_by_id[row.subject].cells.get("seg") else [row.file]
        for path in (output_directory / name for name in names):
            if path.is_file() and not is_protected(path):
                remove_path(path)
                with suppress(OSError):  # it is not empty
                    path.parent.rmdir()


def _update_origins(output_directory: Path, rows: Sequence[OriginRow]) -> None:
    """Write `rows`, after the earlier rows whose files still exist and were not replaced. Skip an empty table."""
    files = {row.file for row in rows}
    previous_rows = read_origins(output_directory)
    retained = [row for row in previous_rows if row.file not in files and (output_directory / row.file).exists()]
    if rows or previous_rows:
        write_origins(output_directory, [*retained, *rows])


def _make_case_id(subject: Subject) -> str:
    """Return the id of `subject` if it is safe in file names, otherwise its BIDS prefix."""
    return subject.id if _CASE_ID_PATTERN.fullmatch(subject.id) else subject.bids_prefix


def _read_nnunet_layout(path: Path) -> _Layout:
    if not (dataset := read_nnunet_dataset(path)):
        raise UsageError(
            f'{path}: "channel_names" is missing; expected the {DATASET_FILE_NAME} of an nnU-Net dataset or model'
        )
    if dataset.extension not in _NNUNET_EXTENSIONS:
        raise UsageError(
            f"{path}: file_ending must be one of {', '.join(_NNUNET_EXTENSIONS)}, got {dataset.extension!r}"
        )
    if (channels := sorted(dataset.names)) != list(range(len(channels))):
        raise UsageError(f"{path}: channel indices must be consecutive from 0, got {channels}")
    scans: dict[Contrast, str] = {}
    for channel, name in sorted(dataset.names.items()):
        if (contrast := dataset.contrast(channel)) is None or contrast in scans:
            raise UsageError(f"{path}: channel {channel} is {name!r}; expected T1, T1c, T2 or FLAIR, each at most once")
        scans[contrast] = f"imagesTs/{{0}}_{channel:04}{dataset.extension}"
    return _Layout(scans, f"labelsTs/{{0}}{dataset.extension}", read_label_scheme(path))


def _write_case(
    subject: Subject,
    exam: Exam,
    synthetic: Mapping[Contrast, Volume],
    layout: _Layout,
    output_directory: Path,
    overwrite: bool,
) -> SubjectResult:
    """Write the scans and labels of `subject`. The result's payload is its rows of the origins table."""
    if missing := [contrast for contrast in layout.scans if contrast not in {*exam.scans, *synthetic}]:
        raise RecontrastError(f"{join_labels(missing)} is missing; rerun `synth` without --to")
    case_id = _make_case_id(subject)
    reference = exam.scans[exam.reference]
    paths = {contrast: output_directory / template.format(case_id) for contrast, template in layout.scans.items()}
    writers: dict[Path, Writer] = {}
    rows = []
    for contrast, path in paths.items():
        if contrast in synthetic:  # already on the reference grid, so no interpolation damages the watermark
            scan = synthetic[contrast].reorient_like(reference)
        else:
            scan = exam.apply_brain_mask(exam.scans[contrast])
        writers |= make_volume_writers(resample_brain_to_reference(scan, reference), path)
        label = parse_label(scan.label)
        origin = "synthetic" if contrast in synthetic else "acquired"
        provenance = ("+".join(label.sources), label.model) if label else ("", "")
        relative_path = path.relative_to(output_directory).as_posix()
        rows.append(OriginRow(subject.id, case_id, contrast, origin, *provenance, relative_path))
    notes = list(exam.notes)
    if registered := load_registered_labels(subject, exam):
        labels, scheme = registered
        if target := layout.label_scheme or (
            _BRATS_SCHEME if layout is _BRATS_LAYOUT and scheme.has_subregions else None
        ):
            labels = _convert_labels(labels, scheme, target)
            notes += [scheme.warning] if scheme.warning else []
        elif scheme.warning and layout is _BRATS_LAYOUT:
            notes.append("the label scheme is unknown, so the labels keep their values; name it with --labels")
        labels = resample_to_reference(replace(labels, label=""), reference, labels=True)
        writers |= make_volume_writers(labels, output_directory / layout.seg.format(case_id), integer_dtype=True)
    for path in writers:
        remove_temporary_files(path)
    write_atomically(writers, overwrite=overwrite, allow_identical=True)
    return SubjectResult(subject.id, "ok", paths, notes, payload=rows)


def _convert_labels(labels: Volume, source: LabelScheme, target: LabelScheme) -> Volume:
    """Call `convert_labels`, and add the remedy to its error."""
    try:
        return convert_labels(labels, source, target)
    except RecontrastError as error:
        raise RecontrastError(f"{error}; name their scheme with --labels") from error
