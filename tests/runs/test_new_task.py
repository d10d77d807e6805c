"""Runs the example task in new_task/ through every command that is not specific to Task 5."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import get_cell, read_scores, run_cli, run_cli_expecting_error, run_compare

from earmark import load, tasks
from earmark.data.synthesis import write_synthetic_clip


@pytest.fixture
def machine_data(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(Path(__file__).parent / "new_task")])
    generator = np.random.default_rng(0)
    for index in range(60):
        name, voices = ("bad", [(0, 1), (3, 1)]) if index % 2 else ("good", [(0, 1)])
        split = "train" if index < 30 else "validate"
        write_synthetic_clip(tmp_path / "factory" / split / f"{name}-{index}.wav", 1, voices, generator)
    yield tmp_path / "factory"
    sys.modules.pop("earmark.tasks.machines", None)


def read_run_table(run, name="predictions"):
    return pd.read_csv(f"{run}/{name}.csv", index_col=[0, 1])


def test_a_new_task_is_trained_compared_combined_and_reported(machine_data):
    train_command = ["train", machine_data, "--task", "machines", "--device", "cpu"]
    assert "Fault detection" in run_cli(*train_command, "--out", "trained").out
    run_cli(*train_command, "--set", "steps=1", "--set", "learning_rate=1e-6", "--out", "untrained")
    run_cli("ensemble", "trained", "untrained", "--out", "both")
    runs = ("trained", "untrained", "both")
    aucs = {run: roc_auc_score(read_run_table(run, "truth"), read_run_table(run)) for run in runs}
    assert {run: read_scores(run)["auc"] for run in aucs} == pytest.approx(aucs)
    assert aucs["trained"] > 0.95 > aucs["untrained"]
    mean_scores = (read_run_table("trained") + read_run_table("untrained")) / 2
    assert np.allclose(read_run_table("both"), mean_scores, atol=1e-6)

    table = run_compare(*aucs)
    assert get_cell(table, "Fault detection", "both", "AUC diff") == pytest.approx(aucs["both"] - 0.5, abs=1e-6)
    (difference,) = table[table.row.str.fullmatch("steps=1, .* minus steps=.*", na=False)].value
    assert float(difference) == pytest.approx(aucs["untrained"] - aucs["trained"], abs=1e-6)
    report = Path("both/report.html").read_text()
    assert all(text in report for text in ("Fault detection", "Guessing", f"<td>{aucs['both']:.3f} [", "Masks"))
    stored_score = read_run_table("both").loc["bad-31.wav"].iat[0, 0]
    scores = load("both", "cpu").scores(machine_data / "validate/bad-31.wav")
    assert scores == {"faulty": pytest.approx(stored_score, abs=1e-5)}


def test_a_run_cannot_name_a_module_to_import(finished_run, tmp_path):
    (tmp_path / "run").mkdir()
    manifest = (finished_run / "run.yaml").read_text()
    (tmp_path / "run/run.yaml").write_text(manifest.replace("track: task5", "track: cli"))
    assert "no task named cli" in run_cli_expecting_error("compare", "run")
