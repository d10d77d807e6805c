"""A survey's data model: a recording, its timeline, its events and its site."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path, PurePath
from typing import NamedTuple

from earmark.audio.decoding import Interval
from earmark.audio.metadata import Metadata
from earmark.audio.segments import subtract_intervals
from earmark.utils.text import escape_surrogates

_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_FULL_DATE = rf"{_YEAR}[-_. ]?{_MONTH}[-_. ]?{_DAY}(?:[ _T-]\d\d(?:[-_.:]?\d\d){{1,2}})?"
DATE_DIRECTORY = re.compile(rf"{_FULL_DATE}|{_YEAR}[-_. ]{_MONTH}|{_DAY}[-_.]{_DAY}[-_.]{_YEAR}")
DATE_AFFIX = re.compile(rf"^{_FULL_DATE}[-_ ]+|[-_ ]+{_FULL_DATE}$")
NESTED_DATE_DIRECTORIES = re.compile(rf"/{_YEAR}/{_MONTH}(?:/{_DAY})?(?=/|$)")


class Detection(NamedTuple):
    """An event, in seconds of its file, with its A-weighted level in dBFS."""

    start: float
    end: float
    tag: str
    score: float
    level_db: float


@dataclass(frozen=True)
class Timeline:
    """A file's duration and defects. Each of `skips` is a position and the seconds that the recorder omitted there."""

    seconds: float
    sample_rate: int | None = None
    is_truncated: bool = False
    gaps: tuple[Interval, ...] = ()
    dead_intervals: tuple[Interval, ...] = ()
    skips: tuple[tuple[float, float], ...] = ()

    @cached_property
    def monitored_intervals(self) -> list[Interval]:
        return subtract_intervals((0, self.seconds), self.gaps + self.dead_intervals)

    @property
    def monitored_seconds(self) -> float:
        return sum(end - start for start, end in self.monitored_intervals)

    @cached_property
    def _skipped_seconds(self) -> list[float]:
        return [0, *accumulate(seconds for _, seconds in self.skips)]

    def add_skips(self, position: float, inclusive: bool) -> float:
        """Return `position` plus the seconds omitted before it and, if `inclusive`, exactly at it."""
        tolerance = 2e-6 if inclusive else -2e-6  # positions are rounded to microseconds
        return position + self._skipped_seconds[bisect_left(self.skips, (position + tolerance, 0))]


@dataclass(frozen=True)
class LegacyIdentity:
    """How survey format 1 identified a recording: `key` hashes `key_text` and samples of a file of `size` bytes."""

    key: str
    key_text: str
    name: str
    size: int


@dataclass
class Recording:
    """Distinct audio at one site. `file` is the last path at which it was found, and may now hold other audio.

    `timed_stem` is its latest file name with a time. `former_ids` are the content IDs of versions that it superseded.
    A recording from format 1 has no `audio_hash` until its file is found.
    """

    file: str
    content_id: str
    audio_hash: str | None
    timeline: Timeline
    metadata: Metadata = field(default_factory=Metadata)
    timed_stem: str = ""
    explicit_site: str | None = None
    calibration_db: float | None = None
    is_removed: bool = False
    former_ids: list[str] = field(default_factory=list)
    legacy: list[LegacyIdentity] = field(default_factory=list)
    id: int = 0

    @property
    def path(self) -> Path:
        return Path(self.file)

    @property
    def version(self) -> str:
        """The hash that identifies its current audio."""
        return self.audio_hash or self.content_id

    @property
    def level_unit(self) -> str:
        return "dBFS" if self.calibration_db is None else "dB SPL"

    def calibrate_level(self, level_db: float) -> float:
        return level_db + (self.calibration_db or 0)

    def get_elapsed_seconds(self, position: float, inclusive: bool = True) -> float:
        """Return the real time from the recording's start to a position in its file, as in `Timeline.add_skips`."""
        return self.timeline.add_skips(position, inclusive) / self.metadata.expansion_factor

    @property
    def duration(self) -> float:
        return self.get_elapsed_seconds(self.timeline.seconds)

    @property
    def monitored_duration(self) -> float:
        intervals = self.timeline.monitored_intervals
        return sum(self.get_elapsed_seconds(end) - self.get_elapsed_seconds(start) for start, end in intervals)

    def merge_from(self, other: Recording) -> None:
        """Take over the IDs of another version of this recording, and whatever only that version knows."""
        self.former_ids += [other.content_id, *other.former_ids]
        self.legacy += other.legacy
        self.timed_stem = self.timed_stem or other.timed_stem
        self.metadata = max(self.metadata, other.metadata, key=lambda metadata: metadata.reliability)
        self.calibration_db = other.calibration_db if self.calibration_db is None else self.calibration_db

    @property
    def status(self) -> str:
        timeline = self.timeline
        flags = {
            "dead microphone": timeline.dead_intervals and not timeline.monitored_intervals,
            "dead microphone in part": timeline.dead_intervals and timeline.monitored_intervals,
            "damaged": timeline.gaps,
            "truncated": timeline.is_truncated,
        }
        return "; ".join(name for name, is_set in flags.items() if is_set) or "ok"


@dataclass(frozen=True)
class Failure:
    """A file or directory that could not be read. `message` starts with its path."""

    file: str
    message: str
    explicit_site: str | None

    @property
    def cause(self) -> str:
        return self.message.removeprefix(self.file).strip()


@lru_cache(maxsize=1 << 16)
def _remove_dates(directory: str) -> tuple[str, ...]:
    parts = PurePath(NESTED_DATE_DIRECTORIES.sub("", directory)).parts[1:]
    return tuple(DATE_AFFIX.sub("", part) for part in parts if not DATE_DIRECTORY.fullmatch(part))


def get_site_directory(file: str) -> tuple[str, ...]:
    """Return the components of an absolute path's directory, without those that are named by a date."""
    return _remove_dates(file.rpartition("/")[0])


def get_date_directories(file: str) -> tuple[str, ...]:
    """Return the directories between a file and its site directory."""
    directory, site_directory = PurePath(file).parent, get_site_directory(file)
    top = [path for path in (directory, *directory.parents) if _remove_dates(str(path)) == site_directory][-1]
    return directory.relative_to(top).parts


class SiteNames:
    """A site is named explicitly, or else by the shortest suffix of its directory that no other site shares."""

    def __init__(self, entries: Iterable[Recording | Failure]) -> None:
        directories = {get_site_directory(entry.file) for entry in entries if not entry.explicit_site}
        suffix_counts = Counter(parts[index:] for parts in directories for index in range(len(parts)))
        self._names = {}
        for parts in directories:
            suffixes = (parts[index:] for index in reversed(range(len(parts))))
            unique_suffix = next((suffix for suffix in suffixes if suffix_counts[suffix] == 1), parts)
            self._names[parts] = escape_surrogates("/".join(unique_suffix)) or "root"

    def __getitem__(self, entry: Recording | Failure) -> str:
        return entry.explicit_site or self._names[get_site_directory(entry.file)]
