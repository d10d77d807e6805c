"""Runs a detector on held-out audio, and stores its detection scores and thresholds.

A class is evaluated in recordings if it has strong labels, else in soundscapes of its clips, else on its review marks.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from earmark.audio.decoding import Interval
from earmark.audio.io import AudioSource
from earmark.data import TEST
from earmark.data.annotations import MARK_CONTEXT_SECONDS, Event, Segment, SegmentSet
from earmark.data.soundscape_generator import EVALUATION_SEED, SoundscapeGenerator
from earmark.evaluation.detection import (
    COLLAR_SECONDS,
    THRESHOLDS,
    DetectionCounts,
    Intervals,
    choose_threshold_indexes,
    count_detections,
    measure_false_seconds,
    measure_overlaps,
    pad_intervals,
    widen_short_events,
)
from earmark.inference.events import EventDecoder, FrameAligner, FrameScores
from earmark.inference.scorer import FRAMES_PER_SECOND, Scorer, load_scorers
from earmark.inference.stream import ScoredWindow, score_recordings
from earmark.models.config import FeatureSettings
from earmark.runs.manifest import Thresholds
from earmark.runs.run import Run
from earmark.runs.task import Dataset
from earmark.utils.logging import create_progress_bar

AudioKind = Literal["recordings", "scenes", "marks"]
Indexes = NDArray[np.intp]  # [classes]: the index of each class's threshold in THRESHOLDS


class Trial(NamedTuple):
    """Audio on which `classes` are evaluated. Times are relative to its start, and `unannotated` time is ignored."""

    audio: AudioSource
    classes: list[str]
    events: list[Event]
    unannotated: Sequence[Event] = ()
    is_review_mark: bool = False


def choose_audio_kinds(segment_set: SegmentSet) -> dict[str, AudioKind]:
    """Return, for each class, the kind of audio in which it is evaluated."""
    kinds: dict[str, AudioKind] = dict.fromkeys(segment_set.event_classes, "marks")
    for segment in sorted(segment_set.segments, key=lambda segment: segment.events is not None):
        if not segment.is_review_mark:
            kinds |= dict.fromkeys(segment.tags, "scenes" if segment.events is None else "recordings")
    return kinds


def _shift_events(events: Iterable[Event], origin: float, padding: float = 0) -> list[Event]:
    return [Event(start - origin - padding, end - origin + padding, tag) for start, end, tag in events]


def _create_mark_trial(mark: Segment, classes: list[str]) -> Trial:
    """Return a trial with the audio around `mark`, as in a survey, in which only the marked interval is annotated."""
    start, end = mark.audio.start, mark.audio.end
    audio = replace(mark.audio, start=max(0, start - MARK_CONTEXT_SECONDS), end=end + MARK_CONTEXT_SECONDS)
    events = _shift_events((Event(start, end, tag) for tag in mark.tags), audio.start)
    margins = (audio.start - 1, start), (end, audio.end + 1)
    unannotated = [Event(*margin, tag) for margin in margins for tag in classes]
    return Trial(audio, classes, events, _shift_events(unannotated, audio.start), is_review_mark=True)


def build_trials(
    segment_set: SegmentSet, split: str, kinds: dict[str, AudioKind], features: FeatureSettings
) -> Iterator[Trial]:
    """Yield the trials of one held-out split, for the classes in `kinds`."""
    strong_classes = [name for name in kinds if kinds[name] == "recordings"]
    weak_classes = [name for name in kinds if kinds[name] == "scenes"]
    mark_classes = [name for name in kinds if kinds[name] == "marks"]
    for segment in segment_set.select_splits([split]).segments:
        if segment.events is not None and strong_classes:
            uncertain = _shift_events(segment.uncertain_events, segment.audio.start, COLLAR_SECONDS)
            yield Trial(segment.audio, strong_classes, _shift_events(segment.events, segment.audio.start), uncertain)
        elif segment.is_review_mark:
            classes = [name for name in mark_classes if name in segment.tags + segment.rejected_tags]
            if classes:
                yield _create_mark_trial(segment, classes)
    if weak_classes:
        generator = SoundscapeGenerator(segment_set, split, EVALUATION_SEED, features)
        for soundscape in generator.draw_evaluation_soundscapes():
            yield Trial(soundscape, weak_classes, soundscape.list_events())


def _select_intervals(events: Iterable[Event], tag: str) -> list[Interval]:
    return [(event.start, event.end) for event in events if event.tag == tag]


def _find_annotated_frames(first_frame: int, frame_count: int, events: Intervals, unannotated: Intervals) -> np.ndarray:
    """Return a mask [frame_count] of the frames that are mostly outside `unannotated`, or mostly inside `events`."""
    frames = (first_frame + np.arange(frame_count)[:, None] + [0, 1]) / FRAMES_PER_SECOND
    half_frame = 0.5 / FRAMES_PER_SECOND
    return (measure_overlaps(frames, unannotated) < half_frame) | (measure_overlaps(frames, events) > half_frame)


def evaluate_trial(
    trial: Trial, windows: Iterable[ScoredWindow], scorers: Sequence[Scorer], classes: list[str]
) -> DetectionCounts:
    """Return the detection counts of `trial`. Each pair of a class and a threshold is one row of a single decoder."""
    counts, class_indexes = DetectionCounts.create_zeros(len(classes)), list(map(classes.index, trial.classes))
    events = [widen_short_events(_select_intervals(trial.events, name)) for name in trial.classes]
    unannotated = [pad_intervals(_select_intervals(trial.unannotated, name), 0) for name in trial.classes]
    rows = np.repeat(class_indexes, len(THRESHOLDS))
    decoder = EventDecoder(list(map(str, range(len(rows)))), scorers, np.tile(THRESHOLDS, len(class_indexes)))
    aligner, first_frame, ignored_counts = FrameAligner(len(classes), scorers), 0, np.zeros(len(class_indexes))
    for window in windows:
        frames = aligner.add(window)
        frame_count, annotations = frames.frame_scores.shape[1], zip(events, unannotated, strict=True)
        is_annotated = np.array([_find_annotated_frames(first_frame, frame_count, *pair) for pair in annotations])
        mask = is_annotated.repeat(len(THRESHOLDS), 0)
        decoder.extend(FrameScores(frames.window_scores[rows] * mask, frames.frame_scores[rows] * mask, frames.end))
        first_frame, ignored_counts = first_frame + frame_count, ignored_counts + (~is_annotated).sum(1)
        counts.annotated_seconds[class_indexes] = frames.end - ignored_counts / FRAMES_PER_SECOND

    detections_by_row: list[list[Interval]] = [[] for _ in rows]
    for start, end, row_name in decoder.get_events():
        detections_by_row[int(row_name)].append((start, end))
    for row, intervals in enumerate(detections_by_row):
        class_events, index = events[row // len(THRESHOLDS)], (rows[row], row % len(THRESHOLDS))
        counts.event_counts[rows[row]], counts.event_seconds[rows[row]] = len(class_events), np.diff(class_events).sum()
        if intervals:
            detections = np.array(intervals)
            counts.true_positives[index], false_positives = count_detections(class_events, detections)
            counts.false_positives[index] = min(false_positives, 1) if trial.is_review_mark else false_positives
            counts.false_positive_seconds[index] = measure_false_seconds(class_events, detections)
    return counts


def _evaluate_split(
    segment_set: SegmentSet, split: str, trained_classes: Collection[str], scorers: list[Scorer]
) -> DetectionCounts:
    kinds = {name: kind for name, kind in choose_audio_kinds(segment_set).items() if name in trained_classes}
    trials = list(build_trials(segment_set, split, kinds, scorers[0].inputs[0]))
    streams = score_recordings(scorers, [trial.audio for trial in trials], log_warnings=False)
    total = DetectionCounts.create_zeros(len(segment_set.classes))
    progress_bar = create_progress_bar("Detecting events", len(trials), "clip", iterable=trials)
    for trial, windows in zip(progress_bar, streams, strict=True):
        total += evaluate_trial(trial, windows, scorers, segment_set.classes)
    return total


def _summarize_classes(
    segment_set: SegmentSet, counts: dict[str, DetectionCounts], indexes: dict[str, Indexes]
) -> dict[str, Any]:
    """Return the `events` of scores.json. Each split's `counts` are read at that split's threshold `indexes`."""
    scores: dict[str, Any] = {}
    for name, kind in choose_audio_kinds(segment_set).items():
        class_index = segment_set.classes.index(name)
        if not (splits := [split for split in counts if counts[split].annotated_seconds[class_index] > 0]):
            continue
        entries = [(counts[split], (class_index, indexes[split][class_index])) for split in splits]
        segments = segment_set.select_splits(splits).segments
        scores[name] = {
            "events": int(sum(count.event_counts[class_index] for count, _ in entries)),
            "found": int(sum(count.true_positives[index] for count, index in entries)),
            "false_alarms": int(sum(count.false_positives[index] for count, index in entries)),
            "false_positive_seconds": round(sum(count.false_positive_seconds[index] for count, index in entries), 1),
            "hours": sum(count.annotated_seconds[class_index] for count, _ in entries) / 3600,
            "in": kind,
        }
        if kind == "scenes":
            scores[name]["clips"] = sum(name in segment.tags and not segment.is_review_mark for segment in segments)
        elif kind == "marks":
            scores[name]["wrong_marks"] = sum(name in set(mark.rejected_tags) - set(mark.tags) for mark in segments)
    return scores


def _get_thresholds(segment_set: SegmentSet, indexes: Indexes) -> Thresholds:
    """Return the thresholds at `indexes` by class name, without the background class."""
    pairs = zip(segment_set.classes, THRESHOLDS[indexes].tolist(), strict=True)
    return {name: threshold for name, threshold in pairs if name != segment_set.background}


def score_events(dataset: Dataset, device: torch.device, run: Run) -> None:
    """Score each split at thresholds chosen from the counts of the other folds. A finished run is unchanged."""
    if not (segment_set := dataset.segment_set) or (run.manifest.thresholds and "events" in run.read_scores()):
        return
    counts: dict[str, DetectionCounts] = {}
    for stage, (training_clips, held_out) in dataset.stages.items():
        scorers = load_scorers(run, device, stage)
        if not any(scorer.has_masks for scorer in scorers):
            return
        trained_classes = np.array(segment_set.classes)[training_clips.targets.any(0)].tolist()
        for split in dict.fromkeys(held_out.splits):
            counts[split] = _evaluate_split(segment_set, split, trained_classes, scorers)

    def choose_indexes(splits: Iterable[str]) -> Indexes:
        zeros = DetectionCounts.create_zeros(len(segment_set.classes))
        return choose_threshold_indexes(sum((counts[split] for split in splits), zeros))

    folds = [split for split in counts if split != TEST]
    indexes = {split: choose_indexes(fold for fold in folds if fold != split) for split in counts}
    changes: dict[str, Any] = {"thresholds": _get_thresholds(segment_set, choose_indexes(folds))}
    # A softmax model trained on whole clips predicts the top class, so its clip scores do not depend on thresholds.
    if counts and (run.manifest.multilabel or run.recipe.scenes):
        changes["held_out_thresholds"] = {split: _get_thresholds(segment_set, indexes[split]) for split in counts}
        updated_run = Run(run.directory, run.manifest.model_copy(update=changes))
        scores = dataset.task.score_splits(dataset.task.load(updated_run))
    else:
        scores = run.read_scores()
    scores |= {"events": _summarize_classes(segment_set, {fold: counts[fold] for fold in folds}, indexes)}
    if TEST in counts:
        scores[TEST]["events"] = _summarize_classes(segment_set, {TEST: counts[TEST]}, indexes)
    run.write_scores(scores)
    run.update(**changes)  # last, because the thresholds mark the run as finished
