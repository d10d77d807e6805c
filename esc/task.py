"""The ESC task: accuracy over the official folds, ranked against published results only on a complete data set."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from earmark.data.synthesis import choose_data_directory
from earmark.esc import RECIPES
from earmark.esc.data import LAYOUTS, describe_data, ensure_sample, read_clips
from earmark.evaluation.classification import Classification
from earmark.evaluation.comparison import NOT_COMPARABLE, format_sources, load_published_tables
from earmark.runs.run import Run
from earmark.runs.task import Dataset, Published, System, held_out_stages
from earmark.utils.errors import EarmarkError, format_names
from earmark.utils.result_tables import ResultTable, Row, Score

DATASET_TITLES = {"esc10": "ESC-10", "esc50": "ESC-50", "us8k": "UrbanSound8K"}
FOLD_COUNTS = {"esc10": 5, "esc50": 5, "us8k": 10}


class Esc(Classification):
    track = "esc"
    recipes = RECIPES

    @classmethod
    def read(cls, source: Path, name: str = "esc50") -> Dataset:
        clips = read_clips(LAYOUTS[name], source)
        clips.check(equal_lengths=name != "us8k")
        return Dataset(cls(describe_data(LAYOUTS[name], source, clips)), held_out_stages(clips), LAYOUTS[name].seconds)

    @classmethod
    def describe_state(cls, run: Run) -> str:
        folds = sorted((stage.removeprefix("fold") for stage in run.manifest.stages), key=int)
        return f"finished folds {','.join(folds)}" if folds else "finished"

    @property
    def title(self) -> str:
        return DATASET_TITLES.get(self.data.release, self.data.title)

    def describe_split(self, split: str) -> str:
        return f"held-out clips of {self.title}"

    def list_unranked_reasons(self, fold_count: int) -> list[str]:
        """Return why a run over `fold_count` folds is not comparable with published scores, or [] if it is."""
        data = self.data
        if data.is_sample:
            return ["This is the generated sample, not real recordings."]
        if data.release not in DATASET_TITLES:
            return [f"{data.name} differs from the official {DATASET_TITLES[data.stands_for]}, so it is not ranked."]
        if fold_count < FOLD_COUNTS[data.release]:
            return [f"This is only {fold_count} of the {FOLD_COUNTS[data.release]} folds, so it is not ranked."]
        return []

    def list_caveats(self, systems: Sequence[System], metric: str = "") -> list[str]:
        return self.list_unranked_reasons(len(systems[0].predictions.group_by_fold()))

    def tables(self, systems: Sequence[System]) -> list[ResultTable]:
        """Return the rankings without and with pretraining. They include `systems` only if those are comparable."""
        measured = []
        if not self.list_caveats(systems):
            for system in systems:
                accuracy = 100 * fmean(
                    self.compute_scores(predictions)["accuracy"] for predictions in system.predictions_by_seed
                )
                measured.append(Published(system.name, "ours", [accuracy], system.pretraining or "none"))
        return [self._build_ranking(measured, is_pretrained) for is_pretrained in (False, True)]

    def _build_ranking(self, measured: list[Published], is_pretrained: bool) -> ResultTable:
        """Return the `measured` and published results with or without pretraining, by descending accuracy."""
        published = list_published_results(self.data.stands_for)
        results = [result for result in measured + published if (result.pretraining != "none") == is_pretrained]
        rows: list[Row] = []
        for result in sorted(results, key=lambda result: -result.values[0]):
            row: Row = {"System": result.system, "Accuracy, %": Score(result.values[0], digits=2)}
            if measured:
                row["From TFNet"] = Score(result.values[0] - published[0].values[0], is_signed=True, digits=2)
            if is_pretrained:
                row["Pretraining"] = result.pretraining
            rows.append(row | {"Source": result.source})
        category = "with pretrained weights" if is_pretrained else "without pretraining"
        title = f"{DATASET_TITLES[self.data.stands_for]}, {category}"
        if not measured:
            title = f"Published on {title}: {NOT_COMPARABLE}"
        sources = format_sources(result for result in results if result in published)
        return ResultTable(title, rows, [sources], is_comparable=bool(measured))


def read_dataset(name: str, data: str | None) -> Dataset:
    """Return the data set `name`, from the directory that `data`, the value of --data, selects."""
    if name not in LAYOUTS:
        raise EarmarkError(f"There is no data set named {name}. Use {', '.join(LAYOUTS)}.")
    layout = LAYOUTS[name]
    return Esc.read(choose_data_directory(data, layout.download_name, lambda: ensure_sample(layout)), name)


def select_stages(dataset: Dataset, folds: str | None) -> list[str]:
    """Return the names of the stages that `folds`, the value of --folds, selects. None selects all."""
    if folds is None:
        return list(dataset.stages)
    requested = {f"fold{fold}" for fold in folds.replace(",", " ").split()}
    if not requested or requested - set(dataset.stages):
        path = dataset.task.data.path
        available = format_names((stage.removeprefix("fold") for stage in dataset.stages), 10)
        raise EarmarkError(f"--folds is '{folds}', but {path} has folds {available}. Choose from those.")
    return [stage for stage in dataset.stages if stage in requested]


def list_published_results(dataset_name: str) -> list[Published]:
    """Return the published accuracies on a data set, with TFNet's first."""
    return [
        Published(system, source, [accuracies[dataset_name]], pretraining)
        for system, source, pretraining, accuracies in load_published_tables()["esc"]
        if dataset_name in accuracies
    ]


def get_tfnet_accuracy(row_name: str, dataset_name: str) -> float:
    """Return the accuracy in percent in one row of the TFNet paper's Table 2 or 3."""
    return float(load_published_tables()["tfnet_ablations"][row_name][dataset_name])
