"""Assignment of candidates to patients, sessions and exams, from file and directory names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.datasets.candidate import Precedence, ScanCandidate
from recontrast.datasets.filenames import SESSION_PATTERN, split_session
from recontrast.datasets.sequences import classify_sequence
from recontrast.datasets.voxels import resolve_candidate
from recontrast.io.bids import make_bids_prefix

_SEPARATORS = "_-. "
_PATIENT_PATTERN = re.compile(r"(?i)sub-.+|(sub|subj|subject|p|pt|pat|patient|case)[-_ ]?\d+")
_COLLECTION_PATTERN = re.compile(r"(?i)site|cent(er|re)|train|val|test|[hl]gg|batch|fold|data|cohort|group|set|part")
_CONTAINER_PATTERN = re.compile(r"(?i)anat|nii|nifti|mri?|raw|scans|images")


def assign_subjects(candidates: Iterable[ScanCandidate], root: Path) -> Iterator[ScanCandidate]:
    """Yield the `candidates` under `root` with their final subject IDs, such as `P04` or `P04_ses-baseline`."""
    root = root.absolute()
    by_directory: dict[Path, list[ScanCandidate]] = defaultdict(list)
    has_named_scans = False
    for candidate in candidates:
        has_named_scans |= isinstance(candidate.kind, Contrast)
        if candidate.exam_directory and not candidate.has_explicit_id:
            by_directory[candidate.exam_directory].append(candidate)
        else:
            yield candidate
    exam_directories = {directory: _skip_containers(directory, root) for directory in by_directory}
    name_counts = Counter(directory.name for directory in set(exam_directories.values()))
    session_parents = {
        directory.parent for directory in exam_directories.values() if _is_session(directory, name_counts, root)
    }
    for directory, files in by_directory.items():
        exam_directory = exam_directories[directory]
        files = _merge_prefixes(files, exam_directory, root)
        files = _assign_unnamed(files, is_root=exam_directory == root, has_named_scans=has_named_scans)
        has_one_subject = len({file.subject for file in files if file.may_be_scan}) == 1
        is_session = has_one_subject and exam_directory.parent in session_parents
        for file in files:
            subject = _make_subject_id(file.subject, exam_directory, root, is_session, has_one_subject)
            yield replace(file, subject=subject, exam_directory=exam_directory)


def group_by_exam(candidates: Iterable[ScanCandidate]) -> dict[str, list[ScanCandidate]]:
    """Group `candidates` by unique subject ID. An image of no subject is unused, and joins a related exam if any."""
    by_subject: dict[str, list[ScanCandidate]] = defaultdict(list)
    for candidate in candidates:
        by_subject[candidate.subject].append(candidate)
    exams: dict[str, list[ScanCandidate]] = defaultdict(list)
    orphans = []
    for group in by_subject.values():
        names = _name_exams(group)
        for candidate in group:
            if name := next(iter(names.values())) if len(names) == 1 else names.get(candidate.exam_directory):
                exams[name].append(candidate)
            else:
                orphans.append(candidate.exclude("its name matches no subject's") if candidate.kind else candidate)
    owners: dict[Path | str | None, list[str]] = defaultdict(list)
    for name, group in exams.items():
        patient, session = split_session(name)
        for key in {group[0].exam_directory, make_bids_prefix(patient), make_bids_prefix(patient, session)}:
            owners[key].append(name)
    for orphan in orphans:
        exams[_find_owner(orphan, owners)].append(orphan)
    return exams


def _find_owner(orphan: ScanCandidate, owners: dict[Path | str | None, list[str]]) -> str:
    """Return the exam of the same patient or directory as `orphan`, or else its own subject ID."""
    patient, session = split_session(orphan.subject)
    names = owners.get(make_bids_prefix(patient, session)) or owners.get(make_bids_prefix(patient))
    if not (names or orphan.has_explicit_id):
        directories = (parent for parent in orphan.path.absolute().parents if parent in owners)
        neighbours = owners[directory] if (directory := next(directories, None)) else []
        prefix = _find_prefix(orphan.subject, neighbours)
        names = [prefix] if prefix else neighbours if len(neighbours) == 1 else None
    return names[0] if names else orphan.subject


def _name_exams(group: list[ScanCandidate]) -> dict[Path | None, str]:
    """Map each exam directory with a scan of `group` to an ID, which is qualified by its path if there are several."""
    subject = group[0].subject
    directories = list(dict.fromkeys(candidate.exam_directory for candidate in group if candidate.may_be_scan))
    paths = [directory for directory in directories if directory]
    if len(paths) < 2:
        return dict.fromkeys(directories, subject)
    depth = len(Path(os.path.commonpath(paths)).parts) if len({path.anchor for path in paths}) == 1 else 0
    names: dict[Path | None, str] = {None: subject} if None in directories else {}
    for path in paths:
        parts = path.parts[depth:]
        names[path] = ("_".join(parts) or subject) if path.name == subject else "/".join([*parts, subject])
    return names


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _find_prefix(name: str, subjects: Iterable[str]) -> str:
    """Return the longest of `subjects` that `name` starts with, followed by a separator, or an empty string."""
    prefixes = {name[:index] for index, character in enumerate(name) if character in _SEPARATORS}
    return max(prefixes.intersection(subjects), key=len, default="")


def _reassign(file: ScanCandidate, subject: str) -> ScanCandidate:
    """Move `file` to `subject`, and classify it again with the rest of its prefix as part of its description."""
    qualifier = file.subject.removeprefix(subject)
    if not (qualifier and file.may_be_scan):
        return replace(file, subject=subject)
    sequence = replace(file.sequence, description=f"{qualifier} {file.sequence.description}")
    classification = classify_sequence(sequence)
    if file.kind is None and classification.contrast:  # a qualifier such as `pt1` does not name a contrast
        return replace(file, subject=subject)
    precedence = max(file.precedence, Precedence.FALLBACK)
    return replace(file, subject=subject, precedence=precedence).with_classification(classification)


def _merge_prefixes(files: list[ScanCandidate], directory: Path, root: Path) -> list[ScanCandidate]:
    """Merge the name prefixes in `files` that describe a scan, like those of `AXIALE_T1` and `CORONALE_FLAIR`."""
    scans = [file for file in files if isinstance(file.kind, Contrast)]
    counts = Counter(file.subject for file in scans)
    is_complementary = len({file.kind for file in scans}) == len(scans) > 1 and directory != root
    is_patient_directory = _PATIENT_PATTERN.fullmatch(directory.name) or SESSION_PATTERN.fullmatch(directory.name)
    targets: dict[str, str] = {}
    for subject in (subject for subject, count in counts.items() if count == 1 and not split_session(subject)[1]):
        if prefix := _find_prefix(subject, counts):
            targets |= {} if _has_digit(subject.removeprefix(prefix)) else {subject: prefix}
        elif _has_digit(subject):  # a series number
            targets |= {subject: ""} if is_complementary and is_patient_directory and subject.isdecimal() else {}
        elif len(subject) > 1 and ("" in counts or is_complementary):
            targets[subject] = ""
    return [
        _reassign(file, targets[file.subject])
        if file.subject in targets and (isinstance(file.kind, Contrast) or file.kind in ("seg", "mask"))
        else file
        for file in files
    ]


def _assign_unnamed(files: list[ScanCandidate], *, is_root: bool, has_named_scans: bool) -> list[ScanCandidate]:
    """Assign the `files` of one directory that have no contrast in their names to a subject."""
    subjects = {file.subject for file in files if isinstance(file.kind, Contrast)}
    assigned = []
    unowned = []
    for file in files:
        if file.kind or not file.may_be_scan or file.subject in subjects:
            assigned.append(file)
        elif (prefix := _find_prefix(file.subject, subjects)) or "" in subjects or len(subjects) == 1:
            assigned.append(_reassign(file, prefix or min(subjects)))
        elif subjects or (is_root and has_named_scans):
            assigned.append(file.exclude("no contrast in its name, and no subject's ID"))
        else:
            unowned.append(replace(resolve_candidate(_reassign(file, "")), subject=file.subject))
    # Several scans of one contrast are several subjects. Different contrasts are one exam, named by its directory.
    kinds = [file.kind for file in unowned if file.kind]
    is_one_exam = len(set(kinds)) > 1 or (len(kinds) < 2 and not is_root)
    return assigned + [replace(file, subject="") if is_one_exam else file for file in unowned]


def _skip_containers(directory: Path, root: Path) -> Path:
    """Return `directory`, or its nearest ancestor up to `root` whose name is not a generic one such as `anat`."""
    while root in directory.parents and _CONTAINER_PATTERN.fullmatch(directory.name):
        directory = directory.parent
    return directory


def _is_session(directory: Path, name_counts: Counter[str], root: Path) -> bool:
    """Return whether the position of `directory` implies that it is a session of the patient its parent names."""
    name = directory.name
    parent = directory.parent.name
    if root not in directory.parent.parents or name == parent or _PATIENT_PATTERN.fullmatch(name):
        return False
    if _PATIENT_PATTERN.fullmatch(parent) or (_is_session_name(name) and not name.isdecimal()):
        return True
    evidence = (_has_digit(parent), not _has_digit(name), name_counts[name] > 1, _is_session_name(name))
    return sum(evidence) > 1 and not _COLLECTION_PATTERN.search(parent)


def _is_session_name(name: str) -> bool:
    return name.startswith("ses-") or SESSION_PATTERN.fullmatch(name) is not None


def _make_subject_id(prefix: str, directory: Path, root: Path, is_session: bool, has_one_subject: bool) -> str:
    """Return the ID for the file name `prefix` in the exam `directory`. An empty `prefix` means the directory's."""
    parent = directory.parent.name
    session = directory.name.removeprefix("ses-")
    if split_session(prefix)[1]:
        return prefix
    is_generic = not _has_digit(prefix) and prefix != directory.name
    if is_session and (is_generic or parent in prefix or _PATIENT_PATTERN.fullmatch(parent)):
        return f"{parent}_ses-{session}"
    if _is_session_name(directory.name) and root in directory.parents and prefix != directory.name:
        # Date-like directories at the top level can also be patient IDs.
        is_patient_root = has_one_subject and not (prefix or directory.name.isdecimal())
        return f"{prefix or parent}_ses-{session}" if prefix or is_patient_root else directory.name
    return prefix or directory.name
