"""Reads and writes Task 5's output file, and computes its official scores."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earmark.data import normalize_split
from earmark.runs.predictions import Predictions
from earmark.task5.annotations import Annotations, parse_annotations
from earmark.task5.metric import HEADLINE_TITLES, OfficialMetric
from earmark.task5.taxonomy import CLIP_COLUMN, LEVELS, SONYC, Taxonomy, read_taxonomy
from earmark.utils.errors import EarmarkError, find_duplicates, format_bullets, format_names
from earmark.utils.result_tables import ResultTable, Row, Score
from earmark.utils.tables import Table, TableLike, format_table, read_table

CORRECTED_COARSE_KEY = "coarse_corrected"
MACHINERY_ERROR_NOTE = (
    "These annotations have the error from before v0.4: machinery impact is also marked wherever non-machinery"
    " impact is. `coarse` scores the labels as given, and `coarse corrected` takes them from the fine labels."
)
NO_POSITIVES_NOTE = "A category with no positive clips has an area of 0 for every system, which lowers the macro AUPRC."


def find_clip_list_errors(clips: Sequence[str], expected: Sequence[str]) -> list[str]:
    missing, unexpected = sorted(set(expected) - set(clips)), sorted(set(clips) - set(expected))
    mismatches = {"missing": missing, "that should not be there": unexpected}
    return [f"{len(names)} clip(s) {reason}: {format_names(names)}" for reason, names in mismatches.items() if names]


def parse_output(table: Table, taxonomy: Taxonomy = SONYC, split: str = "validate") -> Predictions:
    """Return the predictions in an output table.

    A level that has any column must have all of them, except that the X tags may all be omitted and then score 0.
    """
    clips = table.get_text(CLIP_COLUMN)
    if duplicates := find_duplicates(clips):
        raise EarmarkError(f"{table.source} has more than one row for {format_names(duplicates)}. Keep one per clip.")
    levels = [level for level in LEVELS if any(map(table.has_column, taxonomy.list_columns(level)))]
    if not levels:
        raise EarmarkError(
            f"{table.source} has no tag columns, such as {taxonomy.list_columns('coarse')[0]}."
            " Check that it contains predictions, which are the argument before the annotations."
        )
    classes = taxonomy.list_columns(*levels)
    uncertain_columns = taxonomy.list_uncertain_columns()
    omitted_columns = [] if any(map(table.has_column, uncertain_columns)) else uncertain_columns
    given_columns = [name for name in classes if name not in omitted_columns]
    scores = np.zeros((len(clips), len(classes)))
    scores[:, np.isin(classes, given_columns)] = table.parse_finite_floats(given_columns)
    table.require_cells((scores >= 0) & (scores <= 1), classes, "a score from 0 to 1")
    return Predictions.from_scores(clips, classes, scores, split)


def read_output(path: Path, split: str = "validate") -> Predictions:
    return parse_output(read_table(path, [CLIP_COLUMN]), SONYC, split)


def format_output(predictions: Predictions) -> str:
    frame = pd.DataFrame(predictions.scores, columns=predictions.classes)
    frame.insert(0, CLIP_COLUMN, predictions.clips)
    return format_table(frame)


def score(
    predictions: TableLike,
    annotations: TableLike,
    taxonomy: str | PathLike[str] | Taxonomy | None = None,
    split: str = "validate",
) -> dict[str, Any]:
    """Return the official scores of each level that `predictions` has. Tables are CSV files or data frames."""
    parsed_predictions, parsed_annotations = read_scoring_inputs(predictions, annotations, taxonomy, split)
    return compute_official_scores(parsed_predictions, parsed_annotations, normalize_split(split))


def read_scoring_inputs(
    predictions: TableLike, annotations: TableLike, taxonomy: str | PathLike[str] | Taxonomy | None, split: str
) -> tuple[Predictions, Annotations]:
    """Return the parsed predictions and annotations, after checking that their clips match."""
    if not isinstance(taxonomy, Taxonomy):
        taxonomy = read_taxonomy(Path(taxonomy)) if taxonomy else SONYC
    with ThreadPoolExecutor(1) as pool:  # pandas releases the GIL while it parses
        annotation_future = pool.submit(load_table, annotations, "The annotations")
        table, split = load_table(predictions, "The predictions"), normalize_split(split)
        parsed_predictions = parse_output(table, taxonomy, split)
    parsed_annotations = parse_annotations(annotation_future.result(), taxonomy)
    check_clips(parsed_predictions, table.source, parsed_annotations, split)
    return parsed_predictions, parsed_annotations


def load_table(source: TableLike, frame_name: str) -> Table:
    if isinstance(source, pd.DataFrame):
        return Table.from_frame(source, frame_name)
    return read_table(Path(source), [CLIP_COLUMN])


def check_clips(predictions: Predictions, source: object, annotations: Annotations, split: str) -> None:
    """Raise unless `predictions` has every verified clip of `split`, and no clip from outside the split.

    Unverified clips of the split, which v2 has, are allowed and are not scored.
    """
    verified = annotations.get_truth(split).clips
    unverified = set(annotations.list_clips(split)) - set(verified)
    if errors := find_clip_list_errors([clip for clip in predictions.clips if clip not in unverified], verified):
        raise EarmarkError(
            f"{source} does not match the {split} clips of {annotations.source}. Check the file and --split:"
            + format_bullets(errors)
        )


def compute_official_scores(predictions: Predictions, annotations: Annotations, split: str) -> dict[str, Any]:
    truth, taxonomy = annotations.get_truth(split), annotations.presence.taxonomy
    labeled_predictions = truth.label_predictions(predictions)
    scores: dict[str, Any] = {}
    for level in taxonomy.find_levels(predictions.classes):
        scores[level] = OfficialMetric(labeled_predictions, level, taxonomy).compute_scores()
    if "coarse" in scores and annotations.has_machinery_error():
        corrected = truth.derive_coarse().label_predictions(predictions)
        scores[CORRECTED_COARSE_KEY] = OfficialMetric(corrected, "coarse", taxonomy).compute_scores()
    return scores


def build_score_table(predictions: Predictions, annotations: Annotations, split: str) -> ResultTable:
    """Return the official scores, with the number of clips in which each category is present."""
    scores, taxonomy = compute_official_scores(predictions, annotations, split), annotations.presence.taxonomy
    levels = {key.replace("_", " "): scores[key] for key in (*LEVELS, CORRECTED_COARSE_KEY) if key in scores}
    rows: list[Row] = []
    for key, title in HEADLINE_TITLES.items():
        rows.append({"Score": title, **{name: Score(level[key]) for name, level in levels.items()}})
    positive_counts = annotations.get_truth(split).derive_coarse().to_matrix("coarse").sum(0).astype(int)
    for category, count in zip(taxonomy.categories, positive_counts, strict=True):
        areas = {name: Score(level["class_auprc"][category.id]) for name, level in levels.items()}
        rows.append({"Score": f"AUPRC of {category.id} {category.name}", **areas, "Positive clips": str(count)})
    notes = [MACHINERY_ERROR_NOTE] * (CORRECTED_COARSE_KEY in scores) + [NO_POSITIVES_NOTE] * (0 in positive_counts)
    return ResultTable(f"Official scores on {split}", rows, notes)
