"""The `download`, `bench` and `test` commands."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal, TextIO

from typer import Argument, Context, Exit, Option

from earmark.cli.console import print_result
from earmark.cli.options import Device, Json
from earmark.utils.errors import EarmarkError

DownloadName = Literal["sonyc", "sonyc-v2", "esc50", "us8k", "audioset", "mn04_as", "mn10_as", "mn20_as", "mn40_as"]
CHECKOUT_DIRECTORY = Path(__file__).parents[2]


def run_download_command(
    dataset: Annotated[
        DownloadName, Argument(help="esc50 includes ESC-10. audioset is the weights of mn04_as, without audio.")
    ],
    mirror: Annotated[str | None, Option(metavar="URL", help="Download the same files from this base URL.")] = None,
) -> None:
    """Download and verify a data set, or pretrained weights, into data/."""
    from earmark.data import sources
    from earmark.models.backbones.audioset import ensure_weights, read_efficientat
    from earmark.models.config import PRETRAINED_TAGGERS

    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise EarmarkError(f"--mirror {mirror} is not an HTTP URL. Start it with https:// or http://.")
    if dataset in PRETRAINED_TAGGERS:
        path = ensure_weights(PRETRAINED_TAGGERS[dataset], mirror)
        read_efficientat(PRETRAINED_TAGGERS[dataset], path)
    else:
        path = sources.download_dataset(dataset, mirror)
    print_result(str(path))


def run_tests(*arguments: str, stdout: TextIO | None = None) -> int:
    """Run pytest in the checkout, and return its exit status."""
    if not (CHECKOUT_DIRECTORY / "tests" / "conftest.py").is_file():
        raise EarmarkError("The tests are not installed with Earmark. Run ./run.sh test in a checkout.")
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], cwd=CHECKOUT_DIRECTORY, stdout=stdout)


def run_test_command(context: Context) -> None:
    """Run the test suite, in a checkout. Further arguments go to pytest."""
    raise Exit(run_tests(*context.args))


def run_bench_command(
    as_json: Json = False,
    only: Annotated[str, Option(help="A subset of models, features, score, commands, tagging and gpu.")] = "",
    device: Device = "auto",
    peers: Annotated[
        Path | None, Option(metavar="DIR", help="Contains checkouts of EfficientAT and urban-sound-tagging-baseline.")
    ] = None,
) -> None:
    """Time each stage and command. `--only gpu` runs every GPU test and timing."""
    from earmark.benchmarks.suite import build_benchmark_table, run_benchmarks
    from earmark.utils.result_tables import render_tables

    groups = only.replace(",", " ").split() or ["models", "features", "score", "commands", "tagging"]
    if "gpu" in groups and run_tests("-m", "gpu", stdout=sys.stderr):
        raise Exit(1)
    results = run_benchmarks(groups, device, peers)
    print_result(json.dumps(results, indent=2) if as_json else render_tables([build_benchmark_table(results)]))
