"""Reads one source that is given to `train`: a directory, a label file, a labelled recording or a data frame."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path

import pandas as pd

from earmark.audio.discovery import AUDIO_SUFFIXES, find_audio, reject_unreadable
from earmark.audio.segments import Excerpt
from earmark.data.annotations import Segment
from earmark.data.audio_index import AudioIndex
from earmark.data.readers.columns import FALLBACK_LABEL_TITLES, FILE_TITLES, LABEL_TITLES, TIME_KEYS, ColumnError
from earmark.data.readers.context import ReaderContext, list_files
from earmark.data.readers.directories import has_class_directories, parse_split_name, read_class_directories
from earmark.data.readers.few_shot import is_few_shot_table, read_few_shot_table
from earmark.data.readers.label_table import (
    DATA_FRAME_PATH,
    LabelTable,
    NotATableError,
    convert_data_frame,
    is_audio_name,
    is_time,
)
from earmark.data.readers.layouts import MAIN_TABLE_NAMES, recognize_corpus, recognize_event_table, recognize_headerless
from earmark.data.readers.marks import is_marks_table, read_marks_table
from earmark.data.readers.pairing import Pairing, Recording, match_by_name, pair_label_file, require_one_recording
from earmark.data.readers.raven import is_raven_table, read_raven_table
from earmark.data.readers.tables import Layout, read_table
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger
from earmark.utils.text import escape_surrogates

LabelSource = Path | pd.DataFrame
Sidecar = tuple[Path, LabelTable]  # a recording, and a label file beside it that has its name
LABEL_SUFFIXES = (".txt", ".tsv", ".csv", ".lab", ".ann")
MAX_TABLE_DEPTH = 3


def get_source_path(source: LabelSource) -> Path:
    return source if isinstance(source, Path) else DATA_FRAME_PATH


def _dispatch_table(table: LabelTable, pairing: Pairing, context: ReaderContext) -> list[Segment]:
    """Pass `table` to the reader whose signature it has."""
    if not table.row_count:
        if not (any(pairing) or (context.audio_directory and table.path.suffix == ".txt")):
            raise EarmarkError(f"{table.path} has no rows. Check that it is the right file.")
        if not (recording := pairing.recording):
            path = pair_label_file(table.path, pairing.label_directory, context)
            recording = Recording(escape_surrogates(path.name), path)
        return [Segment(recording.name, Excerpt(recording.path), events=())]
    try:
        if is_marks_table(table):
            return read_marks_table(table, context)
        if is_raven_table(table):
            return read_raven_table(table, pairing, context)
        if is_few_shot_table(table):
            return read_few_shot_table(table, pairing, context)
        if table.has_header:
            layout = recognize_corpus(table) or recognize_event_table(table) or Layout()
        else:
            layout = recognize_headerless(table, context.column_choices.select(table))
        return read_table(table, layout, pairing, context)
    except ColumnError as error:
        raise EarmarkError(f"{context.column_choices.describe_unmatched()} {error}".strip()) from None


def _holds_events(table: LabelTable) -> bool:
    """Return whether a file that is named like a recording lists events, rather than clips, marks or notes."""
    if not table.row_count:
        return True
    has_start = any(TIME_KEYS["start"].fullmatch(column.key) for column in table.columns)
    if is_marks_table(table) or (table.find_columns(*FILE_TITLES) and not has_start):
        return False
    return has_start or any(is_time(column.cells[0]) for column in table.columns)


def _skip_detector_output(table: LabelTable, context: ReaderContext) -> bool:
    """Return whether a file that the user did not name seems to hold unreviewed detections, and warn if so."""
    has_confidence = table.has_columns("confidence") and not context.column_choices.select(table).get("score")
    if is_skipped := has_confidence or ".birdnet." in table.path.name.lower():
        cause = "it has a Confidence column, as a detector's output does" if has_confidence else "BirdNET wrote it"
        context.log_once(logging.WARNING, f"Skipped {table.path}, because {cause}. To train on it, give its path.")
    return is_skipped


def _find_sidecars(recordings: list[Path], context: ReaderContext) -> Iterator[Sidecar]:
    by_directory = defaultdict(list)
    for path in recordings:
        by_directory[path.parent].append(path)
    for directory, paths in by_directory.items():
        index = AudioIndex(directory, paths)
        for label_path in list_files(directory, LABEL_SUFFIXES):
            if matches := match_by_name(label_path, index):
                with suppress(NotATableError):
                    table = context.load_table(label_path)
                    if _holds_events(table) and not _skip_detector_output(table, context):
                        yield require_one_recording(matches, label_path), table


def _read_sidecars(directory: Path, sidecars: list[Sidecar], context: ReaderContext) -> list[Segment]:
    """Return the segments that `sidecars` label, named by their paths below `directory`."""
    context.measure_durations(path for path, _ in sidecars)
    segments = [
        segment
        for path, table in sidecars
        for segment in _dispatch_table(table, Pairing(Recording(path.name, path)), context)
    ]
    return [
        replace(segment, name=escape_surrogates(segment.audio.path.relative_to(directory).as_posix()))
        if segment.audio.path.is_relative_to(directory)
        else segment
        for segment in segments
    ]


def _read_labelled_recordings(
    directory: Path, files: list[Path], sidecars: list[Sidecar], context: ReaderContext
) -> list[Segment]:
    """Return the segments of the `files` that have sidecars. Subdirectories such as train/ and test/ are splits."""
    segments = _read_sidecars(directory, sidecars, context)
    labelled = {segment.audio.path for segment in segments}
    if unlabelled := [escape_surrogates(path.relative_to(directory)) for path in files if path not in labelled]:
        names = format_names(unlabelled)
        logger.warning(f"Skipped the recordings that have no labels (an empty label file means no events): {names}.")
    splits = [parse_split_name(segment.name.partition("/")[0]) for segment in segments]
    if len(set(splits) - {""}) < 2:
        return segments
    return [replace(segment, split=split) for segment, split in zip(segments, splits, strict=True)]


def _require_matching_classes(directory: Path, files: list[Path], segments: list[Segment]) -> None:
    """Raise if the subdirectories may be sites, of which only a few recordings have label files."""
    names = {name.casefold() for path in files for name in path.relative_to(directory).parts[:-1]}
    recordings = format_names(segment.audio.path for segment in segments)
    tags = {event.tag for segment in segments for event in segment.events or ()}
    if other_tags := sorted(tag for tag in tags if tag.casefold() not in names):
        raise EarmarkError(
            f"{directory} has subdirectories that may be classes, and also events labelled {format_names(other_tags)}."
            f" To train on those, name their recordings: {recordings}. Otherwise, move the label files away."
        )
    logger.warning(f"The subdirectories are the classes, and the label files beside {recordings} are not used.")


def _is_label_table(path: Path, context: ReaderContext) -> bool:
    with suppress(EarmarkError):
        if not (table := context.load_table(path)).row_count:
            return False
        has_files = table.find_columns(*FILE_TITLES) or any(is_audio_name(column.cells[0]) for column in table.columns)
        has_labels = table.find_columns(*LABEL_TITLES, *FALLBACK_LABEL_TITLES) or context.column_choices.select(table)
        is_recognized = has_labels or not table.has_header or is_raven_table(table) or is_few_shot_table(table)
        return bool(has_files and is_recognized) and not _skip_detector_output(table, context)
    return False


def _find_label_tables(directory: Path, max_depth: int, context: ReaderContext) -> list[Path]:
    """Return a corpus's main table, or else every table that has files and labels."""
    paths = [
        path
        for depth in range(max_depth)
        for path in sorted(directory.glob(f"{'*/' * depth}[!.]*"))
        if path.suffix.lower() in LABEL_SUFFIXES and not path.with_name("run.yaml").exists()
    ]
    main_tables = [path for path in paths if path.name in MAIN_TABLE_NAMES]
    return main_tables or [path for path in paths if _is_label_table(path, context)]


def _read_label_directory(directory: Path, index: AudioIndex, context: ReaderContext) -> list[Segment]:
    """Read label files whose audio is elsewhere. Other text files, such as a README, are skipped."""
    paths = [path for path in sorted(directory.rglob("[!.]*")) if path.suffix.lower() in LABEL_SUFFIXES]
    if main_tables := [path for path in paths if path.name in MAIN_TABLE_NAMES][:1]:
        return _dispatch_table(context.load_table(main_tables[0]), Pairing(), context)
    segments, label_paths = [], dict[Path, Path]()
    has_text_files = any(path.suffix.lower() == ".txt" for path in paths)
    for path in paths:
        if has_text_files and path.suffix.lower() != ".txt" and not match_by_name(path, index):
            logger.warning(f"Skipped {path}, because no recording has its name. To train on it, give its path.")
            continue
        try:
            table = context.load_table(path)
        except NotATableError:
            logger.warning(f"Skipped {path}, because it is not a label table.")
            continue
        for segment in _dispatch_table(table, Pairing(label_directory=directory), context):
            other = label_paths.setdefault(segment.audio.path, path)
            if other.parent != path.parent and other.name == path.name:
                raise EarmarkError(f"{other} and {path} could both be the labels of {segment.audio.path}. Keep one.")
            segments.append(segment)
    return segments


def _reject_separate_labels(directory: Path, files: list[Path], context: ReaderContext) -> None:
    """Raise if label files are in another subdirectory than their recordings, which is then not a class."""
    index, audio_directories = AudioIndex(directory, files), {path.parent for path in files}
    for path in sorted(directory.rglob("[!.]*")):
        is_separate = path.suffix.lower() in LABEL_SUFFIXES and path.parent not in audio_directories
        if is_separate and (matches := match_by_name(path, index)):
            labels, audio = (directory / file.relative_to(directory).parts[0] for file in (path, matches[0]))
            with suppress(NotATableError):
                if _holds_events(context.load_table(path)):
                    raise EarmarkError(f"{path} may be the labels of {matches[0]}. Give {labels} with --audio {audio}.")


def _read_directory(directory: Path, context: ReaderContext) -> list[Segment]:
    files = find_audio(directory, log_skipped=True, on_error=reject_unreadable)
    if context.audio_directory and not files:
        return _read_label_directory(directory, context.get_index(context.audio_directory), context)
    has_classes, sidecars = has_class_directories(directory, files), list(_find_sidecars(files, context))
    if any(table.row_count for _, table in sidecars):
        if len(dict(sidecars)) > len(files) / 2 or not has_classes:
            return _read_labelled_recordings(directory, files, sidecars, context)
        _require_matching_classes(directory, files, _read_sidecars(directory, sidecars, context))
    tables = _find_label_tables(directory, 1 if has_classes else MAX_TABLE_DEPTH, context)
    if has_classes and tables:
        logger.info(f"The subdirectories are the classes. To use the labels in {format_names(tables)}, name that file.")
    elif len(tables) > 1:
        raise EarmarkError(f"{directory} holds several label tables ({format_names(tables)}). Name one of them.")
    elif tables:
        logger.info(f"Labels: {tables[0]}.")
        return _dispatch_table(context.load_table(tables[0]), Pairing(), context)
    if not has_classes:
        _reject_separate_labels(directory, files, context)
    return read_class_directories(directory, files, context)


def read_source(source: LabelSource, context: ReaderContext) -> list[Segment]:
    """Return the segments as their labels give them. A file may have several, and its duration is not yet set."""
    if isinstance(source, pd.DataFrame):
        context = copy(context)
        context.audio_directory = context.audio_directory or Path()
        return _dispatch_table(convert_data_frame(source), Pairing(), context)
    if source.is_dir():
        return _read_directory(source, context)
    if source.suffix.lower() not in AUDIO_SUFFIXES or not source.exists():
        return _dispatch_table(context.load_table(source), Pairing(), context)
    if not (sidecars := list(_find_sidecars([source], context))):
        raise EarmarkError(f"{source} has no label file beside it, such as {source.stem}.txt. Add one, or name it.")
    return _read_sidecars(source.parent, sidecars, context)
