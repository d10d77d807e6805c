import numpy as np
import pandas as pd
import pytest
from support import TINY_ESC, are_weights_equal, read_weights, run_cli, run_python

from earmark.models.kernels import can_fuse


def build_command(esc_data, *settings):
    return ["esc", "esc10", "--data", esc_data, *TINY_ESC, "--folds", 1, *(f"--set={value}" for value in settings)]


def test_compiled_run_matches_eager_losses_and_resumes_exactly(esc_data, tmp_path, monkeypatch):
    if not can_fuse():
        pytest.skip("there is no C++ compiler")
    monkeypatch.setattr("earmark.training.loop.MIN_STEPS_TO_COMPILE", {"cpu": 1})
    monkeypatch.setattr("earmark.training.loop.CHECKPOINT_SECONDS", 0)
    run_cli(*build_command(esc_data), "--out", "eager")
    run_cli(*build_command(esc_data, "compile=true"), "--out", "compiled")
    eager_losses, compiled_losses = (pd.read_csv(f"{run}/history.csv").loss for run in ("eager", "compiled"))
    assert np.allclose(compiled_losses, eager_losses, rtol=1e-2)
    compiled_weights = read_weights(tmp_path / "compiled", "fold1")
    assert not are_weights_equal(read_weights(tmp_path / "eager", "fold1"), compiled_weights)

    def interrupt_at_step_four(self, completed_steps):
        if completed_steps == 4:
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("earmark.training.loop.TimeEstimator.record_step", interrupt_at_step_four)
        run_cli(*build_command(esc_data, "compile=true"), "--out", "resumed")
    assert "from step 3" in run_cli(*build_command(esc_data, "compile=true"), "--out", "resumed").err
    assert are_weights_equal(read_weights(tmp_path / "resumed", "fold1"), compiled_weights)


def test_training_without_a_compiler_warns_and_runs_eagerly(esc_data, tmp_path):
    environment = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "compiled")}
    command = build_command(esc_data, "compile=true", "steps=100")
    process = run_python("-m", "earmark_cli", *command, "--out", "run", env=environment)
    assert process.returncode == 0, process.stderr
    assert "cannot compile here" in process.stderr
    assert "Traceback" not in process.stderr
    assert len(pd.read_csv("run/history.csv")) == 100
