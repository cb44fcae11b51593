"""Extraction of plain and warped patches from a `SubjectStore`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from recontrast.training.data.augmentation import Warp, apply_warp
from recontrast.training.data.cache import UNKNOWN, CachedSubject
from recontrast.training.data.store import SubjectStore
from recontrast.training.data.transfer import to_tensor
from recontrast.volume import BoolArray, FloatArray


class Patch(NamedTuple):
    """Images (4, S, S, S), the first voxel's position in mm from the brain's centre, and tumour regions (S, S, S)."""

    images: Tensor
    origin: FloatArray
    regions: Tensor


def extract_patch(
    store: SubjectStore,
    subject: CachedSubject,
    channel_mask: BoolArray,
    centre: NDArray[np.int64],
    patch_size: int,
    flip_axes: list[int],
    warp: Warp | None = None,
) -> Patch:
    """Crop a cube of `patch_size` voxels around `centre`, shifted to lie within the subject's bounding box.

    It is interpolated through `warp`, if any, and flipped along `flip_axes`. Channels outside `channel_mask` are 0.
    """
    start = np.clip(centre - patch_size // 2, 0, np.maximum(np.subtract(subject.load_regions().shape, patch_size), 0))
    if warp:
        middle = start + (patch_size - 1) / 2
        radius = warp.get_radius(patch_size)
        box_start = np.maximum(middle - radius, 0).astype(int)
        box = tuple(map(slice, box_start.tolist(), np.ceil(middle + radius).astype(int).tolist()))
        images, regions = apply_warp(*store.read_box(subject, box), warp, middle - box_start, patch_size)
    else:
        images, regions = store.read_box(subject, tuple(slice(low, low + patch_size) for low in start.tolist()))
        padding = [count for size in reversed(regions.shape) for count in (0, patch_size - size)]
        images = functional.pad(images.float(), padding)
        regions = functional.pad(regions.float(), padding, value=UNKNOWN)
    images = images * to_tensor(channel_mask, images.device)[:, None, None, None]
    origin = subject.origin + start
    if 0 in flip_axes:
        origin[0] = -(origin[0] + patch_size - 1)
    return Patch(images.flip([axis + 1 for axis in flip_axes]), origin, regions.flip(flip_axes))
