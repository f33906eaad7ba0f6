"""RMSNorm, SwiGLU and cross-entropy, which process each token's row independently and read it from memory once.

All tensors are contiguous.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tinygpt.kernels.functions import ceil_divide, compute_inverse_rms, exp, sigmoid
from tinygpt.kernels.jit import kernel
from tinygpt.kernels.simd import (
    FLOAT,
    LANES,
    Matrix,
    Span,
    Value,
    Variable,
    allocate_scratch,
    broadcast,
    call_function,
    get_lane,
    if_then,
    loop,
    loop_spans,
    maximum,
    minimum,
    reduce_lanes,
    where,
)

ROWS_PER_TASK = 32
MASKED_LOGIT = -1e30


def _get_launch_sizes(x: Tensor) -> tuple[int, int, int]:
    """Return the task count, the row count and the width."""
    row_count = x.shape[:-1].numel()
    return ceil_divide(row_count, ROWS_PER_TASK), row_count, x.shape[-1]


def _loop_task_rows(task: Value, row_count: Value) -> Iterator[Value]:
    return loop(task * ROWS_PER_TASK, minimum((task + 1) * ROWS_PER_TASK, row_count))


@kernel
def _rms_norm_forward(
    task: Value, row_count: Value, width: Value, out: Matrix, x: Matrix, gain: Matrix, eps: Value
) -> None:
    for row in _loop_task_rows(task, row_count):
        scale = compute_inverse_rms(x, row, width, eps)
        for span in loop_spans(width):
            out[row, span] = x[row, span] * scale * gain[0, span]


@kernel
def _rms_norm_backward(
    task: Value,
    row_count: Value,
    width: Value,
    grad_input: Matrix,
    grad_gain: Matrix,
    grad_output: Matrix,
    x: Matrix,
    gain: Matrix,
    eps: Value,
) -> None:
    for row in _loop_task_rows(task, row_count):
        scale = compute_inverse_rms(x, row, width, eps)
        dot_product = Variable(broadcast(0.0))
        for span in loop_spans(width):
            dot_product.value += grad_output[row, span] * gain[0, span] * x[row, span]
        projection = reduce_lanes(dot_product.value) * scale / width
        for span in loop_spans(width):
            normalized = x[row, span] * scale
            grad = grad_output[row, span]
            grad_gain[task, span] += grad * normalized
            grad_input[row, span] = (grad * gain[0, span] - normalized * projection) * scale


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        out = torch.empty_like(x)
        _rms_norm_forward(*_get_launch_sizes(x), out, x, gain, eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, gain = ctx.saved_tensors
        task_count, row_count, width = _get_launch_sizes(x)
        grad_input = torch.empty_like(x)
        grad_gain = gain.new_zeros(task_count, width)  # one sum per task, so the result is independent of task order
        grad_output = grad_output.contiguous()
        _rms_norm_backward(task_count, row_count, width, grad_input, grad_gain, grad_output, x, gain, ctx.eps)
        return grad_input, grad_gain.sum(dim=0), None


@kernel
def _swiglu_forward(task: Value, row_count: Value, width: Value, out: Matrix, x: Matrix) -> None:
    for row in _loop_task_rows(task, row_count):
        for span in loop_spans(width):
            gate = x[row, span]
            up = x.offset(0, width)[row, span]
            out[row, span] = gate * up * sigmoid(gate)


@kernel
def _swiglu_backward(
    task: Value, row_count: Value, width: Value, grad_input: Matrix, grad_output: Matrix, x: Matrix
) -> None:
    for row in _loop_task_rows(task, row_count):
        for span in loop_spans(width):
            gate = x[row, span]
            up = x.offset(0, width)[row, span]
            gate_sigmoid = sigmoid(gate)
            scaled_grad = grad_output[row, span] * gate_sigmoid
            grad_input[row, span] = scaled_grad * up * (1.0 + gate * (1.0 - gate_sigmoid))
            grad_input.offset(0, width)[row, span] = scaled_grad * gate


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up, where each row of `x` is the concatenation of gate and up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        _swiglu_forward(*_get_launch_sizes(out), out, x)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        grad_input = torch.empty_like(x)
        _swiglu_backward(*_get_launch_sizes(grad_output), grad_input, grad_output.contiguous(), x)
        return grad_input


@kernel
def _compute_cross_entropy(
    task: Value,
    row_count: Value,
    width: Value,
    losses: Matrix,
    logits: Matrix,
    targets: Matrix,
    weights: Matrix,
    smoothing: Value,
) -> None:
    exponentials = allocate_scratch(1, width + LANES)

    def load_masked_logits(row: Value, span: Span) -> Value:
        return logits[row, span] if span.mask is None else where(span.mask, logits[row, span], MASKED_LOGIT)

    for row in _loop_task_rows(task, row_count):
        max_logits = Variable(broadcast(MASKED_LOGIT))
        logit_sums = Variable(broadcast(0.0))
        exponential_sums = Variable(broadcast(0.0))
        for span in loop_spans(width):
            max_logits.value = maximum(load_masked_logits(row, span), max_logits.value)
        max_logit = reduce_lanes(max_logits.value, maximum)
        for span in loop_spans(width):
            exponential = exp(load_masked_logits(row, span) - max_logit)
            exponentials[0, Span(span.start)] = exponential
            exponential_sums.value += exponential
            logit_sums.value += logits[row, span]
        normalizer = reduce_lanes(exponential_sums.value)

        weight = Variable(broadcast(0.0))  # stays zero for an ignored row
        weighted_target_logit = Variable(broadcast(0.0))
        with if_then(targets[0, row] >= 0):
            weight.value += weights[0, row]
            weighted_target_logit.value += logits[row, targets[0, row]] * weights[0, row]
            target_mass = (1.0 - smoothing) * normalizer * weights[0, row] / (weight.value + 1e-30)
            exponentials[0, targets[0, row]] -= target_mass

        log_normalizer = call_function("llvm.log.f32", FLOAT, get_lane(normalizer, 0))
        mean_logit = where(smoothing > 0.0, reduce_lanes(logit_sums.value) / width, 0.0)
        loss_without_target = weight.value * (log_normalizer + max_logit - smoothing * mean_logit)
        losses[0, row] = loss_without_target - (1.0 - smoothing) * weighted_target_logit.value
        scale = weight.value / normalizer
        uniform_mass = weight.value * smoothing / width
        for span in loop_spans(width):
            logits[row, span] = exponentials[0, Span(span.start)] * scale - uniform_mass


class CrossEntropy(torch.autograd.Function):
    """Weighted sum of cross-entropies. It overwrites the logits with their gradient.

    `targets` and `weights` have one element per row. Rows with a negative target are ignored.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        if targets.max() >= logits.shape[1]:  # the kernel would read past the row
            raise IndexError(f"Target {targets.max()} is out of bounds for {logits.shape[1]} classes.")
        logits = logits.contiguous()
        targets = targets.flatten().contiguous()
        weights = weights.flatten().contiguous()
        if not len(targets) == len(weights) == len(logits):
            raise ValueError(f"Expected {len(logits)} targets and weights, got {len(targets)} and {len(weights)}.")
        losses = weights.new_empty(len(logits))
        sizes = _get_launch_sizes(logits)
        _compute_cross_entropy(*sizes, losses, logits, targets, weights, float(smoothing))
        ctx.grad_logits = logits
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        grad_logits = ctx.grad_logits
        del ctx.grad_logits  # otherwise the logits stay allocated as long as the loss does
        if grad_output != 1:
            grad_logits.mul_(grad_output)
        return grad_logits, None, None, None
