"""Validates the rows of any label table against their audio, and groups them into one segment for each file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.audio.segments import Excerpt
from earmark.data import TEST, TRAIN, VALIDATE
from earmark.data.annotations import Event, Segment, sort_tags
from earmark.data.readers.columns import SOURCE_TITLES
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.label_table import CELL_REMEDY, Column, LabelTable
from earmark.data.readers.pairing import Recording
from earmark.utils.errors import EarmarkError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validate", "validation", "valid", "val", "dev"), VALIDATE),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
MAX_OVERRUN_SECONDS = 3  # a detector's last window, or a clip's nominal length, may pass the end of the audio


class Times(NamedTuple):
    """Each row's interval in seconds, which is NaN where a row only lists a recording."""

    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    start_column: Column
    end_column: Column  # or the duration


class EventRow(NamedTuple):
    row: int
    recording: Recording
    start: float
    end: float


def parse_times(
    table: LabelTable, start: Column, end: Column, is_duration: bool = False, remedy: str = CELL_REMEDY
) -> Times:
    starts, ends = table.parse_seconds(start, remedy), table.parse_seconds(end, remedy)
    table.require(~np.isnan(starts) | np.isnan(ends), start, "a time")
    table.require(~np.isnan(ends) | np.isnan(starts), end, "a time")
    ends = starts + ends if is_duration else ends
    order_remedy = "Correct it, or give --column duration if it is one."
    table.require(~(ends < starts), end, "a time after the start", order_remedy)
    return Times(starts.round(3), ends.round(3), start, end)


def list_event_rows(recordings: Sequence[Recording], times: Times) -> list[EventRow]:
    return list(map(EventRow, range(len(recordings)), recordings, times.starts, times.ends, strict=True))


def require_within_audio(table: LabelTable, times: Times, rows: Sequence[EventRow], context: ReaderContext) -> None:
    context.measure_durations(row.recording.path for row in rows)
    for row, recording, start, end in rows:
        duration = context.durations[recording.path]
        if start >= duration or end > duration + MAX_OVERRUN_SECONDS:
            column, seconds = (times.start_column, start) if start >= duration else (times.end_column, end)
            raise table.create_error(
                row,
                column,
                f"gives {seconds:g} s, but {recording.path} lasts {duration:.1f} s",
                "Check that time, that the labels are of this recording, and that they count seconds from its start.",
            )


def _read_splits(table: LabelTable) -> list[str]:
    fold, split = table.find_column("fold"), table.find_column("split")
    if fold and split:
        raise EarmarkError(f"{table.path} has both a fold and a split column. Keep one.")
    if fold:
        numbers = table.parse_numbers(fold)
        table.require(np.isfinite(numbers) & (numbers >= 0) & (numbers == numbers.round()), fold, "a fold's number")
        return [str(int(number)) for number in numbers]
    splits = [SPLIT_NAMES.get(cell.lower(), "") for cell in table.get_cells("split")]
    if split:
        table.require(list(map(bool, splits)), split, "train, validate or test")
    return splits


def _read_source_ids(table: LabelTable) -> list[str]:
    """Return the recording from which each file was cut. A constant `source` names a collection instead."""
    for column in table.find_columns(*SOURCE_TITLES):
        if column.key != "source" or len(set(column.cells)) > 1:
            return column.cells
    return [""] * table.row_count


@dataclass
class _FileLabels:
    segment: Segment
    identity: tuple[str, str]  # its site and recording columns
    tags: set[str] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)
    uncertain_events: list[Event] = field(default_factory=list)


class SegmentBuilder:
    """Collects the rows of `table` by file. `group_title` is the column of the clips that must share a split."""

    def __init__(self, table: LabelTable, group_title: str = "group") -> None:
        self._path, self._source_ids = table.path, _read_source_ids(table)
        self._splits, self._groups = _read_splits(table), table.get_cells(group_title)
        self._identities = list(zip(table.get_cells("site"), table.get_cells("recording"), strict=True))
        self._files: dict[Path, _FileLabels] = {}

    def _get_file(self, row: int, recording: Recording) -> _FileLabels:
        split, group = self._splits[row], self._groups[row]
        if recording.path not in self._files:
            audio, source_id = Excerpt(recording.path), self._source_ids[row]
            segment = Segment(recording.name, audio, split=split, group=group, source_id=source_id)
            self._files[recording.path] = _FileLabels(segment, self._identities[row])
        file = self._files[recording.path]
        if (file.segment.split, file.segment.group) != (split, group):
            raise EarmarkError(f"{self._path} puts {recording.name} in two folds, splits or groups. Keep it in one.")
        pairs = zip(file.identity, self._identities[row], strict=True)
        if any(first and second and first != second for first, second in pairs):
            raise EarmarkError(
                f"{self._path} has rows of several sites or recordings for the one file {recording.path}."
                " Give each row the path of its own audio, or delete those whose audio is gone."
            )
        return file

    def build_clips(self, rows: Sequence[tuple[int, Recording]], labels: Sequence[set[str]]) -> list[Segment]:
        for row, recording in rows:
            self._get_file(row, recording).tags |= labels[row]
        return [replace(file.segment, tags=sort_tags(file.tags)) for file in self._files.values()]

    def build_recordings(
        self, rows: Sequence[EventRow], labels: Sequence[set[str]], uncertain_labels: Sequence[set[str]] = ()
    ) -> list[Segment]:
        for row, recording, start, end in rows:
            file = self._get_file(row, recording)
            file.events += [Event(start, end, tag) for tag in labels[row]]
            if uncertain_labels:
                file.uncertain_events += [Event(start, end, tag) for tag in uncertain_labels[row]]
        return [
            replace(file.segment, events=tuple(file.events), uncertain_events=tuple(file.uncertain_events))
            for file in self._files.values()
        ]
