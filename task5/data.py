"""SONYC-UST's clips and training targets, and a generated sample in the same layout.

Cartwright et al., "SONYC Urban Sound Tagging (SONYC-UST)", DCASE 2019. CC BY 4.0.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earmark.data import SAMPLE, SAMPLE_PREFIX
from earmark.data.audio_index import AudioIndex
from earmark.data.clips import Clips
from earmark.data.synthesis import get_sample_directory, write_synthetic_clip
from earmark.runs.manifest import Data
from earmark.task5.annotations import (
    VERIFIED_ANNOTATOR_ID,
    Annotations,
    detect_release,
    find_annotation_file,
    list_evaluation_clips,
    read_annotations,
)
from earmark.task5.taxonomy import SONYC, Labels, read_taxonomy
from earmark.utils.errors import EarmarkError, find_duplicates, format_names
from earmark.utils.tables import write_table

DEVELOPMENT_SPLITS = ("train", "validate")

# The probability that a tag is present, given the fraction of its annotators who mark it.
# Volunteers give many false negatives and few false positives. docs/recipes.md says how these were measured.
VOTE_FRACTIONS = [0, 1 / 3, 2 / 3, 1]
PRESENCE_PROBABILITIES = {"fine": [0, 0.4, 0.8, 1], "coarse": [0, 0.65, 0.95, 1]}
TAG_PRIOR_WEIGHT = 0.3  # of a category's overall distribution of fine tags, relative to a clip's evidence

SAMPLE_CLIP_COUNTS = {"train": 160, "validate": 48, "test": 32}
SAMPLE_DIRECTORY_NAMES = {"train": "train", "validate": "validate", "test": "audio-eval"}
SAMPLE_CATEGORY_PROBABILITY = 0.25
SAMPLE_VOLUNTEER_RECALL = 0.85


@dataclass(frozen=True)
class Sonyc:
    """A copy of SONYC-UST. `clips` contains all three splits, without targets, which depend on the recipe."""

    directory: Path
    annotations: Annotations
    clips: Clips

    @classmethod
    def read(cls, directory: Path) -> Sonyc:
        """Read and validate the annotations, and locate each clip's audio file without opening it."""
        table_path = find_annotation_file(directory)
        directory, annotations = table_path.parent, read_annotations(table_path)
        taxonomy_path = directory / "dcase-ust-taxonomy.yaml"
        if taxonomy_path.exists() and read_taxonomy(taxonomy_path) != SONYC:
            raise EarmarkError(f"{taxonomy_path} is not SONYC-UST's taxonomy. For other tags, use `train`.")
        if unknown_splits := set(annotations.splits.tolist()) - {*DEVELOPMENT_SPLITS, "test"}:
            raise EarmarkError(f"{table_path} has split {format_names(unknown_splits)}. Use train, validate or test.")
        names_by_split = {split: annotations.list_clips(split) for split in DEVELOPMENT_SPLITS}
        if not names_by_split["train"]:
            raise EarmarkError(f"{table_path} has no rows with split train. Get a complete copy.")
        annotations.get_truth("validate")  # raises if the verified labels are missing or invalid
        names_by_split["test"] = list_evaluation_clips(directory, annotations)
        names = [name for split_names in names_by_split.values() for name in split_names]
        if duplicates := find_duplicates(names):
            raise EarmarkError(f"{table_path}: {format_names(duplicates)} is in several splits. Keep each clip in one.")
        index = AudioIndex(directory)
        paths = index.locate(names)
        if unlisted := [path.name for path in index.find_unlisted(paths) if path.parent.name in DEVELOPMENT_SPLITS]:
            raise EarmarkError(
                f"{table_path} has no rows for {format_names(unlisted)}, so it may be truncated."
                " Get a complete copy, or move those clips out of train/ and validate/."
            )
        splits = [split for split, split_names in names_by_split.items() for _ in split_names]
        targets = np.zeros((len(names), 0), np.float32)
        return cls(directory, annotations, Clips(names, [paths[name] for name in names], splits, targets, [], True))

    @property
    def has_evaluation_audio(self) -> bool:
        return any(path.exists() for path in self.clips.select_splits(["test"]).files)

    def check_and_describe(self) -> Data:
        """Validate every audio file, and return the data set's name, release, path and fingerprint.

        The fingerprint does not depend on the recipe, so that runs of different recipes can form an ensemble.
        """
        development_clips = self.clips.select_splits(DEVELOPMENT_SPLITS)
        (self.clips if self.has_evaluation_audio else development_clips).check(equal_lengths=True)
        votes = self.annotations.select_splits(DEVELOPMENT_SPLITS).average_votes()
        fingerprint = development_clips.fingerprint(votes.to_matrix())
        directory, release = self.directory.resolve(), detect_release(self.annotations)
        name = SAMPLE if release == SAMPLE else directory.name
        return Data(name=name, release=release, path=str(directory), fingerprint=fingerprint)


def compute_targets(annotations: Annotations, method: str) -> Labels:
    """Return each clip's training targets, by the `method` that the recipe key `targets` names.

    `mean` averages a clip's rows. `verified` uses its verified row, or else the probability given the votes. `shared`
    does the same, then divides each category's probability among its fine tags.
    """
    votes = annotations.average_votes()
    if method == "mean":
        return votes
    targets = Labels(votes.clips, {})
    for level, fractions in votes.levels.items():
        targets.levels[level] = np.interp(fractions, VOTE_FRACTIONS, PRESENCE_PROBABILITIES[level])
    if annotations.verified_mask.any():
        verified = annotations.select_rows(annotations.verified_mask).average_votes()
        rows = np.searchsorted(votes.clips, verified.clips)
        for level, values in verified.levels.items():
            targets.levels[level][rows] = values
    return _distribute_coarse_probabilities(targets) if method == "shared" else targets


def _distribute_coarse_probabilities(targets: Labels) -> Labels:
    """Return `targets` with each fine tag raised to at least its fraction of its category's probability.

    An X tag means that the fine tag is unknown, not absent, and volunteers who disagree on the fine tag still agree on
    the category.
    """
    fine, coarse = targets.levels["fine"].copy(), targets.levels["coarse"]
    for category_index, columns in enumerate(SONYC.get_category_slices("fine")):
        evidence = fine[:, columns] * SONYC.categories[category_index].get_complete_mask("fine")
        prior = evidence.sum(0) / max(evidence.sum(), 1e-9)
        evidence = evidence + TAG_PRIOR_WEIGHT * prior
        fractions = evidence / evidence.sum(1, keepdims=True).clip(min=1e-9)
        fine[:, columns] = np.maximum(fine[:, columns], fractions * coarse[:, [category_index]])
    return Labels(targets.clips, {"fine": fine, "coarse": coarse})


def write_sample(directory: Path, clip_counts: dict[str, int] = SAMPLE_CLIP_COUNTS, seconds: float = 10) -> None:
    """Write a synthetic data set in the v0.4 layout, with simulated volunteer labels."""
    generator = np.random.default_rng(2019)
    rows: list[tuple[str, str, int, np.ndarray]] = []
    for split, clip_count in clip_counts.items():
        for clip_index in range(clip_count):
            present, voices = np.zeros(len(SONYC.list_columns("fine"))), []
            for category_index, columns in enumerate(SONYC.get_category_slices("fine")):
                if generator.random() < SAMPLE_CATEGORY_PROBABILITY:
                    tag_index = int(generator.integers(columns.stop - columns.start))
                    present[columns.start + tag_index] = 1
                    voices.append((category_index, 1.12**tag_index))
            name = f"{SAMPLE_PREFIX}{split}_{clip_index:03d}.wav"
            write_synthetic_clip(directory / SAMPLE_DIRECTORY_NAMES[split] / name, seconds, voices, generator)
            for volunteer_id in (1, 2, 3):
                is_detected = generator.random(len(present)) < SAMPLE_VOLUNTEER_RECALL
                rows.append((split, name, volunteer_id, np.where(is_detected, present, 0)))
            if split != "train":
                rows.append((split, name, VERIFIED_ANNOTATOR_ID, present))
    splits, names, annotator_ids, fine = zip(*rows, strict=True)
    presence = Labels(list(names), {"fine": np.array(fine)}).derive_coarse()
    annotations = Annotations("", np.array(splits), np.array(annotator_ids), presence)
    write_table(directory / "annotations.csv", annotations.to_frame())


def ensure_sample() -> Path:
    return get_sample_directory("task5", write_sample)
