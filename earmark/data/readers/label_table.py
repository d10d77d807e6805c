"""A label file or data frame as columns of text. No meaning is assigned here."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from earmark.audio.discovery import AUDIO_SUFFIXES
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import read_bytes
from earmark.utils.tables import (
    MAX_TABLE_BYTES,
    Table,
    check_shape,
    decode_table,
    find_header,
    normalize_title,
    parse_rows,
)
from earmark.utils.text import shorten_line, unescape_formula

DATA_FRAME_PATH = Path("data-frame")  # its name in messages; its files are located from the working directory
TIME_PATTERN = re.compile(r"(?:(?:(\d{1,6}):)?(\d{1,6}):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?|[.,]\d+) ?s?")
CSV_REMEDY = "Export a format such as XLSX, JSON or TextGrid as CSV."
CELL_REMEDY = "Correct that cell."
MILLISECOND_KEY = re.compile(r".*(?<!ss)(ms|msec|millis|milliseconds)")  # but not ELAN's ss.msec
UNSUPPORTED_UNITS = {"frame", "frames", "sample", "samples", "index", "min", "mins", "minutes", "hour", "hours"}
_SPACE_SEPARATED_EVENT = re.compile(r" *(?:\S+\.\w{3,4} +)?[\d:.,]*\d +[\d:.,]*\d(?: |$)")
_DATA_LINE = re.compile(r"""(?m)^(?![" ]*(?:[\\#]|sep=))(?=.*[^ \t,;\0\x1a\n]).*""")  # not a comment, and not blank


class NotATableError(EarmarkError):
    """The file has neither a header nor rows of times or file names, as with field notes."""


def is_time(cell: str) -> bool:
    return bool(TIME_PATTERN.fullmatch(cell))


def is_audio_name(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in AUDIO_SUFFIXES


@dataclass(frozen=True, eq=False)
class Column:
    title: str
    cells: list[str]

    @cached_property
    def key(self) -> str:
        return normalize_title(self.title)

    @property
    def words(self) -> set[str]:
        return set(re.findall(r"[a-z]+\d?", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.title).lower()))


@dataclass(frozen=True)
class LabelTable:
    """A label file as columns of text. Without a header, the titles are `column 1` and so on."""

    path: Path
    columns: list[Column]
    line_numbers: list[int]
    has_header: bool = True
    ends_with_newline: bool = True

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def find_columns(self, *titles: str) -> list[Column]:
        """Return the columns with these titles, in the order of `titles`."""
        return [column for key in map(normalize_title, titles) for column in self.columns if column.key == key]

    def has_columns(self, *titles: str) -> bool:
        return all(map(self.find_columns, titles))

    def find_column(self, title: str) -> Column | None:
        if len(columns := self.find_columns(title)) > 1:
            raise EarmarkError(f"{self.path} has more than one column named {title}. Keep one.")
        return columns[0] if columns else None

    def get_cells(self, title: str) -> list[str]:
        """Return a column's cells, which are all empty if there is no such column."""
        column = self.find_column(title)
        return column.cells if column else [""] * self.row_count

    def describe_columns(self, columns: Sequence[Column]) -> str:
        """Return the columns' titles for a message, with an example cell for any that has no title."""
        descriptions = []
        for column in columns:
            example, position = next(filter(None, column.cells), ""), self.columns.index(column) + 1
            has_title = self.has_header and column.title
            descriptions.append(shorten_line(column.title if has_title else f"column {position} ('{example}')", 50))
        return format_names(descriptions, 30)

    def create_error(self, row: int, column: Column, problem: str, remedy: str = CELL_REMEDY) -> EarmarkError:
        if row == self.row_count - 1 and not column.cells[row] and not self.ends_with_newline:
            remedy = "Fill it in, or get a complete copy if the file was truncated."
        return EarmarkError(f"{self.path}, line {self.line_numbers[row]}: {column.title} {problem}. {remedy}")

    def require(self, is_valid: ArrayLike, column: Column, expected: str, remedy: str = CELL_REMEDY) -> None:
        """Raise for the first cell of `column` that is not valid."""
        if not np.all(is_valid):
            cell = column.cells[row := int(np.argmin(is_valid))]
            problem = f"is {shorten_line(cell)}, not {expected}" if cell else "is empty"
            raise self.create_error(row, column, problem, remedy)

    def parse_numbers(self, column: Column) -> NDArray[np.float64]:
        """Return the cells as numbers, with NaN for each that is not one."""
        cells = [cell.replace(",", ".") for cell in column.cells]
        return np.asarray(pd.to_numeric(cells, errors="coerce"), np.float64)

    def parse_seconds(self, column: Column, remedy: str = CELL_REMEDY) -> NDArray[np.float64]:
        """Parse 83.5, 83,5, 1:23.5 or 0:01:23.5, or milliseconds if the title says so. An empty cell gives NaN."""
        if (units := column.words & UNSUPPORTED_UNITS) and column.key not in ("tmin", "xmin"):
            remedy = "Give the times in seconds."
            raise EarmarkError(f"{self.path} counts {column.title} in {format_names(units)}. {remedy}")
        matches = [TIME_PATTERN.fullmatch(cell) for cell in column.cells]
        is_valid = [bool(match) or not cell for match, cell in zip(matches, column.cells, strict=True)]
        self.require(is_valid, column, "a time from the start of the recording", remedy)
        fields = [field for match in matches for field in (match.groups("0") if match else ["nan"] * 3)]
        hours, minutes, seconds = np.array([float(field.replace(",", ".")) for field in fields]).reshape(-1, 3).T
        seconds = 3600 * hours + 60 * minutes + seconds
        is_milliseconds = MILLISECOND_KEY.fullmatch(column.key) or column.key.startswith("ms")
        return np.asarray(seconds / 1000 if is_milliseconds and ":" not in "".join(column.cells) else seconds)


def _convert_table(table: Table, path: Path) -> LabelTable:
    columns = [Column(title, table.get_text_at(index)) for index, title in enumerate(table.header)]
    return LabelTable(path, columns, table.cells.index.tolist(), True, table.ends_with_newline)


def convert_data_frame(frame: pd.DataFrame) -> LabelTable:
    """Return the table that the frame's CSV file would give. A named index is a column, and a cell may be a list."""

    def format_cell(cell: object) -> object:
        is_list = isinstance(cell, list | tuple | set | frozenset | np.ndarray)
        return json.dumps(sorted(map(str, cell))) if is_list else cell  # type: ignore[call-overload]

    table = Table.from_frame(frame, str(DATA_FRAME_PATH))
    cells = table.cells.map(format_cell).dropna(how="all")
    return _convert_table(replace(table, cells=cells.set_axis(cells.index + 2)), DATA_FRAME_PATH)


def _find_separator(line: str) -> str:
    if "\t" in line:
        return "\t"
    if _SPACE_SEPARATED_EVENT.match(line):
        return " "
    return next((separator for separator in ";|" if re.search(rf'(?:\d|\.\w{{3,4}})"? *\{separator}', line)), ",")


def _split_at_spaces(line: str) -> list[str]:
    """Split off the times and any decimal numbers. The remaining words are one label."""
    match = _SPACE_SEPARATED_EVENT.match(line)
    if not match:
        return line.split()
    cells, words = match[0].split(), line[match.end() :].split()
    has_measurements = sum(word.isdecimal() for word in words) > 1  # whereas `bird 2` is a name
    number_pattern = re.compile(r"\d*[.,]?\d+" if has_measurements else r"\d*[.,]\d+")
    for is_number, group in groupby(words, lambda word: bool(number_pattern.fullmatch(word))):
        run = list(group)
        cells += run if is_number else [" ".join(run)]
    return cells


def _split_line(line: str, separator: str) -> list[str]:
    if separator == " " or (separator not in line and _SPACE_SEPARATED_EVENT.match(line)):
        return _split_at_spaces(line)
    cells = line.split(separator)
    if '"' in line:
        with suppress(csv.Error):  # then the quotation marks are part of the text
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    return [unescape_formula(cell.strip(" \t\0\x1a\xa0")) for cell in cells]


def _parse_headerless(text: str, separator: str, path: Path) -> LabelTable:
    """Skip comments and Audacity's lines of frequencies, and pad short rows with empty cells."""
    rows, line_numbers, line_number, offset, column_count = [], [], 1, 0, 0
    line_count = text.count("\n") + 1
    for match in _DATA_LINE.finditer(text):
        line_number, offset = line_number + text.count("\n", offset, match.start()), match.start()
        cells = _split_line(match[0], separator)
        if len(cells) > column_count:
            check_shape(line_count, column_count := len(cells), path)
        rows.append(cells)
        line_numbers.append(line_number)
    transposed = zip_longest(*rows, fillvalue="")
    columns = [Column(f"column {position}", list(cells)) for position, cells in enumerate(transposed, 1)]
    while len(columns) > 1 and not any(columns[-1].cells):
        columns.pop()
    return LabelTable(path, columns, line_numbers, False, text.endswith("\n"))


def _has_data(cells: list[str]) -> bool:
    return any(map(is_audio_name, cells)) or (len(cells) > 1 and any(map(is_time, cells)))


def load_table(path: Path, is_header: Callable[[list[str]], bool], has_positions: bool = False) -> LabelTable:
    """Read a label file. `has_positions` says that the user numbered its columns, so that any text is a table."""
    text = decode_table(read_bytes(path, MAX_TABLE_BYTES), path)
    first_lines = [match[0] for match in islice(_DATA_LINE.finditer(text), 2)]
    if not first_lines:
        return LabelTable(path, [], [])
    if "\0" in text.rstrip("\0\x1a\n"):
        line_number = text.count("\n", 0, text.index("\0")) + 1
        cause = f"line {line_number} has a null character"
        raise EarmarkError(f"{path} is damaged, or is not plain text: {cause}. {CSV_REMEDY}")
    if not (header := find_header(text, is_header)):
        separator = _find_separator(next((line for line in first_lines if "\t" in line), first_lines[-1]))
        rows = [_split_line(line, separator) for line in first_lines]
        if _has_data(rows[0]) or (has_positions and not _has_data(rows[-1])):
            return _parse_headerless(text, separator, path)
        if _has_data(rows[-1]):
            header = find_header(text, lambda titles: titles == rows[0])
            if not header:
                raise EarmarkError(
                    f"{path} starts with '{shorten_line(first_lines[0])}', which is neither a header for the rows"
                    " below it nor such a row. Correct or delete that line."
                )
    if not header:
        raise NotATableError(
            f"{path} has no column with a known title, and no rows of times or audio files. Its first line is"
            f" '{shorten_line(first_lines[0])}'. If it is a table, give --column file=COLUMN --column label=COLUMN."
            f" {CSV_REMEDY}"
        )
    return _convert_table(parse_rows(text, header, path), path)
