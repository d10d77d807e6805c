import ast
import re
import shutil
import sys
import zipfile
from importlib import metadata

import pytest
from support import ROOT, TEAM, TINY_TASK5, run_python

SOURCE_SUFFIXES = (".py", ".yaml", ".html", ".css", ".js", ".typed")
SUBPACKAGE_DIRECTORIES = ["evaluation", "task5", "esc", "submission", "benchmarks"]  # installed inside earmark/


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ["earmark", *SUBPACKAGE_DIRECTORIES]:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["earmark_cli.py", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, source)
    process = run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    assert process.returncode == 0, process.stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_wheel_contains_all_source_files_under_one_package(wheel):
    expected = {"earmark_cli.py"}
    for directory in ["earmark", *SUBPACKAGE_DIRECTORIES]:
        files = (path for path in (ROOT / directory).rglob("*") if path.suffix in SOURCE_SUFFIXES)
        prefix = "earmark/" if directory in SUBPACKAGE_DIRECTORIES else ""
        expected |= {prefix + path.relative_to(ROOT).as_posix() for path in files}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_wheel_declares_every_imported_dependency(wheel):
    def normalize_name(name):
        return name.lower().replace("_", "-")

    imported = set()
    for name in wheel.namelist():
        for node in ast.walk(ast.parse(wheel.read(name) if name.endswith(".py") else "")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {module.partition(".")[0] for module in modules}
    distributions = metadata.packages_distributions()
    required = {normalize_name(distributions[name][0]) for name in imported - sys.stdlib_module_names - {"earmark"}}
    (wheel_metadata,) = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("/METADATA"))
    assert required <= set(map(normalize_name, re.findall(r"Requires-Dist: ([\w-]+)", wheel_metadata)))


def test_user_modules_do_not_shadow_the_wheels_subpackages(wheel, sonyc, tmp_path):
    wheel.extractall(tmp_path / "site")
    for name in [*SUBPACKAGE_DIRECTORIES, "own", "data", "models", "training"]:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported a user file')")
    (tmp_path / "team.yaml").write_text(TEAM)
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    import_process = run_python("-c", "import earmark.task5 as task5; print(task5.__file__)", env=environment)
    assert import_process.stdout.startswith(str(tmp_path / "site"))
    for command in (["dev", "--data", sonyc, *TINY_TASK5], ["eval", "--device", "cpu"], ["package"]):
        process = run_python("-m", "earmark_cli", *command, env=environment)
        assert process.returncode == 0, process.stderr
    assert process.stdout == "A_X_task5.zip\n"
