"""Writes a run's report.html, which is one offline page, and its figures, from the run's saved files."""

from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from safetensors import SafetensorError

from earmark.data import TEST, VALIDATE
from earmark.evaluation.comparison import compare_systems
from earmark.evaluation.detection import build_event_tables
from earmark.evaluation.figures import plot_mask_examples, plot_training_curves, to_data_uri
from earmark.evaluation.systems import load_system
from earmark.runs.history import read_histories
from earmark.runs.manifest import UNSCORED_NOTICE
from earmark.runs.predictions import Predictions
from earmark.runs.run import Run
from earmark.runs.task import System
from earmark.utils.documents import dump_yaml
from earmark.utils.files import find_free_path, sanitize_filename, write_file
from earmark.utils.logging import logger
from earmark.utils.plots import Chart, render_pdf, use_plot_style
from earmark.utils.result_tables import ResultTable, Row, Score
from earmark.utils.tables import format_table

MAX_ERROR_ROWS = 12


class RunSummary(NamedTuple):
    """What a command prints about a finished run."""

    run: Run
    tables: list[ResultTable]  # empty if the clips have no labels
    predictions_path: Path | None  # None for a run with nothing held out
    report_path: Path
    has_omitted_tables: bool  # whether published scores were left out of `tables` as not comparable


def _build_error_table(predictions: Predictions) -> ResultTable:
    """Return the table of the (clip, class) pairs with the largest absolute errors."""
    scores, rows = predictions.scores, list[Row]()
    order = np.argsort(-np.abs(scores - predictions.truth), axis=None, kind="stable")
    order = order[: min(MAX_ERROR_ROWS, predictions.is_known.sum())]  # NaN sorts last
    for clip_index, class_index in zip(*np.unravel_index(order, scores.shape), strict=True):
        names = {"Clip": predictions.clips[clip_index], "Tag": predictions.classes[class_index]}
        truth = "present" if predictions.truth[clip_index, class_index] else "absent"
        rows.append({**names, "Truth": truth, "Score": Score(scores[clip_index, class_index])})
    return ResultTable("The scores furthest from the truth", rows)


def _plot_masks(members: list[Run]) -> dict[str, Chart]:
    """Return the mask charts, by clip name, of the first member that has a readable examples file."""
    for member in members:
        if (path := member.directory / "examples.safetensors").exists():
            try:
                return dict(plot_mask_examples(path, member.manifest.classes, member.recipe.features))
            except SafetensorError, KeyError:
                logger.warning(f"{path} is damaged, so the report has no masks. Its training command writes it again.")
    return {}


def write_report(run: Run, system: System | None, comparison: list[ResultTable]) -> Path:
    """Write report.html and return its path. `system` has the validation predictions, if anything was held out."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["data_uri"] = to_data_uri
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    members = run.list_members()
    with use_plot_style():
        sections = system.task.sections(system.predictions) if system else None
        page = template.render(
            run=run,
            members=members,
            notice=" ".join(run.manifest.data.notices if system else [UNSCORED_NOTICE]),
            comparison=[table for table in comparison if not table.is_detailed],
            curves=(sections.charts if sections else {}) | plot_training_curves(read_histories(run)),
            masks=_plot_masks(members),
            errors=sections and _build_error_table(sections.error_candidates),
            details=[table for table in comparison if table.is_detailed] + (sections.tables if sections else []),
            recipes=dump_yaml([member.recipe.model_dump(mode="json") for member in members]),
        )
    write_file(run.directory / "report.html", page)
    return run.directory / "report.html"


def write_figures(run: Run, system: System, output_directory: Path) -> list[Path]:
    """Write each of the report's charts as a PDF, with its data as a CSV, and return the paths of the PDFs."""
    pdf_paths = []
    with use_plot_style():
        charts = system.task.sections(system.predictions).charts | plot_training_curves(read_histories(run))
        charts |= {f"Masks of {clip}": chart for clip, chart in _plot_masks(run.list_members()).items()}
        for title, (figure, table) in charts.items():
            stem, text = sanitize_filename(title.lower().replace(".", " ")).replace("_", "-"), format_table(table)
            pdf_path = find_free_path(output_directory / f"{stem}.pdf")
            write_file(pdf_path, render_pdf(figure))
            write_file(find_free_path(pdf_path.with_suffix(".csv"), signature=text.partition("\n")[0][:100]), text)
            pdf_paths.append(pdf_path)
    return pdf_paths


def finalize_run(run_directory: Path, split: str = VALIDATE) -> RunSummary:
    """Mark the run as the latest, write its report, and return a summary of the splits in `split`'s prediction file."""
    run = Run.open(run_directory)
    run.mark_latest()
    if not run.is_scored:
        return RunSummary(run, [], None, write_report(run, None, []), False)
    scored_splits = [VALIDATE, TEST] if TEST in run.read_scores() else [VALIDATE]
    systems = {name: load_system(run, name) for name in scored_splits}
    task, summary_tables, comparison = systems[VALIDATE].task, [], []
    filename = task.get_predictions_filename(split)
    for name, system in systems.items():
        tables = compare_systems([system]) + build_event_tables(run, name)
        comparison += tables
        if task.get_predictions_filename(name) == filename:
            summary_tables += task.build_summary(system.predictions) + [
                table for table in tables if not table.is_detailed
            ]
    report_path = write_report(run, systems[VALIDATE], comparison)
    comparable_tables = [table for table in summary_tables if table.is_comparable]
    has_omitted_tables = comparable_tables != summary_tables
    return RunSummary(run, comparable_tables, run.directory / filename, report_path, has_omitted_tables)
