"""Voxel samples of held-out predictions and their ground truth, to which a calibration is fitted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.evaluation.held_out import list_held_out_directions
from recontrast.evaluation.score import NORMALIZATION_PERCENTILE
from recontrast.evaluation.score_table import ScoreDirection
from recontrast.metrics.image import compute_psnr
from recontrast.models.calibration import Variables, VariableSampler
from recontrast.models.model import Model
from recontrast.preprocessing.exam import Exam
from recontrast.preprocessing.network_input import NetworkInput, build_network_input
from recontrast.transforms.resample import resample_brain_to_reference
from recontrast.volume import FloatArray, Volume

Hemisphere = Literal["left", "right"]

_CONTEXT_VOXELS = 8
_BRIGHT_PERCENTILE = 97


@dataclass(frozen=True)
class VoxelSamples:
    """Random voxels of one exam in one direction, on the grid of the target scan.

    Attributes:
        variables: The variables of the correction, at the nearest voxel of the network's grid.
        reference: The acquired intensities, with a mean of 1.
        prediction: The uncalibrated synthetic intensities, with a mean of 1.
        uncertainty: The expected absolute errors of `prediction`, if the model has an uncertainty head.
        intensity_max: The peak value of the `brain` protocol, in the units of `reference`.
    """

    variables: Variables
    reference: FloatArray
    prediction: FloatArray
    uncertainty: FloatArray | None
    intensity_max: float

    def compute_psnr(self, correction: FloatArray | float = 0) -> float:
        """Return the brain PSNR after adding `correction` to the prediction."""
        prediction, _ = self._apply_correction(correction)
        error = np.minimum(prediction, self.intensity_max) - np.minimum(self.reference, self.intensity_max)
        return compute_psnr(float(np.sqrt(np.mean(error**2))) / self.intensity_max)

    def compute_bright_contrast(self, correction: FloatArray | float = 0) -> float:
        """Return the corrected prediction's mean in the brightest voxels of `reference`, minus its brain mean."""
        prediction, _ = self._apply_correction(correction)
        return float(prediction[self.reference >= np.percentile(self.reference, _BRIGHT_PERCENTILE)].mean()) - 1

    def compute_error_ratios(self, correction: FloatArray | float = 0) -> FloatArray:
        """Return the absolute errors after adding `correction` to the prediction, divided by the expected errors."""
        assert self.uncertainty is not None
        prediction, gain = self._apply_correction(correction)
        return np.abs(prediction - self.reference) / (gain * self.uncertainty)

    def _apply_correction(self, correction: FloatArray | float) -> tuple[FloatArray, float]:
        """Return the corrected prediction, rescaled to a mean of 1, and the gain of that rescaling."""
        prediction = np.maximum(self.prediction + correction, 0)
        gain = 1 / float(prediction.mean())
        return gain * prediction, gain


def sample_exam(
    model: Model, exam: Exam, routes: str, voxel_count: int, hemisphere: Hemisphere
) -> Iterator[tuple[ScoreDirection, VoxelSamples]]:
    """Predict the held-out scans of `exam` in the directions that `routes` selects, and sample `voxel_count` voxels.

    Only `hemisphere` is predicted, which nearly halves the time. The correction is left-right symmetric.
    """
    references = {contrast: exam.apply_brain_mask(scan).to_canonical() for contrast, scan in exam.scans.items()}
    for sources, targets in list_held_out_directions(model, exam.scans, exam.scans, routes).items():
        sources = tuple(contrast for contrast in Contrast if contrast in sources)
        source_exam = exam.select_contrasts(sources)
        network_input = build_network_input(source_exam, model.card.stride)
        network_input = _crop_hemisphere(network_input, hemisphere, model.card.stride)
        output = model.run_network(network_input, uncertainty=model.card.architecture.heads)
        for target in targets:
            voxels, indices = _select_voxels(source_exam, network_input, references[target], voxel_count, hemisphere)
            if len(voxels):
                target_output = output[target.channel :: len(Contrast)]
                samples = _build_samples(network_input, sources, target_output, references[target], voxels, indices)
                yield ScoreDirection(sources, target), samples


def _crop_hemisphere(network_input: NetworkInput, hemisphere: Hemisphere, stride: int) -> NetworkInput:
    """Crop `network_input` to `hemisphere` and `_CONTEXT_VOXELS` beyond the midline, at a multiple of `stride`."""
    midline = -float(network_input.origin[0])
    start = 0
    stop = None
    if hemisphere == "left":
        stop = stride * math.ceil((midline + _CONTEXT_VOXELS) / stride)
    else:
        start = max(stride * math.floor((midline - _CONTEXT_VOXELS) / stride), 0)
    offset = np.array([start, 0, 0], np.float32)
    return replace(
        network_input,
        images=network_input.images[:, start:stop],
        origin=network_input.origin + offset,
        affine=network_input.affine @ from_matvec(np.eye(3), offset),
    )


def _select_voxels(
    exam: Exam, network_input: NetworkInput, reference: Volume, voxel_count: int, hemisphere: Hemisphere
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Select about `voxel_count` brain voxels of `reference` in `hemisphere` that all scans of `exam` cover.

    Returns:
        Their (N, 3) coordinates in `reference`, and the flat indices of the nearest voxels of `network_input`.
    """
    candidates = np.flatnonzero(reference.data > 0)
    selected = np.random.default_rng(0).choice(candidates, min(2 * voxel_count, len(candidates)), replace=False)
    voxels = np.column_stack(np.unravel_index(np.sort(selected), reference.shape))
    grid_voxels = np.rint(apply_affine(np.linalg.inv(network_input.affine) @ reference.affine, voxels)).astype(int)
    indices = np.ravel_multi_index(tuple(grid_voxels.T), network_input.images.shape[1:], mode="clip")
    inputs = network_input.images.reshape(len(Contrast), -1)[:, indices]
    is_valid = inputs.any(axis=0) & inputs[[contrast.channel for contrast in exam.partial_coverage]].all(axis=0)
    is_valid &= (grid_voxels[:, 0] + network_input.origin[0] < 0) == (hemisphere == "left")
    return voxels[is_valid], indices[is_valid]


def _build_samples(
    network_input: NetworkInput,
    sources: Sequence[Contrast],
    output: FloatArray,
    reference: Volume,
    voxels: NDArray[np.intp],
    indices: NDArray[np.intp],
) -> VoxelSamples:
    """Sample `reference` and `output`, the network's image and optional uncertainty map, at the selected voxels.

    The image is resampled as in `validate`, so that the fit includes the blur of that resampling.
    """
    sampler = VariableSampler(network_input, output[0], sources)
    variables = sampler.sample_variables(indices)
    corner = voxels.min(axis=0)
    grid = reference.crop(tuple(map(slice, corner, voxels.max(axis=0) + 1)))
    [restored] = network_input.restore_outputs(output[:1])
    predicted = resample_brain_to_reference(restored, grid).data[*(voxels - corner).T]
    expected = reference.data[*voxels.T]
    expected = expected / expected.mean()
    return VoxelSamples(
        variables=variables,
        reference=expected,
        prediction=predicted / predicted.mean(),
        uncertainty=output[1].take(indices) / sampler.brain_mean if len(output) > 1 else None,
        intensity_max=float(np.percentile(expected, NORMALIZATION_PERCENTILE)),
    )
