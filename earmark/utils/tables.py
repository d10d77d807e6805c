"""Reads CSV tables with any common encoding, separator and decimal mark, and writes them with formulas escaped."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import MEGABYTE, decode_text, read_bytes, write_file
from earmark.utils.text import escape_formula, shorten_line, unescape_formula

MAX_TABLE_BYTES = 256 * MEGABYTE
MAX_COLUMNS = 5000
MAX_CELLS = 50_000_000
MAX_HEADER_SEARCH_LINES = 50
SEPARATORS = ",;\t|"
FILE_EXTENSION_PATTERN = re.compile(r"\.[A-Za-z]\w{2,3}$")
TableLike = str | PathLike[str] | pd.DataFrame


class Header(NamedTuple):
    titles: list[str]
    separator: str
    line_number: int
    end_offset: int  # the index in the text at which the rows start


def normalize_title(name: str) -> str:
    """Return a column title case-folded, and without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold())


@dataclass(frozen=True)
class Table:
    """A parsed table. `cells` is indexed by line number and column index, and `keys` are the normalised titles."""

    source: str
    header: list[str]
    keys: list[str]
    cells: pd.DataFrame
    ends_with_newline: bool = True

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: str) -> Table:
        """Return a table of `frame`, whose index becomes a column if it is named."""
        frame = frame.reset_index(drop=frame.index.name in (None, *frame.columns))
        header = [str(name) for name in frame.columns]
        return cls(source, header, list(map(normalize_title, header)), frame.set_axis(range(len(header)), axis=1))

    def has_column(self, column: str) -> bool:
        return normalize_title(column) in self.keys

    def find_columns(self, columns: Sequence[str]) -> list[int]:
        """Return the index of each of `columns`, which must appear exactly once."""
        keys = [normalize_title(column) for column in columns]
        if missing := [column for column, key in zip(columns, keys, strict=True) if key not in self.keys]:
            raise EarmarkError(f"{self.source} has no column for {format_names(missing, 40)}. Add each missing column.")
        if duplicates := [column for column, key in zip(columns, keys, strict=True) if self.keys.count(key) > 1]:
            raise EarmarkError(f"{self.source} has more than one column for {format_names(duplicates)}. Keep one.")
        return [self.keys.index(key) for key in keys]

    def get_text_at(self, column_index: int) -> list[str]:
        """Return a column's cells as stripped, unescaped strings."""
        codes, unique_values = pd.factorize(self.cells[column_index])
        texts = [unescape_formula(str(value).rstrip("\0").strip()) for value in unique_values.tolist()]
        return list(np.array([*texts, ""], object)[codes])  # an empty cell's code is -1

    def get_text(self, column: str, allow_empty: bool = False) -> list[str]:
        values = self.get_text_at(self.find_columns([column])[0])
        if not allow_empty and "" in values:
            raise self.create_cell_error(values.index(""), column, "is empty")
        return values

    def parse_floats(self, columns: Sequence[str]) -> NDArray[np.float64]:
        """Return [rows, columns], with NaN for a non-numeric cell. Decimal commas are accepted."""
        cells = self.cells[self.find_columns(columns)]
        try:
            return cells.to_numpy(np.float64)
        except ValueError, TypeError:
            normalized = cells.astype(str).apply(lambda column: column.str.strip().str.replace(",", "."))
            return np.asarray(normalized.apply(pd.to_numeric, errors="coerce"), np.float64)

    def parse_finite_floats(self, columns: Sequence[str], allow_empty: bool = False) -> NDArray[np.float64]:
        """Return [rows, columns], all finite except that an empty cell, if it is allowed, is NaN."""
        values = self.parse_floats(columns)
        is_invalid = ~np.isfinite(values)
        if allow_empty:
            is_invalid &= self.cells[self.find_columns(columns)].notna().to_numpy()
        if is_invalid.any():
            row_index, column_index = np.argwhere(is_invalid)[0]
            value = self.cells.iat[row_index, self.find_columns(columns)[column_index]]
            problem = "is empty" if pd.isna(value) else f"is '{value!s}', not a number"
            raise self.create_cell_error(row_index, columns[column_index], problem)
        return values

    def create_cell_error(self, row_index: int, column: str, problem: str) -> EarmarkError:
        """Return an error that names a cell's column and line, and any file name in its row."""
        may_be_truncated = row_index == len(self.cells) - 1 and problem == "is empty" and not self.ends_with_newline
        remedy = "Fill it in, or replace the file if it is truncated." if may_be_truncated else "Correct that cell."
        texts = (cell for cell in self.cells.iloc[row_index] if isinstance(cell, str))
        location = f"line {self.cells.index[row_index]}"
        if filename := next(filter(FILE_EXTENSION_PATTERN.search, texts), None):
            location += f" ({filename})"
        return EarmarkError(f"{self.source}, {location}: {column} {problem}. {remedy}")

    def require_cells(self, is_valid: NDArray[np.bool_], columns: Sequence[str], expected: str) -> None:
        """Raise an error for the first cell of `columns` where `is_valid` [rows, columns] is false."""
        if not is_valid.all():
            row_index, column_index = np.argwhere(~is_valid.reshape(len(is_valid), -1))[0]
            value = self.cells.iat[row_index, self.find_columns(columns)[column_index]]
            raise self.create_cell_error(row_index, columns[column_index], f"is {value!s}, not {expected}")


def _check_cell_count(content: bytes, source: object) -> None:
    """Reject an oversized table from its separators alone, before the cost of decoding and parsing it."""
    line_count = max(content.count(b"\n"), content.count(b"\r"))
    if line_count + max(map(content.count, SEPARATORS.encode())) > MAX_CELLS:
        raise _create_size_error(source)


def check_shape(row_count: int, column_count: int, source: object) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise _create_size_error(source)


def _create_size_error(source: object) -> EarmarkError:
    return EarmarkError(f"{source} is over the limit of {MAX_COLUMNS} columns or {MAX_CELLS} cells.")


def decode_table(content: bytes, source: object) -> str:
    """Return a table's text, with line feeds as its line ends."""
    _check_cell_count(content, source)
    text = decode_text(content, source)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the first line that has two or more titles, and that `is_header` accepts with some separator."""
    for line_index, line in enumerate(islice(re.finditer(".*\n?", text), MAX_HEADER_SEARCH_LINES)):
        for separator in SEPARATORS:
            with suppress(csv.Error):  # a cell over the field size limit
                cells = next(csv.reader([line[0]], delimiter=separator, skipinitialspace=True), [])
                titles = [cell.strip() for cell in cells]
                if sum(map(bool, titles)) > 1 and is_header(titles):
                    return Header(titles, separator, line_index + 1, line.end())
    return None


def _reject_unclosed_quotes(cells: pd.DataFrame, separator: str, source: object) -> None:
    """Reject a cell that contains whole rows: an unpaired quotation mark, such as a ditto mark, opens one."""
    for line_number, *row in cells.select_dtypes(exclude=["number", "bool"]).itertuples():
        for cell in (cell for cell in row if isinstance(cell, str) and "\n" in cell):
            fields = re.split(f"[\n{separator}]", cell)
            resembles_rows = not fields[0].strip() or any(map(FILE_EXTENSION_PATTERN.search, fields))
            if resembles_rows and cell.count(separator) >= cells.shape[1] - 1:
                raise EarmarkError(
                    f"{source}, line {line_number}: a quotation mark is not closed, so the following rows are read as"
                    " one cell. Replace any ditto marks with their values."
                )


def parse_rows(text: str, header: Header, source: object, text_keys: Collection[str] | None = None) -> Table:
    """Parse the rows below `header`. Columns in `text_keys`, by default all, are never converted to numbers."""
    line_count, keys = text.count("\n") + (not text.endswith("\n")), list(map(normalize_title, header.titles))
    check_shape(line_count, len(keys), source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop a row's surplus cells
            cells = pd.read_csv(
                io.BytesIO(text[header.end_offset :].encode()),
                sep=header.separator,
                names=range(len(keys)),
                index_col=False,
                dtype={index: object for index, key in enumerate(keys) if text_keys is None or key in text_keys},
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = re.sub(r"line (\d+)", lambda match: f"row {match[1]} under the header", str(error).strip())
        cause = "they have more cells, as with R's row names" if "Length of header" in cause else cause
        raise EarmarkError(
            f"{source} has rows that do not match its header ({cause})."
            " Quote any cell that contains the separator, and replace any ditto marks with their values."
        ) from None
    cells.index += header.line_number + 1
    if '"' in text and len(cells) + header.line_number < line_count:
        _reject_unclosed_quotes(cells, header.separator, source)
    if cells[0].hasnans:
        cells = cells.dropna(how="all")
    return Table(str(source), header.titles, keys, cells, text.endswith("\n"))


def parse_table(
    content: bytes, source: object, key_columns: Collection[str], text_columns: Collection[str] = ()
) -> Table:
    """Parse a table whose header has one of `key_columns`. Those and `text_columns` are never converted to numbers."""
    text, required_keys = decode_table(content, source), set(map(normalize_title, key_columns))
    header = find_header(text, lambda titles: not required_keys.isdisjoint(map(normalize_title, titles)))
    if header is None:
        first_line = shorten_line(text.lstrip()[:200].partition("\n")[0])
        raise EarmarkError(
            f"{source} has no header with a column named {' or '.join(key_columns)}."
            f" Its first line is '{first_line}'. Check that it is the right file, and name that column."
        )
    table = parse_rows(text, header, source, required_keys | set(map(normalize_title, text_columns)))
    if table.cells.empty:
        raise EarmarkError(f"{source} has a header and no rows. Check that it is the right file.")
    return table


def read_table(path: Path, key_columns: Collection[str], text_columns: Collection[str] = ()) -> Table:
    return parse_table(read_bytes(path, MAX_TABLE_BYTES), path, key_columns, text_columns)


def format_table(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV with spreadsheet formulas escaped. `Table.get_text` reverses the escaping."""
    escaped = frame.rename(columns=escape_formula)
    for column in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[column] = escaped[column].map(escape_formula, na_action="ignore")
    return escaped.to_csv(index=False, lineterminator="\n")


def write_table(path: Path, frame: pd.DataFrame) -> None:
    write_file(path, format_table(frame))
