"""A fast hash of a weight matrix, which detects that its int8 copy is stale."""

import torch
from torch import Tensor

from tinygpt.kernels.jit import kernel
from tinygpt.kernels.simd import (
    INT32_VECTOR,
    LANES,
    Matrix,
    Span,
    Value,
    Variable,
    cast,
    get_lane_indices,
    loop_spans,
)

# Odd constants from the golden ratio and from MurmurHash3, as int32.
INDEX_MULTIPLIER = 0x9E3779B1 - 2**32
WORD_MULTIPLIER = 0x85EBCA6B - 2**32


@kernel
def _hash_words(task: Value, out: Matrix, words: Matrix, word_count: Value) -> None:
    """Each word is mixed with its index, so that swapped words and opposite changes do not cancel."""
    total = Variable(cast(0, INT32_VECTOR))
    salt = Variable(get_lane_indices() * INDEX_MULTIPLIER)
    for span in loop_spans(word_count):
        mixed = words[0, span].view(INT32_VECTOR) ^ salt.value
        mixed = (mixed ^ (mixed >> 15)) * WORD_MULTIPLIER
        total.value += mixed ^ (mixed >> 13)
        salt.value += cast(LANES, INT32_VECTOR) * INDEX_MULTIPLIER
    out[0, Span(0)] = total.value


def compute_checksums(matrices: list[Tensor]) -> list[list[int]]:
    """Hash contiguous float32 tensors. Unlike torch's version counter, this sees writes through `.data` or NumPy."""
    checksums = torch.empty(len(matrices), LANES, dtype=torch.int32, device="cpu")
    for checksum, matrix in zip(checksums, matrices, strict=True):
        _hash_words(1, checksum, matrix, matrix.numel())
    return checksums.tolist()
