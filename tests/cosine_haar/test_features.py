"""Tests of the block transforms, the solvers and `features`."""

import json

import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import fft
from skimage import color, data, metrics

from recontrast import Features, RecontrastError, features
from recontrast.cosine_haar.adaptive import (
    AdaptiveWeights,
    compute_block_weights,
    compute_energy_residual,
    compute_gradients,
    fit_weights,
)
from recontrast.cosine_haar.solvers import SOLVERS
from recontrast.cosine_haar.transforms import apply_dct, apply_haar, from_blocks, to_blocks


@pytest.fixture(scope="module")
def images():
    grey = np.rint(255 * color.rgb2gray(data.astronaut())).astype(np.uint8)
    return [data.camera(), data.moon(), data.brick(), data.grass(), data.gravel(), grey]


@pytest.mark.parametrize("shape", [(8, 8), (32, 32), (4, 4, 4), (16, 16, 16)])
def test_transforms_match_scipy_and_pywavelets(shape):
    block = np.random.default_rng(0).normal(size=shape)
    assert np.allclose(apply_dct(block[..., None])[..., 0], fft.dctn(block, norm="ortho"))
    assert np.allclose(apply_haar(block[..., None])[..., 0], pywt.coeffs_to_array(pywt.wavedecn(block, "haar"))[0])
    for transform in (apply_dct, apply_haar):
        assert np.allclose(transform(transform(block[..., None]), inverse=True)[..., 0], block)


@given(st.lists(st.integers(1, 21), min_size=2, max_size=3), st.sampled_from([2, 4, 8]))
def test_to_blocks_round_trips_any_shape(shape, block_size):
    image = np.random.default_rng(0).random(shape)
    for dimensions in {2, len(shape)}:
        assert np.array_equal(from_blocks(to_blocks(image, block_size, dimensions), shape), image)


@pytest.mark.parametrize("shape", [(8, 8, 1), (4, 4, 4, 1)])
def test_compute_gradients_matches_finite_differences(shape):
    coefficients, *initial_weights = np.random.default_rng(1).normal(size=(3, *shape))
    for weight_index, gradient in enumerate(compute_gradients(coefficients, AdaptiveWeights(*initial_weights))):
        for index in np.ndindex(shape):
            delta = np.zeros((2, *shape))
            delta[weight_index][index] = 1e-5
            above, below = (
                compute_energy_residual(coefficients, AdaptiveWeights(*(initial_weights + sign * delta)))[0]
                for sign in (1, -1)
            )
            assert gradient[index] == pytest.approx((above - below) / 2e-5, abs=1e-6)


def test_fit_weights_cancels_residual_and_skips_zero_blocks(images):
    blocks = to_blocks(images[0][:128, 200:328].astype(float), 8, 2)
    blocks[..., 0] = 0
    weights = fit_weights(blocks)
    assert (np.abs(compute_energy_residual(apply_dct(blocks), weights)) <= 1e-6 * (blocks**2).sum(axis=(0, 1))).all()
    assert (set(weights.alpha[..., 0].flat), set(weights.beta[..., 0].flat)) == ({0.5}, {0.3})


def test_compute_block_weights_increases_with_texture():
    blocks = 120 + np.random.default_rng(2).normal(size=(8, 8, 1)) * [0, 5, 20, 50]
    assert (np.diff(compute_block_weights(blocks)) > 0).all()


def test_features_relaxation_outperforms_single_transforms(images):
    psnr = {
        solver: np.array([features(image, solver=solver).scores["psnr"] for image in images])
        for solver in ("relaxation", "cosine", "haar")
    }
    assert psnr["relaxation"].mean() > max(psnr["cosine"].mean(), psnr["haar"].mean()) + 1
    assert (psnr["relaxation"] > np.maximum(psnr["cosine"], psnr["haar"]) + 0.4).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_features_scores_match_saved_reconstruction(images, solver, tmp_path):
    image = images[0][100:201, 150:297]
    features(image, solver=solver).save(tmp_path / "features")
    extracted = Features.load(tmp_path / "features")
    reconstruction = extracted.reconstruct().astype(float)
    assert len(extracted.values) == np.count_nonzero(extracted.dense()) == round(0.05 * image.size)
    assert extracted.scores["psnr"] == pytest.approx(
        metrics.peak_signal_noise_ratio(image, reconstruction, data_range=255), abs=1e-3
    )
    settings = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    assert extracted.scores["ssim"] == pytest.approx(
        metrics.structural_similarity(image * 1.0, reconstruction, **settings), abs=1e-4
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (20, 20, 3), (9, 10, 11)])
@pytest.mark.parametrize("solver", SOLVERS)
def test_features_handles_odd_shapes_and_zero_images(shape, solver):
    constant_features = features(np.full(shape, 7, np.uint8), solver=solver, keep=0.5)
    assert np.allclose(constant_features.reconstruct(), 7, atol=0.01)
    assert not len(features(np.zeros(shape), solver=solver).values)


def test_features_is_invariant_to_axis_flips(coarse_t1):
    flipped = type(coarse_t1)(coarse_t1.data[::-1], coarse_t1.affine @ np.diag([-1, 1, 1, 1]))
    extracted = features(coarse_t1)
    assert np.array_equal(extracted.dense(), features(flipped).dense())
    assert extracted.scores["psnr"] > features(coarse_t1, solver="cosine").scores["psnr"]


def test_features_command_writes_archive_and_plot(run_cli, images, tmp_path):
    Image.fromarray(images[0][:64, 200:300]).save(image := tmp_path / "a.png")
    result = run_cli("features", image, "-o", tmp_path / "a.npz", "--draw", tmp_path / "drawn.png", "--json")
    assert json.loads(result.stdout)["psnr"] == Features.load(tmp_path / "a.npz").scores["psnr"]
    assert np.asarray(Image.open(tmp_path / "drawn.png")).std() > 20
    for invalid_arguments in (["-o", image, "--overwrite"], ["-o", "x", "--keep", 5], ["-o", "x", "--side", 12]):
        assert run_cli("features", image, *invalid_arguments).exit_code == 2
    with pytest.raises(RecontrastError, match="not a file from `recontrast features`"):
        Features.load(image)
