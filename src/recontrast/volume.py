"""A 3D array with a voxel-to-world affine."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from nibabel import affines, orientations
from numpy.typing import NDArray

from recontrast.errors import RecontrastError

FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
BoundingBox = tuple[slice, ...]

GRID_TOLERANCE_MM = 0.05
MAX_VOXELS = 2**28


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D scan.

    Attributes:
        data: The voxels, of shape (X, Y, Z). Any real array is accepted and stored as float32.
        affine: The 4×4 matrix from voxel indices to RAS+ millimetres, as in nibabel.
        name: The name used in messages; the path, if it was read from a file.
        label: The header text that identifies this volume as synthetic. Empty for an acquired scan.
        notes: Warnings about the source file.
        stored_geometry: The source file's NIfTI geometry fields, which are copied to outputs on the same grid.
        dicom_file: One source DICOM file. Outputs on the same grid are written into its study.
    """

    data: FloatArray = field(repr=False)
    affine: NDArray[np.float64] = field(repr=False)
    name: str = "the volume"
    label: str = ""
    notes: tuple[str, ...] = ()
    stored_geometry: Mapping[str, Any] = field(default_factory=dict, repr=False)
    dicom_file: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        data = np.asarray(self.data)
        affine = np.asarray(self.affine, np.float64)
        shape = get_spatial_shape(data.shape, self.name)
        if data.dtype.kind not in "biuf":
            raise RecontrastError(f"{self.name}: voxels are {data.dtype}, not real numbers; use a magnitude image")
        if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise RecontrastError(f"{self.name}: the affine is not an invertible 4×4 matrix; repair the header")
        object.__setattr__(self, "data", data.reshape(shape).astype(np.float32, copy=False))
        object.__setattr__(self, "affine", affine)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def spacing(self) -> NDArray[np.float64]:
        """The voxel size per axis, in mm."""
        return np.asarray(affines.voxel_sizes(self.affine))

    def get_corners(self) -> NDArray[np.float64]:
        """Return the world coordinates of the eight outer corners of the field of view."""
        corner_indices = itertools.product(*((-0.5, size - 0.5) for size in self.shape))
        return affines.apply_affine(self.affine, list(corner_indices))

    def with_data(self, data: NDArray[Any]) -> "Volume":
        """Return a volume with the voxels `data` and this volume's grid and metadata."""
        return replace(self, data=data)

    def apply_transform(self, transform: NDArray[np.float64]) -> "Volume":
        """Apply the 4×4 world-space `transform` to the affine, without resampling."""
        return replace(self, affine=transform @ self.affine)

    def get_bounding_box(self, other: "Volume") -> BoundingBox:
        """Return the index ranges of this volume that the field of view of `other` spans."""
        corners = affines.apply_affine(np.linalg.inv(self.affine), other.get_corners())
        starts = np.clip(np.rint(corners.min(axis=0) + 0.5), 0, self.shape)
        stops = np.clip(np.rint(corners.max(axis=0) + 0.5), 0, self.shape)
        return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))

    def crop(self, box: BoundingBox) -> "Volume":
        """Return a view of the voxels in `box`, with their world coordinates unchanged."""
        shift = affines.from_matvec(np.eye(3), [axis_slice.start for axis_slice in box])
        return replace(self, data=self.data[box], affine=self.affine @ shift, stored_geometry={})

    def to_canonical(self) -> "Volume":
        """Return a view with the axes flipped and permuted to the closest RAS+ orientation."""
        return self._apply_orientation(orientations.io_orientation(self.affine))

    def _apply_orientation(self, orientation: NDArray[np.float64]) -> "Volume":
        affine = self.affine @ orientations.inv_ornt_aff(orientation, self.shape)
        data = orientations.apply_orientation(self.data, orientation)
        return replace(self, data=data, affine=affine, stored_geometry={})

    def has_same_grid(self, other: "Volume") -> bool:
        """Return whether `other` has the same shape and the same corners, within `GRID_TOLERANCE_MM`."""
        return self.shape == other.shape and bool(
            np.abs(self.get_corners() - other.get_corners()).max() <= GRID_TOLERANCE_MM
        )

    def reorient_like(self, other: "Volume") -> "Volume":
        """Return a view in the orientation of `other`. The grids must differ in orientation only."""
        reoriented = self._apply_orientation(orientations.io_orientation(np.linalg.inv(other.affine) @ self.affine))
        if not reoriented.has_same_grid(other):
            raise RecontrastError(f"{self.name}: it is not on the grid of {other.name}; resample it to that grid")
        return reoriented

    def compute_fingerprint(self) -> str:
        """Return a hash of the positive voxels that is invariant to renaming, reorienting and padding."""
        data = self.to_canonical().data
        return hashlib.sha256(data[data > 0].astype("<f4").tobytes()).hexdigest()[:16]


def get_spatial_shape(shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    """Return `shape` without trailing singleton axes. Raise `RecontrastError` for `name` unless the result is 3D."""
    shape_text = "×".join(map(str, shape))
    if len(shape) < 3 or min(shape) < 1 or min(shape[:3]) < 2:
        raise RecontrastError(
            f"{name}: its shape is {shape_text}, but a 3D volume is needed, with at least 2 voxels per axis"
        )
    if max(shape[3:], default=1) > 1:
        raise RecontrastError(f"{name}: it is {len(shape)}D ({shape_text}); expected one 3D volume. Split the file")
    return tuple(int(size) for size in shape[:3])


def check_voxel_count(shape: tuple[int, ...], name: str) -> None:
    """Raise `RecontrastError` if the header `shape` of the file `name` exceeds `MAX_VOXELS`. Call before reading."""
    if math.prod(shape) > MAX_VOXELS:
        raise RecontrastError(
            f"{name}: the header declares a shape of {'×'.join(map(str, shape))}, above the limit of {MAX_VOXELS:,} "
            "voxels; the file is damaged or must be cropped"
        )


def compute_bounding_box(mask: BoolArray, margin: int = 0) -> BoundingBox:
    """Return the bounding box of the non-empty `mask`, expanded by `margin` voxels and clipped to the array."""
    plane = np.asarray(mask.any(axis=2))
    projections = (plane.any(axis=1), plane.any(axis=0), mask.any(axis=(0, 1)))
    return tuple(
        slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, size))
        for indices, size in zip(map(np.flatnonzero, projections), mask.shape, strict=True)
    )


def estimate_background(data: FloatArray) -> np.float32:
    """Return the mode of the boundary voxels of `data` if it exceeds 20% of them, otherwise min(median, 0)."""
    boundary = np.concatenate([np.moveaxis(data, axis, 0)[end].ravel() for axis in range(3) for end in (0, -1)])
    boundary = np.nan_to_num(boundary, nan=0, posinf=0, neginf=0)
    values, counts = np.unique(boundary, return_counts=True)
    is_constant = counts.max() > 0.2 * boundary.size
    return np.float32(values[counts.argmax()] if is_constant else min(np.median(boundary), 0))
