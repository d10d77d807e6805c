import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from earmark.evaluation.detection import (
    MIN_OVERLAP,
    THRESHOLDS,
    DetectionCounts,
    choose_threshold_indexes,
    count_detections,
    measure_false_seconds,
    widen_short_events,
)


def make_intervals(*pairs):
    return np.array(pairs, float).reshape(-1, 2)


@pytest.mark.parametrize(
    ("detections", "true_positives", "false_positives"),
    [
        (make_intervals(), 0, 0),
        (make_intervals((10.5, 11)), 1, 0),
        (make_intervals((10, 10.5), (11.5, 12)), 1, 0),
        (make_intervals((11, 21)), 2, 0),
        (make_intervals((0, 600)), 0, 1),
        (make_intervals((5, 6), (12, 13)), 0, 2),
    ],
)
def test_counts_follow_the_intersection_criteria(detections, true_positives, false_positives):
    assert count_detections(make_intervals((10, 12), (20, 24)), detections) == (true_positives, false_positives)


def test_short_events_are_widened_and_merged():
    assert widen_short_events([(9, 12), (5.25, 5.75), (6.25, 6.5)]).tolist() == [[5, 6.875], [9, 12]]


def find_active_intervals(is_active):
    """Return the starts and ends in seconds of the runs of True, at ten frames a second."""
    return np.flatnonzero(np.diff(is_active, prepend=False, append=False)).reshape(-1, 2) / 10


def test_counts_equal_those_of_sed_scores_eval(monkeypatch):
    for name in ("sed_eval", "sed_eval.util"):  # only its other metrics use these, which need an old setuptools
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    to_numpy = pd.DataFrame.to_numpy  # it cannot take the read-only arrays of pandas 3
    monkeypatch.setattr(pd.DataFrame, "to_numpy", lambda *arguments, **options: to_numpy(*arguments, **options).copy())
    reference = pytest.importorskip("sed_scores_eval.intersection_based")
    generator, totals = np.random.default_rng(0), np.zeros(2, int)
    windows = np.hanning(60), np.hanning(30)
    criteria = {"dtc_threshold": MIN_OVERLAP, "gtc_threshold": MIN_OVERLAP}
    for _ in range(20):
        truth, scores = (np.convolve(generator.standard_normal(3000), window, "same") for window in windows)
        events, scores = find_active_intervals(truth > 4) + 0.013, scores + truth / 3
        table = pd.DataFrame({"onset": np.arange(3000) / 10, "offset": np.arange(1, 3001) / 10, "dog": scores})
        labels = [(start, end, "dog") for start, end in events]
        *_, expected = reference.fscore({"a": table}, {"a": labels}, 4, **criteria)
        counts = count_detections(events, find_active_intervals(scores > 4))
        assert counts == (expected["dog"]["tps"], expected["dog"]["fps"])
        totals += counts
    assert totals.min() > 100


def make_counts(event_scores, false_scores):
    """Return the counts of one class with events and false detections of two seconds each."""
    counts = DetectionCounts.create_zeros(1)
    counts.true_positives[0] = (np.array(event_scores)[:, None] >= THRESHOLDS).sum(0)
    counts.false_positives[0] = (np.array(false_scores)[:, None] >= THRESHOLDS).sum(0)
    counts.false_positive_seconds[:] = 2 * counts.false_positives
    counts.event_counts[0], counts.event_seconds[0] = len(event_scores), 2 * len(event_scores)
    return counts


@pytest.mark.parametrize(("event_score", "false_score"), [(0.97, 0.7), (0.3, 0.05)])
def test_a_threshold_falls_between_the_scores_of_events_and_of_false_positives(event_score, false_score):
    (index,) = choose_threshold_indexes(make_counts([event_score] * 40, [false_score] * 40))
    assert false_score < THRESHOLDS[index] <= event_score


def test_a_detector_that_is_always_on_has_false_positive_time():
    events = make_intervals(*((start, start + 2) for start in range(4, 600, 10)))
    always_on = make_intervals((0, 600))
    assert count_detections(events, always_on) == (60, 0)
    assert measure_false_seconds(events, always_on) == pytest.approx(600 - 60 * 3)
    assert measure_false_seconds(events, make_intervals((3.6, 6.4), (13, 15))) == pytest.approx(0.5)


def test_a_threshold_at_which_the_detector_is_always_on_is_not_chosen():
    counts = make_counts([0.9] * 30 + [0.6] * 30, [])
    assert THRESHOLDS[choose_threshold_indexes(counts)] < 0.6
    counts.false_positive_seconds[0, THRESHOLDS <= 0.6] = 420
    assert THRESHOLDS[choose_threshold_indexes(counts)] > 0.6
