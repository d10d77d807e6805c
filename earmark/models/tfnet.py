"""TFNet (Wang, Zou, Chong and Wang, 2019): convolution blocks with temporal and frequency attention.

Section 3.1 of the paper defines a block, for feature maps X1 [batch, channels, time, frequency], as

    U2  = layer3x3(layer3x3(X1))                        a layer is convolution, batch normalisation and PReLU
    u   = layer1x1(U2)                                  one channel for each branch
    z_T = mean of u over frequency                      equation 1
    z_F = mean of u over time                           equation 2
    y_T = tanh(W_T z_T + b_T)                           equation 3
    y_F = tanh(W_F z_F + b_F)                           equation 4
    U_T = y_T * U2                                      equation 5
    U_F = y_F * U2                                      equation 6
    X2  = alpha * U_T + beta * U_F + gamma * U2         equation 7
    X2' = avg_pool(X2)

`TextBlock` follows these equations. `CodeBlock` follows the authors' code, which differs and has only the blocks
`conv` and `tf-b`. Its `tf-a` is that `tf-b` with equal coefficients, and its `t` and `f` also omit a branch.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.config import TfnetSettings
from earmark.models.kernels.attention import FREQUENCY, TIME, Branch, apply_fused_attention
from earmark.models.kernels.convolution import Convolution
from earmark.models.kernels.normalization import NEGATIVE_SLOPE, BatchNorm, BatchNormRelu, LeakyBatchNorm
from earmark.models.network import Network

ATTENDED_AXES = {"conv": (), "t": (TIME,), "f": (FREQUENCY,), "tf-a": (TIME, FREQUENCY), "tf-b": (TIME, FREQUENCY)}
OTHER_AXIS = {TIME: FREQUENCY, FREQUENCY: TIME}


def _build_relu_layer(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(Convolution(in_channels, out_channels, kernel_size, stride), BatchNormRelu(out_channels))


def _build_prelu_layer(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = Convolution(in_channels, out_channels, kernel_size)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.PReLU(out_channels))


def _build_leaky_layer(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(Convolution(in_channels, out_channels, kernel_size), LeakyBatchNorm(out_channels))


class TfBlock(nn.Module):
    """Two convolutions, attention along zero, one or both axes, and pooling. A lean block strides and does not pool."""

    def __init__(self, in_channels: int, out_channels: int, settings: TfnetSettings) -> None:
        super().__init__()
        self.axes = ATTENDED_AXES[settings.block]
        if settings.lean:
            first_layer = _build_relu_layer(in_channels, out_channels, 3, stride=2)
            second_layer = _build_relu_layer(out_channels, out_channels, 3)
        else:
            build_code_layer = _build_leaky_layer if self.axes else _build_relu_layer
            build_layer = _build_prelu_layer if settings.form == "text" else build_code_layer
            first_layer = build_layer(in_channels, out_channels, 3)
            second_layer = build_layer(out_channels, out_channels, 3)
        self.convolutions = nn.Sequential(first_layer, second_layer)
        self.pool = nn.Identity() if settings.lean else nn.AvgPool2d(2)
        self.branch_logits = nn.Parameter(torch.zeros(3)) if settings.block == "tf-b" else None

    def apply_attention(self, feature_maps: Tensor) -> Tensor:
        """Return X2 for `feature_maps`, which are U2."""
        raise NotImplementedError

    def compute_unpooled_output(self, inputs: Tensor) -> Tensor:
        """Return X2 for `inputs`, which are X1."""
        feature_maps: Tensor = self.convolutions(inputs)
        return self.apply_attention(feature_maps) if self.axes else feature_maps

    def forward(self, inputs: Tensor) -> Tensor:
        pooled: Tensor = self.pool(self.compute_unpooled_output(inputs))
        return pooled


class TextBlock(TfBlock):
    """The block of equations 1 to 7. If it is lean, W_T is a convolution, so it accepts any number of frames."""

    def __init__(self, in_channels: int, out_channels: int, shape: tuple[int, int], settings: TfnetSettings) -> None:
        """`shape` is the number of frames and of bands in U2."""
        super().__init__(in_channels, out_channels, settings)
        frame_count, band_count = shape
        if self.axes:
            self.squeeze = _build_prelu_layer(out_channels, len(self.axes), 1)  # one channel for each branch
        time_layer = nn.Conv1d(1, 1, 7, padding=3) if settings.lean else nn.Linear(frame_count, frame_count)
        frequency_layer = nn.Linear(band_count, band_count)
        self.attention = nn.ModuleList(time_layer if axis == TIME else frequency_layer for axis in self.axes)

    def apply_attention(self, feature_maps: Tensor) -> Tensor:
        """Return X2 = (alpha * y_T + beta * y_F + gamma) * U2, which is equations 5 to 7 with U2 factored out."""
        u = self.squeeze(feature_maps).float()
        coefficients = feature_maps.new_ones(3) if self.branch_logits is None else self.branch_logits.softmax(0)
        scale = coefficients[2]  # gamma
        for index, (axis, layer) in enumerate(zip(self.axes, self.attention, strict=True)):
            z = u[:, index : index + 1].mean(OTHER_AXIS[axis])  # equation 1 or 2
            coefficient = coefficients[index]  # alpha or beta
            y = layer(z).float().tanh()  # equation 3 or 4
            scale = scale + coefficient * y.unsqueeze(OTHER_AXIS[axis])
        return feature_maps * scale.to(feature_maps.dtype)


class CodeBlock(TfBlock):
    """The block of the authors' code, in which y is a sigmoid of z, and each gated branch is normalised."""

    def __init__(self, in_channels: int, out_channels: int, settings: TfnetSettings) -> None:
        super().__init__(in_channels, out_channels, settings)
        if self.axes:
            self.squeeze = Convolution(out_channels, len(self.axes), 1)  # one channel for each branch
            self.squeeze_norm = nn.BatchNorm2d(len(self.axes))
        self.branches = [Branch(axis, BatchNorm(out_channels)) for axis in self.axes]
        self.branch_norms = nn.ModuleList(branch.norm for branch in self.branches)
        self.should_pool = not settings.lean

    def _compute_coefficients(self) -> Tensor:
        """Return the coefficient of each gated branch (alpha, beta), and then that of the identity branch (gamma)."""
        logits = self.squeeze.weight.new_zeros(len(self.axes) + 1) if self.branch_logits is None else self.branch_logits
        return logits.softmax(0)

    def apply_attention(self, feature_maps: Tensor) -> Tensor:
        """Return X2 = leaky_relu(alpha * norm(U_T) + beta * norm(U_F) + gamma * U2). `forward` fuses this."""
        u = self.squeeze_norm(functional.leaky_relu(self.squeeze(feature_maps), NEGATIVE_SLOPE))
        coefficients = self._compute_coefficients()
        total = coefficients[-1] * feature_maps
        for index, (axis, norm) in enumerate(self.branches):
            z = u[:, index : index + 1].mean(OTHER_AXIS[axis], keepdim=True)  # equation 1 or 2
            y = z.sigmoid()  # instead of equation 3 or 4
            total = total + coefficients[index] * norm(y * feature_maps)  # equations 5 to 7
        return functional.leaky_relu(total, NEGATIVE_SLOPE)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.axes:
            return super().forward(inputs)
        feature_maps, coefficients = self.convolutions(inputs), self._compute_coefficients()
        return apply_fused_attention(
            feature_maps, self.squeeze, self.squeeze_norm, self.branches, coefficients, self.should_pool
        )


class Tfnet(Network):
    """A stack of blocks, a mean over frequency, a maximum over time, and a linear classifier."""

    def __init__(
        self, settings: TfnetSettings, frame_count: int, n_mels: int, class_count: int, should_standardize: bool
    ) -> None:
        super().__init__(n_mels)
        self.should_standardize = should_standardize
        self.blocks, in_channels = nn.Sequential(), 1
        for depth, out_channels in enumerate(settings.widths):
            if settings.form == "text":
                strided_shape = (0, math.ceil(n_mels / 2 ** (depth + 1)))  # a lean block needs no frame count
                shape = strided_shape if settings.lean else (frame_count >> depth, n_mels >> depth)
                self.blocks.append(TextBlock(in_channels, out_channels, shape, settings))
            else:
                self.blocks.append(CodeBlock(in_channels, out_channels, settings))
            in_channels = out_channels
        self.head = nn.Linear(in_channels, class_count)

    def _prepare_input(self, features: Tensor) -> Tensor:
        """Return the first block's X1, as [batch, 1, time, mel] in channels-last memory."""
        inputs = self.standardize(features) if self.should_standardize else features
        return inputs[..., None].permute(0, 3, 1, 2)

    def compute_first_block_maps(self, features: Tensor) -> Tensor:
        """Return the first block's X2, averaged over channels, as [batch, time, frequency] (the paper's Figure 3)."""
        first_block = self.blocks[0]
        assert isinstance(first_block, TfBlock)
        return first_block.compute_unpooled_output(self._prepare_input(features)).mean(1)

    def encode(self, features: Tensor) -> Tensor:
        feature_maps: Tensor = self.blocks(self._prepare_input(features))
        return feature_maps

    def embed(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.mean(FREQUENCY).amax(TIME)

    def classify(self, feature_maps: Tensor) -> tuple[Tensor, None]:
        return self.head(self.embed(feature_maps)).float(), None
