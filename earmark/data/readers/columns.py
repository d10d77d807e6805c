"""Finds the column for each role: the one that --column names, or else the one with a documented title."""

import re
from collections.abc import Iterable, Mapping, Sequence

from earmark.data.readers.label_table import Column, LabelTable, is_audio_name, is_time
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.tables import normalize_title

ROLES = ("file", "start", "end", "duration", "label", "score")
FILE_TITLES = (
    *("path", "filepath", "audio_path", "file", "filename", "audio_filename", "audio_file", "fname"),
    "slice_file_name",
)
LABEL_TITLES = (
    *("label", "labels", "class", "classes", "category", "tag", "tags"),
    *("event_label", "event_labels", "scene_label", "primary_label"),
)
FALLBACK_LABEL_TITLES = ("class_name", "label_name", "species", "common_name", "target", "annotation")
SCORE_TITLES = ("score", "confidence", "probability")
SOURCE_TITLES = (
    *("src_file", "fsID", "source_file", "source_id", "source_recording", "original_file", "original_filename"),
    *("recording", "recording_id", "video_id", "youtube_id", "ytid", "source"),
)
METADATA_TITLES = ("fold", "split", "group", *SOURCE_TITLES)
TIME_KEYS = {
    role: re.compile(rf"(?:event|time)?(?:{names})(?:time)?(?:(?:in)?(?:s|secs?|seconds|ms|msec|milliseconds))?")
    for role, names in {
        "start": "start|begin|onset|[tx]min",
        "end": "end|stop|offset|[tx]max",
        "duration": "duration|length",
    }.items()
}
_FILE_KEYS = set(map(normalize_title, FILE_TITLES))
_LABEL_KEYS = set(map(normalize_title, LABEL_TITLES + FALLBACK_LABEL_TITLES))

Roles = dict[str, Column | None]  # None says that the table has no such column; a missing role is still undecided


class ColumnError(EarmarkError):
    """An error whose remedy is --column."""


class ColumnChoices:
    """The user's --column options: for each role a title, a position from 1, or nothing."""

    def __init__(self, choices: Mapping[str, str | int | None] | Iterable[str] = ()) -> None:
        if isinstance(choices, Mapping):
            choices = [f"{role}={'' if column is None else column}" for role, column in choices.items()]
        self._columns: dict[str, str] = {}
        for choice in [choices] if isinstance(choices, str) else choices:
            role, separator, column = (part.strip() for part in choice.partition("="))
            if not separator or (role := role.lower()) not in ROLES:
                raise EarmarkError(f"--column {choice} is not ROLE=COLUMN. The roles are {format_names(ROLES)}.")
            if role in self._columns:
                raise EarmarkError(f"--column {role} is given twice. Keep one.")
            self._columns[role] = column
        self._positions = {role: int(column) for role, column in self._columns.items() if column.isdecimal()}
        self._title_keys = {
            normalize_title(column) for role, column in self._columns.items() if column and role not in self._positions
        }
        self._unmatched_roles = {role for role, column in self._columns.items() if column}

    @property
    def has_positions(self) -> bool:
        return bool(self._positions)

    def is_header(self, cells: list[str]) -> bool:
        """Return whether a line has a known title. In a row of events, a label such as `start` is not a title."""
        keys = [normalize_title(cell) for cell in cells]
        is_key_title = [key in _FILE_KEYS or bool(TIME_KEYS["start"].fullmatch(key)) for key in keys]
        if any(is_time(cell) or is_audio_name(cell) for cell in cells):
            return is_key_title[0] or keys[0] in self._title_keys  # one-hot classes may be numbers
        return any(is_key_title) or not (_LABEL_KEYS | self._title_keys).isdisjoint(keys)

    def select(self, table: LabelTable) -> Roles:
        """Return the chosen columns that `table` has. Positions apply only if all of them exist."""
        has_positions = all(1 <= position <= len(table.columns) for position in self._positions.values())
        roles: Roles = {}
        for role, column in self._columns.items():
            if not column:
                roles[role] = None
            elif role in self._positions:
                if has_positions:
                    roles[role] = table.columns[self._positions[role] - 1]
            elif table.find_columns(column):
                roles[role] = table.find_column(column)
        self._unmatched_roles -= roles.keys()
        return roles

    def describe_unmatched(self) -> str:
        """Return a sentence on the options that have matched no column so far, or an empty string."""
        options = [f"--column {role}={name}" for role, name in self._columns.items() if role in self._unmatched_roles]
        return f"No column matches {format_names(options)}." if options else ""


def _create_ambiguity_error(table: LabelTable, role: str, columns: Sequence[Column]) -> ColumnError:
    return ColumnError(
        f"{table.path} has several columns that could be the {role}: {table.describe_columns(columns)}."
        f" Choose one with --column {role}=COLUMN."
    )


def find_file_columns(table: LabelTable, roles: Roles) -> list[Column]:
    """Return the columns that may name the audio, such as a name and a path."""
    return list(filter(None, [roles["file"]])) if "file" in roles else table.find_columns(*FILE_TITLES)


def find_time_columns(table: LabelTable, roles: Roles) -> Roles:
    """Return the start, end and duration columns. An end makes a duration redundant."""
    if roles.get("start", True) is None:
        return dict.fromkeys(TIME_KEYS)
    times: Roles = {}
    for role, pattern in TIME_KEYS.items():
        if role in roles:
            times[role] = roles[role]
        elif (role == "end" and roles.get("duration")) or (role == "duration" and times["end"] and times["start"]):
            times[role] = None
        else:
            columns = [
                column
                for column in table.columns
                if pattern.fullmatch(column.key) and any(column.cells) and column not in roles.values()
            ]
            if len(columns) > 1 and (role == "start" or times["start"]):
                raise _create_ambiguity_error(table, role, columns)
            times[role] = columns[0] if columns else None
    if not times["start"] and times["duration"] and times["end"] and times["end"].key.startswith("offset"):
        times["start"], times["end"] = times["end"], None  # librosa's convention
    if not times["start"]:
        times["end"] = None  # it may be a one-hot class, such as stop
    return times


def _are_equivalent(first: Column, second: Column) -> bool:
    """Return whether two columns divide the rows alike, as a class's name and its number do."""
    return len(set(zip(first.cells, second.cells, strict=True))) == len(set(first.cells)) == len(set(second.cells))


def find_label_column(
    table: LabelTable,
    roles: Roles,
    titles: Sequence[str] = LABEL_TITLES,
    fallback_titles: Sequence[str] = FALLBACK_LABEL_TITLES,
) -> Column | None:
    """Return the label column. A fallback title yields to an equivalent column, or to one that is titled a label."""
    if "label" in roles:
        return roles["label"]
    primary, fallback = (
        [column for column in table.find_columns(*names) if any(column.cells) and column not in roles.values()]
        for names in (titles, fallback_titles)
    )
    if not primary + fallback:
        return None
    first, *others = primary + fallback
    distinct = [
        column for column in others if column in primary or not ("label" in first.key or _are_equivalent(first, column))
    ]
    numbered = [column for column in table.columns if re.fullmatch(rf"{first.key}\d", column.key) and any(column.cells)]
    if distinct or numbered:
        raise _create_ambiguity_error(table, "label", [first, *distinct, *numbered])
    return first


def find_unknown_columns(table: LabelTable, roles: Roles) -> list[Column]:
    """Return the columns that have cells, but neither a role nor a documented title."""
    known = {*roles.values(), *table.find_columns(*FILE_TITLES, *METADATA_TITLES, *SCORE_TITLES)}
    return [
        column
        for column in table.columns
        if column not in known and any(column.cells) and not TIME_KEYS["duration"].fullmatch(column.key)
    ]
