"""The TFNet paper's experiments: Tables 2 and 3, Figure 3, and accuracy against the signal-to-noise ratio."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from earmark.audio.decoding import Samples
from earmark.audio.windows import iter_windows
from earmark.esc.task import Esc, get_tfnet_accuracy
from earmark.evaluation.comparison import NOT_COMPARABLE
from earmark.evaluation.sweep import SweepSummary
from earmark.models.config import TfnetSettings
from earmark.models.features import LogMel, to_decibels
from earmark.models.network import Network
from earmark.models.runtime import use_float32_inference
from earmark.models.tfnet import Tfnet
from earmark.runs.recipe import AugmentSettings, Recipe
from earmark.training.experiment import Experiment
from earmark.training.pipeline import Pipeline
from earmark.training.sweep import run_sweep
from earmark.utils.errors import EarmarkError
from earmark.utils.files import find_free_path, write_file
from earmark.utils.logging import create_progress_bar
from earmark.utils.plots import render_png, use_plot_style
from earmark.utils.result_tables import ResultTable, Row, Score, to_percent

BLOCKS_BY_ROW = {"Conv-block": "conv", "T-block": "t", "F-block": "f", "TF-block-a": "tf-a", "TF-block-b": "tf-b"}
MIXUP_KEYS = {"mixup", "mixup_gap", "mix", "in_turn"}
SPEC_AUGMENT_KEYS = {"time_warp", "masks", "mask_frames", "mask_bands", "mask_fill", "in_turn"}

NOISE_NETWORK_BLOCKS = {"CNN": "conv", "TFNet": "tf-b"}
SNRS_DB = (np.inf, 20, 10, 0, -10)
NOISY_FRAMES, NOISY_BANDS = slice(50, 65), slice(25, 31)


def keep_augmentations(recipe: Recipe, keys: set[str]) -> Recipe:
    """Return `recipe` with every `augment` key other than `keys` reset to its default."""
    return recipe.model_copy(update={"augment": AugmentSettings(**recipe.augment.model_dump(include=keys))})


def replace_block(recipe: Recipe, block: str) -> Recipe:
    if not isinstance(recipe.model, TfnetSettings):
        raise EarmarkError(f"Recipe {recipe.name} has no TFNet blocks to change. Use paper or fast.")
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"block": block})})


def build_block_recipes(recipe: Recipe) -> dict[str, Recipe]:
    """Return a recipe for each row of Table 2, without augmentation."""
    return {row: replace_block(keep_augmentations(recipe, set()), block) for row, block in BLOCKS_BY_ROW.items()}


def build_augment_recipes(recipe: Recipe) -> dict[str, Recipe]:
    """Return a recipe for each row of Table 3, with `recipe`'s mixup and masks or else the paper's, and no others."""
    augment = recipe.augment.model_dump()
    if not augment["mixup"] and not augment["mix"]:
        augment |= {"mixup": 0.3, "mixup_gap": True}
    if not augment["masks"]:
        augment |= {"masks": 2, "mask_frames": 1 if recipe.is_frozen else 4, "mask_bands": 4}
    recipe = Recipe.from_document(recipe.model_dump() | {"augment": augment}, f"Recipe {recipe.name}")
    keys_by_row = {
        "No augmentation": set(),
        "Mixup": MIXUP_KEYS,
        "SpecAugment": SPEC_AUGMENT_KEYS,
        "Mixup and SpecAugment": MIXUP_KEYS | SPEC_AUGMENT_KEYS,
    }
    return {row: keep_augmentations(recipe, keys) for row, keys in keys_by_row.items()}


def run_table_ablation(
    experiment: Experiment, kind: str, seeds: Sequence[int], output_directory: Path
) -> list[ResultTable]:
    """Train each row of Table 2 (`kind` is blocks) or Table 3 (augment), and return its accuracy and the paper's."""
    ablations = {"blocks": ("Table 2", build_block_recipes), "augment": ("Table 3", build_augment_recipes)}
    table_name, build_recipes = ablations[kind]
    task, fold_count = Esc(experiment.dataset.task.data), len(experiment.stages)
    runs = run_sweep(experiment, build_recipes(experiment.recipe), seeds, output_directory)
    summary = SweepSummary(runs, experiment.held_out_splits)
    table = summary.build_table(f"{table_name}: accuracy in percent, recipe {experiment.recipe.title}", "Row")
    title, rows, notes, paper_rows = table.title, table.rows, table.notes, list[Row]()
    for name, row in zip(summary.runs, rows, strict=True):
        if name in summary.systems and fold_count > 1:
            seed_scores = map(task.compute_scores, summary.systems[name].predictions_by_seed)
            accuracies = [list(scores["folds"].values()) for scores in seed_scores]
            row["Deviation over folds"] = to_percent(np.mean(accuracies, axis=0).std(ddof=1))
        paper_rows.append({"Row": name, "Accuracy": Score(get_tfnet_accuracy(name, task.data.stands_for), digits=1)})
    if kind == "blocks":
        notes[0] += " No augmentation."
    elif experiment.recipe.augment.in_turn:
        notes[0] += " Mixup and SpecAugment are each applied to one batch in three."
    if reasons := task.list_unranked_reasons(fold_count):
        paper_table = ResultTable(f"{table_name} of the TFNet paper: {NOT_COMPARABLE}", paper_rows)
        return [ResultTable(title, rows, notes + reasons), paper_table]
    rows = [row | {"TFNet paper": paper_row["Accuracy"]} for row, paper_row in zip(rows, paper_rows, strict=True)]
    return [ResultTable(title, rows, notes)]


def add_noise(samples: Samples, snr_db: float, generator: np.random.Generator) -> Samples:
    """Return `samples` plus white Gaussian noise whose power is `snr_db` below their mean power."""
    noise_rms = np.sqrt(np.mean(samples**2)) * 10 ** (-snr_db / 20)
    return samples + np.float32(noise_rms) * generator.standard_normal(len(samples), np.float32)


def build_noisy_inputs(samples: Samples, log_mel: LogMel) -> dict[str, Tensor]:
    """Return Figure 3's spectrograms [time, mel] by title: clean, with noise in some frames, some bands, or all."""
    waveforms = np.stack([samples, add_noise(samples, 0, np.random.default_rng(0))])
    clean, noisy = to_decibels(log_mel.compute_power(torch.from_numpy(waveforms)))
    in_frames, in_bands = clean.clone(), clean.clone()
    in_frames[NOISY_FRAMES], in_bands[:, NOISY_BANDS] = noisy[NOISY_FRAMES], noisy[:, NOISY_BANDS]
    columns = {"Original": clean, "Frames 50 to 64": in_frames, "Bands 25 to 30": in_bands, "Whole clip, 0 dB": noisy}
    return {title: log_mel.scale_levels(decibels[None])[0] for title, decibels in columns.items()}


def _plot_feature_maps(inputs: dict[str, Tensor], networks: dict[str, Network], title: str) -> Figure:
    """Return a figure with a column for each input, and rows for its log-mel and each network's first feature map."""
    batch = torch.stack(list(inputs.values()))
    images_by_row = {"Log-mel": batch}
    for name, network in networks.items():
        assert isinstance(network, Tfnet)
        with use_float32_inference():
            images_by_row[name] = network.compute_first_block_maps(batch.to(network.mean.device)).cpu()
    figure = Figure((11, 5.6), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(3, 4, sharex=True, sharey=True)
    _, frame_count, n_mels = batch.shape
    extent = (0, frame_count, 0, n_mels)
    for row_axes, (name, images) in zip(grid, images_by_row.items(), strict=True):
        row_axes[0].set_ylabel(f"{name}, band")
        low, high = np.percentile(images, [1, 99.9])
        for axes, image in zip(row_axes, images, strict=True):
            axes.imshow(image.numpy().T, origin="lower", aspect="auto", extent=extent, vmin=low, vmax=high)
        for axes, corner, size in (
            (row_axes[1], (NOISY_FRAMES.start, 0), (NOISY_FRAMES.stop - NOISY_FRAMES.start, n_mels)),
            (row_axes[2], (0, NOISY_BANDS.start), (frame_count, NOISY_BANDS.stop - NOISY_BANDS.start)),
        ):
            axes.add_patch(Rectangle(corner, *size, fill=False, color="red"))
    for top_axes, bottom_axes, name in zip(grid[0], grid[-1], inputs, strict=True):
        top_axes.set_title(name)
        bottom_axes.set_xlabel("Frame")
    return figure


def _measure_noisy_accuracies(experiment: Experiment, pipelines: list[Pipeline]) -> np.ndarray:
    """Return the accuracies [pipelines, SNRs], averaged over folds. Every network gets the same noisy inputs."""
    extractor, generator, by_fold = pipelines[0].extractor, np.random.default_rng(0), []
    for stage in experiment.stages:
        clips, is_correct = experiment.dataset.stages[stage].held_out, []
        networks = [pipeline.load_network(stage) for pipeline in pipelines]
        with create_progress_bar(f"Noise, {stage}", len(clips), "clip", iterable=clips.sources) as paths:
            for path, label in zip(paths, clips.targets.argmax(1), strict=True):
                samples = next(iter_windows(path, extractor.settings)).samples
                noisy = np.stack([add_noise(samples, snr_db, generator) for snr_db in SNRS_DB])
                batch = extractor(torch.from_numpy(noisy))
                is_correct.append([network.predict(batch, False).numpy().argmax(1) == label for network in networks])
        by_fold.append(np.mean(is_correct, axis=0))
    return np.asarray(np.mean(by_fold, axis=0))


def _write_noise_figure(experiment: Experiment, pipelines: list[Pipeline], data_title: str, path: Path) -> None:
    """Write Figure 3 for the middle clip of the first fold. `pipelines` has one for each of `NOISE_NETWORK_BLOCKS`."""
    stage, log_mel = experiment.stages[0], LogMel(experiment.recipe.features)
    clips = experiment.dataset.stages[stage].held_out
    index = len(clips) // 2
    inputs = build_noisy_inputs(next(iter_windows(clips.sources[index], log_mel.settings)).samples, log_mel)
    named_pipelines = zip(NOISE_NETWORK_BLOCKS, pipelines, strict=True)
    networks = {name: pipeline.load_network(stage) for name, pipeline in named_pipelines}
    label = clips.classes[clips.targets[index].argmax()]
    title = f"The first block's mean feature map for {clips.names[index]} ({label}) of {data_title}"
    with use_plot_style():
        write_file(path, render_png(_plot_feature_maps(inputs, networks, title)))


def run_noise_ablation(experiment: Experiment, seeds: Sequence[int], output_directory: Path) -> list[ResultTable]:
    """Write noise.png, and return the accuracy of a CNN and of TFNet at each signal-to-noise ratio.

    Both networks are trained as in Table 2, so the runs of `ablate blocks` are reused.
    """
    unaugmented = keep_augmentations(experiment.recipe, set())
    recipes = {name: replace_block(unaugmented, block) for name, block in NOISE_NETWORK_BLOCKS.items()}
    runs = run_sweep(experiment, recipes, seeds, output_directory)
    if not all(runs.values()):
        raise EarmarkError("One of the two networks diverged. Start again with a lower learning_rate.")
    pipelines = [Pipeline(run, experiment.context) for seed_runs in runs.values() for run in seed_runs]
    task, png_path = Esc(experiment.dataset.task.data), find_free_path(output_directory / "noise.png")
    experiment.context.run_on_rank_zero(_write_noise_figure, experiment, pipelines[:: len(seeds)], task.title, png_path)
    accuracies = _measure_noisy_accuracies(experiment, pipelines).reshape(len(recipes), len(seeds), -1).mean(1)
    columns = ["Clean" if np.isinf(snr_db) else f"{snr_db} dB" for snr_db in SNRS_DB]
    rows: list[Row] = [
        {"Network": name, **dict(zip(columns, map(to_percent, values), strict=True))}
        for name, values in zip(recipes, accuracies, strict=True)
    ]
    title = f"Accuracy in percent under white noise on {task.title}, recipe {experiment.recipe.name}"
    note = f"Last step, mean of {len(seeds)} seed(s). No augmentation. The feature maps are in {png_path.name}."
    return [ResultTable(title, rows, [note, *task.list_unranked_reasons(len(experiment.stages))])]
