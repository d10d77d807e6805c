"""Hub backbones, tested with small random models in local directories."""

import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from support import read_weights, run_cli, run_cli_expecting_error

import earmark
from earmark.audio.windows import iter_windows
from earmark.models.backbones.base import FrozenBackbones
from earmark.models.backbones.loading import fetch_backbones, load_backbones
from earmark.models.config import FeatureSettings, PretrainedSettings
from earmark.utils.tensors import save_tensors

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")


@pytest.fixture(scope="module")
def backbones_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backbones")
    torch.manual_seed(0)
    sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 32}
    options = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    transformers.WhisperModel(transformers.WhisperConfig(d_model=16, **options)).save_pretrained(directory / "whisper")
    config = transformers.ASTConfig(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=32)
    transformers.ASTForAudioClassification(config).save_pretrained(directory / "ast")
    transformers.ASTFeatureExtractor().save_pretrained(directory / "ast")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), directory / "timm", safe_serialization=True)
    return directory


def compute_second_layer(directory, seconds, tmp_path):
    """Save and reload a backbone with two layers, and return a noise waveform and the second layer's output for it."""
    feature_settings = FeatureSettings(rate=16_000, seconds=seconds, window=400, hop=160, bands=64, high_hz=8000)
    model = PretrainedSettings(kind="pretrained", trunks=[{"name": str(directory), "layers": 2}])
    save_tensors(tmp_path / "trunks", *fetch_backbones(model, feature_settings))
    waveform = np.random.default_rng(0).uniform(-0.1, 0.1, feature_settings.sample_count).astype(np.float32)
    backbone = load_backbones(tmp_path / "trunks", feature_settings)[0][0].eval()
    return waveform, backbone(backbone.compute_spectrogram(torch.from_numpy(waveform)[None]))[1]


def test_whisper_matches_the_upstream_extractor_and_encoder(backbones_directory, tmp_path):
    waveform, layer = compute_second_layer(backbones_directory / "whisper", 30, tmp_path)
    inputs = transformers.WhisperFeatureExtractor()(waveform, sampling_rate=16_000, return_tensors="pt")
    encoder = transformers.WhisperModel.from_pretrained(backbones_directory / "whisper").encoder
    assert torch.allclose(layer, encoder(inputs.input_features, output_hidden_states=True).hidden_states[2], atol=1e-4)


def test_ast_matches_the_upstream_extractor_and_encoder(backbones_directory, tmp_path):
    waveform, layer = compute_second_layer(backbones_directory / "ast", 10.24, tmp_path)
    inputs = transformers.ASTFeatureExtractor()(np.pad(waveform, (0, 240)), sampling_rate=16_000, return_tensors="pt")
    encoder = transformers.ASTModel.from_pretrained(backbones_directory / "ast")
    tokens = encoder(**inputs, output_hidden_states=True).hidden_states[2]
    assert torch.allclose(layer, tokens[:, 2:].unflatten(1, (12, -1)).mean(1), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("names", ["whisper ast timm", "whisper", "ast", "timm"])
def test_run_is_usable_after_its_source_backbones_are_deleted(backbones_directory, sonyc, tmp_path, names, device):
    """Three backbones together are frozen and have a partner model. A single backbone is fine-tuned."""
    source_directory, is_frozen = shutil.copytree(backbones_directory, tmp_path / "private"), " " in names
    paths_json = json.dumps([str(source_directory / name) for name in names.split()])
    settings = [
        f"model.trunks={paths_json}",
        f"model.frozen={is_frozen}",
        "steps=2",
        "batch=2",
        "model.speeds=[1, 1.2]" if is_frozen else "partner=",
    ]
    options = ["--recipe", "transfer", "--device", device, *(f"--set={setting}" for setting in settings)]
    run_cli("dev", "--data", sonyc, *options, "--out", "run")
    shutil.rmtree(source_directory)
    assert any(name.startswith("trunk.") for name in read_weights(tmp_path / "run")) != is_frozen

    tagger, clip = earmark.load("run", device), sonyc / "validate/validate_000.wav"
    stored_scores = pd.read_csv("run/validate.csv", index_col=0).loc[clip.name].to_dict()
    assert tagger.scores(clip) == pytest.approx(stored_scores, abs=1e-5)
    (scorer,) = tagger.scorers
    assert [settings.rate for settings in scorer.inputs] == ([32_000, 16_000] if is_frozen else [16_000])
    samples = [torch.from_numpy(next(iter_windows(clip, settings)).samples)[None] for settings in scorer.inputs]
    exported = torch.export.export(scorer, tuple(samples)).module()(*samples)
    assert exported.clip[0].tolist() == pytest.approx(list(stored_scores.values()), abs=2e-3)

    run_cli("eval", "--device", device)
    author = "{lastname: A, firstname: B, email: a@example.org, corresponding: true, affiliation: {institution: C}}"
    (tmp_path / "team.yaml").write_text(f"institute: X\nauthors: [{author}]")
    metadata = zipfile.ZipFile(run_cli("package").out.strip()).read("task5/A_X_task5_1/A_X_task5_1.meta.yaml")
    assert [entry["name"] for entry in yaml.safe_load(metadata)["system"]["external_datasets"]] == names.split()
    assert b"private" not in metadata


def test_invalid_backbone_is_rejected_before_the_run_is_created(sonyc, tmp_path):
    (tmp_path / "nothing").mkdir()
    command = ["dev", "--data", sonyc, "--recipe", "transfer", "--set", "model.trunks=./nothing", "--out", "run"]
    assert "Could not load the backbone" in run_cli_expecting_error(*command)
    assert not (tmp_path / "run/run.yaml").exists()


def build_image_extractor(tmp_path, architecture):
    timm.models._hub.save_for_hf(timm.create_model(architecture), tmp_path / "net", safe_serialization=True)
    feature_settings = FeatureSettings(rate=16_000, seconds=4, window=400, hop=160, bands=64, high_hz=8000)
    model = PretrainedSettings(kind="pretrained", trunks=[str(tmp_path / "net")], speeds=[1, 1.25], step_seconds=0.5)
    save_tensors(tmp_path / "trunks", *fetch_backbones(model, feature_settings))
    backbones, weights_key = load_backbones(tmp_path / "trunks", feature_settings)
    return FrozenBackbones(backbones, weights_key, model, torch.float32, torch.device("cpu"), False)


@pytest.mark.parametrize("architecture", ["test_mambaout", "test_vit"])
def test_channels_last_networks_and_variable_size_vits_give_the_declared_shape(tmp_path, architecture):
    extractor = build_image_extractor(tmp_path, architecture)
    assert extractor(torch.randn(1, 64_000)).shape == (1, *extractor.shape)


def test_fixed_size_vit_is_rejected_by_name(tmp_path):
    with pytest.raises(earmark.EarmarkError, match=r"vit_tiny_patch16_224\) does not accept a spectrogram"):
        build_image_extractor(tmp_path, "vit_tiny_patch16_224")


@pytest.mark.parametrize("frame_index", [0, 6])
def test_sped_up_variant_keeps_an_event_in_the_same_frame(tmp_path, monkeypatch, frame_index):
    extractor, waveform = build_image_extractor(tmp_path, "test_resnet"), torch.zeros(1, 64_000)
    waveform[0, 8000 * frame_index + 2000 :][:4000] = torch.randn(4000)
    (backbone,) = extractor.backbones
    monkeypatch.setattr(backbone, "forward", lambda spectrograms: [spectrograms.amax(2, keepdim=True) > -20])
    is_active = extractor(waveform)[0] > 0
    assert is_active.nonzero().tolist() == [[frame_index, 0], [frame_index, 1]]
    extractor.should_wrap, extractor.valid_fractions = True, [1, 1]  # in runs of 0.1.0, a sped-up clip wraps around
    assert (extractor(waveform)[0, -2:, 1] > 0).any() == (frame_index == 0)
