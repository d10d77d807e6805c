"""Divides a recording into a model's input windows.

`compute_window_starts` and `measure_loop_lengths` take NumPy or torch as `xp`, so that `export` can trace them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Samples
from earmark.audio.io import AudioDiagnostics, AudioInput, iter_mono_blocks
from earmark.utils.errors import EarmarkError

MIN_TAIL_SECONDS = 0.05  # clips are often cut a few milliseconds over their nominal length
SILENCE_AMPLITUDE = 1e-4
SILENT_FRACTION_OF_PEAK = 1e-3  # for `fill: loop`, which must not depend on the gain


class WindowSettings(Protocol):
    """The part of a recipe's `features` that defines a window."""

    @property
    def rate(self) -> int: ...
    @property
    def sample_count(self) -> int: ...
    @property
    def fill(self) -> str: ...


@dataclass(frozen=True)
class Window:
    """A recording from `start` to `end`, in seconds. The window before it ended at `previous_end`.

    `samples` has the model's input length: `unpadded_length` samples of audio, then padding.
    """

    start: float
    previous_end: float
    end: float
    samples: Samples
    unpadded_length: int

    @property
    def is_silent(self) -> bool:
        """Whether every unpadded sample is equal, as from a recorder with no microphone."""
        samples = self.samples[: self.unpadded_length]
        return bool(samples[0] == samples[-1] and np.ptp(samples) == 0)

    def get_zero_padded(self) -> Samples:
        return np.pad(self.samples[: self.unpadded_length], (0, len(self.samples) - self.unpadded_length))

    def drop_overlap(self, values: NDArray[np.float32], frame_rate: float) -> NDArray[np.float32]:
        """Return the frames of `values` [rows, time, ...] that do not overlap the previous window."""
        start, previous_end, end = (round(time * frame_rate) for time in (self.start, self.previous_end, self.end))
        return values.take(np.arange(previous_end, max(end, 1)) - start, axis=1, mode="clip")


def compute_window_starts(recording_length: Any, settings: WindowSettings, xp: Any = np) -> Any:
    """Return each window's first sample. The last window overlaps the one before, so that it needs no padding."""
    maximum = getattr(xp, "sym_max", max)  # a traced length is symbolic
    min_tail_length = math.ceil(MIN_TAIL_SECONDS * settings.rate)
    window_length = settings.sample_count
    window_count = maximum(1, (recording_length + window_length - min_tail_length) // window_length)
    return (xp.arange(window_count) * window_length).clip(max=maximum(0, recording_length - window_length))


def _compute_silence_threshold(windows: Any, settings: WindowSettings, xp: Any = np) -> Any:
    """Return the amplitude below which a sample of `windows` [..., samples] is silent."""
    if settings.fill == "loop":
        return SILENT_FRACTION_OF_PEAK * xp.amax(abs(windows), -1, keepdims=True)
    return SILENCE_AMPLITUDE


def measure_loop_lengths(windows: Any, lengths: Any, settings: WindowSettings, xp: Any = np) -> tuple[Any, Any]:
    """Return whether each zero-padded window [batch, samples] is to be looped, and its length before any padding.

    `lengths` and both results are [batch, 1]. A looped window's trailing silence counts as padding.
    """
    floor = _compute_silence_threshold(windows, settings, xp)
    positions = xp.arange(1, settings.sample_count + 1, dtype=xp.float32)
    ends = xp.amax((abs(windows) >= floor) * positions, 1, keepdims=True)
    ends = xp.where((ends > 0) & (ends < lengths), ends, lengths)
    is_looped = settings.sample_count - ends > MIN_TAIL_SECONDS * settings.rate
    return is_looped, xp.where(is_looped, ends, lengths)


def _pad_samples(samples: Samples, settings: WindowSettings) -> tuple[Samples, int]:
    """Return the samples at the model's length, and the number that precede the padding."""
    missing_count = settings.sample_count - len(samples)
    padded = np.pad(samples, (0, missing_count)) if missing_count else samples
    if settings.fill == "silence" or abs(padded[-1]) > _compute_silence_threshold(padded, settings):
        return padded, len(samples)
    is_looped, lengths = measure_loop_lengths(padded[None], np.array([[len(samples)]]), settings)
    length = int(lengths.item())
    return np.resize(samples[:length], settings.sample_count) if is_looped else padded, length


def iter_windows(
    audio: AudioInput, settings: WindowSettings, diagnostics: AudioDiagnostics | None = None
) -> Iterator[Window]:
    """Yield a recording's windows while it is decoded, in constant memory."""
    length, sample_rate = settings.sample_count, settings.rate
    previous = pending = np.empty(0, np.float32)
    position = 0

    def create_window(samples: Samples, end: int) -> Window:
        times = (end - len(samples)) / sample_rate, position / sample_rate, end / sample_rate
        return Window(*times, *_pad_samples(samples, settings))

    for block in iter_mono_blocks(audio, sample_rate, diagnostics):
        pending = np.concatenate([pending, block]) if len(pending) else block
        while len(pending) >= length:
            previous, pending = pending[:length], pending[length:]
            yield create_window(previous, position + length)
            position += length
    if not position and not len(pending):
        raise EarmarkError(f"{audio} is empty")
    if len(compute_window_starts(position + len(pending), settings)) > position // length:
        yield create_window(np.concatenate([previous, pending])[-length:], position + len(pending))
