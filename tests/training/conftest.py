"""Fixtures: a small simulated cohort, and short training runs on it."""

import pytest
import torch
from helpers import write_subject
from safetensors.torch import save_file
from training_helpers import SMALL_RECIPE_OVERRIDES, load_checkpoint, make_recipe_text

from recontrast import Contrast
from recontrast.training import monitoring, run, train
from recontrast.training.networks.vgg import Vgg16


@pytest.fixture(scope="session")
def workspace(tmp_path_factory, t1):
    """Create a directory with complete, partial and single-scan subjects, small recipes and random VGG16 weights."""
    root = tmp_path_factory.mktemp("training")
    for name in ("supervised", "dual-cyclegan"):
        (root / f"{name}.toml").write_text(make_recipe_text(name, SMALL_RECIPE_OVERRIDES))
    torch.manual_seed(0)
    layers = Vgg16().state_dict().items()
    save_file(
        {name: torch.randn(tensor.shape) * (2 / tensor[0].numel()) ** 0.5 for name, tensor in layers},
        root / "vgg.safetensors",
    )
    subject_contrasts = {
        **{"train/a": Contrast, "train/b": Contrast, "train/c": ["t1", "t2"], "train/d": ["t2"], "val/e": Contrast},
        **{
            "unpaired/f": ["t1"],
            "unpaired/g": ["t2"],
            "two_contrasts/h": ["t1", "t2"],
            "two_contrasts/i": ["t1", "t2"],
        },
        "two_contrasts/j": ["t1", "flair"],
    }
    for index, (directory, contrasts) in enumerate(subject_contrasts.items()):
        write_subject(root / directory, directory[-1], t1, contrasts, power=1 + 0.02 * index)
    return root


@pytest.fixture(scope="session")
def common_arguments(workspace):
    """Return the command-line options that are common to all runs."""
    return ["--cache", workspace / "cache", "--vgg", workspace / "vgg.safetensors", "--allow", "contrast"]


@pytest.fixture
def exported_models(monkeypatch):
    """Replace `export_model` with a stub, and return the list of its `(generator, card)` arguments."""
    runs = []
    monkeypatch.setattr(run, "export_model", lambda _, generator, card, *rest: runs.append((generator, card)))
    monkeypatch.setattr(monitoring, "_VALIDATION_PATCH_COUNT", 2)
    return runs


@pytest.fixture
def run_training(workspace, tmp_path, exported_models):
    """Return a function that trains a small recipe with `overrides`, without exporting, and returns the checkpoint."""

    def train_small_recipe(name="run", cohort=workspace / "train", base="dual-cyclegan", overrides=None, **options):
        (recipe := tmp_path / "recipe.toml").write_text(
            make_recipe_text(base, SMALL_RECIPE_OVERRIDES | (overrides or {}))
        )
        defaults = {"recipe": recipe, "cache": workspace / "cache", "vgg": workspace / "vgg.safetensors", "steps": 4}
        train(cohort, tmp_path / name, allow=["contrast"], **defaults | options)
        return load_checkpoint(tmp_path / name)

    return train_small_recipe
