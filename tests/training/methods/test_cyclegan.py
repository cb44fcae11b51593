"""Tests of the Dual-CycleGAN update."""

import numpy as np
import pytest
import torch
from training_helpers import SMALL_RECIPE_OVERRIDES, make_cached_subject, make_recipe_text

from recontrast.training.data.split import split_cohort
from recontrast.training.distributed import make_fabric
from recontrast.training.methods.base import MethodConfig
from recontrast.training.methods.cyclegan import DualCycleGanMethod
from recontrast.training.networks.vgg import load_vgg
from recontrast.training.recipe import load_recipe


@pytest.fixture
def make_method(tmp_path, workspace):
    """Return a factory of small paper-recipe methods from T1 to T2, on subjects of uniform noise in [0.5, 1.5]."""
    small_overrides = SMALL_RECIPE_OVERRIDES | {"width": 2, "generator.blocks": 1, "to": ["t2"], "perceptual_slices": 1}
    (tmp_path / "recipe.toml").write_text(make_recipe_text("paper", small_overrides))

    def build_method(overrides, scans):
        recipe = load_recipe(tmp_path / "recipe.toml").with_overrides(overrides)
        rng = np.random.default_rng(0)
        for name in scans:
            np.save(tmp_path / name, rng.uniform(0.5, 1.5, (4, 24, 24, 24)).astype(np.float16))
            np.save(tmp_path / f"{name}.regions.npy", np.zeros((24, 24, 24), np.int8))
        cohort = split_cohort(
            [
                make_cached_subject(subject_id, tmp_path / f"{subject_id}.npy", values)
                for subject_id, values in scans.items()
            ],
            [make_cached_subject("c")],
            recipe,
        )
        vgg = load_vgg(workspace / "vgg.safetensors")
        return DualCycleGanMethod(MethodConfig(make_fabric("cpu", "fp32"), recipe, cohort, 0, vgg=vgg))

    return build_method


@pytest.fixture
def method(make_method):
    return make_method({}, dict.fromkeys("ab", (1, 0, 1, 0)))


@pytest.mark.parametrize("batch_kind", ["paired", "unpaired"])
def test_step_reports_sum_over_both_directions(method, batch_kind):
    """The cycle loss is |F(G(x)) − x| + |G(F(y)) − y|, with `image_range` 2 and intensity scale 2.8."""
    batches = method.steps[0, 0.0]._replace(**{"paired" if batch_kind == "unpaired" else "unpaired": []})
    parts = method.get_checkpoint_parts()
    forward_generator = parts["generator"]
    backward_generator = parts["backward_generator"]
    discriminators = parts["discriminators"].contrasts
    expected = {"cycle": 0, "adversarial": 0, "discriminator": 0} | ({"voxel": 0} if batch_kind == "paired" else {})
    with torch.no_grad():
        for batch, generator, inverse_generator, source, target in zip(
            getattr(batches, batch_kind),
            (forward_generator, backward_generator),
            (backward_generator, forward_generator),
            (0, 2),
            (2, 0),
            strict=True,
        ):
            one_hot = torch.eye(4).expand(len(batch.images), 4, 4)
            prediction = generator(batch.images, one_hot[:, source], None, None).images
            reconstruction = inverse_generator(prediction, one_hot[:, target], None, None).images
            expected["cycle"] += 2 * (reconstruction - batch.images)[:, source].abs().mean().item() / 2.8
            discriminator_inputs = [values[:, [target]] for values in (batch.images, prediction)]
            if batch_kind == "paired":
                expected["voxel"] += 2 * (prediction - batch.images)[:, target].abs().mean().item() / 2.8
                discriminator_inputs = [
                    torch.cat([values, batch.images * one_hot[:, source, :, None, None, None]], 1)
                    for values in discriminator_inputs
                ]
            acquired_probability, synthetic_probability = (
                discriminators[target](values - 1).sigmoid() for values in discriminator_inputs
            )
            expected["adversarial"] -= synthetic_probability.log().mean().item()
            expected["discriminator"] -= (
                acquired_probability.log().mean() + (1 - synthetic_probability).log().mean()
            ).item() / 4
    actual = method.step(batches, 1.0)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("acquired", "expects_gradient"), [((1, 0, 1, 0), False), ((1, 0, 0, 0), True)])
def test_step_back_translation_detaches_prediction_unless_never_paired(make_method, acquired, expects_gradient):
    overrides = {"cycle": {"back_translation": True}, "unpaired": {"adversarial": 0}}
    method = make_method(overrides, {"a": acquired, "b": (0, 0, 1, 0)})
    batches = method.steps[0, 0.0]
    method.step(batches._replace(paired=[], unpaired=batches.unpaired[:1]), 1.0)
    parts = method.get_checkpoint_parts()
    assert parts["generator"].head.weight.grad.any() == expects_gradient
    assert parts["backward_generator"].head.weight.grad.any()


def test_step_keeps_weights_finite_for_background_batch(method):
    batches = method.steps[0, 0.0]
    for batch in (*batches.paired, *batches.unpaired):
        batch.images.zero_()
    actual = method.step(batches, 1.0)
    assert actual["structural"] == actual["voxel"] == actual["cycle"] == 0
    assert all(parameter.isfinite().all() for parameter in method.generator.parameters())
