"""The report's charts: training curves, the confusion matrix and example masks."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from safetensors.numpy import load_file

from earmark.models.config import FeatureSettings
from earmark.runs.history import select_score_columns
from earmark.runs.predictions import Predictions
from earmark.utils.plots import Chart, draw_masks, render_png


def to_data_uri(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(render_png(figure)).decode()


def _plot_lines(table: pd.DataFrame, column: str, label: str, **style: Any) -> Chart:
    """Return a chart of `column` against the step, with one line for each model and stage."""
    figure = Figure((4, 3))  # with fixed margins, since fitting them takes as long as drawing
    axes = figure.subplots(gridspec_kw={"left": 0.18, "right": 0.96, "bottom": 0.15, "top": 0.97})
    for keys, rows in table.groupby(["model", "stage"], sort=False):
        axes.plot(rows["step"], rows[column], label=" ".join(map(str, keys)).strip(), linewidth=1.2, **style)
    axes.set(xlabel="Step", ylabel=label, xlim=(0, None))
    axes.legend(frameon=False)
    return Chart(figure, table)


def plot_training_curves(history: pd.DataFrame) -> dict[str, Chart]:
    """Return charts of the loss and each held-out score, by title. `history` is history.csv with a `model` column."""
    losses = history[["model", "stage", "step", "loss"]]
    by_stage = losses.groupby(["model", "stage"])["loss"]
    smoothed = by_stage.transform(lambda loss: loss.rolling(max(1, len(loss) // 50), min_periods=1).mean())
    charts = {"Training loss": _plot_lines(losses.assign(smoothed=smoothed), "smoothed", "Training loss, smoothed")}
    for column in select_score_columns(history.columns.drop("model")):
        name = column.replace("_", " ").replace("auprc", "AUPRC")
        if len(points := history[["model", "stage", "step", column]].dropna()):
            charts[f"Held-out {name}"] = _plot_lines(points, column, f"Held-out {name}", marker=".")
    return charts


def plot_confusion_matrix(predictions: Predictions) -> Chart:
    decisions, column_names = predictions.is_predicted, predictions.classes
    if (is_missed := ~decisions.any(1)).any():  # these clips reach no threshold
        decisions, column_names = np.column_stack([decisions, is_missed]), [*column_names, "(no class)"]
    counts = predictions.is_present.T.astype(int) @ decisions
    side_inches = min(12, 4 + 0.12 * len(counts))
    figure = Figure((side_inches, side_inches), layout="constrained")
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues")
    axes.set(xlabel="Predicted", ylabel="True")
    if len(counts) <= 80:
        names = [name[:24] for name in column_names]
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(counts)), names[: len(counts)])
    if len(counts) <= 20:
        for row, column in np.argwhere(counts):
            count = counts[row, column]
            axes.text(column, row, count, ha="center", va="center", color="w" if count > counts.max() / 2 else "k")
    pairs = pd.MultiIndex.from_product([predictions.classes, column_names], names=["true", "predicted"])
    return Chart(figure, pd.DataFrame({"clips": counts.ravel()}, pairs).reset_index())


def plot_mask_examples(path: Path, classes: list[str], features: FeatureSettings) -> Iterator[tuple[str, Chart]]:
    """Yield the name of each clip in the examples file at `path`, with a chart of its spectrogram and masks."""
    tensors = load_file(path)
    for clip in sorted({name.partition("/")[2] for name in tensors}):
        scores, masks = tensors[f"scores/{clip}"], tensors[f"masks/{clip}"].astype(float)
        top_masks = list(zip(np.argsort(-scores, kind="stable"), masks, strict=False))
        titled_masks = {f"{classes[index]}: {scores[index]:.2f}": mask for index, mask in top_masks}
        figure = Figure((3.6, 1.1 * (1 + len(masks))))
        figure.subplots_adjust(left=0.2, right=0.96, bottom=0.42 / (1 + len(masks)), top=0.98, hspace=0.32)
        spectrogram = tensors[f"spectrogram/{clip}"].astype(float)
        draw_masks(figure, spectrogram, titled_masks, features.seconds, (features.low_hz, features.high_hz))
        frames, bands = np.indices(spectrogram.shape).reshape(2, -1)
        coordinates = pd.DataFrame({"seconds": frames * features.seconds / len(spectrogram), "band": bands})
        arrays = {"decibels": spectrogram} | {classes[index]: mask for index, mask in top_masks}
        values = pd.DataFrame({name: array.ravel() for name, array in arrays.items()})
        yield clip, Chart(figure, pd.concat([coordinates, values], axis=1).round(4))
