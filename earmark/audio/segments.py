"""Interval arithmetic, and reading intervals of a recording without holding the rest in memory."""

import math
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from earmark.audio.decoding import BLOCK_SAMPLES, Block, Interval, Samples
from earmark.audio.io import AudioDiagnostics, DerivedAudio, iter_mono_blocks, open_audio, read_sample_rate
from earmark.utils.files import compute_content_hash, get_home_directory, hash_values

MAX_UNCACHED_START_SECONDS = 30  # up to here, decoding from the start is faster than keeping a copy
SAMPLE_BYTES = 4


def subtract_intervals(interval: Interval, excluded: Iterable[Interval], min_separation: float = 0) -> list[Interval]:
    """Return the intervals of `interval` outside `excluded`. Those closer than `min_separation` stay joined."""
    (position, end), remaining = interval, list[Interval]()
    overlapping = sorted((start, stop) for start, stop in excluded if start < end and stop > position)
    for excluded_start, excluded_end in [*overlapping, (end, end)]:
        if excluded_start > position:
            is_close = remaining and position - remaining[-1][1] < min_separation
            remaining.append((remaining.pop()[0] if is_close else position, excluded_start))
        position = max(position, excluded_end)
    return remaining


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the union of `intervals` as sorted, disjoint intervals."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _decode_mono(path: Path, sample_rate: int) -> Iterator[Samples]:
    # The diagnostics are discarded, because any corruption was reported when the file was first read.
    return iter_mono_blocks(path, sample_rate, AudioDiagnostics())


def _decode_ranges(path: Path, sample_rate: int, ranges: Sequence[range]) -> Iterator[tuple[int, Samples]]:
    """Yield the samples of sorted, disjoint `ranges` in one pass, each block with the index of its range."""
    position = index = 0
    for block in _decode_mono(path, sample_rate):
        block_start, position = position, position + len(block)
        while ranges[index].start < position:
            yield index, block[max(0, ranges[index].start - block_start) : ranges[index].stop - block_start]
            if ranges[index].stop > position:
                break
            if (index := index + 1) == len(ranges):
                return


def _to_sample_range(interval: Interval, sample_rate: int) -> range:
    return range(*(round(seconds * sample_rate) for seconds in interval))


class _CachedRange(NamedTuple):
    samples: range
    byte_offset: int
    byte_count: int


class DecodedAudioCache:
    """The given intervals of compressed recordings, decoded into one temporary file, because seeking is not exact."""

    def __init__(self, intervals: Mapping[Path, Iterable[Interval]]) -> None:
        self._intervals = intervals
        self._ranges: dict[Path, list[_CachedRange]] = {}
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def _cache_intervals(self, path: Path, sample_rate: int, file: IO[bytes]) -> list[_CachedRange]:
        ranges = [_to_sample_range(interval, sample_rate) for interval in merge_intervals(self._intervals[path])]
        byte_counts, first_offset = [0] * len(ranges), file.tell()
        for index, block in _decode_ranges(path, sample_rate, ranges):
            byte_counts[index] += file.write(block.tobytes())
        file.flush()
        offsets = np.cumsum([first_offset, *byte_counts[:-1]]).tolist()
        return list(map(_CachedRange, ranges, offsets, byte_counts, strict=True))

    def read(self, path: Path, sample_rate: int, requested: range) -> Iterator[Samples]:
        """Yield the samples of `requested`, which lies within the intervals that were given for `path`."""
        with self._lock:
            if self._file is None:
                get_home_directory("cache").mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=get_home_directory("cache"))  # noqa: SIM115
            if path not in self._ranges:
                self._ranges[path] = self._cache_intervals(path, sample_rate, self._file)
            descriptor = self._file.fileno()
        cached = next(cached for cached in reversed(self._ranges[path]) if cached.samples.start <= requested.start)
        start = cached.byte_offset + SAMPLE_BYTES * (requested.start - cached.samples.start)
        end = min(start + SAMPLE_BYTES * len(requested), cached.byte_offset + cached.byte_count)
        block_bytes = SAMPLE_BYTES * BLOCK_SAMPLES
        for offset in range(start, end, block_bytes):
            content = os.pread(descriptor, min(block_bytes, end - offset), offset)
            yield np.frombuffer(content, np.float32).copy()  # the copy is writable

    def close(self) -> None:
        """Delete the temporary file."""
        with self._lock:
            if self._file:
                self._file.close()
            self._file, self._ranges = None, {}


def read_intervals(path: Path, intervals: list[Interval]) -> Iterator[tuple[Samples, int]]:
    """Yield short intervals, sorted by start, each with the sample rate. A compressed file is decoded once."""
    with open_audio(path) as (_, uncompressed):
        can_seek = uncompressed is not None and uncompressed.seekable()
    sample_rate = read_sample_rate(path)
    if can_seek:
        yield from ((Excerpt(path, *interval).read_samples(sample_rate), sample_rate) for interval in intervals)
        return
    blocks, buffer, buffer_start = _decode_mono(path, sample_rate), np.empty(0, np.float32), 0
    for requested in (_to_sample_range(interval, sample_rate) for interval in intervals):
        while buffer_start + len(buffer) < requested.stop and (block := next(blocks, None)) is not None:
            skipped_count = min(requested.start - buffer_start, len(buffer))
            buffer, buffer_start = np.concatenate([buffer[skipped_count:], block]), buffer_start + skipped_count
        yield buffer[requested.start - buffer_start : requested.stop - buffer_start], sample_rate


@lru_cache(maxsize=1 << 16)
def _hash_file_version(path: Path, size: int, change_time: int) -> str:
    """Return the content hash of `path`. The other parameters are only part of the cache key."""
    return compute_content_hash(path)


def get_file_hash(path: Path) -> str:
    """Return the hash of a file's bytes, which is computed again only when the file changes."""
    file_stat = path.stat()
    return _hash_file_version(path, file_stat.st_size, file_stat.st_ctime_ns)


@dataclass(frozen=True)
class Excerpt(DerivedAudio):
    """The audio from `start` to `end`, in seconds. `end` is infinite until the file's duration is known."""

    path: Path
    start: float = 0
    end: float = math.inf
    cache: DecodedAudioCache | None = None

    def __str__(self) -> str:
        return f"{self.path} from {self.start:g} to {self.end:g} s"

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def key(self) -> str:
        return hash_values(get_file_hash(self.path), f"{self.start:.4f} {self.end:.4f}")

    def crop(self, start: float, end: float) -> Excerpt:
        """Return the intersection of this excerpt with `start` to `end`, in seconds of the file."""
        return replace(self, start=max(start, self.start), end=min(end, self.end))

    def iter_blocks(self) -> Iterator[Block]:
        with open_audio(self.path) as (_, uncompressed):
            if uncompressed is not None and uncompressed.seekable():
                sample_rate = uncompressed.samplerate
                start, stop = (min(round(time * sample_rate), uncompressed.frames) for time in (self.start, self.end))
                uncompressed.seek(start)
                block_size = min(BLOCK_SAMPLES // uncompressed.channels, max(1, stop - start))
                for block in uncompressed.blocks(block_size, frames=stop - start, dtype="float32", always_2d=True):
                    yield block, sample_rate
                return
        sample_rate = read_sample_rate(self.path)
        requested = _to_sample_range((self.start, self.end), sample_rate)
        if self.cache and self.start > MAX_UNCACHED_START_SECONDS:
            blocks = self.cache.read(self.path, sample_rate, requested)
        else:
            blocks = (block for _, block in _decode_ranges(self.path, sample_rate, [requested]))
        for block in blocks:
            yield block[:, None], sample_rate

    def read_samples(self, sample_rate: int) -> Samples:
        return np.concatenate([np.empty(0, np.float32), *iter_mono_blocks(self, sample_rate)])
