"""Reads the marks.csv of a survey's report, and finds the audio on which each mark was made."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from earmark.audio.discovery import find_audio
from earmark.audio.fingerprint import has_content, read_anchor
from earmark.audio.segments import Excerpt
from earmark.data.annotations import Segment
from earmark.data.readers.cells import normalize_label
from earmark.data.readers.columns import LABEL_TITLES, find_file_columns, find_label_column, find_time_columns
from earmark.data.readers.context import ReaderContext, read_aliases, read_surveyed_recordings
from earmark.data.readers.label_table import Column, LabelTable, is_time
from earmark.data.readers.pairing import Pairing, Recording, locate_rows
from earmark.data.readers.rows import EventRow, parse_times, require_within_audio
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger

RIGHT, WRONG = "right", "wrong"
MARK_TITLES = ("file", "start", "end", "tag", "mark")


def _find_verdict_columns(table: LabelTable) -> list[Column]:
    """Return the columns, under any title, in which wrong occurs among little else but right."""
    columns, label_columns = [], table.find_columns(*LABEL_TITLES)
    for column in (column for column in table.columns if label_columns != [column]):  # they may be class names
        verdicts = [cell.lower() for cell in column.cells if cell]
        if WRONG in verdicts and 2 * (verdicts.count(RIGHT) + verdicts.count(WRONG)) > len(verdicts):
            columns.append(column)
    return columns


def is_marks_table(table: LabelTable) -> bool:
    """Return whether `table` is a marks file, even an edited one, whose wrong rows other readers take as positives."""
    if table.has_columns(*MARK_TITLES) or table.has_columns("site", "recording", "survey"):
        return True
    has_times = sum(is_time(column.cells[0]) for column in table.columns) >= 2
    return has_times and len(table.columns) >= len(MARK_TITLES) and bool(_find_verdict_columns(table))


class _AudioSearch:
    """Finds audio by its content ID. A survey's recordings.csv and the file's name only order the candidates."""

    def __init__(self, survey_directories: Iterable[Path], audio_directory: Path | None) -> None:
        directories = list(dict.fromkeys(directory.resolve() for directory in survey_directories))
        self._list_files, self._audio_directory = cache(find_audio), audio_directory
        self._get_anchor, self._aliases = cache(read_anchor), dict[str, str]()
        self._known_paths: list[tuple[str, Path]] = []
        self._search_roots = [Path.cwd(), *directories]
        for directory in directories:
            if recordings := read_surveyed_recordings(directory):
                self._known_paths += [(recording.content_id, recording.path) for recording in recordings]
                self._search_roots.append(directory.parent)
            self._aliases |= read_aliases(directory)

    def _iter_candidates(self, content_id: str, stem: str) -> Iterator[Path]:
        last_paths = [path for known_id, path in self._known_paths if known_id == content_id]
        yield from last_paths
        yield from (path for _, path in self._known_paths if path.stem == stem)
        # Directories that nobody named may be large, so only files of the same name are decoded there.
        roots = [root for root in self._search_roots if root not in (root.parent, Path.home())]
        named = [*filter(None, [self._audio_directory]), *(path.parent for path in last_paths)]
        stems = {stem, *(path.stem for path in last_paths)}
        yield from (path for root in named + roots for path in self._list_files(root) if path.stem in stems)
        yield from chain.from_iterable(map(self._list_files, named))

    def find_file(self, content_id: str, file_name: str) -> Path | None:
        """Return the file with `content_id`, preferring a version of the recording that superseded it."""
        for version_id in dict.fromkeys([self._aliases.get(content_id, content_id), content_id]):
            visited = set()
            for path in self._iter_candidates(version_id, Path(file_name).stem):
                with suppress(EarmarkError):
                    if path not in visited and has_content(path, version_id, self._get_anchor):
                        return path
                visited.add(path)
        return None


def _locate_by_path(table: LabelTable, names: list[str], context: ReaderContext) -> dict[str, Path]:
    """Return each name's file. Recorders reuse names, so a missing absolute path is searched only below --audio."""
    missing = {name for name in names if Path(name).is_absolute() and not Path(name).is_file()}
    if missing and not context.audio_directory:
        remedy = "If it moved, give --audio."
        raise EarmarkError(f"{table.path} marks {format_names(sorted(missing))}, which is missing. {remedy}")
    return dict(locate_rows(table, [Column("file", names)], Pairing(), context)) if names else {}


def _locate_marks(table: LabelTable, names: list[str], context: ReaderContext) -> list[Recording | None]:
    """Return each row's recording, or None if its audio is not found. A row without a content ID has a path."""
    rows = list(zip(table.get_cells("recording"), names, strict=True))
    surveys = [Path(name) for name in dict.fromkeys(table.get_cells("survey")) if name]
    audio_directory = context.audio_directory
    search = _AudioSearch([table.path.parent, *surveys, *filter(None, [audio_directory])], audio_directory)
    names_by_id = {content_id: name for content_id, name in rows if content_id}
    paths_by_id = {content_id: search.find_file(content_id, name) for content_id, name in names_by_id.items()}
    paths_by_name = _locate_by_path(table, [name for content_id, name in rows if not content_id], context)
    recordings: list[Recording | None] = []
    for content_id, name in rows:
        path = paths_by_id[content_id] if content_id else paths_by_name[name]
        recordings.append(Recording(f"{name} ({content_id})" if content_id else name, path) if path else None)
    if missing := [name for content_id, name in names_by_id.items() if not paths_by_id[content_id]]:
        cause = f"The audio that {table.path} marks in {format_names(missing)} was not found, or has been overwritten."
        remedy = "If it moved, give --audio its directory, or survey it again."
        if not any(recordings):
            raise EarmarkError(f"{cause} {remedy}")
        logger.warning(f"{cause} {recordings.count(None)} of the {len(rows)} rows are not used. {remedy}")
    return recordings


def _find_columns(table: LabelTable, context: ReaderContext) -> list[Column]:
    """Return the columns of `MARK_TITLES`. --column applies only to a file in which one was renamed."""
    chosen = {} if table.has_columns(*MARK_TITLES) else context.column_choices.select(table)
    times = find_time_columns(table, chosen)
    verdicts = table.find_columns("mark") or _find_verdict_columns(table)
    columns = [
        next(iter(find_file_columns(table, chosen)), None),
        times["start"],
        times["end"],
        table.find_column("tag") or find_label_column(table, chosen),
        verdicts[0] if len(verdicts) == 1 else None,
    ]
    if missing := [title for title, column in zip(MARK_TITLES, columns, strict=True) if not column]:
        raise EarmarkError(
            f"{table.path} holds review marks, but has no column named {format_names(missing)}."
            f" Its columns are: {table.describe_columns(table.columns)}. Restore the titles {', '.join(MARK_TITLES)}."
        )
    return list(filter(None, columns))


def read_marks_table(table: LabelTable, context: ReaderContext) -> list[Segment]:
    """Return the marked intervals. The rest of their recordings was not reviewed, so it is not annotated."""
    file, start, end, tag, verdict = _find_columns(table, context)
    table.require([cell.lower() in (RIGHT, WRONG) for cell in verdict.cells], verdict, f"{RIGHT} or {WRONG}")
    for column in (file, start, tag):
        table.require(list(map(bool, column.cells)), column, "filled in")
    times, recordings = parse_times(table, start, end), _locate_marks(table, file.cells, context)
    rows = [
        EventRow(row, recording, times.starts[row], times.ends[row])
        for row, recording in enumerate(recordings)
        if recording
    ]
    require_within_audio(table, times, rows, context)
    segments = []
    for row, recording, first, last in rows:
        name, tags = f"{recording.name} at {first:g} to {last:g} s", (normalize_label(tag.cells[row]),)
        segment = Segment(name, Excerpt(recording.path, first, last), is_review_mark=True)
        is_right = verdict.cells[row].lower() == RIGHT
        segments.append(replace(segment, tags=tags) if is_right else replace(segment, rejected_tags=tags))
    return segments
