"""Selects the events that the report offers for review, and writes an audio snippet and a spectrogram of each."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch
from PIL import Image

from earmark.audio.decoding import Interval, Samples
from earmark.audio.io import Waveform, iter_mono_blocks
from earmark.audio.segments import read_intervals
from earmark.models.config import FeatureSettings
from earmark.models.features import LogMel
from earmark.models.network import resize_maps
from earmark.models.runtime import map_prefetched
from earmark.survey.discovery import SNIPPET_DIRECTORY
from earmark.survey.recording import Detection, Recording
from earmark.utils.errors import EarmarkError
from earmark.utils.files import hash_values, remove_partial_files, write_file
from earmark.utils.logging import create_progress_bar, logger

SNIPPET_PATTERN = "[0-9a-f]" * 24 + ".*"
MARGIN_SECONDS, MAX_EVENT_SECONDS = 1, 8
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8000, 32_000
COLUMN_COUNT, MEL_COUNT, RANGE_DB = 320, 96, 60
PEAK_AMPLITUDE = 0.7  # every snippet is normalised to it


class Snippet(NamedTuple):
    recording: Recording
    event: Detection

    @property
    def marked_end(self) -> float:
        """The end of the marked interval. Only the start of a long event is played, so only that is marked."""
        return round(min(self.event.end, self.event.start + MAX_EVENT_SECONDS), 3)

    @property
    def interval(self) -> Interval:
        end = min(self.marked_end + MARGIN_SECONDS, self.recording.timeline.seconds)
        return max(0, self.event.start - MARGIN_SECONDS), end

    @property
    def name(self) -> str:
        return hash_values(self.recording.version, self.interval)


def _get_rank(snippet: Snippet) -> tuple[float, str, float]:
    return snippet.event.score, snippet.recording.file, snippet.event.start


def _interleave_sites(rankings: Iterable[list[Snippet]], count: int, sign: int) -> list[Snippet]:
    """Return `count` snippets, taken from each site's ranking in turn, with ties in order of `sign` times the score."""
    ranked = [(index, snippet) for ranking in rankings for index, snippet in enumerate(ranking)]
    ranked.sort(key=lambda pair: (pair[0], sign * pair[1].event.score))
    return [snippet for _, snippet in ranked[:count]]


class SnippetSelection:
    """Each tag's `count` highest-scoring and lowest-scoring playable events, divided evenly among the sites."""

    def __init__(self, survey_directory: Path, count: int, is_available: Callable[[Recording], bool]) -> None:
        self.directory, self.count, self.is_available = survey_directory / SNIPPET_DIRECTORY, count, is_available
        self._written_files = {path.name for path in self.directory.glob(SNIPPET_PATTERN)}
        self._candidates: dict[str, dict[str, list[Snippet]]] = defaultdict(lambda: defaultdict(list))  # tag, site

    def _is_written(self, snippet: Snippet) -> bool:
        name = snippet.name
        return {f"{name}.flac", f"{name}.png"} <= self._written_files

    def add(self, recording: Recording, site: str, detections: list[Detection]) -> None:
        is_available = bool(detections) and self.is_available(recording)
        for event in detections:
            if is_available or self._is_written(Snippet(recording, event)):
                self._candidates[event.tag][site].append(Snippet(recording, event))
        for tag in {event.tag for event in detections}:
            candidates = self._candidates[tag][site]
            candidates.sort(key=_get_rank)
            del candidates[self.count : max(self.count, len(candidates) - self.count)]

    def select(self, tag: str) -> tuple[list[Snippet], list[Snippet]]:
        """Return the highest-scoring and the lowest-scoring snippets. No event is in both lists."""
        rankings = [ranking for _, ranking in sorted(self._candidates[tag].items())]
        highest = _interleave_sites((ranking[len(ranking) // 2 :][::-1] for ranking in rankings), self.count, -1)
        lowest = _interleave_sites((ranking[: len(ranking) // 2] for ranking in rankings), self.count, 1)
        selected = sorted(highest + lowest, key=_get_rank)
        return selected[len(lowest) :][::-1], selected[: len(lowest)]

    def _write_item(self, item: tuple[Snippet, tuple[Samples, int]]) -> None:
        snippet, (samples, sample_rate) = item
        _write_snippet(self.directory / snippet.name, samples, sample_rate)

    def write_files(self) -> None:
        """Write the missing snippets, and delete those that are no longer selected."""
        selected = {item.name: item for tag in self._candidates for group in self.select(tag) for item in group}
        remove_partial_files(self.directory)
        for name in self._written_files:
            if name.partition(".")[0] not in selected:
                (self.directory / name).unlink()
        missing: dict[Path, list[Snippet]] = defaultdict(list)
        for snippet in sorted(selected.values(), key=lambda snippet: snippet.interval):
            if not self._is_written(snippet):
                missing[snippet.recording.path].append(snippet)
        for snippets in create_progress_bar("Snippets", len(missing), "file", iterable=missing.values()):
            try:
                excerpts = _read_intervals(snippets[0].recording, [snippet.interval for snippet in snippets])
                list(map_prefetched(self._write_item, zip(snippets, excerpts, strict=True), torch.get_num_threads()))
            except (EarmarkError, OSError, soundfile.LibsndfileError) as error:
                logger.warning(f"{error}. The report cannot play it.")


def _read_intervals(recording: Recording, intervals: list[Interval]) -> Iterator[tuple[Samples, int]]:
    """Yield the mono samples and the sample rate of each interval. An intact FLAC file need not be decoded whole."""
    timeline = recording.timeline
    if recording.path.suffix.lower() == ".flac" and not timeline.gaps:
        with recording.path.open("rb") as file, soundfile.SoundFile(file) as flac:
            if abs(flac.frames / flac.samplerate - timeline.seconds) < 1e-3:
                for start, end in intervals:
                    flac.seek(round(start * flac.samplerate))
                    samples = flac.read(round(end * flac.samplerate) - flac.tell(), "float32", always_2d=True)
                    waveform = Waveform(samples, flac.samplerate)
                    yield np.concatenate(list(iter_mono_blocks(waveform, waveform.sample_rate))), waveform.sample_rate
                return
    yield from read_intervals(recording.path, intervals)


@cache
def _get_log_mel(sample_rate: int) -> LogMel:
    seconds, n_fft = MAX_EVENT_SECONDS + 2 * MARGIN_SECONDS, 1024 if sample_rate > 16_000 else 512
    settings = FeatureSettings(
        rate=sample_rate, seconds=seconds, window=n_fft, hop=n_fft // 2, bands=MEL_COUNT, high_hz=sample_rate / 2
    )
    return LogMel(settings)


@cache
def _get_palette() -> bytes:
    from matplotlib import colormaps  # a slow import, which a run without new snippets avoids

    return colormaps["magma"](np.arange(256), bytes=True)[:, :3].tobytes()


def _write_snippet(stem: Path, samples: Samples, source_rate: int) -> None:
    sample_rate = min(max(source_rate, MIN_SAMPLE_RATE), MAX_SAMPLE_RATE)
    samples = soxr.resample(np.pad(samples, (0, max(0, source_rate // 4 - len(samples)))), source_rate, sample_rate)
    samples = samples - samples.mean()
    samples *= PEAK_AMPLITUDE / max(np.abs(samples).max(), 1e-6)
    log_mel = _get_log_mel(sample_rate)(torch.from_numpy(samples)[None])
    levels = resize_maps(log_mel[None], COLUMN_COUNT, MEL_COUNT)[0, 0].numpy()
    audio, image = io.BytesIO(), io.BytesIO()
    soundfile.write(audio, samples, sample_rate, "PCM_16", format="FLAC", compression_level=0.2)
    fractions = (1 + (levels.T[::-1] - levels.max()) / RANGE_DB).clip(min=0)
    spectrogram = Image.fromarray((255 * fractions).astype(np.uint8))  # a palette encodes far faster than RGBA
    spectrogram.putpalette(_get_palette())
    spectrogram.save(image, "png", compress_level=1)
    write_file(stem.with_suffix(".flac"), audio.getvalue(), durable=False)
    write_file(stem.with_suffix(".png"), image.getvalue(), durable=False)
