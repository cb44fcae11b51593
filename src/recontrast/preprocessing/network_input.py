"""Conversion of an exam to the network's input, and of the network's outputs back to the reference grid."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.preprocessing.exam import Exam
from recontrast.transforms.intensity import (
    INTENSITY_STATISTICS_LENGTH,
    MIN_BRAIN_INTENSITY,
    compute_intensity_statistics,
)
from recontrast.transforms.pose import MAX_BRAIN_RESIDUAL_MM, estimate_pose
from recontrast.transforms.resample import (
    MASK_THRESHOLD,
    compute_isotropic_grid,
    resample_brain,
    resample_volume,
    threshold_brain_fraction,
)
from recontrast.volume import BoolArray, FloatArray, Volume, compute_bounding_box

PREPROCESSING_VERSION: Final = 1
"""Identifies this preprocessing in model cards. A model is valid only for the version that it was trained with."""

SPACING_MM = 1.0
OUTPUT_MEAN = 1000.0

_MARGIN_VOXELS = 4
_MIN_CORRECTED_TILT_DEGREES = 15  # a smaller tilt causes less error than the resampling that would correct it


@dataclass(frozen=True)
class NetworkInput:
    """Scans on a common 1 mm RAS+ grid around the brain.

    Attributes:
        images: Shape (4, X, Y, Z), in the order of `Contrast`. Every channel has a mean of 1 in the brain and is 0
            outside it. A missing contrast is all 0.
        intensity_statistics: Shape (4, 16): `compute_intensity_statistics` per channel, or 0 for a missing contrast.
        origin: Shape (3,): the position of the first voxel, in mm from the brain's centroid.
        affine: The voxel-to-world matrix of the grid.
        reference: The scan that defines the output grid.
        brain: The brain mask on the reference's canonical grid, cropped.
    """

    images: FloatArray
    intensity_statistics: FloatArray
    origin: FloatArray
    affine: NDArray[np.float64]
    reference: Volume
    brain: Volume

    def drop_contrast(self, contrast: Contrast) -> "NetworkInput":
        """Return a copy in which `contrast` is missing."""
        channel_mask = (np.arange(len(Contrast)) != contrast.channel).astype(np.float32)
        return replace(
            self,
            images=self.images * channel_mask[:, None, None, None],
            intensity_statistics=self.intensity_statistics * channel_mask[:, None],
        )

    def flip_and_shift(self, flip: bool, shift: tuple[int, int, int]) -> "NetworkInput":
        """Mirror the images left-right if `flip`, then roll them by `shift` voxels, which must fit the zero margin."""
        images = self.images
        origin = self.origin.copy()
        if flip:
            images = images[:, ::-1]
            origin[0] = -(origin[0] + images.shape[1] - 1)
        return replace(self, images=np.roll(images, shift, (1, 2, 3)), origin=origin - np.array(shift, np.float32))

    def restore_outputs(self, images: FloatArray) -> list[Volume]:
        """Resample the network outputs `images` to the reference grid, with 0 outside the brain.

        All are scaled by one gain, which gives the first a mean of `OUTPUT_MEAN` in the brain.
        """
        input_mask = self.images.any(axis=0)
        output_mask = self.brain.data > 0
        outputs = []
        gain = 0.0
        for image in images:
            prediction = Volume(np.where(input_mask, np.maximum(image, MIN_BRAIN_INTENSITY), 0), self.affine)
            values, _ = resample_brain(prediction, self.brain.shape, self.brain.affine)
            values = np.where(output_mask, np.maximum(values, MIN_BRAIN_INTENSITY), 0)
            gain = gain or OUTPUT_MEAN * np.count_nonzero(output_mask) / float(values.sum(dtype=np.float64))
            outputs.append(self.reference.with_data(np.zeros(self.reference.shape, np.float32, order="F")))
            canonical_view = outputs[-1].to_canonical()
            canonical_view.data[canonical_view.get_bounding_box(self.brain)] = np.multiply(values, gain, out=values)
        return outputs


def build_network_input(exam: Exam, multiple: int = 1) -> NetworkInput:
    """Resample and stack the brains of `exam` on a grid whose size along every axis is divisible by `multiple`."""
    reference = exam.scans[exam.reference]
    whole_brains = [brain for contrast, brain in exam.brains.items() if contrast not in exam.partial_coverage]
    union_mask = _compute_mask_union(whole_brains, reference.to_canonical())
    field_of_view = _compute_upright_field_of_view(union_mask)
    shape, affine = compute_isotropic_grid(field_of_view, SPACING_MM, margin=_MARGIN_VOXELS, multiple=multiple)
    images = np.zeros((len(Contrast), *shape), np.float32)
    intensity_statistics = np.zeros((len(Contrast), INTENSITY_STATISTICS_LENGTH), np.float32)
    for contrast, brain in exam.brains.items():
        values, brain_fraction = resample_brain(brain, shape, affine)
        brain_mask = threshold_brain_fraction(brain_fraction)
        values = np.maximum(values[brain_mask], MIN_BRAIN_INTENSITY)
        values /= values.mean(dtype=np.float64)
        images[contrast.channel][brain_mask] = values
        intensity_statistics[contrast.channel] = compute_intensity_statistics(images[contrast.channel])
    origin = -_compute_centroid(images.max(axis=0) > 0)
    return NetworkInput(images, intensity_statistics, origin, affine, reference, union_mask)


def _compute_upright_field_of_view(brain: Volume) -> Volume:
    """Return `brain`, or, if it is tilted, an empty volume that encloses it and has the axes of the mean brain."""
    pose = estimate_pose(brain)
    if pose.degrees < _MIN_CORRECTED_TILT_DEGREES or pose.residual_mm > MAX_BRAIN_RESIDUAL_MM:
        return brain
    axes = brain.affine[:3, :3] / brain.spacing @ pose.rotation.T
    points = apply_affine(brain.affine, np.argwhere(brain.data[::2, ::2, ::2]) * 2) @ np.linalg.inv(axes).T
    margin_mm = 2 * np.linalg.norm(brain.spacing)
    lower_corner = points.min(axis=0) - margin_mm
    shape = np.ceil(points.max(axis=0) + margin_mm - lower_corner).astype(int)
    return Volume(np.broadcast_to(np.float32(0), shape), from_matvec(axes, axes @ lower_corner))


def _compute_mask_union(brains: Collection[Volume], grid: Volume) -> Volume:
    """Return the union of the foregrounds of `brains` on `grid`, cropped to its bounding box."""
    union = np.zeros(grid.shape, bool)
    for brain in brains:
        box = grid.get_bounding_box(brain)
        if union[box].size:
            brain_fraction = resample_volume(brain.with_data(brain.data > 0), union[box].shape, grid.crop(box).affine)
            union[box] |= brain_fraction >= MASK_THRESHOLD
    box = compute_bounding_box(union)
    return grid.crop(box).with_data(union[box])


def _compute_centroid(mask: BoolArray) -> FloatArray:
    projections = (mask.sum(axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1)))
    return np.array([np.average(np.arange(len(counts)), weights=counts) for counts in projections], np.float32)
