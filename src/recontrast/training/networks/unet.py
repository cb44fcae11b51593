"""The default generator: a residual U-Net that computes features at half resolution and below.

Full-resolution detail comes from the input images, multiplied by predicted gains. There is no normalisation layer,
so an output voxel depends only on its receptive field and tiled inference is exact. Whole-scan information enters
through the conditioning vector. A cell is the 2 × 2 × 2 block of voxels under one half-resolution feature.
"""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from recontrast.contrast import Contrast
from recontrast.models.card import UNetConfig
from recontrast.training.data.cache import REGION_COUNT
from recontrast.training.networks.base import Generator, GeneratorOutputs
from recontrast.training.networks.layers import Conv3d
from recontrast.transforms.intensity import INTENSITY_STATISTICS_LENGTH

_CONTRAST_COUNT = len(Contrast)
_VOXELS_PER_CELL = 8
_CONDITION_WIDTH = 64
_BRAIN_RADIUS_MM = 80.0
_TUMOUR_LOGIT_PRIOR = -3.0
_LOG_ERROR_PRIOR = -2.2


class ResidualBlock(nn.Module):
    """A residual block with feature-wise linear modulation (FiLM) by the conditioning vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = Conv3d(width, width, 3, padding=1)
        self.modulation = _scale_parameters(nn.Linear(_CONDITION_WIDTH, 2 * width), 0.1)
        self.mix = _scale_parameters(nn.Conv3d(width, width, 1), 0.5)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        gain, shift = self.modulation(condition)[:, :, None, None, None].chunk(2, dim=1)
        return features + self.mix(torch.addcmul(shift, self.spatial(features), 1 + gain).relu_())


class AuxiliaryHeads(nn.Module):
    """The tumour segmentation head and the uncertainty head."""

    def __init__(self, fine_width: int, middle_width: int) -> None:
        super().__init__()
        self.tumour = _scale_parameters(nn.Conv3d(middle_width, REGION_COUNT, 1), 0.1)
        # Zero-initialised, so that adding heads to a trained generator does not change its images.
        self.feedback = _scale_parameters(nn.Conv3d(REGION_COUNT, middle_width, 1), 0.0)
        self.hidden = nn.Conv3d(fine_width, fine_width, 1)
        self.scan = nn.Linear(_CONDITION_WIDTH, fine_width)
        self.error = _scale_parameters(nn.Conv3d(fine_width, _CONTRAST_COUNT, 1), 0.1)

    def segment_tumour(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the tumour regions, and `features` plus a projection of the probabilities."""
        logits = self.tumour(features) + _TUMOUR_LOGIT_PRIOR
        return logits, features + self.feedback(logits.sigmoid())

    def predict_log_error(self, features: Tensor, condition: Tensor) -> Tensor:
        """Return the logarithm of each contrast's expected absolute error, at the resolution of `features`."""
        hidden = (self.hidden(features) + self.scan(condition)[:, :, None, None, None]).relu_()
        return self.error(hidden) + _LOG_ERROR_PRIOR


class UNet(Generator):
    """The U-Net generator. The buffers `profile_mean` and `profile_spread` standardise the intensity statistics."""

    profile_mean: Tensor
    profile_spread: Tensor

    def __init__(self, architecture: UNetConfig) -> None:
        super().__init__()
        self.architecture = architecture
        widths = architecture.widths
        self.register_buffer("profile_mean", torch.zeros(_CONTRAST_COUNT, INTENSITY_STATISTICS_LENGTH))
        self.register_buffer("profile_spread", torch.ones(_CONTRAST_COUNT, INTENSITY_STATISTICS_LENGTH))
        self.condition = nn.Sequential(
            nn.Linear(_CONTRAST_COUNT + self.profile_mean.numel(), _CONDITION_WIDTH),
            nn.SiLU(),
            nn.Linear(_CONDITION_WIDTH, _CONDITION_WIDTH),
        )
        self.stem = nn.Conv3d(_CONTRAST_COUNT + 1, widths[0], 4, stride=2, padding=1)
        self.position = nn.Parameter(torch.empty(3, widths[0]).uniform_(-0.5, 0.5))
        self.stages = nn.ModuleList(
            nn.ModuleList(ResidualBlock(width) for _ in range(block_count))
            for width, block_count in zip((*widths, *widths[-2::-1]), architecture.blocks, strict=True)
        )
        self.down = nn.ModuleList(nn.Conv3d(fine, coarse, 2, stride=2) for fine, coarse in itertools.pairwise(widths))
        self.up = nn.ModuleList(nn.Conv3d(coarse, fine, 1) for fine, coarse in itertools.pairwise(widths))
        self.offsets = _scale_parameters(nn.Conv3d(widths[0], _CONTRAST_COUNT * _VOXELS_PER_CELL, 1), 0.1)
        self.gains = _scale_parameters(nn.Conv3d(widths[0], _CONTRAST_COUNT**2, 1), 0.1)
        self.scan_gains = _scale_parameters(nn.Linear(_CONDITION_WIDTH, _CONTRAST_COUNT**2), 0.0)
        self.heads = AuxiliaryHeads(*widths[:2]) if architecture.heads else None

    def forward(self, images: Tensor, present: Tensor, profile: Tensor, origin: Tensor) -> GeneratorOutputs:
        """Implement `Generator.forward`."""
        source_mask = present[:, :, None, None, None]
        brain_mask = ((images * source_mask).sum(dim=1, keepdim=True) > 0).to(images.dtype)
        centred_sources = (images - brain_mask) * source_mask
        statistics = ((profile - self.profile_mean) / self.profile_spread).clamp(-3, 3) * present[:, :, None]
        condition = self.condition(torch.cat([2 * present - 1, 0.3 * statistics.flatten(1)], dim=1))

        features = torch.cat([3 * centred_sources, brain_mask], dim=1)
        if self.training:  # channels-last is faster in training, but ONNX has no memory formats
            features = features.contiguous(memory_format=torch.channels_last_3d)
        features = self.stem(features)
        features = features + self._encode_position(origin, features)
        skip_connections: list[Tensor] = []
        for index, stage in enumerate(self.stages):
            if index > len(self.down):
                features = _upsample_features(self.up[len(skip_connections) - 1](features)) + skip_connections.pop()
            for block in stage.children():
                features = block(features, condition)
            if index < len(self.down):
                skip_connections.append(features)
                features = self.down[index](features)
            if self.heads and index == len(self.stages) - 2:
                tumour_logits, features = self.heads.segment_tumour(features)
        prediction = (1 + _remove_checkerboard(self._decode_images(features, condition, centred_sources))) * brain_mask
        if not self.heads:
            return GeneratorOutputs(prediction)
        return GeneratorOutputs(prediction, self.heads.predict_log_error(features, condition), tumour_logits)

    def _encode_position(self, origin: Tensor, features: Tensor) -> Tensor:
        """Return a linear positional encoding for each cell of `features`, symmetric between left and right."""
        x, y, z = (
            (origin[:, axis, None] + 0.5 + 2 * torch.arange(size, device=origin.device)) / _BRAIN_RADIUS_MM
            for axis, size in enumerate(features.shape[2:])
        )
        x, y, z = (
            coordinates[:, None] * weight[:, None]
            for coordinates, weight in zip((2 * x.abs() - 1, y, z), self.position, strict=True)
        )
        return x[:, :, :, None, None] + y[:, :, None, :, None] + z[:, :, None, None, :]

    def _decode_images(self, features: Tensor, condition: Tensor, centred_sources: Tensor) -> Tensor:
        """Return each contrast as a per-voxel offset plus a sum of `centred_sources` weighted by per-cell gains."""
        batch_size, _, x, y, z = features.shape
        source_cells = _split_into_cells(centred_sources)
        source_cells = source_cells.reshape(batch_size, _CONTRAST_COUNT, 1, _VOXELS_PER_CELL, x, y, z)
        gains = self.gains(features).contiguous() + self.scan_gains(condition)[:, :, None, None, None]
        gains = gains.reshape(batch_size, _CONTRAST_COUNT, _CONTRAST_COUNT, 1, x, y, z)
        cells = self.offsets(features).contiguous().reshape(batch_size, _CONTRAST_COUNT, _VOXELS_PER_CELL, x, y, z)
        for gain, source in zip(gains.unbind(1), source_cells.unbind(1), strict=True):
            cells = torch.addcmul(cells, gain, source)
        return _merge_cells(cells)


def _split_into_cells(images: Tensor) -> Tensor:
    """Rearrange (B, C, 2X, 2Y, 2Z) to (B, C, 8, X, Y, Z). Two permutations are faster than one in ONNX Runtime."""
    batch_size, channel_count, x, y, z = images.shape
    rows = images.reshape(-1, x // 2, 2, y // 2, 2, z).permute(0, 2, 4, 1, 3, 5)
    cells = rows.reshape(batch_size * channel_count * 4, -1, 2).mT
    return cells.reshape(batch_size, channel_count, _VOXELS_PER_CELL, x // 2, y // 2, z // 2)


def _merge_cells(cells: Tensor) -> Tensor:
    """Invert `_split_into_cells`."""
    batch_size, channel_count, _, x, y, z = cells.shape
    rows = cells.reshape(batch_size * channel_count * 4, 2, -1).mT.reshape(-1, 2, 2, x, y, 2 * z)
    return rows.permute(0, 3, 1, 4, 2, 5).reshape(batch_size, channel_count, 2 * x, 2 * y, 2 * z)


def _upsample_features(features: Tensor) -> Tensor:
    """Upsample trilinearly by 2. Nearest-neighbour upsampling would cause artefacts with periods of 4 and 8 voxels."""
    return functional.interpolate(features, scale_factor=2.0, mode="trilinear")


def _remove_checkerboard(images: Tensor) -> Tensor:
    """Filter out, along each axis, the 2-voxel period that the independent offsets within a cell produce."""
    x, y, z = (_make_notch_matrix(size, images.device) for size in images.shape[2:])
    return y @ ((x @ images.flatten(3)).reshape(images.shape) @ z)


def _make_notch_matrix(size: int, device: torch.device) -> Tensor:
    """Return the Toeplitz matrix of the filter with response 1 − sin⁶(πf). A matmul is faster than a convolution."""
    indices = torch.arange(size, device=device)
    taps = torch.tensor([44.0, 15.0, -6.0, 1.0, 0.0]).to(device, non_blocking=True) / 64
    return taps[(indices[:, None] - indices).abs().clamp(max=4)]


def _scale_parameters(layer: nn.Linear | nn.Conv3d, factor: float) -> nn.Module:
    """Multiply the initial parameters of `layer` by `factor` in place, and return `layer`."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(factor)
    return layer
