"""Trains a run on any task's data set, and scores each stage's final weights on its held-out clips."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from earmark.data import TEST
from earmark.data.clips import Clips
from earmark.data.soundscape_generator import generate_training_set
from earmark.models.backbones.audioset import ensure_weights
from earmark.models.backbones.loading import fetch_backbones
from earmark.models.config import AUDIOSET_BACKBONES
from earmark.runs.manifest import Data, Manifest
from earmark.runs.overrides import Override
from earmark.runs.predictions import Predictions
from earmark.runs.recipe import CodeOrigin, Recipe, Role
from earmark.runs.run import FINAL_STAGE, Run
from earmark.runs.task import Dataset, Split, find_task, find_task_modules
from earmark.runs.user_code import UserCode
from earmark.training.checks import check_match_classes, check_training_sets, run_dry_step, warn_if_out_of_band
from earmark.training.distributed import DistributedContext
from earmark.training.loop import TimeEstimator, ValidationSchedule, find_faster_recipes
from earmark.training.pipeline import Pipeline, save_examples
from earmark.utils.errors import DownloadError, EarmarkError
from earmark.utils.files import lock_directory, write_file
from earmark.utils.logging import logger
from earmark.utils.tensors import save_tensors

PRETRAINED_RECIPE, FAST_RECIPE = "audioset", "fast"


def build_training_sets(dataset: Dataset, recipe: Recipe, clips_by_stage: Mapping[str, Clips]) -> dict[str, Clips]:
    """Return each stage's training set. The stages share one set of soundscapes, and so their features."""
    if not (recipe.scenes and dataset.segment_set):
        return dict(clips_by_stage)
    splits = sorted({segment.split for segment in dataset.segment_set.segments} - {TEST})
    frame_count = recipe.pretrained.count_frames(recipe.features) if recipe.pretrained else 1
    soundscapes = generate_training_set(dataset.segment_set, splits, recipe.scenes, recipe.features, frame_count)
    if recipe.head == "clip":
        soundscapes = replace(soundscapes, targets=soundscapes.targets[..., 0].copy())
    return {stage: soundscapes.select_splits(set(clips.splits)) for stage, clips in clips_by_stage.items()}


@contextmanager
def lock_run(run_directory: Path, context: DistributedContext) -> Iterator[None]:
    """Hold the lock of `run_directory` on rank 0, and raise on every rank if another command holds it."""
    with ExitStack() as stack:
        context.run_on_rank_zero(lambda: stack.enter_context(lock_directory(run_directory)))
        yield


def log_setup(data: Data, recipe_title: str, context: DistributedContext) -> None:
    logger.info(f"Data: {data.path}. Recipe: {recipe_title}. Device: {context}.")
    data.log_notices()


def _create_time_estimator(
    pipeline: Pipeline, dataset: Dataset, training_sets: dict[str, Clips], sweep_run_count: int
) -> TimeEstimator:
    run, recipe, device_type = pipeline.run, pipeline.run.recipe, pipeline.context.device.type
    untrained_stages = [stage for stage in training_sets if not run.get_weights_path(stage).exists()]
    step_count = sum(recipe.count_steps(len(training_sets[stage])) for stage in untrained_stages)
    # A sweep compares settings of its recipe, so no other recipe is suggested.
    faster_recipes = [] if sweep_run_count else find_faster_recipes(recipe, dataset.recipe_loader.names)
    return TimeEstimator(recipe.name, step_count, device_type, faster_recipes, max(0, sweep_run_count - 1))


def log_if_already_trained(run: Run, stages: Sequence[str]) -> None:
    if all(member.get_weights_path(stage).exists() for member in run.list_members() for stage in stages):
        logger.info(f"{run.directory} is already trained with these data and settings, so training is skipped.")
        if run.manifest.data.fingerprint == run.manifest.data.partial_fingerprint:
            logger.warning("Its fingerprint covers only part of each file. If you edited the audio, use another --out.")


def train_stages(
    pipelines: Sequence[Pipeline], dataset: Dataset, stages: Collection[str], sweep_run_count: int = 0
) -> None:
    """Train `stages` in each pipeline, and then the final stage if `dataset` has clips for a refit."""
    task = dataset.task
    for pipeline in pipelines:
        recipe = pipeline.run.recipe
        clips_by_stage = {stage: task.attach_targets(recipe, dataset.stages[stage].train) for stage in stages}
        if dataset.refit is not None:
            clips_by_stage[FINAL_STAGE] = dataset.refit
        training_sets = build_training_sets(dataset, recipe, clips_by_stage)
        estimator = _create_time_estimator(pipeline, dataset, training_sets, sweep_run_count)
        for stage, clips in clips_by_stage.items():
            if stage in stages:
                held_out = task.attach_targets(recipe, dataset.stages[stage].held_out)
            else:
                held_out = clips.select_splits([])
            pipeline.train(task, stage, Split(clips, held_out), training_sets[stage], estimator)


def predict_held_out(pipelines: Sequence[Pipeline], dataset: Dataset) -> Predictions:
    """Return the mean of the pipelines' predictions, for every stage that has been trained so far."""
    held_out = {
        stage: dataset.task.attach_targets(pipelines[0].run.recipe, split.held_out)
        for stage, split in dataset.stages.items()
        if all(pipeline.run.get_weights_path(stage).exists() for pipeline in pipelines)
    }
    member_scores = [np.concatenate([pipeline.predict(*pair) for pair in held_out.items()]) for pipeline in pipelines]
    return Predictions.average([Predictions.from_clips(list(held_out.values()), scores) for scores in member_scores])


def _start_run(directory: Path, manifest: Manifest, code: Sequence[UserCode] = ()) -> None:
    """Create a run with its members' backbones and a copy of the user's code, or reopen one with the same settings."""
    for member in Run(directory, manifest).plan_members():
        recipe, backbones = member.recipe, None
        if recipe.pretrained and not member.backbones_path.exists():
            backbones = fetch_backbones(recipe.pretrained, recipe.features)  # first, so a wrong name creates no run
        Run.start(member.directory, member.manifest)
        if backbones:
            save_tensors(member.backbones_path, *backbones)
    for user_code in code:
        # The file may have been renamed since the recipe was stored.
        stored_name = Run.open(directory).recipe.code[user_code.role].file
        (_, text), *imported_files = user_code.files.items()
        for name, content in ((stored_name, text), *imported_files):
            write_file(directory / user_code.role / name, content)


def load_recipe(dataset: Dataset, name: str, overrides: Sequence[Override], code: Sequence[UserCode]) -> Recipe:
    """Load the recipe `name` for `dataset`. A prefix selects another task's recipes, as in `esc:fast`."""
    loader, (track, _, recipe_name) = dataset.recipe_loader, name.partition(":")
    if recipe_name and track in find_task_modules():
        name, loader = recipe_name, replace(loader, directory=find_task(track).recipes)
    return loader.load(name, overrides, {user_code.role: user_code.origin for user_code in code})


def choose_default_recipe(
    dataset: Dataset, run_directory: Path | None, overrides: Sequence[Override], code: Mapping[Role, CodeOrigin]
) -> str:
    """Return the name of the pretrained recipe if it applies and its weights are available, else of the fast recipe.

    An existing run in `run_directory` keeps its recipe, so that the same command resumes it, online or offline.
    """
    loader = dataset.recipe_loader
    if "network" in code or PRETRAINED_RECIPE not in loader.names:  # a user's network expects a spectrogram
        return FAST_RECIPE
    if run_directory and (run_directory / "run.yaml").exists():
        stored_recipe = Run.open(run_directory).manifest.recipe
        if stored_recipe and stored_recipe.name in (PRETRAINED_RECIPE, FAST_RECIPE):
            return stored_recipe.name
    try:
        backbone_names = loader.load(PRETRAINED_RECIPE, overrides, code).backbone_names
    except EarmarkError as error:
        hint = f"That is the default recipe. For the keys of {FAST_RECIPE}, add --recipe {FAST_RECIPE}."
        raise EarmarkError(f"{error}\n{hint}") from None
    try:
        for name in AUDIOSET_BACKBONES.keys() & backbone_names:
            ensure_weights(name)
    except DownloadError as error:
        try:
            loader.load(FAST_RECIPE, overrides, code)
        except EarmarkError:
            raise error from None  # the overrides apply only to the pretrained recipe
        logger.warning(
            f"{error}\nThis run uses the recipe {FAST_RECIPE} instead."
            " It needs no pretrained weights, but is slower and less accurate."
        )
        return FAST_RECIPE
    return PRETRAINED_RECIPE


@dataclass(frozen=True)
class Experiment:
    """A checked data set, the stages to train on it, and a recipe."""

    context: DistributedContext
    dataset: Dataset
    stages: list[str]
    recipe: Recipe
    code: Sequence[UserCode] = ()
    validation: ValidationSchedule | None = None
    after_scoring: Callable[[Run], None] | None = (
        None  # called with the scored run, while its directory is still locked
    )
    sweep_run_count: int = 0  # the runs that remain in its sweep, including this one; 0 outside a sweep

    @classmethod
    def prepare(
        cls,
        context: DistributedContext,
        dataset: Dataset,
        recipe: Recipe,
        code: Sequence[UserCode] = (),
        should_validate: bool = True,
    ) -> Experiment:
        """Log the setup and any bandwidth warning, and return an experiment on all the stages of `dataset`."""
        log_setup(dataset.task.data, recipe.title, context)
        if other_names := ", ".join(name for name in dataset.recipe_loader.names if name != recipe.name):
            logger.info(f"Windows of {recipe.features.seconds:g} s. Other recipes, for --recipe: {other_names}.")
        warn_if_out_of_band(dataset.training_clips, recipe)
        validation = ValidationSchedule() if should_validate else None
        return cls(context, dataset, list(dataset.stages), recipe, code, validation)

    @property
    def held_out_splits(self) -> set[str]:
        return {split for stage in self.stages for split in self.dataset.stages[stage].held_out.splits}

    def check(self) -> None:
        """Raise any error in the recipe or the user's code that can be detected before a run directory is created."""
        context, dataset, recipe = self.context, self.dataset, self.recipe
        if recipe.batch < context.world_size:
            raise EarmarkError(f"batch is {recipe.batch}, but there are {context.world_size} processes. Raise batch.")
        check_training_sets(dataset, recipe)
        check_match_classes(self.create_manifest(0).classes, recipe)
        if recipe.code:
            with TemporaryDirectory() as directory:
                _start_run(Path(directory), self.create_manifest(0))
                run_dry_step(Run.open(Path(directory), self.code), context.device)

    def create_manifest(self, seed: int) -> Manifest:
        task, stages = self.dataset.task, self.dataset.stages
        clips = stages[self.stages[0]].held_out if stages else self.dataset.training_clips
        clips = task.attach_targets(self.recipe, clips)
        return Manifest(
            track=task.track,
            data=task.data,
            seed=seed,
            recipe=self.recipe,
            classes=clips.classes,
            multilabel=clips.multilabel,
            background=self.dataset.segment_set.background if self.dataset.segment_set else None,
        )

    def run(self, seed: int = 0, output_directory: Path | None = None) -> Run:
        """Create or resume the run for `seed`, train and score its stages, and return it."""
        if not self.sweep_run_count:  # a sweep checks all its settings first
            self.check()
        context, dataset, manifest = self.context, self.dataset, self.create_manifest(seed)
        run_directory = output_directory or manifest.get_default_directory()
        with lock_run(run_directory, context):
            context.run_on_rank_zero(_start_run, run_directory, manifest, self.code)
            run = Run.open(run_directory, self.code)
            pipelines = [Pipeline(member, context, self.validation) for member in run.list_members()]
            log_if_already_trained(run, self.stages + [FINAL_STAGE] * (dataset.refit is not None))
            train_stages(pipelines, dataset, self.stages, self.sweep_run_count)
            if self.stages:
                predictions, first_stage = predict_held_out(pipelines, dataset), self.stages[0]
                held_out = dataset.stages[first_stage].held_out
                context.run_on_rank_zero(save_examples, run_directory, pipelines[-1], first_stage, held_out)
                context.run_on_rank_zero(dataset.task.record, run, predictions)
            else:
                context.run_on_rank_zero(run.write_scores, {"scored": False})
            if self.after_scoring:
                context.run_on_rank_zero(self.after_scoring, run)
        return run
