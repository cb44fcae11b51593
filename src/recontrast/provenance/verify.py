"""Detect synthetic scans by their header label and watermark."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError, format_error
from recontrast.io.dicom import is_dicom
from recontrast.io.dicom.index import index_series
from recontrast.io.location import Location, is_volume_file, walk_files
from recontrast.io.reader import VolumeSource, load
from recontrast.provenance.watermark.detection import detect_watermark
from recontrast.typing import PathLike
from recontrast.utils.parallel import map_in_threads


@dataclass(frozen=True)
class VerificationResult:
    """The provenance evidence in one scan. Absence of both label and watermark does not prove that it was acquired.

    Attributes:
        file: The scan's name.
        label: The synthetic label in its header, or an empty string.
        mark: `decoded`; `unreadable` if the pilot is detected but the codeword is invalid; or `none`.
        z: The pilot's z-score. Values below 7.5 are not significant.
        version: The watermark's format version, if it was decoded.
        contrast: The contrast encoded in the watermark.
        model: The model id encoded in the watermark.
        error: The error message, if a file in a directory could not be read.
    """

    file: str
    label: str = ""
    mark: str = "none"
    z: float = 0
    version: int | None = None
    contrast: Contrast | None = None
    model: str | None = None
    error: str | None = None

    @property
    def synthetic(self) -> bool:
        return bool(self.label) or self.mark != "none"


def verify(scan: VolumeSource, *, key: str | None = None) -> VerificationResult:
    """Read the header label of `scan` and detect its watermark, trying `key` first and then the public key."""
    volume = load(scan)
    detection = detect_watermark(volume, key)
    if key is not None and detection.mark == "none":
        detection = detect_watermark(volume)
    return VerificationResult(volume.name, volume.label, **detection._replace(z=round(detection.z, 1))._asdict())


def verify_directory(directory: PathLike, *, key: str | None = None) -> Iterator[VerificationResult]:
    """Apply `verify` to every volume and DICOM series under `directory`, recursively."""
    root = Path(directory).expanduser()
    files = list(walk_files(root))
    scans: list[Location] = [Path(file) for file in files if is_volume_file(file)]
    if dicom_files := [file for file in files if not is_volume_file(file) and is_dicom(file)]:
        scans += index_series(dicom_files, root)
    if not scans:
        raise RecontrastError(f"{root}: no scans found; expected volume files or DICOM series")

    def verify_scan(scan: Location) -> VerificationResult:
        try:
            return verify(scan, key=key)
        except (RecontrastError, MemoryError) as error:
            return VerificationResult(str(scan), error=format_error(error))

    return map_in_threads(verify_scan, scans, 2)
