"""Baseline predictors: a copy of the input, and an intensity look-up table."""

import json
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.volume import FloatArray, Volume

BIN_COUNT = 64

_INTENSITY_MAX = {
    Contrast.T1: 2.0,
    Contrast.T1C: 3.0,
    Contrast.T2: 3.0,
    Contrast.FLAIR: 3.0,
}  # relative to the mean intensity in the brain


def select_baseline_source(sources: Iterable[Contrast]) -> Contrast:
    """Return the input of the baselines: the first of `sources` in the order T1, T1c, T2, FLAIR."""
    return min(sources, key=lambda contrast: contrast.channel)


def compute_bin_indices(intensities: FloatArray, contrast: Contrast) -> NDArray[np.int64]:
    """Return the look-up table index of each of `intensities`, a 1D array of all brain voxels of `contrast`."""
    scale = np.float32(BIN_COUNT / _INTENSITY_MAX[contrast] / intensities.mean(dtype=np.float64))
    return np.minimum(intensities * scale, BIN_COUNT - 1).astype(np.int64)


def apply_lookup_table(scan: Volume, source: Contrast, target: Contrast) -> Volume:
    """Map each voxel of the skull-stripped `scan` to the mean `target` intensity of its bin in the training data."""
    data = np.zeros_like(scan.data.T)  # transposed, because volumes are loaded in Fortran order
    brain_mask = scan.data.T > 0
    table = np.array(_load_lookup_tables()[source][target], np.float32)
    data[brain_mask] = table[compute_bin_indices(scan.data.T[brain_mask], source)]
    return scan.with_data(data.T)


@cache
def _load_lookup_tables() -> dict[str, dict[str, list[float]]]:
    """Load the tables that `tools/fit_lookup.py` fitted, by source and target."""
    return json.loads((files("recontrast") / "data" / "lookup.json").read_bytes())
