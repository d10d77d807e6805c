"""Combines the user's label sources into one validated `SegmentSet`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from earmark.audio.decoding import Interval
from earmark.audio.segments import DecodedAudioCache, Excerpt
from earmark.data import BACKGROUND_NAMES, NO_CALL
from earmark.data.annotations import MARK_CONTEXT_SECONDS, Event, Segment, SegmentSet, sort_tags
from earmark.data.readers.cells import choose_spellings
from earmark.data.readers.columns import ColumnChoices
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.sources import LabelSource, get_source_path, read_source
from earmark.utils.errors import EarmarkError, format_bullets, format_names
from earmark.utils.logging import logger
from earmark.utils.tables import normalize_title
from earmark.utils.text import escape_surrogates, to_single_line

POINT_SECONDS = 0.5  # the length given to a point label
TIME_TOLERANCE_SECONDS = 0.02  # programs round their times differently
OUTLIER_FACTOR, MIN_OUTLIER_SECONDS = 30, 60  # of an event's length over the median of its class


def describe_sources(sources: Sequence[LabelSource]) -> str:
    return " and ".join(str(get_source_path(source)) for source in sources)


def _list_tags(segment: Segment) -> list[str]:
    return [*segment.tags, *(event.tag for event in segment.events or ())]


def _merge_segments(segments: Iterable[Segment]) -> list[Segment]:
    """Combine the labels that several sources give to the same audio. Different files get different names."""
    merged: dict[object, Segment] = {}
    names, combined_paths = set(), []
    for segment in segments:
        path = segment.audio.path
        key = path.resolve(), segment.audio.start, segment.audio.end, path.is_symlink() and path
        if not (first := merged.get(key)):
            name = f"{escape_surrogates(path.parent)}/{segment.name}" if segment.name in names else segment.name
            merged[key] = replace(segment, name=name)
            names.add(name)
        elif (first.events is None) != (segment.events is None):
            raise EarmarkError(f"{path} has labels for the whole file, and also labels with times. Keep one kind.")
        else:
            combined_paths += [escape_surrogates(path)] * (segment.events is not None)
            merged[key] = replace(
                first,
                tags=first.tags + segment.tags,
                rejected_tags=first.rejected_tags + segment.rejected_tags,
                events=None if first.events is None else first.events + (segment.events or ()),
                uncertain_events=first.uncertain_events + segment.uncertain_events,
            )
    if combined_paths:
        recordings = format_names(dict.fromkeys(combined_paths))
        logger.warning(f"These recordings have several label files, whose events are combined: {recordings}.")
    return list(merged.values())


def _drop_marks_on_labelled_recordings(segments: list[Segment]) -> list[Segment]:
    """Drop the review marks on strongly labelled recordings, which would leak held-out events or contradict them."""
    labelled_paths = {segment.audio.path.resolve() for segment in segments if segment.events is not None}
    is_dropped = [segment.is_review_mark and segment.audio.path.resolve() in labelled_paths for segment in segments]
    if paths := [segment.audio.path for segment, dropped in zip(segments, is_dropped, strict=True) if dropped]:
        recordings = format_names(sorted(set(paths)))
        cause = f"{len(paths)} mark(s) are not used, because their recordings have labels."
        logger.warning(f"{cause} Correct those labels instead: {recordings}.")
    return [segment for segment, dropped in zip(segments, is_dropped, strict=True) if not dropped]


def _replace_no_calls(segments: list[Segment]) -> list[Segment]:
    """Replace the tag `NO_CALL` with the background class in clips, and drop the events that have it."""
    keys = {tag.casefold() for segment in segments for tag in _list_tags(segment)}
    background = next((name for name in BACKGROUND_NAMES if name in keys), BACKGROUND_NAMES[0])
    return [
        replace(
            segment,
            tags=tuple(background if tag.casefold() == NO_CALL else tag for tag in segment.tags),
            events=segment.events and tuple(event for event in segment.events if event.tag.casefold() != NO_CALL),
        )
        for segment in segments
    ]


def _drop_conflicting_marks(segments: list[Segment]) -> list[Segment]:
    if conflicts := [segment.name for segment in segments if set(segment.tags) & set(segment.rejected_tags)]:
        logger.warning(f"Skipped the intervals marked both right and wrong for one tag: {format_names(conflicts, 4)}.")
    return [segment for segment in segments if set(segment.tags).isdisjoint(segment.rejected_tags)]


def _align_marked_tags(segments: list[Segment]) -> list[Segment]:
    """Respell each marked tag as the class that differs from it only in letter case or word separators."""

    def get_key(tag: str) -> str:
        return re.sub(r"[\s_-]+", "", tag.casefold())

    classes = {tag for segment in segments if not segment.is_review_mark for tag in _list_tags(segment)}
    spellings: dict[str, str] = {}
    for tag in [*sorted(classes), *(tag for segment in segments for tag in segment.tags + segment.rejected_tags)]:
        spellings.setdefault(get_key(tag), tag)

    def respell_tags(tags: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(tag if tag in classes else spellings[get_key(tag)] for tag in tags)

    return [
        replace(segment, tags=respell_tags(segment.tags), rejected_tags=respell_tags(segment.rejected_tags))
        for segment in segments
    ]


def _deduplicate_events(events: Iterable[Event]) -> list[Event]:
    """Return the distinct events, sorted. Raven lists an event once per view, and two files may list the same ones."""
    events_by_tag: dict[str, list[Event]] = defaultdict(list)
    for event in sorted(events):
        kept = events_by_tag[event.tag.casefold()]
        if not kept or max(event.start - kept[-1].start, abs(event.end - kept[-1].end)) > TIME_TOLERANCE_SECONDS:
            kept.append(event)
    return sorted(event for kept in events_by_tag.values() for event in kept)


def _clamp_interval(start: float, end: float, duration: float) -> Interval:
    """Widen a point label to `POINT_SECONDS`, and clamp the interval to the file's `duration`."""
    if end - start < TIME_TOLERANCE_SECONDS:
        start, end = start - POINT_SECONDS / 2, end + POINT_SECONDS / 2
    return max(0, start), min(end, duration)


def _normalize_segment(segment: Segment, get_class: Callable[[str], str | None], duration: float) -> Segment:
    """Return the segment within its file's `duration`, with only the tags for which `get_class` gives a class."""

    def normalize_tags(tags: Iterable[str]) -> tuple[str, ...]:
        return sort_tags(filter(None, map(get_class, tags)))

    def normalize_events(events: Iterable[Event]) -> tuple[Event, ...]:
        named = ((start, end, get_class(tag)) for start, end, tag in _deduplicate_events(events))
        return tuple(Event(*_clamp_interval(start, end, duration), name) for start, end, name in named if name)

    return replace(
        segment,
        audio=Excerpt(segment.audio.path, *_clamp_interval(segment.audio.start, segment.audio.end, duration)),
        tags=normalize_tags(_list_tags(segment)),
        rejected_tags=normalize_tags(segment.rejected_tags),
        events=None if segment.events is None else normalize_events(segment.events),
        uncertain_events=normalize_events(segment.uncertain_events),
    )


def _attach_audio_cache(segments: list[Segment]) -> list[Segment]:
    """Give the segments one cache, which stores only the intervals that are read."""
    intervals = defaultdict(list)
    for audio in (segment.audio for segment in segments):
        intervals[audio.path].append((max(0, audio.start - MARK_CONTEXT_SECONDS), audio.end + MARK_CONTEXT_SECONDS))
    cache = DecodedAudioCache(intervals)
    return [replace(segment, audio=replace(segment.audio, cache=cache)) for segment in segments]


def _report_classes(segments: list[Segment], classes: list[str], background: str | None) -> None:
    counts = Counter[str]()
    for segment in segments:
        counts.update({tag.casefold() for tag in segment.tags})
        counts.update(event.tag.casefold() for event in _deduplicate_events(segment.events or ()))
    kinds = Counter(
        "mark" if segment.is_review_mark else "clip" if segment.events is None else "labelled recording"
        for segment in segments
    )
    summary = ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in sorted(kinds.items()))
    if wrong_count := sum(segment.is_review_mark and not segment.tags for segment in segments):
        summary += f" ({wrong_count} wrong)"
    class_list = format_bullets(f"{to_single_line(name)}: {counts[name.casefold()]}" for name in classes)
    logger.info(f"{summary}. Classes:{class_list}")
    names_by_key = defaultdict(list)
    for name in classes:
        names_by_key[normalize_title(unicodedata.normalize("NFKC", name))].append(to_single_line(name))
    if similar := [" and ".join(names) for key, names in names_by_key.items() if key and len(names) > 1]:
        logger.warning(f"These separate classes may be one class that is spelt in two ways: {format_names(similar)}.")
    if background:
        logger.info(f"The class {to_single_line(background)} means none of the others, and is never an event.")


def _warn_of_outlying_events(segments: list[Segment]) -> None:
    """Warn of unusually long events. An end that is typed as 1250 for 12.50 may still lie within a long recording."""
    events = [(segment, event) for segment in segments for event in segment.events or ()]
    lengths = defaultdict(list)
    for _, (start, end, tag) in events:
        lengths[tag].append(end - start)
    limits = {tag: max(MIN_OUTLIER_SECONDS, OUTLIER_FACTOR * median(values)) for tag, values in lengths.items()}
    if outliers := [
        f"{to_single_line(tag)} from {start:g} to {end:g} s in {segment.name}"
        for segment, (start, end, tag) in events
        if end - start > limits[tag]
    ]:
        cause = f"These events are over {OUTLIER_FACTOR} times as long as the median of their class"
        logger.warning(f"{cause}: {format_names(outliers, 4)}. Check their times.")


def _read_segments(sources: Sequence[LabelSource], context: ReaderContext) -> list[Segment]:
    audio_directory = context.audio_directory
    if audio_directory and not audio_directory.is_dir():
        raise EarmarkError(f"{audio_directory} is not a directory. Give --audio the directory that holds the audio.")
    segments = _merge_segments(segment for source in sources for segment in read_source(source, context))
    if unmatched := context.column_choices.describe_unmatched():
        raise EarmarkError(f"{unmatched} Check it against the columns of {describe_sources(sources)}.")
    paths = (segment.audio.path.resolve() for segment in segments)
    if audio_directory and not any(path.is_relative_to(audio_directory.resolve()) for path in paths):
        logger.warning(f"No audio in {audio_directory} is used: --audio applies to label files, not class directories.")
    segments = _replace_no_calls(_drop_marks_on_labelled_recordings(segments))
    segments = _drop_conflicting_marks(_align_marked_tags(segments))
    return sorted(segments, key=lambda segment: (len(segment.split), segment.split, segment.name))


def read_segment_set(
    sources: Sequence[LabelSource], audio_directory: Path | None = None, column_choices: ColumnChoices | None = None
) -> SegmentSet:
    """Return the sources' segments, with only the splits that the sources give."""
    context = ReaderContext(audio_directory, column_choices)
    segments = _read_segments(sources, context)
    spellings = choose_spellings(tag for segment in segments for tag in _list_tags(segment))
    if not spellings.keys() - {BACKGROUND_NAMES[0]}:
        remedy = "Add a clip, an event or a right mark."
        raise EarmarkError(f"{describe_sources(sources)} has no class to train on. {remedy}")
    classes = list(sort_tags(spellings.values()))
    background_keys = [name for name in BACKGROUND_NAMES if name in spellings]
    background = spellings.pop(background_keys[0]) if background_keys and len(classes) > 1 else None
    _report_classes(segments, classes, background)
    context.measure_durations(segment.audio.path for segment in segments)
    segment_set = SegmentSet(classes, background, [])
    for segment in segments:
        is_rejection = segment.is_review_mark and not segment.tags
        duration = context.durations[segment.audio.path]
        segment = _normalize_segment(segment, lambda tag: spellings.get(tag.casefold()), duration)
        unknown_tags = sort_tags(set(segment_set.event_classes) - set(segment.rejected_tags)) if is_rejection else ()
        segment_set.segments.append(replace(segment, unknown_tags=unknown_tags))
    _warn_of_outlying_events(segment_set.segments)
    return replace(segment_set, segments=_attach_audio_cache(segment_set.segments))
