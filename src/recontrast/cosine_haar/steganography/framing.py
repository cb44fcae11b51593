"""Frame a message as ternary digits: a header with its length, and an encrypted, authenticated body."""

import hashlib
import hmac
import os
import struct

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from recontrast.cosine_haar.steganography.trellis import Digits
from recontrast.errors import RecontrastError, UsageError
from recontrast.utils.hashing import encode_key, generate_keyed_integers

VERSION = 1

_GROUP_BITS = 19
_GROUP_DIGITS = 12  # 2¹⁹ is just under 3¹²
_HEADER_FIELDS = struct.Struct(">BI")
_HEADER_BYTES = _HEADER_FIELDS.size + 4
_NONCE_BYTES = 12
_TAG_BYTES = 16


def count_digits(byte_count: int) -> int:
    return -(-8 * byte_count // _GROUP_BITS) * _GROUP_DIGITS


HEADER_DIGITS = count_digits(_HEADER_BYTES)


def count_body_digits(length: int) -> int:
    return count_digits(_NONCE_BYTES + length + _TAG_BYTES)


def get_max_message_bytes(digit_count: int) -> int:
    """Return the maximum message length for `digit_count` body digits; negative if an empty message does not fit."""
    return digit_count // _GROUP_DIGITS * _GROUP_BITS // 8 - _NONCE_BYTES - _TAG_BYTES


class MessageFramer:
    """Frames messages under one key.

    Attributes:
        layout_key: The key for the sample permutation and the trellis code.
    """

    def __init__(self, key: str | bytes) -> None:
        if not key:
            raise UsageError("key (--key) must not be empty")
        # The salt is fixed, because the derived key is needed to locate any data in the image.
        secret = hashlib.scrypt(encode_key(key), salt=b"recontrast message", n=2**14, r=8, p=1, dklen=96)
        self.layout_key = secret[:32]
        self._header_key = secret[32:64]
        self._cipher = ChaCha20Poly1305(secret[64:])

    def header(self, length: int, version: int = VERSION) -> Digits:
        fields = _HEADER_FIELDS.pack(version, length)
        return to_digits(self._apply_mask(fields + hmac.digest(self._header_key, fields, "sha256")))

    def body(self, message: bytes) -> Digits:
        nonce = os.urandom(_NONCE_BYTES)
        return to_digits(nonce + self._cipher.encrypt(nonce, message, _HEADER_FIELDS.pack(VERSION, len(message))))

    def read_header(self, digits: Digits) -> int | None:
        """Return the message length, or None if `digits` is not a valid header for this key."""
        version, length = _HEADER_FIELDS.unpack_from(self._apply_mask(to_bytes(digits, _HEADER_BYTES)))
        if not np.array_equal(self.header(length, version), digits):
            return None
        if version > VERSION:
            raise RecontrastError(
                f"a newer recontrast wrote this message (version {version}, expected <= {VERSION}); upgrade to read it"
            )
        return length

    def read_body(self, digits: Digits, length: int) -> bytes | None:
        """Decrypt a message of `length` bytes from `digits`. Return None if authentication fails."""
        encrypted_body = to_bytes(digits, _NONCE_BYTES + length + _TAG_BYTES)
        try:
            return self._cipher.decrypt(
                encrypted_body[:_NONCE_BYTES], encrypted_body[_NONCE_BYTES:], _HEADER_FIELDS.pack(VERSION, length)
            )
        except InvalidTag:
            return None

    def _apply_mask(self, data: bytes) -> bytes:
        mask = generate_keyed_integers(self._header_key, "message 1 header", _HEADER_BYTES).astype(np.uint8)
        return (np.frombuffer(data, np.uint8, _HEADER_BYTES) ^ mask).tobytes()


def to_digits(data: bytes) -> Digits:
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    numbers = _pack_digits(np.pad(bits, (0, -len(bits) % _GROUP_BITS)).reshape(-1, _GROUP_BITS), 2)
    return _unpack_digits(numbers, 3, _GROUP_DIGITS)


def to_bytes(digits: Digits, byte_count: int) -> bytes:
    numbers = _pack_digits(digits[: count_digits(byte_count)].reshape(-1, _GROUP_DIGITS), 3)
    return np.packbits(_unpack_digits(numbers, 2, _GROUP_BITS))[:byte_count].tobytes()


def _pack_digits(digits: np.ndarray, base: int) -> np.ndarray:
    """Convert each row of `digits` in `base`, least significant first, to an integer."""
    return sum(
        (column.astype(np.int32) * base**exponent for exponent, column in enumerate(digits.T)),
        np.zeros(len(digits), np.int32),
    )


def _unpack_digits(numbers: np.ndarray, base: int, count: int) -> Digits:
    return np.stack([(numbers // base**exponent % base).astype(np.int8) for exponent in range(count)], axis=1).ravel()
