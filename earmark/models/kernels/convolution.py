"""Faster convolutions on a CPU: Winograd's algorithm in training, and a fused activation in inference.

Winograd's F(4, 3) along time halves the multiplications of a 3x3 convolution. For a tile d of six frames and a filter
g of three taps, the four output frames y[i] = sum_k d[i + k] * g[k] equal

    y = A^T ((G g) * (B^T d))

G g and B^T d each have six components, and each product of two components is a convolution along frequency alone.
It is used only in compiled float32 training, because the transforms lose too much precision in bfloat16.

`inputs` are [batch, time, frequency, channels], and `feature_maps` are [batch, channels, time, frequency].
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from earmark.models.kernels import enable_fusion, fuse_kernel, is_fusing
from earmark.models.kernels.normalization import to_channels_first, to_channels_last

MIN_WINOGRAD_CHANNELS = 64  # with fewer, the transforms cost as much time as they save
CHUNK_BYTES_PER_THREAD = 1_300_000
INTERPOLATION_POINTS = (0, 3 / 2, -3 / 2, 2 / 3, -2 / 3)  # chosen for their low rounding error
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda feature_maps: feature_maps,
    "relu": functional.relu,
    "hardswish": functional.hardswish,
}


def _build_vandermonde(term_count: int) -> np.ndarray:
    """Return the matrix [6, term_count] that evaluates a polynomial at `INTERPOLATION_POINTS` and at infinity."""
    return np.vstack([np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


# B^T, A and A^T, as tuples, which the compiler treats as constants.
INPUT_TRANSFORM, ADJOINT_OUTPUT_TRANSFORM, OUTPUT_TRANSFORM = (
    tuple(map(tuple, matrix.round(12).tolist()))
    for matrix in (np.linalg.inv(_build_vandermonde(6)).T, _build_vandermonde(4), _build_vandermonde(4).T)
)
FILTER_TRANSFORM = torch.from_numpy(_build_vandermonde(3)).float()  # G


def _apply_matrix(matrix: Sequence[Sequence[float]], terms: Sequence[Tensor]) -> list[Any]:
    """Return matrix @ terms as a list with one tensor for each row, skipping the factors that are 0."""
    return [sum(factor * term for factor, term in zip(row, terms, strict=True) if factor) for row in matrix]


def _split_phases(inputs: Tensor, left_padding: int, tile_count: int) -> tuple[Tensor, ...]:
    """Return padded[:, i::4] for i from 0 to 3, where `inputs` are zero-padded to 4 * `tile_count` frames."""
    padding = 4 * tile_count - inputs.shape[1]
    padded = functional.pad(inputs, (0, 0, 0, 0, left_padding, padding - left_padding)) if padding else inputs
    return padded.reshape(len(inputs), tile_count, 4, *inputs.shape[2:]).unbind(2)


@fuse_kernel
def _transform_overlapping_tiles(inputs: Tensor) -> list[Tensor]:
    """Return B^T d for each tile d of frames 4n - 1 to 4n + 4, as six [batch, tiles, frequency, channels]."""
    phases = _split_phases(inputs, 1, (inputs.shape[1] + 3) // 4 + 1)
    return _apply_matrix(INPUT_TRANSFORM, [*(phase[:, :-1] for phase in phases), phases[0][:, 1:], phases[1][:, 1:]])


@fuse_kernel
def _transform_disjoint_tiles(inputs: Tensor) -> list[Tensor]:
    """Return A x for each tile x of frames 4n to 4n + 3, as six [batch, tiles, frequency, channels]."""
    return _apply_matrix(ADJOINT_OUTPUT_TRANSFORM, _split_phases(inputs, 0, (inputs.shape[1] + 3) // 4))


@fuse_kernel
def _transform_to_frames(products: list[Tensor], frame_count: int) -> Tensor:
    """Return y = A^T m for each tile's six products m, concatenated as [batch, frame_count, frequency, channels]."""
    return torch.stack(_apply_matrix(OUTPUT_TRANSFORM, products), 2).flatten(1, 2)[:, :frame_count].contiguous()


def _transform_filters(weight: Tensor) -> Tensor:
    """Return G g as [6, out_channels, in_channels, 1, 3], with each component in channels-last memory."""
    return torch.einsum("pt,oitf->pofi", FILTER_TRANSFORM, weight).contiguous()[:, :, None].movedim(4, 2)


def _convolve_components(components: list[Tensor], filters: Tensor, frame_count: int) -> Tensor:
    """Return the feature maps A^T ((G g) * (B^T d)), where `components` are B^T d and `filters` are G g."""
    products = (
        functional.conv2d(to_channels_first(component), weight, padding=(0, 1))
        for component, weight in zip(components, filters, strict=True)
    )
    return to_channels_first(_transform_to_frames([to_channels_last(product) for product in products], frame_count))


def _compute_filter_gradient(inputs: Tensor, gradient: Tensor, filters: Tensor) -> Tensor:
    """Return conv2d_weight(inputs, filters.shape, gradient) for one component, as [out_channels, in_channels, 3].

    A component's tiles are independent, so the gradient is summed over chunks of tiles that fit the CPU cache.
    """
    chunk_bytes = max(CHUNK_BYTES_PER_THREAD * torch.get_num_threads(), 4 * filters.nbytes)
    tile_count = max(1, chunk_bytes // inputs[0, 0].nbytes)
    chunks = (to_channels_first(tensor.flatten(0, 1)[None]).split(tile_count, 2) for tensor in (inputs, gradient))
    total = torch.zeros_like(filters)
    for input_chunk, gradient_chunk in zip(*chunks, strict=True):
        total += conv2d_weight(input_chunk, filters.shape, gradient_chunk, padding=(0, 1))  # type: ignore[no-untyped-call]
    return total[:, :, 0]


class _WinogradConvolution(torch.autograd.Function):
    """The function conv2d(feature_maps, weight, padding=1) for a 3x3 `weight`."""

    @staticmethod
    def forward(context: Any, feature_maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(feature_maps, weight)
        components = _transform_overlapping_tiles(to_channels_last(feature_maps.detach()))
        return _convolve_components(components, _transform_filters(weight), feature_maps.shape[2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `feature_maps` and `weight`, which share one transform of `gradient`.

        The first is conv2d(gradient, weight.transpose(0, 1).flip(2, 3), padding=1). The second is
        G^T ((B^T gradient) * (A feature_maps)), summed over the tiles, and then transposed and flipped back.
        """
        feature_maps, weight = context.saved_tensors
        filters = _transform_filters(weight.transpose(0, 1).flip(2, 3))
        with enable_fusion():
            gradient_components = _transform_overlapping_tiles(to_channels_last(gradient).contiguous())
            input_gradient = _convolve_components(gradient_components, filters, feature_maps.shape[2])
            input_components = _transform_disjoint_tiles(to_channels_last(feature_maps.detach()))
        pairs = zip(gradient_components, input_components, strict=True)
        filter_gradients = torch.stack([_compute_filter_gradient(*pair, filters[0]) for pair in pairs])
        return input_gradient, torch.einsum("pt,piof->oitf", FILTER_TRANSFORM, filter_gradients).flip(2, 3)


class Convolution(nn.Conv2d):
    """A convolution with no bias, padded to keep the input's size at stride 1. It uses Winograd where it can."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int | tuple[int, int] = 1
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
        self.can_use_winograd = kernel_size == 3 and self.stride == (1, 1) and in_channels >= MIN_WINOGRAD_CHANNELS

    def forward(self, feature_maps: Tensor) -> Tensor:
        if self.can_use_winograd and is_fusing() and not torch.is_autocast_enabled("cpu"):
            outputs: Tensor = _WinogradConvolution.apply(feature_maps, self.weight)  # type: ignore[no-untyped-call]
            return outputs
        return super().forward(feature_maps)


def convolve_and_activate(layer: nn.Conv2d, feature_maps: Tensor, activation: str) -> Tensor:
    """Return activation(layer(feature_maps)). In CPU inference it is one oneDNN pass, which has no gradient."""
    has_onednn = feature_maps.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and torch.is_inference_mode_enabled() and not torch.compiler.is_compiling():
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        outputs: Tensor = torch.ops.mkldnn._convolution_pointwise(
            feature_maps, layer.weight, layer.bias, *geometry, activation, [], ""
        )
        return outputs
    return ACTIVATIONS[activation](layer(feature_maps))
