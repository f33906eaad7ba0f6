"""The decode step of one `generate` call as a CUDA graph."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.backends.fast_forward import SDPA, ModuleFunction, create_fast_forward
from tinygpt.generation.backends.graph_runner import GraphRunner, get_thread_stream
from tinygpt.generation.backends.kv_cache import KVCache, to_additive_mask
from tinygpt.generation.speculative import MAX_DRAFT_TOKENS

STATIC_ATTENTION = "static_tinygpt"


def _attend_static(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """Use plain matmuls for one float32 row, since the fused kernel gives each head only one thread block."""
    if len(q) > 1 or q.dtype != torch.float32:
        return SDPA(module, q, k, v, mask, **kwargs)
    grouped_q = q.reshape(1, k.shape[1], -1, q.shape[-1])  # (1, KV heads, queries that share a KV head, D)
    scores = (grouped_q @ k.mT).view(*q.shape[:-1], -1)
    weights = mask.add(scores, alpha=kwargs["scaling"]).softmax(dim=-1)
    output = weights.view(*grouped_q.shape[:-1], -1) @ v
    return output.view(q.shape).transpose(1, 2), None


AttentionInterface.register(STATIC_ATTENTION, _attend_static)


class StaticKVCache:
    """A fixed-shape view of a KVCache: new keys and values go to `indices`, and attention reads the whole capacity."""

    def __init__(self, cache: KVCache, indices: Tensor) -> None:
        self.layers = cache.layers
        self.indices = indices

    def update(self, k: Tensor, v: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer_idx]
        return keys.index_copy_(2, self.indices, k), values.index_copy_(2, self.indices, v)


class CUDAGraphStep(DecodeStep):
    """A capture costs only a few eager steps, so each call of `generate` has its own graphs and none can be stale."""

    def __init__(self, model: TinyGPTForCausalLM, attention_mask: Tensor) -> None:
        super().__init__(model, attention_mask)
        self.runner = GraphRunner(model, get_thread_stream(model.device))

    @cached_property
    def static_forward(self) -> ModuleFunction:
        return create_fast_forward(self.model, STATIC_ATTENTION)

    def drop_rows(self, dropped_rows: set[int]) -> None:
        """Omit the rows from the logits. They are still computed, since a smaller batch would need a new graph."""
        self.rows = [row for row in self.rows if row not in dropped_rows]

    def __call__(self, ids: Tensor, end: int, logits_to_keep: int = 1) -> Tensor:
        cache = self.cache
        start = cache.length
        if end > cache.capacity:
            cache.reserve(end, self.dtype)
            cache.tensor[..., start:, :] = 0  # a graph also reads the unused part, and a masked NaN is still NaN
            self.runner.graphs.clear()

        new_ids = ids[:, start:end]
        if start == 0 or end - start > MAX_DRAFT_TOKENS + 1:
            logits = self.run_tokens(new_ids, logits_to_keep)
        else:
            inputs = [new_ids, torch.arange(start, end, device=ids.device)]
            run_eagerly = partial(self.run_tokens, new_ids, end - start)
            logits = self.runner.run_step(self._run_static_step, inputs, run_eagerly)[-logits_to_keep:]
        cache.length = end
        return logits if len(self.rows) == len(ids) else logits[:, self.rows]

    def _run_static_step(self, new_ids: Tensor, indices: Tensor) -> Tensor:
        cache = self.cache
        mask = to_additive_mask(cache.build_mask(indices, cache.capacity), self.dtype)
        positions = cache.positions[:, indices]
        output = self.static_forward(new_ids, mask, positions, StaticKVCache(cache, indices), use_cache=False)
        return output.logits.transpose(0, 1)
