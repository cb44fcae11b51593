"""Helpers that edit recipes and read the outputs of a run."""

import numpy as np
import torch
from helpers import read_csv

from recontrast import Contrast
from recontrast.datasets.subject import Subject
from recontrast.training.data.cache import CachedSubject
from recontrast.training.recipe import list_built_in_recipes

PAPER_LOSS_NAMES = ["adversarial", "cycle", "voxel", "gradient", "perceptual", "structural"]
SMALL_RECIPE_OVERRIDES = {
    "generator.widths": [8, 8],
    "generator.blocks": [1, 1, 0],
    "discriminator.widths": [4, 4, 4, 4],
    "pool": 2,
    "below": 0,
    "patch": 24,
    "final_patch": 24,
    "batch": 2,
    "adam_rate": 0.01,
    "supervised_warm_up": 0.25,
}


def make_recipe_text(name, overrides):
    """Return the text of built-in recipe `name` with `overrides` applied. A key is `setting` or `section.setting`."""
    lines = []
    section = ""
    for line in list_built_in_recipes()[name].read_text(encoding="utf-8").splitlines():
        section = line[1:].partition("]")[0] if line.startswith("[") else section
        key = line.partition(" =")[0]
        value = overrides.get(f"{section}.{key}", overrides.get(key))
        lines.append(line if value is None else f"{key} = {value}")
    return "\n".join(lines)


def load_checkpoint(output_directory):
    return torch.load(output_directory / "checkpoint.pt", weights_only=True)


def flatten_weights(checkpoint, part="generator"):
    return torch.cat([tensor.flatten() for tensor in checkpoint["parts"][part].values()])


def read_log_rows(output_directory):
    return read_csv(output_directory / "log.csv")


def make_cached_subject(name, path=None, acquired=(1, 1, 1, 1), copy_of=None, tumour_voxel=(3, 4, 5)):
    """Return a `CachedSubject` without source files. `copy_of` is the subject id whose fingerprints it has."""
    statistics = np.outer(acquired, np.linspace(0.1, 99, 16)).astype(np.float32)
    origin = np.float32([-30, -30, -30])
    tumour_voxels = np.int16([tumour_voxel])
    fingerprints = {
        contrast: f"{copy_of or name}/{contrast}"
        for contrast, is_acquired in zip(Contrast, acquired, strict=True)
        if is_acquired
    }
    return CachedSubject(Subject(name, {}), path, statistics, origin, tumour_voxels, fingerprints)
