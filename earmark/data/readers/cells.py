"""Parses label cells: a class name, a list of names, or one flag for each class."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from earmark.data.readers.label_table import Column, LabelTable
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger

# What spreadsheets, R, pandas and databases write for a missing value, and ditto marks.
PLACEHOLDER = re.compile(
    r"""#(N/?[AVD]|[A-Z/0]+[!?])|[Nn]/[Aa]|NA|<NA>|NaN|nan|NULL|null|[-?]|["“”„〃]+|''|(?i:ditto)"""
)
QUOTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
JSON_OBJECT = re.compile(r"""\[? *\{ *(["']).*?\1 *:""")
TRUE_FLAGS, FALSE_FLAGS = {"1", "1,0", "true", "yes", "x"}, {"0", "0,0", "false", "no"}
NON_CLASS_KEYS = ("", "verified", "manuallyverified", "checked", "channels", "identifier")


def normalize_label(label: str) -> str:
    """Collapse white space, and write an integer such as 1.0 as 1."""
    visible = " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", label)).split())
    if re.fullmatch(r"-?\d+\.0+|-?\d(\.\d+)?[eE]\+\d\d", visible) and float(visible).is_integer():
        return str(int(Decimal(visible)))
    return visible


def choose_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Return one spelling for each case-folded label, because letter case does not distinguish classes."""
    return {label.casefold(): label for label in sorted(set(labels))}


def _parse_list_literal(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Python or NumPy prints it, or None for other text."""
    if not re.fullmatch(r"""\[[^][]*]|[({]["'].*[)}]""", cell, re.DOTALL):
        return None
    with suppress(ValueError):
        return [str(item) for item in json.loads(cell)]
    with suppress(SyntaxError, ValueError):
        if quoted := QUOTED_ITEM.findall(cell):
            return [ast.literal_eval(item) for item in quoted]
    return cell[1:-1].split(None if re.fullmatch(r"\[[\d. ]+]", cell) else ",")


def _find_compound_prefixes(cells: set[str]) -> set[str]:
    """Return the first items of pairs that always occur together, with a space, as in `Chicken, rooster`."""
    item_counts, pair_counts = Counter[str](), Counter[tuple[str, str]]()
    for cell in cells:
        items = cell.casefold().split(",")
        item_counts.update(item.strip() for item in items)
        pair_counts.update((first.strip(), second.strip()) for first, second in pairwise(items) if second[:1] == " ")
    return {
        first
        for (first, second), count in pair_counts.items()
        if first and item_counts[first] == item_counts[second] == count
    }


def split_cells(cells: Sequence[str], directory_names: Sequence[str]) -> list[set[str]]:
    """Return each cell's labels. A cell that equals the name of its clip's directory is one label."""
    if all(re.fullmatch(r"-?\d+(,0+)?|", cell) for cell in cells):  # numbers with decimal commas
        cells = [cell.replace(",", ".") for cell in cells]
    pairs = set(zip(cells, directory_names, strict=True))
    single = {cell for cell, name in pairs if normalize_label(cell) == normalize_label(name)}
    literals = {cell: [cell] if cell in single else _parse_list_literal(cell) for cell in set(cells)}
    plain = {cell for cell, items in literals.items() if items is None}
    has_separators, prefixes = any(re.search("[;|]", cell) for cell in plain), _find_compound_prefixes(plain)

    def split_cell(cell: str) -> list[str]:
        if (items := literals[cell]) is not None:
            return items
        if has_separators:  # so a label may hold a comma
            return re.split("[;|]", cell)
        items = cell.split(",")
        labels = items[:1]
        for previous, item in pairwise(items):
            labels.append(f"{labels.pop()},{item}" if previous.strip().casefold() in prefixes else item)
        return labels

    labels = {cell: set(map(normalize_label, split_cell(cell))) - {""} for cell in literals}
    return [labels[cell] for cell in cells]


def read_names(column: Column) -> list[set[str]]:
    """Return each cell as one label, whatever it holds."""
    labels = {cell: {normalize_label(cell)} - {""} for cell in set(column.cells)}
    return [labels[cell] for cell in column.cells]


def read_lists(table: LabelTable, column: Column, directory_names: Sequence[str]) -> list[set[str]]:
    """Return each cell as a list of labels."""
    is_text = [not JSON_OBJECT.match(cell[:200]) for cell in column.cells]
    table.require(is_text, column, "a class name", "Export one row for each event, with its start, end and label.")
    return split_cells(column.cells, directory_names)


def check_placeholders(
    table: LabelTable, labels: list[set[str]], directory_names: Sequence[str], allows_names: bool
) -> None:
    """Reject what stands for a missing label. `allows_names` admits those that a class directory could be named."""
    placeholders = set(filter(PLACEHOLDER.fullmatch, set().union(*labels)))
    if allows_names and (names := {label for label in placeholders if label.isalpha() or label in "?-"}):
        remedy = "Delete its rows if it is not one."
        logger.warning(f"In {table.path}, {format_names(sorted(names))} is read as a class. {remedy}")
        placeholders -= names
    by_line = {
        line_number: label
        for line_number, row_labels, name in zip(table.line_numbers, labels, directory_names, strict=True)
        for label in row_labels & placeholders
        if label != name
    }
    if by_line:
        raise EarmarkError(
            f"{table.path} has {format_names(sorted(set(by_line.values())))} in place of a label, on line"
            f" {format_names(by_line, 20)}. Write each label out, or delete those rows."
        )


def reject_truncated_label(table: LabelTable, column: Column, labels: list[set[str]]) -> None:
    """Raise if the file ends, with no line break, in a unique label that is a prefix of another."""
    if table.ends_with_newline or column is not table.columns[-1]:
        return
    counts = Counter(label for row_labels in labels for label in row_labels)
    for last in (label for label in labels[-1] if counts[label] == 1 and not label.isdigit()):
        if longer := [label for label in counts if label.startswith(last) and label != last]:
            raise EarmarkError(
                f"{table.path} ends, on line {table.line_numbers[-1]}, with '{last}', which may be '{longer[0]}'"
                " truncated. Get a complete copy, or end the file with a line break if it is right."
            )


def parse_scores(table: LabelTable, column: Column) -> NDArray[np.float64]:
    """Return numbers as they are, yes and no as 1 and 0, and NaN for any other cell."""
    values = dict.fromkeys([*TRUE_FLAGS, "y"], "1") | dict.fromkeys([*FALSE_FLAGS, "n"], "0")
    return table.parse_numbers(Column(column.title, [values.get(cell.lower(), cell) for cell in column.cells]))


def holds_flags(column: Column) -> bool:
    return {normalize_label(cell).lower() for cell in set(column.cells)} <= {"", *TRUE_FLAGS, *FALSE_FLAGS}


def _parse_flags(table: LabelTable, column: Column) -> list[bool] | None:
    """Return None for a column that is constant, or that holds something other than flags."""
    cells = [normalize_label(cell).lower() for cell in column.cells]
    filled = list(filter(None, cells))
    has_flags = sum(cell in TRUE_FLAGS | FALSE_FLAGS for cell in filled) > len(filled) / 2
    if len(set(cells)) == 1 or not (has_flags or np.all(np.abs(table.parse_numbers(column) - 0.5) <= 0.5)):
        return None
    allowed = TRUE_FLAGS | (FALSE_FLAGS if FALSE_FLAGS.intersection(cells) else {""})
    table.require([cell in allowed for cell in cells], column, "0 or 1")
    return [cell in TRUE_FLAGS for cell in cells]


def read_one_hot(table: LabelTable, columns: Sequence[Column]) -> list[set[str]] | None:
    """Return each row's labels, or None unless two or more of `columns` hold flags."""
    titled = [column for column in columns if table.has_header and column.key not in NON_CLASS_KEYS]
    flags_by_class = {
        normalize_label(column.title): flags for column in titled if (flags := _parse_flags(table, column))
    }
    if len(flags_by_class) < 2:
        return None
    return [{name for name, flags in flags_by_class.items() if flags[row]} for row in range(table.row_count)]
