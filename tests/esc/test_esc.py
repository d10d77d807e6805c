import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from support import (
    SHARED,
    TINY_ESC,
    are_weights_equal,
    edit_csv,
    load_recipe,
    needs_shared,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    write_noise,
)

import earmark
from earmark import esc
from earmark.esc.ablations import add_noise, build_augment_recipes, build_block_recipes, build_noisy_inputs
from earmark.esc.data import LAYOUTS, describe_data, read_clips, write_sample
from earmark.models.features import LogMel
from earmark.runs.recipe import AugmentSettings
from earmark.training import trainer


@pytest.fixture(scope="module")
def esc_run(esc_data, tmp_path_factory):
    """Return the directory of a run that is cross-validated over three folds."""
    run = tmp_path_factory.mktemp("runs") / "cross-validated"
    run_cli("esc", "esc10", "--data", esc_data, *TINY_ESC, "--set", "steps=60", "--out", run)
    return run


def test_each_clip_is_scored_once_by_its_fold(esc_run):
    scores = json.loads((esc_run / "scores.json").read_text())
    predictions, truth = (pd.read_csv(esc_run / name, index_col=[0, 1]) for name in ("predictions.csv", "truth.csv"))
    is_correct = pd.Series(predictions.to_numpy().argmax(1) == truth.to_numpy().argmax(1), truth.index)
    assert len(is_correct) == 30
    fold_accuracies = {str(fold): mean for fold, mean in is_correct.groupby("part").mean().items()}
    assert scores["folds"] == pytest.approx(fold_accuracies)
    assert scores["accuracy"] == pytest.approx(is_correct.mean())
    assert scores["accuracy"] > 0.5
    assert "Confusion matrix" in (esc_run / "report.html").read_text()


def test_the_held_out_fold_affects_neither_weights_nor_statistics(esc_run, esc_data, tmp_path):
    data = shutil.copytree(esc_data, tmp_path / "data")
    for path in data.glob("audio/2-*"):
        write_noise(path, 5)
    run_cli("esc", "esc10", "--data", data, *TINY_ESC, "--set", "steps=60", "--folds", 2, "--out", "run")
    assert are_weights_equal(read_weights(tmp_path / "run", "fold2"), read_weights(esc_run, "fold2"))


def test_tagging_averages_the_folds(esc_run, esc_data):
    scores = earmark.load(esc_run, "cpu").scores(esc_data / "audio/1-4-0.wav")
    assert max(scores, key=scores.get) == "voice-4"
    assert sum(scores.values()) == pytest.approx(1, abs=1e-5)
    assert "no masks" in run_cli_expecting_error("tag", esc_run, esc_data / "audio/1-4-0.wav", "--timeline")


def test_only_an_official_data_set_with_all_folds_is_ranked(esc_run, tmp_path, monkeypatch):
    assert "differs from the official ESC-10" in run_cli("compare", esc_run).out
    manifest_path = shutil.copytree(esc_run, tmp_path / "run") / "run.yaml"
    manifest_path.write_text(manifest_path.read_text().replace("release: unknown", "release: esc10"))
    output = run_cli("compare", "run").out
    assert "only 3 of the 5 folds" in output
    assert "From TFNet" not in output
    monkeypatch.setattr("earmark.esc.task.FOLD_COUNTS", {"esc10": 3})
    assert "From TFNet" in run_cli("compare", "run").out


@needs_shared
@pytest.mark.parametrize(("sample_rate", "release"), [(44_100, "esc10"), (16_000, "unknown")])
def test_the_official_table_at_another_sample_rate_is_not_official(tmp_path, sample_rate, release):
    (tmp_path / "audio").mkdir()
    table = pd.read_csv(shutil.copyfile(SHARED / "esc50.csv", tmp_path / "esc50.csv"))
    for name in table.filename[table.esc10]:
        soundfile.write(tmp_path / "audio" / name, np.zeros(9), sample_rate)
    clips = read_clips(LAYOUTS["esc10"], tmp_path)
    assert (len(clips), describe_data(LAYOUTS["esc10"], tmp_path, clips).release) == (400, release)


def test_urbansound_clips_may_differ_in_length_and_format(tmp_path):
    write_sample(LAYOUTS["us8k"], tmp_path / "data", fold_count=2, clips_per_class=1)
    soundfile.write(tmp_path / "data/audio/sample_1-0-0.wav", np.full((4800, 2), 0.1), 96_000, "PCM_24")
    run_cli("esc", "us8k", "--data", "data", *TINY_ESC, "--out", "run")
    assert np.isfinite(pd.read_csv("run/predictions.csv", index_col=0)).all(axis=None)


def test_unknown_folds_and_truncated_tables_are_rejected(esc_data, tmp_path):
    assert "1, 2, 3" in run_cli_expecting_error("esc", "esc10", "--data", esc_data, *TINY_ESC, "--folds", "1,9")
    edit_csv(shutil.copytree(esc_data, tmp_path / "data") / "meta/esc50.csv", lambda rows: rows[:25])
    assert "may be truncated" in run_cli_expecting_error("esc", "esc10", "--data", "data", *TINY_ESC)


def test_each_ablation_row_changes_one_factor():
    paper = load_recipe("paper", esc.RECIPES, 5)
    blocks, augmented = build_block_recipes(paper), build_augment_recipes(paper)
    assert [row.model.block for row in blocks.values()] == ["conv", "t", "f", "tf-a", "tf-b"]
    assert all(row.augment == AugmentSettings() for row in blocks.values())
    assert augmented["No augmentation"] == blocks["TF-block-b"]
    assert augmented["Mixup and SpecAugment"] == paper
    assert [augmented[row].augment.list_methods() for row in ("Mixup", "SpecAugment")] == [["mixup"], ["SpecAugment"]]


def test_mixup_is_applied_to_every_third_batch(esc_data, monkeypatch):
    is_mixed, augment_batch = [], trainer.augment_batch

    def record_mixing(*arguments):
        features, targets = augment_batch(*arguments)
        is_mixed.append(bool((targets.amax(1) < 1).any()))
        return features, targets

    monkeypatch.setattr(trainer, "augment_batch", record_mixing)
    run_cli("esc", "esc10", "--data", esc_data, *TINY_ESC, "--folds", 1)
    assert is_mixed == [True, False, False] * 2


def test_the_noise_figure_raises_the_level_only_in_the_noisy_frames():
    settings = load_recipe("paper", esc.RECIPES, 5).features
    tone = np.where(np.arange(settings.sample_count) < 20_000, np.sin(np.arange(settings.sample_count) / 9), 0)
    noise = np.random.default_rng(0).normal(0, 1e-3, settings.sample_count)
    clean, in_frames, *_ = build_noisy_inputs((tone + noise).astype(np.float32), LogMel(settings)).values()
    assert (in_frames[50:65] > clean[50:65]).all()
    assert np.allclose(in_frames[65:], clean[65:], atol=0.02)


def test_ablations_reuse_finished_runs(esc_data, tmp_path):
    options = ["esc10", "--data", esc_data, *TINY_ESC, "--folds", 1, "--seeds", 2, "--out", "study"]
    table = run_cli("ablate", "blocks", *options).out
    assert "93.1" in table.partition("not comparable")[2]
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("study/*/fold1.safetensors")}
    assert len(modification_times) == 10
    assert run_cli("ablate", "blocks", *options).out == table
    assert "-10 dB" in run_cli("ablate", "noise", *options).out
    assert (tmp_path / "study/noise.png").read_bytes().startswith(b"\x89PNG")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("study/*/fold1.safetensors")} == modification_times
    assert "Mixup and SpecAugment" in run_cli("ablate", "augment", *options).out
    assert len(list(tmp_path.glob("study/*/fold1.safetensors"))) == 16


@pytest.mark.parametrize("snr_db", [20, 0, -10])
def test_noise_is_added_at_the_requested_snr(snr_db):
    clean = np.sin(np.arange(100_000, dtype=np.float32))
    noise = add_noise(clean, snr_db, np.random.default_rng(0)) - clean
    assert 20 * np.log10(clean.std() / noise.std()) == pytest.approx(snr_db, abs=0.1)


def test_an_ablation_does_not_overwrite_user_files(esc_data, tmp_path):
    (tmp_path / "study").mkdir()
    user_files = [tmp_path / "study" / name for name in ("noise.md", "noise.csv", "noise.png")]
    for path in user_files:
        path.write_text("mine")
    for _ in range(2):
        run_cli("ablate", "noise", "esc10", "--data", esc_data, *TINY_ESC, "--folds", 1, "--out", "study")
    assert [path.read_text() for path in user_files] == ["mine"] * 3
    assert {path.stem for path in tmp_path.glob("study/noise*")} == {"noise", "noise-2"}
