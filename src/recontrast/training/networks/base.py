"""The generator interface."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from recontrast.models.card import Architecture


class GeneratorInputs(NamedTuple):
    """The arguments of `Generator.forward`, in order.

    Attributes:
        images: (B, 4, X, Y, Z), with spatial sizes divisible by the stride. Channels other than sources are ignored.
        source_mask: (B, 4), 1 for the source contrasts and 0 for the others.
        intensity_statistics: (B, 4, 16), the percentiles and detail measures of each whole scan.
        origin: (B, 3), the position of the first voxel, in mm from the brain's centre.
    """

    images: Tensor
    source_mask: Tensor
    intensity_statistics: Tensor
    origin: Tensor


class GeneratorOutputs(NamedTuple):
    """The result of `Generator.forward`. The last two fields are None without auxiliary heads.

    Attributes:
        images: (B, 4, X, Y, Z), all contrasts, 0 outside the brain.
        log_error: (B, 4, X/2, Y/2, Z/2), the logarithm of the expected absolute error of `images`.
        tumour_logits: (B, 3, X/4, Y/4, Z/4), for the whole tumour, its core and its enhancing region.
    """

    images: Tensor
    log_error: Tensor | None = None
    tumour_logits: Tensor | None = None


class Generator(nn.Module, ABC):
    """A network that synthesises all four contrasts from any subset of them.

    The attribute names of a subclass are the weight names in model files and checkpoints.
    """

    architecture: Architecture

    @abstractmethod
    def forward(self, images: Tensor, present: Tensor, profile: Tensor, origin: Tensor) -> GeneratorOutputs:
        """Synthesise all contrasts from the fields of a `GeneratorInputs`.

        The parameters are named after the model file's inputs: `present` is the source mask, and `profile` is the
        intensity statistics.
        """
