"""Vector math for the training and the decoding kernels."""

import math

from llvmlite import ir

from tinygpt.kernels.simd import (
    CPU_CAPABILITY,
    FLOAT_VECTOR,
    INT32,
    INT32_VECTOR,
    LANES,
    ROUNDING_BIAS,
    Index,
    Matrix,
    Span,
    Value,
    Variable,
    broadcast,
    call_function,
    cast,
    get_lane_indices,
    loop,
    loop_spans,
    minimum,
    reduce_lanes,
    shuffle_lanes,
    where,
)

MIN_EXPONENT = -50.0  # exp returns 0 below it, so that later products do not become slow denormal numbers
FLOAT32_EXPONENT_BIAS = 127
FLOAT32_MANTISSA_BITS = 23
TAYLOR_DEGREE = 6
PAIRWISE_DOT_INTRINSICS = {"AVX512": "llvm.x86.avx512.pmaddw.d.512", "AVX2": "llvm.x86.avx2.pmadd.wd"}


def sqrt(x: Value) -> Value:
    return call_function(f"llvm.sqrt.v{LANES}f32", FLOAT_VECTOR, x)


def exp(x: Value) -> Value:
    """Compute 2^n * exp(x - n ln 2), the second factor by its Taylor series. Valid for x <= 88."""
    bias = ROUNDING_BIAS + FLOAT32_EXPONENT_BIAS
    biased_exponent = x * (1 / math.log(2)) + bias
    remainder = x - (biased_exponent - bias) * math.log(2)
    series = broadcast(1 / math.factorial(TAYLOR_DEGREE))
    for power in reversed(range(TAYLOR_DEGREE)):
        series = series * remainder + 1 / math.factorial(power)
    power_of_two = (biased_exponent.view(INT32_VECTOR) << FLOAT32_MANTISSA_BITS).view(FLOAT_VECTOR)
    return where(x < MIN_EXPONENT, 0.0, series * power_of_two)


def sigmoid(x: Value) -> Value:
    """`x` is clamped to MIN_EXPONENT from below."""
    return 1.0 / (1.0 + exp(where(x < MIN_EXPONENT, -MIN_EXPONENT, 0.0 - x)))


def compute_inverse_rms(x: Matrix, row: Value, width: Value, eps: Value) -> Value:
    sum_of_squares = Variable(broadcast(0.0))
    for span in loop_spans(width):
        sum_of_squares.value += x[row, span] * x[row, span]
    return 1.0 / sqrt(reduce_lanes(sum_of_squares.value) / width + eps)


def dot_int16_pairs(x: Value, y: Value) -> Value:
    """Multiply two vectors of 2 * LANES int16, and add adjacent products into LANES int32."""
    if intrinsic := PAIRWISE_DOT_INTRINSICS.get(CPU_CAPABILITY):
        return call_function(intrinsic, INT32_VECTOR, x, y)
    product_type = ir.VectorType(INT32, 2 * LANES)
    products = cast(x, product_type) * cast(y, product_type)
    even_products = shuffle_lanes(products, products, range(0, 2 * LANES, 2))
    odd_products = shuffle_lanes(products, products, range(1, 2 * LANES, 2))
    return even_products + odd_products


def ceil_divide[T: (int, Value)](dividend: T, divisor: int) -> T:
    return (dividend + (divisor - 1)) // divisor


def transpose(out: Matrix, x: Matrix, row_count: Index, column_count: Index) -> None:
    """Transpose in LANES x LANES blocks. `out` must be padded to full blocks; the padding gets zeros or repeats."""
    for row in loop(0, row_count, LANES):
        for column in loop(0, column_count, LANES):
            mask = get_lane_indices() < column_count - column if isinstance(column_count, Value) else None
            block = [x[minimum(row + index, row_count - 1), Span(column, mask)] for index in range(LANES)]
            for _ in range(LANES.bit_length() - 1):  # interleaving the two halves log2(LANES) times transposes
                block = [
                    shuffle_lanes(upper, lower, [half + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
                    for upper, lower in zip(block, block[LANES // 2 :], strict=False)
                    for half in (0, LANES // 2)
                ]
            for index, vector in enumerate(block):
                out[column + index, Span(row)] = vector
