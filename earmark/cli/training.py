"""The commands that create runs: `dev`, `eval`, `esc`, `ablate`, `train` and `ensemble`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import earmark
from earmark.cli.console import print_result
from earmark.cli.options import (
    Curve,
    DataDirectory,
    Device,
    Loss,
    Losses,
    Network,
    Networks,
    Out,
    RecipeName,
    Seed,
    Seeds,
    Settings,
    Sweeps,
)
from earmark.utils.errors import EarmarkError
from earmark.utils.logging import logger

EscSet = Literal["esc10", "esc50", "us8k"]
EscName = Annotated[EscSet, Argument(help="ESC-10, ESC-50 or UrbanSound8K.")]
Folds = Annotated[str | None, Option(help="The folds to score, as in 1,2. Default: all.")]


def _select_options(arguments: dict[str, Any]) -> Any:
    """Return the items of a command's `arguments` that are keys of `SweepOptions`."""
    from earmark.api.request import SweepOptions

    return {name: value for name, value in arguments.items() if name in SweepOptions.__optional_keys__}


def _print_summary(result: earmark.Result | earmark.Sweep) -> None:
    from earmark.runs.manifest import UNSCORED_NOTICE
    from earmark.utils.result_tables import render_tables

    if isinstance(result, earmark.Sweep):
        print_result(result.render())
        best_directory = result.best[0].folder
        logger.info(f"\n`runs` lists every run. The best setting's first run is now the latest: {best_directory}")
        return
    if not (summary := result.outcome):
        return
    if not summary.predictions_path:
        print_result(UNSCORED_NOTICE)
        logger.info(f"\nRun: {summary.run.directory}\nReport: {summary.report_path}")
        return
    print_result(render_tables(summary.tables) or "The evaluation clips have no labels, so they are not scored.")
    if summary.has_omitted_tables:
        print_result("\nPublished scores are not comparable with this run's. `compare` and the report list them.")
    for notice in summary.run.manifest.data.notices:
        print_result(f"\n{notice}")
    logger.info(
        f"\nRun: {summary.run.directory}\nPredictions: {summary.predictions_path}\nReport: {summary.report_path}"
    )


def run_dev_command(
    data: DataDirectory = None,
    recipe: RecipeName = "fast",
    out: Out = None,
    seed: Seed = 0,
    device: Device = "auto",
    settings: Settings = None,
    network: Network = None,
    loss: Loss = None,
    seeds: Seeds = None,
    sweep: Sweeps = None,
    curve: Curve = True,
) -> None:
    """Task 5: train on train, score on validate, compare and report."""
    _print_summary(earmark.dev(data, recipe, **_select_options(locals())))


def run_eval_command(
    run: Annotated[Path | None, Option(help="A run from `dev` or `ensemble`. Default: the latest.")] = None,
    data: Annotated[str | None, Option(metavar="DIR", help="The data set's directory. Default: the run's.")] = None,
    reuse: Annotated[bool, Option("--reuse", help="Predict with the dev model instead of retraining.")] = False,
    seed: Annotated[
        int | None, Option(min=0, max=2**32, help="Run `dev` with this seed first. Default: the run's.")
    ] = None,
    device: Device = "auto",
    settings: Settings = None,
    network: Networks = None,
    loss: Losses = None,
) -> None:
    """Task 5: retrain with validate, and predict the evaluation clips.

    Runs `dev` first if there is no run yet, or if --seed or --set differs from the latest run.
    Options that are not given default to those of the latest run.
    """
    _print_summary(earmark.evaluate(run, data, reuse=reuse, after_dev=_print_summary, **_select_options(locals())))


def run_esc_command(
    dataset: EscName,
    data: DataDirectory = None,
    recipe: RecipeName = "fast",
    folds: Folds = None,
    out: Out = None,
    seed: Seed = 0,
    device: Device = "auto",
    settings: Settings = None,
    network: Network = None,
    loss: Loss = None,
    seeds: Seeds = None,
    sweep: Sweeps = None,
    curve: Curve = True,
) -> None:
    """Cross-validate on the official folds of an ESC data set."""
    _print_summary(earmark.cross_validate(dataset, data, recipe, folds, **_select_options(locals())))


def run_ablate_command(
    study: Annotated[
        Literal["blocks", "augment", "noise", "ingredients"],
        Argument(help="The TFNet paper's Table 2, Table 3 or Figure 3; or the components of Task 5's `fast`."),
    ],
    dataset: Annotated[EscSet | None, Argument(help="For the TFNet paper's studies: the data set.")] = None,
    data: DataDirectory = None,
    recipe: RecipeName = "fast",
    folds: Folds = None,
    out: Annotated[Path | None, Option(help="The output directory. Default: one in runs/.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    settings: Settings = None,
    network: Network = None,
    loss: Loss = None,
    seeds: Seeds = None,
    curve: Curve = True,
) -> None:
    """Repeat an experiment of the TFNet paper, or ablate the components of Task 5's `fast`."""
    from earmark.api.training import run_ablation
    from earmark.utils.result_tables import render_tables

    tables, output_directory = run_ablation(study, dataset, data, recipe, folds, _select_options(locals()))
    print_result(render_tables(tables))
    logger.info(f"\nResults and runs: {output_directory}")


def run_train_command(
    sources: Annotated[
        list[Path],
        Argument(help="Class directories, clip tables, event labels, labelled recordings or review marks."),
    ],
    audio: Annotated[
        Path | None,
        Option(metavar="DIR", help="The audio directory. Default: in or beside each label file's directory."),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE=COLUMN",
            help="A table's file, start, end, duration, label or score column, by title or position. May be repeated.",
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the parsed labels as CSV, without training.")] = False,
    recipe: Annotated[
        str | None, Option(help="audioset (the default), fast, transfer, paper or a YAML file; esc:fast for TFNet.")
    ] = None,
    out: Out = None,
    seed: Seed = 0,
    device: Device = "auto",
    settings: Settings = None,
    network: Network = None,
    loss: Loss = None,
    seeds: Seeds = None,
    sweep: Sweeps = None,
    curve: Curve = True,
    task: Annotated[str, Option(help="The task that reads and scores the data, if you have added one.")] = "own",
) -> None:
    """Train on your own clips and recordings."""
    if not dry_run:
        options = _select_options(locals())
        _print_summary(earmark.train(*sources, audio=audio, columns=column, recipe=recipe, task=task, **options))
    elif task == "own":
        from earmark.utils.tables import format_table

        print_result(format_table(earmark.read_labels(*sources, audio=audio, columns=column)).removesuffix("\n"))
    else:
        raise EarmarkError(f"--dry-run uses the built-in label readers, but the task {task} does not. Omit one option.")


def run_ensemble_command(
    runs: Annotated[list[Path], Argument(help="Two or more runs on the same data.")],
    out: Annotated[Path, Option(help="The new run's directory.")],
) -> None:
    """Combine runs into one that averages their predictions."""
    _print_summary(earmark.ensemble(runs, out=out))
