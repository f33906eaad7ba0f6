"""Model wrapping and collectives for multi-process training. With one process, each collective is a no-op."""

import io
import os
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
lazy from accelerate import Accelerator, DistributedDataParallelKwargs

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.data.batches import Batch
from tinygpt.errors import TinyGPTError
from tinygpt.storage.cache import get_cache_directory, is_cached, receive_entry

COLLECTIVE_TIMEOUT = timedelta(
    days=1
)  # the main process may be preparing a large corpus; a crash is detected immediately
TRANSFER_CHUNK_BYTES = 2**26


def _create_gloo_group() -> Any:
    """Return a separate CPU group for small messages, so that they never synchronise with a GPU."""
    if interface := _find_interface_for_address(os.environ.get("MASTER_ADDR", "")):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def _find_interface_for_address(address: str) -> str | None:
    """Return the network interface that routes to `address`.

    By default gloo binds the address of the host name, which often resolves to the loopback interface.
    """
    if sys.platform != "linux" or os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        return None
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only looks up the route, and sends nothing
        local_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if local_address in (entry.address for entry in addresses):
                return name
    return None


class Distributed:
    """`accelerator` is None unless a launcher or the caller set one up."""

    def __init__(self, accelerator: Accelerator | None, device: torch.device) -> None:
        self.accelerator = accelerator
        self.device = device
        self.world_size: int = accelerator.num_processes if accelerator else 1
        self.rank: int = accelerator.process_index if accelerator else 0
        self.is_main = self.rank == 0
        self.is_sharded = bool(accelerator and accelerator.is_fsdp2)
        self.group: Any = _create_gloo_group() if self.world_size > 1 else None

    def close(self) -> None:
        """Stop the group's threads. A thread that is still freeing a tensor when Python exits aborts the process.

        After an error inside a collective, the traceback keeps the group alive, so this never blocks on a dead peer.
        """
        if self.group:
            dist.destroy_process_group(self.group)
            self.group = None  # the threads are joined when the last reference is dropped

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> nn.Module:
        """Move the model to its device, and wrap it for DDP or shard it for FSDP."""
        if not self.accelerator:
            return model.to(self.device)
        if type(model) is not TinyGPTForCausalLM:
            # DDP waits for every parameter's gradient, and a vision tower or an unrouted expert gets none.
            ddp_options = self.accelerator.ddp_handler or DistributedDataParallelKwargs()
            self.accelerator.ddp_handler = replace(ddp_options, find_unused_parameters=True)
        return self.accelerator.prepare(model, optimizer)[0]

    def sum_over_batches(
        self, model: nn.Module, batches: list[Batch], compute_sum: Callable[[list[Batch]], Tensor]
    ) -> Tensor:
        """Apply `compute_sum`, which runs only forward passes, to each rank's batches. Return the global sum."""
        local_batches = batches[self.rank :: self.world_size]
        total = compute_sum(local_batches)
        if self.is_sharded:
            if len(local_batches) * self.world_size < len(batches):
                compute_sum(batches[:1])  # joins the all-gathers of the other ranks' last batch
            if batches:
                model.reset_iter_state()  # type: ignore[operator]  # reshards, as a backward pass would
        return self.all_reduce_sum(total)

    def run_on_main[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on the main process. Return its result, or raise its error, on every process."""
        if self.world_size == 1:
            return function()
        result: Any = None
        error_message = None
        if self.is_main:
            try:
                result = function()
            except (TinyGPTError, OSError) as error:
                error_message = str(error)
        result, error_message = self._broadcast((result, error_message))
        if error_message is not None:
            raise TinyGPTError(error_message)
        return result

    def _broadcast(self, value: Any) -> Any:
        """Return the main process's `value`. Tensors are sent separately, since pickling copies them three times."""
        tensors: dict[int, Tensor] = {}
        message: list[Any] = [None]
        if self.is_main:
            buffer = io.BytesIO()
            pickler: Any = pickle.Pickler(buffer)
            pickler.persistent_id = partial(_extract_tensor, tensors=tensors)
            pickler.dump(value)
            message = [(buffer.getvalue(), {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})]
        dist.broadcast_object_list(message, src=0, group=self.group)
        pickled, tensor_specs = message[0]
        for key, (shape, dtype) in tensor_specs.items():
            tensors[key] = tensors[key].contiguous() if self.is_main else torch.empty(shape, dtype=dtype)
            dist.broadcast(tensors[key].view(-1).view(torch.uint8), src=0, group=self.group)
        if self.is_main:
            return value
        unpickler: Any = pickle.Unpickler(io.BytesIO(pickled))
        unpickler.persistent_load = tensors.__getitem__
        return unpickler.load()

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        values = values.cpu()
        if self.world_size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def all_reduce_any(self, mask: np.ndarray) -> np.ndarray:
        """Return the elementwise OR of a boolean array over all processes, computed in place."""
        if self.world_size > 1:
            dist.all_reduce(torch.from_numpy(mask.view(np.uint8)), dist.ReduceOp.MAX, group=self.group)
        return mask

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all processes."""
        if self.world_size == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group=self.group)
        return maxima.tolist()

    def broadcast_cache_entry(self, name: str) -> Path:
        """Send the main process's cache entry to each machine that lacks it. Return its local directory."""
        is_local_main = self.accelerator is not None and self.accelerator.is_local_main_process
        is_missing = self.world_size > 1 and is_local_main and not is_cached(name)
        if self.all_reduce_max(is_missing)[0]:
            source_directory = get_cache_directory() / name
            sizes = self.run_on_main(lambda: {file.name: file.stat().st_size for file in source_directory.iterdir()})
            with receive_entry(name) if is_missing else nullcontext() as target_directory:
                for file_name, size in sizes.items():
                    for start in range(0, size + 1, TRANSFER_CHUNK_BYTES):
                        chunk = self.run_on_main(partial(_read_chunk, source_directory / file_name, start))
                        if target_directory:
                            with (target_directory / file_name).open("ab") as file:
                                file.write(chunk)
            self.all_reduce_max(0)  # a barrier, until every machine has the files
        return get_cache_directory() / name


def _extract_tensor(value: Any, tensors: dict[int, Tensor]) -> int | None:
    """If `value` is a plain CPU tensor, such as a parameter's data, add it to `tensors` and return its key."""
    if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided or not value.numel():
        return None
    tensors[id(value)] = value
    return id(value)


def _read_chunk(file: Path, start: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(TRANSFER_CHUNK_BYTES)
