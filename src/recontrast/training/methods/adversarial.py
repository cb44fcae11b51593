"""Discriminator training and the replay buffer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor

from recontrast.contrast import Contrast
from recontrast.training.data.batch import Batch
from recontrast.training.distributed import all_gather
from recontrast.training.losses import adversarial_loss
from recontrast.training.networks.discriminator import Discriminators
from recontrast.training.networks.layers import to_channels_last
from recontrast.training.optimizers import OptimizerGroup
from recontrast.training.recipe import Recipe

_ADAM_BETAS = (0.5, 0.999)


class ReplayBuffer:
    """Stores up to `capacity` synthetic patches per contrast and device, in float16."""

    def __init__(self, fabric: Fabric, capacity: int) -> None:
        self._fabric = fabric
        self._capacity = capacity
        self._buffers: list[list[Tensor]] = [[] for _ in Contrast]

    def exchange_patches(self, patches: Tensor, channels: Tensor, rng: np.random.Generator) -> Tensor:
        """Store `patches` in the buffers of their `channels`, and return the patches for the discriminators.

        If its buffer is full, a patch is exchanged for a stored one with probability 0.5.
        """
        output_patches = list(patches)
        for index, channel in enumerate(channels.tolist()):
            buffer = self._buffers[channel]
            patch = patches[index].half().nan_to_num(0, 0, 0)  # testing for finite values would synchronise
            if buffer and buffer[0].shape != patch.shape:  # the patch size changes during a run
                buffer.clear()
            if len(buffer) < self._capacity:
                buffer.append(patch)
            elif buffer and rng.random() < 0.5:
                buffer_index = rng.integers(len(buffer))
                output_patches[index] = buffer[buffer_index].float()
                buffer[buffer_index] = patch
        return torch.stack(output_patches)

    def state_dict(self) -> dict[str, Any]:
        """Gather the buffers of all ranks. This is a collective operation: every rank must call it."""
        return {"devices": all_gather(self._fabric, [[patch.cpu() for patch in buffer] for buffer in self._buffers])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load this rank's buffers from `state`, which may have been saved with another world size."""
        buffers = state["devices"][self._fabric.global_rank % len(state["devices"])]
        self._buffers = [[patch.to(self._fabric.device) for patch in buffer] for buffer in buffers]


class DiscriminatorInputs(NamedTuple):
    """An acquired and a synthetic patch (N, C, X, Y, Z) for each target, and its channel (N,) on the host."""

    acquired: Tensor
    synthetic: Tensor
    channels: Tensor


class DiscriminatorTrainer:
    """Holds the discriminators, their optimiser and their replay buffer."""

    def __init__(self, fabric: Fabric, recipe: Recipe) -> None:
        config = recipe.discriminator
        assert config
        self._fabric = fabric
        self._replay_buffer = ReplayBuffer(fabric, config.pool)
        self._discriminators = to_channels_last(Discriminators(config))
        self._wrapped_discriminators = fabric.setup_module(self._discriminators)
        overrides = {"muon_rate": 0, "adam_rate": config.rate, "adam_betas": _ADAM_BETAS}
        optimizer_config = recipe.optimiser.model_copy(update=overrides)
        self._optimizer_group = OptimizerGroup(fabric, [self._discriminators], optimizer_config)

    def get_checkpoint_parts(self) -> dict[str, Any]:
        """Return the objects to checkpoint, by checkpoint key."""
        adam = self._optimizer_group.optimizers["adam"]
        return {"discriminators": self._discriminators, "discriminator_adam": adam, "pools": self._replay_buffer}

    @staticmethod
    def build_inputs(prediction: Tensor, batch: Batch, *, paired: bool) -> DiscriminatorInputs:
        """Select the target channels of `batch` and `prediction`, and subtract the mean brain intensity, 1.

        If `paired`, the four source channels are concatenated to both.
        """
        patch_indices, channels = batch.target_indices
        acquired = batch.images[patch_indices, channels, None]
        synthetic = prediction[patch_indices, channels, None]
        if paired:
            sources = (batch.images * batch.generator_inputs.source_mask[:, :, None, None, None])[patch_indices]
            # A common mask, since different outlines would leak the label.
            brain_mask = (acquired > 0) & (synthetic != 0)
            acquired = torch.cat([acquired * brain_mask, sources], dim=1)
            synthetic = torch.cat([synthetic * brain_mask, sources], dim=1)
        return DiscriminatorInputs(acquired - 1, synthetic - 1, batch.target_mask.nonzero()[:, 1])

    def compute_generator_loss(self, inputs: DiscriminatorInputs) -> Tensor:
        """Return the generator's adversarial loss per patch. The discriminators' weights receive no gradient."""
        self._discriminators.requires_grad_(False)
        with self._fabric.autocast():
            logits = self._discriminators(inputs.synthetic, inputs.channels)
        self._discriminators.requires_grad_(True)
        return adversarial_loss(logits, acquired=True)

    def update_weights(
        self,
        inputs: Sequence[DiscriminatorInputs],
        learning_rate_factor: float,
        rng: np.random.Generator,
        *,
        replay: bool,
    ) -> dict[str, float] | None:
        """Update the discriminators on `inputs`. Return their loss, or None if a gradient was not finite.

        If `replay`, the synthetic patches pass through the replay buffer first.
        """
        acquired, synthetic, channels = (torch.cat(tensors).detach() for tensors in zip(*inputs, strict=True))
        if replay:
            synthetic = self._replay_buffer.exchange_patches(synthetic, channels, rng)
        logits = self._wrapped_discriminators(torch.cat([acquired, synthetic]), channels.repeat(2))
        acquired_logits, synthetic_logits = logits.chunk(2)
        acquired_loss = adversarial_loss(acquired_logits, acquired=True)
        loss = (acquired_loss + adversarial_loss(synthetic_logits, acquired=False)).mean() / 2
        return self._optimizer_group.update_weights({"discriminator": loss}, {"discriminator": 1}, learning_rate_factor)
