"""Exceptions for errors that the user can correct, and helpers for their messages."""

from collections import Counter
from collections.abc import Iterable

USER_MODULE_PREFIX = "earmark_own_"  # of the name of each module that is loaded from a user's file


class EarmarkError(ValueError):
    """An error that is shown without a traceback. Its message names the file, the cause and the remedy."""


class DownloadError(EarmarkError):
    """A download failed with a connection or HTTP error."""


class DivergenceError(EarmarkError):
    """The training loss is not finite."""


class MissingExtraError(EarmarkError):
    """An optional dependency, which the package extra `extra` provides, is not installed."""

    def __init__(self, extra: str, message: str) -> None:
        super().__init__(message)
        self.extra = extra


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` names, separated by commas, and a count of the rest."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def format_bullets(lines: Iterable[object]) -> str:
    return "".join(f"\n  - {line}" for line in lines)
