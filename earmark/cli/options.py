"""Command-line options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

import earmark

CODE_METAVAR = "FILE:NAME"

RecipeName = Annotated[str, Option("--recipe", help="fast, audioset, paper, transfer or a YAML file.")]
Out = Annotated[
    Path | None,
    Option(help="The directory of the run, or of a sweep's runs. Default: one in runs/, named after the settings."),
]
Seed = Annotated[int, Option(min=0, max=2**32, help="Seeds the initial weights, the batches and the augmentation.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe value, as in --set steps=100. May be repeated."),
]
Network = Annotated[str | None, Option(metavar=CODE_METAVAR, help="Your torch module, built as NAME(bands, classes).")]
Loss = Annotated[str | None, Option(metavar=CODE_METAVAR, help="Your loss function of logits and targets, or a class.")]
Networks = Annotated[
    list[str] | None,
    Option("--network", metavar=CODE_METAVAR, help="The run's user-defined network, if any. May be repeated."),
]
Losses = Annotated[
    list[str] | None,
    Option("--loss", metavar=CODE_METAVAR, help="The run's user-defined loss, if any. May be repeated."),
]
Seeds = Annotated[int | None, Option(min=1, max=100, help="The number of seeds to train, starting at --seed.")]
Sweeps = Annotated[
    list[str] | None,
    Option("--sweep", metavar="KEY=A,B,C", help="Train with each value. Repeat the option to sweep a grid."),
]
Curve = Annotated[bool, Option(help="Validate on the held-out clips about ten times during training.")]
TableFormat = Annotated[Literal["text", "markdown", "latex", "csv"], Option("--format")]
DataDirectory = Annotated[
    str | None,
    Option(metavar="DIR", help="The data set's directory, or 'sample'. Default: the download, or else the sample."),
]
Threshold = Annotated[
    float | None,
    Option(min=0, max=1, help="The minimum score of a detection. Default: each tag's from `train`, or 0.5."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"earmark {earmark.__version__}")
        raise Exit


def parse_global_options(
    is_requested: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""
