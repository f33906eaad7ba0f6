"""Faster CPU forms of single operations, for the model that is trained. Each computes what it replaces."""

from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.training.loss import has_custom_loss
from tinygpt.training.planning.plan import Plan
from tinygpt.training.runtime.hardware import MATMUL_DTYPES, supports_int16
lazy from tinygpt.kernels.training.modules import check_fused_kernels, fuse_modules

MAX_BMM_LENGTH = 1024  # past it, keeping the attention scores costs too much memory
MIN_FUSED_FLOPS = 5e11  # a shorter run would not repay compiling the fused kernels
MIN_FUSED_SECONDS = 10
fuses_short_runs = ContextVar("fuses_short_runs", default=False)  # `tinygpt check` sets it to test the fused kernels


def compute_bmm_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """In bf16 on a CPU, two batched matmuls and their gradients take a third of SDPA's time; in fp32, more."""
    batch_size, head_count, length, head_dim = query.shape
    is_plain_causal = mask is None and not kwargs.get("dropout") and module.is_causal
    if value.dtype != torch.bfloat16 or length > MAX_BMM_LENGTH or not is_plain_causal:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    group_size = head_count // key.shape[1]  # the queries that share a key are stacked, so that no key is copied
    causal_mask = query.new_full((length, length), -torch.inf).triu_(1).repeat(group_size, 1)
    query = query.reshape(-1, group_size * length, head_dim)
    scale = kwargs.get("scaling") or head_dim**-0.5
    weights = torch.baddbmm(causal_mask, query, key.flatten(0, 1).mT, alpha=scale).softmax(dim=-1)
    return torch.bmm(weights, value.flatten(0, 1)).view(batch_size, head_count, length, -1).transpose(1, 2), None


AttentionInterface.register("tinygpt_bmm", compute_bmm_attention)
AttentionMaskInterface.register("tinygpt_bmm", sdpa_mask)


def apply_bmm_attention(model: PreTrainedModel) -> None:
    """Use it wherever the fused attention does not run, as in a model of another family."""
    if model.is_backend_compatible() and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("tinygpt_bmm")


def _is_short_run(model: PreTrainedModel, plan: Plan) -> bool:
    if fuses_short_runs.get():
        return False
    flops = 6 * model.num_parameters() * plan.steps * plan.batch_tokens
    return flops < MIN_FUSED_FLOPS or (plan.seconds is not None and plan.seconds < MIN_FUSED_SECONDS)


def _find_fused_kernel_error(model: PreTrainedModel, precision: str) -> str | None:
    try:
        check_fused_kernels(model.config, MATMUL_DTYPES[precision])
    except Exception as error:  # a failed self-check, no llvmlite, or a system that forbids generated code
        return summarize_error(error)
    return None


def resolve_precision(plan: Plan, model: PreTrainedModel, device: torch.device, requested: str | None) -> Plan:
    """Only the fused kernels compute in int16. Without them, a default int16 becomes fp32 and a requested one fails."""
    if plan.precision != "int16":
        return plan
    if not requested and _is_short_run(model, plan):
        return replace(plan, precision="fp32")
    if not supports_int16(device):
        reason = f"they do not run on this device ({device.type})"
    elif plan.compile:
        reason = "--compile replaces them"
    elif plan.lora_rank and has_custom_loss(model):
        reason = "LoRA does not use them with a custom loss function"
    elif error := _find_fused_kernel_error(model, plan.precision):
        reason = error
    else:
        return plan
    if requested:
        raise TinyGPTError(f"--precision int16 needs the fused kernels, but {reason}. Choose another --precision.")
    log_message(f"Training uses fp32 and not int16, which needs the fused kernels: {reason}")
    return replace(plan, precision="fp32")


def apply_fused_kernels(model: PreTrainedModel, plan: Plan) -> bool:
    """Swap in the fused kernels, and return whether it did. Only the plan decides, so a resumed run does the same."""
    if plan.compile or plan.precision not in MATMUL_DTYPES:
        return False
    if plan.precision != "int16" and _is_short_run(model, plan):
        return False
    if error := _find_fused_kernel_error(model, plan.precision):
        log_message(f"Training continues without the fused kernels, and therefore more slowly: {error}")
        return False
    fuse_modules(model, MATMUL_DTYPES[plan.precision])
    return True
