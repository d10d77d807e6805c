import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY_ESC, TINY_TASK5, load_recipe, run_cli, run_cli_expecting_error, run_python

import earmark
from earmark import esc, task5
from earmark.models.features import LogMel
from earmark.models.runtime import choose_device, seed_step
from earmark.runs.networks import build_network
from earmark.training.distributed import DistributedContext
from earmark.training.trainer import Trainer

GPU_OPTIONS = ["--device", "cuda"]


def create_paper_trainer(device, *settings, is_compiled=False):
    torch.manual_seed(0)
    recipe = load_recipe("paper", task5.RECIPES, 10, settings)
    network = build_network(recipe, (640, 64), 37, Path()).to(device)
    return Trainer(network, recipe, True, DistributedContext(torch.device(device)), is_compiled)


def draw_batch(batch_size, device="cuda", frame_count=640):
    return torch.randn(batch_size, frame_count, 64, device=device), torch.rand(batch_size, 37, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_silence_and_a_square_wave_give_a_finite_loss_in_mixed_precision(device):
    trainer = create_paper_trainer(device, "cpu_bfloat16=true", "model.widths=[16, 16]")
    waveforms = np.zeros(320_000, np.float32), np.resize(np.repeat(np.float32([1, -1]), 40), 320_000)
    features = LogMel(trainer.recipe.features)(torch.from_numpy(np.stack(waveforms))).to(device)
    assert features.isfinite().all()
    assert all(trainer.step(features, torch.ones(2, 37, device=device), 1e-3).isfinite() for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_gpu_run_converges_and_scores_the_same_on_a_cpu(sonyc, tmp_path, monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: has_bfloat16)
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *GPU_OPTIONS, "--set", "steps=400", "--out", "run")
    assert json.loads((tmp_path / "run/scores.json").read_text())["coarse"]["micro_auprc"] > 0.7
    expected = pd.read_csv("run/validate.csv", index_col=0).loc["validate_000.wav"].to_dict()
    assert earmark.load("run", "cpu").scores(sonyc / "validate/validate_000.wav") == pytest.approx(expected, abs=1e-4)


@pytest.mark.gpu
def test_ablate_tag_and_eval_run_on_a_gpu(sonyc, esc_data, trained_run, tmp_path):
    assert "0 dB" in run_cli("ablate", "noise", "esc10", "--data", esc_data, *TINY_ESC, *GPU_OPTIONS, "--folds", 1).out
    run = shutil.copytree(trained_run, tmp_path / "run")
    run_cli("tag", run, sonyc / "train/train_000.wav", *GPU_OPTIONS, "--timeline", "--plot", "out", "--separate", "out")
    assert (tmp_path / "out/train_000.png").exists()
    run_cli("eval", "--run", run, *GPU_OPTIONS)
    assert (run / "final.safetensors").exists()


@pytest.mark.gpu
def test_a_step_does_not_synchronize_with_the_device():
    trainer = create_paper_trainer("cuda", "augment={mixup: 0.3, mixup_gap: true, time_warp: 5, masks: 2}")
    batch = draw_batch(4)
    for _ in range(4):
        trainer.step(*batch, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(*batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.gpu
def test_low_gpu_memory_falls_back_to_gradient_accumulation():
    batch = draw_batch(32)
    expected = float(create_paper_trainer("cuda").step(*batch, 1e-3))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        trainer = create_paper_trainer("cuda")
        losses = [float(trainer.step(*batch, 0.0)) for _ in range(5)]
        assert losses == pytest.approx([expected] * 5, rel=1e-2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.micro_batch_size < 32


@pytest.mark.gpu
def test_compiling_keeps_the_loss_and_the_gradient():
    batch, results = draw_batch(2, frame_count=32), []
    for is_compiled in (False, True):
        trainer = create_paper_trainer("cuda", "model.widths=[32]", is_compiled=is_compiled)
        loss = trainer.step(*batch, 0.0)
        results.append((float(loss), torch.cat([weight.grad.flatten() for weight in trainer.network.parameters()])))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-2)
    assert torch.cosine_similarity(results[0][1], results[1][1], dim=0) > 0.99


@pytest.mark.gpu
def test_cuda_graph_replays_use_each_steps_batch_and_seed():
    batches, losses = [draw_batch(4, frame_count=32) for _ in range(8)], []
    for uses_graph in (True, False):
        trainer = create_paper_trainer("cuda", "model.widths=[16]", "augment.gain_db=30", "augment.mixup=1")
        trainer.backward = trainer.backward if uses_graph else trainer._backward
        losses.append([])
        for step, batch in enumerate(batches):
            seed_step(0, step)
            losses[-1].append(float(trainer.step(*batch, 1e-2)))
        assert not uses_graph or trainer.backward.graph
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)


@pytest.mark.gpu
def test_compiled_tfnet_alternates_augmentations_in_a_cuda_graph():
    recipe, losses = load_recipe("paper", esc.RECIPES, 5, ["model.widths=[16, 32]", "augment.mixup=5"]), []
    features, targets = torch.rand(8, 32, 40, device="cuda"), torch.eye(8, device="cuda")
    for is_compiled in (True, False):
        torch.manual_seed(0)
        network = build_network(recipe, (32, 40), 8, Path()).cuda()
        trainer = Trainer(network, recipe, False, DistributedContext(torch.device("cuda")), should_compile=is_compiled)
        trainer.backward = trainer.backward if is_compiled else trainer._backward
        losses.append([])
        for step in range(12):
            seed_step(0, step)
            losses[-1].append(float(trainer.step(features, targets, 1e-3, step)))  # a higher lr amplifies rounding
    assert losses[0] == pytest.approx(losses[1], rel=3e-2)


def test_a_checkpoint_keeps_the_float16_loss_scale(tmp_path, monkeypatch):
    monkeypatch.setattr("earmark.training.trainer.choose_half_precision", lambda *arguments: torch.float16)
    saved, restored = (create_paper_trainer("cpu", "model.widths=[16]") for _ in range(2))
    features, targets = draw_batch(2, "cpu", frame_count=8)
    saved.step(features * torch.inf, targets, 1e-3)  # an overflow, which halves the scale
    saved.step(features, targets, 1e-3)
    saved.save(tmp_path / "checkpoint", torch.zeros(2))
    restored.restore(tmp_path / "checkpoint")
    assert restored.scaler.state_dict() == saved.scaler.state_dict()
    assert restored.scaler.get_scale() <= 2**15


def test_an_unsupported_gpu_raises_an_error_that_suggests_the_cpu(monkeypatch):
    def raise_no_kernel_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore lines")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_no_kernel_error)
    assert re.search(r"cannot compute on this GPU .*no kernel image.*--device cpu", run_cli_expecting_error("dev"))


def test_auto_device_with_only_mps_selects_the_cpu_and_logs_it(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("auto").type == "cpu"
    assert "the CPU is used" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "expected"), [("gpu_float32=true", {None}), ("gpu_float32=false", {torch.bfloat16, torch.float16})]
)
def test_gpu_float32_disables_mixed_precision(setting, expected):
    assert create_paper_trainer("cuda", setting, "model.widths=[16, 16]").precision in expected


@pytest.mark.gpu
def test_compiling_tfnet_prints_no_library_warning(esc_data):
    settings = ["--set=steps=500", "--set=model.widths=[64, 128]", "--set=batch=8"]
    command = ["esc", "esc10", "--data", esc_data, "--recipe=paper", "--folds=1", *settings]
    process = run_python("-m", "earmark_cli", *command)
    assert process.returncode == 0 and "UserWarning" not in process.stderr, process.stderr
