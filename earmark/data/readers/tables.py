"""Reads a table of clips or events by its layout and --column. A column without a role may make it ambiguous."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from earmark.data.annotations import Segment
from earmark.data.readers import cells
from earmark.data.readers.columns import (
    LABEL_TITLES,
    SCORE_TITLES,
    SOURCE_TITLES,
    ColumnError,
    Roles,
    find_file_columns,
    find_label_column,
    find_time_columns,
    find_unknown_columns,
)
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.label_table import CELL_REMEDY, Column, LabelTable, is_audio_name, is_time
from earmark.data.readers.pairing import Pairing, Recording, locate_rows, match_by_name, require_same_site
from earmark.data.readers.rows import SegmentBuilder, Times, list_event_rows, parse_times, require_within_audio
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger

MIN_SCORE = 0.5
WHOLE_CLIP_TOLERANCE_SECONDS = 0.1
UNNAMED_CLASS = "event"
PRESENCE_TITLES = ("present", "presence", "correct", "is_correct", "confirmed", "valid", "verdict")
BOUNDARY_WORDS = {"start", "begin", "onset", "from", "t0", "end", "stop", "finish", "offset", "to", "t1"}
TIME_WORDS = BOUNDARY_WORDS | {"time", "timestamp", "second", "seconds", "sec", "frame", "position"}
NON_TIME_WORDS = {"date", "year", "freq", "frequency", "hz", "khz", "utc", "lat", "latitude", "id"}
TIMES_REMEDY = "If the labels hold for whole clips, give --column start= to ignore the times."


@dataclass(frozen=True)
class Layout:
    """The column roles and parsing rules that a format's signature implies."""

    roles: Roles = field(default_factory=dict)
    has_lists: bool = True  # otherwise a label cell is one class name, whatever it holds
    allows_placeholders: bool = False  # labels such as NA, where no spreadsheet has written them
    allows_points: bool = True  # events of zero length
    allows_missing_audio: bool = False
    is_detector_output: bool = False  # its rows have passed a threshold, whatever their scores
    group_title: str = "group"


def _create_missing_role_error(table: LabelTable, roles: Sequence[str], unknown: Sequence[Column]) -> ColumnError:
    options = " ".join(f"--column {role}=COLUMN" for role in roles)
    return ColumnError(
        f"{table.path} has no known column for the {' and '.join(roles)}."
        f" Its {'other columns' if unknown else 'columns'} are: {table.describe_columns(unknown or table.columns)}."
        f" Give {options}, with a title or a position from 1."
    )


def _reject_unread_file_names(table: LabelTable, unknown: Sequence[Column], context: ReaderContext) -> None:
    """Raise if a table with no file column names recordings other than the one that it is named after."""
    directory = context.audio_directory
    index = context.get_index(directory) if directory else context.get_flat_index(table.path.parent)
    paired_recordings = set(match_by_name(table.path, index))
    for column in [*unknown, *table.find_columns(*SOURCE_TITLES)]:
        names = {cell for cell in column.cells if cell and not is_time(cell)}
        matches = [set(index.find_by_name(name)) for name in names]
        are_files = all(matches) or (column in unknown and all(map(is_audio_name, names)))
        if names and are_files and not all(match & paired_recordings for match in matches):
            raise _create_missing_role_error(table, ["file"], [column])


def _find_times_within_clips(
    table: LabelTable, columns: Sequence[Column], paths: Sequence[Path], context: ReaderContext
) -> list[Column]:
    """Return two adjacent columns that could be a start and an end in every row, or else a single titled time."""
    columns = [column for column in columns if all(map(is_time, column.cells)) and not column.words & NON_TIME_WORDS]
    columns = [column for column in columns if not set(column.cells) <= {"0", "1"}]  # one-hot
    if not columns:
        return []
    context.measure_durations(filter(Path.is_file, paths))
    durations = np.array([context.durations.get(path, np.inf) for path in paths])
    seconds = {column: table.parse_seconds(Column("", column.cells)) for column in columns}
    for start, end in pairwise(table.columns):
        if {start, end} <= seconds.keys() and np.all((seconds[start] < seconds[end]) & (seconds[end] < durations)):
            return [start, end]
    return [column for column in columns if column.words & TIME_WORDS and np.all(seconds[column] < durations - 0.1)]


def _reject_unread_times(
    table: LabelTable, roles: Roles, unknown: Sequence[Column], paths: Sequence[Path], context: ReaderContext
) -> None:
    """Raise if what would be read as a table of whole clips seems to have event times."""
    columns = [*unknown, *filter(None, [roles["start"]])]
    titled = [
        column
        for column in columns
        if column.words & TIME_WORDS and not column.words & NON_TIME_WORDS and re.search(r"\d", "".join(column.cells))
    ]
    boundaries = [column for column in titled if column.words & BOUNDARY_WORDS]
    if len(boundaries) + bool(roles["duration"]) < 2 and not table.has_columns("onset"):
        boundaries = []
    varying = [column for column in titled if len(set(zip(paths, column.cells, strict=True))) > len(set(paths))]
    if suspects := boundaries or varying or _find_times_within_clips(table, columns, paths, context):
        raise ColumnError(
            f"{table.path} may have times ({table.describe_columns(suspects)}), but has no known start and end."
            f" Give --column start=COLUMN --column end=COLUMN, which are one column for points. {TIMES_REMEDY}"
        )


def _reject_unread_scores(table: LabelTable, is_detector_output: bool) -> None:
    """Raise if a column may say that a row's label is absent. A detector's rows have all passed a threshold."""
    for column in table.find_columns(*PRESENCE_TITLES, *(() if is_detector_output else SCORE_TITLES)):
        scores = cells.parse_scores(table, column)
        if (scores < MIN_SCORE).any() and not (scores > 1).any():
            raise ColumnError(
                f"{table.path} has false values, or values under {MIN_SCORE}, in its column {column.title}. Give"
                f" --column score={column.title} to read those rows as absent, or --column score= to use every row."
            )


def _spans_whole_clips(times: Times, recordings: Sequence[Recording], context: ReaderContext) -> bool:
    """Return whether the times only say where each clip was cut from its source."""
    paths = {row: recording.path for row, recording in enumerate(recordings) if recording.path.is_file()}
    context.measure_durations(paths.values())
    errors = [times.ends[row] - times.starts[row] - context.durations[path] for row, path in paths.items()]
    return bool(np.all(np.abs(errors) < WHOLE_CLIP_TOLERANCE_SECONDS))


def _read_label_column(
    table: LabelTable, column: Column, layout: Layout, directory_names: Sequence[str]
) -> list[set[str]]:
    labels = cells.read_lists(table, column, directory_names) if layout.has_lists else cells.read_names(column)
    cells.check_placeholders(table, labels, directory_names, layout.allows_placeholders)
    cells.reject_truncated_label(table, column, labels)
    return labels


def _apply_scores(table: LabelTable, roles: Roles, layout: Layout, labels: list[set[str]]) -> list[set[str]]:
    """Drop the labels whose score, in the column that the user chose, is under `MIN_SCORE`."""
    if "score" not in roles:
        _reject_unread_scores(table, layout.is_detector_output)
    if not (column := roles.get("score")):
        return labels
    scores, has_no_label = cells.parse_scores(table, column), [not row_labels for row_labels in labels]
    table.require((scores >= 0) & (scores <= 1) | has_no_label, column, "a score from 0 to 1, or yes or no")
    return [row_labels if score >= MIN_SCORE else set() for row_labels, score in zip(labels, scores, strict=True)]


def read_event_labels(
    table: LabelTable, roles: Roles, layout: Layout, times: Times, unknown: Sequence[Column]
) -> list[set[str]]:
    """Return each row's labels. Events are of one class only if no column could name theirs."""
    has_times = ~np.isnan(times.starts)
    if column := roles["label"]:
        labels = _read_label_column(table, column, layout, [""] * table.row_count)
        has_label = np.array(list(map(bool, labels)))
        is_filled = list(map(bool, column.cells))
        table.require(is_filled | ~has_times, column, "a label", "Label the event, or delete its row.")
        table.require(has_times | ~has_label, times.start_column, "a time", "Give the times of its label.")
    elif not unknown:
        labels = [{UNNAMED_CLASS} if is_event else set() for is_event in has_times]
    elif all(map(cells.holds_flags, unknown)) and (one_hot := cells.read_one_hot(table, unknown)):
        labels = one_hot
        table.require(has_times | [not row_labels for row_labels in labels], times.start_column, "a time")
    else:
        error = _create_missing_role_error(table, ["label"], unknown)
        raise ColumnError(f"{error} If the events are all of one class, give --column label=")
    labels = _apply_scores(table, roles, layout, labels)
    is_point = (times.starts == times.ends) & list(map(bool, labels))
    if not layout.allows_points and is_point.any():
        remedy = "Correct it. For a recording with no events, leave the times and the label empty."
        raise table.create_error(int(is_point.argmax()), times.end_column, "gives an event of zero length", remedy)
    return labels


def _read_clip_labels(table: LabelTable, roles: Roles, layout: Layout, paths: Sequence[Path]) -> list[set[str]]:
    if column := roles["label"]:
        labels = _read_label_column(table, column, layout, [path.parent.name for path in paths])
        labelled_paths = {path for path, cell in zip(paths, column.cells, strict=True) if cell}
        if blank := [row for row, path in enumerate(paths) if path not in labelled_paths]:
            raise EarmarkError(
                f"{table.path} has no label for {format_names(paths[row].name for row in blank)}, on line"
                f" {format_names(table.line_numbers[row] for row in blank)}. Label them, as `background` if they hold"
                " no class, or delete those rows."
            )
    elif one_hot := cells.read_one_hot(table, unknown := find_unknown_columns(table, roles)):
        labels = one_hot
        logger.info(f"Labels are read from one column for each class: {format_names(sorted(set().union(*labels)))}.")
    else:
        raise _create_missing_role_error(table, ["label"], unknown)
    return _apply_scores(table, roles, layout, labels)


def _skip_missing_rows(table: LabelTable, recordings: Sequence[Recording]) -> set[int]:
    """Warn of the rows whose audio is missing, and return their indexes."""
    missing = {row: recording.name for row, recording in enumerate(recordings) if not recording.path.is_file()}
    if names := list(dict.fromkeys(missing.values())):
        examples = format_names(names, 4)
        logger.warning(f"{len(names)} of the clips in {table.path} are missing, and are skipped: {examples}.")
    return set(missing)


def _require_roles(table: LabelTable, roles: Roles, pairing: Pairing, context: ReaderContext) -> None:
    """Raise unless a table that has no file column lists the events of one recording."""
    unknown = find_unknown_columns(table, roles)
    if "file" not in roles:
        _reject_unread_file_names(table, unknown, context)
    if not (roles["start"] and (roles["end"] or roles["duration"])):
        is_about_one_recording = "file" in roles or pairing.recording or roles["start"]
        raise _create_missing_role_error(table, ["start", "end"] if is_about_one_recording else ["file"], unknown)


def read_table(table: LabelTable, layout: Layout, pairing: Pairing, context: ReaderContext) -> list[Segment]:
    chosen = layout.roles | context.column_choices.select(table)
    roles = chosen | find_time_columns(table, chosen)
    roles["label"] = find_label_column(table, roles)
    file_columns, unknown = find_file_columns(table, roles), find_unknown_columns(table, roles)
    if not file_columns:
        _require_roles(table, roles, pairing, context)
    if roles["label"] and table.has_header and roles["label"].key not in LABEL_TITLES[:2]:
        context.log_once(logging.INFO, f"Labels are read from the column {roles['label'].title}.")
    recordings = locate_rows(table, file_columns, pairing, context)
    paths = [recording.path for recording in recordings]
    skipped = _skip_missing_rows(table, recordings) if layout.allows_missing_audio else set()
    builder = SegmentBuilder(table, layout.group_title)

    if (start := roles["start"]) and (end := roles["end"] or roles["duration"]):
        may_be_dates = file_columns and not any(map(is_time, start.cells))
        times = parse_times(table, start, end, end is not roles["end"], TIMES_REMEDY if may_be_dates else CELL_REMEDY)
        if pairing.recording or not file_columns or not _spans_whole_clips(times, recordings, context):
            labels = read_event_labels(table, roles, layout, times, [] if "label" in chosen else unknown)
            rows = [row for row in list_event_rows(recordings, times) if row.row not in skipped]
            require_within_audio(table, times, rows, context)
            require_same_site(table, paths, context)
            return builder.build_recordings(rows, labels)
    elif chosen.get("start", True) is not None:
        _reject_unread_times(table, roles, unknown, paths, context)
    labels = _read_clip_labels(table, roles, layout, paths)
    return builder.build_clips([pair for pair in enumerate(recordings) if pair[0] not in skipped], labels)
