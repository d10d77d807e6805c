"""A survey's tables: events.csv, hours.csv, recordings.csv, and the summary and warnings that `survey` prints."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from earmark.data.readers.context import ALIASES_PATH, RECORDINGS_TABLE
from earmark.survey.recording import Recording
from earmark.survey.results import Activity, Results
from earmark.utils.errors import format_names
from earmark.utils.files import write_atomically, write_file
from earmark.utils.result_tables import ResultTable, Row, Score
from earmark.utils.text import escape_surrogates, write_csv_rows

EVENT_COLUMNS = ["file", "start", "end", "tag", "score", "time", "level_db", "site", "utc_offset", "unit", "recording"]
HOUR_COLUMNS = ["hour", "tag", "events", "seconds", "recorded_seconds", "site", "utc_offset"]
RECORDING_COLUMNS = [
    *("file", "site", "time", "seconds", "status"),
    *("utc_offset", "recorded_seconds", "calibration_db", "recording", "error"),
]
MAX_PRINTED_ROWS = 25

CsvRow = Sequence[object]


def _write_rows(path: Path, header: list[str], rows: Iterable[CsvRow]) -> None:
    with write_atomically(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        write_csv_rows(file, chain([header], rows))


def _iter_event_rows(results: Results) -> Iterator[CsvRow]:
    for recording, detections in results.iter_detections():
        file, site, unit = escape_surrogates(recording.file), results.sites[recording], recording.level_unit
        for start, end, tag, score, level_db in detections:
            time, utc_offset = results.clock.format_time(recording, recording.get_elapsed_seconds(start))
            level_db = round(recording.calibrate_level(level_db), 1)
            yield [file, start, end, tag, score, time, level_db, site, utc_offset, unit, recording.content_id]


def _iter_hour_rows(activity: Activity, tags: list[str]) -> Iterator[CsvRow]:
    """Yield a row for every monitored hour and tag, which distinguishes zero events from no data."""
    for site, hour in activity.list_site_hours():
        monitored_seconds = round(activity.monitored_seconds[site, hour], 1)
        counts, seconds = activity.event_counts[site, hour], activity.event_seconds[site, hour]
        for tag in tags:
            event_seconds = round(seconds[tag], 1) if tag in seconds else 0.0
            yield [hour.label, tag, counts.get(tag, 0), event_seconds, monitored_seconds, site, hour.utc_offset]


def _iter_recording_rows(results: Results) -> Iterator[CsvRow]:
    for recording in results.recordings:
        time, utc_offset = results.clock.format_time(recording, 0)
        seconds, monitored_seconds = round(recording.duration, 3), round(recording.monitored_duration, 3)
        row = [escape_surrogates(recording.file), results.sites[recording], time, seconds, recording.status]
        yield [*row, utc_offset, monitored_seconds, recording.calibration_db, recording.content_id, ""]
    for failure in results.failures:
        file, cause = escape_surrogates(failure.file), escape_surrogates(failure.cause)
        yield [file, results.sites[failure], "", 0, "failed", "", 0, "", "", cause]


def write_tables(directory: Path, results: Results, activity: Activity, tags: list[str]) -> None:
    _write_rows(directory / "events.csv", EVENT_COLUMNS, _iter_event_rows(results))
    _write_rows(directory / "hours.csv", HOUR_COLUMNS, _iter_hour_rows(activity, tags))
    _write_rows(directory / RECORDINGS_TABLE, RECORDING_COLUMNS, _iter_recording_rows(results))
    write_file(directory / ALIASES_PATH, json.dumps(results.aliases))


def _format_recordings(recordings: Sequence[Recording]) -> str:
    names = format_names((escape_surrogates(recording.path.name) for recording in recordings), 2)
    return f"{len(recordings)} recording(s) ({names})"


def collect_warnings(results: Results, activity: Activity) -> list[str]:
    """Return the warnings about conditions that affect the counts and rates. No message holds a path."""
    warnings = []
    if untimed := [recording for recording in results.recordings if not results.clock.get_interval(recording)]:
        warnings.append(f"{_format_recordings(untimed)} have no unambiguous clock time in their names or metadata.")
    if dead := [recording for recording in results.recordings if recording.timeline.dead_intervals]:
        seconds = sum(end - start for recording in dead for start, end in recording.timeline.dead_intervals)
        warnings.append(
            f"Dead microphone: {_format_recordings(dead)} have {seconds / 60:.1f} minutes of constant signal, which are"
            " excluded from the rates."
        )
    if damaged := [item for item in results.recordings if item.timeline.gaps or item.timeline.is_truncated]:
        warnings.append(f"{_format_recordings(damaged)} are damaged or truncated.")
    if overlaps := results.find_overlaps():
        sites = format_names(sorted({results.sites[recording] for recording in overlaps}))
        warnings.append(
            f"At {sites}, {_format_recordings(overlaps)} overlap others in time, and all are counted."
            " Give another recorder's files their own --site, and exclude an edited copy with --remove."
        )
    if len({hour.utc_offset.offset is None for _, hour in activity.monitored_seconds if hour.label}) > 1:
        cause = "are in a daylight saving transition" if results.timezone else "state no UTC offset"
        remedy = "" if results.timezone else " Give --timezone the zone of the recorders' clocks."
        warnings.append(f"Times are in {results.clock.zone_name}, but some {cause} and are shown as recorded.{remedy}")
    if removed := [recording for recording in results.store.recordings.values() if recording.is_removed]:
        names = format_names(f"{escape_surrogates(item.path.name)} (ID {item.content_id})" for item in removed)
        warnings.append(f"Excluded with --remove, until they are given to --restore: {names}.")
    return warnings


def _build_site_table(results: Results, activity: Activity) -> ResultTable:
    recording_counts = Counter(results.sites[recording] for recording in results.recordings)
    seconds, event_counts = dict.fromkeys(results.site_names, 0.0), Counter[str]()
    for (site, hour), monitored_seconds in activity.monitored_seconds.items():
        seconds[site] += monitored_seconds
        event_counts[site] += activity.event_counts[site, hour].total()
    rows: list[Row] = [
        {
            "Site": site,
            "Recordings": str(recording_counts[site]),
            "Hours": Score(seconds[site] / 3600, digits=2),
            "Events": str(event_counts[site]),
        }
        for site in results.site_names
    ]
    notes = [f"recordings.csv has {len(rows) - MAX_PRINTED_ROWS} more sites."] if len(rows) > MAX_PRINTED_ROWS else []
    return ResultTable("Sites", rows[:MAX_PRINTED_ROWS], notes)


def build_summary(results: Results, activity: Activity, tags: list[str]) -> list[ResultTable]:
    hours = activity.monitored_hours
    rows: list[Row] = [
        {
            "Tag": tag,
            "Events": str(activity.count_events(tag)),
            "An hour": Score(activity.count_events(tag) / (hours or 1), digits=1),
            "Minutes": Score(sum(totals.get(tag, 0) for totals in activity.event_seconds.values()) / 60, digits=1),
        }
        for tag in sorted(tags, key=activity.count_events, reverse=True)[:MAX_PRINTED_ROWS]
    ]
    notes = [f"The report has {len(tags) - MAX_PRINTED_ROWS} more tags."] if len(tags) > MAX_PRINTED_ROWS else []
    notes += [f"{len(results.failures)} could not be read. See recordings.csv."] if results.failures else []
    title = f"Events in {len(results.recordings)} recording(s), {hours:.2f} monitored hours"
    tag_table = ResultTable(title, rows or [{"Tag": "No events"}], notes + collect_warnings(results, activity))
    return [_build_site_table(results, activity), tag_table] if results.recordings else [tag_table]
