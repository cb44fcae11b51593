"""Tile plans, and the halo on which they depend."""

import numpy as np
import pytest
import torch
from helpers import build_tiny_generator
from hypothesis import given
from hypothesis import strategies as st

from recontrast.models.tiling import plan_tiles


@given(
    cell_counts=st.tuples(*[st.integers(1, 30)] * 3),
    halo=st.sampled_from([0, 8, 16, 24]),
    max_voxels=st.integers(64**3, 200**3),
)
def test_plan_tiles_writes_every_voxel_once_with_full_halo(cell_counts, halo, max_voxels):
    shape = [8 * cell_count for cell_count in cell_counts]
    write_counts = np.zeros(shape, np.uint8)
    for tile in plan_tiles(shape, stride=8, halo=halo, max_voxels=max_voxels):
        write_counts[tile.destination] += 1
        assert write_counts[tile.source].size <= max_voxels
        for size, source, destination, crop in zip(shape, *tile, strict=True):
            assert source.start % 8 == source.stop % 8 == 0
            assert range(size)[source][crop] == range(size)[destination]
            assert source.start <= max(destination.start - halo, 0)
            assert source.stop >= min(destination.stop + halo, size)
    assert (write_counts == 1).all()


@pytest.mark.parametrize(
    ("widths", "blocks"),
    [((8,), (2,)), ((8, 8), (0, 1, 0)), ((8, 8, 8), (1, 2, 2, 2, 1)), ((8, 8, 8), (3, 0, 1, 0, 5))],
)
def test_halo_matches_receptive_field(widths, blocks):
    generator = build_tiny_generator(widths, blocks)
    stride = generator.architecture.stride
    halo = generator.architecture.halo
    start = halo + stride
    images = torch.rand(1, 4, 2 * start + stride, 16, 16, requires_grad=True)
    prediction = generator(images, torch.ones(1, 4), torch.ones(1, 4, 16), torch.zeros(1, 3))[0]
    prediction[:, :, start : start + stride].sum().backward()
    receptive_field = images.grad.abs().sum(dim=(0, 1, 3, 4)).nonzero()
    assert halo - stride < start - receptive_field.min() <= halo
    assert halo - stride < receptive_field.max() + 1 - start - stride <= halo
