"""Recordings and commands that the survey tests share."""

import struct
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from support import try_cli

SAMPLE_RATE = 8000
NAME = "20260612_060000.wav"
TAG = "3-1_non-machinery-impact"  # the stored model detects it throughout any recording


def generate_samples(seed, seconds=12):
    """Return 16-bit noise with a tone. They are the same on every platform, since the format 1 survey hashes them."""
    generator, count = np.random.RandomState(seed), round(seconds * SAMPLE_RATE)
    samples = generator.randint(-150 - 20 * (seed % 20), 150, count)
    start = min(count, SAMPLE_RATE * (1 + seed % 7))
    tone = samples[start : start + 2 * SAMPLE_RATE]
    tone += np.resize(np.repeat([6000, -6000], 10 + seed % 5), len(tone))
    return samples.astype(np.int16)


def write_recording(path, seed, seconds=12, samples=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_samples(seed, seconds) if samples is None else samples, SAMPLE_RATE)
    return Path(path)


def convert_recording(path, suffix=".flac"):
    samples, sample_rate = soundfile.read(path, dtype="int16")
    soundfile.write(converted := Path(path).with_suffix(suffix), samples, sample_rate)
    return converted


def append_chunk(path, name, content):
    path.write_bytes(path.read_bytes() + name + struct.pack("<I", len(content)) + content + bytes(len(content) % 2))
    return path


def run_survey(*arguments, output="out", review=0, expected_status=0):
    """Survey with the model that the `survey_run` fixture unpacks."""
    outcome = try_cli("survey", "run", *arguments, "--out", output, "--review", review, "--device", "cpu")
    assert outcome.status == expected_status, outcome.out + outcome.err
    return outcome


def read_output(name, directory="out", tag=None):
    table = pd.read_csv(f"{directory}/{name}.csv", keep_default_na=False, dtype={"utc_offset": str, "site": str})
    return table[table.tag == tag] if tag else table


def get_rows(name, *columns, tag=None):
    return list(read_output(name, tag=tag)[list(columns)].itertuples(index=False, name=None))


def assert_same_tables(directory, expected_directory):
    for name in ("events", "hours", "recordings"):
        actual, expected = read_output(name, directory), read_output(name, expected_directory)
        pd.testing.assert_frame_equal(actual, expected, atol=2e-4, obj=name)  # a score depends on its batch
