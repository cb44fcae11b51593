"""Tests of the hybrid discriminators."""

import torch

from recontrast.training.networks.discriminator import Discriminators
from recontrast.training.recipe import load_recipe


def test_discriminators_dispatch_by_contrast_and_share_middle_layers():
    torch.manual_seed(0)
    discriminators = Discriminators(load_recipe("dual-cyclegan").discriminator)
    channels = torch.tensor([2, 0, 2, 3])
    parameters_with_gradient = []
    for in_channels in (1, 5):
        images = torch.rand(4, in_channels, 24, 24, 24)
        logits = discriminators(images, channels)
        expected_logits = [
            discriminators.contrasts[channel](image[None]) for image, channel in zip(images, channels, strict=True)
        ]
        torch.testing.assert_close(logits, torch.cat(expected_logits))
        discriminators.zero_grad()
        logits.sum().backward()
        parameters_with_gradient.append(
            {
                name
                for name, parameter in discriminators.contrasts[2].named_parameters()
                if parameter.grad is not None and parameter.ndim > 1
            }
        )
    assert (
        len(parameters_with_gradient[0]),
        len(parameters_with_gradient[1]),
        len(parameters_with_gradient[0] & parameters_with_gradient[1]),
    ) == (5, 5, 3)
    assert all(parameter.grad is None for parameter in discriminators.contrasts[1].parameters())
