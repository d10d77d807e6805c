"""Assigns segments to folds or splits, so that no held-out audio shares its source recording with training audio."""

import re
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.data import TEST, TRAIN, VALIDATE
from earmark.data.annotations import Segment, SegmentSet
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger
from earmark.utils.text import escape_surrogates, to_single_line

CUT_PATTERNS = [
    re.compile(r"\d-(\d+)-[A-Z]-\d+"),  # ESC-50
    re.compile(r"(\d+)-\d+-\d+-\d+"),  # UrbanSound8K
    re.compile(r"(.*\d{8}[_T]\d{6}).*"),  # a recorder's date and time
    re.compile(r"(.+?)[ _-]\d+\.\d+s?[ _-]\d+\.\d+s?"),  # a start and an end
]
NUMBERED_NAME = re.compile(r"(?i)(.+?)(?:[ _.-]+(?:(?:(seg|segment|part|chunk|cut|slice)|clip)[ _-]?)?\d+| ?\(\d+\))")
FOLD_COUNT = 5
MAX_CROSS_VALIDATED_EXAMPLES = 2500  # clips or events; with more, one held-out fold is enough

Indexes = NDArray[np.int64]
Presence = NDArray[np.bool_]  # [segments, classes]


class _Source(NamedTuple):
    """A source recording. If `is_separable`, it may be split across folds when it cannot be held out as a whole."""

    name: str
    is_separable: bool


def _identify_source(segment: Segment) -> _Source:
    stem = segment.audio.path.stem
    if segment.source_id:
        name = Path(segment.source_id).stem if "." in segment.source_id else segment.source_id
        return _Source(name, not segment.is_whole_clip)
    if not segment.is_whole_clip:
        return _Source(stem, True)
    if stem.isdigit():
        return _Source("", True)
    if match := next(filter(None, (pattern.fullmatch(stem) for pattern in CUT_PATTERNS)), None):
        return _Source(match[1], False)
    if match := NUMBERED_NAME.fullmatch(stem):
        # rec12_003 and yard_part3 name a recording, whereas bark_3 may only count the clips of a class.
        is_class_name = match[1].casefold() in map(str.casefold, segment.tags)
        return _Source(match[1], not (match[2] or (re.search(r"\d", match[1]) and not is_class_name)))
    return _Source(stem, True)


def find_source_recordings(segment_set: SegmentSet) -> list[str]:
    """Return each segment's source recording, or an empty string where it may go to any fold.

    A source that holds every example of at least half of its classes cannot be held out.
    """
    segments, presence = segment_set.segments, segment_set.get_presence()
    sources = [_Source("", True) if segment.group else _identify_source(segment) for segment in segments]
    names = [escape_surrogates(source.name).casefold() for source in sources]
    rows_by_name = defaultdict(list)
    for row, name in enumerate(names):
        rows_by_name[name].append(row)
    totals, separated = presence.sum(0), set()
    for name, rows in rows_by_name.items():
        counts = presence[rows].sum(0)
        is_sole_source = 2 * ((counts == totals) & (counts > 0)).sum() >= (counts > 0).sum() > 0
        if is_sole_source and all(sources[row].is_separable for row in rows):
            separated.add(name)
    counts_by_name = Counter(name for name in names if name)
    if not any(segment.split for segment in segments):
        _report_sources(counts_by_name, separated)
    return ["" if name in separated else name for name in names]


def _report_sources(counts: Counter[str], separated: set[str]) -> None:
    shared = {name: count for name, count in counts.most_common() if count > 1}
    if grouped := {name: count for name, count in shared.items() if name not in separated}:
        listed = format_names((f"{to_single_line(name)} ({count})" for name, count in grouped.items()), 4)
        total = f"{sum(grouped.values())} clips in {len(grouped)} groups"
        logger.info(f"Not split across folds, as cuts of one recording: {total}: {listed}.")
    if names := [f"{to_single_line(name)} ({count})" for name, count in shared.items() if name in separated]:
        logger.info(
            f"Split across folds, although they share a name: {format_names(names, 4)}. If they were cut from one"
            " recording, the scores are optimistically biased: add other recordings, or give a table with a group"
            " column."
        )


def _divide_recording(recording: Segment) -> list[Segment]:
    """Return up to `FOLD_COUNT` segments with similar event counts, cut midway between events."""
    starts = sorted(event.start for event in recording.events or ())
    gaps = [(start, end) for start, end in recording.find_gaps() if starts[0] < start and end <= starts[-1]]
    if not gaps:
        return [recording]
    midpoints = np.array([(start + end) / 2 for start, end in gaps])
    preceding_counts = np.searchsorted(starts, midpoints)
    count = min(FOLD_COUNT, max(2, len(starts) // len(recording.tags)))
    cuts = {float(midpoints[np.abs(preceding_counts - len(starts) * n / count).argmin()]) for n in range(1, count)}
    bounds = [recording.audio.start, *sorted(cuts), recording.audio.end]
    return [recording.crop(start, end) for start, end in pairwise(bounds)]


def _find_components(*keys_by_kind: list[str]) -> Indexes:
    """Return an ID for each segment, which is shared by segments with an equal, non-empty key of any kind."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_rows: dict[tuple[int, str], int] = {}
    edges = [
        (row, first_rows.setdefault((kind, key.casefold()), row))
        for kind, keys in enumerate(keys_by_kind)
        for row, key in enumerate(keys)
        if key
    ]
    graph = coo_array((np.ones(len(edges)), np.transpose(edges)), (len(keys_by_kind[0]),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1])


def _make_stratified_folds(presence: Presence, components: Indexes) -> list[Indexes]:
    """Return each fold's rows, the fold with the most classes first. Every class keeps a training example."""
    from sklearn.model_selection import StratifiedGroupKFold

    rarest_classes = np.where(presence, presence.sum(0), np.inf).argmin(1)
    strata = np.where(presence.any(1), rarest_classes, -1)
    fold_count = min(FOLD_COUNT, len(set(components)), max(Counter(strata).values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about classes with few examples, which are handled below
        folds = list(StratifiedGroupKFold(fold_count).split(strata, strata, components)) if fold_count > 1 else []
    ranked = []
    for train_rows, rows in folds:
        is_required = presence[:, ~presence[train_rows].any(0)].any(1)
        rows = rows[~np.isin(components[rows], components[is_required])]
        ranked.append(((is_required.any(), -presence[rows].any(0).sum()), rows))
    return [rows for _, rows in sorted(ranked, key=lambda pair: pair[0]) if len(rows)]


def _make_unstratified_folds(presence: Presence, components: Indexes) -> list[Indexes]:
    """Return the folds that share a class with the other folds. Their rare classes cannot be scored."""
    from sklearn.model_selection import GroupKFold

    fold_count = min(FOLD_COUNT, len(set(components)))
    folds = GroupKFold(fold_count).split(components, groups=components) if fold_count > 1 else []
    return [rows for train_rows, rows in folds if (presence[train_rows].any(0) & presence[rows].any(0)).any()]


def _generate_splits(segment_set: SegmentSet, components: Indexes) -> list[str]:
    """Hold out each fold of a small set in turn, one fold of a large set, or nothing if no class can be scored.

    The folds do not depend on the seed, so that runs can be combined.
    """
    presence = segment_set.get_presence()
    event_presence = presence[:, np.isin(segment_set.classes, segment_set.event_classes)]
    folds = _make_stratified_folds(presence, components)
    if not any(event_presence[rows].any() for rows in folds):
        folds = _make_unstratified_folds(event_presence, components)
    example_count = sum(len(segment.events or ()) or 1 for segment in segment_set.segments)
    if example_count <= MAX_CROSS_VALIDATED_EXAMPLES and len(folds) > 1:
        splits = {row: str(fold) for fold, rows in enumerate(folds, 1) for row in rows.tolist()}
    else:
        splits = {row: VALIDATE for rows in folds[:1] for row in rows.tolist()}
    return [splits.get(row, TRAIN) for row in range(len(presence))]


def _complete_given_splits(segment_set: SegmentSet, components: Indexes, source: str) -> list[str]:
    """Return each segment's split. One that has none gets that of its component, or else `TRAIN`."""
    segments = segment_set.segments
    given = {component: segment.split for component, segment in zip(components, segments, strict=True) if segment.split}
    splits = [segment.split or given.get(key, TRAIN) for key, segment in zip(components, segments, strict=True)]
    names = set(splits)
    if len(names) < 2 or names == {VALIDATE, TEST}:
        raise EarmarkError(f"{source} leaves no clips to train on. Give it a train split, or two or more folds.")
    if names & {VALIDATE, TEST} and names - {TRAIN, VALIDATE, TEST}:
        raise EarmarkError(f"{source} have both folds and splits. Keep one kind.")
    if names == {TRAIN, TEST}:
        splits = [VALIDATE if split == TEST else split for split in splits]
    is_trained = segment_set.get_presence()[np.array(splits) == TRAIN].any(0)
    if VALIDATE in splits and (untrained := np.array(segment_set.classes)[~is_trained].tolist()):
        remedy = "Check the spelling, or add some."
        raise EarmarkError(f"{source} has no training clips of {format_names(untrained)}. {remedy}")
    split_counts = Counter(component for component, _ in set(zip(components, splits, strict=True)))
    if divided := [segment.name for segment, key in zip(segments, components, strict=True) if split_counts[key] > 1]:
        logger.warning(f"The given folds or splits separate possible cuts of a recording: {format_names(divided, 4)}.")
    return splits


def _reject_leaks(segments: list[Segment], components: Indexes, source: str) -> None:
    names_by_component: dict[int, dict[str, str]] = defaultdict(dict)
    for component, segment in zip(components, segments, strict=True):
        names_by_component[component][segment.split] = segment.name
    for names in names_by_component.values():
        if len(names) > 1:
            listed = " and ".join(f"{name} ({split})" for split, name in names.items())
            raise EarmarkError(f"{source}: {listed} are one group or copies of one file. Put them in one split.")


def _warn_of_conflicting_copies(segments: list[Segment], audio_keys: list[str]) -> None:
    names_by_audio: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for segment, key in zip(segments, audio_keys, strict=True):
        names_by_audio[key][segment.tags] = segment.name
    if conflicts := [" and ".join(names.values()) for names in names_by_audio.values() if len(names) > 1]:
        logger.warning(f"Copies of one file have different labels: {format_names(conflicts)}.")


def _warn_of_unscored_classes(segment_set: SegmentSet) -> None:
    """Warn of the classes in fewer than two splits, for which no model has both training and held-out examples."""
    pairs = {(segment.split, tag) for segment in segment_set.segments for tag in segment.tags}
    split_counts = Counter(tag for split, tag in pairs if split != TEST)
    if unscored := [name for name in segment_set.event_classes if split_counts[name] < 2]:
        names = to_single_line(", ".join(unscored))
        logger.warning(f"With too few source recordings to hold any out, these classes cannot be scored: {names}.")


def assign_splits(segment_set: SegmentSet, source: str) -> SegmentSet:
    """Give every segment a fold or a split. Beside folds, `train` is never held out. `source` is for messages."""
    segments, source_names = [], []
    for segment, name in zip(segment_set.segments, find_source_recordings(segment_set), strict=True):
        is_sole_recording = segment.events and not (name or segment.group or segment.split)
        cuts = _divide_recording(segment) if is_sole_recording else [segment]
        if len(cuts) > 1:
            caveat = "so its scores are optimistic for other recordings"
            logger.info(f"{segment.name} is scored in {len(cuts)} segments, {caveat}.")
        segments += cuts
        source_names += [name] * len(cuts)
    audio_keys, groups = [segment.audio.key for segment in segments], [segment.group for segment in segments]
    _warn_of_conflicting_copies(segments, audio_keys)
    segment_set = replace(segment_set, segments=segments)
    components = _find_components(audio_keys, groups, source_names)
    if {segment.split for segment in segments} <= {"", TRAIN}:
        splits = _generate_splits(segment_set, components)
    else:
        splits = _complete_given_splits(segment_set, components, source)
    segments = [replace(segment, split=split) for segment, split in zip(segments, splits, strict=True)]
    _reject_leaks(segments, _find_components(audio_keys, groups), source)
    segment_set = replace(segment_set, segments=segments)
    _warn_of_unscored_classes(segment_set)
    return segment_set
