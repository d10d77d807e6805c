"""Decodes each file once, for its fingerprint, timeline, events, levels and window scores."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Block, Interval
from earmark.audio.fingerprint import Fingerprint, Fingerprinter
from earmark.audio.io import AudioDiagnostics, DerivedAudio, decode_float_blocks
from earmark.audio.metadata import Metadata, read_metadata, split_at_markers
from earmark.audio.segments import subtract_intervals
from earmark.data.annotations import Event
from earmark.inference.events import MIN_GAP_SECONDS, EventDecoder, Thresholds
from earmark.inference.stream import ScoredWindow, score_recordings
from earmark.inference.tagger import Tagger
from earmark.survey.levels import LevelMeter
from earmark.survey.recording import Detection, Timeline
from earmark.utils.errors import EarmarkError
from earmark.utils.files import compute_content_hash
from earmark.utils.logging import create_progress_bar, logger
from earmark.utils.text import write_csv_rows

SCORE_DIGITS = 4
MIN_EVENT_SECONDS = 0.02  # of what remains beside an excluded interval


@dataclass(frozen=True)
class Analysis:
    """The results for one file. `scores_table` is empty, or CSV with each window's start, end and class scores."""

    file_hash: str
    fingerprint: Fingerprint
    timeline: Timeline
    metadata: Metadata
    level_profile: NDArray[np.float16]
    detections: list[Detection]
    scores_table: str


class _ModelInput(DerivedAudio):
    """A file's audio, with up to `max_padding_seconds` of silence at each skip so that no window joins two triggers.

    Reading it to the end sets the hashes, the timeline and the metadata.
    """

    file_hash: str
    fingerprint: Fingerprint
    timeline: Timeline
    metadata: Metadata

    def __init__(self, path: Path, max_padding_seconds: float) -> None:
        self.path, self.max_padding_seconds = path, max_padding_seconds
        self.diagnostics = AudioDiagnostics()

    def __str__(self) -> str:
        return str(self.path)

    @property
    def key(self) -> str:
        return compute_content_hash(self.path)

    def iter_blocks(self) -> Iterator[Block]:
        try:
            yield from self._decode_blocks()
        except OSError as error:
            raise EarmarkError(f"{self.path} cannot be read: {error.strerror}") from None

    def _decode_blocks(self) -> Iterator[Block]:
        # The hash comes first: if the file grows meanwhile, it must not include bytes that were never decoded.
        self.file_hash = self.key
        diagnostics, fingerprinter, skips, position = self.diagnostics, Fingerprinter(), [], 0.0
        for block, sample_rate, omitted_count in split_at_markers(decode_float_blocks(self.path, diagnostics)):
            fingerprinter.add_block(block, sample_rate)
            position += len(block) / sample_rate
            yield block, sample_rate
            if omitted_count:
                skips.append((round(position, 6), omitted_count / sample_rate))
                padding_count = min(omitted_count, round(self.max_padding_seconds * sample_rate))
                yield np.zeros((padding_count, 1), np.float32), sample_rate
        self.fingerprint = fingerprinter.finish(diagnostics.gaps)
        self.metadata = read_metadata(self.path, fingerprinter.sample_rate)
        # A triggered recorder writes silence while it monitors.
        constant = [] if skips or self.metadata.is_triggered else fingerprinter.get_constant_intervals()
        dead = [rest for interval in constant for rest in subtract_intervals(interval, diagnostics.gaps)]
        dead = [(start, end) for start, end in dead if (start, end) in constant or end - start > 1]
        self.timeline = Timeline(
            seconds=round(fingerprinter.seconds, 6),
            sample_rate=fingerprinter.sample_rate,
            is_truncated=diagnostics.is_truncated,
            gaps=_round_intervals(diagnostics.gaps),
            dead_intervals=_round_intervals(dead),
            skips=tuple(skips),
        )


def _round_intervals(intervals: list[Interval]) -> tuple[Interval, ...]:
    return tuple((round(start, 6), round(end, 6)) for start, end in intervals)


class _PositionMap:
    """Converts times in a `_ModelInput`, which has padding, to positions in its file."""

    def __init__(self, timeline: Timeline, max_padding_seconds: float) -> None:
        lengths = [min(seconds, max_padding_seconds) for _, seconds in timeline.skips]
        self.padding = [
            (position + total - length, position + total)
            for (position, _), length, total in zip(timeline.skips, lengths, accumulate(lengths), strict=True)
        ]
        self._times = np.array([0, *np.ravel(self.padding), timeline.seconds + sum(lengths)])
        self._positions = np.array([0, *np.repeat([skip[0] for skip in timeline.skips], 2), timeline.seconds])

    def get_position(self, time: float) -> float:
        return round(float(np.interp(time, self._times, self._positions)), 6 if self.padding else 3)


def _locate_events(
    events: list[Event], meter: LevelMeter, timeline: Timeline, positions: _PositionMap
) -> list[Detection]:
    """Return the parts of `events` that lie in monitored audio, as positions in the file."""
    excluded, detections = [*timeline.gaps, *timeline.dead_intervals, *positions.padding], []
    for event in events:
        for start, end in subtract_intervals((event.start, event.end), excluded, MIN_GAP_SECONDS):
            if end - start >= min(MIN_EVENT_SECONDS, event.end - event.start):
                score, level_db = round(event.score, SCORE_DIGITS), round(meter.measure_level(start, end), 2)
                start, end = positions.get_position(start), positions.get_position(end)
                detections.append(Detection(start, end, event.tag, score, level_db))
    return sorted(detections)


def _analyze_file(
    source: _ModelInput, windows: Iterator[ScoredWindow], tagger: Tagger, thresholds: Thresholds, with_scores: bool
) -> Analysis:
    decoder, meter = EventDecoder(tagger.classes, tagger.scorers, thresholds), LevelMeter(tagger.get_mask_scorer())
    window_scores, scores_table = [], io.StringIO()
    for scored in windows:
        decoder.add(scored)
        meter.add(scored)
        if with_scores:
            window_scores.append((scored.window.start, scored.window.end, scored.scores.clip.double().numpy()))
    positions = _PositionMap(source.timeline, source.max_padding_seconds)
    rows = (
        [positions.get_position(start), positions.get_position(end), *scores.round(SCORE_DIGITS).tolist()]
        for start, end, scores in window_scores
    )
    if with_scores:
        write_csv_rows(scores_table, [["start", "end", *tagger.classes], *rows])
    return Analysis(
        source.file_hash,
        source.fingerprint,
        source.timeline,
        source.metadata,
        meter.get_profile(),
        _locate_events(decoder.get_events(), meter, source.timeline, positions),
        scores_table.getvalue(),
    )


def analyze_files(
    tagger: Tagger, thresholds: Thresholds, paths: Sequence[Path], with_scores: bool
) -> Iterator[Analysis | EarmarkError]:
    """Yield the analysis of each of `paths` in order, or the error that prevented it."""
    window_seconds = max(scorer.inputs[0].seconds for scorer in tagger.scorers)
    sources = [_ModelInput(path, window_seconds) for path in paths]
    streams, total_seconds = score_recordings(tagger.scorers, sources), 0.0

    def track_progress(windows: Iterator[ScoredWindow]) -> Iterator[ScoredWindow]:
        for scored in windows:
            bar.set_postfix_str(f"{(total_seconds + scored.window.end) / 3600:.1f} h of audio", refresh=False)
            bar.update(0)
            yield scored

    with create_progress_bar("Surveying", len(paths), "file", miniters=0) as bar:
        for source, windows in zip(sources, streams, strict=True):
            try:
                analysis = _analyze_file(source, track_progress(windows), tagger, thresholds, with_scores)
            except EarmarkError as error:
                yield error
            else:
                del source.fingerprint  # `sources` outlives it, and it grows with the audio
                total_seconds += analysis.timeline.seconds
                for warning in source.diagnostics.list_warnings(source, analysis.timeline.seconds):
                    logger.warning(warning)
                yield analysis
            bar.update()
