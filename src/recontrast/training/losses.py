"""The loss functions. Unless stated otherwise, `prediction`, `reference` and `mask` have shape (N, X, Y, Z)."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from lightning_fabric import Fabric
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from recontrast.contrast import Contrast
from recontrast.metrics.image import SSIM_C1, SSIM_C2, make_gaussian_matrix
from recontrast.training.data.batch import Batch
from recontrast.training.data.cache import CORE, ENHANCING, UNDIVIDED, UNKNOWN, WHOLE
from recontrast.training.data.transfer import to_tensor
from recontrast.training.networks.base import GeneratorOutputs
from recontrast.training.networks.vgg import Vgg16
from recontrast.training.recipe import Recipe

_SSIM_STRIDE = 2  # the SSIM map is smooth, so it is evaluated at every second voxel of each axis

# Patches are divided by `intensity_max`, as in the metrics, but by at most this multiple of the mean brain intensity.
# Otherwise the scans with the brightest vessels and fluid, which are the most informative, would have the least weight.
_MAX_INTENSITY_SCALE = 2.8


def l1_loss(prediction: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Return the mean absolute error within `mask`."""
    return _compute_masked_mean((prediction - reference).abs(), mask)


def mse_loss(prediction: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Return the mean squared error within `mask`. Unlike L1, its minimiser retains faint, uncertain enhancement."""
    return _compute_masked_mean((prediction - reference).square(), mask)


def region_mse_loss(prediction: Tensor, reference: Tensor, mask: Tensor, region: Tensor) -> Tensor:
    """Return the contribution of the voxels in `region` to `mse_loss`."""
    return _compute_masked_mean((prediction - reference).square() * region, mask)


def segmentation_loss(logits: Tensor, region_masks: Tensor, labelled_mask: Tensor) -> Tensor:
    """Return the binary cross-entropy of `logits` (N, R, ...) within `labelled_mask`.

    `region_masks` and `labelled_mask`, both (N, R, X, Y, Z), are average-pooled to the resolution of `logits`.
    """
    kernel_size = region_masks.shape[-1] // logits.shape[-1]
    region_fractions = functional.avg_pool3d(region_masks, kernel_size)
    weights = functional.avg_pool3d(labelled_mask, kernel_size)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits.float(), region_fractions, reduction="none")
    return _compute_masked_mean(cross_entropy, weights)


def uncertainty_loss(log_error: Tensor, absolute_error: Tensor, mask: Tensor) -> Tensor:
    """Return the Laplace negative log-likelihood, minimal where exp(`log_error`) is the expected `absolute_error`.

    `log_error` has half the resolution of `absolute_error` and `mask`.
    """
    pooled_error = functional.avg_pool3d((absolute_error * mask)[:, None], 2)[:, 0]
    weights = functional.avg_pool3d(mask[:, None], 2)[:, 0]
    log_error = log_error.float()
    return _compute_masked_mean(log_error + pooled_error / weights.clamp(min=1e-6) * log_error.neg().exp(), weights)


def gradient_loss(prediction: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of ||∂prediction| − |∂reference|| over voxel pairs within `mask`, summed over the axes."""
    axis_losses = []
    for axis in (1, 2, 3):
        length = mask.shape[axis] - 1
        pair_mask = mask.narrow(axis, 0, length) * mask.narrow(axis, 1, length)
        axis_losses.append(l1_loss(prediction.diff(dim=axis).abs(), reference.diff(dim=axis).abs(), pair_mask))
    return torch.stack(axis_losses).sum()


def perceptual_loss(
    prediction: Tensor,
    reference: Tensor,
    mask: Tensor,
    network: Callable[[Tensor], list[Tensor]],
    slice_indices: NDArray[np.int64],
) -> Tensor:
    """Return the L1 distance between the features of a 2D `network` on selected slices, averaged over its layers.

    `slice_indices` (3, S, 2) holds the patch index and the slice index of S slices along each axis.
    """

    axis_indices = to_tensor(slice_indices, mask.device, np.int64)

    def extract_features(patches: Tensor) -> list[Tensor]:
        slices = [(patches * mask).movedim(axis, 1)[*indices.T] for axis, indices in enumerate(axis_indices, start=1)]
        return network(torch.cat(slices))

    layers = zip(extract_features(prediction), extract_features(reference), strict=True)
    return torch.stack([functional.l1_loss(actual.float(), expected.float()) for actual, expected in layers]).mean()


def adversarial_loss(logits: Tensor, *, acquired: bool) -> Tensor:
    """Return the binary cross-entropy of a discriminator's `logits` against the label `acquired`, per patch."""
    return functional.softplus(-logits.float() if acquired else logits.float()).flatten(1).mean(dim=1)


def ssim_loss(prediction: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Return −log of the mean SSIM within `mask`, in float32 because the variances are prone to cancellation."""
    with torch.autocast(prediction.device.type, enabled=False):
        x = prediction.float()
        y = reference.float()
        mean_x = _apply_ssim_window(x)
        mean_y = _apply_ssim_window(y)
        mean_product = mean_x * mean_y
        mean_squares = mean_x.square() + mean_y.square()
        luminance = (2 * mean_product + SSIM_C1) / (mean_squares + SSIM_C1)
        structure_numerator = 2 * (_apply_ssim_window(x * y) - mean_product) + SSIM_C2
        structure = structure_numerator / (_apply_ssim_window(x.square() + y.square()) - mean_squares + SSIM_C2)
        strided_mask = mask[:, ::_SSIM_STRIDE, ::_SSIM_STRIDE, ::_SSIM_STRIDE]
        ssim = 1 - _compute_masked_mean(1 - luminance * structure, strided_mask)
        return -ssim.clamp(min=1e-4).log()


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _apply_ssim_window(patches: Tensor) -> Tensor:
    x, y, z = (_make_window_matrix(size, patches.device) for size in patches.shape[1:])
    return y @ ((x @ patches.flatten(2)).unflatten(2, patches.shape[2:]) @ z.T)


@cache
def _make_window_matrix(size: int, device: torch.device) -> Tensor:
    return torch.tensor(make_gaussian_matrix(size)[::_SSIM_STRIDE].copy(), device=device)


class LossInputs(NamedTuple):
    """The first three arguments of the reference-based losses, with one row per target contrast in a batch."""

    prediction: Tensor
    reference: Tensor
    mask: Tensor


def prepare_loss_inputs(prediction: Tensor, batch: Batch) -> LossInputs:
    """Select and scale the target channels of `prediction` (B, 4, X, Y, Z) and of `batch`.

    The reference is clipped at `intensity_max`, as in the metrics. The mask is the intersection of the brain masks of
    the reference and of all sources.
    """
    indices = batch.target_indices
    is_unused = batch.generator_inputs.source_mask == 0
    source_coverage = ((batch.images > 0) | is_unused[:, :, None, None, None]).all(dim=1)
    intensity_max = batch.intensity_max[indices][:, None, None, None]
    reference = torch.minimum(batch.images[indices], intensity_max)
    scale = intensity_max.clamp(max=_MAX_INTENSITY_SCALE)
    mask = (reference > 0) & source_coverage[indices[0]]
    return LossInputs(prediction[indices] / scale, reference / scale, mask.float())


class PairedLosses:
    """Computes the reference-based losses by their recipe keys."""

    def __init__(self, fabric: Fabric, recipe: Recipe, vgg: Vgg16 | None) -> None:
        self._fabric = fabric
        self._recipe = recipe
        self._vgg = vgg.to(fabric.device) if vgg else None

    def __call__(
        self, outputs: GeneratorOutputs, batch: Batch, names: Collection[str], rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Return the unweighted losses in `names` for `outputs`, except the adversarial and cycle losses."""
        inputs = prepare_loss_inputs(outputs.images, batch)
        image_range = self._recipe.image_range
        patch_indices, channels = batch.target_indices
        regions = batch.regions[patch_indices]
        is_t1c = (channels == Contrast.T1C.channel)[:, None, None, None]
        loss_functions: dict[str, Callable[[], Tensor]] = {
            "voxel": lambda: image_range * l1_loss(*inputs),
            "squared": lambda: image_range**2 * mse_loss(*inputs),
            "gradient": lambda: image_range * gradient_loss(*inputs),
            "perceptual": lambda: self._compute_perceptual_loss(inputs, rng),
            "structural": lambda: ssim_loss(*inputs),
            "lesion": lambda: image_range**2 * region_mse_loss(*inputs, ~is_t1c & (regions >= WHOLE)),
            "enhancement": lambda: image_range**2 * region_mse_loss(*inputs, is_t1c & (regions == ENHANCING)),
            "segmentation": lambda: _compute_segmentation_loss(outputs, batch),
            "uncertainty": lambda: _compute_uncertainty_loss(outputs, batch, inputs.mask),
        }
        return {name: compute_loss() for name, compute_loss in loss_functions.items() if name in names}

    def _compute_perceptual_loss(self, inputs: LossInputs, rng: np.random.Generator) -> Tensor:
        assert self._vgg
        slice_indices = rng.integers(inputs.reference.shape[:2], size=(3, self._recipe.perceptual_slices, 2))
        with self._fabric.autocast():
            return perceptual_loss(*inputs, self._vgg, slice_indices)


def _compute_segmentation_loss(outputs: GeneratorOutputs, batch: Batch) -> Tensor:
    assert outputs.tumour_logits is not None
    region_masks = torch.stack([batch.regions >= region for region in (WHOLE, CORE, ENHANCING)], dim=1)
    has_label = (batch.regions != UNKNOWN) & (batch.images.amax(dim=1) > 0)
    has_subregion = has_label & (batch.regions != UNDIVIDED)
    labelled_mask = torch.stack([has_label, has_subregion, has_subregion], dim=1)
    return segmentation_loss(outputs.tumour_logits, region_masks.float(), labelled_mask.float())


def _compute_uncertainty_loss(outputs: GeneratorOutputs, batch: Batch, mask: Tensor) -> Tensor:
    assert outputs.log_error is not None
    target_indices = batch.target_indices
    absolute_error = (outputs.images.detach()[target_indices] - batch.images[target_indices]).abs()
    return uncertainty_loss(outputs.log_error[target_indices], absolute_error, mask)
