"""Placing a model on the ranks under FSDP2, so that only rank 0 ever holds all its weights.

Every rank shards a copy on the meta device. Rank 0 then scatters the weights into it, one tensor at a time.
"""

import copy

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, distribute_tensor

from tinygpt.errors import TinyGPTError
from tinygpt.training.runtime.distributed import Distributed

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")  # of torch.compile and of activation checkpointing


def strip_wrapper_names(name: str) -> str:
    """Return a parameter's or a buffer's name as it is in the unwrapped model."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def copy_to_meta[Module: nn.Module](module: Module) -> Module:
    """Return a copy whose parameters are on the meta device. Tied parameters stay tied, and buffers keep their data."""
    meta_parameters = {
        id(parameter): nn.Parameter(parameter.new_empty(parameter.shape, device="meta"), parameter.requires_grad)
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, meta_parameters)


def shard_model(
    meta_module: nn.Module, optimizer: torch.optim.Optimizer, source: nn.Module | None, distributed: Distributed
) -> nn.Module:
    """Shard `meta_module` in place, and load it with the weights of `source`, which only rank 0 has."""
    assert distributed.accelerator is not None
    plugin = distributed.accelerator.state.fsdp_plugin
    if plugin.ignored_modules is not None:
        raise TinyGPTError("fsdp_ignored_modules is not supported. Remove it from the Accelerate config.")
    plugin.cpu_ram_efficient_loading = False  # Accelerate's own loading, which would read the meta module's weights
    wrapped_module = distributed.prepare(meta_module, optimizer)

    buffers = dict(meta_module.named_buffers(remove_duplicate=False))
    meta_module.to_empty(device="cpu" if isinstance(plugin.cpu_offload, CPUOffloadPolicy) else distributed.device)
    for name, buffer in buffers.items():  # `to_empty` has replaced these too
        module_name, _, attribute = name.rpartition(".")
        setattr(meta_module.get_submodule(module_name), attribute, buffer)

    source_parameters = dict(source.named_parameters(remove_duplicate=False)) if source else {}
    for name, parameter in meta_module.named_parameters():
        weight = source_parameters[strip_wrapper_names(name)] if distributed.is_main else None
        copy_from_main(parameter, weight, distributed)
    return wrapped_module


@torch.no_grad()
def copy_from_main(target: Tensor, source: Tensor | None, distributed: Distributed) -> None:
    """Copy rank 0's `source` into `target` on every rank: scatter it if `target` is sharded, else broadcast it."""
    if source is None:
        full_tensor = torch.empty(target.shape, dtype=target.dtype, device=distributed.device)
    else:
        full_tensor = source.detach().to(distributed.device, target.dtype).contiguous()
    if isinstance(target, DTensor):
        target.to_local().copy_(distribute_tensor(full_tensor, target.device_mesh, target.placements).to_local())
        return
    if distributed.world_size > 1:
        dist.broadcast(full_tensor, src=0)
    target.copy_(full_tensor)
