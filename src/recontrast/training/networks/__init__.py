"""The network architectures. `base` defines the interface that the generators implement."""

from recontrast.models.card import Architecture, UNetConfig
from recontrast.training.networks.base import Generator
from recontrast.training.networks.resnet import ResNet
from recontrast.training.networks.unet import UNet

__all__ = ["Generator", "build_generator"]


def build_generator(architecture: Architecture) -> Generator:
    """Build a randomly initialised generator for `architecture`."""
    return UNet(architecture) if isinstance(architecture, UNetConfig) else ResNet(architecture)
