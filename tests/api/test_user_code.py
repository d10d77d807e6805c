import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import soundfile
import torch
import yaml
from support import (
    ALERT,
    TEAM,
    TINY_ESC,
    TINY_TASK5,
    are_weights_equal,
    make_alert_scene,
    read_scores,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    run_python,
)

import earmark
from earmark import task5
from earmark.data.synthesis import SYNTHESIS_RATE
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import Run
from earmark.runs.user_code import UserCode

USER_CODE_PATH = Path(__file__).with_name("mine.py")
FRAMEWISE_ARGUMENTS = ["--network", f"{USER_CODE_PATH}:Framewise"]
NETWORK_TEMPLATE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, bands, classes):
        super().__init__()
        self.head = nn.Linear(bands, classes)

    def forward(self, x):
        return {}
"""
RANDOM_ATTRIBUTE_NETWORK = """
import numpy, torch

class Net(torch.nn.Linear):
    def __init__(self, bands, classes):
        super().__init__(bands, classes)
        self.projection = torch.randn(bands, bands) * numpy.random.rand()
        self.register_buffer("as_trained", self.projection.clone())
        self.query, self.gate = torch.nn.Parameter(torch.ones(1)), torch.nn.Linear(1, 1)

    def forward(self, x):
        with torch.no_grad():
            gate = self.gate(self.query.expand(1, 1))
        return super().forward(x @ self.projection) + gate
"""


def write_network(return_expression="self.head(x)", filename="net.py", preamble=""):
    """Write a file that defines `Net`, and return the command-line arguments that select it."""
    Path(filename).parent.mkdir(exist_ok=True)
    Path(filename).write_text(preamble + NETWORK_TEMPLATE.format(return_expression))
    return ["--network", f"{filename}:Net"]


@pytest.fixture(scope="module")
def framewise_run(sonyc, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "own"
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *FRAMEWISE_ARGUMENTS, "--set", "steps=400", "--out", run)
    return run


def test_frame_logits_are_pooled_and_support_timelines_and_surveys(framewise_run, sonyc):
    assert read_scores(framewise_run)["coarse"]["micro_auprc"] > 0.7
    soundfile.write("a.wav", make_alert_scene(20, 5)[0], SYNTHESIS_RATE)
    tagger = earmark.load(framewise_run, "cpu", network=f"{USER_CODE_PATH}:Framewise")
    stored_scores = pd.read_csv(framewise_run / "validate.csv", index_col=0).loc["validate_000.wav"].to_dict()
    assert tagger.scores(sonyc / "validate/validate_000.wav") == pytest.approx(stored_scores, abs=1e-5)
    ((start, end, _),) = [event for event in tagger.timeline("a.wav") if event.tag == ALERT]
    assert (start, end) == pytest.approx((5, 9), abs=0.6)
    run_cli("survey", framewise_run, "a.wav", "--out", "survey", *FRAMEWISE_ARGUMENTS)
    assert ALERT in pd.read_csv("survey/events.csv").tag.tolist()


def test_parameter_and_mac_counts_match_the_layers(framewise_run):
    stage = Run.open(framewise_run).manifest.stages["dev"]
    assert stage.parameters == (32 * 3 + 1) * 16 + 2 * 16 + 17 * 37
    assert stage.macs == 160 * (32 * 3 * 16 + 16 * 37)


def test_opening_a_run_executes_no_code_and_errors_name_the_required_network(sonyc, tmp_path):
    network_arguments = write_network(preamble="open('ran', 'w')")
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *network_arguments, "--out", "run")
    run_cli("eval", "--run", "run", "--device", "cpu", *network_arguments)
    assert Path("run/network/net.py").read_text() == Path("net.py").read_text()
    Path("ran").unlink()
    clip = sonyc / "train/train_000.wav"
    for command in (["eval", "--run", "run"], ["eval"], ["tag", "run", clip], ["survey", "run", clip, "--out", "x"]):
        assert "--network FILE:Net" in run_cli_expecting_error(*command)
    run_cli("compare", "run", "--figures", "figures")
    run_cli("runs")
    Path("team.yaml").write_text(TEAM)
    with zipfile.ZipFile(run_cli("package").out.strip()) as archive:
        meta = yaml.safe_load(archive.read("task5/A_X_task5_1/A_X_task5_1.meta.yaml"))
    assert meta["system"]["description"]["machine_learning_method"] == "Net"
    assert not Path("ran").exists()


def test_edited_source_creates_a_new_run_and_the_stored_copy_still_loads(sonyc, tmp_path):
    def train_and_list_runs():
        run_cli("dev", "--data", sonyc, *TINY_TASK5, *network_arguments)
        return sorted(tmp_path.glob("runs/*/"), key=lambda path: path.stat().st_mtime)

    Path("code/parts").mkdir(parents=True)
    Path("code/parts/gain.py").write_text("from .value import GAIN\n")
    Path("code/parts/value.py").write_text("GAIN = 1\n")
    network_arguments = write_network("self.head(x * GAIN)", "code/net.py", preamble="from parts.gain import GAIN")
    (first_run,) = train_and_list_runs()
    assert train_and_list_runs() == [first_run]
    Path("code/parts/value.py").write_text("GAIN = 0\n")
    _, second_run = train_and_list_runs()
    clip = sonyc / "validate/validate_000.wav"
    assert "edited since" in run_cli_expecting_error("tag", first_run, clip, *network_arguments)
    run_cli("ensemble", first_run, second_run, "--out", "both")
    shutil.rmtree("code")
    stored_networks = [f"{run}/network/net.py:Net" for run in (first_run, second_run)]
    stored_scores = pd.read_csv("both/validate.csv", index_col=0).loc[clip.name].to_dict()
    assert earmark.load("both", network=stored_networks).scores(clip) == pytest.approx(stored_scores, abs=1e-5)
    assert pd.read_csv(second_run / "validate.csv").iloc[:, 1].nunique() == 1  # a gain of 0 removes the input


@pytest.mark.parametrize(
    ("return_expression", "message"),
    [
        ("self.head(x).mT", "returned [2, 37, 160]"),
        ("self.head(x).mean(1).squeeze()", "returned [37] for features [clips, frames, bands] of [1, 160, 32]"),
        ("self.head(x), x", "returned a tuple"),
    ],
)
def test_wrong_output_shape_is_rejected_before_anything_is_written(sonyc, tmp_path, return_expression, message):
    command = ["dev", "--data", sonyc, *TINY_TASK5, *write_network(return_expression), "--out", "run"]
    assert message in run_cli_expecting_error(*command)
    assert not list(tmp_path.glob("cache/**/*.f32"))
    assert not Path("run").exists()


def test_random_attributes_outside_the_state_dict_are_reproduced_on_load(sonyc):
    """The network's gate also makes MAC counting fail, which must not stop training."""
    Path("net.py").write_text(RANDOM_ATTRIBUTE_NETWORK)
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--network", "net.py:Net", "--out", "run")
    clip, stored_predictions = sonyc / "validate/validate_000.wav", earmark.open_run("run").predictions
    tagger = earmark.load("run", network="net.py:Net")
    assert tagger.scores(clip) == pytest.approx(stored_predictions.loc[clip.name].to_dict(), abs=1e-5)
    module = tagger.scorers[0].models[0].networks[0].module
    assert torch.equal(module.projection, module.as_trained)


def test_network_arguments_keep_their_types_and_user_code_disables_the_partner():
    overrides = ["network.norm=none", "network.tag=3_3", "network.Weights={Dog-Bark: 1e-3}"]
    overrides.append("network.a=[1, None, true]")
    code = {"network": UserCode.from_reference("network", f"{USER_CODE_PATH}:Framewise").origin}
    recipe = RecipeLoader(task5.RECIPES, 10).load("transfer", overrides, code)
    assert recipe.network == {"norm": "none", "tag": "3_3", "weights": {"Dog-Bark": 0.001}, "a": [1, None, True]}
    assert recipe.partner is None


def test_invalid_user_code_arguments_give_specific_errors(sonyc):
    command = ["dev", "--data", sonyc, *TINY_TASK5]
    assert "mine.py:Name" in run_cli_expecting_error(*command, "--network", USER_CODE_PATH)
    message = run_cli_expecting_error(*command, "--network", f"{USER_CODE_PATH}:Net")
    assert "It has: Framewise, Recurrent, scaled_bce, Weighted" in message
    assert "cannot use relative imports" in run_cli_expecting_error(
        *command, *write_network(preamble="from . import x")
    )
    Path("old.py").write_text("# naïve", "cp1252")
    assert "old.py is not text" in run_cli_expecting_error(*command, "--network", "old.py:Net")
    assert "Check the path" in run_cli_expecting_error(*command, "--network", "absent.py:Net")
    message = run_cli_expecting_error(*command, *FRAMEWISE_ARGUMENTS, "--set", "network.depth=2")
    assert "unexpected keyword argument 'depth'" in message
    assert "--set loss.NAME=VALUE" in run_cli_expecting_error(*command, "--loss", f"{USER_CODE_PATH}:Weighted")
    assert "give --network FILE:NAME" in run_cli_expecting_error(*command, "--set", "network.width=2")
    assert "unknown key width" in run_cli_expecting_error(*command, *FRAMEWISE_ARGUMENTS, "--set", "model.width=2")
    assert "seems to return probabilities" in run_cli(*command, *write_network("self.head(x).sigmoid()")).err
    message = run_cli_expecting_error("eval", *FRAMEWISE_ARGUMENTS, *write_network("self.head(x).sigmoid()"))
    assert "was not trained with Framewise" in message


def test_an_error_in_the_users_code_shows_its_traceback(sonyc):
    network_arguments = write_network("torch.load('absent.pt')")
    stderr = run_python("-m", "earmark_cli", "dev", "--data", sonyc, *TINY_TASK5, *network_arguments).stderr
    assert 'net.py", line 11, in forward' in stderr
    assert "FileNotFoundError" in stderr


def test_user_loss_replaces_the_built_in_loss(sonyc):
    def train_model(run_directory, *arguments):
        run_cli("dev", "--data", sonyc, *TINY_TASK5, *arguments, "--out", run_directory)
        return read_weights(Path(run_directory)), pd.read_csv(f"{run_directory}/history.csv").loss[0]

    loss_arguments = ["--loss", f"{USER_CODE_PATH}:scaled_bce"]
    default_weights, default_loss = train_model("a")
    user_weights, _ = train_model("b", *loss_arguments)
    _, doubled_loss = train_model("c", *loss_arguments, "--set", "loss.scale=2e0")
    assert are_weights_equal(default_weights, user_weights)
    assert doubled_loss == pytest.approx(2 * default_loss)
    assert "--loss FILE:scaled_bce" in run_cli_expecting_error("eval", "--run", "c")
    run_cli("eval", "--run", "c", "--reuse")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_clip_level_network_with_lazy_and_tied_layers_trains_on_folds(esc_data, device):
    network = ["--network", f"{USER_CODE_PATH}:Recurrent"]
    loss = ["--loss", f"{USER_CODE_PATH}:Weighted", "--set", "loss.positives=9"]
    settings = ["--set", "network.nHidden=12", "--set", "optimizer=muon", "--set", "steps=60", "--device", device]
    run_cli("esc", "esc10", "--data", esc_data, *TINY_ESC, *network, *loss, *settings, "--out", "run")
    assert read_scores("run")["accuracy"] > 0.3
    assert Run.open(Path("run")).manifest.stages["fold1"].macs == 80 * 4 * 12 * (32 + 12) + 12 * 10
    clip = next(esc_data.rglob("*.wav"))
    assert "[clips, frames, classes]" in run_cli_expecting_error("tag", "run", clip, "--timeline", *network)
