"""Checks a recipe against its data set and the user's code, before any features are computed."""

import torch

from earmark.audio.io import AudioDiagnostics
from earmark.audio.windows import iter_windows
from earmark.data.clips import Clips
from earmark.models.network import Network
from earmark.runs.networks import build_extractor, create_network
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run
from earmark.runs.task import Dataset
from earmark.training.distributed import DistributedContext
from earmark.training.trainer import Trainer
from earmark.utils.documents import normalize_key
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger

DRY_STEP_BATCH_SIZE = 3
BANDWIDTH_CHECK_CLIP_COUNT = 10


def run_dry_step(run: Run, device: torch.device) -> None:
    """Run one training step and one single-clip prediction on random features, to expose errors in user code."""
    recipe, multilabel, extractor = run.recipe, run.manifest.multilabel, build_extractor(run, device)
    features = torch.randn(DRY_STEP_BATCH_SIZE, *extractor.shape, device=device)
    time_shape = [1 + extractor.shape[0]] if recipe.head == "frame" else []
    targets = torch.zeros(DRY_STEP_BATCH_SIZE, len(run.manifest.classes), *time_shape, device=device)
    targets[:, 0] = 1
    try:
        network = create_network(run, extractor).to(device)
        if not any(weight.requires_grad for weight in network.parameters()):
            raise EarmarkError(f"{recipe.title} has no parameters to train. Keep its layers as attributes of self.")
        trainer = Trainer(network, recipe, multilabel, DistributedContext(device), False, run.get_user_code("loss"))
        trainer.step(features, targets, learning_rate=0)
        network.eval().predict(features[:1], multilabel)
    except Exception as error:
        error.add_note(f"This happened in a dry run on random features with [frames, bands] {list(extractor.shape)}.")
        if recipe.augment.crop < 1:
            error.add_note(f"augment.crop keeps {recipe.augment.crop:g} of the frames in training.")
        raise
    if "network" in recipe.code:
        _warn_if_outputs_are_probabilities(network, features, recipe.code["network"].name)


def _warn_if_outputs_are_probabilities(network: Network, features: torch.Tensor, name: str) -> None:
    """Warn if the outputs stay in [0, 1] even for 1000 times `features`, as those of a sigmoid or softmax do."""
    with torch.no_grad():
        outputs = network.encode(torch.cat([features, 1000 * features]))
    if outputs.shape[1] > 1 and outputs.min() >= 0 and outputs.max() <= 1:
        logger.warning(f"{name} seems to return probabilities instead of logits. Remove its final sigmoid or softmax.")


def check_training_sets(dataset: Dataset, recipe: Recipe) -> None:
    """Raise if a member of `recipe` needs soundscapes that `dataset` cannot supply, or has no negative examples."""
    clips = dataset.training_clips
    for member in recipe.members:
        if member.scenes and not dataset.segment_set:
            raise EarmarkError(f"Recipe {member.name} uses scenes, which only `train` generates. Add --set scenes=")
        if dataset.segment_set and not member.scenes and len(clips.classes) == 1 and clips.targets.all():
            raise EarmarkError(
                f"The data has only the class {clips.classes[0]}, and recipe {member.name} has no scenes to supply"
                " negative examples. Add a background class, or use the default recipe."
            )


def warn_if_out_of_band(clips: Clips, recipe: Recipe) -> None:
    """Warn if over a quarter of a sample of `clips` start with most of their energy above `features.high_hz`."""
    features, out_of_band_count = recipe.features, 0
    sources = clips.sources[:: max(1, len(clips) // BANDWIDTH_CHECK_CLIP_COUNT)]
    for source in sources:
        next(iter_windows(source, features, diagnostics := AudioDiagnostics(features.high_hz)))
        out_of_band_count += diagnostics.is_mostly_out_of_band
    if out_of_band_count > len(sources) / 4:
        remedy = "Use --recipe fast, and raise" if recipe.has_only_audioset_backbones else "Raise"
        logger.warning(
            f"In {out_of_band_count} of {len(sources)} sampled clips, most of the energy lies above"
            f" {features.high_hz:g} Hz, outside the model's bandwidth."
            f" {remedy} features.rate and features.high_hz with --set."
        )


def check_match_classes(classes: list[str], recipe: Recipe) -> None:
    """Raise if no key of `model.matches` is in `classes`. Only warn if some are, as a subset may lack classes."""
    matches = (recipe.pretrained and recipe.pretrained.matches) or {}
    if unknown_names := [name for name in matches if name not in map(normalize_key, classes)]:
        message = f"model.matches names {format_names(unknown_names)}, but the classes are {format_names(classes)}."
        if len(unknown_names) == len(matches):
            raise EarmarkError(f"{message} Correct it, or add --set model.matches=")
        logger.warning(message)
