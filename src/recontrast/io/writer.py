"""Writers for NIfTI-1, NIfTI-2, .hdr/.img, MGZ, NRRD and MHA files."""

import os
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

from recontrast.errors import UsageError
from recontrast.io.atomic import Writer, write_atomically
from recontrast.io.itk import write_itk
from recontrast.io.nifti import make_header
from recontrast.typing import PathLike
from recontrast.volume import Volume


def save(volume: Volume, path: PathLike, *, overwrite: bool = False, nifti2: bool = False) -> None:
    """Write `volume` in the format of the extension of `path`: .nii, .nii.gz, .hdr, .img, .mgz, .mgh, .nrrd or .mha.

    Raises:
        RecontrastError: The file exists and `overwrite` is false, or it cannot be written.
    """
    write_atomically(make_volume_writers(volume, Path(path).expanduser(), nifti2=nifti2), overwrite=overwrite)


def make_volume_writers(
    volume: Volume, path: Path, *, nifti2: bool = False, integer_dtype: bool = False
) -> dict[Path, Writer]:
    """Map each file that stores `volume` at `path` to the function that writes it.

    Voxels are float32. With `integer_dtype`, NIfTI uses the smallest lossless 8- or 16-bit integer type, if any.
    """
    name = path.name.lower()
    if name.endswith((".mgz", ".mgh")):
        if volume.label:
            raise UsageError(f"{path}: an MGZ header cannot store the synthetic label; save it as .nii.gz")
        return {path: partial(_write_nibabel, nib.MGHImage(volume.data, volume.affine), "image")}
    if name.endswith((".nrrd", ".mha")):
        return {path: partial(write_itk, volume)}
    header = make_header(volume)
    data = volume.data
    header["descrip"] = volume.label
    for dtype in (np.uint8, np.int16, np.uint16) if integer_dtype else ():
        if np.array_equal(np.clip(np.rint(data), np.iinfo(dtype).min, np.iinfo(dtype).max), data):
            header.set_data_dtype(dtype)
            data = data.astype(dtype)
            break
    if name.endswith((".nii", ".nii.gz")):
        image_class: type[nib.Nifti1Image] = nib.Nifti2Image if nifti2 else nib.Nifti1Image
        return {path: partial(_write_nibabel, image_class(data, None, header), "image")}
    if name.endswith((".hdr", ".img")):
        pair_class: type[nib.Nifti1Pair] = nib.Nifti2Pair if nifti2 else nib.Nifti1Pair
        pair = pair_class(data, None, header)
        file_map = pair.filespec_to_file_map(path)
        return {
            Path(str(holder.filename)): partial(_write_nibabel, pair, file_type)
            for file_type, holder in file_map.items()
        }
    raise UsageError(f"{path}: unknown extension; expected .nii.gz, .nii, .hdr, .img, .mgz, .mgh, .nrrd or .mha")


def _write_nibabel(image: nib.spatialimages.SpatialImage, file_type: str, path: Path) -> None:
    """Write the `file_type` component ("image" or "header") of `image` to `path`."""
    with path.open("wb") as file, open(os.devnull, "wb") as null_stream:
        is_compressed = path.suffix.lower() in (".gz", ".mgz")
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) if is_compressed else file as stream:
            streams = {key: stream if key == file_type else null_stream for key, _ in image.files_types}
            image.to_file_map(image.make_file_map(streams))
