"""The skull stripper and the contrast classifier. Both take (B, 1, X, Y, Z) at 2 mm, in any intensity scale."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASS_NAMES = ("t1", "t1c", "t2", "flair", "other")
VIEW_NAMES = ("sagittal", "coronal", "axial", "misoriented")
SLAB_SHAPE = (96, 96, 4)


def normalize_intensity(images: Tensor) -> Tensor:
    """Divide each image by the mean of its voxels that exceed its overall mean, and compress bright outliers."""
    axes = (2, 3, 4)
    foreground = (images > images.mean(axes, keepdim=True)).to(images.dtype)
    level = (images * foreground).mean(axes, keepdim=True) / foreground.mean(axes, keepdim=True).clamp(min=1e-9)
    return 3 * torch.tanh(images / (3 * level).clamp(min=1e-9))  # the ONNX optimiser would drop an added epsilon


def build_layer(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))


class SkullStripper(nn.Module):
    """A U-Net from 4 mm to 32 mm. It returns the brain's logits on the input grid, whose sizes are multiples of 16."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 48, 64)) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Sequential(
                build_layer(fine, coarse, 4 if fine == 1 else 2, 2),
                *(build_layer(coarse, coarse) for _ in range(1 if fine == 1 else 2)),
            )
            for fine, coarse in itertools.pairwise((1, *widths))
        )
        self.projections = nn.ModuleList(nn.Conv3d(coarse, fine, 1) for fine, coarse in itertools.pairwise(widths))
        self.decoder = nn.ModuleList(build_layer(width, width) for width in widths[:-1])
        self.head = nn.ConvTranspose3d(widths[0], 1, 2, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        features = normalize_intensity(images)
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        for level in reversed(range(len(self.decoder))):
            upsampled = functional.interpolate(self.projections[level](features), scale_factor=2.0)
            features = self.decoder[level](upsampled + skips[level])
        return self.head(features)


class ContrastClassifier(nn.Module):
    """A 2D network whose channels are a slab's slices. It returns each slab's logits of class, view and ghosting."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = build_2d_stage((SLAB_SHAPE[2], 24, 32, 32), (2, 2, 1))
        self.coarse = build_2d_stage((32, 64, 64, 96, 96), (2, 1, 2, 1))
        self.head = nn.Sequential(
            nn.Linear(2 * (32 + 96), 128), nn.ReLU(), nn.Linear(128, len(CLASS_NAMES) + len(VIEW_NAMES) + 1)
        )

    def forward(self, slabs: Tensor) -> tuple[Tensor, ...]:
        fine = self.fine(normalize_intensity(slabs)[:, 0].movedim(3, 1))
        levels = [features.flatten(2) for features in (fine, self.coarse(fine))]
        pooled = torch.cat([part for level in levels for part in (2 * level.mean(2), level.amax(2) / 4)], dim=1)
        return self.head(pooled).split([len(CLASS_NAMES), len(VIEW_NAMES), 1], dim=1)


def build_2d_stage(widths: tuple[int, ...], strides: tuple[int, ...]) -> nn.Module:
    stage = nn.Sequential()
    for (in_channels, out_channels), stride in zip(itertools.pairwise(widths), strides, strict=True):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
        stage.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
    return stage
