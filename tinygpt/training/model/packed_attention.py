"""Causal attention over packed conversations on a GPU: one row with no padding, and no attention across sequences."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
lazy from torch.nn.attention.varlen import varlen_attn

IMPLEMENTATION_NAME = "tinygpt_packed"
DEVICE_TYPES = ("cuda",)
KERNEL_TOLERANCE = 0.03  # relative
CAUSAL_WINDOW = (-1, 0)  # every earlier token, and no later one


def compute_packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend within the sequences that `cu_seq_lens_q` delimits. Without it, each row is one sequence."""
    boundaries = kwargs.get("cu_seq_lens_q")
    if boundaries is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))  # (T, H, D)
    max_length = kwargs["max_length_q"]
    output: Any = varlen_attn(
        *(query, key, value, boundaries, boundaries, max_length, max_length),
        scale=kwargs.get("scaling"),
        window_size=CAUSAL_WINDOW,
        enable_gqa=True,
    )
    return output[None], None


# No mask function is registered under this name, so transformers builds no mask, and reads no value on the host.
AttentionInterface.register(IMPLEMENTATION_NAME, compute_packed_attention)


def check_attention_kernel(head_dim: int, dtype: torch.dtype, device: torch.device) -> None:
    """Compare the kernel's output and gradients with SDPA's in float32. Raise `ArithmeticError` if they differ."""
    lengths = [5, 70, 1, 52, 0]  # a packed row can end in an empty filler sequence
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, head_count, sum(lengths), head_dim) for head_count in (4, 2, 2)]
    inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
    mask = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths)).bool().to(device)
    query, key, value = inputs
    expected = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2)
    boundaries = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    with torch.autocast(device.type, dtype):
        arguments = {"cu_seq_lens_q": boundaries, "max_length_q": max(lengths)}
        actual = compute_packed_attention(nn.Module(), query, key, value, None, **arguments)[0].float()
    results = [(output, *torch.autograd.grad(output.square().sum(), inputs)) for output in (actual, expected)]
    for result, reference in zip(*results, strict=True):
        error = ((result - reference).norm() / reference.norm()).item()
        if not error <= KERNEL_TOLERANCE:
            raise ArithmeticError(f"the attention error {error:.2g} exceeds the tolerance {KERNEL_TOLERANCE}.")


def apply_packed_attention(model: PreTrainedModel, context: int, device: torch.device) -> bool:
    """Switch the model to this attention if it can use it. Return whether it did."""
    if device.type not in DEVICE_TYPES or not _has_plain_attention(model, context):
        return False
    model.set_attn_implementation(IMPLEMENTATION_NAME)
    return True


def _has_plain_attention(model: PreTrainedModel, context: int) -> bool:
    """Return whether every layer of `model` uses plain causal attention within `context` tokens."""
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or context
    has_only_attention = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    uses_sdpa = model.is_backend_compatible() and model.config._attn_implementation == "sdpa"
    return uses_sdpa and has_only_attention and window >= context
