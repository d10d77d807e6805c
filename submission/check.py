"""Finds every problem in a challenge package. It is read in memory: nothing in it is extracted or executed."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from earmark.runs.task import Challenge, find_challenges
from earmark.submission.metadata import SAMPLE_MARK, find_metadata_errors, find_metadata_warnings
from earmark.utils.documents import TypedLoader, parse_yaml
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import MEGABYTE, decode_text, get_home_directory, read_bytes
from earmark.utils.logging import silence_loggers

MAX_SYSTEMS = 4
MAX_PAGES = 5
MAX_BYTES = 256 * MEGABYTE
MAX_FILES = 1000


@dataclass
class Findings:
    """The result of checking a package. Problems make it invalid, and notes do not."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_sample: bool = False


def _read_archive(content: bytes, track: str, findings: Findings) -> dict[str, bytes]:
    """Return a zip's files by their path below the `track` directory, and add its invalid entries to `findings`."""
    files: dict[str, bytes] = {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = archive.infolist()
        if len(entries) > MAX_FILES or sum(entry.file_size for entry in entries) > MAX_BYTES:
            limit = f"{MAX_FILES} files or {MAX_BYTES // MEGABYTE} MB uncompressed"
            raise zipfile.BadZipFile(f"it is over the limit of {limit}")
        roots = set()
        for entry in entries:
            parts = PurePosixPath(entry.filename.replace("\\", "/")).parts
            if not parts or ".." in parts or parts[0] == "/" or ":" in parts[0]:
                findings.problems.append(f"{entry.filename}: the path leads outside the package")
            elif entry.is_dir() or "__MACOSX" in parts or parts[-1] in (".DS_Store", "Thumbs.db"):
                continue
            elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                findings.problems.append(f"{entry.filename}: unsupported compression; zip it again with the default")
            elif track not in parts[:-1][:2]:
                findings.problems.append(f"{entry.filename}: it is not in the {track} directory")
            else:
                depth = 2 if parts[1] == track else 1
                roots.add(parts[:depth])
                if (name := "/".join(parts[depth:])) in files:
                    findings.problems.append(f"{name}: it is in the package twice")
                with archive.open(entry) as file:
                    files[name] = file.read(entry.file_size)  # bounds decompression even if the declared size is wrong
        if len(roots) > 1:
            findings.problems.append(f"There is more than one {track} directory")
    return files


class _PackageChecker:
    """Checks the names and content of a package's files, and adds what it finds to `findings`."""

    def __init__(
        self, files: dict[str, bytes], challenge: type[Challenge], expected_clips: list[str] | None, findings: Findings
    ) -> None:
        self.files, self.challenge, self.expected_clips, self.findings = files, challenge, expected_clips, findings
        self.unchecked_names = set(files)

    def check_files(self) -> None:
        problems, notes, track = self.findings.problems, self.findings.notes, self.challenge.track
        labels = sorted({name.partition("/")[0] for name in self.files if "/" in name})
        if not 1 <= len(labels) <= MAX_SYSTEMS:
            problems.append(f"There are {len(labels)} system directories in {track}/; there must be 1 to {MAX_SYSTEMS}")
        team_labels = {label.rpartition("_")[0] for label in labels}
        if len(team_labels) > 1:
            problems.append(f"The labels must differ only in their number: {format_names(labels)}")
        for label in labels:
            if not re.fullmatch(rf"[^_./\s]+_[^_./\s]+_{track}_[1-{MAX_SYSTEMS}]", label):
                problems.append(f"{label}: a label is Lastname_INST_{track}_N, with N from 1 to 4, and has no dots")
            for name in self.challenge.list_output_names(label):
                self._check_file(f"{label}/", name, self._find_output_errors)
            self._check_file(f"{label}/", f"{label}.meta.yaml", self._find_metadata_errors)
        if any(name.lower().endswith(".pdf") and "/" not in name for name in self.files):
            team_label = min(team_labels, default=f"Lastname_INST_{track}")
            self._check_file("", f"{team_label}.technical_report.pdf", self._find_report_errors)
        else:
            notes.append(f"The technical report (at most {MAX_PAGES} pages) is missing. `package --report` adds it.")
        problems += [f"{name}: it does not belong in the package" for name in sorted(self.unchecked_names)]

    def _check_file(self, prefix: str, expected_name: str, find_errors: Callable[[str], Iterator[str]]) -> None:
        """Add the errors of the file `prefix + expected_name` to the findings.

        If it is missing, a file beside it with the same suffix is checked, so that renaming it reveals no new errors.
        """
        name, problems = prefix + expected_name, self.findings.problems
        if name not in self.files:
            pattern = f"{re.escape(prefix)}[^/]*{re.escape(PurePosixPath(expected_name).suffix)}"
            candidates = [other for other in sorted(self.unchecked_names) if re.fullmatch(pattern, other)]
            if not candidates:
                problems.append(f"{name} is missing")
                return
            name = candidates[0]
            problems.append(f"{name}: it must be named {expected_name}")
        self.unchecked_names.discard(name)
        try:
            for message in find_errors(name):
                problems.append(f"{name}: {message}")
        except EarmarkError as error:  # an unreadable file is one more problem, and the other files are still checked
            problems.append(str(error))

    def _find_output_errors(self, name: str) -> Iterator[str]:
        clips, errors, warnings = self.challenge.check_output(name, self.files[name], self.expected_clips)
        self.findings.notes += [f"{name}: {warning}" for warning in warnings]
        yield from errors
        self.expected_clips = self.expected_clips or clips  # the systems must at least agree with each other

    def _find_metadata_errors(self, name: str) -> Iterator[str]:
        document = parse_yaml(decode_text(self.files[name], name), name, TypedLoader)
        if SAMPLE_MARK.encode() in self.files[name]:
            self.findings.is_sample = True
            self.findings.notes.append(f"{name} is from a sample run, and may have placeholders. Do not submit it.")
        label = name.partition("/")[0]
        self.findings.notes += [f"{name}: {warning}" for warning in find_metadata_warnings(document, label)]
        yield from find_metadata_errors(document, label)

    def _find_report_errors(self, name: str) -> Iterator[str]:
        from pypdf import PdfReader

        try:
            with silence_loggers("pypdf"):
                page_count = len(PdfReader(io.BytesIO(self.files[name])).pages)
        except Exception as error:  # pypdf raises many exception types on a damaged file
            yield f"it cannot be read as a PDF ({error})"
        else:
            if not 1 <= page_count <= MAX_PAGES:
                yield f"it has {page_count} pages, and the limit is {MAX_PAGES}"


def check_content(content: bytes, challenge: type[Challenge], expected_clips: list[str] | None = None) -> Findings:
    """Return the findings for the bytes of a zip. Its outputs must cover `expected_clips`, if they are given."""
    findings = Findings()
    try:
        files = _read_archive(content, challenge.track, findings)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, OSError) as error:
        findings.problems.append(f"The package cannot be read as a zip: {error}")
    else:
        _PackageChecker(files, challenge, expected_clips, findings).check_files()
    return findings


def check_package(archive_path: Path, data_directory: Path | None = None) -> Findings:
    """Return the findings for a zip. Its clips are checked against `data_directory`, by default the download."""
    content, challenges = read_bytes(archive_path, MAX_BYTES), list(find_challenges().values())
    # A zip stores its paths uncompressed, so its track can be found without parsing it.
    challenge = max(challenges, key=lambda challenge: content.count(f"_{challenge.track}_".encode()))
    if data_directory is None:
        findings = check_content(content, challenge)
        data_directory = get_home_directory("data") / challenge.download_name
        if findings.is_sample or not data_directory.is_dir():
            findings.notes.append("The list of clips is not checked. Give --data to check it.")
            return findings
    return check_content(content, challenge, challenge.list_evaluation_clips(data_directory))
