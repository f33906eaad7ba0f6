"""A small language for SIMD code. As in Triton, running a kernel's Python function emits LLVM IR and computes nothing.

The body of `for index in loop(start, stop)` therefore runs once, and becomes a loop in the machine code. Plain Python
loops are unrolled.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from llvmlite import ir

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
LANES = 16 if CPU_CAPABILITY == "AVX512" else 8
CACHE_LINE_BYTES = 64
ROUNDING_BIAS = 1.5 * 2**23  # adding it rounds a float32 to an integer, which is then in the low mantissa bits

VOID = ir.VoidType()
POINTER = ir.PointerType()
FLOAT = ir.FloatType()
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT_VECTOR = ir.VectorType(FLOAT, LANES)
INT32_VECTOR = ir.VectorType(INT32, LANES)
INT16_PAIR_VECTOR = ir.VectorType(INT16, 2 * LANES)
STORAGE_TYPES = {
    torch.float32: FLOAT,
    torch.bfloat16: INT16,
    torch.int8: ir.IntType(8),
    torch.int16: INT16,
    torch.int32: INT32,
    torch.int64: INT64,
}

type Number = Value | float
type Index = Value | int


class _Emitter(threading.local):
    """The state of the function that this thread is compiling."""

    builder: ir.IRBuilder
    allocations: list[Value]


emitter = _Emitter()


def _get_element_type(ir_type: ir.Type) -> ir.Type:
    return ir_type.element if isinstance(ir_type, ir.VectorType) else ir_type


def _replace_element_type(ir_type: ir.Type, element_type: ir.Type) -> ir.Type:
    return ir.VectorType(element_type, ir_type.count) if isinstance(ir_type, ir.VectorType) else element_type


def _define_arithmetic(
    integer_instruction: str, float_instruction: str = "", is_reflected: bool = False
) -> Callable[[Value, Number], Value]:
    def emit_arithmetic(self: Value, other: Number) -> Value:
        x, y = _promote_types(other, self) if is_reflected else _promote_types(self, other)
        if _get_element_type(x.type) == FLOAT:  # "contract" permits fused multiply-add
            return Value(getattr(emitter.builder, float_instruction)(x, y, flags=["contract"]))
        return Value(getattr(emitter.builder, integer_instruction)(x, y))

    return emit_arithmetic


def _define_comparison(operator: str) -> Callable[[Value, Number], Value]:
    def emit_comparison(self: Value, other: Number) -> Value:
        x, y = _promote_types(self, other)
        if _get_element_type(x.type) == FLOAT:
            return Value(emitter.builder.fcmp_ordered(operator, x, y))
        return Value(emitter.builder.icmp_signed(operator, x, y))

    return emit_comparison


class Value:
    """A scalar or a vector, known only at run time. Operators promote types and broadcast, as in NumPy."""

    def __init__(self, ir_value: ir.Value) -> None:
        self.ir = ir_value

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__ = _define_arithmetic("sub", "fsub")
    __rsub__ = _define_arithmetic("sub", "fsub", is_reflected=True)
    __truediv__ = _define_arithmetic("sdiv", "fdiv")
    __rtruediv__ = _define_arithmetic("sdiv", "fdiv", is_reflected=True)
    __floordiv__ = _define_arithmetic("udiv")
    __rfloordiv__ = _define_arithmetic("udiv", is_reflected=True)
    __mod__ = _define_arithmetic("urem")
    __and__ = _define_arithmetic("and_")
    __or__ = _define_arithmetic("or_")
    __xor__ = _define_arithmetic("xor")
    __lshift__ = _define_arithmetic("shl")
    __rshift__ = _define_arithmetic("lshr")
    __lt__ = _define_comparison("<")
    __le__ = _define_comparison("<=")
    __gt__ = _define_comparison(">")
    __ge__ = _define_comparison(">=")

    def __invert__(self) -> Value:
        return Value(emitter.builder.not_(self.ir))

    def view(self, ir_type: ir.Type) -> Value:
        """Reinterpret the bits as `ir_type`."""
        return Value(emitter.builder.bitcast(self.ir, ir_type))


def _cast_elements(x: ir.Value, element_type: ir.Type) -> ir.Value:
    builder = emitter.builder
    source_type = _get_element_type(x.type)
    result_type = _replace_element_type(x.type, element_type)
    if source_type == element_type:
        return x
    if element_type == FLOAT:
        return builder.sitofp(x, result_type)
    if source_type == FLOAT:
        return builder.fptosi(x, result_type)
    if source_type.width < element_type.width:
        return builder.sext(x, result_type)
    return builder.trunc(x, result_type)


def cast(x: Number, ir_type: ir.Type) -> Value:
    """Convert `x` to `ir_type`. A scalar is broadcast if `ir_type` is a vector type."""
    if not isinstance(x, Value):
        return Value(ir_type([x] * ir_type.count) if isinstance(ir_type, ir.VectorType) else ir_type(x))
    result = _cast_elements(x.ir, _get_element_type(ir_type))
    if result.type != ir_type:
        result = emitter.builder.insert_element(ir_type(ir.Undefined), result, INT32(0))
        result = emitter.builder.shuffle_vector(result, result, _replace_element_type(ir_type, INT32)(None))
    return Value(result)


def broadcast(x: Number) -> Value:
    return cast(x, FLOAT_VECTOR)


def _get_type(x: Number) -> ir.Type:
    if isinstance(x, Value):
        return x.ir.type
    return FLOAT if isinstance(x, float) else INT64


def _promote_types(*operands: Number) -> list[ir.Value]:
    """Cast to a common type: a vector if any operand is one, and float32 if any operand is a float."""
    types = [_get_type(operand) for operand in operands]
    common_type = max(types, key=lambda ir_type: isinstance(ir_type, ir.VectorType))
    if FLOAT in map(_get_element_type, types):
        common_type = _replace_element_type(common_type, FLOAT)
    return [cast(operand, common_type).ir for operand in operands]


def call_function(function: str | Value, return_type: ir.Type, *arguments: Value) -> Value:
    """Call an LLVM intrinsic or a C library function by name, or any function by address."""
    builder = emitter.builder
    function_type = ir.FunctionType(return_type, [argument.ir.type for argument in arguments])
    if isinstance(function, Value):
        callee = builder.inttoptr(function.ir, function_type.as_pointer())
    else:
        callee = builder.module.globals.get(function) or ir.Function(builder.module, function_type, function)
    return Value(builder.call(callee, [argument.ir for argument in arguments]))


def where(condition: Value, x: Number, y: Number) -> Value:
    return Value(emitter.builder.select(condition.ir, *_promote_types(x, y)))


def maximum(x: Value, y: Number) -> Value:
    """Return `y` if either operand is NaN."""
    return where(x > y, x, y)


def minimum(x: Value, y: Number) -> Value:
    """Return `y` if either operand is NaN."""
    return where(x < y, x, y)


def get_lane_indices() -> Value:
    return Value(INT32_VECTOR(list(range(LANES))))


def get_lane(x: Value, lane: int) -> Value:
    return Value(emitter.builder.extract_element(x.ir, INT32(lane)))


def shuffle_lanes(x: Value, y: Value, lanes: Sequence[int]) -> Value:
    """Select LANES elements from the concatenation of `x` and `y`."""
    return Value(emitter.builder.shuffle_vector(x.ir, y.ir, INT32_VECTOR(list(lanes))))


def reduce_lanes(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Return the sum of the lanes, or another reduction of them, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        x = combine(x, shuffle_lanes(x, x, [lane ^ (1 << bit) for lane in range(LANES)]))
    return x


def round_to_16_bits(x: Value, dtype: torch.dtype) -> Value:
    """Round float32 to bfloat16 or int16. The result is in the low half of an int32."""
    bits_type = _replace_element_type(x.ir.type, INT32)
    if dtype == torch.bfloat16:
        return (x.view(bits_type) + 0x8000) >> 16
    return (x + ROUNDING_BIAS).view(bits_type)


class Variable:
    """A mutable value, such as a loop's accumulator."""

    def __init__(self, initial: Value) -> None:
        with emitter.builder.goto_entry_block():  # LLVM promotes only the entry block's allocas to registers
            self.pointer = emitter.builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(emitter.builder.load(self.pointer))

    @value.setter
    def value(self, new_value: Value) -> None:
        emitter.builder.store(new_value.ir, self.pointer)


def if_then(condition: Value) -> AbstractContextManager:
    return emitter.builder.if_then(condition.ir)


@contextmanager
def while_loop(emit_condition: Callable[[], Value]) -> Iterator[None]:
    builder = emitter.builder
    condition_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(condition_block)
    builder.position_at_end(condition_block)
    builder.cbranch(emit_condition().ir, body_block, exit_block)
    builder.position_at_end(body_block)
    yield
    builder.branch(condition_block)
    builder.position_at_end(exit_block)


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
    """The run-time counterpart of `range`."""
    counter = Variable(cast(start, INT64))
    with while_loop(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


@dataclass(frozen=True)
class Span:
    """LANES consecutive columns. Lanes that `mask` excludes are read as 0 and are not written."""

    start: Index
    mask: Value | None = None


def loop_spans(width: Value) -> Iterator[Span]:
    """Loop over a row. The body is emitted twice: for the full vectors, and masked for the remainder."""
    vectorized_width = width // LANES * LANES
    for start in loop(0, vectorized_width, LANES):
        yield Span(start)
    with if_then(vectorized_width < width):
        yield Span(vectorized_width, get_lane_indices() < width - vectorized_width)


@dataclass(frozen=True)
class Matrix:
    """`matrix[row, column]` is a scalar and `matrix[row, span]` a vector. bfloat16 is loaded as float32."""

    pointer: ir.Value
    dtype: torch.dtype
    row_stride: Index
    column_stride: Index = 1

    def offset(self, row: Index, column: Index = 0) -> Self:
        """Return the submatrix whose first element is (row, column)."""
        element_offset = cast(row * self.row_stride + column * self.column_stride, INT64)
        pointer = emitter.builder.gep(self.pointer, [element_offset.ir], source_etype=STORAGE_TYPES[self.dtype])
        return replace(self, pointer=pointer)

    def view(self, dtype: torch.dtype) -> Self:
        """Reinterpret the memory as `dtype`. The strides still count elements."""
        return replace(self, dtype=dtype)

    @property
    def T(self) -> Self:
        """The transpose, which supports only scalar access."""
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def load_vector(self, row: Index, column: Index, element_count: int) -> Value:
        """Load `element_count` consecutive elements without conversion."""
        vector_type = ir.VectorType(STORAGE_TYPES[self.dtype], element_count)
        return Value(emitter.builder.load(self.offset(row, column).pointer, typ=vector_type, align=1))

    def _resolve_index(self, row: Index, column: Index | Span) -> tuple[Value, ir.Type, Value | None]:
        """Return the pointer, the type in memory and the mask."""
        element_type = STORAGE_TYPES[self.dtype]
        if isinstance(column, Span):
            return Value(self.offset(row, column.start).pointer), ir.VectorType(element_type, LANES), column.mask
        return Value(self.offset(row, column).pointer), element_type, None

    def __getitem__(self, index: tuple[Index, Index | Span]) -> Value:
        pointer, ir_type, mask = self._resolve_index(*index)
        if mask is None:
            x = Value(emitter.builder.load(pointer.ir, typ=ir_type, align=1))
        else:
            intrinsic = f"llvm.masked.load.v{LANES}{ir_type.element.intrinsic_name}.p0"
            x = call_function(intrinsic, ir_type, pointer, cast(1, INT32), mask, Value(ir_type(None)))
        if self.dtype == torch.bfloat16:
            bits = Value(emitter.builder.zext(x.ir, _replace_element_type(ir_type, INT32)))
            return (bits << 16).view(_replace_element_type(ir_type, FLOAT))
        return x

    def __setitem__(self, index: tuple[Index, Index | Span], x: Value) -> None:
        pointer, ir_type, mask = self._resolve_index(*index)
        if isinstance(x.ir.type, ir.VectorType) and not isinstance(ir_type, ir.VectorType):
            x = get_lane(x, 0)
        if self.dtype.itemsize == 2:
            x = round_to_16_bits(x, self.dtype)
        x = cast(x, ir_type)
        if mask is None:
            emitter.builder.store(x.ir, pointer.ir, align=1)
        else:
            intrinsic = f"llvm.masked.store.v{LANES}{ir_type.element.intrinsic_name}.p0"
            call_function(intrinsic, VOID, x, pointer, cast(1, INT32), mask)


def make_matrix(address: Value, dtype: torch.dtype, row_stride: Index = 0) -> Matrix:
    return Matrix(emitter.builder.inttoptr(address.ir, POINTER), dtype, row_stride)


@contextmanager
def scratch_scope() -> Iterator[None]:
    """Free the memory of `allocate_scratch` on exit."""
    emitter.allocations = []
    yield
    for address in emitter.allocations:
        call_function("free", VOID, address)


def allocate_scratch(row_count: Index, column_count: Index, dtype: torch.dtype = torch.float32) -> Matrix:
    """Return uninitialized memory, aligned to a cache line. Call it outside any loop or branch of the kernel."""
    byte_count = row_count * column_count * dtype.itemsize + CACHE_LINE_BYTES
    address = call_function("malloc", INT64, cast(byte_count, INT64))
    emitter.allocations.append(address)
    return make_matrix((address + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES, dtype, column_count)


def load_atomic(counter: Matrix) -> Value:
    """Load the first element of an int64 matrix. All that its writer stored earlier becomes visible too."""
    return Value(emitter.builder.load_atomic(counter.pointer, "acquire", 8, typ=INT64))


def update_atomic(operation: str, counter: Matrix, operand: Index) -> Value:
    """Apply "add" or "max" to the first element of an int64 matrix, and return its previous value."""
    return Value(emitter.builder.atomic_rmw(operation, counter.pointer, cast(operand, INT64).ir, "acq_rel"))
