"""Migrates survey format 1, which stored one JSON record for each recording and no fingerprint of its audio."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path

from earmark.audio.metadata import Metadata
from earmark.survey.clock import find_name_times
from earmark.survey.discovery import STATE_DIRECTORY, FileState
from earmark.survey.exports import Exporter
from earmark.survey.inference import Analysis
from earmark.survey.recording import Detection, LegacyIdentity, Recording, Timeline, get_site_directory
from earmark.survey.store import Settings, Store
from earmark.utils.errors import EarmarkError
from earmark.utils.files import compute_partial_hash, hash_values
from earmark.utils.logging import logger

SETTINGS_PATH = Path(STATE_DIRECTORY, "settings.json")
MAX_SCORE_ERROR, MAX_DURATION_ERROR_SECONDS = 1.5e-4, 0.1
WINDOW_SECONDS = 10  # events in a file's last window change when the file grows


def read_settings(directory: Path) -> tuple[Settings, float | None] | None:
    """Return the settings and the calibration of a format 1 survey, if `directory` has one."""
    if not (path := directory / SETTINGS_PATH).is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        return Settings(stored["model"], stored["thresholds"], id=stored["id"]), stored["calibration_db"]
    except ValueError, KeyError, TypeError:
        raise EarmarkError(f"{path} is damaged. Restore it, or give another --out.") from None


def _read_record(path: Path) -> tuple[Recording, list[Detection], str]:
    """Return a record's recording, its events, and the stem of its label files."""
    record = json.loads(path.read_bytes())
    key, file, label, stamp, began, seconds = (
        record["recording"][field] for field in ("key", "file", "label", "stamp", "began", "seconds")
    )
    start_time, name, stem = datetime.fromisoformat(began) if began else None, Path(file).name, Path(file).stem
    recording = Recording(file, key, None, Timeline(seconds))
    recording.legacy = [LegacyIdentity(key, str(start_time or name), name, int(stamp.split()[0]))]
    if find_name_times(stem):
        recording.timed_stem = stem
    else:
        recording.metadata = Metadata(creation_time=start_time)
    return recording, [Detection(*event) for event in record["events"]], label


def import_records(directory: Path, store: Store, exporter: Exporter, calibration_db: float | None) -> None:
    """Add every record to `store`, including those that format 1 set aside when their path was reused."""
    state_directory, records = directory / STATE_DIRECTORY, dict[str, tuple[Recording, list[Detection], str]]()
    for path in [*sorted(state_directory.glob("recordings/*.json")), *sorted(state_directory.glob("replaced/*.json"))]:
        try:
            records.setdefault(path.stem, _read_record(path))
        except ValueError, KeyError, TypeError:
            logger.warning(f"{path} is damaged. Survey its recording again.")
    index = LegacyIndex(store)
    # Of a recording that format 1 counted twice, the longest version is kept, and then one whose file exists.
    ordered = sorted(records.values(), key=lambda item: (-item[0].timeline.seconds, not os.path.exists(item[0].file)))
    for recording, detections, label in ordered:
        recording.calibration_db = calibration_db
        store.save_recording(recording)
        exporter.register_format_1_files(recording, detections, label)
        if originals := index.find_by_events(recording.file, recording.timeline.seconds, detections):
            original = originals[0]
            original.merge_from(recording)
            store.merge_recordings(recording, original)
            store.save_recording(original)
        else:
            store.save_detections(recording, detections)
            index.add(recording)
    logger.info(f"Migrated {len(store.recordings)} recording(s) from survey format 1.")


def archive_records(directory: Path) -> None:
    """Move the migrated records to `format-1`. The settings go last, so an interrupted call is repeated."""
    state_directory = directory / STATE_DIRECTORY
    (archive := state_directory / "format-1").mkdir(exist_ok=True)
    for path in (directory / "replaced.csv", *(state_directory / name for name in ("recordings", "replaced"))):
        with suppress(FileNotFoundError):
            path.replace(archive / path.name)
    (directory / SETTINGS_PATH).replace(archive / SETTINGS_PATH.name)


def _have_same_events(first: list[Detection], second: list[Detection], end: float) -> bool:
    """Return whether two lists have the same events up to `end`, and at least one."""
    first, second = ([event for event in events if event.end <= end] for events in (first, second))
    return 0 < len(first) == len(second) and all(
        one._replace(score=0) == other._replace(score=0) and abs(one.score - other.score) < MAX_SCORE_ERROR
        for one, other in zip(first, second, strict=True)
    )


def _get_name_key(file: str) -> tuple[str, ...]:
    return *get_site_directory(file)[-1:], Path(file).stem


def _has_legacy_bytes(state: FileState, identity: LegacyIdentity, get_hash: Callable[[int], str]) -> bool:
    """Return whether the file is that of `identity`, or starts with it."""
    return identity.size <= state.size and hash_values(identity.key_text, get_hash(identity.size)) == identity.key


class LegacyIndex:
    """Matches other audio to the migrated recordings whose files have not been found yet."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._by_name: defaultdict[object, list[Recording]] = defaultdict(list)  # by file name, and by `_get_name_key`
        self._by_size: defaultdict[int, list[Recording]] = defaultdict(list)
        for recording in store.recordings.values():
            if recording.audio_hash is None:
                self.add(recording)

    def add(self, recording: Recording) -> None:
        for key in (_get_name_key(recording.file), *{identity.name for identity in recording.legacy}):
            self._by_name[key].append(recording)
        if not self._read_unchanged_file(recording):  # otherwise its own file will identify it
            for size in {identity.size for identity in recording.legacy}:
                self._by_size[size].append(recording)

    def _filter_unidentified(self, recordings: list[Recording]) -> list[Recording]:
        return [item for item in recordings if item.audio_hash is None and item.id in self.store.recordings]

    @staticmethod
    def _read_unchanged_file(recording: Recording) -> FileState | None:
        with suppress(OSError):
            state = FileState.from_path(recording.path)
            get_hash = partial(compute_partial_hash, state.path)
            if any(_has_legacy_bytes(state, identity, get_hash) for identity in recording.legacy):
                return state
        return None

    def find_unchanged_files(self) -> list[FileState]:
        """Return the files that still hold a migrated recording at its stored path."""
        recordings = self._filter_unidentified(list(self.store.recordings.values()))
        return sorted(set(filter(None, map(self._read_unchanged_file, recordings))))

    def find_by_events(self, file: str, seconds: float, detections: list[Detection]) -> list[Recording]:
        """Return the recordings with the same stem and site that are a conversion or a partial copy of a file."""
        versions = []
        for stored in self._filter_unidentified(self._by_name[_get_name_key(file)]):
            stored_detections = self.store.get_detections(stored)
            if abs(stored.timeline.seconds - seconds) > MAX_DURATION_ERROR_SECONDS:
                end = min(seconds, stored.timeline.seconds) - WINDOW_SECONDS
                is_version = stored.file == file and _have_same_events(detections, stored_detections, end)
            elif detections or stored_detections:
                is_version = _have_same_events(detections, stored_detections, float("inf"))
            else:
                is_version = stored.path.parent == Path(file).parent and stored.file != file
            versions += [stored] if is_version else []
        return versions

    def find_versions(self, state: FileState, analysis: Analysis) -> list[Recording]:
        """Return the migrated recordings of which a decoded file is a version. Silent files need the same name."""
        versions = self.find_by_events(state.file, analysis.timeline.seconds, analysis.detections)
        candidates = self._by_name[state.path.name] + (self._by_size[state.size] if analysis.fingerprint.anchor else [])
        get_hash = cache(partial(compute_partial_hash, state.path))
        with suppress(OSError):
            for recording in self._filter_unidentified(candidates):
                if any(_has_legacy_bytes(state, identity, get_hash) for identity in recording.legacy):
                    versions.append(recording)
        return versions
