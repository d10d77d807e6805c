"""Times one stage in this process, and prints the result as JSON. Imports are local, as they add to peak memory.

python -m earmark.benchmarks.stages STAGE DEVICE [ARGUMENT ...]
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from earmark.benchmarks import Measurements, Workload, measure_seconds
from earmark.utils.process import configure_process


def _measure_warm_seconds(workload: Workload, device_type: str) -> float:
    """Return the seconds per call, as the median of five timings after a warm-up."""
    import torch

    call_count = 20 if device_type == "cuda" else 1

    def run_and_synchronize() -> None:
        for _ in range(call_count):
            workload()
        if device_type == "cuda":
            torch.cuda.synchronize()

    run_and_synchronize()
    return median(measure_seconds(run_and_synchronize) for _ in range(5)) / call_count


def _measure_paper_recipe(
    device: str, recipe_directory: Path, clip_seconds: int, class_count: int, is_training: bool, cpu_precision: str
) -> Measurements:
    """Time a training step or inference, per clip. A GPU trains in half precision, and inference is in float32."""
    import torch

    from earmark.models.kernels import can_fuse
    from earmark.runs.networks import build_network
    from earmark.runs.recipe_loader import RecipeLoader
    from earmark.training.distributed import DistributedContext
    from earmark.training.trainer import Trainer

    context = DistributedContext.initialize(device)
    recipe = RecipeLoader(recipe_directory, clip_seconds).load("paper", [f"cpu_bfloat16={cpu_precision == 'bfloat16'}"])
    shape, multilabel = (recipe.features.frame_count, recipe.features.bands), recipe.model.kind == "tfsann"
    network = build_network(recipe, shape, class_count, Path()).to(context.device)
    # With micro-batches, the time per clip does not depend on the batch size.
    clip_count = recipe.batch if context.has_gpu or not network.cpu_micro_batch_size else 8
    features = torch.randn(clip_count, *shape, device=context.device)
    targets = torch.rand(clip_count, class_count, device=context.device).softmax(1)
    trainer = Trainer(network, recipe, multilabel, context, recipe.compile and is_training)
    network.train(is_training)

    def run_step() -> object:
        if is_training:
            return trainer.step(features, targets, 1e-4)
        return [network.predict(batch, multilabel) for batch in features.split(network.inference_batch_size)]

    is_compiled = is_training and (context.has_gpu or can_fuse())
    seconds = _measure_warm_seconds(run_step, context.device.type)
    return {"seconds_per_clip": seconds / clip_count, "compiled": is_compiled}


def measure_tfsann(device: str, cpu_precision: str = "float32", is_training: bool = True) -> Measurements:
    from earmark.task5 import RECIPES

    return _measure_paper_recipe(device, RECIPES, 10, 37, is_training, cpu_precision)


def measure_tfnet_training(device: str, cpu_precision: str = "float32") -> Measurements:
    from earmark.esc import RECIPES

    return _measure_paper_recipe(device, RECIPES, 5, 50, True, cpu_precision)


def measure_feature_cache(device: str, directory: str) -> Measurements:
    """Time filling an empty feature cache from the WAV files in `directory`, and then reopening it."""
    from earmark.audio.discovery import find_audio
    from earmark.data.cache import FeatureStore
    from earmark.models.features import LogMel
    from earmark.runs.recipe_loader import RecipeLoader
    from earmark.task5 import RECIPES

    paths = find_audio(Path(directory))
    extractor = LogMel(RecipeLoader(RECIPES, 10).load("paper").features)
    with tempfile.TemporaryDirectory(dir=directory) as os.environ["EARMARK_HOME"]:
        cold_seconds, warm_seconds = (measure_seconds(lambda: FeatureStore(paths, extractor)) for _ in range(2))
    return {"seconds_per_clip": cold_seconds / len(paths), "warm_seconds": warm_seconds}


def measure_log_mel(device: str, directory: str) -> Measurements:
    """Time log-mel extraction per clip, and compare it with a sequential loop in librosa."""
    import librosa
    import numpy as np
    from librosa.filters import mel

    seconds = min(measure_feature_cache(device, directory)["seconds_per_clip"] for _ in range(3))
    paths, window_function = sorted(Path(directory).rglob("*.wav")), np.hanning(1024)
    filters = mel(sr=32_000, n_fft=1024, n_mels=64, fmin=50, fmax=14_000)

    def extract_with_librosa() -> None:
        for path in paths:
            waveform, _ = librosa.load(path, sr=32_000)
            stft = librosa.stft(waveform, n_fft=1024, hop_length=500, window=window_function, pad_mode="reflect")
            librosa.power_to_db(filters @ np.abs(stft) ** 2, top_db=None)

    baseline = measure_seconds(extract_with_librosa, 3) / len(paths)
    return {"seconds_per_clip": seconds, "librosa_seconds_per_clip": baseline, "times_quicker": baseline / seconds}


def measure_scoring(device: str, predictions: str, annotations: str, peers: str = "") -> Measurements:
    """Time the Task 5 metrics on two CSV paths, and the official evaluator if the `peers` directory is given."""
    from earmark.task5.annotations import read_annotations
    from earmark.task5.scoring import compute_official_scores, read_output, score

    parsed = read_output(Path(predictions)), read_annotations(Path(annotations))
    repeat_count = 10 if len(parsed[0].clips) < 10_000 else 1
    result = {
        "seconds": measure_seconds(lambda: score(predictions, annotations), repeat_count),
        "seconds_after_parsing": measure_seconds(lambda: compute_official_scores(*parsed, "validate"), repeat_count),
    }
    if peers:
        from earmark.benchmarks.peers import run_official_evaluator

        result["peer_seconds"] = measure_seconds(lambda: run_official_evaluator(Path(peers), predictions, annotations))
        result["times_quicker"] = result["peer_seconds"] / result["seconds"]
    return result


STAGES: dict[str, Callable[..., Measurements]] = {
    "tfsann_train": measure_tfsann,
    "tfsann_infer": partial(measure_tfsann, is_training=False),
    "tfnet_train": measure_tfnet_training,
    "features": measure_feature_cache,
    "log_mel": measure_log_mel,
    "score": measure_scoring,
}

if __name__ == "__main__":
    configure_process()
    print(json.dumps(STAGES[sys.argv[1]](*sys.argv[2:])))
