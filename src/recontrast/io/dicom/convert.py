"""Conversion of a DICOM series to NIfTI with dcm2niix."""

import json
import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from recontrast.errors import RecontrastError, summarize_error
from recontrast.io.dicom.index import DicomSeries
from recontrast.io.itk import RAS_TO_LPS

# Ignore the defaults file, write anonymised sidecars, merge 2D slices, do not reorient or compress, read a file list.
_DCM2NIIX_OPTIONS = "-g i -b y -ba y -m y -x i -z n -f scan -s y"
_EXIT_REASONS = {
    1: "a file is truncated, damaged or cannot be decoded",
    2: "it supports none of the files",
    4: "a file is corrupt",
    8: "some files could not be converted",
    10: "the volume is incomplete",
}
_GEOMETRY_TAGS = ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")
_MAX_SHEAR_MM = 0.5


@contextmanager
def convert_to_nifti(series: DicomSeries) -> Iterator[Path]:
    """Yield `series` as a temporary NIfTI file. dcm2niix's output is discarded, since paths can identify patients."""
    import dcm2niix

    if series.geometry_error:
        raise RecontrastError(f"{series}: {series.geometry_error}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths, headers = _prepare_files(series, Path(temporary_directory))
        file_list_path = Path(temporary_directory, "files.txt")
        file_list_path.write_bytes(b"".join(os.fsencode(os.path.abspath(path)) + b"\n" for path in paths))
        command = [dcm2niix.bin, *_DCM2NIIX_OPTIONS.split(), "-o", temporary_directory, file_list_path]
        if status := subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode:
            reason = _EXIT_REASONS.get(status, "it was terminated by a signal" if status < 0 else "it failed")
            syntaxes = sorted({_get_transfer_syntax(header).name for header in headers})
            raise RecontrastError(
                f"{series}: dcm2niix exited with status {status}: {reason} (transfer syntax: {', '.join(syntaxes)}); "
                "copy the series again, or export it uncompressed"
            )
        nifti_paths = sorted(Path(temporary_directory).glob("*.nii"))
        if len(nifti_paths) > 1:  # an enhanced file with several echoes, or with phase images
            nifti_paths = [path for path in nifti_paths if _matches_series(path.with_suffix(".json"), series)]
        if len(nifti_paths) != 1:
            raise RecontrastError(
                f"{series}: expected 1 volume from dcm2niix, got {len(nifti_paths)}; convert the series to NIfTI first"
            )
        _check_slice_positions(series, headers, nifti_paths[0])
        yield nifti_paths[0]


def _prepare_files(series: DicomSeries, temporary_directory: Path) -> tuple[list[Path], list[Any]]:
    """Return the paths to pass to dcm2niix, and their position tags. Deflated files are replaced by inflated copies."""
    import pydicom

    paths = []
    headers = []
    for index, path in enumerate(map(Path, series.files)):
        try:
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings can contain patient names
                header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=[*_GEOMETRY_TAGS], force=True)
                if _get_transfer_syntax(header) == pydicom.uid.DeflatedExplicitVRLittleEndian:
                    dataset = pydicom.dcmread(path)
                    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
                    path = temporary_directory / f"{index}.dcm"
                    dataset.save_as(path)
        except MemoryError:
            raise
        except Exception as error:  # pydicom raises arbitrary exception types, with messages that can contain names
            cause = summarize_error(error) if isinstance(error, OSError) and error.strerror else "it is damaged"
            raise RecontrastError(f"{series}: file {index + 1} cannot be converted: {cause}") from error
        paths.append(path)
        headers.append(header)
    return paths, headers


def _get_transfer_syntax(header: Any) -> Any:
    """Return the transfer syntax UID of `header`. A file without one has DICOM's default."""
    from pydicom.uid import ImplicitVRLittleEndian

    return header.file_meta.get("TransferSyntaxUID") or ImplicitVRLittleEndian


def _check_slice_positions(series: DicomSeries, headers: Sequence[Any], nifti_path: Path) -> None:
    """Raise `RecontrastError` unless the slice positions in `headers` lie along the third axis of `nifti_path`.

    dcm2niix stacks the slices along their normal, even if their positions are sheared.
    """
    positions = [
        item.ImagePositionPatient
        for header in headers
        for frame in header.get("PerFrameFunctionalGroupsSequence") or [{}]
        for item in frame.get("PlanePositionSequence") or [header]
        if "ImagePositionPatient" in item
    ]
    if not positions:
        return
    image: Any = nib.load(nifti_path)
    slice_axis = (RAS_TO_LPS @ image.affine)[:3, 2]
    offsets = np.array(positions, float) - np.array(positions[0], float)
    shear_mm = np.linalg.norm(np.cross(offsets, slice_axis), axis=1).max() / np.linalg.norm(slice_axis)
    if shear_mm > _MAX_SHEAR_MM:
        raise RecontrastError(
            f"{series}: the stack is sheared: its slices are displaced in-plane by up to {shear_mm:.1f} mm, expected "
            f"at most {_MAX_SHEAR_MM} mm; resample it to an orthogonal grid"
        )


def _matches_series(sidecar_path: Path, series: DicomSeries) -> bool:
    """Return whether `sidecar_path` describes a magnitude image with the echo time of `series`."""
    if not sidecar_path.exists():
        return False
    echo_time = 1000 * json.loads(sidecar_path.read_bytes().decode(errors="replace")).get("EchoTime", 0)
    return abs(echo_time - series.sequence.echo_time) < 0.1 and not sidecar_path.stem.endswith(
        ("_ph", "_real", "_imaginary")
    )
