"""Defines the benchmark groups of `bench`, runs them in subprocesses, and formats their results."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from earmark.benchmarks import EFFICIENTAT_REPOSITORY, EVALUATOR_REPOSITORY, Measurements, inputs
from earmark.models.backbones.audioset import ensure_weights
from earmark.models.runtime import choose_device, choose_half_precision
from earmark.utils.errors import DownloadError, EarmarkError
from earmark.utils.logging import logger
from earmark.utils.result_tables import ResultTable, Row

GROUP_NAMES = ("models", "features", "score", "commands", "tagging", "gpu")

# A child inherits its parent's peak memory, so a small intermediate process launches and measures it.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print("", time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""

type GroupResults = Iterator[tuple[str, Measurements]]


class BenchmarkSuite:
    """The benchmarks. For each of `GROUP_NAMES`, `run_<name>_group` yields its benchmarks' names and measurements."""

    def __init__(self, directory: Path, device: str, peers_directory: Path | None = None) -> None:
        self.directory, self.device, self.peers_directory = directory, device, peers_directory

    def _run_python(self, *arguments: object) -> tuple[Measurements, str]:
        """Run Python in a subprocess, and return its wall time and peak memory, and its standard output."""
        command = [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
        environment = os.environ | {"EARMARK_HOME": str(self.directory)}
        process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=self.directory)
        if process.returncode:
            raise EarmarkError(f"A benchmark failed: {' '.join(command[4:])}\n{process.stderr[-2000:]}")
        seconds, max_rss = map(float, process.stderr.split()[-2:])
        return {"seconds": seconds, "peak_mb": max_rss / (2**20 if sys.platform == "darwin" else 2**10)}, process.stdout

    def _measure_stage(self, name: str, *arguments: object, module: str = "stages") -> Measurements:
        """Return the measurements that a benchmark module prints for the stage `name`, with its peak memory."""
        usage, output = self._run_python("-m", f"earmark.benchmarks.{module}", name, self.device, *arguments)
        return {**json.loads(output), "peak_mb": usage["peak_mb"]}

    def _measure_python(self, *arguments: object, repeat_count: int = 1) -> Measurements:
        """Return the wall time and peak memory of the fastest of `repeat_count` runs."""
        return min((self._run_python(*arguments)[0] for _ in range(repeat_count)), key=lambda usage: usage["seconds"])

    def _measure_command(self, *arguments: object, repeat_count: int = 1) -> Measurements:
        device_option = ("--device", self.device) if arguments[0] in ("dev", "eval", "esc", "tag") else ()
        return self._measure_python("-m", "earmark_cli", *arguments, *device_option, repeat_count=repeat_count)

    def _get_peer_arguments(self, repository: str) -> list[Path]:
        """Return the peers directory as a stage's extra argument, or no arguments if it lacks `repository`."""
        if self.peers_directory and (self.peers_directory / repository).is_dir():
            return [self.peers_directory]
        logger.info(f"There is no {repository} under --peers, so only Earmark is timed.")
        return []

    def _try_copy_weights(self) -> bool:
        """Copy the AudioSet weights to the subprocesses' home directory, and return whether they were available."""
        try:
            shutil.copytree(ensure_weights("mn04_as").parent, self.directory / "data" / "weights", dirs_exist_ok=True)
        except DownloadError as error:
            logger.warning(f"{error}\nThe benchmarks that need those weights are skipped.")
            return False
        return True

    def run_models_group(self) -> GroupResults:
        for name in ("tfsann_train", "tfsann_infer", "tfnet_train"):
            yield name, self._measure_stage(name)
        device = choose_device(self.device)
        if device.type == "cpu" and choose_half_precision(device, allow_cpu=True):
            for name in ("tfsann_train", "tfnet_train"):
                yield f"{name}_bfloat16", self._measure_stage(name, "bfloat16")

    def run_features_group(self) -> GroupResults:
        yield "log_mel", self._measure_stage("log_mel", inputs.ensure_sonyc_dataset(self.directory, 200))
        for clip_count in (300, 3000):
            dataset = inputs.ensure_sonyc_dataset(self.directory, clip_count)
            yield f"features_{clip_count}_clips", self._measure_stage("features", dataset)

    def run_score_group(self) -> GroupResults:
        paths = inputs.write_score_inputs(self.directory, 443)
        yield "score_443_clips", self._measure_stage("score", *paths, *self._get_peer_arguments(EVALUATOR_REPOSITORY))
        yield "score_100000_clips", self._measure_stage("score", *inputs.write_score_inputs(self.directory, 100_000))

    def run_tagging_group(self) -> GroupResults:
        if not self._try_copy_weights():
            return
        peer_arguments = self._get_peer_arguments(EFFICIENTAT_REPOSITORY)

        def measure_tagging(stage: str, path: Path) -> Measurements:
            return self._measure_stage(stage, path, *peer_arguments, module="tagging")

        for sample_rate, extension in ((32_000, "wav"), (44_100, "wav"), (48_000, "wav"), (44_100, "mp3")):
            path = inputs.write_recording(self.directory / f"hour.{extension}", 3600, sample_rate)
            yield f"hour_{sample_rate}_{extension}", measure_tagging("hour", path)
        path = inputs.write_noise_clips(self.directory / "fixed-length", 10_000, [3])
        yield "10000_clips_of_3_s", measure_tagging("clips", path)
        durations = np.random.default_rng(0).uniform(1, 5, 1000).tolist()
        path = inputs.write_noise_clips(self.directory / "variable-length", 1000, durations)
        yield "1000_clips_of_1_to_5_s", measure_tagging("clips", path)
        path = inputs.ensure_sonyc_dataset(self.directory, 2794) / "audio"
        yield "audioset_cache_2794_clips", measure_tagging("cache", path)

    def run_commands_group(self) -> GroupResults:
        measure_command = self._measure_command
        yield "import_pandas", self._measure_python("-c", "import pandas", repeat_count=5)
        yield "import_torch", self._measure_python("-c", "import torch", repeat_count=3)
        yield "help_command", measure_command("--help", repeat_count=5)
        yield "score_command", measure_command("score", *inputs.write_score_inputs(self.directory, 443), repeat_count=5)
        yield "dev_sample_command", measure_command("dev", "--recipe", "fast", "--out", "run")
        yield "eval_sample_command", measure_command("eval")
        yield "compare_command", measure_command("compare")
        yield "package_command", measure_command("package", "--out", "package.zip")
        yield "check_command", measure_command("check", "package.zip", repeat_count=5)
        yield "esc_sample_command", measure_command("esc", "esc10", "--recipe", "fast", "--folds", "1")
        for seconds in (10, 3600):
            inputs.write_recording(self.directory / "recording.wav", seconds)
            yield f"tag_{seconds}_s_command", measure_command("tag", "run", "recording.wav", repeat_count=3)
        options = ["--timeline", "--plot", "out", "--separate", "out"]
        yield "tag_3600_s_all_outputs_command", measure_command("tag", "run", "recording.wav", *options)
        options = ["--set", "epochs=1", "--recipe", "fast"]
        for clip_count in (300, 3000):
            dataset = inputs.ensure_sonyc_dataset(self.directory, clip_count)
            yield f"dev_{clip_count}_clips_command", measure_command("dev", "--data", dataset, *options)

    def run_gpu_group(self) -> GroupResults:
        """Time whole commands on generated data of the official sizes. Each recipe starts with a cold feature cache."""
        self.device = "cuda" if self.device == "auto" else self.device
        sonyc = inputs.ensure_sonyc_dataset(self.directory, 2794, test_clip_count=274)
        esc50 = inputs.write_esc50_dataset(self.directory)
        for recipe in ["paper", "fast", "audioset"] if self._try_copy_weights() else ["paper", "fast"]:
            shutil.rmtree(self.directory / "cache", ignore_errors=True)
            yield f"dev_{recipe}_command", self._measure_command("dev", "--data", sonyc, "--recipe", recipe)
            yield f"eval_{recipe}_command", self._measure_command("eval")
            yield f"esc50_{recipe}_command", self._measure_command("esc", "esc50", "--data", esc50, "--recipe", recipe)
        yield from self.run_models_group()


def run_benchmarks(groups: Sequence[str], device: str, peers_directory: Path | None = None) -> dict[str, Measurements]:
    """Run the groups in a temporary directory, and return the measurements by benchmark name."""
    if unknown := set(groups) - set(GROUP_NAMES):
        raise EarmarkError(f"There is no benchmark group {', '.join(unknown)}. Use: {', '.join(GROUP_NAMES)}.")
    results = {}
    with tempfile.TemporaryDirectory(prefix="earmark-bench-") as directory:
        suite = BenchmarkSuite(Path(directory), device, peers_directory and peers_directory.resolve())
        for group in groups:
            for name, measurements in getattr(suite, f"run_{group}_group")():
                results[name] = measurements
                logger.info(f"{name}: {_format_measurements(measurements)}")
    return results


def _format_measurements(measurements: Measurements) -> str:
    """Return every measurement but the peak memory on one line, to three significant digits."""
    return ", ".join(f"{key} {float(f'{value:.3g}'):g}" for key, value in measurements.items() if key != "peak_mb")


def build_benchmark_table(results: dict[str, Measurements]) -> ResultTable:
    rows: list[Row] = [
        {"Benchmark": name, "Peak MB": f"{measurements['peak_mb']:.0f}", "Result": _format_measurements(measurements)}
        for name, measurements in results.items()
    ]
    return ResultTable("Benchmarks", rows)
