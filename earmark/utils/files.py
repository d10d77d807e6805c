"""File system helpers: size-limited reads, atomic writes, output names, directory locks and hashes."""

import hashlib
import os
import re
import shutil
import time
import unicodedata
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain, count
from pathlib import Path

import chardet
import xxhash

from earmark.utils.errors import EarmarkError
from earmark.utils.logging import logger

MEGABYTE = 1 << 20
PARTIAL_FILE_PATTERN = f".{'[0-9a-f]' * 12}.partial"  # matches only the temporary names of `write_atomically`
ABANDONED_SECONDS = 3600  # the age at which a partial file is deleted even without a lock
LOCK_FILE = ".earmark.lock"
SIGNATURE = "Made by Earmark"  # in the metadata of the images, audio and models that Earmark writes


def get_home_directory(name: str) -> Path:
    """Return the `data`, `cache` or `runs` directory under EARMARK_HOME, by default the working directory."""
    return Path(os.environ.get("EARMARK_HOME", ".")).expanduser() / name


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            is_oversized = os.fstat(file.fileno()).st_size > max_bytes
            content = b"" if is_oversized else file.read(max_bytes + 1)  # a pipe reports no size
    except OSError as error:
        raise EarmarkError(f"{path}: {error.strerror}. Check the path.") from None
    if is_oversized or len(content) > max_bytes:
        raise EarmarkError(f"{path} is over the limit of {max_bytes // MEGABYTE} MB. Check that it is the right file.")
    return content


def decode_text(content: bytes, source: object) -> str:
    """Decode `content` in its detected encoding, with a warning if that is not ASCII or Unicode."""
    era, has_non_ascii = chardet.EncodingEra.MODERN_WEB, not content.isascii()
    detection = chardet.detect(content, encoding_era=era, max_bytes=len(content) + 1, prefer_superset=has_non_ascii)
    if (encoding := detection["encoding"]) and has_non_ascii and not encoding.lower().startswith("utf"):
        logger.warning(f"{source} is read as {encoding}. If a name looks wrong, save the file as UTF-8.")
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeError:
        raise EarmarkError(f"{source} cannot be decoded as text. Save it as plain text in UTF-8.") from None


@contextmanager
def write_atomically(path: Path, durable: bool = True, scratch_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` only once it is complete.

    It is beside `path`, or in `scratch_directory`, which must be on the same file system. `durable` adds an fsync.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        _remove_abandoned_files(path.parent)
    temporary_path = (scratch_directory or path.parent) / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        yield temporary_path
        if durable and temporary_path.is_file():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if not error.filename or Path(error.filename) == temporary_path:
            error.filename = str(path)
        raise
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, min_age_seconds: float = 0) -> None:
    """Delete the temporary files of killed commands. Unless `directory` is locked, a recent one may be in use."""
    for path in directory.glob(PARTIAL_FILE_PATTERN):
        with suppress(OSError):
            if not min_age_seconds or time.time() - path.stat().st_mtime > min_age_seconds:
                remove_path(path)


@cache
def _remove_abandoned_files(directory: Path) -> None:
    remove_partial_files(directory, ABANDONED_SECONDS)


def has_signature(path: Path, signature: str = SIGNATURE) -> bool:
    """Return whether Earmark wrote a file: `signature` is in its first 512 bytes, or 16 MB for a PDF."""
    with path.open("rb") as file:
        return signature.encode() in file.read(16 * MEGABYTE if path.suffix == ".pdf" else 512)


def find_free_path(path: Path, signature: str = SIGNATURE, reserved_keys: Container[str] = ()) -> Path:
    """Return the first of `path`, name-2, name-3 and so on that does not exist or is a file with `signature`.

    It also avoids each path whose `get_path_key` is reserved.
    """

    def is_free(candidate: Path) -> bool:
        if get_path_key(candidate) in reserved_keys:
            return False
        if not candidate.is_file():
            return not os.path.lexists(candidate)
        return has_signature(candidate, signature)

    alternatives = (path.with_stem(f"{path.stem}-{index}") for index in count(2))
    return next(filter(is_free, chain([path], alternatives)))


def get_path_key(path: Path) -> str:
    """Return a key that is equal for paths that resolve to one file, even on a case-insensitive file system."""
    return str(path.resolve()).casefold()


def write_file(path: Path, content: str | bytes, durable: bool = True, scratch_directory: Path | None = None) -> None:
    with write_atomically(path, durable, scratch_directory) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other commands. The operating system releases the lock if this process is killed."""
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(timeout=0.2)  # `is_locked` holds it briefly
    except Timeout:
        raise EarmarkError(f"Another command is writing {directory}. Wait for it to finish.") from None
    with lock:
        remove_partial_files(directory)
        yield


def is_locked(directory: Path) -> bool:
    from filelock import FileLock, Timeout

    if not ((directory / LOCK_FILE).exists() and os.access(directory / LOCK_FILE, os.W_OK)):
        return False
    try:
        with FileLock(directory / LOCK_FILE).acquire(timeout=0):
            return False
    except Timeout:
        return True


def hash_values(*values: object) -> str:
    """Return 24 hexadecimal digits of the SHA-256 of `values`. Any that is not bytes is hashed by its `repr`."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(value if isinstance(value, bytes) else repr(value).encode())
    return hasher.hexdigest()[:24]


def compute_md5(path: Path, size: int | None = None) -> str:
    """Return the MD5 of a file, or of its first `size` bytes."""
    hasher, size = hashlib.md5(usedforsecurity=False), path.stat().st_size if size is None else size
    with path.open("rb") as file:
        for offset in range(0, size, MEGABYTE):
            hasher.update(file.read(min(MEGABYTE, size - offset)))
    return hasher.hexdigest()


def read_file_samples(path: Path, size: int) -> list[bytes]:
    """Return three evenly spaced 4 kB samples of the first `size` bytes of a file."""
    with path.open("rb", buffering=0) as file:
        return [os.pread(file.fileno(), min(4096, size - start), start) for start in (0, size // 3, 2 * size // 3)]


def compute_partial_hash(path: Path, size: int | None = None) -> str:
    """Hash the size and three samples of a file, or of its first `size` bytes."""
    size = path.stat().st_size if size is None else size
    samples = read_file_samples(path, size)
    has_silent_sample = any(sample[2:] == sample[:-2] for sample in samples)  # which says nothing about the rest
    return compute_md5(path, size) if has_silent_sample else hash_values(size, *samples)


def compute_content_hash(path: Path) -> str:
    """Return a non-cryptographic hash of a whole file, which is many times faster than MD5."""
    hasher = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(MEGABYTE):
            hasher.update(block)
    return hasher.hexdigest()


def sanitize_filename(text: str) -> str:
    """Return `text` as one safe path component of at most 100 bytes. Letters of any script are kept."""
    composed = unicodedata.normalize("NFC", text)
    characters = (char if char in ".-" or unicodedata.category(char)[0] in "LMN" else " " for char in composed)
    name = re.sub(" +", "_", "".join(characters)).strip(".-")
    return name.encode()[:100].decode(errors="ignore") or "_"
