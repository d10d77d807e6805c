"""The attention of TFNet's `CodeBlock` in two passes over the feature maps.

It equals `CodeBlock.apply_attention`, which for feature maps x (the paper's U2) and gates y is

    leaky_relu(alpha * norm_T(y_T * x) + beta * norm_F(y_F * x) + gamma * x)

Batch normalisation is a scale and a shift for each channel, so this is also

    leaky_relu(x * (frame_scale + band_scale) + shift)

    frame_scale = gamma + alpha * scale_T * y_T
    band_scale  = beta * scale_F * y_F
    shift       = alpha * shift_T + beta * shift_F

No branch is materialised. A gate is constant along one axis, and along that axis its branch's moments are

    mean(y * x) = y * mean(x)        mean((y * x)^2) = y^2 * mean(x^2)
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.kernels import fuse_kernel
from earmark.models.kernels.normalization import (
    ALONG_FREQUENCY,
    ALONG_TIME,
    NEGATIVE_SLOPE,
    BatchNorm,
    Moments,
    compute_moments,
    expand_over_frames,
    to_channels_first,
    to_channels_last,
)

TIME, FREQUENCY = 2, 3  # the axes of channels-first feature maps


class Branch(NamedTuple):
    """One gated branch: the axis along which its gate varies, and its normalisation."""

    axis: int
    norm: BatchNorm


def _squeeze_channels(inputs: Tensor, filters: Tensor) -> Tensor:
    """Return inputs [batch, time, mel, channel] @ filters.T, as float32 [batch, branch, time, mel]."""
    if torch.compiler.is_compiling():  # a sum is fused into the compiled loop, and a matrix product is not
        return torch.stack([(inputs * weights).sum(3) for weights in filters], 1)
    return to_channels_first(inputs @ filters.T).float().contiguous()


@fuse_kernel
def _squeeze_with_moments(inputs: Tensor, filters: Tensor) -> tuple[Tensor, Moments, Moments]:
    """Return x @ filters.T, and (mean(x), mean(x^2)) per frame and per mel band, for x [batch, time, mel, channel]."""
    frame_moments, band_moments = compute_moments(inputs, ALONG_FREQUENCY), compute_moments(inputs, ALONG_TIME)
    return _squeeze_channels(inputs, filters), frame_moments, band_moments


def _apply_gates(inputs: Tensor, frame_scale: Tensor, band_scale: Tensor, shift: Tensor) -> Tensor:
    """Return the weighted sum of the normalised branches after its leaky ReLU: X2 in `CodeBlock`."""
    return functional.leaky_relu(inputs * (frame_scale + band_scale) + shift, NEGATIVE_SLOPE)


@fuse_kernel
def _apply_gates_and_pool(inputs: Tensor, frame_scale: Tensor, band_scale: Tensor, shift: Tensor) -> Tensor:
    """Return avg_pool2d(leaky_relu(inputs * (frame_scale + band_scale) + shift), 2) as [batch, time, mel, channel]."""
    batch_size, frame_count, n_mels, channel_count = inputs.shape
    gated = _apply_gates(inputs, frame_scale, band_scale, shift)[:, : frame_count // 2 * 2, : n_mels // 2 * 2]
    return gated.reshape(batch_size, frame_count // 2, 2, n_mels // 2, 2, channel_count).mean((2, 4)).to(inputs.dtype)


def apply_fused_attention(
    feature_maps: Tensor,
    squeeze: nn.Conv2d,
    squeeze_norm: nn.BatchNorm2d,
    branches: Sequence[Branch],
    coefficients: Tensor,
    should_pool: bool,
) -> Tensor:
    """Return the attended feature maps [batch, channel, time, mel], average-pooled by 2 if `should_pool`.

    `coefficients` has one value for each of `branches`, and then one for the identity branch.
    """
    inputs, filters, zero = to_channels_last(feature_maps), squeeze.weight.flatten(1), squeeze.weight.new_zeros(())
    if squeeze_norm.training:
        squeezed, frame_moments, band_moments = _squeeze_with_moments(inputs, filters)
    else:  # the running statistics replace the moments
        squeezed, frame_moments, band_moments = _squeeze_channels(inputs, filters), (zero, zero), (zero, zero)
    squeezed = squeeze_norm(functional.leaky_relu(squeezed, NEGATIVE_SLOPE))
    scales, shift = {TIME: zero, FREQUENCY: zero}, zero
    for index, (axis, norm) in enumerate(branches):
        averaged_axis = ALONG_FREQUENCY if axis == TIME else ALONG_TIME
        gate = squeezed[:, index, :, :, None].mean(averaged_axis, keepdim=True).sigmoid()
        mean, mean_square = frame_moments if axis == TIME else band_moments
        norm_scale, norm_shift = norm.compute_scale_and_shift(mean * gate, mean_square * gate.square(), inputs)
        scales[axis] = coefficients[index] * norm_scale * gate
        shift = shift + coefficients[index] * norm_shift
    frame_scale, shift = expand_over_frames(coefficients[-1] + scales[TIME], inputs), expand_over_frames(shift, inputs)
    apply_gates = _apply_gates_and_pool if should_pool else _apply_gates
    # Reusing `inputs` here would change the order in which gradients are summed, and so their rounding.
    outputs = apply_gates(to_channels_last(feature_maps), frame_scale, scales[FREQUENCY], shift)
    return to_channels_first(outputs).to(feature_maps.dtype)
