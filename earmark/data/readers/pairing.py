"""Finds the recording of each row: by the name in its table, or else by the name of the label file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from earmark.data.audio_index import AudioIndex, split_path
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.label_table import Column, LabelTable
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import sanitize_filename
from earmark.utils.logging import logger
from earmark.utils.text import escape_surrogates

# What may follow a recording's name in that of its label file, as in yard.Table.1.selections.txt or yard_labels.txt.
LABEL_NAME_SUFFIX = re.compile(r"(?i)(\.[^.]*|[ _-]+(labels?|annotations?|events|selections))$")
LABEL_DIRECTORY = re.compile("(?i)labels?|annotations?|selections")
METADATA_DIRECTORY = re.compile("(?i)meta|annot|label")


class Recording(NamedTuple):
    name: str  # in predictions and in the data fingerprint
    path: Path


class Pairing(NamedTuple):
    """How a label file was found: beside `recording`, or among other label files below `label_directory`."""

    recording: Recording | None = None
    label_directory: Path | None = None


def match_by_name(label_path: Path, index: AudioIndex) -> list[Path]:
    """Return the recordings with the longest name that the label file's name starts with."""
    name = label_path.stem
    while not index.find_by_name(name) and LABEL_NAME_SUFFIX.search(name):
        name = LABEL_NAME_SUFFIX.sub("", name)
    return index.find_by_name(name)


def require_one_recording(recordings: list[Path], label_path: Path) -> Path:
    if len(recordings) > 1:
        remedy = "Keep one of those with it."
        raise EarmarkError(f"{label_path} could be the labels of {format_names(recordings)}. {remedy}")
    return recordings[0]


def _select_closest(label_path: Path, candidates: list[Path], index: AudioIndex) -> list[Path]:
    """Return the recordings of the candidates' name that share the most directory names with the label file."""
    suffix = candidates[0].stem
    for directory_name in reversed(split_path(os.path.abspath(label_path.parent))):
        suffix = f"{directory_name}/{suffix}"
        if not (closer := index.find_by_name(suffix)):
            break
        candidates = closer
    return candidates


def _select_surveyed(label_path: Path, candidates: list[Path], context: ReaderContext) -> list[Path]:
    """If a survey exported the label file, return the candidates that it processed at that site."""
    label_path = label_path.resolve()
    for export_directory in (directory for directory in label_path.parents if directory.name in ("audacity", "raven")):
        sites, directory = context.get_surveyed_sites(export_directory.parent), label_path.parent
        return [
            path
            for path in candidates
            if (site := sites.get(path.resolve()))
            and (
                directory == export_directory
                or any(directory.is_relative_to(export_directory / name) for name in (site, sanitize_filename(site)))
            )
        ]
    return []


def _is_same_site(
    label_path: Path, recording: Path, label_directory: Path | None, index: AudioIndex, context: ReaderContext
) -> bool:
    """Return whether the directories of a label file and of a recording with its name are consistent."""
    label_parent, recording_parent = (Path(os.path.abspath(path.parent)) for path in (label_path, recording))
    if not label_directory and LABEL_DIRECTORY.fullmatch(label_parent.parent.name):
        subdirectories = split_path(label_parent.name)
    else:
        subdirectories = split_path(str(label_path.parent.relative_to(label_directory or label_path.parent)))
    unmatched = set(split_path(str(label_parent))) - set(split_path(str(recording_parent)))
    if not unmatched.isdisjoint(index.directory_names):
        return False
    if unmatched.isdisjoint(subdirectories or split_path(label_parent.name)):
        return True
    if label_path.parent == label_directory and recording.parent == index.directory:
        return True  # the user named both directories
    is_nested = recording.parent != index.directory
    if label_parent.parent == recording_parent.parent:  # labels/ beside audio/, unless it is another site
        return not context.get_flat_index(label_parent).files
    # If either side has a directory with the other's name, then the names are those of sites.
    has_counterpart = (recording_parent.parent / label_parent.name).is_dir() or (
        (label_parent.parent / recording_parent.name).is_dir() and (is_nested or bool(subdirectories))
    )
    return not (has_counterpart or (subdirectories and is_nested))


def _find_in_audio_directory(
    label_path: Path, label_directory: Path | None, index: AudioIndex, context: ReaderContext
) -> list[Path]:
    """Return the recordings with the label file's name, but not those of other sites: recorders reuse names."""
    if not (candidates := match_by_name(label_path, index)):
        return []
    closest = _select_closest(label_path, candidates, index)
    if surveyed := _select_surveyed(label_path, candidates, context):
        return [path for path in surveyed if path in closest] or surveyed
    if same_site := [path for path in closest if _is_same_site(label_path, path, label_directory, index, context)]:
        return [path for path in same_site if path in candidates]
    raise EarmarkError(
        f"{label_path} has the name of {format_names(closest, 3)}, but a different directory, so that may be"
        f" another site's recording. If it is the right one, give {label_path.parent} as a source, with --audio"
        f" {closest[0].parent}."
    )


def pair_label_file(label_path: Path, label_directory: Path | None, context: ReaderContext) -> Path:
    """Return the recording of a label file that names none."""
    directory = context.audio_directory or label_path.parent
    if context.audio_directory:
        index = context.get_index(directory)
        candidates = _find_in_audio_directory(label_path, label_directory, index, context)
    else:
        index = context.get_flat_index(directory)
        candidates = match_by_name(label_path, index)
    if candidates:
        return require_one_recording(candidates, label_path)
    if len(index.files) != 1 or label_directory:
        raise EarmarkError(
            f"{label_path} names no recording, and none in {directory} has its name."
            " Name it after its recording, give --audio the directory that holds that, or give --column file=COLUMN."
        )
    logger.info(f"{label_path} is read as the labels of {index.files[0]}, the only recording there.")
    return index.files[0]


def _list_search_directories(table_directory: Path) -> list[Path]:
    """Return the table's directory, its parent, and the directory above a metadata directory."""
    parent = table_directory.resolve().parent
    ancestors = [parent, parent.parent] if METADATA_DIRECTORY.search(parent.name) else [parent]
    return [table_directory, *(path for path in ancestors if path not in (path.parent, Path.home()))]


class _Match(NamedTuple):
    located_count: int
    audio_index: AudioIndex
    column: Column
    paths: dict[str, Path]


def _match_names(table: LabelTable, columns: list[Column], directories: list[Path], context: ReaderContext) -> _Match:
    """Use the nearest directory that has most of the files, and the column that locates the most there."""
    matches, errors = [], []
    for index in map(context.get_index, directories):
        for column in columns:
            try:
                paths = index.locate(column.cells)
                matches.append(_Match(sum(map(os.path.isfile, paths.values())), index, column, paths))
            except EarmarkError as error:
                errors.append(error)
        if errors or any(match.located_count >= len(match.paths) / 2 for match in matches):
            break
    if (best := max(matches, key=lambda match: match.located_count, default=None)) and best.located_count:
        return best
    if errors:
        raise errors[0]
    location = f"in {directories[0]}" + " or beside it" * (len(directories) > 1)
    raise EarmarkError(
        f"{table.path} names {format_names(dict.fromkeys(columns[0].cells), 3)}, and none is {location}."
        " Give --audio the directory with them, or --column file= to pair the labels by their own file name."
    )


def _names_own_recording(table: LabelTable, column: Column) -> bool:
    """Return whether every row names the recording after which the label file is named."""
    stems = {Path(*split_path(cell)).stem for cell in set(column.cells)}
    index = AudioIndex(Path(), [Path(f"{stem}.wav") for stem in stems])
    return len(stems) == 1 and bool(match_by_name(table.path, index))


def locate_rows(table: LabelTable, columns: list[Column], pairing: Pairing, context: ReaderContext) -> list[Recording]:
    """Return each row's recording, which may be missing."""
    for column in columns:
        table.require(list(map(bool, column.cells)), column, "a file name")
    is_paired = any(pairing)
    if not columns or (is_paired and _names_own_recording(table, columns[0])):
        if pairing.recording:
            return [pairing.recording] * table.row_count
        path = pair_label_file(table.path, pairing.label_directory, context)
        return [Recording(columns[0].cells[0] if columns else escape_surrogates(path.name), path)] * table.row_count
    if pairing.recording:
        directories = [table.path.parent]
    elif context.audio_directory:
        directories = [context.audio_directory]
    else:
        directories = _list_search_directories(table.path.parent)
    match = _match_names(table, columns, directories, context)
    if not is_paired:
        audio_directories = {path.parent for path in match.paths.values() if path.is_file()}
        logger.info(f"Audio: {os.path.commonpath(list(map(os.path.abspath, audio_directories)))}.")
        unlisted = match.audio_index.find_unlisted(match.paths)
        if names := [path.name for path in unlisted if path.parent in audio_directories]:
            logger.warning(f"These files are skipped, because the table has no row for them: {format_names(names)}.")
    return [Recording(name, match.paths[name]) for name in match.column.cells]


def require_same_site(table: LabelTable, paths: Iterable[Path], context: ReaderContext) -> None:
    """Raise if events that are stored among one site's recordings were located in a sibling directory by name."""
    directory, names = table.path.parent.resolve(), {cell for column in table.columns for cell in column.cells}
    for path in set(paths):
        parent = path.parent.resolve()
        is_sibling = parent != directory and parent.parent == directory.parent
        is_explicit = context.audio_directory and context.audio_directory.resolve() == parent
        is_bare_name = path.name in names or path.stem in names
        if is_sibling and not is_explicit and is_bare_name and context.get_flat_index(directory).files:
            raise EarmarkError(
                f"{table.path} names {path.name}, which is not among the recordings beside it. {path} may be another"
                f" site's recording. If it is the right one, give --audio {path.parent}."
            )
