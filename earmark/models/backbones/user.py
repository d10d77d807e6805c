"""Adapters that give a user-defined torch module the `Network` interface."""

import math

import torch
from torch import Tensor, nn

from earmark.models.network import MaskNetwork, Network
from earmark.utils.errors import EarmarkError

DEFAULT_DECAY_FRACTION = 0.1  # without `model.decay`, rank weights fall by e over this fraction of the frames


def _run_module(module: nn.Module, features: Tensor, class_count: int) -> Tensor:
    """Return `module(features)`, after checking that it is logits [batch, classes] or [batch, time, classes]."""
    logits = module(features)
    batch_size = features.shape[0]  # `len` would make the batch size of an exported model static
    expected = (batch_size, class_count)
    if isinstance(logits, Tensor) and logits.dim() in (2, 3) and (logits.shape[0], logits.shape[-1]) == expected:
        return logits
    actual = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    raise EarmarkError(
        f"{type(module).__name__} returned {actual} for features [clips, frames, bands] of {list(features.shape)}."
        f" It must return logits [{batch_size}, {class_count}] or [{batch_size}, frames, {class_count}]."
    )


class UserNetwork(Network):
    """The adapter of a module that returns logits [batch, classes], which also serve as its feature maps.

    With a frozen backbone, training draws one of its variants for each window, and inference averages them all.
    """

    is_thread_safe = False  # the module may keep state between calls

    def __init__(self, module: nn.Module, input_size: int, class_count: int, variant_count: int) -> None:
        super().__init__(input_size)
        self.module, self.class_count, self.variant_count = module, class_count, variant_count

    def encode(self, features: Tensor) -> Tensor:
        inputs = self.standardize(features).unflatten(2, (self.variant_count, -1))
        if self.training and self.variant_count > 1:
            variant_indexes = torch.randint(self.variant_count, (len(inputs),), device=inputs.device)
            inputs = inputs[torch.arange(len(inputs), device=inputs.device), :, variant_indexes, None]
        variants = inputs.unbind(2)
        logits = [_run_module(self.module, variant.contiguous(), self.class_count).float() for variant in variants]
        return torch.stack(logits).mean(0).reshape(features.shape[0], -1, self.class_count).mT[..., None]

    def classify(self, feature_maps: Tensor) -> tuple[Tensor, Tensor | None]:
        return feature_maps.flatten(1), None


class UserMaskNetwork(UserNetwork, MaskNetwork):
    """The adapter of a module that returns logits [batch, time, classes], which are masks with one frequency band."""

    classify = MaskNetwork.classify

    def compute_mask_logits(self, feature_maps: Tensor) -> Tensor:
        return feature_maps


def wrap_user_module(
    module: nn.Module, shape: tuple[int, int], class_count: int, variant_count: int, decay: float | None
) -> Network:
    """Return the adapter that suits the output of a trial forward pass, which also initialises any lazy layers."""
    frame_count, input_size = shape
    features = torch.zeros(2, frame_count, input_size // variant_count)
    with torch.no_grad():
        logits = _run_module(module.cpu().eval(), features, class_count)
    if logits.dim() == 2:
        return UserNetwork(module, input_size, class_count, variant_count)
    network = UserMaskNetwork(module, input_size, class_count, variant_count)
    network.decay = decay or math.exp(-1 / (DEFAULT_DECAY_FRACTION * logits.shape[1]))
    return network
