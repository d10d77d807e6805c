"""Names the feature cache's files, and evicts them."""

import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from earmark.audio.io import AudioSource
from earmark.utils.errors import EarmarkError
from earmark.utils.files import MEGABYTE, compute_content_hash, get_home_directory, hash_values, remove_partial_files

DEFAULT_CACHE_GIGABYTES = 20
DAY_SECONDS = 86_400
MAX_UNUSED_DAYS = 30
MAX_INDEX_BYTES = 16 * MEGABYTE
KEY_PATTERN = "[0-9a-f]{24}"

_entries_in_use: set[str] = set()  # by this process


def _get_cache_directory() -> Path:
    return get_home_directory("cache") / "features"


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Return the hash of each file's name and bytes. An index by size and times avoids rereading unchanged files."""
    index_path, hashes = _get_cache_directory() / "index.txt", {}
    with suppress(OSError):
        hashes = dict(re.findall(f"(?m)^({KEY_PATTERN}) ({KEY_PATTERN})$", index_path.read_text("latin-1")))
    stamps = []
    for path in paths:
        status = os.stat(path)
        stamps.append(hash_values(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if new_paths := {stamp: path for stamp, path in zip(stamps, paths, strict=True) if stamp not in hashes}:
        with ThreadPoolExecutor(4) as pool:
            new_hashes = pool.map(lambda path: hash_values(path.name, compute_content_hash(path)), new_paths.values())
            hashes |= zip(new_paths, new_hashes, strict=True)
        with suppress(OSError):  # the index is only an optimisation
            index_path.parent.mkdir(parents=True, exist_ok=True)
            with index_path.open("a") as file:
                if file.tell() > MAX_INDEX_BYTES:
                    file.truncate(0)
                file.write("".join(f"{stamp} {hashes[stamp]}\n" for stamp in new_paths))
    return [hashes[stamp] for stamp in stamps]


def get_entry_paths(sources: Sequence[AudioSource], extractor_key: str) -> list[str]:
    """Return the path of each source's cache entry, and protect those from eviction by this process."""
    directory = _get_cache_directory() / extractor_key
    file_hashes = iter(hash_files([source for source in sources if isinstance(source, Path)]))
    names = (next(file_hashes) if isinstance(source, Path) else source.key for source in sources)
    entries = [f"{directory}{os.sep}{name}.f32" for name in names]
    _entries_in_use.update(entries)
    return entries


def get_entry_size(entry: str) -> int:
    """Return the size in bytes, or 0 if `entry` is missing. Refresh its access time, which a disk may not maintain."""
    try:
        status = os.stat(entry)
    except FileNotFoundError:
        return 0
    if time.time() - status.st_atime > DAY_SECONDS:
        with suppress(OSError):
            os.utime(entry, ns=(time.time_ns(), status.st_mtime_ns))
    return status.st_size


def _get_max_bytes() -> float:
    text = os.environ.get("EARMARK_CACHE_GB", str(DEFAULT_CACHE_GIGABYTES))
    try:
        return float(text) * 1e9
    except ValueError:
        raise EarmarkError(f"EARMARK_CACHE_GB is '{text}'. Set it to a number, such as 20.") from None


def evict_entries(required_bytes: int) -> None:
    """Remove partial files, entries unused for `MAX_UNUSED_DAYS`, and the least recently used over the size limit.

    A concurrent command computes again any entry that it finds missing.
    """
    entries = []
    for directory in (path for path in _get_cache_directory().glob("*/") if re.fullmatch(KEY_PATTERN, path.name)):
        remove_partial_files(directory)
        with suppress(FileNotFoundError):
            for file in os.scandir(directory):
                if re.fullmatch(rf"{KEY_PATTERN}\.f32", file.name):
                    entries.append((file.stat().st_atime, file.stat().st_size, file.path))
    excess_bytes = sum(size for _, size, _ in entries) + required_bytes - _get_max_bytes()
    for access_time, size, entry in sorted(entries):
        is_expired = time.time() - access_time > MAX_UNUSED_DAYS * DAY_SECONDS
        if entry not in _entries_in_use and (excess_bytes > 0 or is_expired):
            excess_bytes -= size
            with suppress(OSError):
                os.unlink(entry)
                os.rmdir(os.path.dirname(entry))  # fails unless it is now empty
