"""The commands that apply a model: `tag`, `survey` and `export`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import earmark
from earmark.cli.console import print_result
from earmark.cli.options import Device, Networks, Threshold
from earmark.utils.errors import EarmarkError
from earmark.utils.logging import logger
from earmark.utils.text import escape_surrogates, format_csv_line, quote_label, to_single_line

if TYPE_CHECKING:
    from earmark.inference.tag_files import TagResult


def run_tag_command(
    run: Annotated[Path, Argument(help="Any finished run, or `audioset` for the 527 pretrained tags.")],
    audio: Annotated[list[Path], Argument(help="Recordings of any length, or directories of them.")],
    as_json: Annotated[bool, Option("--json", help="Print every score, as one JSON object per line.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print every score, as CSV.")] = False,
    top: Annotated[int, Option(min=1, help="How many tags to print or plot.")] = 5,
    timeline: Annotated[bool, Option("--timeline", help="Print each event's start, end and tag.")] = False,
    plot: Annotated[Path | None, Option(metavar="DIR", help="Plot the spectrogram, masks and events here.")] = None,
    separate: Annotated[Path | None, Option(metavar="DIR", help="Write one audio file per detected tag here.")] = None,
    threshold: Threshold = None,
    device: Device = "auto",
    network: Networks = None,
) -> None:
    """Tag recordings with a trained run, or with the AudioSet tags."""
    from earmark.inference.tag_files import TagJob

    if as_json and as_csv:
        raise EarmarkError("--json and --csv are both given. Choose one.")
    tagger = earmark.load(run, device, network)
    job = TagJob(tagger, top, threshold, timeline, plot, separate)
    has_errors = False
    if as_csv:
        print_result(format_csv_line(["file", "start", "end", "tag"] if timeline else ["file", *tagger.classes]))
    for result in job.run(audio):
        if isinstance(result, EarmarkError):
            logger.error(f"{result}. It is skipped.")
            has_errors = True
            continue
        if as_json:
            lines = _format_json_lines(result, timeline)
        elif as_csv:
            lines = _format_csv_lines(result, timeline)
        else:
            lines = _format_text_lines(result, timeline, is_only_input=audio == [result.path])
        if lines:
            print_result("\n".join(lines))
        for path in result.output_paths:
            logger.info(f"Wrote {path}")
        if separate and not any(list(result.scores.values()) >= tagger.get_thresholds(threshold)):
            logger.info(f"No tag in {result.path} reaches --threshold.")
    raise Exit(1 if has_errors else 0)


def _round_scores(result: TagResult) -> dict[str, float]:
    return {tag: round(score, 7) for tag, score in result.scores.items()}


def _format_json_lines(result: TagResult, is_timeline: bool) -> list[str]:
    record: dict[str, object] = {"file": str(result.path), "scores": _round_scores(result)}
    if is_timeline:
        record["events"] = [event._asdict() | {"score": round(event.score, 7)} for event in result.events]
    return [json.dumps(record)]


def _format_csv_lines(result: TagResult, is_timeline: bool) -> list[str]:
    rows = result.events if is_timeline else [_round_scores(result).values()]
    return [format_csv_line([escape_surrogates(result.path), *row]) for row in rows]


def _format_text_lines(result: TagResult, is_timeline: bool, is_only_input: bool) -> list[str]:
    filename = to_single_line(escape_surrogates(result.path))
    if not is_timeline:
        return [filename, *(f"  {score:.3f}  {to_single_line(tag)}" for tag, score in result.top_scores.items())]
    prefix = "" if is_only_input else f"{filename}\t"  # without a prefix, this is Audacity's label format
    return [f"{prefix}{start:.3f}\t{end:.3f}\t{quote_label(tag)}" for start, end, tag in result.events]


def run_survey_command(
    run: Annotated[
        Path, Argument(help="A run with masks, as from `train`, or `audioset` for the 527 pretrained tags.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new directory, or an existing survey's to add to.")],
    audio: Annotated[list[Path] | None, Argument(help="Recordings of any length, or directories of them.")] = None,
    threshold: Threshold = None,
    site: Annotated[
        str | None, Option(metavar="NAME", help="The site of these recordings. Default: their directory's name.")
    ] = None,
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="The time zone of all clock times, such as Europe/Berlin or +10:00.")
    ] = None,
    calibration: Annotated[
        float | None, Option(metavar="DB", help="Added to these recordings' levels in dBFS, to give dB SPL.")
    ] = None,
    review: Annotated[
        int, Option(min=0, max=500, help="How many of each tag's highest and lowest scores to offer for review.")
    ] = 15,
    audacity: Annotated[bool, Option("--audacity", help="Write each recording's labels for Audacity.")] = False,
    raven: Annotated[bool, Option("--raven", help="Write each recording's selection table for Raven.")] = False,
    scores: Annotated[bool, Option("--scores", help="Write the scores of each recording's windows.")] = False,
    remove: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Exclude recordings, by file, directory or recording ID.")
    ] = None,
    restore: Annotated[list[Path] | None, Option(metavar="FILE", help="Include a removed recording again.")] = None,
    device: Device = "auto",
    network: Networks = None,
) -> None:
    """Detect the events in long recordings, and write tables and a report."""
    from earmark.survey.job import Options, run_survey
    from earmark.utils.result_tables import render_tables

    export_flags = {"audacity": audacity, "raven": raven, "scores": scores}
    export_formats = [name for name, is_set in export_flags.items() if is_set]
    options = Options(threshold, site, timezone, calibration, review, export_formats, remove or (), restore or ())
    tagger = earmark.load(run, device, network)
    tables, error_count = run_survey(tagger, audio or (), out, options)
    print_result(render_tables(tables))
    filenames = {"Events": "events.csv", "Hours": "hours.csv", "Recordings": "recordings.csv", "Report": "report.html"}
    logger.info("".join(f"\n{title}: {out / name}" for title, name in filenames.items()))
    if error_count:
        logger.info(f"{error_count} error(s) are listed above.")
    raise Exit(1 if error_count else 0)


def run_export_command(
    run: Annotated[Path, Argument(help="Any finished run, or `audioset` for the 527 pretrained tags.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    network: Networks = None,
) -> None:
    """Export the whole inference pipeline as one ONNX file, which needs only onnxruntime."""
    print_result(str(earmark.export_onnx(run, out, network)))
