"""The dataset that maps a training step to its batches."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from recontrast.training.data.batch import Batch
from recontrast.training.data.samplers import PairedPatchSampler, PatchSampler, UnpairedPatchSampler
from recontrast.training.data.split import CohortSplit
from recontrast.training.data.store import SubjectStore, fits_on_device
from recontrast.training.recipe import Recipe


class Phase(Enum):
    """The phase of the training schedule."""

    WARM_UP = auto()
    """A randomly initialised generator is trained on paired batches only."""
    FROZEN = auto()
    """The discriminators are trained against a frozen, pretrained generator."""
    FULL = auto()
    """All networks are trained with all losses."""


class StepBatches(NamedTuple):
    """The data of one training step.

    Attributes:
        phase: The phase of the schedule.
        paired: The batches of the supervised step. A second batch is for the backward direction.
        unpaired: The batches of the unsupervised step, in the same order.
        seed: The seed of the step's remaining random draws.
    """

    phase: Phase
    paired: list[Batch]
    unpaired: list[Batch]
    seed: int

    def to(self, device: torch.device) -> "StepBatches":
        """Return the step with its batches on `device`."""
        paired, unpaired = ([batch.to(device) for batch in batches] for batches in (self.paired, self.unpaired))
        return self._replace(paired=paired, unpaired=unpaired)


class StepDataset(Dataset[StepBatches]):
    """An unbounded dataset whose keys are `(step_index, progress)`, with `progress` in [0, 1].

    An item depends only on its key and on `seed`, so resuming and the worker count do not change it.

    Args:
        recipe: The sampling, augmentation and schedule settings.
        cohort: The subjects to sample from.
        seed: The run's seed and the process's rank.
        fine_tuning: Whether the generator is pretrained.
    """

    def __init__(self, recipe: Recipe, cohort: CohortSplit, seed: tuple[int, int], fine_tuning: bool) -> None:
        sampling = recipe.sampling
        stride = recipe.generator.stride
        self._seed = seed
        self._fine_tuning = fine_tuning
        self._is_bidirectional = bool(cohort.direction) and recipe.method == "dual-cyclegan"
        self._paired = None
        self._unpaired = None
        if cohort.paired:
            self._paired = PairedPatchSampler(cohort.paired, sampling, stride, cohort.direction, recipe.augmentation)
        if cohort.unsupervised and recipe.unpaired:
            self._unpaired = UnpairedPatchSampler(cohort, sampling, stride, recipe.unpaired.batch_share)
        if fine_tuning:
            self._initial_phase = Phase.FROZEN
            self._initial_phase_end = recipe.discriminator.warm_up if recipe.adversarial and recipe.discriminator else 0
        else:
            self._initial_phase = Phase.WARM_UP
            self._initial_phase_end = recipe.supervised_warm_up if cohort.paired else 0

    @property
    def primary_sampler(self) -> PatchSampler:
        """The paired sampler, or the unpaired one if no subject is paired."""
        sampler = self._paired or self._unpaired
        assert sampler
        return sampler

    def preload(self, device: torch.device) -> bool:
        """Keep the subjects on `device` and sample there, if it has room for them. Return whether it has."""
        samplers = [sampler for sampler in (self._paired, self._unpaired) if sampler]
        subjects = {subject.path: subject for sampler in samplers for subject in sampler.subjects}.values()
        if not fits_on_device(subjects, device):
            return False
        store = SubjectStore(device)
        store.preload(subjects)
        for sampler in samplers:
            sampler.store = store
        return True

    def __getitem__(self, key: tuple[int, float]) -> StepBatches:
        step_index, progress = key
        rng = np.random.default_rng([*self._seed, step_index])
        phase = self._initial_phase if progress < self._initial_phase_end else Phase.FULL
        # Fine-tuning uses the final patch size: small patches would degrade the generator's use of spatial context.
        size_progress = 1 if self._fine_tuning else progress
        paired = [self._paired.sample_batch(size_progress, rng)] if self._paired else []
        if self._is_bidirectional:
            paired += [batch.swap_direction() for batch in paired]
        unpaired = []
        if self._unpaired and phase is not Phase.WARM_UP:
            unpaired = self._unpaired.sample_batches(size_progress, rng)
        return StepBatches(phase, paired, unpaired, int(rng.integers(2**63)))
