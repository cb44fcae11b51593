"""Tests of the U-Net and ResNet generators."""

import pytest
import torch
from helpers import build_tiny_generator

from recontrast.models.card import ResNetConfig
from recontrast.training.networks.resnet import ResNet, apply_masked_instance_norm


@pytest.mark.parametrize(
    "build_network", [build_tiny_generator, lambda: ResNet(ResNetConfig(kind="resnet", width=2, blocks=1))]
)
def test_forward_ignores_non_source_contrasts(build_network):
    generator = build_network()
    images = torch.rand(1, 4, 16, 16, 16)
    statistics = torch.rand(1, 4, 16)
    origin = torch.zeros(1, 3)
    images[0, 0, :8] = 0
    source_mask = torch.tensor([[1.0, 0, 0, 0]])
    expected = generator(
        images * source_mask[..., None, None, None], source_mask, statistics * source_mask[..., None], origin
    )[0]
    assert torch.equal(generator(images, source_mask, statistics, origin)[0], expected)
    assert not expected[0, :, :8].any()


def test_apply_masked_instance_norm_matches_instance_norm_in_brain():
    torch.manual_seed(0)
    features = 3 * torch.randn(2, 3, 8, 6, 4) + 5
    brain_mask = torch.zeros(2, 1, 8, 6, 4)
    brain_mask[:, :, :5] = 1
    expected = torch.nn.functional.instance_norm(features[:, :, :5])
    torch.testing.assert_close(apply_masked_instance_norm(features, brain_mask)[:, :, :5], expected)
