"""Combines runs into a run that averages their predictions."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from earmark.runs.history import read_history
from earmark.runs.manifest import DEFAULT_THRESHOLD, Thresholds
from earmark.runs.predictions import Predictions
from earmark.runs.run import Run
from earmark.runs.task import open_task
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.files import hash_values, lock_directory, write_atomically

IGNORED_FILES = shutil.ignore_patterns(".*", "*.html", "*.checkpoint")


def _copy_file(source: str, target: str) -> None:
    """Copy a file, and raise an error that stops `copytree`, which continues after an OSError such as a full disk."""
    try:
        shutil.copyfile(source, target)
    except OSError as error:
        raise EarmarkError(f"{source} cannot be copied: {error.strerror}. Fix that and run this again.") from None


def _average_thresholds(member_thresholds: list[Thresholds], weights: list[int]) -> Thresholds:
    """Return each class's weighted mean threshold, which the mean score reaches if every member reaches its own."""
    names = dict.fromkeys(name for thresholds in member_thresholds for name in thresholds)
    return {
        name: round(fmean([thresholds.get(name, DEFAULT_THRESHOLD) for thresholds in member_thresholds], weights), 3)
        for name in names
    }


def create_ensemble(directories: Sequence[Path], output_directory: Path) -> Run:
    """Create a self-contained ensemble from copies of the runs, so that `eval` does not modify the originals."""
    members = [Run.open(directory) for directory in directories]
    first = members[0]
    for member in members:
        member.read_scores()
        for model in member.list_members():
            read_history(model)  # raises if it is damaged, so that it is not copied
        has_same_data = all(member.manifest.data.matches(other.manifest.data) for other in members)
        if member.manifest.track != first.manifest.track or not has_same_data:
            raise EarmarkError(
                f"{format_names(directories)} were trained on different data. Combine only runs on the same data."
            )
        if member.manifest.classes != first.manifest.classes:
            raise EarmarkError(f"{member.directory} and {first.directory} predict different tags. Leave one out.")
        if output_directory.resolve().is_relative_to(member.directory.resolve()):
            raise EarmarkError(
                f"{output_directory} is, or is inside, one of the runs to combine. Give --out a new directory."
            )
    identities = [hash_values(member.manifest.get_identity()) for member in members]
    if len(set(identities)) < max(2, len(members)):
        raise EarmarkError("An ensemble needs two or more runs that differ in recipe or seed, each named once.")
    task = open_task(first)
    predictions = [task.load(member) for member in members]
    if any(other.clips != predictions[0].clips for other in predictions):
        raise EarmarkError("These runs cover different folds. Run the same --folds for each.")
    if len(set(map(task.hash_labels, predictions))) > 1:
        raise EarmarkError(f"{format_names(directories)} were scored on different labels. Train the older run again.")

    changes: dict[str, object] = {"recipe": None, "members": identities, "stages": {}, "evaluated_with": None}
    model_counts = [len(member.list_members()) for member in members]  # every model gets the same weight
    changes["thresholds"] = _average_thresholds([member.manifest.thresholds for member in members], model_counts)
    changes["held_out_thresholds"] = {
        split: _average_thresholds([member.manifest.held_out_thresholds[split] for member in members], model_counts)
        for split in first.manifest.held_out_thresholds
        if all(split in member.manifest.held_out_thresholds for member in members)
    }
    with lock_directory(output_directory):
        run = Run.start(output_directory, first.manifest.model_copy(update=changes))
        for member, member_directory in zip(members, run.list_member_directories(), strict=True):
            if not member_directory.exists():
                with write_atomically(member_directory) as temporary_path:
                    shutil.copytree(member.directory, temporary_path, ignore=IGNORED_FILES, copy_function=_copy_file)
            elif task.load(Run.open(member_directory)).clips != predictions[0].clips:
                raise EarmarkError(f"{output_directory} holds these runs with fewer folds. Give --out a new directory.")
        task.record(run, Predictions.average(predictions, model_counts))
    return run
