"""The compute device of a process, and the collective operations of multi-process training."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from earmark.models.runtime import choose_device
from earmark.utils.errors import EarmarkError


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, device: str = "auto") -> DistributedContext:
        """Select the device, and join the process group if torchrun or accelerate launch started several processes."""
        is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if is_distributed and device != "cpu" and torch.cuda.is_available():
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch_device = choose_device(device)
        if torch_device.type == "cuda":
            torch_device = torch.device("cuda", torch_device.index or 0)
            torch.cuda.set_device(torch_device)
        if not is_distributed:
            return cls(torch_device)
        if not distributed.is_initialized():
            backend = "nccl" if torch_device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=timedelta(hours=2))
            atexit.register(distributed.destroy_process_group)
        return cls(torch_device, distributed.get_rank(), distributed.get_world_size())

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    def __str__(self) -> str:
        name = f"{self.device} ({torch.cuda.get_device_name(self.device)})" if self.has_gpu else "cpu"
        return name if self.world_size == 1 else f"{name}, {self.world_size} processes"

    def autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def get_shard(self, count: int) -> range:
        """Return this process's indexes among `count` items. Shards are in rank order, and differ in size by 0 or 1."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's `value` in rank order, blocking until all have called this."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the processes, in one collective call."""
        if self.world_size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def run_on_rank_zero[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` on rank 0, and return its result or raise its `EarmarkError` on every rank.

        The call has a barrier on each side, so all ranks see the same files before and after it.
        """
        self.all_gather(None)
        result: Any = None
        try:
            result = function(*arguments) if self.rank == 0 else None
        except EarmarkError as error:
            result = error
        result = self.all_gather(result)[0]
        if isinstance(result, EarmarkError):
            raise result
        return result  # type: ignore[no-any-return]
