"""Plot an image with its adaptive weights and its reconstruction."""

import numpy as np
from matplotlib.figure import Figure

from recontrast.cosine_haar.adaptive import compute_block_weights
from recontrast.cosine_haar.features import Features, load_samples
from recontrast.cosine_haar.image_io import ImageSource
from recontrast.cosine_haar.transforms import to_blocks

_BLOCK_SIZE = 8


def plot_features(image: ImageSource, features: Features) -> Figure:
    """Plot `image`, its block weights, its reconstruction from `features`, and the absolute error.

    For a volume, plot the axial slice with the most non-zero voxels and the weights of the 3D blocks that contain it.
    """
    data, dimensions, peak = load_samples(image)
    reconstruction = features.reconstruct()
    intensities = np.atleast_3d(data).mean(axis=2)
    if dimensions == 3:
        slice_index = int(np.count_nonzero(data, axis=(0, 1)).argmax())
        intensities = data[:, :, slice_index - slice_index % _BLOCK_SIZE :][:, :, :_BLOCK_SIZE]
    blocks = to_blocks(intensities, _BLOCK_SIZE, dimensions)
    weights = np.where(blocks.any(axis=tuple(range(dimensions))), compute_block_weights(blocks), np.nan)
    ranks = (
        100 * np.searchsorted(np.sort(weights), weights) / max(int(np.isfinite(weights).sum()), 1)
    )  # robust to outliers
    weights = np.where(np.isfinite(weights), ranks, np.nan).reshape(-(-len(data) // _BLOCK_SIZE), -1)
    if dimensions == 3:
        data, reconstruction, weights = (
            np.rot90(array) for array in (data[:, :, slice_index], reconstruction[:, :, slice_index], weights)
        )
        peak = float(np.abs(data).max()) or 1
    error = np.atleast_3d(np.abs(reconstruction - data)).mean(axis=2)
    height = 3.6 * min(max(data.shape[0] / data.shape[1], 0.3), 2)
    figure = Figure(figsize=(15, height + 0.5), layout="constrained")
    panels = figure.subplots(1, 4)
    titles = (
        "Image",
        "Percentile of each block's weight Σα",
        f"From {len(features.values):,} coefficients",
        "Absolute error",
    )
    for axes, title, pixels in zip(panels, titles, (data, weights, reconstruction, error), strict=True):
        if pixels is data or pixels is reconstruction:
            axes.imshow(np.clip(pixels / peak, 0, 1), cmap="gray", vmin=0, vmax=1)
        else:
            figure.colorbar(axes.imshow(pixels, cmap="viridis" if pixels is weights else "inferno"), shrink=0.8)
        axes.set_title(title)
        axes.set_axis_off()
    return figure
