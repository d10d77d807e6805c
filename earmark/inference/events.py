"""Decodes a stream of frame scores into events."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.data.annotations import Event
from earmark.inference.scorer import FRAMES_PER_SECOND, Scorer
from earmark.inference.stream import ScoredWindow

MIN_PEAK_FRACTION = 0.3  # of the window's score, at which a frame of a clip-level model is active
HYSTERESIS_ODDS_RATIO = 0.25  # the odds at which an event continues, divided by the threshold's odds
MIN_GAP_SECONDS = 1.0  # events of one class with a shorter gap are merged

Thresholds = NDArray[np.float64]  # [classes]; infinite for a class that is never an event


class FrameScores(NamedTuple):
    """The scores of consecutive frames of one recording."""

    window_scores: NDArray[np.float32]  # [classes, frames]: the score of the window that contains each frame
    frame_scores: NDArray[np.float32]  # [classes, frames]
    end: float  # the end of the audio that has been scored so far, in seconds


class FrameAligner:
    """The mean frame scores of scorers whose windows differ in length. A frame is buffered until all have scored it."""

    def __init__(self, class_count: int, scorers: Sequence[Scorer]) -> None:
        self._pending = {scorer: np.empty((class_count, 0, 2), np.float32) for scorer in scorers if scorer.has_masks}
        self._end = 0.0

    def add(self, scored_window: ScoredWindow) -> FrameScores:
        """Buffer a window's frames, and return those that are now complete, if any. Digital silence scores 0."""
        scorer, window, scores = scored_window
        if scores.frames is not None:
            score_pairs = np.stack(np.broadcast_arrays(scores.clip.numpy()[:, None], scores.frames.numpy()), 2)
            new_frames = window.drop_overlap(score_pairs, FRAMES_PER_SECOND) * np.float32(not window.is_silent)
            self._pending[scorer] = np.hstack([self._pending[scorer], new_frames])
            self._end = max(self._end, window.end)
        frame_count = min(pending.shape[1] for pending in self._pending.values())
        complete = [pending[:, :frame_count] for pending in self._pending.values()]
        weights = np.array([len(scorer.models) for scorer in self._pending], np.float32)
        mean = np.average(complete, 0, weights) if len(complete) > 1 else complete[0]
        self._pending = {scorer: pending[:, frame_count:] for scorer, pending in self._pending.items()}
        return FrameScores(mean[..., 0], mean[..., 1], self._end)


class EventDecoder:
    """A streaming decoder of events, which are runs of active frames whose peak score reaches the class's threshold.

    If the model was trained on frame targets, a frame is active above a lower, hysteresis threshold. Otherwise frame
    scores are not calibrated, so a frame is active if its window reaches the threshold and it is near that score.
    """

    def __init__(self, classes: Sequence[str], scorers: Sequence[Scorer], thresholds: Thresholds) -> None:
        self.classes, self.thresholds = classes, thresholds
        self._is_frame_level = all(scorer.is_frame_level for scorer in scorers if scorer.has_masks)
        self._aligner = FrameAligner(len(classes), scorers)
        self._open_events: dict[int, Event] = {}  # each class's last, which may still grow or reach the threshold
        self._closed_events: list[Event] = []
        self._frame_count, self._end = 0, 0.0

    def add(self, scored_window: ScoredWindow) -> None:
        self.extend(self._aligner.add(scored_window))

    def extend(self, frames: FrameScores) -> None:
        """Decode the frames that follow those already decoded."""
        if self._is_frame_level:
            thresholds = self.thresholds.clip(max=1)[:, None]
            scaled = thresholds * HYSTERESIS_ODDS_RATIO
            scores = frames.frame_scores
            is_active = scores >= scaled / (scaled + 1 - thresholds)
        else:
            scores = frames.window_scores
            is_active = (scores >= self.thresholds[:, None]) & (frames.frame_scores >= MIN_PEAK_FRACTION * scores)
        class_indexes, edges = np.nonzero(np.diff(is_active, prepend=False, append=False))
        for index, (onset, offset) in zip(class_indexes[::2].tolist(), edges.reshape(-1, 2).tolist(), strict=True):
            start, end = ((self._frame_count + edge) / FRAMES_PER_SECOND for edge in (onset, offset))
            self._add_interval(index, start, end, float(scores[index, onset:offset].max()))
        self._frame_count, self._end = self._frame_count + is_active.shape[1], frames.end

    def _add_interval(self, class_index: int, start: float, end: float, score: float) -> None:
        """Merge an active interval into the class's open event, or close that event and open another."""
        if previous := self._open_events.get(class_index):
            if start - previous.end < MIN_GAP_SECONDS:
                start, score = previous.start, max(score, previous.score)
            elif previous.score >= self.thresholds[class_index]:
                self._closed_events.append(previous)
        self._open_events[class_index] = Event(start, end, self.classes[class_index], score)

    def get_events(self) -> list[Event]:
        """Return the events so far, sorted by start time and clipped to the end of the audio."""
        events = [event for index, event in self._open_events.items() if event.score >= self.thresholds[index]]
        return sorted(
            Event(event.start, round(min(event.end, self._end), 3), event.tag, event.score)
            for event in self._closed_events + events
        )
