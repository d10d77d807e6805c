import json
import shutil

import numpy as np
import pytest
from support import run_cli, run_cli_expecting_error, unpack_run

import earmark


@pytest.mark.parametrize("name", ["format-1", "format-1-tfnet"])
def test_a_stored_run_reproduces_its_scores(name, tmp_path):
    run = unpack_run(name, tmp_path)
    expected = json.loads((run / "expected-scores.json").read_text())
    chirp = 0.1 * np.sin(np.arange(160_000) ** 2 / 2e5) + 0.01 * np.random.RandomState(0).randn(160_000)
    assert earmark.load(run, "cpu").scores(chirp, 16_000) == pytest.approx(expected, abs=1e-4)


def test_a_format_1_run_can_be_compared_and_packaged(tmp_path):
    run = unpack_run("format-1", tmp_path)
    assert "test split" in run_cli("compare", run, "--split", "test").out
    assert "no problems" in run_cli("check", run_cli("package", run).out.strip()).out


def test_a_run_with_a_newer_format_is_rejected_with_an_upgrade_hint(finished_run, tmp_path):
    manifest_path = shutil.copytree(finished_run, tmp_path / "run") / "run.yaml"
    manifest_path.write_text(manifest_path.read_text().replace("format: 1", "format: 2"))
    assert "Upgrade" in run_cli_expecting_error("compare", "run")
