"""The signatures of the formats that differ only in their columns: event lists, and the tables of public corpora."""

import re
from typing import NamedTuple

from earmark.data.readers.columns import ColumnError, Roles
from earmark.data.readers.label_table import Column, LabelTable, is_audio_name, is_time
from earmark.data.readers.tables import Layout

YOUTUBE_CLIP = re.compile(r"Y[\w-]{11}_\d+\.\d+_\d+\.\d+\.wav")  # DESED's, some of which can no longer be downloaded
MAX_TUT_COLUMNS = 7


def _holds_times(column: Column) -> bool:
    """Return whether most of the cells that are not empty are times, so that one typo is reported by its line."""
    filled = list(filter(None, column.cells))
    return 2 * sum(map(is_time, filled)) >= len(filled) > 0


def _assign_roles(table: LabelTable, *roles: str) -> Roles:
    return {role: column for role, column in zip(roles, table.columns, strict=False) if role}


def _is_desed(files: Column) -> bool:
    return all(map(YOUTUBE_CLIP.fullmatch, files.cells))


def _create_dcase_layout(roles: Roles, files: Column) -> Layout:
    """Return the layout of a DCASE event list. `tag --timeline` writes one, so any class name is allowed."""
    return Layout(
        roles, has_lists=False, allows_placeholders=True, allows_points=False, allows_missing_audio=_is_desed(files)
    )


def _create_unnamed_columns_error(table: LabelTable, columns: list[Column]) -> ColumnError:
    example = table.line_numbers[next(row for row, cell in enumerate(columns[-1].cells) if cell)]
    return ColumnError(
        f"{table.path} has no header, and is not an Audacity or DCASE list (see line {example})."
        f" Its columns are: {table.describe_columns(table.columns)}. Give their roles by position,"
        " as --column label=N, and likewise for start, end, and any file, duration or score."
    )


def recognize_headerless(table: LabelTable, chosen: Roles) -> Layout:
    """Return the layout of a table with no header. Surplus columns need the user to say which is the label."""
    columns = table.columns
    has_files = is_audio_name(columns[0].cells[0])
    kinds = "".join("t" if _holds_times(column) else "-" for column in columns)
    if has_files and re.fullmatch("--tt-.*", kinds) and len(columns) <= MAX_TUT_COLUMNS and "t" not in kinds[5:6]:
        return _create_dcase_layout(_assign_roles(table, "file", "", "start", "end", "label"), columns[0])
    if has_files and kinds.startswith("-tt"):
        layout = _create_dcase_layout(_assign_roles(table, "file", "start", "end", "label"), columns[0])
    elif kinds.startswith("tt"):
        layout = Layout(_assign_roles(table, "start", "end", "label"), has_lists=False, allows_placeholders=True)
    else:
        layout = Layout(_assign_roles(table, "file") if has_files else {})
    has_only_scores = all(re.fullmatch(r"\d*[.,]\d*[1-9]\d*", cell) for cell in columns[-1].cells)
    is_recognized = len(layout.roles) == len(columns) and "start" in layout.roles
    if "label" not in chosen and (not is_recognized or ("label" in layout.roles and has_only_scores)):
        raise _create_unnamed_columns_error(table, columns)
    for role, column in list(layout.roles.items()):
        if column in chosen.values() or (role == "end" and "duration" in chosen):
            del layout.roles[role]
    return layout


def recognize_event_table(table: LabelTable) -> Layout | None:
    if table.has_columns("onset", "offset", "event_label") and (files := table.find_column("filename")):
        return Layout(has_lists=False, allows_points=False, allows_missing_audio=_is_desed(files))
    if table.has_columns("label", "onset_s", "offset_s", "notated_path", "annot_path"):  # crowsetta
        has_files = not set(table.get_cells("notated_path")) <= {"", "None"}
        return Layout({"file": table.find_column("notated_path") if has_files else None}, has_lists=False)
    if table.has_columns("common_name", "confidence"):  # BirdNET
        return Layout(has_lists=False, is_detector_output=True)
    if table.has_columns("file", "start", "end", "tag", "score", "level_db"):  # a survey's events.csv
        return Layout(has_lists=False, allows_placeholders=True, is_detector_output=True)
    return None


class Corpus(NamedTuple):
    table_names: tuple[str, ...]  # its download may hold other tables too
    file_title: str
    label_title: str
    other_titles: tuple[str, ...] = ()
    group_title: str = "group"
    allows_missing_audio: bool = False
    ignores_times: bool = False  # they are positions in a source recording, or times of day
    allows_other_columns: bool = True


CORPORA = {
    "ESC-50": Corpus(("esc50.csv",), "filename", "category", ("target", "esc10", "src_file")),
    "UrbanSound8K": Corpus(("UrbanSound8K.csv",), "slice_file_name", "class", ("fsID", "classID"), ignores_times=True),
    "FSD50K": Corpus(("dev.csv",), "fname", "labels", ("mids",)),
    # Its clips are downloaded from YouTube, where some are gone.
    "DESED": Corpus(("weak.tsv",), "filename", "event_labels", allows_missing_audio=True, allows_other_columns=False),
    "TAU": Corpus(("meta.csv",), "filename", "scene_label", ("identifier",), group_title="identifier"),
    "BirdCLEF": Corpus(
        ("train_metadata.csv", "train.csv"), "filename", "primary_label", ("secondary_labels",), ignores_times=True
    ),
}
MAIN_TABLE_NAMES = {name for corpus in CORPORA.values() for name in corpus.table_names}


def recognize_corpus(table: LabelTable) -> Layout | None:
    for corpus in CORPORA.values():
        titles = corpus.file_title, corpus.label_title, *corpus.other_titles
        if not table.has_columns(*titles) or (len(table.columns) > len(titles) and not corpus.allows_other_columns):
            continue
        roles = {"label": table.find_column(corpus.label_title)}
        if corpus.ignores_times:
            roles["start"] = None
        group_title = "group" if table.has_columns("group") else corpus.group_title
        return Layout(roles, allows_missing_audio=corpus.allows_missing_audio, group_title=group_title)
    return None
