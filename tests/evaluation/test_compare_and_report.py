import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import SHARED, TINY_TASK5, get_cell, needs_shared, run_cli, run_cli_expecting_error, run_compare

from earmark import score
from earmark.evaluation.bootstrap import BootstrapEstimate
from earmark.evaluation.classification import AveragePrecision
from earmark.evaluation.figures import plot_confusion_matrix
from earmark.runs.predictions import Predictions
from earmark.runs.run import Run

MACHINERY, NON_MACHINERY = "2_machinery-impact", "3_non-machinery-impact"


def test_unknown_data_is_never_ranked_with_published_scores(finished_run, trained_run):
    table = run_compare(finished_run, trained_run)
    scores = [json.loads((run / "scores.json").read_text()) for run in (finished_run, trained_run)]
    stored = [run_scores["fine"]["micro_auprc"] for run_scores in scores]
    assert get_cell(table, "Fine level", "steps=400", "Micro AUPRC") == pytest.approx(stored[1], abs=1e-6)
    paired = get_cell(table, "Paired differences, fine", "steps=400 minus steps=12", "Micro AUPRC")
    assert paired == pytest.approx(stored[1] - stored[0], abs=1e-6)
    assert not table.column.str.contains("diff").any()
    assert table[table.row.str.contains("Adapa", na=False)].table.str.contains("not comparable").all()
    assert "`eval`" in run_cli_expecting_error("compare", trained_run, "--split", "evaluation")


@needs_shared
@pytest.mark.parametrize("is_corrected", [False, True])
def test_the_2019_release_is_compared_under_the_older_labels(tmp_path, is_corrected):
    old_labels = pd.read_csv(SHARED / "sonyc/annotations-v0.2.csv", low_memory=False)
    new_labels = old_labels.assign(**{f"{MACHINERY}_presence": old_labels.filter(regex="^2-.*presence").max(axis=1)})
    (new_labels if is_corrected else old_labels).to_csv("annotations.csv", index=False)
    predictions = pd.read_csv(SHARED / "evaluator/real-system.csv")
    mapped = predictions.assign(**{MACHINERY: predictions[[MACHINERY, NON_MACHINERY]].max(axis=1)})
    table, name = run_compare(SHARED / "evaluator/real-system.csv", "--data", tmp_path), "real-system.csv"

    expected_auprc = score(mapped, old_labels)["coarse"]["micro_auprc"]
    corrected_f1 = score(predictions, new_labels)["coarse"]["micro_f1"]
    assert get_cell(table, "Coarse", name, "Micro AUPRC") == pytest.approx(expected_auprc, abs=1e-6)
    assert get_cell(table, "Coarse", name, "Micro diff") == pytest.approx(expected_auprc - 0.762, abs=1e-6)
    assert get_cell(table, "Coarse", f"{name}, corrected labels", "Micro F1") == pytest.approx(corrected_f1, abs=1e-6)
    assert get_cell(table, "Fine", "TFSANN", "Macro diff") == pytest.approx(0.465 - 0.427)
    assert get_cell(table, "Average precision by fine", "5-3_siren", "TFSANN paper, any vote") == 0.915
    assert not table.table.str.contains("not comparable").any()

    new_labels.loc[new_labels.index[new_labels.annotator_id == 0][0], "5-3_siren_presence"] = 1
    new_labels.to_csv("annotations.csv", index=False)
    assert not run_compare(SHARED / "evaluator/real-system.csv", "--data", tmp_path).column.str.contains("diff").any()


def test_intervals_match_the_normal_approximation_and_differences_are_paired(monkeypatch):
    monkeypatch.setattr("earmark.evaluation.bootstrap.RESAMPLE_COUNT", 1000)
    values = np.random.default_rng(1).standard_normal(400)
    first = BootstrapEstimate.from_statistic(lambda weights: [np.average(values, weights=weights)], 400)
    second = BootstrapEstimate.from_statistic(lambda weights: [np.average(values + 1, weights=weights)], 400)
    low, high = first.summarize()[0].interval
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert (second - first).summarize()[0].interval == pytest.approx((1, 1))


def test_the_report_renders_offline_in_wide_and_narrow_viewports(
    page, trained_run, finished_run, tmp_path, real_figures
):
    run = tmp_path / "<img src=x onerror=alert(1)> $a^$"
    run_cli("ensemble", trained_run, finished_run, "--out", run)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    assert page.inner_text("h1") == run.name
    assert {"Comparison", "Curves", "Masks", "Worst errors", "By tag"} <= set(page.locator("h2").all_inner_texts())
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 9
    assert len([url for url in requests if not url.startswith("data:")]) == 1
    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("release", ["unknown", "sonyc-2019"])
def test_comparisons_with_published_scores_include_caveats(sonyc, tmp_path, monkeypatch, release):
    for module in ("data", "task"):
        monkeypatch.setattr(f"earmark.task5.{module}.detect_release", lambda *arguments: release)
    monkeypatch.setattr("earmark.task5.stages.CLIP_COUNTS", {})
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--out", "tuned")
    untuned_overrides = ["--set=odds=1", "--set=fine_odds=", "--set=targets=mean"]
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *untuned_overrides, "--out=plain")
    run_cli("eval", "--reuse", "--device", "cpu")
    table = run_compare("tuned", "plain")
    assert table.value.str.contains("the scores of targets=shared, odds=2, fine_odds=4 are").any()
    assert ["labels in view" in (tmp_path / run / "report.html").read_text() for run in ("tuned", "plain")] == [1, 0]
    assert run_compare("plain", "--split", "test").value.str.contains("lacks three systems").any()


def test_intervals_over_seeds_are_bounded_and_a_trained_run_exceeds_chance(finished_run, trained_run, tmp_path):
    second_seed = Run.open(shutil.copytree(finished_run, tmp_path / "second"))
    second_seed.update(seed=1)
    shutil.copy(trained_run / "validate.csv", second_seed.directory)
    table = run_compare(finished_run, second_seed.directory, trained_run)
    levels, pairs = (table[table.table.str.startswith(title)] for title in ("Coarse level", "Paired differences"))
    assert (levels.low.min(), levels.high.max(), pairs.low.min(), pairs.high.max()) == (0, 1, -1, 1)
    chance_auprc = get_cell(table, "Coarse", "Chance (class prior)", "Micro AUPRC")
    assert chance_auprc < get_cell(table, "Coarse", "steps=400", "Micro AUPRC")


def test_chance_has_the_frequency_of_each_class_as_its_average_precision():
    truth = np.array([[1, 1], [0, 1], [0, np.nan], [0, 0]])
    predictions = Predictions(list("abcd"), np.full(4, "1"), ["x", "y"], np.zeros((4, 2)), truth)
    by_class = AveragePrecision(predictions.predict_class_prior()).compute_by_class()
    assert by_class == pytest.approx({"x": 1 / 4, "y": 2 / 3})


def test_the_confusion_matrix_counts_clips_that_reach_no_threshold():
    truth, decisions = np.array([[1.0, 0], [0, 1], [0, 1]]), np.array([[1, 0], [0, 1], [0, 0]], bool)
    predictions = Predictions(list("abc"), np.full(3, "1"), ["x", "y"], truth, truth, False, decisions)
    _, counts = plot_confusion_matrix(predictions)
    assert counts[counts.clips > 0].values.tolist() == [["x", "x", 1], ["y", "y", 1], ["y", "(no class)", 1]]


def test_a_category_without_positives_shows_its_count_with_its_auprc(finished_run):
    truth = pd.read_csv(finished_run / "truth.csv")
    truth[truth.filter(regex="^8.*presence").columns] = 0
    truth.to_csv("truth.csv", index=False)
    output = run_cli("score", finished_run / "validate.csv", "truth.csv").out
    assert next(line for line in output.splitlines() if "8 dog" in line).split()[-3:] == ["0.000", "0.000", "0"]
    assert "no positive clips" in output
