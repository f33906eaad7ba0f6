"""Batches of model inputs, built from stored tokens. Targets are shifted here, and nowhere else."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.bpe_dropout import BPEDropout

IGNORE_INDEX = -100
MAX_POOL_STEPS = 64  # the conversations of this many steps are sorted by length together, to minimize padding
PARTITION_ROWS = 16  # augmented rows per step that are generated and sorted together, whatever the world size
PADDED_BUCKET_BITS = 5  # a padded size has this many significant bits: 16 sizes between two powers of two
TARGET_COUNT_MULTIPLE = 32
PACKED_BUCKETS = 32  # a packed row's length is a multiple of 1/32 of the next power of two
MIN_PACKED_BUCKET = 64
# The last element of a generator's seed, which keeps the random streams of one step or pool independent.
POOL_STREAM = 1
BPE_DROPOUT_STREAM = 2


@dataclass(frozen=True)
class Batch:
    """Windows of text, or right-padded conversations. Attention is causal, so the padding needs no mask."""

    input_ids: Tensor  # (B, T)
    targets: Tensor  # (B, T), or (1, N) for the N `logit_positions`
    token_count: int  # without the padding
    logit_positions: Tensor | None = None  # in the flattened batch; a prompt's tokens need no logits
    token_indices: Tensor | None = None  # each token's index in the run, which selects its dropout mask
    vocabulary: Tensor | None = None  # under a sampled softmax, the ids that get logits; `targets` index into it
    logit_bias: Tensor | None = None  # for each of those ids, the log of its inverse sampling probability
    position_ids: Tensor | None = None  # in a packed row, each token's position in its own sequence
    sequence_boundaries: Tensor | None = None  # in a packed row, each sequence's start, then the row's length

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum())

    def to(self, device: torch.device) -> Batch:
        def move_tensor(tensor: Tensor) -> Tensor:
            if device.type != "cuda" or tensor.is_cuda:
                return tensor.to(device)
            return tensor.pin_memory().to(device, non_blocking=True)

        tensors = {name: move_tensor(tensor) for name, tensor in self.get_tensors().items()}
        return replace(self, **tensors)  # type: ignore[arg-type]


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, np.int64))


def _to_padded_tensor(values: np.ndarray, length: int, padding_value: int = 0) -> Tensor:
    padded = np.full(length, padding_value, np.int64)
    padded[: len(values)] = values
    return torch.from_numpy(padded)


def _round_up_to_bucket(size: int, min_multiple: int) -> int:
    """Return one of a few recurring sizes, since libraries tune a matmul for each new shape."""
    return size + -size % max(min_multiple, 2 ** (size.bit_length() - PADDED_BUCKET_BITS))


def pad_rows(tokens: Tokens, spans: np.ndarray, context: int, first_token_indices: np.ndarray | None = None) -> Batch:
    """Return a batch with one row for each (start, end) of `spans`."""
    assert tokens.loss_mask is not None
    starts = spans[:, :1]
    lengths = spans[:, 1:2] - starts - 1
    columns = np.arange(min(_round_up_to_bucket(int(lengths.max()), 1), context))
    indices = starts + np.minimum(columns, lengths - 1)
    supervised = np.flatnonzero(tokens.loss_mask[indices + 1] & (columns < lengths))
    target_length = _round_up_to_bucket(max(len(supervised), 1), TARGET_COUNT_MULTIPLE)
    token_indices = None
    if first_token_indices is not None:
        token_indices = _to_tensor(first_token_indices[:, None] + columns).flatten()
    return Batch(
        input_ids=_to_tensor(tokens.ids[indices]),
        targets=_to_padded_tensor(tokens.ids[indices.ravel()[supervised] + 1], target_length, IGNORE_INDEX)[None],
        token_count=int(lengths.sum()),
        logit_positions=_to_padded_tensor(supervised, target_length),
        token_indices=token_indices,
    )


def pack_rows(tokens: Tokens, spans: np.ndarray, context: int, first_token_indices: np.ndarray | None = None) -> Batch:
    """Concatenate the stored conversations of `spans` into one row, in one of a few recurring shapes."""
    assert tokens.loss_mask is not None
    lengths = spans[:, 1] - spans[:, 0] - 1
    ends = lengths.cumsum()
    token_count = int(ends[-1])
    bucket_size = max(MIN_PACKED_BUCKET, 2 ** token_count.bit_length() // PACKED_BUCKETS)
    row_length = token_count + -token_count % bucket_size
    positions = np.arange(token_count) - np.repeat(ends - lengths, lengths)
    indices = np.repeat(spans[:, 0], lengths) + positions
    supervised = np.flatnonzero(tokens.loss_mask[indices + 1])
    target_length = min(len(supervised) + -len(supervised) % (2 * bucket_size) or bucket_size, row_length)
    # The padding at the row's end forms sequences of its own, so that attention writes finite values there.
    padding_ends = np.minimum(token_count + context * np.arange(1, bucket_size // context + 2), row_length)
    token_indices = None
    if first_token_indices is not None:
        token_indices = _to_padded_tensor(np.repeat(first_token_indices, lengths) + positions, row_length)
    return Batch(
        input_ids=_to_padded_tensor(tokens.ids[indices], row_length)[None],
        targets=_to_padded_tensor(tokens.ids[indices[supervised] + 1], target_length, IGNORE_INDEX)[None],
        token_count=token_count,
        logit_positions=_to_padded_tensor(supervised, target_length),
        token_indices=token_indices,
        position_ids=_to_padded_tensor(positions, row_length)[None],
        sequence_boundaries=_to_tensor(np.concatenate([[0], ends, padding_ends])).int(),
    )


def balance_by_length(lengths: np.ndarray, group_count: int) -> list[np.ndarray]:
    """Split row indices into groups of equal size and nearly equal total length, assigning the longest rows first."""
    if group_count == 1:
        return [np.arange(len(lengths))]
    order = np.argsort(-lengths, kind="stable")
    totals = np.zeros(group_count, np.int64)
    group_indices = np.empty(len(lengths), np.int64)
    for start in range(0, len(order), group_count):
        rows = order[start : start + group_count]
        shortest_groups = totals.argsort(kind="stable")[: len(rows)]
        group_indices[rows] = shortest_groups
        totals[shortest_groups] += lengths[rows]
    return [np.flatnonzero(group_indices == index) for index in range(group_count)]


def group_by_length(lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Split row indices into groups of similar length and at most `max_tokens` padded tokens, or of one row."""
    order = np.argsort(-lengths, kind="stable")
    groups = []
    while len(order):
        row_count = max(1, max_tokens // int(lengths[order[0]]))
        groups.append(order[:row_count])
        order = order[row_count:]
    return groups


def _select_rank_rows(lengths: np.ndarray, rank: int, world_size: int) -> np.ndarray:
    """Return `rank`'s row indices. Rows are assigned by length to ranks 0, 1, ..., 1, 0, which balances the totals."""
    order = np.argsort(-lengths, kind="stable")
    period = 2 * world_size
    return np.sort(np.concatenate([order[rank::period], order[period - 1 - rank :: period]]))


def _split_range(length: int, part_count: int) -> list[range]:
    """Split `range(length)` into consecutive parts whose sizes differ by at most 1."""
    return [range(*bounds) for bounds in pairwise(index * length // part_count for index in range(part_count + 1))]


class TrainingBatches:
    """The training batches. A step's batch is a function of the seed and the step, so there is no state to save.

    Each rank builds only its own rows. `augment(row_indices, context, seed)` returns variants of conversations, and
    `bpe_dropout` retokenizes windows of text.
    """

    def __init__(
        self,
        tokens: Tokens,
        context: int,
        batch_size: int,
        seed: int,
        augment: Callable[[np.ndarray, int, int], Tokens] | None = None,
        bpe_dropout: BPEDropout | None = None,
        balances_lengths: bool = False,
    ) -> None:
        self.tokens = tokens
        self.context = context
        self.batch_size = batch_size
        self.seed = seed
        self.augment = augment
        self.bpe_dropout = bpe_dropout
        self.balances_lengths = balances_lengths  # each step gets about the same number of tokens
        self.packs_rows = False
        self.is_chat = tokens.loss_mask is not None
        self.rows_per_epoch = len(tokens.rows) if self.is_chat else math.ceil(len(tokens.ids) / context)
        self.steps_per_pool = min(MAX_POOL_STEPS, math.ceil(self.rows_per_epoch / batch_size))
        self._get_epoch_order = lru_cache(maxsize=2)(self._shuffle_epoch)
        self._get_stored_pool = lru_cache(maxsize=1)(self._build_stored_pool)
        self._get_augmented_pool = lru_cache(maxsize=1)(self._build_augmented_pool)

    def build_micro_batches(
        self,
        step: int,
        max_tokens: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        window_length: int | None = None,
        split_probability: float = 0.0,
    ) -> list[Batch]:
        """Return `rank`'s rows of the step's batch, in micro-batches of at most `max_tokens`. There may be none.

        Text is cut into rows of `window_length` tokens, by default the context, after BPE-dropout with
        `split_probability`.
        """
        rows = _split_range(self.batch_size, world_size)[rank]
        if not self.is_chat:
            return self._build_text_batches(step, rows, max_tokens, window_length or self.context, split_probability)

        pool_index, pool_step = divmod(step, self.steps_per_pool)
        if self.augment:
            if not rows:
                return []
            tokens, pool = self._get_augmented_pool(pool_index, rows)
            return self._build_chat_batches(step, np.array(rows), tokens, pool[pool_step], max_tokens)
        # Stored lengths are known to every rank, so the ranks can get equal token counts.
        spans = self._get_stored_pool(pool_index)[pool_step]
        row_indices = _select_rank_rows(spans[:, 1] - spans[:, 0], rank, world_size)
        return self._build_chat_batches(step, row_indices, self.tokens, spans[row_indices], max_tokens)

    def _build_text_batches(
        self, step: int, rows: range, max_tokens: int, window_length: int, split_probability: float
    ) -> list[Batch]:
        if not rows:
            return []
        first_row = step * self.batch_size + rows.start
        starts = self._get_rows(first_row, len(rows))
        # The stream wraps around, so that its first and last tokens are trained on as often as any.
        ids = self.tokens.ids.take(starts[:, None] + np.arange(self.context + 1), mode="wrap")
        if self.bpe_dropout and split_probability:
            bit_generator = np.random.PCG64([self.seed, step, BPE_DROPOUT_STREAM])
            bit_generator.advance(rows.start * ids.shape[1])  # skips the lower ranks' draws, one per token
            ids = self.bpe_dropout(ids, split_probability, np.random.Generator(bit_generator))
        token_indices = first_row * self.context + np.arange(len(rows) * self.context).reshape(len(rows), -1)
        batch_count = math.ceil(len(rows) / max(1, max_tokens // self.context))
        return [
            Batch(
                input_ids=_to_tensor(ids[group, :-1]).view(-1, window_length),
                targets=_to_tensor(ids[group, 1:]).view(-1, window_length),
                token_count=len(group) * self.context,
                token_indices=_to_tensor(token_indices[group]).flatten(),
            )
            for group in np.array_split(np.arange(len(rows)), batch_count)
        ]

    def _build_chat_batches(
        self, step: int, row_indices: np.ndarray, tokens: Tokens, spans: np.ndarray, max_tokens: int
    ) -> list[Batch]:
        """Pack or pad `spans`, which are the rows `row_indices` of the step's batch."""
        first_token_indices = (step * self.batch_size + row_indices) * self.context
        lengths = spans[:, 1] - spans[:, 0]
        if self.packs_rows:
            collate_rows = pack_rows
            groups = balance_by_length(lengths, min(math.ceil(lengths.sum() / max_tokens), len(spans)) or 1)
        else:
            collate_rows = pad_rows
            groups = group_by_length(lengths, max_tokens)
        return [
            collate_rows(tokens, spans[group], self.context, first_token_indices[group])
            for group in groups
            if len(group)
        ]

    def _get_rows(self, first_row: int, row_count: int) -> np.ndarray:
        """Return the conversation index, or the window's start, of consecutive rows of the run."""
        first_epoch, offset = divmod(first_row, self.rows_per_epoch)
        parts: list[np.ndarray] = []
        for start in range(-offset, row_count, self.rows_per_epoch):
            order = self._get_epoch_order(first_epoch + len(parts))
            parts.append(order[max(-start, 0) : row_count - start])
        return np.concatenate(parts)

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return every row once. Windows get a new offset in each epoch, so that epochs differ."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.rows_per_epoch)
        return order if self.is_chat else order * self.context + rng.integers(self.context)

    def _build_stored_pool(self, pool_index: int) -> np.ndarray:
        """Return the spans of a pool's conversations: (steps, batch size, 3)."""
        row_count = self.steps_per_pool * self.batch_size
        tokens = self.tokens.select_rows(self._get_rows(pool_index * row_count, row_count))
        return self._assign_to_steps(tokens, pool_index)

    def _build_augmented_pool(self, pool_index: int, rows: range) -> tuple[Tokens, np.ndarray]:
        """Return the variants in `rows` of each of a pool's batches, and their spans: (steps, len(rows), 3).

        A variant's length is unknown until it is built. So a batch consists of fixed partitions, each augmented and
        sorted separately, and a rank builds only those that overlap `rows`.
        """
        assert self.augment
        partitions = _split_range(self.batch_size, max(1, self.batch_size // PARTITION_ROWS))
        partitions = [
            partition for partition in partitions if partition.start < rows.stop and rows.start < partition.stop
        ]
        ids, loss_masks, spans = [], [], []
        token_offset = 0
        for partition in partitions:
            first_row = (pool_index * self.batch_size + partition.start) * self.steps_per_pool
            seed = int(np.random.default_rng([self.seed, first_row, POOL_STREAM]).integers(2**62))
            tokens = self.augment(self._get_rows(first_row, len(partition) * self.steps_per_pool), self.context, seed)
            assert tokens.loss_mask is not None
            ids.append(tokens.ids)
            loss_masks.append(tokens.loss_mask)
            spans.append(self._assign_to_steps(tokens, pool_index) + np.array([token_offset, token_offset, 0]))
            token_offset += len(tokens.ids)
        pool = np.concatenate(spans, axis=1)[:, np.array(rows) - partitions[0].start]
        tokens = Tokens(np.concatenate(ids), pool.reshape(-1, 3), self.tokens.separator_ids, np.concatenate(loss_masks))
        return tokens, pool

    def _assign_to_steps(self, tokens: Tokens, pool_index: int) -> np.ndarray:
        """Return the spans of `tokens`, grouped by length and in a pool's order of steps: (steps, rows per step, 3)."""
        if self.balances_lengths:
            order = np.concatenate(balance_by_length(tokens.lengths, self.steps_per_pool))
        else:
            order = tokens.lengths.argsort(kind="stable")
        rng = np.random.default_rng([self.seed, pool_index, POOL_STREAM])
        return rng.permutation(tokens.rows[order].reshape(self.steps_per_pool, -1, 3))


def iterate_scoring_batches(tokens: Tokens, context: int, max_tokens: int) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yield batches that have each token of the text, or of the answers, as a target once.

    Windows do not overlap. Each batch comes with the indices of its targets in `tokens.ids`.
    """
    if tokens.loss_mask is not None:
        spans = np.array(
            [
                (window_start, min(window_start + context + 1, end))
                for start, end, _ in tokens.rows
                for window_start in range(start, end - 1, context)
            ]
        )
        for group in group_by_length(spans[:, 1] - spans[:, 0], max_tokens):
            batch = pad_rows(tokens, spans[group], context)
            assert batch.logit_positions is not None
            rows, columns = np.divmod(batch.logit_positions.numpy(), batch.input_ids.shape[1])
            yield batch, spans[group][rows, 0] + columns + 1
        return
    target_count = len(tokens.ids) - 1
    full_windows_end = target_count - target_count % context
    stride = max(1, max_tokens // context) * context
    ranges = [(start, min(start + stride, full_windows_end)) for start in range(0, full_windows_end, stride)]
    if target_count > full_windows_end:
        ranges.append((full_windows_end, target_count))
    for start, end in ranges:
        ids = _to_tensor(tokens.ids[start : end + 1])
        window_length = min(context, end - start)
        is_separator = torch.isin(ids[1:], torch.tensor(tokens.separator_ids))  # it has no bytes, so it is not scored
        targets = ids[1:].masked_fill(is_separator, IGNORE_INDEX)
        batch = Batch(ids[:-1].view(-1, window_length), targets.view(-1, window_length), end - start)
        yield batch, np.arange(start, end) + 1
