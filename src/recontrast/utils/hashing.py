"""Digests and keyed pseudorandom values. The latter use SHAKE-256, so that no library update can change them."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def encode_key(key: str | bytes) -> bytes:
    """Encode a text `key` as NFC-normalised UTF-8. Return bytes unchanged."""
    return key if isinstance(key, bytes) else unicodedata.normalize("NFC", key).encode(errors="surrogatepass")


def generate_keyed_integers(key: bytes, purpose: str, count: int) -> NDArray[np.uint32]:
    """Derive `count` pseudorandom integers from `key`, with `purpose` as the domain separator."""
    stream = hashlib.shake_256(purpose.encode() + b"\0" + key).digest(4 * count)
    return np.frombuffer(stream, "<u4")


def permute_indices(key: bytes, purpose: str, item_count: int, indices: NDArray[Any]) -> NDArray[np.int64]:
    """Map `indices` through a permutation of `range(item_count)` that is derived from `key` and `purpose`.

    The permutation is a four-round Feistel network with cycle walking, so the cost is proportional to `len(indices)`.
    """
    half_bit_count = -(-max(item_count - 1, 1).bit_length() // 2)
    round_tables = generate_keyed_integers(key, purpose, 4 << half_bit_count).reshape(4, -1)
    round_tables = round_tables % np.uint32(1 << half_bit_count)
    permuted = indices.astype(np.int64)
    pending = np.arange(len(indices))
    while len(pending):
        left, right = (half.astype(np.uint32) for half in np.divmod(permuted[pending], 1 << half_bit_count))
        for table in round_tables:
            left, right = right, left ^ table[right]
        encrypted = left.astype(np.int64) << half_bit_count | right
        permuted[pending] = encrypted
        pending = pending[encrypted >= item_count]
    return permuted


def compute_digest(parts: Sequence[object]) -> str:
    """Return the first 12 hex digits of the SHA-256 of `parts`, converted to strings and joined with NUL."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:12]
