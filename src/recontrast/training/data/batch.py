"""The batch type that samplers produce and that generators and losses consume."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recontrast.contrast import Contrast
from recontrast.training.data.transfer import to_tensor
from recontrast.training.networks.base import GeneratorInputs
from recontrast.volume import BoolArray


class PatchSample(NamedTuple):
    """One patch: the fields of `Batch`, without the batch dimension. Only the voxels are on the device."""

    images: Tensor
    source_mask: BoolArray
    intensity_statistics: NDArray[np.floating]
    origin: NDArray[np.floating]
    target_mask: BoolArray
    intensity_max: NDArray[np.floating]
    regions: Tensor


class Batch(NamedTuple):
    """A batch of patches, as float32 tensors.

    The two masks stay on the host, so that selecting channels by them does not synchronise with the device.

    Attributes:
        images: (B, 4, X, Y, Z), the source and the target contrasts.
        source_mask: (B, 4), 1 for the generator's input contrasts.
        intensity_statistics: (B, 4, 16), the percentiles and detail measures of each whole scan.
        origin: (B, 3), the position of the first voxel, in mm from the brain's centre.
        target_mask: (B, 4), 1 for the contrasts that the losses evaluate.
        intensity_max: (B, 4), the 99.9th percentile of each whole scan.
        regions: (B, X, Y, Z), the tumour region codes.
    """

    images: Tensor
    source_mask: Tensor
    intensity_statistics: Tensor
    origin: Tensor
    target_mask: Tensor
    intensity_max: Tensor
    regions: Tensor

    @classmethod
    def from_samples(cls, samples: Sequence[PatchSample]) -> Self:
        """Stack `samples` along a new batch dimension, on the device of their images."""
        images, *arrays, regions = zip(*samples, strict=True)
        tensors = (torch.from_numpy(np.array(values, np.float32)) for values in arrays)
        return cls._make([torch.stack(images).float(), *tensors, torch.stack(regions).float()]).to(images[0].device)

    def to(self, device: torch.device) -> Self:
        """Return this batch with everything but the masks on `device`."""
        names = (name for name in self._fields if name not in ("source_mask", "target_mask"))
        return self._replace(**{name: getattr(self, name).to(device, non_blocking=True) for name in names})

    @property
    def generator_inputs(self) -> GeneratorInputs:
        """The arguments of `Generator.forward`."""
        source_mask = to_tensor(self.source_mask.numpy(), self.images.device)
        return GeneratorInputs(self.images, source_mask, self.intensity_statistics, self.origin)

    @property
    def target_indices(self) -> tuple[Tensor, Tensor]:
        """The patch index and the channel index of every target, on the device."""
        patch_indices, channels = to_tensor(self.target_mask.numpy().nonzero(), self.images.device, np.int64)
        return patch_indices, channels

    def swap_direction(self) -> Self:
        """Return the same patches with `source_mask` and `target_mask` exchanged."""
        return self._replace(source_mask=self.target_mask, target_mask=self.source_mask)


def make_channel_mask(contrasts: Sequence[Contrast]) -> BoolArray:
    """Return a mask of shape (4,) that is True at the channels of `contrasts`."""
    return np.array([contrast in contrasts for contrast in Contrast])
