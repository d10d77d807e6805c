"""Ablation of `fast` against `paper`: each ingredient in turn is removed, or replaced with the paper's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from earmark.evaluation.sweep import SweepSummary
from earmark.models.config import TfsannSettings
from earmark.runs.overrides import Override
from earmark.runs.recipe import Recipe
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.task import Dataset
from earmark.task5.task import CLIP_SECONDS, Task5
from earmark.training.experiment import Experiment
from earmark.training.sweep import run_sweep
from earmark.utils.errors import EarmarkError
from earmark.utils.result_tables import ResultTable

ABLATION_EPOCH_COUNT = 8
REFERENCE_ROW = "Nothing"  # the row of the unchanged recipe, under the column title "Taken out"


def compute_receptive_field(model: TfsannSettings, layer_count: int) -> tuple[int, int]:
    """Return the receptive field after the first `layer_count` layers, in frames and mel bands."""
    field_size, total_stride = np.ones(2, int), np.ones(2, int)
    for _, kernel, stride in model.list_layers()[:layer_count]:
        field_size += (kernel - 1) * total_stride
        total_stride *= stride
    return int(field_size[0]), int(field_size[1])


def _limit_receptive_field(model: TfsannSettings, bin_count: int) -> dict[str, Any]:
    """Return the model settings that limit the receptive field to about `bin_count` time-frequency bins.

    The layers after the one that reaches that size become 1x1 with stride 1. `decay` is adjusted so that rank pooling
    weights the same fraction of the larger mask.
    """
    depths = range(1, len(model.widths) + 1)
    sufficient_depths = (depth for depth in depths if math.prod(compute_receptive_field(model, depth)) >= bin_count)
    kept_depth = next(sufficient_depths, depths[-1])
    if kept_depth == depths[-1]:
        return {}
    resolution_factor = math.prod(math.prod(stride) for stride in model.strides[kept_depth:])
    kernels = [kernel if depth < kept_depth else 1 for depth, (_, kernel, _) in enumerate(model.list_layers())]
    return {"kernels": kernels, "strides": model.strides[:kept_depth], "decay": model.decay ** (1 / resolution_factor)}


def build_ingredient_recipes(recipe: Recipe, paper: Recipe, step_count: int) -> dict[str, Recipe]:
    """Return `recipe` and its variants, keyed by the removed ingredient. Ingredients that it lacks are skipped."""
    if not isinstance(recipe.model, TfsannSettings):
        raise EarmarkError(f"Recipe {recipe.name} is not a TFSANN, so it has none of these ingredients. Use fast.")
    assert isinstance(paper.model, TfsannSettings) and paper.steps
    augment, model = recipe.augment.model_dump(), recipe.model.model_dump()
    optimizer = paper.model_dump(include={"optimizer", "learning_rate", "weight_decay", "schedule", "decay_factor"})
    paper_bin_count = math.prod(compute_receptive_field(paper.model, len(paper.model.widths)))
    has_extra_channels = recipe.model.input_channel_count > 1
    changes: dict[str, dict[str, Any]] = {
        "Mixing": {"augment": augment | {"mix": 0, "mixup": 0}},
        "Masks": {"augment": augment | {"masks": 0}},
        "Tempo, pitch and ripple": {"augment": augment | {"tempo": 0, "pitch_bands": 0, "ripple_db": 0}},
        "The optimiser": optimizer | {"decay_every": math.ceil(paper.decay_every * step_count / paper.steps)},
        "The extra input planes": {"model": model | {"extra_planes": False}} if has_extra_channels else {},
        "The targets": {"targets": paper.targets},
        "The receptive field": {"model": model | _limit_receptive_field(recipe.model, paper_bin_count)},
    }
    variants = {name: Recipe.from_document(recipe.model_dump() | change, name) for name, change in changes.items()}
    return {REFERENCE_ROW: recipe} | {name: variant for name, variant in variants.items() if variant != recipe}


def run_ingredient_ablation(experiment: Experiment, seeds: Sequence[int], output_directory: Path) -> list[ResultTable]:
    recipe, dataset = experiment.recipe, experiment.dataset
    step_count = recipe.count_steps(len(dataset.stages["dev"].train))
    paper = RecipeLoader(Task5.recipes, CLIP_SECONDS).load("paper")
    recipes = build_ingredient_recipes(recipe, paper, step_count)
    summary = SweepSummary(run_sweep(experiment, recipes, seeds, output_directory), experiment.held_out_splits)
    table = summary.build_table(f"Recipe {recipe.title} less one ingredient", "Taken out", reference=REFERENCE_ROW)
    for row, runs in zip(table.rows, summary.runs.values(), strict=True):
        row["Parameters"] = f"{runs[0].manifest.stages['dev'].parameters:,}" if runs else ""
    note = "The paper's optimiser and schedule, mean vote and receptive field replace the recipe's own."
    return [replace(table, notes=[f"{step_count} steps. {note}", *table.notes])]


def get_ablation_overrides(dataset: Dataset) -> list[Override]:
    """Return the overrides that shorten each run, unless the schedule is already the sample's."""
    return [] if dataset.recipe_loader.is_sample else [Override.from_value("epochs", ABLATION_EPOCH_COUNT)]
