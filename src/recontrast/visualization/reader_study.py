"""Generate the paper's blinded reader study, in which a reader classifies slices as acquired or synthetic."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from recontrast.contrast import Contrast
from recontrast.metrics.statistics import compute_binomial_interval
from recontrast.visualization.html import write_page
from recontrast.visualization.slices import Montage, Pixels, encode_data_url

MAX_SLICE_COUNT = 60


class _SlicePair(NamedTuple):
    """The acquired and synthetic versions of one slice, with a random key for reservoir sampling."""

    sort_key: float
    contrast: Contrast
    acquired: Pixels
    synthetic: Pixels


class ReaderStudy:
    """A random sample of slices, half of them synthetic. Only one version of a slice is displayed."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._pairs = list[_SlicePair]()

    def add_montage(self, montage: Montage) -> None:
        """Sample slices from `montage`, retaining at most `MAX_SLICE_COUNT` across all calls."""
        for contrast in Contrast:
            rows = [{panel.role: panel.slices for panel in row.panels} for row in montage if row.target is contrast]
            for slice_index in range(len(rows[0]["truth"]) if rows else 0):
                row = rows[self._rng.integers(len(rows))]
                if row["truth"][slice_index].any():
                    versions = (row[role][slice_index].copy() for role in ("truth", "synthesis"))
                    self._pairs.append(_SlicePair(self._rng.random(), contrast, *versions))
        self._pairs = sorted(self._pairs, key=lambda pair: pair.sort_key)[:MAX_SLICE_COUNT]

    def write(self, path: Path) -> None:
        """Write the study to `path` as an HTML page."""
        pairs = sorted(self._pairs, key=lambda pair: pair.contrast.channel)  # balances each contrast
        order = [int(index) for index in self._rng.permutation(len(pairs))]
        pixels = (pairs[index].synthetic if index % 2 else pairs[index].acquired for index in order)
        slices = [
            {"contrast": pairs[index].contrast.label, "url": encode_data_url(Image.fromarray(slice_pixels), "png")}
            for index, slice_pixels in zip(order, pixels, strict=True)
        ]
        intervals = (
            [compute_binomial_interval(correct_count, len(order)) for correct_count in range(len(order) + 1)]
            if order
            else []
        )
        write_page(path, "blind.html", slices=slices, key=[index % 2 for index in order], intervals=intervals)
