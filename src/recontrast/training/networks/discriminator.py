"""The hybrid discriminators: one PatchGAN per contrast, each with a paired and an unpaired path."""

import torch
from torch import Tensor, nn

from recontrast.contrast import Contrast
from recontrast.training.networks.layers import Conv3d
from recontrast.training.recipe import DiscriminatorConfig

_NEGATIVE_SLOPE = 0.2


class HybridDiscriminator(nn.Module):
    """Five convolutions with kernel size 4. The first and last are specific to a path; the middle three are shared."""

    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        widths = config.widths
        self.first = nn.ModuleList(Conv3d(in_channels, widths[0], 4, 2, 1) for in_channels in (1, 1 + len(Contrast)))
        self.middle = nn.Sequential(nn.LeakyReLU(_NEGATIVE_SLOPE))
        for in_channels, out_channels, stride in zip(widths, widths[1:], (2, 2, 1), strict=False):
            norm = nn.InstanceNorm3d(out_channels) if config.instance_norm else nn.Identity()
            self.middle.extend([Conv3d(in_channels, out_channels, 4, stride, 1), norm, nn.LeakyReLU(_NEGATIVE_SLOPE)])
        self.last = nn.ModuleList(Conv3d(widths[-1], 1, 4, 1, 1) for _ in self.first)

    def forward(self, images: Tensor) -> Tensor:
        """Return a map of logits, positive where `images` is classified as acquired.

        Args:
            images: (N, 1, X, Y, Z) for the unpaired path, or (N, 5, X, Y, Z) with the sources for the paired path.
        """
        path_index = int(images.shape[1] > 1)
        images = images.contiguous(memory_format=torch.channels_last_3d)
        return self.last[path_index](self.middle(self.first[path_index](images)))


class Discriminators(nn.Module):
    """Dispatches each image to the discriminator of its contrast."""

    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        self.contrasts = nn.ModuleList(HybridDiscriminator(config) for _ in Contrast)

    def forward(self, images: Tensor, channels: Tensor) -> Tensor:
        """Return the logits of `images` in input order. `channels` (N,), on the host, is each image's contrast."""
        order = channels.argsort(stable=True)
        groups = images[order.to(images.device, non_blocking=True)].split(channels.bincount().tolist())
        logits = [self.contrasts[channel](group) for channel, group in enumerate(groups) if len(group)]
        return torch.cat(logits)[order.argsort().to(images.device, non_blocking=True)]
