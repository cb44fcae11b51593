"""NRRD and MetaImage input and output, and conversion to SimpleITK images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import from_matvec

from recontrast.errors import RecontrastError, translate_memory_errors
from recontrast.io.header_label import find_label
from recontrast.io.inputs import list_source_files
from recontrast.utils import optional
from recontrast.volume import Volume, check_voxel_count, get_spatial_shape

ITK_EXTENSIONS = (".nrrd", ".nhdr", ".mha", ".mhd")
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
"""Converts RAS+ coordinates to the LPS+ coordinates of ITK and DICOM. It is its own inverse."""

_LABEL_KEY = "recontrast"
_MAX_DEFLATE_RATIO = 1032


def to_itk(volume: Volume) -> Any:
    """Convert `volume` to a SimpleITK image."""
    import SimpleITK as sitk

    affine = RAS_TO_LPS @ volume.affine
    image = sitk.GetImageFromArray(volume.data.T)
    image.SetSpacing(volume.spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / volume.spacing).ravel().tolist())
    return image


def read_itk(path: Path) -> Volume:
    """Read the NRRD or MetaImage file at `path`."""
    reader = _open_reader(path)
    import SimpleITK as sitk

    channels = [component_count] if (component_count := reader.GetNumberOfComponents()) > 1 else []
    check_voxel_count(get_spatial_shape((*reader.GetSize(), *channels), str(path)), str(path))
    byte_count = math.prod(reader.GetSize()) * sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    if byte_count > _MAX_DEFLATE_RATIO * sum(file.stat().st_size for file in list_source_files(path)):
        raise RecontrastError(f"{path}: truncated or damaged (its header requires {byte_count:,} bytes); copy it again")
    with _translate_read_errors(path):
        image = reader.Execute()
    directions = np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:3, :3]
    affine = RAS_TO_LPS @ from_matvec(directions * image.GetSpacing()[:3], image.GetOrigin()[:3])
    return Volume(sitk.GetArrayFromImage(image).T, affine, str(path), read_itk_label(path))


def read_itk_label(path: Path) -> str:
    """Read the synthetic label from the header of `path`, or return an empty string."""
    reader = _open_reader(path)
    return find_label(reader.GetMetaData(_LABEL_KEY)) if reader.HasMetaDataKey(_LABEL_KEY) else ""


def write_itk(volume: Volume, path: Path) -> None:
    """Write `volume` and its label to `path` as compressed NRRD or MHA."""
    optional.require_extra("clinical", "writing NRRD or MHA")
    import SimpleITK as sitk

    image = to_itk(volume)
    if volume.label:
        image.SetMetaData(_LABEL_KEY, volume.label)
    try:
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error


def _open_reader(path: Path) -> Any:
    optional.require_extra("clinical", f"{path}: reading NRRD or MHA")
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO("NrrdImageIO" if path.suffix.lower() in ITK_EXTENSIONS[:2] else "MetaImageIO")
    with _translate_read_errors(path):
        reader.ReadImageInformation()
    return reader


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert ITK's `RuntimeError` from reading `path` to `OutOfMemoryError` or `RecontrastError`."""
    try:
        with translate_memory_errors("close other programs, or crop the scan"):
            yield
    except RuntimeError as error:
        raise RecontrastError(f"{path}: truncated or damaged; copy the file again") from error
