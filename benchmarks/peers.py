"""Calls the upstream implementations as their own scripts do. Each is a checkout under `bench --peers`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, redirect_stdout
from functools import partial
from importlib import import_module
from itertools import batched, groupby
from pathlib import Path

import librosa
import numpy as np
import torch

from earmark.benchmarks import EFFICIENTAT_REPOSITORY, EVALUATOR_REPOSITORY, Workload, measure_seconds
from earmark.models.backbones.audioset import ensure_weights
from earmark.models.backbones.efficientat import AUDIOSET_FEATURES
from earmark.utils.tensors import load_tensors

TUNING_BATCH_SIZES, TUNING_WINDOW_COUNT = (1, 2, 4, 8, 16, 32), 64


class UpstreamTagger:
    """EfficientAT's audio loading, feature extractor and mn04_as network, on windows as long as Earmark's."""

    def __init__(self, peers_directory: Path) -> None:
        path, repository = ensure_weights("mn04_as").resolve(), peers_directory / EFFICIENTAT_REPOSITORY
        sys.path.insert(0, str(repository))
        with chdir(repository), redirect_stdout(sys.stderr):
            self.network = import_module("models.mn.model").get_model(width_mult=0.4).eval()
            self.mel = import_module("models.preprocess").AugmentMelSTFT().eval()
        weights = load_tensors(path)[0] if path.suffix == ".safetensors" else torch.load(path, "cpu")
        self.network.load_state_dict(weights, strict=False)

    def _iter_windows(self, paths: Sequence[Path]) -> Iterator[torch.Tensor]:
        for path in paths:
            waveform, _ = librosa.load(path, sr=AUDIOSET_FEATURES.rate)
            yield from torch.from_numpy(waveform).split(AUDIOSET_FEATURES.sample_count)

    def _score_windows(self, windows: Iterable[torch.Tensor], batch_size: int) -> list[np.ndarray]:
        """Return the scores [windows, classes] of each batch of consecutive windows of equal length."""
        batches = (batch for _, group in groupby(windows, len) for batch in batched(group, batch_size, strict=False))
        with torch.no_grad():
            return [self.network(self.mel(torch.stack(batch))[:, None])[0].sigmoid().numpy() for batch in batches]

    def build_tuned_workload(self, paths: Sequence[Path]) -> Workload:
        """Return a workload that tags `paths` at the batch size and thread count that are fastest on a sample."""
        windows = list(self._iter_windows(paths[:TUNING_WINDOW_COUNT]))[:TUNING_WINDOW_COUNT]
        max_thread_count, durations = torch.get_num_threads(), {}
        for thread_count in {1, max_thread_count}:
            torch.set_num_threads(thread_count)
            for batch_size in TUNING_BATCH_SIZES:
                workload = partial(self._score_windows, windows, batch_size)
                durations[thread_count, batch_size] = measure_seconds(workload, repeat_count=2)
        best_thread_count, best_batch_size = min(durations, key=durations.__getitem__)
        torch.set_num_threads(max_thread_count)

        def tag_files() -> None:
            torch.set_num_threads(best_thread_count)
            self._score_windows(self._iter_windows(paths), best_batch_size)
            torch.set_num_threads(max_thread_count)

        return tag_files


def run_official_evaluator(peers_directory: Path, predictions_path: str, annotations_path: str) -> None:
    directory = peers_directory / EVALUATOR_REPOSITORY / EVALUATOR_REPOSITORY
    sys.path.insert(0, str(directory))
    metrics = import_module("metrics")
    for level in ("fine", "coarse"):
        curves = metrics.evaluate(predictions_path, annotations_path, directory / "dcase-ust-taxonomy.yaml", level)
        metrics.micro_averaged_auprc(curves, return_df=True)
        metrics.macro_averaged_auprc(curves, return_classwise=True)
