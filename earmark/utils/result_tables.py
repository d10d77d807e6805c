"""Result tables, rendered as text, Markdown, LaTeX or CSV, with names escaped for each format."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from earmark.utils.text import format_csv_line, to_single_line

TABLE_FORMATS = ("text", "markdown", "latex", "csv")

# LaTeX widths are in ems of the table's font. The template's 86 mm column has about 29, shared with the row names.
MAX_VALUE_COLUMNS_EMS, COLUMN_GAP_EMS = 21.5, 0.7
MAX_TEXT_EMS = 8.0  # longer text wraps
MAX_FRAGMENT_EMS = 6.5  # a longer word gets break points
INTERVAL_FONT_SCALE = 7 / 8
MAX_FLOAT_LINES = 40  # a float cannot break across pages

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


@dataclass(frozen=True)
class Score:
    """A number in a table, with an optional confidence interval. `digits` is the count of decimal places."""

    value: float
    interval: tuple[float, float] | None = None
    is_signed: bool = False
    digits: int = 3

    def __str__(self) -> str:
        sign = "+" if self.is_signed else ""
        spec = f"{sign}z.{self.digits}f"
        bounds = f" [{self.interval[0]:{spec}}, {self.interval[1]:{spec}}]" if self.interval else ""
        return f"{self.value:{spec}}{bounds}"


def to_percent(fraction: float) -> Score:
    return Score(100 * fraction, digits=2)


Cell = str | Score
Row = dict[str, Cell]


@dataclass(frozen=True)
class ResultTable:
    """A titled table. Each row maps column titles to cells, starts with its name, and may omit other columns."""

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    is_detailed: bool = False  # too long for the summary that a training command prints
    is_comparable: bool = True  # false for published scores on other data, which that summary also omits

    @property
    def header(self) -> list[str]:
        longest_row = max(self.rows, key=len, default={})
        return list(dict.fromkeys(column for row in [longest_row, *self.rows] for column in row))

    def get_cells(self) -> list[list[Cell]]:
        header = self.header
        return [[row.get(column, "") for column in header] for row in self.rows]

    def format_lines(self, escape: Callable[[str], str], separator: str) -> list[str]:
        """Return the header and each row as a line, with the columns aligned."""
        rows: list[Sequence[Cell]] = [self.header, *self.get_cells()]
        grid = [[escape(cell) if isinstance(cell, str) else str(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        return [separator.join(map(str.ljust, row, widths, strict=True)) for row in grid]


def _render_text(table: ResultTable) -> str:
    header, *rows = table.format_lines(to_single_line, "  ")
    notes = [textwrap.fill(to_single_line(note), 110) for note in table.notes]
    return "\n".join(line.rstrip() for line in [to_single_line(table.title), header, "-" * len(header), *rows, *notes])


def _render_markdown(table: ResultTable) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", to_single_line(text))

    header, *rows = (f"| {line} |" for line in table.format_lines(escape, " | "))
    grid = "\n".join([header, "|" + " --- |" * len(table.header), *rows])
    return "\n\n".join([f"### {escape(table.title)}", grid, *map(escape, table.notes)])


def _render_csv(tables: Sequence[ResultTable]) -> str:
    """Return CSV with one value per row, so that tables with different columns share a header."""
    records: list[list[object]] = [["table", "row", "column", "value", "low", "high"]]
    for table in tables:
        for name, *cells in table.get_cells():
            for column, cell in zip(table.header[1:], cells, strict=True):
                if isinstance(cell, Score):
                    numbers = (round(float(number), 6) for number in (cell.value, *(cell.interval or ())))
                    records.append([table.title, name, column, *numbers])
                elif cell:
                    records.append([table.title, name, column, cell])
        records += [[table.title, "", "note", note] for note in table.notes]
    return "\n".join(format_csv_line([*record, "", ""][:6]) for record in records)


class LatexCell(NamedTuple):
    """The text of a LaTeX cell. A number's interval is typeset below it."""

    text: str
    is_number: bool = False
    interval: str = ""


def _to_latex_cell(cell: Cell) -> LatexCell:
    if isinstance(cell, str):
        return LatexCell(cell)
    value, _, interval = str(cell).partition(" ")
    return LatexCell(value, True, interval)


def _estimate_ems(text: str) -> float:
    """Return a slight overestimate of the width of `text` in Times or Computer Modern."""
    group_widths = {".,:;[]()ijlft ": 0.34, "+-=": 0.78, "mw%@": 0.9, "MW": 1.05}
    widths = {character: width for characters, width in group_widths.items() for character in characters}
    return sum(widths.get(character, 0.78 if character.isupper() else 0.53) for character in text)


def _split_word(word: str) -> list[str]:
    """Return the fragments between which `word` may wrap, because TeX does not break long names."""
    if _estimate_ems(word) <= MAX_FRAGMENT_EMS:
        return [word]
    fragments = [""]
    for character in word:
        if fragments[-1].endswith(tuple("_=/@-")) or _estimate_ems(fragments[-1] + character) > MAX_FRAGMENT_EMS:
            fragments.append("")
        fragments[-1] += character
    return fragments


def _escape_latex(text: str) -> str:
    words = map(_split_word, to_single_line(text).split())
    return " ".join(r"\allowbreak{}".join(fragment.translate(_LATEX_ESCAPES) for fragment in word) for word in words)


def _estimate_column_ems(column: Sequence[LatexCell]) -> float:
    """Return the width that `column` needs, given that its header and long text may wrap."""
    words = (word for cell in column for word in cell.text.split())
    widths = [_estimate_ems(fragment) for word in words for fragment in _split_word(word)]
    widths += [min(_estimate_ems(cell.text), math.inf if cell.is_number else MAX_TEXT_EMS) for cell in column[1:]]
    widths += [INTERVAL_FONT_SCALE * _estimate_ems(cell.interval) for cell in column]
    return max([1, *widths])


def _format_latex_cell(cell: LatexCell) -> str:
    if not cell.is_number:
        return _escape_latex(cell.text)
    interval = rf"\par{{\scriptsize {cell.interval}}}" if cell.interval else ""
    return (cell.text + interval).replace("-", "$-$")


def _group_columns(widths: Sequence[float]) -> Iterator[list[int]]:
    """Yield the column indices of each float: the first column, and as many of the others as fit."""
    group = [0]
    for next_index in range(1, len(widths)):
        total_width = sum(widths[index] + COLUMN_GAP_EMS for index in (*group[1:], next_index))
        if len(group) > 1 and total_width > MAX_VALUE_COLUMNS_EMS:
            yield group
            group = [0]
        group.append(next_index)
    yield group


def _group_rows(rows: Sequence[Sequence[LatexCell]]) -> Iterator[list[Sequence[LatexCell]]]:
    """Yield consecutive groups of rows that each fit in `MAX_FLOAT_LINES`."""
    group: list[Sequence[LatexCell]] = []
    line_count = 0.0
    for row in rows:
        height = max(1 + bool(cell.interval) + _estimate_ems(cell.text) // MAX_TEXT_EMS for cell in row)
        if group and line_count + height > MAX_FLOAT_LINES:
            yield group
            group, line_count = [], 0
        group.append(row)
        line_count += height
    yield group


def _format_latex_float(caption: str, column_spec: str, rows: Sequence[Sequence[LatexCell]], notes: str) -> str:
    """Return one `table` environment. `rows` starts with the header."""
    header, *body = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in rows)
    lines = [r"\begin{table}[tbp]", rf"\caption{{{_escape_latex(caption)}}}"]
    lines += [r"\footnotesize\setlength{\tabcolsep}{0.35em}"]
    lines += [rf"\begin{{tabularx}}{{\columnwidth}}{{@{{}}{column_spec}@{{}}}}"]
    lines += [r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabularx}"]
    if notes:
        lines.append(rf"\par\smallskip{{\scriptsize\raggedright {_escape_latex(notes)}\par}}")
    return "\n".join([*lines, r"\end{table}"])


def _render_latex(table: ResultTable) -> str:
    """Return `table` as LaTeX, continued in further floats if it is too wide or too long for one."""
    cells: list[Sequence[Cell]] = [table.header, *table.get_cells()]
    grid = [list(map(_to_latex_cell, row)) for row in cells]
    columns = list(zip(*grid, strict=True))
    widths = [_estimate_column_ems(column) for column in columns]
    column_specs = [r">{\raggedright\arraybackslash}X"]
    for column, width in zip(columns[1:], widths[1:], strict=True):
        ragged_side = "left" if any(cell.is_number for cell in column) else "right"
        column_specs.append(rf">{{\ragged{ragged_side}\arraybackslash}}p{{{width:.1f}em}}")
    floats: list[str] = []
    for column_indices in _group_columns(widths):
        header, *rows = ([row[index] for index in column_indices] for row in grid)
        column_spec = "".join(column_specs[index] for index in column_indices)
        for row_group in _group_rows(rows):
            caption = f"{table.title}, continued." if floats else f"{table.title}."
            notes = "" if floats else " ".join(table.notes)
            floats.append(_format_latex_float(caption, column_spec, [header, *row_group], notes))
    return "\n\n".join(floats)


def render_tables(tables: Sequence[ResultTable], table_format: str = "text") -> str:
    if table_format == "csv":
        return _render_csv(tables)
    render_table = {"text": _render_text, "markdown": _render_markdown, "latex": _render_latex}[table_format]
    preamble = [r"% Needs \usepackage{booktabs,tabularx}"] if table_format == "latex" else []
    return "\n\n".join([*preamble, *map(render_table, tables)])
