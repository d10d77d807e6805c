"""Process-wide settings that cannot be undone, so only the command line and the benchmarks apply them."""

import atexit
import ctypes
import gc
import platform
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def configure_process() -> None:
    """Tune the allocator and the garbage collector for torch and pandas."""
    # glibc returns large freed blocks to the system, so each step would page-fault its tensors in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
    # The imports create many long-lived objects, which the collector would traverse repeatedly, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    if "triton" not in sys.modules:  # it would report the frozen objects as leaks
        gc.freeze()
