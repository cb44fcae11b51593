"""Fit the paper's adaptive weights, which divide a block's energy between its Cosine and Haar components."""

from typing import Any, NamedTuple

import numpy as np

from recontrast.cosine_haar.transforms import Array, apply_dct, apply_haar

_INITIAL_WEIGHTS = (0.5, 0.3)
_TOLERANCE = 1e-6  # relative to the block's energy
_MAX_ITERATIONS = 100
_MAX_HALVINGS = 20
_CHUNK_SAMPLES = 2**15  # sized to fit the CPU cache


class AdaptiveWeights(NamedTuple):
    """α for the Cosine coefficients and β for the Haar ones, in the shape of their blocks."""

    alpha: Array
    beta: Array

    def select_blocks(self, indices: Any) -> "AdaptiveWeights":
        return AdaptiveWeights(self.alpha[..., indices], self.beta[..., indices])


def compute_haar_residual(coefficients: Array, alpha: Array) -> Array:
    """Return g, the Haar transform of the residual after weighting the DCT `coefficients` by `alpha`."""
    return apply_haar(apply_dct((1 - alpha) * coefficients, inverse=True))


def compute_energy_residual(coefficients: Array, weights: AdaptiveWeights) -> Array:
    """Return the energy residual Φ of each block, from its DCT `coefficients` and `weights`."""
    return (
        _compute_energy(coefficients)
        - _compute_energy(weights.alpha * coefficients)
        - _compute_energy(weights.beta * compute_haar_residual(coefficients, weights.alpha))
    )


def compute_gradients(coefficients: Array, weights: AdaptiveWeights) -> AdaptiveWeights:
    """Return the gradient of Φ with respect to `weights`."""
    alpha, beta = weights
    haar_residual = compute_haar_residual(coefficients, alpha)
    return AdaptiveWeights(
        2 * coefficients * (apply_dct(apply_haar(beta * beta * haar_residual, inverse=True)) - alpha * coefficients),
        -2 * beta * haar_residual * haar_residual,
    )


def fit_weights(blocks: Array) -> AdaptiveWeights:
    """Minimise |Φ| per block by steepest descent from α = 0.5, β = 0.3. All-zero `blocks` keep the initial weights."""
    weights = AdaptiveWeights(*(np.full(blocks.shape, start) for start in _INITIAL_WEIGHTS))
    chunk_block_count = max(_CHUNK_SAMPLES // blocks[..., 0].size, 8)
    for start in range(0, blocks.shape[-1], chunk_block_count):
        chunk = slice(start, start + chunk_block_count)
        _run_descent(apply_dct(blocks[..., chunk].astype(np.float64)), weights.select_blocks(chunk))
    return weights


def compute_block_weights(blocks: Array) -> Array:
    """Return Σα, a texture measure, for each of `blocks`. Processes them in chunks to bound memory use."""
    chunks = np.array_split(blocks, blocks.size // (16 * _CHUNK_SAMPLES) + 1, axis=-1)
    return np.concatenate(
        [fit_weights(chunk).alpha.reshape(-1, chunk.shape[-1]).sum(axis=0) for chunk in chunks if chunk.size]
    )


def _run_descent(coefficients: Array, weights: AdaptiveWeights) -> None:
    """Update `weights` in place by steepest descent with backtracking.

    The paper's step cancels Φ once with α and again with β, so the step starts at half of it and is halved until |Φ|
    decreases.
    """
    phi = compute_energy_residual(coefficients, weights)
    tolerance = _TOLERANCE * _compute_energy(coefficients)
    active = np.flatnonzero(np.abs(phi) > tolerance)
    for _ in range(_MAX_ITERATIONS):
        if not len(active):
            return
        active_coefficients = coefficients[..., active]
        current_weights = weights.select_blocks(active)
        steps = [
            gradient * (phi[active] / np.maximum(_compute_energy(gradient), 1e-300))
            for gradient in compute_gradients(active_coefficients, current_weights)
        ]
        pending = np.arange(len(active))
        for halving in range(1, _MAX_HALVINGS + 2):
            trial = AdaptiveWeights(
                *(
                    weight[..., pending] - step[..., pending] / 2**halving
                    for weight, step in zip(current_weights, steps, strict=True)
                )
            )
            trial_phi = compute_energy_residual(active_coefficients[..., pending], trial)
            improved = np.abs(trial_phi) < np.abs(phi[active[pending]])
            accepted = active[pending[improved]]
            pending = pending[~improved]
            phi[accepted] = trial_phi[improved]
            for weight, trial_weight in zip(weights, trial, strict=True):
                weight[..., accepted] = trial_weight[..., improved]
            if not len(pending):
                break
        active = np.delete(active, pending)
        active = active[np.abs(phi[active]) > tolerance[active]]


def _compute_energy(blocks: Array) -> Array:
    flat = blocks.reshape(-1, blocks.shape[-1])
    return np.einsum("ib,ib->b", flat, flat)
