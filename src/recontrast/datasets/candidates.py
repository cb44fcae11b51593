"""Classification of the files and DICOM series in a directory, from their names and headers."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.datasets.bids_files import BidsReader
from recontrast.datasets.candidate import Precedence, ScanCandidate, parse_sidecar_sequence, read_sidecar
from recontrast.datasets.filenames import (
    LEGACY_BRATS_PATTERN,
    parse_filename,
    parse_image_kind,
    split_description,
    strip_extension,
)
from recontrast.datasets.nnunet import DATASET_FILE_NAME, NnunetDataset, read_nnunet_dataset
from recontrast.datasets.sequences import classify_sequence, find_exclusion
from recontrast.io.bids import SYNTHETIC_ENTITY
from recontrast.io.dicom import is_dicom
from recontrast.io.dicom.index import DicomSeries, SkippedFiles, index_dicom_files
from recontrast.io.dicom.parameters import SequenceParameters
from recontrast.io.dicom.privacy import redact_unknown_path
from recontrast.io.location import VolumeChannel, is_volume_file, walk_files
from recontrast.utils import optional
from recontrast.utils.hashing import compute_digest

UNREADABLE_DICOM_ID = "DICOM files"
"""The placeholder subject ID for DICOM files when the `clinical` extra is not installed."""
SYNTHETIC_REASON = "it is synthetic"

_MIN_SLICE_COUNT = 8
_MIN_SPAN_MM = 40
_UNSUPPORTED_EXTENSION_PATTERN = re.compile(r"(?i)\.(mnc|mnc\.gz|mif|mif\.gz|par|head|nii\.bz2|nii\.zst|hdr\.gz)$")


def find_candidates(root: Path) -> Iterator[ScanCandidate]:
    """Yield a candidate for each volume file, nnU-Net channel and DICOM series under `root`."""
    dicom_files = []
    source_directories = set()
    paths_by_directory: dict[Path, list[Path]] = defaultdict(list)
    bids_reader = BidsReader(root)
    find_non_raw_directory = cache(lambda name: bids_reader.find_non_raw_directory(Path(name)))
    for file in walk_files(root):
        if is_volume_file(file) or _UNSUPPORTED_EXTENSION_PATTERN.search(file):
            paths_by_directory[Path(file).parent].append(Path(file))
        elif is_dicom(file):
            if non_raw_directory := find_non_raw_directory(os.path.dirname(file)):
                source_directories.add(non_raw_directory)
            else:
                dicom_files.append(file)
    for directory, paths in paths_by_directory.items():
        for candidate in _classify_directory(directory.absolute(), paths, bids_reader, root.absolute()):
            if SYNTHETIC_ENTITY in candidate.path.name:
                yield candidate.exclude(SYNTHETIC_REASON)
            elif candidate.may_be_scan and (non_raw_directory := find_non_raw_directory(directory)):
                yield replace(candidate.exclude(f"in BIDS {non_raw_directory.name}"), has_explicit_id=True)
            else:
                yield candidate
    for directory in sorted(source_directories):
        yield ScanCandidate(directory.name, None, directory, f"DICOM in BIDS {directory.name}", has_explicit_id=True)
    if dicom_files and not optional.is_extra_installed("clinical"):
        reason = f"reading DICOM needs {optional.format_install_hint('clinical')}"
        yield ScanCandidate(UNREADABLE_DICOM_ID, Contrast.T1, root, reason, is_ambiguous=True, has_explicit_id=True)
    elif dicom_files:
        series_list, skipped = index_dicom_files(dicom_files, root)
        yield from map(_classify_series, series_list)
        yield from (_describe_skipped_files(files, series_list, root) for files in skipped)


def _classify_directory(
    directory: Path, paths: list[Path], bids_reader: BidsReader, root: Path
) -> Iterator[ScanCandidate]:
    """Yield the candidates in `paths`, the volume files of `directory`."""
    dataset_path = directory.parent / DATASET_FILE_NAME
    is_nnunet = re.match("images|labels", directory.name) and dataset_path.is_file()
    dataset = read_nnunet_dataset(dataset_path) if is_nnunet else None
    subject_ids = {split_description(path.name).subject for path in paths}
    for path in paths:
        if extension := _UNSUPPORTED_EXTENSION_PATTERN.search(path.name):
            candidate = _classify_file(path, path.name[: extension.start()], subject_ids)
            possible_contrasts = {candidate.kind, *candidate.open_contrasts} if candidate.kind else set()
            yield candidate.exclude("unsupported format; convert it to NIfTI", frozenset(Contrast) & possible_contrasts)
        elif dataset:
            yield from _classify_nnunet_file(path, dataset, dataset_path)
        elif bids_candidate := bids_reader.classify_file(path):
            yield bids_candidate
        else:
            candidate = _classify_file(path, strip_extension(path.name), subject_ids)
            yield _apply_directory_name(candidate, directory, root, is_only_file=len(paths) == 1)


def _classify_nnunet_file(path: Path, dataset: NnunetDataset, dataset_path: Path) -> Iterator[ScanCandidate]:
    """Yield the candidates in `path`: one channel (nnU-Net), or all channels of a 4D file (Decathlon)."""
    stem = strip_extension(path.name)
    candidate = ScanCandidate(stem, None, path, f"in {path.parent.name}", dataset_path.parent, has_explicit_id=True)
    if path.parent.name.startswith("labels"):
        yield replace(candidate, kind="seg", labels=str(dataset_path) if dataset.has_labels else None)
        return
    channel_match = re.fullmatch(r"(.+)_(000\d)", stem)
    channel_match = channel_match if channel_match and int(channel_match[2]) in dataset.names else None
    for channel in [int(channel_match[2])] if channel_match else dataset.names:
        name = dataset.names[channel]
        sequence = SequenceParameters(name, modality="CT" if name.upper() == "CT" else "")
        yield replace(
            candidate.with_classification(classify_sequence(sequence)),
            subject=channel_match[1] if channel_match else stem,
            location=path if channel_match else VolumeChannel(path, channel),
            reason=f"channel {channel} is {name!r} in {DATASET_FILE_NAME}",
        )


def _classify_file(path: Path, stem: str, subject_ids: set[str]) -> ScanCandidate:
    """Classify `path` by its `stem` and JSON sidecar. `subject_ids` are those in the names of its directory."""
    subject, kind = parse_filename(stem)
    candidate = ScanCandidate(subject, kind, path, "by its name", path.absolute().parent)
    if kind == "mask":
        return replace(candidate, needs_voxels="brain" not in stem.lower())
    if kind == "seg":
        if re.search(r"(?i)brain[\W_]seg", stem):
            return candidate.exclude("a segmentation of the brain, not of a tumour")
        reference = parse_filename(re.sub(r"[^\W_]+$", "", stem)).kind
        return replace(candidate, seg_reference=reference if isinstance(reference, Contrast) else None)
    if LEGACY_BRATS_PATTERN.match(stem):
        return candidate
    prefix, description = split_description(stem)
    if time_point := re.fullmatch(r"(?i)(.+t[12])[\W_](flair)", stem):  # as in P01_t1_t2 and P01_t1_flair
        prefix, description = time_point.groups() if time_point[1] in subject_ids else (prefix, description)
    fields = read_sidecar(path.with_name(f"{stem}.json"))
    sequence = parse_sidecar_sequence(fields)
    is_alias = parse_image_kind(re.sub(r"[\W_]", "", description).lower()) is not None
    if is_alias:  # the user named it, so of the sidecar only the modality, image type and agent count
        sequence = SequenceParameters(description, has_contrast_agent=sequence.has_contrast_agent)
    elif description or sequence.description:
        sequence = replace(sequence, description=f"{description} {sequence.description}")
    # dcm2niix prefixes file names with the series number, which is not a subject ID.
    is_series_number = prefix.lstrip("0") == str(fields.get("SeriesNumber"))
    candidate = replace(
        candidate,
        subject="" if is_series_number or (sequence.description and not description) else prefix,
        precedence=Precedence.PRIMARY if is_alias else Precedence.FALLBACK if description else Precedence.UNNAMED,
        sequence=sequence,
        patient_id=str(fields.get("PatientID") or ""),
    )
    if exclusion := find_exclusion(parse_sidecar_sequence(fields)):
        return candidate.exclude(exclusion)
    return candidate.with_classification(classify_sequence(sequence))


def _apply_directory_name(candidate: ScanCandidate, directory: Path, root: Path, is_only_file: bool) -> ScanCandidate:
    """If `directory` is named after one scan, use its name for what the file name of `candidate` does not state."""
    subject, kind = parse_filename(directory.name)
    prefix, description = split_description(directory.name)
    if not kind and description and is_only_file and directory != root:
        subject, kind = prefix, classify_sequence(SequenceParameters(description)).contrast
    is_unnamed = candidate.kind is None and candidate.may_be_scan
    names_subject = is_only_file and subject and (is_unnamed or kind == candidate.kind) and directory != root
    if not kind or (subject and not names_subject and (subject, kind) != (candidate.subject, candidate.kind)):
        return candidate
    candidate = replace(candidate, exam_directory=directory.parent)
    if names_subject or (is_only_file and is_unnamed and root in directory.parent.parents):
        candidate = replace(candidate, subject=subject)
    if not is_unnamed and (kind, candidate.kind) != (Contrast.T1C, Contrast.T1):
        return candidate
    candidate = replace(candidate, precedence=Precedence.PRIMARY)
    if isinstance(kind, Contrast):
        sequence = replace(candidate.sequence, description=description or kind)
        candidate = replace(candidate.with_classification(classify_sequence(sequence)), sequence=sequence)
    else:
        candidate = replace(candidate, kind=kind, open_contrasts=frozenset(), needs_voxels=kind == "mask")
    return replace(candidate, reason="by its directory name")


def _classify_series(series: DicomSeries) -> ScanCandidate:
    """Classify `series` by its sequence parameters, and exclude it if its geometry is not a brain volume's."""
    precedence = Precedence.FALLBACK if "DERIVED" in series.sequence.keywords else Precedence.PRIMARY
    candidate = ScanCandidate(
        series.subject, None, series, "", precedence=precedence, has_explicit_id=True, sequence=series.sequence
    ).with_classification(classify_sequence(series.sequence))
    if not candidate.may_be_scan:
        return candidate
    if not series.has_damaged_files and (series.slice_count < _MIN_SLICE_COUNT or series.span_mm < _MIN_SPAN_MM):
        return candidate.exclude(f"too few slices for a brain: {series.slice_count}, over {series.span_mm:.3g} mm")
    is_incomplete = series.has_damaged_files or series.geometry_error.startswith("gap")
    if is_incomplete and candidate.kind:
        return replace(candidate, reason=series.geometry_error, is_ambiguous=True, needs_voxels=False)
    if series.geometry_error:
        is_suspect = candidate.kind or is_incomplete  # an unnamed series of several volumes is of another kind
        possible_contrasts = frozenset(Contrast) & {candidate.kind, *candidate.open_contrasts}
        return candidate.exclude(series.geometry_error, possible_contrasts if is_suspect else frozenset())
    return candidate


def _describe_skipped_files(files: SkippedFiles, series_list: list[DicomSeries], root: Path) -> ScanCandidate:
    """Attribute `files` to the study in the nearest enclosing directory, if it has only one."""
    neighbours: list[DicomSeries] = []
    for directory in (files.directory, *files.directory.parents):
        prefix = os.path.join(directory, "") if directory.parts else ""
        if neighbours := [series for series in series_list if os.path.normpath(series.files[0]).startswith(prefix)]:
            break
    subjects = {series.subject for series in neighbours}
    subject = subjects.pop() if len(subjects) == 1 else f"{UNREADABLE_DICOM_ID} {compute_digest([files.directory])}"
    location = redact_unknown_path(files.directory, root)
    cause = "are truncated or damaged; copy them again" if files.is_damaged else "have no slice position"
    candidate = ScanCandidate(subject, None, location, "", has_explicit_id=True)
    return candidate.exclude(f"{files.file_count} DICOM files {cause}", frozenset(Contrast if files.is_damaged else ()))
