"""Finds the audio files that a command names."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from earmark.audio.discovery import find_audio
from earmark.utils.errors import EarmarkError
from earmark.utils.files import hash_values, read_file_samples
from earmark.utils.logging import logger

STATE_DIRECTORY, SNIPPET_DIRECTORY = ".survey", "snippets"


class FileState(NamedTuple):
    """A file's status and partial hash. If two states are equal, the file is unchanged.

    The status-change time cannot be preserved by a copy. FAT cards lack one, so `partial_hash` tells those apart.
    """

    file: str
    size: int
    modified_ns: int
    changed_ns: int
    partial_hash: str

    @classmethod
    def from_path(cls, path: Path) -> FileState:
        status = path.stat()
        samples = read_file_samples(path, status.st_size) if path.is_file() else []
        partial_hash = hash_values(status.st_size, *samples)
        return cls(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, partial_hash)

    @property
    def path(self) -> Path:
        return Path(self.file)


def normalize_path(path: Path) -> Path:
    """Resolve a file's directory but not the file, whose name may hold its time even if it is a link."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def discover_files(sources: Iterable[Path], on_error: Callable[[Path, EarmarkError], None]) -> list[FileState]:
    """Return the audio files in `sources`, sorted by path, without the snippets of any survey."""
    has_snippets = cache(lambda path: path.name == SNIPPET_DIRECTORY and (path.parent / STATE_DIRECTORY).is_dir())
    paths: set[Path] = set()
    for source in sources:
        if not source.is_dir():
            paths.add(source)
        elif files := find_audio(source, log_skipped=True, on_error=on_error):
            paths.update(path for path in files if not has_snippets(path.parent))
        else:
            logger.warning(f"No audio files were found in {source}.")
    states = []
    for path in sorted(paths, key=str):
        try:
            states.append(FileState.from_path(path))
        except OSError as error:
            on_error(path, EarmarkError(f"{path} cannot be read: {error.strerror}"))
    return states
