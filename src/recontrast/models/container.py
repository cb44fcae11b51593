"""The metadata and checksum of a model file, edited in protobuf's wire format because the core has no `onnx`."""

import hashlib
from collections.abc import Iterator

from recontrast.models.card import METADATA_KEY, ModelCard

CHECKSUM_BYTES = 64

_CHECKSUM_KEY = "recontrast.sha256"
# Field numbers from onnx.proto, and wire types from protobuf's encoding
_METADATA_FIELD = 14
_KEY_FIELD = 1
_VALUE_FIELD = 2
_VARINT = 0
_LENGTH_DELIMITED = 2


def append_checksum(content: bytes) -> bytes:
    """Append the SHA-256 of `content`, because ONNX has no checksum and would silently run corrupted weights."""
    return content + hashlib.sha256(content).hexdigest().encode()


def replace_card(content: bytes, card: ModelCard) -> bytes:
    """Return the serialised ONNX model `content` with `card` and a checksum as its only metadata."""
    fields = [field for number, field in _split_fields(content) if number != _METADATA_FIELD]
    # Protobuf merges concatenated messages, so the trailing checksum parses as the value of the last metadata entry.
    for key, value in ((METADATA_KEY, card.model_dump_json()), (_CHECKSUM_KEY, " " * CHECKSUM_BYTES)):
        entry = _encode_field(_KEY_FIELD, key.encode()) + _encode_field(_VALUE_FIELD, value.encode())
        fields.append(_encode_field(_METADATA_FIELD, entry))
    return append_checksum(b"".join(fields)[:-CHECKSUM_BYTES])


def _split_fields(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the encoding of each top-level field. A `ModelProto` has only two wire types."""
    start = 0
    while start < len(content):
        tag, stop = _decode_varint(content, start)
        number, wire_type = divmod(tag, 8)
        if wire_type not in (_VARINT, _LENGTH_DELIMITED):
            raise ValueError(f"field {number} has wire type {wire_type}; expected {_VARINT} or {_LENGTH_DELIMITED}")
        value, stop = _decode_varint(content, stop)
        if wire_type == _LENGTH_DELIMITED:
            stop += value
        yield number, content[start:stop]
        start = stop


def _decode_varint(content: bytes, start: int) -> tuple[int, int]:
    """Return the varint at offset `start` of `content`, and the offset after it."""
    stop = next(index for index in range(start, len(content)) if content[index] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(content[start:stop])), stop


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_field(number: int, payload: bytes) -> bytes:
    return _encode_varint(8 * number + _LENGTH_DELIMITED) + _encode_varint(len(payload)) + payload
