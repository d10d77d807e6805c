"""SONYC-UST's annotation table, which has one row per clip and annotator, and detection of its release."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from earmark.data import SAMPLE, SAMPLE_PREFIX, UNKNOWN, normalize_split
from earmark.task5.taxonomy import CLIP_COLUMN, LEVELS, MACHINERY_INDEX, NON_MACHINERY_INDEX, SONYC, Labels, Taxonomy
from earmark.utils.errors import EarmarkError, find_duplicates, format_names
from earmark.utils.files import hash_values
from earmark.utils.tables import Table, read_table

VERIFIED_ANNOTATOR_ID = 0  # volunteers have positive ids, and members of the SONYC team negative ones
NOT_ANNOTATED = -1

SONYC_2019, SONYC_2020 = "sonyc-2019", "sonyc-2020"
ANNOTATION_FILENAMES = ("annotations.csv", "annotations-dev.csv")
CLIP_COUNTS = {
    SONYC_2019: {"train": 2351, "validate": 443, "test": 274},
    SONYC_2020: {"train": 13_538, "validate": 4308, "test": 664},
}
VERIFIED_CLIP_COUNT_2020 = 538
VALIDATE_2019_HASH = "ba337af416677d34369c9cde"  # of the clip names and fine labels, equal in v0.2 and v0.4


@dataclass(frozen=True)
class Annotations:
    """The rows of an annotation table. `source` names it in messages, and `presence` contains 1, 0 or -1."""

    source: str
    splits: NDArray[np.str_]
    annotators: NDArray[np.float64]
    presence: Labels

    def select_rows(self, row_mask: NDArray[np.bool_]) -> Annotations:
        rows = np.flatnonzero(row_mask)
        return Annotations(self.source, self.splits[rows], self.annotators[rows], self.presence.select_rows(rows))

    def select_splits(self, splits: Collection[str]) -> Annotations:
        return self.select_rows(np.isin(self.splits, list(splits)))

    def list_clips(self, split: str) -> list[str]:
        return sorted({self.presence.clips[row] for row in np.flatnonzero(self.splits == split)})

    @cached_property
    def verified_mask(self) -> NDArray[np.bool_]:
        """Whether each row has verified labels. The evaluation rows of v2.2 contain only -1, so they do not."""
        return np.asarray(
            (self.annotators == VERIFIED_ANNOTATOR_ID) & (self.presence.levels["fine"] != NOT_ANNOTATED).any(1)
        )

    def list_verified_splits(self) -> list[str]:
        return sorted(set(self.splits[self.verified_mask].tolist()))

    def get_truth(self, split: str) -> Labels:
        """Return the verified labels of `split` as given, sorted by clip name."""
        rows = np.flatnonzero((self.splits == split) & self.verified_mask)
        if not len(rows):
            splits = self.list_verified_splits()
            remedy = f"Use one of: {format_names(splits)}." if splits else "Use another release."
            raise EarmarkError(f"{self.source} has no verified labels (annotator_id 0) for split {split}. {remedy}")
        truth = self.presence.select_rows(sorted(rows, key=self.presence.clips.__getitem__))
        if duplicates := find_duplicates(truth.clips):
            raise EarmarkError(f"{self.source} has several verified rows for {format_names(duplicates)}. Keep one.")
        if len(incomplete_rows := np.flatnonzero((truth.to_matrix() == NOT_ANNOTATED).any(1))):
            clips = format_names(truth.clips[row] for row in incomplete_rows)
            raise EarmarkError(f"{self.source} has -1 in the verified row of {clips}. Scoring needs 0 or 1.")
        return truth

    def average_votes(self) -> Labels:
        """Return each clip's mean over the rows that annotate a tag. Coarse labels are derived from fine ones first."""
        presence = self.presence.derive_coarse()
        means = {}
        for level, values in presence.levels.items():
            annotated = pd.DataFrame(values).where(values != NOT_ANNOTATED)
            means[level] = annotated.groupby(np.array(presence.clips)).mean().fillna(0)
        return Labels(means["fine"].index.tolist(), {level: mean.to_numpy() for level, mean in means.items()})

    def has_machinery_error(self) -> bool:
        """Return whether machinery impact is marked because of non-machinery impact, as it was before v0.4."""
        if self.presence.taxonomy != SONYC:
            return False
        given, derived = self.presence.levels["coarse"], self.presence.derive_coarse().levels["coarse"]
        is_unexplained = (given[:, MACHINERY_INDEX] == 1) & (derived[:, MACHINERY_INDEX] < 1)
        return bool((is_unexplained & (derived[:, NON_MACHINERY_INDEX] == 1)).any())

    def to_frame(self) -> pd.DataFrame:
        """Return the annotations in the format that `parse_annotations` reads."""
        columns = _list_presence_columns(self.presence.taxonomy.list_columns())
        rows = pd.DataFrame({"split": self.splits, CLIP_COLUMN: self.presence.clips, "annotator_id": self.annotators})
        presence = pd.DataFrame(self.presence.to_matrix().astype(int), columns=columns)
        return rows.astype({"annotator_id": int}).join(presence)


def _list_presence_columns(tags: list[str]) -> list[str]:
    return [f"{tag}_presence" for tag in tags]


def parse_annotations(table: Table, taxonomy: Taxonomy = SONYC) -> Annotations:
    table.find_columns(["split", "annotator_id"])
    levels = {}
    for level in LEVELS:
        columns = _list_presence_columns(taxonomy.list_columns(level))
        values = levels[level] = table.parse_finite_floats(columns)
        table.require_cells((values == 0) | (np.abs(values) == 1), columns, "1, 0 or -1")
    raw_splits, inverse = np.unique(table.get_text("split"), return_inverse=True)
    splits = np.array([normalize_split(split) for split in raw_splits])[inverse]
    annotator_ids = table.parse_finite_floats(["annotator_id"])[:, 0]
    return Annotations(table.source, splits, annotator_ids, Labels(table.get_text(CLIP_COLUMN), levels, taxonomy))


def read_annotations(path: Path) -> Annotations:
    return parse_annotations(read_table(path, [CLIP_COLUMN]))


def find_annotation_file(directory: Path) -> Path:
    """Return the path of the only annotation table in `directory`, or at most two levels below it."""
    if not directory.is_dir():
        raise EarmarkError(f"{directory} is not a directory. Give --data the directory of annotations.csv.")
    for prefix in ("", "*/", "*/*/"):
        for name in ANNOTATION_FILENAMES:
            if len(paths := sorted(directory.glob(prefix + name))) > 1:
                raise EarmarkError(f"{directory} has several data sets ({format_names(paths)}). Give --data one.")
            if paths:
                return paths[0]
    raise EarmarkError(f"{directory} has no annotations.csv. Check --data, or run `download sonyc`.")


def list_evaluation_clips(directory: Path, annotations: Annotations) -> list[str]:
    """Return the sorted clip names with `test` rows or, as needed before v0.4, in an audio-eval directory."""
    from earmark.audio.discovery import find_audio

    paths = (path for path in find_audio(directory) if "audio-eval" in str(path.relative_to(directory).parent))
    return sorted({*annotations.list_clips("test"), *(path.name for path in paths)})


def detect_release(annotations: Annotations, split: str = "validate") -> str:
    """Return the release whose `split` the annotations contain, or `UNKNOWN` if it seems incomplete or modified."""
    if all(clip.startswith(SAMPLE_PREFIX) for clip in annotations.presence.clips):
        return SAMPLE
    if "validate" not in annotations.list_verified_splits():
        return UNKNOWN
    truth = annotations.get_truth("validate")
    clip_count = len(annotations.list_clips("validate"))
    release = UNKNOWN
    if hash_values(truth.clips, truth.levels["fine"].astype("u1").tobytes()) == VALIDATE_2019_HASH:
        release = SONYC_2019
    elif len(truth.clips) == VERIFIED_CLIP_COUNT_2020 and clip_count == CLIP_COUNTS[SONYC_2020]["validate"]:
        release = SONYC_2020
    is_complete = split == "validate" or len(annotations.list_clips(split)) == CLIP_COUNTS.get(release, {}).get(split)
    return release if is_complete else UNKNOWN
