"""The papers' networks, compared with float64 reference implementations of their equations."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
from support import load_recipe
from torch.nn import functional as F

from earmark import esc, task5
from earmark.models.config import TfnetSettings
from earmark.models.kernels import can_fuse, enable_fusion
from earmark.models.kernels.convolution import Convolution
from earmark.models.network import pool_by_rank
from earmark.models.tfnet import CodeBlock, TextBlock
from earmark.runs.networks import build_network
from earmark.training.distributed import DistributedContext
from earmark.training.optimizers import compute_learning_rate
from earmark.training.trainer import Trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES_AND_FUSION = [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fixed_seed_without_tf32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def skip_if_compiler_missing(is_fused):
    if is_fused and not can_fuse():
        pytest.skip("there is no C++ compiler")


def compute_reference_pooling(masks, decay):
    ranked = masks.flatten(2).sort(descending=True).values
    weights = decay ** torch.arange(ranked.shape[-1], dtype=torch.float64)
    return (ranked * weights).sum(-1) / weights.sum()


def compute_reference_tfsann(parameters, features):
    feature_maps = features[:, None]
    for filters, scale, shift in zip(*[iter(parameters[:-2])] * 3, strict=True):
        feature_maps = F.conv2d(feature_maps, filters, padding=1)
        groups = feature_maps.reshape(len(feature_maps), 16, -1)
        groups = (groups - groups.mean(2, keepdim=True)) / (groups.var(2, keepdim=True, correction=0) + 1e-5).sqrt()
        feature_maps = (groups.view(feature_maps.shape) * scale[:, None, None] + shift[:, None, None]).relu()
    return compute_reference_pooling(F.conv2d(feature_maps, *parameters[-2:]).sigmoid(), 0.9998)


def assert_close(actual, expected, tolerance):
    """Assert that the relative L2 error is within `tolerance`."""
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm() + 1e-9


@pytest.mark.parametrize("device", DEVICES)
def test_rank_pooling_is_exact_over_all_bins(device):
    logits = (3 * torch.randn(2, 3, 640, 64)).to(device).requires_grad_()
    reference_logits = logits.detach().cpu().double().requires_grad_()
    actual, expected = pool_by_rank(logits, 0.9998), compute_reference_pooling(reference_logits.sigmoid(), 0.9998)
    actual.sum().backward()
    expected.sum().backward()
    assert_close(actual, expected, 1e-6)
    assert_close(logits.grad, reference_logits.grad, 1e-4)


@pytest.mark.parametrize(("device", "is_fused"), DEVICES_AND_FUSION)
def test_tfsann_matches_the_reference_with_accumulated_gradients(device, is_fused):
    skip_if_compiler_missing(is_fused)
    recipe = load_recipe("paper", task5.RECIPES, 10, ["micro_batch=2"])
    network = build_network(recipe, (20, 64), 37, Path())
    for norm in list(network.trunk)[1::2]:
        norm.weight.data += 0.3 * torch.randn_like(norm.weight)
        norm.bias.data += 0.3 * torch.randn_like(norm.bias)
    parameters = [weight.detach().double().contiguous().requires_grad_() for weight in network.parameters()]
    features, targets = torch.randn(3, 20, 64), torch.rand(3, 37)
    expected = F.binary_cross_entropy(compute_reference_tfsann(parameters, features.double()), targets.double())
    expected.backward()
    trainer = Trainer(
        network.to(device), recipe, True, DistributedContext(torch.device(device)), should_compile=is_fused
    )
    trainer.precision = None
    assert_close(trainer.step(features.to(device), targets.to(device), 0.0), expected, 1e-5)
    for weight, reference_weight in zip(network.parameters(), parameters, strict=True):
        assert_close(weight.grad, reference_weight.grad, 5e-3)


def test_paper_recipes_are_as_published():
    tfsann, tfnet = load_recipe("paper", task5.RECIPES, 10), load_recipe("paper", esc.RECIPES, 5)
    assert sum(weight.numel() for weight in build_network(tfsann, (640, 64), 29, Path()).parameters()) == 586_045
    assert (tfsann.features.frame_count, tfnet.features.frame_count) == (640, 250)
    assert load_recipe("paper", esc.RECIPES, 4).features.frame_count == 200
    assert [compute_learning_rate(tfsann, step, 3000) for step in (0, 199, 200)] == pytest.approx([1e-3, 1e-3, 9e-4])
    assert [compute_learning_rate(tfnet, step, 4500) for step in (99, 100, 200)] == pytest.approx([1e-4, 9e-5, 8.1e-5])
    assert (tfnet.steps, tfnet.batch, tfnet.optimizer) == (4500, 32, "amsgrad")
    # The number of parameters in the upstream model that receive a gradient.
    assert sum(weight.numel() for weight in build_network(tfnet, (250, 40), 10, Path()).parameters()) == 4_697_062
    text_recipe = load_recipe("paper-text", esc.RECIPES, 5)
    learning_rates = [compute_learning_rate(text_recipe, step, 1000) for step in (4, 5, 10)]
    assert learning_rates == pytest.approx([0.01, 0.0098, 0.009604])


@pytest.mark.parametrize(("scale", "should_standardize"), [("unit", False), ("db", True)])
def test_tfnet_standardizes_only_decibel_features(scale, should_standardize):
    recipe = load_recipe("paper", esc.RECIPES, 5, ["model.widths=[4]", f"features.scale={scale}"])
    network, features = build_network(recipe, (8, 8), 3, Path()).eval(), torch.rand(2, 8, 8)
    original_logits = network(features)
    network.set_statistics(torch.full((8,), 0.5), torch.full((8,), 0.1))
    assert torch.equal(network(features), original_logits) != should_standardize


def test_tfsann_overfits_a_few_clips():
    recipe = load_recipe("paper", task5.RECIPES, 10)
    network = build_network(recipe, (8, 8), 37, Path())
    features, targets = torch.randn(4, 8, 8), (torch.rand(4, 37) < 0.2).float()
    trainer = Trainer(network, recipe, True, DistributedContext(torch.device("cpu")), should_compile=False)
    losses = [float(trainer.step(features, targets, 1e-3)) for _ in range(150)]
    assert losses[-1] < losses[0] / 10
    assert torch.equal(network(features) > 0, targets > 0)


def compute_reference_layer(layer, feature_maps, channel=slice(None)):
    convolution, norm, activation = layer
    feature_maps = F.conv2d(feature_maps, convolution.weight[channel], padding="same")
    feature_maps = F.batch_norm(feature_maps, None, None, norm.weight[channel], norm.bias[channel], training=True)
    return torch.where(feature_maps > 0, feature_maps, feature_maps * activation.weight[channel, None, None])


def compute_reference_text_block(block, kind, inputs):
    u1 = compute_reference_layer(block.convolutions[0], inputs)
    u2 = compute_reference_layer(block.convolutions[1], u1)
    branches = []
    for index, axis in enumerate({"conv": "", "t": "t", "f": "f"}.get(kind, "tf")):
        u = compute_reference_layer(block.squeeze, u2, slice(index, index + 1))[:, 0]
        linear = block.attention[index]
        z = u.mean(2) if axis == "t" else u.mean(1)  # equations 1 and 2
        y = torch.tanh(z @ linear.weight.T + linear.bias)  # 3 and 4
        branches.append(torch.einsum(f"n{axis},nctf->nctf", y, u2))  # 5 and 6
    if kind == "tf-b":
        alpha, beta, gamma = block.branch_logits.softmax(0)
        return F.avg_pool2d(alpha * branches[0] + beta * branches[1] + gamma * u2, 2)  # 7
    return F.avg_pool2d(sum(branches) + u2, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["conv", "t", "f", "tf-a", "tf-b"])
def test_tfblock_follows_equations_1_to_7(kind, device):
    block = TextBlock(3, 8, (11, 6), TfnetSettings(kind="tfnet", widths=[8], block=kind))
    for weight in block.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    reference = copy.deepcopy(block).double()
    inputs, output_gradient = torch.randn(4, 3, 11, 6), torch.randn(4, 8, 5, 3)
    actual, expected = (
        block.to(device)(inputs.to(device)),
        compute_reference_text_block(reference, kind, inputs.double()),
    )
    (actual.cpu() * output_gradient).sum().backward()
    (expected * output_gradient).sum().backward()
    assert_close(actual, expected, 1e-5)
    for weight, reference_weight in zip(block.parameters(), reference.parameters(), strict=True):
        assert_close(weight.grad, reference_weight.grad, 2e-3)


@pytest.mark.parametrize("logit", [-1e4, 1e4])
def test_saturated_masks_give_finite_logits(logit):
    network = build_network(load_recipe("paper", task5.RECIPES, 10), (640, 64), 2, Path())
    assert network.pool(torch.full((1, 2, 640, 64), logit)).isfinite().all()


def compute_reference_code_block(block, kind, inputs):
    """Return the block's output with every branch materialised. torch's layers also update the running statistics."""

    def apply_batch_norm(norm, feature_maps):
        return torch.nn.BatchNorm2d.forward(norm, feature_maps)

    feature_maps = inputs
    for convolution, norm in block.convolutions:
        feature_maps = F.conv2d(feature_maps, convolution.weight, padding=1)
        if kind == "conv":
            feature_maps = apply_batch_norm(norm, feature_maps).relu()
        else:
            feature_maps = apply_batch_norm(norm, F.leaky_relu(feature_maps, 0.2))
    if kind == "conv":
        return F.avg_pool2d(feature_maps, 2)
    squeezed = block.squeeze_norm(F.leaky_relu(F.conv2d(feature_maps, block.squeeze.weight), 0.2))
    branches = []
    for index, axis in enumerate(kind if kind in "tf" else "tf"):
        gate = squeezed[:, index].mean(2 if axis == "t" else 1).sigmoid()
        gated = torch.einsum(f"n{axis},nctf->nctf", gate, feature_maps)
        branches.append(apply_batch_norm(block.branch_norms[index], gated))
    branches = torch.stack([*branches, feature_maps], -1)
    weighted_sum = branches @ block.branch_logits.softmax(0) if kind == "tf-b" else branches.mean(-1)
    return F.avg_pool2d(F.leaky_relu(weighted_sum, 0.2), 2)


@pytest.mark.parametrize(("device", "is_fused"), DEVICES_AND_FUSION)
@pytest.mark.parametrize("kind", ["conv", "t", "f", "tf-a", "tf-b"])
def test_code_block_matches_the_unfused_reference(kind, device, is_fused):
    skip_if_compiler_missing(is_fused)
    block = CodeBlock(3, 8, TfnetSettings(kind="tfnet", form="code", widths=[8], block=kind))
    for weight in block.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    reference = copy.deepcopy(block).double()
    inputs, output_gradient = torch.randn(4, 3, 11, 6), torch.randn(4, 8, 5, 3)
    block.to(device, memory_format=torch.channels_last)
    with enable_fusion() if is_fused else contextlib.nullcontext():
        actual = block(inputs.to(device))
    expected = compute_reference_code_block(reference, kind, inputs.double())
    (actual.cpu() * output_gradient).sum().backward()
    (expected * output_gradient).sum().backward()
    assert_close(actual, expected, 1e-5)
    for weight, reference_weight in zip(block.parameters(), reference.parameters(), strict=True):
        assert_close(weight.grad, reference_weight.grad, 2e-3)
    expected = compute_reference_code_block(reference.eval(), kind, inputs.double())
    assert_close(block.eval()(inputs.to(device)), expected, 1e-5)
    assert_close(F.avg_pool2d(block.compute_unpooled_output(inputs.to(device)), 2), expected, 1e-5)


@pytest.mark.parametrize("frame_count", [3, 8, 9, 10, 11])
def test_winograd_convolution_matches_conv2d(frame_count):
    skip_if_compiler_missing(True)
    layer = Convolution(64, 16)
    feature_maps = torch.randn(2, frame_count, 5, 64).permute(0, 3, 1, 2).requires_grad_()
    with enable_fusion():
        actual = layer(feature_maps)
    assert "Winograd" in actual.grad_fn.name()
    expected = F.conv2d(feature_maps.double(), layer.weight.double(), padding=1)
    assert_close(actual, expected, 1e-5)
    leaves = [feature_maps, layer.weight]
    gradients = (torch.autograd.grad(output.sin().sum(), leaves) for output in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(actual_gradient, expected_gradient, 1e-5)


@pytest.mark.parametrize(("package", "widths"), [(task5, "[16]"), (esc, "[8]")])
def test_paper_network_compiles_as_one_graph_as_on_a_gpu(package, widths):
    eager = build_network(load_recipe("paper", package.RECIPES, 5, [f"model.widths={widths}"]), (9, 8), 3, Path())
    traced, features = copy.deepcopy(eager), torch.rand(2, 9, 8)
    actual, expected = torch.compile(traced, backend="aot_eager", fullgraph=True)(features), eager(features)
    (actual.sin().sum() + expected.sin().sum()).backward()
    assert_close(actual, expected, 1e-5)
    gradients = (torch.cat([weight.grad.flatten() for weight in network.parameters()]) for network in (traced, eager))
    assert_close(*gradients, 1e-3)
