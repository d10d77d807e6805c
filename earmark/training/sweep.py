"""Sweeps over settings and seeds. Each is an ordinary run, so they share the feature cache and can be resumed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from earmark.runs.overrides import Grid, Override
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run
from earmark.runs.task import Dataset
from earmark.runs.user_code import UserCode
from earmark.training.experiment import Experiment, load_recipe
from earmark.utils.errors import DivergenceError, EarmarkError
from earmark.utils.files import find_free_path, write_file
from earmark.utils.logging import logger
from earmark.utils.result_tables import ResultTable, render_tables

MAX_SETTING_COUNT = 1000


def expand_grid(
    dataset: Dataset, recipe_name: str, overrides: Sequence[Override], code: Sequence[UserCode], grid: Grid
) -> dict[str, Recipe]:
    """Return a recipe for each combination in `grid`, by setting name. The key `recipe` replaces `recipe_name`."""
    recipes: dict[str, Recipe] = {}
    for combination in product(*grid.values()):
        swept_overrides = dict(zip(grid, combination, strict=True))
        name = ", ".join(f"{override.key}={override.text}" for override in combination)
        base_name = str(swept_overrides.pop("recipe").value) if "recipe" in swept_overrides else recipe_name
        recipe = load_recipe(dataset, base_name, [*overrides, *swept_overrides.values()], code)
        if duplicates := [other_name for other_name in recipes if recipes[other_name] == recipe]:
            raise EarmarkError(f"The sweep has one setting twice: as {duplicates[0]} and as {name}. Remove one.")
        recipes[name or recipe.title] = recipe
        if len(recipes) > MAX_SETTING_COUNT:
            raise EarmarkError(f"The sweep has over {MAX_SETTING_COUNT} settings. Sweep fewer keys at once.")
    return recipes


def get_ablation_directory(experiment: Experiment) -> Path:
    """Return the default directory for all ablations of one recipe and data set, so that they share runs."""
    name = f"ablate-{experiment.dataset.task.data.name}-{experiment.recipe.name}"
    return experiment.create_manifest(0).get_default_directory(name=name)


def run_sweep(
    experiment: Experiment, recipes: Mapping[str, Recipe], seeds: Sequence[int], directory: Path
) -> dict[str, list[Run]]:
    """Train `recipes` with each seed, and return the runs by setting name. A setting that diverges has no runs."""
    if (directory / "run.yaml").exists():
        raise EarmarkError(f"{directory} is a run, but a sweep creates several. Set --out to a parent directory.")
    variants = {name: replace(experiment, recipe=recipe) for name, recipe in recipes.items()}
    for variant in variants.values():
        variant.check()
    runs: dict[str, list[Run]] = {name: [] for name in recipes}
    run_count = len(recipes) * len(seeds)
    for setting_index, (name, variant) in enumerate(variants.items()):
        try:
            for run_index, seed in enumerate(seeds, setting_index * len(seeds)):
                logger.info(f"Run {run_index + 1} of {run_count}: {name}, seed {seed}")
                run_directory = variant.create_manifest(seed).get_default_directory(directory)
                runs[name].append(replace(variant, sweep_run_count=run_count - run_index).run(seed, run_directory))
        except DivergenceError as error:
            runs[name] = []
            if setting_index == len(recipes) - 1 and not any(runs.values()):
                raise
            logger.warning(f"Skipping {name}. {error}")
    return runs


def write_sweep_tables(tables: list[ResultTable], file_stem: str, directory: Path) -> None:
    for suffix, table_format in ((".md", "markdown"), (".csv", "csv")):
        text = render_tables(tables, table_format) + "\n"
        write_file(find_free_path(directory / f"{file_stem}{suffix}", signature=text.splitlines()[0]), text)
