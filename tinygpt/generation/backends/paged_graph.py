"""The decode step for many prompts in float32 on a GPU: the paged KV cache, replayed as CUDA graphs.

A graph reads only the pool and a table of slots, so it serves every batch. The row count and the key count are padded
to powers of two, so that a few graphs cover all steps.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinygpt import TinyGPTAttention, TinyGPTForCausalLM
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.backends.fast_forward import ModuleFunction
from tinygpt.generation.backends.graph_runner import GraphRunner, check_logits
from tinygpt.generation.backends.kv_cache import to_additive_mask
from tinygpt.generation.backends.paged import PagedStep

MIN_ROW_BUCKET = 64  # a step with fewer rows is hardly faster
MIN_KEY_BUCKET = 32
MAX_PREFILL_TOKENS = 2**15  # in one forward pass
MAX_PREFILL_MASK_SIZE = 2**25  # elements


def round_up_to_bucket(count: int, minimum: int) -> int:
    return max(1 << (count - 1).bit_length(), minimum)


class PagedGraphStep(PagedStep):
    """The last slot of `pool` receives the keys and values of the rows that pad a bucket."""

    row_count_multiple = 1  # the buckets already limit the number of shapes

    def __init__(
        self,
        forward: ModuleFunction,
        pool: Tensor,
        max_new_tokens: int,
        model: TinyGPTForCausalLM,
        attention_mask: Tensor,
        runner: GraphRunner,
        max_row_count: int,
    ) -> None:
        super().__init__(forward, pool, max_new_tokens, model, attention_mask)
        self.runner = runner
        self.max_row_count = max_row_count
        self.scratch_slot = pool.shape[3] - 1
        self.row_indices = torch.arange(len(attention_mask), device=pool.device)  # `self.rows`, on the device

    def drop_rows(self, dropped_rows: set[int]) -> None:
        super().drop_rows(dropped_rows)
        self.row_indices = torch.tensor(self.rows, device=self.row_indices.device)

    def _split_prefill(self, coordinates: Tensor, prompt_length: int) -> Iterator[Tensor]:
        """Split by rows, because the attention mask grows with the row count even if the rows share most tokens."""
        max_rows = max(1, min(MAX_PREFILL_TOKENS // prompt_length, MAX_PREFILL_MASK_SIZE // prompt_length**2))
        chunk_sizes = (coordinates[:, 0] // max_rows).unique_consecutive(return_counts=True)[1]
        for chunk in coordinates.split(chunk_sizes.tolist()):
            yield from chunk.split(MAX_PREFILL_TOKENS)

    def _decode_token(self, ids: Tensor, end: int) -> Tensor:
        """Nothing here waits for the device, so the host can prepare a step while the previous one runs."""
        cache = self.cache
        row_count = len(self.rows)
        row_padding = min(round_up_to_bucket(row_count, MIN_ROW_BUCKET), self.max_row_count) - row_count
        key_count = round_up_to_bucket(end, MIN_KEY_BUCKET)
        mask = cache.build_mask(torch.arange(end - 1, end, device=ids.device), key_count)
        # Padding points to slot 0, which always holds finite values.
        inputs = [
            F.pad(ids[:, end - 1][self.row_indices], (0, row_padding)),
            F.pad(cache.positions[:, end - 1], (0, row_padding)),
            F.pad(cache.slots[:, end - 1], (0, row_padding), value=self.scratch_slot),
            F.pad(cache.slots[:, :end], (0, key_count - end, 0, row_padding)),
            F.pad(to_additive_mask(mask[:, 0, 0], torch.float32), (0, 0, 0, row_padding)),
        ]
        logits = self.runner.run_step(self._run_static_step, inputs, partial(self._run_static_step, *inputs))
        return logits[:, :row_count]

    def _run_static_step(
        self, new_ids: Tensor, positions: Tensor, new_slots: Tensor, slots: Tensor, mask: Tensor
    ) -> Tensor:
        config = self.model.config
        kv_head_count, pool_size = self.cache.tensor.shape[2:4]
        head_offsets = pool_size * torch.arange(kv_head_count, device=slots.device)
        key_indices = slots[:, None] + head_offsets[:, None]  # (B, KV heads, S)
        group_size = config.num_attention_heads // kv_head_count
        value_indices = key_indices[:, :, None].expand(-1, -1, group_size, -1).flatten(0, 2).contiguous()
        attend = partial(_attend_gathered, key_indices, value_indices, mask[:, None, None])
        self.cache.new_slots = new_slots
        return self._run_forward(self.forward, new_ids, positions, attend).logits.transpose(0, 1)


def _attend_gathered(
    key_indices: Tensor,
    value_indices: Tensor,
    mask: Tensor,
    module: TinyGPTAttention,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Attend with one token of each row. The keys are gathered from the pool, and the values are summed in place."""
    q = q.reshape(len(q), len(keys), -1, module.head_dim)  # (B, KV heads, heads that share a KV head, D)
    scores = q @ F.embedding(key_indices, keys.flatten(0, 1)).mT
    weights = mask.add(scores, alpha=module.scaling).softmax(dim=-1).flatten(0, 2)
    return F.embedding_bag(value_indices, values.flatten(0, 1), mode="sum", per_sample_weights=weights).view(q.shape)


def check_against_eager(step: PagedGraphStep, attention_mask: Tensor) -> None:
    """Raise unless `step` matches the eager step with padding, a shared prefix, a dropped row and a replayed graph."""
    model = step.model
    row_count, prompt_length = attention_mask.shape
    ids = torch.arange(row_count * (prompt_length + 1), device=model.device).view(row_count, -1)
    ids[:, 0] = 0
    ids %= model.config.vocab_size
    eager_step = DecodeStep(model, attention_mask)
    check_logits(step(ids, prompt_length), eager_step(ids, prompt_length))
    step.drop_rows({0})
    eager_step.drop_rows({0})
    check_logits(step(ids, prompt_length + 1), eager_step(ids, prompt_length + 1))
