"""The interface between `Trainer` and a training method."""

from dataclasses import dataclass
from typing import Any, Protocol

from lightning_fabric import Fabric

from recontrast.training.data.dataset import StepBatches, StepDataset
from recontrast.training.data.split import CohortSplit
from recontrast.training.networks.base import Generator
from recontrast.training.networks.vgg import Vgg16
from recontrast.training.recipe import Recipe


@dataclass(frozen=True)
class MethodConfig:
    """The constructor argument of a training method.

    Attributes:
        fabric: The launched devices and their precision.
        recipe: The training settings.
        cohort: The subjects to sample from.
        seed: The seed of the initial weights and of the patch sampling.
        initial_generator: The generator to fine-tune, or None to initialise randomly.
        vgg: The feature extractor. Required if the recipe has a perceptual loss.
    """

    fabric: Fabric
    recipe: Recipe
    cohort: CohortSplit
    seed: int
    initial_generator: Generator | None = None
    vgg: Vgg16 | None = None


class TrainingMethod(Protocol):
    """The networks, optimisers and update rule of a training run.

    Attributes:
        generator: The generator that is validated and exported, without Fabric's wrapper.
        steps: The dataset that provides the `batches` argument of `step`.
        loss_names: The keys that `step` can return, in the order of the log's columns.
    """

    generator: Generator
    steps: StepDataset
    loss_names: list[str]

    def step(self, batches: StepBatches, learning_rate_factor: float) -> dict[str, float] | None:
        """Update the networks on `batches`, at `learning_rate_factor` times the peak learning rates.

        Return the unweighted losses by name, or None if an update was skipped because a gradient was not finite.
        """

    def get_checkpoint_parts(self) -> dict[str, Any]:
        """Return the objects to checkpoint, by checkpoint key. Each has `state_dict` and `load_state_dict`."""
