"""The training loss: `next_token_loss` of modeling_tinygpt.py, optimized for time and memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from tinygpt.models.model_code import LOSS_DIGEST, compute_function_digest
lazy from tinygpt.kernels.training.rowwise import CrossEntropy

CPU_CHUNK_TOKEN_COUNT = 192
GPU_CHUNK_TOKEN_COUNT = 1024


class _CrossEntropyInPlace(torch.autograd.Function):
    """Weighted sum of cross-entropies. The logits are overwritten with their gradient, which saves three copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        targets = targets[:, None].clamp_min(0)
        weights = weights[:, None]
        target_logits = logits.gather(1, targets)
        max_logits = logits.amax(dim=1, keepdim=True)
        if smoothing:
            target_logits.lerp_(logits.mean(dim=1, keepdim=True), smoothing)
        sum_exp = logits.sub_(max_logits).exp_().sum(dim=1, keepdim=True)
        logits.scatter_add_(1, targets, (smoothing - 1) * sum_exp)
        if smoothing:
            logits.sub_(smoothing / logits.shape[1] * sum_exp)
        ctx.unscaled_gradient = logits  # (softmax - target distribution) * sum_exp
        ctx.scale = weights / sum_exp
        return ((sum_exp.log() + max_logits - target_logits) * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        unscaled_gradient = ctx.unscaled_gradient
        del ctx.unscaled_gradient  # otherwise the loss keeps the logits allocated
        return unscaled_gradient.mul_(grad_output * ctx.scale), None, None, None


def compute_causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    *,
    shift_labels: Tensor,
    num_items_in_batch: int = 1,
    label_smoothing: float = 0.0,
    soft_targets: Tensor | None = None,
    is_fused: bool = False,
    **_: Any,
) -> Tensor:
    """Return the cross-entropy, like transformers' `loss_function`. `soft_targets` are a teacher's probabilities."""
    logits = logits.flatten(0, 1)
    targets = shift_labels.flatten()
    weights = (targets >= 0).float()
    if is_fused and soft_targets is None:
        return CrossEntropy.apply(logits, targets, weights / num_items_in_batch, label_smoothing)
    logits = logits.float()
    if soft_targets is None and not torch.compiler.is_compiling():  # torch.compile fuses F.cross_entropy
        return _CrossEntropyInPlace.apply(logits, targets, weights, label_smoothing) / num_items_in_batch
    target_distribution = targets if soft_targets is None else soft_targets.flatten(0, 1)
    losses = F.cross_entropy(logits, target_distribution, reduction="none", label_smoothing=label_smoothing)
    return (losses * weights).sum() / num_items_in_batch


def has_custom_loss(model: PreTrainedModel) -> bool:
    """Return whether the model's loss is neither transformers' default nor the unmodified `next_token_loss`."""
    loss = model.loss_function
    return loss is not ForCausalLMLoss and compute_function_digest(loss) != LOSS_DIGEST


class ChunkedLoss(torch.autograd.Function):
    """The output layer and the loss, computed in chunks of tokens. Only the gradients are saved.

    With a large vocabulary, the logits of a long row take more memory than the model. `F.linear_cross_entropy` chunks
    too, but needs a plain weight matrix, and cannot use the fused matmul or the trained rows of special tokens.
    """

    @staticmethod
    def forward(
        ctx: Any, compute_loss: Callable[[Tensor, Tensor], Tensor], targets: Tensor, hidden: Tensor, *weights: Tensor
    ) -> Tensor:
        """`compute_loss(hidden, targets)` applies the output layer, whose trained parameters are `weights`."""
        chunk_size = CPU_CHUNK_TOKEN_COUNT if hidden.is_cpu else GPU_CHUNK_TOKEN_COUNT
        chunk_count = -(-len(targets) // chunk_size)
        losses = []
        gradients = []
        for chunk, chunk_targets in zip(
            hidden.tensor_split(chunk_count), targets.tensor_split(chunk_count), strict=True
        ):
            with torch.enable_grad():
                chunk = chunk.detach().requires_grad_()
                loss = compute_loss(chunk, chunk_targets)
                gradients.append(torch.autograd.grad(loss, [chunk, *weights]))
            losses.append(loss.detach())
        hidden_gradients, *weight_gradients = zip(*gradients, strict=True)
        ctx.save_for_backward(torch.cat(hidden_gradients), *(sum(reversed(parts)) for parts in weight_gradients))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * grad_output for gradient in ctx.saved_tensors)
