import numpy as np
import pandas as pd
import pytest
from support import SHARED, needs_shared

from earmark.runs.predictions import Predictions
from earmark.task5.annotations import Annotations, read_annotations
from earmark.task5.data import compute_targets
from earmark.task5.metric import OfficialMetric
from earmark.task5.taxonomy import SONYC, Labels


def test_targets_skip_unannotated_cells_and_derive_coarse_labels():
    fine = np.zeros((4, 29))
    fine[0, 0], fine[2, :4], fine[3, 9] = 1, -1, 1
    presence = Labels(["a"] * 4, {"fine": fine, "coarse": np.ones((4, 8))})
    annotations = Annotations("", np.array(["validate"] * 4), np.array([5, 6, -1, 0]), presence)
    mean, verified = compute_targets(annotations, "mean"), compute_targets(annotations, "verified")
    assert mean.levels["fine"][0, [0, 9]] == pytest.approx([1 / 3, 1 / 4])
    assert mean.levels["coarse"][0] == pytest.approx([1 / 3, 0, 1 / 4, 0, 0, 0, 0, 0])
    assert verified.levels["coarse"][0].tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


@needs_shared
@pytest.mark.parametrize(("name", "has_machinery_error"), [("v0.2", True), ("v0.4-part", False), ("v2-sample", False)])
def test_real_annotations_are_read(name, has_machinery_error):
    annotations = read_annotations(SHARED / f"sonyc/annotations-{name}.csv")
    targets = compute_targets(annotations, "mean").to_matrix()
    assert annotations.has_machinery_error() == has_machinery_error
    rows = pd.read_csv(SHARED / f"sonyc/annotations-{name}.csv", low_memory=False)
    sirens = rows["5-3_siren_presence"].replace(-1, np.nan).groupby(rows.audio_filename).mean()
    assert targets[:, SONYC.list_columns().index("5-3_siren")] == pytest.approx(sirens.fillna(0).to_numpy())


@pytest.mark.parametrize(("vote_count", "fine", "coarse"), [(0, 0, 0), (1, 0.4, 0.65), (2, 0.8, 0.95), (3, 1, 1)])
def test_votes_map_to_the_documented_probabilities(vote_count, fine, coarse):
    presence = np.zeros((3, 29))
    presence[:vote_count, -1] = 1
    annotations = Annotations("", np.array(["train"] * 3), np.array([1, 2, 3]), Labels(["a"] * 3, {"fine": presence}))
    targets = compute_targets(annotations, "verified")
    assert targets.levels["fine"][0] == pytest.approx([0] * 28 + [fine])
    assert targets.levels["coarse"][0] == pytest.approx([0] * 7 + [coarse])


def test_category_probability_is_distributed_among_its_tags():
    """Two clips agree on a large engine, and a third has an engine of uncertain size."""
    presence = np.zeros((3, 29))
    presence[:2, 2] = presence[2, 3] = 1
    labels = Labels(["a", "b", "c"], {"fine": presence})
    targets = compute_targets(Annotations("", np.array(["train"] * 3), np.array([1, 1, 1]), labels), "shared")
    assert targets.levels["fine"][:, :5].tolist() == [[0, 0, 1, 0, 0]] * 2 + [[0, 0, 1, 1, 0]]


@needs_shared
@pytest.mark.parametrize(
    ("name", "split", "expected_areas"), [("v0.2", "validate", [0.903, 0.919]), ("v0.4-part", "test", [0.947, 0.955])]
)
def test_volunteer_targets_reach_the_documented_auprc_against_verified_labels(name, split, expected_areas):
    annotations = read_annotations(SHARED / f"sonyc/annotations-{name}.csv").select_splits([split])
    truth = annotations.get_truth(split)
    volunteer_annotations = annotations.select_rows(~annotations.verified_mask)
    splits, classes = np.array([split] * len(truth.clips)), SONYC.list_columns("fine")
    for method, area in zip(("verified", "shared"), expected_areas, strict=True):
        targets = compute_targets(volunteer_annotations, method).select_clips(truth.clips).to_matrix("fine")
        predictions = Predictions(truth.clips, splits, classes, targets, truth.to_matrix("fine"), True)
        assert OfficialMetric(predictions, "fine").compute_scores()["micro_auprc"] == pytest.approx(area, abs=5e-4)
