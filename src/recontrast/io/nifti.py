"""Conversion between NIfTI header geometry and affines.

The sform takes precedence over the qform. Other programs differ, so both are preserved and written back: an
output then overlays its source in any viewer.
"""

from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from recontrast.volume import Volume

_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns; anything else is taken as mm
_MAX_FORM_DISTANCE_MM = 0.5
_NO_ORIENTATION_NOTE = "its header has no orientation; the axes were taken to run left, anterior and superior"


def read_geometry(image: Any) -> tuple[NDArray[np.float64], dict[str, Any], tuple[str, ...]]:
    """Return the affine of the nibabel `image` in mm, its geometry header fields, and any warnings."""
    header = image.header
    if not isinstance(header, nib.Nifti1Header):
        is_default_affine = isinstance(header, nib.AnalyzeHeader) and np.allclose(
            image.affine, header.get_best_affine()
        )
        return image.affine, {}, (_NO_ORIENTATION_NOTE,) if is_default_affine else ()
    affine = _scale_to_mm(header.get_best_affine(), header)
    notes: tuple[str, ...] = ()
    if not header["sform_code"] and not header["qform_code"]:
        notes = (_NO_ORIENTATION_NOTE,)
    elif header["sform_code"] and header["qform_code"]:
        corners = np.diag([*image.shape[:3], 1]) + np.outer([0, 0, 0, 1], [1, 1, 1, 0])
        distance_mm = np.linalg.norm((affine - _scale_to_mm(header.get_qform(), header)) @ corners, axis=0).max()
        if distance_mm > _MAX_FORM_DISTANCE_MM:
            notes = (f"its sform and qform are {distance_mm:.1f} mm apart; the sform was used",)
    return affine, {name: header[name].copy() for name in _GEOMETRY_FIELDS}, notes


def make_header(volume: Volume) -> nib.Nifti1Header:
    """Return a float32 header with the geometry of `volume` and no other metadata from its source."""
    header = nib.Nifti1Header()
    header.set_data_dtype(np.float32)
    header.set_data_shape(volume.shape)
    for name, value in volume.stored_geometry.items():
        header[name] = value
    if not volume.stored_geometry or not np.allclose(
        _scale_to_mm(header.get_best_affine(), header), volume.affine, atol=1e-3
    ):
        header.set_sform(volume.affine, "scanner")
        header.set_qform(volume.affine, "scanner")
        header.set_xyzt_units("mm")
    return header


def _scale_to_mm(affine: NDArray[np.float64], header: nib.Nifti1Header) -> NDArray[np.float64]:
    scale = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    return np.diag([scale, scale, scale, 1.0]) @ affine
