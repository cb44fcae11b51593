"""Batched augmentation of images (B, 1, X, Y, Z), on torch's default device and with its default generator."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def draw_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return one value in [`low`, `high`) for each image, in a shape that broadcasts."""
    return torch.empty(len(images), 1, 1, 1, 1).uniform_(low, high)


def draw_flags(images: Tensor, probability: float) -> Tensor:
    return draw_uniform(images, 0, 1) < probability


def draw_matrices(count: int, max_degrees: Sequence[float], log_scale: float) -> Tensor:
    """Return random rotations, with anisotropic scaling and a left-right flip. Small angles are the most frequent."""
    angles = torch.empty(count, 3).uniform_(-1, 1) * torch.rand(count, 1).sqrt() * torch.tensor(max_degrees).deg2rad()
    skew = torch.linalg.cross(torch.eye(3).expand(count, 3, 3), angles[:, None].expand(count, 3, 3))
    angle = angles.norm(dim=1).clamp(min=1e-6)[:, None, None]
    rotations = torch.eye(3) + angle.sin() / angle * skew + (1 - angle.cos()) / angle**2 * skew @ skew
    scales = (log_scale * (2 * torch.rand(count, 1) - 1 + 0.7 * (2 * torch.rand(count, 3) - 1))).exp()
    scales[:, 0] *= torch.randn(count).sign()
    return rotations * scales[:, None]


def draw_field(images: Tensor, control_point_count: int) -> Tensor:
    """Return a smooth random field of the shape of `images`, with a standard deviation near 0.6."""
    control_points = torch.randn(len(images), 1, *[control_point_count] * 3)
    return functional.interpolate(control_points, images.shape[2:], mode="trilinear", align_corners=True)


def get_coordinates(images: Tensor) -> list[Tensor]:
    """Return each spatial axis's distance from the centre in mm, in shapes that broadcast."""
    lines = [2.0 * torch.arange(size) - (size - 1) for size in images.shape[2:]]
    return [lines[0][:, None, None], lines[1][:, None], lines[2]]


def blur(images: Tensor) -> Tensor:
    """Apply a 3³ box filter. Sums of shifted views are several times as fast as `avg_pool3d` on a CPU."""
    images = functional.pad(images, [1] * 6, "replicate")
    for axis in (2, 3, 4):
        size = images.shape[axis] - 2
        images = images.narrow(axis, 0, size) + images.narrow(axis, 1, size) + images.narrow(axis, 2, size)
    return images / 27


def apply_curve(images: Tensor, knots: Tensor, intensity_max: float) -> Tensor:
    """Map [0, `intensity_max`] through the piecewise linear curves with the equidistant values `knots` (B, K)."""
    position = (images.flatten(1) / intensity_max).clamp(0, 0.9999) * (knots.shape[1] - 1)
    index = position.long()
    return knots.gather(1, index).lerp(knots.gather(1, index + 1), position - index).view_as(images)


def draw_blobs(images: Tensor) -> Tensor:
    """Return a field that is positive inside one irregular blob of 10 to 40 mm radius near the centre."""
    squares = sum((line - draw_uniform(images, -55, 55)).square() for line in get_coordinates(images))
    return 1 + 0.4 * draw_field(images, 14) - squares.sqrt() / draw_uniform(images, 10, 40)


def apply_bias_field(images: Tensor, strength: float) -> Tensor:
    """Multiply by a smooth field, and some images by a receive array's radial gain."""
    x, y, _ = get_coordinates(images)
    radial = (
        draw_flags(images, 0.3) * draw_uniform(images, -0.3, 0.6) * ((x.square() + y.square()) / 75**2).clamp(max=1.6)
    )
    return (
        images
        * (
            draw_uniform(images, 0, strength) * draw_field(images, 4) + radial - radial.mean((2, 3, 4), keepdim=True)
        ).exp()
    )


def simulate_thick_slices(images: Tensor, probabilities: Sequence[float]) -> Tensor:
    """Average over slices of 2.5 to 8 mm along at most one axis, drawn by `probabilities`, and interpolate back."""
    draws = torch.rand(len(images), 1, 1)
    for axis, (low, high) in enumerate(itertools.pairwise(itertools.accumulate(probabilities, initial=0)), start=2):
        index = torch.arange(images.shape[axis])
        spacing = torch.empty(len(images), 1, 1).uniform_(1.25, 4)
        distance = (spacing * (index[:, None] - torch.rand_like(spacing)) - index).abs()
        profiles = (spacing / 2 + 0.5 - distance).clamp(0, 1)
        filters = (1 - distance / spacing).clamp(min=0).mT @ (profiles / profiles.sum(2, keepdim=True).clamp(min=1e-6))
        filters = filters / filters.sum(2, keepdim=True).clamp(min=1e-6)
        filters = torch.where((draws >= low) & (draws < high), filters, torch.eye(len(index)))
        moved = images.movedim(axis, 4)
        images = (moved.flatten(1, 3) @ filters.mT).view_as(moved).movedim(4, axis)
    return images


def draw_field_of_view(images: Tensor, probability: float) -> Tensor:
    """Return a mask that cuts some images above, below, or on one side, along planes that may be tilted."""
    x, y, z = get_coordinates(images)
    height = z + draw_flags(images, 0.3) * draw_uniform(images, -0.3, 0.3) * y
    inside = torch.ones_like(images, dtype=torch.bool)
    for distance, fraction in ((height, 1), (-height, 1), (x, 0.1), (-x, 0.1), (y - 20, 0.15), (-y - 20, 0.15)):
        inside &= (distance < draw_uniform(images, 35, 85)) | ~draw_flags(images, fraction * probability)
    return inside


def add_rician_noise(images: Tensor, max_std: float, support: Tensor) -> Tensor:
    std = draw_uniform(images, 0, math.sqrt(max_std)).square() * support
    return torch.hypot(images + std * torch.randn_like(images), std * torch.randn_like(images))
