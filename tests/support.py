"""Helpers that the tests share."""

import base64
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import soundfile
from safetensors.numpy import load_file

import earmark_cli
from earmark import task5
from earmark.data.cache import FeatureStore
from earmark.data.readers.context import ReaderContext
from earmark.data.readers.sources import read_source
from earmark.data.synthesis import SYNTHESIS_RATE, synthesize_voice
from earmark.models.features import LogMel
from earmark.runs.recipe_loader import RecipeLoader
from earmark.tasks.own import Own

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is missing")


def load_recipe(name, directory, seconds, settings=(), sample=False):
    return RecipeLoader(directory, seconds, sample, clip_count=2351).load(name, settings)


ALERT = "5_alert-signal"
PAPER = load_recipe("paper", task5.RECIPES, 10).features
TINY_TASK5 = ["--recipe", ROOT / "tests/recipes/tiny-task5.yaml", "--device", "cpu"]
TINY_ESC = ["--recipe", ROOT / "tests/recipes/tiny-esc.yaml", "--device", "cpu"]
TEAM = """
institute: X
authors: [{lastname: A, firstname: B, email: a@example.org, corresponding: true, affiliation: {institution: C}}]
"""


@dataclass
class CliResult:
    status: int
    out: str
    err: str


def try_cli(*arguments):
    """Run a command in this process. A traceback fails the test."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = mock.patch.object(sys, "argv", ["earmark", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            earmark_cli.main()
        except SystemExit as stop:
            status = 1 if isinstance(stop.code, str) else stop.code or 0
            err.write(stop.code if isinstance(stop.code, str) else "")
    return CliResult(status, out.getvalue(), err.getvalue())


def run_cli(*arguments):
    result = try_cli(*arguments)
    assert result.status == 0, result.out + result.err
    return result


def run_cli_expecting_error(*arguments):
    result = try_cli(*arguments)
    assert result.status != 0, result.out
    return result.out + result.err


def run_python(*arguments, wait=True, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | (env or {})
    if wait:
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, **options)
    return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)


def unpack_run(name, directory):
    """Copy a stored run. Its weights are in base 64, so that the repository holds only text."""
    run = shutil.copytree(ROOT / "tests" / name, directory / "run")
    for stored in run.glob("*.base64"):
        stored.with_suffix("").write_bytes(base64.b64decode(stored.read_bytes()))
    return run


def read_scores(run):
    return json.loads((Path(run) / "scores.json").read_text())


def run_compare(*arguments):
    return pd.read_csv(io.StringIO(run_cli("compare", *arguments, "--format", "csv").out))


def get_cell(table, title, row, column):
    (value,) = table[table.table.str.startswith(title) & (table.row == row) & (table.column == column)].value
    return float(value)


def read_segment_set(*sources, audio=None):
    return Own.read(*map(Path, sources), audio=audio and Path(audio)).segment_set


def read_marks(path):
    """Return a segment for each row of a marks file."""
    return read_source(Path(path), ReaderContext())


def read_clip_table(source, audio=None):
    return read_segment_set(source, audio=audio).split_into_clips().build_clip_table()


def make_tone(seconds, sample_rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * sample_rate)) / sample_rate)


def make_alert_scene(seconds, start):
    """Return noise with a four-second alert that `trained_run` detects, and that alert alone."""
    generator, alert = np.random.default_rng(0), np.zeros(seconds * SYNTHESIS_RATE)
    alert[start * SYNTHESIS_RATE : (start + 4) * SYNTHESIS_RATE] = 0.02 * synthesize_voice(4, 1, 4, generator)
    return alert + 0.006 * generator.standard_normal(len(alert)), alert


def open_feature_store(paths, settings=PAPER):
    return FeatureStore(paths, LogMel(settings))


def read_weights(run, stage="dev"):
    return load_file(run / f"{stage}.safetensors")


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def edit_csv(path, change):
    frame = pd.read_csv(path)
    changed = change(frame)
    (frame if changed is None else changed).to_csv(path, index=False)


def write_noise(path, seconds=10, sample_rate=16_000, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.05 * np.random.default_rng(seed).standard_normal(round(seconds * sample_rate)), sample_rate)
    return path
