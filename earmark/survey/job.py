"""A survey from start to end: find the new files, process them, and write the tables and the report."""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from earmark.inference.tagger import Tagger
from earmark.models.config import PRETRAINED_TAGGERS
from earmark.survey import migration
from earmark.survey.clock import parse_timezone
from earmark.survey.discovery import STATE_DIRECTORY, FileState, discover_files, normalize_path
from earmark.survey.exports import Exporter
from earmark.survey.identity import Catalog
from earmark.survey.inference import analyze_files
from earmark.survey.recording import Failure, SiteNames
from earmark.survey.report import write_report
from earmark.survey.results import Activity, Results, inherit_calibrations, set_calibration
from earmark.survey.snippets import SnippetSelection
from earmark.survey.store import DATABASE_PATH, Settings, Store, open_store
from earmark.survey.tables import build_summary, write_tables
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import compute_content_hash, hash_values, lock_directory, remove_partial_files
from earmark.utils.logging import logger
from earmark.utils.result_tables import ResultTable
from earmark.utils.text import escape_surrogates, to_single_line


@dataclass(frozen=True)
class Options:
    """The options of the `survey` command. `export_kinds` has any of `audacity`, `raven` and `scores`."""

    threshold: float | None = None
    site: str | None = None
    timezone: str | None = None
    calibration_db: float | None = None
    review_count: int = 15
    export_kinds: Collection[str] = ()
    remove: Sequence[Path] = ()
    restore: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if not math.isfinite(self.calibration_db or 0):
            raise EarmarkError(f"--calibration is {self.calibration_db}. Give the dB SPL of full scale, such as 120.")
        if self.site == "" or (self.site and self.site != to_single_line(escape_surrogates(self.site)).strip()):
            raise EarmarkError(f"--site is {self.site!r}. Give a name without outer spaces or control characters.")
        if self.timezone is not None:
            parse_timezone(self.timezone)


class Outcome(NamedTuple):
    tables: list[ResultTable]
    error_count: int


def _compute_model_key(tagger: Tagger) -> str:
    """Hash the weights, so that a run may be moved or renamed."""
    members = tagger.run.list_members() if tagger.run else []
    paths = [member.get_weights_path(stage) for member in members for stage in member.list_inference_stages()]
    return hash_values(*map(compute_content_hash, paths)) if members else PRETRAINED_TAGGERS[tagger.name]


def run_survey(tagger: Tagger, sources: Sequence[Path], output_directory: Path, options: Options) -> Outcome:
    """Add `sources` to the survey in `output_directory`. Earlier recordings stay, whether or not they are named."""
    tagger.require_detector()
    settings = Settings(_compute_model_key(tagger), tagger.get_thresholds(options.threshold).tolist())
    missing = [source for source in sources if not source.exists()]
    if not any((output_directory / path).is_file() for path in (DATABASE_PATH, migration.SETTINGS_PATH)):
        if len(missing) == len(sources):
            cause = f"{format_names(missing)} is missing" if missing else f"{output_directory} holds no survey"
            raise EarmarkError(f"{cause}. Name recordings, or directories of them.")
        if any(output_directory.glob("[!.]*")):
            raise EarmarkError(f"{output_directory} holds other files. Give --out a new or empty directory.")
    with lock_directory(output_directory), open_store(output_directory) as store:
        remove_partial_files(output_directory / STATE_DIRECTORY)
        job = _Job(tagger, output_directory, options, store, settings)
        for source in missing:
            job.report_error(f"{source} is missing")
        named_ids = job.add_sources([normalize_path(source) for source in sources if source not in missing])
        for file in options.remove:
            job.set_removed(file, True)
        for file in options.restore:
            job.set_removed(file, False)
        return Outcome(job.write_outputs(named_ids if sources else None, missing), job.error_count)


class _Job:
    def __init__(self, tagger: Tagger, directory: Path, options: Options, store: Store, settings: Settings) -> None:
        self.tagger, self.directory, self.options, self.store = tagger, directory, options, store
        self.thresholds, self.error_count = tagger.get_thresholds(options.threshold), 0
        features = tagger.get_mask_scorer().inputs[0]
        self.exporter = Exporter(directory, store, (features.low_hz, features.high_hz))
        self.settings = self._reconcile_settings(settings)
        self.catalog = Catalog(store)
        recordings = [recording for recording in store.recordings.values() if not recording.is_removed]
        sites = SiteNames([*recordings, *store.get_failures()])
        self._previous_sites = {recording.id: sites[recording] for recording in recordings}

    def _reconcile_settings(self, requested: Settings) -> Settings:
        """Check `requested` against the stored settings, and migrate a survey of format 1."""
        stored, format_1 = self.store.get_settings(), migration.read_settings(self.directory)
        settings = stored or (format_1[0] if format_1 else requested)
        if (settings.model, settings.thresholds) != (requested.model, requested.thresholds):
            difference = "by another model" if settings.model != requested.model else "with another --threshold"
            remedy = "Repeat its settings, or give another --out."
            raise EarmarkError(f"{self.directory} holds a survey {difference}. {remedy}")
        if format_1 and not stored:
            migration.import_records(self.directory, self.store, self.exporter, format_1[1])
        settings = replace(settings, timezone=self.options.timezone or settings.timezone)
        self.store.save_settings(settings)
        self.store.commit()
        if format_1:
            migration.archive_records(self.directory)
        return settings

    def report_error(self, message: object) -> None:
        self.error_count += 1
        logger.error(f"{message}. It is skipped.")

    def _record_failure(self, path: Path, error: EarmarkError, partial_hash: str | None = None) -> None:
        """Store a failure, in place of any that the same file had before it was moved."""
        self.report_error(error)
        for file in self.store.find_failed_files(partial_hash):
            if Path(file).name == path.name and not os.path.lexists(file):
                self.store.delete_failure(file)
        self.store.save_failure(Failure(str(path), str(error), self.options.site), partial_hash)

    def add_sources(self, sources: list[Path]) -> set[int]:
        """Process the files in `sources`, and return the IDs of their recordings."""
        failed_files, site = {failure.file for failure in self.store.get_failures()}, self.options.site
        for file in failed_files:  # those that are tried again
            if os.path.lexists(file) and any(map(Path(file).is_relative_to, sources)):
                self.store.delete_failure(file)
        states = discover_files(sources, self._record_failure)
        files = [state.file for state in states]
        # A card that was not erased between two sites has recordings of both, so it does not correct a site.
        readable_states = [state for state in states if state.file not in failed_files]
        self.catalog.can_reassign = all(map(self._is_at_other_site, readable_states))
        new_states = self._link_known_files(states, site)
        known_count = len(states) - len(new_states)
        logger.info(f"Found {len(states)} file(s): {len(new_states)} new, {known_count} already processed.")
        self._process_files(new_states, site)
        if migrated_states := self._link_known_files(self.catalog.legacy.find_unchanged_files(), None):
            logger.info(f"Processing {len(migrated_states)} migrated recording(s) again, to identify their audio.")
            self._process_files(migrated_states, None)
        if copies := [f"{file} is a copy of {recording.file}" for file, recording in self.catalog.update_paths(files)]:
            examples = format_names(copies, 3)
            logger.info(f"{len(copies)} file(s) are duplicates, and each recording is counted once: {examples}.")
        recordings = list(filter(None, map(self.catalog.get_recording, files)))
        if others := [escape_surrogates(item.file) for item in recordings if site not in (None, item.explicit_site)]:
            examples = format_names(others, 3)
            logger.info(f"{len(others)} file(s) keep their earlier site. To change it, name only those: {examples}.")
        return {recording.id for recording in recordings if site in (None, recording.explicit_site)}

    def _is_at_other_site(self, state: FileState) -> bool:
        with suppress(OSError):
            if self.options.site and (record := self.catalog.find_record(state)):
                return self.store.recordings[record.recording_id].explicit_site != self.options.site
        return False

    def _link_known_files(self, states: list[FileState], site: str | None) -> list[FileState]:
        """Link the files that were processed before to their recordings, and return those that must be decoded."""
        new_states, scored_ids = [], self.store.get_scored_ids()
        for state in states:
            try:
                recording = self.catalog.link_known_file(state, site)
            except OSError as error:
                self._record_failure(state.path, EarmarkError(f"{state.file} cannot be read: {error.strerror}"))
                continue
            lacks_scores = recording and "scores" in self.options.export_kinds and recording.id not in scored_ids
            if not recording or (lacks_scores and self.catalog.holds_recording(state.file, recording)):
                new_states.append(state)
        return new_states

    def _process_files(self, states: list[FileState], site: str | None) -> None:
        """Decode one of each group of files that may be identical first, since the others then need only a hash."""
        distinct = {state.partial_hash: state for state in reversed(states)}
        self._decode_files(sorted(distinct.values()), site)
        others = [state for state in states if distinct[state.partial_hash] != state]
        self._decode_files(self._link_known_files(others, site), site)

    def _decode_files(self, states: list[FileState], site: str | None) -> None:
        with_scores = "scores" in self.options.export_kinds or bool(self.store.get_scored_ids())
        outcomes = analyze_files(self.tagger, self.thresholds, [state.path for state in states], with_scores)
        for state, outcome in zip(states, outcomes, strict=True):
            if isinstance(outcome, EarmarkError):
                self._record_failure(state.path, outcome, state.partial_hash)
            else:
                self.catalog.add_analysis(state, outcome, site)
            self.store.commit_if_due()

    def set_removed(self, name: Path, is_removed: bool) -> None:
        """Exclude or include recordings by file, directory or ID. Their results stay stored."""
        option, file = "--remove" if is_removed else "--restore", str(normalize_path(name))
        failures = [item for item in self.store.get_failures() if is_removed and Path(item.file).is_relative_to(file)]
        for failure in failures:
            self.store.delete_failure(failure.file)
        stored = self.store.recordings.values()
        below = [recording for recording in stored if recording.file.startswith(f"{file}/")]
        with_id = [recording for recording in stored if recording.content_id == str(name)]
        matches = below or with_id or ([] if failures else self.catalog.find_recordings(file))
        changed = [recording for recording in matches if recording.is_removed != is_removed]
        if not (matches or failures):
            self.report_error(f"{option} {name} matches no file, directory or recording ID of the survey")
        elif len(changed) > 1 and not below:
            choices = format_names(recording.file if with_id else recording.content_id for recording in changed)
            self.report_error(f"{option} {name} matches {len(changed)} recordings. Give one of these: {choices}")
        else:
            for recording in changed:
                recording.is_removed = is_removed
                self.store.save_recording(recording)

    def _report_site_changes(self, results: Results) -> None:
        pairs = Counter((self._previous_sites.get(item.id), results.sites[item]) for item in results.recordings)
        for (previous, site), count in pairs.items():
            if previous not in (None, site):
                logger.info(f"The site of {count} recording(s) changed from {previous} to {site}.")

    def write_outputs(self, named_ids: set[int] | None, missing_sources: list[Path]) -> list[ResultTable]:
        """Write the tables, exports, snippets and report, and return the summary.

        `named_ids` is None if the command names no audio. Then --calibration applies to all of --site.
        """
        results, options = Results(self.store, self.settings.timezone), self.options
        self._report_site_changes(results)
        if options.calibration_db is not None:
            if named_ids is None:
                named_ids = {item.id for item in results.recordings if results.sites[item] == options.site}
            recordings = [recording for recording in results.recordings if recording.id in named_ids]
            set_calibration(results, recordings, options.calibration_db)
        inherit_calibrations(results)
        self.store.commit()
        activity = Activity(results.clock)
        snippets = SnippetSelection(self.directory, self.options.review_count, self.catalog.is_available)
        for recording, detections in results.iter_detections():
            activity.add(recording, results.sites[recording], detections)
            snippets.add(recording, results.sites[recording], detections)
        pairs = zip(self.tagger.classes, self.thresholds, strict=True)
        detectable = [tag for tag, threshold in pairs if threshold <= 1]
        tags = [tag for tag in detectable if self.tagger.run or activity.count_events(tag)]  # AudioSet has 527
        write_tables(self.directory, results, activity, tags)
        self.exporter.update(results, self.options.export_kinds, self.catalog.is_available)
        snippets.write_files()
        write_report(self.directory, self.settings.id, self.tagger, tags, results, activity, snippets, missing_sources)
        return build_summary(results, activity, tags)
