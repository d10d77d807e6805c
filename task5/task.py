"""Task 5's rules: its targets, the official metric, the published systems and the challenge's files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from earmark.data import TEST, TRAIN, UNKNOWN, VALIDATE
from earmark.data.clips import Clips
from earmark.runs.manifest import Data
from earmark.runs.predictions import Predictions
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run
from earmark.runs.task import Challenge, Dataset, Metric, OutputCheck, Published, Sections, Split, System
from earmark.task5 import RECIPES, paper_tables
from earmark.task5.annotations import (
    SONYC_2019,
    SONYC_2020,
    Annotations,
    detect_release,
    find_annotation_file,
    list_evaluation_clips,
    read_annotations,
)
from earmark.task5.data import Sonyc, compute_targets
from earmark.task5.metric import HEADLINE_TITLES, OfficialMetric
from earmark.task5.scoring import (
    build_score_table,
    check_clips,
    compute_official_scores,
    format_output,
    load_table,
    parse_output,
    read_output,
)
from earmark.task5.submission import (
    fill_missing_level,
    find_output_errors,
    find_output_warnings,
    require_complete_output,
)
from earmark.task5.taxonomy import CLIP_COLUMN, LEVELS, SONYC, Level, apply_machinery_error
from earmark.utils.errors import EarmarkError
from earmark.utils.files import hash_values, write_file
from earmark.utils.result_tables import ResultTable
from earmark.utils.tables import TableLike, parse_table, write_table

CLIP_SECONDS = 10
CLIP_LIST_FILENAME = "evaluation-clips.json"
OUTPUT_FILENAMES = {VALIDATE: "validate.csv", TEST: "evaluation.csv"}
METRIC_LEVELS = {f"{level.title()} level": level for level in paper_tables.DISPLAY_LEVELS}
RELEASE_TITLES = {SONYC_2019: "SONYC-UST 2019", SONYC_2020: "SONYC-UST v2"}
OLD_LABELS_NOTE = (
    "Published systems were trained and scored on labels that also mark machinery impact wherever non-machinery"
    " impact is. For Earmark's rows, that category is therefore the maximum of the two, in labels and predictions."
    " Rows marked 'corrected labels' use the labels of v0.4 and the unmodified predictions."
)


class Task5(Challenge):
    track, title, download_name = "task5", "Task 5", "sonyc"
    recipes = RECIPES
    clip_column = CLIP_COLUMN
    key_aliases = {"micro_f1": ("micro_f", "f1")} | {
        category.id: (category.name, category.name.replace("-", "_"), *category.list_columns("coarse"))
        for category in SONYC.categories
    }

    def __init__(self, data: Data, annotations: Annotations) -> None:
        super().__init__(data)
        self.annotations = annotations

    @classmethod
    def read(cls, source: Path) -> Dataset:
        """Return a data set with one stage, `dev`, which is scored on the verified clips of validate."""
        sonyc = Sonyc.read(source)
        task, clips = cls(sonyc.check_and_describe(), sonyc.annotations), sonyc.clips
        verified = clips.select_names(sonyc.annotations.get_truth(VALIDATE).clips)
        return Dataset(task, {"dev": Split(clips.select_splits([TRAIN]), verified)}, CLIP_SECONDS)

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(run.manifest.data, read_annotations(run.require_file("truth.csv", "`dev`")))

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        annotations, name = read_annotations(find_annotation_file(directory)), directory.resolve().name
        data = Data(name=name, release=detect_release(annotations), path=str(directory), fingerprint="")
        return cls(data, annotations)

    def attach_targets(self, recipe: Recipe, clips: Clips) -> Clips:
        """Return `clips` with the recipe's classes and targets. Evaluation clips get NaN, even if annotated."""
        levels = LEVELS if recipe.levels == "both" else (recipe.levels,)
        classes = SONYC.list_columns(*levels)
        if TEST in clips.splits:
            targets = np.full((len(clips), len(classes)), np.nan)
        else:
            # `shared` estimates a prior from all its rows, so other splits must be excluded.
            annotations = self.annotations.select_splits(set(clips.splits))
            targets = compute_targets(annotations, recipe.targets).select_clips(clips.names).to_matrix(*levels)
        return replace(clips, classes=classes, targets=targets.astype(np.float32))

    def get_class_odds(self, recipe: Recipe, classes: list[str]) -> dict[str, float]:
        fine_classes = [name for name in SONYC.list_columns("fine") if name in classes]
        return dict.fromkeys(fine_classes, recipe.fine_odds) if recipe.fine_odds else {}

    def _detect_release(self, split: str) -> str:
        """Return the release of `split`, or `UNKNOWN` if the training data is another, which may contain its clips."""
        return self.data.release if self.data.release == detect_release(self.annotations, split) else UNKNOWN

    def _uses_old_labels(self, level: Level, split: str) -> bool:
        if level != "coarse":
            return False
        return self._detect_release(split) == SONYC_2019 or self.annotations.has_machinery_error()

    def metrics(self, predictions: Predictions) -> list[Metric]:
        columns, metrics = list(HEADLINE_TITLES.values()), []
        for name, level in METRIC_LEVELS.items():
            if level not in SONYC.find_levels(predictions.classes):
                continue
            build_metric = partial(Metric, name, columns, headline=f"{level.title()} micro AUPRC", best=1)
            if self._uses_old_labels(level, predictions.split):
                old_predictions = apply_machinery_error(predictions.select_classes(SONYC.list_columns(level)))
                old_metric = OfficialMetric(old_predictions, level)
                corrected_metric = OfficialMetric(self._attach_corrected_labels(predictions), level)
                metrics.append(build_metric(old_metric.compute_headlines))
                metrics.append(build_metric(corrected_metric.compute_headlines, variant="corrected labels"))
            else:
                metrics.append(build_metric(OfficialMetric(predictions, level).compute_headlines))
        return metrics

    def _attach_corrected_labels(self, predictions: Predictions) -> Predictions:
        """Return `predictions` with a truth whose coarse labels are derived from the verified fine labels."""
        return self.annotations.get_truth(predictions.split).derive_coarse().label_predictions(predictions)

    def compute_scores(self, predictions: Predictions) -> dict[str, Any]:
        return compute_official_scores(predictions, self.annotations, predictions.split)

    @classmethod
    def headlines(cls, scores: dict[str, Any]) -> dict[str, float]:
        levels = [level for level in METRIC_LEVELS.values() if level in scores]
        return {f"{level}_micro_auprc": scores[level]["micro_auprc"] for level in levels}

    def published(self, metric: str, split: str) -> list[Published]:
        return paper_tables.get_published_results(self._detect_release(split), split, METRIC_LEVELS[metric])

    def list_caveats(self, systems: Sequence[System], metric: str) -> list[str]:
        level, split = METRIC_LEVELS[metric], systems[0].predictions.split
        notes = [OLD_LABELS_NOTE] if self._uses_old_labels(level, split) else []
        if self.published(metric, split):
            notes += paper_tables.list_published_caveats(systems, level)
        return notes

    def describe_split(self, split: str) -> str:
        return f"the {split} split of {RELEASE_TITLES.get(self._detect_release(split), self.data.title)}"

    def hash_labels(self, predictions: Predictions) -> str:
        truth = self.annotations.get_truth(predictions.split)
        return hash_values(self._detect_release(predictions.split), truth.clips, truth.levels["fine"].tobytes())

    def build_summary(self, predictions: Predictions) -> list[ResultTable]:
        return [build_score_table(predictions, self.annotations, predictions.split)]

    def tables(self, systems: Sequence[System]) -> list[ResultTable]:
        split, tables = systems[0].predictions.split, []
        includes_paper = (self._detect_release(split), split) == (SONYC_2019, VALIDATE)
        for level in paper_tables.DISPLAY_LEVELS:
            level_systems = [system for system in systems if level in SONYC.find_levels(system.predictions.classes)]
            if level_systems:
                tables.append(paper_tables.build_tag_table(level_systems, self.annotations, level, includes_paper))
        if not paper_tables.get_published_results(self._detect_release(split), split, "coarse"):
            tables.append(paper_tables.build_published_table(systems))
        if not includes_paper:
            tables.append(paper_tables.build_paper_tag_table())
        return tables

    def sections(self, predictions: Predictions) -> Sections:
        levels: list[Level] = SONYC.find_levels(predictions.classes)[::-1]
        charts = {
            f"{level.title()} categories on validate": paper_tables.plot_precision_recall(predictions, level)
            for level in levels
        }
        error_candidates = self._attach_corrected_labels(predictions).select_classes(SONYC.list_columns(levels[0]))
        return Sections(error_candidates, charts)

    def get_predictions_filename(self, split: str) -> str:
        return OUTPUT_FILENAMES[split]

    def record(self, run: Run, predictions: Predictions) -> None:
        """Write one split's predictions, truth and scores, and keep the stored scores of the other split."""
        scores = run.read_scores() if (run.directory / "scores.json").exists() else {}
        test_scores, has_test_labels = scores.pop(TEST, None), TEST in self.annotations.list_verified_splits()
        if predictions.split == VALIDATE:
            scores = self.compute_scores(predictions)
        else:
            test_scores = self.compute_scores(predictions) if has_test_labels else None
        if test_scores:
            scores[TEST] = test_scores
        if has_test_labels or not test_scores:  # otherwise truth.csv has labels that these annotations lack
            scored_splits = [VALIDATE, TEST] if test_scores else [VALIDATE]
            write_table(run.directory / "truth.csv", self.annotations.select_splits(scored_splits).to_frame())
        run.write_scores(scores)
        write_file(run.directory / self.get_predictions_filename(predictions.split), format_output(predictions))

    def load(self, run: Run, split: str | None = None) -> Predictions:
        return self.load_file(require_output_file(run, split or VALIDATE), split or VALIDATE)

    def load_scores(self, run: Run, split: str) -> Predictions:
        return read_output(require_output_file(run, TEST), TEST) if split == TEST else self.load(run, split)

    def load_file(self, source: TableLike, split: str) -> Predictions:
        table = load_table(source, "The predictions")
        predictions = parse_output(table, SONYC, split)
        check_clips(predictions, table.source, self.annotations, split)
        return self.annotations.get_truth(split).label_predictions(predictions)

    @classmethod
    def list_evaluation_clips(cls, directory: Path) -> list[str]:
        path = find_annotation_file(directory)
        if not (clips := list_evaluation_clips(path.parent, read_annotations(path))):
            raise EarmarkError(f"{directory} has no evaluation clips. Unpack audio-eval.tar.gz there, or omit --data.")
        return clips

    @classmethod
    def list_output_names(cls, label: str) -> list[str]:
        return [f"{label}.output.csv"]

    @classmethod
    def format_outputs(cls, run: Run) -> list[bytes]:
        path = require_output_file(run, TEST)
        predictions = read_output(path)
        if (run.directory / CLIP_LIST_FILENAME).exists():
            expected_clips = [str(clip) for clip in run.read_json(CLIP_LIST_FILENAME, list)]
        else:
            expected_clips = cls.from_run(run).annotations.list_clips(TEST) or predictions.clips
        require_complete_output(path, predictions.clips, expected_clips, run.manifest.data.release)
        return [format_output(fill_missing_level(predictions, run.name)).encode()]

    @classmethod
    def check_output(cls, name: str, content: bytes, expected_clips: list[str] | None) -> OutputCheck:
        table = parse_table(content, name, [CLIP_COLUMN])
        clips = table.get_text(CLIP_COLUMN, allow_empty=True)
        return OutputCheck(clips, find_output_errors(content, table, expected_clips), find_output_warnings(table))

    @classmethod
    def select_results(cls, scores: dict[str, Any]) -> dict[str, Any]:
        return {level: scores[level] for level in LEVELS if level in scores}


def require_output_file(run: Run, split: str) -> Path:
    if split not in OUTPUT_FILENAMES:
        raise EarmarkError(f"A run has no predictions for split {split}. Use validate or test.")
    return run.require_file(OUTPUT_FILENAMES[split], "`eval`" if split == TEST else "`dev`")


def open_task5_run(run_directory: Path) -> Run:
    """Return the run in `run_directory`, or raise if it belongs to another task."""
    run = Run.open(run_directory)
    if run.manifest.track != Task5.track:
        raise EarmarkError(f"{run_directory} is not a Task 5 run. Name one from `dev`.")
    return run
