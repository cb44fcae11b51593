"""Benchmark feature extraction and steganography."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from timing import RECONTRAST_COMMAND, BenchmarkConfig, measure_commands, print_table, run_command, time_calls

_WRITE_IMAGES_SCRIPT = """
import sys
from PIL import Image
from skimage import data
Image.fromarray(data.camera()).save(sys.argv[1])
Image.fromarray(data.astronaut()).resize((4000, 3000), Image.BICUBIC).save(sys.argv[2], compress_level=1)
"""


def _write_images(config: BenchmarkConfig) -> tuple[Path, Path]:
    paths = config.scratch / "small.png", config.scratch / "large.png"
    run_command([sys.executable, "-c", _WRITE_IMAGES_SCRIPT, *paths])
    return paths


def benchmark_features(config: BenchmarkConfig) -> None:
    def generate_rows() -> Iterator[list[object]]:
        names = ("512×512", "12 megapixels, colour", "A BraTS T1")
        for name, path in zip(names, (*_write_images(config), config.get_scan_path("t1")), strict=True):
            repeats = 1 if "mega" in name else config.repeats
            command = [*RECONTRAST_COMMAND, "features", path, "-o", config.scratch / "features.npz", "--overwrite"]
            yield [
                name,
                *measure_commands([command], repeats),
                *time_calls("", ["recontrast.features(args[0])"], path, repeats=repeats),
            ]

    print_table(["Image", "`features`", "`features()`"], generate_rows())


def benchmark_steganography(config: BenchmarkConfig) -> None:
    def generate_rows() -> Iterator[list[object]]:
        small, large = _write_images(config)
        message = config.scratch / "message"
        image = config.scratch / "image.png"
        for name, cover, size in (("16 KB in 512×512", small, 16_000), ("1 MB in 12 megapixels, colour", large, 10**6)):
            message.write_bytes(os.urandom(size))
            repeats = config.repeats if cover == small else 1
            options = ["--key", "k", "--overwrite"]
            hide = [*RECONTRAST_COMMAND, "hide", cover, message, "-o", image, *options]
            reveal = [*RECONTRAST_COMMAND, "reveal", image, "-o", config.scratch / "read", *options]
            call = "recontrast.hide(args[0], open(args[1], 'rb').read(), 'k')"
            yield [
                name,
                *measure_commands([hide, reveal], repeats),
                *time_calls("", [call], cover, message, repeats=repeats),
            ]

    print_table(["Message", "`hide`", "`reveal`", "`hide()`"], generate_rows())
