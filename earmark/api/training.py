"""The API functions that train models."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import fspath
from pathlib import Path
from typing import Unpack, overload

import pandas as pd

from earmark.api.labels import Columns, LabelSource, read_own_dataset
from earmark.api.request import Options, SweepOptions, TrainingRequest, preserve_global_state
from earmark.api.results import Result, Sweep
from earmark.api.runs import PathArgument, finalize_result
from earmark.data import TEST
from earmark.esc.ablations import run_noise_ablation, run_table_ablation
from earmark.esc.task import read_dataset, select_stages
from earmark.evaluation.sweep import SweepSummary
from earmark.runs.overrides import Settings, parse_overrides
from earmark.runs.run import Run
from earmark.runs.task import Dataset, find_task
from earmark.runs.user_code import CodeReference, load_user_code
from earmark.task5 import stages
from earmark.task5.ablation import get_ablation_overrides, run_ingredient_ablation
from earmark.tasks.own import Own
from earmark.training.distributed import DistributedContext
from earmark.training.experiment import Experiment, choose_default_recipe, load_recipe
from earmark.training.sweep import expand_grid, get_ablation_directory, run_sweep, write_sweep_tables
from earmark.utils.errors import EarmarkError
from earmark.utils.files import get_home_directory
from earmark.utils.logging import logger
from earmark.utils.result_tables import ResultTable

Folds = str | int | Iterable[int] | None


def _convert_path_to_str(path: PathArgument | None) -> str | None:
    return None if path is None else fspath(path)


def _run_request(
    request: TrainingRequest,
    dataset: Dataset,
    recipe: PathArgument,
    stage_names: list[str] | None = None,
    after_training: Callable[[Run], None] | None = None,
) -> Result | Sweep:
    """Train one run, or a sweep if the request has `seeds` or `sweep`, and write each run's report."""
    context = request.context
    recipes = expand_grid(dataset, fspath(recipe), request.overrides, request.code, request.grid)
    first_recipe = next(iter(recipes.values()))
    experiment = Experiment.prepare(context, dataset, first_recipe, request.code, request.has_validation_curve)
    experiment = replace(experiment, stages=stage_names or experiment.stages, after_scoring=after_training)
    if not request.is_sweep:
        return finalize_result(experiment.run(request.seeds[0], request.output_directory).directory)
    runs = run_sweep(experiment, recipes, request.seeds, request.output_directory or get_home_directory("runs"))
    results = {setting: [finalize_result(run.directory) for run in runs[setting]] for setting in runs}
    summary = SweepSummary(runs, experiment.held_out_splits)
    tables = [summary.build_table("Sweep" if request.grid else "Seeds", "Setting")]
    context.run_on_rank_zero(runs[summary.best_setting][0].mark_latest)
    if request.output_directory:
        context.run_on_rank_zero(write_sweep_tables, tables, "sweep", request.output_directory)
    return Sweep(tables, results, summary.best_setting)


@overload
def dev(data: PathArgument | None = None, recipe: PathArgument = "fast", **options: Unpack[Options]) -> Result: ...
@overload
def dev(data: PathArgument | None = None, recipe: PathArgument = "fast", **options: Unpack[SweepOptions]) -> Sweep: ...
def dev(
    data: PathArgument | None = None, recipe: PathArgument = "fast", **options: Unpack[SweepOptions]
) -> Result | Sweep:
    """Train on Task 5's train split, and score on its validate split.

    The options are out, seed, device, settings, network, loss and curve, and seeds and sweep, which return a `Sweep`.
    """
    with preserve_global_state():
        request = TrainingRequest.from_options(options)
        return _run_request(request, stages.read_dataset(_convert_path_to_str(data)), recipe)


@overload
def cross_validate(
    dataset: str,
    data: PathArgument | None = None,
    recipe: PathArgument = "fast",
    folds: Folds = None,
    **options: Unpack[Options],
) -> Result: ...
@overload
def cross_validate(
    dataset: str,
    data: PathArgument | None = None,
    recipe: PathArgument = "fast",
    folds: Folds = None,
    **options: Unpack[SweepOptions],
) -> Sweep: ...
def cross_validate(
    dataset: str,
    data: PathArgument | None = None,
    recipe: PathArgument = "fast",
    folds: Folds = None,
    **options: Unpack[SweepOptions],
) -> Result | Sweep:
    """Cross-validate on the official folds of "esc10", "esc50" or "us8k". The options are those of `dev`."""
    if not isinstance(folds, str | None):
        folds = ",".join(map(str, folds)) if isinstance(folds, Iterable) else str(folds)
    with preserve_global_state():
        request = TrainingRequest.from_options(options)
        esc_dataset = read_dataset(dataset, _convert_path_to_str(data))
        return _run_request(request, esc_dataset, recipe, select_stages(esc_dataset, folds))


def _read_sources(sources: Sequence[LabelSource], audio: PathArgument | None, columns: Columns, task: str) -> Dataset:
    if task == Own.track:
        return read_own_dataset(sources, audio, columns)
    if audio or columns or len(sources) != 1 or isinstance(sources[0], pd.DataFrame):
        raise EarmarkError(f"The task {task} takes exactly one path. Omit --audio, --column and any other source.")
    return find_task(task).read(Path(sources[0]).expanduser())


@overload
def train(
    *sources: LabelSource,
    audio: PathArgument | None = None,
    columns: Columns = None,
    recipe: PathArgument | None = None,
    task: str = "own",
    **options: Unpack[Options],
) -> Result: ...
@overload
def train(
    *sources: LabelSource,
    audio: PathArgument | None = None,
    columns: Columns = None,
    recipe: PathArgument | None = None,
    task: str = "own",
    **options: Unpack[SweepOptions],
) -> Sweep: ...
def train(
    *sources: LabelSource,
    audio: PathArgument | None = None,
    columns: Columns = None,
    recipe: PathArgument | None = None,
    task: str = "own",
    **options: Unpack[SweepOptions],
) -> Result | Sweep:
    """Train on your own audio: directories, label files, or data frames with a table's columns.

    `columns` corresponds to --column, as in {"label": "Species"}. The options are those of `dev`.
    """
    from earmark.training.detection import score_events

    with preserve_global_state(), ExitStack() as resources:
        request = TrainingRequest.from_options(options)
        dataset = _read_sources(sources, audio, columns, task)
        if dataset.segment_set:
            resources.callback(dataset.segment_set.close)
        if request.is_sweep and not dataset.stages:
            raise EarmarkError("Nothing can be held out to compare settings or seeds on. Omit --sweep and --seeds.")
        context, output_directory = request.context, request.output_directory
        if recipe is None and "recipe" not in request.grid:
            overrides = [*request.overrides, *(values[0] for values in request.grid.values())]
            origins = {user_code.role: user_code.origin for user_code in request.code}
            recipe = context.run_on_rank_zero(choose_default_recipe, dataset, output_directory, overrides, origins)
        after_training = partial(score_events, dataset, context.device)
        return _run_request(request, dataset, recipe or "", after_training=after_training)


def evaluate(
    run: PathArgument | None = None,
    data: PathArgument | None = None,
    *,
    reuse: bool = False,
    seed: int | None = None,
    device: str = "auto",
    settings: Settings | None = None,
    network: CodeReference | Iterable[CodeReference] | None = None,
    loss: CodeReference | Iterable[CodeReference] | None = None,
    after_dev: Callable[[Result], object] | None = None,
) -> Result:
    """Retrain a Task 5 run, by default the latest, on train and validate, and predict the evaluation clips.

    With `reuse`, the dev model predicts and nothing is retrained. If `dev` has to run first, `after_dev` is called with
    its result.
    """
    with preserve_global_state():
        context = DistributedContext.initialize(device)
        run_directory = None if run is None else Path(run)
        code = load_user_code(network, loss)
        data, overrides = _convert_path_to_str(data), parse_overrides(settings)
        dev_run, is_new = stages.ensure_dev_run(context, run_directory, data, seed, overrides, code)
        if is_new:
            dev_result = finalize_result(dev_run.directory)
            if after_dev:
                after_dev(dev_result)
            logger.info("Finished `dev`, which `eval` requires. Starting `eval`.")
        return finalize_result(stages.evaluate_run(context, dev_run, data, reuse).directory, TEST)


def run_ablation(
    study: str, esc_name: str | None, data: str | None, recipe: str, folds: str | None, options: SweepOptions
) -> tuple[list[ResultTable], Path]:
    """Run an ablation study, and return its tables and the directory that contains them and its runs."""
    if study == "ingredients" and (esc_name or folds):
        raise EarmarkError("`ablate ingredients` is for Task 5. Omit the ESC data set and --folds.")
    if study != "ingredients" and not esc_name:
        raise EarmarkError(f"Name the data set: ablate {study} esc10, esc50 or us8k.")
    request = TrainingRequest.from_options(options)
    dataset = read_dataset(esc_name, data) if esc_name else stages.read_dataset(data)
    schedule_overrides = [] if esc_name else get_ablation_overrides(dataset)
    base_recipe = load_recipe(dataset, recipe, [*schedule_overrides, *request.overrides], request.code)
    experiment = Experiment.prepare(request.context, dataset, base_recipe, request.code, request.has_validation_curve)
    experiment = replace(experiment, stages=select_stages(dataset, folds))
    output_directory = request.output_directory or get_ablation_directory(experiment)
    if study == "ingredients":
        tables = run_ingredient_ablation(experiment, request.seeds, output_directory)
    elif study == "noise":
        tables = run_noise_ablation(experiment, request.seeds, output_directory)
    else:
        tables = run_table_ablation(experiment, study, request.seeds, output_directory)
    request.context.run_on_rank_zero(write_sweep_tables, tables, study, output_directory)
    return tables, output_directory
