"""Reads Raven selection tables. In a sequence of files, Raven's times count from the start of the first."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from earmark.data.annotations import Segment
from earmark.data.readers.columns import (
    FALLBACK_LABEL_TITLES,
    LABEL_TITLES,
    Roles,
    find_file_columns,
    find_label_column,
    find_unknown_columns,
)
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.label_table import Column, LabelTable
from earmark.data.readers.pairing import Pairing, Recording, locate_rows, match_by_name, require_same_site
from earmark.data.readers.rows import (
    EventRow,
    SegmentBuilder,
    Times,
    list_event_rows,
    parse_times,
    require_within_audio,
)
from earmark.data.readers.tables import Layout, read_event_labels
from earmark.utils.errors import EarmarkError

START_TITLE, END_TITLE, OFFSET_TITLE = "Begin Time (s)", "End Time (s)", "File Offset (s)"
EXPORTED_TITLES = [  # as a survey writes them
    *("Selection", "View", "Channel", START_TITLE, END_TITLE),
    *("Low Freq (Hz)", "High Freq (Hz)", "Annotation", "Score"),
]
BUILT_IN_TITLE = re.compile(r"(?i)selection|view|channel|(begin|end) .*|.*\(.*\)")  # a measurement has its unit
TOLERANCE_SECONDS = 0.05


def is_raven_table(table: LabelTable) -> bool:
    return table.has_columns(START_TITLE, END_TITLE)


def _find_label_column(table: LabelTable, roles: Roles) -> Column | None:
    if table.has_columns("Common Name", "Species Code", "Confidence"):  # BirdNET
        return roles.get("label", table.find_column("Common Name"))
    fallback_titles = [*FALLBACK_LABEL_TITLES, "annotations", "species_code"]
    titles = [title for title in LABEL_TITLES if title != "tags"]  # Raven has its own Tags, for free comments
    return find_label_column(table, roles, titles, fallback_titles) or find_label_column(table, roles, ["tags"], [])


def _could_be_sequence(rows: list[EventRow], context: ReaderContext) -> bool:
    """Return whether each file's selections start after the combined duration of the files before it."""
    first_starts: dict[Path, float] = {}
    for row in sorted(rows, key=lambda row: row.start):
        first_starts.setdefault(row.recording.path, row.start)
    earliest_starts = np.cumsum([0, *(context.durations[path] for path in first_starts)])[:-1]
    return len(first_starts) > 1 and all(list(first_starts.values()) > earliest_starts - TOLERANCE_SECONDS)


def _require_file_times(table: LabelTable, rows: list[EventRow], context: ReaderContext) -> None:
    """Raise if the times may count from another file. Raven names a table after the first file of its sequence."""
    stems = {row.recording.path.stem for row in rows}
    first_files = match_by_name(table.path, context.get_flat_index(rows[0].recording.path.parent))
    names_other_file = first_files and stems.isdisjoint(path.stem for path in first_files)
    starts_past_end = any(row.start >= context.durations[row.recording.path] for row in rows)
    if names_other_file or starts_past_end or _could_be_sequence(rows, context):
        raise EarmarkError(
            f"{table.path} has times that may count from the start of a sequence of files, and no column"
            f" {OFFSET_TITLE}. Add the measurement File Offset in Raven, and save the table again. If the times count"
            f' from the start of each file, give --column "start={START_TITLE}".'
        )


def _split_across_files(
    table: LabelTable, rows: list[EventRow], times: Times, context: ReaderContext
) -> Iterator[EventRow]:
    """Yield the rows, with a selection that runs into the next file divided between the two."""
    end_columns = [column for column in table.find_columns("End Path", "End File") if all(column.cells)]
    begin_columns = table.find_columns("Begin Path", "Begin File")
    origins = {row.recording: times.starts[row.row] - row.start for row in rows}  # each file's start in the sequence
    end_recordings: list[Recording] = []
    if end_columns and not any(begin.cells == end.cells for begin in begin_columns for end in end_columns):
        end_recordings = locate_rows(table, end_columns, Pairing(Recording("", table.path)), context)
        context.measure_durations(recording.path for recording in end_recordings)
    for row in rows:
        duration = context.durations[row.recording.path]
        following = None
        if row.start < duration < row.end - TOLERANCE_SECONDS:
            boundary = origins[row.recording] + duration
            adjacent = (file for file, origin in origins.items() if abs(origin - boundary) < TOLERANCE_SECONDS)
            following = next(adjacent, end_recordings[row.row] if end_recordings else None)
            if following in origins and origins[following] > boundary + TOLERANCE_SECONDS:
                raise table.create_error(row.row, times.end_column, "spans more than two files", "Split the selection.")
        if following and following.path != row.recording.path:
            yield row._replace(end=duration)
            yield EventRow(row.row, following, 0, round(row.end - duration, 3))
        else:
            yield row


def read_raven_table(table: LabelTable, pairing: Pairing, context: ReaderContext) -> list[Segment]:
    roles = context.column_choices.select(table)
    has_chosen_label = "label" in roles
    roles["label"] = _find_label_column(table, roles)
    start = roles.get("start") or table.find_columns(START_TITLE)[0]
    end = roles.get("end") or table.find_columns(END_TITLE)[0]
    file_columns = find_file_columns(table, roles)
    if "file" not in roles:
        file_columns = table.find_columns("Begin Path", "Begin File") + file_columns
    times = parse_times(table, start, end)
    is_exported = [column.title for column in table.columns] == EXPORTED_TITLES
    layout = Layout(has_lists=False, allows_placeholders=is_exported, is_detector_output=True)
    unknown = [column for column in find_unknown_columns(table, roles) if not BUILT_IN_TITLE.fullmatch(column.title)]
    labels = read_event_labels(table, roles, layout, times, [] if has_chosen_label else unknown)
    if roles["label"]:
        context.log_once(logging.INFO, f"Labels are read from the column {roles['label'].title}.")

    rows = list_event_rows(locate_rows(table, file_columns, pairing, context), times)
    context.measure_durations(row.recording.path for row in rows)
    if offset := table.find_column(OFFSET_TITLE):
        offsets = table.parse_seconds(offset)
        table.require(~np.isnan(offsets) | np.isnan(times.starts), offset, "a time")
        if not file_columns and "file" not in roles:
            remedy = "The table is of a sequence of files. Add the measurement Begin File in Raven, and save it again."
            table.require(~(np.abs(times.starts - offsets) > TOLERANCE_SECONDS), offset, f"the {START_TITLE}", remedy)
        ends = offsets + table.parse_seconds(end) - table.parse_seconds(start)
        rows = list_event_rows([row.recording for row in rows], Times(offsets.round(3), ends.round(3), offset, end))
    elif file_columns and not roles.get("start"):
        _require_file_times(table, rows, context)
    rows = list(_split_across_files(table, rows, times, context))
    require_within_audio(table, times, rows, context)
    require_same_site(table, [row.recording.path for row in rows], context)
    return SegmentBuilder(table).build_recordings(rows, labels)
