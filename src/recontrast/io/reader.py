"""Loading of volumes from all supported formats."""

import math
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener

from recontrast.errors import RecontrastError, summarize_error
from recontrast.io import itk
from recontrast.io.dicom.convert import convert_to_nifti
from recontrast.io.dicom.index import DicomSeries
from recontrast.io.header_label import find_label
from recontrast.io.location import Location, Locator, VolumeChannel
from recontrast.io.nifti import read_geometry
from recontrast.typing import PathLike
from recontrast.volume import Volume, check_voxel_count, get_spatial_shape

VolumeSource = Volume | Location | PathLike

_SUPPORTED_FORMATS = "expected NIfTI (.nii, .nii.gz, .hdr/.img), MGZ, NRRD, MHA or DICOM"
_MAX_UNVERIFIED_COMPRESSION_RATIO = 20


def load(source: VolumeSource) -> Volume:
    """Load a 3D scan and apply its scaling slope and intercept. A `Volume` is returned unchanged.

    Args:
        source: A file, the directory of one DICOM series, or `FILE#N` for zero-based volume N of a 4D file.

    Raises:
        RecontrastError: The scan is missing, damaged, too large, or not 3D.
    """
    if isinstance(source, Volume):
        return source
    location = source if isinstance(source, VolumeChannel | DicomSeries) else Locator()(source)
    if isinstance(location, DicomSeries):
        with convert_to_nifti(location) as path:
            volume = _read_file(path, str(location))
        if location.slice_count not in volume.shape:
            raise RecontrastError(f"{location}: some of its {location.slice_count} slices are damaged; copy it again")
        return replace(volume, label=location.label, dicom_file=location.files[0])
    if isinstance(location, VolumeChannel):
        return _read_file(location.path, str(location), location.key)
    return _read_file(location, str(location))


def read_header_label(location: Location) -> str:
    """Read only the header label at `location`. Return an empty string on errors, which `load` reports."""
    if isinstance(location, DicomSeries):
        return location.label
    path = location.path if isinstance(location, VolumeChannel) else location
    try:
        return (
            itk.read_itk_label(path) if path.suffix.lower() in itk.ITK_EXTENSIONS else _get_image_label(nib.load(path))
        )
    except Exception:
        return ""


def _read_file(path: Path, name: str, channel: int | None = None) -> Volume:
    try:
        with path.open("rb") as stream:
            if not stream.read(1):
                raise RecontrastError(f"{name}: the file is empty; copy it again")
    except OSError as error:
        raise RecontrastError(f"{name}: {summarize_error(error)}") from error
    try:
        return (
            itk.read_itk(path)
            if path.suffix.lower() in itk.ITK_EXTENSIONS and channel is None
            else _read_nibabel(path, name, channel)
        )
    except (RecontrastError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise RecontrastError(f"{name}: one file of the .hdr/.img pair is missing") from error
    except ImageFileError as error:
        raise RecontrastError(
            f"{name}: not a readable image, or its header is damaged; {_SUPPORTED_FORMATS}"
        ) from error
    except (EOFError, OSError, zlib.error) as error:
        raise RecontrastError(f"{name}: truncated or damaged ({summarize_error(error)}); copy it again") from error
    except Exception as error:  # nibabel's parsers raise arbitrary exception types on invalid fields
        raise RecontrastError(f"{name}: its header is damaged ({summarize_error(error)})") from error


def _read_nibabel(path: Path, name: str, channel: int | None) -> Volume:
    image: Any = nib.load(path)
    if not isinstance(image, nib.AnalyzeImage | nib.MGHImage):
        raise RecontrastError(f"{name}: unsupported format {type(image).__name__}; {_SUPPORTED_FORMATS}")
    shape = get_spatial_shape(image.shape if channel is None else image.shape[:3], name)
    check_voxel_count(shape, name)
    if (channel or 0) >= (volume_count := math.prod(image.shape[3:])):
        raise RecontrastError(f"{name}: the volume index must be in [0, {volume_count - 1}], got {channel or 0}")
    proxy: Any = image.dataobj
    with ImageOpener(proxy.file_like) as stream:
        byte_count = math.prod(shape) * proxy.dtype.itemsize
        offset = proxy.offset + (channel or 0) * byte_count
        if byte_count > _MAX_UNVERIFIED_COMPRESSION_RATIO * os.path.getsize(proxy.file_like):
            stream.seek(offset + byte_count - 1)  # verifies the length before nibabel allocates `byte_count`
            if not stream.read(1):
                raise EOFError(f"its header requires {byte_count:,} bytes of voxels")
        data = np.asarray(ArrayProxy(stream.fobj, (shape, proxy.dtype, offset, proxy.slope, proxy.inter), mmap=False))
        stream.read(2**20)  # gzip verifies its checksum only at the end of the stream
    affine, stored_geometry, notes = read_geometry(image)
    return Volume(data, affine, name, _get_image_label(image), notes, stored_geometry)


def _get_image_label(image: Any) -> str:
    return find_label(image.header["descrip"].item().decode("latin-1")) if isinstance(image, nib.AnalyzeImage) else ""
