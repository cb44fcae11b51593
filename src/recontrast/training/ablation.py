"""The ablation study: training runs that each omit one loss or the unsupervised step, over several seeds."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recontrast.errors import RecontrastError, UsageError
from recontrast.io.atomic import write_atomically
from recontrast.io.inputs import protect_inputs
from recontrast.models.model import Model
from recontrast.training.ablation_table import FULL_VARIANT, write_ablation_table
from recontrast.training.cohort import get_run_identity, load_cohort
from recontrast.training.distributed import make_fabric
from recontrast.training.options import ABLATION_COMPONENTS, Options
from recontrast.training.run import MODEL_FILE_NAME, train
from recontrast.typing import PathLike
from recontrast.utils.progress import open_progress_display

_PLAN_VERSION = 1
_MAX_SEED_COUNT = 100
_FIXED_OPTIONS: dict[str, Any] = {"keep": "last", "routes": "t1", "resume": True, "devices": 1}
_RESERVED_OPTION_NAMES = {*_FIXED_OPTIONS, "seed", "without", "minutes", "pause_at", "overwrite"}


def ablate(cohort: PathLike, output: PathLike, *, seeds: int = 3, **keywords: Any) -> Path:
    """Train the full recipe and one variant without each component, and return the path of the results table.

    A repeated call trains only the unfinished runs. Concurrent calls divide the runs between them.

    Args:
        cohort: As for `train`.
        output: The output directory for the runs, `ablation.md` and `ablation.csv`.
        seeds: The number of runs per variant. Confidence intervals require at least 2.
        **keywords: The fields of `Options` that are common to all runs, such as `init` and `steps`.
    """
    if reserved_names := sorted(_RESERVED_OPTION_NAMES & keywords.keys()):
        raise UsageError(f"ablate does not accept {', '.join(reserved_names)}: it sets these options for each run")
    if not 2 <= seeds <= _MAX_SEED_COUNT:
        raise UsageError(f"seeds (--seeds) must be in [2, {_MAX_SEED_COUNT}], got {seeds}")
    output_directory = Path(output).expanduser()
    options = Options(**keywords)
    options = replace(options, cache=options.cache or output_directory / "cache", **_FIXED_OPTIONS)
    variants = _plan_variants(cohort, output_directory, options)
    directories = {(name, seed): output_directory / f"{name}-seed{seed}" for seed in range(seeds) for name in variants}
    for blocking in (False, True):  # the first pass skips runs that another process has locked; the second waits
        for run_number, ((name, seed), run_directory) in enumerate(directories.items(), start=1):
            try:
                lock = FileLock(run_directory / ".claim").acquire(blocking=blocking)
            except Timeout:
                continue
            with lock:
                if not (run_directory / MODEL_FILE_NAME).exists():
                    with open_progress_display() as display:
                        display.log_message(f"Run {run_number} of {len(directories)}: {run_directory.name}")
                    train(cohort, run_directory, **vars(replace(options, without=variants[name], seed=seed)))
    cards = {
        name: [Model(directories[name, seed] / MODEL_FILE_NAME).card for seed in range(seeds)] for name in variants
    }
    with protect_inputs(cohort):
        return write_ablation_table(cards, output_directory)


def _plan_variants(cohort_path: PathLike, output_directory: Path, options: Options) -> dict[str, list[str]]:
    """Validate the cohort and `output_directory`, and return the `without` option of each variant, by name."""
    initial_model = options.load_initial_model()
    full_recipe = options.resolve_recipe(initial_model)
    fabric = make_fabric(options.device, options.precision, options.devices)
    subject_groups = options.find_subject_groups(cohort_path)
    with open_progress_display() as display:
        cohort = load_cohort(subject_groups, output_directory, options, full_recipe, initial_model, fabric, display)
    if not (cohort.paired and cohort.validation):
        raise RecontrastError(
            "an ablation requires paired subjects for both training and validation, "
            f"got {len(cohort.paired)} and {len(cohort.validation)}"
        )
    plan = {"format_version": _PLAN_VERSION, "recipe": full_recipe.to_dict(), "number of steps": options.steps}
    _write_or_verify_plan(plan | get_run_identity(cohort, options, initial_model), output_directory)
    return {FULL_VARIANT: []} | {
        f"without-{component}": [component]
        for component in ABLATION_COMPONENTS
        if replace(options, without=[component]).resolve_recipe(initial_model) != full_recipe
        and (component != "unpaired" or cohort.unsupervised)
    }


def _write_or_verify_plan(plan: dict[str, Any], output_directory: Path) -> None:
    """Write `plan` to `plan.json` if that file is missing. Raise if the stored plan differs."""
    plan_path = output_directory / "plan.json"
    if not plan_path.exists():
        write_atomically({plan_path: lambda path: path.write_text(json.dumps(plan), encoding="utf-8")}, overwrite=True)
    try:
        stored_plan = json.loads(plan_path.read_bytes())
    except ValueError as error:
        raise RecontrastError(f"{plan_path}: invalid JSON; delete the file if the options are unchanged") from error
    for name, value in stored_plan.items():
        if not _matches_stored_value(plan.get(name), value):
            raise RecontrastError(
                f"{output_directory} contains an ablation with a different {name}; "
                "pass the original options, or use another output directory"
            )


def _matches_stored_value(current: Any, stored: Any) -> bool:
    """Compare recursively, ignoring keys that only `current` has, since a later release may add settings."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(_matches_stored_value(current.get(name), value) for name, value in stored.items())
    return bool(current == stored)
