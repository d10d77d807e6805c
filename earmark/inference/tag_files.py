"""The work of `tag`: scores, events, plots and separated audio, all from one pass over each file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from earmark.audio.discovery import find_audio
from earmark.data.annotations import Event
from earmark.inference.events import EventDecoder
from earmark.inference.plot import RecordingPlot
from earmark.inference.separation import Separator
from earmark.inference.stream import ClipScoreAggregator, ScoredWindow, score_recordings
from earmark.inference.tagger import Tagger
from earmark.utils.errors import EarmarkError
from earmark.utils.files import find_free_path, get_path_key, sanitize_filename, write_file
from earmark.utils.text import escape_surrogates


class TagResult(NamedTuple):
    path: Path
    scores: dict[str, float]
    top_scores: dict[str, float]  # the highest scores, in descending order
    events: list[Event]
    output_paths: list[Path]  # the plot and the separated audio


@dataclass
class TagJob:
    tagger: Tagger
    top_count: int = 5
    threshold: float | None = None
    with_timeline: bool = False
    plot_directory: Path | None = None
    separation_directory: Path | None = None
    _reserved_path_keys: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self._needs_masks:
            self.tagger.require_detector(self.threshold)

    @property
    def _needs_masks(self) -> bool:
        return bool(self.with_timeline or self.plot_directory or self.separation_directory)

    def run(self, paths: Sequence[Path]) -> Iterator[TagResult | EarmarkError]:
        """Yield the result or the error of each recording in `paths`, which are files or directories."""
        files: list[Path] = []
        for path in paths:
            errors: dict[Path, EarmarkError] = {}
            matches = find_audio(path, log_skipped=True, on_error=errors.__setitem__) if path.is_dir() else [path]
            yield from errors.values()
            if not matches and not errors:
                yield EarmarkError(f"{path} contains no audio files")
            files += matches
        self._reserved_path_keys = set(map(get_path_key, files))
        streams = score_recordings(self.tagger.scorers, files, with_masks=self._needs_masks)
        for path, scored_windows in zip(files, streams, strict=True):
            try:
                yield self._tag_recording(path, scored_windows)
            except EarmarkError as error:
                yield error

    def _tag_recording(self, path: Path, scored_windows: Iterator[ScoredWindow]) -> TagResult:
        tagger, plot_directory, audio_directory = self.tagger, self.plot_directory, self.separation_directory
        classes, thresholds = tagger.classes, tagger.get_thresholds(self.threshold)
        aggregator = ClipScoreAggregator(classes, tagger.scorers)
        decoder = EventDecoder(classes, tagger.scorers, thresholds) if self.with_timeline or plot_directory else None
        plot = RecordingPlot(classes, tagger.get_mask_scorer()) if plot_directory else None
        separator = Separator(tagger.get_mask_scorer(), thresholds, audio_directory) if audio_directory else None
        with separator or ExitStack():
            for scored_window in scored_windows:
                for consumer in (aggregator, decoder, plot, separator):
                    if consumer:
                        consumer.add(scored_window)
            scores, events, output_paths = aggregator.get_scores(), decoder.get_events() if decoder else [], []
            top_scores = dict(sorted(scores.items(), key=lambda item: -item[1])[: self.top_count])
            stem = sanitize_filename(path.stem)
            if plot and plot_directory:
                output_paths.append(self._reserve_path(plot_directory / f"{stem}.png"))
                write_file(output_paths[-1], plot.render(escape_surrogates(path.name), top_scores, events))
            for class_index, (tag, score) in enumerate(scores.items()):
                if separator and score >= thresholds[class_index]:
                    filename = f"{stem}.{sanitize_filename(tag)}.wav"
                    output_paths.append(self._reserve_path(separator.directory / filename))
                    separator.write(class_index, output_paths[-1])
        return TagResult(path, scores, top_scores, events, output_paths)

    def _reserve_path(self, preferred_path: Path) -> Path:
        """Return a path that is not an input, another recording's output, or a file that Earmark did not write."""
        path = find_free_path(preferred_path, reserved_keys=self._reserved_path_keys)
        self._reserved_path_keys.add(get_path_key(path))
        return path
