"""Discovery of subjects in directories and manifests."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.datasets.candidate import ScanCandidate
from recontrast.datasets.candidates import SYNTHETIC_REASON, UNREADABLE_DICOM_ID, find_candidates
from recontrast.datasets.filenames import IMAGE_KINDS, ImageKind, format_image_kind, parse_filename
from recontrast.datasets.grouping import assign_subjects, group_by_exam
from recontrast.datasets.manifest import read_manifest, write_manifest
from recontrast.datasets.subject import Subject, UnusedFile
from recontrast.datasets.voxels import resolve_exam
from recontrast.errors import RecontrastError, UsageError
from recontrast.io.atomic import require_absent
from recontrast.io.dicom.index import DicomSeries
from recontrast.io.inputs import protect_inputs
from recontrast.io.location import Location, is_volume_file, walk_files
from recontrast.io.reader import read_header_label
from recontrast.typing import PathLike
from recontrast.utils.parallel import map_in_threads
from recontrast.utils.progress import open_progress_display
from recontrast.utils.resources import get_cpu_count

_AMBIGUITY_REMEDY = "run `recontrast scan`, edit the table that it writes, and pass that instead of the directory"
_MAX_THREAD_COUNT = 4
_MAX_LOGGED_FILE_COUNT = 10


def scan(
    *roots: PathLike, output: PathLike | None = None, overwrite: bool = False, participant_labels: Collection[str] = ()
) -> list[Subject]:
    """Discover subjects and their scans from names and headers, and from the voxels where those are inconclusive.

    Args:
        *roots: Directories with BraTS, BIDS, Decathlon, nnU-Net, unstructured or DICOM data, at any depth.
        output: The path of the cohort table to write, which `synth`, `train` and `validate` accept as a cohort.
        overwrite: Replace an existing table, including any manual corrections.
        participant_labels: The patients to include, with or without `sub-`. By default, all.
    """
    if not roots:
        raise UsageError("roots must contain at least one directory, got none")
    paths = _parse_roots(roots)
    manifest_path = None if output is None else Path(output).expanduser()
    if manifest_path and not overwrite:
        require_absent([manifest_path])
    rows = _find_subjects(paths, participant_labels)
    if manifest_path:
        files = (file for path in paths for file in (walk_files(path) if path.is_dir() else ()))
        inputs = [file for file in files if not file.endswith(".csv")] if manifest_path.exists() else []
        with protect_inputs(*paths, *inputs, *(location for row in rows for location in row.files.values())):
            write_manifest(rows, manifest_path, overwrite=overwrite)
    return _remove_empty_subjects(rows)


def discover_subjects(*roots: PathLike, participant_labels: Collection[str] = ()) -> list[Subject]:
    """Return the subjects in `roots`: those of manifests in row order, then those of directories by ID.

    Images that belong to no subject are listed on standard error. `participant_labels` is as in `scan`.
    """
    paths = _parse_roots(roots)
    if not (subjects := _remove_empty_subjects(_find_subjects(paths, participant_labels))):
        raise _make_no_scans_error(paths[0])
    return subjects


def select_participants(subjects: Sequence[Subject], participant_labels: Collection[str]) -> list[Subject]:
    """Return the `subjects` whose patient or ID is in `participant_labels`, or all if it is empty.

    Raises:
        UsageError: A label matches no subject.
    """
    texts = [participant_labels] if isinstance(participant_labels, str) else participant_labels
    labels = {text.removeprefix("sub-") for text in texts}
    names = [
        {name.removeprefix("sub-") for name in (subject.id, subject.patient, subject.bids_prefix.partition("_")[0])}
        for subject in subjects
    ]
    if unmatched := sorted(labels.difference(*names)):
        raise UsageError(
            f"participant_labels (--participant-label) matches no patient: {', '.join(unmatched)}; "
            f"expected one such as {subjects[0].patient}"
        )
    return [subject for subject, keys in zip(subjects, names, strict=True) if not labels or labels & keys]


def infer_subject_id(location: Location) -> str:
    """Return the subject ID of `location`: its DICOM pseudonym, or else from its file or directory name."""
    if isinstance(location, DicomSeries):
        return location.subject
    path = location if isinstance(location, Path) else location.path
    return parse_filename(path.name).subject or path.absolute().parent.name


def find_images(root: Path) -> list[Path]:
    """Return the volume files under `root`, recursively."""
    return [Path(file) for file in walk_files(root) if is_volume_file(file)]


def _parse_roots(roots: Iterable[PathLike]) -> list[Path]:
    """Return the distinct `roots`. One that ends in `.` or `..` is resolved, since IDs can be directory names."""
    paths = (Path(root).expanduser() for root in roots)
    return list(dict.fromkeys(path.resolve() if path.name == ".." else path for path in paths))


def _make_no_scans_error(root: Path) -> RecontrastError:
    return RecontrastError(f"{root}: no scans found; expected names like ID_t1.nii.gz, ID_t1c, ID_t2 and ID_flair")


def _find_subjects(roots: list[Path], participant_labels: Collection[str]) -> list[Subject]:
    """Return the selected subjects in `roots`, including the empty ones."""
    manifest_subjects = [subject for path in roots if path.is_file() for subject in read_manifest(path)]
    candidates: dict[tuple[str, str], ScanCandidate] = {}
    for root in (path for path in roots if not path.is_file()):
        for candidate in assign_subjects(find_candidates(root), root):
            candidates.setdefault((str(candidate.location), candidate.reason), candidate)  # roots can overlap
    exams = group_by_exam(candidates.values())
    if not (manifest_subjects or exams):
        raise _make_no_scans_error(roots[0])
    # Select before any exam's voxels are read.
    placeholders = [Subject(name, {}) for name in sorted(exams)]
    selected = set(map(id, select_participants([*manifest_subjects, *placeholders], participant_labels)))
    discovered = map_in_threads(
        lambda name: _build_subject(name, resolve_exam(exams[name])),
        [subject.id for subject in placeholders if id(subject) in selected],
        min(get_cpu_count(), _MAX_THREAD_COUNT),
    )
    return _flag_name_collisions([*(subject for subject in manifest_subjects if id(subject) in selected), *discovered])


def _remove_empty_subjects(subjects: list[Subject]) -> list[Subject]:
    """Return the non-empty `subjects`, and list the unused files of the others on standard error."""
    if files := [file for subject in subjects if subject.is_empty for file in subject.unused]:
        with open_progress_display() as display:
            display.log_message(f"Unused images that belong to no subject: {len(files)}")
            for file in files[:_MAX_LOGGED_FILE_COUNT]:
                display.log_message(f"  {file.location}: {file.reason}")
            if len(files) > _MAX_LOGGED_FILE_COUNT:
                display.log_message("  the table of `recontrast scan` lists all of them")
    return [subject for subject in subjects if not subject.is_empty]


def _build_subject(subject_id: str, candidates: list[ScanCandidate]) -> Subject:
    """Select one of `candidates` per image kind, and record the reasons, any ambiguity and the unused ones."""
    if subject_id == UNREADABLE_DICOM_ID:
        return Subject(subject_id, {}, problem=candidates[0].reason, reasons=(candidates[0].reason,))
    selected: dict[ImageKind, ScanCandidate] = {}
    synthetic: dict[Contrast, Location] = {}
    ambiguous: dict[ImageKind, list[Location]] = {}
    reasons = [f"study {candidates[0].location.study}"] if isinstance(candidates[0].location, DicomSeries) else []
    problems = []
    unused = [candidate for candidate in candidates if candidate.kind is None]
    for kind in IMAGE_KINDS:
        acquired = []
        for candidate in (candidate for candidate in candidates if candidate.kind == kind):
            if isinstance(kind, Contrast) and read_header_label(candidate.location):
                synthetic[kind] = candidate.location
                unused.append(candidate.exclude(SYNTHETIC_REASON))
            else:
                acquired.append(candidate)
        if not acquired:
            continue
        precedence = min(candidate.precedence for candidate in acquired)
        preferred = [candidate for candidate in acquired if candidate.precedence is precedence]
        unused += [
            candidate.exclude(f"another {format_image_kind(kind)} takes precedence", candidate.open_contrasts)
            for candidate in acquired
            if candidate.precedence is not precedence
        ]
        reasons.append(f"{format_image_kind(kind)}: {' or '.join(map(_format_candidate, preferred))}")
        if len(preferred) == 1 and not preferred[0].is_ambiguous:
            selected[kind] = preferred[0]
        else:
            ambiguous[kind] = [candidate.location for candidate in preferred]
            problems.append(f"{len(preferred)} scans could be its " * (len(preferred) > 1) + reasons[-1])
    scan_candidates = {contrast: selected[contrast] for contrast in Contrast if contrast in selected}
    if len({candidate.patient_id for candidate in scan_candidates.values()} - {""}) > 1:
        reasons.append("the sidecars of its scans differ in PatientID")
        problems.append(reasons[-1])
        ambiguous |= {contrast: [candidate.location] for contrast, candidate in scan_candidates.items()}
        scan_candidates = {}
    if not (scan_candidates or ambiguous.keys() & set(Contrast)):
        problems = [_format_candidate(candidate) for candidate in unused if candidate.open_contrasts]
    seg = selected.get("seg")
    return Subject(
        subject_id,
        {contrast: candidate.location for contrast, candidate in scan_candidates.items()},
        seg.location if seg else None,
        selected["mask"].location if "mask" in selected else None,
        {contrast: location for contrast, location in synthetic.items() if contrast not in scan_candidates},
        ambiguous,
        f"{'; '.join(problems)}; {_AMBIGUITY_REMEDY}" if problems else "",
        tuple(reasons),
        unused=tuple(_make_unused_file(candidate, scan_candidates) for candidate in unused),
        labels=seg.labels if seg else None,
        seg_reference=seg.seg_reference if seg and seg.seg_reference in scan_candidates else None,
    )


def _format_candidate(candidate: ScanCandidate) -> str:
    return f"{candidate.format_name()} ({candidate.reason})"


def _make_unused_file(candidate: ScanCandidate, acquired: Collection[Contrast]) -> UnusedFile:
    """Convert `candidate`, whose possible contrasts exclude the `acquired` ones. A series is named in the reason."""
    location = candidate.location
    name = f"series {location.number} {location.description!r}: " if isinstance(location, DicomSeries) else ""
    return UnusedFile(location, name + candidate.reason, candidate.open_contrasts.difference(acquired))


def _flag_name_collisions(subjects: list[Subject]) -> list[Subject]:
    """Set `problem` on the `subjects` whose output names collide, compared case-insensitively."""
    groups: dict[str, list[str]] = defaultdict(list)
    for subject in subjects:
        groups[subject.bids_prefix.lower()] += [] if subject.is_empty else [subject.id]
    remedy = "have the same output name; change the patient or session of one"
    return [
        replace(subject, problem=f"the IDs {' and '.join(map(repr, ids))} {remedy}")
        if len(ids := groups[subject.bids_prefix.lower()]) > 1 and not subject.is_empty
        else subject
        for subject in subjects
    ]
