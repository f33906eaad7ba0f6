"""Compiles kernels for this CPU. LLVM takes tens of milliseconds per kernel, so nothing is cached on disk."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from llvmlite import binding, ir
from torch import Tensor

from tinygpt.kernels.simd import (
    CACHE_LINE_BYTES,
    CPU_CAPABILITY,
    FLOAT,
    INT32,
    INT64,
    VOID,
    Matrix,
    Value,
    Variable,
    call_function,
    cast,
    emitter,
    make_matrix,
    scratch_scope,
)
from tinygpt.kernels.thread_pool import ThreadFunction, get_thread_count, loop_tasks, run_on_threads

FLUSH_DENORMALS_BITS = 0x8040  # FTZ and DAZ in x86's MXCSR register
# A launch passes one int64 array: the task count, the thread count, two slots per argument, and the task counters.
HEADER_SLOTS = 2
COUNTER_SLOTS = CACHE_LINE_BYTES // 8  # per thread

type ArgumentType = torch.dtype | type

_engines: list[binding.ExecutionEngine] = []  # they own the machine code
_llvm_lock = threading.Lock()


def _create_target_machine() -> binding.TargetMachine:
    """Target this CPU, with no wider instructions than torch uses, so that ATEN_CPU_CAPABILITY=avx2 applies too."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features()
    if features.get("avx512f") and CPU_CAPABILITY != "AVX512":
        return target.create_target_machine("haswell", opt=2, jit=True)
    return target.create_target_machine(binding.get_host_cpu_name(), features.flatten(), opt=2, jit=True)


def _optimize_module(source: ir.Module, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(str(source))
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    pass_builder = binding.create_pass_builder(machine, tuning)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return module


def compile_function(name: str, parameter_count: int, emit_body: Callable[..., None]) -> int:
    """Compile a C function with int64 parameters and no result, and return its address."""
    source = ir.Module()
    function = ir.Function(source, ir.FunctionType(VOID, [INT64] * parameter_count), f"tinygpt_{name}")
    emitter.builder = ir.IRBuilder(function.append_basic_block())
    emit_body(*map(Value, function.args))
    emitter.builder.ret_void()
    with _llvm_lock:
        machine = _create_target_machine()
        engine = binding.create_mcjit_compiler(_optimize_module(source, machine), machine)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(function.name)


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Intel CPUs are about 30 times slower on denormal numbers, and a tile's unused lanes hold arbitrary bits."""
    if not binding.get_process_triple().startswith("x86_64"):
        yield
        return
    saved_register = Variable(cast(0, INT32))
    call_function("llvm.x86.sse.stmxcsr", VOID, Value(saved_register.pointer))
    modified_register = Variable(saved_register.value | FLUSH_DENORMALS_BITS)
    call_function("llvm.x86.sse.ldmxcsr", VOID, Value(modified_register.pointer))
    yield
    call_function("llvm.x86.sse.ldmxcsr", VOID, Value(saved_register.pointer))  # torch uses the same thread


def decode_float(bits: Value) -> Value:
    """Convert the bits of a Python float, held in an int64, to float32."""
    return Value(emitter.builder.fptrunc(bits.view(ir.DoubleType()).ir, FLOAT))


def _load_argument(slots: Matrix, argument_type: ArgumentType) -> Matrix | Value | None:
    if isinstance(argument_type, torch.dtype):
        return make_matrix(slots[0, 0], argument_type, row_stride=slots[0, 1])
    if argument_type is float:
        return decode_float(slots[0, 0])
    return slots[0, 0] if argument_type is int else None


@functools.cache
def _compile_kernel(
    body: Callable[..., None], argument_types: Sequence[ArgumentType], **constants: Hashable
) -> tuple[Callable[[ctypes.Array], None], struct.Struct]:
    """Return the function that each thread runs, and the layout of its header and argument slots."""

    def emit_thread_function(address: Value) -> None:
        slots = make_matrix(address, torch.int64, row_stride=COUNTER_SLOTS)
        arguments = [
            _load_argument(slots.offset(0, HEADER_SLOTS + 2 * index), argument_type)
            for index, argument_type in enumerate(argument_types)
        ]
        counters = slots.offset(0, HEADER_SLOTS + 2 * len(arguments))
        with _flush_denormals():
            for task in loop_tasks(slots[0, 0], slots[0, 1], counters):
                with scratch_scope():
                    body(task, *arguments, **constants)

    address = compile_function(body.__name__, 1, emit_thread_function)
    argument_formats = ["dq" if argument_type is float else "qq" for argument_type in argument_types]
    return ThreadFunction(address), struct.Struct("q" * HEADER_SLOTS + "".join(argument_formats))


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(task, ...)` into `launch(task_count, ...)`, which runs it once per task on the thread pool.

    A tensor argument becomes a Matrix over its last two dimensions, and its rows must be contiguous. Keyword arguments
    are compile-time constants: the kernel is compiled for each combination of their values and the tensors' dtypes.
    """

    @functools.wraps(body)
    def launch(task_count: int, *arguments: Tensor | float | None, **constants: Hashable) -> None:
        thread_count = get_thread_count() if task_count > 1 else 1
        argument_types: list[ArgumentType] = []
        slots: list[float] = [task_count, thread_count]
        for argument in arguments:
            if isinstance(argument, Tensor):
                argument_types.append(argument.dtype)
                slots += (argument.data_ptr(), argument.stride(-2) if argument.ndim > 1 else 0)
            else:
                argument_types.append(type(argument))
                slots += (argument or 0, 0)
        function, layout = _compile_kernel(body, tuple(argument_types), **constants)
        buffer = (ctypes.c_int64 * (len(slots) + thread_count * COUNTER_SLOTS))()
        layout.pack_into(buffer, 0, *slots)
        run_on_threads(function, buffer, thread_count)

    return launch
