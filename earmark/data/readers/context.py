"""What the readers of one command share: the user's options, and what is known of the audio and of its survey."""

import json
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from earmark.audio.discovery import AUDIO_SUFFIXES
from earmark.data.audio_index import AudioIndex
from earmark.data.clips import measure_files, reject_damaged_clips
from earmark.data.readers.columns import ColumnChoices
from earmark.data.readers.label_table import LabelTable, load_table
from earmark.utils.errors import EarmarkError
from earmark.utils.logging import create_progress_bar, logger
from earmark.utils.tables import read_table

RECORDINGS_TABLE, ALIASES_PATH = "recordings.csv", Path(".survey/aliases.json")


class SurveyedRecording(NamedTuple):
    content_id: str
    path: Path
    site: str


def read_surveyed_recordings(directory: Path) -> list[SurveyedRecording]:
    """Return the recordings of the survey in `directory`, or none if it holds no survey."""
    with suppress(EarmarkError):
        table = read_table(directory / RECORDINGS_TABLE, ["file"], ["recording", "site"])
        content_ids, sites = (table.get_text(column, allow_empty=True) for column in ("recording", "site"))
        return list(map(SurveyedRecording, content_ids, map(Path, table.get_text("file")), sites, strict=True))
    return []


def read_aliases(directory: Path) -> dict[str, str]:
    """Return, by content ID, the ID of the more complete copy that superseded a recording."""
    with suppress(OSError, ValueError):
        return dict(json.loads((directory / ALIASES_PATH).read_bytes()))
    return {}


class ReaderContext:
    """The options and caches of one command's readers, so that each directory is listed and each file measured once."""

    def __init__(self, audio_directory: Path | None = None, column_choices: ColumnChoices | None = None) -> None:
        self.audio_directory, self.column_choices = audio_directory, column_choices or ColumnChoices()
        self.get_index, self.log_once = cache(AudioIndex), cache(logger.log)
        self.get_flat_index, self.get_surveyed_sites = cache(_index_directory), cache(_read_surveyed_sites)
        self.durations: dict[Path, float] = {}

    def load_table(self, path: Path) -> LabelTable:
        return load_table(path, self.column_choices.is_header, self.column_choices.has_positions)

    def measure_durations(self, paths: Iterable[Path]) -> None:
        """Add the files to `durations`, in seconds. One error names all that are missing or damaged."""
        if new_paths := [path for path in dict.fromkeys(paths) if path not in self.durations]:
            progress_bar = create_progress_bar("Checking", len(new_paths), "file", iterable=new_paths)
            durations, errors = measure_files(progress_bar)
            self.durations |= durations
            reject_damaged_clips(errors)


def list_files(directory: Path, suffixes: Container[str]) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in suffixes and path.is_file())


def _index_directory(directory: Path) -> AudioIndex:
    """Index the audio in `directory` itself, without its subdirectories."""
    return AudioIndex(directory, list_files(directory, AUDIO_SUFFIXES))


def _read_surveyed_sites(directory: Path) -> dict[Path, str]:
    return {recording.path.resolve(): recording.site for recording in read_surveyed_recordings(directory)}
