"""The task for the user's audio: clips, recordings with strong labels, and review marks from a survey."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earmark import task5
from earmark.data import TEST, UNKNOWN, VALIDATE
from earmark.data.annotations import CLIP_SECONDS, SegmentSet
from earmark.data.clips import Clips
from earmark.data.labels import describe_sources, read_segment_set
from earmark.data.readers.columns import ColumnChoices
from earmark.data.readers.sources import LabelSource, get_source_path
from earmark.data.splits import assign_splits
from earmark.evaluation.classification import Classification
from earmark.runs.manifest import Data, Manifest
from earmark.runs.predictions import Predictions
from earmark.runs.run import Run
from earmark.runs.task import Dataset, Split, held_out_stages
from earmark.utils.errors import EarmarkError
from earmark.utils.files import hash_values

MIN_WINDOW_SECONDS = 2


class TimedEvent(NamedTuple):
    """An event in a data fingerprint. Its `repr` is hashed, so its name, fields and number types must not change."""

    start: float
    end: float
    tag: int


def _compute_fingerprint(segment_set: SegmentSet, clips: Clips) -> str:
    class_indexes = {name: index for index, name in enumerate(segment_set.classes)}
    annotations = []
    for segment in segment_set.segments:
        events = tuple(TimedEvent(start, end, class_indexes[tag]) for start, end, tag in segment.events or ())
        unknown = (*(class_indexes[tag] for tag in segment.unknown_tags), *segment.uncertain_events)
        if events or unknown:
            annotations.append((None if segment.events is None else events, unknown))
    return clips.fingerprint(clips.targets, clips.classes, *filter(None, [annotations]))


def _choose_window_seconds(segment_set: SegmentSet) -> int:
    """Return the 90th percentile of the training segments' durations, rounded up and clipped to the valid range."""
    durations = [segment.audio.seconds for segment in segment_set.segments if segment.split not in (VALIDATE, TEST)]
    return min(max(math.ceil(np.percentile(durations, 90) - 0.05), MIN_WINDOW_SECONDS), CLIP_SECONDS)


def _build_stages(clip_segments: SegmentSet, clips: Clips) -> dict[str, Split]:
    """Return the stages that can be scored, by name.

    Held-out targets are NaN where a class is not annotated or has no training example. All-NaN rows are dropped.
    """
    masked_clips = replace(clips, targets=np.where(clip_segments.get_unannotated(), np.float32(np.nan), clips.targets))
    stages = {}
    for name, (training_clips, held_out) in held_out_stages(clips).items():
        held_out = masked_clips.select_splits(set(held_out.splits))
        is_untrained = ~training_clips.targets.any(0)
        if clips.multilabel:
            held_out.targets[:, is_untrained] = np.nan
        else:
            held_out.targets[(held_out.targets[:, is_untrained] > 0).any(1)] = np.nan
        held_out = held_out.select_rows(np.flatnonzero(~np.isnan(held_out.targets).all(1)).tolist())
        if set(held_out.splits) - {TEST}:
            stages[name] = Split(training_clips, held_out)
    return stages


def _apply_thresholds(manifest: Manifest, predictions: Predictions) -> Predictions:
    """Return the predictions with the classes that reach the thresholds of each clip's held-out split."""
    if not manifest.held_out_thresholds:
        return predictions
    split_thresholds = {
        split: [thresholds.get(name, np.inf) for name in predictions.classes]
        for split, thresholds in manifest.held_out_thresholds.items()
    }
    decisions = predictions.scores >= [split_thresholds[split] for split in predictions.splits]
    if manifest.background:
        decisions[:, predictions.classes.index(manifest.background)] = ~decisions.any(1)
    return replace(predictions, decisions=decisions)


class Own(Classification):
    track = "own"
    recipes = Path(__file__).parent / "recipes"
    borrowed_recipes = task5.RECIPES  # Task 5's models predict the masks that timelines need

    @classmethod
    def read(
        cls,
        source: LabelSource,
        *other_sources: LabelSource,
        audio: Path | None = None,
        columns: ColumnChoices | None = None,
    ) -> Dataset:
        sources = [source, *other_sources]
        segment_set = assign_splits(read_segment_set(sources, audio, columns), describe_sources(sources))
        clip_segments = segment_set.split_into_clips()
        clips, path = clip_segments.build_clip_table(), get_source_path(source).resolve()
        fingerprint = _compute_fingerprint(segment_set, clips)
        data = Data(name=path.stem, release=UNKNOWN, path=str(path), fingerprint=fingerprint)
        refit = clips.select_splits(set(clips.splits) - {TEST})
        stages = _build_stages(clip_segments, clips)
        return Dataset(cls(data), stages, _choose_window_seconds(segment_set), segment_set, refit)

    def hash_labels(self, predictions: Predictions) -> str:
        """Also hash which targets are known, as older runs on the same data scored targets that are now unknown."""
        return hash_values(super().hash_labels(predictions), predictions.is_known.tobytes())

    def record(self, run: Run, predictions: Predictions) -> None:
        """Store the predictions, unless the run already has undamaged scores and predictions."""
        with suppress(EarmarkError):
            if run.read_scores() and self.load(run).clips:
                return
        super().record(run, _apply_thresholds(run.manifest, predictions))

    def load(self, run: Run, split: str | None = None) -> Predictions:
        return _apply_thresholds(run.manifest, super().load(run, split))
