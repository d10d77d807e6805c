"""Feature extractors, which map audio windows to a network's input, identically in training and in inference."""

import math
from functools import cached_property

import numpy as np
import soxr
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchaudio.functional import melscale_fbanks

from earmark.models.config import FeatureSettings
from earmark.utils.files import hash_values

BANDS_PER_BLOCK = 16
SAMPLES_PER_CHUNK = 400_000  # so that a chunk's frames fit the CPU cache
POWER_FLOOR = 1e-10
NEPERS_PER_DB = math.log(10) / 10


def to_decibels(power: Tensor) -> Tensor:
    return power.clamp(min=POWER_FLOOR).log10_().mul_(10)


def to_power(decibels: Tensor) -> Tensor:
    return (decibels * NEPERS_PER_DB).exp_()


class FeatureExtractor(nn.Module):
    """A map from waveforms [batch, samples] to features [batch, time, mel]. Both are on the CPU."""

    settings: FeatureSettings
    key: str  # the cache key, which changes whenever the output would
    shape: tuple[int, int]  # the frames and bands of one window
    backbone_parameter_count = 0  # of any frozen backbones
    is_lightweight = True  # otherwise one window keeps every thread busy, and may be computed in bfloat16
    batch_size = 1  # the preferred number of windows for `encode_batch`
    uses_gpu = False  # in `encode_batch`

    def preprocess(self, samples: Tensor) -> list[Tensor]:
        """Run the first stage, on the CPU, and return tensors [batch, ...] for `encode_batch`."""
        return [self(samples)]

    def encode_batch(self, preprocessed: list[Tensor]) -> Tensor:
        """Run the second stage, which may use a GPU, and return the features."""
        return preprocessed[0]


class LogMel(FeatureExtractor):
    """Power in decibels on Slaney mel bands, optionally min-max scaled to 0 to 1 in each window."""

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__()
        self.settings = settings
        self.key = hash_values("log-mel", 2, settings.model_dump())
        self.shape = (settings.frame_count, settings.bands)
        # Not buffers, so they stay float32 and on the CPU when the model is moved or cast.
        self.window_function = torch.hann_window(settings.window, periodic=not settings.symmetric)
        bin_count, hz_range = settings.window // 2 + 1, (settings.low_hz, settings.high_hz)
        self.filters: Tensor = melscale_fbanks(bin_count, *hz_range, settings.bands, settings.rate, "slaney", "slaney")

    def apply_preemphasis(self, samples: Tensor) -> Tensor:
        return samples

    def compute_stft(self, samples: Tensor) -> Tensor:
        """Return the complex short-time Fourier transform, as [batch, bins, time]."""
        return torch.stft(
            samples, self.settings.window, self.settings.hop, window=self.window_function, return_complex=True
        )

    def compute_power(self, samples: Tensor) -> Tensor:
        """Return the mel power spectrogram [batch, time, mel]."""
        if torch.compiler.is_compiling():
            return self._compute_power_by_convolution(samples)
        chunks = samples.split(max(1, SAMPLES_PER_CHUNK // samples.shape[1]))
        return torch.cat([self._compute_power_by_fft(chunk) for chunk in chunks])

    def _compute_power_by_fft(self, samples: Tensor) -> Tensor:
        n_fft = self.settings.window
        padded = functional.pad(self.apply_preemphasis(samples), (n_fft // 2, n_fft // 2), "reflect")
        frames = padded.unfold(1, n_fft, self.settings.hop)[:, : self.settings.frame_count]
        # NumPy's complex magnitude is vectorised, and torch's is not.
        power = torch.from_numpy(np.abs(torch.fft.rfft(frames * self.window_function).numpy())).square_()
        return torch.cat([power[..., bins] @ filters for bins, filters in self._filter_blocks], 2)

    @cached_property
    def _filter_blocks(self) -> list[tuple[slice, Tensor]]:
        """Blocks of adjacent mel filters, each cropped to its slice of non-zero bins, as `filters` is sparse."""
        blocks = []
        for filters in self.filters.split(BANDS_PER_BLOCK, 1):
            nonzero_bins = filters.any(1).nonzero().flatten().tolist() or [0]
            bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1)
            blocks.append((bins, filters[bins].contiguous()))
        return blocks

    def _compute_power_by_convolution(self, samples: Tensor) -> Tensor:
        """Return the same as `compute_power`, for export, since inference runtimes have a slow STFT or none."""
        n_fft = self.settings.window
        bin_count = min(math.ceil(self.settings.high_hz / self.settings.rate * n_fft), n_fft // 2) + 1
        # In NumPy, so that it is traced as one constant.
        angles = 2 * np.pi / n_fft * np.outer(np.arange(bin_count), np.arange(n_fft))
        basis = torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)]).astype(np.float32))
        padded = functional.pad(self.apply_preemphasis(samples)[:, None], (n_fft // 2, n_fft // 2), "reflect")
        squares = functional.conv1d(padded, (basis * self.window_function)[:, None], stride=self.settings.hop).square()
        power = squares[:, :bin_count] + squares[:, bin_count:]  # the real and imaginary parts
        return power.mT[:, : self.settings.frame_count] @ self.filters[:bin_count]

    def forward(self, samples: Tensor) -> Tensor:
        return self.scale_levels(to_decibels(self.compute_power(samples)))

    def scale_levels(self, levels: Tensor) -> Tensor:
        """Return `levels`, in decibels, unchanged or min-max scaled in each window, as `settings.scale` selects."""
        if self.settings.scale == "db":
            return levels
        above_minimum = levels - levels.amin((1, 2), keepdim=True)
        return above_minimum / above_minimum.amax((1, 2), keepdim=True).clamp(min=1e-3)  # silence has no range


@torch.library.custom_op("earmark::resample", mutates_args=())
def resample(samples: Tensor, source_rate: float, target_rate: float, sample_count: int, should_wrap: bool) -> Tensor:
    """Return resampled waveforms [batch, sample_count], truncated or zero-padded, or repeated if `should_wrap`."""
    resampled = np.zeros((len(samples), sample_count), np.float32)
    for row, clip in zip(resampled, samples.numpy(), strict=True):
        waveform = soxr.resample(clip, source_rate, target_rate)[:sample_count]
        waveform = np.resize(waveform, sample_count) if should_wrap else waveform
        row[: len(waveform)] = waveform
    return torch.from_numpy(resampled)


@resample.register_fake
def _allocate_resampled(
    samples: Tensor, source_rate: float, target_rate: float, sample_count: int, should_wrap: bool
) -> Tensor:
    return samples.new_empty(samples.shape[0], sample_count)
