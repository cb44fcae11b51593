"""Batches and loss for the contrast classifier."""

import itertools
from collections import deque

import augmentation as aug
import torch
from dataset import ScanDataset
from networks import CLASS_NAMES, SLAB_SHAPE, VIEW_NAMES, ContrastClassifier
from torch import Tensor
from torch.nn import functional

SLABS_PER_SCAN = 3
IGNORED = -100  # cross_entropy's ignore_index
_BUFFER_SIZE = 8192
_REUSE_COUNT = 3
_MAX_OFFSET = 24  # voxels from the centre, along a slab's normal
_OTHER = CLASS_NAMES.index("other")
# The slabs of each batch that become "other". The first scan is a T2, and the second a T1 head.
_PROTON_DENSITY_ROWS = slice(0, 2)
_CT_ROWS = slice(3, 5)
_NON_ANATOMICAL_ROWS = slice(5, 9)
_T2_TO_PROTON_DENSITY = (0.0, 0.62, 0.92, 1.08, 1.1, 1.1, 1.1, 1.1, 1.1)  # at 0, 0.375, ... 3 times the brain's mean


class ClassifierTask:
    def __init__(self, dataset: ScanDataset, batch_size: int) -> None:
        self.batch_size = batch_size
        self.network = ContrastClassifier().to(memory_format=torch.channels_last)
        self.dataset = dataset
        self.buffer: deque[tuple[Tensor, ...]] = deque(maxlen=_BUFFER_SIZE)
        self.step = 0
        self.weights = dataset.get_weights((0.37, 0.37, 0.1, 0.16, 0.003), 0.33, torch.ones_like(dataset.has_mask))
        self.t2_weights = dataset.get_weights((0, 0, 1, 0, 0), 0.3, dataset.has_mask)
        self.head_weights = dataset.get_weights((1, 0, 0, 0, 0), 1, dataset.has_mask)
        signs = torch.tensor(list(itertools.product((1.0, -1.0), repeat=3)))
        permutations = torch.eye(3)[torch.tensor(list(itertools.permutations(range(3))))]
        self.orientations = (permutations[:, None] * signs[:, :, None]).flatten(0, 1)
        self.planes = torch.eye(3)[torch.tensor([[1, 2, 0], [0, 2, 1], [0, 1, 2]])].mT  # columns are a slab's axes

    def draw_slabs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return slabs, their masks, their scans' indices, whether they are stripped, and their axes."""
        dataset = self.dataset
        count = self.batch_size * SLABS_PER_SCAN
        draws = ((self.t2_weights, 1), (self.head_weights, 1), (self.weights, self.batch_size - 2))
        scans = torch.cat([torch.multinomial(weights, size, replacement=True) for weights, size in draws])
        indices = scans.repeat_interleave(SLABS_PER_SCAN)
        is_random = (torch.rand(count) < 0.2)[:, None, None]
        axes = torch.where(
            is_random, self.orientations[torch.randint(48, (count,))], self.planes.repeat(self.batch_size, 1, 1)
        )
        is_warped = (torch.rand(count) < 0.5)[:, None, None]
        matrices = torch.where(is_warped, aug.draw_matrices(count, (30, 15, 20), 0.13), torch.eye(3)) @ axes
        is_stripped = ~dataset.has_skull[indices] | (dataset.has_mask[indices] & (torch.rand(count) < 0.35))
        is_stripped[SLABS_PER_SCAN : 2 * SLABS_PER_SCAN] = False
        offsets = 3 * torch.randn(count, 3) + axes[:, :, 2] * _MAX_OFFSET * (2 * torch.rand(count, 1) - 1)
        centers = (dataset.box_centers[indices] * is_stripped[:, None] + offsets).round()
        views = dataset.sample_views(scans, matrices, centers, SLAB_SHAPE)
        images, masks = dataset.transplant_brains(views, scans, matrices, centers, torch.rand(self.batch_size) < 0.15)
        needs_mask = (is_stripped & dataset.has_skull[indices]).view(-1, 1, 1, 1, 1)
        return torch.where(needs_mask, images * masks, images), masks, indices, is_stripped, axes

    def draw_batch(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Draw from a buffer of recent slabs. Augmenting a slab costs four times as much as training on it."""
        if self.step % _REUSE_COUNT == 0:
            images, targets = self.generate_slabs()
            self.buffer.extend(zip(images.half(), *targets, strict=True))
        self.step += 1
        indices = torch.randint(len(self.buffer), (self.batch_size * SLABS_PER_SCAN,)).tolist()
        images, *targets = map(torch.stack, zip(*(self.buffer[index] for index in indices), strict=True))
        return images.float(), tuple(targets)

    def generate_slabs(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        images, masks, indices, is_stripped, axes = self.draw_slabs()
        support = (images > 0) | (~is_stripped.view(-1, 1, 1, 1, 1) & aug.draw_flags(images, 0.5))
        images[_PROTON_DENSITY_ROWS] = simulate_proton_density(images[_PROTON_DENSITY_ROWS])
        images[_CT_ROWS] = simulate_ct(images[_CT_ROWS], masks[_CT_ROWS])
        is_ghosted = aug.draw_flags(images, 0.08)
        rows = is_ghosted.flatten()
        if rows.any():
            images[rows] = simulate_ghosting(images[rows]) * support[rows]
        images = aug.apply_bias_field(images, 0.2) ** aug.draw_uniform(images, -0.2, 0.2).exp()
        sharpness = aug.draw_uniform(images[::2], -0.6, 0.6)
        images[::2] = images[::2].lerp(aug.blur(images[::2]), sharpness).clamp(min=0)
        rows_with_noise = torch.randperm(len(images))[: len(images) // 3]
        images[rows_with_noise] = aug.add_rician_noise(images[rows_with_noise], 0.05, support[rows_with_noise])
        images[_NON_ANATOMICAL_ROWS] = simulate_non_anatomical(
            images[_NON_ANATOMICAL_ROWS], masks[_NON_ANATOMICAL_ROWS]
        )
        images = aug.simulate_thick_slices(images, (0.05, 0.2, 0.12)) * aug.draw_field_of_view(images, 0.1)

        classes = self.dataset.classes[indices]
        for other_rows in (_PROTON_DENSITY_ROWS, _CT_ROWS, _NON_ANATOMICAL_ROWS):
            classes[other_rows] = _OTHER
        axes[:, 0] = axes[:, 0].abs()  # left and right are not told apart
        matches = (axes[:, None, :, :2] == self.planes[:, :, :2]).all(dim=3).all(dim=2)
        views = torch.where(matches.any(dim=1), matches.int().argmax(dim=1), VIEW_NAMES.index("misoriented"))
        views[_NON_ANATOMICAL_ROWS] = IGNORED
        rows[_NON_ANATOMICAL_ROWS] = False
        is_empty = (images > 0.2).float().mean((1, 2, 3, 4)) < 0.02
        return images, (classes.masked_fill(is_empty, IGNORED), views.masked_fill(is_empty, IGNORED), rows.float())

    def compute_loss(self, logits: tuple[Tensor, ...], targets: tuple[Tensor, ...]) -> Tensor:
        classes, views = (
            functional.cross_entropy(values.float(), target, label_smoothing=0.005)
            for values, target in zip(logits[:2], targets, strict=False)
        )
        ghosting = functional.binary_cross_entropy_with_logits(logits[2][:, 0].float(), targets[2])
        return classes + 0.3 * (views + ghosting)


def simulate_proton_density(t2: Tensor) -> Tensor:
    """Compress a T2's tone curve until fluid is about as bright as grey matter."""
    knots = torch.tensor([_T2_TO_PROTON_DENSITY]) + torch.empty(1, 1).uniform_(-0.04, 0.05) * (
        torch.arange(9) - 3
    ).clamp(min=0)
    return aug.apply_curve(t2, knots.expand(len(t2), -1), 3)


def simulate_ct(t1: Tensor, mask: Tensor) -> Tensor:
    """Make soft tissue uniform and the layer around the brain bright, with air at 0."""
    near_brain = aug.blur(aug.blur(aug.blur(mask)))
    bone = (30 * near_brain).clamp(max=1) * (1 - 2 * aug.blur(mask)).clamp(min=0)
    head = (aug.blur(t1) > 0.2) | (near_brain > 0)
    return aug.blur(head * (1 + 0.03 * t1)) + bone * aug.draw_uniform(t1, 0.5, 1.8)


def simulate_ghosting(images: Tensor) -> Tensor:
    """Add three displaced copies of each image's edges or of the image itself, along one in-plane axis."""
    axis, *shifts = torch.randint(3, 45, (4,), device="cpu").tolist()
    source = images - aug.draw_flags(images, 0.5) * 0.8 * aug.blur(aug.blur(images))
    for index, shift in enumerate(shifts):
        amplitude = aug.draw_uniform(images, 0.15, 0.45) * aug.draw_uniform(images, -1, 1).sign()
        images = images + amplitude * source.roll(shift * (-1) ** index, 2 + axis % 2)
    return images.abs()


def simulate_non_anatomical(images: Tensor, masks: Tensor) -> Tensor:
    """Return a tissue label map, a brain or tumour mask, a field map and noise, from four images and their masks."""
    first = images[:1]
    thresholds = torch.empty(3).uniform_(0.4, 1.4)
    thresholds[0] += 9 * (torch.rand(()) < 0.5)
    tissues = sum((first > threshold).float() for threshold in thresholds).long()
    values = torch.where(torch.rand(()) < 0.5, torch.arange(1.0, 5), torch.rand(4))
    label_map = values[tissues] * (masks[:1] > 0.5)

    blob = aug.draw_blobs(first)
    tumour = (blob > 0) * (2.0 + 2 * (blob > 0.3) - 3 * (blob > 0.5))
    mask = torch.where(aug.draw_flags(first, 0.5), tumour, (masks[1:2] > 0.5).float())

    tissue = aug.blur(images[2:3]) > 0.3
    phase = (0.5 + aug.draw_uniform(first, 0.05, 1.2) * aug.draw_field(first, 5) + 0.01 * torch.randn_like(first)) % 1
    field_map = torch.where(tissue, phase, torch.rand_like(first) * aug.draw_flags(first, 0.5))

    noise = (aug.draw_uniform(first, 0, 4) + torch.randn_like(first)).abs()
    noise = noise * ((masks[3:] > 0.5) | aug.draw_flags(first, 0.5))
    others = torch.cat([label_map, mask, field_map, noise])
    return others.lerp(aug.blur(others), aug.draw_flags(others, 0.6) * aug.draw_uniform(others, 0, 0.7))
