"""Tests of run.sh, with a Python stub that logs its calls instead of installing."""

import os
import shutil
import subprocess

import pytest
from support import ROOT, run_python

PYTHON_STUB = """#!/usr/bin/env bash
case "$*" in
  --version) echo "Python ${VERSION:-3.15.0}" ;;
  -c*) [[ -z ${VERSION:-} && ! -e $0.old ]] ;;
  "-m venv"*) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; echo venv >>"$LOG" ;;
  "-m pip install"*) echo "install ${6##*/}" >>"$LOG"; [[ -z ${KILL:-} ]] || kill -9 $$ ;;
  -P*) echo "$PWD: ${*:4}" >>"$LOG" ;;
esac
"""


@pytest.fixture
def run_sh(tmp_path):
    checkout, log = tmp_path / "my clöne", tmp_path / "log"
    checkout.mkdir()
    for name in ("run.sh", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    (tmp_path / "python").write_text(PYTHON_STUB)
    (tmp_path / "python").chmod(0o755)

    def run_script(*arguments, **variables):
        log.write_text("")
        env = os.environ | {"PYTHON": str(tmp_path / "python"), "LOG": str(log)} | variables
        process = subprocess.run([checkout / "run.sh", *arguments], env=env, capture_output=True, text=True)
        return log.read_text().splitlines() if process.returncode == 0 else process.stderr

    return run_script


def test_install_runs_once_and_again_when_the_requirements_change(run_sh, tmp_path):
    command_line = f"{tmp_path}: dev --data x"
    assert run_sh("dev", "--data", "x") == ["venv", "install my clöne", command_line]
    assert run_sh("dev", "--data", "x") == [command_line]
    (tmp_path / "my clöne/requirements.txt").write_text("numpy\n")
    assert run_sh("dev", "--data", "x") == ["install my clöne", command_line]


def test_killed_install_recreates_the_environment(run_sh):
    assert "did not finish" in run_sh("dev", KILL="1")
    assert run_sh("dev")[:2] == ["venv", "install my clöne"]


def test_environment_with_an_unsupported_python_is_recreated(run_sh, tmp_path):
    run_sh("dev")
    (tmp_path / "my clöne/.venv/bin/python.old").touch()
    (tmp_path / "my clöne/requirements.txt").write_text("numpy\n")
    assert run_sh("dev")[:2] == ["venv", "install my clöne"]


def test_unsupported_python_error_names_the_version(run_sh):
    assert "is Python 3.9.2" in run_sh("dev", VERSION="3.9.2")


def test_pretrained_backbone_installs_its_missing_extra(run_sh, sonyc, tmp_path):
    run_sh("--help")
    without_timm = "import sys, earmark_cli; sys.modules['timm'] = None; earmark_cli.main()"
    command = ["-c", without_timm, "dev", "--data", sonyc, "--recipe", "transfer"]
    run_python(*command, env={"EARMARK_RUN_SH": str(tmp_path / "my clöne/run.sh"), "LOG": str(tmp_path / "log")})
    assert (tmp_path / "log").read_text().splitlines()[-2:] == [
        "install my clöne[transfer]",
        f"{tmp_path}: dev --data {sonyc} --recipe transfer",
    ]
