"""Reads the tables of DCASE's few-shot bioacoustics task, which have POS, NEG or UNK for each class."""

from earmark.data.annotations import Segment
from earmark.data.readers.cells import normalize_label
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.label_table import Column, LabelTable
from earmark.data.readers.pairing import Pairing, locate_rows
from earmark.data.readers.rows import SegmentBuilder, list_event_rows, parse_times, require_within_audio

FEW_SHOT_TITLES = ("Audiofilename", "Starttime", "Endtime")
CLASS_VALUES = ("POS", "NEG", "UNK")


def _find_class_columns(table: LabelTable) -> list[Column]:
    return [column for column in table.columns if any(cell.upper() in CLASS_VALUES for cell in set(column.cells))]


def is_few_shot_table(table: LabelTable) -> bool:
    return table.has_columns(*FEW_SHOT_TITLES) and bool(_find_class_columns(table))


def read_few_shot_table(table: LabelTable, pairing: Pairing, context: ReaderContext) -> list[Segment]:
    """Return a segment for each recording. UNK time is neither an event of that class nor background."""
    (file, start, end), columns = table.find_columns(*FEW_SHOT_TITLES)[:3], _find_class_columns(table)
    for column in columns:
        table.require([cell.upper() in CLASS_VALUES for cell in column.cells], column, "POS, NEG or UNK")
    table.require(list(map(bool, start.cells)), start, "a time")
    times = parse_times(table, start, end)
    rows = list_event_rows(locate_rows(table, [file], pairing, context), times)
    require_within_audio(table, times, rows, context)
    names = {column: normalize_label(column.title) for column in columns}
    positive, uncertain = (
        [{name for column, name in names.items() if column.cells[row].upper() == value} for row in range(len(rows))]
        for value in ("POS", "UNK")
    )
    return SegmentBuilder(table).build_recordings(rows, positive, uncertain)
