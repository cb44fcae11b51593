"""Random patch samplers for the supervised (paired) and unsupervised (unpaired) steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.models.card import Direction
from recontrast.training.data.augmentation import apply_intensity_transforms, sample_intensity_transform, sample_warp
from recontrast.training.data.batch import Batch, PatchSample, make_channel_mask
from recontrast.training.data.cache import CORE, CachedSubject
from recontrast.training.data.patches import Patch, extract_patch
from recontrast.training.data.split import CohortSplit, assign_patient_indices
from recontrast.training.data.store import SubjectStore, load_subsample
from recontrast.training.data.transfer import to_tensor
from recontrast.training.recipe import AugmentationConfig, SamplingConfig
from recontrast.transforms.intensity import FINE_DETAIL_SLICE, INTENSITY_MAX_INDEX
from recontrast.volume import BoolArray, FloatArray


class PatchSampler:
    """The random draws that paired and unpaired sampling have in common.

    Args:
        subjects: The subjects to sample from.
        sampling: The recipe's sampling settings.
        stride: The generator's stride, which is the increment of the patch size.
        direction: The fixed source and target contrasts, or None to draw them for each patch.

    Attributes:
        store: The source of the voxels, which determines the device that cuts and augments them.
    """

    def __init__(
        self, subjects: Sequence[CachedSubject], sampling: SamplingConfig, stride: int, direction: Direction | None
    ) -> None:
        self.subjects = subjects
        self.store = SubjectStore()
        self.sampling = sampling
        self.direction = direction
        self.statistics_mean, self.statistics_std = _compute_statistics_moments(subjects)
        size_count = abs(sampling.final_patch - sampling.patch) // stride + 1
        self._patch_sizes = np.linspace(sampling.patch, sampling.final_patch, size_count)
        self._subject_weights = np.array([_compute_sharpness(subject) for subject in subjects]) ** sampling.sharp_first

    def _get_batch_dimensions(self, progress: float, batch_factor: float = 1) -> tuple[int, int]:
        """Return the batch size and the patch size at `progress`. The voxel count per batch is nearly constant."""
        size_count = len(self._patch_sizes)
        patch_size = round(self._patch_sizes[min(int(progress * size_count), size_count - 1)])
        return max(round(batch_factor * self.sampling.batch * (self.sampling.patch / patch_size) ** 3), 1), patch_size

    def _sample_subject_index(self, rng: np.random.Generator, eligible: BoolArray | bool = True) -> int:
        weights = self._subject_weights * eligible
        return int(rng.choice(len(weights), p=weights / weights.sum()))

    def _sample_centre(self, subject: CachedSubject, rng: np.random.Generator) -> tuple[NDArray[np.int64], bool]:
        """Return the voxel index of a patch centre, and whether it is tumour-centred."""
        if len(subject.tumour_voxels) and rng.random() < self.sampling.tumour_centred:
            return self._sample_tumour_centre(subject, rng), True
        images = subject.load_images()
        while True:
            voxel = rng.integers(images.shape[1:])
            if images[:, *voxel].any():
                return voxel, False

    def _sample_tumour_centre(self, subject: CachedSubject, rng: np.random.Generator) -> NDArray[np.int64]:
        """Draw `core_draws` tumour voxels, prefer one in the core, and jitter it by up to a quarter of a patch."""
        radius = self.sampling.patch // 4
        candidates = rng.choice(subject.tumour_voxels, self.sampling.core_draws)
        voxel = candidates[np.minimum(subject.load_regions()[*candidates.T], CORE).argmax()]
        return voxel + rng.integers(-radius, radius + 1, 3)

    def _sample_flip_axes(self, is_tumour_centred: bool, rng: np.random.Generator) -> list[int]:
        """Draw the axes to flip: left-right for any patch, and with `flip_tumours` all three for a tumour patch."""
        axes = (0, 1, 2) if is_tumour_centred and self.sampling.flip_tumours else (0,)
        return [axis for axis in axes if rng.random() < 0.5]

    def _sample_channel_subset(self, acquired_mask: BoolArray, rng: np.random.Generator) -> BoolArray:
        """Draw a non-empty proper subset of `acquired_mask`."""
        channels = np.flatnonzero(acquired_mask)
        variate = rng.random()
        if variate < self.sampling.t1_alone and acquired_mask[Contrast.T1.channel]:
            subset = np.array([Contrast.T1.channel])
        elif variate < self.sampling.t1_alone + self.sampling.all_but_one:
            subset = rng.choice(channels, len(channels) - 1, replace=False)
        else:
            subset = rng.choice(channels, rng.integers(1, max(len(channels) - 1, 2)), replace=False)
        return np.isin(np.arange(len(Contrast)), subset)

    def _build_sample(
        self,
        patch: Patch,
        source_mask: BoolArray,
        target_mask: BoolArray,
        statistics: FloatArray,
        rng: np.random.Generator,
    ) -> PatchSample:
        """Add Gaussian noise to `statistics`: exact values identify the subject, which would cause overfitting."""
        noise = self.sampling.profile_noise * self.statistics_std * rng.normal(size=statistics.shape)
        intensity_max = statistics[:, INTENSITY_MAX_INDEX]
        return PatchSample(
            patch.images, source_mask, statistics + noise, patch.origin, target_mask, intensity_max, patch.regions
        )


class PairedPatchSampler(PatchSampler):
    """Samples patches whose sources and targets are registered scans of one subject."""

    def __init__(
        self,
        subjects: Sequence[CachedSubject],
        sampling: SamplingConfig,
        stride: int,
        direction: Direction | None,
        augmentation: AugmentationConfig | None = None,
    ) -> None:
        super().__init__(subjects, sampling, stride, direction)
        self._augmentation = augmentation

    def sample_batch(self, progress: float, rng: np.random.Generator) -> Batch:
        """Draw a batch with the batch size and patch size that are scheduled for `progress`."""
        batch_size, patch_size = self._get_batch_dimensions(progress)
        subjects, samples = zip(*(self._sample_patch(patch_size, rng) for _ in range(batch_size)), strict=True)
        batch = Batch.from_samples(samples)
        if self._augmentation:
            self._augment_sources(batch, samples, subjects, rng)
        return batch

    def _sample_patch(self, patch_size: int, rng: np.random.Generator) -> tuple[CachedSubject, PatchSample]:
        subject = self.subjects[self._sample_subject_index(rng)]
        centre, is_tumour_centred = self._sample_centre(subject, rng)
        flip_axes = self._sample_flip_axes(is_tumour_centred, rng)
        warp = None
        if self._augmentation and rng.random() < self._augmentation.warped:
            warp = sample_warp(self._augmentation, patch_size, rng)
        patch = extract_patch(self.store, subject, subject.acquired_mask, centre, patch_size, flip_axes, warp)
        source_mask, target_mask = self._sample_channel_masks(subject.acquired_mask, is_tumour_centred, rng)
        return subject, self._build_sample(patch, source_mask, target_mask, subject.intensity_statistics, rng)

    def _sample_channel_masks(
        self, acquired_mask: BoolArray, is_tumour_centred: bool, rng: np.random.Generator
    ) -> tuple[BoolArray, BoolArray]:
        """Return the source mask and the target mask of a patch."""
        if self.direction:
            return make_channel_mask(self.direction.sources), acquired_mask & make_channel_mask(self.direction.targets)
        source_mask = self._sample_channel_subset(acquired_mask, rng)
        targets_t1c = is_tumour_centred and self.sampling.hide_t1c and rng.random() < self.sampling.hide_t1c
        if targets_t1c and acquired_mask[Contrast.T1C.channel]:
            source_mask = acquired_mask & ~make_channel_mask([Contrast.T1C])
        return source_mask, acquired_mask & ~source_mask

    def _augment_sources(
        self, batch: Batch, samples: Sequence[PatchSample], subjects: Sequence[CachedSubject], rng: np.random.Generator
    ) -> None:
        """Augment the intensities of some sources of `batch` in place, and update their statistics."""
        config = self._augmentation
        assert config
        selected = (batch.source_mask.numpy() > 0) & (rng.random(batch.source_mask.shape) < config.rescanned)
        if not selected.any():
            return
        patch_indices, channels = np.array(selected.nonzero()).tolist()
        subsamples = [load_subsample(subjects[i], channel) for i, channel in zip(patch_indices, channels, strict=True)]
        indices = tuple(to_tensor([patch_indices, channels], self.store.device, np.int64))
        batch.images[indices], ratios = apply_intensity_transforms(
            batch.images[indices],
            [sample_intensity_transform(config, rng) for _ in channels],
            [samples[index].origin for index in patch_indices],
            subsamples,
            int(rng.integers(2**63)),
        )
        batch.intensity_statistics[indices] *= ratios
        batch.intensity_max[indices] *= ratios[:, INTENSITY_MAX_INDEX]


class UnpairedPatchSampler(PatchSampler):
    """Samples patches whose sources are from one patient, and whose targets are from other patients.

    Sources and targets have the same anatomical position. `batch_factor` multiplies the recipe's batch size.
    """

    def __init__(self, cohort: CohortSplit, sampling: SamplingConfig, stride: int, batch_factor: float) -> None:
        super().__init__(cohort.training, sampling, stride, cohort.direction)
        self._batch_factor = batch_factor
        self._patient_indices = assign_patient_indices(cohort.training)
        self._acquired_masks = np.array([subject.acquired_mask for subject in cohort.training])
        paired_ids = {subject.id for subject in cohort.paired}
        self._is_paired = np.array([subject.id in paired_ids for subject in cohort.training])
        patient_scan_counts = np.zeros_like(self._acquired_masks, int)
        np.add.at(patient_scan_counts, self._patient_indices, self._acquired_masks)
        # For each subject, the contrasts that at least one other patient has.
        self._other_patient_masks = self._acquired_masks.sum(axis=0) > patient_scan_counts[self._patient_indices]

    def sample_batches(self, progress: float, rng: np.random.Generator) -> list[Batch]:
        """Draw a forward and a backward batch for a fixed direction, or else one batch with random directions."""
        batch_size, patch_size = self._get_batch_dimensions(progress, self._batch_factor)
        mask_pairs = [(np.ones(len(Contrast), bool),) * 2]
        if self.direction:
            forward = make_channel_mask(self.direction.sources), make_channel_mask(self.direction.targets)
            mask_pairs = [forward, forward[::-1]]
        return [
            Batch.from_samples([self._sample_patch(sources, targets, patch_size, rng) for _ in range(batch_size)])
            for sources, targets in mask_pairs
        ]

    def _sample_patch(
        self, allowed_sources: BoolArray, allowed_targets: BoolArray, patch_size: int, rng: np.random.Generator
    ) -> PatchSample:
        candidate_masks = self._acquired_masks & allowed_sources
        target_mask = np.zeros_like(allowed_targets)
        while not target_mask.any():  # terminates: `split_cohort` requires two patients with different contrasts
            index = self._sample_subject_index(rng, candidate_masks.sum(axis=1) > 0)
            source_mask = self._sample_source_mask(candidate_masks[index], bool(self._is_paired[index]), rng)
            target_mask = allowed_targets & ~source_mask & self._other_patient_masks[index]
        subject = self.subjects[index]
        centre, is_tumour_centred = self._sample_centre(subject, rng)
        flip_axes = self._sample_flip_axes(is_tumour_centred, rng)
        patch = extract_patch(self.store, subject, source_mask, centre, patch_size, flip_axes)
        statistics = subject.intensity_statistics.copy()
        for channel in np.flatnonzero(target_mask):
            eligible = self._acquired_masks[:, channel] & (self._patient_indices != self._patient_indices[index])
            target_subject = self.subjects[self._sample_subject_index(rng, eligible)]
            # Tumour patches are matched with tumour patches. Otherwise the adversarial loss would remove tumours.
            if is_tumour_centred and len(target_subject.tumour_voxels):
                target_centre = self._sample_tumour_centre(target_subject, rng)
            else:
                target_centre = centre + np.rint(subject.origin - target_subject.origin).astype(int)
            channel_mask = np.arange(len(Contrast)) == channel
            patch.images.add_(
                extract_patch(self.store, target_subject, channel_mask, target_centre, patch_size, flip_axes).images
            )
            statistics[channel] = target_subject.intensity_statistics[channel]
        return self._build_sample(patch, source_mask, target_mask, statistics, rng)

    def _sample_source_mask(self, candidate_mask: BoolArray, is_paired: bool, rng: np.random.Generator) -> BoolArray:
        """Draw the sources from `candidate_mask`. An unpaired subject contributes contrasts of one domain only."""
        if self.direction:
            return candidate_mask
        if is_paired:  # the complement, so that the backward pass has the input distribution of the supervised step
            return candidate_mask & ~self._sample_channel_subset(candidate_mask, rng)
        t1_mask = make_channel_mask([Contrast.T1])  # the paper's two domains are T1 and the other three contrasts
        return candidate_mask & (t1_mask if t1_mask[rng.choice(np.flatnonzero(candidate_mask))] else ~t1_mask)


def _compute_sharpness(subject: CachedSubject) -> float:
    """Return the geometric mean of the fine detail measure over the axes and scans of `subject`."""
    detail = subject.intensity_statistics[subject.acquired_mask, FINE_DETAIL_SLICE]
    return float(np.exp(np.log(np.maximum(detail, 1e-3)).mean()))


def _compute_statistics_moments(subjects: Sequence[CachedSubject]) -> tuple[FloatArray, FloatArray]:
    """Return the mean and standard deviation of the intensity statistics of `subjects`.

    The standard deviation is at least 2% of the mean, so that standardising with a small cohort amplifies no noise.
    """
    statistics = np.ma.masked_equal([subject.intensity_statistics for subject in subjects], 0)
    mean = statistics.mean(axis=0).filled(1)
    std = statistics.std(axis=0).filled(0)
    return mean.astype(np.float32), np.maximum(std, 0.02 * mean).astype(np.float32)
