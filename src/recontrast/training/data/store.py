"""Access to cached subjects as tensors on the training device."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recontrast.training.data.cache import CachedSubject
from recontrast.volume import BoundingBox, FloatArray

_RESIDENT_MEMORY_FRACTION = 0.5  # of the device's free memory; activations need the rest
_BYTES_PER_VOXEL = 9  # four float16 images and int8 regions
_SUBSAMPLE_STEP = 8


class Subsample(NamedTuple):
    """One scan's brain on a coarse lattice: intensities (N,), and positions (3, N) in mm from the brain's centre."""

    intensities: FloatArray
    positions: FloatArray


class SubjectStore:
    """Reads boxes of subjects onto `device`: from its own memory if they were preloaded, else from the cache files."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._resident: dict[Path, tuple[Tensor, Tensor]] = {}

    def preload(self, subjects: Iterable[CachedSubject]) -> None:
        """Copy `subjects` to the device."""
        for subject in subjects:
            self._resident[subject.path] = self.read_box(subject, (slice(None),) * 3)

    def read_box(self, subject: CachedSubject, box: BoundingBox) -> tuple[Tensor, Tensor]:
        """Return the float16 images (4, X, Y, Z) and the int8 regions of `subject` inside `box`."""
        if subject.path in self._resident:
            images, regions = self._resident[subject.path]
            return images[:, *box], regions[box]
        images = torch.tensor(subject.load_images()[:, *box], device=self.device)
        return images, torch.tensor(subject.load_regions()[box], device=self.device)


def fits_on_device(subjects: Iterable[CachedSubject], device: torch.device) -> bool:
    """Return whether `device` is a GPU with room for all of `subjects`."""
    if device.type != "cuda":
        return False
    byte_count = _BYTES_PER_VOXEL * sum(subject.load_regions().size for subject in subjects)
    return byte_count <= _RESIDENT_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]


def load_subsample(subject: CachedSubject, channel: int) -> Subsample:
    intensities, indices = _read_subsample(subject.path)
    return Subsample(intensities[channel], indices + subject.origin[:, None])


@lru_cache(maxsize=512)
def _read_subsample(path: Path) -> tuple[FloatArray, FloatArray]:
    images = np.load(path, mmap_mode="r")[:, ::_SUBSAMPLE_STEP, ::_SUBSAMPLE_STEP, ::_SUBSAMPLE_STEP].astype(np.float32)
    indices = np.array(images.any(axis=0).nonzero())
    return images[:, *indices], (_SUBSAMPLE_STEP * indices).astype(np.float32)
