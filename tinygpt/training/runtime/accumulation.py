"""Gradient accumulation over micro-batches, in one process, under DDP and under FSDP2.

The forward and backward passes contain collectives, so a rank that runs out of memory would leave the others blocked.
It therefore frees its activations and joins the step's remaining collectives with placeholder data. Then every rank
raises an out-of-memory error, and `Trainer.train` discards the gradients and retries with smaller micro-batches.
"""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
lazy from torch.distributed.fsdp import FSDPModule

from tinygpt.data.batches import Batch
from tinygpt.errors import TinyGPTError
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.runtime.memory import is_out_of_memory

PLACEHOLDER_TOKEN_COUNT = 8

# Runs the forward and backward passes of a micro-batch with a loss weight, and returns the weighted loss.
type MicroBatchRunner = Callable[[Batch, float], Tensor]


def create_accumulator(model: PreparedModel) -> Accumulator:
    if model.distributed.is_sharded:
        return FSDPAccumulator(model)
    if model.distributed.world_size > 1:
        return DDPAccumulator(model)
    return Accumulator()


class Accumulator:
    def accumulate_gradients(self, run_micro_batch: MicroBatchRunner, batches: list[Batch]) -> list[Tensor]:
        """Run this rank's micro-batches, and return their losses."""
        return [run_micro_batch(batch, 1) for batch in batches]


class DistributedAccumulator(Accumulator, ABC):
    def __init__(self, model: PreparedModel) -> None:
        self.distributed = model.distributed
        self.loss_weight = model.distributed.world_size  # the reduction averages, and the ranks' losses must add up
        token_indices = torch.arange(min(PLACEHOLDER_TOKEN_COUNT, model.plan.context))
        ids = torch.zeros_like(token_indices)[None]
        self.placeholder = Batch(ids, ids, ids.numel(), token_indices=token_indices)  # runs with a loss weight of 0

    @override
    def accumulate_gradients(self, run_micro_batch: MicroBatchRunner, batches: list[Batch]) -> list[Tensor]:
        losses = None
        try:
            losses = self.run_micro_batches(run_micro_batch, batches)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if losses is None:  # outside the handler, whose traceback references the activations
            try:
                self.join_remaining_collectives(run_micro_batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise TinyGPTError(
                    f"Out of memory on rank {self.distributed.rank}, even with {PLACEHOLDER_TOKEN_COUNT} tokens. "
                    "Use --lora or a smaller model."
                ) from error
        [has_failed_rank] = self.distributed.all_reduce_max(losses is None)
        if losses is None or has_failed_rank:
            raise torch.OutOfMemoryError("A rank ran out of memory.")
        return losses

    @abstractmethod
    def run_micro_batches(self, run_micro_batch: MicroBatchRunner, batches: list[Batch]) -> list[Tensor]: ...

    @abstractmethod
    def join_remaining_collectives(self, run_micro_batch: MicroBatchRunner) -> None:
        """After `run_micro_batches` has failed, run the collectives that it did not reach."""


class DDPAccumulator(DistributedAccumulator):
    """The only collectives are the all-reduces in the last micro-batch's backward pass."""

    def __init__(self, model: PreparedModel) -> None:
        super().__init__(model)
        self.ddp = next(
            module for module in model.wrapped_module.modules() if isinstance(module, DistributedDataParallel)
        )
        self.ddp.forward_sync_buffers = False  # a collective in the forward pass, for buffers that are constant
        self.output_nodes: list[Node] = []  # of the last forward pass, once DDP expects its gradients
        finished_ids: set[int] = set()  # of the parameters whose gradients DDP has received since then
        self.finished_ids = finished_ids
        self.ddp.register_forward_hook(self._record_outputs)
        for parameter in self.ddp.parameters():
            if parameter.requires_grad:  # the hook must not reference `self`: a cycle through C++ is never collected
                key = id(parameter)
                get_gradient_edge(parameter).node.register_hook(lambda *_, key=key: finished_ids.add(key))

    def _record_outputs(self, module: nn.Module, inputs: tuple, outputs: dict[str, Any]) -> None:
        if self.ddp.require_backward_grad_sync:
            self.output_nodes = [output.grad_fn for output in outputs.values() if getattr(output, "grad_fn", None)]
            self.finished_ids.clear()

    @override
    def run_micro_batches(self, run_micro_batch: MicroBatchRunner, batches: list[Batch]) -> list[Tensor]:
        losses = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self.ddp.no_sync():
                losses.append(run_micro_batch(batch, self.loss_weight))
        if not batches:
            losses.append(run_micro_batch(self.placeholder, 0))
        self.output_nodes = []
        return losses

    @override
    def join_remaining_collectives(self, run_micro_batch: MicroBatchRunner) -> None:
        has_started_reduction = bool(self.output_nodes)
        parameters = [leaf for leaf in _find_leaf_tensors(self.output_nodes) if id(leaf) not in self.finished_ids]
        self.output_nodes = []
        gc.collect()
        if not has_started_reduction:
            self.run_micro_batches(run_micro_batch, [])
        elif parameters:  # DDP all-reduces a bucket when each of its parameters has received a gradient
            torch.autograd.backward([parameter.sum() for parameter in parameters])


def _find_leaf_tensors(roots: list[Node]) -> list[Tensor]:
    """Return the tensors that a backward pass from `roots` accumulates gradients into."""
    visited = set(roots)
    stack = list(roots)
    while stack:
        children = {child for child, _ in stack.pop().next_functions if child is not None} - visited
        visited |= children
        stack += children
    return [node.variable for node in visited if hasattr(node, "variable")]


class FSDPAccumulator(DistributedAccumulator):
    """Every micro-batch runs the same sequence of collectives, so a failed rank can replay the rest of it."""

    def __init__(self, model: PreparedModel) -> None:
        super().__init__(model)
        self.micro_batch_count = 0  # of the current step, on every rank
        self.collective_count = 0  # that this rank has joined in the current step
        self.skip_count = 0  # of the next collectives, which a replay has joined already
        modules = [module for module in model.wrapped_module.modules() if isinstance(module, FSDPModule)]
        self.root = modules[0]
        self.has_run_forward = False  # FSDP initializes its state in the first forward pass
        self.root.register_forward_pre_hook(lambda *_: setattr(self, "has_run_forward", True), prepend=True)
        for module in modules:
            module.set_custom_all_gather(self._wrap_collective(dist.all_gather_single))
            module.set_custom_reduce_scatter(self._wrap_collective(dist.reduce_scatter_single))
            with suppress(ValueError):  # only hybrid sharding has an all-reduce
                module.set_custom_all_reduce(self._wrap_collective(dist.all_reduce))

    def _wrap_collective(self, collective: Callable) -> Any:
        return _Collective(partial(self._run_collective, collective))

    def _run_collective(self, collective: Callable, output: Tensor, *inputs: Tensor, **options: Any) -> Any:
        if self.skip_count:
            self.skip_count -= 1
            output.zero_()
            return None
        work = collective(output, *inputs, **options)
        self.collective_count += 1
        return work

    @override
    def run_micro_batches(self, run_micro_batch: MicroBatchRunner, batches: list[Batch]) -> list[Tensor]:
        self.micro_batch_count = int(self.distributed.all_reduce_max(len(batches))[0])
        self.collective_count = 0
        # Each micro-batch is reduced at once, since deferring that would keep every gradient unsharded.
        losses = [run_micro_batch(batch, self.loss_weight) for batch in batches]
        return losses + [run_micro_batch(self.placeholder, 0) for _ in range(self.micro_batch_count - len(batches))]

    @override
    def join_remaining_collectives(self, run_micro_batch: MicroBatchRunner) -> None:
        if self.has_run_forward:
            self.root.reset_iter_state()
        gc.collect()
        self.skip_count = self.collective_count
        for _ in range(self.micro_batch_count):
            run_micro_batch(self.placeholder, 0)


class _Collective:
    """Adapts a function to the interface of FSDP2's custom collectives."""

    TENSOR_ARGUMENTS = ("tensor", "output_tensor", "input_tensor")

    def __init__(self, function: Callable) -> None:
        self.function = function

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, **arguments: Any) -> Any:
        tensors = [arguments.pop(name) for name in self.TENSOR_ARGUMENTS if name in arguments]
        return self.function(*tensors, **arguments)
