"""EfficientAT's network, and how its weights are located, downloaded and validated."""

import os

import pytest
import torch
from support import run_cli, run_cli_expecting_error, write_noise
from upstream_weights import build_reference_network, serialize, serialize_upstream_weights

from earmark import EarmarkError
from earmark.models.backbones.audioset import ensure_weights, load_pretrained_efficientat
from earmark.models.config import AUDIOSET_BACKBONES

WEIGHTS_FILENAME = "mn04_as_mAP_432.pt"


@pytest.fixture(scope="module")
def weights_bytes():
    return serialize_upstream_weights(build_reference_network(0.4))


@pytest.fixture
def weights_directory(tmp_path):
    (tmp_path / "data/weights").mkdir(parents=True)
    return tmp_path / "data/weights"


@pytest.mark.parametrize(("name", "width"), [("mn04_as", 0.4), ("mn10_as", 1), ("mn20_as", 2), ("mn40_as", 4)])
def test_folded_network_matches_unfolded_reference_at_each_width(weights_directory, name, width):
    reference = build_reference_network(width)
    (weights_directory / AUDIOSET_BACKBONES[name].filename).write_bytes(serialize_upstream_weights(reference))
    network, scaled = load_pretrained_efficientat(name), 0.3 * torch.randn(2, 101, 128).clamp(min=-3)
    with torch.no_grad():
        (feature_maps,) = network((5 * scaled - 4.5).exp() - 1e-5)
        expected = reference(scaled.mT[:, None])
        assert (expected[0] - expected[1]).abs().max() > 1e-3
        assert torch.allclose(network.classifier(feature_maps.mean((2, 3))), expected, atol=1e-4)


def test_weights_are_downloaded_once_and_used_by_tag(server, weights_bytes, tmp_path):
    server.files = {WEIGHTS_FILENAME: weights_bytes}
    for _ in range(2):
        output = run_cli("download", "audioset", "--mirror", server.url).out
        assert output.strip().endswith(f"data/weights/{WEIGHTS_FILENAME}")
    assert len(server.starts) == 1
    assert len(run_cli("tag", "audioset", write_noise(tmp_path / "a.wav", 1)).out.splitlines()) == 1 + 5


def test_first_use_downloads_the_weights(server, weights_bytes, monkeypatch, tmp_path):
    server.files = {WEIGHTS_FILENAME: weights_bytes}
    monkeypatch.setattr("earmark.models.backbones.audioset.RELEASE_URL", server.url)
    assert "Schmid" in run_cli("tag", "audioset", write_noise(tmp_path / "a.wav", 1)).err
    assert (tmp_path / "data/weights" / WEIGHTS_FILENAME).read_bytes() == weights_bytes


def test_login_page_is_not_saved_as_the_weights(server, weights_bytes, weights_directory):
    server.files = {WEIGHTS_FILENAME: b"<html>Sign in to the network</html>"}
    assert "did not return valid weights" in run_cli_expecting_error("download", "audioset", "--mirror", server.url)
    assert not list(weights_directory.rglob("*.pt*"))
    server.files = {WEIGHTS_FILENAME: weights_bytes}
    run_cli("download", "audioset", "--mirror", server.url)


@pytest.mark.parametrize("command", [["tag", "audioset", "a.wav"], ["dev", "--recipe", "audioset", "--out", "run"]])
def test_offline_error_names_the_url_and_the_directory(command, sonyc, tmp_path):
    message = run_cli_expecting_error(*command, *(["--data", sonyc] if command[0] == "dev" else []))
    assert f"nowhere://offline/{WEIGHTS_FILENAME}" in message
    assert str(tmp_path / "data/weights") in message
    assert not (tmp_path / "run/run.yaml").exists()


def test_renamed_file_is_used_unless_it_expects_another_spectrogram(weights_directory, weights_bytes):
    (weights_directory / "mn04_as_mels_64_mAP_461.pt").write_bytes(weights_bytes)
    with pytest.raises(EarmarkError, match="weights are missing"):
        ensure_weights("mn04_as")
    (weights_directory / "mn04_as_mAP_432 (1).pt").write_bytes(weights_bytes)
    assert ensure_weights("mn04_as").name == "mn04_as_mAP_432 (1).pt"


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("defect", "expected_message"),
    [
        ("truncated", "damaged"),
        ("empty", "damaged"),
        ("code", "other than weights"),
        ("list", "other than weights"),
        ("wider", "does not match mn04_as"),
        ("missing_key", "classifier.5.bias"),
        ("extra_key", "extra.weight"),
        ("nan", "NaN or infinite"),
    ],
)
def test_invalid_file_is_rejected_by_name_and_not_deleted(weights_directory, weights_bytes, defect, expected_message):
    (path := weights_directory / WEIGHTS_FILENAME).write_bytes(weights_bytes)
    tensors = torch.load(path)
    content_builders = {
        "truncated": lambda: weights_bytes[:100_000],
        "empty": lambda: b"",
        "code": lambda: serialize(tensors | {"features.0.0.weight": PicklePayload()}),
        "list": lambda: serialize([1, 2]),
        "wider": lambda: serialize_upstream_weights(build_reference_network(1)),
        "missing_key": lambda: serialize({key: tensors[key] for key in tensors if key != "classifier.5.bias"}),
        "extra_key": lambda: serialize(tensors | {"extra.weight": torch.ones(1)}),
        "nan": lambda: serialize(tensors | {"features.0.1.running_var": -torch.ones(8)}),
    }
    path.write_bytes(content_builders[defect]())
    message = run_cli_expecting_error("download", "audioset")
    assert WEIGHTS_FILENAME in message
    assert expected_message in message
    assert path.exists()
    assert not os.path.exists("executed")
