"""Compares systems that were scored on the same labels with each other, and with the published results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from earmark.evaluation.bootstrap import INTERVAL_NOTE, SEEDS_NOTE, BootstrapEstimate
from earmark.evaluation.systems import group_seeds
from earmark.runs.predictions import Predictions
from earmark.runs.task import Metric, Published, System
from earmark.utils.documents import TypedLoader, read_yaml
from earmark.utils.files import hash_values
from earmark.utils.result_tables import Cell, ResultTable, Row, Score

NOT_COMPARABLE = "not comparable with the above"
CHANCE_ROW = "Chance (class prior)"
CHANCE_NOTE = "Chance scores every clip with each class's frequency in these labels."
MODEL_SIZE_NOTE = (
    "MACs are those of convolutions and matrix products, to score one window. Frozen backbones and an ensemble's"
    " members are included; the spectrogram is not. With cross-validation, this is one fold's model."
)
DIFFERENCE_TITLES = {"Micro AUPRC": "Micro diff", "Micro F1": "F1 diff", "Macro AUPRC": "Macro diff"}

_estimate_cache: dict[str, BootstrapEstimate] = {}


@cache
def load_published_tables() -> dict[str, Any]:
    """Return the content of published.yaml."""
    return read_yaml(Path(__file__).with_name("published.yaml"), TypedLoader)


def format_sources(results: Iterable[Published]) -> str:
    """Return a table note that lists the sources of `results`, with their citations from published.yaml."""
    citations = load_published_tables()["sources"]
    keys = dict.fromkeys(result.source for result in results)
    return "Sources. " + "; ".join(f"{key}: {citations[key]}" if key in citations else key for key in keys) + "."


class MetricEstimate(NamedTuple):
    """One metric of a system, averaged over its seeds."""

    metric: Metric
    bootstrap: BootstrapEstimate
    seed_std: Cell  # of the first column, or empty with one seed
    details: Row


def _average_details(metrics: Sequence[Metric]) -> Row:
    """Return the first metric's `details`, with each score replaced by its mean over `metrics`."""
    details = dict(metrics[0].details)
    for column, first_cell in details.items():
        if isinstance(first_cell, Score):
            cells = [metric.details[column] for metric in metrics]
            mean = fmean(cell.value for cell in cells if isinstance(cell, Score))
            details[column] = Score(mean, digits=first_cell.digits)
    return details


def _bootstrap_metric(metric: Metric, predictions: Predictions) -> BootstrapEstimate:
    """Return the metric's estimate. It is cached, since a sweep's table reuses those of each run's report."""
    values = list(metric.measure(np.ones(len(predictions.clips), np.int64)))
    key = hash_values(metric.name, values, predictions.scores.tobytes(), predictions.truth.tobytes(), predictions.clips)
    if key not in _estimate_cache:
        _estimate_cache[key] = BootstrapEstimate.from_statistic(metric.measure, len(predictions.clips))
    return _estimate_cache[key]


def estimate_metrics(system: System) -> list[MetricEstimate]:
    """Return an estimate for each metric of the system's task."""
    estimates = []
    for metrics in zip(*map(system.task.metrics, system.predictions_by_seed), strict=True):
        by_seed = list(map(_bootstrap_metric, metrics, system.predictions_by_seed, strict=True))
        first_column = [bootstrap.values[0] for bootstrap in by_seed]
        seed_std = Score(float(np.std(first_column, ddof=1)), digits=metrics[0].digits) if len(by_seed) > 1 else ""
        mean = BootstrapEstimate.average_seeds(by_seed)
        estimates.append(MetricEstimate(metrics[0], mean, seed_std, _average_details(metrics)))
    return estimates


def _build_size_row(system: System) -> Row:
    members = system.runs[0].list_members()
    stages = [next(iter(member.manifest.stages.values())) for member in members]
    macs = [stage.macs for stage in stages if stage.macs is not None]
    row: Row = {
        "System": system.name,
        "Parameters": Score(sum(stage.parameters for stage in stages), digits=0),
        "MACs, millions": Score(sum(macs) / 1e6, digits=2) if len(macs) == len(stages) else "not recorded",
        "Window, s": ", ".join(dict.fromkeys(f"{member.recipe.features.seconds:g}" for member in members)),
    }
    run_names = ", ".join(run.name for run in system.runs)
    return row if run_names == system.name else row | {"Runs": run_names}


def _build_size_tables(systems: Sequence[System]) -> list[ResultTable]:
    """Return the table of model sizes, or no table if every system is a prediction file."""
    rows = [_build_size_row(system) for system in systems if system.runs]
    return [ResultTable("Model size", rows, [MODEL_SIZE_NOTE])] if rows else []


def _build_score_cells(columns: list[str], scores: list[Score], baseline: Published | None = None) -> Row:
    """Return a cell for each score, each followed by its difference from `baseline` if there is one."""
    cells: Row = {}
    for index, (column, score) in enumerate(zip(columns, scores, strict=True)):
        cells[column] = score
        if baseline:
            difference = Score(score.value - baseline.values[index], is_signed=True, digits=score.digits)
            cells[DIFFERENCE_TITLES.get(column, f"{column} diff")] = difference
    return cells


def _iter_metric_tables(entries: list[tuple[System, MetricEstimate]], systems: list[System]) -> Iterator[ResultTable]:
    """Yield one metric's leaderboard, then the paired differences if `entries` has several systems."""
    metric, task, predictions = entries[0][1].metric, systems[0].task, systems[0].predictions
    columns, digits, clip_count = metric.columns, metric.digits, len(predictions.clips)
    has_seeds = any(system.other_seed_predictions for system in systems)
    published, split_title = task.published(metric.name, predictions.split), task.describe_split(predictions.split)
    baseline = published[0] if published else None
    source: Row = {"Source": "ours"} if published else {}

    rows: list[Row] = []
    bootstraps: dict[str, BootstrapEstimate] = {}
    for system, estimate in entries:
        scores = estimate.bootstrap.summarize_bounded(estimate.metric.best, clip_count, digits)
        if estimate.metric.variant:
            row: Row = {"System": f"{system.name}, {estimate.metric.variant}", **_build_score_cells(columns, scores)}
        else:
            row = {"System": system.name, **_build_score_cells(columns, scores, baseline)}
            bootstraps[system.name] = estimate.bootstrap
        if has_seeds:
            row |= {
                "Seeds": Score(len(system.predictions_by_seed), digits=0),
                "Deviation over seeds": estimate.seed_std,
            }
        pretraining: Row = {"Pretraining": system.pretraining} if system.pretraining else {}
        rows.append(row | estimate.details | pretraining | source)
    chance = next(other for other in task.metrics(predictions.predict_class_prior()) if other.name == metric.name)
    scores = [Score(value, digits=digits) for value in chance.measure(np.ones(clip_count, np.int64))]
    rows.append({"System": CHANCE_ROW, **_build_score_cells(columns, scores, baseline)})
    for result in published:
        scores = [Score(value, digits=digits) for value in result.values]
        rows.append({"System": result.system, **_build_score_cells(columns, scores, baseline), "Source": result.source})
    notes = [f"{INTERVAL_NOTE} {CHANCE_NOTE}", *[SEEDS_NOTE] * has_seeds, *task.list_caveats(systems, metric.name)]
    if baseline:
        notes += [f"Differences are from: {baseline.system}.", format_sources(published)]
    yield ResultTable(f"{metric.name}, on {split_title}", rows, notes)

    pair_rows: list[Row] = []
    for first, second in combinations(bootstraps, 2):
        differences = (bootstraps[second] - bootstraps[first]).summarize_differences(metric.best, digits)
        pair_rows.append({"Systems": f"{second} minus {first}", **_build_score_cells(columns, differences)})
    if pair_rows:
        title = f"Paired differences, {metric.name.lower()}, on {split_title}"
        yield ResultTable(title, pair_rows, ["Both systems are scored on the same resamples."])


def compare_systems(systems: Sequence[System]) -> list[ResultTable]:
    """Return the leaderboards, model sizes and task tables of each group of systems with the same task and labels."""
    groups: dict[tuple[str, str], list[System]] = defaultdict(list)
    for system in systems:
        groups[system.task.track, system.task.hash_labels(system.predictions)].append(system)
    tables: list[ResultTable] = []
    for group in map(group_seeds, groups.values()):
        entries_by_metric: dict[str, list[tuple[System, MetricEstimate]]] = defaultdict(list)
        for system in group:
            for estimate in estimate_metrics(system):
                entries_by_metric[estimate.metric.name].append((system, estimate))
        for entries in entries_by_metric.values():
            tables += _iter_metric_tables(entries, group)
        tables += _build_size_tables(group) + group[0].task.tables(group)
    return tables
