"""The commands that read results: `score`, `compare`, `runs`, `package` and `check`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import earmark
from earmark.cli.console import print_result
from earmark.cli.options import Json, TableFormat
from earmark.utils.logging import logger
from earmark.utils.text import to_single_line

Split = Annotated[str, Option(help="validate, or test for the evaluation clips.")]


def run_score_command(
    predictions: Annotated[Path, Argument(help="A CSV file with audio_filename and a column for each tag.")],
    annotations: Annotated[Path, Argument(help="SONYC-UST's annotations.csv, or a run's truth.csv.")],
    taxonomy: Annotated[Path | None, Argument(help="dcase-ust-taxonomy.yaml. Default: the built-in copy.")] = None,
    split: Split = "validate",
    as_json: Json = False,
) -> None:
    """Score a prediction file with the official Task 5 metric."""
    from earmark.data import normalize_split
    from earmark.task5.scoring import (
        CORRECTED_COARSE_KEY,
        MACHINERY_ERROR_NOTE,
        build_score_table,
        read_scoring_inputs,
        score,
    )
    from earmark.utils.result_tables import render_tables

    if as_json:
        scores = score(predictions, annotations, taxonomy, split)
        if CORRECTED_COARSE_KEY in scores:
            logger.warning(MACHINERY_ERROR_NOTE)
        print_result(json.dumps(scores, indent=2))
    else:
        parsed_predictions, parsed_annotations = read_scoring_inputs(predictions, annotations, taxonomy, split)
        table = build_score_table(parsed_predictions, parsed_annotations, normalize_split(split))
        print_result(render_tables([table]))


def run_compare_command(
    systems: Annotated[
        list[Path] | None,
        Argument(metavar="[RUN_OR_CSV]...", help="Runs or prediction files. Default: the latest run."),
    ] = None,
    data: Annotated[Path | None, Option(help="The directory of the Task 5 labels. Default: each run's.")] = None,
    split: Split = "validate",
    form: TableFormat = "text",
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Write each run's figures here as PDF, with their data as CSV.")
    ] = None,
) -> None:
    """Compare systems with each other and with the published results. Seeds of one setting share a row."""
    print_result(earmark.compare(systems or [], data=data, split=split, figures=figures).render(form))


def run_runs_command(
    directories: Annotated[list[Path] | None, Argument(help="Directories of runs. Default: runs/.")] = None,
    form: TableFormat = "text",
) -> None:
    """List the runs, oldest first."""
    from earmark.runs.listing import build_run_table
    from earmark.utils.result_tables import render_tables

    if (table := build_run_table(directories or [])).rows:
        print_result(render_tables([table], form))
    else:
        logger.info("There are no runs yet. `dev`, `esc` and `train` create them.")


def run_package_command(
    runs: Annotated[list[Path] | None, Argument(help="One to four runs, after `eval`. Default: the latest.")] = None,
    team: Annotated[Path | None, Option(help="Your team's details. Default: team.yaml.")] = None,
    report: Annotated[Path | None, Option(help="The technical report, as a PDF.")] = None,
    template: Annotated[Path | None, Option(help="The organisers' meta.yaml, to fill in.")] = None,
    out: Annotated[Path | None, Option(help="The zip to write. Default: Lastname_INST_task5.zip.")] = None,
) -> None:
    """Build and check the challenge zip."""
    print_result(str(earmark.package(runs or [], team=team, report=report, template=template, out=out)))


def run_check_command(
    archive: Annotated[Path, Argument(metavar="ZIP", help="A Task 5 package, from Earmark or not.")],
    data: Annotated[Path | None, Option(help="The data set, for its list of clips. Default: the download.")] = None,
) -> None:
    """List every problem in a Task 5 package."""
    from earmark.submission.check import check_package

    findings = check_package(archive, data)
    for prefix, messages in (("Problem", findings.problems), ("Note", findings.notes)):
        for message in messages:
            print_result(f"{prefix}: {to_single_line(message)}")
    problem_count = len(findings.problems)
    print_result(f"{archive}: 1 problem." if problem_count == 1 else f"{archive}: {problem_count or 'no'} problems.")
    raise Exit(1 if findings.problems else 0)
