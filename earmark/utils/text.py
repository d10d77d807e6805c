"""Escapes user-supplied names for terminals, and for CSV files, where a spreadsheet would evaluate a formula."""

import csv
import io
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import IO

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(text: str) -> str:
    """Return `text` with an apostrophe in front if a spreadsheet would evaluate it."""
    return f"'{text}" if text.lstrip("'").startswith(_FORMULA_PREFIXES) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell[0:1] == "'" and cell.lstrip("'").startswith(_FORMULA_PREFIXES) else cell


def write_csv_rows(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    escape = lru_cache(escape_formula)  # a long table repeats its tags, sites and files
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows([escape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def format_csv_line(cells: Iterable[object]) -> str:
    write_csv_rows(line := io.StringIO(), [cells])
    return line.getvalue().removesuffix("\n")


def escape_surrogates(name: object) -> str:
    """Return a file name as valid Unicode, with backslash escapes for undecodable bytes."""
    return str(name).encode(errors="backslashreplace").decode()


def to_single_line(text: str) -> str:
    """Return `text` with spaces for its control characters, which would break a table or control a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def shorten_line(text: str, max_length: int = 80) -> str:
    """Return the start of `text` as one line, for a message."""
    return to_single_line(text[:max_length]) + "..." * (len(text) > max_length)


def quote_label(tag: str) -> str:
    """Return `tag` as a tab-separated cell. It is escaped only if a reader would remove its quotation marks."""
    tag = to_single_line(tag if unescape_formula(tag) == tag else escape_formula(tag))
    return '"' + tag.replace('"', '""') + '"' if tag.startswith('"') else tag
