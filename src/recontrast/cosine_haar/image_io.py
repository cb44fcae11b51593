"""Read and write the 2D images and volumes used for feature extraction and steganography."""

import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from recontrast.errors import RecontrastError, UsageError, summarize_error
from recontrast.io.atomic import Writer
from recontrast.io.dicom import is_dicom
from recontrast.io.location import is_volume_file
from recontrast.io.reader import load
from recontrast.typing import PathLike
from recontrast.volume import Volume

MAX_PIXELS = 50_000_000

_READ_FORMATS = ("PNG", "TIFF", "BMP", "JPEG", "WEBP", "GIF", "PPM")
_WRITE_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}
_BITS_PER_SAMPLE_TAG = 258  # TIFF


@dataclass(frozen=True, eq=False)
class Image2D:
    """Samples of the shape (height, width), or (height, width, channels) where the last of 2 or 4 is alpha."""

    data: NDArray[Any] = field(repr=False)
    name: str = "the image"
    colour_profile: bytes | None = field(default=None, repr=False)

    @property
    def colours(self) -> NDArray[Any]:
        """Return a view of the samples without the alpha channel."""
        if self.data.ndim == 2:
            return self.data
        return self.data[..., :3] if self.data.shape[2] > 2 else self.data[..., 0]


def read_image_2d(path: Path) -> Image2D:
    """Read the single frame at `path`, applying its EXIF orientation and palette. Retain only the ICC profile."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_READ_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a JPEG with a preview
                raise RecontrastError(f"{path}: it has several pages or frames; expected one. Extract a single image")
            profile = image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None
            return Image2D(
                _read_deep_colour(image, path) if _is_deep_colour(image) else _read_samples(image), str(path), profile
            )
    except Image.DecompressionBombError as error:
        raise RecontrastError(f"{path}: the image is above the limit of {MAX_PIXELS:,} pixels; crop it") from error
    except UnidentifiedImageError as error:
        raise RecontrastError(f"{path}: unrecognised image format; expected PNG, TIFF or NIfTI") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise RecontrastError(f"{path}: {summarize_error(error)}") from error
    except (RecontrastError, MemoryError):
        raise
    except Exception as error:  # decoders raise arbitrary exception types on corrupt input
        raise RecontrastError(f"{path}: truncated, damaged or unsupported image ({summarize_error(error)})") from error


def check_tiff_cover(path: Path) -> None:
    """Raise `RecontrastError` if `path` is a TIFF that reading and writing would not preserve."""
    import tifffile

    try:
        with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(path) as file:
            page = file.pages.first
            orientation = int(page.tags.valueof("Orientation", 1))
            photometric = tifffile.PHOTOMETRIC(page.photometric).name
            problems = {
                "it has several pages; expected one": (
                    len(file.pages) > 1 or page.subifds or page.imagedepth > 1 or file.series[0].size > page.size
                ),
                f"its samples are {page.dtype}; expected uint8 or uint16": page.dtype
                not in (bool, np.uint8, np.uint16),
                f"its photometric interpretation is {photometric}; expected MINISBLACK or RGB": (
                    photometric not in ("MINISBLACK", "RGB", "PALETTE", "YCBCR")
                ),
                f"it is rotated or mirrored (orientation {orientation}); expected orientation 1": orientation != 1,
                "it has extra channels or premultiplied alpha; expected at most an unassociated alpha": (
                    tuple(page.extrasamples) not in ((), (tifffile.EXTRASAMPLE.UNASSALPHA,))
                ),
            }
    except Exception:  # not a TIFF, or a damaged one, which `load_image` reports
        return
    for problem, is_present in problems.items():
        if is_present:
            raise RecontrastError(f"{path}: this TIFF would not be preserved: {problem}. Convert it first")


def make_image_writer(image: Image2D, path: Path) -> Writer:
    """Return a writer for `image` in the format implied by the extension of `path`, which must be lossless."""
    if not (image_format := _WRITE_FORMATS.get(path.suffix.lower())):
        raise UsageError(f"{path}: extension {path.suffix!r} is lossy or unknown; write .png, .tif or .bmp")
    if image_format == "BMP" and (image.data.dtype != np.uint8 or image.colours.size != image.data.size):
        raise UsageError(f"{path}: BMP supports neither 16-bit samples nor alpha; write .png or .tif")
    return partial(_write_image, image, image_format)


def _read_samples(image: Image.Image) -> NDArray[Any]:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        data = np.asarray(image)
        return data.astype(np.uint16) if image.mode != "F" and data.min() >= 0 and data.max() < 2**16 else data
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.asarray(image.convert(mode + "A" * image.has_transparency_data))


def _is_deep_colour(image: Any) -> bool:
    """Return whether `image` has multiple 16-bit channels, which Pillow would truncate to 8 bits."""
    if image.format == "TIFF":
        return len(image.getbands()) > 1 and max(image.tag_v2.get(_BITS_PER_SAMPLE_TAG, [8])) > 8
    return image.format == "PNG" and image.mode.startswith(("RGB", "LA")) and ";16" in str(image.tile[0].args)


def _read_deep_colour(image: Image.Image, path: Path) -> NDArray[Any]:
    if image.format == "TIFF":
        import tifffile

        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            return np.moveaxis(page.asarray(), page.axes.index("S"), -1)
    import png

    with path.open("rb") as stream:
        width, height, rows, _ = png.Reader(file=stream).read()
        return np.stack([np.frombuffer(row, np.uint16) for row in rows]).reshape(height, width, -1)


def _write_image(image: Image2D, image_format: str, path: Path) -> None:
    data = image.colours if image.colours.size == image.data.size else image.data
    if data.dtype == np.uint8 or data.ndim == 2:
        options = {"PNG": {"compress_level": 3}, "TIFF": {"compression": "tiff_adobe_deflate"}}.get(image_format, {})
        Image.fromarray(data).save(path, image_format, icc_profile=image.colour_profile, **options)  # type: ignore[arg-type]
        return
    height, width, channels = data.shape
    if image_format == "TIFF":
        import tifffile

        if channels == 2:
            raise UsageError("16-bit grey with transparency cannot be written as TIFF; write .png")
        tifffile.imwrite(path, data, photometric="rgb", compression="zlib", iccprofile=image.colour_profile)
        return
    import png

    with path.open("wb") as stream:
        writer = png.Writer(width, height, greyscale=channels == 2, alpha=channels != 3, bitdepth=16, compression=3)
        writer.write_packed(stream, (row.astype(">u2").tobytes() for row in data))


ImageSource = Image2D | Volume | NDArray[Any] | PathLike


def load_image(source: ImageSource) -> Image2D | Volume:
    """Load `source`. An array with 2 axes, or a third axis of at most 4 channels, is a 2D image; otherwise a volume."""
    if isinstance(source, Image2D | Volume):
        return source
    if not isinstance(source, np.ndarray):
        path = Path(source).expanduser()
        return (
            load(path)
            if is_volume_file(path.name) or path.suffix == ".img" or path.is_dir() or is_dicom(path)
            else read_image_2d(path)
        )
    if source.ndim not in (2, 3) or not source.size or source.dtype.kind not in "biuf":
        raise RecontrastError(
            f"expected a non-empty, real-valued 2D or 3D array, got dtype {source.dtype} and shape {source.shape}"
        )
    return Image2D(source) if source.ndim == 2 or source.shape[2] <= 4 else Volume(source, np.eye(4))
