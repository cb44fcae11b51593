"""Generate and demodulate the watermark: a periodic tile whose Fourier bins carry a pilot and a codeword."""

import itertools
import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recontrast.utils.hashing import generate_keyed_integers
from recontrast.volume import FloatArray

TILE_SIZE = 32
CODEWORD_BITS = 72

_BINS_PER_BIT = 30
_BAND_CYCLES_PER_VOXEL = (0.12, 0.35)
_MAX_WHITENED_MAGNITUDE = 2.5

Spectrum = NDArray[np.complex64]


@cache
def get_frequency_bins() -> NDArray[np.int64]:
    """Return one bin of each in-band conjugate pair with at least two non-zero components, independent of the key."""
    grid = np.indices((TILE_SIZE,) * 3).reshape(3, -1).T - TILE_SIZE // 2
    radius = np.sqrt((grid**2).sum(axis=1)) / TILE_SIZE
    in_upper_half = grid @ [1, TILE_SIZE, TILE_SIZE**2] > 0
    return grid[
        in_upper_half
        & (radius >= _BAND_CYCLES_PER_VOXEL[0])
        & (radius <= _BAND_CYCLES_PER_VOXEL[1])
        & (np.count_nonzero(grid, axis=1) >= 2)
    ]


class Carriers:
    """Keyed frequency bins and phases: `_BINS_PER_BIT` bins for each codeword bit, followed by the pilot bins."""

    def __init__(self, key: bytes) -> None:
        self.bins = get_frequency_bins()[
            np.argsort(generate_keyed_integers(key, "mark 1 order", len(get_frequency_bins())), kind="stable")
        ]
        angles = generate_keyed_integers(key, "mark 1 phase", len(self.bins)) / 2**32
        self._phases = np.exp(2j * np.pi * angles)
        self._pilot = slice(CODEWORD_BITS * _BINS_PER_BIT, None)

    def build_tile(self, amplitudes: NDArray[Any]) -> FloatArray:
        """Synthesise a tile with unit RMS from `amplitudes`, which has one signed value per bit."""
        weights = np.ones(len(self.bins))
        weights[: self._pilot.start] = np.repeat(amplitudes, _BINS_PER_BIT)
        tile = _apply_inverse_fft(self.bins, (weights * self._phases)[None])[0]
        return tile / tile.std()

    def demodulate(self, spectrum: Spectrum, orientation_count: int = 1) -> Spectrum:
        """Return the phase-corrected carriers in `spectrum` for the first `orientation_count` orientations."""
        oriented_bins = self.bins @ _build_orientations()[:orientation_count]
        return spectrum[*np.moveaxis(oriented_bins, -1, 0)] * self._phases.conj().astype(np.complex64)

    def synchronise(self, symbols: Spectrum) -> tuple[float, Spectrum]:
        """Return the pilot's z-score at the best orientation and shift, and `symbols` aligned accordingly."""
        pilot = symbols[:, self._pilot]
        pilot_bins = self.bins[self._pilot]
        scale = np.sqrt((np.abs(pilot) ** 2).sum(axis=1, keepdims=True) / 2) + np.float32(1e-12)
        correlations = _apply_inverse_fft(pilot_bins, pilot / scale)
        orientation, *shift = np.unravel_index(correlations.argmax(), correlations.shape)
        steps = np.arange(-3, 4) / 4
        phase_ramps = np.exp(2j * np.pi / TILE_SIZE * pilot_bins.T[:, None] * np.add.outer(shift, steps)[:, :, None])
        scores = np.einsum(
            "xf,yf,zf->xyz", phase_ramps[0] * pilot[orientation] / scale[orientation], phase_ramps[1], phase_ramps[2]
        ).real
        subvoxel_shift = shift + steps[list(np.unravel_index(scores.argmax(), scores.shape))]
        return float(scores.max()), symbols[orientation] * np.exp(2j * np.pi / TILE_SIZE * (self.bins @ subvoxel_shift))

    def compute_soft_bits(self, symbols: Spectrum) -> NDArray[np.float64]:
        """Return a soft decision per bit: positive for 1, in standard deviations of an unwatermarked scan."""
        bit_symbols = symbols[: self._pilot.start].real.reshape(CODEWORD_BITS, -1)
        return bit_symbols.sum(axis=1, dtype=np.float64) * math.sqrt(2 / _BINS_PER_BIT)


@lru_cache(maxsize=4)
def get_carriers(key: bytes) -> Carriers:
    return Carriers(key)


def compute_whitened_spectrum(tile: FloatArray) -> Spectrum:
    """Return the spectrum of `tile` divided by the RMS of each radial shell, with magnitudes clipped."""
    spectrum = np.fft.fftn(tile)
    shells = _build_shell_indices()
    magnitude = np.abs(spectrum)
    shell_rms = np.sqrt(
        np.bincount(shells.ravel(), magnitude.ravel().astype(float) ** 2) / np.bincount(shells.ravel())
    )[shells]
    return (spectrum / (np.maximum(shell_rms, magnitude / _MAX_WHITENED_MAGNITUDE) + 1e-30)).astype(np.complex64)


def _apply_inverse_fft(bins: NDArray[np.int64], values: NDArray[Any]) -> FloatArray:
    """Return the real inverse Fourier transform of each row of `values`, placed at `bins`."""
    half_spectrum = np.zeros((len(values), TILE_SIZE, TILE_SIZE, bins[:, 2].max() + 1), np.complex64)
    half_spectrum[:, *bins.T] = values * np.where(bins[:, 2], 0.5, 1)  # irfftn counts each conjugate pair twice
    return np.fft.irfftn(half_spectrum, (TILE_SIZE,) * 3, axes=(1, 2, 3), norm="forward")


@cache
def _build_orientations() -> NDArray[np.int64]:
    """Return the 48 signed permutation matrices of three axes, starting with the identity."""
    signed_permutations = itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
    return np.array([np.eye(3, dtype=int)[list(order)] * signs for order, signs in signed_permutations])


@cache
def _build_shell_indices() -> NDArray[np.int64]:
    squares = np.fft.fftfreq(TILE_SIZE, 1 / TILE_SIZE) ** 2
    return np.rint(np.sqrt(squares[:, None, None] + squares[:, None] + squares)).astype(int)
