"""The supervised method: one generator, trained on paired patches with reference-based losses."""

from typing import Any

import numpy as np
import torch

from recontrast.training.data.dataset import StepBatches, StepDataset
from recontrast.training.losses import PairedLosses
from recontrast.training.methods.base import MethodConfig, TrainingMethod
from recontrast.training.networks import Generator, build_generator
from recontrast.training.networks.layers import to_channels_last
from recontrast.training.networks.unet import UNet
from recontrast.training.optimizers import OptimizerGroup
from recontrast.training.recipe import Recipe


class SupervisedMethod(TrainingMethod):
    """Takes one optimiser step on one paired batch per training step."""

    def __init__(self, config: MethodConfig) -> None:
        fabric = config.fabric
        recipe = config.recipe
        fine_tuning = config.initial_generator is not None
        torch.manual_seed(config.seed)
        self.steps = StepDataset(recipe, config.cohort, (config.seed, fabric.global_rank), fine_tuning)
        self.generator = self._build_generator(recipe)
        if config.initial_generator:  # not strict: the recipe may add or remove the auxiliary heads
            self.generator.load_state_dict(config.initial_generator.state_dict(), strict=False)
        self._loss_weights = {name: weight for name, weight in recipe.losses if weight}
        self.loss_names = list(self._loss_weights)

        self._generators = {"generator": self.generator}
        if recipe.separate_generators:
            self._generators["backward_generator"] = self._build_generator(recipe)
        generators = list(self._generators.values())
        self._wrapped_generators = [fabric.setup_module(to_channels_last(network.train())) for network in generators]
        self._paired_losses = PairedLosses(fabric, recipe, config.vgg)
        learning_rate_scale = recipe.optimiser.fine_tuning if fine_tuning else 1
        self._optimizer_group = OptimizerGroup(fabric, generators, recipe.optimiser, learning_rate_scale)

    def get_checkpoint_parts(self) -> dict[str, Any]:
        return self._generators | self._optimizer_group.optimizers

    def step(self, batches: StepBatches, learning_rate_factor: float) -> dict[str, float] | None:
        [batch] = batches.paired
        outputs = self._wrapped_generators[0](*batch.generator_inputs)
        losses = self._paired_losses(outputs, batch, self._loss_weights, np.random.default_rng(batches.seed))
        return self._optimizer_group.update_weights(losses, self._loss_weights, learning_rate_factor)

    def _build_generator(self, recipe: Recipe) -> Generator:
        """Build a randomly initialised generator. A U-Net standardises its conditioning with the cohort's moments."""
        generator = build_generator(recipe.generator)
        if isinstance(generator, UNet):
            generator.profile_mean.copy_(torch.from_numpy(self.steps.primary_sampler.statistics_mean))
            generator.profile_spread.copy_(torch.from_numpy(self.steps.primary_sampler.statistics_std))
        return generator
