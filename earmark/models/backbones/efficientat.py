"""EfficientAT's feature extractor and MobileNetV3 (Schmid, Koutini and Widmer, ICASSP 2023), and a tagger on them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchaudio.compliance.kaldi import get_mel_banks

from earmark.models.config import AUDIOSET_MAX_HZ, FeatureSettings
from earmark.models.features import LogMel, to_power
from earmark.models.kernels.convolution import convolve_and_activate
from earmark.models.network import MaskNetwork
from earmark.utils.files import hash_values

AUDIOSET_FEATURES = FeatureSettings(rate=32_000, seconds=10, window=1024, hop=320, bands=128, high_hz=AUDIOSET_MAX_HZ)
AUDIOSET_CLASS_COUNT = 527
HANN_WINDOW_LENGTH = 800  # in samples, zero-padded to the FFT size
PREEMPHASIS_COEFFICIENT = 0.97
MASK_BIN_WEIGHT = 0.25  # of a time-frequency bin in its mask logit's input; the rest is its frame's mean


class BlockSpec(NamedTuple):
    """A block of MobileNetV3-large at width multiplier 1 (Howard et al., 2019, Table 1)."""

    kernel_size: int
    expanded_channels: int
    out_channels: int
    stride: int = 1
    has_gate: bool = False  # squeeze-and-excitation


RELU_BLOCKS = [
    BlockSpec(3, 16, 16),
    BlockSpec(3, 64, 24, stride=2),
    BlockSpec(3, 72, 24),
    BlockSpec(5, 72, 40, stride=2, has_gate=True),
    BlockSpec(5, 120, 40, has_gate=True),
    BlockSpec(5, 120, 40, has_gate=True),
]
HARDSWISH_BLOCKS = [
    BlockSpec(3, 240, 80, stride=2),
    BlockSpec(3, 200, 80),
    BlockSpec(3, 184, 80),
    BlockSpec(3, 184, 80),
    BlockSpec(3, 480, 112, has_gate=True),
    BlockSpec(3, 672, 112, has_gate=True),
    BlockSpec(5, 672, 160, stride=2, has_gate=True),
    BlockSpec(5, 960, 160, has_gate=True),
    BlockSpec(5, 960, 160, has_gate=True),
]


class KaldiMel(LogMel):
    """Power in decibels on Kaldi's mel bands, after pre-emphasis."""

    def __init__(self, requested: FeatureSettings = AUDIOSET_FEATURES) -> None:
        """Only `seconds`, `low_hz` and `high_hz` are taken from `requested`. The other settings are EfficientAT's."""
        settings = AUDIOSET_FEATURES.model_copy(update={"seconds": requested.seconds})
        super().__init__(settings)
        self.key = hash_values("kaldi mel", 1, requested.seconds, requested.low_hz, requested.high_hz)
        padding = (settings.window - HANN_WINDOW_LENGTH) // 2
        self.window_function = functional.pad(torch.hann_window(HANN_WINDOW_LENGTH, periodic=False), (padding, padding))
        filters, _ = get_mel_banks(settings.bands, settings.window, settings.rate, 0, settings.high_hz, 100, -500, 1)
        self.filters = functional.pad(filters, (0, 1)).T.contiguous()  # Kaldi omits the Nyquist bin
        frequencies = torch.fft.rfftfreq(settings.window, 1 / settings.rate)
        self.filters[(frequencies < requested.low_hz) | (frequencies > requested.high_hz)] = 0

    def apply_preemphasis(self, samples: Tensor) -> Tensor:
        return samples[..., 1:].add(samples[..., :-1], alpha=-PREEMPHASIS_COEFFICIENT)


def _round_channels(channel_count: float) -> int:
    """Round to the nearest multiple of 8, or up if that would lose over 10%."""
    nearest = max(8, int(channel_count + 4) // 8 * 8)
    return nearest if nearest >= 0.9 * channel_count else nearest + 8


def count_last_channels(width_multiplier: float) -> int:
    """Return the number of output channels of the last convolution."""
    return 6 * _round_channels(HARDSWISH_BLOCKS[-1].out_channels * width_multiplier)


def average_over_frequency(feature_maps: Tensor) -> Tensor:
    """Return the mean of [batch, channels, time, frequency] over frequency, as [batch, time, channels]."""
    return functional.avg_pool2d(feature_maps, (1, feature_maps.shape[3]))[..., 0].mT


def _compute_moving_average(frames: Tensor, radius: int) -> Tensor:
    """Return the mean of [batch, time, channels] over the frames within `radius` of each."""
    inputs = frames.mT[..., None]
    return functional.avg_pool2d(inputs, (2 * radius + 1, 1), 1, (radius, 0), count_include_pad=False)[..., 0].mT


class InvertedResidual(nn.Module):
    """A MobileNetV3 block: expansion, depthwise convolution, an optional gate, and projection."""

    def __init__(self, in_channels: int, spec: BlockSpec, width_multiplier: float, activation: str) -> None:
        super().__init__()
        channels = _round_channels(spec.expanded_channels * width_multiplier)
        self.out_channels = _round_channels(spec.out_channels * width_multiplier)
        self.activation, self.is_residual = activation, spec.stride == 1 and in_channels == self.out_channels
        self.expand = nn.Conv2d(in_channels, channels, 1) if channels != in_channels else None
        padding = spec.kernel_size // 2
        self.depthwise = nn.Conv2d(channels, channels, spec.kernel_size, spec.stride, padding, groups=channels)
        self.gate = None
        if spec.has_gate:
            squeezed_channels = _round_channels(channels // 4)
            squeeze, excite = nn.Linear(channels, squeezed_channels), nn.Linear(squeezed_channels, channels)
            self.gate = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Sigmoid())
        self.project = nn.Conv2d(channels, self.out_channels, 1)

    def forward(self, feature_maps: Tensor, context_radius: int | None) -> tuple[Tensor, Tensor]:
        """Return the outputs of the block and of its depthwise convolution.

        The gate's input is the mean of the frames within `context_radius`, or of all frames if that is None.
        """
        expanded = convolve_and_activate(self.expand, feature_maps, self.activation) if self.expand else feature_maps
        gated = depthwise_maps = convolve_and_activate(self.depthwise, expanded, self.activation)
        if self.gate:
            if context_radius is None:
                context = depthwise_maps.mean((2, 3))[:, None]
            else:
                context = _compute_moving_average(average_over_frequency(depthwise_maps), context_radius)
            gated = depthwise_maps * self.gate(context).mT[..., None]
        outputs = convolve_and_activate(self.project, gated, "none")
        return outputs.add_(feature_maps) if self.is_residual else outputs, depthwise_maps


class EfficientAt(nn.Module):
    """MobileNetV3-large, with batch normalisation folded into the convolutions."""

    def __init__(self, width_multiplier: float) -> None:
        super().__init__()
        channels, blocks = _round_channels(16 * width_multiplier), []
        self.stem = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        for specs, activation in ((RELU_BLOCKS, "relu"), (HARDSWISH_BLOCKS, "hardswish")):
            for spec in specs:
                blocks.append(InvertedResidual(channels, spec, width_multiplier, activation))
                channels = blocks[-1].out_channels
        self.blocks = nn.ModuleList(blocks)
        last_channels, hidden_size = count_last_channels(width_multiplier), _round_channels(1280 * width_multiplier)
        self.last = nn.Conv2d(channels, last_channels, 1)
        self.classifier = nn.Sequential(
            nn.Linear(last_channels, hidden_size), nn.Hardswish(), nn.Linear(hidden_size, AUDIOSET_CLASS_COUNT)
        )
        self.layer_widths = [block.depthwise.out_channels for block in blocks] + [self.last.out_channels]

    def forward(self, mel_power: Tensor, layer_count: int = 1, context_radius: int | None = None) -> list[Tensor]:
        """Return the last `layer_count` layers' outputs [batch, channels, time, frequency] for [batch, time, mel].

        The layers are each block's depthwise convolution, and then the last convolution. `context_radius` limits the
        gates to that many input frames on each side. With None, they average the whole window, as upstream.
        """
        inputs = ((mel_power + 1e-5).log_().add_(4.5).div_(5)).unsqueeze(3).permute(0, 3, 1, 2)  # channels last
        feature_maps, total_stride, outputs = convolve_and_activate(self.stem, inputs, "hardswish"), 2, []
        for index, (block, spec) in enumerate(zip(self.blocks, RELU_BLOCKS + HARDSWISH_BLOCKS, strict=True)):
            total_stride *= spec.stride
            feature_maps, depthwise_maps = block(feature_maps, context_radius and context_radius // total_stride)
            if index >= len(self.layer_widths) - layer_count:
                outputs.append(depthwise_maps)
        return [*outputs, convolve_and_activate(self.last, feature_maps, "hardswish")]


class AudioSetTagger(MaskNetwork):
    """A tagger with the upstream scores. Its masks come from the same classifier, run on each time-frequency bin."""

    def __init__(self, network: EfficientAt) -> None:
        super().__init__(AUDIOSET_FEATURES.bands)
        self.network = network

    def encode(self, features: Tensor) -> Tensor:
        (feature_maps,) = self.network.forward(to_power(features))
        return feature_maps

    def compute_mask_logits(self, feature_maps: Tensor) -> Tensor:
        """Classify each bin after averaging it with its neighbours in time and with its frame, to reduce noise."""
        smoothed = functional.avg_pool2d(feature_maps, (3, 1), 1, (1, 0), count_include_pad=False)
        bins = smoothed.mean(3, keepdim=True).lerp(smoothed, MASK_BIN_WEIGHT)
        logits: Tensor = self.network.classifier(bins.permute(0, 2, 3, 1))
        return logits.permute(0, 3, 1, 2)

    def compute_logits(self, feature_maps: Tensor) -> Tensor:
        logits: Tensor = self.network.classifier(self.embed(feature_maps))
        return logits

    def classify(self, feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_logits(feature_maps), self.compute_mask_logits(feature_maps)
