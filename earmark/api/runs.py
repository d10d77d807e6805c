"""The API functions that operate on finished runs. They import neither torch nor user-defined code."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path

import pandas as pd

from earmark.api.results import Result, Tables, convert_table_to_frame
from earmark.data import VALIDATE, normalize_split
from earmark.evaluation.comparison import compare_systems
from earmark.evaluation.systems import SystemSource, assign_names, load_system, load_systems
from earmark.runs.ensemble import create_ensemble
from earmark.runs.listing import build_run_table, find_run_directories
from earmark.runs.run import Run
from earmark.utils.errors import EarmarkError
from earmark.utils.files import sanitize_filename
from earmark.utils.logging import is_main_process, logger

PathArgument = str | PathLike[str]
Runs = PathArgument | Iterable[PathArgument]  # a run, a sweep or a list of runs
Systems = PathArgument | pd.DataFrame | Iterable[PathArgument | pd.DataFrame]


def _expand_optional_path(path: PathArgument | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _flatten_sources(systems: Iterable[Systems]) -> Iterator[SystemSource]:
    """Yield each data frame and path in nested iterables, with `~` expanded."""
    for system in systems:
        if isinstance(system, pd.DataFrame):
            yield system
        elif isinstance(system, str | PathLike):
            yield Path(system).expanduser()
        else:
            yield from _flatten_sources(system)


def _list_directories(runs: Iterable[Runs]) -> list[Path]:
    return [Path(directory) for directory in _flatten_sources(runs)]  # type: ignore[arg-type]


def _select_comparable_sources(sources: list[SystemSource]) -> list[SystemSource]:
    """Return `sources` with each directory of runs replaced by its runs.

    Unfinished runs, unscored runs and a sweep's tables are skipped, unless nothing else remains.
    """
    candidates: list[SystemSource] = []
    for source in sources:
        run_directories = sorted(find_run_directories(source)) if isinstance(source, Path) else []
        candidates += run_directories or [source]
    comparable = []
    for source in candidates:
        if isinstance(source, Path) and (source / "run.yaml").exists() and not (source / "scores.json").exists():
            logger.warning(f"Skipping {source}: the run is unfinished.")
        elif isinstance(source, Path) and (source / "run.yaml").exists() and not Run.open(source).is_scored:
            logger.warning(f"Skipping {source}: the run has no held-out scores.")
        elif not (isinstance(source, Path) and source.name in ("sweep.csv", "sweep.md")):
            comparable.append(source)
    return comparable or candidates


def finalize_result(run_directory: Path, split: str = VALIDATE) -> Result:
    """Mark a run as the latest, write its report, and return its result. Only the main process writes."""
    from earmark.evaluation.report import finalize_run

    return Result(run_directory.absolute(), finalize_run(run_directory, split) if is_main_process() else None)


def open_run(run: PathArgument) -> Result:
    """Return the result of a finished run. No code in its directory is executed."""
    run_directory = Path(run).expanduser()
    Run.open(run_directory).read_scores()
    return Result(run_directory.absolute())


def list_runs(*directories: PathArgument) -> pd.DataFrame:
    """Return the table that the `runs` command prints, for the runs in `directories` or by default in runs/."""
    return convert_table_to_frame(build_run_table(_list_directories(directories)))


def ensemble(*runs: Runs, out: PathArgument) -> Result:
    """Create a run in the directory `out` that averages the predictions of `runs`, and return its result."""
    return finalize_result(create_ensemble(_list_directories(runs), Path(out).expanduser()).directory)


def compare(
    *systems: Systems | Mapping[str, PathArgument | pd.DataFrame],
    data: PathArgument | None = None,
    split: str = VALIDATE,
    figures: PathArgument | None = None,
) -> Tables:
    """Return tables that compare `systems`, or by default the latest run, with each other and published results.

    A system is a run, a sweep, or Task 5 predictions as a file or data frame. A dict gives systems their names.
    `figures` is an output directory for each run's figures as PDF, with their data as CSV.
    """
    from earmark.evaluation.report import write_figures

    unnamed_sources = list(_flatten_sources(system for system in systems if not isinstance(system, Mapping)))
    sources = assign_names(_select_comparable_sources(unnamed_sources))
    generated_names = set(sources)
    for named_sources in (system for system in systems if isinstance(system, Mapping)):
        if duplicate_names := sources.keys() & named_sources.keys():
            raise EarmarkError(f"Two systems are named {duplicate_names.pop()}. Rename one.")
        sources |= zip(named_sources, _flatten_sources(named_sources.values()), strict=True)
    loaded_systems = load_systems(sources, normalize_split(split), _expand_optional_path(data))
    loaded_systems = [system._replace(is_user_named=system.name not in generated_names) for system in loaded_systems]
    tables = Tables(compare_systems(loaded_systems))
    if figure_directory := _expand_optional_path(figures):
        if not (runs := {system.name: system.runs[0] for system in loaded_systems if system.runs}):
            raise EarmarkError("Figures need a run, but only predictions were given. Name a run.")
        for name, run in runs.items():
            paths = write_figures(run, load_system(run, VALIDATE), figure_directory / sanitize_filename(name))
            logger.info(f"Wrote {len(paths)} figures, each with its CSV, in {paths[0].parent}")
    return tables


def package(
    *runs: Runs,
    team: PathArgument | None = None,
    report: PathArgument | None = None,
    template: PathArgument | None = None,
    out: PathArgument | None = None,
) -> Path:
    """Build and check the challenge zip of up to four evaluated runs, by default the latest, and return its path."""
    from earmark.submission.package import build_package

    run_directories = _list_directories(runs)
    team_path, report_path, template_path, output_path = map(_expand_optional_path, (team, report, template, out))
    return build_package(run_directories, team_path, report_path, template_path, output_path)
