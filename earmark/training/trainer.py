"""One training step, on any device and over any number of processes: its loss, its CUDA graph and its checkpoint."""

import gc
import inspect
import json
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from earmark.models.kernels import can_fuse, enable_fusion
from earmark.models.network import Loss, Network
from earmark.models.runtime import choose_half_precision
from earmark.runs.recipe import Recipe
from earmark.runs.user_code import UserCode
from earmark.training.augment import augment_batch
from earmark.training.distributed import DistributedContext
from earmark.training.optimizers import build_optimizers
from earmark.utils.errors import EarmarkError
from earmark.utils.logging import logger
from earmark.utils.tensors import load_tensors, load_weights, save_tensors, strip_key_prefix

StepFunction = Callable[[Tensor, Tensor], Tensor]  # from features and targets to the loss


def _build_user_loss(code: UserCode, recipe: Recipe, device: torch.device) -> Loss:
    name = code.origin.name
    function: Callable[..., object]
    if inspect.isclass(code.definition):
        function = code.definition(**code.bind_arguments(recipe.loss, ()))  # type: ignore[assignment]
    else:
        function = partial(code.definition, **code.bind_arguments(recipe.loss, ("logits", "targets")))
    if isinstance(function, nn.Module) and any(weight.requires_grad for weight in function.to(device).parameters()):
        raise EarmarkError(f"The loss {name} has parameters, which would not be trained. Move them to the network.")

    def compute_checked_loss(logits: Tensor, targets: Tensor) -> Tensor:
        loss = function(logits, targets)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise EarmarkError(f"The loss {name} must return its mean, as a scalar tensor that has a gradient.")
        return loss.reshape(())

    return compute_checked_loss


class CudaGraphStep:
    """A step function that is captured in a CUDA graph after its warm-up calls, and then replayed on each batch."""

    WARM_UP_CALL_COUNT = 3  # to compile, choose kernels and find a micro-batch size that fits in memory

    def __init__(self, function: StepFunction, device: torch.device) -> None:
        self.function, self.call_count, self.stream = function, 0, torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def _has_enough_memory(self) -> bool:
        """Return whether a graph would fit. It retains all its memory, and cannot retry with smaller micro-batches."""
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info()[0] * torch.cuda.get_per_process_memory_fraction()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < free_bytes / 2

    def __call__(self, features: Tensor, targets: Tensor) -> Tensor:
        self.call_count += 1
        if self.call_count == 1:
            gc.collect()  # frees the previous fold's graph
        if self.call_count == self.WARM_UP_CALL_COUNT:
            torch.cuda.reset_peak_memory_stats()
        if self.call_count == self.WARM_UP_CALL_COUNT + 1 and self._has_enough_memory():
            self.graph, self.inputs = torch.cuda.CUDAGraph(), (features.clone(), targets.clone())
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.loss = self.function(*self.inputs)
        if self.graph:
            self.inputs[0].copy_(features)
            self.inputs[1].copy_(targets)
            self.graph.replay()
            return self.loss.clone()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.function(features, targets)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss


def _compile_network(network: Network, context: DistributedContext) -> Callable[[Tensor], Tensor]:
    """Return the network's forward pass, compiled whole for a GPU, and kernel by kernel for a CPU."""
    if not context.has_gpu:
        return enable_fusion()(network) if can_fuse() else network
    compiled_network = torch.compile(network, dynamic=False)

    def forward(features: Tensor) -> Tensor:
        # Without a C compiler, torch logs a warning and runs the network uncompiled.
        with torch._dynamo.config.patch(suppress_errors=True), warnings.catch_warnings():
            # Inductor warns about its own choice of kernel for the softmax over TFNet's three branch weights.
            warnings.filterwarnings("ignore", r"\s*Online softmax")
            logits: Tensor = compiled_network(features)
        return logits

    return forward


class Trainer:
    """A network and its optimisers. Every process holds the whole batch, and computes the gradient of its shard."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        multilabel: bool,
        context: DistributedContext,
        should_compile: bool,
        user_loss: UserCode | None = None,
    ) -> None:
        self.network, self.recipe, self.multilabel, self.context = network.train(), recipe, multilabel, context
        self.precision = choose_half_precision(context.device, recipe.cpu_bfloat16)
        if context.has_gpu and recipe.gpu_float32:
            self.precision = None
        criterion = _build_user_loss(user_loss, recipe, context.device) if user_loss else None
        self.loss_function = network.build_loss(multilabel, recipe.label_smoothing, criterion)
        self.optimizers = build_optimizers(network, recipe, self.precision)
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=self.precision == torch.float16)
        fastest_size = None if context.has_gpu else network.cpu_micro_batch_size
        self.micro_batch_size = recipe.micro_batch or fastest_size or recipe.batch
        self.forward = _compile_network(network, context) if should_compile else network
        self.step_index = torch.zeros((), device=context.device)  # a tensor, so that a CUDA graph reads each new value
        self.backward: StepFunction = self._backward
        if context.has_gpu and not (recipe.backbone_names or recipe.code):  # external code may branch on the host
            self.backward = CudaGraphStep(self._backward, context.device)

    def step(self, features: Tensor, targets: Tensor, learning_rate: float, step_index: int = 0) -> Tensor:
        """Update the weights on one batch, and return its mean loss."""
        self.step_index.fill_(step_index)
        loss = self.backward(features, targets)
        gradients = [weight.grad for weight in self.network.parameters() if weight.grad is not None]
        self.context.all_reduce_sum([loss, *gradients])
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_scale", 1)
            self.scaler.step(optimizer)
        self.scaler.update()
        return loss

    def _backward(self, features: Tensor, targets: Tensor) -> Tensor:
        """Augment the batch, compute its gradients and return its loss. Halve the micro-batch if memory runs out."""
        features, targets = augment_batch(features, targets, self.recipe.augment, self.multilabel, self.step_index)
        while True:
            try:
                return self._accumulate_gradients(features, targets)
            except torch.OutOfMemoryError:
                if self.micro_batch_size == 1:
                    raise EarmarkError("One clip does not fit in GPU memory. Free some, or use --device cpu.") from None
                self.micro_batch_size = (self.micro_batch_size + 1) // 2
                logger.warning(f"Out of GPU memory: accumulating gradients with micro_batch={self.micro_batch_size}.")

    def _accumulate_gradients(self, features: Tensor, targets: Tensor) -> Tensor:
        self.network.zero_grad()
        total_loss = features.new_zeros(())
        shard = self.context.get_shard(len(features))
        for start in shard[:: self.micro_batch_size]:
            rows = slice(start, min(start + self.micro_batch_size, shard.stop))
            with self.context.autocast(self.precision):
                logits = self.forward(features[rows])
            loss = self.loss_function(logits.float(), targets[rows]) * (len(logits) / len(features))
            self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            total_loss += loss.detach()
        return total_loss

    def save(self, path: Path, losses: Tensor, **metadata: str) -> None:
        tensors = {"losses": losses} | {f"network.{name}": value for name, value in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{optimizer_index}.{index}.{name}": value for name, value in state.items()}
        save_tensors(path, tensors, metadata | {"scaler": json.dumps(self.scaler.state_dict())})

    def restore(self, path: Path) -> tuple[Tensor, dict[str, str]]:
        """Load the checkpoint at `path`, and return the `losses` and `metadata` that were passed to `save`."""
        tensors, metadata = load_tensors(path)
        if scaler_state := json.loads(metadata.get("scaler", "{}")):  # empty unless the precision is float16
            self.scaler.load_state_dict(scaler_state)
        load_weights(self.network, strip_key_prefix("network.", tensors), path)
        for optimizer_index, optimizer in enumerate(self.optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            # Fused optimisers pair elements by memory offset, so each state needs the strides of its weight.
            states: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for index, weight in enumerate(weights):
                for name, value in strip_key_prefix(f"optimizer{optimizer_index}.{index}.", tensors).items():
                    states[index][name] = value if name == "step" else torch.empty_like(weight).copy_(value)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return tensors["losses"], metadata
