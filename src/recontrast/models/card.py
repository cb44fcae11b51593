"""The model card: the metadata stored in a model file."""

from collections.abc import Collection
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from recontrast.contrast import Contrast
from recontrast.models.calibration import DirectionCorrection, SiteCalibration
from recontrast.utils.schema import StrictModel

METADATA_KEY = "recontrast.card"
FORMAT_VERSION: Final = 3

_MAX_HALO = 4096


class UNetConfig(StrictModel):
    """The architecture of the U-Net generator.

    Attributes:
        widths: The channel counts at 1/2, 1/4, 1/8... of the resolution.
        blocks: The residual block counts of the encoder and decoder: 1/2, 1/4, 1/8, 1/4, 1/2 for three widths.
        heads: Whether it has the tumour segmentation and uncertainty heads.
    """

    widths: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(min_length=1, max_length=5)
    blocks: tuple[Annotated[int, Field(ge=0, le=32)], ...]
    heads: bool = False

    @model_validator(mode="after")
    def _validate_level_counts(self) -> Self:
        if len(self.blocks) != 2 * len(self.widths) - 1:
            raise ValueError(
                f"{len(self.widths)} widths need {2 * len(self.widths) - 1} block counts, got {len(self.blocks)}"
            )
        if self.heads and len(self.widths) < 2:
            raise ValueError(f"heads need at least 2 widths, got {len(self.widths)}")
        return self

    @property
    def stride(self) -> int:
        """The total downsampling factor, which must divide the input size along every axis."""
        return 2 ** len(self.widths)

    @property
    def halo(self) -> int:
        """The receptive field's radius beyond a stride-aligned tile, in voxels, rounded up to the stride."""
        bottleneck_index = len(self.widths) - 1
        radius = 3  # the output filter
        for stage in reversed(range(len(self.blocks))):
            cell_size = 2 ** (bottleneck_index - abs(stage - bottleneck_index) + 1)
            is_upsampled = bottleneck_index <= stage < len(self.blocks) - 1
            cell_count = radius // cell_size + 1 if is_upsampled else -(-radius // cell_size)
            radius = cell_size * (cell_count + self.blocks[stage])
        radius += 1  # the stem's overlap
        return radius + -radius % self.stride

    @property
    def bytes_per_voxel(self) -> int:
        """The peak memory of a forward pass, per input voxel."""
        return 5 * max(self.widths[0], 32)


class ResNetConfig(StrictModel):
    """The architecture of the paper's generator: `width` channels at full resolution, and `blocks` at `4 * width`."""

    kind: Literal["resnet"]
    width: int = Field(ge=1, le=256)
    blocks: int = Field(ge=0, le=32)

    @property
    def heads(self) -> bool:
        return False

    @property
    def stride(self) -> int:
        return 4

    @property
    def halo(self) -> int:
        """The maximum halo, which disables tiling: normalisation statistics depend on the whole image."""
        return _MAX_HALO

    @property
    def bytes_per_voxel(self) -> int:
        return 20 * max(self.width, 8)


def _get_architecture_tag(config: Any) -> str:
    return "(resnet)" if "kind" in (config if isinstance(config, dict) else dir(config)) else "(unet)"


Architecture = Annotated[
    Annotated[UNetConfig, Tag("(unet)")] | Annotated[ResNetConfig, Tag("(resnet)")],
    Discriminator(_get_architecture_tag),
]


class Direction(StrictModel):
    """The fixed source and target contrasts of a single-direction model."""

    sources: list[Contrast]
    targets: list[Contrast]


class TrainingData(StrictModel):
    """The data that a model was trained on.

    Attributes:
        subjects: Per subject, the `Volume.compute_fingerprint` of every scan.
        ranges: Per contrast, the minimum and maximum of every intensity feature.
    """

    terms: str
    subjects: list[dict[Contrast, str]]
    ranges: dict[Contrast, dict[str, tuple[float, float]]] = Field(default_factory=dict)


class TrainingStage(StrictModel):
    """An earlier training run, whose model initialised the next run."""

    model: str
    command: str
    recipe: dict[str, Any]
    steps: int
    minutes: float


class DirectionScores(StrictModel):
    """Mean scores of one target synthesised from one set of sources, on the validation subjects."""

    sources: list[Contrast]
    target: Contrast
    subjects: int
    brain_psnr: float
    brain_ssim: float
    lesion_contrast_kept: float | None = None
    enhancement_dice: float | None = None
    false_enhancement_ml: float | None = None
    sharpness_kept: float | None = None
    uncertainty_spearman: float | None = None
    uncertainty_coverage: float | None = None


class ModelCard(StrictModel):
    """The metadata needed to run, evaluate, attribute and retrain a model."""

    format_version: Literal[1, 2, 3] = FORMAT_VERSION
    preparation: Literal[1]
    contrasts: list[Contrast]
    route: Direction | None = None
    architecture: Architecture
    stride: int = Field(ge=1, le=64)
    halo: int = Field(ge=0, le=_MAX_HALO)
    command: str
    recipe: dict[str, Any]
    earlier: list[TrainingStage] = Field(default_factory=list)
    steps: int
    kept_step: int | None = None
    minutes: float
    data: TrainingData
    scores: list[DirectionScores]
    calibration: SiteCalibration | None = None

    @property
    def seen_fingerprints(self) -> set[str]:
        """The fingerprints of all scans that the model was trained or calibrated on."""
        subjects = self.data.subjects + (self.calibration.subjects if self.calibration else [])
        return {fingerprint for subject in subjects for fingerprint in subject.values()}

    def get_correction(self, sources: Collection[Contrast], target: Contrast) -> DirectionCorrection | None:
        """Return the site calibration of `target` synthesised from exactly `sources`, or None if it changes nothing."""
        for correction in self.calibration.directions if self.calibration else ():
            if (set(correction.sources), correction.target) == (set(sources), target) and not correction.is_identity:
                return correction
        return None

    def scores_of(self, sources: Collection[Contrast], target: Contrast) -> DirectionScores | None:
        """Return the validation scores for `target` synthesised from exactly `sources`, or None."""
        matches = (scores for scores in self.scores if (set(scores.sources), scores.target) == (set(sources), target))
        return next(matches, None)
