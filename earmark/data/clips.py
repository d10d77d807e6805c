"""The clip table: the interface between a data set and the rest of Earmark."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from earmark.audio.io import AudioSource, measure_duration
from earmark.data.cache_entries import hash_files
from earmark.utils.errors import EarmarkError, format_bullets
from earmark.utils.files import compute_partial_hash, hash_values
from earmark.utils.logging import create_progress_bar


@dataclass(frozen=True)
class Clips:
    """One row per clip. `splits` holds its split or fold; `targets` is [clips, classes], from 0 to 1.

    Soundscapes' targets may have a third axis: the whole clip, then each frame. NaN is unknown.
    """

    names: list[str]
    sources: Sequence[AudioSource]
    splits: list[str]
    targets: NDArray[np.float32]
    classes: list[str]
    multilabel: bool

    def __len__(self) -> int:
        return len(self.names)

    @property
    def files(self) -> list[Path]:
        """The clips that are whole files."""
        return [path for path in self.sources if isinstance(path, Path)]

    def select_splits(self, splits: Collection[str]) -> Clips:
        return self.select_rows([row for row, split in enumerate(self.splits) if split in splits])

    def select_names(self, names: Collection[str]) -> Clips:
        requested = set(names)
        return self.select_rows([row for row, name in enumerate(self.names) if name in requested])

    def select_rows(self, rows: list[int]) -> Clips:
        return replace(
            self,
            names=[self.names[row] for row in rows],
            sources=[self.sources[row] for row in rows],
            splits=[self.splits[row] for row in rows],
            targets=self.targets[rows],
        )

    def check(self, equal_lengths: bool = False) -> list[float]:
        """Return each clip's duration in seconds. One error names all that are missing or damaged."""
        durations, errors = measure_files(create_progress_bar("Checking", len(self), "clip", iterable=self.files))
        if equal_lengths and durations:
            median = float(np.median(list(durations.values())))
            errors += [
                f"{path} is truncated: it lasts {seconds:.2f} s, and the others {median:.2f} s"
                for path, seconds in durations.items()
                if seconds < 0.9 * median
            ]
        reject_damaged_clips(errors)
        return list(durations.values())

    def fingerprint(self, labels: NDArray[np.floating], *extras: object) -> str:
        """Hash the names, labels, audio and `extras`, but not the directory, so that a run and its data can move.

        The part before the hyphen only samples each file. Older runs stored that part alone.
        """
        audio_hashes = (compute_partial_hash(path) if isinstance(path, Path) else path.key for path in self.sources)
        partial = hash_values(self.names, self.splits, labels.round(6).tobytes(), *audio_hashes)
        return f"{reduce(hash_values, extras, partial)}-{hash_values(hash_files(self.files))}"


def measure_files(paths: Iterable[Path]) -> tuple[dict[Path, float], list[str]]:
    """Return the duration in seconds of each readable file, and the error message of each other file."""
    durations, errors = {}, []
    for path in paths:
        try:
            durations[path] = measure_duration(path)
        except EarmarkError as error:
            errors.append(str(error))
    return durations, errors


def reject_damaged_clips(errors: list[str]) -> None:
    if errors:
        subject = "1 clip is" if len(errors) == 1 else f"{len(errors)} clips are"
        raise EarmarkError(f"{subject} missing or damaged. Get a complete copy of each:{format_bullets(errors)}")
