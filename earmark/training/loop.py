"""The training loop, with its validation schedule and its time estimate."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.data.cache import FeatureStore
from earmark.data.clips import Clips
from earmark.models.network import Network
from earmark.models.runtime import seed_step
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run
from earmark.training.distributed import DistributedContext
from earmark.training.optimizers import compute_learning_rate
from earmark.training.trainer import Trainer
from earmark.utils.errors import DivergenceError
from earmark.utils.logging import create_progress_bar, format_duration, logger

CHECKPOINT_SECONDS = 20.0
GPU_LOSS_READ_INTERVAL = 50  # steps; reading the loss synchronises the host with the device
MIN_STEPS_TO_COMPILE = {"cuda": 500, "cpu": 100}

VALIDATION_COUNT = 10
VALIDATION_ALLOWANCE_SECONDS = 1.0  # added to the time budget, so that short runs are validated too

UNTIMED_STEP_COUNTS = {"cpu": 1, "cuda": 5}  # these steps compile, and on a GPU capture the CUDA graph
MIN_TIMED_SECONDS = 5.0
MIN_SECONDS_TO_LOG_ESTIMATE = 120
MIN_SECONDS_TO_SUGGEST_RECIPES = 3600

ValidationScores = dict[str, float]


class ValidationSchedule(NamedTuple):
    """Validation runs every `interval` steps, by default a tenth of the run, within a fraction of the training time."""

    interval: int | None = None
    max_time_fraction: float = 0.08


class ValidationScheduler:
    """Scores the held-out clips on a schedule. The caller scores the last step."""

    def __init__(
        self, score: Callable[[], ValidationScores], schedule: ValidationSchedule, step_count: int, cost_in_steps: float
    ) -> None:
        """`cost_in_steps` estimates the time of one validation, until one has been timed."""
        self.score, self.max_time_fraction, self.cost_in_steps = score, schedule.max_time_fraction, cost_in_steps
        self.due_steps = {step_count * index // VALIDATION_COUNT for index in range(1, VALIDATION_COUNT)}
        if schedule.interval:
            self.due_steps = set(range(schedule.interval, step_count, schedule.interval))
        self.total_seconds = self.last_seconds = 0.0

    def validate(self, elapsed_seconds: float, step_count: int) -> ValidationScores:
        """Return the scores after `step_count` steps, or an empty dict if that would exceed the time budget."""
        expected_seconds = self.last_seconds or self.cost_in_steps * elapsed_seconds / step_count
        budget = self.max_time_fraction * (elapsed_seconds - self.total_seconds) + VALIDATION_ALLOWANCE_SECONDS
        if self.total_seconds + expected_seconds > budget:
            return {}
        start_time = time.monotonic()
        scores = self.score()
        self.last_seconds = time.monotonic() - start_time
        self.total_seconds += self.last_seconds
        return scores


def find_faster_recipes(recipe: Recipe, names: Sequence[str]) -> list[str]:
    """Return those of `names` that train faster, judged by the model because a user's recipe may have any name."""
    if recipe.is_frozen:
        return []
    is_lean = recipe.model.kind == "own" or getattr(recipe.model, "lean", False)
    return [name for name in (["audioset"] if is_lean else ["audioset", "fast"]) if name in names]


class TimeEstimator:
    """Times the first training steps, and logs the remaining time once if it is long.

    `step_count` is the total over the recipe's untrained stages. In a sweep, `later_run_count` similar runs follow.
    """

    def __init__(
        self, recipe_name: str, step_count: int, device: str, faster_recipes: Sequence[str], later_run_count: int = 0
    ) -> None:
        self.recipe_name, self.step_count, self.faster_recipes = recipe_name, step_count, faster_recipes
        self.later_run_count, self.untimed_step_count = later_run_count, UNTIMED_STEP_COUNTS[device]
        self.recorded_step_count, self.restored_step_count, self.start_time, self.has_estimate = 0, 0, 0.0, False

    def record_step(self, completed_steps: int) -> None:
        """Record one step. `completed_steps` counts within the stage, including those restored from a checkpoint."""
        if not self.recorded_step_count:
            self.restored_step_count = completed_steps - 1
        self.recorded_step_count += 1
        if self.recorded_step_count <= self.untimed_step_count:
            self.start_time = time.monotonic()
        elif not self.has_estimate and (elapsed_seconds := time.monotonic() - self.start_time) >= MIN_TIMED_SECONDS:
            self.has_estimate = True
            self._log_estimate(elapsed_seconds / (self.recorded_step_count - self.untimed_step_count))

    def _log_estimate(self, seconds_per_step: float) -> None:
        run_seconds = seconds_per_step * (self.step_count - self.restored_step_count - self.recorded_step_count)
        total_seconds = run_seconds + seconds_per_step * self.step_count * self.later_run_count
        if total_seconds < MIN_SECONDS_TO_LOG_ESTIMATE:
            return
        message = f"Training {self.recipe_name} will take about {format_duration(run_seconds)}"
        if self.later_run_count:
            message += f", and the whole sweep up to {format_duration(total_seconds)}"
        message += ". If it is interrupted, the same command resumes it."
        if run_seconds > MIN_SECONDS_TO_SUGGEST_RECIPES and self.faster_recipes:
            message += f"\nFaster recipes: {', '.join(self.faster_recipes)}."
        logger.info(f"\n{message}")  # below the progress bar


def draw_batches(store: FeatureStore, step_count: int, batch_size: int, seed: int) -> NDArray[np.int64]:
    """Return [step_count, batch_size] rows of `store`. Each epoch has one random window of each clip."""
    generator, clip_count = np.random.default_rng(seed), len(store.window_counts)
    epochs = [generator.permutation(clip_count) for _ in range(math.ceil(step_count * batch_size / clip_count))]
    clip_indexes = np.concatenate(epochs)[: step_count * batch_size]
    rows = store.first_rows[clip_indexes] + generator.integers(store.window_counts[clip_indexes])
    return np.reshape(rows, (step_count, batch_size))


def _create_batch_reader(
    store: FeatureStore, batches: NDArray[np.int64], context: DistributedContext
) -> Callable[[int], Tensor]:
    """Return a function from a step to its features, which stay on the GPU if they fit in a third of free memory."""
    if not context.has_gpu or store.nbytes > torch.cuda.mem_get_info(context.device)[0] / 3:
        return lambda step: store.read(batches[step]).to(context.device, non_blocking=True)
    features = torch.empty(len(store), *store.shape, device=context.device)
    for start in range(0, len(store), 256):
        features[start : start + 256] = store.read(range(start, min(start + 256, len(store))))
    rows = torch.from_numpy(batches).to(context.device)
    return lambda step: features[rows[step]]


@dataclass
class TrainingState:
    """The losses, validation curve and training time of a stage, which a checkpoint preserves across restarts."""

    losses: Tensor  # [steps]
    curve: dict[int, ValidationScores] = field(default_factory=dict)  # by the number of completed steps
    seconds: float = 0

    def save(self, trainer: Trainer, path: Path, completed_steps: int) -> None:
        trainer.save(path, self.losses[:completed_steps], curve=json.dumps(self.curve), seconds=str(self.seconds))

    def restore(self, trainer: Trainer, path: Path) -> int:
        """Load the checkpoint at `path` into this state and `trainer`, and return the number of completed steps."""
        losses, metadata = trainer.restore(path)
        self.losses[: len(losses)] = losses
        self.curve = {int(step): scores for step, scores in json.loads(metadata.get("curve", "{}")).items()}
        self.seconds = float(metadata.get("seconds", 0))
        return len(losses)

    def format_progress(self, completed_steps: int) -> dict[str, str]:
        """Return the recent mean loss and the last headline score for the progress bar. Raise if the loss diverged."""
        loss = float(self.losses[max(0, completed_steps - GPU_LOSS_READ_INTERVAL) : completed_steps].mean())
        if not math.isfinite(loss):
            raise DivergenceError(f"The loss is NaN by step {completed_steps}. Start a run with a lower learning_rate.")
        scores = list(self.curve[max(self.curve)].items()) if self.curve else []
        return {"loss": f"{loss:.4f}"} | {name: f"{score:.3f}" for name, score in scores[:1]}


@contextmanager
def _enable_cudnn_autotuning() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


@_enable_cudnn_autotuning()
def fit_network(
    network: Network,
    store: FeatureStore,
    clips: Clips,
    run: Run,
    context: DistributedContext,
    checkpoint_path: Path,
    scheduler: ValidationScheduler | None,
    after_step: Callable[[int], None],
) -> TrainingState:
    """Train `network` in place, resuming from `checkpoint_path` if it exists. `after_step` gets the step count."""
    recipe, seed, device = run.recipe, run.manifest.seed, context.device
    step_count = recipe.count_steps(len(clips))
    should_compile = recipe.compile and step_count >= MIN_STEPS_TO_COMPILE[device.type]
    trainer = Trainer(network.to(device), recipe, clips.multilabel, context, should_compile, run.get_user_code("loss"))
    state, first_step = TrainingState(torch.zeros(step_count, device=device)), 0
    if context.run_on_rank_zero(checkpoint_path.exists):
        first_step = state.restore(trainer, checkpoint_path)
        logger.info(f"Continuing from step {first_step} of {step_count}.")
    else:
        network.set_statistics(*store.compute_statistics(device))

    batches = draw_batches(store, step_count, recipe.batch, seed)
    read_batch = _create_batch_reader(store, batches, context)
    targets = torch.from_numpy(clips.targets).to(device)
    clip_indexes = torch.from_numpy(store.clip_indexes[batches]).to(device)
    loss_read_interval = GPU_LOSS_READ_INTERVAL if context.has_gpu else 1
    start_time = checkpoint_time = time.monotonic()
    restored_seconds, stage = state.seconds, checkpoint_path.name.partition(".")[0]
    with create_progress_bar(f"Training {stage}", step_count, "step", initial=first_step) as progress_bar:
        for step in range(first_step, step_count):
            completed_steps, learning_rate = step + 1, compute_learning_rate(recipe, step, step_count)
            seed_step(seed, completed_steps)
            state.losses[step] = trainer.step(read_batch(step), targets[clip_indexes[step]], learning_rate, step)
            after_step(completed_steps)
            is_validation_due = scheduler is not None and completed_steps in scheduler.due_steps
            if completed_steps % loss_read_interval and completed_steps < step_count and not is_validation_due:
                continue
            progress_bar.set_postfix(state.format_progress(completed_steps), refresh=False)
            progress_bar.update(completed_steps - progress_bar.n)
            if scheduler and is_validation_due:
                scores = scheduler.validate(time.monotonic() - start_time, completed_steps - first_step)
                if scores:
                    state.curve[completed_steps] = scores
            state.seconds = restored_seconds + time.monotonic() - start_time
            if context.rank == 0 and time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS:
                state.save(trainer, checkpoint_path, completed_steps)
                checkpoint_time = time.monotonic()
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise DivergenceError("The weights are NaN after the last step. Start a run with a lower learning_rate.")
    return state
