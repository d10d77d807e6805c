"""A-weighted levels (IEC 61672), in decibels from a full-scale square wave. A full-scale 1 kHz sine is at -3."""

import math
from array import array
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.fft import rfft

from earmark.inference.scorer import FRAMES_PER_SECOND, Scorer
from earmark.inference.stream import ScoredWindow

POLES_HZ = (20.6, 20.6, 107.7, 737.9, 12_194, 12_194)
SILENCE_DB = -200
MAX_PROFILE_FRAMES = 300


def compute_a_weights(hertz: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the power weights at `hertz`, relative to 1 kHz."""

    def compute_response(squared: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(squared**4 / math.prod(squared + pole**2 for pole in POLES_HZ))

    return compute_response(hertz.astype(np.float64) ** 2) / compute_response(np.array(1000.0**2))


@cache
def _get_component_weights(hop: int, sample_rate: int) -> NDArray[np.float32]:
    """Return the weight of each real and imaginary part of the spectrum of `2 * hop` samples."""
    weights = compute_a_weights(np.fft.rfftfreq(2 * hop, 1 / sample_rate)) / hop**2
    return weights.astype(np.float32).repeat(2)


class LevelMeter:
    """Stores the A-weighted power of each frame of a recording, computed from the model's input windows."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self._powers = scorer, array("f")
        sample_rate = scorer.inputs[0].rate
        self._hop = round(sample_rate / FRAMES_PER_SECOND)
        # At half overlap, a sine window gives every sample the same weight.
        self._window_function = np.sin(np.linspace(0, np.pi, 2 * self._hop, endpoint=False, dtype=np.float32))
        self._weights = _get_component_weights(self._hop, sample_rate)

    def add(self, scored_window: ScoredWindow) -> None:
        if scored_window.scorer is not self.scorer:
            return
        window, hop = scored_window.window, self._hop
        waveform = window.samples if window.unpadded_length == len(window.samples) else window.get_zero_padded()
        # Odd reflection avoids a discontinuity, which would leak low frequencies into the weighted bands.
        padded = np.pad(waveform, (hop // 2, hop - hop // 2 + -len(waveform) % hop), "reflect", reflect_type="odd")
        # Not torch, whose threads are busy scoring the next windows.
        components = rfft(sliding_window_view(padded, 2 * hop)[::hop] * self._window_function).view(np.float32)
        powers = np.einsum("ij,j->i", np.square(components, out=components), self._weights)
        self._powers.extend(window.drop_overlap(powers[None], FRAMES_PER_SECOND)[0].tolist())

    def measure_level(self, start: float, end: float) -> float:
        """Return the equivalent continuous level from `start` to `end`, in seconds."""
        first = min(round(start * FRAMES_PER_SECOND), len(self._powers) - 1)
        powers = self._powers[first : max(first + 1, round(end * FRAMES_PER_SECOND))]
        return 10 * math.log10(sum(powers) / len(powers) + 10 ** (SILENCE_DB / 10))

    def get_profile(self) -> NDArray[np.float16]:
        """Return the levels of evenly spaced frames, which a lossy conversion of the recording nearly preserves."""
        stride = 1 << (len(self._powers) // MAX_PROFILE_FRAMES).bit_length()
        powers = np.array(self._powers[::stride], np.float64)
        return np.asarray(10 * np.log10(powers + 10 ** (SILENCE_DB / 10)), np.float16)
