"""Tests of slice extraction."""

import numpy as np
import pytest
from helpers import make_sphere

from recontrast.visualization.slices import SliceExtractor


def test_extract_slices_intersects_tumour_in_neurological_orientation():
    affine = np.array([[0, -2, 0, 70], [0, 0, 1, -70], [3, 0, 0, -70], [0, 0, 0, 1.0]])
    brain, _ = make_sphere((48, 70, 140), affine, 60)
    tumour, _ = make_sphere(brain.shape, affine, 10, (-30, 25, 20))
    slices = SliceExtractor(brain, tumour).extract_slices(tumour).slices
    assert slices.any(axis=(1, 2)).all()
    _, rows, columns = np.nonzero(slices)
    offset = (columns.mean() - slices.shape[2] / 2, rows.mean() - slices.shape[1] / 2)
    assert offset == pytest.approx((-30, -25), abs=2)
