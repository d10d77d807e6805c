"""Streams recordings of any length through the scorers in one pass, and aggregates the scores of their windows."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, groupby, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from earmark.audio.io import AudioDiagnostics, AudioInput
from earmark.audio.windows import Window, iter_windows
from earmark.inference.scorer import Scorer, Scores
from earmark.models.runtime import map_prefetched, use_float32_inference
from earmark.utils.errors import EarmarkError
from earmark.utils.logging import logger

MAX_WORKER_COUNT = 4  # with more workers, decoding is the bottleneck

type Recordings = list[tuple[AudioInput, AudioDiagnostics | None]]
type InputItem = tuple[int, list[Window] | EarmarkError]  # the recording's index, and a window for each scorer input
type OutputItem = tuple[int, float, ScoredWindow | EarmarkError]  # the recording's index, a start time, and the result


class ScoredWindow(NamedTuple):
    """A window of the scorer's first input, and its scores without the batch axis."""

    scorer: Scorer
    window: Window
    scores: Scores


def _iter_inputs(scorer: Scorer, recordings: Recordings) -> Iterator[InputItem]:
    """Decode each recording once for each of the scorer's inputs, and yield its windows, and any decoding error."""
    for index, (audio, diagnostics) in enumerate(recordings):
        windows: list[Window] = []
        try:
            for decoded in zip_longest(*(iter_windows(audio, settings, diagnostics) for settings in scorer.inputs)):
                # Rounding can give a short tail a window at only some sample rates. The others repeat their last one.
                windows = [
                    window or replace(windows[input_index], previous_end=windows[input_index].end)
                    for input_index, window in enumerate(decoded)
                ]
                yield index, windows
        except EarmarkError as error:
            yield index, error


def _get_input_length(scorer: Scorer, window: Window) -> int:
    """Return the number of the window's samples that the scorer processes."""
    return max(scorer.min_sample_count, window.unpadded_length) if scorer.min_sample_count else len(window.samples)


def _iter_batches(scorer: Scorer, inputs: Iterator[InputItem]) -> Iterator[list[InputItem]]:
    """Yield batches with as many samples as `scorer.batch_size` whole windows, so short clips get larger batches."""
    batch, sample_count, window_length = [], 0, scorer.inputs[0].sample_count
    for index, windows in inputs:
        batch.append((index, windows))
        sample_count += window_length if isinstance(windows, EarmarkError) else _get_input_length(scorer, windows[0])
        if sample_count >= scorer.batch_size * window_length:
            yield batch
            batch, sample_count = [], 0
    if batch:
        yield batch


def _score_batch(scorer: Scorer, with_masks: bool, batch: Sequence[InputItem]) -> list[OutputItem]:
    """Return each item's scored window. An error gets an infinite start time, so it sorts last in its recording."""
    rows = [windows for _, windows in batch if not isinstance(windows, EarmarkError)]
    if rows:
        length = max(_get_input_length(scorer, row[0]) for row in rows) if scorer.min_sample_count else None
        columns = zip(*rows, strict=True)
        samples = [torch.from_numpy(np.stack([window.samples[:length] for window in column])) for column in columns]
        unpadded_lengths = torch.tensor([[window.unpadded_length for window in row] for row in rows])
        # `use_float32_inference` sets process-wide flags, so concurrent threads must not enter it.
        with torch.inference_mode() if scorer.is_thread_safe else use_float32_inference():
            scores = scorer(*samples, unpadded_lengths=unpadded_lengths, with_masks=with_masks)
    row_scores = (Scores._make(None if field is None else field[index] for field in scores) for index in count())
    return [
        (index, math.inf, windows)
        if isinstance(windows, EarmarkError)
        else (index, windows[0].start, ScoredWindow(scorer, windows[0], next(row_scores)))
        for index, windows in batch
    ]


def _iter_outputs(scorer: Scorer, recordings: Recordings, with_masks: bool) -> Iterator[OutputItem]:
    """Yield results in order of recording and time. Batches span recordings, and scoring overlaps with decoding."""
    batches = _iter_batches(scorer, _iter_inputs(scorer, recordings))
    worker_count = min(torch.get_num_threads(), MAX_WORKER_COUNT) if scorer.is_thread_safe else 1
    return chain.from_iterable(map_prefetched(partial(_score_batch, scorer, with_masks), batches, worker_count))


def _iter_checked_windows(
    outputs: Iterable[OutputItem], audio: AudioInput, diagnostics: AudioDiagnostics | None
) -> Iterator[ScoredWindow]:
    """Yield one recording's scored windows, then log its warnings. Raise on a decoding error or a NaN score."""
    seconds = 0.0
    for _, _, result in outputs:
        if isinstance(result, EarmarkError):
            raise result
        _, window, scores = result
        if any(tensor is not None and math.isnan(tensor.numpy().max()) for tensor in (scores.clip, scores.frames)):
            raise EarmarkError(
                f"{audio} gets NaN scores at {window.start:g} s. If other files do too, train the model again"
            )
        seconds = window.end
        yield result
    for warning in diagnostics.list_warnings(audio, seconds) if diagnostics else ():
        logger.warning(warning)


def score_recordings(
    scorers: Sequence[Scorer], sources: Sequence[AudioInput], log_warnings: bool = True, with_masks: bool = True
) -> Iterator[Iterator[ScoredWindow]]:
    """Yield an iterator of scored windows for each source. Consume each one before advancing to the next.

    If a source is unreadable, its iterator raises EarmarkError, and the other sources are unaffected.
    """
    max_frequency_hz = max(scorer.max_frequency_hz for scorer in scorers)
    recordings = [(audio, AudioDiagnostics(max_frequency_hz) if log_warnings else None) for audio in sources]
    streams = [_iter_outputs(scorer, recordings, with_masks) for scorer in scorers]
    for index, outputs in groupby(heapq.merge(*streams, key=lambda item: item[:2]), key=lambda item: item[0]):
        yield _iter_checked_windows(outputs, *recordings[index])


class ClipScoreAggregator:
    """The running maximum scores and mean embedding of one recording's windows."""

    def __init__(self, classes: list[str], scorers: list[Scorer]) -> None:
        self.classes = classes
        self._max_scores = {scorer: np.zeros((len(scorer.models), len(classes)), np.float32) for scorer in scorers}
        self._embedding_sums = {scorer: np.zeros(1, np.float32) for scorer in scorers}
        self._window_counts = dict.fromkeys(scorers, 0)

    def add(self, scored_window: ScoredWindow) -> None:
        scorer, _, scores = scored_window
        self._max_scores[scorer] = np.maximum(self._max_scores[scorer], scores.by_model.numpy())
        self._embedding_sums[scorer] = self._embedding_sums[scorer] + scores.embedding.numpy()
        self._window_counts[scorer] += 1

    def get_scores(self) -> dict[str, float]:
        """Return each class's maximum score over windows, averaged over models, as in a run's stored predictions."""
        mean = np.concatenate(list(self._max_scores.values())).mean(0)
        return dict(zip(self.classes, mean.tolist(), strict=True))

    def get_embedding(self) -> NDArray[np.float32]:
        return np.concatenate([total / self._window_counts[scorer] for scorer, total in self._embedding_sums.items()])
