"""The model's own `forward` with less overhead, for decoding.

A small model's decode step is mostly Python and matmuls of a few rows. So the step runs on a shallow copy of the
model, which shares its weights and code but calls each layer as a plain function. The model itself is not changed.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import SiLUActivation

from modeling_tinygpt import TinyGPTForCausalLM
lazy from tinygpt.resources import get_available_memory

HAS_ONEDNN = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
MIN_MATMUL_SIZE = 2**16  # multiplications; below this, F.linear is the fastest
MIN_ONEDNN_ROWS = 6
# oneDNN is faster on a packed copy of the weights, in its own layout. Packing costs memory, and as long as a few steps.
PACK_AFTER_CALLS = 16
MAX_PACKED_PARAMETERS = 40e6
TYPICAL_BATCH_ROWS = 128  # oneDNN chooses the packed layout for a row count

SDPA = AttentionInterface()["sdpa"]
DEFAULT_ATTENTION = "sdpa_with_given_mask"


def _attend_with_mask(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Apply SDPA. With a mask, transformers repeats the keys and values for each query head, which a CPU can avoid."""
    if mask is None or not q.is_cpu:
        return SDPA(module, q, k, v, mask, **kwargs)
    output = F.scaled_dot_product_attention(q, k, v, mask, kwargs["dropout"], scale=kwargs["scaling"], enable_gqa=True)
    return output.transpose(1, 2), None


# transformers builds no mask for a name that has no mask function, so the KV cache's mask is used unchanged.
AttentionInterface.register(DEFAULT_ATTENTION, _attend_with_mask)


def create_fast_linear(layer: nn.Linear, thread_count: int, pack_after: int | None) -> Callable[[Tensor], Tensor]:
    """Return `layer` as a function, for float32 on a CPU. The weight is packed after `pack_after` calls, if given.

    Only the shapes determine which routine runs, so results are reproducible.
    """
    weight = layer.weight.detach()
    bias = layer.bias
    out_features, in_features = weight.shape
    weight_count = weight.numel()
    weight_slices = None
    if thread_count > 1 and out_features % thread_count == 0:
        weight_slices = weight.view(thread_count, -1, in_features).mT
    onednn_weight = weight
    call_count = 0
    if pack_after == 0 and HAS_ONEDNN:
        onednn_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH_ROWS)

    def apply_linear(x: Tensor) -> Tensor:
        nonlocal onednn_weight, call_count
        row_count = x.numel() // in_features
        if row_count * weight_count >= MIN_MATMUL_SIZE:
            if row_count >= MIN_ONEDNN_ROWS and HAS_ONEDNN:  # on AMD it is twice as fast as torch's default, MKL
                call_count += 1
                if call_count == pack_after:
                    onednn_weight = torch.ops.mkldnn._reorder_linear_weight(weight, row_count)
                return torch.ops.mkldnn._linear_pointwise.default(x, onednn_weight, bias, "none", [], "")
            if row_count < MIN_ONEDNN_ROWS and weight_slices is not None:
                # MKL may use one thread for a few rows. In a batched matmul, each thread gets a slice of the weight.
                y = torch.bmm(x.reshape(row_count, -1).expand(thread_count, -1, -1), weight_slices)
                y = (y if row_count == 1 else y.transpose(0, 1)).reshape(*x.shape[:-1], out_features)
                return y if bias is None else y + bias
        return F.linear(x, weight, bias)

    return apply_linear


def create_fast_rms_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """Return RMSNorm in four operations, half as many as torch uses on a CPU."""
    scale = len(weight) ** 0.5  # x / sqrt(mean(x²) + eps) = x * scale / hypot(|x|, sqrt(eps) * scale)
    scaled_weight = weight.detach() * scale
    scaled_eps = weight.new_tensor(eps**0.5 * scale)
    return lambda x: (x * scaled_weight).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(scaled_eps))


def is_plain_float32(tensor: Tensor) -> bool:
    """Return False for quantized or sharded weights too, which are subclasses of Tensor."""
    return type(tensor) in (nn.Parameter, Tensor) and tensor.dtype == torch.float32 and tensor.is_contiguous()


def is_cpu_float32(tensor: Tensor) -> bool:
    return is_plain_float32(tensor) and tensor.is_cpu


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` without building their names, which is a measurable part of a short call."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


class ModuleFunction(partial):
    """A function that replaces a module. Attributes, such as `weight`, are read from the module."""

    module: nn.Module
    clone: Any  # for a module of modeling_tinygpt.py, the shallow copy whose `forward` this calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _convert_to_function(module: Any, config: SimpleNamespace, pack_after: int | None) -> Any:
    module_type = type(module)
    if module_type is nn.ModuleList:
        return [_convert_to_function(child, config, pack_after) for child in module]
    if module_type.__module__ == "modeling_tinygpt":
        clone = copy.copy(module)
        vars(clone)["config"] = config
        for name, child in module._modules.items():
            vars(clone)[name] = None if child is None else _convert_to_function(child, config, pack_after)
        function = ModuleFunction(clone.forward)
        function.clone = clone
    elif module_type is nn.Identity or (module_type is nn.Dropout and not (module.training and module.p)):
        function = ModuleFunction(lambda x: x)
    elif module_type is SiLUActivation:
        function = ModuleFunction(F.silu)
    elif module_type is nn.Linear and is_cpu_float32(module.weight) and not torch.is_autocast_enabled("cpu"):
        function = ModuleFunction(create_fast_linear(module, torch.get_num_threads(), pack_after))
    elif module_type is nn.RMSNorm and module.eps and is_cpu_float32(module.weight) and module.weight.ndim == 1:
        function = ModuleFunction(create_fast_rms_norm(module.weight, module.eps))
    else:
        return module  # any other module, such as an adapter or a user-defined one, is called normally
    function.module = module
    return function


def create_fast_forward(
    model: TinyGPTForCausalLM, attention: str = DEFAULT_ATTENTION, pack_now: bool = False
) -> ModuleFunction:
    """Return `model.forward` with less overhead. `pack_now` packs the weights of any model if memory allows."""
    config = SimpleNamespace(**vars(model.config))  # an attribute of a transformers config is 20 times slower to read
    config._attn_implementation = attention
    config.output_attentions = False
    weight_count = sum(module.weight.numel() for module in list_modules(model) if type(module) is nn.Linear)
    pack_after = PACK_AFTER_CALLS if weight_count <= MAX_PACKED_PARAMETERS else None
    if pack_now and torch.float32.itemsize * weight_count < get_available_memory() / 2:
        pack_after = 0
    return _convert_to_function(model, config, pack_after)
