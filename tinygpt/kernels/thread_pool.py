"""Runs a compiled function on torch's OpenMP threads, and distributes its tasks among them.

Those threads spin between torch operations, so they start sooner than the threads of a second pool would. Where torch
exports no `GOMP_parallel`, as on Windows, Python threads are used instead.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from llvmlite import binding

from tinygpt.kernels.simd import (
    INT32,
    INT64,
    Matrix,
    Value,
    Variable,
    call_function,
    cast,
    loop,
    update_atomic,
    while_loop,
)

ThreadFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_torch_library = ctypes.CDLL(torch._C.__file__)
_openmp_parallel = getattr(_torch_library, "GOMP_parallel", None)
if _openmp_parallel:
    _openmp_parallel.argtypes = [ThreadFunction, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    binding.add_symbol("omp_get_thread_num", ctypes.cast(_torch_library.omp_get_thread_num, ctypes.c_void_p).value)

_get_owner_pid = functools.cache(os.getpid)  # the first process that used the pool
_get_executor = functools.cache(ThreadPoolExecutor)


def get_thread_count() -> int:
    """Return torch's thread count, or 1 in a forked process, which would wait forever for its parent's threads."""
    return torch.get_num_threads() if os.getpid() == _get_owner_pid() else 1


def run_on_threads(function: Callable[[ctypes.Array], None], argument: ctypes.Array, thread_count: int) -> None:
    """Call the ThreadFunction `function` on up to `thread_count` threads, including the calling thread."""
    if thread_count == 1:
        function(argument)
    elif _openmp_parallel:
        _openmp_parallel(function, argument, thread_count, 0)
    else:
        executor = _get_executor(thread_count - 1)
        futures = [executor.submit(function, argument) for _ in range(thread_count - 1)]
        try:
            function(argument)
        finally:  # the other threads write to the caller's tensors, so wait for them after Ctrl+C too
            for future in futures:
                if not future.cancel():
                    future.result()


def loop_tasks(task_count: Value, thread_count: Value, counters: Matrix) -> Iterator[Value]:
    """Loop over the tasks that this thread claims. `counters` has one zeroed row per thread.

    A thread starts with its own partition, whose data the previous kernel left in its cache, and then steals tasks.
    """
    thread_index = cast(call_function("omp_get_thread_num", INT32) if _openmp_parallel else 0, INT64)
    for distance in loop(0, thread_count):
        partition = (thread_index + distance) % thread_count
        yield from _loop_partition(
            start=partition * task_count // thread_count,
            stop=(partition + 1) * task_count // thread_count,
            counter=counters.offset(partition),
        )


def _loop_partition(start: Value, stop: Value, counter: Matrix) -> Iterator[Value]:
    task = Variable(start + update_atomic("add", counter, 1))
    with while_loop(lambda: task.value < stop):
        yield task.value
        task.value = start + update_atomic("add", counter, 1)
