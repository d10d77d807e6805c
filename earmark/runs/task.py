"""The Task interface, through which shared code uses a data set. docs/architecture.md shows how to add a task."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from earmark.data import TEST, TRAIN, VALIDATE
from earmark.data.annotations import SegmentSet
from earmark.data.clips import Clips
from earmark.models.config import AUDIOSET_BACKBONES
from earmark.runs.manifest import Data
from earmark.runs.predictions import Predictions, read_predictions, write_predictions
from earmark.runs.recipe import Recipe
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import Run
from earmark.utils.errors import EarmarkError
from earmark.utils.files import hash_values
from earmark.utils.result_tables import ResultTable, Row
from earmark.utils.tables import TableLike

if TYPE_CHECKING:
    from earmark.utils.plots import Chart

ClipWeights = NDArray[np.int64]  # [clips]: how many times each clip is counted


class Split(NamedTuple):
    """The clips that one model of a run is trained on, and those that it is scored on."""

    train: Clips
    held_out: Clips


def held_out_stages(clips: Clips) -> dict[str, Split]:
    """Return a split for each cross-validation fold, by stage name, or a single `dev` stage if there are no folds."""

    def build_split(splits: Collection[str]) -> Split:
        return Split(clips.select_splits(set(clips.splits) - {*splits, TEST}), clips.select_splits(splits))

    folds = [split for split in dict.fromkeys(clips.splits) if split not in (TRAIN, VALIDATE, TEST)]
    return {f"fold{fold}": build_split([fold]) for fold in folds} or {"dev": build_split([VALIDATE, TEST])}


class Dataset(NamedTuple):
    """Validated clips, ready for training. `seconds` is the models' window length, unless a recipe sets one."""

    task: Task
    stages: dict[str, Split]
    seconds: float
    segment_set: SegmentSet | None = None  # the segments that soundscapes are mixed from
    refit: Clips | None = None  # the training clips of a final model, which is used for inference and not scored

    @property
    def training_clips(self) -> Clips:
        """The training clips of the first stage, or of the refit if nothing is held out."""
        if self.stages:
            return next(iter(self.stages.values())).train
        assert self.refit is not None
        return self.refit

    @property
    def recipe_loader(self) -> RecipeLoader:
        return self.task.create_recipe_loader(self.task.data, self.seconds, len(self.training_clips))


@dataclass(frozen=True)
class Metric:
    """A metric of one system. `measure` takes clip weights, for bootstrap intervals and paired differences."""

    name: str  # metrics with the same name share a table
    columns: list[str]
    measure: Callable[[ClipWeights], Sequence[float]]
    digits: int = 3
    details: Row = field(default_factory=dict)  # further cells for the system's row
    variant: str = ""  # if set, this is an extra row under the system's, and is left out of comparisons
    headline: str = ""  # a longer title for the first column, by which a sweep ranks its runs
    best: float | None = None  # the maximum score; if set, confidence intervals are limited to [0, best]


class Published(NamedTuple):
    system: str
    source: str
    values: list[float]
    pretraining: str = "none"


class System(NamedTuple):
    """A file, a run, or the runs of one setting with several seeds, with its predictions for one split."""

    name: str
    task: Task
    predictions: Predictions
    runs: Sequence[Run] = ()
    other_seed_predictions: Sequence[Predictions] = ()  # the predictions of the seeds after the first
    is_user_named: bool = False  # whether the user chose `name`

    @property
    def predictions_by_seed(self) -> list[Predictions]:
        return [self.predictions, *self.other_seed_predictions]

    @property
    def recipes(self) -> list[Recipe]:
        """The recipes of the members of its first run."""
        return [model.recipe for run in self.runs[:1] for model in run.list_members()]

    @property
    def pretraining(self) -> str:
        """The comma-separated names of its pretrained backbones, if any."""
        backbone_names = dict.fromkeys(name for recipe in self.recipes for name in recipe.backbone_names)
        return ", ".join(f"AudioSet ({name})" if name in AUDIOSET_BACKBONES else name for name in backbone_names)


class Sections(NamedTuple):
    """The task-specific sections of the report. The worst errors are selected from `error_candidates`."""

    error_candidates: Predictions
    charts: dict[str, Chart] = {}
    tables: list[ResultTable] = []


class Task(ABC):
    """The rules of a data set. A subclass must define `track`, `recipes`, `read` and `metrics`."""

    track: ClassVar[str]  # its name in run.yaml
    recipes: ClassVar[Path]  # the directory of fast.yaml and any other recipes
    borrowed_recipes: ClassVar[Path | None] = None  # another task's recipes, for the names that `recipes` lacks
    clip_column: ClassVar[str] = "file"  # the title of the column of clip names in its prediction files

    def __init__(self, data: Data) -> None:
        self.data = data

    @classmethod
    @abstractmethod
    def read(cls, source: Path) -> Dataset: ...

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Return the task of a run, reading only the run directory."""
        return cls(run.manifest.data)

    @classmethod
    def create_recipe_loader(cls, data: Data, seconds: float, clip_count: int = 1) -> RecipeLoader:
        """Return the loader of this task's recipes, for `clip_count` training clips of `seconds` each."""
        data_set = "" if data.is_sample else data.stands_for
        return RecipeLoader(cls.recipes, seconds, data.is_sample, clip_count, cls.borrowed_recipes, data_set)

    @classmethod
    def describe_state(cls, run: Run) -> str:
        """Return the state that `runs` shows for a finished run."""
        return "evaluated" if run.manifest.evaluated_with else "finished"

    def attach_targets(self, recipe: Recipe, clips: Clips) -> Clips:
        """Return the clips with the classes and targets that `recipe` trains on."""
        return clips

    def get_class_odds(self, recipe: Recipe, classes: list[str]) -> dict[str, float]:
        """Return the odds multiplier of each class that does not use the recipe's `odds`."""
        return {}

    @abstractmethod
    def metrics(self, predictions: Predictions) -> list[Metric]: ...

    def compute_scores(self, predictions: Predictions) -> dict[str, Any]:
        """Return the entries of scores.json for one split."""
        unit_weights = np.ones(len(predictions.clips), np.int64)
        return {
            column.lower().replace(" ", "_"): float(value)
            for metric in self.metrics(predictions)
            for column, value in zip(metric.columns, metric.measure(unit_weights), strict=True)
        }

    @classmethod
    def headlines(cls, scores: dict[str, Any]) -> dict[str, float]:
        """Return the `scores` that the validation curve tracks. The first is the run's main score. Higher is better."""
        return dict([next(iter(scores.items()))])

    def published(self, metric: str, split: str) -> list[Published]:
        """Return published results on the same clips and labels. The first is the reference for differences."""
        return []

    def list_caveats(self, systems: Sequence[System], metric: str) -> list[str]:
        """Return the notes to show under a metric's table."""
        return []

    def describe_split(self, split: str) -> str:
        """Return a description of the scored clips, for titles."""
        return f"{'the test split' if split == TEST else 'held-out clips'} of {self.data.name}"

    def hash_labels(self, predictions: Predictions) -> str:
        """Return a hash that is equal for predictions that can be compared with each other."""
        return hash_values(self.data.partial_fingerprint, predictions.clips)

    def build_summary(self, predictions: Predictions) -> list[ResultTable]:
        """Return the tables that a training command prints before the comparison."""
        return []

    def tables(self, systems: Sequence[System]) -> list[ResultTable]:
        """Return the tables that follow the metrics' tables in a comparison."""
        return []

    def sections(self, predictions: Predictions) -> Sections:
        return Sections(predictions)

    def get_predictions_filename(self, split: str) -> str:
        return "predictions.csv"

    def record(self, run: Run, predictions: Predictions) -> None:
        """Store a run's predictions, their truth and their scores in its directory."""
        write_predictions(run, predictions)
        run.write_scores(self.score_splits(predictions))

    def score_splits(self, predictions: Predictions) -> dict[str, Any]:
        """Return the content of scores.json, with the scores of a test split under its name."""
        scores = {split: self.compute_scores(subset) for split, subset in predictions.group_by_split().items()}
        return scores.pop(VALIDATE) | scores

    def load(self, run: Run, split: str | None = None) -> Predictions:
        """Return the predictions that `record` stored, either for one `split` or for all."""
        predictions = read_predictions(run)
        if split and split not in predictions.group_by_split():
            raise EarmarkError(f"{run.directory} has no predictions for split {split}. Leave out --split.")
        return predictions.group_by_split()[split] if split else predictions

    def load_scores(self, run: Run, split: str) -> Predictions:
        """Return the predictions for `split` as `load` does, even if the split has no labels."""
        return self.load(run, split)


class OutputCheck(NamedTuple):
    """The result of checking one output file of a package. Iterating `errors` may raise `EarmarkError`."""

    clips: list[str]
    errors: Iterable[str]
    warnings: Iterable[str]


class Challenge(Task):
    """A task with prescribed output files. `package`, `check` and `compare` know nothing else about its formats."""

    title: ClassVar[str]
    download_name: ClassVar[str]  # its argument to `download`, and its directory in data/
    key_aliases: ClassVar[dict[str, tuple[str, ...]]] = {}  # other names that templates give the keys of its results

    @classmethod
    @abstractmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return the task with the labels of a data set, without reading its audio."""

    @abstractmethod
    def load_file(self, source: TableLike, split: str) -> Predictions:
        """Return the predictions in an output file or a data frame, with the truth of `split`."""

    @classmethod
    @abstractmethod
    def list_evaluation_clips(cls, directory: Path) -> list[str]:
        """Return the clips of a data set that a submission must cover."""

    @classmethod
    @abstractmethod
    def list_output_names(cls, label: str) -> list[str]:
        """Return the names of the output files of the system called `label`."""

    @classmethod
    @abstractmethod
    def format_outputs(cls, run: Run) -> list[bytes]:
        """Return the content of each file of `list_output_names`, for an evaluated run."""

    @classmethod
    @abstractmethod
    def check_output(cls, name: str, content: bytes, expected_clips: list[str] | None) -> OutputCheck: ...

    @classmethod
    @abstractmethod
    def select_results(cls, scores: dict[str, Any]) -> dict[str, Any]:
        """Return the part of scores.json that meta.yaml reports for the development set."""


def find_task_modules() -> dict[str, str]:
    """Return each track's module name. The track in a run.yaml can import only one of these modules."""
    module_infos = pkgutil.iter_modules(importlib.import_module("earmark.tasks").__path__)
    modules = {info.name: f"earmark.tasks.{info.name}" for info in module_infos}
    return modules | {track: f"earmark.{track}.task" for track in ("task5", "esc")}


def find_task(track: str) -> type[Task]:
    modules = find_task_modules()
    if track not in modules:
        raise EarmarkError(f"There is no task named {track}. The tasks are {', '.join(sorted(modules))}.")
    values = vars(importlib.import_module(modules[track])).values()
    return next(value for value in values if isinstance(value, type) and getattr(value, "track", None) == track)


def open_task(run: Run) -> Task:
    return find_task(run.manifest.track).from_run(run)


def find_challenges() -> dict[str, type[Challenge]]:
    """Return the tasks that have a submission format, by track."""
    return {track: task for track in find_task_modules() if issubclass(task := find_task(track), Challenge)}
