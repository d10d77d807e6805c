import ast
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
from scipy.special import expit
from support import ROOT, SHARED, TINY_ESC, TINY_TASK5, make_alert_scene, run_cli, run_cli_expecting_error, run_python

import earmark
from earmark.data.synthesis import SYNTHESIS_RATE
from earmark.inference.events import FrameAligner
from earmark.utils.files import has_signature

onnxruntime = pytest.importorskip("onnxruntime")
USER_CODE_PATH = ROOT / "tests/api/mine.py"
BLOCK_IMPORTS_SCRIPT = "import sys; sys.modules.update(torch=None, earmark=None, onnx=None, librosa=None)\n"


def train_run(sonyc, name, *overrides, options=()):
    set_options = [f"--set={override}" for override in overrides]
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *set_options, *options, "--out", name)
    return name


def compute_frame_scores(tagger, waveform, sample_rate):
    aligner = FrameAligner(len(tagger.classes), tagger.scorers)
    scored_windows = tagger._score_windows(waveform, sample_rate, with_masks=True)
    return np.hstack([aligner.add(scored_window).frame_scores for scored_window in scored_windows])


def read_metadata(session):
    return {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


def check_manual_example(tagger, waveform, sample_rate):
    """Run the example in docs/export.md on street.onnx and a stereo file, and compare its scores with the tagger's."""
    soundfile.write("street.wav", np.stack([waveform, waveform / 2], 1), sample_rate)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    assert len(example.splitlines()) <= 10
    process = run_python("-c", BLOCK_IMPORTS_SCRIPT + example)
    assert process.returncode == 0, process.stderr
    assert ast.literal_eval(process.stdout) == pytest.approx(tagger.scores("street.wav"), abs=1e-4)


def test_an_ensemble_with_a_user_network_exports_the_scores_and_frames_of_tag(trained_run, sonyc, tmp_path):
    network_option = ["--network", f"{USER_CODE_PATH}:Framewise"]
    paper = train_run(sonyc, "paper", "model.lean=false", "steps=2", "features.fill=silence")
    custom = train_run(sonyc, "custom", "features.seconds=4", options=network_option)
    run_cli("ensemble", trained_run, paper, custom, "--out", "all")
    assert "--network FILE:Framewise" in run_cli_expecting_error("export", "all", "--out", "street.onnx")
    run_cli("export", "all", "--out", "street.onnx", *network_option)
    tagger = earmark.load("all", "cpu", network_option[1])
    waveform = make_alert_scene(24, 12)[0].astype(np.float32)
    check_manual_example(tagger, waveform, 22_050)
    session = onnxruntime.InferenceSession("street.onnx")
    metadata = read_metadata(session)
    assert (metadata["rate"], metadata["window"], metadata["thresholds"]) == (16_000, 160_000, [0.5] * 37)
    for batch in (waveform[None], waveform.reshape(8, -1)):
        _, frames = session.run(None, {"samples": batch})
        assert frames[-1] == pytest.approx(compute_frame_scores(tagger, batch[-1], SYNTHESIS_RATE), abs=1e-4)
    assert str(ROOT).encode() not in Path("street.onnx").read_bytes()


def test_tfnet_folds_export_without_frames_and_never_overwrite_a_user_file(esc_data):
    options = ["--set", "model.form=code", "--set", "features.scale=unit", "--folds", "1,2"]
    run_cli("esc", "esc10", "--data", esc_data, *TINY_ESC, *options, "--out", "run")
    Path("existing.onnx").write_text("user data")
    assert "another name" in run_cli_expecting_error("export", "run", "--out", "existing.onnx")
    assert has_signature(earmark.export_onnx("run", "street.onnx"))
    check_manual_example(earmark.load("run", "cpu"), make_alert_scene(4, 0)[0], 44_100)
    assert [output.name for output in onnxruntime.InferenceSession("street.onnx").get_outputs()] == ["scores"]


def test_the_exported_audioset_tagger_matches_the_upstream_scores(audioset_weights):
    run_cli("export", "audioset", "--out", "street.onnx")
    session = onnxruntime.InferenceSession("street.onnx")
    for clip, logits in json.loads((SHARED / "audioset/expected-logits.json").read_text()).items():
        samples = soxr.resample(*soundfile.read(SHARED / clip, dtype="float32"), 32_000)
        assert session.run(["scores"], {"samples": samples[None]})[0][0] == pytest.approx(expit(logits), abs=1e-3)


def test_a_detector_on_the_audioset_backbone_exports_with_its_thresholds(random_weights, esc_data):
    table = pd.read_csv(next(esc_data.rglob("*.csv"))).query("fold < 3")
    table = table[table.category.isin(table.category[:2])].replace({"category": {table.category[0]: "background"}})
    views = [{"tempo": 1.5, "pitch_bands": 2}]
    settings = {"steps": 4, "scenes.fewest": 8, "scenes.most": 8, "features.seconds": 3, "model.views": views}
    tagger = earmark.load(run := earmark.train(table, audio=esc_data, settings=settings, device="cpu"), "cpu")
    session = onnxruntime.InferenceSession(earmark.export_onnx(run, "street.onnx"))
    check_manual_example(tagger, make_alert_scene(7, 1)[0], SYNTHESIS_RATE)
    thresholds = dict(zip(tagger.classes, read_metadata(session)["thresholds"], strict=True))
    assert thresholds == {"background": None} | tagger.run.manifest.thresholds


def test_an_unexportable_model_is_rejected_with_the_reason(trained_run, sonyc, monkeypatch):
    def export_expecting_error(run, *options):
        message = run_cli_expecting_error("export", run, "--out", "a.onnx", *options)
        assert not Path("a.onnx").exists()
        return message

    run_cli("ensemble", trained_run, train_run(sonyc, "other", "features.rate=22050"), "--out", "both")
    assert "different sample rates" in export_expecting_error("both")
    network_option = ["--network", f"{USER_CODE_PATH}:Recurrent"]  # it branches on a value
    custom = train_run(sonyc, "custom", options=network_option)
    assert "The network Recurrent of custom cannot be exported" in export_expecting_error(custom, *network_option)
    monkeypatch.setattr(
        "earmark.inference.export._pad_windows",
        lambda windows, length, _: (windows, torch.full_like(windows[:, :1], length).long()),
    )
    assert "ONNX scores differ by" in export_expecting_error(trained_run)
