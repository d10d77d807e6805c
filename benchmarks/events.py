"""Evaluates `tag --timeline` and `tag --separate` on mixtures of ESC-10 recordings.

    python -m earmark.benchmarks.events ESC_DIRECTORY WORK_DIRECTORY [RECIPE] [FOLD]

It trains RECIPE (audioset) on mixtures from folds 1 to 3, with weak labels only, and evaluates it on FOLD (5).
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

import earmark
from earmark.audio.decoding import Samples
from earmark.audio.io import Waveform, iter_mono_blocks
from earmark.data.clips import Clips
from earmark.esc.data import LAYOUTS, read_clips
from earmark.inference.separation import Separator
from earmark.inference.stream import score_recordings
from earmark.utils.tables import write_table

SAMPLE_RATE, MIXTURE_SECONDS = 32_000, 10
TRAIN_MIXTURE_COUNT, TEST_MIXTURE_COUNT = 600, 150


def generate_mixtures(clips: Clips, mixture_count: int, seed: int) -> Iterator[tuple[Samples, dict[str, Samples]]]:
    """Yield mixtures with their sources by class: two clips of different classes at equal power, and 20 dB SNR each."""
    generator, labels, length = np.random.default_rng(seed), clips.targets.argmax(1), MIXTURE_SECONDS * SAMPLE_RATE
    for _ in range(mixture_count):
        sources = {}
        for label in generator.choice(len(clips.classes), 2, replace=False):
            clip_index = int(generator.choice(np.flatnonzero(labels == label)))
            waveform = np.concatenate(list(iter_mono_blocks(clips.sources[clip_index], SAMPLE_RATE)))
            source = np.pad(0.02 * waveform / waveform.std(), (0, length - len(waveform)))
            sources[clips.classes[label]] = np.roll(source, generator.integers(length - len(waveform)))
        yield sum(sources.values(), 0.0014 * generator.standard_normal(length, np.float32)), sources


def _compute_si_sdr(source: Samples, estimate: Samples) -> float:
    """Return the scale-invariant signal-to-distortion ratio in decibels, which attenuation alone cannot improve."""
    target = source * (estimate @ source) / (source @ source)
    return float(10 * np.log10((target @ target + 1e-9) / np.square(estimate - target).sum()))


def evaluate_run(run_directory: Path, clips: Clips) -> dict[str, float]:
    """Return the F1 over half-second segments, and the separation metrics, on mixtures of `clips`."""
    tagger, sdr_gains, activities = earmark.load(run_directory), [], []
    separator = Separator(tagger.get_mask_scorer(), tagger.get_thresholds(), run_directory)
    midpoints = np.arange(2 * MIXTURE_SECONDS) / 2 + 0.25
    for mixture, sources in generate_mixtures(clips, TEST_MIXTURE_COUNT, seed=1):
        scores, events = tagger.scores(mixture, SAMPLE_RATE), tagger.timeline(mixture, SAMPLE_RATE)
        (scored_window,) = next(score_recordings(tagger.scorers, [Waveform.from_array(mixture, SAMPLE_RATE)]))
        for class_index, tag in enumerate(tagger.classes):
            power = np.square(sources.get(tag, np.zeros_like(mixture))).reshape(len(midpoints), -1).mean(1)
            tag_events = [event for event in events if event.tag == tag]
            is_detected = [any(event.start <= time < event.end for event in tag_events) for time in midpoints]
            activities.append([power > power.max() / 100, is_detected, [scores[tag] >= 0.5] * len(midpoints)])
            if tag in sources and scores[tag] >= 0.5:
                (estimate,) = separator.separate_window(scored_window, [class_index])
                sdr_gains.append(_compute_si_sdr(sources[tag], estimate) - _compute_si_sdr(sources[tag], mixture))
    truth, timeline, whole_clip = np.array(activities).swapaxes(0, 1)
    return {
        "timeline_f1": 2 * (truth & timeline).sum() / (truth.sum() + timeline.sum()),
        "whole_clip_f1": 2 * (truth & whole_clip).sum() / (truth.sum() + whole_clip.sum()),
        "share_of_sources_found": len(sdr_gains) / (2 * TEST_MIXTURE_COUNT),
        "mean_sdr_gain_db": float(np.mean(sdr_gains)),
        "share_improved": float(np.mean(np.array(sdr_gains) > 0)),
    }


def main(data_directory: str, output_directory: str, recipe: str = "audioset", fold: str = "5") -> None:
    clips, directory, rows = read_clips(LAYOUTS["esc10"], Path(data_directory)), Path(output_directory), []
    directory.mkdir(parents=True, exist_ok=True)
    mixtures = generate_mixtures(clips.select_splits(["1", "2", "3"]), TRAIN_MIXTURE_COUNT, seed=0)
    for index, (mixture, sources) in enumerate(mixtures):
        soundfile.write(directory / f"{index}.wav", mixture.clip(-1, 1), SAMPLE_RATE)
        rows.append({"file": f"{index}.wav", "labels": ";".join(sources)})
    write_table(directory / "labels.csv", pd.DataFrame(rows))
    result = earmark.train(directory / "labels.csv", recipe=recipe, out=directory / Path(recipe).stem)
    for name, value in evaluate_run(result.folder, clips.select_splits([fold])).items():
        print(f"{name}: {value:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
