"""Downloads a data set: resumes partial files, verifies checksums, and unpacks archives safely."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath

import requests
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, Retry

import earmark
from earmark.utils.errors import DownloadError, EarmarkError
from earmark.utils.files import MEGABYTE, compute_md5, lock_directory, remove_path
from earmark.utils.logging import create_progress_bar, logger

MAX_RETRIES, BACKOFF_SECONDS = 5, 1.0
RETRY_STATUS_CODES = (429, *range(500, 600))
MAX_ARCHIVE_FILES = 200_000
MAX_COMPRESSION_RATIO = 50  # the official archives have a ratio below 2
ALWAYS_ALLOWED_BYTES = 256 * MEGABYTE  # unpacked, at any compression ratio


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    md5: str | None = None


class _LoggingRetry(Retry):
    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        if response:
            seconds = self.get_retry_after(response) or self.get_backoff_time()
            logger.info(f"The server returned HTTP {response.status}. Retrying in {seconds:.0f} s.")
        super().sleep(response)


def _create_session() -> requests.Session:
    """Return a session that retries after the server's Retry-After delay, or else with exponential backoff."""
    retry = _LoggingRetry(
        MAX_RETRIES, 0, 0, status_forcelist=RETRY_STATUS_CODES, backoff_factor=BACKOFF_SECONDS, raise_on_status=False
    )
    session = requests.Session()
    session.headers.update({"User-Agent": f"earmark/{earmark.__version__}", "Accept-Encoding": "identity"})
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _resume_download(remote: RemoteFile, partial_path: Path) -> None:
    """Append the rest of `remote` to `partial_path`, or restart if the server cannot resume."""
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    with _create_session() as session, session.get(remote.url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == requests.codes.range_not_satisfiable and offset:
            if response.headers.get("Content-Range") != f"bytes */{offset}":  # otherwise the file is complete
                partial_path.unlink()
                _resume_download(remote, partial_path)
            return
        response.raise_for_status()
        offset = offset if response.status_code == requests.codes.partial_content else 0
        total = offset + int(response.headers["Content-Length"]) if "Content-Length" in response.headers else None
        with (
            partial_path.open("ab" if offset else "wb") as file,
            create_progress_bar(remote.name, total, "B", initial=offset, unit_scale=True) as bar,
        ):
            for chunk in response.iter_content(1 << 16):
                bar.update(file.write(chunk))


def fetch_file(remote: RemoteFile, directory: Path) -> Path:
    """Return the path of `remote` in `directory`, after downloading and verifying it if it is missing."""
    path, partial_path = directory / remote.name, directory / f"{remote.name}.part"
    if not path.exists():
        try:
            _resume_download(remote, partial_path)
        except requests.RequestException as error:
            cause = error if isinstance(error, requests.HTTPError) else "the connection failed"
            raise DownloadError(f"Could not download {remote.url}: {cause}. Rerun the command to resume.") from None
        if remote.md5 and compute_md5(partial_path) != remote.md5:
            partial_path.unlink()
            raise EarmarkError(f"{remote.url} has the wrong MD5 checksum, so the download was deleted. Try again.")
        partial_path.replace(path)
    return path


def unpack_archive(archive: Path, directory: Path) -> None:
    """Extract a .zip or .tar.gz. Reject links, paths outside `directory`, and too many files or bytes."""
    remaining_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * archive.stat().st_size)
    file_count = 0

    def prepare_destination(name: str, size: int, is_regular_file: bool = True) -> Path:
        """Count a member against the limits, create its parent directory, and return its path."""
        nonlocal remaining_bytes, file_count
        remaining_bytes, file_count, path = remaining_bytes - size, file_count + 1, directory / name
        is_inside = ".." not in PurePosixPath(name).parts and path.resolve().is_relative_to(directory.resolve())
        if not (is_regular_file and is_inside):
            raise EarmarkError(f"{archive.name} contains {name}, which is a link or is outside the target directory.")
        if remaining_bytes < 0 or file_count > MAX_ARCHIVE_FILES:
            limits = f"{MAX_ARCHIVE_FILES} files or {MAX_COMPRESSION_RATIO} times its compressed size"
            raise EarmarkError(f"{archive.name} is over the limit of {limits}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zip_file:
            for entry in (entry for entry in zip_file.infolist() if not entry.is_dir()):
                path = prepare_destination(entry.filename, entry.file_size)
                with zip_file.open(entry) as source, path.open("wb") as file:
                    shutil.copyfileobj(source, file)
        return
    with tarfile.open(archive, "r:gz") as tar_file:
        for member in (member for member in tar_file if not member.isdir()):
            with prepare_destination(member.name, member.size, member.isfile()).open("wb") as file:
                shutil.copyfileobj(tar_file.extractfile(member), file)  # type: ignore[arg-type]  # never None
        while tar_file.fileobj.read(MEGABYTE):  # gzip verifies its checksum only at the end
            prepare_destination("padding", MEGABYTE)


def install_files(files: Sequence[RemoteFile], directory: Path, verify: Callable[[Path], None]) -> None:
    """Download and unpack `files` into `directory`, which is created only once `verify` accepts its content."""
    if directory.exists():
        logger.info(f"{directory} already exists. Verifying it.")
        return verify(directory)
    staging_directory = directory.with_name(f".{directory.name}.download")
    with lock_directory(staging_directory):
        content_directory = staging_directory / "content"
        content_directory.mkdir(exist_ok=True)
        for remote in files:
            if (done_marker := staging_directory / f"{remote.name}.done").exists():
                continue
            path = fetch_file(remote, staging_directory)
            try:
                if remote.name.endswith((".zip", ".tar.gz")):
                    logger.info(f"Unpacking {remote.name}")
                    unpack_archive(path, content_directory)
                else:
                    shutil.copyfile(path, content_directory / remote.name)
            except (EarmarkError, tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error, EOFError) as error:
                path.unlink()
                raise EarmarkError(f"{remote.url} cannot be unpacked, so the download was deleted: {error}") from None
            done_marker.touch()
            path.unlink()
        try:
            verify(content_directory)
        except EarmarkError as error:
            remedy = f"The downloaded files are in {content_directory}. Delete {staging_directory} to start again."
            raise EarmarkError(f"{error}\n{remedy}") from None
        content_directory.replace(directory)
    remove_path(staging_directory)
