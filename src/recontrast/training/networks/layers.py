"""Layers and memory layout helpers that several networks use."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Conv3d(nn.Conv3d):
    """A convolution that, in training, explicitly pads inputs that are smaller than its kernel.

    On CPUs with native bf16, torch 2.13 reads uninitialised memory for the weight gradient of such an input.
    """

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or min(features.shape[2:]) >= self.kernel_size[0]:
            return super().forward(features)
        padded = functional.pad(features, [int(self.padding[0])] * 6)
        return functional.conv3d(padded, self.weight, self.bias, self.stride)


def to_channels_last(network: nn.Module) -> nn.Module:
    """Convert `network` in place to the channels-last layout, in which 3D convolutions train 1.5 times as fast."""
    return network.to(memory_format=torch.channels_last_3d)
