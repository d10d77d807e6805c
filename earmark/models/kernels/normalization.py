"""Normalisation fused with its activation: one pass over the feature maps for their moments, and one to scale them.

Both passes rely on the identity

    weight * (x - mean) / sqrt(variance + eps) + bias = x * scale + shift

with variance = mean(x^2) - mean^2, scale = weight / sqrt(variance + eps) and shift = bias - mean * scale.

They are used only when compiled, and torch's layers otherwise. `inputs` are [batch, time, frequency, channels], and
`feature_maps` are [batch, channels, time, frequency].
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.kernels import fuse_kernel, is_fusing

NEGATIVE_SLOPE = 0.2
ALONG_TIME, ALONG_FREQUENCY = 1, 2  # the axes of channels-last inputs

Moments = tuple[Tensor, Tensor]  # the mean and the mean square


def to_channels_last(feature_maps: Tensor) -> Tensor:
    return feature_maps.permute(0, 2, 3, 1)


def to_channels_first(inputs: Tensor) -> Tensor:
    return inputs.permute(0, 3, 1, 2)


def expand_over_frames(values: Tensor, inputs: Tensor) -> Tensor:
    """Return `values` copied to [batch, time, 1, channels], so their gradient is summed per frame, in the CPU cache."""
    return values.expand(*inputs.shape[:2], 1, inputs.shape[3]).contiguous()


@fuse_kernel
def compute_moments(inputs: Tensor, axis: int, is_leaky: bool = False) -> Moments:
    """Return mean(x) and mean(x^2) along `axis` in float32, where x is `inputs`, or their leaky ReLU if `is_leaky`."""
    values = functional.leaky_relu(inputs.float(), NEGATIVE_SLOPE) if is_leaky else inputs.float()
    return values.mean(axis, keepdim=True), values.square().mean(axis, keepdim=True)


@fuse_kernel
def _apply_affine_then_relu(inputs: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return relu(inputs * scale + shift), which equals relu(norm(inputs))."""
    return (inputs * scale + shift).relu().to(inputs.dtype)


@fuse_kernel
def _apply_leaky_relu_then_affine(inputs: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return leaky_relu(inputs) * scale + shift, which equals norm(leaky_relu(inputs))."""
    return (functional.leaky_relu(inputs.float(), NEGATIVE_SLOPE) * scale + shift).to(inputs.dtype)


class BatchNorm(nn.BatchNorm2d):
    """Batch normalisation that can also be expressed as a scale and a shift, for a fused pass to apply."""

    def compute_scale_and_shift(self, means: Tensor, mean_squares: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and shift [channels] such that batch_norm(x) = x * scale + shift.

        `means` and `mean_squares` are the moments of x along one axis, and `inputs` has the shape of x. Training
        updates the running statistics from the moments, and inference uses the running statistics instead.
        """
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        mean, variance = self.running_mean, self.running_var
        if self.training:
            value_count = inputs[..., 0].numel()
            mean = means.mean((0, 1, 2))
            variance = (mean_squares.mean((0, 1, 2)) - mean.square()).clamp(min=0)
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach() * (value_count / max(value_count - 1, 1)), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale


class BatchNormRelu(BatchNorm):
    """The layer relu(batch_norm(x))."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        if not is_fusing():
            return super().forward(feature_maps).relu_()
        inputs = to_channels_last(feature_maps)
        scale, shift = self.compute_scale_and_shift(*compute_moments(inputs, ALONG_FREQUENCY), inputs)
        scale, shift = expand_over_frames(scale, inputs), expand_over_frames(shift, inputs)
        return to_channels_first(_apply_affine_then_relu(inputs, scale, shift))


class LeakyBatchNorm(BatchNorm):
    """The layer batch_norm(leaky_relu(x))."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        if not is_fusing():
            return super().forward(functional.leaky_relu_(feature_maps, NEGATIVE_SLOPE))
        inputs = to_channels_last(feature_maps)
        scale, shift = self.compute_scale_and_shift(*compute_moments(inputs, ALONG_FREQUENCY, is_leaky=True), inputs)
        scale, shift = expand_over_frames(scale, inputs), expand_over_frames(shift, inputs)
        return to_channels_first(_apply_leaky_relu_then_affine(inputs, scale, shift))


class GroupNormRelu(nn.GroupNorm):
    """The layer relu(group_norm(x))."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Compiled GPU graphs use the passes too, as CUDA's kernel copies its input out of channels-last and back.
        if not (is_fusing() or torch.compiler.is_compiling()):
            return super().forward(feature_maps).relu_()
        inputs = to_channels_last(feature_maps)
        mean, mean_square = (self._average_groups(moment) for moment in compute_moments(inputs, ALONG_FREQUENCY))
        scale = self.weight * ((mean_square - mean.square()).clamp(min=0) + self.eps).rsqrt()
        shift = self.bias - mean * scale
        scale, shift = expand_over_frames(scale, inputs), expand_over_frames(shift, inputs)
        return to_channels_first(_apply_affine_then_relu(inputs, scale, shift))

    def _average_groups(self, frame_moments: Tensor) -> Tensor:
        """Return the mean of each channel's group over all frames, as [batch, 1, 1, channels]."""
        groups: Tensor = frame_moments.mean(1, keepdim=True).unflatten(3, (self.num_groups, -1))
        return groups.mean(4, keepdim=True).expand_as(groups).flatten(3)
