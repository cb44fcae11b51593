"""Batches and loss for the skull stripper."""

import augmentation as aug
import torch
from dataset import ScanDataset
from networks import CLASS_NAMES, SkullStripper
from torch import Tensor
from torch.nn import functional

SHAPE = (64, 64, 64)
_T1_TO_T2 = (2.4, 2.6, 2.2, 1.35, 0.95, 0.75, 0.7)  # at 0, 0.25, ... 1.5 times the brain's mean


class StripperTask:
    def __init__(self, dataset: ScanDataset, batch_size: int) -> None:
        self.batch_size = batch_size
        self.network = SkullStripper().to(memory_format=torch.channels_last_3d)
        self.dataset = dataset
        self.weights = dataset.get_weights((0.43, 0.18, 0.15, 0.24, 0), 0.96, dataset.has_mask)

    def draw_batch(self) -> tuple[Tensor, Tensor]:
        dataset = self.dataset
        indices = torch.multinomial(self.weights, self.batch_size, replacement=True)
        matrices = aug.draw_matrices(self.batch_size, (35, 20, 25), 0.13)
        centers = dataset.box_centers[indices] + 22 * (2 * torch.rand(self.batch_size, 3) - 1)
        centers[::3, 2] -= 60 * torch.rand_like(centers[::3, 2])  # the neck and the face, which resemble a brain
        views = dataset.sample_views(indices, matrices, centers, SHAPE)
        images, masks = dataset.transplant_brains(views, indices, matrices, centers, torch.rand(self.batch_size) < 0.25)
        is_t1 = (dataset.classes[indices] == CLASS_NAMES.index("t1")) & dataset.has_skull[indices]
        images = randomize_contrast(images, masks, is_t1.view(-1, 1, 1, 1, 1))
        images = aug.simulate_thick_slices(aug.apply_bias_field(images, 0.5), (0.06, 0.06, 0.28))

        _, y, z = aug.get_coordinates(images)
        face = aug.draw_flags(images, 0.2) & (y - z > aug.draw_uniform(images, 60, 110)) & (aug.blur(masks) == 0)
        inside = aug.draw_field_of_view(images, 0.25)
        support = inside & ~face & ((images > 0) | aug.draw_flags(images, 0.5))
        return aug.add_rician_noise(images * support, 0.1, support), masks * inside

    def compute_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Return the cross-entropy against soft masks plus the soft Dice loss of the whole batch."""
        logits = logits.float()
        probabilities = logits.sigmoid()
        dice = (2 * (probabilities * masks).sum() + 1) / ((probabilities.square() + masks.square()).sum() + 1)
        return 2 * functional.binary_cross_entropy_with_logits(logits, masks) + 1 - dice


def randomize_contrast(images: Tensor, masks: Tensor, is_t1: Tensor) -> Tensor:
    """Simulate T2 from T1, lesions, fat suppression, arbitrary tone curves and gamma."""
    count = len(images)
    near_brain = aug.blur(masks)
    intracranial = (near_brain * aug.draw_uniform(images, 1, 2.5) + 0.3 * masks * aug.draw_field(images, 12)).clamp(
        0, 1
    )
    t2_knots = torch.tensor(_T1_TO_T2) * (0.12 * torch.randn(count, len(_T1_TO_T2))).exp()
    is_inverted = is_t1 & aug.draw_flags(images, 0.3)
    images = images.lerp(aug.apply_curve(images, t2_knots, 1.5), intracranial.square() * is_inverted)

    lesion = (6 * aug.draw_blobs(images)).clamp(0, 1) * masks * aug.draw_flags(images, 0.35)
    texture = aug.draw_uniform(images, 0.3, 1.55).square() * (0.25 * aug.draw_field(images, 24)).exp()
    images = images.lerp(texture, lesion)

    scalp_gain = (aug.draw_flags(images, 0.4) * aug.draw_uniform(images, -1.3, 0.5)).exp()
    images = images * scalp_gain.lerp(torch.ones(()), (3 * aug.blur(near_brain)).clamp(max=1))

    knots = torch.linspace(0, 3, 9).sqrt() * (0.45 * torch.randn(count, 9)).exp()
    images = torch.where(aug.draw_flags(images, 0.15), aug.apply_curve(images, knots, 3), images)
    return images.clamp(min=0) ** aug.draw_uniform(images, -0.3, 0.3).exp()
