import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score
from support import SHARED, needs_shared

from earmark import score
from earmark.evaluation.classification import AveragePrecision
from earmark.runs.predictions import Predictions
from earmark.task5.metric import OfficialMetric
from earmark.task5.taxonomy import LEVELS, SONYC, read_taxonomy


def compute_reference_counts(truth, scores, complete_mask, threshold):
    """Return one category's true positives, false positives and false negatives, computed per clip with sets."""
    complete_tags = {tag for tag, is_complete in enumerate(complete_mask) if is_complete}
    totals = np.zeros(3)
    for labels, clip_scores in zip(truth, scores, strict=True):
        true_tags = {tag for tag, label in enumerate(labels) if label}
        predicted_tags = {tag for tag, value in enumerate(clip_scores) if value >= threshold}
        true, predicted = true_tags & complete_tags, predicted_tags & complete_tags
        is_x_true, is_x_predicted = bool(true_tags - complete_tags), bool(predicted_tags - complete_tags)
        totals += (
            len(true & predicted) + (is_x_true and bool(predicted or is_x_predicted) and not true & predicted),
            0 if is_x_true else len(predicted - true) + (not true and is_x_predicted and predicted != complete_tags),
            len(true - predicted) + (is_x_true and not true and not predicted and not is_x_predicted),
        )
    return totals


def compute_reference_area(counts):
    points = [(tp / max(tp + fn, 0.5), tp / max(tp + fp, 0.5)) for tp, fp, fn in counts]
    recall, precision = zip((0, 1), *sorted(points, key=lambda point: point[0]), (1, 0), strict=True)
    return np.trapezoid(precision, recall)


def compute_reference_scores(truth, scores, level):
    """Return the official scores in the order of `flatten_scores`, by evaluating every threshold separately."""
    curves = []
    for category, columns in zip(SONYC.categories, SONYC.get_category_slices(level), strict=True):
        complete_mask = category.get_complete_mask(level)
        thresholds = {1.0} | {value for value in scores[:, columns][:, complete_mask].flat if value >= 0.01}
        count_at = partial(compute_reference_counts, truth[:, columns], scores[:, columns], complete_mask)
        curves.append({threshold: count_at(threshold) for threshold in sorted(thresholds, reverse=True)})

    def get_next_counts(curve, min_threshold):
        return curve[min(threshold for threshold in curve if threshold >= min_threshold)]

    thresholds = sorted(set().union(*curves))
    micro_curve = {threshold: sum(get_next_counts(curve, threshold) for curve in curves) for threshold in thresholds}
    tp, fp, fn = get_next_counts(micro_curve, 0.5)
    micro_f1 = 2 * tp / (2 * tp + fp + fn) if tp else 0
    areas = [compute_reference_area(curve.values()) for curve in curves]
    return [compute_reference_area(micro_curve.values()), micro_f1, np.mean(areas), *areas]


def flatten_scores(scores):
    return [scores["micro_auprc"], scores["micro_f1"], scores["macro_auprc"], *scores["class_auprc"].values()]


def generate_predictions(seed):
    generator = np.random.default_rng(seed)
    clip_count = generator.integers(1, 25)
    shape, clips = (clip_count, 37), [f"{index}.wav" for index in range(clip_count)]
    truth = generator.random(shape) < generator.choice([0.03, 0.2, 0.6])
    scores = (generator.random(shape) ** generator.choice([0.3, 1, 6])).round(generator.choice([0, 1, 2, 6]))
    return Predictions(clips, np.full(clip_count, "validate"), SONYC.list_columns(), scores, truth.astype(float))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("seed", range(40))
def test_metric_equals_the_reference_implementation(seed, level):
    predictions = generate_predictions(seed).select_classes(SONYC.list_columns(level))
    expected = compute_reference_scores(predictions.truth, predictions.scores, level)
    assert flatten_scores(OfficialMetric(predictions, level).compute_scores()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_clip_weights_are_equivalent_to_resampling(seed):
    predictions = generate_predictions(seed).select_classes(SONYC.list_columns("fine"))
    rows = np.random.default_rng(seed).integers(len(predictions.clips), size=len(predictions.clips))
    weighted_scores = OfficialMetric(predictions, "fine").compute_scores(np.bincount(rows, minlength=len(rows)))
    expected = compute_reference_scores(predictions.truth[rows], predictions.scores[rows], "fine")
    assert flatten_scores(weighted_scores) == pytest.approx(expected, abs=1e-12)


def score_clips(level, *clips):
    """Return the scores at `level` of clips given as (true tag ids, scores by tag id). Other tags are 0 in both."""
    tag_ids = [name.partition("_")[0] for name in SONYC.list_columns()]
    names = [f"{index}.wav" for index in range(len(clips))]
    truth = [[int(tag in true_tags) for tag in tag_ids] for true_tags, _ in clips]
    annotations = pd.DataFrame(truth, columns=SONYC.list_columns()).add_suffix("_presence")
    score_rows = [[scores.get(tag, 0) for tag in tag_ids] for _, scores in clips]
    predictions = pd.DataFrame(score_rows, columns=SONYC.list_columns())
    annotations = annotations.assign(audio_filename=names, split="validate", annotator_id=0)
    return score(predictions.assign(audio_filename=names), annotations)[level]


def test_scores_match_a_worked_example():
    """At 1, .9, .6 and .3, (recall, precision) is (0, 0), (1/2, 1), (1/2, 1/2) and (1, 2/3)."""
    scores = score_clips("coarse", (["8"], {"8": 0.9}), ([], {"8": 0.6}), (["8"], {"8": 0.3}))
    assert scores["class_auprc"]["8"] == pytest.approx(1 / 4 + 7 / 24)
    assert scores["macro_auprc"] == pytest.approx(13 / 24 / 8)
    assert scores["micro_f1"] == 0.5  # at .6: one true positive, one false positive and one false negative
    assert scores["micro_auprc"] == pytest.approx(1 / 8 + 5 / 12)  # its ties come in the other order


def test_scores_below_the_minimum_threshold_are_ignored():
    """The second dog is never detected, so the curve falls from (1/2, 1) to (1, 0)."""
    assert score_clips("coarse", (["8"], {"8": 1}), (["8"], {"8": 0.009}))["class_auprc"]["8"] == 0.75
    assert score_clips("coarse", (["8"], {"8": 1}), (["8"], {"8": 0.01}))["class_auprc"]["8"] == 1


def test_micro_counts_use_each_categorys_next_higher_threshold():
    """F1 uses the threshold .6, and .8 for engines: two true positives, and a false negative at .4."""
    scores = score_clips("coarse", (["1", "8"], {"1": 0.8, "8": 0.6}), (["1"], {"1": 0.4}))
    assert scores["micro_f1"] == pytest.approx(4 / 5)


@pytest.mark.parametrize(
    ("true_tags", "predicted_tags", "expected_f1"),
    [
        (["1-X"], ["1-2"], 1),  # any engine tag matches a true X
        (["1-X"], ["1-X"], 1),
        (["1-X"], [], 2 / 3),  # one false negative
        (["1-1", "1-X"], ["1-2", "1-3"], 4 / 5),  # a true positive, a false negative; a true X has no false positives
        (["1-1"], ["1-X"], 2 / 3),  # a false negative, and no false positive
        ([], ["1-X"], 2 / 3),  # one false positive
        ([], ["1-1", "1-X"], 2 / 4),  # two false positives
        ([], ["1-1", "1-2", "1-3", "1-X"], 2 / 5),  # three false positives: with every complete tag, X adds none
    ],
)
def test_uncertain_tags_follow_the_official_counting_rules(true_tags, predicted_tags, expected_f1):
    """The correctly predicted dog tag adds one true positive to every case."""
    scores = score_clips("fine", ([*true_tags, "8-1"], dict.fromkeys([*predicted_tags, "8-1"], 1)))
    assert scores["micro_f1"] == pytest.approx(expected_f1)


@pytest.mark.parametrize("seed", range(10))
def test_average_precision_equals_scikit_learns(seed):
    predictions = generate_predictions(seed)
    weights = np.random.default_rng(seed).integers(3, size=len(predictions.clips))
    expected = {
        name: average_precision_score(labels, scores, sample_weight=weights)
        for name, labels, scores in zip(predictions.classes, predictions.truth.T, predictions.scores.T, strict=True)
        if labels @ weights
    }
    assert AveragePrecision(predictions).compute_by_class(weights) == pytest.approx(expected)


@needs_shared
def test_metric_equals_the_official_implementation():
    cases = json.loads((SHARED / "evaluator/expected.json").read_text())
    assert len(cases) == 8
    for name, expected in cases.items():
        scores = score(SHARED / "evaluator" / name, SHARED / expected["annotations"])
        for level in LEVELS:
            assert flatten_scores(scores[level]) == pytest.approx(flatten_scores(expected[level]), abs=1e-9), name


@needs_shared
def test_built_in_taxonomy_is_the_official_one():
    assert read_taxonomy(SHARED / "sonyc/dcase-ust-taxonomy.yaml") == SONYC
