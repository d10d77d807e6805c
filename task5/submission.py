"""Validation of a package's output.csv for the organisers' scorer, which is stricter than `score`."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from earmark.runs.predictions import Predictions
from earmark.task5.annotations import CLIP_COUNTS, SONYC_2019, SONYC_2020
from earmark.task5.scoring import find_clip_list_errors
from earmark.task5.taxonomy import CLIP_COLUMN, SONYC
from earmark.utils.errors import EarmarkError, find_duplicates, format_bullets, format_names
from earmark.utils.logging import logger
from earmark.utils.tables import Table

OUTPUT_HEADER = [CLIP_COLUMN, *SONYC.list_columns()]
CLIP_NAME_PATTERN = re.compile(r"\d\d_\d{6}\.wav")
TEST_CLIP_COUNT_2019, TEST_CLIP_COUNT_2020 = (CLIP_COUNTS[release]["test"] for release in (SONYC_2019, SONYC_2020))


def find_output_errors(content: bytes, table: Table, expected_clips: list[str] | None) -> Iterator[str]:
    """Yield a message for each error in an output file, given its raw `content` and its parsed `table`."""
    if missing := [name for name in OUTPUT_HEADER if name not in table.header + SONYC.list_uncertain_columns()]:
        yield f"the header lacks {format_names(missing)}"
    if duplicates := find_duplicates(name for name in table.header if name in OUTPUT_HEADER):
        yield f"the header has {format_names(duplicates)} more than once"
    first_line = content.removeprefix(b"\xef\xbb\xbf").splitlines()[0].replace(b'"', b"")
    if not {name.encode() for name in table.header if name in OUTPUT_HEADER} <= set(first_line.split(b",")):
        yield "the first line must be the header, separated by commas and in UTF-8"
    clips = table.get_text(CLIP_COLUMN, allow_empty=True)
    if "" in clips:
        yield f"{clips.count('')} row(s) have no {CLIP_COLUMN}"
    if duplicates := find_duplicates(filter(None, clips)):
        yield f"more than one row for {format_names(duplicates)}"
    if expected_clips:
        yield from find_clip_list_errors(clips, expected_clips)
    has_sonyc_names = all(map(CLIP_NAME_PATTERN.fullmatch, clips))
    if has_sonyc_names and len(clips) not in (TEST_CLIP_COUNT_2019, TEST_CLIP_COUNT_2020):
        expected_counts = f"{TEST_CLIP_COUNT_2019} in 2019 and {TEST_CLIP_COUNT_2020} in 2020"
        yield f"it has {len(clips)} clips; SONYC-UST's evaluation set has {expected_counts}"
    columns = [name for name in OUTPUT_HEADER[1:] if table.header.count(name) == 1]
    values = table.parse_floats(columns)
    invalid_masks = {"empty or not numbers": np.isnan(values), "outside 0 to 1": (values < 0) | (values > 1)}
    for reason, is_invalid in invalid_masks.items():
        if is_invalid.any():
            examples = (f"{columns[column]} of {clips[row]}" for row, column in np.argwhere(is_invalid)[:4])
            yield f"{is_invalid.sum()} score(s) are {reason}, such as {format_names(examples)}"
    if first_line.count(b",") and re.search(rb'"\d*,\d+"', content):
        yield "scores must have decimal points, not commas"


def find_output_warnings(table: Table) -> Iterator[str]:
    """Yield a message for each deviation from the organisers' example that their scorer still accepts."""
    if missing := [name for name in SONYC.list_uncertain_columns() if name not in table.header]:
        yield f"it has no column for {format_names(missing)}. The official scorer treats those scores as 0."
    if unexpected := [name or "an unnamed column" for name in table.header if name not in OUTPUT_HEADER]:
        yield f"the header should not have {format_names(unexpected)}, which the official scorer ignores."
    known_columns = [name for name in table.header if name in OUTPUT_HEADER]
    if known_columns != [name for name in OUTPUT_HEADER if name in table.header]:
        yield "the columns are not in taxonomy order. The official scorer finds them by name."
    if len(table.cells) == TEST_CLIP_COUNT_2020:
        yield "these are the clips of 2020. To be ranked then, a system had to use their time and place."


def require_complete_output(path: Path, clips: list[str], expected_clips: list[str], release: str) -> None:
    """Raise unless `clips` equals `expected_clips` as a set, and has the release's number of evaluation clips."""
    errors = find_clip_list_errors(clips, expected_clips)
    if len(clips) != (official_count := CLIP_COUNTS.get(release, {}).get("test", len(clips))):
        errors.append(f"it has {len(clips)} clips, and the release {official_count}")
    if errors:
        raise EarmarkError(f"{path} does not match the evaluation set. Run `eval` again:{format_bullets(errors)}")


def fill_missing_level(predictions: Predictions, run_name: str) -> Predictions:
    """Return the predictions with columns for both levels, which the format has even if the run predicts one."""
    levels, scores = SONYC.find_levels(predictions.classes), predictions.scores
    if "coarse" not in levels:
        logger.warning(f"{run_name} has no coarse head: each coarse column is the maximum of its fine ones.")
        scores = np.hstack([scores, SONYC.derive_coarse(scores)])
    if "fine" not in levels:
        logger.warning(f"{run_name} has no fine head: its fine columns are zeros.")
        scores = np.hstack([np.zeros((len(scores), len(SONYC.list_columns("fine")))), scores])
    return Predictions.from_scores(predictions.clips, SONYC.list_columns(), scores)
