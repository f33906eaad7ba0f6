"""A forward pass as a list of nodes. The last node computes the logits."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

ALIGNMENT = 16  # floats, which is one cache line


class Op(Enum):
    """Every operation except ATTENTION processes each token independently."""

    EMBEDDING = auto()
    LINEAR = auto()
    LINEAR_INT8 = auto()
    RMS_NORM = auto()
    LAYER_NORM = auto()
    ATTENTION = auto()
    GATHER = auto()
    ADD = auto()
    MUL = auto()
    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    COS = auto()
    SIN = auto()


@dataclass(frozen=True, eq=False)
class Activation:
    """An intermediate result with `width` floats per token."""

    width: int


@dataclass
class Node:
    op: Op
    output: Activation
    inputs: tuple[Activation | Tensor, ...]  # a tensor is a weight or a constant
    scalar: float = 0.0  # a norm's epsilon, or the attention scale


# The inputs of every graph.
TOKEN_IDS = Activation(1)
POSITIONS = Activation(1)
INPUT_OFFSETS = {TOKEN_IDS: 0, POSITIONS: 1}


def plan_workspace(nodes: list[Node]) -> tuple[dict[Activation, int], int]:
    """Return each activation's offset in one buffer, and the size of that buffer, both in floats per token.

    An offset is reused after its activation's last use, so that the buffer stays in the CPU cache.
    """
    offsets = dict(INPUT_OFFSETS)
    workspace_width = ALIGNMENT
    free_offsets = defaultdict[int, list[int]](list)  # by width
    last_consumers = {operand: node for node in nodes for operand in node.inputs if isinstance(operand, Activation)}
    for node in nodes[:-1]:  # the logits have their own buffer
        width = node.output.width
        if free_offsets[width]:
            offsets[node.output] = free_offsets[width].pop()
        else:
            offsets[node.output] = workspace_width
            workspace_width += width + -width % ALIGNMENT
        for operand in dict.fromkeys(node.inputs):
            if isinstance(operand, Activation) and last_consumers[operand] is node:
                free_offsets[operand.width].append(offsets[operand])
    return offsets, workspace_width
