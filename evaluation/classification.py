"""The default metrics: accuracy for single-label data, and average precision and F1 for multi-label data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from earmark.data import TEST
from earmark.runs.predictions import Predictions
from earmark.runs.task import ClipWeights, Metric, Sections, System, Task
from earmark.utils.result_tables import ResultTable, Row, Score, to_percent

THRESHOLDS_NOTE = (
    "A class is predicted where it reaches its threshold, as in `tag --timeline`. No fold is scored at thresholds that"
    " were chosen on it."
)


class AveragePrecision:
    """Each class's average precision. The clips are sorted once, so that resamples are fast to score."""

    def __init__(self, predictions: Predictions) -> None:
        self._unit_weights = np.ones(len(predictions.clips), np.int64)
        self._rankings = {}
        columns = predictions.is_present.T, predictions.is_known.T, predictions.scores.T
        for name, is_present, is_known, scores in zip(predictions.classes, *columns, strict=True):
            order = np.argsort(-scores)
            order = order[is_known[order]]
            positives = order[is_present[order]]
            # How many clips, and how many positive ones, score at least as high as each positive one.
            ranks = [np.searchsorted(-scores[indexes], -scores[positives], "right") for indexes in (order, positives)]
            self._rankings[name] = (order, positives, *ranks)

    def compute_by_class(self, weights: ClipWeights | None = None) -> dict[str, float]:
        """Return the average precision of each class with a positive clip. `weights` are the clips' repeat counts."""
        weights = self._unit_weights if weights is None else weights
        average_precisions = {}
        for name, (order, positives, overall_ranks, positive_ranks) in self._rankings.items():
            if (positive_weights := weights[positives]).any():
                true_positives = positive_weights.cumsum()[positive_ranks - 1]
                precisions = true_positives / np.maximum(weights[order].cumsum()[overall_ranks - 1], 1)
                average_precisions[name] = float(np.average(precisions, weights=positive_weights))
        return average_precisions


def _is_correct(predictions: Predictions) -> np.ndarray:
    """Return whether each clip is predicted correctly in every class that is annotated for it."""
    return np.asarray(((predictions.is_predicted == predictions.is_present) | ~predictions.is_known).all(1))


def _compute_accuracies(predictions: Predictions) -> dict[str, Any]:
    """Return the accuracy entries of scores.json: each fold's, and their mean and standard deviation."""
    folds = predictions.group_by_fold()
    by_fold = {"all" if name == TEST else name: _is_correct(fold).mean() for name, fold in folds.items()}
    scores = {"accuracy": np.mean(list(by_fold.values())), "folds": by_fold}
    if len(by_fold) > 1:
        scores["deviation"] = np.std(list(by_fold.values()), ddof=1)
    if predictions.decisions is not None and not predictions.multilabel:
        scores["top_class_accuracy"] = _compute_accuracies(replace(predictions, decisions=None))["accuracy"]
    return scores


def _build_accuracy_metric(predictions: Predictions) -> Metric:
    """Return the metric of accuracy in percent, in which every fold has the same weight."""
    _, fold_indexes, fold_sizes = np.unique(predictions.splits, return_inverse=True, return_counts=True)
    is_correct, clip_weights = _is_correct(predictions), 1 / fold_sizes[fold_indexes]
    scores = _compute_accuracies(predictions)
    details: Row = {}
    if "top_class_accuracy" in scores:
        details["Top class"] = to_percent(scores["top_class_accuracy"])
    if "deviation" in scores:
        details["Deviation"] = to_percent(scores["deviation"])
        details |= {f"Fold {fold}": to_percent(accuracy) for fold, accuracy in scores["folds"].items()}

    def measure_accuracy(weights: ClipWeights) -> list[float]:
        return [100 * np.average(is_correct, weights=weights * clip_weights)]

    return Metric("Accuracy in percent", ["Accuracy"], measure_accuracy, 2, details, best=100)


def _build_multilabel_metric(predictions: Predictions) -> Metric:
    average_precision, is_present = AveragePrecision(predictions), predictions.is_present
    is_predicted = predictions.is_predicted & predictions.is_known
    true_positives, f1_denominators = (is_predicted & is_present).sum(1), is_predicted.sum(1) + is_present.sum(1)

    def measure_scores(weights: ClipWeights) -> list[float]:
        by_class = average_precision.compute_by_class(weights).values()
        micro_f1 = 2 * (true_positives @ weights) / max(1, f1_denominators @ weights)
        return [sum(by_class) / max(1, len(by_class)), micro_f1]

    return Metric("Scores", ["Mean average precision", "Micro F1"], measure_scores, best=1)


def _build_class_table(predictions: Predictions) -> ResultTable:
    rows: list[Row] = []
    average_precisions = AveragePrecision(predictions).compute_by_class()
    columns = predictions.is_present.T, (predictions.is_predicted & predictions.is_known).T
    for name, is_present, is_predicted in zip(predictions.classes, *columns, strict=True):
        row: Row = {
            "Class": name,
            "Clips": str(is_present.sum()),
            "Recall": Score(is_predicted[is_present].mean()) if is_present.any() else "",
            "Precision": Score(is_present[is_predicted].mean()) if is_predicted.any() else "",
            "Average precision": Score(average_precisions[name]) if is_present.any() else "",
        }
        rows.append(row)
    return ResultTable("By class", rows)


class Classification(Task):
    """A task with the default metrics and report sections."""

    def metrics(self, predictions: Predictions) -> list[Metric]:
        return [
            _build_multilabel_metric(predictions) if predictions.multilabel else _build_accuracy_metric(predictions)
        ]

    def compute_scores(self, predictions: Predictions) -> dict[str, Any]:
        if predictions.multilabel:
            return _compute_accuracies(predictions) | super().compute_scores(predictions)
        return _compute_accuracies(predictions)

    @classmethod
    def headlines(cls, scores: dict[str, Any]) -> dict[str, float]:
        name = "mean_average_precision" if "mean_average_precision" in scores else "accuracy"
        return {name: float(scores[name])}

    def list_caveats(self, systems: Sequence[System], metric: str) -> list[str]:
        names = [system.name for system in systems if system.predictions.decisions is not None]
        if 0 < len(names) < len(systems):
            return [f"For {', '.join(names)} only: {THRESHOLDS_NOTE} The others use the top class, or 0.5."]
        return [THRESHOLDS_NOTE] if names else []

    def sections(self, predictions: Predictions) -> Sections:
        from earmark.evaluation.figures import plot_confusion_matrix

        charts = {} if predictions.multilabel else {"Confusion matrix": plot_confusion_matrix(predictions)}
        return Sections(predictions, charts, [_build_class_table(predictions)])
