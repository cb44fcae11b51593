"""Splitting of a volume into overlapping tiles whose stitched prediction equals the untiled one."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from recontrast.volume import BoundingBox

_AxisSplit = list[tuple[slice, slice, slice]]  # the fields of `Tile` along one axis, per window


class Tile(NamedTuple):
    """One forward pass: `output[destination] = network(input[source])[crop]`."""

    source: BoundingBox
    destination: BoundingBox
    crop: BoundingBox


def plan_tiles(shape: Sequence[int], *, stride: int, halo: int, max_voxels: int) -> list[Tile] | None:
    """Return the tiling of `shape` that computes the fewest voxels, or None if no tiling fits `max_voxels` per tile.

    Tiles are aligned to `stride`, and have `halo` voxels of context at every inner boundary.
    """
    candidates = itertools.product(*(_enumerate_axis_splits(size, stride, halo) for size in shape))
    plans = [plan for plan in candidates if math.prod(max(_get_window_sizes(split)) for split in plan) <= max_voxels]
    if not plans:
        return None
    best_plan = min(plans, key=lambda plan: math.prod(sum(_get_window_sizes(split)) for split in plan))
    return [Tile(*zip(*windows, strict=True)) for windows in itertools.product(*best_plan)]


def _enumerate_axis_splits(size: int, stride: int, halo: int) -> list[_AxisSplit]:
    """Return, for every feasible window count, the split of an axis of `size` voxels with the smallest windows."""
    window_sizes = range(2 * halo + 2 * stride, size, stride)
    splits = (_split_axis(size, window_size, halo) for window_size in (size, *reversed(window_sizes)))
    return list({len(split): split for split in splits}.values())


def _split_axis(size: int, window_size: int, halo: int) -> _AxisSplit:
    windows = []
    output_start = 0
    while output_start < size:
        start = max(output_start - halo, 0)
        stop = min(start + window_size, size)
        output_stop = size if stop == size else stop - halo  # the volume's boundary needs no halo
        crop = slice(output_start - start, output_stop - start)
        windows.append((slice(start, stop), slice(output_start, output_stop), crop))
        output_start = output_stop
    return windows


def _get_window_sizes(split: _AxisSplit) -> list[int]:
    return [source.stop - source.start for source, _, _ in split]
