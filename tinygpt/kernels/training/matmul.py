"""Matrix multiplication that rounds its operands while packing them, so casts and transposes need no separate pass.

The blocking is Goto and van de Geijn's: a panel of `b` stays in the cache while a tile of the result stays in
registers. A 32-bit word holds one float32 or two 16-bit numbers, and one instruction multiplies and adds both pairs.

int16 gives that doubled throughput to a CPU without bf16. Each row of `a` and column of `b` is scaled to a norm just
under 2^15. By the Cauchy-Schwarz inequality no sum can then overflow, and the rounding error is smaller than bf16's.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from tinygpt.kernels.functions import ceil_divide, dot_int16_pairs, sqrt, transpose
from tinygpt.kernels.jit import kernel
from tinygpt.kernels.simd import (
    CPU_CAPABILITY,
    FLOAT_VECTOR,
    INT16_PAIR_VECTOR,
    INT32_VECTOR,
    LANES,
    Index,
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
    minimum,
    reduce_lanes,
    round_to_16_bits,
    where,
)

# A tile of TILE_ROWS x PANEL_WIDTH occupies three quarters of the registers.
TILE_ROWS = 6
PANEL_WIDTH = 64 if LANES == 16 else 16
MAX_ROWS_PER_TASK = 96  # of `a`
PACKED_COLUMNS_PER_TASK = 64  # of `b`
BLOCK_DEPTH = 256  # words of the inner dimension per block
INT16_NORM = 32_000.0


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT_PAIR_VECTOR = ir.VectorType(_BFloatType(), 2 * LANES)


def _multiply_add(total: Value, x: Value, y: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return total + x.view(FLOAT_VECTOR) * y.view(FLOAT_VECTOR)
    if dtype == torch.int16:
        return total + dot_int16_pairs(x.view(INT16_PAIR_VECTOR), y.view(INT16_PAIR_VECTOR))
    intrinsic = "llvm.x86.avx512bf16.dpbf16ps.512"
    return call_function(intrinsic, FLOAT_VECTOR, total, x.view(BFLOAT_PAIR_VECTOR), y.view(BFLOAT_PAIR_VECTOR))


def compute_tile(
    a: Matrix, b: Matrix, depth: Index, row_count: int, column_count: int, dtype: torch.dtype = torch.float32
) -> dict[tuple[int, int], Value]:
    """Return a[:row_count, :depth] @ b[:depth, :column_count] as vectors, keyed by (row, first column)."""
    columns = range(0, column_count, LANES)
    zeros = cast(0, INT32_VECTOR if dtype == torch.int16 else FLOAT_VECTOR)
    accumulators = {(row, column): Variable(zeros) for row in range(row_count) for column in columns}
    for k in loop(0, depth):
        b_vectors = {column: b[k, Span(column)] for column in columns}
        for row in range(row_count):
            a_vector = cast(a[row, k], b_vectors[0].ir.type)
            for column in columns:
                accumulator = accumulators[row, column]
                accumulator.value = _multiply_add(accumulator.value, a_vector, b_vectors[column], dtype)
    return {index: accumulator.value for index, accumulator in accumulators.items()}


def _compute_int16_scale(sum_of_squares: Value) -> Value:
    """Return the float value of one int16 unit."""
    return sqrt(sum_of_squares + 1e-30) * (1 / INT16_NORM)


def _pack_rows(out: Matrix, scales: Matrix, x: Matrix, row_count: Value, depth: Value) -> None:
    for row in loop(0, row_count):
        inverse_scale = broadcast(1.0)
        if out.dtype == torch.int16:
            sum_of_squares = Variable(broadcast(0.0))
            for span in loop_spans(depth):
                sum_of_squares.value += x[row, span] * x[row, span]
            scale = _compute_int16_scale(reduce_lanes(sum_of_squares.value))
            scales[0, row] = scale
            inverse_scale = 1.0 / scale
        for span in loop_spans(depth):
            out[row, Span(span.start)] = x[row, span] * inverse_scale


def _pack_columns(
    get_destination: Callable[[Index], Matrix],
    scales: Matrix,
    x: Matrix,
    depth: Value,
    column_count: Value,
    dtype: torch.dtype,
) -> None:
    """`get_destination(column)` is where that column's words go. A 16-bit word pairs a row with the next row."""
    values_per_word = 4 // dtype.itemsize
    inverse_scales = scales.offset(1)

    def load_word_values(k: Value, span: Span) -> list[Value]:
        if values_per_word == 1:
            return [x[k, span]]
        next_row = where(k + 1 < depth, x[minimum(k + 1, depth - 1), span], 0.0)
        return [x[k, span], next_row]

    if dtype == torch.int16:
        for column in loop(0, column_count, LANES):
            scales[0, Span(column)] = broadcast(0.0)
        for k in loop(0, depth, 2):
            for span in loop_spans(column_count):
                low, high = load_word_values(k, span)
                scales[0, Span(span.start)] += low * low + high * high
        for column in loop(0, column_count, LANES):
            scale = _compute_int16_scale(scales[0, Span(column)])
            scales[0, Span(column)] = scale
            inverse_scales[0, Span(column)] = 1.0 / scale
    for k in loop(0, depth, values_per_word):
        for span in loop_spans(column_count):
            values = load_word_values(k, span)
            if dtype == torch.int16:
                values = [value * inverse_scales[0, Span(span.start)] for value in values]
            if values_per_word == 2:
                words = (round_to_16_bits(values[0], dtype) & 0xFFFF) | (round_to_16_bits(values[1], dtype) << 16)
            else:
                words = values[0].view(INT32_VECTOR)
            get_destination(span.start)[k // values_per_word, Span(0)] = words


def _get_panel(words: Matrix, block: Value, column: Value) -> Matrix:
    """Return the (BLOCK_DEPTH, PANEL_WIDTH) panel that contains `column`."""
    return replace(words.offset(column // PANEL_WIDTH, block * BLOCK_DEPTH * PANEL_WIDTH), row_stride=PANEL_WIDTH)


@kernel
def _pack_block(
    task: Value,
    words: Matrix,
    scales: Matrix,
    b: Matrix,
    k: Value,
    n: Value,
    *,
    dtype: torch.dtype,
    is_transposed: bool,
) -> None:
    values_per_block = BLOCK_DEPTH * 4 // dtype.itemsize
    tasks_per_block = ceil_divide(n, PACKED_COLUMNS_PER_TASK)
    block = task // tasks_per_block
    first_row = block * values_per_block
    first_column = task % tasks_per_block * PACKED_COLUMNS_PER_TASK
    depth = minimum(k - first_row, values_per_block)
    column_count = minimum(n - first_column, PACKED_COLUMNS_PER_TASK)
    if is_transposed:
        source = allocate_scratch(values_per_block, PACKED_COLUMNS_PER_TASK)
        transpose(source, b.offset(first_column, first_row), column_count, depth)
    else:
        source = b.offset(first_row, first_column)

    def get_destination(column: Index) -> Matrix:
        return _get_panel(words, block, first_column + column).offset(0, column % PANEL_WIDTH)

    _pack_columns(get_destination, scales.offset(2 * block, first_column), source, depth, column_count, dtype)


def _loop_panel_spans(remaining_columns: Value) -> Iterator[Span]:
    with if_then(remaining_columns >= PANEL_WIDTH):
        yield from map(Span, range(0, PANEL_WIDTH, LANES))
    with if_then(remaining_columns < PANEL_WIDTH):
        yield from loop_spans(remaining_columns)


@kernel
def _multiply_rows(
    task: Value,
    out: Matrix,
    a: Matrix,
    b_words: Matrix,
    b_scales: Matrix,
    m: Value,
    k: Value,
    n: Value,
    rows_per_task: Value,
    *,
    dtype: torch.dtype,
    is_transposed: bool,
) -> None:
    values_per_word = 4 // dtype.itemsize
    values_per_block = BLOCK_DEPTH * values_per_word
    first_row = task * rows_per_task
    row_count = minimum(m - first_row, rows_per_task)
    out = out.offset(first_row)
    if is_transposed:
        a_words = allocate_scratch(BLOCK_DEPTH, MAX_ROWS_PER_TASK, torch.int32).T
    else:  # rows with a power-of-two stride would share cache sets
        a_words = allocate_scratch(MAX_ROWS_PER_TASK, BLOCK_DEPTH + LANES, torch.int32)
    a_scales = allocate_scratch(2, MAX_ROWS_PER_TASK)
    tile_sums = allocate_scratch(TILE_ROWS, PANEL_WIDTH)
    for block_start in loop(0, k, values_per_block):
        depth = minimum(k - block_start, values_per_block)
        block = block_start // values_per_block
        if is_transposed:
            get_destination = functools.partial(a_words.T.offset, 0)
            _pack_columns(get_destination, a_scales, a.offset(block_start, first_row), depth, row_count, dtype)
        else:
            a_values = Matrix(a_words.pointer, dtype, a_words.row_stride * values_per_word)
            _pack_rows(a_values, a_scales, a.offset(first_row, block_start), row_count, depth)
        word_count = ceil_divide(depth, values_per_word)
        for column in loop(0, n, PANEL_WIDTH):
            panel = _get_panel(b_words, block, column)
            for row in loop(0, row_count, TILE_ROWS):
                tile = compute_tile(a_words.offset(row), panel, word_count, TILE_ROWS, PANEL_WIDTH, dtype)
                for (i, j), vector in tile.items():
                    tile_sums[i, Span(j)] = vector
                for tile_row in loop(0, minimum(row_count - row, TILE_ROWS)):
                    destination = out.offset(row + tile_row, column)
                    for span in _loop_panel_spans(n - column):
                        total = Variable(tile_sums[tile_row, Span(span.start)])
                        if dtype == torch.int16:
                            total.value *= b_scales[2 * block, Span(column + span.start)] * a_scales[0, row + tile_row]
                        with if_then(block_start > 0):
                            total.value += destination[0, span]
                        destination[0, span] = total.value


class PackedMatrix(NamedTuple):
    """The right operand of a matmul, rounded to `dtype` and laid out in panels."""

    words: Tensor
    scales: Tensor  # for int16: two rows per block, with each column's scale and its inverse
    column_count: int
    dtype: torch.dtype


def _make_rows_contiguous(x: Tensor) -> tuple[Tensor, bool]:
    """Return a matrix with contiguous rows, and whether it is the transpose of `x`."""
    if x.stride(1) == 1:
        return x, False
    if x.stride(0) == 1:
        return x.T, True
    return x.contiguous(), False


def pack_matrix(b: Tensor, dtype: torch.dtype) -> PackedMatrix:
    k, n = b.shape
    b, is_transposed = _make_rows_contiguous(b)
    word_count = ceil_divide(k * dtype.itemsize, 4)
    panel_count = ceil_divide(n, PANEL_WIDTH)
    block_count = ceil_divide(word_count, BLOCK_DEPTH)
    words = torch.empty(panel_count, word_count * PANEL_WIDTH, dtype=torch.int32)
    scales = torch.empty(2 * block_count, panel_count * PANEL_WIDTH, dtype=torch.float32)
    task_count = block_count * ceil_divide(n, PACKED_COLUMNS_PER_TASK)
    _pack_block(task_count, words, scales, b, k, n, dtype=dtype, is_transposed=is_transposed)
    return PackedMatrix(words, scales, n, dtype)


def multiply_packed(a: Tensor, b: PackedMatrix, output_dtype: torch.dtype = torch.float32) -> Tensor:
    m, k = a.shape
    n = b.column_count
    a, is_transposed = _make_rows_contiguous(a)
    thread_count = torch.get_num_threads()
    target_task_count = thread_count * ceil_divide(m, MAX_ROWS_PER_TASK * thread_count)
    rows_per_task = TILE_ROWS * ceil_divide(m, target_task_count * TILE_ROWS)
    task_count = ceil_divide(m, rows_per_task)
    out = torch.empty(m, n, dtype=output_dtype)
    _multiply_rows(
        task_count, out, a, b.words, b.scales, m, k, n, rows_per_task, dtype=b.dtype, is_transposed=is_transposed
    )
    return out


@functools.cache
def has_kernel(dtype: torch.dtype) -> bool:
    """True only on x86. Elsewhere, and with AMX, torch uses matrix units that these kernels do not."""
    if dtype == torch.bfloat16:
        features = torch.cpu.get_capabilities()
        return CPU_CAPABILITY == "AVX512" and bool(features.get("avx512_bf16")) and not features.get("amx_bf16")
    return CPU_CAPABILITY in ("AVX2", "AVX512")


def multiply_matrices(a: Tensor, b: Tensor, dtype: torch.dtype, output_dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a @ b, with both operands rounded to `dtype`."""
    if has_kernel(dtype) and a.numel() and b.numel():
        return multiply_packed(a, pack_matrix(b, dtype), output_dtype)
    if not dtype.is_floating_point:
        dtype = torch.float32
    return (a.to(dtype) @ b.to(dtype)).to(output_dtype)


class Linear(torch.autograd.Function):
    """x @ cat(weights).T, so that layers with the same input share one matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matmul_dtype: torch.dtype, output_dtype: torch.dtype, *weights: Tensor) -> Tensor:
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        ctx.save_for_backward(x, weight)
        ctx.matmul_dtype = matmul_dtype
        ctx.output_sizes = [len(layer_weight) for layer_weight in weights]
        out = multiply_matrices(x.reshape(-1, x.shape[-1]), weight.T, matmul_dtype, output_dtype)
        return out.view(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad_output = grad_output.reshape(-1, len(weight))
        grad_input = None
        grad_weights: tuple[Tensor | None, ...] = (None,) * len(ctx.output_sizes)
        if ctx.needs_input_grad[0]:
            grad_input = multiply_matrices(grad_output, weight, ctx.matmul_dtype, x.dtype).view(x.shape)
        if any(ctx.needs_input_grad[3:]):
            grad_weight = multiply_matrices(grad_output.T, x.reshape(-1, x.shape[-1]), ctx.matmul_dtype)
            grad_weights = grad_weight.split(ctx.output_sizes)
        return grad_input, None, None, *grad_weights
