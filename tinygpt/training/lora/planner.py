"""Whether to fine-tune with LoRA, and in which precision to keep the frozen weights."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tinygpt.console import format_quantity
from tinygpt.data.corpus import CorpusStats
from tinygpt.data.token_store import Tokens
from tinygpt.errors import TinyGPTError
from tinygpt.options import TrainOptions
from tinygpt.training.lora.layers import STORAGE_DTYPES, find_linear_layers
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import CHARACTERS_PER_TOKEN, Budget
from tinygpt.training.runtime import memory
from tinygpt.training.runtime.hardware import DTYPES, Hardware

LORA_RANK = 16
MIN_WIDTH_FOR_LORA = 256  # a narrower model is hardly larger than its adapter
LORA_SPEEDUP = 1.8  # in tokens per second, over training all weights
GATHERED_BLOCK_COUNT = 2  # under FSDP2: the block that runs, and the one that is prefetched
REQUESTED = "as requested"


def is_pretrained_with_adamw(config: PreTrainedConfig) -> bool:
    """Muon harms a model that was pretrained with AdamW, while one that Muon trained can continue with it."""
    return getattr(config, "trained_with", None) != "muon"


def choose_lora(
    options: TrainOptions, budget: Budget, model: PreTrainedModel, stats: CorpusStats, hardware: Hardware
) -> str | None:
    """Return the reason to use LoRA, or None to train all weights."""
    if options.lora is not None or options.lora_rank:
        return None if options.lora is False else REQUESTED
    parameter_count = model.num_parameters()
    required_bytes = _count_resident_parameters(model, parameter_count, hardware) * memory.BYTES_PER_PARAMETER
    available_bytes = memory.get_device_memory(hardware.device) * memory.USABLE_MEMORY_FRACTION
    if required_bytes + memory.RUNTIME_OVERHEAD_BYTES > available_bytes:
        return "since training all weights would not fit the memory"
    if not is_pretrained_with_adamw(model.config) or model.config.hidden_size < MIN_WIDTH_FOR_LORA:
        return None
    # An adapter stores about 2 bits per parameter, and a token carries about 1 (Schulman 2025, LoRA Without Regret).
    unique_tokens = stats.distinct_character_count / CHARACTERS_PER_TOKEN
    token_count = min(unique_tokens, budget.estimate_run_tokens(parameter_count) * LORA_SPEEDUP)
    if token_count <= _count_adapter_parameters(model, LORA_RANK):
        return "since it is faster, and the adapter has more parameters than the data has tokens"
    return None


def _count_adapter_parameters(model: PreTrainedModel, rank: int) -> int:
    return rank * sum(sum(layer.weight.shape) for layer in find_linear_layers(model).values())


def _count_resident_parameters(model: PreTrainedModel, parameter_count: int, hardware: Hardware) -> float:
    """Return how many of these parameters one device holds. Under FSDP2: its shard, and the blocks being gathered."""
    if not hardware.is_sharded:
        return parameter_count
    gathered_fraction = GATHERED_BLOCK_COUNT / model.config.num_hidden_layers
    return parameter_count * min(1 / hardware.process_count + gathered_fraction, 1)


def _choose_base_precision(model: PreTrainedModel, rank: int, row_tokens: int, hardware: Hardware) -> str:
    """Return the most precise dtype in which the frozen weights leave enough memory to train."""
    block_parameters = sum(layer.weight.numel() for layer in find_linear_layers(model).values())
    adapter_parameters = _count_resident_parameters(model, _count_adapter_parameters(model, rank), hardware)
    other_bytes = memory.RUNTIME_OVERHEAD_BYTES + memory.estimate_min_activation_bytes(model.config, row_tokens)
    other_bytes += adapter_parameters * memory.BYTES_PER_PARAMETER
    other_bytes += (model.num_parameters() - block_parameters) * DTYPES[hardware.precision].itemsize
    total_bytes = memory.get_device_memory(hardware.device)

    candidates = ["fp16" if hardware.precision == "fp16" else "bf16", "int8"]
    if DTYPES[hardware.precision] == torch.float32 and model.dtype != torch.bfloat16:
        candidates.insert(0, "fp32")
    resident_parameters = _count_resident_parameters(model, block_parameters, hardware)
    for precision in candidates:
        required_bytes = other_bytes + resident_parameters * STORAGE_DTYPES[precision].itemsize
        if required_bytes <= total_bytes * memory.USABLE_MEMORY_FRACTION:
            break
    if required_bytes > total_bytes:
        sharding = ", or shard it with FSDP2" if hardware.process_count > 1 and not hardware.is_sharded else ""
        raise TinyGPTError(
            f"Even with LoRA on weights in int8, this model needs {format_quantity(required_bytes, 'B')} of memory per "
            f"device for rows of {row_tokens:,} tokens, and there is {format_quantity(total_bytes, 'B')}. "
            f"Choose a smaller model or a shorter --context{sharding}."
        )
    return precision


def plan_adapters(
    plan: Plan, options: TrainOptions, model: PreTrainedModel, training: Tokens, hardware: Hardware
) -> Plan:
    """Return the plan with the adapters' rank and the base's precision."""
    if not find_linear_layers(model):
        raise TinyGPTError("This model's blocks have no linear layer for LoRA to adapt. Give --no-lora.")
    rank = options.lora_rank or LORA_RANK
    row_tokens = plan.context if training.loss_mask is None else min(int(training.lengths.max()), plan.context)
    return replace(plan, lora_rank=rank, base_precision=_choose_base_precision(model, rank, row_tokens, hardware))
