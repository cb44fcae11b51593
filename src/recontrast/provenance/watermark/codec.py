"""Encode and decode the spread-spectrum watermark in the voxels of a synthetic scan."""

import hmac
import itertools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recontrast.contrast import Contrast
from recontrast.provenance.watermark.carriers import CODEWORD_BITS, TILE_SIZE, compute_whitened_spectrum, get_carriers
from recontrast.provenance.watermark.residual import apply_high_pass, compute_residual, fold_tiles
from recontrast.utils.hashing import encode_key
from recontrast.volume import BoolArray, FloatArray, Volume, compute_bounding_box

VERSION = 1
PUBLIC_KEY = "recontrast"

_STRENGTHS = (0.015, 0.02, 0.03, 0.04)  # watermark RMS, in standard deviations of brain intensity
_TARGET_MARGIN = 4.0  # mean soft-bit margin at which the strength stops increasing
_DETECTION_Z_THRESHOLD = 7.5  # of the pilot
_CHASE_BIT_COUNT = 8
_PAYLOAD_BYTES = 5


class WatermarkDetection(NamedTuple):
    """The result of a watermark search. `contrast` and `model` are set only if `mark` is `decoded`."""

    mark: Literal["decoded", "unreadable", "none"] = "none"
    z: float = 0
    version: int | None = None
    contrast: Contrast | None = None
    model: str | None = None


@dataclass(frozen=True)
class WatermarkEncoder:
    """Embeds a watermark that encodes `contrast` and `model`, using `key` or by default the public key."""

    contrast: Contrast
    model: str
    key: str | None = field(default=None, repr=False)

    @property
    def key_kind(self) -> str:
        return "public key" if self.key in (None, PUBLIC_KEY) else "own key"

    def __call__(self, volume: Volume) -> Volume | None:
        """Return a watermarked copy of `volume`, or None if it is too small for the watermark to be decoded."""
        watermarked = volume.with_data(volume.data.copy(order="K"))
        view = watermarked.to_canonical().data
        host = np.ascontiguousarray(view[box := compute_bounding_box(view > 0)])
        if min(host.shape) < 3:
            return None
        residual = compute_residual(host, host > 0)
        unpadded = tuple(slice(side - 2) for side in host.shape)
        signal = self._build_signal(
            fold_tiles(residual.detail),
            residual.folded_weights,
            float(host[::2, ::2, ::2].std(where=host[::2, ::2, ::2] > 0)),
        )
        interior = host[1:-1, 1:-1, 1:-1]
        perturbation = (
            np.tile(signal, [side // TILE_SIZE for side in residual.valid_mask.shape])[unpadded]
            * residual.valid_mask[unpadded]
        )
        interior += np.maximum(
            perturbation, interior * np.float32(-0.5), out=perturbation
        )  # a positive voxel stays positive
        view[box] = host
        return watermarked if self._matches_payload(host) else None

    def is_decodable(self, volume: Volume) -> bool:
        data = volume.to_canonical().data
        return self._matches_payload(np.ascontiguousarray(data[compute_bounding_box(data > 0)]))

    def _matches_payload(self, data: FloatArray) -> bool:
        return decode_watermark(data, data > 0, self.key, orientation_count=1)[2:] == (
            VERSION,
            self.contrast,
            self.model,
        )

    def _build_signal(self, host: FloatArray, weights: FloatArray, intensity_std: float) -> FloatArray:
        """Return the weakest tile that reaches `_TARGET_MARGIN`, with bit amplitudes that cancel host interference."""
        key = _resolve_key(self.key)
        payload = bytes([VERSION << 4 | self.contrast.channel]) + bytes.fromhex(self.model)
        signs = 2.0 * np.unpackbits(np.frombuffer(_append_checksum(payload, key), np.uint8)) - 1
        carriers = get_carriers(key)

        def compute_margins(tile: FloatArray) -> NDArray[np.float64]:
            # Approximates the decoder's folded residual.
            folded = host + weights * apply_high_pass(np.pad(tile, 1, mode="wrap"))
            return signs * carriers.compute_soft_bits(carriers.demodulate(compute_whitened_spectrum(folded))[0])

        host_margins = compute_margins(np.zeros_like(host))
        for strength in _STRENGTHS:
            amplitudes = np.ones(CODEWORD_BITS)
            signal_rms = np.float32(strength * intensity_std)
            for _ in range(2):
                signal_margins = compute_margins(signal_rms * carriers.build_tile(signs * amplitudes))
                gain = max((signal_margins - host_margins).mean() / amplitudes.mean(), 0.1)
                amplitudes = np.maximum(amplitudes + (signal_margins.mean() - signal_margins) / gain, 0)
                amplitudes /= np.sqrt(np.mean(amplitudes**2))
            if signal_margins.mean() >= _TARGET_MARGIN:
                break
        return signal_rms * carriers.build_tile(signs * amplitudes)


def decode_watermark(
    data: FloatArray, mask: BoolArray, key: str | None, orientation_count: int = 48
) -> WatermarkDetection:
    """Decode the watermark in `data` within `mask`, searching all shifts and `orientation_count` orientations."""
    if min(data.shape) < 3:
        return WatermarkDetection()
    carriers = get_carriers(_resolve_key(key))
    z, symbols = carriers.synchronise(
        carriers.demodulate(
            compute_whitened_spectrum(fold_tiles(compute_residual(data, mask).detail)), orientation_count
        )
    )
    if payload := _decode_payload(carriers.compute_soft_bits(symbols), _resolve_key(key)):
        version, channel = divmod(payload[0], 16)
        if version == VERSION and channel < len(Contrast):
            return WatermarkDetection("decoded", z, version, list(Contrast)[channel], payload[1:].hex())
        return WatermarkDetection("decoded", z, version)
    return WatermarkDetection("unreadable" if z >= _DETECTION_Z_THRESHOLD else "none", z)


def _decode_payload(soft_bits: NDArray[np.float64], key: bytes) -> bytes | None:
    """Chase-decode `soft_bits`: flip the least reliable bits until the checksum matches. Return the payload or None."""
    codewords = np.tile(soft_bits > 0, (2**_CHASE_BIT_COUNT, 1))
    codewords[:, np.argsort(np.abs(soft_bits))[:_CHASE_BIT_COUNT]] ^= np.array(
        list(itertools.product((False, True), repeat=_CHASE_BIT_COUNT))
    )
    candidates = (codeword.tobytes() for codeword in np.packbits(codewords, axis=1))
    return next(
        (
            codeword[:_PAYLOAD_BYTES]
            for codeword in candidates
            if codeword == _append_checksum(codeword[:_PAYLOAD_BYTES], key)
        ),
        None,
    )


def _append_checksum(payload: bytes, key: bytes) -> bytes:
    return (payload + hmac.digest(key, payload, "sha256"))[: CODEWORD_BITS // 8]


def _resolve_key(key: str | None) -> bytes:
    return encode_key(PUBLIC_KEY if key is None else key)
