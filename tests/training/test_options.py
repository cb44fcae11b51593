"""Tests of the recipe overrides that `Options` applies."""

import pytest
from training_helpers import PAPER_LOSS_NAMES

from recontrast.training import Options


@pytest.mark.parametrize("name", PAPER_LOSS_NAMES)
def test_resolve_recipe_without_disables_loss_in_both_steps(name):
    full_recipe, ablated_recipe = (Options(without=without).resolve_recipe(None) for without in ([], [name]))
    disabled = {loss for loss, weight in ablated_recipe.losses if weight != getattr(full_recipe.losses, loss)}
    assert disabled == ({"voxel", "squared", "lesion", "enhancement"} if name == "voxel" else {name})
    assert not getattr(ablated_recipe.losses, name)
    assert not getattr(ablated_recipe.unpaired, name, 0)
    assert ablated_recipe.unsupervised
