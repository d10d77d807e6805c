import os
import shutil

import numpy as np
import pandas as pd
import pytest
from support import (
    TINY_TASK5,
    are_weights_equal,
    edit_csv,
    read_scores,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    write_noise,
)

from earmark import task5
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import find_latest_run
from earmark.task5.data import Sonyc
from earmark.task5.taxonomy import SONYC

CPU_ARGUMENTS = ["--device", "cpu"]


def test_eval_without_data_or_runs_uses_the_sample_and_gives_a_valid_package(tmp_path):
    output = run_cli("eval", "--reuse", *CPU_ARGUMENTS)
    assert "sample" in output.err.splitlines()[0]
    assert "Recipe: fast. Device: cpu" in output.err.splitlines()[0]
    (run,) = (tmp_path / "runs").glob("task5-*")
    assert read_scores(run)["coarse"]["micro_auprc"] >= 0.7
    assert read_scores(run)["sample"] is True
    assert "sample run" in (run / "report.html").read_text()
    assert "sample" in run_cli("compare").out
    assert "sample run" in run_cli("check", run_cli("package").out.strip()).out


def remove_test_rows(directory):
    edit_csv(directory / "annotations.csv", lambda rows: rows[rows.split != "test"])


def convert_to_v0_2_layout(directory):
    remove_test_rows(directory)
    (directory / "annotations.csv").rename(directory / "annotations-dev.csv")
    (directory / "audio-dev").mkdir()
    for split in ("train", "validate"):
        (directory / split).rename(directory / "audio-dev" / split)
    (directory / "audio-eval/._test_000.wav").write_bytes(b"resource fork")


def convert_to_v2_layout(directory):
    edit_csv(directory / "annotations.csv", lambda rows: rows.insert(3, "borough", 1))
    for index, path in enumerate(sorted(directory.rglob("*.wav"))):
        os.renames(path, directory / f"audio-{index % 3}" / path.name)


@pytest.mark.parametrize("convert_layout", [convert_to_v0_2_layout, convert_to_v2_layout])
def test_every_release_layout_gives_the_same_clips(sonyc, sonyc_copy, convert_layout):
    convert_layout(sonyc_copy)
    expected, actual = Sonyc.read(sonyc), Sonyc.read(sonyc_copy.parent)
    assert (actual.clips.names, actual.clips.splits) == (expected.clips.names, expected.clips.splits)
    assert actual.check_and_describe().fingerprint == expected.check_and_describe().fingerprint


def test_every_damaged_clip_is_named_before_training(sonyc_copy, tmp_path):
    (sonyc_copy / "train/train_001.wav").unlink()
    (sonyc_copy / "train/train_002.wav").write_bytes(b"")
    os.truncate(sonyc_copy / "validate/validate_003.wav", 310_000)
    write_noise(sonyc_copy / "validate/validate_004.wav", seconds=3)
    (sonyc_copy / "audio-eval/test_005.wav").write_text("<html>Not found</html>")
    message = run_cli_expecting_error("dev", "--data", sonyc_copy, *TINY_TASK5)
    assert all(name in message for name in ("train_001", "train_002", "validate_003", "validate_004", "test_005"))
    assert not (tmp_path / "runs").exists()


def test_annotations_truncated_between_rows_are_rejected(sonyc_copy):
    edit_csv(sonyc_copy / "annotations.csv", lambda rows: rows[:220])
    assert "may be truncated" in run_cli_expecting_error("dev", "--data", sonyc_copy, *TINY_TASK5)


def corrupt_split(directory, split, audio_directory_name):
    def invert_labels(rows):
        columns = [name for name in rows if name.endswith("_presence")]
        rows.loc[rows.split == split, columns] = 1 - rows.loc[rows.split == split, columns]

    edit_csv(directory / "annotations.csv", invert_labels)
    for path in (directory / audio_directory_name).iterdir():
        write_noise(path)


def test_held_out_clips_affect_neither_weights_nor_statistics(finished_run, sonyc_copy, tmp_path):
    corrupt_split(sonyc_copy, "test", "audio-eval")
    run_cli("dev", "--data", sonyc_copy, *TINY_TASK5, "--out", "a")
    run_cli("eval", *CPU_ARGUMENTS)
    assert are_weights_equal(read_weights(tmp_path / "a", "final"), read_weights(finished_run, "final"))
    corrupt_split(sonyc_copy, "validate", "validate")
    run_cli("dev", "--data", sonyc_copy, *TINY_TASK5, "--out", "b")
    assert are_weights_equal(read_weights(tmp_path / "b"), read_weights(finished_run))
    assert "not those that" in run_cli_expecting_error("eval", "--run", "a", *CPU_ARGUMENTS)


def test_eval_preserves_the_outputs_of_dev(sonyc, tmp_path):
    run = tmp_path / "run"
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--out", run)
    dev_scores = read_scores(run)
    dev_files = {name: (run / name).read_bytes() for name in ("dev.safetensors", "validate.csv")}
    run_cli("eval", "--reuse", *CPU_ARGUMENTS)
    reused = pd.read_csv(run / "evaluation.csv")
    assert not (run / "final.safetensors").exists()
    run_cli("eval", *CPU_ARGUMENTS)
    retrained = pd.read_csv(run / "evaluation.csv")
    assert list(retrained) == ["audio_filename", *SONYC.list_columns()]
    assert len(retrained) == 7
    assert not retrained.equals(reused)
    assert all((run / name).read_bytes() == content for name, content in dev_files.items())
    assert read_scores(run) == dev_scores | {"test": read_scores(run)["test"]}
    assert "Training" not in run_cli("dev", "--data", sonyc, *TINY_TASK5, "--out", run).err
    assert "test" in read_scores(run)


def test_eval_predicts_without_labels_and_fails_without_audio(sonyc_copy, tmp_path):
    remove_test_rows(sonyc_copy)
    run_cli("dev", "--data", sonyc_copy, *TINY_TASK5, "--set", "levels=coarse", "--out", "run")
    assert "not scored" in run_cli("eval", "--reuse", *CPU_ARGUMENTS).out
    assert list(read_scores(tmp_path / "run")) == ["coarse", "sample"]
    assert pd.read_csv("run/evaluation.csv").shape == (7, 9)
    shutil.rmtree(sonyc_copy / "audio-eval")
    assert "no evaluation clips" in run_cli_expecting_error("eval", *CPU_ARGUMENTS)


def test_a_run_is_never_overwritten(finished_run, sonyc, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    command = ["dev", "--data", sonyc, *TINY_TASK5]
    assert "differs in seed" in run_cli_expecting_error(*command, "--out", run, "--seed", 1)
    assert "differs in steps" in run_cli_expecting_error(*command, "--out", run, "--set", "steps=3")
    assert "own recipe" in run_cli_expecting_error("eval", "--run", run, "--set", "steps=3")
    assert "other files" in run_cli_expecting_error(*command, "--out", tmp_path)
    assert all(path.read_bytes() == (run / path.name).read_bytes() for path in finished_run.iterdir())


def test_ensemble_averages_its_members_and_can_be_evaluated(finished_run, trained_run, tmp_path):
    def read_predictions(run):
        return pd.read_csv(run / "validate.csv", index_col=0)

    ensemble = tmp_path / "both"
    run_cli("ensemble", finished_run, trained_run, "--out", ensemble)
    mean = (read_predictions(finished_run) + read_predictions(trained_run)) / 2
    assert np.allclose(read_predictions(ensemble), mean, atol=1e-6)
    run_cli("eval", "--reuse", *CPU_ARGUMENTS)
    assert "test" in read_scores(ensemble)
    assert not (trained_run / "evaluation.csv").exists()
    assert "two or more" in run_cli_expecting_error("ensemble", finished_run, finished_run, "--out", "twice")


def test_eval_finishes_an_unfinished_dev_run_but_rejects_a_nonexistent_one(finished_run, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(finished_run / "run.yaml", "run")
    run_cli("eval", "--run", "run", *CPU_ARGUMENTS)
    assert (tmp_path / "run/evaluation.csv").read_bytes() == (finished_run / "evaluation.csv").read_bytes()
    assert "not a run" in run_cli_expecting_error("eval", "--run", "rnu")


def read_latest_manifest():
    return find_latest_run().manifest


def test_eval_options_default_to_those_of_the_latest_run(sonyc, sonyc_copy):
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--set", "model.decay=0.61", "--seed", 3)
    original = read_latest_manifest()
    run_cli("eval", "--seed", 5, "--reuse", *CPU_ARGUMENTS)
    latest = read_latest_manifest()
    assert (latest.recipe, latest.data, latest.seed) == (original.recipe, original.data, 5)
    write_noise(sonyc_copy / "train/train_000.wav")
    run_cli("eval", "--data", sonyc_copy, "--set", "steps=3", "--reuse", *CPU_ARGUMENTS)
    latest = read_latest_manifest()
    assert (latest.recipe.model.decay, latest.recipe.steps, latest.seed) == (0.61, 3, 5)
    assert latest.data.path == str(sonyc_copy)


def test_rebasing_a_sample_recipe_keeps_overrides_and_drops_the_short_schedule():
    sample_loader, real_loader = (RecipeLoader(task5.RECIPES, 10, is_sample) for is_sample in (True, False))
    for name in sample_loader.names:
        rebased = real_loader.rebase_recipe(sample_loader.load(name, ["model.decay=0.61"]), sample_loader)
        assert rebased == real_loader.load(name, ["model.decay=0.61"])


def test_default_recipe_is_fast_and_the_alternatives_are_logged(sonyc):
    stderr = run_cli("dev", "--data", sonyc, "--set", "steps=1", "--set", "batch=2").err
    assert "Recipe: fast." in stderr
    assert "for --recipe: audioset, audioset-tuned, paper, transfer" in stderr


def test_evaluation_rows_of_minus_one_are_treated_as_unlabeled(sonyc_copy):
    def remove_test_labels(rows):
        rows.loc[rows.split == "test", [name for name in rows if name.endswith("_presence")]] = -1

    edit_csv(sonyc_copy / "annotations.csv", remove_test_labels)
    run_cli("dev", "--data", sonyc_copy, *TINY_TASK5, "--out", "run")
    assert "not scored" in run_cli("eval", "--reuse", *CPU_ARGUMENTS).out
    assert len(pd.read_csv("run/evaluation.csv")) == 7


def test_incomparable_results_print_one_line_and_damaged_files_are_reported(finished_run, trained_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    os.truncate(run / "examples.safetensors", 500)
    output = run_cli("ensemble", run, trained_run, "--out", "both")
    assert (output.out.count("not comparable"), output.out.count("Adapa")) == (1, 0)
    assert "Adapa" in (tmp_path / "both/report.html").read_text()
    assert "examples.safetensors is damaged" in output.err
    content = (run / "validate.csv").read_bytes()
    for end in (content.index(b"validate_009"), len(content) - 100):
        (run / "validate.csv").write_bytes(content[:end])
        assert "validate.csv" in run_cli_expecting_error("ensemble", run, trained_run, "--out", "cut")


def test_only_earmarks_temporary_files_are_deleted(sonyc, tmp_path):
    (run := tmp_path / "run").mkdir()
    for name in (".thesis.partial", ".lock", ".0123456789ab.partial"):
        (run / name).write_text("mine")
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--out", run)
    assert {path.name for path in run.glob(".*") if path.read_text() == "mine"} == {".thesis.partial", ".lock"}
