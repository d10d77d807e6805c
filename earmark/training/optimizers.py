"""Optimisers and learning-rate schedules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from earmark.models.kernels.convolution import Convolution
from earmark.models.network import Network
from earmark.runs.recipe import Recipe

WARM_UP_FRACTION = 0.1


def compute_learning_rate(recipe: Recipe, step: int, step_count: int) -> float:
    if recipe.schedule == "staircase":
        return recipe.learning_rate * recipe.decay_factor ** (step // recipe.decay_every)
    progress = (step + 0.5) / step_count
    return recipe.learning_rate * min(progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION))


class Muon(Optimizer):
    """SGD with orthogonalised Nesterov momentum (Jordan et al., 2024), which suits short schedules.

    `torch.optim.Muon` rejects convolution filters, and always computes in bfloat16, which most CPUs emulate.
    """

    def __init__(self, filters: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(filters, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.1)
            update = weight.grad.lerp(momentum, 0.9).flatten(1)
            scale = 0.2 * max(update.shape) ** 0.5  # the size of an Adam update, so both share a learning rate
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(self._orthogonalize(update).view(weight.shape), alpha=-group["lr"] * scale)

    def _orthogonalize(self, matrix: Tensor) -> Tensor:
        """Return `matrix` after five Newton-Schulz iterations, which move every singular value towards 1."""
        if len(matrix) > matrix.shape[1]:
            return self._orthogonalize(matrix.T).T.contiguous()
        matrix = (matrix / (matrix.norm() + 1e-12)).to(self.dtype)
        for _ in range(5):
            gram = matrix @ matrix.T
            matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
        return matrix


def build_optimizers(network: Network, recipe: Recipe, precision: torch.dtype | None) -> list[Optimizer]:
    """Return the recipe's optimisers, then an Adam for any parameters that have a learning-rate scale."""
    scales = network.get_learning_rate_scales()
    weights = [weight for weight in network.parameters() if weight not in scales and weight.requires_grad]
    if recipe.optimizer in ("adam", "amsgrad"):
        amsgrad = recipe.optimizer == "amsgrad"
        optimizers: list[Optimizer] = [Adam(weights, weight_decay=recipe.weight_decay, amsgrad=amsgrad, fused=True)]
    else:
        muon_weights = _select_muon_weights(network) if recipe.optimizer == "muon" else set()
        optimizers = _build_adamw_and_muon(weights, muon_weights, recipe, precision)
    if scales:
        groups = [{"params": [weight], "lr_scale": scale} for weight, scale in scales.items()]
        optimizers.append(Adam(groups, fused=True))
    return optimizers


def _select_muon_weights(network: Network) -> set[Tensor]:
    """Return the filters of the hidden convolutions, which excludes the 1x1 convolutions of heads and gates."""
    spatial = {weight for weight in network.parameters() if weight.dim() == 4 and weight.shape[2] > 1}
    wide = {layer.weight for layer in network.modules() if isinstance(layer, Convolution) and layer.out_channels >= 8}
    return {weight for weight in (*spatial, *wide) if weight.shape[1] >= 8}


def _build_adamw_and_muon(
    parameters: list[nn.Parameter], muon_weights: set[Tensor], recipe: Recipe, precision: torch.dtype | None
) -> list[Optimizer]:
    """Return AdamW, with no weight decay on vectors, and then Muon if any of `parameters` are in `muon_weights`."""
    filters = [weight for weight in parameters if weight in muon_weights]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in parameters if weight.dim() > 1 and weight not in muon_weights]},
        {"params": [weight for weight in parameters if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizers: list[Optimizer] = [AdamW(groups, weight_decay=recipe.weight_decay, fused=True)]
    if filters:
        dtype = torch.bfloat16 if precision == torch.bfloat16 else torch.float32
        optimizers.append(Muon(filters, recipe.weight_decay, dtype))
    return optimizers
