"""Synthesises audio: the sample data sets, which need no download, and the noise and distractors of soundscapes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
from filelock import FileLock
from numpy.typing import NDArray

from earmark.audio.decoding import Samples
from earmark.utils.files import get_home_directory, write_atomically

SYNTHESIS_RATE = 16_000
NOISE_LOOP_COUNT, NOISE_LOOP_SECONDS = 64, 4

# Each voice's pitch in hertz, its harmonic count (0 means a band of noise), and its pulse and vibrato rates.
VOICES = [
    (90, 8, 0, 0),
    (900, 0, 11, 0),
    (2500, 0, 1.5, 0),
    (3200, 2, 0, 9),
    (1100, 1, 0, 0.7),
    (440, 5, 3, 0),
    (190, 12, 4, 3),
    (400, 0, 2.5, 0),
    (5000, 0, 0, 0),
    (2000, 1, 7, 0),
]


def synthesize_voice(index: int, pitch: float, seconds: float, generator: np.random.Generator) -> NDArray[np.float64]:
    """Return `VOICES[index]` with its frequency multiplied by `pitch`, at unit RMS."""
    hertz, harmonic_count, pulse_hz, vibrato_hz = VOICES[index]
    center_hz = hertz * pitch * generator.uniform(0.98, 1.02)
    time = np.arange(int(seconds * 8) * SYNTHESIS_RATE // 8) / SYNTHESIS_RATE
    if harmonic_count:
        phase = 2 * np.pi * np.cumsum(center_hz * (1 + 0.12 * np.sin(2 * np.pi * vibrato_hz * time))) / SYNTHESIS_RATE
        signal = np.sum([np.sin(order * phase) / order for order in range(1, harmonic_count + 1)], axis=0)
    else:
        band = np.exp(-(((np.fft.rfftfreq(len(time), 1 / SYNTHESIS_RATE) / center_hz - 1) / 0.15) ** 2))
        signal = np.fft.irfft(np.fft.rfft(generator.standard_normal(len(time))) * band)
    signal = signal * np.exp(-6 * (time * pulse_hz % 1))
    return np.asarray(signal / signal.std())


def write_synthetic_clip(
    path: Path, seconds: float, voices: list[tuple[int, float]], generator: np.random.Generator
) -> None:
    """Write low-level noise with each (index in `VOICES`, pitch) of `voices` at a random time."""
    waveform = 0.3 * generator.standard_normal(int(seconds * SYNTHESIS_RATE))
    for index, pitch in voices:
        event = synthesize_voice(index, pitch, seconds * generator.uniform(0.3, 0.8), generator)
        start = generator.integers(len(waveform) - len(event))
        waveform[start : start + len(event)] += event * generator.uniform(0.5, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        soundfile.write(file, 0.02 * waveform, SYNTHESIS_RATE, "PCM_16", format="WAV")


def get_sample_directory(name: str, write_sample: Callable[[Path], None]) -> Path:
    """Return the sample's directory, which `write_sample` fills on first use."""
    directory = get_home_directory("data") / f"sample-{name}"
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f".{directory.name}.lock")):
            if not directory.is_dir():
                with write_atomically(directory) as scratch:
                    write_sample(scratch)
    return directory


def choose_data_directory(option: str | None, download_name: str, get_sample: Callable[[], Path]) -> Path:
    """Return the directory that `option`, the value of --data, names, or else the download, or else the sample."""
    if option is None and (download_directory := get_home_directory("data") / download_name).is_dir():
        return download_directory
    return get_sample() if option in (None, "sample") else Path(str(option)).expanduser()


def _generate_colored_noise(
    generator: np.random.Generator, sample_count: int, sample_rate: int, ripple_db: float
) -> Samples:
    """Return noise whose spectrum has a random slope and random ripple."""
    from scipy import fft

    length = fft.next_fast_len(sample_count, real=True)
    octaves = np.log2(fft.rfftfreq(length, 1 / sample_rate).clip(min=40) / 40)
    decibels = generator.uniform(-6, 1) * octaves + np.interp(octaves, range(12), generator.normal(0, ripple_db, 12))
    spectrum = fft.rfft(generator.standard_normal(length, np.float32)) * 10 ** (decibels.astype(np.float32) / 20)
    return np.asarray(fft.irfft(spectrum, length)[:sample_count], np.float32)


@cache
def generate_noise_loop(seed: int, sample_rate: int) -> Samples:
    """Return one of `NOISE_LOOP_COUNT` loops. Every fourth has mains hum."""
    generator = np.random.default_rng(seed)
    noise = _generate_colored_noise(generator, NOISE_LOOP_SECONDS * sample_rate, sample_rate, generator.uniform(0, 6))
    if seed % 4:
        return noise
    phases = 2 * np.pi * generator.choice([50, 60]) * np.arange(len(noise)) / sample_rate
    hum = sum(generator.uniform(0, 2) / order * np.sin(order * phases) for order in range(1, 9))
    return np.asarray(noise + noise.std() * hum, np.float32)


def _draw_smooth_curve(generator: np.random.Generator, times: np.ndarray, knots_per_second: float) -> np.ndarray:
    knots = np.arange(0, times[-1] + 1 / knots_per_second, 1 / knots_per_second)
    return np.asarray(np.interp(times, knots, generator.standard_normal(len(knots))), np.float32)


def _generate_harmonic_tone(generator: np.random.Generator, times: np.ndarray, sample_rate: int) -> Samples:
    glide = generator.choice([0, 0.03, 0.3]) * _draw_smooth_curve(generator, times, 2 ** generator.uniform(0, 4))
    hertz = 2 ** (generator.uniform(6.3, 12.3) + glide)
    phases: np.ndarray = (2 * np.pi * (np.cumsum(hertz / sample_rate, dtype=np.float64) % 1)).astype(np.float32)
    orders = range(1, 1 + min(int(generator.integers(1, 12)), int(sample_rate / 2 / hertz.max())))
    partials = (generator.random() ** 2 * np.sin(order * phases) for order in orders)
    return np.asarray(sum(partials, np.zeros_like(phases)), np.float32)


def generate_distractor(seed: int, seconds: float, sample_rate: int) -> Samples:
    """Return a tone or a noise whose envelope is constant, random, gated or decaying."""
    generator = np.random.default_rng(seed)
    times = np.arange(round(seconds * sample_rate), dtype=np.float32) / sample_rate
    if generator.random() < 0.4:
        samples = _generate_harmonic_tone(generator, times, sample_rate)
    else:
        samples = _generate_colored_noise(generator, len(times), sample_rate, 10)
    cycle_phases = times * np.float32(2 ** generator.uniform(-1, 3.5)) % 1
    match generator.integers(4):
        case 0:
            return samples
        case 1:
            return samples * np.exp(_draw_smooth_curve(generator, times, 2 ** generator.uniform(1, 5.5)))
        case 2:
            return samples * (cycle_phases < generator.uniform(0.2, 0.7))
    return np.asarray(samples * np.exp(-cycle_phases * generator.uniform(5, 60)), np.float32)
