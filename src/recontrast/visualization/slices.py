"""Extract axial slices from a subject's scans and arrange them in a montage."""

import base64
import io
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from recontrast.contrast import Contrast
from recontrast.transforms.resample import sample_points
from recontrast.volume import FloatArray, Volume, compute_bounding_box

SYNTHETIC_COLOUR = "#ffb347"
ERROR_RANGE = 0.5
"""The fraction of the intensity window at which the error colormap saturates."""

_SLICE_QUANTILES = (0.1, 0.37, 0.63, 0.9)  # of the tumour volume, or of the central brain, along the axial direction
_SVG_FONT = 'font-family="sans-serif" font-size="14"'
_LINE_HEIGHT_PIXELS = 20

Pixels = NDArray[np.uint8]


class Panel(NamedTuple):
    """Four slices, of shape (4, height, width). `role` is `input`, `truth`, `synthesis`, `difference` or `error`."""

    role: str
    title: str
    slices: Pixels

    @property
    def uses_colormap(self) -> bool:
        return self.role in ("difference", "error")

    def to_image(self) -> Image.Image:
        """Tile the slices in a 2×2 grid, from inferior to superior."""
        image = Image.fromarray(np.block([list(self.slices[:2]), list(self.slices[2:])]))
        if self.uses_colormap:
            image.putpalette(_build_heat_palette())
        return image


class MontageRow(NamedTuple):
    """Captioned panels. `target` is set if they show both the acquired and the synthetic scan of that contrast."""

    caption: str
    panels: list[Panel]
    target: Contrast | None = None


Montage = list[MontageRow]


class SliceStack(NamedTuple):
    """Four slices and the upper limit of their display window, both divided by the mean brain intensity."""

    slices: FloatArray
    window_max: float


class SliceExtractor:
    """Samples four fixed axial slices from a subject's scans, at 1 mm and in neurological orientation.

    Args:
        brain: A skull-stripped scan that defines the axes and extent of the slices.
        seg: Tumour labels. The slices intersect the tumour if there is one, otherwise the central brain.
    """

    def __init__(self, brain: Volume, seg: Volume | None = None) -> None:
        brain = brain.to_canonical()
        brain = brain.crop(compute_bounding_box(brain.data > 0, margin=2))
        extent_mm = np.ceil(brain.shape * brain.spacing).astype(int)
        to_world = brain.affine @ from_matvec(np.diag(1 / brain.spacing))
        positions_mm = extent_mm[2] * (0.25 + 0.55 * np.array(_SLICE_QUANTILES))
        if seg is not None and (seg.data > 0).any():
            tumour = seg.crop(compute_bounding_box(seg.data > 0))
            heights = apply_affine(np.linalg.inv(to_world) @ tumour.affine, np.argwhere(tumour.data > 0))[:, 2]
            positions_mm = np.quantile(heights, _SLICE_QUANTILES)
        positions_mm = np.rint(positions_mm / brain.spacing[2]) * brain.spacing[2]
        z, y, x = np.meshgrid(positions_mm, np.arange(extent_mm[1])[::-1], np.arange(extent_mm[0]), indexing="ij")
        self._points = apply_affine(to_world, np.stack([x, y, z], axis=-1))

    def extract_slices(self, scan: Volume) -> SliceStack:
        """Sample `scan` and normalise it by its mean brain intensity."""
        mean, intensity_max = _compute_intensity_levels(scan)
        return SliceStack(np.nan_to_num(sample_points(scan, self._points)) / mean, intensity_max / mean)

    def build_uncertainty_panel(
        self, uncertainty_map: Volume, prediction: Volume, window_max: float | None = None, name: str = ""
    ) -> Panel:
        """Render `uncertainty_map`. `window_max` is relative to the mean brain intensity of `prediction`."""
        mean, intensity_max = _compute_intensity_levels(prediction)
        scale = ERROR_RANGE * (window_max * mean if window_max else intensity_max)
        return Panel(
            "error", f"Expected error{name}", _apply_window(sample_points(uncertainty_map, self._points), scale)
        )

    def build_comparison_row(
        self,
        caption: str,
        source: tuple[Contrast, SliceStack] | None,
        target: Contrast,
        reference: SliceStack,
        prediction: Volume,
        is_reference_synthetic: bool,
    ) -> MontageRow:
        """Build panels for `source`, `reference`, `prediction` and the absolute error, in the reference's window."""
        slices = self.extract_slices(prediction).slices * (reference.slices > 0)
        error = np.abs(np.minimum(slices, reference.window_max) - np.minimum(reference.slices, reference.window_max))
        panels = [Panel("input", f"Input: {source[0].label}", _apply_window(*source[1]))] if source else []
        panels += [
            Panel(
                "truth",
                f"Truth: {'itself synthetic' if is_reference_synthetic else 'acquired'} {target.label}",
                _apply_window(*reference),
            ),
            Panel("synthesis", f"Synthetic {target.label}", _apply_window(slices, reference.window_max)),
            Panel("difference", "Absolute difference", _apply_window(error, ERROR_RANGE * reference.window_max)),
        ]
        return MontageRow(caption, panels, None if is_reference_synthetic else target)

    def build_synthesis_row(
        self, inputs: Mapping[Contrast, Volume], predictions: Mapping[Contrast, Volume]
    ) -> MontageRow:
        """Build panels for `inputs` and `predictions`, for subjects without ground truth."""
        panels = [
            Panel(role, f"{title} {contrast.label}", _apply_window(*self.extract_slices(scans[contrast])))
            for contrast in Contrast
            for role, title, scans in (("input", "Input:", inputs), ("synthesis", "Synthetic", predictions))
            if contrast in scans
        ]
        return MontageRow("", panels)


def save_montage(montage: Montage, stem: Path) -> None:
    """Save `montage` at `stem` as PNG, and as SVG with editable text."""
    _, height, width = (2 * size for size in montage[0].panels[0].slices.shape)
    row_height = height + 2 * _LINE_HEIGHT_PIXELS
    texts = list[tuple[int, int, str, str]]()
    canvas = Image.new(
        "RGB", (width * max(len(row.panels) for row in montage), row_height * len(montage) + _LINE_HEIGHT_PIXELS)
    )
    elements = [f'<rect width="{canvas.width}" height="{canvas.height}"/>']
    for y_offset, row in zip(range(0, canvas.height, row_height), montage, strict=False):
        texts.append((4, y_offset + _LINE_HEIGHT_PIXELS, row.caption, "white"))
        for x_offset, panel in zip(range(0, canvas.width, width), row.panels, strict=False):
            texts.append(
                (
                    x_offset + 4,
                    y_offset + 2 * _LINE_HEIGHT_PIXELS,
                    panel.title,
                    SYNTHETIC_COLOUR if panel.role == "synthesis" else "silver",
                )
            )
            canvas.paste(image := panel.to_image(), (x_offset, y_offset + 2 * _LINE_HEIGHT_PIXELS))
            geometry = f'x="{x_offset}" y="{y_offset + 2 * _LINE_HEIGHT_PIXELS}" width="{width}" height="{height}"'
            elements.append(f'<image {geometry} href="{encode_data_url(image, "png", compress_level=1)}"/>')
    for x, y, text, colour in [*texts, (4, canvas.height, "For research, not diagnosis", "gray")]:
        ImageDraw.Draw(canvas).text((x, y - 5), text, colour, ImageFont.load_default(14), anchor="ls")
        elements.append(f'<text x="{x}" y="{y - 5}" fill="{colour}">{escape(text)}</text>')
    canvas.save(stem.with_suffix(".png"), compress_level=1)
    svg_tag = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {canvas.width} {canvas.height}" {_SVG_FONT}>'
    stem.with_suffix(".svg").write_text("\n".join([svg_tag, *elements, "</svg>\n"]), encoding="utf-8")


def encode_data_url(image: Image.Image, format: str, **options: int) -> str:
    """Encode `image` as a base64 data URL. `options` are passed to Pillow."""
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return f"data:image/{format};base64,{base64.b64encode(stream.getvalue()).decode()}"


def _compute_intensity_levels(scan: Volume) -> tuple[float, float]:
    """Return the mean and the 99.9th percentile of the positive voxels of `scan`."""
    values = scan.data[::2, ::2, ::2]
    values = values[values > 0]
    return (float(values.mean()), float(np.percentile(values, 99.9))) if values.size else (1, 1)


def _apply_window(slices: FloatArray, window_max: float) -> Pixels:
    return np.rint(np.clip(slices / window_max, 0, 1) * 255).astype(np.uint8)


@cache
def _build_heat_palette() -> bytes:
    """Return an RGB palette from black through red and yellow to white."""
    return np.clip(3 * np.arange(256)[:, None] - [0, 255, 510], 0, 255).astype(np.uint8).tobytes()
