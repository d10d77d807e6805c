"""A survey's SQLite database. Every table, label file and report is written from it."""

import json
import os
import sqlite3
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from earmark.audio.fingerprint import Fingerprint
from earmark.survey.discovery import STATE_DIRECTORY, FileState
from earmark.survey.recording import Detection, Failure, Recording
from earmark.utils.errors import EarmarkError

FORMAT_VERSION = 2
DATABASE_PATH = Path(STATE_DIRECTORY, "survey.sqlite")
COMMIT_INTERVAL_SECONDS = 1  # a commit waits for the disk, which takes longer than processing a short file
# Paths are stored as bytes, since a file name need not be valid Unicode.
SCHEMA = f"""
CREATE TABLE settings (document TEXT NOT NULL);
CREATE TABLE recordings (id INTEGER PRIMARY KEY AUTOINCREMENT, document TEXT NOT NULL);
CREATE TABLE fingerprints (
    recording_id INTEGER PRIMARY KEY REFERENCES recordings ON DELETE CASCADE,
    lookup_key TEXT NOT NULL, audio_hash TEXT NOT NULL, anchor TEXT, level_profile BLOB NOT NULL, prefix BLOB NOT NULL
);
CREATE INDEX fingerprints_by_key ON fingerprints (lookup_key);
CREATE TABLE events (
    recording_id INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
    start REAL NOT NULL, end REAL NOT NULL, tag TEXT NOT NULL, score REAL NOT NULL, level_db REAL NOT NULL
);
CREATE INDEX events_by_recording ON events (recording_id);
CREATE TABLE scores (recording_id INTEGER PRIMARY KEY REFERENCES recordings ON DELETE CASCADE, csv_zlib BLOB NOT NULL);
CREATE TABLE files (
    file BLOB, size INTEGER, modified_ns TEXT, changed_ns TEXT, partial_hash TEXT, file_hash TEXT, audio_hash TEXT,
    recording_id INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE, PRIMARY KEY (file, file_hash)
);
CREATE INDEX files_by_partial_hash ON files (partial_hash);
CREATE INDEX files_by_file_hash ON files (file_hash);
CREATE INDEX files_by_recording ON files (recording_id);
CREATE TABLE failures (file BLOB PRIMARY KEY, message BLOB NOT NULL, explicit_site TEXT, partial_hash TEXT);
CREATE TABLE exports (
    kind TEXT, recording_id INTEGER, file BLOB, version TEXT, file_hash TEXT, PRIMARY KEY (kind, recording_id)
);
PRAGMA user_version = {FORMAT_VERSION};
"""
_RECORDING = TypeAdapter(Recording)


@dataclass(frozen=True)
class Settings:
    """A survey's stored settings. `model` is a hash of the weights, and a browser stores the marks under `id`."""

    model: str
    thresholds: list[float]
    timezone: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class FileRecord(NamedTuple):
    """A file that was found to hold a recording. Its `audio_hash` differs if it is an incomplete or lossy copy."""

    state: FileState
    file_hash: str
    audio_hash: str
    recording_id: int


class ExportRecord(NamedTuple):
    """A written label or score file, relative to the survey. `version` identifies the audio that it describes."""

    file: str
    version: str
    file_hash: str


class Store:
    """The database. `recordings` mirrors its table in order of addition; `files` has each path's newest record."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._execute, self._commit_time = connection, connection.execute, -np.inf
        self.recordings = {
            recording_id: _RECORDING.validate_python(json.loads(document) | {"id": recording_id})
            for recording_id, document in self._execute("SELECT id, document FROM recordings ORDER BY id")
        }
        self.files = {record.state.file: record for record in self._select_files("TRUE")}

    def commit(self) -> None:
        self._connection.commit()
        self._commit_time = time.monotonic()

    def commit_if_due(self) -> None:
        if time.monotonic() - self._commit_time > COMMIT_INTERVAL_SECONDS:
            self.commit()

    def get_settings(self) -> Settings | None:
        row = self._execute("SELECT document FROM settings").fetchone()
        return Settings(**json.loads(row[0])) if row else None

    def save_settings(self, settings: Settings) -> None:
        self._execute("REPLACE INTO settings (rowid, document) VALUES (1, ?)", [json.dumps(asdict(settings))])

    def save_recording(self, recording: Recording) -> None:
        """Update a recording, or insert it and set its `id`."""
        document = json.dumps(asdict(recording), default=datetime.isoformat)
        if recording.id:
            self._execute("UPDATE recordings SET document = ? WHERE id = ?", [document, recording.id])
        else:
            recording.id = self._execute("INSERT INTO recordings (document) VALUES (?)", [document]).lastrowid or 0
        self.recordings[recording.id] = recording

    def merge_recordings(self, source: Recording, target: Recording) -> None:
        """Delete `source`, and transfer its files and those exports that `target` lacks."""
        for record in self._select_files("recording_id = ?", source.id):
            if self.files[record.state.file] == record:
                self.files[record.state.file] = record._replace(recording_id=target.id)
        for table in ("files", "exports"):
            statement = f"UPDATE OR IGNORE {table} SET recording_id = ? WHERE recording_id = ?"
            self._execute(statement, [target.id, source.id])
        self._execute("DELETE FROM recordings WHERE id = ?", [source.id])
        del self.recordings[source.id]

    def get_detections(self, recording: Recording) -> list[Detection]:
        query = "SELECT start, end, tag, score, level_db FROM events WHERE recording_id = ? ORDER BY rowid"
        return [Detection(*row) for row in self._execute(query, [recording.id])]

    def save_detections(self, recording: Recording, detections: list[Detection]) -> None:
        self._execute("DELETE FROM events WHERE recording_id = ?", [recording.id])
        rows = ((recording.id, *detection) for detection in detections)
        self._connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", rows)

    def find_recordings(self, lookup_key: str) -> list[Recording]:
        rows = self._execute("SELECT recording_id FROM fingerprints WHERE lookup_key = ?", [lookup_key])
        return [self.recordings[recording_id] for (recording_id,) in rows]

    def get_fingerprint(self, recording: Recording) -> Fingerprint:
        query = "SELECT audio_hash, prefix, anchor FROM fingerprints WHERE recording_id = ?"
        return Fingerprint(*self._execute(query, [recording.id]).fetchone())

    def get_level_profile(self, recording: Recording) -> NDArray[np.float16]:
        query = "SELECT level_profile FROM fingerprints WHERE recording_id = ?"
        return np.frombuffer(self._execute(query, [recording.id]).fetchone()[0], np.float16)

    def save_fingerprint(
        self, recording: Recording, lookup_key: str, fingerprint: Fingerprint, level_profile: NDArray[np.float16]
    ) -> None:
        values = [fingerprint.audio_hash, fingerprint.anchor, level_profile.tobytes(), fingerprint.prefix]
        self._execute("REPLACE INTO fingerprints VALUES (?, ?, ?, ?, ?, ?)", [recording.id, lookup_key, *values])

    def get_scored_ids(self) -> set[int]:
        return {recording_id for (recording_id,) in self._execute("SELECT recording_id FROM scores")}

    def get_scores_table(self, recording: Recording) -> str:
        (content,) = self._execute("SELECT csv_zlib FROM scores WHERE recording_id = ?", [recording.id]).fetchone()
        return zlib.decompress(content).decode()

    def save_scores_table(self, recording: Recording, table: str) -> None:
        self._execute("REPLACE INTO scores VALUES (?, ?)", [recording.id, zlib.compress(table.encode(), 1)])

    def _select_files(self, condition: str, *parameters: object) -> Iterator[FileRecord]:
        """Yield the file records that meet the SQL `condition`, oldest first."""
        rows = self._execute(f"SELECT * FROM files WHERE {condition} ORDER BY rowid", parameters)
        for file, size, modified, changed, partial_hash, *rest in rows:
            yield FileRecord(FileState(os.fsdecode(file), size, int(modified), int(changed), partial_hash), *rest)

    def find_file_by_hash(self, file_hash: str) -> FileRecord | None:
        return next(self._select_files("file_hash = ?", file_hash), None)

    def has_partial_hash(self, partial_hash: str) -> bool:
        return bool(self._execute("SELECT 1 FROM files WHERE partial_hash = ?", [partial_hash]).fetchone())

    def save_file(self, record: FileRecord) -> None:
        file, size, modified, changed, partial_hash = record.state
        row = [os.fsencode(file), size, str(modified), str(changed), partial_hash, *record[1:]]
        self._execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        self.files[file] = record

    def get_failures(self) -> list[Failure]:
        rows = self._execute("SELECT file, message, explicit_site FROM failures ORDER BY file")
        return [Failure(os.fsdecode(file), os.fsdecode(message), site) for file, message, site in rows]

    def find_failed_files(self, partial_hash: str | None) -> list[str]:
        rows = self._execute("SELECT file FROM failures WHERE partial_hash = ?", [partial_hash])
        return [os.fsdecode(file) for (file,) in rows]

    def save_failure(self, failure: Failure, partial_hash: str | None) -> None:
        row = [os.fsencode(failure.file), os.fsencode(failure.message), failure.explicit_site, partial_hash]
        self._execute("REPLACE INTO failures VALUES (?, ?, ?, ?)", row)

    def delete_failure(self, file: str) -> None:
        self._execute("DELETE FROM failures WHERE file = ?", [os.fsencode(file)])

    def get_exports(self, kind: str) -> dict[int, ExportRecord]:
        rows = self._execute("SELECT recording_id, file, version, file_hash FROM exports WHERE kind = ?", [kind])
        return {recording_id: ExportRecord(os.fsdecode(file), *rest) for recording_id, file, *rest in rows}

    def save_export(self, kind: str, recording_id: int, record: ExportRecord) -> None:
        row = [kind, recording_id, os.fsencode(record.file), record.version, record.file_hash]
        self._execute("REPLACE INTO exports VALUES (?, ?, ?, ?, ?)", row)

    def delete_export(self, kind: str, recording_id: int) -> None:
        self._execute("DELETE FROM exports WHERE kind = ? AND recording_id = ?", [kind, recording_id])


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Open or create the database. The caller holds the directory's lock. Uncommitted changes are rolled back."""
    path = directory / DATABASE_PATH
    path.parent.mkdir(exist_ok=True)
    try:
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            # The default rollback journal, unlike a write-ahead log, also works on a network drive.
            connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;")
            connection.autocommit = False
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                remedy = "Upgrade to open it."
                raise EarmarkError(f"{directory} has survey format {version}, from a later Earmark. {remedy}")
            if not version:
                connection.executescript(SCHEMA)
            yield Store(connection)
    except sqlite3.DatabaseError as error:
        is_operational = isinstance(error, sqlite3.OperationalError)
        remedy = "Correct that and run the command again." if is_operational else "Restore it, or give another --out."
        raise EarmarkError(f"{path} cannot be used: {error}. {remedy}") from None
