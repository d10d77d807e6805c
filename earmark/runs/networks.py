"""Builds the feature extractor and network of a recipe, either newly initialised or with a run's weights."""

import math
from pathlib import Path

import torch
from torch import nn

from earmark.models.backbones.base import BackboneInput, FrozenBackbones
from earmark.models.backbones.loading import load_backbones
from earmark.models.backbones.user import wrap_user_module
from earmark.models.config import PretrainedSettings, UserNetworkSettings
from earmark.models.features import FeatureExtractor, LogMel
from earmark.models.heads import ClipHead, FrameHead
from earmark.models.network import Network
from earmark.models.runtime import choose_half_precision, preserve_random_state, seed_step
from earmark.models.tfnet import Tfnet
from earmark.models.tfsann import Tfsann
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run
from earmark.runs.user_code import UserCode
from earmark.utils.errors import EarmarkError
from earmark.utils.tensors import load_tensors, load_weights


def build_extractor(run: Run, device: torch.device) -> FeatureExtractor:
    recipe = run.recipe
    if not recipe.pretrained:
        return LogMel(recipe.features)
    backbones, cache_key = load_backbones(run.backbones_path, recipe.features)
    if not recipe.is_frozen:
        return BackboneInput(backbones[0], cache_key)
    dtype = torch.bfloat16 if choose_half_precision(device, recipe.cpu_bfloat16) == torch.bfloat16 else torch.float32
    return FrozenBackbones(backbones, cache_key, recipe.pretrained, dtype, device, run.manifest.uses_wrap_padding)


def _build_user_network(recipe: Recipe, shape: tuple[int, int], class_count: int, code: UserCode) -> Network:
    assert isinstance(recipe.model, UserNetworkSettings | PretrainedSettings)
    variant_count = recipe.pretrained.variant_count if recipe.pretrained else 1
    arguments = code.bind_arguments(recipe.network, ("bands", "classes"))
    module = code.definition(shape[1] // variant_count, class_count, **arguments)
    if not isinstance(module, nn.Module):
        raise EarmarkError(f"{code.origin.name}(bands, classes) is not a torch.nn.Module. Derive it from that class.")
    return wrap_user_module(module, shape, class_count, variant_count, recipe.model.decay)


def _build_builtin_network(recipe: Recipe, shape: tuple[int, int], class_count: int, backbones_path: Path) -> Network:
    frame_count, n_mels = shape
    model = recipe.model
    assert model.kind != "own"
    if model.kind == "tfsann":
        return Tfsann(model, n_mels, class_count)
    if model.kind == "tfnet":
        return Tfnet(model, frame_count, n_mels, class_count, recipe.features.scale == "db")
    if recipe.head == "frame":
        return FrameHead(model, shape, class_count)
    backbone = None if model.frozen else load_backbones(backbones_path, recipe.features)[0][0]
    return ClipHead(model, (model.count_frames(recipe.features), n_mels), class_count, backbone)


def build_network(
    recipe: Recipe, shape: tuple[int, int], class_count: int, backbones_path: Path, user_code: UserCode | None = None
) -> Network:
    """Return a new network for features of `shape`, which is (frames, features per frame).

    `backbones_path` is the run's copy of its pretrained weights. It is read only if the recipe fine-tunes a backbone.
    """
    if user_code:
        network = _build_user_network(recipe, shape, class_count, user_code)
    else:
        network = _build_builtin_network(recipe, shape, class_count, backbones_path)
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.has_independent_classes = bool(recipe.scenes)
    network.log_odds = torch.full((class_count,) if recipe.fine_odds else (), math.log(recipe.odds))
    return network


def create_network(run: Run, extractor: FeatureExtractor) -> Network:
    """Return the run's new network, seeded so that unsaved random state, such as a projection, is reproducible."""
    classes = run.manifest.classes
    seed_step(run.manifest.seed, 0)
    network = build_network(run.recipe, extractor.shape, len(classes), run.backbones_path, run.get_user_code("network"))
    network.set_classes(classes, run.manifest.background)
    return network


def create_inference_network(run: Run, extractor: FeatureExtractor, device: torch.device) -> Network:
    """Return the run's network in evaluation mode, without its trained weights and without altering the RNG state."""
    with preserve_random_state():
        return create_network(run, extractor).to(device).eval()


def load_network(run: Run, stage: str, extractor: FeatureExtractor, device: torch.device) -> Network:
    network, path = create_inference_network(run, extractor, device), run.get_weights_path(stage)
    load_weights(network, load_tensors(path)[0], path)
    return network
