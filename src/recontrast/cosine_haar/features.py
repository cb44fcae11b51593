"""Extract, save and load sparse Cosine+Haar features."""

import math
import zipfile
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recontrast.cosine_haar.image_io import Image2D, ImageSource, load_image
from recontrast.cosine_haar.solvers import SOLVERS, SparseCoefficients
from recontrast.cosine_haar.transforms import from_blocks, to_blocks
from recontrast.errors import RecontrastError, UsageError, summarize_error
from recontrast.io.atomic import Writer, write_atomically
from recontrast.metrics.image import SSIM_RADIUS, compute_psnr, compute_ssim_map, ssim
from recontrast.typing import PathLike
from recontrast.volume import FloatArray, compute_bounding_box

FORMAT_VERSION = 1

_MAX_BLOCK_SIZE = 128
_MAX_SAMPLES = 2**27  # including padding


@dataclass(frozen=True, eq=False)
class Features:
    """The retained coefficients of an image.

    Attributes:
        values: The feature vector: the retained Cosine coefficients, followed by the Haar coefficients.
        positions: Their ascending indices in `dense()`.
        shape: The image shape, in RAS axis order for a volume.
        dimensions: 2 for a 2D image, and 3 for a volume.
        side: The block size.
        solver: The name of the solver that selected the coefficients.
        scores: The `rmse`, `psnr` and `ssim` of the reconstruction.
    """

    values: FloatArray = field(repr=False)
    positions: NDArray[np.int64] = field(repr=False)
    shape: tuple[int, ...]
    dimensions: int
    side: int
    solver: str
    scores: dict[str, float]

    def dense(self) -> FloatArray:
        """Return the zero-filled vector, comparable between images of one shape: Cosine blocks, then Haar blocks."""
        vector = np.zeros(2 * _count_padded_samples(self.shape, self.dimensions, self.side), np.float32)
        vector[self.positions] = self.values
        return vector

    def reconstruct(self) -> FloatArray:
        coefficients = self.dense().reshape(2, -1, *[self.side] * self.dimensions)
        nonzero_blocks = np.asarray(coefficients.reshape(2, len(coefficients[0]), -1).any(axis=(0, 2)))
        blocks = np.zeros((*coefficients.shape[2:], len(nonzero_blocks)), np.float32)
        if nonzero_blocks.any():
            blocks[..., nonzero_blocks] = SparseCoefficients(
                *np.moveaxis(coefficients[:, nonzero_blocks], 1, -1)
            ).reconstruct_blocks()
        return from_blocks(blocks, self.shape)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the features to `path` as a NumPy `.npz` archive, regardless of its extension."""
        write_atomically({Path(path).expanduser(): self.make_writer()}, overwrite=overwrite)

    def make_writer(self) -> Writer:
        fields: dict[str, Any] = {name: value for name, value in vars(self).items() if name != "scores"}
        return partial(_write_archive, {"format_version": FORMAT_VERSION, **fields, **self.scores})

    @classmethod
    def load(cls, path: PathLike) -> "Features":
        try:
            with np.load(Path(path).expanduser()) as archive:
                if archive["format_version"] > FORMAT_VERSION:
                    raise RecontrastError(
                        f"{path}: written by a newer recontrast "
                        f"(format_version {archive['format_version']}, expected <= {FORMAT_VERSION}); upgrade it"
                    )
                sizes = tuple(archive["shape"].tolist()), int(archive["dimensions"]), int(archive["side"])
                scores = {name: float(archive[name]) for name in ("rmse", "psnr", "ssim")}
                return cls(archive["values"], archive["positions"], *sizes, str(archive["solver"]), scores)
        except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise RecontrastError(
                f"{path}: not a file from `recontrast features` ({summarize_error(error)})"
            ) from error


def features(
    image: ImageSource, *, keep: float = 0.05, solver: str = "relaxation", side: int | None = None
) -> Features:
    """Extract a sparse set of Cosine and Haar coefficients from a 2D image or a volume.

    Args:
        image: A file, an array or a `Volume`, of any size. Colour channels share one budget; alpha is ignored.
        keep: The number of coefficients to retain, as a fraction of the samples in non-zero blocks.
        solver: `relaxation`; the paper's `adaptive`; or `cosine` or `haar` alone.
        side: The block size, a power of 2. Defaults to 8 for `adaptive`, otherwise 32 in 2D and 16 in 3D.
    """
    if solver not in SOLVERS:
        raise UsageError(f"solver (--solver) must be one of {', '.join(SOLVERS)}, got {solver!r}")
    if not 0 < keep <= 1:
        raise UsageError(f"keep (--keep) must be a fraction in (0, 1], got {keep}")
    if side is not None and not (2 <= side <= _MAX_BLOCK_SIZE and side.bit_count() == 1):
        raise UsageError(f"side (--side) must be a power of 2 in [2, {_MAX_BLOCK_SIZE}], got {side}")
    data, dimensions, peak = load_samples(image)
    side = side or (8 if solver == "adaptive" else 32 if dimensions == 2 else 16)
    if (sample_count := _count_padded_samples(data.shape, dimensions, side)) > _MAX_SAMPLES:
        raise RecontrastError(
            f"the padded image has {sample_count:,} samples at side={side}, expected at most {_MAX_SAMPLES:,}; crop it"
        )
    blocks = to_blocks(data, side, dimensions)
    nonzero_blocks = np.flatnonzero(blocks.reshape(-1, blocks.shape[-1]).any(axis=0))
    positions = np.empty(0, np.int64)
    values = np.empty(0, np.float32)
    reconstruction = np.zeros_like(blocks)
    if len(nonzero_blocks):
        coefficient_count = max(
            round(keep * int(_count_block_samples(data.shape, dimensions, side)[nonzero_blocks].sum())), 1
        )
        coefficients = SOLVERS[solver](
            np.ascontiguousarray(blocks[..., nonzero_blocks]) / np.float32(peak), coefficient_count
        )
        reconstruction[..., nonzero_blocks] = peak * coefficients.reconstruct_blocks()
        table = np.stack(coefficients).reshape(2, -1, len(nonzero_blocks)).swapaxes(1, 2)
        transform_index, block_index, offset = np.nonzero(table)
        positions = (transform_index * blocks.shape[-1] + nonzero_blocks[block_index]) * side**dimensions + offset
        values = np.float32(peak) * table[transform_index, block_index, offset]
    scores = _compute_scores(data, from_blocks(reconstruction, data.shape), dimensions, peak)
    return Features(values, positions, data.shape, dimensions, side, solver, scores)


def load_samples(image: ImageSource) -> tuple[FloatArray, int, float]:
    """Load `image`. Return its samples, its number of spatial dimensions and the peak value for PSNR and SSIM."""
    loaded = load_image(image)
    data = loaded.colours if isinstance(loaded, Image2D) else loaded.to_canonical().data
    peak = {"uint8": 2**8 - 1, "uint16": 2**16 - 1}.get(data.dtype.name)
    if not np.isfinite(data := data.astype(np.float32, copy=False)).all():
        data = np.nan_to_num(data, posinf=0, neginf=0)
    return data, 2 if isinstance(loaded, Image2D) else 3, peak or float(max(data.max(), -data.min())) or 1


def _compute_scores(data: FloatArray, reconstruction: FloatArray, dimensions: int, peak: float) -> dict[str, float]:
    """Compute RMSE, PSNR and SSIM over all pixels of a 2D image, or over the non-zero voxels of a volume."""
    if dimensions == 3 and (mask := data != 0).any():
        box = compute_bounding_box(mask, margin=SSIM_RADIUS)
        data, reconstruction = (np.ascontiguousarray(array[box]) for array in (data, reconstruction))
        mask = mask[box]
        similarity = compute_ssim_map(data / np.float32(peak), reconstruction / np.float32(peak))[mask].mean(
            dtype=np.float64
        )
        data = data[mask]
        reconstruction = reconstruction[mask]
    else:
        channels = zip(*(np.moveaxis(np.atleast_3d(array), 2, 0) for array in (data, reconstruction)), strict=True)
        similarity = np.mean([ssim(a, b, peak, border=min(a.shape) <= 2 * SSIM_RADIUS) for a, b in channels])
    error = math.sqrt(np.square((reconstruction - data) / np.float32(peak)).mean(dtype=np.float64))
    return {"rmse": peak * error, "psnr": compute_psnr(error), "ssim": float(similarity)}


def _count_block_samples(shape: tuple[int, ...], dimensions: int, block_size: int) -> NDArray[np.int64]:
    """Return the number of samples in each block, excluding padding."""
    lengths = [np.minimum(length - np.arange(0, length, block_size), block_size) for length in shape[:dimensions]]
    return np.repeat(math.prod(np.ix_(*lengths)), math.prod(shape[dimensions:]))


def _count_padded_samples(shape: tuple[int, ...], dimensions: int, block_size: int) -> int:
    return math.prod(length + -length % block_size for length in shape[:dimensions]) * math.prod(shape[dimensions:])


def _write_archive(fields: dict[str, Any], path: Path) -> None:
    with path.open("wb") as stream:
        np.savez(stream, **fields)
