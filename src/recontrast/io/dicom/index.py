"""Grouping of DICOM files into series from their headers."""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os.path import commonpath, dirname, getsize
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError
from recontrast.io.dicom.parameters import (
    NON_MAGNITUDE_TYPES,
    SequenceParameters,
    parse_contrast_agent,
    parse_keywords,
    parse_number,
)
from recontrast.io.dicom.privacy import PatientRedactor
from recontrast.io.header_label import UNKNOWN_LABEL, find_label
from recontrast.utils import optional
from recontrast.utils.hashing import compute_digest
from recontrast.volume import Volume

_SORTING_TAGS = (
    *("SOPInstanceUID", "SeriesInstanceUID", "ImageType", "EchoTime", "ImagePositionPatient"),
    *("ImageOrientationPatient", "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"),
)
_MR_STORAGE_CLASSES = {f"1.2.840.10008.5.1.4.1.1.4{suffix}" for suffix in ("", ".1", ".4")}
_MIN_SPACING_MM = 0.01
_SPACING_TOLERANCE = 0.1  # fraction of the median slice spacing


@dataclass(frozen=True)
class DicomSeries:
    """The slices of one volume. Only `files` and `sequence` can contain the patient's name or birth date.

    Attributes:
        path: An ancestor directory of `files` that is safe to display.
        key: A digest that uniquely identifies the series.
        subject: The pseudonym of the patient and study.
        label: The synthetic label, or an empty string.
        geometry_error: The reason why the slices do not form a volume, or an empty string.
        description: The series description without the patient's identifiers.
        has_damaged_files: Whether `geometry_error` is due to files with unreadable headers.
    """

    path: Path
    key: str
    files: tuple[str, ...]
    subject: str
    study: str
    number: str
    sequence: SequenceParameters
    slice_count: int
    span_mm: float
    label: str
    geometry_error: str
    description: str = ""
    has_damaged_files: bool = False

    def __str__(self) -> str:
        return f"{self.path}#{self.key}"


class SkippedFiles(NamedTuple):
    """The DICOM files of one directory that are in no series. `directory` can contain the patient's name."""

    directory: Path
    file_count: int
    is_damaged: bool


class DicomIndex(NamedTuple):
    """The series, and the image files that are in none of them."""

    series: list[DicomSeries]
    skipped: list[SkippedFiles]


class _InvalidFile(NamedTuple):
    """A file without slice geometry. Its UIDs are empty if they are unreadable."""

    path: str
    is_damaged: bool
    series_uid: str = ""
    instance_uid: str = ""


class _StackKey(NamedTuple):
    """The grouping key of a volume's slices. One series UID can contain echoes, phase images and localisers."""

    uid: str
    echo_time: float
    axis: int
    is_magnitude: bool


def index_series(files: Iterable[str], root: Path) -> list[DicomSeries]:
    """Group the DICOM `files` under `root` into series."""
    return index_dicom_files(files, root).series


def index_dicom_files(files: Iterable[str], root: Path) -> DicomIndex:
    """Group the DICOM `files` under `root` into series. A damaged file invalidates the series that it may belong to."""
    optional.require_extra("clinical", "reading DICOM")
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings can contain patient names
        stacks, invalid_files = _read_stacks(files)
        stacks_by_key: dict[str, set[_StackKey]] = defaultdict(set)
        for stack, slices in stacks.items():
            for key in {stack.uid, *(dirname(path) for _, path in slices)}:
                stacks_by_key[key].add(stack)
        damaged_paths: dict[_StackKey, list[str]] = defaultdict(list)
        skipped_counts: Counter[tuple[str, bool]] = Counter()
        for file in invalid_files:
            owners = stacks_by_key.get(file.series_uid) or stacks_by_key.get(dirname(file.path))
            if file.is_damaged and owners:
                for stack in owners:
                    damaged_paths[stack].append(file.path)
            else:
                skipped_counts[dirname(file.path), file.is_damaged] += 1
        return DicomIndex(
            [
                _build_series(stack, _remove_duplicate_slices(sorted(slices)), damaged_paths[stack], root)
                for stack, slices in stacks.items()
            ],
            [SkippedFiles(Path(name), count, is_damaged) for (name, is_damaged), count in skipped_counts.items()],
        )


def require_same_patient(scans: Mapping[Contrast, Volume]) -> None:
    """Raise if two of `scans` were loaded from DICOM series with different, non-empty PatientIDs."""
    with warnings.catch_warnings(action="ignore"):
        contrast_by_id = {
            patient_id: contrast
            for contrast, scan in scans.items()
            if scan.dicom_file and (patient_id := str(read_header(scan.dicom_file).get("PatientID") or "").strip())
        }
    if len(contrast_by_id) > 1:
        first, second, *_ = (f"the {contrast.label} ({scans[contrast].name})" for contrast in contrast_by_id.values())
        raise RecontrastError(f"{first} and {second} differ in PatientID; expected scans of one patient")


def _read_stacks(files: Iterable[str]) -> tuple[dict[_StackKey, list[tuple[float, str]]], list[_InvalidFile]]:
    """Return the (offset, path) of the slices in `files` by stack, and the invalid files without an intact copy."""
    import pydicom

    tags = [pydicom.tag.Tag(name) for name in _SORTING_TAGS]
    instances: dict[tuple[str, _StackKey, float], tuple[str, list[tuple[_StackKey, float]]]] = {}
    invalid_files = []
    for path in files:
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=tags, force=True)
            frames = list(_iterate_frames(header))
            identity = (str(header.SOPInstanceUID), *frames[0])
        except Exception:  # pydicom raises arbitrary exception types on invalid fields
            invalid_files.append(_inspect_invalid_file(path))
            continue
        if identity not in instances or getsize(path) > getsize(instances[identity][0]):  # a copy can be truncated
            instances[identity] = path, frames
    stacks = defaultdict(list)
    for path, frames in instances.values():
        for stack, offset in frames:
            stacks[stack].append((offset, path))
    intact_uids = {uid for uid, _, _ in instances}
    return stacks, [file for file in invalid_files if file and file.instance_uid not in intact_uids]


def _inspect_invalid_file(path: str) -> _InvalidFile | None:
    """Distinguish a damaged MR image from an image without geometry. Return None for other objects, such as reports."""
    import pydicom

    try:
        dataset = pydicom.dcmread(path, defer_size=1024, force=True)
        storage_class = str(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
        instance_uid = str(dataset.file_meta.get("MediaStorageSOPInstanceUID") or "")
        is_damaged = "PixelData" not in dataset
        # A truncated UID is a prefix of the complete one.
        if is_damaged and not any(uid.startswith(storage_class) for uid in _MR_STORAGE_CLASSES):
            return None
        return _InvalidFile(path, is_damaged, str(dataset.get("SeriesInstanceUID") or ""), instance_uid)
    except Exception:
        return _InvalidFile(path, is_damaged=True)


def _remove_duplicate_slices(slices: list[tuple[float, str]]) -> list[tuple[float, str]]:
    """Keep one of the sorted `slices` per position, if all files at each position have equal pixel data."""
    import pydicom

    unique_slices = slices[:1]
    for (previous_offset, previous_path), (offset, path) in itertools.pairwise(slices):
        if offset - previous_offset >= _MIN_SPACING_MM:
            unique_slices.append((offset, path))
            continue
        try:
            if path == previous_path or (
                pydicom.dcmread(path, force=True).PixelData != pydicom.dcmread(previous_path, force=True).PixelData
            ):
                return slices
        except Exception:
            return slices
    return unique_slices


def read_header(path: str) -> Any:
    """Read the DICOM dataset at `path` without its pixel data."""
    import pydicom

    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def _iterate_frames(header: Any) -> Iterator[tuple[_StackKey, float]]:
    """Yield the stack key of each frame in `header`, and its offset along the slice normal in mm."""
    for frame in header.get("PerFrameFunctionalGroupsSequence") or [None]:
        a, b, c, d, e, f = map(
            float, _get_tag_value(header, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
        )
        normal = (b * f - c * e, c * d - a * f, a * e - b * d)
        position = _get_tag_value(header, frame, "PlanePositionSequence", "ImagePositionPatient")
        echo_time = parse_number(_get_tag_value(header, frame, "MREchoSequence", "EffectiveEchoTime", "EchoTime"))
        image_types = parse_keywords(
            _get_tag_value(header, frame, "MRImageFrameTypeSequence", "ComplexImageComponent", "ImageType")
        )
        axis = max(range(3), key=lambda index: abs(normal[index]))
        stack = _StackKey(
            str(header.SeriesInstanceUID), round(echo_time, 1), axis, not image_types & NON_MAGNITUDE_TYPES
        )
        yield stack, sum(float(coordinate) * component for coordinate, component in zip(position, normal, strict=True))


def _build_series(
    stack: _StackKey, slices: list[tuple[float, str]], damaged_paths: list[str], root: Path
) -> DicomSeries:
    files = tuple(dict.fromkeys(path for _, path in slices))
    header = read_header(files[0])
    frame = (header.get("PerFrameFunctionalGroupsSequence") or [None])[0]
    redactor = PatientRedactor(
        *(str(header.get(name) or "") for name in ("PatientID", "PatientName", "PatientBirthDate"))
    )
    description = str(header.get("SeriesDescription") or header.get("ProtocolName") or "")
    keywords = set().union(
        *(parse_keywords(header.get(name)) for name in ("ImageType", "ScanningSequence", "BodyPartExamined"))
    )
    is_administered = _get_tag_value(header, frame, "ContrastBolusUsageSequence", "ContrastBolusAgentAdministered")
    timing_group = "MRTimingAndRelatedParametersSequence"
    sequence = SequenceParameters(
        description,
        parse_number(_get_tag_value(header, frame, timing_group, "RepetitionTime")),
        stack.echo_time,
        parse_number(_get_tag_value(header, frame, "MRModifierSequence", "InversionTimes", "InversionTime")),
        frozenset(keywords if stack.is_magnitude else keywords | {"PHASE"}),
        is_administered == "YES" if is_administered else parse_contrast_agent(header),
        str(header.get("Modality") or ""),
    )
    label = find_label(str(header.get("ImageComments") or ""))
    study = str(header.get("StudyInstanceUID") or stack.uid)
    offsets = [offset for offset, _ in slices]
    geometry_error = _find_geometry_error(offsets)
    if damaged_paths:
        example = Path(damaged_paths[0])
        is_safe = redactor.redact_path(Path(example.name), Path(), description).name
        geometry_error = (
            f"{len(damaged_paths)} of its files are truncated or damaged{f', such as {example.name}' * bool(is_safe)}; "
            "copy the series again"
        )
    return DicomSeries(
        path=redactor.redact_path(Path(commonpath([dirname(path) for path in files])), root, description),
        key=compute_digest(stack),
        files=files,
        subject=redactor.make_pseudonym(study),
        study=study,
        number=str(header.get("SeriesNumber") or ""),
        sequence=sequence,
        slice_count=len(slices),
        span_mm=offsets[-1] - offsets[0],
        label=label or (UNKNOWN_LABEL if header.get("SyntheticData") == "YES" else ""),
        geometry_error=geometry_error,
        description=redactor.redact_text(description),
        has_damaged_files=bool(damaged_paths),
    )


def _find_geometry_error(offsets: list[float]) -> str:
    """Return the reason why the sorted slice `offsets` are not a regular grid, or an empty string."""
    spacings = np.diff(offsets)
    if not len(spacings):
        return "expected a volume, got a single slice"
    if spacings.min() < _MIN_SPACING_MM:
        return "several images at one position, as in a diffusion or dynamic series; expected one"
    median_spacing = float(np.percentile(spacings, 50, method="lower"))
    if np.abs(spacings - median_spacing).max() > _SPACING_TOLERANCE * median_spacing:
        outlier_spacing = spacings[np.abs(spacings - median_spacing).argmax()]
        return (
            f"gap of {outlier_spacing:.3g} mm between slices, expected {median_spacing:.3g} mm; copy the series again"
        )
    return ""


def _get_tag_value(header: Any, frame: Any, group: str, name: str, classic_name: str = "") -> Any:
    """Look up `name` in the functional `group` of `frame`, then in the shared groups, then at the top level."""
    if frame is not None:
        for groups in (frame, *(header.get("SharedFunctionalGroupsSequence") or ())):
            if (items := groups.get(group)) and (value := items[0].get(name)) is not None:
                return value
    return header.get(classic_name or name)
