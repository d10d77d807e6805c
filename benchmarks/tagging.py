"""Times tagging in this process, interleaved with the upstream EfficientAT code if it is available, and prints JSON.

Import time is excluded for both. Earmark's commands are otherwise timed whole, with loading, printing and writing.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import typer

import earmark
from earmark.audio.discovery import find_audio
from earmark.benchmarks import Measurements, Workload, measure_interleaved
from earmark.benchmarks.peers import UpstreamTagger
from earmark.data.cache import fill_cache
from earmark.models.backbones.base import FrozenBackbones
from earmark.models.backbones.loading import fetch_backbones, load_backbones
from earmark.models.runtime import choose_device
from earmark.runs.recipe_loader import RecipeLoader
from earmark.task5 import RECIPES
from earmark.utils.files import get_home_directory
from earmark.utils.process import configure_process
from earmark.utils.tensors import save_tensors

ROUND_COUNT = 3


def _run_command(*arguments: object) -> None:
    """Run a CLI command in this process, and discard its standard output."""
    from earmark_cli import app

    with open(os.devnull, "w") as sink, redirect_stdout(sink), suppress(typer.Exit):
        app(list(map(str, arguments)), standalone_mode=False)


def _run_survey(path: Path, device: str) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        _run_command("survey", "audioset", path, "--out", output_directory, "--device", device)


def _build_cache_workload(files: list[Path], device: str, *overrides: str) -> Workload:
    """Return a workload that fills an empty feature cache for Task 5's `audioset` recipe."""
    recipe = RecipeLoader(RECIPES, 10).load("audioset", overrides)
    weights_path = get_home_directory("runs") / "trunks.safetensors"
    assert recipe.pretrained
    save_tensors(weights_path, *fetch_backbones(recipe.pretrained, recipe.features))
    backbones, key = load_backbones(weights_path, recipe.features)
    dtype = backbones[0].dtype
    extractor = FrozenBackbones(backbones, key, recipe.pretrained, dtype, choose_device(device), should_wrap=False)

    def rebuild_cache() -> None:
        shutil.rmtree(get_home_directory("cache"), ignore_errors=True)
        fill_cache(files, extractor)

    return rebuild_cache


def main(stage: str, device: str, path: Path, peers_directory: Path | None = None) -> Measurements:
    """Time `stage`, which is `cache`, `clips` or `hour`, on the audio file or directory at `path`."""
    configure_process()
    files = find_audio(path) if path.is_dir() else [path]
    workloads: dict[str, Workload] = {}
    if stage == "cache":
        workloads["five_views"] = _build_cache_workload(files, device)
        workloads["one_view"] = _build_cache_workload(files, device, "model.views=[{}]")
    else:
        workloads["tag"] = lambda: _run_command("tag", "audioset", path, "--device", device)
        if stage == "clips":
            workloads["python"] = lambda: sum(1 for _ in earmark.load("audioset", device).score_each(files))
        else:
            workloads["survey"] = lambda: _run_survey(path, device)
    if peers_directory:
        workloads["peer"] = UpstreamTagger(peers_directory).build_tuned_workload(files)
    return measure_interleaved(workloads, ROUND_COUNT if len(files) < 1000 else 1)


if __name__ == "__main__":
    stage, device, *paths = sys.argv[1:]
    print(json.dumps(main(stage, device, *map(Path, paths))))
