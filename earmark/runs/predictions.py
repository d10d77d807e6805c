"""The common format in which every task's scores are stored, averaged, compared and reported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from earmark.data import TEST, VALIDATE
from earmark.utils.errors import EarmarkError
from earmark.utils.tables import Table, read_table, write_table

if TYPE_CHECKING:
    from earmark.data.clips import Clips
    from earmark.runs.run import Run


FloatArray = NDArray[np.float64]
SCORE_DECIMALS = 7  # as in the CSV files, so that a file gets the same metrics as its run


@dataclass(frozen=True)
class Predictions:
    """Held-out scores: each clip was scored by a model that was not trained on its split or fold.

    `scores` and `truth` are [clips, classes], and `truth` is NaN where it is unknown. `decisions` has the predicted
    classes, if a run's thresholds chose them.
    """

    clips: list[str]
    splits: NDArray[np.str_]
    classes: list[str]
    scores: FloatArray
    truth: FloatArray
    multilabel: bool = True
    decisions: NDArray[np.bool_] | None = None

    @classmethod
    def from_scores(
        cls, clips: list[str], classes: list[str], scores: FloatArray, split: str = VALIDATE
    ) -> Predictions:
        """Return predictions whose truth is unknown."""
        return cls(clips, np.full(len(clips), split), classes, scores, np.full(scores.shape, np.nan))

    @classmethod
    def from_clips(cls, held_out: Sequence[Clips], scores: NDArray[np.float32]) -> Predictions:
        """Return one model's predictions, from its `scores` for the concatenation of `held_out`."""
        return cls(
            clips=[name for clips in held_out for name in clips.names],
            splits=np.concatenate([clips.splits for clips in held_out]),
            classes=held_out[0].classes,
            scores=scores.astype(np.float64),
            truth=np.concatenate([clips.targets for clips in held_out], dtype=np.float64),
            multilabel=held_out[0].multilabel,
        )

    @staticmethod
    def average(systems: Sequence[Predictions], weights: Sequence[int] | None = None) -> Predictions:
        """Return the weighted mean of predictions that have the same clips and classes, in the same order."""
        scores = np.average([system.scores for system in systems], 0, weights)
        return replace(systems[0], scores=scores.round(SCORE_DECIMALS), decisions=None)

    def select_rows(self, rows: Sequence[int] | NDArray[np.intp]) -> Predictions:
        clips = [self.clips[row] for row in rows]
        return replace(self._slice_arrays(np.s_[rows, :]), clips=clips, splits=self.splits[rows])

    def select_classes(self, classes: list[str]) -> Predictions:
        columns = [self.classes.index(name) for name in classes]
        return replace(self._slice_arrays(np.s_[:, columns]), classes=classes)

    def _slice_arrays(self, index: tuple[Any, Any]) -> Predictions:
        decisions = None if self.decisions is None else self.decisions[index]
        return replace(self, scores=self.scores[index], truth=self.truth[index], decisions=decisions)

    def predict_class_prior(self) -> Predictions:
        """Return the chance-level predictions, which give every clip each class's frequency in the truth."""
        prior = self.is_present.sum(0) / self.is_known.sum(0).clip(min=1)
        return replace(self, scores=np.tile(prior, (len(self.clips), 1)), decisions=None)

    def group_by_fold(self) -> dict[str, Predictions]:
        folds = dict.fromkeys(self.splits.tolist())
        return {fold: self.select_rows(np.flatnonzero(self.splits == fold)) for fold in folds}

    def group_by_split(self) -> dict[str, Predictions]:
        """Return the predictions for the validate and test splits, where present. All folds count as validate."""
        splits = np.where(self.splits == TEST, TEST, VALIDATE)
        return {
            split: self.select_rows(np.flatnonzero(splits == split)) for split in (VALIDATE, TEST) if split in splits
        }

    @property
    def split(self) -> str:
        return TEST if (self.splits == TEST).all() else VALIDATE

    @property
    def is_present(self) -> NDArray[np.bool_]:
        return self.truth > 0

    @property
    def is_known(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.truth)

    @property
    def is_predicted(self) -> NDArray[np.bool_]:
        """The mask [clips, classes] of `decisions`, or else of scores >= 0.5 (multi-label) or the top class."""
        if self.decisions is not None:
            return self.decisions
        if self.multilabel:
            return self.scores >= 0.5
        return np.asarray(self.scores.argmax(1)[:, None] == np.arange(len(self.classes)))


def write_predictions(run: Run, predictions: Predictions) -> None:
    clip_columns = pd.DataFrame({"file": predictions.clips, "part": predictions.splits})
    truth = pd.DataFrame(predictions.truth, columns=predictions.classes).convert_dtypes()  # 1 rather than 1.0
    scores = pd.DataFrame(predictions.scores, columns=predictions.classes)
    write_table(run.directory / "truth.csv", clip_columns.join(truth.add_prefix("is ")))
    write_table(run.directory / "predictions.csv", clip_columns.join(scores.add_prefix("score ")))


def read_predictions(run: Run) -> Predictions:
    run.require_scores()
    classes = run.manifest.classes
    truth, scores = (
        read_table(run.require_file(name), ["file"], ["part"]) for name in ("truth.csv", "predictions.csv")
    )
    if truth.get_text("file") != scores.get_text("file"):
        raise EarmarkError(f"{scores.source} does not match truth.csv. Run the training command again.")

    def parse_class_columns(table: Table) -> FloatArray:  # by index, as class names may differ only in case
        indexed_table = replace(table, keys=[str(index) for index in range(len(table.keys))])
        columns = [str(index + 2) for index in range(len(classes))]
        return indexed_table.parse_finite_floats(columns, allow_empty=table is truth and table.ends_with_newline)

    clips, splits = truth.get_text("file"), np.array(truth.get_text("part"))
    return Predictions(
        clips, splits, classes, parse_class_columns(scores), parse_class_columns(truth), run.manifest.multilabel
    )
