"""Embed messages in 2D images or volumes, and extract them using only the key."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recontrast.cosine_haar.image_io import Image2D, ImageSource, check_tiff_cover, load_image, make_image_writer
from recontrast.cosine_haar.steganography.cover import Cover
from recontrast.cosine_haar.steganography.framing import (
    HEADER_DIGITS,
    MessageFramer,
    count_body_digits,
    get_max_message_bytes,
)
from recontrast.cosine_haar.steganography.trellis import Digits, TrellisCode
from recontrast.errors import RecontrastError
from recontrast.io.atomic import require_absent, write_atomically
from recontrast.io.inputs import protect_inputs, require_unprotected
from recontrast.io.writer import make_volume_writers
from recontrast.typing import PathLike
from recontrast.utils.hashing import permute_indices
from recontrast.volume import Volume

_HEADER_SAMPLES = 4 * HEADER_DIGITS
_SATURATED_COST_FACTOR = 4  # for the opposite step of 2 that a saturated sample requires
_CHUNK_SAMPLES = 2**22


def capacity(cover: ImageSource) -> int:
    """Return the maximum message length for `cover`, in bytes."""
    return max(_compute_capacity(Cover(_load_cover(cover))), 0)


def hide(
    cover: ImageSource,
    message: bytes,
    key: str | bytes,
    output: PathLike | None = None,
    *,
    overwrite: bool = False,
) -> NDArray[Any]:
    """Encrypt `message` and embed it in `cover`, preferring blocks with high adaptive weights.

    Args:
        cover: An 8-bit or 16-bit grey or colour 2D image, or an integer-valued volume: a file or an array.
        message: Any bytes, up to the image's `capacity`.
        key: The secret that `reveal` requires. Security depends on its entropy.
        output: The output path: PNG, TIFF or BMP for a 2D image, and NIfTI for a volume.
        overwrite: Replace `output` if it exists.

    Returns:
        The stego image's samples. Modified samples differ from the cover by 1, or by 2 if they were saturated.
    """
    image = _load_cover(cover)
    path = None if output is None else Path(output).expanduser()
    if path:
        writers = _make_writers(image, path)  # validates the format before embedding
        with protect_inputs(image.name if isinstance(cover, Image2D | np.ndarray) else cover):
            require_unprotected(writers)
        if not overwrite:
            require_absent(writers)
    framer = MessageFramer(key)
    carrier = Cover(image)
    if len(message) > (max_bytes := _compute_capacity(carrier)):
        raise RecontrastError(
            f"the message is too large: {image.name} holds at most {max(max_bytes, 0):,} bytes, "
            f"got {len(message):,}; use a larger cover"
        )
    parts = [
        (framer.header(len(message)), *_plan_header_code(framer, carrier)),
        (framer.body(message), *_plan_body_code(framer, carrier, len(message))),
    ]
    costs = np.split(carrier.compute_costs(np.concatenate([indices for _, _, indices in parts])), [_HEADER_SAMPLES])
    for (digits, code, indices), part_costs in zip(parts, costs, strict=True):
        _embed_digits(carrier, digits, code, indices, part_costs)
    result = carrier.build_image()
    if path:
        write_atomically(_make_writers(result, path), overwrite=overwrite)
    return result.data.astype(cover.dtype) if isinstance(cover, np.ndarray) else result.data


def reveal(image: ImageSource, key: str | bytes) -> bytes:
    """Extract and decrypt the message in `image` using `key`.

    Raises:
        RecontrastError: The key is wrong, or the image has no message or was changed. Wrong bytes are never returned.
    """
    framer = MessageFramer(key)
    carrier = Cover(load_image(image))
    length = None
    if _compute_capacity(carrier) >= 0:
        code, indices = _plan_header_code(framer, carrier)
        length = framer.read_header(code.compute_syndrome(carrier.values[indices]))
    if length is None or length > _compute_capacity(carrier):
        raise RecontrastError(
            f"{carrier.name}: no message under this key; the key is wrong, or the image was edited or compressed"
        )
    code, indices = _plan_body_code(framer, carrier, length)
    if (message := framer.read_body(code.compute_syndrome(carrier.values[indices]), length)) is None:
        raise RecontrastError(
            f"{carrier.name}: the key is valid, but the image was modified and its message is damaged"
        )
    return message


def _load_cover(cover: ImageSource) -> Image2D | Volume:
    """Load `cover`. Raise `RecontrastError` if it is a file whose content the output could not preserve."""
    if isinstance(cover, str | os.PathLike):
        check_tiff_cover(Path(cover).expanduser())
    return load_image(cover)


def _compute_capacity(carrier: Cover) -> int:
    return get_max_message_bytes(TrellisCode.compute_capacity(max(len(carrier.values) - _HEADER_SAMPLES, 0)))


def _plan_header_code(framer: MessageFramer, carrier: Cover) -> tuple[TrellisCode, NDArray[np.int64]]:
    code = TrellisCode.plan(HEADER_DIGITS, _HEADER_SAMPLES, framer.layout_key)
    return code, _get_sample_indices(framer, carrier, 0, _HEADER_SAMPLES)


def _plan_body_code(framer: MessageFramer, carrier: Cover, length: int) -> tuple[TrellisCode, NDArray[np.int64]]:
    code = TrellisCode.plan(count_body_digits(length), len(carrier.values) - _HEADER_SAMPLES, framer.layout_key)
    return code, _get_sample_indices(framer, carrier, _HEADER_SAMPLES, _HEADER_SAMPLES + code.sample_count)


def _get_sample_indices(framer: MessageFramer, carrier: Cover, start: int, stop: int) -> NDArray[np.int64]:
    """Return elements `start` to `stop` of the keyed permutation of the sample indices."""
    parts = (np.arange(low, min(low + _CHUNK_SAMPLES, stop)) for low in range(start, stop, _CHUNK_SAMPLES))
    return np.concatenate(
        [
            permute_indices(framer.layout_key, "message 1 places", len(carrier.values), part).astype(np.int32)
            for part in parts
        ]
    )


def _embed_digits(
    carrier: Cover, digits: Digits, code: TrellisCode, indices: NDArray[np.int64], costs: NDArray[np.int16]
) -> None:
    values = carrier.values[indices]
    at_maximum = values >= carrier.max_value
    at_minimum = values <= carrier.min_value
    changes = code.find_changes(
        values,
        digits,
        *(np.where(saturated, _SATURATED_COST_FACTOR * costs, costs) for saturated in (at_maximum, at_minimum)),
    )
    steps = np.array([0, 1, -1], np.int8)[changes]
    steps[(at_maximum & (steps > 0)) | (at_minimum & (steps < 0))] *= -2
    carrier.values[indices] = values + steps


def _make_writers(image: Any, path: Path) -> dict[Path, Any]:
    return (
        {path: make_image_writer(image, path)}
        if isinstance(image, Image2D)
        else make_volume_writers(image, path, integer_dtype=True)
    )
