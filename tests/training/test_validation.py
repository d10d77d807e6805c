from pathlib import Path

import pandas as pd
import pytest
from support import TINY_TASK5, are_weights_equal, read_scores, read_weights, run_cli

from earmark.training import loop

# This network counts its calls and draws random numbers, even in inference.
STATEFUL_NETWORK_SOURCE = """
import torch

class Net(torch.nn.Linear):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return super().forward(x + torch.randn_like(x) / self.call_count)
"""


@pytest.mark.parametrize("network_options", [[], ["--network", "net.py:Net"]])
def test_validation_runs_ten_times_and_does_not_change_the_weights(sonyc, network_options):
    Path("net.py").write_text(STATEFUL_NETWORK_SOURCE)
    command = ["dev", "--data", sonyc, *TINY_TASK5, *network_options, "--set", "steps=50"]
    run_cli(*command, "--out", "on")
    run_cli(*command, "--no-curve", "--out", "off")
    assert are_weights_equal(read_weights(Path("on")), read_weights(Path("off")))
    curve = pd.read_csv("on/history.csv").dropna()
    assert curve.step.tolist() == list(range(5, 51, 5))
    assert curve.fine_micro_auprc.iloc[-1] == pytest.approx(read_scores("on")["fine"]["micro_auprc"], abs=1e-6)
    assert "fine_micro_auprc" not in pd.read_csv("off/history.csv")
    assert "Held-out coarse micro AUPRC" in Path("on/report.html").read_text()


def test_a_validation_score_equals_the_score_of_a_run_that_ends_at_that_step(sonyc):
    command = ["dev", "--data", sonyc, *TINY_TASK5, "--set", "schedule=staircase"]
    run_cli(*command, "--set", "steps=50", "--out", "long")
    run_cli(*command, "--set", "steps=20", "--out", "short")
    score = pd.read_csv("long/history.csv").set_index("step").coarse_micro_auprc[20]
    assert score == pytest.approx(read_scores("short")["coarse"]["micro_auprc"], abs=1e-6)


def test_validation_never_uses_the_evaluation_clips(finished_run):
    assert set(pd.read_csv(finished_run / "history.csv").dropna().stage) == {"dev"}


@pytest.mark.parametrize(("validation_seconds", "expected_count"), [(1, 9), (20, 3), (200, 0)])
def test_validation_is_skipped_to_stay_within_the_time_budget(monkeypatch, validation_seconds, expected_count):
    """The run has 1,000 steps of one second each."""
    clock = [0]
    monkeypatch.setattr(loop.time, "monotonic", lambda: clock[0])

    def compute_scores():
        clock[0] += validation_seconds
        return {"score": 1}

    schedule = loop.ValidationSchedule()
    scheduler = loop.ValidationScheduler(compute_scores, schedule, 1000, cost_in_steps=validation_seconds)
    results = [scheduler.validate(step + clock[0], step) for step in sorted(scheduler.due_steps)]
    assert sum(map(bool, results)) == expected_count
    assert clock[0] < 100
