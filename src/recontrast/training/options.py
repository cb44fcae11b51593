"""The options of a training run."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from recontrast.contrast import Contrast, parse_contrasts
from recontrast.datasets.discovery import discover_subjects
from recontrast.datasets.labels import load_label_scheme
from recontrast.datasets.subject import Subject
from recontrast.errors import UsageError
from recontrast.evaluation.held_out import validate_routes
from recontrast.models.card import UNetConfig
from recontrast.models.model import Model
from recontrast.preprocessing.checks import Check, parse_checks
from recontrast.preprocessing.tumour_labels import override_label_scheme
from recontrast.training.networks.vgg import DEFAULT_WEIGHTS
from recontrast.training.recipe import DEFAULT_RECIPE, Recipe, load_recipe
from recontrast.typing import PathLike

BUNDLED = "bundled"
ABLATION_COMPONENTS = ("adversarial", "cycle", "voxel", "gradient", "perceptual", "structural", "unpaired")
"""The valid items of `Options.without`: the six losses, and the unsupervised step."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `train`. Each corresponds to the command-line option of the same name.

    Attributes:
        recipe: The name of a built-in recipe, or a TOML file.
        sources: `--from`: the source contrasts of a fixed direction, as a list or as a string such as `"t1,t2"`.
        targets: `--to`: its target contrasts. If only one of the two is set, the other is the cohort's remainder.
        without: The losses to disable, or `unpaired` to disable the unsupervised step.
        paired_fraction: The fraction of the patients with paired scans that the supervised step uses.
        init: A model file to fine-tune, or `bundled`.
        val: A directory of validation subjects. By default, 10% of the paired patients are held out.
        labels: The label scheme of all tumour labels, as for `score`. By default, that of each subject's dataset.
        participant_labels: `--participant-label`: the patients of the cohort to use. By default, all.
        steps: The number of training steps. Defaults to the recipe's.
        minutes: The training time, instead of `steps`. It excludes preprocessing and the final scoring.
        pause_at: The step at which to stop, without changing the schedule, in order to resume later.
        seed: The seed of the initial weights and of the patch sampling.
        keep: The weights to export: the `best` in validation, or the `last`.
        routes: The sources to score with: `t1`; `main`, which adds all sets of three contrasts; or `all` subsets.
        vgg: The VGG16 weights: a Hugging Face repository id, or a file.
        terms: A text file with the data's terms of use and attribution, for the model card.
        cache: The directory of preprocessed subjects, which runs can share. Defaults to `output/cache`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        devices: The number of devices per node. Each additional process re-executes the calling script.
        workers: The number of data loader processes per device. By default 4 if the cohort exceeds a GPU, else 0.
        precision: `auto`, `bf16` or `fp32`.
        allow: The input checks to override, as for `synthesize`.
        resume: Continue from the run's checkpoint, if one exists.
        overwrite: Replace an existing run in the output directory.
    """

    recipe: PathLike = DEFAULT_RECIPE
    sources: str | Collection[Contrast | str] | None = None
    targets: str | Collection[Contrast | str] | None = None
    without: Collection[str] = ()
    paired_fraction: float = 1
    init: PathLike | None = None
    val: PathLike | None = None
    labels: PathLike | None = None
    participant_labels: Collection[str] = ()
    steps: int | None = None
    minutes: float | None = None
    pause_at: int | None = None
    seed: int = 0
    keep: str = "best"
    routes: str = "main"
    vgg: PathLike = DEFAULT_WEIGHTS
    terms: PathLike | None = None
    cache: PathLike | None = None
    device: str = "auto"
    devices: int | None = None
    workers: int | None = None
    precision: str = "auto"
    allow: Iterable[Check | str] = ()
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "allow", parse_checks(self.allow))  # an iterator can be consumed only once
        validate_routes(self.routes)
        if self.labels:
            load_label_scheme(self.labels)
        if self.steps is not None and self.minutes is not None:
            raise UsageError(f"expected --steps or --minutes, not both; got {self.steps} and {self.minutes}")
        durations = {"steps": self.steps, "minutes": self.minutes, "pause_at": self.pause_at}
        constraints = [
            *((name, "finite and above 0", value is None or 0 < value < math.inf) for name, value in durations.items()),
            ("seed", "in [0, 2^63)", 0 <= self.seed < 2**63),
            ("paired_fraction", "in [0, 1]", 0 <= self.paired_fraction <= 1),
            ("keep", "best or last", self.keep in ("best", "last")),
            ("workers", "in [0, 64]", 0 <= (self.workers or 0) <= 64),
            ("without", f"a subset of: {', '.join(ABLATION_COMPONENTS)}", {*self.without} <= {*ABLATION_COMPONENTS}),
        ]
        for name, expected, is_valid in constraints:
            if not is_valid:
                raise UsageError(f"{name} (--{name.replace('_', '-')}) must be {expected}, got {getattr(self, name)!r}")

    def find_subject_groups(self, cohort_path: PathLike) -> list[list[Subject]]:
        """Return the selected subjects in `cohort_path`, followed by those in `val` if it is set."""
        groups = [discover_subjects(cohort_path, participant_labels=self.participant_labels)]
        if self.val is not None:
            groups.append(discover_subjects(self.val))
        return [override_label_scheme(subjects, self.labels) for subjects in groups]

    def load_initial_model(self) -> Model | None:
        """Load the model that `init` names, or return None if it is unset."""
        return None if self.init is None else Model(None if str(self.init) == BUNDLED else self.init)

    def resolve_recipe(self, initial_model: Model | None) -> Recipe:
        """Load the recipe, and override it with these options and with `initial_model`'s architecture and direction."""
        recipe = load_recipe(self.recipe)
        overrides: dict[str, Any] = {}
        disabled = {*self.without, *(("squared", "lesion", "enhancement") if "voxel" in self.without else ())}
        if initial_model:
            architecture = initial_model.card.architecture
            if isinstance(architecture, UNetConfig):
                has_heads = len(architecture.widths) > 1 and recipe.generator.heads
                architecture = architecture.model_copy(update={"heads": has_heads})
            overrides["generator"] = architecture
            if not architecture.heads:
                disabled |= {"segmentation", "uncertainty"}
            if (direction := initial_model.card.route) and not (recipe.sources or recipe.targets):
                overrides |= {"from": direction.sources, "to": direction.targets}
        if self.sources or self.targets:
            overrides |= {"from": parse_contrasts(self.sources), "to": parse_contrasts(self.targets)}
        overrides["losses"] = {name: 0 for name, _ in recipe.losses if name in disabled}
        if recipe.unpaired:
            overrides["unpaired"] = {name: 0 for name in ("adversarial", "cycle") if disabled & {name, "unpaired"}}
        return recipe.with_overrides(overrides)

    def to_cli_flags(self, device_count: int) -> dict[str, object]:
        """Return the options that affect the weights and scores, by command-line flag. None omits a flag."""
        return {
            "--val": self.val,
            "--labels": self.labels,
            "--participant-label": "..." if self.participant_labels else None,  # ids are not published in the card
            "--recipe": self.recipe,
            "--from": ",".join(parse_contrasts(self.sources)) or None,
            "--to": ",".join(parse_contrasts(self.targets)) or None,
            "--without": list(self.without),
            "--paired-fraction": self.paired_fraction if self.paired_fraction < 1 else None,
            "--init": self.init,
            "--steps": self.steps,
            "--minutes": self.minutes,
            "--pause-at": self.pause_at,
            "--seed": self.seed,
            "--keep": self.keep if self.keep != "best" else None,
            "--routes": self.routes if self.routes != "main" else None,
            "--vgg": self.vgg if self.vgg != DEFAULT_WEIGHTS else None,
            "--devices": device_count if device_count > 1 else None,
            "--terms": self.terms,
            "--allow": sorted(self.allow),
        }
