"""Computes the features, weights and held-out scores for one recipe of a run, and resumes unfinished stages."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.audio.windows import iter_windows
from earmark.data import TEST, VALIDATE
from earmark.data.cache import FeatureStore, fill_cache
from earmark.data.clips import Clips, reject_damaged_clips
from earmark.models.features import FeatureExtractor, LogMel
from earmark.models.network import Network, count_macs, resize_maps
from earmark.models.runtime import use_float32_inference
from earmark.runs.history import record_history
from earmark.runs.manifest import TrainedStage
from earmark.runs.networks import build_extractor, create_inference_network, create_network, load_network
from earmark.runs.predictions import Predictions
from earmark.runs.run import FINAL_STAGE, Run
from earmark.runs.task import Split, Task
from earmark.training.distributed import DistributedContext
from earmark.training.loop import (
    TimeEstimator,
    TrainingState,
    ValidationSchedule,
    ValidationScheduler,
    ValidationScores,
    fit_network,
)
from earmark.training.optimizers import compute_learning_rate
from earmark.utils.logging import create_progress_bar, logger
from earmark.utils.tensors import save_tensors

EXAMPLE_CLIP_COUNT, EXAMPLE_TAG_COUNT = 4, 2
EXAMPLE_SHAPE = (320, 64)  # frames, mel bands


class Pipeline:
    """Trains and runs the stages of a single-recipe run. A stage is one trained model: `dev`, `final` or a fold."""

    def __init__(self, run: Run, context: DistributedContext, validation: ValidationSchedule | None = None) -> None:
        self.run, self.context, self.validation = run, context, validation
        self._scores_by_stage: dict[str, NDArray[np.float32]] = {}

    @cached_property
    def extractor(self) -> FeatureExtractor:
        return build_extractor(self.run, self.context.device)

    def open_features(self, clips: Clips, extractor: FeatureExtractor | None = None) -> FeatureStore:
        """Return the clips' features, by default the network's input, and compute those that are not cached."""
        context, extractor = self.context, extractor or self.extractor
        if context.world_size > 1:  # each process computes a shard, and then whatever its local cache still lacks
            errors = fill_cache([clips.sources[row] for row in context.get_shard(len(clips))], extractor)
            reject_damaged_clips([error for shard in context.all_gather(errors) for error in shard])
        return FeatureStore(clips.sources, extractor)

    def load_network(self, stage: str) -> Network:
        return load_network(self.run, stage, self.extractor, self.context.device)

    def predict(self, stage: str, clips: Clips) -> NDArray[np.float32]:
        """Return scores [clips, classes]. After `train`, the first call may return its stored held-out scores."""
        if stage in self._scores_by_stage:
            return self._scores_by_stage.pop(stage)
        return self._predict_clips(self.load_network(stage), clips)

    def _predict_clips(self, network: Network, clips: Clips) -> NDArray[np.float32]:
        """Return scores [clips, classes], each the maximum over the clip's windows. Each process predicts a shard."""
        store = self.open_features(clips)
        shard = self.context.get_shard(len(store))
        with create_progress_bar("Predicting", len(shard), "window") as progress_bar:
            scores = _predict_windows(network, store, shard, clips, progress_bar.update)
        return np.maximum.reduceat(np.concatenate(self.context.all_gather(scores)), store.first_rows)

    @cached_property
    def _inference_network(self) -> Network:
        return create_inference_network(self.run, self.extractor, self.context.device)

    def _copy_for_inference(self, network: Network) -> Network:
        """Return a copy of `network` for validation, so that side effects of inference cannot affect training."""
        self._inference_network.load_state_dict(network.state_dict())
        return self._inference_network

    def train(self, task: Task, stage: str, split: Split, training_set: Clips, estimator: TimeEstimator) -> None:
        """Train a stage on `training_set`, which is `split.train` or its soundscapes. A finished stage is skipped."""
        run, context, held_out = self.run, self.context, split.held_out
        checkpoint_path = run.directory / f"{stage}.checkpoint"
        if not context.run_on_rank_zero(run.get_weights_path(stage).exists):
            # Open the held-out clips first, so that a damaged one fails before training.
            held_out_store = self.open_features(held_out) if len(held_out) else None
            store, network = self.open_features(training_set), self._create_network(task)
            schedule, scheduler = self.validation if set(held_out.splits) - {TEST} else None, None

            def validate() -> ValidationScores:
                assert held_out_store
                rows = range(len(held_out_store))
                scores = _predict_windows(self._copy_for_inference(network), held_out_store, rows, held_out)
                return _compute_headlines(task, held_out, np.maximum.reduceat(scores, held_out_store.first_rows))

            if schedule and context.rank == 0:
                cost_in_steps = len(held_out) / run.recipe.batch / 3  # inference takes a third of a training step
                step_count = run.recipe.count_steps(len(training_set))
                scheduler = ValidationScheduler(validate, schedule, step_count, cost_in_steps)
            after_step = estimator.record_step
            state = fit_network(network, store, training_set, run, context, checkpoint_path, scheduler, after_step)
            if schedule:  # like the curve's other points, the last precedes the post-training fit
                scores = self._predict_clips(self._copy_for_inference(network), held_out)
                state.curve[len(state.losses)] = _compute_headlines(task, held_out, scores)
                if not network.fit_changes_scores:
                    self._scores_by_stage[stage] = scores
            message = network.fit_after_training(_Examples(self, training_set), _Examples(self, split.train))
            if message and stage == FINAL_STAGE:
                logger.info(message)
            context.run_on_rank_zero(self._save_stage, stage, network, state, len(split.train))
        context.run_on_rank_zero(checkpoint_path.unlink, True)

    def _create_network(self, task: Task) -> Network:
        network, classes = create_network(self.run, self.extractor), self.run.manifest.classes
        for name, factor in task.get_class_odds(self.run.recipe, classes).items():
            network.log_odds[classes.index(name)] = math.log(factor)
        return network

    @cached_property
    def _mac_count(self) -> int | None:
        try:
            return count_macs(self.extractor, self._inference_network)
        except Exception as error:  # the counter fails on some valid modules, which must still be saved
            logger.warning(f"The network's MACs cannot be counted ({error}).")
            return None

    def _save_stage(self, stage: str, network: Network, state: TrainingState, clip_count: int) -> None:
        """Write the stage's history, its manifest entry and last its weights, which mark the stage as finished."""
        run, step_count = self.run, len(state.losses)
        learning_rates = [compute_learning_rate(run.recipe, step, step_count) for step in range(step_count)]
        record_history(run, stage, state.losses.tolist(), learning_rates, state.curve)
        summary = TrainedStage(
            clips=clip_count,
            steps=step_count,
            parameters=sum(weight.numel() for weight in network.parameters()) + self.extractor.backbone_parameter_count,
            device=str(self.context),
            macs=self._mac_count,
            seconds=round(state.seconds, 1),
        )
        run.update(stages=run.manifest.stages | {stage: summary})
        save_tensors(run.get_weights_path(stage), network.state_dict())


class _Examples:
    """Implements `network.Examples` on a pipeline's feature cache."""

    def __init__(self, pipeline: Pipeline, clips: Clips) -> None:
        self.pipeline, self.clips = pipeline, clips
        self.classes, self.targets, self.feature_settings = clips.classes, clips.targets, pipeline.run.recipe.features

    def iter_batches(
        self, clip_indexes: Sequence[int], max_windows: int, batch_size: int, extractor: FeatureExtractor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        clips = self.clips.select_rows(list(clip_indexes))
        store = self.pipeline.open_features(clips, extractor)
        rows = np.flatnonzero(np.arange(len(store)) - store.first_rows[store.clip_indexes] < max_windows)
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            yield store.read(batch), torch.from_numpy(clips.targets[store.clip_indexes[batch]])


def _predict_windows(
    network: Network, store: FeatureStore, rows: range, clips: Clips, on_batch: Callable[[int], object] = lambda _: None
) -> NDArray[np.float32]:
    """Return scores [rows, classes] for those `rows` of `store`, and call `on_batch` with the size of each batch."""
    # Preallocated: small results kept between large temporaries would fragment the heap, by gigabytes over a data set.
    scores, batch_size = np.empty((len(rows), len(clips.classes)), np.float32), network.inference_batch_size
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        scores[start : start + batch_size] = network.predict(store.read(batch), clips.multilabel).numpy()
        on_batch(len(batch))
    return scores


def _compute_headlines(task: Task, clips: Clips, scores: NDArray[np.float32]) -> ValidationScores:
    """Return the validation split's headline scores. A test split is excluded, because recipes are chosen on these."""
    predictions = Predictions.average([Predictions.from_clips([clips], scores)])
    return task.headlines(task.compute_scores(predictions.group_by_split()[VALIDATE]))


def save_examples(run_directory: Path, pipeline: Pipeline, stage: str, clips: Clips) -> None:
    """Save the spectrograms, scores and top classes' masks of a few evenly spaced `clips`, for the report."""
    network, settings = pipeline.load_network(stage), pipeline.extractor.settings
    if not network.has_masks:
        return
    tensors = {}
    for row in np.unique(np.linspace(0, len(clips) - 1, EXAMPLE_CLIP_COUNT).astype(int)):
        name, window = clips.names[row], next(iter_windows(clips.sources[row], settings))
        waveform = torch.from_numpy(window.samples)[None]
        with use_float32_inference():
            features = pipeline.extractor(waveform).to(pipeline.context.device)
            logits, mask_logits = network.classify(network.encode(features))
            assert mask_logits is not None
            (scores,) = network.calibrate(logits, clips.multilabel)
            top_classes = scores.argsort(descending=True, stable=True)[:EXAMPLE_TAG_COUNT]
            tensors[f"masks/{name}"] = resize_maps(mask_logits[:, top_classes].sigmoid(), *EXAMPLE_SHAPE)[0].half()
        tensors[f"spectrogram/{name}"] = resize_maps(LogMel(settings)(waveform)[None], *EXAMPLE_SHAPE)[0, 0].half()
        tensors[f"scores/{name}"] = scores
    save_tensors(run_directory / "examples.safetensors", tensors)
