"""Fused kernels for CPU training, in which each pass over the feature maps is compiled into one loop.

Only the passes are compiled. Given a whole network, the compiler keeps float32 copies of the feature maps in other
memory layouts, and is barely faster than eager execution.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps

import torch
from torch import Tensor

from earmark.utils.logging import logger, silence_loggers

_is_fusion_enabled = ContextVar("fusing", default=False)


def is_fusing() -> bool:
    """Return whether the caller is within `enable_fusion`, and is not itself being compiled."""
    return not torch.compiler.is_compiling() and _is_fusion_enabled.get()


def fuse_kernel[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that it is compiled, once for all shapes, when it is called within `enable_fusion`."""
    get_compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def call_kernel(*arguments: P.args, **options: P.kwargs) -> T:
        return (get_compiled() if is_fusing() else function)(*arguments, **options)

    return call_kernel


@contextmanager
def enable_fusion() -> Iterator[None]:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    token = _is_fusion_enabled.set(True)
    try:
        # With a budget of 0, the backward pass recomputes activations, which is faster than reading saved ones.
        with dynamo.patch(specialize_float=True, recompile_limit=64), functorch.patch(activation_memory_budget=0.0):
            yield
    finally:
        _is_fusion_enabled.reset(token)


@fuse_kernel
def _compute_double(values: Tensor) -> Tensor:
    return 2 * values


@cache
def can_fuse() -> bool:
    """Return whether torch can compile a trivial kernel for the CPU, and log a warning if it cannot."""
    logger.info("Compiling for this processor, which takes up to a minute the first time.")
    try:
        with silence_loggers("torch.utils.cpp_extension"), enable_fusion():  # its import warns that there is no CUDA
            _compute_double(torch.ones(4))
    except RuntimeError:
        logger.warning(
            "torch cannot compile here. With a C++ compiler and Python's headers, training is up to twice as fast."
        )
        return False
    return True
