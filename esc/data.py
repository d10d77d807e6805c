"""ESC-10, ESC-50 and UrbanSound8K as clip tables.

Piczak, "ESC: Dataset for Environmental Sound Classification", 2015. CC BY-NC 3.0; ESC-10 is CC BY 3.0.
Salamon, Jacoby and Bello, "A Dataset and Taxonomy for Urban Sound Research", 2014. CC BY-NC 3.0.
"""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from earmark.audio.io import read_sample_rate
from earmark.data import SAMPLE, SAMPLE_PREFIX, UNKNOWN
from earmark.data.audio_index import AudioIndex
from earmark.data.clips import Clips
from earmark.data.readers.cells import choose_spellings, normalize_label
from earmark.data.synthesis import VOICES, get_sample_directory, write_synthetic_clip
from earmark.runs.manifest import Data
from earmark.utils.errors import EarmarkError, find_duplicates, format_names
from earmark.utils.files import hash_values
from earmark.utils.tables import read_table, write_table


@dataclass(frozen=True)
class Layout:
    """The file layout of one data set."""

    name: str
    download_name: str  # its argument to `download`
    table_path: str  # relative to the data directory
    file_column: str
    class_column: str
    seconds: float
    official_hash: str  # of every clip's name, fold and class


LAYOUTS = {
    "esc10": Layout("esc10", "esc50", "meta/esc50.csv", "filename", "category", 5, "bb6388d02c3b0f93acab5f29"),
    "esc50": Layout("esc50", "esc50", "meta/esc50.csv", "filename", "category", 5, "714985a45cdbd2bb04244e43"),
    "us8k": Layout(
        "us8k", "us8k", "metadata/UrbanSound8K.csv", "slice_file_name", "class", 4, "06c6186fed151749253c1875"
    ),
}


def read_clips(layout: Layout, directory: Path) -> Clips:
    """Return the clips sorted by fold and name, whatever the table's order. Each clip's split is its fold."""
    patterns = (layout.table_path, f"*/{layout.table_path}", Path(layout.table_path).name)
    table_paths = next((matches for pattern in patterns if (matches := sorted(directory.glob(pattern)))), [])
    if len(table_paths) != 1:
        problem = f"several data sets ({format_names(table_paths)})" if table_paths else f"no {layout.table_path}"
        raise EarmarkError(f"{directory} contains {problem}. Check --data, or run `download {layout.download_name}`.")
    table = read_table(table_paths[0], [layout.file_column], [layout.class_column, "esc10"])
    folds = table.parse_finite_floats(["fold"])[:, 0]
    table.require_cells((folds >= 1) & (folds % 1 == 0), ["fold"], "a fold's number")
    names = table.get_text(layout.file_column)
    labels = [normalize_label(label) for label in table.get_text(layout.class_column)]
    spellings = choose_spellings(labels)
    rows = list(zip(folds.astype(int).tolist(), names, (spellings[label.casefold()] for label in labels), strict=True))
    if duplicates := find_duplicates(names):
        raise EarmarkError(f"{table.source} has more than one row for {format_names(duplicates)}. Keep one per clip.")
    root = directory if table_paths[0].parent == directory else table_paths[0].parent.parent
    index = AudioIndex(root)
    paths = index.locate(names)
    if unlisted := [path.name for path in index.find_unlisted(paths) if "audio" in path.relative_to(root).parts]:
        raise EarmarkError(
            f"{table.source} has no rows for {format_names(unlisted)}, so it may be truncated."
            " Get a complete copy, or move those clips out of audio/."
        )
    if layout.name == "esc10":
        flags = np.char.lower(table.get_text("esc10"))
        table.require_cells(np.isin(flags, ["true", "false", "1", "0"]), ["esc10"], "True or False")
        rows = list(compress(rows, np.isin(flags, ["true", "1"])))
    if len({fold for fold, _, _ in rows}) < 2:
        raise EarmarkError(f"{table.source} has fewer than two folds of {layout.name}. Get a complete copy.")
    rows.sort()
    classes = sorted({label for _, _, label in rows})
    return Clips(
        names=[name for _, name, _ in rows],
        sources=[paths[name] for _, name, _ in rows],
        splits=[str(fold) for fold, _, _ in rows],
        targets=np.eye(len(classes), dtype=np.float32)[[classes.index(label) for _, _, label in rows]],
        classes=classes,
        multilabel=False,
    )


def describe_data(layout: Layout, directory: Path, clips: Clips) -> Data:
    """Return the manifest's description of the data set.

    It is official if it has the complete table and the original sample rates: mixed for UrbanSound8K, else 44.1 kHz.
    """
    labels = [clips.classes[index] for index in clips.targets.argmax(1)]
    path = directory.resolve()
    name, release = path.name, UNKNOWN
    if all(clip.startswith(SAMPLE_PREFIX) for clip in clips.names):
        name, release = f"sample-{layout.name}", SAMPLE
    elif hash_values(sorted(zip(clips.names, clips.splits, labels, strict=True))) == layout.official_hash:
        sample_rates = set(map(read_sample_rate, clips.files))
        has_original_rates = len(sample_rates) > 1 if layout.name == "us8k" else sample_rates == {44_100}
        if has_original_rates:
            name = release = layout.name
    fingerprint = clips.fingerprint(clips.targets, clips.classes)
    return Data(name=name, release=release, stands_for=layout.name, path=str(path), fingerprint=fingerprint)


def write_sample(layout: Layout, directory: Path, fold_count: int = 5, clips_per_class: int = 2) -> None:
    """Write a generated data set in `layout`, with the same number of clips of each class in each fold."""
    generator = np.random.default_rng(2015)
    rows = []
    for fold, class_index, clip_index in np.ndindex(fold_count, len(VOICES), clips_per_class):
        name = f"{SAMPLE_PREFIX}{fold + 1}-{class_index}-{clip_index}.wav"
        write_synthetic_clip(
            directory / "audio" / name, layout.seconds, [(class_index, generator.uniform(0.9, 1.1))], generator
        )
        label = f"voice-{class_index}"
        rows.append({layout.file_column: name, "fold": fold + 1, layout.class_column: label, "esc10": True})
    write_table(directory / layout.table_path, pd.DataFrame(rows))


def ensure_sample(layout: Layout) -> Path:
    """Return the directory of the generated sample, writing it first if it is missing."""
    return get_sample_directory(layout.download_name, lambda directory: write_sample(layout, directory))
