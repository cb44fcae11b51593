"""Plot orthogonal slices of one subject's scans."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from recontrast.visualization.slices import SYNTHETIC_COLOUR
from recontrast.volume import Volume, compute_bounding_box

_COLUMN_INCHES = 2.4


def plot_orthogonal_slices(columns: Mapping[str, Volume]) -> Figure:
    """Plot axial, coronal and sagittal slices in neurological orientation.

    `columns` maps column titles to volumes on a common grid.
    """
    volumes = {title: volume.to_canonical() for title, volume in columns.items()}
    reference = next(iter(volumes.values()))
    box = compute_bounding_box(reference.data > 0, margin=4)
    extent_mm = reference.crop(box).shape * reference.spacing
    planes = ((2, 0.55), (1, 0.5), (0, 0.4))  # (normal axis, fractional position)
    heights = [extent_mm[1] / extent_mm[0], extent_mm[2] / extent_mm[0], extent_mm[2] / extent_mm[1]]
    figure_size = (_COLUMN_INCHES * len(volumes), _COLUMN_INCHES * sum(heights) + 0.7)
    figure = Figure(figsize=figure_size, facecolor="black", layout="constrained")
    grid = figure.subplots(len(planes), len(volumes), height_ratios=heights, squeeze=False)
    for column, (title, volume) in zip(grid.T, volumes.items(), strict=True):
        data = volume.data[box]
        window_max = 1.1 * float(np.percentile(data[data > 0], 99.5))
        column[0].set_title(title, color=SYNTHETIC_COLOUR if volume.label else "white", parse_math=False)
        for axes, (axis, fraction) in zip(column, planes, strict=True):
            column_spacing, row_spacing = np.delete(volume.spacing, axis)
            pixels = data.take(int(fraction * data.shape[axis]), axis).T
            axes.imshow(
                pixels, cmap="gray", vmin=0, vmax=window_max, origin="lower", aspect=row_spacing / column_spacing
            )
            axes.set_axis_off()
    figure.supxlabel("For research, not diagnosis", color="0.6", fontsize="small")
    return figure
