"""The paper's generator: a 3D version of CycleGAN's residual network."""

from torch import Tensor, nn
from torch.nn import functional

from recontrast.contrast import Contrast
from recontrast.models.card import ResNetConfig
from recontrast.training.networks.base import Generator, GeneratorOutputs

_INTENSITY_HALF_RANGE = 2.0  # the network's range [−1, 1] maps to [0, 4] times the mean brain intensity


class ResNet(Generator):
    """A 7³ convolution, two strided convolutions, residual blocks, two transposed convolutions and a 7³ convolution."""

    def __init__(self, architecture: ResNetConfig) -> None:
        super().__init__()
        self.architecture = architecture
        fine, middle, coarse = (factor * architecture.width for factor in (1, 2, 4))
        self.stem = nn.Conv3d(len(Contrast), fine, 7, padding=3)
        self.down = nn.ModuleList(nn.Conv3d(*pair, 3, 2, 1) for pair in ((fine, middle), (middle, coarse)))
        self.stages = nn.ModuleList(nn.Conv3d(coarse, coarse, 3, padding=1) for _ in range(2 * architecture.blocks))
        self.up = nn.ModuleList(nn.ConvTranspose3d(*pair, 3, 2, 1, 1) for pair in ((coarse, middle), (middle, fine)))
        self.head = nn.Conv3d(fine, len(Contrast), 7, padding=3)

    def forward(self, images: Tensor, present: Tensor, profile: Tensor, origin: Tensor) -> GeneratorOutputs:
        """Implement `Generator.forward`. `profile` and `origin` are unused."""
        images = images * present[:, :, None, None, None]
        brain_mask = (images.sum(dim=1, keepdim=True) > 0).float()
        level_masks = [brain_mask, functional.avg_pool3d(brain_mask, 2), functional.avg_pool3d(brain_mask, 4)]

        features = self.stem((images / _INTENSITY_HALF_RANGE - 1).clamp(max=1))
        features = apply_masked_instance_norm(features, brain_mask).relu_()
        for layer, mask in zip(self.down, level_masks[1:], strict=True):
            features = apply_masked_instance_norm(layer(features), mask).relu_()
        layers = list(self.stages)
        for first_layer, second_layer in zip(layers[::2], layers[1::2], strict=True):
            hidden = apply_masked_instance_norm(first_layer(features), level_masks[2]).relu_()
            features = features + apply_masked_instance_norm(second_layer(hidden), level_masks[2])
        for layer, mask in zip(self.up, level_masks[1::-1], strict=True):
            features = apply_masked_instance_norm(layer(features), mask).relu_()
        return GeneratorOutputs((self.head(features).float().tanh() + 1) * _INTENSITY_HALF_RANGE * brain_mask)


def apply_masked_instance_norm(features: Tensor, brain_mask: Tensor) -> Tensor:
    """Normalise `features` with their moments within `brain_mask`, since scans have more background than patches."""
    weights = brain_mask.flatten(2).mT
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-6)
    centred = features.flatten(2) - features.flatten(2) @ weights
    return (centred * (centred.square() @ weights + 1e-5).rsqrt()).reshape(features.shape)
