"""Reads a recording's start time, time expansion and omitted periods from its recorder's or container's metadata.

A triggered AudioMoth replaces each omitted period with a marker of 256 samples: 32 of 1 or -1, lowest bit first, that
count the 256-sample blocks of the period, and then zeros.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earmark.audio.decoding import Samples, iter_chunks
from earmark.audio.ffmpeg import open_container

MIN_YEAR, MAX_YEAR = 1990, 2099  # a clock that was never set counts from 1904, 1970 or 1980
MAX_CHUNK_BYTES = 1 << 16
AUDIOMOTH_COMMENT_PATTERN = re.compile(
    r"Recorded at (?P<time>\d\d:\d\d:\d\d(?:\.\d+)?) (?P<day>\d\d)/(?P<month>\d\d)/(?P<year>\d{4})"
    r"(?: \(UTC(?P<offset>[^)]*)\))?(?: by AudioMoth (?P<recorder>\w+))?"
)
TRIGGER_COMMENT_PATTERN = re.compile("Amplitude threshold was|Frequency trigger")
UTC_OFFSET_PATTERN = re.compile(r"(?i)(?:UTC|GMT|Z)?(?:([-+])(\d\d?):?([0-5]\d)?)?")

MARKER_SAMPLES, COUNT_SAMPLES = 256, 32
PCM_16_STEP = np.float32(2**-15)  # the float value of a 16-bit sample of 1
MAX_OMITTED_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Metadata:
    """A file's metadata. A recorder sets `start_time`; `creation_time` may be the start, the end or a conversion."""

    start_time: datetime | None = None
    creation_time: datetime | None = None
    is_created_at_end: bool = False
    recorder: str = ""
    is_triggered: bool = False
    expansion_factor: float = 1  # file seconds per real second

    @property
    def reliability(self) -> int:
        """The rank of its best timestamp: 2 for `start_time`, 1 for `creation_time`, and 0 for neither."""
        return 2 if self.start_time else int(bool(self.creation_time))


def parse_offset(text: str) -> timezone | None:
    """Parse a UTC offset such as `UTC`, `+10`, `-0600` or `UTC+5:30`."""
    if not (match := UTC_OFFSET_PATTERN.fullmatch(text)) or int(match[2] or 0) > 14:
        return None
    offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
    return timezone(-offset if match[1] == "-" else offset)


def parse_timestamp(text: str) -> datetime | None:
    """Parse an ISO 8601 date and time. A date alone, or one from a clock that was never set, gives None."""
    with suppress(ValueError):
        time = datetime.fromisoformat(text.strip())
        if ":" in text and MIN_YEAR <= time.year <= MAX_YEAR:
            return time
    return None


def _parse_broadcast_time(date: str, time: str) -> datetime | None:
    """Parse a Broadcast WAV date and time, which may have any separator between their fields."""
    if not (re.fullmatch(r"\d{4}.\d\d.\d\d", date) and re.fullmatch(r"\d\d.\d\d.\d\d", time)):
        return None
    return parse_timestamp(f"{date[:4]}-{date[5:7]}-{date[8:]} {time[:2]}:{time[3:5]}:{time[6:]}")


def _read_wave_tags(file: IO[bytes]) -> dict[str, str]:
    """Return the fields of the LIST, bext and GUANO chunks, named as FFmpeg names them when it converts the file."""
    tags: dict[str, str] = {}
    for name, position, length in iter_chunks(file):
        if name not in (b"LIST", b"bext", b"guan"):
            continue
        file.seek(position)
        text = file.read(min(length, MAX_CHUNK_BYTES)).decode("latin-1")
        if name == b"bext":
            tags |= {"date": text[320:330], "creation_time": text[330:338]}
        elif name == b"guan":
            fields = (line.partition(":") for line in text.splitlines())
            tags |= {f"guano {key.strip().lower()}": value.strip(" \t\0") for key, _, value in fields}
        else:
            for key, value in re.findall(r"(?s)(ICMT|ICRD).{4}([^\0]*)", text):
                tags.setdefault("comment" if key == "ICMT" else "date", value)
    return tags


def _read_container_tags(file: IO[bytes]) -> dict[str, str]:
    import av

    with suppress(av.FFmpegError), open_container(file) as container:
        sources = [container.metadata, *(stream.metadata for stream in container.streams.audio)]
        return {key.lower(): value for source in sources for key, value in source.items()}
    return {}


def _get_expansion_factor(tags: dict[str, str], sample_rate: int) -> float:
    """Return GUANO's time expansion factor, or 1 if it is only for playback and the file has the true sample rate."""
    factor, true_rate = tags.get("guano te", ""), tags.get("guano samplerate", "")
    if not factor.isdecimal() or int(factor) < 2 or true_rate == str(sample_rate):
        return 1
    return int(factor)


def read_metadata(path: Path, sample_rate: int) -> Metadata:
    with path.open("rb") as file:
        tags = _read_wave_tags(file) if file.read(4) in (b"RIFF", b"RF64") else _read_container_tags(file)
    comment, date, creation_text = (tags.get(key, "") for key in ("comment", "date", "creation_time"))
    start_keys = "guano timestamp", "com.apple.quicktime.creationdate"
    start_times = [parse_timestamp(tags.get(key, "")) for key in start_keys]
    if audiomoth := AUDIOMOTH_COMMENT_PATTERN.search(comment):
        time = parse_timestamp("{year}-{month}-{day} {time}".format_map(audiomoth.groupdict()))
        zone = None if audiomoth["offset"] is None else parse_offset(audiomoth["offset"])
        start_times.insert(0, time and time.replace(tzinfo=zone))
    start_times.append(_parse_broadcast_time(date, creation_text))
    creation_time = parse_timestamp(creation_text.partition(";")[0]) or parse_timestamp(date)
    return Metadata(
        start_time=next(filter(None, start_times), None),
        creation_time=creation_time,
        is_created_at_end="com.android.version" in tags,
        recorder=(audiomoth and audiomoth["recorder"]) or tags.get("guano serial", ""),
        is_triggered=bool(TRIGGER_COMMENT_PATTERN.search(comment)),
        expansion_factor=_get_expansion_factor(tags, sample_rate),
    )


def _find_markers(samples: Samples, sample_rate: int) -> Iterator[tuple[int, int]]:
    """Yield the end index of each marker in mono `samples`, and the number of samples that it omits."""
    if len(samples) < MARKER_SAMPLES:
        return
    # Of every 32nd sample, exactly one is in a marker's count, and the next seven are zero.
    probes = sliding_window_view(samples[::COUNT_SAMPLES], MARKER_SAMPLES // COUNT_SAMPLES)
    candidates = np.flatnonzero(np.abs(probes[:, 0]) == PCM_16_STEP)
    for index in (COUNT_SAMPLES * candidates[~probes[candidates, 1:].any(1)]).tolist():
        start = index + int(np.argmin(samples[index : index + COUNT_SAMPLES + 1] != 0)) - COUNT_SAMPLES
        marker = samples[max(start, 0) : start + MARKER_SAMPLES]
        bits, zeros = marker[:COUNT_SAMPLES], marker[COUNT_SAMPLES:]
        if len(marker) == MARKER_SAMPLES and (np.abs(bits) == PCM_16_STEP).all() and not zeros.any():
            block_count = int.from_bytes(np.packbits(bits > 0, bitorder="little").tobytes(), "little")
            if 0 < block_count * MARKER_SAMPLES < MAX_OMITTED_SECONDS * sample_rate:
                yield start + MARKER_SAMPLES, (block_count - 1) * MARKER_SAMPLES


def split_at_markers(blocks: Iterable[tuple[Samples, int]]) -> Iterator[tuple[Samples, int, int]]:
    """Yield `blocks`, split after each marker, with their sample rate and the count of samples omitted after them."""
    tail = np.empty(0, np.float32)  # of the previous blocks, in which a marker may start
    for block, sample_rate in blocks:
        position = 0
        if block.shape[1] == 1:
            overlap = len(tail) if len(tail) and abs(tail[-1]) <= PCM_16_STEP else 0
            samples = np.concatenate([tail, block[:, 0]]) if overlap else block[:, 0]
            for end, omitted_count in _find_markers(samples, sample_rate):
                yield block[position : end - overlap], sample_rate, omitted_count
                position = end - overlap
            tail = samples[1 - MARKER_SAMPLES :]
        if position < len(block):
            yield block[position:], sample_rate, 0
