"""Runs a graph in one native call: a table of instructions, each of which calls one kernel of `operations`.

Shapes are run-time values, so a kernel is compiled once per process and serves every model.
"""

import functools
import inspect
import struct
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from tinygpt.kernels.decoding.graph import INPUT_OFFSETS, POSITIONS, TOKEN_IDS, Activation, Node, Op, plan_workspace
from tinygpt.kernels.decoding.operations import KERNELS, Context, load_position, locate_token, update_kv_cache
from tinygpt.kernels.decoding.records import (
    INSTRUCTION_BYTES,
    LOGIT_ROWS,
    MAX_OPERANDS,
    TOKEN_ROWS,
    Instruction,
    OperandRecord,
    Step,
    get_activation_address,
    load_instruction,
    load_operand,
    load_step,
)
from tinygpt.kernels.decoding.synchronization import ROW_SLOTS, STOP, Coordinator
from tinygpt.kernels.jit import compile_function, decode_float, kernel
from tinygpt.kernels.simd import (
    INT64,
    VOID,
    Index,
    Value,
    call_function,
    cast,
    if_then,
    loop,
    make_matrix,
    scratch_scope,
)

CPU = torch.device("cpu")
MIN_PARALLEL_COST = 2**15  # multiplications; below it, moving data between cores costs more than it saves
# The workers share one int64 array: the Step, the error flag, a cache line of padding, and the Coordinator's counters.
ERROR_SLOT = len(Step._fields)
COUNTERS_SLOT = ERROR_SLOT + 1 + ROW_SLOTS // 2


@functools.cache
def _compile_operation(emit_operation: Callable[..., None]) -> int:
    def emit_body(step_address: Value, instruction_address: Value, partition: Value, partition_count: Value) -> None:
        step = load_step(step_address)
        instruction = load_instruction(instruction_address)
        error_flag = make_matrix(step_address, torch.int64).offset(0, ERROR_SLOT)
        scalar = decode_float(instruction.scalar_bits)
        context = Context(step, scalar, instruction.layer, partition, partition_count, error_flag)
        operand_count = len(inspect.signature(emit_operation).parameters) - 1
        operands = [load_operand(step, instruction_address, index) for index in range(operand_count)]
        with scratch_scope():
            emit_operation(context, *operands)

    return compile_function(emit_operation.__name__, 4, emit_body)


def _write_graph_inputs(step: Step[Value]) -> None:
    ids = make_matrix(step.ids_address, torch.int64, step.ids_row_stride)
    active_rows = make_matrix(step.active_rows_address, torch.int64)
    token_ids = make_matrix(get_activation_address(step, INPUT_OFFSETS[TOKEN_IDS]), torch.float32)
    positions = make_matrix(get_activation_address(step, INPUT_OFFSETS[POSITIONS]), torch.float32)
    for token in loop(0, step.token_count):
        batch_row, index = locate_token(step, token)
        token_ids[0, token] = ids[active_rows[0, batch_row], index * step.ids_column_stride]
        positions[0, token] = load_position(step, batch_row, index)


@kernel
def _run_worker(worker: Value, worker_count: Value, step_address: Value) -> None:
    step = load_step(step_address)
    coordinator = Coordinator(step_address + 8 * COUNTERS_SLOT, worker_count)

    def get_instruction_address(index: Value) -> Value:
        return step.instructions_address + index * INSTRUCTION_BYTES

    def run_instruction(index: Value, partition: Index, partition_count: Index) -> None:
        address = get_instruction_address(index)
        arguments = [step_address, address, cast(partition, INT64), cast(partition_count, INT64)]
        call_function(load_instruction(address).function_address, VOID, *arguments)

    def run_partition_if_unclaimed(index: Value, partition: Value) -> None:
        with coordinator.claim_partition(partition, index):
            run_instruction(index, partition, worker_count)

    is_leader = coordinator.try_become_leader()
    with if_then(is_leader):
        _write_graph_inputs(step)
        for index in loop(0, step.instruction_count):
            instruction = load_instruction(get_instruction_address(index))
            cost = step.token_count * (instruction.cost_per_token + instruction.cost_per_key * (step.start + 1))
            is_parallel = (worker_count > 1) & (cost >= MIN_PARALLEL_COST)
            with if_then(is_parallel):
                coordinator.publish_instruction(index)
                for distance in loop(0, worker_count):
                    run_partition_if_unclaimed(index, (worker + distance) % worker_count)
                coordinator.wait_for_partitions(index)
            with if_then(~is_parallel):
                run_instruction(index, 0, 1)
        coordinator.publish_instruction(STOP)
    with if_then(~is_leader):
        for index in coordinator.loop_published_instructions():
            run_partition_if_unclaimed(index, worker)


def _encode_operands(node: Node, offsets: dict[Activation, int]) -> list[int]:
    fields: list[int] = []
    for operand in (node.output, *node.inputs):
        if isinstance(operand, Tensor):
            fields += OperandRecord(operand.data_ptr(), *torch.atleast_2d(operand).shape)
        elif operand in offsets:
            fields += OperandRecord(offsets[operand], TOKEN_ROWS, operand.width)
        else:
            fields += OperandRecord(0, LOGIT_ROWS, operand.width)
    return fields + [0] * (MAX_OPERANDS * len(OperandRecord._fields) - len(fields))


def _encode_instructions(nodes: list[Node], offsets: dict[Activation, int]) -> array[int]:
    table = array("q")
    layer = 0
    for node in nodes:
        operands = _encode_operands(node, offsets)
        [scalar_bits] = struct.unpack("q", struct.pack("d", node.scalar))
        instruction = Instruction(_compile_operation(KERNELS[node.op]), 0, 0, scalar_bits, layer)
        if node.op in (Op.LINEAR, Op.LINEAR_INT8):
            weight = node.inputs[1]
            assert isinstance(weight, Tensor)
            instruction = instruction._replace(cost_per_token=weight.numel())
        elif node.op == Op.ATTENTION:
            table.extend([*instruction._replace(function_address=_compile_operation(update_kv_cache)), *operands])
            instruction = instruction._replace(cost_per_key=4 * node.output.width)
            layer += 1
        table.extend([*instruction, *operands])
    return table


class Program:
    """A compiled graph. It reads the weights in place, so it has no copy that could become stale."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes  # keeps alive the tensors whose addresses are in `instructions`
        self.vocab_size = nodes[-1].output.width
        offsets, self.workspace_width = plan_workspace(nodes)
        self.instructions = _encode_instructions(nodes, offsets)
        self.instruction_count = len(self.instructions) * self.instructions.itemsize // INSTRUCTION_BYTES


class Interpreter:
    """Runs programs for one batch and owns their workspace. It is not thread-safe."""

    def __init__(self) -> None:
        self.workspace = self.allocate_floats(0)

    def allocate_floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=CPU)

    def run_program(
        self,
        program: Program,
        ids: Tensor,
        rows: list[int],
        start: int,
        end: int,
        cache: Tensor,
        positions: Tensor,
        logits_to_keep: int,
        worker_count: int,
    ) -> Tensor:
        """Run ids[rows, start:end] and return the last tokens' logits, as (logits_to_keep, rows, vocabulary).

        `cache` and `positions` are the contiguous tensors of a float32 KVCache.
        """
        batch_size, layer_count, _, kv_head_count, capacity, head_dim = cache.shape
        if ids.dtype != torch.int64:
            ids = ids.long()
        token_count = (end - start) * batch_size
        if self.workspace.numel() < token_count * program.workspace_width:
            self.workspace = self.allocate_floats(token_count * program.workspace_width)
        logits = self.allocate_floats(logits_to_keep, batch_size, program.vocab_size)
        active_rows = array("q", rows)
        ids_row_stride, ids_column_stride = ids.stride()
        step = Step(
            instructions_address=program.instructions.buffer_info()[0],
            instruction_count=program.instruction_count,
            workspace_address=self.workspace.data_ptr(),
            ids_address=ids.data_ptr(),
            ids_row_stride=ids_row_stride,
            ids_column_stride=ids_column_stride,
            active_rows_address=active_rows.buffer_info()[0],
            batch_size=batch_size,
            start=start,
            token_count=token_count,
            logits_address=logits.data_ptr(),
            logit_row_count=logits_to_keep * batch_size,
            positions_address=positions.data_ptr(),
            cache_address=cache.data_ptr(),
            layer_count=layer_count,
            kv_head_count=kv_head_count,
            capacity=capacity,
            head_dim=head_dim,
        )
        shared_state = array("q", step)
        shared_state.frombytes(bytes(8 * (COUNTERS_SLOT - ERROR_SLOT + (worker_count + 1) * ROW_SLOTS)))
        _run_worker(worker_count, worker_count, shared_state.buffer_info()[0])
        if shared_state[ERROR_SLOT]:
            raise IndexError("A token id or a position is out of range for the model's embedding.")
        return logits
