"""Synchronizes the workers of one decode step. A launch per matmul would cost as much as a small matmul does.

The workers therefore spin on shared counters for the whole forward pass. The first to arrive is the leader: it runs
small instructions alone and publishes large ones, which have one partition per worker. After its own partition, the
leader runs any that is unclaimed, so a worker that starts late cannot cause a deadlock.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from llvmlite import binding

from tinygpt.kernels.simd import (
    INT32,
    INT64,
    Index,
    Matrix,
    Value,
    Variable,
    call_function,
    cast,
    if_then,
    load_atomic,
    loop,
    make_matrix,
    update_atomic,
    while_loop,
)

ROW_SLOTS = 16  # int64 slots per row of counters, so that no two rows share a cache line
STOP = 2**62  # greater than every instruction index
SPINS_BEFORE_YIELD = 20_000  # about 10 microseconds; after that, the awaited thread may need this core

_yield_core = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
binding.add_symbol("tinygpt_yield_core", ctypes.cast(_yield_core, ctypes.c_void_p).value)


def _wait_until_at_least(counter: Matrix, target: Value) -> Value:
    spin_count = Variable(cast(0, INT64))
    with while_loop(lambda: load_atomic(counter) < target):
        spin_count.value += 1
        with if_then(spin_count.value > SPINS_BEFORE_YIELD):
            call_function("tinygpt_yield_core", INT32)
    return load_atomic(counter)


class Coordinator:
    """Operates on `worker_count + 1` zeroed rows of counters: one for the leader, then one per partition.

    The counters hold instruction indices and only increase. Instruction 0 cannot be published.
    """

    def __init__(self, address: Value, worker_count: Value) -> None:
        counters = make_matrix(address, torch.int64, ROW_SLOTS)
        self.worker_count = worker_count
        self.has_leader = counters.offset(0, 0)
        self.last_published = counters.offset(0, 1)
        self.last_claimed = counters.offset(1, 0)
        self.last_finished = counters.offset(1, 1)

    def try_become_leader(self) -> Value:
        return update_atomic("max", self.has_leader, 1) < 1

    def publish_instruction(self, index: Index) -> None:
        update_atomic("max", self.last_published, index)

    def loop_published_instructions(self) -> Iterator[Value]:
        index = Variable(_wait_until_at_least(self.last_published, cast(1, INT64)))
        with while_loop(lambda: index.value < STOP):
            yield index.value
            index.value = _wait_until_at_least(self.last_published, index.value + 1)

    @contextmanager
    def claim_partition(self, partition: Value, index: Value) -> Iterator[None]:
        """Run the body only if this worker is the first to claim `partition` of instruction `index`."""
        last_claimed = self.last_claimed.offset(partition)
        # The load avoids taking exclusive ownership of another worker's cache line.
        with if_then(load_atomic(last_claimed) < index), if_then(update_atomic("max", last_claimed, index) < index):
            yield
            update_atomic("max", self.last_finished.offset(partition), index)

    def wait_for_partitions(self, index: Value) -> None:
        for partition in loop(0, self.worker_count):
            _wait_until_at_least(self.last_finished.offset(partition), index)
