"""The official metric of DCASE 2019 Task 5, as docs/formats.md specifies it. It is not average precision.

As the threshold decreases, a clip's counts change only at that clip's scores. Each score is therefore paired with its
change in the counts, the scores are sorted once, and cumulative sums give the counts at every threshold.
"""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from earmark.runs.predictions import FloatArray, Predictions
from earmark.task5.taxonomy import SONYC, Level, Taxonomy

MIN_THRESHOLD = 0.01
F1_THRESHOLD = 0.5
HEADLINE_TITLES = {"micro_auprc": "Micro AUPRC", "micro_f1": "Micro F1", "macro_auprc": "Macro AUPRC"}
Counts = NDArray[np.int64]  # true positives, false positives and false negatives, along the first axis


class LevelScores(TypedDict):
    micro_auprc: float
    micro_f1: float
    macro_auprc: float
    class_auprc: dict[str, float]


@dataclass(frozen=True)
class PrecisionRecallCurve:
    thresholds: FloatArray
    counts: Counts

    def compute_points(self) -> tuple[FloatArray, FloatArray]:
        """Return recall and precision with the curve's end points, sorted by recall. Ties keep the threshold order."""
        true_positives, false_positives, false_negatives = self.counts
        recall = true_positives / np.maximum(true_positives + false_negatives, 0.5)
        precision = true_positives / np.maximum(true_positives + false_positives, 0.5)
        order = recall.argsort(kind="stable")
        return np.concatenate(([0], recall[order], [1])), np.concatenate(([1], precision[order], [0]))

    def compute_area(self) -> float:
        recall, precision = self.compute_points()
        return float(((recall[1:] - recall[:-1]) * (precision[1:] + precision[:-1])).sum() / 2)


def _count_top_k_outcomes(
    truth: NDArray[np.bool_], scores: FloatArray, is_complete: NDArray[np.bool_]
) -> tuple[Counts, NDArray[np.intp]]:
    """Return each clip's counts when its top k tags are predicted, and its tag indexes by decreasing score.

    `truth` and `scores` are [clips, tags] for one category, and `is_complete` is False for its X tag. The counts are
    [3, clips, tags + 1], for k from 0 to the number of tags.
    """
    order = np.argsort(-scores, axis=1)

    def count_cumulatively(flags: NDArray[np.bool_]) -> Counts:
        return np.hstack([np.zeros((len(flags), 1), np.int64), flags.cumsum(1)])

    predicted_count = count_cumulatively(is_complete[order])
    is_x_predicted = count_cumulatively(~is_complete[order]) > 0
    correct_count = count_cumulatively(np.take_along_axis(truth & is_complete, order, 1))
    true_count, is_x_true = correct_count[:, -1:], (truth & ~is_complete).any(1, keepdims=True)
    has_prediction = (predicted_count > 0) | is_x_predicted
    true_positives = correct_count + (is_x_true & has_prediction & (correct_count == 0))
    is_x_wrong = (true_count == 0) & is_x_predicted & (predicted_count < is_complete.sum())
    false_positives = np.where(is_x_true, 0, predicted_count - correct_count + is_x_wrong)
    false_negatives = true_count - correct_count + (is_x_true & (true_count == 0) & ~has_prediction)
    return np.stack([true_positives, false_positives, false_negatives]), order


def _find_last_occurrences(values: FloatArray) -> NDArray[np.intp]:
    """Return the index of the last occurrence of each distinct value in a sorted array."""
    return np.flatnonzero(np.append(values[1:] != values[:-1], True))


class _CategoryCounts:
    """One category's scores in decreasing order, each with its change in the counts when the threshold reaches it."""

    def __init__(self, truth: NDArray[np.bool_], scores: FloatArray, is_complete: NDArray[np.bool_]) -> None:
        counts, order = _count_top_k_outcomes(truth, scores, is_complete)
        ranked_scores = np.take_along_axis(scores, order, 1).ravel()
        kept_indexes = np.flatnonzero(ranked_scores >= MIN_THRESHOLD)
        sorted_indexes = kept_indexes[np.argsort(-ranked_scores[kept_indexes])]
        self.initial_false_negatives = counts[2, :, 0]
        self.scores, self.clip_indexes = ranked_scores[sorted_indexes], sorted_indexes // len(is_complete)
        self.count_changes = np.diff(counts).reshape(3, -1).take(sorted_indexes, 1)
        self.is_threshold = is_complete[order].ravel()[sorted_indexes]

    def compute_curve(self, weights: NDArray[np.int64]) -> PrecisionRecallCurve:
        """Return the curve by decreasing threshold, with each clip counted `weights` times."""
        score_weights = weights[self.clip_indexes]
        thresholds = np.append(1.0, self.scores[self.is_threshold & (score_weights > 0)])
        thresholds = thresholds[_find_last_occurrences(thresholds)]
        totals = np.zeros((3, len(self.scores) + 1), np.int64)
        totals[2, 0] = self.initial_false_negatives @ weights
        np.multiply(self.count_changes, score_weights, out=totals[:, 1:])
        predicted_counts = np.searchsorted(-self.scores, -thresholds, "right")
        return PrecisionRecallCurve(thresholds, totals.cumsum(1).take(predicted_counts, 1))


def _compute_micro_curve(curves: list[PrecisionRecallCurve]) -> PrecisionRecallCurve:
    """Return the curve of the counts summed over all categories, by increasing threshold."""
    thresholds = np.concatenate([curve.thresholds for curve in curves])
    count_changes = []
    for curve in curves:
        count_changes += [curve.counts[:, :1], curve.counts[:, 1:] - curve.counts[:, :-1]]
    order = np.argsort(-thresholds, kind="stable")  # fast, because it only merges sorted sequences
    indexes = _find_last_occurrences(thresholds[order])[::-1]
    counts = np.hstack(count_changes).take(order, 1).cumsum(1).take(indexes, 1)
    return PrecisionRecallCurve(thresholds[order[indexes]], counts)


class OfficialMetric:
    """The official metric at one level. `weights` is the multiplicity of each clip, as in a bootstrap resample."""

    def __init__(self, predictions: Predictions, level: Level, taxonomy: Taxonomy = SONYC) -> None:
        level_predictions = predictions.select_classes(taxonomy.list_columns(level))
        labels, scores = level_predictions.is_present, level_predictions.scores
        self._unit_weights = np.ones(len(labels), np.int64)
        self._category_counts: dict[str, _CategoryCounts] = {}
        for category, columns in zip(taxonomy.categories, taxonomy.get_category_slices(level), strict=True):
            is_complete = np.array(category.get_complete_mask(level))
            self._category_counts[category.id] = _CategoryCounts(labels[:, columns], scores[:, columns], is_complete)

    def compute_curves(self, weights: NDArray[np.int64] | None = None) -> dict[str, PrecisionRecallCurve]:
        weights = self._unit_weights if weights is None else weights
        return {category_id: counts.compute_curve(weights) for category_id, counts in self._category_counts.items()}

    def compute_scores(self, weights: NDArray[np.int64] | None = None) -> LevelScores:
        curves = self.compute_curves(weights)
        micro_curve = _compute_micro_curve(list(curves.values()))
        f1_index = np.searchsorted(micro_curve.thresholds, F1_THRESHOLD)
        true_positives, false_positives, false_negatives = micro_curve.counts[:, f1_index].tolist()
        areas = {category_id: curve.compute_area() for category_id, curve in curves.items()}
        return {
            "micro_auprc": micro_curve.compute_area(),
            "micro_f1": 2 * true_positives / max(2 * true_positives + false_positives + false_negatives, 1),
            "macro_auprc": sum(areas.values()) / len(areas),
            "class_auprc": areas,
        }

    def compute_headlines(self, weights: NDArray[np.int64]) -> list[float]:
        scores = self.compute_scores(weights)
        return [scores["micro_auprc"], scores["micro_f1"], scores["macro_auprc"]]
