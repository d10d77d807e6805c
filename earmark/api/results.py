"""The return types of the Python API: runs, sweeps and comparisons, with their data as data frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from earmark.data import TEST, VALIDATE
from earmark.runs.history import read_histories
from earmark.runs.run import Run
from earmark.runs.task import open_task
from earmark.utils.errors import EarmarkError
from earmark.utils.result_tables import TABLE_FORMATS, ResultTable, Score, render_tables

if TYPE_CHECKING:
    from earmark.evaluation.report import RunSummary


def _flatten_scores(scores: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """Return the numeric values of a nested dict, with the nested keys joined by "_"."""
    flat_scores: dict[str, float] = {}
    for key, value in scores.items():
        if isinstance(value, dict):
            flat_scores |= _flatten_scores(value, f"{prefix}{key}_")
        elif not isinstance(value, bool | str):
            flat_scores[f"{prefix}{key}"] = value
    return flat_scores


def convert_table_to_frame(table: ResultTable) -> pd.DataFrame:
    """Return a data frame indexed by the first column. An interval adds the columns "TITLE low" and "TITLE high"."""
    records = []
    for row in table.get_cells():
        record: dict[str, object] = {}
        for column, cell in zip(table.header, row, strict=True):
            record[column] = cell.value if isinstance(cell, Score) else cell or None
            if isinstance(cell, Score) and cell.interval:
                record[f"{column} low"], record[f"{column} high"] = cell.interval
        records.append(record)
    return pd.DataFrame(records).set_index(table.header[0]) if records else pd.DataFrame()


@dataclass(frozen=True, repr=False)
class Result:
    """A finished run. It is path-like, so it is accepted wherever the path of its directory is."""

    folder: Path
    outcome: RunSummary | None = field(default=None, compare=False)  # the summary that the command line prints

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        run = Run.open(self.folder)
        if not run.is_scored:
            return f"<Result {self.folder}: not scored>"
        headline_scores = open_task(run).headlines(run.read_scores())
        headlines = ", ".join(f"{name}={score:.3f}" for name, score in headline_scores.items())
        return f"<Result {self.folder}: {headlines} on {run.manifest.data.title}>"

    @property
    def scores(self) -> pd.DataFrame:
        """The scores, with one row for validate (or the folds), and one for test if it has been scored."""
        scores = Run.open(self.folder).read_scores()
        scores_by_split = {VALIDATE: scores}
        if TEST in scores:
            scores_by_split[TEST] = scores.pop(TEST)
        rows = {split: _flatten_scores(split_scores) for split, split_scores in scores_by_split.items()}
        return pd.DataFrame.from_dict(rows, "index")

    @property
    def predictions(self) -> pd.DataFrame:
        """The predicted scores of the held-out clips, with a row per clip and a column per class."""
        return self._load_frame(VALIDATE, "scores")

    @property
    def truth(self) -> pd.DataFrame:
        """The reference labels, with the rows and columns of `predictions`."""
        return self._load_frame(VALIDATE, "truth")

    @property
    def test_predictions(self) -> pd.DataFrame:
        """The predicted scores of the evaluation clips after `evaluate`, or of a test split."""
        return self._load_frame(TEST, "scores")

    @property
    def history(self) -> pd.DataFrame:
        """The loss and learning rate of each step, and the held-out scores of the steps that were validated."""
        history = read_histories(Run.open(self.folder))
        return history if history["model"].any() else history.drop(columns="model")

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def _load_frame(self, split: str, attribute: Literal["scores", "truth"]) -> pd.DataFrame:
        run = Run.open(self.folder)
        task = open_task(run)
        predictions = task.load_scores(run, split)
        index = pd.Index(predictions.clips, name=task.clip_column)
        return pd.DataFrame(getattr(predictions, attribute), index, predictions.classes)


@dataclass(frozen=True, repr=False)
class Tables:
    """Result tables. `tables["Coarse"]` is the first table whose title starts with "Coarse", as a data frame."""

    results: Sequence[ResultTable]

    def __getitem__(self, title: str) -> pd.DataFrame:
        for table in self.results:
            if table.title.casefold().startswith(title.casefold()):
                return convert_table_to_frame(table)
        raise KeyError(f"{title}; the titles are {self.titles}")

    def __repr__(self) -> str:
        return self.render()

    def _repr_markdown_(self) -> str:
        return self.render("markdown")

    @property
    def titles(self) -> list[str]:
        return [table.title for table in self.results]

    @property
    def table(self) -> pd.DataFrame:
        """The main table, which is the first, as a data frame."""
        return convert_table_to_frame(self.results[0])

    def render(self, format: str = "text") -> str:
        """Return all the tables as one string. `format` is text, markdown, latex or csv."""
        if format not in TABLE_FORMATS:
            raise EarmarkError(f"There is no format {format}. Use {', '.join(TABLE_FORMATS)}.")
        return render_tables(self.results, format)


@dataclass(frozen=True, repr=False)
class Sweep(Tables):
    """The runs of several settings or seeds, and their table. Iterating yields the runs."""

    runs: dict[str, list[Result]]  # by setting, in the order of their seeds
    best_setting: str

    def __iter__(self) -> Iterator[Result]:
        return (run for runs in self.runs.values() for run in runs)

    @property
    def best(self) -> list[Result]:
        """The best setting's runs, in the order of their seeds."""
        return self.runs[self.best_setting]

    @property
    def scores(self) -> pd.DataFrame:
        """Each run's scores on validate, by setting and seed."""
        rows = {
            (setting, Run.open(run.folder).manifest.seed): run.scores.loc[[VALIDATE]]
            for setting, runs in self.runs.items()
            for run in runs
        }
        return pd.concat(rows, names=["setting", "seed", "split"]).droplevel("split")
