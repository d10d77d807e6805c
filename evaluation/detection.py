"""Detection counts by the intersection criteria of Bilen et al. (ICASSP 2020), threshold choice and event tables."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Interval
from earmark.audio.segments import merge_intervals
from earmark.data import TEST
from earmark.evaluation.bootstrap import compute_wilson_interval
from earmark.runs.run import Run
from earmark.utils.result_tables import Cell, ResultTable, Row, Score

MIN_OVERLAP = 0.1  # of a detection that must lie in events, and of an event that such detections must cover
MIN_EVENT_SECONDS = 1.0  # a model's frames are too coarse for the boundaries of a shorter event
COLLAR_SECONDS = 0.5  # on each side of an event, where detected time is not false

THRESHOLDS = (1 / (1 + np.exp(-np.arange(-4, 4.1, 0.25)))).round(3)  # evenly spaced in their logits
MISS_COST = 2  # in false positives
SMOOTHING_SIGMA = 2  # in steps of THRESHOLDS
PRIOR_COST = 8  # in false positives, for each unit of squared logit; held-out audio lacks most sounds of other sites

NOTES_BY_AUDIO_KIND = {
    "scenes": "Scenes are held-out clips, each mixed up to 8 times with backgrounds and generated noise. A real site"
    " has sounds that they lack, so expect more false positives there. Label a recording from it to measure them.",
    "marks": "Marks cover only what an earlier model detected, so they give neither the recall in new audio nor a rate"
    " of false positives. Label a whole recording to measure those.",
}

Intervals = NDArray[np.float64]  # [intervals, 2]: sorted, disjoint starts and ends in seconds
ClassScores = dict[str, Any]  # one class's entry under "events" in scores.json


@dataclass(frozen=True)
class DetectionCounts:
    """Totals over some audio. The first three fields are [classes, thresholds], and the others [classes]."""

    true_positives: NDArray[np.float64]
    false_positives: NDArray[np.float64]
    false_positive_seconds: NDArray[np.float64]
    event_counts: NDArray[np.float64]
    event_seconds: NDArray[np.float64]
    annotated_seconds: NDArray[np.float64]

    @classmethod
    def create_zeros(cls, class_count: int) -> Self:
        return cls(*np.zeros((3, class_count, len(THRESHOLDS))), *np.zeros((3, class_count)))

    def __add__(self, other: DetectionCounts) -> DetectionCounts:
        return DetectionCounts(*map(np.add, astuple(self), astuple(other), strict=True))


def pad_intervals(intervals: Iterable[Interval], seconds: float) -> Intervals:
    """Return the union of the intervals, each extended by `seconds` on both sides."""
    return np.array(merge_intervals((start - seconds, end + seconds) for start, end in intervals)).reshape(-1, 2)


def widen_short_events(events: Iterable[Interval]) -> Intervals:
    """Return one class's events, each at least `MIN_EVENT_SECONDS` long. Those that then overlap are merged."""
    padded = ((start, end, max(0, MIN_EVENT_SECONDS - (end - start)) / 2) for start, end in events)
    return pad_intervals(((start - padding, end + padding) for start, end, padding in padded), 0)


def measure_overlaps(intervals: Intervals, others: Intervals) -> NDArray[np.float64]:
    """Return the seconds of each of `intervals` that lie within `others`."""
    if not len(others):
        return np.zeros(len(intervals))
    lengths = others[:, 1] - others[:, 0]
    cumulative_seconds = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])
    before_start, before_end = np.interp(intervals.T, others.ravel(), cumulative_seconds.ravel())
    return np.asarray(before_end - before_start)


def _is_covered(intervals: Intervals, others: Intervals) -> NDArray[np.bool_]:
    """Return whether at least `MIN_OVERLAP` of each of `intervals` lies within `others`."""
    return measure_overlaps(intervals, others) >= MIN_OVERLAP * (intervals[:, 1] - intervals[:, 0]) - 1e-9


def count_detections(events: Intervals, detections: Intervals) -> tuple[int, int]:
    """Return the numbers of detected events and of false detections, for one class in one recording."""
    is_correct = _is_covered(detections, events)
    return int(_is_covered(events, detections[is_correct]).sum()), int((~is_correct).sum())


def measure_false_seconds(events: Intervals, detections: Intervals) -> float:
    """Return the detected time that is more than `COLLAR_SECONDS` from every event."""
    tolerated_seconds = measure_overlaps(detections, pad_intervals(events.tolist(), COLLAR_SECONDS))
    return max(0.0, float(np.diff(detections).sum() - tolerated_seconds.sum()))


def choose_threshold_indexes(counts: DetectionCounts) -> NDArray[np.intp]:
    """Return each class's index in `THRESHOLDS`. A class with few events stays near 0.5."""
    from scipy.ndimage import gaussian_filter1d  # slow to import, and `compare` does not need it

    # A very low threshold merges false positives, which must not lower their cost.
    false_positives = np.maximum.accumulate(counts.false_positives[:, ::-1], 1)[:, ::-1]
    # False time costs one false positive for each mean event length, which penalises an always-on detector.
    mean_seconds = np.maximum(counts.event_seconds / np.maximum(counts.event_counts, 1), MIN_EVENT_SECONDS)
    false_positives = np.maximum(false_positives, counts.false_positive_seconds / mean_seconds[:, None])
    costs = MISS_COST * (counts.event_counts[:, None] - counts.true_positives) + false_positives
    logits = np.log(THRESHOLDS / (1 - THRESHOLDS))
    smoothed = gaussian_filter1d(costs, SMOOTHING_SIGMA, axis=1, mode="nearest")
    return np.asarray((smoothed + PRIOR_COST * logits**2).argmin(1))


def _estimate_recall(class_scores: list[ClassScores]) -> Cell:
    """Return the pooled recall in percent with its Wilson interval, or an empty cell if there are no events."""
    event_count, detected_count = (sum(scores[key] for scores in class_scores) for key in ("events", "found"))
    if not event_count:
        return ""
    # A clip that is mixed into several scenes is only one independent trial.
    trial_count = sum(scores["clips" if "clips" in scores else "events"] for scores in class_scores)
    low, high = compute_wilson_interval(detected_count * trial_count / event_count, trial_count)
    return Score(100 * detected_count / event_count, (100 * low, 100 * high), digits=0)


def _build_event_row(name: str, class_scores: list[ClassScores]) -> Row:
    """Return the row of one or more classes. Their false-positive rates are summed, and their times averaged."""
    row: Row = {"Class": name, "Events": str(sum(scores["events"] for scores in class_scores))}
    row["Recall, %"] = _estimate_recall(class_scores)
    if on_marks := [scores for scores in class_scores if scores["in"] == "marks"]:
        detected, total = (sum(scores[key] for scores in on_marks) for key in ("false_alarms", "wrong_marks"))
        row["Wrong marks detected"] = f"{detected} of {total}"
    if on_audio := [scores for scores in class_scores if scores["in"] != "marks"]:
        hourly_rate = sum(scores["false_alarms"] / scores["hours"] for scores in on_audio)
        row["False positives an hour"] = Score(hourly_rate, digits=1)
        if all("false_positive_seconds" in scores for scores in on_audio):  # older runs did not measure it
            fraction = fmean(scores["false_positive_seconds"] / (3600 * scores["hours"]) for scores in on_audio)
            row["False-positive time, %"] = Score(100 * fraction, digits=1)
    return row


def build_event_tables(run: Run, split: str) -> list[ResultTable]:
    """Return the table of the run's event scores on `split`, or no table if it has none."""
    split_scores = run.read_scores()[TEST] if split == TEST else run.read_scores()
    if not (by_class := split_scores.get("events")):
        return []
    rows: list[Row] = []
    for name, scores in by_class.items():
        threshold, audio = run.manifest.thresholds[name], f"{60 * scores['hours']:.1f} min of {scores['in']}"
        rows.append({**_build_event_row(name, [scores]), "Threshold": Score(threshold, digits=2), "In": audio})
    if len(rows) > 1:
        rows.append(_build_event_row("All", list(by_class.values())))
    audio_kinds = {scores["in"] for scores in by_class.values()}
    notes = ["Brackets show 95% intervals. No fold is scored at thresholds that were chosen on it."]
    notes += [note for kind, note in NOTES_BY_AUDIO_KIND.items() if kind in audio_kinds]
    return [ResultTable(f"Events in {'the test split' if split == TEST else 'held-out time'}", rows, notes)]
