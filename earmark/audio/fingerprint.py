"""Identifies a recording by its decoded samples, independently of its name, container and lossless codec."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from earmark.audio.decoding import Interval, Samples
from earmark.audio.io import AudioDiagnostics, decode_float_blocks
from earmark.utils.files import hash_values

# Surveys and marks store hashes that depend on these three values.
CHUNK_FRAMES = 8192
MAX_IDLE_RANGE = 3 / 2**15  # peak to peak; dither and AudioMoth's trigger markers identify nothing
UNRELIABLE_FRAMES = 4608  # before a truncation or a gap, where a codec's output may be corrupt
HASH_BYTES = 4
PROBE_FRAMES = 128  # the resolution of constant intervals
MIN_CONSTANT_SECONDS = 1


@dataclass(frozen=True)
class Fingerprint:
    """Sample hashes: `prefix` of the chunks that a complete copy must share, `anchor` of the first with a signal."""

    audio_hash: str
    prefix: bytes
    anchor: str | None

    @property
    def content_id(self) -> str:
        """An ID that `has_content` accepts for this audio, and for a complete copy if this one is incomplete."""
        if not (self.anchor and self.prefix):
            return self.audio_hash
        return f"{self.anchor}-{hash_values(self.prefix)[:12]}-{len(self.prefix) // HASH_BYTES}"

    def shares_prefix(self, other: Fingerprint) -> bool:
        length = min(len(self.prefix), len(other.prefix))
        return length > 0 and self.prefix[:length] == other.prefix[:length]


class Fingerprinter:
    """Hashes a stream of blocks in fixed chunks, and finds the intervals in which every channel is constant."""

    def __init__(self) -> None:
        self.chunk_hashes = array("I")
        self.anchor_index: int | None = None
        self.sample_rate, self.seconds = 0, 0.0  # the sample rate is that of the first block
        self._pending, self._pending_rate = np.empty((0, 1), np.float32), 0
        self._constant_runs: list[Interval] = []

    @property
    def anchor(self) -> str | None:
        return None if self.anchor_index is None else f"{self.chunk_hashes[self.anchor_index]:08x}"

    def add_block(self, block: Samples, sample_rate: int) -> None:
        """Hash a block [frames, channels]. A final incomplete chunk is buffered for the next call."""
        if (sample_rate, block.shape[1]) != (self._pending_rate, self._pending.shape[1]):
            self._flush_pending()
        self.sample_rate, self._pending_rate = self.sample_rate or sample_rate, sample_rate
        samples = np.ascontiguousarray(np.concatenate([self._pending, block]) if len(self._pending) else block)
        length = len(samples) - len(samples) % CHUNK_FRAMES
        self._process_samples(samples[:length])
        self._pending = samples[length:]

    def _flush_pending(self) -> None:
        self._process_samples(self._pending)
        self._pending = self._pending[:0]

    def _process_samples(self, samples: Samples) -> None:
        if not len(samples):
            return
        for start in range(0, len(samples), CHUNK_FRAMES):
            chunk = samples[start : start + CHUNK_FRAMES]
            if self.anchor_index is None and np.ptp(chunk, axis=0).max() > MAX_IDLE_RANGE:
                self.anchor_index = len(self.chunk_hashes)
            self.chunk_hashes.append(xxhash.xxh3_64_intdigest(chunk.data, self._pending_rate) & 0xFFFF_FFFF)
        self._find_constant_runs(samples)
        self.seconds += len(samples) / self._pending_rate

    def _find_constant_runs(self, samples: Samples) -> None:
        padding = -len(samples) % PROBE_FRAMES
        padded = np.pad(samples, ((0, padding), (0, 0)), "edge") if padding else samples
        probes = padded.reshape(-1, PROBE_FRAMES, samples.shape[1])
        is_constant = probes[:, 0, 0] == probes[:, 7, 0]  # a fast test rejects nearly all real audio
        candidates = probes[is_constant]
        is_constant[is_constant.copy()] = (candidates == candidates[:, :1]).all((1, 2))
        edges = PROBE_FRAMES * np.flatnonzero(np.diff(is_constant, prepend=False, append=False))
        runs = self._constant_runs
        for start, end in (self.seconds + edges.clip(max=len(samples)) / self._pending_rate).reshape(-1, 2).tolist():
            if runs and runs[-1][1] == start:
                start = runs.pop()[0]
            elif runs and runs[-1][1] - runs[-1][0] < MIN_CONSTANT_SECONDS:
                runs.pop()
            runs.append((start, end))

    def get_constant_intervals(self) -> list[Interval]:
        """Return the constant intervals that last `MIN_CONSTANT_SECONDS`, or the whole of a shorter recording."""
        min_seconds = min(MIN_CONSTANT_SECONDS, self.seconds)
        return [(start, end) for start, end in self._constant_runs if end - start >= min_seconds]

    def finish(self, gaps: list[Interval]) -> Fingerprint:
        """Return the fingerprint. Its prefix ends at the first of `gaps`, or at the zeros of a preallocated copy."""
        self._flush_pending()
        constant_tail = [start for start, end in self.get_constant_intervals() if end == self.seconds]
        reliable_seconds = min([self.seconds, *constant_tail, *(start for start, _ in gaps)])
        chunk_count = (round(reliable_seconds * self.sample_rate) - UNRELIABLE_FRAMES) // CHUNK_FRAMES
        has_signal = self.anchor_index is not None and self.anchor_index < chunk_count
        prefix = self.chunk_hashes[:chunk_count].tobytes() if has_signal else b""
        return Fingerprint(hash_values(self.chunk_hashes.tobytes()), prefix, self.anchor)


def read_anchor(path: Path) -> str | None:
    """Return a file's `Fingerprint.anchor`, decoding only as far as its first signal."""
    fingerprinter = Fingerprinter()
    for block, sample_rate in decode_float_blocks(path, AudioDiagnostics()):
        fingerprinter.add_block(block, sample_rate)
        if fingerprinter.anchor:
            break
    return fingerprinter.anchor


def has_content(path: Path, content_id: str, get_anchor: Callable[[Path], str | None] = read_anchor) -> bool:
    """Return whether a file contains the audio of a `Fingerprint.content_id`."""
    id_match = re.fullmatch(r"(\w+)-\w+-(\d+)", content_id)
    if id_match and get_anchor(path) != id_match[1]:
        return False
    fingerprinter = Fingerprinter()
    for block, sample_rate in decode_float_blocks(path, AudioDiagnostics()):
        fingerprinter.add_block(block, sample_rate)
    fingerprint = fingerprinter.finish([])
    if not id_match:
        return fingerprint.audio_hash == content_id
    prefix = fingerprinter.chunk_hashes[: int(id_match[2])].tobytes()
    return replace(fingerprint, prefix=prefix).content_id == content_id
