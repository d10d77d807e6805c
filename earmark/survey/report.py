"""Writes report.html. It holds hourly counts and a few events of each tag, and no path, so that it can be shared."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from earmark.inference.tagger import Tagger
from earmark.survey.discovery import SNIPPET_DIRECTORY
from earmark.survey.results import Activity, Results, SiteHour
from earmark.survey.snippets import Snippet, SnippetSelection
from earmark.survey.tables import collect_warnings
from earmark.utils.files import write_file
from earmark.utils.text import escape_surrogates


def _describe_snippet(snippet: Snippet, results: Results) -> dict[str, Any]:
    recording, event = snippet
    start = recording.get_elapsed_seconds(event.start)
    time, utc_offset = results.clock.format_time(recording, start)
    return {
        "recording": recording.content_id,
        "file": escape_surrogates(recording.path.name),
        "site": results.sites[recording],
        "start": event.start,
        "end": snippet.marked_end,
        "tag": event.tag,
        "seconds": round(recording.get_elapsed_seconds(event.end, False) - start, 1),
        "score": event.score,
        "time": f"{time[:19]} {utc_offset.label}".strip(),
        "level": f"{recording.calibrate_level(event.level_db):.0f} {recording.level_unit} (A)",
        "snippet": f"{SNIPPET_DIRECTORY}/{snippet.name}",
        "interval": snippet.interval,
    }


def _group_by_site(values: Mapping[SiteHour, float], site_names: list[str]) -> list[dict[str, float]]:
    """Return each site's values by `YYYY-MM-DD HH`. An hour that daylight saving time repeats is summed."""
    groups: dict[str, dict[str, float]] = {site: defaultdict(int) for site in site_names}
    for (site, hour), value in values.items():
        groups[site][hour.label[:13]] += value
    return [{hour: round(value, 1) for hour, value in group.items()} for group in groups.values()]


def _list_legacy_identities(results: Results) -> list[list[str]]:
    """Return the key, file name and site by which the page finds the recording of a format 1 mark."""
    return [
        [identity.key, escape_surrogates(identity.name), results.sites[recording]]
        for recording in results.recordings
        for identity in recording.legacy
    ]


def write_report(
    directory: Path,
    survey_id: str,
    tagger: Tagger,
    tags: list[str],
    results: Results,
    activity: Activity,
    snippets: SnippetSelection,
    missing_sources: list[Path],
) -> None:
    described_tags, counts_by_tag = [], defaultdict[str, dict[SiteHour, int]](dict)
    for site_hour, tag_counts in activity.event_counts.items():
        for tag, count in tag_counts.items():
            counts_by_tag[tag][site_hour] = count
    for tag in sorted(tags, key=activity.count_events, reverse=True):
        highest, lowest = ([_describe_snippet(item, results) for item in group] for group in snippets.select(tag))
        counts = _group_by_site(counts_by_tag[tag], results.site_names)
        described_tags.append({"name": tag, "repr": repr(tag), "counts": counts, "highest": highest, "lowest": lowest})
    has_offsets = any(hour.utc_offset.label for _, hour in activity.monitored_seconds)
    survey = {
        "id": survey_id,
        "zone": results.clock.zone_name if has_offsets else "the recorders' clock time",
        "sites": results.site_names,
        "monitored": _group_by_site(activity.monitored_seconds, results.site_names),
        "tags": described_tags,
        "classes": tagger.classes,
        "aliases": results.aliases,
        "legacy": _list_legacy_identities(results),
    }
    errors = [f"{results.sites[item]}: {Path(item.file).name} {item.cause}" for item in results.failures]
    errors += [f"{source.name} is missing" for source in missing_sources]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.get_template("report.html").render(
        title=escape_surrogates(directory.resolve().name),
        model=escape_surrogates(Path(tagger.name).absolute().name),
        recording_count=len(results.recordings),
        hours=activity.monitored_hours,
        event_count=sum(map(activity.count_events, tags)),
        errors=list(map(escape_surrogates, errors)),
        warnings=collect_warnings(results, activity),
        survey=survey,
    )
    write_file(directory / "report.html", page)
