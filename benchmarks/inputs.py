"""Generates benchmark inputs of realistic size."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr

from earmark.data.synthesis import SYNTHESIS_RATE as VOICE_RATE
from earmark.data.synthesis import VOICES, synthesize_voice
from earmark.runs.predictions import Predictions
from earmark.task5.annotations import Annotations
from earmark.task5.scoring import format_output
from earmark.task5.taxonomy import SONYC, Labels
from earmark.utils.tables import write_table

SAMPLE_RATE = 44_100


def _generate_filenames(file_count: int) -> list[str]:
    return [f"{index}.wav" for index in range(file_count)]


def write_noise_clips(directory: Path, clip_count: int, durations: Sequence[float]) -> Path:
    """Write noise clips that cycle through `durations`, in seconds, and return `directory`.

    Most of them are hard links, which the feature cache still treats as separate clips.
    """
    directory.mkdir(parents=True)
    filenames, distinct_count = _generate_filenames(clip_count), max(100, len(durations))
    for index, filename in enumerate(filenames):
        if index < distinct_count:
            sample_count = round(durations[index % len(durations)] * SAMPLE_RATE)
            noise = np.random.default_rng(index).integers(-999, 999, sample_count, np.int16)
            soundfile.write(directory / filename, noise, SAMPLE_RATE)
        else:
            os.link(directory / filenames[index % distinct_count], directory / filename)
    return directory


def write_recording(path: Path, seconds: int, sample_rate: int = SAMPLE_RATE) -> Path:
    """Write noise with one synthetic event every ten seconds, and return `path`."""
    generator = np.random.default_rng(0)
    voices = [synthesize_voice(index, 1, 4, generator) for index in range(len(VOICES))]
    events = [soxr.resample(voice, VOICE_RATE, sample_rate) for voice in voices]
    with soundfile.SoundFile(path, "w", sample_rate, 1) as file:
        for block_index in range(seconds // 10):
            block, event = generator.standard_normal(10 * sample_rate), events[block_index % len(events)]
            block[3 * sample_rate :][: len(event)] += 10 * event
            file.write(0.004 * block)
    return path


def _write_annotations(path: Path, splits: dict[str, list[str]]) -> None:
    """Write random labels from three volunteers (except in test), and from verified annotator 0 (except in train)."""
    annotators = {"train": (1, 2, 3), "validate": (0, 1, 2, 3), "test": (0,)}
    rows = [(split, name, annotator) for split in splits for name in splits[split] for annotator in annotators[split]]
    split_column, name_column, annotator_column = map(np.array, zip(*rows, strict=True))
    fine_labels = (np.random.default_rng(0).random((len(rows), 29)) < 0.06).astype(float)
    presence = Labels(name_column.tolist(), {"fine": fine_labels}).derive_coarse()
    write_table(path, Annotations("", split_column, annotator_column, presence).to_frame())


def ensure_sonyc_dataset(parent: Path, dev_clip_count: int, test_clip_count: int = 0) -> Path:
    """Return the directory of a noise data set in the SONYC-UST layout, after writing it if it does not exist."""
    directory = parent / f"sonyc-{dev_clip_count}-{test_clip_count}"
    if not directory.exists():
        names = _generate_filenames(dev_clip_count + test_clip_count)
        write_noise_clips(directory / "audio", len(names), [10])
        dev_names, test_names = names[:dev_clip_count], names[dev_clip_count:]
        validation_count = round(dev_clip_count * 443 / 2794)
        splits = {"train": dev_names[validation_count:], "validate": dev_names[:validation_count], "test": test_names}
        _write_annotations(directory / "annotations.csv", splits)
    return directory


def write_esc50_dataset(parent: Path) -> Path:
    """Write a noise data set in the ESC-50 layout, and return its directory."""
    directory, names = parent / "esc50", _generate_filenames(2000)
    write_noise_clips(directory / "audio", len(names), [5])
    rows = "".join(f"{name},{index // 400 + 1},class{index % 50}\n" for index, name in enumerate(names))
    (directory / "esc50.csv").write_text("filename,fold,category\n" + rows)
    return directory


def write_score_inputs(directory: Path, clip_count: int) -> tuple[Path, Path]:
    """Write random predictions, and annotations that include train rows as the 2019 release does. Return the paths."""
    predictions, annotations = (directory / f"{kind}-{clip_count}.csv" for kind in ("predictions", "annotations"))
    names, columns = _generate_filenames(clip_count + 2860), SONYC.list_columns()
    _write_annotations(annotations, {"validate": names[:clip_count], "train": names[clip_count:]})
    scores = np.random.default_rng(1).random((clip_count, len(columns)))  # distinct scores maximise the threshold count
    predictions.write_text(format_output(Predictions.from_scores(names[:clip_count], columns, scores.round(7))))
    return predictions, annotations
