"""Tests what `train` reports, and when it reuses or retrains a run."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from support import (
    ROOT,
    TINY_TASK5,
    are_weights_equal,
    edit_csv,
    get_cell,
    read_scores,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    run_compare,
    write_noise,
)

import earmark
from earmark.data.synthesis import SYNTHESIS_RATE, synthesize_voice
from earmark.runs.run import Run
from earmark.utils.files import hash_values

SCENE_OPTIONS = ["--set", "scenes={fewest: 20, most: 20}", "--set", "features.seconds=2"]
TFNET_OPTIONS = ["--recipe", "esc:fast", "--set", "steps=2", "--set", "batch=4", "--device", "cpu"]


def write_clips(clips_per_class=3, seconds=1):
    for seed in range(2 * clips_per_class):
        write_noise(Path(f"clips/{('dog', 'owl')[seed % 2]}/{seed}.wav"), seconds, seed=seed)


def train_clips(*arguments):
    return run_cli("train", "clips", *TINY_TASK5, *arguments)


def list_runs():
    return sorted(path.parent for path in Path("runs").glob("*/run.yaml"))


@pytest.mark.parametrize("source", ["one", "one/dog/a.txt"])
def test_one_clip_or_one_event_trains_a_model_that_is_not_scored(source):
    path = write_noise(Path("one/dog/a.wav"), 4)
    if source.endswith(".txt"):
        Path(source).write_text("1\t2\tdog\n")
    assert "cannot be scored" in run_cli("train", source, *TINY_TASK5, *SCENE_OPTIONS, "--out", "run").out
    assert read_scores("run") == {"scored": False, "events": {}, "sample": False}
    assert "cannot be scored" in Path("run/report.html").read_text()
    assert run_cli("tag", "run", path, "--timeline", "--threshold", 0).out == "0.000\t4.000\tdog\n"
    assert earmark.load("run").get_thresholds().tolist() == [0.5]
    run_cli("survey", "run", path, "--out", "survey")
    assert "finished" in run_cli("runs").out
    assert "not scored" in repr(earmark.open_run("run"))
    assert "no scores or predictions" in run_cli_expecting_error("compare", "run")
    error = run_cli_expecting_error("train", source, *TINY_TASK5, *SCENE_OPTIONS, "--seeds", 2)
    assert "Nothing can be held out" in error


def test_a_change_anywhere_in_a_file_changes_the_fingerprint():
    write_clips(seconds=4)
    assert "already trained" not in train_clips().err
    (first_run,) = list_runs()
    assert f"{first_run.name} is already trained" in train_clips().err
    content = bytearray((path := Path("clips/dog/0.wav")).read_bytes())
    content[5000:40_000] = bytes(35_000)  # between the byte ranges of the partial hash
    path.write_bytes(content)
    assert "differs in data" in run_cli_expecting_error("train", "clips", *TINY_TASK5, "--out", first_run)
    train_clips()
    manifests = [Run.open(run).manifest for run in list_runs()]
    assert len({manifest.data.fingerprint for manifest in manifests}) == 2
    assert len({manifest.data.partial_fingerprint for manifest in manifests}) == 1


def test_a_run_with_only_a_partial_fingerprint_keeps_its_scores_and_resumes():
    write_clips()
    train_clips()
    run = Run.open(list_runs()[0])
    data = run.manifest.data.model_copy(update={"fingerprint": run.manifest.data.partial_fingerprint})
    run.update(data=data, thresholds={"dog": 0.123, "owl": 0.456})
    name = f"{run.name[:-6]}{hash_values(run.manifest.get_identity())[:6]}"
    directory = run.directory.rename(run.directory.with_name(name))
    expected_weights = read_weights(Path("runs", name), "final")
    files = {name: (directory / name).read_bytes() for name in ("run.yaml", "scores.json")}
    train_clips()
    assert {name: (directory / name).read_bytes() for name in files} == files
    (directory / "final.safetensors").unlink()
    train_clips()
    assert [run.name for run in list_runs()] == [name]
    assert are_weights_equal(read_weights(directory, "final"), expected_weights)


def test_concurrent_and_serial_training_give_the_same_weights():
    write_clips()

    def train_weights(name, seed):
        recipe = ROOT / "tests/recipes/tiny-task5.yaml"
        result = earmark.train("clips", recipe=recipe, seed=seed, out=f"{name}{seed}", device="cpu")
        return read_weights(result.folder, "final")

    with ThreadPoolExecutor(2) as pool:
        threaded_weights = list(pool.map(train_weights, ["threaded"] * 2, range(2)))
    assert all(are_weights_equal(threaded_weights[seed], train_weights("serial", seed)) for seed in range(2))


def test_a_detector_is_scored_at_its_thresholds_beside_the_chance_level():
    write_clips()
    shutil.copy(write_noise(Path("extra.wav"), 1, seed=9), "clips/dog/9.wav")
    train_clips(*SCENE_OPTIONS, "--out", "run")
    run = Run.open(Path("run"))
    run.update(held_out_thresholds={fold: {"dog": 0, "owl": 1} for fold in run.manifest.held_out_thresholds})
    truth = pd.read_csv("run/truth.csv")
    dog_accuracy = 100 * truth.groupby("part")["is dog"].mean().mean()
    table = run_compare("run")
    assert get_cell(table, "Accuracy", "run", "Accuracy") == pytest.approx(dog_accuracy)
    assert get_cell(table, "Accuracy", "Chance (class prior)", "Accuracy") == pytest.approx(dog_accuracy)
    run.update(held_out_thresholds={fold: {"dog": 1, "owl": 1} for fold in run.manifest.held_out_thresholds})
    assert get_cell(run_compare("run"), "Accuracy", "run", "Accuracy") == 0


def test_marks_give_a_detection_table_and_a_validation_curve_without_score_fusion(projection_backbone, monkeypatch):
    rows = []
    for seed in range(3):
        generator = np.random.default_rng(seed)
        waveform = 0.002 * generator.standard_normal(40 * SYNTHESIS_RATE)
        for index, start in enumerate(range(3, 38, 9)):
            waveform[start * SYNTHESIS_RATE :][: 2 * SYNTHESIS_RATE] += 0.05 * synthesize_voice(7, 1, 2, generator)
            rows.append(f"{seed}.wav,{start},{start + 2},bark,{'right' if index else 'wrong'}\n")
        soundfile.write(f"{seed}.wav", waveform, SYNTHESIS_RATE)
    Path("marks.csv").write_text("file,start,end,tag,mark\n" + "".join(rows))
    output = run_cli("train", "marks.csv", "--set=scenes={fewest: 60}", "--set=steps=60", "--out", "run").out
    bark = read_scores("run")["events"]["bark"]
    # The wrong marks have the same sound as the right ones, so a detector must get false positives on them.
    assert (bark["events"], bark["wrong_marks"], bark["in"]) == (9, 3, "marks")
    assert bark["found"] >= 6 and bark["false_alarms"] >= 2
    assert f"{bark['false_alarms']} of 3" in output

    def invert_fusion(network, *arguments, **options):
        network.tags.fill_(0), network.tag_weights.fill_(-100)

    monkeypatch.setattr("earmark.models.heads.FrameHead.fit_after_training", invert_fusion)
    run_cli("train", "marks.csv", "--set=scenes={fewest: 60}", "--set=steps=60", "--out", "other")
    curves = [pd.read_csv(f"{run}/history.csv").groupby("stage").tail(1).iloc[:3, -1] for run in ("run", "other")]
    assert curves[0].notna().all() and curves[0].tolist() == curves[1].tolist()
    assert json.dumps(read_scores("run")) != json.dumps(read_scores("other"))


def test_marks_decode_only_their_intervals_to_a_file_that_is_closed(monkeypatch):
    write_noise(Path("long.flac"), 600, 8000)
    rows = [f"long.flac,{start},{start + 2},dog,right\n" for start in (100, 300, 500)]
    Path("marks.csv").write_text("file,start,end,tag,mark\n" + "".join(rows))
    files = []

    def open_temporary_file(**options):
        files.append(open("decoded", "w+b"))  # noqa: SIM115
        return files[-1]

    monkeypatch.setattr("tempfile.TemporaryFile", open_temporary_file)
    run_cli("train", "marks.csv", *TINY_TASK5, *SCENE_OPTIONS, "--out", "run")
    assert [file.closed for file in files] == [True]
    assert Path("decoded").stat().st_size == 3 * 10 * 8000 * 4


def test_a_stored_run_keeps_its_truth_and_is_not_combined_with_one_whose_truth_differs():
    write_clips()
    for seed in range(2):
        run_cli("train", "clips", *TFNET_OPTIONS, "--seed", seed, "--out", f"run{seed}")
    edit_csv(Path("run0/truth.csv"), lambda truth: truth.assign(**{"is owl": np.nan}))
    stored_truth = Path("run0/truth.csv").read_bytes()
    run_cli("train", "clips", *TFNET_OPTIONS, "--out", "run0")
    assert Path("run0/truth.csv").read_bytes() == stored_truth
    assert "scored on different labels" in run_cli_expecting_error("ensemble", "run0", "run1", "--out", "both")
