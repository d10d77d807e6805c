"""Reads a directory with one subdirectory for each class, which may be inside splits or folds."""

import re
from collections import defaultdict
from pathlib import Path

from earmark.audio.segments import Excerpt, get_file_hash
from earmark.data import BACKGROUND_NAMES, NO_CALL, TRAIN
from earmark.data.annotations import Segment
from earmark.data.readers.cells import normalize_label
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.rows import SPLIT_NAMES
from earmark.utils.errors import EarmarkError, format_bullets, format_names
from earmark.utils.logging import logger
from earmark.utils.text import escape_surrogates

NON_CLASS_DIRECTORY = re.compile(r"(?i).*(audio|soundscapes).*|fold\d+")
BIRDNET_NON_EVENTS = ("noise", "other", "background", "silence", NO_CALL)


def has_class_directories(directory: Path, files: list[Path]) -> bool:
    """Return whether most of `files` are in subdirectories that may be classes."""
    relative_paths = [path.relative_to(directory) for path in files]
    names = [path.parts[0] for path in relative_paths if len(path.parts) > 1]
    is_majority = len(names) > len(files) / 2
    return len(set(names)) > 1 and is_majority and not all(map(NON_CLASS_DIRECTORY.fullmatch, set(names)))


def parse_split_name(directory_name: str) -> str:
    """Return the split or fold of a name such as Train_set or fold3, or else an empty string."""
    if fold := re.fullmatch(r"(?i)fold[ _-]?(\d+)", directory_name):
        return str(int(fold[1]))
    return SPLIT_NAMES.get(re.sub(r"[ _-]?(set|data|audio|clips|split)$", "", directory_name.lower()), "")


def _has_split_directories(directory: Path, relative_paths: list[Path]) -> bool:
    """Return whether the layout is train/dog/ and test/dog/. By itself, `train` may also be a class."""
    inside = [path for path in relative_paths if parse_split_name(path.parts[0])]
    outside = [path for path in relative_paths if not parse_split_name(path.parts[0]) and len(path.parts) > 1]
    splits, other_names = {parse_split_name(path.parts[0]) for path in inside}, {path.parts[0] for path in outside}
    if splits == {TRAIN} and outside:
        holds_classes = all(len(path.parts) > 2 for path in inside) and len({path.parts[1] for path in inside}) > 1
        if holds_classes and (len(other_names) == 1 or all(len(path.parts) == 2 for path in outside)):
            raise EarmarkError(
                f"{directory} has class directories inside train/, and {format_names(sorted(other_names))} beside it."
                " Give train/ itself, or rename it if it is a class."
            )
    return bool(splits) and (not outside or len(splits) > 1)


def _find_birdnet_negatives(labels: set[str]) -> set[str]:
    """Return the directories that hold no class in BirdNET's layout: -dog beside dog, and noise."""
    keys = {label.casefold() for label in labels}
    negatives = {label for label in labels if label.startswith("-") and label[1:].casefold() in keys}
    negatives -= {label for label in negatives if re.match(r"-\d", label)}  # -5 dB beside 5 dB
    if negatives or NO_CALL in keys or (keys.isdisjoint(BACKGROUND_NAMES) and len(keys) > 1):
        negatives |= {label for label in labels if label.casefold() in BIRDNET_NON_EVENTS}
    return negatives


def _warn_of_nested_classes(labels: list[str], subdirectories: list[tuple[str, ...]]) -> None:
    """Warn of a layout such as north/dog/ and south/dog/, in which either level could be the class."""
    names_by_label: dict[str, set[str]] = defaultdict(set)
    for label, parts in zip(labels, subdirectories, strict=True):
        names_by_label[label].update(parts[:1])
    if len(shared := set.intersection(*names_by_label.values())) > 1:
        outer, inner = format_names(sorted(names_by_label), 4), format_names(sorted(shared), 4)
        logger.warning(f"The classes are {outer}. If they should be {inner}, give each of the former as a source.")


def _split_birdnet_labels(label: str, labels: set[str]) -> tuple[str, ...]:
    """Return the classes in `label`. BirdNET names a directory of mixtures after classes that have their own."""
    parts = tuple(part.strip() for part in label.split(","))
    return parts if labels.issuperset(parts) else (label,)


def _reject_copies(directory: Path, segments: list[Segment]) -> None:
    """Raise for a file under two classes, which may be an error or a second label. Only a table can say which."""
    names_by_content: dict[str, dict[str, str]] = defaultdict(dict)
    for segment in segments:
        names_by_content[get_file_hash(segment.audio.path)][",".join(segment.tags).casefold()] = segment.name
    if conflicts := [" and ".join(names.values()) for names in names_by_content.values() if len(names) > 1]:
        raise EarmarkError(
            f"{directory} has the same file under different classes. Keep each in one directory, or give a table,"
            f" where a clip may have several labels:{format_bullets(conflicts)}"
        )


def read_class_directories(directory: Path, files: list[Path], context: ReaderContext) -> list[Segment]:
    if not files:
        remedy = "For label files, give --audio the directory of their audio."
        raise EarmarkError(f"{directory} holds no audio files. {remedy}")
    paths = [path.relative_to(directory) for path in files]
    depth = 1 if _has_split_directories(directory, paths) else 0
    if depth and (outside := {path.parts[0] for path in paths if not parse_split_name(path.parts[0])}):
        logger.warning(f"Skipped the paths that are in no split or fold: {format_names(sorted(outside))}.")
        paths = [path for path in paths if path.parts[0] not in outside]
    if unlabelled := [path for path in paths if len(path.parts) < depth + 2]:
        raise EarmarkError(
            f"{directory}: {format_names(unlabelled)} is in no class directory, and has no label file beside it."
            " Move it into one, give its label file, or give the parent directory if this one is the class."
        )
    labels = [normalize_label(escape_surrogates(path.parts[depth])) for path in paths]
    _warn_of_nested_classes(labels, [path.parts[depth + 1 : -1] for path in paths])
    if negatives := _find_birdnet_negatives(distinct_labels := set(labels)):
        logger.info(f"Read as background, as in BirdNET: {format_names(sorted(negatives))}.")
    segments = [
        Segment(
            name=escape_surrogates(path.as_posix()),
            audio=Excerpt(directory / path),
            tags=(BACKGROUND_NAMES[0],) if label in negatives else _split_birdnet_labels(label, distinct_labels),
            split=parse_split_name(path.parts[0]) if depth else "",
        )
        for path, label in zip(paths, labels, strict=True)
    ]
    context.measure_durations(segment.audio.path for segment in segments)
    # A negative example of one class is often a copy of a positive example of another.
    positives = [segment for segment, label in zip(segments, labels, strict=True) if label not in negatives]
    _reject_copies(directory, positives)
    return segments
