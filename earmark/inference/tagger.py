"""The tagger that `earmark.load` returns."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import IO, TypeIs, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earmark.audio.io import AudioInput, EncodedAudio, Waveform
from earmark.data.annotations import Event
from earmark.inference.events import EventDecoder, Thresholds
from earmark.inference.scorer import Scorer, load_audioset_scorer, load_scorers
from earmark.inference.stream import ClipScoreAggregator, ScoredWindow, score_recordings
from earmark.models.config import PRETRAINED_TAGGERS, load_audioset_classes
from earmark.models.runtime import choose_device
from earmark.runs.manifest import DEFAULT_THRESHOLD
from earmark.runs.run import Run
from earmark.runs.user_code import UserCode
from earmark.utils.errors import EarmarkError

AudioFile = str | PathLike[str] | IO[bytes]
Audio = AudioFile | ArrayLike


def _is_file(audio: object) -> TypeIs[AudioFile]:
    return isinstance(audio, str | PathLike) or hasattr(audio, "read")


def _to_audio_input(audio: Audio, sample_rate: int | None = None) -> AudioInput:
    if _is_file(audio):
        return Path(audio) if isinstance(audio, str | PathLike) else EncodedAudio.from_file(audio)
    if isinstance(audio, bytes):
        return EncodedAudio(audio, "The audio")
    if sample_rate is None:
        raise EarmarkError("An array needs its sample rate, as in tagger.scores(samples, 44100).")
    return Waveform.from_array(cast(ArrayLike, audio), sample_rate)


class Tagger:
    """A model for inference. `audio` is a path, an open file, or an array of samples whose sample rate is `rate`."""

    def __init__(self, run: str | PathLike[str], device: str = "auto", code: Sequence[UserCode] = ()) -> None:
        self.name = str(Path(run))
        is_pretrained = self.name in PRETRAINED_TAGGERS and not Path(run, "run.yaml").exists()
        self.run = None if is_pretrained else Run.open(Path(run), code)
        if self.run:
            self.run.check_user_code("network")
            self.run.manifest.data.log_notices()
            self.classes = self.run.manifest.classes
            self.scorers = load_scorers(self.run, choose_device(device))
        elif code:
            raise EarmarkError(f"{self.name} is pretrained, and takes no user-defined network. Omit --network.")
        else:
            self.classes = list(load_audioset_classes())
            self.scorers = [load_audioset_scorer(PRETRAINED_TAGGERS[self.name], choose_device(device))]

    def scores(self, audio: Audio, rate: int | None = None) -> dict[str, float]:
        """Return each class's score from 0 to 1. For a long recording, that is the maximum over its windows."""
        return self._aggregate_windows(self._score_windows(audio, rate)).get_scores()

    def score_each(self, files: AudioFile | Iterable[AudioFile]) -> Iterator[dict[str, float] | EarmarkError]:
        """Yield each file's scores in order, or its error if it is unreadable. Files are scored in batches."""
        sources = [_to_audio_input(file) for file in ([files] if _is_file(files) else files)]
        for scored_windows in score_recordings(self.scorers, sources, with_masks=False):
            try:
                yield self._aggregate_windows(scored_windows).get_scores()
            except EarmarkError as error:
                yield error

    def get_thresholds(self, threshold: float | None = None) -> Thresholds:
        """Return each class's detection threshold: `threshold`, or else the one that `train` chose, or else 0.5."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise EarmarkError(f"The threshold is {threshold}. Give a value from 0 to 1.")
        stored = dict(self.run.manifest.thresholds) if self.run and threshold is None else {}
        if self.run and self.run.manifest.background:
            stored[self.run.manifest.background] = np.inf
        default = DEFAULT_THRESHOLD if threshold is None else threshold
        return np.array([stored.get(name, default) for name in self.classes], np.float64)

    def timeline(self, audio: Audio, rate: int | None = None, threshold: float | None = None) -> list[Event]:
        """Return the (start, end, tag) of each event, in seconds and sorted by start. Each also has a `score`."""
        self.require_detector(threshold)
        decoder = EventDecoder(self.classes, self.scorers, self.get_thresholds(threshold))
        for scored_window in self._score_windows(audio, rate, with_masks=True):
            decoder.add(scored_window)
        return decoder.get_events()

    def embeddings(self, audio: Audio, rate: int | None = None) -> NDArray[np.float32]:
        """Return one vector for the recording: each model's last hidden layer, averaged over time."""
        return self._aggregate_windows(self._score_windows(audio, rate)).get_embedding()

    def require_detector(self, threshold: float | None = None) -> None:
        """Raise unless the model has masks, and either `threshold` is given or its run has finished."""
        self.get_mask_scorer()
        if self.run and threshold is None:
            self.run.require_finished()

    def get_mask_scorer(self) -> Scorer:
        """Return the scorer whose masks are used for plots and separation. Raise if no scorer has masks."""
        for scorer in self.scorers:
            if scorer.has_masks:
                return scorer
        if self.run and any("network" in member.recipe.code for member in self.run.list_members()):
            raise EarmarkError(
                f"The network of {self.name} returns only clip scores, so it gives no events, plot or separation."
                " Train one that returns [clips, frames, classes]."
            )
        raise EarmarkError(
            f"{self.name} is a TFNet run, which has no masks, so it gives no events, plot or separation."
            " Use a run from `dev` or `train`, or an ESC run with --recipe audioset."
        )

    def _score_windows(self, audio: Audio, sample_rate: int | None, with_masks: bool = False) -> Iterator[ScoredWindow]:
        return next(score_recordings(self.scorers, [_to_audio_input(audio, sample_rate)], with_masks=with_masks))

    def _aggregate_windows(self, scored_windows: Iterable[ScoredWindow]) -> ClipScoreAggregator:
        aggregator = ClipScoreAggregator(self.classes, self.scorers)
        for scored_window in scored_windows:
            aggregator.add(scored_window)
        return aggregator
