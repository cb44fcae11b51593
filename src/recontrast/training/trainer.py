"""The method-independent training loop: learning rate schedule, validation, logging and checkpointing."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

from recontrast.errors import RecontrastError
from recontrast.training.checkpoint import CheckpointManager, History
from recontrast.training.data.dataset import StepBatches, StepDataset
from recontrast.training.methods.base import TrainingMethod
from recontrast.training.monitoring import SELECTION_METRIC, TrainingLogger
from recontrast.training.recipe import OptimizerConfig, Recipe
from recontrast.training.signals import defer_signals, ignore_stop_signals, make_signal_exception
from recontrast.utils.progress import ProgressDisplay

_CHECKPOINT_INTERVAL_SECONDS = 300
_MAX_CONSECUTIVE_OVERFLOWS = 20
_DEFAULT_GPU_WORKER_COUNT = 4


@dataclass(frozen=True)
class TrainingDuration:
    """The length of a run.

    Attributes:
        steps: The total number of steps. Ignored if `minutes` is set.
        minutes: The total training time.
        pause_at: The step at which to stop early, without changing the schedule.
    """

    steps: int
    minutes: float | None = None
    pause_at: int | None = None

    def get_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the run after `step` steps and `seconds` of training."""
        return seconds / (60 * self.minutes) if self.minutes else step / self.steps

    def is_paused(self, step: int) -> bool:
        """Return whether `step` has reached `pause_at`."""
        return self.pause_at is not None and step >= self.pause_at


def compute_learning_rate_factor(progress: float, config: OptimizerConfig) -> float:
    """Return the fraction of the peak learning rate at `progress`: linear warm-up, plateau, and linear decay to 0."""
    warm_up_factor = 0.1 + progress / config.warm_up if config.warm_up else 1
    decay_factor = (1 - progress) / config.decay if config.decay else 1
    return min(warm_up_factor, 1, decay_factor)


@contextmanager
def _open_data_loader(
    dataset: StepDataset, keys: Iterable[tuple[int, float]], worker_count: int
) -> Iterator[Iterator[StepBatches]]:
    """Yield an iterator over the items of `dataset` at `keys`, prefetched by `worker_count` processes."""
    loader = iter(DataLoader(dataset, None, sampler=keys, num_workers=worker_count, worker_init_fn=ignore_stop_signals))
    try:
        yield loader
    finally:
        if worker_count:  # the workers ignore Python's SIGTERM at exit, and torch has no public shutdown method
            loader._shutdown_workers()  # type: ignore[attr-defined]


@dataclass
class Trainer:
    """Runs the steps of `method` and records them in `history`. All ranks follow the same control flow.

    Attributes:
        logger: None except on rank 0.
        compute_validation_scores: Returns the generator's scores by name; empty without validation subjects.
    """

    fabric: Fabric
    recipe: Recipe
    method: TrainingMethod
    history: History
    checkpoints: CheckpointManager
    logger: TrainingLogger | None
    display: ProgressDisplay
    compute_validation_scores: Callable[[], dict[str, float]]

    def fit(self, duration: TrainingDuration, worker_count: int | None) -> None:
        """Train until `duration` ends or pauses, or a stop signal arrives.

        `worker_count` loader processes sample on the CPU. If it is None, a GPU with room for the cohort samples itself.
        A checkpoint is saved in each of these cases, and every `_CHECKPOINT_INTERVAL_SECONDS`.
        """
        if worker_count is None:
            is_sampled_in_process = self.fabric.device.type == "cpu" or self.method.steps.preload(self.fabric.device)
            worker_count = 0 if is_sampled_in_process else _DEFAULT_GPU_WORKER_COUNT
        history = self.history
        overflow_count = 0
        checkpoint_seconds = history.seconds
        start_time = time.monotonic() - history.seconds
        progress = duration.get_progress(history.step, history.seconds)
        keys = ((step, duration.get_progress(step, history.seconds)) for step in itertools.count(history.step))
        with defer_signals() as received_signals, _open_data_loader(self.method.steps, keys, worker_count) as loader:
            while progress < 1 and not duration.is_paused(history.step):
                batches = next(loader).to(self.fabric.device)
                losses = self.method.step(batches, compute_learning_rate_factor(progress, self.recipe.optimiser))
                history.recent.append(losses)
                history.step += 1
                history.seconds, stop_signal = self._synchronize_ranks(
                    time.monotonic() - start_time, max(received_signals, default=0)
                )
                progress = duration.get_progress(history.step, history.seconds)
                is_finished = progress >= 1
                overflow_count = 0 if losses else overflow_count + 1
                if overflow_count >= _MAX_CONSECUTIVE_OVERFLOWS or (is_finished and overflow_count == history.step):
                    raise RecontrastError(
                        f"training diverged at step {history.step}: the last {overflow_count} steps had non-finite "
                        "gradients. Any checkpoint predates them. Lower the recipe's learning rates."
                    )
                if is_finished or history.step % self.recipe.validate_every == 0:
                    self.validate_and_log()
                is_checkpoint_due = losses and history.seconds - checkpoint_seconds >= _CHECKPOINT_INTERVAL_SECONDS
                if is_checkpoint_due or is_finished or stop_signal or duration.is_paused(history.step):
                    self.checkpoints.save(self.fabric, self.method.get_checkpoint_parts(), history)
                    checkpoint_seconds = history.seconds
                self.display.update_step(history.step, progress)
                if stop_signal:
                    self.display.log_message(f"Stopped at step {history.step}; continue with --resume")
                    raise make_signal_exception(stop_signal)
        if received_signals:  # delivered during the validation or checkpointing of the last step
            raise make_signal_exception(received_signals[0])

    def validate_and_log(self) -> None:
        """Validate the generator, record its weights if it scores best, and log the mean losses since the last row."""
        history = self.history
        scores = self.compute_validation_scores()
        if scores and scores[SELECTION_METRIC] >= history.best_score:
            weights = self.method.generator.state_dict()
            history.best_step = history.step
            history.best_score = scores[SELECTION_METRIC]
            history.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        step_losses = [losses for losses in history.recent if losses]
        mean_losses = {
            name: fmean(values)
            for name in self.method.loss_names
            if (values := [losses[name] for losses in step_losses if name in losses])
        }
        skipped_count = len(history.recent) - len(step_losses)
        row = {"step": history.step, "minutes": history.seconds / 60, "skipped": skipped_count} | mean_losses | scores
        history.rows.append(row)
        history.recent = []
        self.display.log_message("  ".join(f"{name} {round(value, 3)}" for name, value in row.items()))
        if self.logger:
            self.logger.write_rows(history.rows)

    def _synchronize_ranks(self, elapsed_seconds: float, signal_number: int) -> tuple[float, int]:
        """Return the maxima of `elapsed_seconds` and `signal_number` (0 for none) over all ranks."""
        if self.fabric.world_size == 1:  # the reduction would synchronise with the device
            return elapsed_seconds, signal_number
        values = torch.tensor([elapsed_seconds, signal_number], dtype=torch.float64)
        maxima = self.fabric.all_reduce(values, reduce_op="max")
        assert isinstance(maxima, torch.Tensor)
        return maxima[0].item(), int(maxima[1])
