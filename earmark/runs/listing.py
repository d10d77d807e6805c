"""The table of the `runs` command: one row per run, read from only its run.yaml and scores.json."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path

from earmark.data import TEST
from earmark.runs.overrides import find_varying_keys, format_settings
from earmark.runs.recipe import CodeOrigin, Recipe, Role
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import Run, list_latest_directories
from earmark.runs.task import find_task, find_task_modules
from earmark.utils.errors import EarmarkError
from earmark.utils.files import get_home_directory, is_locked
from earmark.utils.logging import format_duration, logger
from earmark.utils.result_tables import ResultTable, Row, Score

RUN_TABLE_COLUMNS = ("Run", "Data", "Recipe", "Changes", "Seed", "State", "Date", "Time", "Score", "Of")


def find_run_directories(root: Path) -> Iterator[Path]:
    """Yield the run directories under `root`, without the members and partners that are stored inside a run."""
    for directory, subdirectories, filenames in root.walk():
        if "run.yaml" in filenames:
            subdirectories.clear()
            yield directory
        else:
            subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]


@cache
def _load_cached_recipe(loader: RecipeLoader, name: str, code: tuple[tuple[Role, CodeOrigin], ...]) -> Recipe:
    return loader.load(name, code=dict(code))


def _load_builtin_recipes(run: Run) -> list[Recipe]:
    """Return the built-in recipes with the run's recipe name. A task that borrows recipes may have used any task's."""
    data, recipe, task = run.manifest.data, run.recipe, find_task(run.manifest.track)
    tasks = map(find_task, find_task_modules()) if task.borrowed_recipes else [task]
    loaders = [task.create_recipe_loader(data, recipe.features.seconds) for task in tasks]
    code = tuple(recipe.code.items())
    return [_load_cached_recipe(loader, recipe.name, code) for loader in loaders if recipe.name in loader.names]


def _find_varying_keys_by_run(runs: Sequence[Run]) -> dict[Path, list[str]]:
    """Return, by run directory, the recipe keys that vary among the runs with the same data and recipe title."""
    groups: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        if run.manifest.recipe:
            groups[run.manifest.data.partial_fingerprint, run.recipe.title].append(run)
    keys: dict[Path, list[str]] = {}
    for group in groups.values():
        keys |= dict.fromkeys((run.directory for run in group), find_varying_keys([run.recipe for run in group]))
    return keys


def _format_changes(run: Run, group_keys: list[str]) -> str:
    """Return the settings in which the run differs from the closest built-in recipe of the same name.

    `group_keys` are the keys that vary among the runs with the same data and recipe title. They are the fallback for a
    user's recipe file, which is not available here.
    """
    recipe = run.recipe
    candidates = [find_varying_keys([builtin, recipe]) for builtin in _load_builtin_recipes(run)]
    keys = min(candidates, key=len, default=group_keys)
    extra_keys = [key for key in group_keys if key in ("features.seconds", *recipe.code) and key not in keys]
    return ", ".join(format_settings(recipe, keys + extra_keys))


def _describe_state(run: Run) -> str:
    if is_locked(run.directory):
        return "running"
    if not (run.directory / "scores.json").is_file() or any(run.directory.rglob("*.checkpoint")):
        return "stopped"
    return find_task(run.manifest.track).describe_state(run)


def _build_row(run: Run, group_keys: list[str]) -> Row:
    manifest = run.manifest
    stages = [stage for member in run.list_members() for stage in member.manifest.stages.values()]
    seconds = [stage.seconds for stage in stages if stage.seconds is not None]
    row: Row = {
        "Data": manifest.data.name,
        "Recipe": manifest.recipe.title if manifest.recipe else f"ensemble of {len(manifest.members)}",
        "Changes": _format_changes(run, group_keys) if manifest.recipe else "",
        "Seed": Score(manifest.seed, digits=0) if manifest.recipe else "",
        "State": _describe_state(run),
        "Date": f"{datetime.fromtimestamp((run.directory / 'run.yaml').stat().st_mtime):%Y-%m-%d %H:%M}",
        "Time": format_duration(sum(seconds)) if seconds else "",
    }
    if (run.directory / "scores.json").is_file() and run.is_scored:
        scores = {key: value for key, value in run.read_scores().items() if key != TEST}
        name, score = next(iter(find_task(manifest.track).headlines(scores).items()))
        row |= {"Score": Score(score), "Of": name}
    return row


@contextmanager
def _log_errors_as_warnings() -> Iterator[None]:
    try:
        yield
    except EarmarkError as error:
        logger.warning(error)


def build_run_table(roots: Sequence[Path]) -> ResultTable:
    """Return a table of the runs under `roots`, oldest first. The default is runs/ and each track's latest run."""
    if missing := [root for root in roots if not root.is_dir()]:
        raise EarmarkError(f"{missing[0]} is not a directory. Name one that holds runs.")
    roots = roots or [get_home_directory("runs"), *list_latest_directories()]
    paths = [directory for root in roots for directory in find_run_directories(root)]
    unique_paths = {path.resolve(): path for path in paths[::-1]}.values()
    directories = sorted(unique_paths, key=lambda path: (path / "run.yaml").stat().st_mtime)
    empty_row: Row = dict.fromkeys(RUN_TABLE_COLUMNS, "")
    rows: dict[Path, Row] = {path: {**empty_row, "Run": str(path), "State": "damaged"} for path in directories}
    runs = []
    for directory in directories:
        with _log_errors_as_warnings():
            runs.append(Run.open(directory))
    varying_keys = _find_varying_keys_by_run(runs)
    for run in runs:
        with _log_errors_as_warnings():
            rows[run.directory] |= _build_row(run, varying_keys.get(run.directory, []))
    return ResultTable("Runs", list(rows.values()), ["Time is training time. Scores are on validate or the folds."])
