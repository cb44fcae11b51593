"""Tests of paired and unpaired patch sampling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from training_helpers import make_cached_subject

from recontrast import Contrast, RecontrastError
from recontrast.training import Options
from recontrast.training.data.cache import ENHANCING
from recontrast.training.data.dataset import StepDataset
from recontrast.training.data.samplers import PairedPatchSampler
from recontrast.training.data.split import split_cohort
from recontrast.training.recipe import load_recipe

DEFAULT_RECIPE = load_recipe("dual-cyclegan")


@pytest.fixture
def sample_patches(tmp_path):
    """Return a function that samples 200 patches of a subject whose channels 0 to 2 are the voxel indices plus 1."""
    np.save(path := tmp_path / "a.npy", np.float16([*(np.indices((60, 60, 60)) + 1), np.zeros((60, 60, 60))]))
    regions = np.zeros((60, 60, 60), np.int8)
    regions[12, 45, 30] = ENHANCING
    np.save(tmp_path / "a.regions.npy", regions)

    def sample_batch(**overrides):
        sampling = DEFAULT_RECIPE.sampling.model_copy(update={"batch": 200, "patch": 16} | overrides)
        return PairedPatchSampler(
            [make_cached_subject("a", path, (1, 1, 1, 0), tumour_voxel=(12, 45, 30))], sampling, 8, None
        ).sample_batch(0, np.random.default_rng(0))

    return sample_batch


@pytest.mark.parametrize("fraction", [0, 0.5, 1])
def test_sample_batch_tumour_centred_fraction(sample_patches, fraction):
    images = sample_patches(tumour_centred=fraction).images
    contains_tumour = (
        (images[:, :3] == torch.tensor([13, 46, 31])[:, None, None, None]).all(dim=1).flatten(1).any(dim=1)
    )
    assert contains_tumour.float().mean() == pytest.approx(fraction, abs=0.1)


def test_sample_batch_flips_regions_with_images(sample_patches):
    batch = sample_patches(tumour_centred=1, hide_t1c=1)
    assert (batch.images[:, :3].movedim(1, -1)[batch.regions == ENHANCING] == torch.tensor([13, 46, 31])).all()
    assert (batch.regions == ENHANCING).sum() == 200
    assert len((batch.images[:, :3, 1, 1, 1] - batch.images[:, :3, 0, 0, 0]).unique(dim=0)) == 8
    assert (batch.target_mask == torch.tensor([0, 1, 0, 0])).all()


def test_sample_batch_origin_matches_position_and_flip(sample_patches):
    batch = sample_patches(flip_tumours=False)
    expected_origin = batch.images[:, :3, 0, 0, 0] - 1 - 30
    flipped = batch.images[:, 0, 0, 0, 0] > batch.images[:, 0, 1, 0, 0]
    expected_origin[flipped, 0] *= -1
    assert 60 < flipped.sum() < 140
    assert torch.equal(batch.origin, expected_origin)


def test_sample_batch_draws_all_proper_source_subsets(sample_patches):
    batch = sample_patches(t1_alone=0.1, all_but_one=0.4)
    assert ((batch.source_mask + batch.target_mask) == torch.tensor([1, 1, 1, 0])).all()
    assert len(batch.source_mask.unique(dim=0)) == 6
    assert batch.source_mask.any(dim=1).all()
    assert batch.target_mask.any(dim=1).all()


@pytest.fixture(scope="module")
def get_numbered_path(tmp_path_factory):
    """Write 6 subjects filled with their 1-based number, and return a function from the number to the path."""
    directory = tmp_path_factory.mktemp("numbered")
    for number in range(1, 7):
        np.save(directory / f"{number}", np.full((4, 8, 8, 8), number, np.float16))
        np.save(directory / f"{number}.regions.npy", np.zeros((8, 8, 8), np.int8))
    return lambda number: directory / f"{number}.npy"


def test_sample_batch_keeps_voxel_count_and_weights_by_sharpness(get_numbered_path):
    subjects = [make_cached_subject(str(number), get_numbered_path(number)) for number in (1, 2)]
    subjects[1].intensity_statistics[:] *= 2
    overrides = {"batch": 400, "patch": 8, "final_patch": 16, "sharp_first": 2}
    sampler = PairedPatchSampler(subjects, DEFAULT_RECIPE.sampling.model_copy(update=overrides), 8, None)
    rng = np.random.default_rng(0)
    assert sampler.sample_batch(0.9, rng).images.shape == (50, 4, 16, 16, 16)
    assert sampler.sample_batch(0.1, rng).images.mean() == pytest.approx(1.8, abs=0.06)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 15)), min_size=1, max_size=6),
    st.sampled_from([0, 0.5, 1]),
    st.sampled_from([{}, {}, {"sources": "t1"}, {"sources": "t1,t2", "targets": "flair"}]),
)
def test_step_dataset_pairs_within_subject_and_unpaired_across_patients(
    get_numbered_path, exams, fraction, direction_options
):
    """Each item of `exams` is a patient index and a bit mask of the acquired contrasts."""
    subjects = [
        make_cached_subject(
            f"sub-{patient}_ses-{number}", get_numbered_path(number), [bits >> channel & 1 for channel in range(4)]
        )
        for number, (patient, bits) in enumerate(exams, start=1)
    ]
    sampling = {"patch": 24, "final_patch": 24, "batch": 6}
    recipe = Options(**direction_options).resolve_recipe(None).with_overrides({"sampling": sampling})
    try:
        cohort = split_cohort(subjects, [make_cached_subject("other")], recipe, fraction)
    except RecontrastError as error:
        assert direction_options or fraction == 0 or all(bits.bit_count() == 1 for _, bits in exams), error  # noqa: PT017
        return
    paired = {int(entry.path.stem) for entry in cohort.paired}
    batches = StepDataset(recipe, cohort, (0, 0), fine_tuning=False)[0, 0.99]
    assert batches.paired or batches.unpaired
    for batch, is_paired in [(batch, True) for batch in batches.paired] + [
        (batch, False) for batch in batches.unpaired
    ]:
        subject_numbers = batch.images.amax(dim=(2, 3, 4)).int()
        for channel_subjects, source_mask, target_mask in zip(
            subject_numbers, batch.source_mask > 0, batch.target_mask > 0, strict=True
        ):
            [source] = set(channel_subjects[source_mask].tolist())
            targets = set(channel_subjects[target_mask].tolist())
            assert targets
            assert not (source_mask & target_mask).any()
            assert all(
                exams[channel_subjects[channel] - 1][1] >> channel & 1
                for channel in range(4)
                if source_mask[channel] or target_mask[channel]
            )
            if is_paired:
                assert targets == {source} <= paired
            else:
                assert all(exams[target - 1][0] != exams[source - 1][0] for target in targets)
                domains = (
                    (cohort.direction.sources, cohort.direction.targets)
                    if direction_options
                    else (["t1"], ["t1c", "t2", "flair"])
                )
                source_contrasts = {contrast for contrast in Contrast if source_mask[contrast.channel]}
                assert any(source_contrasts <= set(domain) for domain in domains) or (
                    source in paired and not direction_options
                )
