"""Keeps each recording's Audacity labels, Raven table and window scores up to date, unless a user edited them."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from earmark.data.readers.raven import EXPORTED_TITLES
from earmark.survey.discovery import STATE_DIRECTORY
from earmark.survey.recording import Detection, Recording, get_date_directories
from earmark.survey.results import Results
from earmark.survey.store import ExportRecord, Store
from earmark.utils.files import compute_content_hash, sanitize_filename, write_file
from earmark.utils.logging import logger
from earmark.utils.text import quote_label

SUFFIXES = {"audacity": ".txt", "raven": ".Table.1.selections.txt", "scores": ".csv"}
MAX_NAME_BYTES = 255


def _join_name(stem: str, suffix: str) -> str:
    """Return a file name, with `stem` shortened if the name would exceed `MAX_NAME_BYTES`."""
    while len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix


def _get_candidate_paths(kind: str, recording: Recording, results: Results) -> tuple[str, str]:
    """Return an export's usual path within the survey, and the one to use if that is taken."""
    site = sanitize_filename(recording.explicit_site) if recording.explicit_site else results.sites[recording]
    has_site_directory = recording.explicit_site or len(results.site_names) > 1
    directory = Path(kind, site if has_site_directory else "", *get_date_directories(recording.file))
    suffixes = SUFFIXES[kind], f"-{recording.version[:8]}{SUFFIXES[kind]}"
    usual, unique = (str(directory / _join_name(recording.path.stem, suffix)) for suffix in suffixes)
    return usual, unique


def _assign_paths(kind: str, results: Results, is_available: Callable[[Recording], bool]) -> dict[int, list[str]]:
    """Return each recording's candidate paths. After a card's reuse, the audio now on it gets the usual one."""
    paths, claimed = {}, set()
    for recording in sorted(results.recordings, key=lambda recording: (not is_available(recording), -recording.id)):
        usual, unique = _get_candidate_paths(kind, recording, results)
        paths[recording.id] = [unique] if usual.casefold() in claimed else [usual, unique]
        claimed.add(usual.casefold())
    return paths


class Exporter:
    """Writes each recording's exported files. `frequency_range` is that of the model's input, in Hz."""

    def __init__(self, directory: Path, store: Store, frequency_range: tuple[float, float]) -> None:
        self.directory, self.store, self.frequency_range = directory, store, frequency_range

    def _format_labels(self, kind: str, recording: Recording, detections: list[Detection]) -> str:
        if kind == "audacity":
            return "".join(f"{event.start:.6f}\t{event.end:.6f}\t{quote_label(event.tag)}\n" for event in detections)
        nyquist_hz = (recording.timeline.sample_rate or float("inf")) / 2
        low_hz, high_hz = (min(hertz, nyquist_hz) for hertz in self.frequency_range)
        rows: list[Sequence[object]] = [
            [number, "Spectrogram 1", 1, event.start, event.end, low_hz, high_hz, quote_label(event.tag), event.score]
            for number, event in enumerate(detections, 1)
        ]
        return "".join("\t".join(map(str, row)) + "\n" for row in [EXPORTED_TITLES, *rows])

    def register_format_1_files(self, recording: Recording, detections: list[Detection], label: str) -> None:
        """Record the files that survey format 1 wrote. An edited one gets no hash, so it is never replaced."""
        for kind, suffix in SUFFIXES.items():
            file = f"{kind}/{label}{suffix}"
            with suppress(OSError):
                content = (self.directory / file).read_text("utf-8", errors="replace")
                if kind == "scores":
                    self.store.save_scores_table(recording, content)
                is_edited = kind != "scores" and content != self._format_labels(kind, recording, detections)
                file_hash = "" if is_edited else compute_content_hash(self.directory / file)
                self.store.save_export(kind, recording.id, ExportRecord(file, recording.version, file_hash))

    def update(
        self, results: Results, requested_kinds: Collection[str], is_available: Callable[[Recording], bool]
    ) -> None:
        """Write the files of `requested_kinds` for every recording, and refresh all that were written before."""
        for kind in SUFFIXES:
            records = self.store.get_exports(kind)
            if not records and kind not in requested_kinds:
                continue
            paths = _assign_paths(kind, results, is_available)
            existing_ids = {key for key, record in records.items() if (self.directory / record.file).exists()}
            kept = {key: item for key, item in records.items() if not self._delete_if_stale(kind, key, item, paths)}
            pending_ids = (set(paths) if kind in requested_kinds else existing_ids) - set(kept)
            if kind == "scores":
                pending_ids &= self.store.get_scored_ids()
            for recording in results.recordings:
                if recording.id in kept:
                    self._update_edited_file(kind, recording, kept[recording.id], paths[recording.id][0])
            for recording in results.recordings:
                if recording.id in pending_ids:
                    self._write_file(kind, recording, paths[recording.id])
            self.store.commit()

    def _delete_if_stale(self, kind: str, recording_id: int, record: ExportRecord, paths: dict[int, list[str]]) -> bool:
        """Delete an unedited file whose audio or path has changed. Return whether the file is gone."""
        path = self.directory / record.file
        if path.is_file():
            is_current = recording_id in paths and record.file == paths[recording_id][0]
            if is_current and record.version == self.store.recordings[recording_id].version:
                return False
            if compute_content_hash(path) != record.file_hash:
                return False
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()
        self.store.delete_export(kind, recording_id)
        return True

    def _update_edited_file(self, kind: str, recording: Recording, record: ExportRecord, file: str) -> None:
        """Rename an edited file to `file`, since `train` pairs labels with audio by their paths."""
        source, target, updated = self.directory / record.file, self.directory / file, record
        if record.version != recording.version:
            logger.warning(f"{source} was edited, so it is kept, though its recording was processed again.")
            updated = updated._replace(version=recording.version)
        if record.file != file and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            logger.info(f"{source} was edited, and is now {target}.")
            updated = updated._replace(file=file)
        if updated != record:
            self.store.save_export(kind, recording.id, updated)
            self.store.commit()

    def _write_file(self, kind: str, recording: Recording, files: list[str]) -> None:
        """Write to the first of `files` that is unused, or that an interrupted run has just written."""
        if kind == "scores":
            content = self.store.get_scores_table(recording).encode()
        else:
            content = self._format_labels(kind, recording, self.store.get_detections(recording)).encode()
        for file in files:
            if not (path := self.directory / file).exists():
                write_file(path, content, scratch_directory=self.directory / STATE_DIRECTORY)
            elif path.read_bytes() != content:
                continue
            record = ExportRecord(file, recording.version, compute_content_hash(path))
            self.store.save_export(kind, recording.id, record)
            self.store.commit_if_due()
            return
        logger.warning(f"{path} was not written by this survey, so it is kept and not updated.")
