"""Downloading and loading EfficientAT's AudioSet weights, and the backbone that uses them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.backbones.base import Backbone, BackboneConfig, pool_layers
from earmark.models.backbones.efficientat import (
    AUDIOSET_CLASS_COUNT,
    AUDIOSET_FEATURES,
    EfficientAt,
    InvertedResidual,
    KaldiMel,
    average_over_frequency,
)
from earmark.models.config import AUDIOSET_BACKBONES, EFFICIENTAT_CREDIT, RELEASE_URL, FeatureSettings, View
from earmark.models.features import resample, to_decibels, to_power
from earmark.models.network import resize_maps
from earmark.utils.errors import DownloadError, EarmarkError, format_names
from earmark.utils.files import get_home_directory
from earmark.utils.logging import logger

NORM_EPSILON = 1e-3
NORM_KEYS = ("weight", "bias", "running_mean", "running_var")
INCOMPATIBLE_RELEASE_PATTERN = re.compile("_(mels|hop)_")  # the same weight shapes, but another input spectrogram
LEARNING_RATE_SCALE = 2  # times each weight tensor's RMS

# Stored heads were trained on the features that these define, so changing one needs a new key in `BackboneConfig`.
OUTPUT_LAYER_COUNT = 10  # the blocks' expanded layers separate classes far better than their narrow outputs do
LEVEL_FRAME_COUNT = 25  # a window's level is the peak of its power's moving average over this many frames
TARGET_LEVEL_DB = -5  # about that of a quiet street; the network is most accurate well below full scale
MAX_GAIN_DB = 55  # amplifies the noise floor of a 16-bit file, but not digital silence


def _find_weights(name: str) -> Path | None:
    """Return the weights file in data/weights, which may have been renamed or converted to safetensors, or None."""
    directory = get_home_directory("data") / "weights"
    prefixed_paths = sorted(directory.glob(f"{name}*.pt"))
    renamed_paths = (path for path in prefixed_paths if not INCOMPATIBLE_RELEASE_PATTERN.search(path.name))
    candidates = (directory / AUDIOSET_BACKBONES[name].filename, directory / f"{name}.safetensors", *renamed_paths)
    return next((path for path in candidates if path.is_file()), None)


def ensure_weights(name: str, mirror: str | None = None) -> Path:
    """Return the path of a backbone's weights in data/weights, after downloading them if they are missing."""
    if path := _find_weights(name):
        return path
    from filelock import FileLock

    from earmark.utils.download import RemoteFile, fetch_file  # requests is slow to import

    directory, filename = get_home_directory("data") / "weights", AUDIOSET_BACKBONES[name].filename
    url, download_directory = f"{(mirror or RELEASE_URL).rstrip('/')}/{filename}", directory / ".download"
    problem = f"The {name} weights are missing"
    remedy = f"Alternatively, download {filename} manually and put it in {directory.resolve()}."
    try:
        download_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"{directory.resolve()} cannot be written: {error.strerror}"
        raise DownloadError(f"{problem}, and {cause}. Set EARMARK_HOME to another directory.") from None
    with FileLock(download_directory / f"{name}.lock"):
        if path := _find_weights(name):  # another process has just downloaded them
            return path
        logger.info(f"Downloading {name}. {EFFICIENTAT_CREDIT}")
        try:
            downloaded_path = fetch_file(RemoteFile(filename, url), download_directory)
        except DownloadError as error:
            raise DownloadError(f"{problem}. {error} {remedy}") from None
        try:
            read_efficientat(name, downloaded_path)
        except EarmarkError:
            downloaded_path.unlink()
            raise DownloadError(f"{url} did not return valid weights. Try again later. {remedy}") from None
        return downloaded_path.replace(directory / filename)


def _iter_upstream_layers(network: EfficientAt) -> Iterator[tuple[str, nn.Conv2d | nn.Linear]]:
    """Yield each layer with its upstream name. Upstream, a convolution is NAME.0 and its normalisation is NAME.1."""
    yield "features.0", network.stem
    for block_index, block in enumerate(network.blocks, 1):
        assert isinstance(block, InvertedResidual)
        layers = [layer for layer in (block.expand, block.depthwise, block.gate, block.project) if layer]
        for layer_index, layer in enumerate(layers):
            name = f"features.{block_index}.block.{layer_index}"
            if isinstance(layer, nn.Sequential):
                yield from _iter_linear_layers(layer, f"{name}.conc_se_layers.0.fc1", f"{name}.conc_se_layers.0.fc2")
            else:
                yield name, layer
    yield f"features.{len(network.blocks) + 1}", network.last
    yield from _iter_linear_layers(network.classifier, "classifier.2", "classifier.5")


def _iter_linear_layers(layers: nn.Sequential, *names: str) -> Iterator[tuple[str, nn.Linear]]:
    return zip(names, (layer for layer in layers if isinstance(layer, nn.Linear)), strict=True)


def _get_upstream_shapes(network: EfficientAt) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of each tensor that an upstream weights file for `network` must contain."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in _iter_upstream_layers(network):
        bias_shape = layer.weight.shape[:1]
        if isinstance(layer, nn.Linear):
            shapes |= {f"{name}.weight": layer.weight.shape, f"{name}.bias": bias_shape}
        else:
            shapes |= {f"{name}.0.weight": layer.weight.shape} | {f"{name}.1.{key}": bias_shape for key in NORM_KEYS}
    return shapes


def _fold_batch_norm(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Return a convolution's state with its normalisation folded in, and its kernel transposed to [time, frequency]."""
    gain, bias, mean, variance = (tensors[f"{name}.1.{key}"].double() for key in NORM_KEYS)
    scale = gain / (variance + NORM_EPSILON).sqrt()
    return {"weight": (tensors[f"{name}.0.weight"] * scale[:, None, None, None]).mT, "bias": bias - mean * scale}


def read_efficientat(name: str, path: Path) -> EfficientAt:
    """Return the network `name` with the upstream weights in `path`. Raise `EarmarkError` if they are invalid."""
    remedy = "Delete it, and it will be downloaded again."
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        tensors = {key: value for key, value in state.items() if not key.endswith("num_batches_tracked")}
        shapes = {key: value.shape for key, value in tensors.items()}
    except Exception:  # unpickling a damaged file can raise anything
        raise EarmarkError(f"{path} is damaged, or contains something other than weights. {remedy}") from None
    with torch.random.fork_rng([]):
        network = EfficientAt(AUDIOSET_BACKBONES[name].width_multiplier)
    expected_shapes = _get_upstream_shapes(network)
    if mismatches := [key for key in expected_shapes | shapes if expected_shapes.get(key) != shapes.get(key)]:
        raise EarmarkError(f"{path} does not match {name}: it differs in {format_names(mismatches, 3)}. {remedy}")
    for prefix, layer in _iter_upstream_layers(network):
        if isinstance(layer, nn.Linear):
            layer.load_state_dict({key: tensors[f"{prefix}.{key}"] for key in ("weight", "bias")})
        else:
            layer.load_state_dict(_fold_batch_norm(tensors, prefix))
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise EarmarkError(f"{path} is damaged: some of its weights are NaN or infinite. {remedy}")
    return network


def load_pretrained_efficientat(name: str) -> EfficientAt:
    return read_efficientat(name, ensure_weights(name))


class AudioSetBackbone(Backbone):
    """EfficientAT with each window normalised to one level, as its output depends on the recorder's gain."""

    is_lightweight = True

    def __init__(self, config: BackboneConfig, feature_settings: FeatureSettings) -> None:
        super().__init__(config, feature_settings)
        self.mel = KaldiMel(feature_settings)
        self.network = EfficientAt(AUDIOSET_BACKBONES[config["name"]].width_multiplier)
        self.feature_count = sum(self.network.layer_widths[-OUTPUT_LAYER_COUNT:]) + AUDIOSET_CLASS_COUNT
        self.context_radius = config["reach"] and int(config["reach"])  # in frames, or None for the whole window

    @classmethod
    def from_pretrained(cls, name: str, feature_settings: FeatureSettings, context_seconds: float | None) -> Self:
        radius = context_seconds and round(context_seconds / 2 * AUDIOSET_FEATURES.rate / AUDIOSET_FEATURES.hop)
        backbone = cls({"name": name, "reach": radius}, feature_settings)
        backbone.network = load_pretrained_efficientat(name)
        return backbone

    def compute_spectrogram(self, samples: Tensor) -> Tensor:
        mel_settings = self.mel.settings
        if self.feature_settings.rate != mel_settings.rate:
            samples = resample(samples, self.feature_settings.rate, mel_settings.rate, mel_settings.sample_count, False)
        mel_power = self.mel.compute_power(samples)
        peak_power = functional.avg_pool1d(mel_power.sum(2)[:, None], LEVEL_FRAME_COUNT, 1).amax(2, keepdim=True)
        gain = (10 ** (TARGET_LEVEL_DB / 10) / peak_power).clamp(max=10 ** (MAX_GAIN_DB / 10))
        return to_decibels(mel_power * gain)

    def forward(self, spectrograms: Tensor) -> list[Tensor]:
        return self._compute_layers(to_power(spectrograms))

    def _compute_layers(self, mel_power: Tensor) -> list[Tensor]:
        """Return the layers' outputs [batch, time, features], and then the 527 tag scores.

        The scores are given as square roots, so that low ones still affect the head.
        """
        layers = list(map(average_over_frequency, self.network(mel_power, OUTPUT_LAYER_COUNT, self.context_radius)))
        layers.append(self.network.classifier(layers[-1]).float().clamp(min=-30).sigmoid().sqrt())
        # Layers of equal length are concatenated, as the cost of pooling is mostly per call.
        return [torch.cat(list(group), 2) for _, group in groupby(layers, key=lambda layer: layer.shape[1])]

    def compute_frame_features(
        self,
        spectrograms: Tensor,
        frame_count: int,
        has_deviations: bool,
        views: Sequence[View],
        valid_fractions: Sequence[float] = (1,),
    ) -> Tensor:
        mel_power = to_power(spectrograms)
        view_layers = (self._compute_layers(_apply_view(mel_power, view)) for view in views)
        pooled_views = [pool_layers(layers, frame_count, has_deviations, valid_fractions) for layers in view_layers]
        return torch.stack(pooled_views, 2)

    def get_learning_rate_scales(self) -> dict[nn.Parameter, float]:
        """Return scales proportional to each weight's RMS, which varies over 100-fold once normalisation is folded."""
        return {
            weight: LEARNING_RATE_SCALE * weight.detach().square().mean().sqrt().item() for weight in self.parameters()
        }


def _apply_view(mel_power: Tensor, view: View) -> Tensor:
    """Return `mel_power` [batch, time, mel] with the view's tempo change, pitch shift and gain applied."""
    _, frame_count, n_mels = mel_power.shape
    if view.tempo != 1:
        mel_power = resize_maps(mel_power[:, None], round(frame_count / view.tempo), n_mels)[:, 0]
    if view.pitch_bands:
        mel_power = functional.pad(mel_power, (view.pitch_bands, -view.pitch_bands), "replicate")
    return mel_power * 10 ** (view.gain_db / 10) if view.gain_db else mel_power
