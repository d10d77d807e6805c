"""Backbones from the Hugging Face hub: Whisper encoders, AST and timm's image networks, each with its spectrogram."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.backbones.base import Backbone, BackboneConfig
from earmark.models.config import BackboneSettings, FeatureSettings
from earmark.models.features import NEPERS_PER_DB, LogMel, resample
from earmark.utils.errors import EarmarkError, MissingExtraError
from earmark.utils.logging import silence_loggers

try:
    import timm
    import transformers
    from huggingface_hub import hf_hub_download
except ImportError:
    raise MissingExtraError("transfer", "This backbone needs two packages: pip install timm transformers") from None

SPEECH_SAMPLE_RATE = 16_000
SPEECH_HOP_LENGTH = 160  # 100 frames a second

HubConfig = dict[str, Any]  # a model's config.json


class HubBackbone(Backbone):
    @classmethod
    def from_pretrained(
        cls, name: str, hub_config: HubConfig, layer_count: int | None, feature_settings: FeatureSettings
    ) -> Self:
        """Load a hub model or a local directory, and keep its first `layer_count` layers, or all if that is None."""
        raise NotImplementedError


class _Transformer(HubBackbone):
    """An encoder whose position embeddings are truncated to the window's length, so its input needs no padding."""

    CONFIG_KEYS: ClassVar[tuple[str, ...]]  # the integer settings that define the architecture

    def _get_architecture_options(self) -> dict[str, int]:
        return {key: int(self.config[key]) for key in self.CONFIG_KEYS}

    @property
    def frame_count(self) -> int:
        """The number of 10 ms spectrogram frames in a window, rounded to an even number."""
        return round(self.feature_settings.seconds * 50) * 2

    def _resample_to_speech_rate(self, samples: Tensor) -> Tensor:
        """Return the waveforms at 16 kHz, padded or truncated to `frame_count` hops."""
        sample_count = SPEECH_HOP_LENGTH * self.frame_count
        if self.feature_settings.rate == SPEECH_SAMPLE_RATE:
            return functional.pad(samples, (0, sample_count - samples.shape[1]))
        resampled: Tensor = resample(samples, self.feature_settings.rate, SPEECH_SAMPLE_RATE, sample_count, False)
        return resampled

    def _check_limits(self, name: str, layer_count: int | None, max_layer_count: int, max_frame_count: int) -> None:
        if (layer_count or 0) > max_layer_count or self.frame_count > max_frame_count:
            raise EarmarkError(
                f"{name} has {max_layer_count} layers and accepts up to {max_frame_count / 100:g} s."
                " Keep `layers` and features.seconds within these limits."
            )


def _copy_weights(encoder: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load the tensors that `encoder` has, and ignore the rest of `weights`."""
    encoder.load_state_dict({name: weights[name] for name in encoder.state_dict()})


class Whisper(_Transformer):
    CONFIG_KEYS = ("d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "num_mel_bins")

    def __init__(self, config: BackboneConfig, feature_settings: FeatureSettings) -> None:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__(config, feature_settings)
        options = self._get_architecture_options()
        encoder_config = transformers.WhisperConfig(**options, max_source_positions=self.frame_count // 2)  # type: ignore[arg-type]
        self.encoder = WhisperEncoder(encoder_config)
        self.encoder.layer_norm = nn.Identity()  # type: ignore[assignment]  # it applies only to the last layer
        self.feature_count = encoder_config.d_model * encoder_config.encoder_layers
        seconds, n_mels = self.frame_count / 100, encoder_config.num_mel_bins
        mel_settings = FeatureSettings(
            rate=SPEECH_SAMPLE_RATE, seconds=seconds, window=400, hop=SPEECH_HOP_LENGTH, bands=n_mels, high_hz=8000
        )
        self.log_mel = LogMel(mel_settings)

    @classmethod
    def from_pretrained(
        cls, name: str, hub_config: HubConfig, layer_count: int | None, feature_settings: FeatureSettings
    ) -> Self:
        pretrained = transformers.WhisperModel.from_pretrained(name).encoder
        config = {key: getattr(pretrained.config, key) for key in cls.CONFIG_KEYS}
        backbone = cls(config | {"encoder_layers": layer_count or len(pretrained.layers)}, feature_settings)
        backbone._check_limits(name, layer_count, len(pretrained.layers), 2 * pretrained.config.max_source_positions)
        positions = pretrained.embed_positions.weight[: backbone.frame_count // 2]
        _copy_weights(backbone.encoder, pretrained.state_dict() | {"embed_positions.weight": positions})
        return backbone

    def compute_spectrogram(self, samples: Tensor) -> Tensor:
        return self.log_mel.forward(self._resample_to_speech_rate(samples))

    def forward(self, spectrograms: Tensor) -> list[Tensor]:
        scaled = spectrograms.maximum(spectrograms.amax((1, 2), keepdim=True) - 80) / 40 + 1
        return list(self.encoder(scaled.transpose(1, 2).to(self.dtype), output_hidden_states=True).hidden_states[1:])


class Ast(_Transformer):
    """The Audio Spectrogram Transformer, with each layer's patches averaged over frequency."""

    CONFIG_KEYS = (
        *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
        *("num_mel_bins", "patch_size", "frequency_stride", "time_stride"),
    )

    def __init__(self, config: BackboneConfig, feature_settings: FeatureSettings) -> None:
        super().__init__(config, feature_settings)
        encoder_config = transformers.ASTConfig(**self._get_architecture_options(), max_length=self.frame_count)  # type: ignore[arg-type]
        self.encoder = transformers.ASTModel(encoder_config)
        self.encoder.layernorm = nn.Identity()  # type: ignore[assignment]
        self.feature_count = encoder_config.hidden_size * encoder_config.num_hidden_layers
        patch_size = int(config["patch_size"])
        self.patch_row_count = (encoder_config.num_mel_bins - patch_size) // encoder_config.frequency_stride + 1

    @classmethod
    def from_pretrained(
        cls, name: str, hub_config: HubConfig, layer_count: int | None, feature_settings: FeatureSettings
    ) -> Self:
        pretrained = transformers.ASTModel.from_pretrained(name)
        extractor = transformers.ASTFeatureExtractor.from_pretrained(name)
        max_layer_count = pretrained.config.num_hidden_layers
        config = {key: getattr(pretrained.config, key) for key in cls.CONFIG_KEYS}
        config |= {"mean": extractor.mean, "std": extractor.std, "num_hidden_layers": layer_count or max_layer_count}
        backbone = cls(config, feature_settings)
        backbone._check_limits(name, layer_count, max_layer_count, pretrained.config.max_length)
        all_positions, row_count = pretrained.embeddings.position_embeddings, backbone.patch_row_count
        column_count = (backbone.encoder.embeddings.position_embeddings.shape[1] - 2) // row_count
        patch_positions = all_positions[:, 2:].unflatten(1, (row_count, -1))[:, :, :column_count].flatten(1, 2)
        positions = torch.cat([all_positions[:, :2], patch_positions], 1)
        _copy_weights(backbone.encoder, pretrained.state_dict() | {"embeddings.position_embeddings": positions})
        return backbone

    def compute_spectrogram(self, samples: Tensor) -> Tensor:
        from torchaudio.compliance import kaldi

        waveforms = functional.pad(self._resample_to_speech_rate(samples), (0, 240))  # Kaldi drops partial frames
        n_mels = int(self.config["num_mel_bins"])
        log_mels = [kaldi.fbank(waveform[None], window_type="hanning", num_mel_bins=n_mels) for waveform in waveforms]
        return torch.stack(log_mels) / NEPERS_PER_DB

    def forward(self, spectrograms: Tensor) -> list[Tensor]:
        scaled = (spectrograms * NEPERS_PER_DB - float(self.config["mean"])) / (2 * float(self.config["std"]))
        layers = self.encoder(scaled.to(self.dtype), output_hidden_states=True).hidden_states[1:]
        # The first two tokens are not patches.
        return [layer[:, 2:].unflatten(1, (self.patch_row_count, -1)).mean(1) for layer in layers]


class ImageNetwork(HubBackbone):
    """A timm network on the log-mel spectrogram as a greyscale image. Its last 3 stages are each pooled to 4 bands."""

    STAGE_COUNT, BAND_COUNT = 3, 4

    def __init__(self, config: BackboneConfig, feature_settings: FeatureSettings, source: str | None = None) -> None:
        """`source` is timm's name for the pretrained weights. Without it, the weights are random."""
        super().__init__(config, feature_settings)
        if config["architecture"] not in timm.list_models():
            raise ValueError(f"timm has no architecture {config['architecture']}")
        name, stage_indexes = source or config["architecture"], tuple(range(-self.STAGE_COUNT, 0))
        self.encoder = timm.create_model(name, bool(source), features_only=True, in_chans=1, out_indices=stage_indexes)
        self.feature_count = self.BAND_COUNT * sum(self.encoder.feature_info.channels())  # type: ignore[operator,union-attr]
        self.log_mel = LogMel(feature_settings)

    @classmethod
    def from_pretrained(
        cls, name: str, hub_config: HubConfig, layer_count: int | None, feature_settings: FeatureSettings
    ) -> Self:
        if layer_count:
            raise EarmarkError(f"{name} is an image network, which cannot be truncated. Omit `layers`.")
        source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
        try:
            backbone = cls({"architecture": hub_config["architecture"]}, feature_settings, source)
            with torch.no_grad():
                backbone.eval()(torch.zeros(1, feature_settings.frame_count, feature_settings.bands))
        except (AssertionError, RuntimeError, IndexError) as error:
            raise EarmarkError(
                f"{name} ({hub_config['architecture']}) does not accept a spectrogram of this shape: {error}"
                " Use a convolutional network, such as resnet18.a1_in1k."
            ) from None
        return backbone.train()

    def compute_spectrogram(self, samples: Tensor) -> Tensor:
        return self.log_mel.forward(samples)

    def forward(self, spectrograms: Tensor) -> list[Tensor]:
        relative_levels = (spectrograms - spectrograms.amax((1, 2), keepdim=True)).clamp(min=-80)
        stages = self.encoder(((relative_levels + 40) / 15).transpose(1, 2)[:, None].to(self.dtype))
        if getattr(self.encoder, "output_fmt", None) == "NHWC":
            stages = [stage.permute(0, 3, 1, 2) for stage in stages]
        pooled = (functional.adaptive_avg_pool2d(stage.float(), (self.BAND_COUNT, stage.shape[3])) for stage in stages)
        return [stage.flatten(1, 2).transpose(1, 2) for stage in pooled]


HUB_FAMILIES: dict[str, type[HubBackbone]] = {
    "whisper": Whisper,
    "audio-spectrogram-transformer": Ast,
    "timm": ImageNetwork,
}


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hide the progress bars of `transformers`, and its report of the decoder weights that are not loaded."""
    has_progress_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with silence_loggers("transformers"):
            yield
    finally:
        if has_progress_bars:
            transformers.logging.enable_progress_bar()


@_silence_transformers()
def fetch_hub_backbone(settings: BackboneSettings, feature_settings: FeatureSettings) -> tuple[str, Backbone]:
    """Return the family name and the pretrained backbone for a local directory, a hub name or a timm name."""
    directory = Path(settings.name).expanduser()
    name = settings.name
    if directory.is_dir():
        name = str(directory)
    elif "/" not in name:
        name = f"timm/{name}"
    try:
        config_path = directory / "config.json" if directory.is_dir() else Path(hf_hub_download(name, "config.json"))
        hub_config = json.loads(config_path.read_bytes())
        family = "timm" if "architecture" in hub_config else hub_config.get("model_type")
        if family not in HUB_FAMILIES:
            raise EarmarkError(f"{name} is a {family} model. Use a Whisper, AST or timm model, or mn04_as.")
        return family, HUB_FAMILIES[family].from_pretrained(name, hub_config, settings.layers, feature_settings)
    except EarmarkError:
        raise
    except Exception as error:  # the hub clients raise many exception types, for unknown names and network failures
        cause = str(error).strip().partition("\n")[0]
        remedy = "Check the name, or give a local directory."
        raise EarmarkError(f"Could not load the backbone {name}: {cause} {remedy}") from None
