"""The interface of a pretrained backbone, and the feature extractors that wrap one."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.config import FeatureSettings, PretrainedSettings, View
from earmark.models.features import FeatureExtractor, resample
from earmark.utils.files import hash_values

LIGHTWEIGHT_BATCH_SIZES = {"cuda": 32, "cpu": 4}  # with fewer windows, call overhead is about half of the time

BackboneConfig = dict[str, Any]  # the JSON values from which a run rebuilds a backbone's architecture


class Backbone(nn.Module):
    """A map from spectrograms [batch, time, mel], in decibels, to a list of layer outputs [batch, time, features]."""

    feature_count: int  # summed over those layers
    is_lightweight: ClassVar[bool] = False  # so fast that it needs no bfloat16, and cannot keep several threads busy

    def __init__(self, config: BackboneConfig, feature_settings: FeatureSettings) -> None:
        super().__init__()
        self.config, self.feature_settings = config, feature_settings

    def compute_spectrogram(self, samples: Tensor) -> Tensor:
        """Return the input of `forward` for waveforms [batch, samples] at `feature_settings.rate`."""
        raise NotImplementedError

    def compute_frame_features(
        self,
        spectrograms: Tensor,
        frame_count: int,
        has_deviations: bool,
        views: Sequence[View],
        valid_fractions: Sequence[float] = (1,),
    ) -> Tensor:
        """Return each view's layer outputs, pooled by `pool_layers`, as [batch, frame_count, views, features].

        A backbone that does not support views returns the same features for each.
        """
        pooled = pool_layers(self(spectrograms), frame_count, has_deviations, valid_fractions)
        return pooled[:, :, None].expand(-1, -1, len(views), -1)

    def get_learning_rate_scales(self) -> dict[nn.Parameter, float]:
        """Return this backbone's entries of `Network.get_learning_rate_scales`."""
        return {}

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype


def pool_layers(
    layers: list[Tensor], frame_count: int, has_deviations: bool, valid_fractions: Sequence[float]
) -> Tensor:
    """Return every layer's means over `frame_count` equal time intervals, as [batch, frame_count, features].

    With `has_deviations`, each layer's standard deviations follow its means. The batch has one equal group for each of
    `valid_fractions`. A group's intervals span only that fraction of the time axis, and the rest is padding.
    """

    def pool_frames(frames: Tensor) -> Tensor:
        groups = zip(frames.unflatten(0, (len(valid_fractions), -1)), valid_fractions, strict=True)
        unpadded_groups = (group[..., : max(1, round(fraction * frames.shape[2]))] for group, fraction in groups)
        return torch.cat([functional.adaptive_avg_pool1d(group, frame_count) for group in unpadded_groups])

    statistics = []
    for layer in layers:
        frames = layer.float().transpose(1, 2)
        statistics.append(mean := pool_frames(frames))
        if has_deviations:
            statistics.append((pool_frames(frames.square()) - mean.square()).clamp(min=1e-6).sqrt())
    return torch.cat(statistics, 1).transpose(1, 2)


def merge_views(frames: Tensor, settings: PretrainedSettings) -> Tensor:
    """Average frames [batch, time, views, features] over the views, if `settings.merge_views` is set."""
    return frames.mean(2, keepdim=True) if settings.merge_views else frames


class BackboneInput(FeatureExtractor):
    """The feature extractor of a fine-tuned backbone, which computes only its spectrogram."""

    def __init__(self, backbone: Backbone, weights_key: str) -> None:
        super().__init__()
        self._compute_spectrogram, self.settings = backbone.compute_spectrogram, backbone.feature_settings
        self.key = hash_values("trunk input", 2, weights_key, self.settings.model_dump())
        _, frame_count, n_mels = self(torch.zeros(1, self.settings.sample_count)).shape
        self.shape = (frame_count, n_mels)

    def forward(self, samples: Tensor) -> Tensor:
        return self._compute_spectrogram(samples)


class FrozenBackbones(FeatureExtractor):
    """Every backbone's layer outputs for each speed and view, concatenated as [batch, time, variants * features]."""

    def __init__(
        self,
        backbones: list[Backbone],
        weights_key: str,
        model_settings: PretrainedSettings,
        dtype: torch.dtype,
        device: torch.device,
        should_wrap: bool,
    ) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(backbones).eval().requires_grad_(False)
        for backbone in backbones:
            backbone_dtype = torch.float32 if backbone.is_lightweight else dtype
            backbone.to(device, backbone_dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.is_lightweight = all(backbone.is_lightweight for backbone in backbones)
        self.batch_size = LIGHTWEIGHT_BATCH_SIZES[device.type] if self.is_lightweight else 1
        self.uses_gpu = self.is_lightweight and device.type == "cuda"
        self.settings, self.model_settings, self.device = backbones[0].feature_settings, model_settings, device
        feature_count = sum(backbone.feature_count for backbone in backbones) * model_settings.statistic_count
        self.shape = (model_settings.count_frames(self.settings), model_settings.variant_count * feature_count)
        # A sped-up clip ends early. Unless it wraps around, its frames exclude the padding, so they stay time-aligned.
        self.should_wrap = should_wrap
        self.valid_fractions = [1 if should_wrap else min(1, 1 / speed) for speed in model_settings.speeds]
        variant_settings = model_settings.model_dump(include={"speeds", "views", "merge_views", "deviations"})
        precision = [backbone.dtype for backbone in backbones], device.type
        output_settings = self.settings.model_dump(), self.shape, self.valid_fractions, variant_settings, precision
        self.key = hash_values("frozen", 2, weights_key, *output_settings)
        self.backbone_parameter_count = sum(weight.numel() for weight in self.parameters())

    def preprocess(self, samples: Tensor) -> list[Tensor]:
        """Return each backbone's spectrograms, as [batch, speeds, time, mel]."""
        sample_rate, sample_count, should_wrap = self.settings.rate, self.settings.sample_count, self.should_wrap
        waveforms = [
            samples if speed == 1 else resample(samples, sample_rate * speed, sample_rate, sample_count, should_wrap)
            for speed in self.model_settings.speeds
        ]
        return [
            torch.stack([cast(Backbone, backbone).compute_spectrogram(waveform) for waveform in waveforms], 1)
            for backbone in self.backbones
        ]

    def encode_batch(self, preprocessed: list[Tensor]) -> Tensor:
        settings, outputs = self.model_settings, []
        options = self.shape[0], settings.deviations, settings.views, self.valid_fractions
        for backbone, spectrograms in zip(self.backbones, preprocessed, strict=True):
            assert isinstance(backbone, Backbone)
            grouped_by_speed = spectrograms.to(self.device).transpose(0, 1).flatten(0, 1)
            outputs.append(backbone.compute_frame_features(grouped_by_speed, *options))
        frames: Tensor = merge_views(torch.cat(outputs, 3), settings).unflatten(0, (len(settings.speeds), -1))
        return frames.permute(1, 2, 0, 3, 4).flatten(2).cpu()

    def forward(self, samples: Tensor) -> Tensor:
        return self.encode_batch(self.preprocess(samples))
