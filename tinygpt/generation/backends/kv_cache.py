"""The KV cache, and the positions and attention masks that follow from left padding."""

import math

import torch
from torch import Tensor

from configuration_tinygpt import TinyGPTConfig

CAPACITY_MULTIPLE = 256  # tokens


def to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `mask` is True and -inf elsewhere."""
    return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


class KVCache:
    """One tensor, written in place and reallocated when full.

    Rows are padded on the left. A token's position is the number of non-padding tokens before it, and it attends to
    those and to itself. So padding has position 0 and attends only to itself. Every decode step uses `positions`.
    """

    tensor: Tensor  # (B, layers, keys or values, H, capacity, D)
    positions: Tensor  # (B, capacity)

    def __init__(self, config: TinyGPTConfig, attention_mask: Tensor) -> None:
        self.config = config
        self.length = 0
        self.capacity = 0
        self.padding = (attention_mask == 0).sum(dim=1, keepdim=True)
        self.is_padded = bool(self.padding.any())
        self.layers: list[tuple[Tensor, ...]] = []  # views of `tensor`: each layer's keys and values

    def reserve(self, length: int, dtype: torch.dtype) -> None:
        """Ensure a capacity of at least `length` tokens."""
        if length <= self.capacity:
            return
        config = self.config
        self.capacity = math.ceil(max(length, 2 * self.length) / CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE
        assert config.num_key_value_heads and config.head_dim
        layer_shape = (2, config.num_key_value_heads, self.capacity, config.head_dim)
        tensor = self.padding.new_empty(len(self.padding), config.num_hidden_layers, *layer_shape, dtype=dtype)
        if self.length:
            tensor[..., : self.length, :] = self.tensor[..., : self.length, :]
        self._set_tensor(tensor)

    def _set_tensor(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.layers = [layer.unbind(1) for layer in tensor.unbind(1)]
        self.positions = self.compute_positions()

    def compute_positions(self) -> Tensor:
        return (torch.arange(self.capacity, device=self.padding.device) - self.padding).clamp_min(0)

    def build_mask(self, indices: Tensor, key_count: int, rows: Tensor | None = None) -> Tensor:
        """Return which keys the tokens at `indices` attend to, as (B, 1, T, S). `rows` defaults to all rows."""
        distance = indices[:, None] - torch.arange(key_count, device=indices.device)
        positions = self.positions if rows is None else self.positions[rows]
        return (distance >= 0) & (distance <= positions[:, None, indices, None])

    def update(self, k: Tensor, v: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        """Store one layer's new keys and values, and return all of that layer's keys and values."""
        keys, values = self.layers[layer_idx]
        start = self.length
        token_count = k.shape[2]
        keys.narrow(2, start, token_count).copy_(k)
        values.narrow(2, start, token_count).copy_(v)
        return keys.narrow(2, 0, start + token_count), values.narrow(2, 0, start + token_count)

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def keep_rows(self, source_rows: list[int]) -> None:
        """Make row `source_rows[i]` the new row i. Only the rows that move are copied."""
        for row, source_row in enumerate(source_rows):
            if row != source_row:
                self.tensor[row, ..., : self.length, :] = self.tensor[source_row, ..., : self.length, :]
        self.padding = self.padding[source_rows]
        self._set_tensor(self.tensor[: len(source_rows)])
