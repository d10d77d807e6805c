"""`dev` and `eval`: the two stages of a challenge entry."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from earmark.data import TEST, TRAIN
from earmark.data.synthesis import choose_data_directory
from earmark.runs.overrides import Override
from earmark.runs.recipe import ROLES
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import Run, find_latest_run
from earmark.runs.task import Dataset, Split
from earmark.runs.user_code import UserCode
from earmark.task5.annotations import CLIP_COUNTS
from earmark.task5.data import DEVELOPMENT_SPLITS, Sonyc, ensure_sample
from earmark.task5.task import CLIP_LIST_FILENAME, CLIP_SECONDS, Task5, open_task5_run
from earmark.training.distributed import DistributedContext
from earmark.training.experiment import (
    Experiment,
    load_recipe,
    lock_run,
    log_if_already_trained,
    log_setup,
    predict_held_out,
    train_stages,
)
from earmark.training.pipeline import Pipeline
from earmark.utils.errors import EarmarkError
from earmark.utils.files import get_home_directory, write_file
from earmark.utils.logging import logger


def read_dataset(data: str | None) -> Dataset:
    """Return the data set for `dev`, from the directory `data`, or else the download, or else the sample."""
    return Task5.read(choose_data_directory(data, "sonyc", ensure_sample))


def evaluate_run(context: DistributedContext, run: Run, data: str | None = None, reuse: bool = False) -> Run:
    """Train on train and validate, unless the dev model is reused, then predict the evaluation clips."""
    run.check_user_code(*(["network"] if reuse else ROLES))
    sonyc = Sonyc.read(_choose_run_data_directory(run, data))
    if not sonyc.has_evaluation_audio:
        raise EarmarkError(
            f"{sonyc.directory} has no evaluation clips. Unpack audio-eval.tar.gz there (v0.2 or later)."
        )
    task = Task5(sonyc.check_and_describe(), sonyc.annotations)
    if not task.data.matches(run.manifest.data):
        raise EarmarkError(
            f"The development clips or labels in {sonyc.directory} are not those that {run.directory} was trained on."
            " Give --data the same data, or run `dev` on these first."
        )
    clip_count = len(sonyc.clips.select_splits([TEST]))
    expected_count = CLIP_COUNTS.get(task.data.release, {}).get(TEST, clip_count)
    if clip_count != expected_count:
        raise EarmarkError(
            f"{sonyc.directory} has {clip_count} evaluation clips, expected {expected_count}. Unpack it again."
        )
    log_setup(task.data, " + ".join(member.recipe.title for member in run.list_members()), context)
    stage_name, training_splits = ("dev", (TRAIN,)) if reuse else ("final", DEVELOPMENT_SPLITS)
    stages = {stage_name: Split(sonyc.clips.select_splits(training_splits), sonyc.clips.select_splits([TEST]))}

    def write_outputs() -> None:
        # Delete the old predictions first, so that an interruption cannot attribute them to the wrong weights.
        (run.directory / task.get_predictions_filename(TEST)).unlink(missing_ok=True)
        run.update(evaluated_with=stage_name)
        write_file(run.directory / CLIP_LIST_FILENAME, json.dumps(predictions.clips, indent=0))
        task.record(run, predictions)

    with lock_run(run.directory, context):
        run = Run.open(run.directory, run.code)
        pipelines = [Pipeline(member, context) for member in run.list_members()]
        if not reuse:
            log_if_already_trained(run, [stage_name])
        dataset = Dataset(task, stages, CLIP_SECONDS)
        train_stages(pipelines, dataset, [stage_name])
        predictions = predict_held_out(pipelines, dataset)
        context.run_on_rank_zero(write_outputs)
    return run


def _choose_run_data_directory(run: Run, data: str | None) -> Path:
    """Return the directory `data`, or else the run's data directory, the regenerated sample, or the download."""
    stored_directory = Path(run.manifest.data.path)
    if data is None and stored_directory.is_dir():
        return stored_directory
    if data is None and run.is_sample:
        return ensure_sample()
    if data is None and not (get_home_directory("data") / "sonyc").is_dir():
        raise EarmarkError(f"{run.directory} was trained on {stored_directory}. Give --data its new location.")
    return choose_data_directory(data, "sonyc", ensure_sample)


def ensure_dev_run(
    context: DistributedContext,
    run_directory: Path | None,
    data: str | None,
    seed: int | None,
    overrides: Sequence[Override],
    code: Sequence[UserCode],
) -> tuple[Run, bool]:
    """Return the run to evaluate, and whether `dev` had to create or finish it first."""
    run = context.run_on_rank_zero(_find_existing_run, run_directory, data, seed, overrides)
    if run is None:
        dataset = read_dataset(data)
        recipe = load_recipe(dataset, "fast", overrides, code)
        return Experiment.prepare(context, dataset, recipe, code).run(seed or 0, run_directory), True
    run = replace(run, code=code)
    run.check_user_code("network")
    if not (_has_seed_and_overrides(run, seed, overrides) and (run_directory or _is_trained_on(run, data))):
        return _train_derived_run(run, context, data, seed, overrides), True
    if not (run.directory / "validate.csv").exists():
        run.check_user_code(*ROLES)
        experiment = Experiment.prepare(context, read_dataset(data or run.manifest.data.path), run.recipe, code)
        return experiment.run(run.manifest.seed, run.directory), True
    return run, False


def _find_existing_run(
    run_directory: Path | None, data: str | None, seed: int | None, overrides: Sequence[Override]
) -> Run | None:
    """Return the run in `run_directory`, or the latest, or None. A new directory needs `data`: it may be a typo."""
    if run_directory is None:
        return find_latest_run(Task5.track)
    if data and not (run_directory / "run.yaml").exists():
        return None
    run = open_task5_run(run_directory)
    if not _has_seed_and_overrides(run, seed, overrides):
        raise EarmarkError(f"{run_directory} has its own recipe and seed. Omit --set and --seed, or use `dev`.")
    return run


def _create_recipe_loader(run: Run) -> RecipeLoader:
    dev_stage = run.list_members()[0].manifest.stages.get("dev")
    return Task5.create_recipe_loader(run.manifest.data, CLIP_SECONDS, dev_stage.clips if dev_stage else 1)


def _train_derived_run(
    run: Run, context: DistributedContext, data: str | None, seed: int | None, overrides: Sequence[Override]
) -> Run:
    """Train a dev run with the data, seed and recipe of `run` as defaults. Real data gets the full schedule."""
    run.check_user_code(*ROLES)
    if data is None and _is_trained_on(run, None):
        dataset = Task5.read(_choose_run_data_directory(run, None))
    else:
        dataset = read_dataset(data)
    loader, recipe = dataset.recipe_loader, run.manifest.recipe
    if recipe is None or (loader.is_sample != run.is_sample and recipe.name not in loader.names):
        raise EarmarkError(
            f"The latest run, {run.directory}, cannot be repeated with other data or settings."
            " Run `dev` with them first."
        )
    if loader.is_sample != run.is_sample:
        recipe = loader.rebase_recipe(recipe, _create_recipe_loader(run))
    logger.info(f"Starting a new run. Options that are not given default to those of {run.directory}.")
    experiment = Experiment.prepare(context, dataset, loader.apply_overrides(recipe, overrides), run.code)
    return experiment.run(run.manifest.seed if seed is None else seed)


def _has_seed_and_overrides(run: Run, seed: int | None, overrides: Sequence[Override]) -> bool:
    """Return whether `run` has `seed`, if one is given, and `overrides` would leave its recipes unchanged."""
    recipes = [run.recipe] if run.manifest.recipe else [member.recipe for member in run.list_members()]
    loader = _create_recipe_loader(run)
    if seed not in (None, run.manifest.seed):
        return False
    return all(loader.apply_overrides(recipe, overrides) == recipe for recipe in recipes)


def _is_trained_on(run: Run, data: str | None) -> bool:
    """Return whether `run` was trained on `data`. For None, true unless a download supersedes a sample run."""
    if data is None:
        return not (run.is_sample and (get_home_directory("data") / "sonyc").is_dir())
    sonyc = Sonyc.read(choose_data_directory(data, "sonyc", ensure_sample))
    return sonyc.check_and_describe().matches(run.manifest.data)
