import json

import numpy as np
import pandas as pd
import pytest
from support import run_cli, run_cli_expecting_error

from earmark import score
from earmark.task5.taxonomy import LEVELS, SONYC

INVALID_SCORES = (np.nan, "NaN", "inf", 1.2, -0.1, "high")


@pytest.fixture
def tables(finished_run):
    return pd.read_csv(finished_run / "validate.csv"), pd.read_csv(finished_run / "truth.csv")


def test_command_api_and_stored_scores_are_equal(finished_run, tables):
    printed = json.loads(run_cli("score", finished_run / "validate.csv", finished_run / "truth.csv", "--json").out)
    stored = json.loads((finished_run / "scores.json").read_text())
    predictions, truth = tables
    shuffled = predictions.sample(frac=1, random_state=0).set_index("audio_filename")
    assert printed == score(shuffled, truth) == {level: stored[level] for level in LEVELS}
    assert score(finished_run / "evaluation.csv", truth, split="test") == stored["test"]


def test_predictions_with_one_level_are_scored_only_at_that_level(tables):
    predictions, truth = tables
    coarse = predictions[["audio_filename", *SONYC.list_columns("coarse")]]
    assert score(coarse, truth) == {"coarse": score(predictions, truth)["coarse"]}


def make_dog_score_setter(value):
    return lambda frame: frame.assign(**{"8_dog": [0.5, value, *[0.5] * (len(frame) - 2)]})


@pytest.mark.parametrize(
    ("corrupt", "expected_fragments"),
    [
        (lambda frame: frame.drop(columns="5-3_siren"), ["5-3_siren"]),
        (lambda frame: frame.drop(index=2), ["missing", "validate_002.wav"]),
        (lambda frame: pd.concat([frame, frame.iloc[[3]]]), ["more than one row", "validate_003.wav"]),
        (lambda frame: frame.replace("validate_004.wav", "other.wav"), ["other.wav", "validate_004.wav"]),
        *((make_dog_score_setter(value), ["8_dog", "validate_001.wav"]) for value in INVALID_SCORES),
    ],
)
def test_invalid_predictions_are_rejected_with_the_clip_or_column_name(
    finished_run, tables, corrupt, expected_fragments
):
    corrupt(tables[0]).to_csv("bad.csv", index=False)
    message = run_cli_expecting_error("score", "bad.csv", finished_run / "truth.csv")
    assert all(fragment in message for fragment in ["bad.csv", *expected_fragments]), message


def test_old_machinery_labels_are_scored_as_given_and_corrected(finished_run, tables):
    predictions, truth = tables
    correct_scores = score(predictions, truth)
    truth["2_machinery-impact_presence"] |= truth["3_non-machinery-impact_presence"]
    old_scores = score(predictions, truth)
    assert "coarse_corrected" not in correct_scores
    assert old_scores["coarse_corrected"] == correct_scores["coarse"] != old_scores["coarse"]
    truth.to_csv("old.csv", index=False)
    assert "before v0.4" in run_cli("score", finished_run / "validate.csv", "old.csv").out


def test_unverified_clips_of_the_split_are_not_scored(tables):
    predictions, truth = tables
    truth = truth[(truth.audio_filename != "validate_000.wav") | (truth.annotator_id != 0)]
    assert score(predictions, truth) == score(predictions.drop(index=0), truth)
