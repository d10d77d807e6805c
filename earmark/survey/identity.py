"""Decides which recording each file holds, so that a recording counts once whatever its path or format."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from earmark.audio.metadata import Metadata
from earmark.survey.clock import find_name_times, get_part_number
from earmark.survey.discovery import FileState
from earmark.survey.inference import Analysis
from earmark.survey.migration import LegacyIndex
from earmark.survey.recording import Recording, Timeline, get_site_directory
from earmark.survey.store import FileRecord, Store
from earmark.utils.files import compute_content_hash

LOSSLESS_SUFFIXES = (".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".caf", ".au", ".flac", ".wv", ".ape")
MAX_CODEC_PADDING_SECONDS, MAX_FRAGMENT_SECONDS = 0.2, 2
MAX_CODEC_ERROR_DB, MAX_STRICT_ERROR_DB = 1, 0.07  # two microphones differ by more than the second


def _get_nominal_time(metadata: Metadata, stem: str) -> datetime | None:
    time = metadata.start_time or next(iter(find_name_times(stem)), metadata.creation_time)
    return time and time.replace(tzinfo=None)


def _get_lookup_key(anchor: str | None, metadata: Metadata, path: Path) -> str:
    """Return `anchor`. Audio without a signal has none, so its time and part number must identify it."""
    return anchor or f"{_get_nominal_time(metadata, path.stem)} {get_part_number(path.stem)}"


def _is_lossless(path: Path) -> bool:
    return path.suffix.lower() in LOSSLESS_SUFFIXES


def _is_incomplete(timeline: Timeline) -> bool:
    """Return whether the audio is truncated, has gaps, or ends in zeros, as a copy into preallocated space does."""
    has_zero_tail = [end for _, end in timeline.dead_intervals] == [timeline.seconds]
    return timeline.is_truncated or bool(timeline.gaps) or has_zero_tail


def _have_same_levels(first: NDArray[np.float16], second: NDArray[np.float16], max_error_db: float) -> bool:
    """Return whether two level profiles agree within a median of `max_error_db`, apart from a codec's small gain."""
    length = min(len(first), len(second))
    levels = np.array([first[:length], second[:length]], np.float64)
    levels = levels[:, levels.min(0) > levels.max() - 80]  # digital silence agrees with itself
    if levels.shape[1] < 10 or not np.ptp(levels, axis=1).all():
        return False
    differences = levels[0] - levels[1]
    gain_db = np.median(differences)
    error_db = np.median(abs(differences - gain_db))
    return bool(abs(gain_db) < 1 and error_db < max_error_db and np.corrcoef(levels).min() > 0.9)


class Catalog:
    """Links files to the recordings in `store`. In each method, `site` is the value of --site.

    That replaces a recording's explicit site only if `can_reassign` is set.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.legacy = store, LegacyIndex(store)
        self._states: dict[str, FileState | None] = {}
        self.can_reassign, self._hash_file = False, cache(compute_content_hash)
        self._linked_files: defaultdict[int, set[str]] = defaultdict(set)  # by recording, in this command
        self._ids_by_stem = defaultdict(set)
        for recording in store.recordings.values():
            self._ids_by_stem[recording.path.stem].add(recording.id)

    def _get_state(self, file: str) -> FileState | None:
        if file not in self._states:
            self._states[file] = None
            with suppress(OSError):
                self._states[file] = FileState.from_path(Path(file))
        return self._states[file]

    def _get_current_record(self, file: str) -> FileRecord | None:
        record = self.store.files.get(file)
        return record if record and record.state == self._get_state(file) else None

    def holds_recording(self, file: str, recording: Recording) -> bool:
        """Return whether `file` now holds exactly the audio of `recording`."""
        record = self._get_current_record(file)
        return record is not None and (record.recording_id, record.audio_hash) == (recording.id, recording.audio_hash)

    def is_available(self, recording: Recording) -> bool:
        return self.holds_recording(recording.file, recording)

    def get_recording(self, file: str) -> Recording | None:
        """Return the recording of which `file` now holds a version."""
        record = self._get_current_record(file)
        return self.store.recordings[record.recording_id] if record else None

    def find_recordings(self, file: str) -> list[Recording]:
        """Return the recording that `file` now holds, or else all that were last found at that path."""
        if recording := self.get_recording(file):
            return [recording]
        return [recording for recording in self.store.recordings.values() if recording.file == file]

    def find_record(self, state: FileState) -> FileRecord | None:
        """Return a record of the same bytes, if they were processed before."""
        self._states[state.file] = state
        if (record := self._get_current_record(state.file)) or not self.store.has_partial_hash(state.partial_hash):
            return record
        return self.store.find_file_by_hash(self._hash_file(state.path))

    def link_known_file(self, state: FileState, site: str | None) -> Recording | None:
        """Return the recording of a file whose bytes were processed before, unless it must be decoded again."""
        if not (record := self.find_record(state)):
            return None
        known = self.store.recordings[record.recording_id]
        if record.audio_hash != known.audio_hash and _is_lossless(state.path) > _is_lossless(known.path):
            return None  # the original of a lossy copy is back
        if record.state == state and site in (None, known.explicit_site):
            return known
        anchor = self.store.get_fingerprint(known).anchor
        related = self.store.find_recordings(_get_lookup_key(anchor, known.metadata, state.path))
        candidates = [other for other in related if other.audio_hash == known.audio_hash]
        if self._is_same_file(known, state):
            candidates.append(known)
        if not (matches := self._filter_by_site(candidates, state, site, bool(anchor))):
            return None
        self._link_file(matches[0], record._replace(state=state), site)
        return matches[0]

    def _is_same_file(self, recording: Recording, state: FileState) -> bool:
        """Return whether the recording's file is that of `state`, unchanged or renamed."""
        if recording.file == state.file:
            return self.is_available(recording)
        record = self.store.files.get(recording.file)
        is_in_same_directory = get_site_directory(recording.file) == get_site_directory(state.file)
        has_same_time = record is not None and record.state.modified_ns == state.modified_ns
        return is_in_same_directory and has_same_time and not self._get_state(recording.file)

    def _is_same_site(self, recording: Recording, state: FileState, site: str | None, has_signal: bool) -> bool:
        if site and recording.explicit_site:
            if site == recording.explicit_site or self._is_same_file(recording, state):
                return True
            # Only a command with nothing but known audio can mean a second site, and only if both files exist.
            return has_signal and not (self.can_reassign and self.is_available(recording))
        if has_signal:  # two microphones never give the same samples
            return True
        previous, current = get_site_directory(recording.file), get_site_directory(state.file)
        return previous == current or (previous[-1:] == current[-1:] and not self.is_available(recording))

    def _filter_by_site(
        self, candidates: list[Recording], state: FileState, site: str | None, has_signal: bool
    ) -> list[Recording]:
        matches = [recording for recording in candidates if self._is_same_site(recording, state, site, has_signal)]
        matches.sort(key=lambda item: (item.explicit_site != site, item.file != state.file, self.is_available(item)))
        return matches

    def _link_file(self, recording: Recording, record: FileRecord, site: str | None) -> None:
        if site and (self.can_reassign or not recording.explicit_site):
            recording.explicit_site = site
        if not recording.timed_stem and find_name_times(record.state.path.stem):
            recording.timed_stem = record.state.path.stem
        self.store.save_recording(recording)
        self.store.save_file(record._replace(recording_id=recording.id))
        self._linked_files[recording.id].add(record.state.file)

    def add_analysis(self, state: FileState, analysis: Analysis, site: str | None) -> Recording:
        """Store a decoded file as a new recording, as a copy of a stored one, or as a better version of one."""
        self._states[state.file] = state
        fingerprint = analysis.fingerprint
        lookup_key = _get_lookup_key(fingerprint.anchor, analysis.metadata, state.path)
        versions = self._find_versions(state, analysis, lookup_key, site)
        recording = versions[0] if versions else Recording(state.file, "", None, analysis.timeline)
        if analysis.metadata.reliability >= recording.metadata.reliability:
            recording.metadata = analysis.metadata
        if self._is_better_version(state, analysis, recording):
            recording.is_removed &= not _is_incomplete(recording.timeline)
            recording.former_ids += [recording.content_id] if recording.content_id else []
            recording.content_id, recording.audio_hash = fingerprint.content_id, fingerprint.audio_hash
            recording.timeline = analysis.timeline
            self._save_recording(recording)
            self.store.save_detections(recording, analysis.detections)
            self.store.save_fingerprint(recording, lookup_key, fingerprint, analysis.level_profile)
        if analysis.scores_table and recording.audio_hash == fingerprint.audio_hash:
            self.store.save_scores_table(recording, analysis.scores_table)
        for version in versions[1:]:
            if version.audio_hash is None or version.explicit_site == recording.explicit_site:
                recording.merge_from(version)
                self.store.merge_recordings(version, recording)
        self._link_file(recording, FileRecord(state, analysis.file_hash, fingerprint.audio_hash, recording.id), site)
        return recording

    def _find_versions(
        self, state: FileState, analysis: Analysis, lookup_key: str, site: str | None
    ) -> list[Recording]:
        """Return the stored recordings that are the same recording as `analysis`, the best match first."""
        has_signal, recordings = bool(analysis.fingerprint.anchor), self.store.recordings
        with_same_key = self.store.find_recordings(lookup_key)
        audio_hash, name = analysis.fingerprint.audio_hash, state.path.name
        with_same_stem = [recordings[key] for key in self._ids_by_stem[state.path.stem] if key in recordings]
        at_same_path = [other for other in with_same_stem if other.file == state.file and other not in with_same_key]
        exact = [other for other in with_same_key if other.audio_hash == audio_hash]
        partial = [
            other
            for other in with_same_key + at_same_path
            if other.audio_hash not in (None, audio_hash) and self._is_partial_copy(state, analysis, other)
        ]
        converted = [
            other
            for other in with_same_stem
            if other.audio_hash not in (None, audio_hash)
            and not other.file.endswith(name)
            and (not site or other.explicit_site in (None, site))
            and self._is_conversion(state, analysis, other)
        ]
        versions = self._filter_by_site(exact, state, site, has_signal)
        versions += self._filter_by_site(partial, state, site, has_signal)
        versions += converted + self.legacy.find_versions(state, analysis)
        return list({version.id: version for version in versions}.values())

    def _is_partial_copy(self, state: FileState, analysis: Analysis, stored: Recording) -> bool:
        """Return whether one of the two is an incomplete copy of the other."""
        fingerprint = self.store.get_fingerprint(stored)
        shorter, longer = sorted([stored.timeline, analysis.timeline], key=lambda timeline: timeline.monitored_seconds)
        if not fingerprint.prefix:  # too short to compare
            is_incomplete = stored.timeline.is_truncated or (fingerprint.anchor and _is_incomplete(stored.timeline))
            is_fragment = bool(is_incomplete) and stored.timeline.monitored_seconds < MAX_FRAGMENT_SECONDS
            return is_fragment and stored.file == state.file and longer is analysis.timeline
        if shorter.monitored_seconds == longer.monitored_seconds or not fingerprint.shares_prefix(analysis.fingerprint):
            return False
        # A format that states no length does not reveal its truncation.
        has_same_name = stored.path.stem == state.path.stem
        return _is_incomplete(shorter) or (has_same_name and not self.is_available(stored))

    def _is_conversion(self, state: FileState, analysis: Analysis, stored: Recording) -> bool:
        """Return whether the two differ only by a lossy codec, a sample rate or a bit depth."""
        if stored.path.suffix.lower() == state.path.suffix.lower() or stored.path.stem != state.path.stem:
            return False
        if abs(stored.timeline.seconds - analysis.timeline.seconds) > MAX_CODEC_PADDING_SECONDS:
            return False
        has_same_rate = stored.timeline.sample_rate == analysis.timeline.sample_rate
        is_requantized = has_same_rate and _is_lossless(stored.path) and _is_lossless(state.path)
        is_at_other_site = get_site_directory(stored.file) != get_site_directory(state.file)
        max_error_db = MAX_STRICT_ERROR_DB if is_requantized or is_at_other_site else MAX_CODEC_ERROR_DB
        return _have_same_levels(self.store.get_level_profile(stored), analysis.level_profile, max_error_db)

    def _is_better_version(self, state: FileState, analysis: Analysis, stored: Recording) -> bool:
        if stored.audio_hash in (None, analysis.fingerprint.audio_hash):
            return stored.audio_hash is None
        if self._is_conversion(state, analysis, stored):
            files = stored.file, *self._linked_files[stored.id]
            is_gone = not any(self.holds_recording(file, stored) for file in files)
            return _is_lossless(state.path) > _is_lossless(stored.path) or is_gone
        sizes = [(timeline.monitored_seconds, timeline.seconds) for timeline in (analysis.timeline, stored.timeline)]
        return sizes[0] > sizes[1]

    def _save_recording(self, recording: Recording) -> None:
        self.store.save_recording(recording)
        self._ids_by_stem[recording.path.stem].add(recording.id)

    def update_paths(self, files: Iterable[str]) -> list[tuple[str, Recording]]:
        """Point each recording whose file is gone to the first of `files` that holds it. Return the new copies."""
        copies = []
        for file in files:
            if not (recording := self.get_recording(file)) or file == recording.file:
                continue
            if self.holds_recording(file, recording) and not self.is_available(recording):
                recording.file = file
                if find_name_times(recording.path.stem):
                    recording.timed_stem = recording.path.stem
                self._save_recording(recording)
            elif file in self._linked_files[recording.id]:
                copies.append((file, recording))
        return copies
