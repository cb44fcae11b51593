"""The Dual-CycleGAN method: alternating supervised and unsupervised updates of the same generators."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recontrast.training.data.batch import Batch, make_channel_mask
from recontrast.training.data.dataset import Phase, StepBatches
from recontrast.training.methods.adversarial import DiscriminatorTrainer
from recontrast.training.methods.base import MethodConfig
from recontrast.training.methods.supervised import SupervisedMethod
from recontrast.training.optimizers import fetch_values
from recontrast.transforms.intensity import MIN_BRAIN_INTENSITY

_UNPAIRED_LOSS_NAMES = ("adversarial", "never_paired", "cycle")
_POST_WARM_UP_LOSS_NAMES = ("adversarial", "cycle", "gradient", "perceptual")


class DualCycleGanMethod(SupervisedMethod):
    """Trains a forward generator G and a backward generator F, which are one network unless `separate_generators`."""

    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        recipe = config.recipe
        self._unpaired_loss_weights = {
            name: weight for name in _UNPAIRED_LOSS_NAMES if (weight := getattr(recipe.unpaired, name, 0))
        }
        self._cycle_config = recipe.cycle
        never_paired_mask = torch.from_numpy(make_channel_mask(config.cohort.never_paired))
        self._never_paired_mask = config.fabric.to_device(never_paired_mask)
        self._discriminator_trainer = DiscriminatorTrainer(config.fabric, recipe) if recipe.adversarial else None
        active_weights = self._loss_weights | self._unpaired_loss_weights
        self.loss_names = [name for name, _ in recipe.losses if name in active_weights]
        if self._discriminator_trainer:
            self.loss_names.append("discriminator")

    def get_checkpoint_parts(self) -> dict[str, Any]:
        discriminator_parts = self._discriminator_trainer.get_checkpoint_parts() if self._discriminator_trainer else {}
        return super().get_checkpoint_parts() | discriminator_parts

    def step(self, batches: StepBatches, learning_rate_factor: float) -> dict[str, float] | None:
        """Run the supervised update, then the unsupervised one. A loss that both compute is reported as its mean."""
        rng = np.random.default_rng(batches.seed)
        paired_weights = self._loss_weights
        if batches.phase is Phase.WARM_UP:
            warm_up_names = [name for name in paired_weights if name not in _POST_WARM_UP_LOSS_NAMES]
            paired_weights = {name: paired_weights[name] for name in warm_up_names} or paired_weights
        frozen = batches.phase is Phase.FROZEN
        updates = ((batches.paired, paired_weights, True), (batches.unpaired, self._unpaired_loss_weights, False))
        loss_values = defaultdict(list)
        for update_batches, weights, paired in updates:
            if not update_batches:
                continue
            losses = self._update_networks(
                update_batches, weights, learning_rate_factor, rng, paired=paired, frozen=frozen
            )
            if losses is None:
                return None
            for name, loss in losses.items():
                loss_values[name].append(loss)
        return {name: fmean(values) for name, values in loss_values.items()}

    def _update_networks(
        self,
        batches: list[Batch],
        weights: Mapping[str, float],
        learning_rate_factor: float,
        rng: np.random.Generator,
        *,
        paired: bool,
        frozen: bool,
    ) -> dict[str, float] | None:
        """Update the generators, unless `frozen`, and then the discriminators.

        Return the losses summed over the directions in `batches`, or None if a gradient was not finite.
        """
        discriminator_trainer = self._discriminator_trainer if "adversarial" in weights else None
        generators = (self._wrapped_generators[0], self._wrapped_generators[-1])
        total_losses: dict[str, Any] = defaultdict(float)
        discriminator_inputs = []
        with torch.set_grad_enabled(not frozen):
            for batch, generator, inverse_generator in zip(batches, generators, generators[::-1], strict=False):
                outputs = generator(*batch.generator_inputs)
                losses = self._paired_losses(outputs, batch, weights, rng) if paired else {}
                if "cycle" in weights:
                    losses["cycle"] = self._compute_cycle_loss(outputs.images, batch, inverse_generator, rng)
                if discriminator_trainer:
                    inputs = discriminator_trainer.build_inputs(outputs.images, batch, paired=paired)
                    discriminator_inputs.append(inputs)
                    patch_losses = discriminator_trainer.compute_generator_loss(inputs)
                    losses["adversarial"] = patch_losses.mean()
                    if "never_paired" in weights:
                        losses["never_paired"] = (
                            patch_losses * self._never_paired_mask[batch.target_indices[1]]
                        ).mean()
                for name, loss in losses.items():
                    total_losses[name] = total_losses[name] + loss
        if frozen:
            values = fetch_values(total_losses)
        elif (updated := self._optimizer_group.update_weights(total_losses, weights, learning_rate_factor)) is None:
            return None
        else:
            values = updated
        if not discriminator_trainer:
            return values
        discriminator_values = discriminator_trainer.update_weights(
            discriminator_inputs, learning_rate_factor, rng, replay=not paired
        )
        return discriminator_values and values | discriminator_values

    def _compute_cycle_loss(
        self, prediction: Tensor, batch: Batch, inverse_generator: nn.Module, rng: np.random.Generator
    ) -> Tensor:
        """Return the distance between the sources of `batch` and their reconstruction from `prediction`.

        `inverse_generator` is conditioned on the intensity statistics of the acquired target scans.
        """
        # Generators derive the brain mask from positive intensities.
        images = torch.where(prediction != 0, prediction.clamp(min=MIN_BRAIN_INTENSITY), 0)
        if self._cycle_config.back_translation:
            # With a gradient, the first generator learns to encode the sources steganographically in its output.
            # A never-paired contrast keeps the gradient, since no other loss constrains its anatomy.
            images = torch.where(self._never_paired_mask[:, None, None, None], images, images.detach())
        inverse_batch = batch.swap_direction()
        reconstruction = inverse_generator(*inverse_batch.generator_inputs._replace(images=images))
        # The reconstruction has no acquired source, so no source restricts the loss mask.
        reference = inverse_batch._replace(source_mask=torch.zeros_like(batch.source_mask))
        weights = self._cycle_config.weights
        losses = self._paired_losses(reconstruction, reference, weights, rng)
        return torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()
