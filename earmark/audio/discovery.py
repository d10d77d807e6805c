"""Finds the recordings in a directory."""

import mimetypes
import os
from collections.abc import Callable
from pathlib import Path

from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.logging import logger
from earmark.utils.text import escape_surrogates, to_single_line

_UNCOMPRESSED = "wav wave bwf rf64 w64 aif aiff aifc caf au snd sph"
_COMPRESSED = "flac wv ape tta ogg oga opus spx mp2 mp3 aac ac3 m4a m4b amr wma weba mka"
_VIDEO = "mp4 m4v mov webm mkv avi 3gp 3g2 mpg mpeg mts ogv wmv"
AUDIO_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_UNCOMPRESSED} {_COMPRESSED} {_VIDEO}".split())
_SYSTEM_DIRECTORY_PREFIXES = (".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")
_DOCUMENT_MIME_TYPES = ("text/", "image/", "application/json", "application/pdf", "application/xml", "application/vnd.")


def log_unreadable(directory: Path, error: EarmarkError) -> None:
    logger.warning(f"{error}.")


def reject_unreadable(directory: Path, error: EarmarkError) -> None:
    raise EarmarkError(f"{error}. Make it readable, or move it elsewhere.")


def _is_document(filename: str) -> bool:
    mime_type = mimetypes.guess_type(filename)[0] or ""
    return filename.endswith((".lab", ".ann")) or mime_type.startswith(_DOCUMENT_MIME_TYPES)


def find_audio(
    directory: Path, log_skipped: bool = False, on_error: Callable[[Path, EarmarkError], None] = log_unreadable
) -> list[Path]:
    """Return the audio files under `directory`, following links and skipping hidden files and system directories.

    `log_skipped` warns of the other files, except documents and images. `on_error` is called for each directory that
    cannot be listed.
    """

    def report_error(error: OSError) -> None:
        if os.path.lexists(error.filename):
            on_error(Path(error.filename), EarmarkError(f"{error.filename} cannot be listed: {error.strerror}"))

    audio_paths, skipped_names, visited_directories = [], [], set()
    for parent, subdirectories, filenames in os.walk(directory, onerror=report_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(_SYSTEM_DIRECTORY_PREFIXES))
        for name in sorted(name for name in filenames if not name.startswith(".")):
            if os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES:
                audio_paths.append(Path(parent, name))
            elif log_skipped and not _is_document(name):
                skipped_names.append(to_single_line(escape_surrogates(Path(parent, name))))
    if skipped_names:
        logger.warning(f"Skipped files without a known audio extension: {format_names(skipped_names)}.")
    return audio_paths
