"""Tests of the box plots."""

import numpy as np
import pytest
from PIL import Image

from recontrast.visualization.boxplots import plot_boxplots, save_boxplots


def test_plot_boxplots_draws_quartiles_whiskers_mean_and_points():
    values = [1, 2, 3, 4, 5, 6, 7, 8, 30]
    axes = plot_boxplots({"PSNR": {"T2": {"Model": values}}}).axes[0]
    line_values = [list(line.get_ydata()) for line in axes.lines]
    assert set(axes.patches[0].get_path().vertices[:, 1]) == {3, 7}
    assert all(expected in line_values for expected in ([3, 1], [7, 8], [5, 5], [66 / 9], values))


@pytest.mark.parametrize("values", [[], [1.0], [1.0, 1.0]])
def test_save_boxplots_renders_degenerate_samples(values, tmp_path):
    path = save_boxplots({"PSNR": {"T2": {"Model": values}}}, tmp_path / "plot")
    assert np.asarray(Image.open(path)).std() > 10
