"""Render self-contained HTML reports."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recontrast.contrast import Contrast
from recontrast.io.atomic import write_text
from recontrast.io.bids import make_bids_prefix
from recontrast.visualization.slices import ERROR_RANGE, Montage, MontageRow, SliceExtractor, encode_data_url
from recontrast.volume import Volume

_JPEG_QUALITY = 88  # applies to embedded images; figure files are lossless

EmbeddedMontage = list[dict[str, Any]]
"""A JSON-serialisable montage whose images are data URLs."""


class ThumbnailCache:
    """An on-disk cache of embedded montages, keyed by subject id."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def add(self, subject: str, montage: EmbeddedMontage) -> None:
        write_text(self._get_path(subject), json.dumps(montage), overwrite=True)

    def discard(self, subject: str) -> None:
        self._get_path(subject).unlink(missing_ok=True)

    def __contains__(self, subject: str) -> bool:
        return self._get_path(subject).exists()

    def __getitem__(self, subject: str) -> EmbeddedMontage:
        return json.loads(self._get_path(subject).read_bytes())

    def _get_path(self, subject: str) -> Path:
        return self._directory / f"{make_bids_prefix(subject)}.json"


def build_synthesis_montage(
    inputs: Mapping[Contrast, Volume],
    predictions: Mapping[Contrast, Volume],
    uncertainty_maps: Mapping[Contrast, Volume],
) -> EmbeddedMontage:
    """Build a montage of `inputs` and `predictions`, with a second row for any `uncertainty_maps`."""
    extractor = SliceExtractor(next(iter(predictions.values())))
    panels = [
        extractor.build_uncertainty_panel(uncertainty_maps[contrast], predictions[contrast], name=f": {contrast.label}")
        for contrast in Contrast
        if contrast in uncertainty_maps
    ]
    caption = f"White is {ERROR_RANGE:.0%} of the grey scale."
    return embed_montage(
        [extractor.build_synthesis_row(inputs, predictions), *([MontageRow(caption, panels)] if panels else [])]
    )


def embed_montage(montage: Montage) -> EmbeddedMontage:
    """Encode the panels of `montage` as JPEG data URLs."""
    rows = []
    for row in montage:
        images = (panel.to_image().convert("RGB" if panel.uses_colormap else "L") for panel in row.panels)
        panels = [
            {
                "role": panel.role,
                "title": panel.title,
                "size": image.size,
                "url": encode_data_url(image, "jpeg", quality=_JPEG_QUALITY),
            }
            for panel, image in zip(row.panels, images, strict=True)
        ]
        rows.append({"caption": row.caption, "panels": panels})
    return rows


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` with HTML-escaped `values`, and stream it to `path` to limit memory use."""
    from jinja2 import Environment, PackageLoader, StrictUndefined  # deferred to reduce import time

    loader = PackageLoader("recontrast.visualization")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["png"] = lambda file: f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
    with path.open("wb") as stream:
        chunks = environment.get_template(template).stream(values, error_range=ERROR_RANGE)
        chunks.dump(stream, "utf-8", "backslashreplace")
