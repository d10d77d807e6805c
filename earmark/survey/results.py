"""A survey's current recordings as every output presents them: their sites, calibration and activity by hour."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta

from earmark.survey.clock import Clock, Hour
from earmark.survey.recording import Detection, Recording, SiteNames
from earmark.survey.store import Store
from earmark.utils.errors import format_names
from earmark.utils.logging import logger

MIN_OVERLAP_SECONDS = 5  # consecutive files may overlap by their clocks' rounding

SiteHour = tuple[str, Hour]


class Results:
    """A view of `store` for the outputs. `recordings` are sorted by file, and exclude those that were removed."""

    def __init__(self, store: Store, timezone: str | None) -> None:
        recordings = [recording for recording in store.recordings.values() if not recording.is_removed]
        self.store, self.failures, self.timezone = store, store.get_failures(), timezone
        self.clock = Clock(list(store.recordings.values()), timezone)  # a removed part still dates the next one
        self.sites = SiteNames([*recordings, *self.failures])
        self.recordings = sorted(recordings, key=lambda recording: (recording.file, recording.content_id))
        self.site_names = sorted({self.sites[recording] for recording in recordings})

    def iter_detections(self) -> Iterator[tuple[Recording, list[Detection]]]:
        """Yield each recording with its events, so that only one recording's are in memory."""
        return ((recording, self.store.get_detections(recording)) for recording in self.recordings)

    def find_overlaps(self) -> list[Recording]:
        """Return the recordings that overlap an earlier one of their site in time."""
        intervals = [(interval, item) for item in self.recordings if (interval := self.clock.get_interval(item))]
        latest_ends, overlaps = dict[str, float](), []
        for (start, end), recording in sorted(intervals, key=lambda pair: pair[0]):
            latest_end = latest_ends.get(self.sites[recording], start)
            if min(end, latest_end) - start > MIN_OVERLAP_SECONDS:
                overlaps.append(recording)
            latest_ends[self.sites[recording]] = max(latest_end, end)
        return overlaps

    @property
    def aliases(self) -> dict[str, str]:
        """The current content ID of each recording, by the IDs of the versions that it superseded."""
        return {former: item.content_id for item in self.recordings for former in item.former_ids}


def set_calibration(results: Results, recordings: list[Recording], calibration_db: float) -> None:
    if not recordings:
        logger.warning("--calibration applies to no recording. Name the recordings, or only their --site.")
    changed = [recording for recording in recordings if recording.calibration_db != calibration_db]
    if previous := [recording.calibration_db for recording in changed if recording.calibration_db is not None]:
        values = format_names(sorted(set(previous)))
        logger.info(f"The calibration of {len(previous)} recording(s) changed from {values} to {calibration_db} dB.")
    for recording in changed:
        recording.calibration_db = calibration_db
        results.store.save_recording(recording)


def inherit_calibrations(results: Results) -> None:
    """Give each uncalibrated recording the offset of the calibrated one that was last added at its site."""
    by_age = sorted(results.recordings, key=lambda recording: recording.id)
    offsets = {results.sites[item]: item.calibration_db for item in by_age if item.calibration_db is not None}
    for recording in results.recordings:
        if recording.calibration_db is None and results.sites[recording] in offsets:
            recording.calibration_db = offsets[results.sites[recording]]
            results.store.save_recording(recording)


class Activity:
    """Totals by site and hour. An event counts in the hour of its start, and its seconds in the hours they fall in."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.monitored_seconds: dict[SiteHour, float] = defaultdict(float)
        self.event_counts: dict[SiteHour, Counter[str]] = defaultdict(Counter)
        self.event_seconds: dict[SiteHour, dict[str, float]] = defaultdict(dict)
        self.tag_counts = Counter[str]()

    def add(self, recording: Recording, site: str, detections: list[Detection]) -> None:
        for interval in recording.timeline.monitored_intervals:
            for hour, seconds in self.clock.split_by_hour(recording, *map(recording.get_elapsed_seconds, interval)):
                self.monitored_seconds[site, hour] += seconds
        for event in detections:
            start, end = recording.get_elapsed_seconds(event.start), recording.get_elapsed_seconds(event.end, False)
            hours = list(self.clock.split_by_hour(recording, start, end))
            self.event_counts[site, hours[0][0]][event.tag] += 1
            self.tag_counts[event.tag] += 1
            for hour, seconds in hours:
                totals = self.event_seconds[site, hour]
                totals[event.tag] = totals.get(event.tag, 0) + seconds

    def list_site_hours(self) -> list[SiteHour]:
        """Return the monitored (site, hour) pairs in chronological order, and then those without a clock time."""

        def get_sort_key(site_hour: SiteHour) -> tuple[bool, str, timedelta, str]:
            site, (label, utc_offset) = site_hour
            return not label, label, -(utc_offset.offset or timedelta()), site

        return sorted(self.monitored_seconds, key=get_sort_key)

    @property
    def monitored_hours(self) -> float:
        return sum(self.monitored_seconds.values()) / 3600

    def count_events(self, tag: str) -> int:
        return self.tag_counts[tag]
