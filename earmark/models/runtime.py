"""The device, precision, random state and threads with which a network runs."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice

import numpy as np
import torch

from earmark.utils.errors import EarmarkError
from earmark.utils.logging import logger


def choose_device(name: str) -> torch.device:
    """Return the device that `--device` names, after checking that it exists and works."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if torch.backends.mps.is_available():
            logger.warning("Apple's GPU is not supported, so the CPU is used.")
    available_names = ["auto", "cpu"]
    if name != "cpu" and (gpu_count := torch.cuda.device_count()):
        available_names += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if name not in available_names:
        raise EarmarkError(f"Device '{name}' is not available. Use one of: {', '.join(available_names)}.")
    if name != "cpu":
        _check_gpu(name)
    return torch.device(name)


def _check_gpu(name: str) -> None:
    """Raise if the GPU cannot run a kernel. torch also lists GPUs that are too old or too new for its build."""
    try:
        torch.ones(1, device=name).add(1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise EarmarkError(
            f"torch {torch.__version__} cannot compute on this GPU ({cause})."
            " Install a build for it from pytorch.org, or use --device cpu."
        ) from None


def choose_half_precision(device: torch.device, allow_cpu: bool) -> torch.dtype | None:
    """Return the dtype for convolutions and matrix products, or None if none is faster than float32 on `device`."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if allow_cpu and torch.cpu._is_avx512_bf16_supported() else None


@contextmanager
def use_float32_inference() -> Iterator[None]:
    """Enter inference mode with TF32 convolutions disabled, so that a clip has the same scores on every device."""
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def seed_step(seed: int, step: int) -> None:
    """Seed every generator for `step`, so a resumed run matches an uninterrupted one. Step 0 initialises the model."""
    step_seed = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
    random.seed(step_seed)
    np.random.seed(step_seed)
    torch.default_generator.manual_seed(step_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(step_seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global random states of Python, NumPy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def open_thread_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose workers divide torch's threads, as small layers run faster on one core each than on all."""
    thread_count = torch.get_num_threads()
    threads_per_worker = max(1, thread_count // worker_count)
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(threads_per_worker,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def map_prefetched[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Iterator[R]:
    """Yield `function(item)` in order, computing a few items concurrently. A single item gets all torch's threads."""
    remaining_items = iter(items)
    first_items = list(islice(remaining_items, 2 if worker_count > 1 else 0))
    if len(first_items) < 2:
        yield from map(function, chain(first_items, remaining_items))
        return
    with open_thread_pool(worker_count) as pool:
        pending: deque[Future[R]] = deque()
        for item in chain(first_items, remaining_items):
            pending.append(pool.submit(function, item))
            if len(pending) > worker_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
