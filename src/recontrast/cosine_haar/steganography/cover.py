"""Select the samples of a cover image that carry a message, and compute their embedding costs."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recontrast.cosine_haar.adaptive import compute_block_weights
from recontrast.cosine_haar.image_io import Image2D
from recontrast.cosine_haar.transforms import to_blocks
from recontrast.errors import RecontrastError
from recontrast.volume import Volume

_BLOCK_SIZE = 8
_MIN_COST = 16  # of a ±1 change in the most textured block
_MAX_COST_RATIO = 3  # least textured block relative to the most textured


class Cover:
    """The embeddable samples: all colour samples of a 2D image, or the positive voxels of a volume.

    Attributes:
        values: The samples in a fixed order. `build_image` reflects in-place changes.
        min_value: The minimum permitted value. Positive voxels stay positive.
        max_value: The maximum permitted value.
    """

    def __init__(self, image: Image2D | Volume) -> None:
        self._image = image
        self.name = image.name
        if isinstance(image, Image2D):
            if image.data.dtype not in (np.uint8, np.uint16):
                raise RecontrastError(f"{image.name}: expected uint8 or uint16 samples, got {image.data.dtype}")
            self._samples: NDArray[Any] = image.colours
            self.values: NDArray[Any] = self._samples.flatten()
            self.min_value = 0
            self.max_value = int(np.iinfo(image.data.dtype).max)
            return
        self._samples = image.to_canonical().data
        self._voxel_indices = np.flatnonzero(self._samples > 0)
        values = self._samples[self._samples > 0]
        if not np.array_equal(values, np.minimum(np.rint(values), 2**16 - 1)):
            raise RecontrastError(
                f"{image.name}: expected integer voxel values up to 65535; round and rescale the cover"
            )
        self.values = values.astype(np.uint16)
        self.min_value = 1
        self.max_value = next(limit for limit in (2**8 - 1, 2**15 - 1, 2**16 - 1) if values.max(initial=0) <= limit)

    def compute_costs(self, indices: NDArray[np.int64]) -> NDArray[np.int16]:
        """Return the cost of a ±1 change at `indices`, which decreases with the rank of the block's weight."""
        dimensions = 2 if isinstance(self._image, Image2D) else 3
        shape = self._samples.shape
        grey = self._samples if len(shape) == dimensions else self._samples.mean(axis=2, dtype=np.float32)
        flat_indices = self._voxel_indices[indices] if dimensions == 3 else indices // int(np.prod(shape[2:]))
        block_indices = np.zeros(len(flat_indices), np.int64)
        for axis, length in enumerate(grey.shape):
            block_indices *= -(-length // _BLOCK_SIZE)
            block_indices += flat_indices // int(np.prod(grey.shape[axis + 1 :])) % length // _BLOCK_SIZE
        blocks = to_blocks(grey, _BLOCK_SIZE, dimensions)
        is_selected = np.bincount(block_indices, minlength=blocks.shape[-1]) > 0
        weights = compute_block_weights(blocks[..., is_selected])
        rank = np.searchsorted(np.sort(weights), weights) / len(weights)
        costs = np.zeros(len(is_selected), np.int16)
        costs[is_selected] = np.rint(_MIN_COST * _MAX_COST_RATIO ** (1 - rank))
        return costs[block_indices]

    def build_image(self) -> Image2D | Volume:
        stego_image = replace(self._image, data=self._image.data.copy(order="K"))
        if isinstance(stego_image, Image2D):
            stego_image.colours[...] = self.values.reshape(self._samples.shape)
        else:
            stego_image.to_canonical().data[self._samples > 0] = self.values
        return stego_image
