"""The options that `dev`, `cross_validate`, `train` and `ablate` share, and their validated form."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch

from earmark.api.runs import PathArgument
from earmark.models.runtime import preserve_random_state
from earmark.runs.overrides import Grid, Override, Settings, SweepSettings, parse_grid, parse_overrides
from earmark.runs.user_code import CodeReference, UserCode, load_user_code
from earmark.training.distributed import DistributedContext
from earmark.utils.errors import EarmarkError

MAX_SEED_COUNT = 100
_TRAINING_LOCK = threading.RLock()


class Options(TypedDict, total=False):
    out: PathArgument | None
    seed: int
    device: str
    settings: Settings | None
    network: CodeReference | None
    loss: CodeReference | None
    curve: bool


class SweepOptions(Options, total=False):
    seeds: int | None
    sweep: SweepSettings | None


@dataclass(frozen=True)
class TrainingRequest:
    context: DistributedContext
    output_directory: Path | None
    seeds: range
    overrides: list[Override]
    code: list[UserCode]
    has_validation_curve: bool
    grid: Grid
    is_sweep: bool

    @classmethod
    def from_options(cls, options: SweepOptions) -> TrainingRequest:
        if unknown_names := options.keys() - SweepOptions.__optional_keys__:
            known_names = ", ".join(sorted(SweepOptions.__optional_keys__))
            raise TypeError(f"There is no option {', '.join(unknown_names)}. The options are {known_names}.")
        first_seed, seed_count = options.get("seed", 0), options.get("seeds")
        if first_seed < 0 or not 1 <= (1 if seed_count is None else seed_count) <= MAX_SEED_COUNT:
            raise EarmarkError(f"seed must be 0 or more, and seeds a count from 1 to {MAX_SEED_COUNT}.")
        overrides = parse_overrides(options.get("settings"))
        grid = parse_grid(options.get("sweep"), overrides)
        code = load_user_code(options.get("network"), options.get("loss"))
        if len({user_code.role for user_code in code}) < len(code):
            raise EarmarkError("A run has one network and one loss. Train each in turn, then `compare` them.")
        output_directory = options.get("out")
        return cls(
            context=DistributedContext.initialize(options.get("device", "auto")),
            output_directory=None if output_directory is None else Path(output_directory).expanduser(),
            seeds=range(first_seed, first_seed + (seed_count or 1)),
            overrides=overrides,
            code=code,
            has_validation_curve=options.get("curve", True),
            grid=grid,
            is_sweep=seed_count is not None or options.get("sweep") is not None,
        )


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the caller's random state afterwards. Training seeds the global generators, so threads are serialised."""
    with _TRAINING_LOCK, preserve_random_state(), torch.enable_grad():
        yield
