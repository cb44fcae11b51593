"""Tests of the shared layers."""

import pytest
import torch

from recontrast.training.networks.layers import Conv3d


@pytest.mark.parametrize(
    ("kernel_size", "input_size", "out_channels"), [(4, 3, 1), (4, 3, 64), (4, 2, 1), (3, 2, 64), (3, 1, 64)]
)
def test_conv3d_bf16_gradient_for_input_smaller_than_kernel(kernel_size, input_size, out_channels):
    torch.manual_seed(0)
    layer = Conv3d(64, out_channels, kernel_size, padding=1).to(memory_format=torch.channels_last_3d)
    features = torch.randn(7, 64, input_size, input_size, input_size)
    [expected] = torch.autograd.grad(torch.conv3d(features, layer.weight, padding=1).sum(), layer.weight)
    with torch.autocast("cpu"):
        [actual] = torch.autograd.grad(layer(features).float().sum(), layer.weight)
    assert (actual - expected).norm() < 0.05 * expected.norm()
