"""ONNX export, which needs the `export` extra."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from earmark.inference.tagger import Tagger
from earmark.runs.user_code import CodeReference, load_user_code
from earmark.utils.logging import logger


def export_onnx(
    run: str | PathLike[str], out: str | PathLike[str], network: CodeReference | Iterable[CodeReference] | None = None
) -> Path:
    """Write a run, or "audioset", as one ONNX file whose scores are verified against it, and return the path."""
    tagger, path = Tagger(run, "cpu", load_user_code(network)), Path(out).expanduser()
    from earmark.inference.export import write_onnx

    max_difference = write_onnx(tagger, path)
    logger.info(f"Checked: the exported model's scores are within {max_difference:.0e} of `tag`'s.")
    return path
