"""The records that Python passes to the compiled interpreter. In memory, each is an array of int64.

The fields are `int` where Python fills a record, and `Value` where a kernel loads it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tinygpt.kernels.simd import Matrix, Value, make_matrix, where

# Values of `OperandRecord.row_count` for operands whose row count depends on the step.
TOKEN_ROWS = 0
LOGIT_ROWS = -1
MAX_OPERANDS = 4


class Step[T](NamedTuple):
    """The arguments of one forward pass. Tokens are ordered by time, then by batch row."""

    instructions_address: T
    instruction_count: T
    workspace_address: T
    ids_address: T
    ids_row_stride: T
    ids_column_stride: T
    active_rows_address: T  # for each batch row, its row of `ids`
    batch_size: T
    start: T  # the number of tokens per row that are already in the KV cache
    token_count: T  # new tokens, over all rows
    logits_address: T
    logit_row_count: T  # only the last tokens need logits
    positions_address: T  # this field and those below describe the KVCache
    cache_address: T
    layer_count: T
    kv_head_count: T
    capacity: T
    head_dim: T


class Instruction[T](NamedTuple):
    """One kernel call. In memory it is followed by MAX_OPERANDS OperandRecords, the output first."""

    function_address: T
    cost_per_token: T  # multiplications; both costs are 0 for a kernel that cannot be partitioned
    cost_per_key: T  # further multiplications per token, for each key in the KV cache
    scalar_bits: T  # `Node.scalar`
    layer: T  # of the KV cache


class OperandRecord[T](NamedTuple):
    location: T  # a weight's address, or an activation's offset from `plan_workspace`
    row_count: T
    width: T


INSTRUCTION_BYTES = 8 * (len(Instruction._fields) + MAX_OPERANDS * len(OperandRecord._fields))


@dataclass(frozen=True, kw_only=True)
class Operand(Matrix):
    """A matrix with its shape. An activation has one row per token; a single row is broadcast to any row index."""

    row_count: Value
    width: Value


def _load_fields(address: Value, field_count: int) -> list[Value]:
    fields = make_matrix(address, torch.int64)
    return [fields[0, index] for index in range(field_count)]


def load_step(address: Value) -> Step[Value]:
    return Step(*_load_fields(address, len(Step._fields)))


def load_instruction(address: Value) -> Instruction[Value]:
    return Instruction(*_load_fields(address, len(Instruction._fields)))


def load_operand(step: Step[Value], instruction_address: Value, index: int) -> Operand:
    field_count = len(OperandRecord._fields)
    record_address = instruction_address + 8 * (len(Instruction._fields) + index * field_count)
    record = OperandRecord(*_load_fields(record_address, field_count))
    is_weight = record.row_count > TOKEN_ROWS
    address = where(is_weight, record.location, get_activation_address(step, record.location))
    row_count = where(is_weight, record.row_count, step.token_count)
    if index == 0:
        is_logits = record.row_count <= LOGIT_ROWS
        address = where(is_logits, step.logits_address, address)
        row_count = where(is_logits, step.logit_row_count, row_count)
    row_stride = where(row_count > 1, record.width, 0)
    pointer = make_matrix(address, torch.float32).pointer
    return Operand(pointer, torch.float32, row_stride, row_count=row_count, width=record.width)


def get_activation_address(step: Step[Value], offset: Value | int) -> Value:
    return step.workspace_address + step.token_count * offset * torch.float32.itemsize
