"""Console output: results go to standard output, and an error goes to standard error as one message."""

import io
import os
import sys
from collections.abc import Callable
from traceback import walk_tb

from earmark.utils.errors import USER_MODULE_PREFIX, EarmarkError, MissingExtraError
from earmark.utils.logging import is_main_process


def print_result(result: str) -> None:
    if is_main_process():
        print(result, flush=True)


def get_program_name() -> str:
    return "./run.sh" if "EARMARK_RUN_SH" in os.environ else "earmark"


def _drop_unwritable_output() -> None:
    """Discard standard output if flushing it fails. Python would otherwise retry at exit and print that error too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_without_traceback(command: Callable[[], object]) -> None:
    """Run `command`, and exit with a one-message error if it raises `EarmarkError` or `OSError`.

    Under run.sh, a missing extra restarts that script instead, which installs it.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover a file or tag name
    try:
        command()
    except EarmarkError as error:
        if isinstance(error, MissingExtraError) and (script := os.environ.pop("EARMARK_RUN_SH", None)):
            os.execve(script, [script, *sys.argv[1:]], os.environ | {"EARMARK_INSTALL_EXTRA": error.extra})
        sys.exit(f"Error: {error}")
    except OSError as error:
        module_names = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(name.startswith(USER_MODULE_PREFIX) for name in module_names):
            raise  # the user needs the traceback to debug user-defined code
        _drop_unwritable_output()
        path_prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {path_prefix}{error.strerror or error}. Fix that and run the same command again.")
