"""Causal attention with QK-norm and RoPE, in float32. Each task is one key-value head of one sequence.

As in FlashAttention (Dao et al. 2022), the attention weights stay in the cache, the backward pass recomputes them, and
blocks above the diagonal are skipped. They are stored as (keys, queries), so the softmax needs no sum across lanes.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinygpt.kernels.functions import ceil_divide, exp, sqrt, transpose
from tinygpt.kernels.jit import kernel
from tinygpt.kernels.simd import (
    LANES,
    Index,
    Matrix,
    Span,
    Value,
    Variable,
    allocate_scratch,
    broadcast,
    get_lane_indices,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    where,
)
from tinygpt.kernels.training.matmul import compute_tile

BLOCK_SIZE = 2 * LANES  # queries per block; head_dim must be a multiple of it
TILE_ROWS = LANES // 2
MASKED_SCORE = -1e30
QUERY_GAIN_ROW = 0
KEY_GAIN_ROW = 1

type HeadVector = list[Value]  # the head_dim values of one token in one head, held in registers


class _QueryBlock(NamedTuple):
    group_index: Value  # which of the query heads that share the task's key-value head
    first_query: Value
    query_count: Value
    key_count: Value  # the keys that the block attends to, rounded up to TILE_ROWS


def _list_spans(width: int) -> list[Span]:
    return [Span(start) for start in range(0, width, LANES)]


def _load_row(x: Matrix, row: Index, width: int) -> HeadVector:
    return [x[row, span] for span in _list_spans(width)]


def _store_row(out: Matrix, row: Index, x: HeadVector) -> None:
    for index, vector in enumerate(x):
        out[row, Span(index * LANES)] = vector


def _multiply_elements(x: HeadVector, y: HeadVector) -> HeadVector:
    return [x_vector * y_vector for x_vector, y_vector in zip(x, y, strict=True)]


def _scale_elements(x: HeadVector, scale: Value | float) -> HeadVector:
    return [vector * scale for vector in x]


def _compute_mean(x: HeadVector) -> Value:
    return reduce_lanes(sum(x[1:], x[0])) * (1 / (len(x) * LANES))


def _multiply_blocks(
    out: Matrix, a: Matrix, b: Matrix, row_count: Index, depth: Index, column_count: int, *, accumulate: bool = False
) -> None:
    for row in loop(0, row_count, TILE_ROWS):
        for column in loop(0, column_count, BLOCK_SIZE):
            tile = compute_tile(a.offset(row), b.offset(0, column), depth, TILE_ROWS, BLOCK_SIZE)
            destination = out.offset(row, column)
            for (i, j), vector in tile.items():
                destination[i, Span(j)] = destination[i, Span(j)] + vector if accumulate else vector


def _reduce_over_keys(
    key_count: Value, initial: float, combine: Callable[[Value, Value, Span], Value]
) -> dict[Span, Value]:
    """Apply `combine(accumulator, key, span)` over the keys, for each span of a block's queries."""
    accumulators = {span: Variable(broadcast(initial)) for span in _list_spans(BLOCK_SIZE)}
    for key in loop(0, key_count):
        for span, accumulator in accumulators.items():
            accumulator.value = combine(accumulator.value, key, span)
    return {span: accumulator.value for span, accumulator in accumulators.items()}


class _HeadTask:
    """One key-value head of one sequence, with the query heads that share it."""

    def __init__(
        self,
        task: Value,
        qkv: Matrix,
        gains: Matrix | None,
        cos: Matrix,
        sin: Matrix,
        length: Value,
        group_size: Value,
        kv_head_count: Value,
        eps: Value,
        head_dim: int,
    ) -> None:
        self.qkv = qkv
        self.gains = gains
        self.cos = cos
        self.sin = sin
        self.length = length
        self.group_size = group_size
        self.kv_head_count = kv_head_count
        self.eps = eps
        self.head_dim = head_dim
        self.kv_head = task % kv_head_count
        self.first_token = task // kv_head_count * length
        self.padded_length = ceil_divide(length, BLOCK_SIZE) * BLOCK_SIZE
        self.k = allocate_scratch(self.padded_length, head_dim)
        self.v = allocate_scratch(self.padded_length, head_dim)
        self.q = allocate_scratch(BLOCK_SIZE, head_dim)
        self.q_transposed = allocate_scratch(head_dim, BLOCK_SIZE)
        self.weights = allocate_scratch(self.padded_length, BLOCK_SIZE)
        for row in loop(0, self.padded_length):
            token = minimum(row, length - 1)  # padding repeats the last token, and the causal mask hides it
            _store_row(self.k, row, self.normalize_and_rotate(self.select_keys(qkv), token, KEY_GAIN_ROW))
            _store_row(self.v, row, _load_row(self.select_values(qkv), token, head_dim))

    def select_queries(self, x: Matrix, group_index: Value) -> Matrix:
        return x.offset(self.first_token, (self.kv_head * self.group_size + group_index) * self.head_dim)

    def select_keys(self, x: Matrix) -> Matrix:
        return x.offset(self.first_token, (self.kv_head_count * self.group_size + self.kv_head) * self.head_dim)

    def select_values(self, x: Matrix) -> Matrix:
        return self.select_keys(x).offset(0, self.kv_head_count * self.head_dim)

    def normalize_row(self, x: Matrix, token: Value) -> tuple[HeadVector, Value]:
        """Return the row divided by its RMS, and the inverse RMS."""
        row = _load_row(x, token, self.head_dim)
        scale = 1.0 / sqrt(_compute_mean(_multiply_elements(row, row)) + self.eps)
        return _scale_elements(row, scale), scale

    def apply_rope(self, x: HeadVector, token: Value, direction: float) -> HeadVector:
        half = len(x) // 2
        cos_terms = _multiply_elements(x, _load_row(self.cos, token, self.head_dim))
        sin_terms = _multiply_elements(x[half:] + x[:half], _load_row(self.sin, token, self.head_dim))
        return [cos_term + sin_term * direction for cos_term, sin_term in zip(cos_terms, sin_terms, strict=True)]

    def normalize_and_rotate(self, x: Matrix, token: Value, gain_row: int) -> HeadVector:
        if self.gains is None:
            return self.apply_rope(_load_row(x, token, self.head_dim), token, 1.0)
        normalized, _ = self.normalize_row(x, token)
        scaled = _multiply_elements(normalized, _load_row(self.gains, gain_row, self.head_dim))
        return self.apply_rope(scaled, token, 1.0)

    def normalize_and_rotate_backward(
        self, grad_output: HeadVector, x: Matrix, token: Value, gain_row: int, grad_gains: Matrix
    ) -> HeadVector:
        """Return the gradient of the input, and add that of the gain to `grad_gains`."""
        grad = self.apply_rope(grad_output, token, -1.0)
        if self.gains is None:
            return grad
        normalized, scale = self.normalize_row(x, token)
        for span, vector in zip(_list_spans(self.head_dim), _multiply_elements(grad, normalized), strict=True):
            grad_gains[gain_row, span] += vector
        grad = _multiply_elements(grad, _load_row(self.gains, gain_row, self.head_dim))
        projection = _compute_mean(_multiply_elements(grad, normalized))
        pairs = zip(grad, normalized, strict=True)
        return [(grad_vector - normalized_vector * projection) * scale for grad_vector, normalized_vector in pairs]

    def loop_query_blocks(self) -> Iterator[_QueryBlock]:
        """Fill `q` and `weights` for each block of queries."""
        for group_index in loop(0, self.group_size):
            for first_query in loop(0, self.length, BLOCK_SIZE):
                query_count = minimum(self.length - first_query, BLOCK_SIZE)
                for row in loop(0, BLOCK_SIZE):
                    token = minimum(first_query + row, self.length - 1)
                    q = self.normalize_and_rotate(self.select_queries(self.qkv, group_index), token, QUERY_GAIN_ROW)
                    _store_row(self.q, row, _scale_elements(q, self.head_dim**-0.5))
                transpose(self.q_transposed, self.q, BLOCK_SIZE, self.head_dim)
                key_count = ceil_divide(first_query + query_count, TILE_ROWS) * TILE_ROWS
                _multiply_blocks(self.weights, self.k, self.q_transposed, key_count, self.head_dim, BLOCK_SIZE)
                self.apply_causal_softmax(first_query, key_count)
                yield _QueryBlock(group_index, first_query, query_count, key_count)

    def apply_causal_softmax(self, first_query: Value, key_count: Value) -> None:
        weights = self.weights
        spans = _list_spans(BLOCK_SIZE)
        for key in loop(first_query, key_count):
            for span in spans:
                is_future_key = get_lane_indices() < key - first_query - span.start
                weights[key, span] = where(is_future_key, MASKED_SCORE, weights[key, span])
        max_scores = _reduce_over_keys(
            key_count, MASKED_SCORE, lambda max_score, key, span: maximum(weights[key, span], max_score)
        )

        def exponentiate_and_add(total: Value, key: Value, span: Span) -> Value:
            weight = exp(weights[key, span] - max_scores[span])
            weights[key, span] = weight
            return total + weight

        sums = _reduce_over_keys(key_count, 0.0, exponentiate_and_add)
        inverse_sums = {span: 1.0 / total for span, total in sums.items()}
        for key in loop(0, key_count):
            for span in spans:
                weights[key, span] *= inverse_sums[span]


@kernel
def _attention_forward(task: Value, out: Matrix, *inputs: Any, head_dim: int) -> None:
    head = _HeadTask(task, *inputs, head_dim=head_dim)  # type: ignore[misc]
    block_output = allocate_scratch(BLOCK_SIZE, head_dim)
    for group_index, first_query, query_count, key_count in head.loop_query_blocks():
        _multiply_blocks(block_output, head.weights.T, head.v, query_count, key_count, head_dim)
        for row in loop(0, query_count):
            _store_row(head.select_queries(out, group_index), first_query + row, _load_row(block_output, row, head_dim))


@kernel
def _attention_backward(
    task: Value, grad_qkv: Matrix, grad_gains: Matrix, grad_output: Matrix, *inputs: Any, head_dim: int
) -> None:
    head = _HeadTask(task, *inputs, head_dim=head_dim)  # type: ignore[misc]
    weights = head.weights
    grad_gains = grad_gains.offset(2 * task)
    grad_k = allocate_scratch(head.padded_length, head_dim)
    grad_v = allocate_scratch(head.padded_length, head_dim)
    grad_q = allocate_scratch(BLOCK_SIZE, head_dim)
    grad_block = allocate_scratch(BLOCK_SIZE, head_dim)
    grad_block_transposed = allocate_scratch(head_dim, BLOCK_SIZE)
    grad_scores = allocate_scratch(head.padded_length, BLOCK_SIZE)
    zeros = [broadcast(0.0)] * (head_dim // LANES)
    for token in loop(0, head.padded_length):
        _store_row(grad_k, token, zeros)
        _store_row(grad_v, token, zeros)
    for group_index, first_query, query_count, key_count in head.loop_query_blocks():
        for row in loop(0, BLOCK_SIZE):
            token = first_query + minimum(row, query_count - 1)
            _store_row(grad_block, row, _load_row(head.select_queries(grad_output, group_index), token, head_dim))
        transpose(grad_block_transposed, grad_block, BLOCK_SIZE, head_dim)
        _multiply_blocks(grad_scores, head.v, grad_block_transposed, key_count, head_dim, BLOCK_SIZE)
        mean_grads = _reduce_over_keys(
            key_count, 0.0, lambda total, key, span: total + weights[key, span] * grad_scores[key, span]
        )
        for key in loop(0, key_count):
            for span, mean_grad in mean_grads.items():
                grad_scores[key, span] = weights[key, span] * (grad_scores[key, span] - mean_grad)
        _multiply_blocks(grad_v, weights, grad_block, key_count, query_count, head_dim, accumulate=True)
        _multiply_blocks(grad_k, grad_scores, head.q, key_count, query_count, head_dim, accumulate=True)
        _multiply_blocks(grad_q, grad_scores.T, head.k, query_count, key_count, head_dim)
        for row in loop(0, query_count):
            grad = _scale_elements(_load_row(grad_q, row, head_dim), head_dim**-0.5)
            queries = head.select_queries(head.qkv, group_index)
            grad = head.normalize_and_rotate_backward(grad, queries, first_query + row, QUERY_GAIN_ROW, grad_gains)
            _store_row(head.select_queries(grad_qkv, group_index), first_query + row, grad)
    for token in loop(0, head.length):
        grad = _load_row(grad_k, token, head_dim)
        grad = head.normalize_and_rotate_backward(grad, head.select_keys(head.qkv), token, KEY_GAIN_ROW, grad_gains)
        _store_row(head.select_keys(grad_qkv), token, grad)
        _store_row(head.select_values(grad_qkv), token, _load_row(grad_v, token, head_dim))


class Attention(torch.autograd.Function):
    """`qkv` is (B, T, all queries, keys and values), `gains` is (2, D) for q and k, and `cos` and `sin` are (T, D)."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, gains: Tensor | None, cos: Tensor, sin: Tensor, group_size: int, eps: float
    ) -> Tensor:
        batch_size, length, qkv_width = qkv.shape
        head_dim = cos.shape[1]
        kv_head_count = qkv_width // head_dim // (group_size + 2)
        ctx.save_for_backward(qkv, gains, cos, sin)
        ctx.task_count = batch_size * kv_head_count
        ctx.scalars = (length, group_size, kv_head_count, eps)
        out = qkv.new_empty(batch_size, length, kv_head_count * group_size * head_dim, dtype=torch.float32)
        _attention_forward(ctx.task_count, out, qkv, gains, cos, sin, *ctx.scalars, head_dim=head_dim)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        qkv, gains, cos, sin = ctx.saved_tensors
        head_dim = cos.shape[1]
        grad_qkv = torch.empty_like(qkv)
        grad_gains = cos.new_zeros(ctx.task_count, 2, head_dim)
        inputs = (qkv, gains, cos, sin, *ctx.scalars)
        _attention_backward(ctx.task_count, grad_qkv, grad_gains, grad_output.contiguous(), *inputs, head_dim=head_dim)
        return grad_qkv, None if gains is None else grad_gains.sum(dim=0), None, None, None, None
