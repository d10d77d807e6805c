import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pypdf import PdfReader
from scipy import stats
from support import (
    TINY_TASK5,
    get_cell,
    load_recipe,
    read_scores,
    run_cli,
    run_cli_expecting_error,
    run_compare,
    unpack_run,
)

import earmark
from earmark.evaluation.bootstrap import BootstrapEstimate
from earmark.runs.overrides import parse_grid
from earmark.runs.run import Run, find_latest_run
from earmark.tasks.own import Own
from earmark.utils.files import lock_directory

LOW_LEARNING_RATE, HIGH_LEARNING_RATE = "learning_rate=0.0001", "learning_rate=0.02"
# The DCASE template's page geometry, on a document class that every TeX distribution has.
LATEX_DOCUMENT = r"""
\documentclass[twocolumn]{article}
\usepackage[textwidth=178mm,columnsep=6mm,textheight=229mm]{geometry}
\usepackage{booktabs,tabularx}
\begin{document}\input{tables}\end{document}
"""


@pytest.fixture(scope="module")
def sweep(sonyc, tmp_path_factory):
    sweep_directory = tmp_path_factory.mktemp("runs") / "sweep"
    grid = ["--sweep", "learning-rate=0.0001, 0.02", "--seeds", 3, "--set", "steps=60"]
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *grid, "--out", sweep_directory)
    return sweep_directory


def read_coarse_auprcs(sweep_directory, setting):
    runs = (Run.open(path) for path in sweep_directory.glob("*/"))
    setting_runs = [run for run in runs if f"learning_rate={run.recipe.learning_rate}" == setting]
    assert sorted(run.manifest.seed for run in setting_runs) == [0, 1, 2]
    return np.array([run.read_scores()["coarse"]["micro_auprc"] for run in setting_runs])


def test_sweep_table_has_each_settings_mean_standard_deviation_and_difference_from_the_best(sweep):
    table = pd.read_csv(sweep / "sweep.csv")
    worse, best = read_coarse_auprcs(sweep, LOW_LEARNING_RATE), read_coarse_auprcs(sweep, HIGH_LEARNING_RATE)
    assert get_cell(table, "Sweep", LOW_LEARNING_RATE, "Coarse micro AUPRC") == pytest.approx(worse.mean(), abs=1e-6)
    assert get_cell(table, "Sweep", HIGH_LEARNING_RATE, "Coarse deviation") == pytest.approx(best.std(ddof=1), abs=1e-6)
    (difference,) = table[table.column == "Coarse difference"].itertuples()
    assert difference.row == LOW_LEARNING_RATE
    assert float(difference.value) == pytest.approx(worse.mean() - best.mean(), abs=1e-6)
    assert difference.low < float(difference.value) < difference.high
    assert table.value.str.contains("optimistic").any()


def test_interval_over_seeds_equals_students_t_without_clip_variance():
    values = np.array([0.5, 0.6, 0.65, 0.72])
    estimates = [BootstrapEstimate(np.array([value]), np.full((100_000, 1), value)) for value in values]
    expected = stats.t.interval(0.95, 3, values.mean(), stats.sem(values))
    assert BootstrapEstimate.average_seeds(estimates).summarize()[0].interval == pytest.approx(expected, abs=0.005)


def test_sweep_reuses_existing_runs_and_marks_the_best_as_latest(sonyc, tmp_path):
    command = ["dev", "--data", sonyc, *TINY_TASK5]
    run_cli(*command, "--set", "steps=60", "--seed", 4)
    (existing_run,) = tmp_path.glob("runs/*/")
    modification_time = (existing_run / "dev.safetensors").stat().st_mtime_ns
    run_cli(*command, "--sweep", "steps=60,1", "--sweep", "model.decay=0.97,1", "--seed", 4)
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 4
    assert len(list(tmp_path.glob("cache/features/*/"))) == 1
    assert (existing_run / "dev.safetensors").stat().st_mtime_ns == modification_time
    best_run = max(tmp_path.glob("runs/*/"), key=lambda run: read_scores(run)["coarse"]["micro_auprc"])
    assert find_latest_run().directory == best_run


def test_a_setting_that_diverges_does_not_stop_the_others(sonyc):
    Path("loss.py").write_text("def loss(logits, targets, power):\n    return (logits * 10.0**power).square().mean()")
    table = run_cli("dev", "--data", sonyc, *TINY_TASK5, "--loss", "loss.py:loss", "--sweep", "loss.power=30,0").out
    assert "loss.power=30 (diverged)" in table
    assert re.search(r"loss.power=0 +0\.\d+", table)
    assert "the run is unfinished" in run_cli("compare", "runs").err
    Path("loss.py").write_text("def loss(logits, targets):\n    return (logits * 0).sqrt().mean()")
    command = ["dev", "--data", sonyc, *TINY_TASK5, "--loss", "loss.py:loss", "--set", "steps=1"]
    assert "weights are NaN" in run_cli_expecting_error(*command)


def test_sweep_values_are_split_at_commas_outside_brackets_and_quotes():
    grid = parse_grid(["model.widths=[8, 16],[16, [1, 2]]", "partner=,fast", "network.name='a,b',c"], [])
    assert [[value.text for value in values] for values in grid.values()] == [
        ["[8, 16]", "[16, [1, 2]]"],
        ["", "fast"],
        ["'a,b'", "c"],
    ]


def test_invalid_sweep_is_rejected_before_training(sonyc, finished_run, tmp_path):
    command = ["dev", "--data", sonyc, *TINY_TASK5]
    assert "less than or equal to 1" in run_cli_expecting_error(*command, "--sweep", "learning_rate=0.1,2")
    assert "one setting twice" in run_cli_expecting_error(*command, "--sweep", "learning_rate=0.1,1e-1")
    assert "--seeds N" in run_cli_expecting_error(*command, "--sweep", "seed=1,2")
    assert "such as epochs=20,40" in run_cli_expecting_error(*command, "--sweep", "steps")
    assert "also given again" in run_cli_expecting_error(*command, "--sweep", "steps=1,2", "--set", "steps=3")
    assert "is a run" in run_cli_expecting_error(*command, "--seeds", 2, "--out", finished_run)
    assert not (tmp_path / "runs").exists()


def test_compare_averages_seeds_and_names_rows_by_differing_settings(sweep, tmp_path):
    table = run_compare(*sweep.iterdir())
    row_names = set(table[table.table.str.startswith("Coarse")].row.dropna())
    assert row_names == {LOW_LEARNING_RATE, HIGH_LEARNING_RATE, "Chance (class prior)"}
    expected_auprc = read_coarse_auprcs(sweep, HIGH_LEARNING_RATE).mean()
    assert get_cell(table, "Coarse", HIGH_LEARNING_RATE, "Micro AUPRC") == pytest.approx(expected_auprc, abs=1e-6)
    assert get_cell(table, "Coarse", HIGH_LEARNING_RATE, "Seeds") == 3
    first_run = next(sweep.glob("*/"))
    copy_table = run_compare(first_run, shutil.copytree(first_run, tmp_path / "copy"))
    row_names = set(copy_table[copy_table.table.str.startswith("Coarse")].row.dropna())
    assert row_names == {first_run.name, "copy", "Chance (class prior)"}


def test_runs_lists_each_runs_settings_state_and_score(sonyc, sweep, tmp_path):
    overrides = ["steps=2", "batch=4", "augment.mix=0.5", "model.widths=[8, 8, 8, 8, 8, 8, 8, 8]"]
    run_cli("dev", "--data", sonyc, *(f"--set={override}" for override in overrides), "--seed", 7, "--out", "runs/a")
    shutil.copytree(sweep, "runs/sweep")
    shutil.copytree("runs/a", "runs/broken")
    Path("runs/broken/run.yaml").write_text("format: 1")
    locked_run = next(tmp_path.glob("runs/sweep/*/"))
    with lock_directory(locked_run):
        cells = pd.read_csv(io.StringIO(run_cli("runs", "--format", "csv").out)).dropna(subset="row")
    cells = cells.assign(row=cells.row.map(lambda row: Path(row).name))
    table = cells.pivot(index="row", columns="column", values="value")
    assert table.State.value_counts().to_dict() == {"finished": 6, "running": 1, "damaged": 1}
    assert table.loc["a", ["Data", "Recipe", "Seed"]].tolist() == [sonyc.name, "fast", "7.0"]
    assert sorted(re.split(r", (?=[a-z])", table.Changes["a"])) == sorted(overrides)
    assert float(table.Score["a"]) == pytest.approx(read_scores("runs/a")["coarse"]["micro_auprc"], abs=1e-6)
    assert table.Changes[locked_run.name] in (LOW_LEARNING_RATE, HIGH_LEARNING_RATE)


def test_latex_tables_compile_and_fit_a_column(sweep, finished_run, tmp_path):
    if not (engine := shutil.which("pdflatex") or shutil.which("tectonic")):
        pytest.skip("neither TeX Live nor Tectonic is installed")
    special_path = r"50% of_my #1 $y$tem & \input{x}^~" + "W" * 40 + ".csv"
    shutil.copy(finished_run / "validate.csv", special_path)
    Path("tables.tex").write_text(run_cli("compare", *sweep.glob("*/"), special_path, "--format", "latex").out)
    Path("report.tex").write_text(LATEX_DOCUMENT)
    process = subprocess.run([engine, "report.tex"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert not re.findall("Overfull.*|Float too large.*", process.stdout + process.stderr)
    assert (
        f"{read_coarse_auprcs(sweep, HIGH_LEARNING_RATE).mean():.3f}" in PdfReader("report.pdf").pages[0].extract_text()
    )


def test_figures_are_written_with_csv_data_and_do_not_overwrite_user_files(trained_run, tmp_path, real_figures):
    figure_directory = tmp_path / "figures" / trained_run.name
    figure_directory.mkdir(parents=True)
    (figure_directory / "training-loss.pdf").write_text("user content")
    for _ in range(2):
        run_cli("compare", trained_run, "--figures", "figures")
    assert (figure_directory / "training-loss.pdf").read_text() == "user content"
    assert len(list(figure_directory.glob("*.csv"))) == len(list(figure_directory.glob("*.pdf"))) - 1 == 9
    assert "Recall" in PdfReader(figure_directory / "coarse-categories-on-validate.pdf").pages[0].extract_text()
    engine_curve = pd.read_csv(figure_directory / "coarse-categories-on-validate.csv").query("category == 'engine'")
    expected_area = read_scores(trained_run)["coarse"]["class_auprc"]["1"]
    assert np.trapezoid(engine_curve.precision, engine_curve.recall) == pytest.approx(expected_area)


def test_runs_compares_a_run_with_its_own_tasks_recipe(tmp_path):
    """This run's settings are closer to those of `train`'s `fast` than to Task 5's."""
    run = Run.open(unpack_run("format-1", tmp_path))
    run.update(recipe=load_recipe("fast", Own.recipes, 10, ["scenes="]))
    assert "scenes" not in earmark.list_runs(run.directory).Changes.item()
