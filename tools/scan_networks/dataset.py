"""The archives of `prepare.py`, resident on one device, and random affine views of them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from networks import CLASS_NAMES
from torch import Tensor
from torch.nn import functional

CUBE_SIZE = 128
MASK_LEVELS = 8


class Views(NamedTuple):
    """Images with a brain mean near 1, and the fraction of each voxel that is brain. Both are (B, 1, X, Y, Z)."""

    images: Tensor
    masks: Tensor


class ScanDataset:
    """Every scan in a cube that is centred on its foreground, with its brain's bounding box in that cube."""

    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        self.names = [path.stem for path in paths]
        self.volumes = torch.zeros(len(paths), 2, *[CUBE_SIZE] * 3, dtype=torch.uint8, device=device)
        with ThreadPoolExecutor(8) as pool:
            rows = list(pool.map(self._load_archive, range(len(paths)), paths))
        columns = (torch.tensor(np.array(column), device=device) for column in zip(*rows, strict=True))
        self.classes, self.has_skull, self.has_mask, self.brain_means, self.box_centers, self.box_sizes = columns
        self.collections = np.array([name[:3] for name in self.names])

    def _load_archive(self, index: int, path: Path) -> tuple:
        archive = dict(np.load(path))
        image = archive["image"]
        has_skull = bool(archive["has_skull"])
        mask = archive.get("mask", (image > 0.25 * image[image > 0].mean()).astype(np.uint8) * MASK_LEVELS)
        foreground = image > image.mean()
        profiles = [foreground.sum(axes) for axes in ((1, 2), (0, 2), (0, 1))]
        starts = [round(profile @ np.arange(len(profile)) / profile.sum()) - CUBE_SIZE // 2 for profile in profiles]
        padding = [
            pad
            for start, size in zip(starts[::-1], image.shape[::-1], strict=True)
            for pad in (-start, start + CUBE_SIZE - size)
        ]
        self.volumes[index] = functional.pad(torch.from_numpy(np.stack([image, mask])).to(self.volumes.device), padding)
        brain = mask > MASK_LEVELS // 2
        extents = np.array([np.flatnonzero(brain.any(axes))[[0, -1]] for axes in ((1, 2), (0, 2), (0, 1))])
        return (
            CLASS_NAMES.index(str(archive["contrast"])),
            has_skull,
            "mask" in archive or not has_skull,
            np.float32(image[brain].mean()),
            np.float32(extents.mean(axis=1) - starts - (CUBE_SIZE - 1) / 2),
            np.float32(extents[:, 1] - extents[:, 0] + 1),
        )

    def get_weights(self, class_weights: Sequence[float], head_fraction: float, eligible: Tensor) -> Tensor:
        """Return sampling weights by class and skull. A collection counts as the square root of its size."""
        groups = np.char.add(self.collections, self.classes.cpu().numpy().astype(str))
        _, inverse, counts = np.unique(groups, return_inverse=True, return_counts=True)
        weights = torch.tensor(counts[inverse] ** -0.5, device=eligible.device) * eligible
        for label, class_weight in enumerate(class_weights):
            for has_skull, fraction in ((True, head_fraction), (False, 1 - head_fraction)):
                group = (self.classes == label) & (self.has_skull == has_skull)
                weights[group] *= class_weight * fraction / weights[group].sum().clamp(min=1e-9)
        return weights

    def sample_views(self, indices: Tensor, matrices: Tensor, centers: Tensor, shape: Sequence[int]) -> Views:
        """Interpolate scans `indices` at `matrices @ offset + centers`, in voxels from the centres of both grids.

        There may be several consecutive `matrices` and `centers` for each index.
        """
        x, y, z = (torch.arange(size, device=indices.device) - (size - 1) / 2 for size in shape)
        columns = (2 / CUBE_SIZE) * torch.cat([matrices, centers[:, :, None]], dim=2).flip(1)[:, None, None, None]
        grid = columns[..., 3] + columns[..., 0] * x[:, None, None, None] + columns[..., 1] * y[:, None, None]
        grid = (grid + columns[..., 2] * z[:, None]).view(len(indices), -1, *shape[1:], 3)
        views = [  # one scan at a time, so that its float copy stays in the processor's cache
            functional.grid_sample(self.volumes[index, None].float(), scan_grid[None], align_corners=False)
            for index, scan_grid in zip(indices.tolist(), grid, strict=True)
        ]
        images, masks = torch.cat(views).chunk(2, 1)
        images = images / self.brain_means[indices].view(-1, 1, 1, 1, 1)
        return Views(images.reshape(-1, 1, *shape), masks.reshape(-1, 1, *shape) / MASK_LEVELS)

    def transplant_brains(
        self, views: Views, indices: Tensor, matrices: Tensor, centers: Tensor, selected: Tensor
    ) -> Views:
        """Replace the brain of each `selected` head with a stripped tumour patient's of the same contrast."""
        is_donor = (self.classes == self.classes[indices, None]) & ~self.has_skull
        selected = selected & self.has_skull[indices] & self.has_mask[indices] & is_donor.any(dim=1)
        if not selected.any():
            return views
        view_count = len(matrices) // len(indices)
        rows = selected.repeat_interleave(view_count)
        donors = torch.multinomial(is_donor[selected].float(), 1)[:, 0]
        row_heads, row_donors = (values.repeat_interleave(view_count) for values in (indices[selected], donors))
        scales = self.box_sizes[row_donors] / self.box_sizes[row_heads] / 1.05
        donor_centers = (centers[rows] - self.box_centers[row_heads]) * scales + self.box_centers[row_donors]
        donor = self.sample_views(donors, scales[:, :, None] * matrices[rows], donor_centers, views.images.shape[2:])
        views.images[rows] = views.images[rows].lerp(donor.images, views.masks[rows] * (donor.masks > 0.9))
        return views
