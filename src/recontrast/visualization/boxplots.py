"""Plot score distributions: quartiles, whiskers to 1.5 IQR, median, mean and individual subjects."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from recontrast.volume import FloatArray

ScoreGroups = Mapping[str, Mapping[str, Sequence[float] | FloatArray]]
"""Subject or slice scores, keyed by synthesis direction and method."""
BoxplotData = Mapping[str, ScoreGroups]
"""Score groups, keyed by measure title."""

_COLOURS = ("#e69f00", "#bbbbbb", "#56b4e9")
_MEAN_STYLE: dict[str, Any] = {
    "marker": "D",
    "markersize": 3.5,
    "markerfacecolor": "white",
    "markeredgecolor": "black",
    "zorder": 4,
}
_BOX_SPACING = 0.27


def save_boxplots(data: BoxplotData, stem: Path, *, show_points: bool = True) -> Path:
    """Save the box plots of `data` at `stem` as SVG and PNG. Return the PNG path."""
    figure = plot_boxplots(data, show_points=show_points)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "recontrast"}):
        figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None})
    figure.savefig(stem.with_suffix(".png"), dpi=130, pil_kwargs={"compress_level": 3})
    return stem.with_suffix(".png")


def plot_boxplots(data: BoxplotData, *, show_points: bool = True) -> Figure:
    """Plot one panel per measure in `data`, in two columns. `show_points` adds a dot for each value."""
    directions = next(iter(data.values()))
    row_count = -(-len(data) // 2)
    width = 2 * max(0.8 * len(directions) + 0.9, 4)
    figure = Figure(figsize=(width, 2.9 * row_count + 0.4))
    margins = {"left": 0.75 / width, "right": 0.99, "top": 0.95, "bottom": 0.06, "wspace": 1.6 / width, "hspace": 0.24}
    for axes, (title, groups) in zip(
        figure.subplots(row_count, 2, gridspec_kw=margins, squeeze=False).flat, data.items(), strict=False
    ):
        _draw_panel(axes, groups, show_points)
        axes.set_ylabel(title)
    method_handles = [
        Patch(facecolor=colour, label=name)
        for colour, name in zip(_COLOURS, next(iter(directions.values())), strict=False)
    ]
    statistic_handles = [
        Line2D([], [], color="black", label="Median"),
        Line2D([], [], linestyle="", label="Mean", **_MEAN_STYLE),
    ]
    figure.legend(handles=[*method_handles, *statistic_handles], loc="upper center", ncols=5, frameon=False)
    return figure


def _draw_panel(axes: Axes, groups: ScoreGroups, show_points: bool) -> None:
    rng = np.random.default_rng(0)
    boxes = [
        (position + (index - 1) * _BOX_SPACING, colour, values)
        for position, methods in enumerate(groups.values())
        for index, (colour, values) in enumerate(zip(_COLOURS, methods.values(), strict=False))
        if len(values)
    ]
    if boxes:
        positions, colours, samples = zip(*boxes, strict=True)
        style: dict[str, Any] = {
            "meanprops": _MEAN_STYLE,
            "medianprops": {"color": "black"},
            "showfliers": False,
            "showmeans": True,
        }
        artists = axes.boxplot(
            samples,
            positions=positions,
            widths=0.8 * _BOX_SPACING,
            whis=1.5,
            patch_artist=True,
            manage_ticks=False,
            **style,
        )
        for box, colour in zip(artists["boxes"], colours, strict=True):
            box.set(facecolor=colour, linewidth=0.7)
        if show_points:
            x = np.repeat(positions, [len(sample) for sample in samples])
            x = x + rng.uniform(-0.25, 0.25, len(x)) * _BOX_SPACING
            axes.plot(x, np.concatenate(samples), ".", color="black", alpha=0.45, markersize=3, zorder=3)
    axes.set_xticks(
        range(len(groups)), [name.replace("from ", "from\n") if "+" in name else name for name in groups], fontsize=7
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
