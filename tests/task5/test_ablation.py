from pathlib import Path

import pandas as pd
import pytest
import torch
from support import TINY_TASK5, get_cell, load_recipe, read_scores, run_cli, run_cli_expecting_error

from earmark import task5
from earmark.runs.networks import build_network
from earmark.runs.run import Run
from earmark.task5.ablation import build_ingredient_recipes, compute_receptive_field
from earmark.training.optimizers import build_optimizers

FAST_RECIPE, PAPER_RECIPE = (load_recipe(name, task5.RECIPES, 10) for name in ("fast", "paper"))


def find_differences(first, second):
    first, second = (pd.json_normalize(recipe.model_dump(mode="json")).iloc[0].to_dict() for recipe in (first, second))
    return {key: second.get(key) for key in first | second if first.get(key) != second.get(key)}


def test_each_variant_changes_only_its_ingredient():
    recipes = build_ingredient_recipes(FAST_RECIPE, PAPER_RECIPE, 750)
    differences = {name: find_differences(FAST_RECIPE, recipe) for name, recipe in recipes.items()}
    assert differences.pop("The receptive field").keys() == {"model.kernels", "model.strides", "model.decay"}
    optimizer = {"optimizer": "amsgrad", "learning_rate": 0.001, "weight_decay": 0}
    assert differences == {
        "Nothing": {},
        "Mixing": {"augment.mix": 0},
        "Masks": {"augment.masks": 0},
        "Tempo, pitch and ripple": {"augment.tempo": 0, "augment.pitch_bands": 0, "augment.ripple_db": None},
        "The optimiser": optimizer | {"schedule": "staircase", "decay_factor": 0.9, "decay_every": 50},
        "The extra input planes": {"model.extra_planes": False},
        "The targets": {"targets": "mean"},
    }


def test_limited_receptive_field_is_about_the_size_of_the_papers():
    assert compute_receptive_field(PAPER_RECIPE.model, 8) == (17, 17)
    recipe = build_ingredient_recipes(FAST_RECIPE, PAPER_RECIPE, 750)["The receptive field"]
    torch.manual_seed(0)
    backbone, inputs = build_network(recipe, (128, 64), 2, Path()).trunk.eval(), torch.randn(8, 3, 128, 64)
    backbone(inputs.requires_grad_())[:, :, 8, 8].sum().backward()
    has_gradient = inputs.grad.abs().sum((0, 1)) > 0
    measured_size = has_gradient.any(1).sum(), has_gradient.any(0).sum()
    assert measured_size == compute_receptive_field(recipe.model, 99) == (23, 13)


def test_muon_optimizes_the_same_layers_with_a_limited_receptive_field():
    for recipe in (FAST_RECIPE, build_ingredient_recipes(FAST_RECIPE, PAPER_RECIPE, 750)["The receptive field"]):
        network = build_network(recipe, (128, 64), 37, Path())
        (muon_group,) = build_optimizers(network, recipe, None)[1].param_groups
        assert list(map(id, muon_group["params"])) == [id(layer.weight) for layer in list(network.trunk)[2::2]]


def test_table_has_each_runs_score_and_difference_from_the_reference(sonyc, tmp_path):
    output = run_cli("ablate", "ingredients", "--data", sonyc, *TINY_TASK5, "--set=steps=3", "--out=study").out
    assert "Mixing" in output
    table, runs = pd.read_csv("study/ingredients.csv"), [Run.open(path) for path in tmp_path.glob("study/*/")]
    (unmixed,) = (read_scores(run.directory)["fine"]["micro_auprc"] for run in runs if not run.recipe.augment.mix)
    assert get_cell(table, "Recipe", "Mixing", "Fine micro AUPRC") == pytest.approx(unmixed, abs=1e-3)
    reference = get_cell(table, "Recipe", "Nothing", "Fine micro AUPRC")
    assert get_cell(table, "Recipe", "Mixing", "Fine difference") == pytest.approx(unmixed - reference, abs=2e-3)


def test_study_with_the_wrong_data_or_recipe_is_rejected(sonyc):
    assert "Omit the ESC data set" in run_cli_expecting_error("ablate", "ingredients", "esc10")
    assert "ablate blocks esc10" in run_cli_expecting_error("ablate", "blocks")
    assert "not a TFSANN" in run_cli_expecting_error("ablate", "ingredients", "--data", sonyc, "--recipe", "audioset")
