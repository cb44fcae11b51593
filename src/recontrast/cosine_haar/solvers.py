"""Approximate blocks by a fixed number of DCT and Haar coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recontrast.cosine_haar.adaptive import compute_haar_residual, fit_weights
from recontrast.cosine_haar.transforms import Array, apply_dct, apply_haar

_REFIT_ITERATIONS = 10
_RELAXATION_ITERATIONS = 30
_ANNEALING_ITERATIONS = 24
_INITIAL_THRESHOLD_FACTOR = 16
_FEEDBACK_DECAY = 0.7


class SparseCoefficients(NamedTuple):
    """Cosine coefficients u and Haar coefficients v, zero where discarded. The blocks are approximately Dᵀu + Hᵀv."""

    cosine: Array
    haar: Array

    def reconstruct_blocks(self) -> Array:
        return apply_dct(self.cosine, inverse=True) + apply_haar(self.haar, inverse=True)


def solve_cosine(blocks: Array, coefficient_count: int) -> SparseCoefficients:
    [cosine] = _keep_largest(coefficient_count, apply_dct(blocks))
    return SparseCoefficients(cosine, np.zeros_like(cosine))


def solve_haar(blocks: Array, coefficient_count: int) -> SparseCoefficients:
    [haar] = _keep_largest(coefficient_count, apply_haar(blocks))
    return SparseCoefficients(np.zeros_like(haar), haar)


def solve_adaptive(blocks: Array, coefficient_count: int) -> SparseCoefficients:
    """Select the `count` largest of the paper's weighted coefficients of `blocks`, and refit them."""
    coefficients = apply_dct(blocks)
    alpha, beta = fit_weights(blocks)
    cosine = (alpha * coefficients).astype(blocks.dtype)
    haar = (beta * compute_haar_residual(coefficients, alpha)).astype(blocks.dtype)
    return _refit_coefficients(blocks, *_keep_largest(coefficient_count, cosine, haar))


def solve_relaxation(blocks: Array, coefficient_count: int) -> SparseCoefficients:
    """Approximate `blocks` with `count` coefficients by alternating hard thresholding at a decreasing threshold.

    Decaying residual feedback lets a coefficient just below the threshold replace a worse one. Returns a
    single-transform solution if its error is lower.
    """
    cosine_solution = solve_cosine(blocks, coefficient_count)
    base_threshold = float(
        np.abs(cosine_solution.cosine[cosine_solution.cosine != 0]).min(
            initial=np.abs(blocks).max() * blocks[..., 0].size
        )
    )
    haar_component = np.zeros_like(blocks)
    feedback = np.zeros_like(blocks)
    for index in range(_RELAXATION_ITERATIONS):
        threshold = base_threshold * _INITIAL_THRESHOLD_FACTOR ** (max(1 - index / _ANNEALING_ITERATIONS, 0) ** 2)
        target = blocks + feedback
        cosine = _apply_threshold(threshold, apply_dct(target - haar_component))
        cosine_component = apply_dct(cosine, inverse=True)
        haar = _apply_threshold(threshold, apply_haar(target - cosine_component))
        haar_component = apply_haar(haar, inverse=True)
        feedback = (_FEEDBACK_DECAY * feedback + blocks - cosine_component - haar_component) * (
            1 - (index + 1) / _RELAXATION_ITERATIONS
        )
        if index >= _ANNEALING_ITERATIONS:
            base_threshold *= (
                int(np.count_nonzero(cosine != 0) + np.count_nonzero(haar != 0)) / coefficient_count
            ) ** 0.7
    mixed_solution = _refit_coefficients(
        blocks, *_keep_largest(coefficient_count, apply_dct(blocks - haar_component), haar)
    )
    return min(
        cosine_solution,
        solve_haar(blocks, coefficient_count),
        mixed_solution,
        key=lambda components: np.square(components.reconstruct_blocks() - blocks).sum(dtype=np.float64),
    )


SOLVERS: dict[str, Callable[[Array, int], SparseCoefficients]] = {
    "relaxation": solve_relaxation,
    "adaptive": solve_adaptive,
    "cosine": solve_cosine,
    "haar": solve_haar,
}


def _refit_coefficients(blocks: Array, cosine: Array, haar: Array) -> SparseCoefficients:
    cosine_support = cosine != 0
    haar_support = haar != 0
    for _ in range(_REFIT_ITERATIONS):
        cosine = cosine_support * apply_dct(blocks - apply_haar(haar, inverse=True))
        haar = haar_support * apply_haar(blocks - apply_dct(cosine, inverse=True))
    return SparseCoefficients(cosine, haar)


def _apply_threshold(threshold: float, values: Array) -> Array:
    values *= np.abs(values) >= threshold
    return values


def _keep_largest(coefficient_count: int, *components: Array) -> list[Array]:
    """Zero all but the `count` largest magnitudes across `components`. Ties are resolved by index."""
    values = np.stack(components)
    magnitudes = np.abs(values).ravel()
    cutoff = np.sort(magnitudes)[
        -min(coefficient_count, magnitudes.size)
    ]  # sorting is vectorised, and many zeros do not slow it
    support = magnitudes > cutoff
    support[np.flatnonzero(magnitudes == cutoff)[: coefficient_count - np.count_nonzero(support)]] = True
    return list(values * support.reshape(values.shape))
