"""The schema of recipes, the TOML files that configure training. `recipes/` documents the keys."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from recontrast.contrast import Contrast, join_labels, parse_contrasts
from recontrast.errors import RecontrastError, UsageError, summarize_error
from recontrast.models.card import Architecture
from recontrast.typing import PathLike
from recontrast.utils.schema import StrictModel, format_validation_error

DEFAULT_RECIPE = "dual-cyclegan"

_MAX_FILE_BYTES = 2**16
_MIN_VGG_PATCH_SIZE = 16  # VGG16 downsamples by 2 four times
_MIN_DISCRIMINATOR_PATCH_SIZE = 24  # a discriminator downsamples by 2 three times, then crops two voxels

_Fraction = Annotated[float, Field(ge=0, le=1)]
_ProperFraction = Annotated[float, Field(ge=0, lt=1)]
_Weight = Annotated[float, Field(ge=0)]
_LearningRate = Annotated[float, Field(gt=0, le=1)]
_Width = Annotated[int, Field(ge=1, le=2048)]


class SamplingConfig(StrictModel):
    """The patch size, the batch size, and the distribution of patches and source contrasts."""

    patch: int = Field(ge=8, le=256)
    final_patch: int = Field(ge=8, le=256)
    batch: int = Field(ge=1, le=256)
    tumour_centred: _Fraction = 0
    core_draws: int = Field(1, ge=1, le=100)
    hide_t1c: _Fraction = 0
    flip_tumours: bool = False
    t1_alone: _Fraction = 0
    all_but_one: _Fraction = 0
    sharp_first: float = Field(0, ge=0, le=10)
    profile_noise: _Weight = 0

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        if self.t1_alone + self.all_but_one > 1:
            raise ValueError(f"t1_alone + all_but_one must be at most 1, got {self.t1_alone + self.all_but_one:g}")
        return self


class AugmentationConfig(StrictModel):
    """The augmentation of paired patches.

    Attributes:
        warped: The probability of a warp.
        turn: The maximum rotation about each axis, in degrees.
        stretch: The maximum absolute log scale factor along each axis.
        elastic: The maximum standard deviation of the elastic displacements, in mm.
        rescanned: The probability of intensity augmentation, per source contrast. The remaining fields configure it.
        shading: The standard deviation of the bias field's log gain.
        coil: The probability of the radial gain of a receive array without normalisation.
        contrast: The standard deviation of log gamma.
        thick: The probability of thick slices.
        noisy: The probability of Gaussian noise.
    """

    warped: _Fraction = 0
    turn: float = Field(0, ge=0, le=45)
    stretch: float = Field(0, ge=0, le=0.3)
    elastic: float = Field(0, ge=0, le=10)
    rescanned: _Fraction = 0
    shading: float = Field(0, ge=0, le=0.5)
    coil: _Fraction = 0
    contrast: float = Field(0, ge=0, le=0.5)
    thick: _Fraction = 0
    noisy: _Fraction = 0


class LossWeights(StrictModel):
    """The loss weights of the supervised step."""

    adversarial: _Weight = 0
    cycle: _Weight = 0
    voxel: _Weight
    squared: _Weight = 0
    gradient: _Weight = 0
    perceptual: _Weight = 0
    structural: _Weight
    lesion: _Weight = 0
    enhancement: _Weight = 0
    segmentation: _Weight = 0
    uncertainty: _Weight = 0

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not any(weight for _, weight in self):
            raise ValueError("all weights are 0; expected at least one positive weight")
        return self


class CycleConfig(StrictModel):
    """The weights of the terms of the cycle-consistency loss. The defaults are the paper's."""

    voxel: _Weight = 1
    squared: _Weight = 0
    gradient: _Weight = 0
    structural: _Weight = 0
    lesion: _Weight = 0
    enhancement: _Weight = 0
    back_translation: bool = False

    @property
    def weights(self) -> dict[str, float]:
        """The non-zero weights, by loss name."""
        return {name: weight for name, weight in self if weight and name != "back_translation"}

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not self.weights:
            raise ValueError("all weights are 0; to disable the cycle loss, set cycle = 0 in [losses] and [unpaired]")
        return self


class UnpairedConfig(StrictModel):
    """The loss weights of the unsupervised step, and its batch size relative to the supervised step's."""

    adversarial: _Weight
    never_paired: _Weight = 0
    cycle: _Weight
    batch_share: float = Field(gt=0, le=8)


class FewTumoursConfig(StrictModel):
    """With fewer than `below` labelled tumours, `tumour_centred` applies and all other tumour weighting is off."""

    below: int = Field(ge=0)
    tumour_centred: _Fraction


class DiscriminatorConfig(StrictModel):
    """The discriminators' architecture, learning rate, replay buffer capacity and warm-up fraction."""

    widths: tuple[_Width, _Width, _Width, _Width]
    instance_norm: bool
    rate: _LearningRate
    pool: int = Field(ge=0, le=1000)
    warm_up: _ProperFraction


class OptimizerConfig(StrictModel):
    """The generators' optimisers and the learning rate schedule."""

    muon_rate: _Fraction
    adam_rate: _LearningRate
    adam_betas: tuple[_ProperFraction, _ProperFraction] = (0.9, 0.99)
    weight_decay: _Fraction
    clip: _Weight = 1
    warm_up: _Fraction
    decay: _Fraction
    fine_tuning: _LearningRate = 0.2


def _parse_contrasts(names: Any) -> list[Contrast]:
    try:
        return parse_contrasts(names)
    except (UsageError, TypeError) as error:
        raise ValueError(f"expected a list of contrasts from {', '.join(Contrast)}, got {names!r}") from error


_Contrasts = Annotated[list[Contrast], BeforeValidator(_parse_contrasts)]


class Recipe(StrictModel):
    """All settings of a training run. Fields with defaults are optional in the file."""

    format_version: Literal[1]
    method: Literal["supervised", "dual-cyclegan"]
    steps: int | None = Field(None, ge=1)
    epochs: int | None = Field(None, ge=1)
    validate_every: int = Field(250, ge=1)
    sources: _Contrasts = Field([], alias="from")
    targets: _Contrasts = Field([], alias="to")
    supervised_warm_up: _ProperFraction = 0
    separate_generators: bool = False
    image_range: float = Field(1, gt=0, le=255)
    perceptual_slices: int = Field(1, ge=1, le=256)
    generator: Architecture
    discriminator: DiscriminatorConfig | None = None
    sampling: SamplingConfig
    augmentation: AugmentationConfig | None = None
    losses: LossWeights
    cycle: CycleConfig = CycleConfig()
    unpaired: UnpairedConfig | None = None
    few_tumours: FewTumoursConfig | None = None
    optimiser: OptimizerConfig

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(f"expected either steps or epochs, got steps={self.steps} and epochs={self.epochs}")
        if overlap := [contrast for contrast in self.sources if contrast in self.targets]:
            raise ValueError(f"{join_labels(overlap)} is in both `from` and `to`; expected disjoint lists")
        if len(Contrast) in (len(self.sources), len(self.targets)):
            raise ValueError(
                f"`from` and `to` must each have at most {len(Contrast) - 1} contrasts, got {len(Contrast)}"
            )
        if self.separate_generators and not (self.sources or self.targets):
            raise ValueError("separate_generators requires a fixed direction; set `from` or `to`")
        cyclegan_settings = (self.discriminator, self.unpaired, self.separate_generators, self.supervised_warm_up)
        if self.method == "supervised" and any((*cyclegan_settings, self.losses.adversarial, self.losses.cycle)):
            raise ValueError('cycle, discriminator and unpaired settings require method = "dual-cyclegan"')
        if self.adversarial and not self.discriminator:
            raise ValueError("an adversarial loss requires a [discriminator] section")
        if len({self.generator.heads, bool(self.losses.segmentation), bool(self.losses.uncertainty)}) > 1:
            raise ValueError("generator.heads, losses.segmentation and losses.uncertainty must be enabled together")
        return self

    @model_validator(mode="after")
    def _validate_patch_sizes(self) -> Self:
        stride = self.generator.stride
        min_size = _MIN_VGG_PATCH_SIZE if self.losses.perceptual else stride
        if self.adversarial:
            min_size = _MIN_DISCRIMINATOR_PATCH_SIZE
        for name, size in (("patch", self.sampling.patch), ("final_patch", self.sampling.final_patch)):
            if size % stride or size < min_size:
                raise ValueError(f"sampling.{name} must be a multiple of {stride} and at least {min_size}, got {size}")
        return self

    @property
    def adversarial(self) -> bool:
        """Whether either step has an adversarial loss."""
        return bool(self.losses.adversarial or (self.unpaired and self.unpaired.adversarial))

    @property
    def unsupervised(self) -> bool:
        """Whether there is an unsupervised step."""
        return bool(self.unpaired and (self.unpaired.adversarial or self.unpaired.cycle))

    def adjust_for_tumour_count(self, tumour_count: int) -> Self:
        """Return this recipe, with tumour weighting disabled if `tumour_count` < `few_tumours.below`."""
        if not self.few_tumours or tumour_count >= self.few_tumours.below:
            return self
        sampling_overrides = {
            "tumour_centred": self.few_tumours.tumour_centred,
            "core_draws": 1,
            "hide_t1c": 0,
            "flip_tumours": False,
        }
        loss_overrides = {"lesion": 0, "enhancement": 0}
        overrides = {
            "sampling": sampling_overrides,
            "losses": loss_overrides | {"segmentation": 0},
            "cycle": loss_overrides,
        }
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in overrides.items()}
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings under their TOML keys."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def with_overrides(self, overrides: dict[str, Any]) -> "Recipe":
        """Return a validated copy with `overrides` applied. A dictionary value is merged into its section."""
        settings = self.to_dict()
        merged = {
            name: settings.get(name, {}) | value if isinstance(value, dict) else value
            for name, value in overrides.items()
        }
        try:
            return Recipe.model_validate(settings | merged)
        except ValidationError as error:
            raise UsageError(format_validation_error(error)) from error


def list_built_in_recipes() -> dict[str, Path]:
    """Return the paths of the built-in recipes, by name."""
    return {path.stem: path for path in sorted(Path(str(files("recontrast.training") / "recipes")).glob("*.toml"))}


def find_recipe(source: PathLike) -> Path:
    """Return the path of `source`, which is the name of a built-in recipe or the path of a TOML file."""
    path = list_built_in_recipes().get(str(source), Path(source).expanduser())
    if not path.is_file():
        raise UsageError(
            f"{source}: no such recipe; expected a TOML file or one of: {', '.join(list_built_in_recipes())}"
        )
    return path


def load_recipe(source: PathLike) -> Recipe:
    """Read and validate `source`, which is the name of a built-in recipe or the path of a TOML file."""
    path = find_recipe(source)
    if (byte_count := path.stat().st_size) > _MAX_FILE_BYTES:
        raise RecontrastError(f"{path}: it has {byte_count:,} bytes; expected a recipe of at most {_MAX_FILE_BYTES:,}")
    try:
        return Recipe.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise RecontrastError(f"{path}: {format_validation_error(error)}") from error
    except UnicodeDecodeError as error:
        raise RecontrastError(f"{path}: not UTF-8 text; save the file as UTF-8") from error
    except (OSError, ValueError, RecursionError) as error:  # tomllib recurses into nested arrays and tables
        raise RecontrastError(f"{path}: not readable as TOML ({summarize_error(error)})") from error
