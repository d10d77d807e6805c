from importlib import metadata

import pytest
from support import TEAM, run_cli, run_python


@pytest.mark.parametrize(
    ("statement", "excluded"),
    [
        ("import earmark_cli", "pandas torch"),
        ("earmark.score(f'{run}/validate.csv', f'{run}/truth.csv')", "torch matplotlib scipy earmark.runs.recipe"),
        ("earmark.package(run, team='team.yaml')", "torch librosa matplotlib scipy"),
        ("earmark.compare(run)", "torch librosa scipy"),
        ("earmark.load(run)", "pandas matplotlib requests torch.utils.flop_counter"),
    ],
)
def test_a_command_imports_no_slow_library_that_it_does_not_use(finished_run, tmp_path, statement, excluded):
    (tmp_path / "team.yaml").write_text(TEAM)
    process = run_python(
        "-c", f"import sys, earmark; run = sys.argv[1]; {statement}; print(*sys.modules)", finished_run
    )
    assert process.returncode == 0, process.stderr
    assert set(excluded.split()).isdisjoint(process.stdout.split())


def test_help_names_the_program_as_it_was_started(monkeypatch):
    assert run_python("-m", "earmark_cli", "--help").stdout.startswith("Usage: earmark ")
    monkeypatch.setenv("EARMARK_RUN_SH", "run.sh")
    assert run_cli("dev", "--help").out.startswith("Usage: ./run.sh dev ")


def test_version_matches_the_package_metadata():
    assert run_cli("--version").out == f"earmark {metadata.version('earmark')}\n"
