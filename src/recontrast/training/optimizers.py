"""The Muon optimiser, and the group of optimisers that updates a set of networks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from recontrast.training.recipe import OptimizerConfig

_MUON_MOMENTUM = 0.9
_GRAM_EPSILON = 1e-5
# Five steps raise small singular values quickly, and three converge to 1.
_NEWTON_SCHULZ_COEFFICIENTS = 5 * [(3.4445, -4.775, 2.0315)] + 3 * [(1.875, -1.25, 0.375)]
_MUON_PARAMETER_PREFIXES = ("stages.", "down.", "up.")  # the hidden convolutions of both generators


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalised update, whose singular values all equal the learning rate.

    Unlike `torch.optim.Muon`, it accepts convolution kernels and orthogonalises in float32, which CPUs do not emulate.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = group["params"]
            for parameter in parameters:
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            gradients = [parameter.grad for parameter in parameters]
            momenta = [self.state[parameter]["momentum"] for parameter in parameters]
            torch._foreach_lerp_(momenta, gradients, 1 - _MUON_MOMENTUM)
            updates = torch._foreach_lerp(gradients, momenta, _MUON_MOMENTUM)
            matrices = orthogonalize_matrices([update.flatten(1) for update in updates])
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            for parameter, matrix in zip(parameters, matrices, strict=True):
                parameter.sub_(matrix.reshape(parameter.shape), alpha=group["lr"])


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return the polar factor U Vᵀ of each of `matrices`, regularised so that near-zero singular values stay small.

    The inverse square roots of the Gram matrices are computed in one batch for each size.
    """
    wide_matrices = [matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T for matrix in matrices]
    results: dict[int, Tensor] = {}
    for size in {len(matrix) for matrix in wide_matrices}:
        group = {index: matrix for index, matrix in enumerate(wide_matrices) if len(matrix) == size}
        grams = torch.stack([matrix @ matrix.T for matrix in group.values()])
        traces = grams.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
        factors = _compute_inverse_square_roots(grams / traces) * traces.rsqrt()
        results |= {index: factor @ group[index] for index, factor in zip(group, factors, strict=True)}
    return [results[index] if m.shape[0] <= m.shape[1] else results[index].T for index, m in enumerate(matrices)]


def _compute_inverse_square_roots(grams: Tensor) -> Tensor:
    """Return (G + εI)^(−1/2) for `grams` of unit trace. Newton-Schulz iteration, unlike `eigh`, never synchronises."""
    identity = torch.eye(grams.shape[1], device=grams.device).expand_as(grams)
    grams = grams + _GRAM_EPSILON * identity
    result = identity
    for constant, linear, quadratic in _NEWTON_SCHULZ_COEFFICIENTS:
        polynomial = torch.baddbmm(grams, grams, grams, beta=linear, alpha=quadratic).add_(identity, alpha=constant)
        result = polynomial @ result
        grams = polynomial @ grams @ polynomial
    return result


def fetch_values(scalars: Mapping[str, Tensor]) -> dict[str, float]:
    """Copy `scalars` to the host with a single synchronisation."""
    return dict(zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True))


class OptimizerGroup:
    """Muon for the hidden convolution kernels of `networks` if `config.muon_rate` > 0, and Adam for the rest.

    `learning_rate_scale` multiplies both peak learning rates.
    """

    def __init__(
        self, fabric: Fabric, networks: Sequence[nn.Module], config: OptimizerConfig, learning_rate_scale: float = 1
    ) -> None:
        self._fabric = fabric
        self._max_gradient_norm = config.clip or math.inf
        self._parameters = [parameter for network in networks for parameter in network.parameters()]
        self._peak_learning_rates = {
            "muon": learning_rate_scale * config.muon_rate,
            "adam": learning_rate_scale * config.adam_rate,
        }
        muon_parameters: list[Tensor] = []
        adam_parameters: list[Tensor] = []
        for network in networks:
            for name, parameter in network.named_parameters():
                uses_muon = config.muon_rate and parameter.ndim == 5 and name.startswith(_MUON_PARAMETER_PREFIXES)
                (muon_parameters if uses_muon else adam_parameters).append(parameter)
        adam = torch.optim.Adam(adam_parameters, 0, config.adam_betas, fused=True)
        self.optimizers: dict[str, Any] = {"adam": fabric.setup_optimizers(adam)}
        if muon_parameters:
            self.optimizers["muon"] = fabric.setup_optimizers(Muon(muon_parameters, 0, config.weight_decay))

    def update_weights(
        self, losses: Mapping[str, Tensor], loss_weights: Mapping[str, float], learning_rate_factor: float
    ) -> dict[str, float] | None:
        """Take one step on the weighted sum of `losses`, at `learning_rate_factor` times the peak learning rates.

        Return the values of `losses`, or None, with the parameters unchanged, if the gradient is not finite on any
        rank. That test is the only synchronisation with the device.
        """
        for parameter in self._parameters:
            parameter.grad = None
        self._fabric.backward(torch.stack([loss_weights[name] * loss for name, loss in losses.items()]).sum())
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_gradient_norm)
        values = fetch_values({**losses, "gradient_norm": norm})
        if not math.isfinite(values.pop("gradient_norm")):
            return None
        for name, optimizer in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = self._peak_learning_rates[name] * learning_rate_factor
            optimizer.step()
        return values
