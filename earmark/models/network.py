"""The interface of a network, global weighted rank pooling, and helpers that resize masks and count operations."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from earmark.models.config import FeatureSettings
from earmark.models.features import FeatureExtractor
from earmark.models.runtime import use_float32_inference

Loss = Callable[[Tensor, Tensor], Tensor]  # from logits and targets to their mean loss


class Examples(Protocol):
    """Labelled clips, as a network's post-training fit reads them. `targets` is [clips, classes, ...]."""

    classes: list[str]
    targets: NDArray[np.float32]
    feature_settings: FeatureSettings

    def iter_batches(
        self, clip_indexes: Sequence[int], max_windows: int, batch_size: int, extractor: FeatureExtractor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the features and targets of each clip's first `max_windows` windows.

        The features are the network's own input, unless `extractor` is given.
        """


class Network(nn.Module):
    """Maps features [batch, time, mel] to logits [batch, classes]. It owns its loss and its post-training fit."""

    has_masks: ClassVar[bool] = False
    is_frame_level: ClassVar[bool] = False  # it is trained on frame targets, so its masks are calibrated scores
    is_thread_safe: ClassVar[bool] = True
    fit_changes_scores: ClassVar[bool] = False  # whether `fit_after_training` affects more than the masks

    mean: Tensor
    deviation: Tensor
    log_odds: Tensor  # the calibration offset, which is added to the logits in inference
    cpu_micro_batch_size: int | None = None  # set where small batches are faster and give the same gradient
    has_independent_classes = False  # each class has a sigmoid, even if every clip has exactly one label
    background_index: int | None = None  # with independent classes, the one that means "none of the others"

    def __init__(self, n_mels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_mels))
        self.register_buffer("deviation", torch.ones(n_mels))
        self.register_buffer("log_odds", torch.zeros(()))

    def set_classes(self, classes: list[str], background: str | None) -> None:
        """Set whatever depends on the names of the classes."""
        self.background_index = classes.index(background) if background else None

    def set_statistics(self, mean: Tensor, standard_deviation: Tensor) -> None:
        """Store the training set's statistics for each mel band."""
        self.mean.copy_(mean)
        # The floor keeps a band that was empty in training from amplifying a recording that has energy there.
        self.deviation.copy_(standard_deviation.maximum(0.05 * standard_deviation.mean()).clamp(min=1e-6))

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation

    def get_learning_rate_scales(self) -> dict[nn.Parameter, float]:
        """Return the pretrained parameters that train at a multiple of the learning rate, without weight decay."""
        return {}

    def build_loss(self, multilabel: bool, label_smoothing: float, criterion: Loss | None = None) -> Loss:
        """Return the loss of the training output. `criterion` replaces cross-entropy or BCE on [batch, classes]."""
        if criterion is None and (multilabel or self.has_independent_classes):
            criterion = functional.binary_cross_entropy_with_logits
        elif criterion is None:
            criterion = partial(functional.cross_entropy, label_smoothing=label_smoothing)
        return partial(_ignore_unknown_targets, criterion) if self.has_independent_classes else criterion

    def fit_after_training(self, training_set: Examples, clips: Examples) -> str:
        """Fit the buffers that gradient descent does not, and return a message for the user or an empty string.

        `training_set` is either `clips` or the soundscapes that were mixed from them.
        """
        return ""

    def encode(self, features: Tensor) -> Tensor:
        """Return the feature maps [batch, channels, time, frequency] of the last layer before the classes."""
        raise NotImplementedError

    def classify(self, feature_maps: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits [batch, classes], and the mask logits [batch, classes, time, frequency] if it has masks."""
        raise NotImplementedError

    def compute_logits(self, feature_maps: Tensor) -> Tensor:
        """Return the logits [batch, classes], without any work that only the masks need."""
        return self.classify(feature_maps)[0]

    def embed(self, feature_maps: Tensor) -> Tensor:
        """Return one embedding for each window, as [batch, channels]."""
        return feature_maps.mean((2, 3))

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_logits(self.encode(features))

    def calibrate(self, logits: Tensor, multilabel: bool) -> Tensor:
        """Convert logits [batch, classes] to scores from 0 to 1."""
        if not (multilabel or self.has_independent_classes):
            return logits.softmax(1)
        scores = (logits + self.log_odds).sigmoid()
        if not self.has_independent_classes or self.background_index is None:
            return scores
        is_background = torch.arange(scores.shape[1], device=scores.device) == self.background_index
        return torch.where(is_background, 1 - scores.masked_fill(is_background, 0).amax(1, keepdim=True), scores)

    def predict(self, features: Tensor, multilabel: bool) -> Tensor:
        """Return scores [batch, classes] on the CPU, for features on any device."""
        with use_float32_inference():
            return self.calibrate(self(features.to(self.mean.device)), multilabel).cpu()

    @property
    def inference_batch_size(self) -> int:
        return 8 if self.mean.is_cuda else self.cpu_micro_batch_size or 8


def _ignore_unknown_targets(criterion: Loss, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss with each NaN target replaced by a correctly predicted negative, which has no gradient."""
    return criterion(logits.masked_fill(targets.isnan(), -30), targets.nan_to_num())


def _compute_rank_weights(logits: Tensor, decay: float) -> Tensor:
    """Return weights `decay ** rank`, normalised to sum to 1 along the last axis. The largest logit has rank 0."""
    ranks = torch.arange(logits.shape[-1] - 1, -1, -1, dtype=torch.float64, device=logits.device)
    weights = decay**ranks
    weights = (weights / weights.sum()).float()
    if logits.is_cuda or torch.compiler.is_compiling():
        order = logits.argsort()
    else:  # NumPy's sort cannot be traced, but is vectorised, and three times as fast as torch's on a CPU
        order = torch.from_numpy(np.argsort(logits.float().numpy()))
    return torch.empty_like(order, dtype=torch.float32).scatter_(-1, order, weights.expand_as(order))


def pool_by_rank(logits: Tensor, decay: float) -> Tensor:
    """Pool mask logits [batch, classes, ...] over all time-frequency bins into float32 probabilities [batch, classes].

    This is equation 1 of the TFSANN paper, with r = `decay`. The sigmoid is monotonic, so the logits are ranked
    instead of the masks, and the sort is excluded from the backward pass.
    """
    bin_logits = logits.flatten(2).contiguous()
    return (bin_logits.float().sigmoid() * _compute_rank_weights(bin_logits.detach(), decay)).sum(-1)


def resize_maps(feature_maps: Tensor, frame_count: int, band_count: int) -> Tensor:
    """Interpolate [batch, channels, time, frequency] bilinearly to [batch, channels, frame_count, band_count]."""
    if band_count == 1:  # torch's antialiasing gives every frame the value of the first when there is one band
        return resize_maps(feature_maps, frame_count, 2).mean(3, keepdim=True)
    is_downsampling = frame_count < feature_maps.shape[2]
    return functional.interpolate(feature_maps, (frame_count, band_count), mode="bilinear", antialias=is_downsampling)


class MaskNetwork(Network):
    """A network that predicts one mask for each class, and rank-pools it into that class's logit."""

    has_masks = True
    decay: float

    def compute_mask_logits(self, feature_maps: Tensor) -> Tensor:
        """Return the mask logits [batch, classes, time, frequency]."""
        raise NotImplementedError

    def pool(self, mask_logits: Tensor) -> Tensor:
        """Return the logits [batch, classes] of the rank-pooled masks."""
        # Rescaled into (0, 1), not clamped, so that a saturated mask still has a gradient.
        probabilities = pool_by_rank(mask_logits, self.decay) * (1 - 4e-7) + 1e-7
        return probabilities.log() - (-probabilities).log1p()

    def classify(self, feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        mask_logits = self.compute_mask_logits(feature_maps)
        return self.pool(mask_logits), mask_logits


def count_macs(extractor: FeatureExtractor, network: Network) -> int:
    """Return the multiply-accumulates of one window's convolutions and matrix products.

    Frozen backbones are included, and the spectrogram is not.
    """
    from torch.utils.flop_counter import FlopCounterMode  # it imports triton, which inference does not need

    preprocessed = extractor.preprocess(torch.zeros(1, extractor.settings.sample_count))
    # The counter does not count the fused kernels of recurrent layers and attention.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        network(extractor.encode_batch(preprocessed).to(network.mean.device))
    return int(counter.get_total_flops()) // 2
