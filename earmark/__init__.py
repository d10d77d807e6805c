"""Earmark: train, score and use sound taggers. docs/experiments.md is the manual of this API."""

from collections.abc import Iterable
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

from earmark.utils.errors import EarmarkError

if TYPE_CHECKING:
    from earmark.api.export import export_onnx
    from earmark.api.labels import read_labels
    from earmark.api.results import Result, Sweep, Tables
    from earmark.api.runs import compare, ensemble, list_runs, open_run, package
    from earmark.api.training import cross_validate, dev, evaluate, train
    from earmark.inference.tagger import Tagger
    from earmark.runs.user_code import CodeReference
    from earmark.task5.scoring import score

__all__ = [
    "EarmarkError", "Result", "Sweep", "Tables", "Tagger", "compare", "cross_validate", "dev", "ensemble", "evaluate",
    "export_onnx", "list_runs", "load", "open_run", "package", "read_labels", "score", "train",
]  # fmt: skip
__version__ = "0.2.0"
_EXPORTS_BY_MODULE = {
    "api.export": ("export_onnx",),
    "api.labels": ("read_labels",),
    "api.results": ("Result", "Sweep", "Tables"),
    "api.runs": ("compare", "ensemble", "list_runs", "open_run", "package"),
    "api.training": ("cross_validate", "dev", "evaluate", "train"),
    "task5.scoring": ("score",),
    "inference.tagger": ("Tagger",),
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute name

    def __getattr__(name: str) -> object:
        """Import a public name on first use, because importing torch and pandas takes seconds."""
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"earmark.{module}"), name)
        raise AttributeError(f"module 'earmark' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def load(
    run: str | PathLike[str], device: str = "auto", network: CodeReference | Iterable[CodeReference] | None = None
) -> Tagger:
    """Return a tagger for a run directory. Nothing is downloaded, and no code in the directory is executed.

    A run that was trained with a user-defined network needs it again as `network`. The run "audioset" predicts the 527
    AudioSet tags, and downloads its weights on first use.
    """
    from earmark.inference.tagger import Tagger
    from earmark.runs.user_code import load_user_code

    return Tagger(run, device, load_user_code(network))
