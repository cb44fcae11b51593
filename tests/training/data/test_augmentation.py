"""Tests of spatial and intensity augmentation."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from training_helpers import make_cached_subject

from recontrast.training.data.augmentation import (
    IntensityTransform,
    apply_intensity_transforms,
    apply_warp,
    sample_intensity_transform,
    sample_warp,
)
from recontrast.training.data.samplers import PairedPatchSampler
from recontrast.training.data.store import SubjectStore, Subsample
from recontrast.training.recipe import AugmentationConfig, SamplingConfig
from recontrast.transforms.intensity import compute_intensity_statistics


@pytest.fixture(scope="module")
def scan(t1):
    """The template with a brain mean of 1, in a cube."""
    data = t1.data / t1.data[t1.data > 0].mean()
    return np.pad(data, [((108 - size) // 2, (109 - size) // 2) for size in data.shape])


def transform_scan(scan, transform):
    origin = np.full(3, -54)
    subsample = Subsample(scan[::4, ::4, ::4].ravel(), 4 * np.indices((27,) * 3).reshape(3, -1) - 54)
    images, ratios = apply_intensity_transforms(torch.from_numpy(scan)[None], [transform], [origin], [subsample], 0)
    return images[0].numpy(), ratios[0].numpy()


@pytest.mark.parametrize("seed", range(3))
def test_apply_warp_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    images = rng.uniform(1, 2, (4, 40, 44, 36))
    regions = rng.integers(0, 4, (40, 44, 36), np.int8)
    warp = sample_warp(AugmentationConfig(turn=20, stretch=0.2), 16, rng)
    center = np.array([19.5, 22, 17])
    patch, labels = apply_warp(torch.from_numpy(images), torch.from_numpy(regions), warp, center, 16)
    transform = {"matrix": warp.matrix, "offset": center - 7.5 * warp.matrix.sum(axis=1), "output_shape": [16] * 3}
    assert np.allclose(patch[2], ndimage.affine_transform(images[2], **transform, order=1), atol=1e-4)
    assert (labels.numpy() == ndimage.affine_transform(regions, **transform, order=0)).mean() > 0.999


def test_apply_warp_displaces_corners_by_their_control_points():
    warp = sample_warp(AugmentationConfig(elastic=3), 32, np.random.default_rng(0))
    coordinates = torch.from_numpy(np.indices((64, 64, 64)) + 1.0)
    patch, _ = apply_warp(coordinates, torch.zeros(64, 64, 64), warp, np.full(3, 31.5), 32)
    assert np.abs(warp.displacements).max() > 1
    assert np.allclose(patch[:, 0, 0, 0], 17 + warp.displacements[:, 0, 0, 0], atol=1e-3)
    assert np.allclose(patch[:, -1, 0, -1], [48, 17, 48] + warp.displacements[:, -1, 0, -1], atol=1e-3)


@pytest.mark.parametrize("overrides", [{"contrast": 0.3}, {"thick": 1}, {"noisy": 1}, {"coil": 1, "shading": 0.2}])
def test_apply_intensity_transforms_predicts_statistics_of_whole_scan(scan, overrides):
    for seed in range(2):
        transform = sample_intensity_transform(AugmentationConfig(**overrides), np.random.default_rng(seed))
        image, ratios = transform_scan(scan, transform)
        assert np.array_equal(image > 0, scan > 0)
        assert not np.allclose(image, scan, atol=1e-3)
        assert image[scan > 0].mean() == pytest.approx(1, abs=0.02)
        predicted = compute_intensity_statistics(scan) * ratios
        assert np.allclose(predicted[10:], compute_intensity_statistics(image)[10:], rtol=0.1)
        assert np.allclose(predicted[2:8], compute_intensity_statistics(image)[2:8], rtol=0.15)


def test_apply_intensity_transforms_applies_radial_coil_gain(scan):
    log_gain = np.array([[0, np.log(2) / 25**2]] * 3)
    image, _ = transform_scan(scan, IntensityTransform(1, log_gain, None, 1, 0, 0))
    assert (image[79, 54, 54] / scan[79, 54, 54]) / (image[54, 54, 54] / scan[54, 54, 54]) == pytest.approx(2, 1e-3)


@pytest.fixture
def sampler(tmp_path):
    brain = np.pad(np.ones((30, 30, 30)), 5)
    np.save(path := tmp_path / "a.npy", np.float16([brain] * 4))
    np.save(tmp_path / "a.regions.npy", brain.astype(np.int8))
    augmentation = AugmentationConfig(warped=0.8, turn=20, stretch=0.2, elastic=2, rescanned=1, shading=0.2)
    sampling = SamplingConfig(patch=16, final_patch=16, batch=30)
    return PairedPatchSampler([make_cached_subject("a", path)], sampling, 8, None, augmentation)


def test_sample_batch_warps_all_channels_and_augments_only_source_intensities(sampler):
    batch = sampler.sample_batch(0, np.random.default_rng(0))
    brain_mask = batch.images > 0
    assert (brain_mask == brain_mask[:, :1]).all()
    assert 0.3 < brain_mask.float().mean() < 0.95
    assert (brain_mask[:, 0] == (batch.regions > 0)).float().mean() > 0.98
    changed = ((batch.images - 1).abs() * brain_mask).flatten(2).amax(dim=2) > 1e-4
    assert torch.equal(changed, batch.source_mask > 0)


def test_sample_batch_is_identical_with_preloaded_subjects(sampler):
    expected = sampler.sample_batch(0, np.random.default_rng(0))
    sampler.store = SubjectStore("cpu")
    sampler.store.preload(sampler.subjects)
    assert all(map(torch.equal, sampler.sample_batch(0, np.random.default_rng(0)), expected))


def test_sample_batch_reads_no_values_from_the_device(sampler, monkeypatch):
    """Tensors on the meta device have no values, so any synchronisation would raise."""
    generator = torch.Generator()
    monkeypatch.setattr(torch, "Generator", lambda device: generator)  # the meta device has none
    sampler.store = SubjectStore("meta")
    sampler.store.preload(sampler.subjects)
    batch = sampler.sample_batch(0, np.random.default_rng(0))
    assert (batch.images.device.type, batch.target_mask.device.type) == ("meta", "cpu")
    assert len(batch.target_indices[0]) == batch.target_mask.sum()
