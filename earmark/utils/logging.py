"""The `earmark` logger and progress bars, which write to standard error. Only `cli` prints results."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def is_main_process() -> bool:
    """Return whether this process has rank 0, and so logs and writes the run under torchrun or accelerate launch."""
    return os.environ.get("RANK", "0") == "0"


class ConsoleHandler(logging.Handler):
    """Writes to the current standard error. With `is_fallback`, it does so only if no other handler gets the record."""

    is_fallback = True

    def emit(self, record: logging.LogRecord) -> None:
        has_other_handler = len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers)
        if not (self.is_fallback and has_other_handler):
            prefix = f"{record.levelname.title()}: " if record.levelno > logging.INFO else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


logger, console_handler = logging.getLogger("earmark"), ConsoleHandler()
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(console_handler)
logger.addFilter(lambda _: is_main_process())


@contextmanager
def silence_loggers(*names: str) -> Iterator[None]:
    """Temporarily drop the records of other libraries' loggers, and of the children that inherit their levels."""
    levels = {library_logger: library_logger.level for library_logger in map(logging.getLogger, names)}
    for library_logger in levels:
        library_logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for library_logger, level in levels.items():
            library_logger.setLevel(level)


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def create_progress_bar(label: str, total: int | None, unit: str, **options: Any) -> tqdm[Any]:
    """Return a progress bar, which is hidden unless the logger's level is INFO or lower."""
    from tqdm import tqdm

    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.2 if is_interactive else 15  # a log file keeps every refresh
    is_hidden = not (is_main_process() and logger.isEnabledFor(logging.INFO))
    return tqdm(desc=label, total=total, unit=unit, mininterval=interval, delay=0.5, disable=is_hidden, **options)
