"""A sweep's table: each setting's mean and standard deviation over seeds, and its difference from a reference."""

from collections.abc import Collection, Mapping, Sequence

from earmark.data import VALIDATE
from earmark.evaluation.bootstrap import INTERVAL_NOTE, SEEDS_NOTE
from earmark.evaluation.comparison import MetricEstimate, estimate_metrics
from earmark.evaluation.systems import load_system, merge_seeds
from earmark.runs.run import Run
from earmark.runs.task import System
from earmark.utils.result_tables import Cell, ResultTable, Row, Score

SELECTION_BIAS_NOTE = "The best setting was chosen on these same clips, so its score here is optimistically biased."
SINGLE_SEED_NOTE = "With one seed, the intervals do not include the variance between seeds."


def _load_system_on_splits(run: Run, splits: Collection[str]) -> System:
    """Return the run's system with only the clips of `splits`, since it may also have folds from an earlier command."""
    system = load_system(run, VALIDATE)
    indexes = [index for index, split in enumerate(system.predictions.splits) if split in splits]
    return system._replace(predictions=system.predictions.select_rows(indexes))


class SweepSummary:
    """Each setting's runs, scored on the held-out `splits`. A setting whose training diverged has no runs."""

    def __init__(self, runs: Mapping[str, Sequence[Run]], splits: Collection[str]) -> None:
        self.runs = runs
        self.systems = {
            setting: merge_seeds(setting, [_load_system_on_splits(run, splits) for run in seed_runs])
            for setting, seed_runs in runs.items()
            if seed_runs
        }
        self._estimates: dict[str, dict[str, MetricEstimate]] = {}  # by setting, then by metric name
        for setting, system in self.systems.items():
            estimates = [estimate for estimate in estimate_metrics(system) if not estimate.metric.variant]
            self._estimates[setting] = {estimate.metric.name: estimate for estimate in estimates}

    @property
    def best_setting(self) -> str:
        """The setting with the highest score on the first setting's first metric, among those with that metric."""
        metric_name = next(iter(next(iter(self._estimates.values()))))
        candidates = [setting for setting, estimates in self._estimates.items() if metric_name in estimates]
        return max(candidates, key=lambda setting: self._estimates[setting][metric_name].bootstrap.values[0])

    def _build_cells(self, estimate: MetricEstimate, reference: MetricEstimate | None, is_sole_metric: bool) -> Row:
        """Return cells with a metric's mean, standard deviation over seeds, and difference from `reference`."""
        metric, prefix = estimate.metric, estimate.metric.name.split()[0]
        cells: Row = {metric.headline or metric.columns[0]: Score(estimate.bootstrap.values[0], digits=metric.digits)}
        if estimate.seed_std:
            cells["Deviation over seeds" if is_sole_metric else f"{prefix} deviation"] = estimate.seed_std
        if len(self.runs) > 1:
            difference: Cell = ""
            if reference and reference is not estimate:
                paired = estimate.bootstrap - reference.bootstrap
                difference = paired.summarize_differences(metric.best, metric.digits)[0]
            cells["Difference" if is_sole_metric else f"{prefix} difference"] = difference
        return cells

    def build_table(self, title: str, first_column: str, reference: str | None = None) -> ResultTable:
        """Return one row for each setting, with differences from the `reference` setting, by default the best."""
        reference_estimates, rows = self._estimates.get(reference or self.best_setting, {}), []
        is_sole_metric = len({name for estimates in self._estimates.values() for name in estimates}) == 1
        for setting in self.runs:
            row: Row = {first_column: setting if setting in self.systems else f"{setting} (diverged)"}
            for metric_name, estimate in self._estimates.get(setting, {}).items():
                row |= self._build_cells(estimate, reference_estimates.get(metric_name), is_sole_metric)
            rows.append(row)
        system = next(iter(self.systems.values()))
        notes = [f"At the last step, mean of {len(system.predictions_by_seed)} seed(s)."]
        if len(rows) > 1:
            notes[0] += f" Differences are paired, and from: {reference or self.best_setting}."
            notes.append(f"{INTERVAL_NOTE} {SEEDS_NOTE if system.other_seed_predictions else SINGLE_SEED_NOTE}")
            notes += [] if reference else [SELECTION_BIAS_NOTE]
        notes += system.task.data.notices
        return ResultTable(f"{title}, on {system.task.describe_split(VALIDATE)}", rows, notes)
