"""Locates the audio files that a table names, on whatever system the table was written."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from earmark.audio.discovery import find_audio
from earmark.utils.errors import EarmarkError, format_bullets
from earmark.utils.files import compute_content_hash

PathSuffix = tuple[str, ...]  # the last components of a path


def split_path(name: str) -> PathSuffix:
    """Return a path's components, normalised as macOS and Windows compare them."""
    normalized = unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()
    return tuple(part for part in normalized.split("/") if part not in ("", ".", ".."))


class AudioIndex:
    """The audio files below a directory, by every suffix of their paths, with and without the extension."""

    def __init__(self, directory: Path, files: list[Path] | None = None) -> None:
        self.directory, self.files = directory, find_audio(directory) if files is None else files
        self.directory_names: set[str] = set()
        self._files_by_suffix: dict[PathSuffix, list[Path]] = defaultdict(list)
        depth = len(split_path(str(directory)))
        for path in self.files:
            *directories, name = split_path(str(path))[depth:]
            self.directory_names.update(directories)
            for start in range(len(directories) + 1):
                for last in (name, name.rpartition(".")[0]):
                    self._files_by_suffix[*directories[start:], last].append(path)

    def find_by_name(self, name: str) -> list[Path]:
        """Return the files whose path ends with `name`, with or without the extension."""
        return self._files_by_suffix.get(split_path(name), [])

    def _match_suffix(self, name: str) -> PathSuffix:
        """Return the longest suffix that a file has. A directory name that exists here is never dropped."""
        parts = split_path(name)
        for start in range(len(parts)):
            if parts[start:] in self._files_by_suffix:
                return () if start and parts[start - 1] in self.directory_names else parts[start:]
        return ()

    def locate(self, names: Sequence[str]) -> dict[str, Path]:
        """Return each name's file. A missing file gets the path where it is expected, for the caller to report."""
        list_siblings = cache(lambda path: {sibling.name.casefold() for sibling in path.resolve().parent.glob("*/")})
        suffixes = {name: self._match_suffix(name) for name in names}
        listed_directories = {parts[-2] for parts in map(split_path, suffixes) if len(parts) > 1}
        for name, suffix in suffixes.items():
            if len(suffix) == 1 and len(parts := split_path(name)) > 1:
                # Its directory is dropped, unless that is a sibling of the file's, or other rows name the file's.
                parent = self._files_by_suffix[suffix][0].parent
                is_listed = parent.name.casefold() in listed_directories - {parts[-2]}
                has_sibling = parent.name.casefold() != parts[-2] and parts[-2] in list_siblings(parent)
                suffixes[name] = () if is_listed or has_sibling else suffix
        shortened = {split_path(name): suffix for name, suffix in suffixes.items() if suffix != split_path(name)}
        claim_counts = Counter(shortened.values())
        have_different_content = cache(
            lambda suffix: len(set(map(compute_content_hash, self._files_by_suffix[suffix]))) > 1
        )
        paths, errors = {}, []
        for name, suffix in suffixes.items():
            paths[name] = self.directory / name.replace("\\", "/")
            if not suffix or os.path.isfile(paths[name]):
                continue
            matches = self._files_by_suffix[suffix]
            if len(matches) > 1 and have_different_content(suffix):
                errors.append(f"{name} could be {' or '.join(map(str, matches[:4]))}")
            elif claim_counts[suffix] > 1:
                errors.append(f"{name} and another path could both be {matches[0]}")
            paths[name] = matches[0]
        if errors:
            remedy = "Give each row enough of its path to tell them apart"
            raise EarmarkError(f"Different files share a name. {remedy}:{format_bullets(errors)}")
        return paths

    def find_unlisted(self, paths: dict[str, Path]) -> list[Path]:
        """Return the files whose names are not among those of `paths`."""
        listed = {split_path(path.name) for path in paths.values()}
        return [path for path in self.files if split_path(path.name) not in listed]
