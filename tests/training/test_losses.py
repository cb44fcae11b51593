"""Tests of each loss against an independent implementation."""

import math

import numpy as np
import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from scipy import stats
from scipy.special import expit
from skimage.metrics import structural_similarity

from recontrast.training import losses
from recontrast.training.data.batch import Batch
from recontrast.training.losses import prepare_loss_inputs
from recontrast.training.networks.vgg import DEFAULT_WEIGHTS, load_vgg


@pytest.fixture
def patches():
    """Return a prediction, a reference and a mask, as arrays and as tensors."""
    rng = np.random.default_rng(0)
    reference = rng.random((2, 16, 16, 16), np.float32)
    arrays = reference + rng.normal(0, 0.1, reference.shape).astype(np.float32), reference, reference > 0.3
    return arrays, [torch.from_numpy(array).float() for array in arrays]


def test_l1_loss_and_mse_loss_match_numpy(patches):
    (prediction, reference, mask), tensors = patches
    assert losses.l1_loss(*tensors) == pytest.approx(np.abs(prediction - reference)[mask].mean(), rel=1e-5)
    assert losses.mse_loss(*tensors) == pytest.approx(np.square(prediction - reference)[mask].mean(), rel=1e-5)


def test_region_mse_loss_adds_weight_in_region(patches):
    (prediction, reference, mask), tensors = patches
    region = reference > 0.8
    weighted = losses.mse_loss(*tensors) + 3 * losses.region_mse_loss(*tensors, torch.from_numpy(region))
    assert weighted == pytest.approx(((1 + 3 * region) * (prediction - reference) ** 2)[mask].mean(), rel=1e-5)


def test_uncertainty_loss_matches_laplace_negative_log_likelihood(patches):
    (prediction, reference, mask), tensors = patches
    log_error = np.random.default_rng(1).normal(-2, 0.5, (2, 8, 8, 8))
    scale = np.exp(np.kron(log_error, np.ones((1, 2, 2, 2))))
    expected = -stats.laplace.logpdf(reference, prediction, scale)[mask].mean() - math.log(2)
    actual = losses.uncertainty_loss(torch.from_numpy(log_error), (tensors[0] - tensors[1]).abs(), tensors[2])
    assert actual == pytest.approx(expected, rel=1e-4)


def test_segmentation_loss_matches_cross_entropy_on_labelled_voxels():
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(2, 3, 2, 2, 2))
    region_masks = rng.random((2, 3, 8, 8, 8)) > 0.7
    labelled_mask = np.zeros((2, 3, 8, 8, 8))
    labelled_mask[0] = 1
    likelihood = expit(np.kron(logits[0], np.ones((1, 4, 4, 4))))
    actual = losses.segmentation_loss(
        *(torch.from_numpy(values).float() for values in (logits, region_masks, labelled_mask))
    )
    assert actual == pytest.approx(-stats.bernoulli.logpmf(region_masks[0], likelihood).mean(), rel=1e-5)


def test_prepare_loss_inputs_masks_voxels_outside_source_or_reference():
    images = torch.ones(4, 8, 8, 8)
    images[0, :2] = 0
    images[2, 5:] = 0
    images[3] = 0
    batch = Batch.from_samples([(images, [1, 0, 0, 0], 0, 0, [0, 0, 1, 0], np.ones(4), torch.zeros(8, 8, 8))])
    *_, mask = prepare_loss_inputs(batch.images, batch)
    assert mask.mean(dim=(0, 2, 3)).tolist() == [0, 0, 1, 1, 1, 0, 0, 0]


def test_gradient_loss_matches_numpy(patches):
    (prediction, reference, mask), tensors = patches
    prediction_values, reference_values = (np.ma.array(values, mask=~mask) for values in (prediction, reference))
    expected = sum(
        abs(abs(np.ma.diff(prediction_values, axis=axis)) - abs(np.ma.diff(reference_values, axis=axis))).mean()
        for axis in (1, 2, 3)
    )
    assert losses.gradient_loss(*tensors) == pytest.approx(expected, rel=1e-5)


def test_ssim_loss_matches_scikit_image(patches):
    (prediction, reference, mask), tensors = patches
    mask &= np.pad(np.ones((6, 6, 6), bool), 5)  # the implementations pad differently
    tensors[2] = torch.from_numpy(mask).float()
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False, "full": True}
    ssim_map = np.stack(
        [
            structural_similarity(prediction_values, reference_values, **options)[1]
            for prediction_values, reference_values in zip(prediction, reference, strict=True)
        ]
    )
    strided_slices = (slice(None), *[slice(None, None, 2)] * 3)
    assert losses.ssim_loss(*tensors) == pytest.approx(
        -math.log(ssim_map[strided_slices][mask[strided_slices]].mean()), rel=1e-3
    )
    assert losses.ssim_loss(1 - tensors[1], *tensors[1:]) == pytest.approx(-math.log(1e-4))  # a negative SSIM


def test_adversarial_loss_matches_cross_entropy():
    logits = np.random.default_rng(0).normal(0, 3, (3, 1, 2, 2, 2))
    for acquired, probability in ((True, expit(logits)), (False, 1 - expit(logits))):
        expected = -np.log(probability).mean(axis=(1, 2, 3, 4))
        assert losses.adversarial_loss(torch.tensor(logits), acquired=acquired).tolist() == pytest.approx(expected)


def compute_vgg_activations(weights, image):
    """Yield the activations relu1_2 to relu5_3 of `image`. `weights` has torchvision's layer indices."""
    x = (image - np.float32([0.485, 0.456, 0.406])[:, None, None]) / np.float32([0.229, 0.224, 0.225])[:, None, None]
    for stage in ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)):
        if stage[0]:
            x = x.reshape(len(x), x.shape[1] // 2, 2, -1, 2).max(axis=(2, 4))
        for layer_index in stage:
            windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1))), (3, 3), axis=(1, 2))
            x = np.tensordot(weights[f"features.{layer_index}.weight"], windows, ((1, 2, 3), (0, 3, 4)))
            x = np.maximum(x + weights[f"features.{layer_index}.bias"][:, None, None], 0)
        yield x


@pytest.mark.parametrize("source", ["file", "hub"])
def test_perceptual_loss_matches_numpy_vgg16(patches, workspace, source):
    path = workspace / "vgg.safetensors"
    if (
        source == "hub"
        and constants.HF_HUB_OFFLINE
        and not try_to_load_from_cache(DEFAULT_WEIGHTS, "model.safetensors")
    ):
        pytest.skip("HF_HUB_OFFLINE is set and the VGG16 weights are not cached")
    network = load_vgg(path if source == "file" else DEFAULT_WEIGHTS)
    weights = load_file(path if source == "file" else try_to_load_from_cache(DEFAULT_WEIGHTS, "model.safetensors"))
    (prediction, reference, mask), tensors = patches
    prediction_values, reference_values = (
        [x[0, 3], x[1, :, 5], x[1, :, :, 9]] for x in (prediction * mask, reference * mask)
    )
    expected = [
        np.abs(predicted_features - expected_features).mean()
        for pair in zip(prediction_values, reference_values, strict=True)
        for predicted_features, expected_features in zip(
            *(compute_vgg_activations(weights, image) for image in pair), strict=True
        )
    ]
    value = losses.perceptual_loss(*tensors, network, np.array([[[0, 3]], [[1, 5]], [[1, 9]]]))
    assert value == pytest.approx(np.mean(expected), rel=1e-3)


@pytest.mark.parametrize("mask_value", [0, 1])
@pytest.mark.parametrize("loss", [losses.l1_loss, losses.mse_loss, losses.gradient_loss, losses.ssim_loss])
def test_losses_are_zero_with_finite_gradients_for_empty_bf16_patches(loss, mask_value):
    prediction = torch.zeros(1, 8, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(prediction, torch.zeros_like(prediction), torch.full(prediction.shape, float(mask_value)))
    value.backward()
    assert value.item() == 0
    assert prediction.grad.isfinite().all()
