"""The cohort manifest: a user-editable CSV table with one row per subject."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from recontrast.contrast import Contrast, join_labels
from recontrast.datasets.filenames import (
    IMAGE_KINDS,
    ImageKind,
    format_image_kind,
    parse_filename,
    parse_image_kind,
    split_session,
)
from recontrast.datasets.subject import Subject, UnusedFile
from recontrast.errors import RecontrastError
from recontrast.io.atomic import write_text
from recontrast.io.dicom import is_dicom
from recontrast.io.location import Location, Locator, format_relative_location, is_volume_file
from recontrast.io.tables import format_csv, read_table

MANIFEST_VERSION = 2

_COLUMNS = ("id", "patient", "session", *IMAGE_KINDS, "labels", "seg_reference", "unused", "why", "version")
_METADATA_COLUMNS = {
    name.replace("_", ""): name for name in ("patient", "session", "labels", "seg_reference", "unused")
}
_UNUSED_PATTERN = re.compile(r"\s*(?P<path>.+?) \((?P<reason>[^()]*?)(?:, may be (?P<contrasts>[\w+]+))?\)(?: \||$)")
_CANDIDATE_SEPARATOR = " | "
_AMBIGUITY_PREFIX = "? "
_MISSING_VALUES = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null", "missing", "no"}
_ID_COLUMNS = dict.fromkeys(["subject", "subjectid", "participantid", "case", "caseid"], "id")


def write_manifest(subjects: Iterable[Subject], path: Path, *, overwrite: bool) -> None:
    """Write `subjects` to `path`, with locations relative to its directory."""
    rows = (
        {"id": subject.id, "patient": subject.patient, "session": subject.session, "version": MANIFEST_VERSION}
        | subject_to_cells(subject, path.parent)
        | {
            "unused": _CANDIDATE_SEPARATOR.join(_format_unused_file(file, path.parent) for file in subject.unused),
            "why": ". ".join(subject.reasons).replace(";", ","),
        }
        for subject in subjects
    )
    text = format_csv(_COLUMNS, ([row.get(column) or "" for column in _COLUMNS] for row in rows))
    write_text(path, text, overwrite=overwrite)


def subject_to_cells(subject: Subject, base: Path) -> dict[str, str]:
    """Format the locations of `subject` relative to `base`, and the metadata that its ID does not imply, by column.

    Ambiguous cells contain `?` or `|`.
    """
    cells = dict.fromkeys(map(str, IMAGE_KINDS), "")
    cells |= {kind: format_relative_location(location, base) for kind, location in subject.files.items()}
    for kind, locations in subject.ambiguous.items():
        cells[kind] = _AMBIGUITY_PREFIX * (len(locations) == 1) + _CANDIDATE_SEPARATOR.join(
            format_relative_location(location, base) for location in locations
        )
    if (subject.patient, subject.session) != split_session(subject.id):
        cells |= {"patient": subject.patient, "session": subject.session or ""}
    if labels := subject.labels:
        cells["labels"] = format_relative_location(Path(labels), base) if _is_json_path(labels) else labels
    if subject.seg_reference:
        cells["seg_reference"] = subject.seg_reference
    return cells


def read_manifest(path: Path) -> list[Subject]:
    """Read the subjects in the manifest at `path`. An unusable row gives a subject with `problem` set."""
    if is_volume_file(path.name) or is_dicom(path):
        raise RecontrastError(f"{path}: expected a directory or a table, got one scan; pass it with e.g. --t1")
    subjects: list[Subject] = []
    line_by_id: dict[str, int] = {}
    locator = Locator()
    for line, cells in read_table(path, ["id"], "a cohort table", _ID_COLUMNS):
        error_context = f"{path}, line {line}"
        files: dict[str, str] = {}
        version_match = re.match(r"\d{1,9}", cells.get("version", ""))
        version = int(version_match[0]) if version_match else MANIFEST_VERSION
        if version > MANIFEST_VERSION:
            raise RecontrastError(
                f"{error_context}: a newer recontrast wrote it (version {version}, "
                f"expected at most {MANIFEST_VERSION}); upgrade to read it"
            )
        for column, cell in cells.items():
            if (kind := parse_image_kind(column)) in files:
                raise RecontrastError(f"{path}: two columns are for the {format_image_kind(kind)}; remove one")
            if kind:
                files[kind] = "" if cell.lower() in _MISSING_VALUES else cell
            elif column not in ("id", "why", "unused") and is_volume_file(cell):
                raise RecontrastError(
                    f"{error_context}: the column {column!r} contains a scan; "
                    f"rename it to one of {', '.join(IMAGE_KINDS)}"
                )
        if not files.keys() & set(Contrast):
            raise RecontrastError(f"{path}: expected at least one of the columns {', '.join(Contrast)}")
        if not (subject_id := _restore_leading_zeros(cells["id"], files.values())):
            if any(files.values()):
                raise RecontrastError(f"{error_context}: the id cell is empty")
            continue
        if line_by_id.setdefault(subject_id, line) != line:
            raise RecontrastError(
                f"{error_context}: duplicate id {subject_id!r} (first in line {line_by_id[subject_id]}); use unique IDs"
            )
        if any(files.values()) or not _is_comment_row(cells):
            # In version 1, columns with these names are the user's own.
            metadata = _read_metadata(cells, subject_id) if version > 1 else {}
            subjects.append(subject_from_cells(subject_id, files | metadata, path.parent, locator, error_context))
    if not subjects:
        raise RecontrastError(f"{path}: no subject rows; expected at least one")
    counts = Counter(subject.patient for subject in subjects if not subject.session)
    return [  # the outputs of a patient's rows need distinct names
        replace(subject, session=subject.id) if not subject.session and counts[subject.patient] > 1 else subject
        for subject in subjects
    ]


def subject_from_cells(
    subject_id: str, cells: Mapping[str, str], base: Path, locator: Locator, error_context: str
) -> Subject:
    """Build a subject from `cells`; the inverse of `subject_to_cells`. `error_context` prefixes any problem."""
    subject = Subject(subject_id, {}, patient=cells.get("patient", ""), session=cells.get("session") or None)
    try:
        files = {kind: _parse_location(cells[kind], kind, base, locator) for kind in IMAGE_KINDS if cells.get(kind)}
        scans = {contrast: files[contrast] for contrast in Contrast if contrast in files}
        unused = _parse_unused_files(cells, base)
        if len(set(map(str, scans.values()))) < len(scans):
            raise RecontrastError("one scan for two contrasts; expected distinct scans")
        if not scans and (not unused or any(file.possible_contrasts for file in unused)):
            raise RecontrastError("no scan listed" + "".join(f"; {file.reason}" for file in unused[:1]))
        seg_reference = Contrast.parse(cells["seg_reference"]) if cells.get("seg_reference") else None
    except RecontrastError as error:
        return replace(subject, problem=f"{error_context}: {error}")
    labels = cells.get("labels") or None
    return replace(
        subject,
        scans=scans,
        seg=files.get("seg"),
        mask=files.get("mask"),
        unused=unused,
        labels=str(_resolve_path(labels, base)) if labels and _is_json_path(labels) else labels,
        seg_reference=seg_reference,
    )


def _is_json_path(text: str) -> bool:
    return text.lower().endswith(".json")


def _resolve_path(cell: str, base: Path) -> Path:
    """Return the path in `cell`, which is relative to `base` and can have quotes or Windows separators."""
    path = base / Path(os.path.expanduser(cell.strip('"')))
    return path if os.path.exists(path) else base / os.path.expanduser(cell.strip('"').replace("\\", "/"))


def _parse_location(cell: str, kind: ImageKind, base: Path, locator: Locator) -> Location:
    """Resolve `cell`. `|` and `?` mark an ambiguous cell only if it is not the path of an existing file."""
    if "\0" in cell:
        raise RecontrastError(f"the path of the {format_image_kind(kind)} contains a NUL character; correct it")
    path = _resolve_path(cell, base)
    if not (os.path.exists(path) or os.path.exists(path.parent / re.sub(r"#\w+$", "", path.name))):
        if _CANDIDATE_SEPARATOR.strip() in cell:
            raise RecontrastError(f"several candidates for the {format_image_kind(kind)}; keep one")
        if cell.startswith(_AMBIGUITY_PREFIX.strip()):
            raise RecontrastError(
                f"the {format_image_kind(kind)} is ambiguous; delete the ?, or move or empty the cell"
            )
    return locator(path)


def _format_unused_file(file: UnusedFile, base: Path) -> str:
    """Format `file` as `PATH (REASON)` or `PATH (REASON, may be T1+T1c)`."""
    reason = file.reason.translate(str.maketrans("();|", "[],/"))
    contrasts = join_labels(contrast for contrast in Contrast if contrast in file.possible_contrasts)
    return f"{format_relative_location(file.location, base)} ({reason}{f', may be {contrasts}' * bool(contrasts)})"


def _parse_unused_files(cells: Mapping[str, str], base: Path) -> tuple[UnusedFile, ...]:
    """Parse the `unused` cell of `cells`. A file that the user has copied to another column is omitted."""
    assigned = {_resolve_path(cells[kind], base) for kind in IMAGE_KINDS if cells.get(kind)}
    return tuple(
        UnusedFile(path, entry["reason"], frozenset(map(Contrast.parse, re.findall(r"\w+", entry["contrasts"] or ""))))
        for entry in _UNUSED_PATTERN.finditer(cells.get("unused", ""))
        if (path := _resolve_path(entry["path"], base)) not in assigned
    )


def _read_metadata(cells: Mapping[str, str], subject_id: str) -> dict[str, str]:
    """Return the non-empty `cells` that are not locations, by column name."""
    metadata = {
        name: cells[column]
        for column, name in _METADATA_COLUMNS.items()
        if cells.get(column, "").lower() not in _MISSING_VALUES or cells.get(column) == subject_id
    }
    for name, implied in zip(("patient", "session"), split_session(subject_id), strict=True):
        # Spreadsheets save 001 as 1, and reformat dates.
        cell = metadata.get(name, "")
        is_equal_number = implied and implied.isdecimal() and implied.lstrip("0") == cell.removesuffix(".0").lstrip("0")
        is_date = all(re.fullmatch(r"\d+([-./])\d+\1\d+", text or "") for text in (cell, implied))
        if implied and cell and (is_equal_number or is_date):
            metadata[name] = implied
    return metadata


def _is_comment_row(cells: Mapping[str, str]) -> bool:
    """Return whether the id in `cells` starts a comment or a total."""
    return bool(re.match(r"(?i)#|total\b|note\b|source\b", cells["id"]))


def _restore_leading_zeros(subject_id: str, cells: Iterable[str]) -> str:
    """Recover a numeric `subject_id` from the paths in `cells`, since spreadsheets save 007 as 7."""
    if number_match := re.fullmatch(r"(\d+)(\.0)?", subject_id):
        for path in (Path(cell.replace("\\", "/")) for cell in cells if cell):
            if re.fullmatch(
                f"0*{number_match[1]}", file_subject_id := parse_filename(path.name).subject or path.parent.name
            ):
                return file_subject_id
    return subject_id
