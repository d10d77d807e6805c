"""Reads a user's labels for `train` and `train --dry-run`, without importing torch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from earmark.api.runs import PathArgument
from earmark.data.readers.columns import ColumnChoices
from earmark.runs.task import Dataset
from earmark.tasks.own import Own
from earmark.utils.errors import EarmarkError
from earmark.utils.text import escape_surrogates

LabelSource = PathArgument | pd.DataFrame
Columns = Mapping[str, str | int | None] | Sequence[str] | None  # as {"label": "Species"}, or as ["label=Species"]


def read_own_dataset(sources: Sequence[LabelSource], audio: PathArgument | None, columns: Columns) -> Dataset:
    if not sources:
        raise EarmarkError("There is nothing to train on. Give a directory, a label file or a data frame.")
    expanded_sources = [source if isinstance(source, pd.DataFrame) else Path(source).expanduser() for source in sources]
    audio_directory = None if audio is None else Path(audio).expanduser()
    return Own.read(*expanded_sources, audio=audio_directory, columns=ColumnChoices(columns or ()))


def read_labels(*sources: LabelSource, audio: PathArgument | None = None, columns: Columns = None) -> pd.DataFrame:
    """Return the labels that `train` would use: `file`, `start`, `end` and `tag`.

    The times of a weak label are NaN. Background is not listed.
    """
    segment_set, rows = read_own_dataset(sources, audio, columns).segment_set, []
    for segment in segment_set.segments if segment_set else ():
        interval = (segment.audio.start, segment.audio.end) if segment.is_review_mark else (math.nan, math.nan)
        labels = [(*interval, tag) for tag in segment.tags] if segment.events is None else segment.events
        rows += [(escape_surrogates(segment.audio.path), *label) for label in labels]
    frame = pd.DataFrame(rows, columns=["file", "start", "end", "tag"]).astype({"start": float, "end": float})
    return frame.round(3).sort_values(list(frame.columns), ignore_index=True)
