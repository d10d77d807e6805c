"""Task 5's tables and plots: average precision by tag, published results, and precision-recall curves."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from earmark.data import TEST
from earmark.evaluation.classification import AveragePrecision
from earmark.evaluation.comparison import NOT_COMPARABLE, format_sources, load_published_tables
from earmark.runs.predictions import Predictions
from earmark.runs.task import Published, System
from earmark.task5.annotations import SONYC_2019, Annotations
from earmark.task5.metric import HEADLINE_TITLES, OfficialMetric
from earmark.task5.taxonomy import SONYC, Level, apply_machinery_error
from earmark.utils.result_tables import ResultTable, Row, Score

if TYPE_CHECKING:
    from earmark.utils.plots import Chart

DISPLAY_LEVELS: tuple[Level, Level] = ("coarse", "fine")
TUNING_NOTE = (
    "The vote table (`targets: verified` or `shared`) and `odds` were chosen with SONYC-UST 2019's validate labels"
    " in view, so on those labels the scores of {} are slightly optimistic."
)
PARTIAL_LEADERBOARD_NOTES = {
    "coarse": "This copy of the 2019 leaderboard lacks three systems, so it gives no rank.",
    "fine": "These are only some systems of the 2019 leaderboard, so they give no rank.",
}
ANY_VOTE_NOTE = (
    "The paper's figures count a tag as present if the mean of all annotation rows is over 0.001, not by the"
    " verified labels. Its code also averaged in the -1 cells, so they are only approximate."
)


def _get_paper_tag_scores(level: Level) -> dict[str, float]:
    """Return the TFSANN paper's average precision of each tag, keyed by column name."""
    return dict(zip(SONYC.list_columns(level), load_published_tables()["tfsann_tags"][level].values(), strict=True))


def _compute_tag_precisions(predictions_by_seed: Iterable[Predictions]) -> dict[str, float]:
    """Return the average precision of each tag, averaged over the seeds."""
    precisions = [AveragePrecision(predictions).compute_by_class() for predictions in predictions_by_seed]
    means = pd.DataFrame(precisions).mean()
    return dict(zip(means.index, means, strict=True))


def build_tag_table(
    systems: Sequence[System], annotations: Annotations, level: Level, includes_paper: bool
) -> ResultTable:
    """Return each system's average precision by tag, against the verified labels and against any vote."""
    split, tags = systems[0].predictions.split, SONYC.list_columns(level)
    truth = annotations.get_truth(split).derive_coarse()
    votes = annotations.select_splits([split]).average_votes().select_clips(truth.clips)
    uses_old_labels = includes_paper and level == "coarse"
    columns = {}
    for system in systems:
        verified = [
            truth.label_predictions(predictions).select_classes(tags) for predictions in system.predictions_by_seed
        ]
        voted = [
            votes.label_predictions(predictions).select_classes(tags) for predictions in system.predictions_by_seed
        ]
        if uses_old_labels:
            voted = list(map(apply_machinery_error, voted))
        columns[f"{system.name}, verified"] = _compute_tag_precisions(verified)
        columns[f"{system.name}, any vote"] = _compute_tag_precisions(voted)
    notes = ["'Verified' is against the verified labels, and 'any vote' against any annotator's mark."]
    if includes_paper:
        columns["TFSANN paper, any vote"] = _get_paper_tag_scores(level)
        notes.append(ANY_VOTE_NOTE)
    if uses_old_labels:
        notes.append("'Any vote' uses the older machinery-impact labels.")
    rows: list[Row] = [
        {"Tag": tag, **{title: Score(scores[tag]) if tag in scores else "" for title, scores in columns.items()}}
        for tag in tags
    ]
    title = f"Average precision by {level} tag, on {systems[0].task.describe_split(split)}"
    return ResultTable(title, rows, notes, is_detailed=True)


def list_published_caveats(systems: Sequence[System], level: Level) -> list[str]:
    """Return the notes for a table that shows `systems` together with published results."""
    if systems[0].predictions.split == TEST:
        return [PARTIAL_LEADERBOARD_NOTES[level]]
    tuned_names = [
        system.name
        for system in systems
        if any(recipe.targets != "mean" or recipe.odds != 1 or recipe.fine_odds for recipe in system.recipes)
    ]
    return [TUNING_NOTE.format(", ".join(tuned_names))] if tuned_names else []


def build_published_table(systems: Sequence[System]) -> ResultTable:
    """Return the published results on SONYC-UST 2019, for systems that were scored on other data."""
    split = systems[0].predictions.split
    rows, results = list[Row](), []
    for level in DISPLAY_LEVELS:
        for result in get_published_results(SONYC_2019, split, level):
            scores = dict(zip(HEADLINE_TITLES.values(), map(Score, result.values), strict=True))
            rows.append({"System": f"{level.title()}: {result.system}", **scores, "Source": result.source})
            results.append(result)
    title = f"Published on the {split} split of SONYC-UST 2019: {NOT_COMPARABLE}"
    notes = [*list_published_caveats(systems, "coarse"), format_sources(results)]
    return ResultTable(title, rows, notes, is_comparable=False)


def build_paper_tag_table() -> ResultTable:
    scores = _get_paper_tag_scores("coarse") | _get_paper_tag_scores("fine")
    rows: list[Row] = [{"Tag": tag, "Average precision": Score(value)} for tag, value in scores.items()]
    title = f"The TFSANN paper's Tables 1 and 2, on SONYC-UST 2019 validate: {NOT_COMPARABLE}"
    return ResultTable(title, rows, [ANY_VOTE_NOTE], is_detailed=True, is_comparable=False)


def get_published_results(release: str, split: str, level: Level) -> list[Published]:
    """Return the published results for a release, split and level. The first is the baseline."""
    rows = load_published_tables()["task5"].get(release, {}).get(split, {}).get(level, [])
    return [Published(system, source, values) for system, source, *values in rows]


def plot_precision_recall(predictions: Predictions, level: Level) -> Chart:
    from earmark.utils.plots import Chart, Figure  # matplotlib is slow to import, and `check` does not need it

    figure = Figure((4.4, 4.2), layout="constrained")
    axes = figure.subplots()
    curves, point_tables = OfficialMetric(predictions, level).compute_curves(), []
    for category in SONYC.categories:
        curve = curves[category.id]
        recall, precision = curve.compute_points()
        axes.plot(recall, precision, label=f"{category.name} {curve.compute_area():.2f}", linewidth=1.2)
        point_tables.append(pd.DataFrame({"category": category.name, "recall": recall, "precision": precision}))
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(0, 1.02))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return Chart(figure, pd.concat(point_tables))
