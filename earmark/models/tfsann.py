"""TFSANN (Cui, Ji, Han and Wang, 2019): a time-frequency mask for each class, pooled by rank.

For a log-mel spectrogram x, section 2.3 of the paper computes

    h = relu(group_norm(conv3x3(x))), for each layer    segmentation network    `encode`
    m = sigmoid(conv1x1(h))                             attention module        `compute_mask_logits`
    p = sum_j r^(j - 1) * m_(j) / Z(r)                  equation 1              `MaskNetwork.pool`

where m_(j) is the jth largest value in a class's mask, r is `decay`, and Z(r) = sum_j r^(j - 1).
"""

import torch
from torch import Tensor, nn

from earmark.models.config import TfsannSettings
from earmark.models.kernels.convolution import Convolution
from earmark.models.kernels.normalization import BatchNormRelu, GroupNormRelu
from earmark.models.network import MaskNetwork

NORM_GROUP_COUNT = 16


class Tfsann(MaskNetwork):
    """TFSANN with fine and coarse classes as the output channels of one 1x1 convolution, so they share all layers.

    A lean model has batch normalisation instead of group normalisation, and by default two more input channels.
    """

    def __init__(self, settings: TfsannSettings, n_mels: int, class_count: int) -> None:
        super().__init__(n_mels)
        self.decay, self.input_channel_count = settings.decay, settings.input_channel_count
        if not settings.lean:
            self.cpu_micro_batch_size = 1
        self.trunk = nn.Sequential()
        in_channels = settings.input_channel_count
        for depth, (out_channels, kernel_size, stride) in enumerate(settings.list_layers()):
            norm = BatchNormRelu(out_channels) if settings.lean else GroupNormRelu(NORM_GROUP_COUNT, out_channels)
            # These indexes are part of the stored weight names.
            self.trunk.add_module(str(3 * depth), Convolution(in_channels, out_channels, kernel_size, stride))
            self.trunk.add_module(str(3 * depth + 1), norm)
            in_channels = out_channels
        self.head = nn.Conv2d(in_channels, class_count, 1)
        assert self.head.bias is not None
        # The lean model starts with small weights and near-zero masks, as most tags are absent from most clips.
        nn.init.constant_(self.head.bias, -3 if settings.lean else 0)
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and not settings.lean:
                nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")

    def encode(self, features: Tensor) -> Tensor:
        """Return h, the output of the segmentation network, as [batch, channels, time, frequency]."""
        channels = [self.standardize(features)]
        if self.input_channel_count > 1:  # not in the paper
            band_positions = torch.linspace(-1, 1, features.shape[2], device=features.device)
            relative_levels = (features - features.mean(1, keepdim=True)) / 5  # to each band's mean over time
            channels += [relative_levels, band_positions.expand_as(features)]
        feature_maps: Tensor = self.trunk(torch.stack(channels, -1).permute(0, 3, 1, 2))
        return feature_maps

    def compute_mask_logits(self, feature_maps: Tensor) -> Tensor:
        """Return conv1x1(h), whose sigmoid is the masks m."""
        mask_logits: Tensor = self.head(feature_maps)
        return mask_logits
