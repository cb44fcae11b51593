"""Tests of the Muon optimiser."""

import numpy as np
import torch

from recontrast.training.optimizers import orthogonalize_matrices


def test_orthogonalize_matrices_returns_polar_factors():
    rng = np.random.default_rng(0)
    matrices = [scale * rng.normal(size=shape) for scale, shape in ((1, (8, 50)), (1e-6, (50, 8)), (1e3, (4, 20)))]
    results = orthogonalize_matrices([torch.from_numpy(matrix).float() for matrix in matrices])
    for matrix, result in zip(matrices, results, strict=True):
        u, _, vt = np.linalg.svd(matrix, full_matrices=False)
        assert np.allclose(result, u @ vt, atol=1e-3)


def test_orthogonalize_matrices_keeps_null_space_and_zero_matrix():
    rng = np.random.default_rng(0)
    low_rank = torch.from_numpy(rng.normal(size=(128, 3)) @ rng.normal(size=(3, 900))).float()
    result, zeros = orthogonalize_matrices([low_rank, torch.zeros(128, 900)])
    assert np.allclose(torch.linalg.svdvals(result), [1] * 3 + [0] * 125, atol=2e-2)
    assert not zeros.any()
