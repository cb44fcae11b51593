"""Monitoring during a run: the CSV and TensorBoard logs, patch validation and sample slices."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from recontrast.io.atomic import write_atomically
from recontrast.training.data.batch import Batch, PatchSample, make_channel_mask
from recontrast.training.data.cache import UNKNOWN
from recontrast.training.data.samplers import PairedPatchSampler
from recontrast.training.data.split import CohortSplit
from recontrast.training.distributed import all_gather
from recontrast.training.losses import mse_loss, prepare_loss_inputs, ssim_loss
from recontrast.training.networks import Generator
from recontrast.training.recipe import SamplingConfig
from recontrast.transforms.intensity import INTENSITY_MAX_INDEX

LogRow = dict[str, float]

LOG_FILE_NAME = "log.csv"
SELECTION_METRIC = "val_patch_psnr"

_COUNTER_COLUMNS = ("step", "minutes", "skipped")
_EVENT_FILE_SUFFIX = ".recontrast"  # distinguishes this package's event files from those of other programs
_VALIDATION_PATCH_COUNT = 64
_SLAB_SLICE_COUNT = 32  # the context around the rendered slice; a multiple of every generator's stride
_DEFAULT_WINDOW_MAX = 3  # for contrasts without an acquired scan, relative to the mean brain intensity


class TrainingLogger:
    """Writes `log.csv` and the TensorBoard events. Only rank 0 has an instance.

    Args:
        output_directory: The run's directory.
        loss_names: The columns between the counters and the validation scores.
        rows: The rows restored from a checkpoint. Events logged after the last of them are purged.
        render_image: Returns an image (H, W) in [0, 1] of the generator's current output.
    """

    def __init__(
        self,
        output_directory: Path,
        loss_names: Sequence[str],
        rows: Sequence[LogRow],
        render_image: Callable[[], Tensor],
    ) -> None:
        self._csv_path = output_directory / LOG_FILE_NAME
        self._loss_names = loss_names
        self._render_image = render_image
        event_directory = output_directory / "tensorboard"
        if not rows:
            for stale_path in (self._csv_path, *event_directory.glob(f"events.*{_EVENT_FILE_SUFFIX}")):
                stale_path.unlink(missing_ok=True)
        purge_step = int(rows[-1]["step"]) + 1 if rows else None
        self._writer = SummaryWriter(str(event_directory), purge_step=purge_step, filename_suffix=_EVENT_FILE_SUFFIX)

    def write_rows(self, rows: Sequence[LogRow]) -> None:
        """Rewrite the CSV file with `rows`, and add the last row and a sample image to TensorBoard."""
        write_atomically({self._csv_path: lambda path: self._write_csv(rows, path)}, overwrite=True)
        step = rows[-1]["step"]
        for name, value in rows[-1].items():
            if name != "step":
                group = "loss" if name in self._loss_names else "run" if name in _COUNTER_COLUMNS else "validation"
                self._writer.add_scalar(f"{group}/{name}", value, step)
        self._writer.add_image("slices (acquired above, synthetic below)", self._render_image(), step, dataformats="HW")
        self._writer.flush()

    def close(self) -> None:
        """Close the TensorBoard event file."""
        self._writer.close()

    def _write_csv(self, rows: Sequence[LogRow], path: Path) -> None:
        columns = dict.fromkeys([*_COUNTER_COLUMNS, *self._loss_names, *(name for row in rows for name in row)])
        with path.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, list(columns))
            writer.writeheader()
            writer.writerows({name: round(value, 5) for name, value in row.items()} for row in rows)


@torch.no_grad()
def validate_patches(
    generator: Generator, fabric: Fabric, cohort: CohortSplit, sampling: SamplingConfig
) -> dict[str, float]:
    """Return the mean PSNR and SSIM of `generator` on a fixed set of validation patches, sharded across the ranks."""
    if not cohort.validation:
        return {}
    overrides = {"profile_noise": 0, "sharp_first": 0, "flip_tumours": False, "patch": sampling.final_patch, "batch": 1}
    sampler = PairedPatchSampler(
        cohort.validation, sampling.model_copy(update=overrides), generator.architecture.stride, cohort.direction
    )
    local_scores = []
    for index in range(fabric.global_rank, _VALIDATION_PATCH_COUNT, fabric.world_size):
        batch = sampler.sample_batch(1, np.random.default_rng(index)).to(fabric.device)
        inputs = prepare_loss_inputs(generator(*batch.generator_inputs).images, batch)
        psnr = -10 * mse_loss(*inputs).clamp(min=1e-10).log10()
        local_scores.append((psnr.item(), ssim_loss(*inputs).neg().exp().item()))
    scores = [pair for rank_scores in all_gather(fabric, local_scores) for pair in rank_scores]
    return {SELECTION_METRIC: fmean(psnr for psnr, _ in scores), "val_patch_ssim": fmean(ssim for _, ssim in scores)}


@torch.no_grad()
def render_sample_slices(generator: Generator, fabric: Fabric, cohort: CohortSplit) -> Tensor:
    """Render an axial slice through one subject's tumour: a column per contrast, acquired above and synthetic below."""
    subject = (cohort.validation or cohort.paired or cohort.training)[0]
    images = subject.load_images()
    slice_index = int(np.median(subject.tumour_voxels[:, 2])) if len(subject.tumour_voxels) else images.shape[3] // 2
    slab_start = max(slice_index - _SLAB_SLICE_COUNT // 2, 0)
    slab = images[..., slab_start : slab_start + _SLAB_SLICE_COUNT]
    slab = np.pad(slab, [(0, 0), *((0, -size % generator.architecture.stride) for size in slab.shape[1:])])
    source_mask = subject.acquired_mask & make_channel_mask(cohort.direction.sources if cohort.direction else [])
    source_mask[subject.acquired_mask.argmax()] |= not source_mask.any()  # defaults to the first acquired contrast
    origin = subject.origin + np.array([0, 0, slab_start])
    statistics = subject.intensity_statistics
    window_max = np.where(subject.acquired_mask, statistics[:, INTENSITY_MAX_INDEX], _DEFAULT_WINDOW_MAX)
    regions = torch.tensor(UNKNOWN)
    sample = PatchSample(torch.from_numpy(slab), source_mask, statistics, origin, ~source_mask, window_max, regions)
    batch = Batch.from_samples([sample]).to(fabric.device)
    prediction = generator(*batch.generator_inputs).images * batch.target_mask.to(fabric.device)[:, :, None, None, None]
    channels = [contrast.channel for contrast in cohort.contrasts]
    rows = [
        (volumes[0, ..., slice_index - slab_start] / batch.intensity_max[0, :, None, None])[channels]
        for volumes in (batch.images, prediction)
    ]
    return torch.cat([torch.cat(list(row.flip(2).mT), dim=1) for row in rows]).clamp(0, 1).cpu()
