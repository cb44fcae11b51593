"""One training run, in three steps: setup, fit and export."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning_fabric import Fabric

from recontrast.errors import RecontrastError, translate_memory_errors
from recontrast.io.atomic import remove_path
from recontrast.io.inputs import protect_inputs, require_unprotected
from recontrast.models.card import ModelCard
from recontrast.models.model import Model
from recontrast.preprocessing import network_input
from recontrast.training.card_builder import describe_training_data, format_command_line, get_earlier_stages, read_terms
from recontrast.training.checkpoint import CheckpointManager, History, get_checkpoint_paths
from recontrast.training.cohort import get_run_identity, load_cohort
from recontrast.training.data.split import CohortSplit
from recontrast.training.distributed import make_fabric, translate_distributed_errors
from recontrast.training.export import export_model, load_generator
from recontrast.training.methods import build_method
from recontrast.training.methods.base import MethodConfig, TrainingMethod
from recontrast.training.monitoring import LOG_FILE_NAME, TrainingLogger, render_sample_slices, validate_patches
from recontrast.training.networks.vgg import load_vgg
from recontrast.training.options import Options
from recontrast.training.recipe import Recipe
from recontrast.training.trainer import Trainer, TrainingDuration
from recontrast.typing import PathLike
from recontrast.utils.progress import ProgressDisplay, open_progress_display

MODEL_FILE_NAME = "model.onnx"

_MEMORY_REMEDY = "lower the recipe's batch, patch or final_patch"


@dataclass(frozen=True)
class TrainingRun:
    """The state that `setup_run` passes to `fit_generator` and `export_run`.

    Attributes:
        terms: The training data's terms of use, for the model card.
        is_resuming: Whether `output_directory` has a checkpoint to restore.
    """

    options: Options
    output_directory: Path
    recipe: Recipe
    initial_model: Model | None
    terms: str
    fabric: Fabric
    display: ProgressDisplay
    cohort: CohortSplit
    method: TrainingMethod
    is_resuming: bool


def train(cohort: PathLike, output: PathLike, **keywords: Any) -> Path:
    """Train a generator, score it on held-out patients, and return the path of `output/model.onnx`.

    Args:
        cohort: A directory of subjects with one to four scans each, or a manifest written by `scan`.
        output: The run's output directory.
        **keywords: The fields of `Options`.

    Example:
        >>> train("site", "run", init="bundled", minutes=30)
        PosixPath('run/model.onnx')
    """
    options = Options(**keywords)
    with (
        translate_distributed_errors(),
        translate_memory_errors(_MEMORY_REMEDY),
        setup_run(cohort, Path(output).expanduser(), options) as run,
    ):
        history = fit_generator(run)
        command = format_command_line(cohort, {"-o": output, **options.to_cli_flags(run.fabric.world_size)})
        return export_run(run, history, command)


@contextmanager
def setup_run(cohort_path: PathLike, output_directory: Path, options: Options) -> Iterator[TrainingRun]:
    """Validate the inputs, preprocess the cohort, launch the ranks and build the method.

    `output_directory` is locked until the context exits.
    """
    initial_model = options.load_initial_model()
    terms = read_terms(options.terms)
    recipe = options.resolve_recipe(initial_model)
    fabric = make_fabric(options.device, options.precision, options.devices)
    _check_existing_run(output_directory, options)  # fail before preprocessing; repeated below under the lock
    subject_groups = options.find_subject_groups(cohort_path)
    vgg = load_vgg(options.vgg) if recipe.losses.perceptual else None
    with open_progress_display(quiet=not fabric.is_global_zero) as display, ExitStack() as exit_stack:
        input_files = (cohort_path, options.val, options.recipe, options.terms, options.vgg, options.labels)
        scan_files = (location for group in subject_groups for subject in group for location in subject.files.values())
        model_path = initial_model.path if initial_model else None
        exit_stack.enter_context(protect_inputs(*input_files, model_path, *scan_files))
        require_unprotected(output_directory / name for name in (MODEL_FILE_NAME, LOG_FILE_NAME))
        cohort = load_cohort(subject_groups, output_directory, options, recipe, initial_model, fabric, display)
        label_warnings = Counter(entry.label_warning for entry in (*cohort.training, *cohort.validation))
        for warning, subject_count in label_warnings.items():
            if warning:
                display.log_message(f"Warning: for {subject_count} of the subjects, {warning}; set --labels")
        if fabric.is_global_zero:
            exit_stack.enter_context(_lock_directory(output_directory))
        is_resuming = _check_existing_run(output_directory, options)
        fabric.launch()
        initial_generator = load_generator(initial_model.path) if initial_model else None
        tumour_count = _count_tumours(cohort, initial_model)
        adjusted_recipe = recipe.adjust_for_tumour_count(tumour_count)
        if adjusted_recipe != recipe:
            display.log_message(f"Lesion weighting is disabled: only {tumour_count} paired subjects have tumour labels")
        method = build_method(MethodConfig(fabric, adjusted_recipe, cohort, options.seed, initial_generator, vgg))
        yield TrainingRun(
            options, output_directory, recipe, initial_model, terms, fabric, display, cohort, method, is_resuming
        )


def fit_generator(run: TrainingRun) -> History:
    """Restore the checkpoint if `run` is resuming, train `run.method`, and return the history."""
    method = run.method
    identity = get_run_identity(run.cohort, run.options, run.initial_model)
    checkpoints = CheckpointManager(run.output_directory, run.recipe, identity)
    history = History()
    if run.is_resuming:
        history = checkpoints.restore(method.get_checkpoint_parts(), run.display.log_message)
    elif run.fabric.is_global_zero:
        for stale_path in get_checkpoint_paths(run.output_directory):
            remove_path(stale_path)
    with ExitStack() as exit_stack:
        logger = None
        if run.fabric.is_global_zero:
            render_image = partial(render_sample_slices, method.generator, run.fabric, run.cohort)
            logger = TrainingLogger(run.output_directory, method.loss_names, history.rows, render_image)
            exit_stack.enter_context(closing(logger))
        compute_scores = partial(validate_patches, method.generator, run.fabric, run.cohort, run.recipe.sampling)
        trainer = Trainer(run.fabric, run.recipe, method, history, checkpoints, logger, run.display, compute_scores)
        if run.initial_model and run.initial_model.card.architecture == run.recipe.generator and not history.rows:
            trainer.validate_and_log()  # the initial weights are a candidate for `keep="best"`, unless heads were added
        trainer.fit(_resolve_duration(run), run.options.workers)
    return history


def export_run(run: TrainingRun, history: History, command: str) -> Path:
    """Write the weights that `options.keep` selects to a model file, with `command` in its card. Return its path."""
    exported_step = history.step
    if run.options.keep == "best" and history.best_step is not None and history.best_step != history.step:
        run.method.generator.load_state_dict(history.best_weights)
        exported_step = history.best_step
        run.display.log_message(f"Exporting the weights of step {exported_step}, the best in validation; see --keep")
    card = ModelCard(
        preparation=network_input.PREPROCESSING_VERSION,
        contrasts=run.cohort.contrasts,
        route=run.cohort.direction,
        architecture=run.recipe.generator,
        stride=run.recipe.generator.stride,
        halo=run.recipe.generator.halo,
        command=command,
        recipe=run.recipe.to_dict(),
        earlier=get_earlier_stages(run.initial_model),
        steps=history.step,
        kept_step=exported_step,
        minutes=round(history.seconds / 60, 1),
        data=describe_training_data(run.terms, run.cohort.training, run.initial_model),
        scores=[],
    )
    path = run.output_directory / MODEL_FILE_NAME
    export_model(run.fabric, run.method.generator, card, run.cohort.validation, path, run.display, run.options.routes)
    return path


def _check_existing_run(output_directory: Path, options: Options) -> bool:
    """Return whether a checkpoint will be resumed. Raise if a run exists that is neither resumed nor overwritten."""
    has_checkpoint = any(path.exists() for path in get_checkpoint_paths(output_directory))
    if options.resume and has_checkpoint:
        return True
    # With `resume`, a log without a checkpoint is from a run that was killed early, and may be replaced.
    file_names = (MODEL_FILE_NAME,) if options.resume else (MODEL_FILE_NAME, LOG_FILE_NAME)
    if (has_checkpoint or any((output_directory / name).exists() for name in file_names)) and not options.overwrite:
        raise RecontrastError(
            f"{output_directory} already contains a run; continue it with --resume, or replace it with --overwrite"
        )
    return False


def _lock_directory(output_directory: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(output_directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise RecontrastError(
            f"another process is training in {output_directory}; wait for it, or use another output directory"
        ) from None


def _count_tumours(cohort: CohortSplit, initial_model: Model | None) -> int:
    """Count the paired subjects with tumour labels, plus the training subjects of an `initial_model` with heads."""
    tumour_count = sum(len(entry.tumour_voxels) > 0 for entry in cohort.paired)
    if initial_model and initial_model.card.architecture.heads:
        tumour_count += len(initial_model.card.data.subjects)
    return tumour_count


def _resolve_duration(run: TrainingRun) -> TrainingDuration:
    step_count = run.options.steps or run.recipe.steps
    if step_count is None:
        assert run.recipe.epochs
        global_batch_size = run.recipe.sampling.batch * run.fabric.world_size
        step_count = math.ceil(run.recipe.epochs * len(run.cohort.training) / global_batch_size)
    return TrainingDuration(step_count, run.options.minutes, run.options.pause_at)
