"""history.csv: the loss and learning rate at each step of each stage, and the validation scores at some."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from earmark.runs.run import Run
from earmark.utils.tables import normalize_title, read_table, write_table

HISTORY_DTYPES = {"step": "int64", "loss": "float32", "learning_rate": "float32"}


def select_score_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns of history.csv that hold validation scores."""
    non_score_titles = set(map(normalize_title, ("", "stage", *HISTORY_DTYPES)))
    return [column for column in columns if normalize_title(column) not in non_score_titles]


def read_history(run: Run) -> pd.DataFrame:
    table = read_table(run.require_file("history.csv"), ["stage"])
    columns = list(HISTORY_DTYPES)
    history = pd.DataFrame(table.parse_finite_floats(columns), columns=columns).astype(HISTORY_DTYPES)
    history.insert(0, "stage", table.get_text("stage"))
    score_columns = select_score_columns(table.header)
    history[score_columns] = table.parse_floats(score_columns)
    return history


def read_histories(run: Run) -> pd.DataFrame:
    """Return the concatenated histories of all members. If there are several, the column `model` names each."""
    members = run.list_members()
    names = [f"{index + 1} {member.recipe.title}" for index, member in enumerate(members)] if len(members) > 1 else [""]
    return pd.concat(map(read_history, members), keys=names, names=["model"]).reset_index(0).reset_index(drop=True)


def record_history(
    run: Run,
    stage: str,
    losses: list[float],
    learning_rates: list[float],
    validation_curve: Mapping[int, Mapping[str, float]],
) -> None:
    """Write a stage's rows to history.csv, replacing any earlier ones. `validation_curve` has scores by step."""
    steps = np.arange(len(losses)) + 1
    history = pd.DataFrame({"stage": stage, "step": steps, "loss": losses, "learning_rate": learning_rates})
    validation_scores = pd.DataFrame.from_dict(dict(validation_curve), orient="index").round(6)
    history = history.astype(HISTORY_DTYPES).join(validation_scores, on="step")
    if (run.directory / "history.csv").exists():
        stored_history = read_history(run)
        history = pd.concat([stored_history[stored_history["stage"] != stage], history])
    write_table(run.directory / "history.csv", history)
