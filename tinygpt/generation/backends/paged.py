"""The decode step for many prompts in float32, with a paged KV cache as in vLLM.

A row is a list of slots in one pool of keys and values. So padding is never computed, a finished row is dropped without
a copy, and prompts with a common prefix, such as a system message, share its slots and its computation.
"""

import copy
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from configuration_tinygpt import TinyGPTConfig
from modeling_tinygpt import TinyGPTAttention, TinyGPTForCausalLM
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.backends.fast_forward import ModuleFunction
from tinygpt.generation.backends.kv_cache import KVCache, to_additive_mask

PAGED_ATTENTION = "paged_tinygpt"
PREFILL_CHUNK_TOKEN_COUNT = 1024  # so that the activations stay in the CPU cache
BLOCK_SIZE = 16  # slots that a row reserves at once, so that its tokens are contiguous in memory

# `forward` passes its extra keyword arguments to the attention, so each call can supply its own `attend` function.
AttentionInterface.register(PAGED_ATTENTION, lambda module, q, k, v, mask, attend, **_: (attend(module, q, k, v), None))

with warnings.catch_warnings(action="ignore"):  # torch warns once that sparse tensors are in beta
    torch.zeros(1, 1).to_sparse_csr()


def allocate_pool(config: TinyGPTConfig, slot_count: int, device: torch.device) -> Tensor:
    """Return an uninitialized tensor of shape (layers, keys or values, H, slots, D)."""
    assert config.num_key_value_heads and config.head_dim
    shape = (config.num_hidden_layers, 2, config.num_key_value_heads, slot_count, config.head_dim)
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))  # NumPy requests huge pages from Linux, which are faster
    return torch.empty(shape, dtype=torch.float32, device=device)


def count_required_slots(row_count: int, token_count: int) -> int:
    return (row_count + 1) * (token_count + BLOCK_SIZE)


def label_prefixes(ids: np.ndarray, is_token: np.ndarray) -> np.ndarray:
    """Return a label for each token of `ids[is_token]`. Two tokens have the same label if they end the same prefix."""
    is_aligned_token = is_token[:, ::-1]  # the padding moves from the left to the right
    aligned_ids = np.full(ids.shape, -1)
    aligned_ids[is_aligned_token] = ids[is_token]

    # In lexicographic order, the rows that share a prefix are adjacent.
    order = np.lexsort(aligned_ids.T[::-1])
    sorted_ids = aligned_ids[order]
    is_new_prefix = np.ones(ids.shape, bool)
    is_new_prefix[1:] = np.logical_or.accumulate(sorted_ids[1:] != sorted_ids[:-1], axis=1)
    new_labels = np.where(is_new_prefix, np.arange(ids.size).reshape(ids.shape), 0)
    labels = np.empty_like(new_labels)
    labels[order] = np.maximum.accumulate(new_labels, axis=0)
    return labels[is_aligned_token]


class PagedKVCache(KVCache):
    new_slots: Tensor  # of the tokens in the current forward pass

    def __init__(self, config: TinyGPTConfig, attention_mask: Tensor, pool: Tensor, max_new_tokens: int) -> None:
        super().__init__(config, attention_mask)
        self.tensor = pool
        self.layers = [layer.unbind() for layer in pool]
        self.capacity = attention_mask.shape[1] + max_new_tokens + BLOCK_SIZE
        self.positions = self.compute_positions()
        self.slots = torch.arange(self.capacity, device=pool.device).repeat(len(attention_mask), 1)  # (B, capacity)
        self.used_slot_count = int(self.padding.max())  # padding in column i uses slot i
        self.reserved_length = 0
        pool[..., : self.used_slot_count, :] = 0

    def assign_prompt_slots(self, prompts: Tensor) -> Tensor:
        """Assign a slot to each distinct prefix. Return the (row, column) of each one's first occurrence, in order."""
        is_token = np.arange(prompts.shape[1]) >= self.padding.numpy(force=True)
        labels = label_prefixes(prompts.numpy(force=True), is_token)
        token_indices = np.arange(len(labels))
        first_index_by_label = np.full(is_token.size, len(labels))
        np.minimum.at(first_index_by_label, labels, token_indices)
        first_indices = first_index_by_label[labels]
        is_first = first_indices == token_indices

        slots = np.tile(np.arange(prompts.shape[1]), (len(prompts), 1))
        slots[is_token] = self.used_slot_count + is_first.cumsum()[first_indices] - 1
        self.slots[:, : prompts.shape[1]] = torch.from_numpy(slots).to(prompts.device)
        self.used_slot_count += int(is_first.sum())
        return torch.from_numpy(np.argwhere(is_token)[is_first]).to(prompts.device)

    def reserve(self, length: int, dtype: torch.dtype) -> None:
        if length > self.reserved_length:
            first_slot = self.used_slot_count
            self.used_slot_count += len(self.slots) * BLOCK_SIZE
            self.reserved_length = length - 1 + BLOCK_SIZE
            blocks = torch.arange(first_slot, self.used_slot_count, device=self.slots.device).view(-1, BLOCK_SIZE)
            self.slots[:, length - 1 : self.reserved_length] = blocks

    def update(self, k: Tensor, v: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        """Store the new tokens, each of which is one row of `k` and `v`. Return the layer's pool: (H, slots, D)."""
        keys, values = self.layers[layer_idx]
        keys.index_copy_(1, self.new_slots, k.squeeze(2).transpose(0, 1))
        values.index_copy_(1, self.new_slots, v.squeeze(2).transpose(0, 1))
        return keys, values

    def keep_rows(self, source_rows: list[int]) -> None:
        rows = torch.tensor(source_rows, device=self.slots.device)
        self.padding = self.padding[rows]
        self.positions = self.positions[rows]
        self.slots = self.slots[rows]


def create_prefill_forward(forward: ModuleFunction) -> Callable[..., Any]:
    """Return a variant of `forward` that only fills the KV cache: it stops at the last layer's keys and values."""
    decoder = copy.copy(forward.clone.model.clone)
    last_block = decoder.layers[-1].clone
    last_attention = copy.copy(last_block.self_attn.clone)

    def store_keys_and_values(x: Tensor, **arguments: Any) -> tuple[Tensor, None]:
        arguments["attend"] = lambda module, q, keys, values: q  # the result is not used
        last_attention.forward(last_block.input_layernorm(x), **arguments)
        return x, None

    vars(last_attention).update(o_proj=lambda x: x)
    vars(decoder).update(layers=[*decoder.layers[:-1], store_keys_and_values], norm=lambda x: x)
    return decoder.forward


class PagedStep(DecodeStep):
    """The paged step for a CPU. `forward` must use PAGED_ATTENTION. Draft tokens are not supported."""

    def __init__(
        self,
        forward: ModuleFunction,
        pool: Tensor,
        max_new_tokens: int,
        model: TinyGPTForCausalLM,
        attention_mask: Tensor,
    ) -> None:
        super().__init__(model, attention_mask)
        self.forward = forward
        self.prefill_forward = create_prefill_forward(forward)
        self.cache: PagedKVCache = PagedKVCache(model.config, attention_mask, pool, max_new_tokens)

    def __call__(self, ids: Tensor, end: int, logits_to_keep: int = 1) -> Tensor:
        if self.cache.length == 0 and end > 1:
            self._prefill_cache(ids[:, : end - 1])
        self.cache.reserve(end, torch.float32)
        self.cache.length = end
        return self._decode_token(ids, end)

    def _decode_token(self, ids: Tensor, end: int) -> Tensor:
        cache = self.cache
        cache.new_slots = cache.slots[:, end - 1].contiguous()
        attend = partial(_attend_sparse, self._build_sparse_mask(end))
        new_ids = torch.from_numpy(ids.numpy()[self.rows, end - 1])
        return self._run_forward(self.forward, new_ids, cache.positions[:, end - 1], attend).logits.transpose(0, 1)

    def _build_sparse_mask(self, end: int) -> Tensor:
        """Return a CSR matrix with a row for each query, in memory order, and a column for each key of the pool."""
        cache = self.cache
        kv_head_count, pool_size = cache.tensor.shape[2:4]
        shape = (kv_head_count, len(self.rows), self.model.config.num_attention_heads // kv_head_count, end)
        head_offsets = pool_size * torch.arange(kv_head_count).view(-1, 1, 1, 1)
        columns = head_offsets + cache.slots[:, None, :end].expand(shape[1:])
        mask = to_additive_mask(cache.build_mask(torch.tensor([end - 1]), end), torch.float32)[:, 0].expand(shape)
        row_starts = torch.arange(0, mask.numel() + 1, end)
        size = (len(row_starts) - 1, kv_head_count * pool_size)
        return torch.sparse_csr_tensor(row_starts, columns.flatten(), mask.flatten(), size, check_invariants=False)

    def _split_prefill(self, coordinates: Tensor, prompt_length: int) -> Iterable[Tensor]:
        return coordinates.split(PREFILL_CHUNK_TOKEN_COUNT)

    def _prefill_cache(self, prompts: Tensor) -> None:
        cache = self.cache
        for coordinates in self._split_prefill(cache.assign_prompt_slots(prompts), prompts.shape[1]):
            token_rows, token_columns = coordinates.unbind(1)
            rows, row_indices = token_rows.unique_consecutive(return_inverse=True)
            start = int(token_columns.min())
            end = int(token_columns.max()) + 1
            cache.new_slots = cache.slots[token_rows, token_columns]
            slots = cache.slots[rows, :end].clamp_max(cache.new_slots[-1])  # later slots are not yet written
            # A token of an earlier chunk gets an arbitrary query, whose output is discarded.
            query_indices = (slots[:, start:] - cache.new_slots[0]).clamp_min(0)
            mask = cache.build_mask(torch.arange(start, end, device=prompts.device), end, rows)
            output_indices = row_indices * (end - start) + token_columns - start
            attend = partial(_attend_dense, query_indices, slots, to_additive_mask(mask, torch.float32), output_indices)
            positions = cache.positions[token_rows, token_columns]
            self._run_forward(self.prefill_forward, prompts[token_rows, token_columns], positions, attend)

    def _run_forward(
        self, forward: Callable[..., Any], ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]
    ) -> Any:
        return forward(ids[:, None], None, positions[:, None], self.cache, use_cache=False, attend=attend)


def _attend_sparse(mask: Tensor, module: TinyGPTAttention, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend with one token of each row. Both products read the pool in place, and are faster than SDPA here."""
    q = q.view(len(q), len(keys), -1, module.head_dim).transpose(0, 1)  # (KV heads, B, heads that share a KV head, D)
    scores = torch.sparse.sampled_addmm(mask, q.flatten(0, 2), keys.flatten(0, 1).T, alpha=module.scaling)
    weights = scores.values().view(len(mask), -1).softmax(dim=-1).view(-1)
    row_starts = mask.crow_indices()[:-1]
    output = F.embedding_bag(
        mask.col_indices(), values.flatten(0, 1), row_starts, mode="sum", per_sample_weights=weights
    )
    return output.view(q.shape).transpose(0, 1)


def _attend_dense(
    query_indices: Tensor,
    slots: Tensor,
    mask: Tensor,
    output_indices: Tensor,
    module: TinyGPTAttention,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Attend with prompt tokens: gather them into padded rows, apply SDPA, and select the `output_indices`."""
    q = F.embedding(query_indices, q.flatten(1)).unflatten(2, (-1, module.head_dim)).transpose(1, 2)  # (B, H, T, D)
    key_indices = slots[:, None] + keys.shape[1] * torch.arange(len(keys), device=slots.device)[:, None]
    k = F.embedding(key_indices, keys.flatten(0, 1))
    v = F.embedding(key_indices, values.flatten(0, 1))
    output = F.scaled_dot_product_attention(q, k, v, mask, scale=module.scaling, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, output_indices)
