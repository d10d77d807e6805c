"""Converts a file or an array to mono samples at a model's sample rate, and writes WAV files."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike

from earmark.audio.decoding import (
    BLOCK_SAMPLES,
    Block,
    DecodingError,
    Interval,
    Samples,
    TruncatedAudioError,
    UnterminatedOggError,
    is_truncated,
    iter_uncompressed_blocks,
    open_uncompressed,
)
from earmark.audio.ffmpeg import decode_blocks
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import SIGNATURE, write_atomically
from earmark.utils.logging import logger

SAMPLE_RATES = range(1000, 768_001)
MAX_WAV_SAMPLES = 2**30 - 100  # samples of 4 bytes; RF64 holds more
MAX_BLOCK_ENERGY = 1e30  # a much higher energy overflows in the spectrum
INVERTED_CORRELATION = -0.5  # a channel that correlates below this with the others would cancel them

# For the estimate of out-of-band energy.
FFT_SIZE, SAMPLED_FRAME_COUNT = 512, 32
ENERGY_QUANTILES = (np.arange(SAMPLED_FRAME_COUNT) + 0.5) / SAMPLED_FRAME_COUNT
HANN_WINDOW = np.hanning(FFT_SIZE).astype(np.float32)


def describe_gaps(name: object, gaps: list[Interval]) -> str:
    intervals = format_names((f"{start:.2f} to {end:.2f} s" for start, end in gaps), 3)
    return f"{name} has corrupt or missing audio at {intervals}. It is read as silence, so later times are preserved."


@dataclass
class AudioDiagnostics:
    """The problems that decoding finds in a recording: truncation, gaps, and energy above the model's bandwidth."""

    max_frequency_hz: float = np.inf  # of the model's input
    is_truncated: bool = False
    gaps: list[Interval] = field(default_factory=list)
    energy: float = 0
    out_of_band_energy: float = 0

    def add_block(self, mono: Samples, sample_rate: int) -> None:
        """Add a block's energies. Frames are sampled in proportion to their energy, so that rare calls are counted."""
        frames = mono[: len(mono) // FFT_SIZE * FFT_SIZE].reshape(-1, FFT_SIZE)
        if sample_rate / 2 <= self.max_frequency_hz or not len(frames):
            return
        energies = np.einsum("ij,ij->i", frames, frames) - np.einsum("ij->i", frames) ** 2 / FFT_SIZE
        cumulative_energy = energies.clip(min=0).cumsum()
        block_energy = cumulative_energy[-1]
        sampled_frames = frames[cumulative_energy.searchsorted(ENERGY_QUANTILES * block_energy)]
        power = np.abs(np.fft.rfft((sampled_frames - sampled_frames.mean(1, keepdims=True)) * HANN_WINDOW)) ** 2
        out_of_band_power = power[:, np.fft.rfftfreq(FFT_SIZE, 1 / sample_rate) > self.max_frequency_hz]
        self.energy += block_energy
        self.out_of_band_energy += block_energy * np.mean(out_of_band_power.sum(1) / power.sum(1).clip(min=1e-30))

    @property
    def is_mostly_out_of_band(self) -> bool:
        return self.out_of_band_energy > self.energy / 2

    def list_warnings(self, name: object, seconds: float) -> list[str]:
        messages = [describe_gaps(name, self.gaps)] if self.gaps else []
        if self.is_truncated:
            messages.append(f"{name} is truncated. The {seconds:.1f} s that it contains are processed.")
        if self.is_mostly_out_of_band:
            fraction, max_khz = self.out_of_band_energy / self.energy, self.max_frequency_hz / 1000
            messages.append(f"{fraction:.0%} of the energy of {name} lies above {max_khz:g} kHz, the model's limit.")
        return messages


@dataclass(frozen=True)
class Waveform:
    """Decoded audio in memory. `samples` is [frames, channels]."""

    samples: Samples
    sample_rate: int

    @classmethod
    def from_array(cls, array: ArrayLike, sample_rate: int) -> Waveform:
        """Convert floats, or integers at their type's full scale, with any channels on the shorter axis."""
        samples = np.asarray(array)
        if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu" or samples.dtype == np.int64:
            raise EarmarkError("An audio array must have one or two axes, and hold floats or 8, 16 or 32-bit integers.")
        if samples.dtype.kind != "f":
            full_scale = 2.0 ** (8 * samples.itemsize - 1)
            midpoint = 1 if samples.dtype.kind == "u" else 0
            samples = samples / full_scale - midpoint
        if samples.ndim == 1:
            samples = samples[:, None]
        elif len(samples) < samples.shape[1]:
            samples = samples.T
        return cls(samples.astype(np.float32), int(sample_rate))

    def __str__(self) -> str:
        return "The array"


@dataclass(frozen=True)
class EncodedAudio:
    """An audio file in memory."""

    content: bytes
    name: str

    @classmethod
    def from_file(cls, file: IO[bytes]) -> EncodedAudio:
        """Read an open binary file. A seekable one is read from its start, and its position is preserved."""
        if isinstance(file, io.TextIOBase):
            raise EarmarkError("An audio file must be opened in binary mode, as in open(path, 'rb').")
        name = str(getattr(file, "name", "The open file"))
        if not file.seekable():
            return cls(file.read(), name)
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
        return cls(content, name)

    def __str__(self) -> str:
        return self.name


class DerivedAudio(ABC):
    """Audio that is cropped or mixed from files on demand."""

    @property
    @abstractmethod
    def key(self) -> str:
        """A cache key that changes whenever the samples would."""

    @abstractmethod
    def iter_blocks(self) -> Iterator[Block]: ...


FloatBlock = tuple[Samples, int]  # [frames, channels], and their sample rate
AudioSource = Path | DerivedAudio  # the inputs whose features can be cached
AudioInput = AudioSource | EncodedAudio | Waveform


@contextmanager
def open_audio(audio: Path | EncodedAudio) -> Iterator[tuple[IO[bytes], soundfile.SoundFile | None]]:
    """Yield the open binary file, and its `SoundFile` if it is uncompressed, or else None."""
    if isinstance(audio, Path) and not audio.is_file():
        raise EarmarkError(f"{audio} is missing")
    try:
        with audio.open("rb", buffering=0) if isinstance(audio, Path) else io.BytesIO(audio.content) as file:
            if not file.read(1):
                raise EarmarkError(f"{audio} is empty")
            file.seek(0)
            uncompressed = open_uncompressed(file, use_descriptor=isinstance(audio, Path))
            with nullcontext() if uncompressed is None else uncompressed:
                yield file, uncompressed
    except (DecodingError, soundfile.LibsndfileError, OSError) as error:
        raise EarmarkError(f"{audio} cannot be read as audio: {getattr(error, 'strerror', error)}") from None


def _decode_blocks(
    audio: AudioInput, diagnostics: AudioDiagnostics | None = None, warn_of_gaps: bool = False
) -> Iterator[Block]:
    """Yield unconverted blocks. `diagnostics` records truncation and gaps; without it, truncation is an error."""
    if isinstance(audio, DerivedAudio):
        yield from audio.iter_blocks()
        return
    if isinstance(audio, Waveform):
        for start in range(0, len(audio.samples), BLOCK_SAMPLES):
            yield audio.samples[start : start + BLOCK_SAMPLES], audio.sample_rate
        return
    gaps: list[Interval] = []
    with open_audio(audio) as (file, uncompressed):
        try:
            if uncompressed is None:
                yield from decode_blocks(file, gaps)
            else:
                yield from iter_uncompressed_blocks(uncompressed)
        except TruncatedAudioError as error:
            if diagnostics:
                diagnostics.is_truncated = True
            elif not isinstance(error, UnterminatedOggError):
                raise EarmarkError(f"{audio} is truncated: the end of its audio is missing") from None
    if diagnostics:
        diagnostics.gaps = gaps
    if gaps and warn_of_gaps:
        logger.warning(describe_gaps(audio, gaps))


def measure_duration(path: Path, diagnostics: AudioDiagnostics | None = None) -> float:
    """Return a file's duration in seconds. A compressed file is decoded, because its header is unreliable."""
    with open_audio(path) as (_, uncompressed):
        if uncompressed is not None and not is_truncated(uncompressed):
            return float(uncompressed.frames / uncompressed.samplerate)
    blocks = _decode_blocks(path, diagnostics, warn_of_gaps=True)
    if seconds := sum(len(block) / sample_rate for block, sample_rate in blocks):
        return seconds
    raise EarmarkError(f"{path} is empty")


def read_sample_rate(path: Path) -> int:
    with open_audio(path) as (file, uncompressed):
        return next(decode_blocks(file, []))[1] if uncompressed is None else int(uncompressed.samplerate)


def _convert_to_float(block: np.ndarray, audio: AudioInput) -> Samples:
    if block.dtype == np.int16:
        return np.asarray(np.multiply(block, np.float32(2**-15), dtype=np.float32))
    if not np.einsum("ij,ij", block, block) < MAX_BLOCK_ENERGY:
        raise EarmarkError(f"{audio} contains samples that are NaN, infinite or too large to be audio")
    return block


def _mix_to_mono(block: Samples) -> Samples:
    """Return the mean of the channels of `block` [frames, channels], after negating any with inverted polarity."""
    mono, *other_channels = block.T
    stride = len(block) // 2048 | 1  # a subsample is enough for the correlation
    for channel in other_channels:
        first, second = (signal[::stride] - signal[::stride].mean() for signal in (mono, channel))
        is_inverted = first @ second < INVERTED_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)
        mono = mono - channel if is_inverted else mono + channel
    return np.ascontiguousarray(mono / np.float32(block.shape[1]) if other_channels else mono)


def decode_float_blocks(audio: AudioInput, diagnostics: AudioDiagnostics | None = None) -> Iterator[FloatBlock]:
    """Yield float blocks at their native sample rate."""
    for block, source_rate in _decode_blocks(audio, diagnostics):
        if source_rate not in SAMPLE_RATES:
            raise EarmarkError(f"{audio} has a sample rate of {source_rate} Hz, outside 1 to 768 kHz")
        yield _convert_to_float(block, audio), source_rate


def iter_mono_blocks(
    audio: AudioInput, sample_rate: int, diagnostics: AudioDiagnostics | None = None
) -> Iterator[Samples]:
    """Yield blocks of mono samples at `sample_rate`, in constant memory."""
    for source_rate, blocks in groupby(decode_float_blocks(audio, diagnostics), key=lambda block: block[1]):
        resampler = None if source_rate == sample_rate else soxr.ResampleStream(source_rate, sample_rate, 1)
        for block, _ in blocks:
            mono = _mix_to_mono(block)
            if diagnostics:
                diagnostics.add_block(mono, source_rate)
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def write_wav(path: Path, blocks: Iterable[Samples], sample_rate: int, sample_count: int) -> None:
    """Write mono `blocks` as 32-bit floats. Their total `sample_count` selects WAV or RF64."""
    file_format = "WAV" if sample_count <= MAX_WAV_SAMPLES else "RF64"
    with write_atomically(path) as temporary_path:
        try:
            with soundfile.SoundFile(temporary_path, "w", sample_rate, 1, "FLOAT", format=file_format) as file:
                file.software = SIGNATURE
                for block in blocks:
                    file.write(block)
        except soundfile.LibsndfileError as error:
            raise OSError(0, error.error_string) from None
