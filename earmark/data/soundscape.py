"""A soundscape, which the manual calls a scene: labelled sounds mixed over a background, with its frame targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, NamedTuple, Self

import numpy as np
import soxr
from numpy.typing import NDArray
from pydantic import Field, model_validator

from earmark.audio.decoding import Block, Samples
from earmark.audio.io import DerivedAudio
from earmark.audio.segments import Excerpt
from earmark.data.annotations import Event, Segment
from earmark.data.synthesis import generate_distractor, generate_noise_loop
from earmark.utils.documents import Schema
from earmark.utils.files import hash_values

MIXING_VERSION = 1  # part of the feature cache's key
FRAMES_PER_SECOND = 10
PRESENT_DB, AUDIBLE_DB = 10, 25  # below a sound's loudest frame
FADE_SECONDS = 0.01
BOUNDARY_SECONDS = 0.3  # around a sound, where its class is unknown
UNKNOWN, PRESENT = 0.5, 1  # absent is 0, so that the maximum combines layers

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Decibels = Annotated[float, Field(ge=-30, le=60)]

_read_samples = lru_cache(maxsize=128)(Excerpt.read_samples)


class SoundscapeSettings(Schema):
    """The number of training soundscapes, and the ranges of their random parameters."""

    per_sound: float = Field(default=5, gt=0, le=1000)
    fewest: Count = 500
    most: Count = 2000
    snr_db: tuple[Decibels, Decibels] = (-3, 30)
    speed: float = Field(default=0.15, ge=0, le=0.7)
    decoys: float = Field(default=0.4, ge=0, le=0.9)

    def count_soundscapes(self, sound_count: int) -> int:
        """Return the number of training soundscapes, which is at least `sound_count` so that every sound is used."""
        return max(min(max(math.ceil(self.per_sound * sound_count), self.fewest), self.most), sound_count)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.snr_db[0] > self.snr_db[1]:
            raise ValueError("snr_db gives its lower end first, as in [0, 30]")
        return self


@lru_cache(maxsize=1 << 15)
def _compute_frame_powers(audio: Excerpt, sample_rate: int) -> NDArray[np.float32]:
    samples, frame_size = _read_samples(audio, sample_rate), sample_rate // FRAMES_PER_SECOND
    padding = -len(samples) % frame_size if len(samples) else frame_size
    return np.asarray(np.pad(samples, (0, padding)).reshape(-1, frame_size).var(1))


def trim_silence(segment: Segment, sample_rate: int) -> Segment:
    powers, start = _compute_frame_powers(segment.audio, sample_rate), segment.audio.start
    audible = np.flatnonzero(powers >= powers.max() * 10 ** (-AUDIBLE_DB / 10))
    return segment.crop(start + audible[0] / FRAMES_PER_SECOND, start + (audible[-1] + 1) / FRAMES_PER_SECOND)


def _measure_active_rms(samples: Samples, sample_rate: int) -> float:
    """Return the RMS of the frames within `PRESENT_DB` of the loudest."""
    frame_size = min(sample_rate // FRAMES_PER_SECOND, len(samples))
    if not frame_size:
        return 1
    powers = samples[: len(samples) // frame_size * frame_size].reshape(-1, frame_size).var(1)
    return float(np.sqrt(powers[powers >= powers.max() * 10 ** (-PRESENT_DB / 10)].mean())) + 1e-7


def _apply_fades(samples: Samples, sample_rate: int) -> Samples:
    ramp = np.linspace(0, 1, min(round(FADE_SECONDS * sample_rate), len(samples) // 4), dtype=np.float32)
    samples[: len(ramp)] *= ramp
    samples[len(samples) - len(ramp) :] *= ramp[::-1]
    return samples


class Noise(NamedTuple):
    seed: int
    seconds: float
    is_steady: bool


class Layer(NamedTuple):
    """A source from `start`, in seconds, which may be negative. `level_db` is the level of its active frames."""

    source: Segment | Noise
    start: float
    level_db: float
    speed: float = 1
    tilt: float = 0  # the coefficient of a first-order filter: negative is low-pass, and positive high-pass
    is_looped: bool = False

    @property
    def seconds(self) -> float:
        return (self.source.audio.seconds if isinstance(self.source, Segment) else self.source.seconds) / self.speed

    def render_samples(self, sample_rate: int) -> Samples:
        if isinstance(self.source, Segment):
            samples = _read_samples(self.source.audio, sample_rate)
        elif self.source.is_steady:
            samples = generate_noise_loop(self.source.seed, sample_rate)
        else:
            samples = generate_distractor(self.source.seed, self.source.seconds, sample_rate)
        if self.speed != 1:
            samples = soxr.resample(samples, sample_rate * self.speed, sample_rate, "LQ")
        if self.tilt:
            samples = samples - np.float32(self.tilt) * np.roll(samples, 1)
        gain = np.float32(10 ** (self.level_db / 20) / _measure_active_rms(samples, sample_rate))
        return _apply_fades(samples * gain, sample_rate)


@dataclass(frozen=True)
class Soundscape(DerivedAudio):
    layers: tuple[Layer, ...]
    seconds: float
    sample_rate: int
    cutoff_hz: float | None = None  # simulates a recorder with a lower sample rate

    def __str__(self) -> str:
        return f"A mix of {', '.join(str(segment.audio) for _, segment in self._list_segment_layers())}"

    def _list_segment_layers(self) -> list[tuple[Layer, Segment]]:
        return [(layer, layer.source) for layer in self.layers if isinstance(layer.source, Segment)]

    @property
    def key(self) -> str:
        sources = [source.audio.key if isinstance(source, Segment) else source for source, *_ in self.layers]
        parameters = [layer[1:] for layer in self.layers]
        return hash_values(MIXING_VERSION, sources, parameters, self.seconds, self.sample_rate, self.cutoff_hz)

    def iter_blocks(self) -> Iterator[Block]:
        sample_rate = self.sample_rate
        mix = np.zeros(round(self.seconds * sample_rate), np.float32)
        for layer in self.layers:
            samples, offset = layer.render_samples(sample_rate), round(layer.start * sample_rate)
            samples = np.resize(samples, len(mix) - offset) if layer.is_looped else samples
            samples = samples[max(0, -offset) : len(mix) - offset]
            mix[max(0, offset) :][: len(samples)] += samples
        if self.cutoff_hz and self.cutoff_hz < sample_rate / 2:
            from scipy import signal  # slow to import, and every recipe imports this module

            sections = signal.ellip(8, 1, 70, self.cutoff_hz, fs=sample_rate, output="sos").astype(np.float32)
            mix = signal.sosfilt(sections, mix + np.float32(1e-12))  # silence would decay to slow, subnormal numbers
        yield mix[:, None], sample_rate

    def list_events(self) -> list[Event]:
        """Return an event for each tag of each clip, over the clip's whole length."""
        layers = self._list_segment_layers()
        return [Event(layer.start, layer.start + layer.seconds, tag) for layer, clip in layers for tag in clip.tags]

    def compute_targets(self, classes: Sequence[str], frame_count: int) -> NDArray[np.float32]:
        """Return [classes, 1 + frame_count]: the whole soundscape, then each of a model's frames. NaN is unknown."""
        pool_size = round(self.seconds * FRAMES_PER_SECOND / frame_count + 0.49)
        times = (np.arange(frame_count * pool_size) + 0.5) * self.seconds / (frame_count * pool_size)
        frames, weak = np.zeros((len(classes), len(times)), np.float32), np.zeros(len(classes), np.float32)
        for layer, segment in self._list_segment_layers():
            for tag, values in _compute_layer_targets(layer, segment, times, self.sample_rate):
                frames[classes.index(tag)] = np.maximum(frames[classes.index(tag)], values)
            is_uncropped = layer.start >= 0 and layer.start + layer.seconds <= times[-1] + BOUNDARY_SECONDS
            if segment.events is None and len(segment.tags) > 1 and is_uncropped:
                weak[list(map(classes.index, segment.tags))] = PRESENT
        pooled = frames.reshape(len(classes), frame_count, pool_size).max(2)
        targets = np.column_stack([np.maximum(weak, pooled.max(1)), pooled])
        return np.where(targets == UNKNOWN, np.float32(np.nan), targets)


def _compute_layer_targets(
    layer: Layer, segment: Segment, times: NDArray[np.float64], sample_rate: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield tags with their targets at `times`. A clip with one tag has it wherever the clip is loud."""
    audio, segment_times = segment.audio, (times - layer.start) * layer.speed
    if segment.events is not None:
        for events, value in ((segment.events, PRESENT), (segment.uncertain_events, UNKNOWN)):
            for start, end, tag in events:
                depth = np.minimum(segment_times + audio.start - start, end - audio.start - segment_times)
                yield tag, np.maximum(UNKNOWN * (depth > -BOUNDARY_SECONDS), value * (depth > -0.05))
        return
    is_near = layer.is_looped | (segment_times > -BOUNDARY_SECONDS) & (segment_times < audio.seconds + BOUNDARY_SECONDS)
    for tag in segment.tags + segment.unknown_tags:
        yield tag, UNKNOWN * is_near
    if len(segment.tags) == 1:
        powers = _compute_frame_powers(audio, sample_rate)
        is_loud = np.append(powers >= powers.max() * 10 ** (-PRESENT_DB / 10), False)
        segment_times = segment_times % audio.seconds if layer.is_looped else segment_times
        indexes = np.floor(segment_times * FRAMES_PER_SECOND).astype(int).clip(-1, len(powers))
        yield segment.tags[0], PRESENT * is_loud[indexes]
