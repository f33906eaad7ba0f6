"""The kernel of each graph operation. It takes a Context, then the node's output and inputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from tinygpt.kernels.decoding.graph import Op
from tinygpt.kernels.decoding.matmul import multiply_transposed, multiply_transposed_int8
from tinygpt.kernels.decoding.records import Operand, Step
from tinygpt.kernels.functions import MIN_EXPONENT, compute_inverse_rms, exp, sigmoid
from tinygpt.kernels.simd import (
    FLOAT,
    INT64,
    LANES,
    Matrix,
    Span,
    Value,
    Variable,
    allocate_scratch,
    broadcast,
    call_function,
    cast,
    if_then,
    loop,
    loop_spans,
    make_matrix,
    maximum,
    minimum,
    reduce_lanes,
    where,
)

KEYS_PER_ITERATION = 4  # attention reads and writes its output once for this many keys


@dataclass(frozen=True)
class Context:
    step: Step[Value]
    scalar: Value
    layer: Value
    partition: Value
    partition_count: Value
    error_flag: Matrix

    def get_partition_range(self, item_count: Value) -> tuple[Value, Value]:
        start = item_count * self.partition // self.partition_count
        stop = item_count * (self.partition + 1) // self.partition_count
        return start, stop

    def get_cached_head(self, batch_row: Value, kv_head: Value) -> tuple[Matrix, Matrix]:
        """Return one head's keys and values in the KV cache, each (capacity, head_dim)."""
        step = self.step
        cache = make_matrix(step.cache_address, torch.float32, step.head_dim)
        first_head = (batch_row * step.layer_count + self.layer) * 2 * step.kv_head_count
        keys = cache.offset((first_head + kv_head) * step.capacity)
        return keys, keys.offset(step.kv_head_count * step.capacity)


def locate_token(step: Step[Value], token: Value) -> tuple[Value, Value]:
    """Return a new token's batch row and its index in the sequence."""
    return token % step.batch_size, step.start + token // step.batch_size


def load_position(step: Step[Value], batch_row: Value, index: Value) -> Value:
    return make_matrix(step.positions_address, torch.int64, step.capacity)[batch_row, index]


def _loop_columns(width: Value) -> Iterator[Span | Value]:
    """As `loop_spans`, but the remainder is scalar, which is faster than a masked store for very narrow rows."""
    vectorized_width = width // LANES * LANES
    yield from map(Span, loop(0, vectorized_width, LANES))
    yield from loop(vectorized_width, width)


def _copy_row(out: Matrix, x: Matrix, width: Value) -> None:
    for column in _loop_columns(width):
        out[0, column] = x[0, column]


def _reshape(x: Operand, width: Value) -> Operand:
    return replace(x, row_stride=width, row_count=x.row_count * x.width // width, width=width)


def look_up_embedding(context: Context, out: Operand, ids: Operand, table: Operand) -> None:
    """An id outside the table sets the error flag and reads row 0."""
    for row in loop(0, out.row_count):
        token_id = ids[row, 0]
        is_valid = (token_id >= 0) & (token_id < table.row_count)
        with if_then(~is_valid):
            context.error_flag[0, 0] = cast(1, INT64)
        _copy_row(out.offset(row), table.offset(cast(where(is_valid, token_id, 0), INT64)), table.width)


def apply_linear(context: Context, out: Operand, x: Operand, weight: Operand) -> None:
    start, stop = context.get_partition_range(weight.row_count)
    last_rows = x.offset(x.row_count - out.row_count)  # the logits can have fewer rows than `x`
    multiply_transposed(out, last_rows, weight, out.row_count, x.width, start, stop)


def apply_linear_int8(context: Context, out: Operand, x: Operand, weight: Operand, scales_and_offsets: Operand) -> None:
    start, stop = context.get_partition_range(weight.row_count)
    last_rows = x.offset(x.row_count - out.row_count)
    multiply_transposed_int8(out, last_rows, weight, scales_and_offsets, start, stop)


def apply_rms_norm(context: Context, out: Operand, x: Operand, gain: Operand) -> None:
    out = _reshape(out, gain.width)
    x = _reshape(x, gain.width)
    for row in loop(0, out.row_count):
        scale = compute_inverse_rms(x, row, gain.width, context.scalar)
        for span in loop_spans(gain.width):
            out[row, span] = x[row, span] * scale * gain[0, span]


def apply_layer_norm(context: Context, out: Operand, x: Operand, gain: Operand) -> None:
    out = _reshape(out, gain.width)
    x = _reshape(x, gain.width)
    for row in loop(0, out.row_count):
        total = Variable(broadcast(0.0))
        for span in loop_spans(gain.width):
            total.value += x[row, span]
        mean = reduce_lanes(total.value) / gain.width
        for span in loop_spans(gain.width):
            out[row, span] = x[row, span] - mean
    apply_rms_norm(context, out, out, gain)


def update_kv_cache(context: Context, out: Operand, q: Operand, k: Operand, v: Operand) -> None:
    step = context.step
    for token in loop(0, step.token_count):
        batch_row, index = locate_token(step, token)
        for kv_head in loop(0, step.kv_head_count):
            for cached, new in zip(context.get_cached_head(batch_row, kv_head), (k, v), strict=True):
                _copy_row(cached.offset(index), new.offset(token, kv_head * step.head_dim), step.head_dim)


def _exponentiate_scores(scores: Matrix, key_count: Value, scale: Value) -> Value:
    """Replace the scores with unnormalized softmax weights, followed by zeros. Return the inverse of their sum."""
    scores[0, Span(key_count)] = broadcast(-math.inf)
    max_scores = Variable(broadcast(-math.inf))
    for key in loop(0, key_count, LANES):
        max_scores.value = maximum(scores[0, Span(key)], max_scores.value)
    max_score = reduce_lanes(max_scores.value, maximum)
    total = Variable(broadcast(0.0))
    for key in loop(0, key_count, LANES):
        weights = exp((scores[0, Span(key)] - max_score) * scale)
        scores[0, Span(key)] = weights
        total.value += weights
    return 1.0 / reduce_lanes(total.value)


def _sum_weighted_values(total: Matrix, weights: Matrix, values: Matrix, key_count: Value, head_dim: Value) -> None:
    """total = weights @ values[:key_count]. `total` is padded to full vectors, and `weights` with zeros."""
    for column in loop(0, head_dim, LANES):
        total[0, Span(column)] = broadcast(0.0)
    for first_key in loop(0, key_count, KEYS_PER_ITERATION):
        keys = [first_key + index for index in range(KEYS_PER_ITERATION)]
        key_weights = [broadcast(weights[0, key]) for key in keys]
        value_rows = [values.offset(minimum(key, key_count - 1)) for key in keys]
        for span in loop_spans(head_dim):
            partial_sum = total[0, Span(span.start)]
            for weight, value_row in zip(key_weights, value_rows, strict=True):
                partial_sum += weight * value_row[0, span]
            total[0, Span(span.start)] = partial_sum


def apply_attention(context: Context, out: Operand, q: Operand) -> None:
    """Causal attention over the KV cache, partitioned by (head, token) pairs."""
    step = context.step
    head_count = q.width // step.head_dim
    scores = allocate_scratch(1, step.capacity + LANES)
    weighted_sum = allocate_scratch(1, step.head_dim + LANES)
    for pair in loop(*context.get_partition_range(head_count * step.token_count)):
        head = pair // step.token_count
        token = pair % step.token_count
        batch_row, index = locate_token(step, token)
        keys, values = context.get_cached_head(batch_row, head * step.kv_head_count // head_count)
        key_count = load_position(step, batch_row, index) + 1
        first_key = index + 1 - key_count  # the keys before it are padding
        query = q.offset(token, head * step.head_dim)
        multiply_transposed(scores, query, keys.offset(first_key), 1, step.head_dim, 0, key_count)
        inverse_sum = _exponentiate_scores(scores, key_count, context.scalar)
        _sum_weighted_values(weighted_sum, scores, values.offset(first_key), key_count, step.head_dim)
        head_output = out.offset(token, head * step.head_dim)
        for span in loop_spans(step.head_dim):
            head_output[0, span] = weighted_sum[0, Span(span.start)] * inverse_sum


def gather_columns(context: Context, out: Operand, x: Operand, y: Operand, indices: Operand) -> None:
    """out = concatenate(x, y)[:, indices]"""
    concatenated = allocate_scratch(1, x.width + y.width)
    for row in loop(0, out.row_count):
        _copy_row(concatenated, x.offset(row), x.width)
        _copy_row(concatenated.offset(0, x.width), y.offset(row), y.width)
        for column in loop(0, out.width):
            out[row, column] = concatenated[0, indices.view(torch.int64)[0, column]]


def _define_binary_kernel(combine: Callable[[Value, Value], Value]) -> Callable[..., None]:
    def apply_binary(context: Context, out: Operand, x: Operand, y: Operand) -> None:
        """A narrower `y` is repeated along each row."""
        for row in loop(0, out.row_count):
            for repetition in loop(0, out.width // y.width):
                out_segment = out.offset(row, repetition * y.width)
                x_segment = x.offset(row, repetition * y.width)
                for column in _loop_columns(y.width):
                    out_segment[0, column] = combine(x_segment[0, column], y[row, column])

    return apply_binary


def _define_unary_kernel(function: Callable[[Value], Value], is_vectorized: bool = True) -> Callable[..., None]:
    def apply_unary(context: Context, out: Operand, x: Operand) -> None:
        element_count = out.row_count * out.width
        for column in loop_spans(element_count) if is_vectorized else loop(0, element_count):
            out[0, column] = function(x[0, column])

    return apply_unary


def _multiply_by_sigmoid(x: Value, gate: Value) -> Value:
    return where(gate < MIN_EXPONENT, 0.0, x * sigmoid(gate))


def _gelu_tanh(x: Value) -> Value:
    """Uses (1 + tanh(y)) / 2 = sigmoid(2y)."""
    return _multiply_by_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def _gelu(x: Value) -> Value:
    return x * 0.5 * (1.0 + call_function("erff", FLOAT, x * math.sqrt(0.5)))


KERNELS: dict[Op, Callable[..., None]] = {
    Op.EMBEDDING: look_up_embedding,
    Op.LINEAR: apply_linear,
    Op.LINEAR_INT8: apply_linear_int8,
    Op.RMS_NORM: apply_rms_norm,
    Op.LAYER_NORM: apply_layer_norm,
    Op.ATTENTION: apply_attention,
    Op.GATHER: gather_columns,
    Op.ADD: _define_binary_kernel(Value.__add__),
    Op.MUL: _define_binary_kernel(Value.__mul__),
    Op.SILU: _define_unary_kernel(lambda x: _multiply_by_sigmoid(x, x)),
    Op.GELU_TANH: _define_unary_kernel(_gelu_tanh),
    Op.RELU: _define_unary_kernel(lambda x: where(x < 0.0, 0.0, x)),
    Op.GELU: _define_unary_kernel(_gelu, is_vectorized=False),
    Op.COS: _define_unary_kernel(lambda x: call_function("cosf", FLOAT, x), is_vectorized=False),
    Op.SIN: _define_unary_kernel(lambda x: call_function("sinf", FLOAT, x), is_vectorized=False),
}
