from types import SimpleNamespace

import pytest
from support import TINY_ESC, load_recipe, run_cli

from earmark import esc
from earmark.training.loop import TimeEstimator, find_faster_recipes
from earmark.training.trainer import Trainer


def capture_estimate(monkeypatch, capsys, step_count, seconds_per_step, first_step=1, later_run_count=0):
    """Return what a `TimeEstimator` logs during 20 steps on a mock clock."""
    estimator = TimeEstimator("paper", step_count, "cpu", ["fast"], later_run_count)
    for index in range(20):
        now = 100 + index * seconds_per_step  # the first step includes 100 s of compilation
        monkeypatch.setattr("earmark.training.loop.time.monotonic", lambda now=now: now)
        estimator.record_step(first_step + index)
    return capsys.readouterr().err


def test_estimate_is_logged_once_and_only_for_a_long_run(monkeypatch, capsys):
    assert capture_estimate(monkeypatch, capsys, 100, 1) == ""
    message = capture_estimate(monkeypatch, capsys, 1800, 1)
    assert message.count("about 30 minutes") == 1
    assert "fast" not in message


def test_estimate_over_an_hour_suggests_faster_recipes(monkeypatch, capsys):
    assert "about 10.0 hours" in (message := capture_estimate(monkeypatch, capsys, 3000, 12))
    assert "Faster recipes: fast" in message
    names = ["audioset", "fast", "paper"]
    recipes = [load_recipe(name, esc.RECIPES, 5, ["name=mine"]) for name in names]
    assert [find_faster_recipes(recipe, names) for recipe in recipes] == [[], ["audioset"], ["audioset", "fast"]]
    assert find_faster_recipes(recipes[2], ["fast"]) == ["fast"]


def test_estimate_includes_the_later_runs_of_a_sweep(monkeypatch, capsys):
    message = capture_estimate(monkeypatch, capsys, 60, 1, later_run_count=9)
    assert "about 54 seconds, and the whole sweep up to 10 minutes" in message


def test_estimate_of_a_resumed_run_counts_only_the_remaining_steps(monkeypatch, capsys):
    assert "about 10 minutes" in capture_estimate(monkeypatch, capsys, 1800, 1, first_step=1201)


@pytest.mark.parametrize(("trained_folds", "expected"), [(None, "16 minutes"), ("1", "10 minutes")])
def test_estimate_covers_every_untrained_fold(esc_data, monkeypatch, trained_folds, expected):
    command = ["esc", "esc10", "--data", esc_data, *TINY_ESC, "--out", "run"]
    if trained_folds:
        run_cli(*command, "--folds", trained_folds)

    clock, original_step = [0], Trainer.step

    def run_one_minute_step(*arguments):
        clock[0] += 60
        return original_step(*arguments)

    monkeypatch.setattr(Trainer, "step", run_one_minute_step)
    monkeypatch.setattr("earmark.training.loop.time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert f"about {expected}" in run_cli(*command).err  # six steps per fold, minus the two completed
