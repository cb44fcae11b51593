"""Discovering, caching and splitting the subjects of a run, as its options specify."""

from pathlib import Path
from typing import Any

from lightning_fabric import Fabric

from recontrast.datasets.subject import Subject
from recontrast.models.model import Model
from recontrast.preprocessing.checks import parse_checks
from recontrast.training.data.cache import build_cache
from recontrast.training.data.split import CohortSplit, split_cohort
from recontrast.training.options import Options
from recontrast.training.recipe import Recipe
from recontrast.utils.progress import ProgressDisplay


def load_cohort(
    subject_groups: list[list[Subject]],
    output_directory: Path,
    options: Options,
    recipe: Recipe,
    initial_model: Model | None,
    fabric: Fabric,
    display: ProgressDisplay,
) -> CohortSplit:
    """Preprocess and cache `subject_groups`, the result of `Options.find_subject_groups`. Return their split."""
    cache_directory = Path(options.cache or output_directory / "cache").expanduser()
    subjects = [subject for group in subject_groups for subject in group]  # one error lists both groups' faults
    start_index = fabric.global_rank * len(subjects) // fabric.world_size
    with display.track_progress("Preprocessing", len(subjects)) as advance_progress:
        entries = build_cache(subjects, cache_directory, parse_checks(options.allow), advance_progress, start_index)
    training_count = len(subject_groups[0])
    validation = entries[training_count:] if len(subject_groups) > 1 else None
    initial_card = initial_model.card if initial_model else None
    cohort = split_cohort(entries[:training_count], validation, recipe, options.paired_fraction, initial_card)
    for note in cohort.notes:
        display.log_message(note)
    precision = "bf16" if "bf16" in fabric.strategy.precision.precision else "fp32"
    display.log_message(
        f"{len(cohort.training)} subjects to train on, {len(cohort.paired)} of them paired, and "
        f"{len(cohort.validation)} to validate on; {fabric.world_size} × {fabric.device.type}, {precision}"
    )
    return cohort


def get_run_identity(cohort: CohortSplit, options: Options, initial_model: Model | None) -> dict[str, Any]:
    """Return the values, other than the recipe, that must match when a run is resumed. The keys are stored."""
    groups = {"cohort": cohort.training, "paired fraction": cohort.paired, "validation set": cohort.validation}
    return {"seed": options.seed, "starting model": initial_model.id if initial_model else None} | {
        name: [{contrast.value: value for contrast, value in entry.fingerprints.items()} for entry in group]
        for name, group in groups.items()
    }
