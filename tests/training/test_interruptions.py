import io
import resource
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_ESC, TINY_TASK5, are_weights_equal, read_weights, run_cli, run_cli_expecting_error, run_python
from torch.nn import functional

from earmark.utils.files import lock_directory

CHECKPOINT_EVERY_STEP_SCRIPT = """
import earmark.training.loop, earmark_cli
earmark.training.loop.CHECKPOINT_SECONDS = 0
earmark_cli.main()
"""


def run_and_kill_when(condition, *arguments):
    process = run_python("-c", CHECKPOINT_EVERY_STEP_SCRIPT, *arguments, wait=False)
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)
    process.kill()
    process.wait()


def test_a_killed_run_resumes_to_the_same_files_as_an_uninterrupted_run(sonyc, tmp_path):
    command, run = ["dev", "--data", sonyc, *TINY_TASK5, "--set", "steps=80"], tmp_path / "killed"
    run_and_kill_when(lambda: any(tmp_path.glob("cache/features/*/*.f32")), *command, "--out", run)
    run_and_kill_when((run / "dev.checkpoint").exists, *command, "--out", run)
    assert "Continuing from step" in run_cli(*command, "--out", run).err
    run_cli(*command, "--out", "reference")
    for name in ("validate.csv", "history.csv", "dev.safetensors"):
        assert (run / name).read_bytes() == (tmp_path / "reference" / name).read_bytes()
    assert {path.name for path in run.iterdir()} == {path.name for path in (tmp_path / "reference").iterdir()}


def test_a_killed_sweep_resumes_without_rewriting_finished_runs(sonyc, tmp_path):
    command = ["dev", "--data", sonyc, *TINY_TASK5, "--set", "steps=40", "--sweep", "odds=1,2", "--out"]

    def is_in_second_run():
        return any(tmp_path.glob("killed/*/scores.json")) and any(tmp_path.glob("killed/*/dev.checkpoint"))

    run_and_kill_when(is_in_second_run, *command, "killed")
    (weights_path,) = tmp_path.glob("killed/*/dev.safetensors")
    modified_time = weights_path.stat().st_mtime_ns
    assert pd.read_csv(io.StringIO(run_cli("runs", "killed", "--format=csv").out)).value.isin(["stopped"]).sum() == 1
    assert run_cli(*command, "killed").out == run_cli(*command, "reference").out
    assert weights_path.stat().st_mtime_ns == modified_time


def test_killed_cross_validation_resumes_at_the_unfinished_fold(esc_data, tmp_path):
    command, run = ["esc", "esc10", "--data", esc_data, *TINY_ESC, "--set", "steps=30"], tmp_path / "killed"
    run_and_kill_when((run / "fold2.checkpoint").exists, *command, "--out", run)
    modified_time = (run / "fold1.safetensors").stat().st_mtime_ns
    run_cli(*command, "--out", run)
    run_cli(*command, "--out", "reference")
    assert (run / "fold1.safetensors").stat().st_mtime_ns == modified_time
    assert (run / "predictions.csv").read_bytes() == (tmp_path / "reference/predictions.csv").read_bytes()


@pytest.mark.parametrize("max_file_bytes", [10_000, 40_000])
def test_a_run_resumes_to_the_same_weights_after_a_failed_write(sonyc, finished_run, tmp_path, max_file_bytes):
    """The smaller limit fails a write to the feature cache, and the larger one a write of the weights."""
    command = ["dev", "--data", sonyc, *TINY_TASK5, "--out", "run"]
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    process = run_python("-B", "-m", "earmark_cli", *command, preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    run_cli(*command)
    assert are_weights_equal(read_weights(tmp_path / "run"), read_weights(finished_run))


def test_two_commands_cannot_write_one_run(sonyc, tmp_path):
    with lock_directory(tmp_path / "run"):
        assert "Another command" in run_cli_expecting_error("dev", "--data", sonyc, *TINY_TASK5, "--out", "run")


def test_two_commands_share_a_cache(sonyc, tmp_path):
    command = ["-m", "earmark_cli", "dev", "--data", sonyc, *TINY_TASK5]
    processes = [run_python(*command, "--out", name, wait=False, env={"OMP_NUM_THREADS": "1"}) for name in "ab"]
    assert [process.wait(200) for process in processes] == [0, 0]
    assert are_weights_equal(read_weights(tmp_path / "a"), read_weights(tmp_path / "b"))


def test_a_nan_loss_stops_the_run(sonyc, tmp_path, monkeypatch):
    monkeypatch.setattr(functional, "binary_cross_entropy_with_logits", lambda logits, _: logits.sum() * torch.nan)
    assert "NaN" in run_cli_expecting_error("dev", "--data", sonyc, *TINY_TASK5, "--out", "run")
    assert not (tmp_path / "run/dev.safetensors").exists()


def test_two_process_training_matches_single_process_training(sonyc, tmp_path):
    settings = ["model.widths=[16, 16]", "features.hop=1000", "features.bands=16", "steps=5", "batch=7"]
    command = ["dev", "--data", sonyc, "--recipe", "paper", "--device", "cpu"]
    command += [f"--set={setting}" for setting in settings]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    process = run_python(*launcher, "--rdzv-endpoint=127.0.0.1:0", "-m", "earmark_cli", *command, "--out", "two")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Official scores") == 1
    run_cli(*command, "--out", "one")
    expected_weights, weights = read_weights(tmp_path / "one"), read_weights(tmp_path / "two")
    assert all(np.allclose(expected_weights[name], weights[name], atol=1e-4) for name in expected_weights)
    expected_scores, scores = (pd.read_csv(f"{run}/validate.csv") for run in ("one", "two"))
    assert len(scores) == 15
    pd.testing.assert_frame_equal(expected_scores, scores, atol=1e-5)
