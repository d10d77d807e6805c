import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from sklearn.metrics import average_precision_score, f1_score
from support import TINY_TASK5, get_cell, read_clip_table, run_cli, run_cli_expecting_error, run_compare, write_noise

from earmark import EarmarkError
from earmark.data.synthesis import SYNTHESIS_RATE, synthesize_voice
from earmark.runs.run import Run
from earmark.utils.files import sanitize_filename

VOICE_INDEXES = {"No": 0, "犬": 4, "=007 $x^$": 8}


@pytest.fixture(scope="module")
def clip_root(tmp_path_factory):
    """A directory with one subdirectory of ten clips per class, in mixed formats and channel counts."""
    root, generator = tmp_path_factory.mktemp("own") / "my clips", np.random.default_rng(0)
    for label, voice_index in VOICE_INDEXES.items():
        (root / label).mkdir(parents=True)
        (root / label / ".DS_Store").touch()
        for index in range(10):
            waveform = 0.1 * synthesize_voice(voice_index, 1, generator.uniform(0.5, 3), generator)
            waveform += 0.005 * generator.standard_normal(len(waveform))
            suffix = ["wav", "WAV", "flac", "ogg", "mp3"][index % 5]
            soundfile.write(
                root / label / f"{index}.{suffix}", np.stack([waveform] * (1 + index % 2), 1), SYNTHESIS_RATE
            )
    return root


def write_label_table(clip_root, tmp_path, **columns):
    """Copy the clips to `tmp_path`, write a labels.csv with `columns` added or replaced, and return its path."""
    root = shutil.copytree(clip_root, tmp_path / "clips", dirs_exist_ok=True)
    paths = sorted(path for path in root.glob("*/[0-9]*"))
    rows = {"File Name": [path.relative_to(root) for path in paths], "label": [path.parent.name for path in paths]}
    pd.DataFrame(rows | columns).to_csv(root / "labels.csv", index=False)
    return root / "labels.csv"


def test_one_directory_per_class_trains_a_run_that_tags(clip_root, tmp_path):
    run_cli("train", clip_root, *TINY_TASK5, "--set", "steps=60", "--out", "run")
    assert json.loads((tmp_path / "run/scores.json").read_text())["accuracy"] > 0.8
    assert pd.read_csv("run/truth.csv").iloc[:, 2:].sum().tolist() == [10, 10, 10]
    lines = run_cli("tag", "run", clip_root / "犬/0.wav", "--separate", "out", "--threshold", 0).out.splitlines()
    assert lines[1].endswith("犬")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0.No.wav", "0._007_x_.wav", "0.犬.wav"]


def test_multilabel_clips_are_scored_by_fold(clip_root, tmp_path):
    labels = [label for label in ("a; Loud, really", "B", "c; Loud, really") for _ in range(10)]
    source = write_label_table(clip_root, tmp_path, label=labels, fold=[1, 1, 2, 2, 3] * 6)
    run_cli("train", source, *TINY_TASK5, "--set", "steps=60", "--out", "run")
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    assert list(scores["folds"]) == ["1", "2", "3"]
    truth, predictions = (pd.read_csv(f"run/{name}.csv", index_col=[0, 1]) for name in ("truth", "predictions"))
    assert scores["mean_average_precision"] == pytest.approx(average_precision_score(truth, predictions))
    fold_thresholds = Run.open(Path("run")).manifest.held_out_thresholds
    thresholds = np.array([list(fold_thresholds[str(fold)].values()) for _, fold in predictions.index])
    assert scores["micro_f1"] == pytest.approx(f1_score(truth, predictions >= thresholds, average="micro"))
    assert scores["mean_average_precision"] > 0.8  # chance is 0.42
    assert read_clip_table(source).classes == ["a", "B", "c", "Loud, really"]


def test_a_label_table_and_class_directories_give_the_same_clips(clip_root, tmp_path):
    actual, expected = read_clip_table(write_label_table(clip_root, tmp_path)), read_clip_table(clip_root)
    assert (actual.names, actual.splits, actual.classes) == (expected.names, expected.splits, expected.classes)
    assert np.array_equal(actual.targets, expected.targets)


def test_a_group_is_not_split_across_folds(clip_root, tmp_path):
    groups = [f"day {index // 2}" for index in range(10)] * 3
    clips = read_clip_table(write_label_table(clip_root, tmp_path, group=groups))
    days = [{int(name.split("/")[1][0]) // 2 for name in clips.select_splits([fold]).names} for fold in "12345"]
    assert sorted(map(list, days)) == [[0], [1], [2], [3], [4]]


def test_a_test_split_is_scored_separately(clip_root, tmp_path):
    """Every test label is wrong, so a trained model has a test accuracy of 0."""
    splits = (["train"] * 6 + ["Val", "val", "test", "test"]) * 3
    labels = ["abc"[(row // 10 + (split == "test")) % 3] for row, split in enumerate(splits)]
    source = write_label_table(clip_root, tmp_path, split=splits, label=labels)
    assert "test split" in run_cli("train", source, *TINY_TASK5, "--set", "steps=100", "--out", "run").out
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    assert (scores["folds"], scores["test"]["accuracy"], scores["test"]["folds"]) == ({"validate": 1}, 0, {"all": 0})
    assert get_cell(run_compare("run", "--split", "test"), "Accuracy", "run", "Accuracy") == 0


def test_split_directories_are_not_read_as_classes(tmp_path):
    for seed, name in enumerate(["train/cat/a.wav", "train/dog/a.wav", "test/cat/a.wav"]):
        write_noise(tmp_path / "data" / name, 1, seed=seed)
    clips = read_clip_table(tmp_path / "data")
    assert (clips.classes, sorted(clips.splits)) == (["cat", "dog"], ["train", "train", "validate"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["a", "b", ""] * 10}, "no label for"),
        ({"class": ["a", "b"] * 15}, "could be the label: label, class.*--column"),
        ({"split": ["train", "later"] * 15}, "later"),
        ({"fold": [1, 2] * 15, "group": "g"}, "one group"),
        ({"split": ["train"] * 20 + ["test"] * 10}, "no training clips of"),
    ],
)
def test_an_invalid_label_table_is_rejected_with_the_reason(clip_root, tmp_path, columns, message):
    with pytest.raises(EarmarkError, match=message):
        read_clip_table(write_label_table(clip_root, tmp_path, **columns))


def test_one_class_needs_a_recipe_with_scenes(clip_root, tmp_path):
    source = write_label_table(clip_root, tmp_path, label="a")
    assert "only the class a" in run_cli_expecting_error("train", source, *TINY_TASK5)


def test_the_error_for_a_missing_clip_names_its_path(clip_root, tmp_path):
    source = write_label_table(clip_root, tmp_path)
    (source.parent / "No/3.ogg").unlink()
    assert "No/3.ogg is missing" in run_cli_expecting_error("train", source)


def test_mostly_silent_clips_are_not_reported_as_duplicates(tmp_path):
    for index in range(4):
        waveform = np.zeros(5 * SYNTHESIS_RATE)
        waveform[SYNTHESIS_RATE : SYNTHESIS_RATE + 100] = 0.1 * (index + 1)
        soundfile.write(f"{index}.wav", waveform, SYNTHESIS_RATE)
    (tmp_path / "t.csv").write_text("file,label,fold\n0.wav,a,1\n1.wav,b,1\n2.wav,a,2\n3.wav,b,2\n")
    clips = read_clip_table(tmp_path / "t.csv")
    original_fingerprint = clips.fingerprint(clips.targets)
    shutil.copyfile("0.wav", "3.wav")
    assert clips.fingerprint(clips.targets) != original_fingerprint
    with pytest.raises(EarmarkError, match="copies of one file"):
        read_clip_table(tmp_path / "t.csv")


def test_non_ascii_and_undecodable_filenames_are_supported(tmp_path):
    for seed, name in enumerate(["a/1.wav", "a/2.wav", "b/1.wav", "b/2.wav"]):
        path = write_noise(tmp_path / "data" / name, 1, seed=seed)
        path.rename(path.with_stem(f"M\udcfcller{seed}"))
    run_cli("train", "data", *TINY_TASK5, "--out", "run")
    assert "ller0" in run_cli("tag", "run", "data", "--plot", "out").out
    assert [sanitize_filename(name) for name in ("कुत्ता", "cafe\u0301", "../a/b")] == ["कुत्ता", "café", "_a_b"]


def test_training_on_ultrasound_warns_about_the_model_bandwidth(tmp_path):
    for index in range(6):
        (tmp_path / f"bats/{index % 2}").mkdir(parents=True, exist_ok=True)
        soundfile.write(f"bats/{index % 2}/{index}.wav", 0.5 * np.sin(np.arange(96_000) * (1 + index / 9)), 192_000)
    assert "most of the energy lies above 8000 Hz" in run_cli("train", "bats", *TINY_TASK5).err
