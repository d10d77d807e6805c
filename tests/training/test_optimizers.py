from pathlib import Path

import pytest
import torch
from support import load_recipe

from earmark import task5
from earmark.runs.networks import build_network
from earmark.training.optimizers import Muon, build_optimizers, compute_learning_rate

FAST_RECIPE = load_recipe("fast", task5.RECIPES, 10, ["learning_rate=0.9"])


def test_one_cycle_warms_up_for_a_tenth_of_the_steps_and_decays_to_zero():
    learning_rates = [compute_learning_rate(FAST_RECIPE, step, 100) for step in (0, 4, 9, 10, 54, 99)]
    assert learning_rates == pytest.approx([0.045, 0.405, 0.855, 0.895, 0.455, 0.005])


def run_muon_step(weight, optimizer, gradient):
    """Step `optimizer` on `gradient`, and return the update as a matrix, divided by the learning rate."""
    initial_weight, weight.grad = weight.detach().clone(), gradient
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    return (initial_weight - weight.detach()).flatten(1) / 0.1


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (128, 8, 3, 1)])
def test_muon_update_is_the_orthogonalized_nesterov_momentum(shape):
    torch.manual_seed(0)
    weight, (first_gradient, second_gradient) = torch.nn.Parameter(torch.zeros(shape)), torch.randn(2, *shape)
    optimizer = Muon([weight], 0, torch.float32)
    run_muon_step(weight, optimizer, first_gradient)
    update = run_muon_step(weight, optimizer, second_gradient)
    left, _, right = torch.linalg.svd((0.081 * first_gradient + 0.19 * second_gradient).flatten(1), full_matrices=False)
    gains = left.T @ update @ right.T / (0.2 * max(update.shape) ** 0.5)
    assert torch.allclose(gains, gains.diag().diag(), atol=1e-3)
    assert gains.diag().tolist() == pytest.approx([0.92] * len(gains), abs=0.25)  # five Newton-Schulz iterations


def test_muon_weight_decay_is_decoupled_from_the_gradient():
    weight = torch.nn.Parameter(torch.ones(8, 8, 3, 3))
    run_muon_step(weight, Muon([weight], 0.5, torch.float32), torch.zeros_like(weight))
    assert torch.allclose(weight, torch.tensor(0.95))


def test_muon_optimizes_the_hidden_filters_and_adamw_the_other_parameters():
    network = build_network(FAST_RECIPE, (640, 64), 37, Path())
    adamw, muon = build_optimizers(network, FAST_RECIPE, None)
    decay_group, no_decay_group = adamw.param_groups
    assert len(muon.param_groups[0]["params"]) == 8
    assert [tuple(weight.shape) for weight in decay_group["params"]] == [(16, 3, 3, 3), (37, 192, 1, 1)]
    assert (len(no_decay_group["params"]), no_decay_group["weight_decay"]) == (2 * 9 + 1, 0)
