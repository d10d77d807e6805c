"""Determines when each recording started, and converts positions in it to clock times in the survey's time zone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

from earmark.audio.metadata import parse_offset, parse_timestamp
from earmark.survey.recording import Recording
from earmark.utils.errors import EarmarkError

_DATE = r"(?P<year>(?:19|20)\d\d)(?P<dash>[-_.]?)(?P<month>\d\d)(?P=dash)(?P<day>\d\d)"
# Digits may follow a date directly only if it has no separators.
_JOINER = r"(?:(?<=\d{8})|[\s_T$-]+|\sat\s|[\s_-][a-z]+[_-](?=\d\d:))"
_TIME = (
    r"(?P<hour>\d\d|\d(?=[.:]\d\d[.:\d]*\s?[ap]m))(?P<colon>[-_.:h]?)(?P<minute>\d\d)"
    r"(?:(?:(?P=colon)|m)(?P<second>\d\d)(?:\.?(?P<millisecond>\d{3}))?|(?![-.:]\d\d(?!\d)))(?!\d)"
)
_MERIDIEM = r"(?:[\s_]?(?P<meridiem>[ap])m(?![a-z\d]))?"
_OFFSET = r"(?:[\s_-]?\(?(?P<offset>Z(?![a-z])|UTC(?:[-+]\d+)?|(?!-00)[-+]\d\d:?(?:00|30|45)(?!\d)))?"
NAME_TIME = re.compile(rf"(?i)(?<!\d){_DATE}(?P<joiner>{_JOINER}){_TIME}s?{_MERIDIEM}{_OFFSET}")
SOUNDTRAP_NAME = re.compile(r"^\d+\.(?=\d{12}(?!\d))")  # a serial number, then a time without its century
PART_NAME = re.compile(r"(?i)(.*?)(?:(?<![a-z])(part|pt|seg|segment|chunk|split|out)[ _-]?|[ _-])(\d{1,4})")
MAX_CLOCK_ERROR_SECONDS = 5  # between two statements of one instant
OFFSET_STEP_SECONDS = 900
MAX_LONE_PART_NUMBER = 9  # a higher number without neighbours is more likely an ID or milliseconds


class StartTime(NamedTuple):
    """A recording's start. `time` is naive if its zone is unknown. A phone's UTC timestamp states no local offset."""

    time: datetime
    states_offset: bool


def _parse_match(match: re.Match[str]) -> datetime | None:
    hour, offset = int(match["hour"]), match["offset"] or ""
    if match["meridiem"] and 1 <= hour <= 12:
        hour = hour % 12 + 12 * (match["meridiem"].lower() == "p")
    if not match["joiner"] and not match["second"]:
        return None  # twelve digits may also be a time with a two-digit year
    if offset.startswith("-") and not match["second"]:
        offset = ""  # it may be an end time, as in 0630-0700
    clock = f"{hour:02}:{match['minute']}:{match['second'] or '00'}.{match['millisecond'] or 0}"
    time = parse_timestamp(f"{match['year']}-{match['month']}-{match['day']} {clock}")
    return time.replace(tzinfo=parse_offset(offset)) if time and offset else time


@lru_cache(maxsize=1 << 16)
def find_name_times(stem: str) -> list[datetime]:
    """Return the distinct dates with a time of day in a file name, in order."""
    times, position = [], 0
    stem = SOUNDTRAP_NAME.sub("20", stem)
    while match := NAME_TIME.search(stem, position):
        times.append(_parse_match(match))
        position = match.end() if times[-1] else match.start() + 1
    return list(dict.fromkeys(filter(None, times)))


def _get_name_time(recording: Recording) -> StartTime | None:
    """Return the start time in the file name. Two times are accepted only as the recording's start and end."""
    stem = recording.timed_stem
    if not (times := find_name_times(stem)):
        return None
    if len(times) > 1:
        seconds = (times[-1].replace(tzinfo=None) - times[0].replace(tzinfo=None)).total_seconds()
        is_range = abs(seconds - recording.duration) < MAX_CLOCK_ERROR_SECONDS or re.search(r"S\d{8}T.*_E\d{8}T", stem)
        if len(times) > 2 or not is_range:
            return None
    if stem.startswith("PXL_"):  # a Pixel phone names its files in UTC
        return StartTime(times[0].replace(microsecond=0, tzinfo=UTC), False)
    return StartTime(times[0], bool(times[0].tzinfo))


def _infer_offset(local_time: datetime, creation_time: datetime, duration: float) -> timezone | None:
    """Return the offset at which a local start time agrees with a UTC creation time, as the start or the end."""
    for elapsed in (0, duration):
        seconds = (local_time.replace(tzinfo=UTC) - creation_time).total_seconds() + elapsed
        offset = OFFSET_STEP_SECONDS * round(seconds / OFFSET_STEP_SECONDS)
        if abs(seconds - offset) < MAX_CLOCK_ERROR_SECONDS and abs(offset) <= 14 * 3600:
            # Cameras store local time as if it were UTC. A duration of whole quarter hours fits as both.
            is_ambiguous = not elapsed and duration > 60 and abs((duration + 450) % OFFSET_STEP_SECONDS - 450) < 10
            return timezone(timedelta(seconds=offset)) if offset and not is_ambiguous else None
    return None


def _get_stated_time(recording: Recording, name_time: StartTime | None) -> StartTime | None:
    """Return the start time from the recorder's metadata, or else the name, or else the container's creation time."""
    start_time, creation_time = recording.metadata.start_time, recording.metadata.creation_time
    if start_time:
        is_refined = name_time and name_time.time.replace(microsecond=0, tzinfo=start_time.tzinfo) == start_time
        if name_time and name_time.states_offset and is_refined:
            return name_time
        return StartTime(start_time, bool(start_time.tzinfo))
    if not creation_time:
        return name_time
    if not name_time:
        elapsed = timedelta(seconds=recording.duration * recording.metadata.is_created_at_end)
        return StartTime(creation_time - elapsed, bool(creation_time.utcoffset()))
    if creation_time.tzinfo and not name_time.time.tzinfo:
        zone = _infer_offset(name_time.time, creation_time, recording.duration)
        return StartTime(name_time.time.replace(tzinfo=zone), bool(zone))
    return name_time


def _are_counters(group: dict[int, Recording], step_seconds: int) -> bool:
    """Return whether the numbers that end some names count files. As times, 1 and 2 are `step_seconds` apart."""
    if 1 not in group:
        return False
    if len(group) == 1:
        return step_seconds > 1
    fraction_of_step = group[1].duration / step_seconds
    if fraction_of_step > 1 + MAX_CLOCK_ERROR_SECONDS / 60:  # as times, they would overlap
        return 2 in group
    skips_to_next_hour = max(group) >= 100 and all(number % 100 < 60 for number in group)
    return not (0 in group or skips_to_next_hour or fraction_of_step > 0.5)


def _find_counters(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """Yield the recordings whose names end in a date and a counter, such as 20260612_0001 and 20260612_0002."""
    groups = defaultdict[tuple[str, int], dict[int, Recording]](dict)
    for recording in recordings:
        if match := re.fullmatch(r"(.*\d{4}-?\d\d-?\d\d[_-])(\d{4}|\d{6})", recording.timed_stem):
            groups[match[1], 60 if len(match[2]) == 4 else 1][int(match[2])] = recording
    for (_, step_seconds), group in groups.items():
        if _are_counters(group, step_seconds):
            yield from group.values()


def get_part_number(stem: str) -> int | None:
    """Return the number that ends a file name, unless it is a part of the name's time."""
    match = PART_NAME.fullmatch(stem)
    return int(match[3]) if match and find_name_times(match[1]) == find_name_times(stem) else None


class _Part(NamedTuple):
    """A numbered file. `is_labeled` is set by a word such as `part`; a bare number may count takes or recorders."""

    number: int
    is_labeled: bool
    is_padded: bool
    recording: Recording


def _group_parts(recordings: list[Recording], start_times: dict[int, StartTime | None]) -> list[list[_Part]]:
    """Group the recordings that state one time and whose names differ only in a final number."""
    groups = defaultdict(list)
    for recording in recordings:
        match, start = PART_NAME.fullmatch(recording.path.stem), start_times[recording.id]
        if match and start and get_part_number(match[0]) is not None:
            is_padded = len(match[3]) > 2 and match[3].startswith("0")
            groups[match[1], start.time].append(_Part(int(match[3]), bool(match[2]), is_padded, recording))
    return [sorted(parts, key=lambda part: part.number) for parts in groups.values()]


def _lacks_earlier_part(parts: list[_Part], first_number_counts: Counter[int]) -> bool:
    """Return whether the first of `parts` states the time of a missing part, rather than its own."""
    first = parts[0]
    if first.number <= 1 or not (first.is_labeled or first.is_padded):
        return False
    if len(parts) > 1:
        return True
    if first_number_counts[first.number - 1] or first_number_counts[first.number + 1]:  # each has its own time
        return False
    is_take_or_recorder = first.recording.metadata.reliability or first_number_counts[first.number] > 1
    return first.is_labeled or (first.number <= MAX_LONE_PART_NUMBER and not is_take_or_recorder)


def _resolve_parts(recordings: list[Recording], start_times: dict[int, StartTime | None]) -> None:
    """Make each part of a split recording follow the previous part. If that is missing, it has no time."""
    groups = _group_parts(recordings, start_times)
    first_number_counts = Counter(parts[0].number for parts in groups)
    for parts in groups:
        if _lacks_earlier_part(parts, first_number_counts):
            start_times[parts[0].recording.id] = None
        for previous, part in pairwise(parts):
            start, step = start_times[previous.recording.id], part.number - previous.number
            is_next = step == 1 and (part.is_labeled or part.is_padded) and not previous.recording.timeline.is_truncated
            if start and is_next:
                start = start._replace(time=start.time + timedelta(seconds=previous.recording.duration))
            start_times[part.recording.id] = start if is_next or not step else None


def _resolve_directory(recordings: list[Recording]) -> dict[int, StartTime | None]:
    name_times = {recording.id: _get_name_time(recording) for recording in recordings}
    name_times |= {recording.id: None for recording in _find_counters(recordings)}
    start_times = {recording.id: _get_stated_time(recording, name_times[recording.id]) for recording in recordings}
    _resolve_parts(recordings, start_times)

    # One recorder cannot start twice at once, so an editor copied this metadata. Only the names can then be right.
    groups = defaultdict(list)
    for recording in recordings:
        if recording.metadata.recorder and (start := start_times[recording.id]):
            groups[recording.metadata.recorder, start.time.isoformat()].append((recording, start))
    for recording, start in (pair for group in groups.values() if len(group) > 1 for pair in group):
        name_time = name_times[recording.id]
        zone = name_time and (name_time.time.tzinfo or start.time.tzinfo)
        start_times[recording.id] = name_time and start._replace(time=name_time.time.replace(tzinfo=zone))
    return start_times


def resolve_start_times(recordings: Sequence[Recording]) -> dict[int, StartTime | None]:
    """Return the start time of each recording by its ID, or None where the evidence is missing or ambiguous."""
    directories = defaultdict(list)
    for recording in recordings:
        directories[recording.file.rpartition("/")[0], recording.explicit_site].append(recording)
    return {key: time for group in directories.values() for key, time in _resolve_directory(group).items()}


@dataclass(frozen=True)
class UtcOffset:
    """Prints as `+10:00`, or as nothing if unknown. It is not a `str`, so tables do not escape its sign."""

    offset: timedelta | None = None

    def __str__(self) -> str:
        if self.offset is None:
            return ""
        hours, minutes = divmod(abs(self.offset) // timedelta(minutes=1), 60)
        return f"{'-' if self.offset < timedelta() else '+'}{hours:02}:{minutes:02}"

    @property
    def label(self) -> str:
        return "" if self.offset is None else f"UTC{self}" if self.offset else "UTC"


class Hour(NamedTuple):
    """A clock hour, as `YYYY-MM-DD HH:00`. Recordings without a clock time share the empty label."""

    label: str = ""
    utc_offset: UtcOffset = UtcOffset()


def parse_timezone(name: str) -> tzinfo:
    try:
        return (parse_offset(name) if name else None) or ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise EarmarkError(
            f"--timezone is {name!r}. Give an IANA zone such as Europe/Berlin, or a UTC offset such as +10:00."
        ) from None


def _localize_time(time: datetime, zone: tzinfo) -> datetime:
    """Return `time` in `zone`. A time that a daylight saving transition repeats or skips stays naive."""
    earlier, later = (time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    return earlier if earlier.utcoffset() == later.utcoffset() else time


class Clock:
    """Converts elapsed times in recordings to clock times.

    The zone is `timezone`, or else the first offset that one of `recordings` states, or else UTC.
    A time without an offset is local to `timezone`. Without that, it is shown as stated, with no offset.
    """

    def __init__(self, recordings: Sequence[Recording], timezone: str | None) -> None:
        start_times = resolve_start_times(recordings)
        ordered = filter(None, (start_times[recording.id] for recording in recordings if not recording.is_removed))
        stated_zone = next((start.time.tzinfo for start in ordered if start.states_offset), None)
        self.zone = parse_timezone(timezone) if timezone else stated_zone or UTC
        self.zone_name = getattr(self.zone, "key", None) or UtcOffset(self.zone.utcoffset(None)).label
        self._start_times: dict[int, datetime] = {}
        for recording_id, start in start_times.items():
            if start:
                time = _localize_time(start.time, self.zone) if timezone and not start.time.tzinfo else start.time
                self._start_times[recording_id] = time.astimezone(UTC) if time.tzinfo else time

    def _add_seconds(self, start: datetime, seconds: float) -> datetime:
        time = start + timedelta(seconds=seconds)
        return time.astimezone(self.zone) if time.tzinfo else time

    def format_time(self, recording: Recording, elapsed_seconds: float) -> tuple[str, UtcOffset]:
        """Return the clock time, to the millisecond, at `elapsed_seconds` after the recording's start."""
        if not (start := self._start_times.get(recording.id)):
            return "", UtcOffset()
        time = self._add_seconds(start, round(elapsed_seconds, 3))
        return time.replace(tzinfo=None).isoformat(" ", "milliseconds"), UtcOffset(time.utcoffset())

    def split_by_hour(self, recording: Recording, start: float, end: float) -> Iterator[tuple[Hour, float]]:
        """Yield each clock hour between two elapsed times of a recording, with the seconds that fall in it."""
        if not (start_time := self._start_times.get(recording.id)):
            yield Hour(), end - start
            return
        while True:
            time = self._add_seconds(start_time, start)
            remaining = 3600 - 60 * time.minute - time.second - time.microsecond / 1e6
            yield Hour(f"{time.isoformat(' ')[:13]}:00", UtcOffset(time.utcoffset())), min(remaining, end - start)
            start += remaining
            if start > end - 1e-3:
                return

    def get_interval(self, recording: Recording) -> tuple[float, float] | None:
        """Return the recording's start and end in POSIX seconds, taking a naive time to be in the survey's zone."""
        if not (start := self._start_times.get(recording.id)):
            return None
        seconds = start.replace(tzinfo=start.tzinfo or self.zone).timestamp()
        return seconds, seconds + recording.duration
