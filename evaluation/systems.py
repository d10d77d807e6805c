"""Loads runs and prediction files as systems, merges the seeds of one setting, and names each by its differences."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path

import pandas as pd

from earmark.data import TEST
from earmark.runs.overrides import find_varying_keys, format_settings
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run, find_latest_run
from earmark.runs.task import Challenge, System, find_challenges, open_task
from earmark.utils.errors import EarmarkError
from earmark.utils.files import get_home_directory, hash_values

SystemSource = Path | pd.DataFrame


def load_system(run: Run, split: str, name: str | None = None) -> System:
    task = open_task(run)
    return System(name or run.name, task, task.load(run, split), [run])


def load_systems(sources: Mapping[str, SystemSource], split: str, data_directory: Path | None = None) -> list[System]:
    """Load runs of any task and a challenge's prediction files, by default the latest run.

    The labels in `data_directory` are used for the prediction files, and for the runs of the same challenge.
    """
    if not sources:
        if (latest := find_latest_run()) is None:
            raise EarmarkError("There is no run yet. Run `dev` first, or name a run or a prediction file.")
        sources = {latest.name: latest.directory}
    runs = {name: Run.open(path) for name, path in sources.items() if isinstance(path, Path) and path.is_dir()}
    needs_labels = data_directory or sources.keys() - runs.keys()
    challenge = _load_challenge(data_directory, runs.values()) if needs_labels else None
    systems = []
    for name, source in sources.items():
        if challenge and name not in runs:
            systems.append(System(name, challenge, challenge.load_file(source, split)))
        elif challenge and data_directory and runs[name].manifest.track == challenge.track:
            task = copy(challenge)
            task.data = runs[name].manifest.data.model_copy(update={"name": challenge.data.name})
            systems.append(System(name, task, task.load(runs[name], split), [runs[name]]))
        else:
            systems.append(load_system(runs[name], split, name))
    return systems


def _load_challenge(data_directory: Path | None, runs: Iterable[Run]) -> Challenge:
    """Return the task with the labels of `data_directory`, or else of one of `runs`, the download or the latest run."""
    challenges = find_challenges()
    run = next((run for run in runs if run.manifest.track in challenges), None)
    challenge = challenges[run.manifest.track] if run else next(iter(challenges.values()))
    download_directory = get_home_directory("data") / challenge.download_name
    if data_directory or (not run and download_directory.is_dir()):
        return challenge.from_directory(data_directory or download_directory)
    if run := run or find_latest_run(challenge.track):
        return challenge.from_run(run)
    raise EarmarkError(f"Prediction files need labels. Give --data the directory of the {challenge.title} data set.")


def assign_names(sources: Sequence[SystemSource]) -> dict[str, SystemSource]:
    """Return `sources` by name: a path's last component if that is unique, or else the whole path."""
    basenames = {path: path.resolve().name for path in sources if isinstance(path, Path)}
    name_counts = Counter(basenames.values())
    names = {path: name if name_counts[name] == 1 else str(path) for path, name in basenames.items()}
    return {
        names[source] if isinstance(source, Path) else f"data frame {position}": source
        for position, source in enumerate(sources, 1)
    }


def merge_seeds(name: str, systems: Sequence[System]) -> System:
    """Return one system with the runs and predictions of `systems`, which differ only in their seeds."""
    runs = [run for system in systems for run in system.runs]
    return systems[0]._replace(
        name=name, runs=runs, other_seed_predictions=[system.predictions for system in systems[1:]]
    )


def _get_groupable_recipe(system: System) -> Recipe | None:
    """Return the system's recipe, or None if it is never grouped: a file, an ensemble or a user-named system."""
    return system.runs[0].manifest.recipe if system.runs and not system.is_user_named else None


def _group_by_setting(systems: Sequence[System]) -> list[list[System]]:
    """Return groups of systems that differ only in their seeds. A duplicate of a seed is a separate group."""
    groups: dict[object, list[System]] = {}
    seen = set()
    for index, system in enumerate(systems):
        key: object = index
        if _get_groupable_recipe(system):
            manifest = system.runs[0].manifest
            stage = manifest.evaluated_with if system.predictions.split == TEST else None
            identity = manifest.get_identity() | {"seed": None, "data": manifest.data.partial_fingerprint}
            setting = hash_values(identity, stage, system.predictions.decisions is None)
            key = index if (setting, manifest.seed) in seen else setting
            seen.add((setting, manifest.seed))
        groups.setdefault(key, []).append(system)
    return list(groups.values())


def _format_setting_name(recipe: Recipe, recipes: list[Recipe]) -> str:
    """Return a name for `recipe` from the title and values that distinguish it among `recipes`."""
    variants = [other for other in recipes if other.title == recipe.title]
    settings = format_settings(recipe, find_varying_keys(variants))
    return ", ".join(settings if settings and len(variants) == len(recipes) else [recipe.title, *settings])


def group_seeds(systems: Sequence[System]) -> list[System]:
    """Return one system for each setting, with its seeds merged, and named by the values that distinguish it.

    Files, ensembles, a single run, and runs that no recipe value distinguishes keep their names.
    """
    if len(systems) == 1:
        return list(systems)
    groups = _group_by_setting(systems)
    recipes = [_get_groupable_recipe(group[0]) for group in groups]
    names = [
        _format_setting_name(recipe, list(filter(None, recipes))) if recipe else group[0].name
        for recipe, group in zip(recipes, groups, strict=True)
    ]
    name_counts = Counter(names)
    for index, (name, group) in enumerate(zip(names, groups, strict=True)):
        is_taken = any(other[0].name == name for other in groups if other is not group)
        names[index] = group[0].name if name_counts[name] > 1 or is_taken else name
    return list(map(merge_seeds, names, groups, strict=True))
