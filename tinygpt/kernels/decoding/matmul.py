"""A few rows times a transposed matrix, in float32 or int8. Nearly all of a decode step is spent here.

Each output is summed in the same order whatever the row count and the partition, so neither changes a bit of it.
"""

from collections.abc import Iterator, Sequence

import torch

from tinygpt.kernels.decoding.records import Operand
from tinygpt.kernels.functions import ceil_divide, dot_int16_pairs
from tinygpt.kernels.simd import (
    FLOAT_VECTOR,
    INT16_PAIR_VECTOR,
    INT32,
    INT32_VECTOR,
    LANES,
    VOID,
    Index,
    Matrix,
    Span,
    Value,
    Variable,
    allocate_scratch,
    call_function,
    cast,
    get_lane,
    loop,
    loop_spans,
    maximum,
    minimum,
    reduce_lanes,
    shuffle_lanes,
)

TILE_COLUMNS = 4
TILE_HEIGHTS = (4 if LANES == 16 else 3, 2, 1)  # the tallest tile's accumulators fit in the registers
PREFETCH_BYTES = 1024
MIN_MAGNITUDE_BITS = 2**28  # the float32 2^-95, so that a row of zeros has a nonzero scale


def _sum_four_vectors(vectors: Sequence[Value]) -> list[Value]:
    """Return each vector's sum. Reducing them together takes half the instructions of four separate reductions."""

    def add_adjacent_groups(x: Value, y: Value, group_size: int) -> Value:
        lanes = [lane for lane in range(2 * LANES) if lane // group_size % 2 == 0]
        return shuffle_lanes(x, y, lanes) + shuffle_lanes(x, y, [lane + group_size for lane in lanes])

    first_pair = add_adjacent_groups(vectors[0], vectors[1], LANES // 2)
    second_pair = add_adjacent_groups(vectors[2], vectors[3], LANES // 2)
    sums = add_adjacent_groups(first_pair, second_pair, LANES // 4)
    group_size = LANES // 8
    while group_size:
        sums = add_adjacent_groups(sums, sums, group_size)
        group_size //= 2
    return [get_lane(sums, lane) for lane in range(4)]


def _prefetch(matrix: Matrix, column: Index) -> None:
    """Prefetch the memory PREFETCH_BYTES after `column`. An address past the end of the matrix is harmless."""
    pointer = matrix.offset(0, column + PREFETCH_BYTES // matrix.dtype.itemsize).pointer
    read_access, high_locality, data_cache = (cast(flag, INT32) for flag in (0, 3, 1))
    call_function("llvm.prefetch.p0", VOID, Value(pointer), read_access, high_locality, data_cache)


def _load_span(matrix: Matrix, span: Span) -> Value:
    if matrix.dtype == torch.float32:
        return matrix[0, span]
    return cast(matrix.load_vector(0, span.start, 2 * LANES), INT16_PAIR_VECTOR)


def _compute_tile(x_rows: list[Matrix], weight_rows: list[Matrix], width: Value) -> Iterator[list[Value]]:
    """Yield, for each of `x_rows`, its dot products with the four `weight_rows`."""
    is_float = x_rows[0].dtype == torch.float32
    zeros = cast(0, FLOAT_VECTOR if is_float else INT32_VECTOR)
    accumulators = [[Variable(zeros) for _ in weight_rows] for _ in x_rows]
    for span in loop_spans(width) if is_float else map(Span, loop(0, width, 2 * LANES)):
        inputs = [_load_span(x_row, span) for x_row in x_rows]
        for column, weight_row in enumerate(weight_rows):
            if len(x_rows) > 1 and span.mask is None:  # with several rows, the hardware prefetcher falls behind
                _prefetch(weight_row, span.start)
            weights = _load_span(weight_row, span)
            for row, x in enumerate(inputs):
                accumulators[row][column].value += x * weights if is_float else dot_int16_pairs(x, weights)
    for row_accumulators in accumulators:
        yield _sum_four_vectors([accumulator.value for accumulator in row_accumulators])


def multiply_transposed(
    out: Matrix, x: Matrix, weight: Matrix, row_count: Index, width: Value, start: Index, stop: Value
) -> None:
    """out[:row_count, start:stop] = x[:row_count, :width] @ weight[start:stop, :width].T"""
    # A tile's columns are a quarter of the range apart, so that the weights are read as four sequential streams.
    column_distance = ceil_divide(stop - start, TILE_COLUMNS)
    for first_column in loop(start, start + column_distance):
        columns = [minimum(first_column + index * column_distance, stop - 1) for index in range(TILE_COLUMNS)]
        weight_rows = [weight.offset(column) for column in columns]
        row_start: Index = 0
        for height in TILE_HEIGHTS if isinstance(row_count, Value) else (row_count,):
            row_stop = row_count - (row_count - row_start) % height
            for first_row in loop(row_start, row_stop, height):
                x_rows = [x.offset(first_row + row) for row in range(height)]
                for row, sums in enumerate(_compute_tile(x_rows, weight_rows, width)):
                    for column, total in zip(columns, sums, strict=True):
                        out[first_row + row, column] = total
            row_start = row_stop


def _quantize_rows(quantized: Matrix, scales: Matrix, x: Operand, row_count: Value) -> None:
    """Activations get 16 bits rather than 8, because trained models have outlier channels."""
    max_level = minimum((2**31 - 1) // (127 * x.width), 2**15 - 1)  # an int32 sum cannot overflow
    for row in loop(0, row_count):
        # The bits of magnitudes order as the magnitudes do, and their integer maximum propagates NaN.
        max_bits = Variable(cast(MIN_MAGNITUDE_BITS, INT32_VECTOR))
        for span in loop_spans(x.width):
            max_bits.value = maximum(max_bits.value, x[row, span].view(INT32_VECTOR) & 0x7FFFFFFF)
        scale = reduce_lanes(max_bits.value, maximum).view(FLOAT_VECTOR) / max_level
        scales[0, row] = scale
        inverse_scale = 1.0 / scale
        for span in loop_spans(x.width):
            quantized[row, Span(span.start)] = x[row, span] * inverse_scale


def multiply_transposed_int8(
    out: Operand, x: Operand, weight: Operand, scales_and_offsets: Matrix, start: Value, stop: Value
) -> None:
    """As `multiply_transposed`. The rows of `weight` are int8, zero-padded to a multiple of 2 * LANES."""
    quantized = allocate_scratch(out.row_count, weight.width, torch.int16)
    x_scales = allocate_scratch(1, out.row_count)
    _quantize_rows(quantized, x_scales, x, out.row_count)
    sums = out.view(torch.int32)
    multiply_transposed(sums, quantized, weight.view(torch.int8), out.row_count, weight.width, start, stop)
    for row in loop(0, out.row_count):
        x_scale = x_scales[0, row]
        for relative_span in loop_spans(stop - start):
            span = Span(start + relative_span.start, relative_span.mask)
            # On ARM a masked load is a sequence of branches. Between the product and the sum, it would prevent their
            # fusion, and a column's rounding would depend on where its partition ends.
            offsets = scales_and_offsets[1, span]
            out[row, span] = sums[row, span] * x_scale * scales_and_offsets[0, span] + offsets
