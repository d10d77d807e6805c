"""SONYC-UST's taxonomy of 8 coarse categories and 29 fine tags, and label matrices of clips by tags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from earmark.runs.predictions import FloatArray, Predictions
from earmark.utils.errors import EarmarkError

Level = Literal["fine", "coarse"]
LEVELS: tuple[Level, Level] = ("fine", "coarse")
CLIP_COLUMN = "audio_filename"
MACHINERY_INDEX, NON_MACHINERY_INDEX = 1, 2  # among the coarse columns

# Each category's name, complete tags and X tag, in the order of their ids.
_SONYC_CATEGORIES = [
    ("engine", "small-sounding-engine medium-sounding-engine large-sounding-engine", "engine-of-uncertain-size"),
    ("machinery-impact", "rock-drill jackhammer hoe-ram pile-driver", "other-unknown-impact-machinery"),
    ("non-machinery-impact", "non-machinery-impact", None),
    ("powered-saw", "chainsaw small-medium-rotating-saw large-rotating-saw", "other-unknown-powered-saw"),
    ("alert-signal", "car-horn car-alarm siren reverse-beeper", "other-unknown-alert-signal"),
    ("music", "stationary-music mobile-music ice-cream-truck", "music-from-uncertain-source"),
    (
        "human-voice",
        "person-or-small-group-talking person-or-small-group-shouting large-crowd amplified-speech",
        "other-unknown-human-voice",
    ),
    ("dog", "dog-barking-whining", None),
]


@dataclass(frozen=True)
class Category:
    """A coarse category. `tags` maps fine tag ids to names, and the id X is the tag for other or uncertain sounds."""

    id: str
    name: str
    tags: dict[str, str]

    def list_columns(self, level: Level) -> list[str]:
        if level == "coarse":
            return [f"{self.id}_{self.name}"]
        return [f"{self.id}-{tag}_{name}" for tag, name in self.tags.items()]

    def get_complete_mask(self, level: Level) -> list[bool]:
        """Return whether each column of `level` is "complete", the official term for a tag other than X."""
        return [True] if level == "coarse" else [tag != "X" for tag in self.tags]


@dataclass(frozen=True)
class Taxonomy:
    categories: tuple[Category, ...]

    def list_columns(self, *levels: Level) -> list[str]:
        """Return the column names of `levels`, by default both, in the order of a submission's CSV."""
        return [
            name for level in levels or LEVELS for category in self.categories for name in category.list_columns(level)
        ]

    def list_uncertain_columns(self) -> list[str]:
        """Return the column names of the X tags."""
        return [
            name
            for category in self.categories
            for name, is_complete in zip(category.list_columns("fine"), category.get_complete_mask("fine"), strict=True)
            if not is_complete
        ]

    def get_category_slices(self, level: Level) -> list[slice]:
        """Return the slice of each category's columns within the columns of `level`."""
        slices, start = [], 0
        for category in self.categories:
            slices.append(slice(start, start + len(category.list_columns(level))))
            start = slices[-1].stop
        return slices

    def find_levels(self, classes: list[str]) -> list[Level]:
        return [level for level in LEVELS if self.list_columns(level)[0] in classes]

    def derive_coarse(self, fine: FloatArray) -> FloatArray:
        """Return [clips, categories], the maximum over each category's tags in `fine` [clips, fine tags]."""
        return np.maximum.reduceat(fine, [columns.start for columns in self.get_category_slices("fine")], axis=1)


def _build_sonyc_taxonomy() -> Taxonomy:
    categories = []
    for category_id, (name, complete_tags, uncertain_tag) in enumerate(_SONYC_CATEGORIES, 1):
        tags = {str(tag_id): tag for tag_id, tag in enumerate(complete_tags.split(), 1)}
        if uncertain_tag:
            tags["X"] = uncertain_tag
        categories.append(Category(str(category_id), name, tags))
    return Taxonomy(tuple(categories))


SONYC = _build_sonyc_taxonomy()


def read_taxonomy(path: Path) -> Taxonomy:
    from earmark.utils.documents import normalize_keys, read_yaml

    document = normalize_keys(read_yaml(path))
    categories = []
    try:
        for category_id, name in document["coarse"].items():
            tags = {tag_id.upper(): tag_name.strip() for tag_id, tag_name in document["fine"][category_id].items()}
            categories.append(Category(category_id, name.strip(), tags))
    except KeyError, AttributeError, TypeError:
        categories = []
    if not categories:
        raise EarmarkError(f"{path} does not list `coarse` and `fine` tags. Give dcase-ust-taxonomy.yaml, or none.")
    return Taxonomy(tuple(categories))


@dataclass(frozen=True)
class Labels:
    """A matrix [clips, tags] of labels for each level."""

    clips: list[str]
    levels: dict[Level, FloatArray]
    taxonomy: Taxonomy = SONYC

    def select_rows(self, rows: Sequence[int] | NDArray[np.intp]) -> Labels:
        levels = {level: values[rows] for level, values in self.levels.items()}
        return replace(self, clips=[self.clips[row] for row in rows], levels=levels)

    def select_clips(self, clips: list[str]) -> Labels:
        return self.select_rows(_find_clip_indexes(clips, self.clips))

    def derive_coarse(self) -> Labels:
        coarse = self.taxonomy.derive_coarse(self.levels["fine"])
        return replace(self, levels={**self.levels, "coarse": coarse})

    def to_matrix(self, *levels: Level) -> FloatArray:
        return np.hstack([self.levels[level] for level in levels or self.levels])

    def label_predictions(self, predictions: Predictions) -> Predictions:
        """Return the predictions for `self.clips`, in that order, with these labels as their truth."""
        truth = self.to_matrix(*self.taxonomy.find_levels(predictions.classes))
        return replace(predictions.select_rows(_find_clip_indexes(self.clips, predictions.clips)), truth=truth)


def _find_clip_indexes(requested_clips: list[str], clips: list[str]) -> list[int]:
    index_by_clip = {clip: index for index, clip in enumerate(clips)}
    return [index_by_clip[clip] for clip in requested_clips]


def apply_machinery_error(coarse: Predictions) -> Predictions:
    """Return `coarse` with machinery impact as the maximum of both impact categories, as it was before v0.4."""
    scores, truth = coarse.scores.copy(), coarse.truth.copy()
    for values in (scores, truth):
        values[:, MACHINERY_INDEX] = values[:, [MACHINERY_INDEX, NON_MACHINERY_INDEX]].max(1)
    return replace(coarse, scores=scores, truth=truth)
