"""The eager decode step: a forward pass over the new tokens, with a KV cache."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from configuration_tinygpt import TinyGPTConfig
from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.generation.backends.fast_forward import create_fast_forward
from tinygpt.generation.backends.kv_cache import KVCache

LAYER_OVERHEAD_WEIGHTS = 700_000  # a layer's Python overhead takes as long as multiplying by this many weights
WEIGHTS_PER_MICROSECOND = 8000
# The time of a step with several tokens, relative to a step with one.
MULTI_TOKEN_BASE_COST = 1.15
MULTI_TOKEN_COST_PER_TOKEN = 0.06


def estimate_step_microseconds(config: TinyGPTConfig, token_count: int = 1) -> float:
    """Estimate an eager step's time on a CPU. It determines the draft length, and whether to compile."""
    layer_cost = config.hidden_size * (4 * config.hidden_size + 3 * config.intermediate_size) + LAYER_OVERHEAD_WEIGHTS
    model_cost = config.num_hidden_layers * layer_cost + config.hidden_size * config.vocab_size + LAYER_OVERHEAD_WEIGHTS
    relative_cost = 1 if token_count == 1 else MULTI_TOKEN_BASE_COST + MULTI_TOKEN_COST_PER_TOKEN * token_count
    return model_cost / WEIGHTS_PER_MICROSECOND * relative_cost


class DecodeStep:
    """The eager step for one batch of prompts. Each of the other backends in selection.py has a subclass."""

    # A larger batch drops finished rows in groups of this size, because oneDNN compiles a matmul for each row count.
    row_count_multiple = 16

    def __init__(self, model: TinyGPTForCausalLM, attention_mask: Tensor) -> None:
        self.model = model
        self.cache = KVCache(model.config, attention_mask)
        self.rows = list(range(len(attention_mask)))  # the rows that have not been dropped, in the order of the logits

    @cached_property
    def dtype(self) -> torch.dtype:
        device_type = self.cache.padding.device.type
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else self.model.dtype

    @cached_property
    def forward(self) -> Callable[..., Any]:
        return create_fast_forward(self.model)

    def __call__(self, ids: Tensor, end: int, logits_to_keep: int = 1) -> Tensor:
        """Run the tokens of ids[:, :end] that are not yet cached. Return (logits_to_keep, rows, vocabulary)."""
        cache = self.cache
        start = cache.length
        cache.reserve(end, self.dtype)
        new_ids = ids[:, start:end] if len(self.rows) == ids.shape[0] else ids[self.rows, start:end]
        logits = self.run_tokens(new_ids, logits_to_keep)
        cache.length = end
        return logits

    def run_tokens(self, new_ids: Tensor, logits_to_keep: int) -> Tensor:
        """Return the logits of the tokens that follow the cached ones, without advancing `cache.length`."""
        cache = self.cache
        start = cache.length
        end = start + new_ids.shape[1]
        needs_mask = cache.is_padded or (start > 0 and end - start > 1)  # otherwise plain causal attention is correct
        mask = cache.build_mask(torch.arange(start, end, device=new_ids.device), end) if needs_mask else None
        positions = cache.positions[:, start:end]
        output = self.forward(new_ids, mask, positions, cache, use_cache=False, logits_to_keep=logits_to_keep)
        return output.logits.transpose(0, 1)

    def drop_rows(self, dropped_rows: set[int]) -> None:
        """Stop computing `dropped_rows`. The last remaining rows move to their indices."""
        rows = self.rows
        row_count = len(rows) - len(dropped_rows)
        moved_indices = (index for index in range(row_count, len(rows)) if rows[index] not in dropped_rows)
        source_rows = [next(moved_indices) if rows[index] in dropped_rows else index for index in range(row_count)]
        self.cache.keep_rows(source_rows)
        self.rows = [rows[index] for index in source_rows]

    def estimate_microseconds(self, token_count: int = 1) -> float:
        return estimate_step_microseconds(self.model.config, token_count)
