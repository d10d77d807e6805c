import random
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, TEAM, TINY_ESC, TINY_TASK5, are_weights_equal, read_scores, read_weights, run_cli, run_python

import earmark
from earmark.runs.user_code import UserCode

USER_CODE_PATH = Path(__file__).with_name("mine.py")
TINY_OPTIONS = {"recipe": TINY_TASK5[1], "device": "cpu"}
# Runs cells as IPython does: in __main__, which has no file, with their source in linecache.
NOTEBOOK_RUNNER = """
import linecache, sys
def run_cell(text):
    name = f"<cell {len(linecache.cache)}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), globals())
for text in open("cells.txt").read().split("---"):
    run_cell(text)
"""
NOTEBOOK_CELLS = """
import torch, earmark
from torch import nn
from earmark.runs.user_code import UserCode
GAIN, x = torch.tensor([2.0]), object()
class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x * GAIN)
---
class Net(nn.Module):
    def __init__(self, bands, classes):
        super().__init__()
        self.block = Block(bands, classes)
    def forward(self, x):
        return self.block(x)
---
earmark.dev(sys.argv[1], sys.argv[2], network=Net, out="run")
earmark.load("run", network=Net)
hashes = [UserCode.from_reference("network", Net).origin.hash]
GAIN = GAIN + 1
hashes.append(UserCode.from_reference("network", Net).origin.hash)
---
class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAIN
---
assert len({*hashes, UserCode.from_reference("network", Net).origin.hash}) == 3
"""


def test_manual_examples_run_and_their_network_trains(tmp_path, monkeypatch):
    network_source, session_source = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.DOTALL
    )
    assert len(network_source.splitlines()) < 25
    Path("mine.py").write_text(network_source)
    run_cli("dev", "--network", "mine.py:Crnn", "--device", "cpu", "--out", "run")
    assert read_scores("run")["coarse"]["micro_auprc"] > 0.6
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    exec(session_source.replace("seeds=3", 'seeds=2, settings={"steps": 2}'), {})
    del sys.modules["mine"]
    assert len(list(tmp_path.glob("*.zip"))) == 1


def test_notebook_class_is_stored_with_its_dependencies(sonyc):
    Path("cells.txt").write_text(NOTEBOOK_CELLS)
    process = run_python("-c", NOTEBOOK_RUNNER, sonyc, TINY_OPTIONS["recipe"])
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    clip, stored_predictions = sonyc / "validate/validate_000.wav", earmark.open_run("run").predictions
    tagger = earmark.load("run", network="run/network/Net.py:Net")
    assert tagger.scores(clip) == pytest.approx(stored_predictions.loc[clip.name].to_dict(), abs=1e-5)


def test_class_and_file_references_have_the_same_origin(monkeypatch):
    monkeypatch.syspath_prepend(USER_CODE_PATH.parent)
    from mine import Framewise

    class_code = UserCode.from_reference("network", Framewise)
    assert class_code.origin == UserCode.from_reference("network", f"{USER_CODE_PATH}:Framewise").origin
    with pytest.raises(earmark.EarmarkError, match="is an instance of"):
        earmark.dev(network=Framewise(8, 2))


def test_executed_code_matches_the_recorded_source(tmp_path, monkeypatch):
    def build_focal_loss(gamma):
        def loss(logits, targets, power=gamma):
            return power

        return loss

    with pytest.raises(earmark.EarmarkError, match="uses gamma"):
        UserCode.from_reference("loss", build_focal_loss(2))
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits/gain.py").write_text("GAIN = 1")
    (tmp_path / "bits/losses.py").write_text("from bits import gain\nPOWER = 1\ndef loss(): return gain.GAIN**POWER")
    monkeypatch.syspath_prepend(tmp_path)
    import bits.losses

    first = UserCode.from_reference("loss", bits.losses.loss)
    (tmp_path / "bits/gain.py").write_text("GAIN = 22")
    second = UserCode.from_reference("loss", bits.losses.loss)
    assert (first.definition(), second.definition()) == (1, 22)
    assert first.origin != second.origin
    bits.losses.POWER = 2
    with pytest.raises(earmark.EarmarkError, match="POWER of loss differs from its source"):
        UserCode.from_reference("loss", bits.losses.loss)


def test_dev_matches_the_command_returns_data_frames_and_preserves_random_state(sonyc, finished_run, capsys):
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with torch.no_grad():
        run = earmark.dev(sonyc, **TINY_OPTIONS)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == states
    assert capsys.readouterr().out == ""
    assert are_weights_equal(read_weights(run.folder), read_weights(finished_run))
    assert run.report.exists()
    pd.testing.assert_frame_equal(run.predictions, pd.read_csv(finished_run / "validate.csv", index_col=0))
    official_auprc = earmark.score(run.predictions, sonyc / "annotations.csv")["fine"]["micro_auprc"]
    assert run.scores.loc["validate", "fine_micro_auprc"] == pytest.approx(official_auprc)
    table = earmark.compare({"mine": run, "the truth": run.truth})["Fine"]
    assert table.index.tolist() == ["mine", "the truth", "Chance (class prior)"]
    assert table["Micro AUPRC"].tolist()[:2] == pytest.approx([official_auprc, 1], abs=1e-6)
    with pytest.raises(TypeError, match="no option epochs"):
        earmark.dev(sonyc, epochs=3)


def test_sweep_results_can_be_ensembled_evaluated_and_packaged(sonyc):
    class Local(torch.nn.Linear):
        def __init__(self, bands, classes, bias=True):
            super().__init__(bands, classes, bias)

    sweep = earmark.dev(sonyc, **TINY_OPTIONS, network=Local, sweep={"network.bias": [False, True]}, seeds=2, seed=5)
    expected_index = [(f"network.bias={bias}", seed) for bias in ("false", "true") for seed in (5, 6)]
    assert sweep.scores.index.tolist() == expected_index
    assert ["module.bias" in read_weights(run.folder) for run in sweep] == [False, False, True, True]
    ensemble = earmark.ensemble(sweep.best, earmark.dev(sonyc, **TINY_OPTIONS), out="both")
    with pytest.raises(earmark.EarmarkError, match="--network"):
        earmark.evaluate(ensemble)
    assert earmark.evaluate(ensemble, network=Local, device="cpu").test_predictions.shape == (7, 37)
    assert ensemble.scores.index.tolist() == ["validate", "test"]
    Path("team.yaml").write_text(TEAM)
    assert len(zipfile.ZipFile(earmark.package(ensemble)).namelist()) == 2
    assert earmark.list_runs().State.value_counts().to_dict() == {"finished": 5, "evaluated": 1}


def test_label_data_frame_gives_the_same_predictions_as_its_file(esc_data):
    table = pd.read_csv(next(esc_data.rglob("*.csv")))[["filename", "category", "fold"]]
    table.to_csv("labels.csv", index=False)
    frame = table.assign(filename=table.filename.map(Path), category=[[name] for name in table.category])
    sources = ["labels.csv", frame.set_index("filename")]
    runs = [earmark.train(source, audio=esc_data, **TINY_OPTIONS) for source in sources]
    pd.testing.assert_frame_equal(runs[0].predictions, runs[1].predictions)
    with pytest.raises(earmark.EarmarkError, match="data-frame has no label"):
        earmark.train(table.assign(category=table.category.where(table.index > 0)), audio=esc_data, **TINY_OPTIONS)


def test_cross_validate_accepts_folds_and_settings_as_python_values(esc_data):
    settings = {"model.widths": [4, 8], "learning_rate": np.float64(1e-5), "steps": np.int64(2)}
    sweep = {"recipe": [TINY_ESC[1]]}
    (run,) = earmark.cross_validate("esc10", esc_data, folds=[1, 3], settings=settings, sweep=sweep, device="cpu")
    assert run.history.stage.tolist() == ["fold1"] * 2 + ["fold3"] * 2
    assert run.history.learning_rate.max() < 1e-5
    is_correct = run.predictions.idxmax(axis=1) == run.truth.idxmax(axis=1)
    assert run.scores.loc["validate", "accuracy"] == pytest.approx(is_correct.mean())


def test_user_network_and_loss_train_on_a_frozen_backbone_and_soundscapes(random_weights, esc_data):
    settings = {"steps": 4, "scenes.fewest": 12, "scenes.most": 12, "features.seconds": 2}
    table = pd.read_csv(next(esc_data.rglob("*.csv"))).query("fold < 3")
    table = table[table.category.isin(table.category[:2])]
    options = {"audio": esc_data, "settings": settings, "device": "cpu"}
    default_run = earmark.train(table, **options, loss=None)
    user_loss_run = earmark.train(table, **options, loss=f"{USER_CODE_PATH}:scaled_bce")
    user_loss_weights = read_weights(user_loss_run.folder, "final")
    assert are_weights_equal(read_weights(default_run.folder, "final"), user_loss_weights)
    user_network_run = earmark.train(table, **options, recipe="audioset", network=f"{USER_CODE_PATH}:Framewise")
    input_size = read_weights(user_network_run.folder, "final")["module.convolution.weight"].shape[1]
    assert input_size == len(user_loss_weights["mean"])
