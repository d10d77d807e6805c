"""The data model of labelled audio. Weak labels, strong labels and review marks are all a `Segment`."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Interval
from earmark.audio.segments import Excerpt, subtract_intervals
from earmark.data.clips import Clips

CLIP_SECONDS = 10  # of each clip table row that is cut from a strongly labelled segment
MIN_CLIP_SECONDS = 1
MARK_CONTEXT_SECONDS = 4  # the audio on each side of a review mark that a detector gets when it is scored


class _EventFields(NamedTuple):
    start: float
    end: float
    tag: str


class Event(_EventFields):
    """A tag from `start` to `end`, in seconds. It unpacks as (start, end, tag); a detection also has a `score`."""

    score = math.nan

    def __new__(cls, start: float, end: float, tag: str, score: float = math.nan) -> Self:
        event = super().__new__(cls, start, end, tag)
        event.score = score
        return event


def sort_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct tags in the order of a run's classes."""
    return tuple(sorted(set(tags), key=lambda tag: (tag.casefold(), tag)))


class _EventIndex:
    """Finds the events that overlap an interval by binary search, without reordering them."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._starts, self._ends = np.array([event[:2] for event in events]).reshape(-1, 2).T
        self._latest_ends = np.maximum.accumulate(self._ends)
        self._earliest_starts = np.minimum.accumulate(self._starts[::-1])[::-1].copy()

    def find_overlapping(self, start: float, end: float) -> tuple[Event, ...]:
        first, last = self._latest_ends.searchsorted(start, "right"), self._earliest_starts.searchsorted(end)
        overlaps = (self._starts[first:last] < end) & (self._ends[first:last] > start)
        return tuple(self._events[index] for index in first + np.flatnonzero(overlaps))


@dataclass(frozen=True)
class Segment:
    """An interval of a recording with its labels. Event times count from the start of the file.

    With `events`, the labels are strong and all other time is background. Without, `tags` occur somewhere in it.
    """

    name: str
    audio: Excerpt
    tags: tuple[str, ...] = ()
    events: tuple[Event, ...] | None = None
    uncertain_events: tuple[Event, ...] = ()  # time that is not annotated for their tags
    unknown_tags: tuple[str, ...] = ()  # of a weak label: masked in the training targets
    rejected_tags: tuple[str, ...] = ()  # of a review mark: detected here, and marked wrong
    is_review_mark: bool = False  # a model selected it, so it is a biased sample
    split: str = ""  # a fold's number, or train, validate or test
    group: str = ""
    source_id: str = ""  # the recording from which, according to its table, the file was cut

    @property
    def is_whole_clip(self) -> bool:
        return self.events is None and not self.is_review_mark

    @cached_property
    def _event_indexes(self) -> tuple[_EventIndex, _EventIndex]:
        return _EventIndex(self.events or ()), _EventIndex(self.uncertain_events)

    def crop(self, start: float, end: float) -> Segment:
        """Return its intersection with an interval of the file, with the events that overlap that."""
        audio = self.audio.crop(start, end)
        if self.events is None:
            return replace(self, audio=audio)
        events, uncertain = (index.find_overlapping(audio.start, audio.end) for index in self._event_indexes)
        tags = sort_tags(event.tag for event in events)
        return replace(self, audio=audio, tags=tags, events=events, uncertain_events=uncertain)

    def split_into_clips(self) -> list[Segment]:
        """Return consecutive segments of `CLIP_SECONDS`. A remainder under `MIN_CLIP_SECONDS` is dropped."""
        count = max(1, math.ceil((self.audio.seconds - MIN_CLIP_SECONDS) / CLIP_SECONDS))
        starts = (self.audio.start + CLIP_SECONDS * np.arange(count)).tolist()
        return [self.crop(start, start + CLIP_SECONDS) for start in starts]

    def find_gaps(self) -> list[Interval]:
        """Return the intervals that are annotated as background."""
        events = [*(self.events or ()), *self.uncertain_events]
        return subtract_intervals((self.audio.start, self.audio.end), [(start, end) for start, end, _ in events])


@dataclass(frozen=True)
class SegmentSet:
    """Labelled segments. `background` is the class, if any, that means none of the others; it is never a tag."""

    classes: list[str]
    background: str | None
    segments: list[Segment]

    @property
    def event_classes(self) -> list[str]:
        return [name for name in self.classes if name != self.background]

    def select_splits(self, splits: Collection[str]) -> SegmentSet:
        return replace(self, segments=[segment for segment in self.segments if segment.split in splits])

    def split_into_clips(self) -> SegmentSet:
        """Return the rows of the clip table, ordered by split."""
        clips = [
            clip
            for segment in self.segments
            for clip in ([segment] if segment.events is None else segment.split_into_clips())
        ]
        return replace(self, segments=sorted(clips, key=lambda clip: (len(clip.split), clip.split)))

    def _encode_tags(self, tags_by_segment: Iterable[Iterable[str]]) -> NDArray[np.bool_]:
        """Return [segments, classes], true for each segment's given tags."""
        indexes = {name: index for index, name in enumerate(self.classes)}
        matrix = np.zeros((len(self.segments), len(self.classes)), bool)
        for row, tags in zip(matrix, tags_by_segment, strict=True):
            row[[indexes[tag] for tag in tags]] = True
        return matrix

    def get_presence(self) -> NDArray[np.bool_]:
        """Return [segments, classes]. The background class is present where no other is."""
        return self._encode_tags(segment.tags or filter(None, [self.background]) for segment in self.segments)

    def get_unannotated(self) -> NDArray[np.bool_]:
        """Return [segments, classes], true where nobody decided whether the class is present, so it is not scored."""

        def list_unannotated(segment: Segment) -> set[str]:
            tags = {event.tag for event in segment.uncertain_events}
            if segment.is_review_mark:
                tags = set(self.event_classes) - set(segment.rejected_tags)
            tags -= set(segment.tags)
            return tags | {self.background} if tags and self.background and not segment.tags else tags

        return self._encode_tags(map(list_unannotated, self.segments))

    def build_clip_table(self) -> Clips:
        """Return a row for each segment. A whole file is given by its path, to share the feature cache."""
        targets = self.get_presence().astype(np.float32)
        return Clips(
            names=[
                segment.name if segment.events is None else f"{segment.name} at {segment.audio.start:g} s"
                for segment in self.segments
            ],
            sources=[segment.audio.path if segment.is_whole_clip else segment.audio for segment in self.segments],
            splits=[segment.split for segment in self.segments],
            targets=targets,
            classes=self.classes,
            multilabel=len(self.classes) < 2 or bool((targets.sum(1) != 1).any()),
        )

    def close(self) -> None:
        """Delete any audio that was decoded to disk."""
        for cache in {segment.audio.cache for segment in self.segments}:
            if cache:
                cache.close()
