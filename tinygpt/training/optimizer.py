"""Muon for the matrices inside the layers, AdamW for everything else."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from tinygpt.training.affixes import Affixes

# Keller Jordan's coefficients. They raise small singular values fast, and leave them all near 1 rather than at 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3  # a fourth does not speed up learning, and would amplify bf16's rounding error
# A matrix is split into blocks of side <= batch_tokens / 8, which keeps orthogonalization under 10% of a step.
TOKENS_PER_BLOCK_ROW = 8
MIN_BLOCK_SIZE = 256  # splitting a smaller matrix saves little
ADAM_BETAS = (0.9, 0.99)
ADAM_EPSILON = 1e-10
EMA_HORIZON = 0.05  # the time constant of the weights' moving average, as a fraction of the run
AFFIX_LR_FACTOR = 0.5  # relative to the embedding's learning rate
MAX_BATCH_ELEMENTS = {"cpu": 2**20, "other": 2**26}  # a CPU is fastest on a batch that fits its cache

type ParameterGroup = dict[str, Any]


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the full tensor, all-gathered if FSDP2 has sharded it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Shard a tensor that every rank holds in the same way as `reference`, without communication."""
    if not isinstance(reference, DTensor):
        return tensor
    tensor = tensor.to(reference.device)
    return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None)


def equilibrate(matrices: Tensor) -> Tensor:
    """Balance the row and column norms of each matrix in place, with one step of Ruiz scaling.

    Otherwise a few large rows would dominate the spectrum, and three Newton-Schulz steps would not raise the rest.
    """
    squares = matrices.square()
    row_scales, column_scales = (squares.sum(dim, keepdim=True).clamp_min_(1e-30).pow_(-0.25) for dim in (2, 1))
    return matrices.mul_(row_scales).mul_(column_scales)


def orthogonalize(x: Tensor) -> Tensor:
    """Move every singular value of each matrix towards 1, so that the update has the same size in every direction.

    Each Newton-Schulz step multiplies x by a polynomial in the Gram matrix x x^T. The steps are applied to that
    smaller matrix alone, and x is multiplied once, by the product of the polynomials.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_wide = x.shape[1] <= x.shape[2]
    gram = x @ x.mT if is_wide else x.mT @ x
    upper_bound = gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-16)  # on the largest singular value, squared
    gram.div_(upper_bound)
    product = None
    for remaining_steps in reversed(range(NEWTON_SCHULZ_STEPS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor * upper_bound.rsqrt() if product is None else factor @ product
        if remaining_steps:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ x if is_wide else x @ product.mT


def orthogonalize_in_blocks(x: Tensor, max_block_size: int) -> Tensor:
    """Halve the shorter dimension until it is odd or at most `max_block_size`, and orthogonalize each block."""
    dim = 1 if x.shape[1] <= x.shape[2] else 2
    block_count = 1
    while x.shape[dim] > block_count * max_block_size and x.shape[dim] % (2 * block_count) == 0:
        block_count *= 2
    if block_count == 1:
        return orthogonalize(x)
    blocks = orthogonalize(x.unflatten(dim, (block_count, -1)).movedim(dim, 1).flatten(0, 1))
    return blocks.unflatten(0, (-1, block_count)).movedim(1, dim).flatten(dim, dim + 1)


def orthogonalize_distributed(matrices: Tensor, max_block_size: int, world_size: int) -> Tensor:
    """Divide the matrices among the ranks, orthogonalize them in blocks, and all-gather the results."""
    if world_size == 1:
        return orthogonalize_in_blocks(matrices, max_block_size)
    matrix_count = len(matrices)
    padded = torch.cat((matrices, matrices.new_zeros(-matrix_count % world_size, *matrices.shape[1:])))
    chunks = list(padded.chunk(world_size))
    dist.all_gather(chunks, orthogonalize_in_blocks(chunks[dist.get_rank()], max_block_size))
    return padded[:matrix_count]


def _split_into_batches(matrices: list[Tensor], world_size: int) -> list[list[Tensor]]:
    """Bound the memory of gathering a batch by MAX_BATCH_ELEMENTS, but give each rank at least one matrix."""
    max_elements = MAX_BATCH_ELEMENTS.get(matrices[0].device.type, MAX_BATCH_ELEMENTS["other"])
    batch_size = max(max_elements // matrices[0].numel(), world_size)
    return [matrices[start : start + batch_size] for start in range(0, len(matrices), batch_size)]


class MuonAdamW(torch.optim.Optimizer):
    """One optimizer for both, because Accelerate's FSDP2 prepares a model together with a single optimizer."""

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        muon: bool,
        matrix_lr: float,
        embedding_lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        batch_tokens: int,
        affixes: Affixes | None = None,
        uses_ema: bool = False,
        is_distributed: bool = True,
    ) -> None:
        """Without `is_distributed`, a step runs no collective, even if a process group exists."""
        self.world_size = dist.get_world_size() if is_distributed and dist.is_initialized() else 1
        self.affixes = affixes
        self.uses_ema = uses_ema
        self.max_block_size = max(MIN_BLOCK_SIZE, batch_tokens // TOKENS_PER_BLOCK_ROW)
        self.dtype = dtype  # of Muon's matmuls
        token_embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        other_embeddings = embeddings - token_embeddings  # such as learned positions
        embeddings |= token_embeddings
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        matrices = [weight for weight in trainable if weight.ndim == 2 and weight not in embeddings]
        groups: list[ParameterGroup] = [
            {"params": matrices, "muon": muon, "peak_lr": matrix_lr},
            {"params": [weight for weight in trainable if weight in token_embeddings], "has_affixes": bool(affixes)},
            {"params": [weight for weight in trainable if weight.ndim > 2 or weight in other_embeddings]},
            {"params": [weight for weight in trainable if weight.ndim < 2], "weight_decay": 0.0},
        ]
        defaults = {"muon": False, "has_affixes": False, "peak_lr": embedding_lr, "weight_decay": weight_decay}
        super().__init__(groups, defaults | {"lr": 0.0, "momentum": 0.0})

    def set_schedule(self, lr_factor: float | Tensor, momentum: float | Tensor) -> None:
        """Set the learning rate and the momentum for the next step."""
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
            group["momentum"] = momentum

    def get_state(self, parameter: Tensor, group: ParameterGroup) -> dict[str, Tensor]:
        """Return the parameter's optimizer state, which is initialized on first use."""
        state = self.state[parameter]
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter)
            if not group["muon"]:
                state["exp_avg_sq"] = torch.zeros_like(parameter)
                state["step"] = torch.zeros((), device=parameter.device)
            if self.uses_ema:
                state["average"] = parameter.detach().clone()
            if self.affixes and group["has_affixes"]:
                for key in ("affix_exp_avg", "affix_exp_avg_sq"):
                    state[key] = torch.zeros(self.affixes.count, parameter.shape[1], device=parameter.device)
        return state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            if group["muon"]:
                self._step_muon(weights, group)
            else:
                self._step_adamw(weights, group)
            if self.affixes and group["has_affixes"]:
                for weight in weights:
                    self._step_affixes(weight, group, self.affixes)

    @torch.no_grad()
    def update_ema(self, progress_increment: float, is_last: bool) -> None:
        """Update the exponential moving average of the weights. After the last step, it replaces the weights."""
        if not self.uses_ema:
            return
        weights = [weight for group in self.param_groups for weight in group["params"]]
        averages = [
            self.get_state(weight, group)["average"] for group in self.param_groups for weight in group["params"]
        ]
        torch._foreach_lerp_(averages, weights, min(progress_increment / EMA_HORIZON, 1))
        if is_last:
            for weight, average in zip(weights, averages, strict=True):
                weight.copy_(average)

    def _step_muon(self, matrices: list[Tensor], group: ParameterGroup) -> None:
        matrices_by_shape = defaultdict(list)  # matrices of one shape are orthogonalized as one batch
        for weight in matrices:
            matrices_by_shape[weight.shape].append(weight)
        batches = [
            batch
            for same_shape in matrices_by_shape.values()
            for batch in _split_into_batches(same_shape, self.world_size)
        ]

        lr = group["lr"]
        momentum = group["momentum"]
        for weights in batches:
            gradients: list[Any] = [weight.grad for weight in weights]
            exp_avgs = [self.get_state(weight, group)["exp_avg"] for weight in weights]
            _lerp_tensors(exp_avgs, gradients, 1 - momentum)
            _lerp_tensors(gradients, exp_avgs, momentum)  # Nesterov momentum
            stacked = torch.stack([gather_full_tensor(gradient).to(self.dtype) for gradient in gradients])
            stacked = orthogonalize_distributed(equilibrate(stacked), self.max_block_size, self.world_size)
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            row_count, column_count = weights[0].shape
            step_size = -lr * max(1, row_count / column_count) ** 0.5
            stacked = stacked.to(weights[0].dtype)
            if isinstance(step_size, Tensor):  # as `alpha`, it would be read on the host
                stacked.mul_(step_size)
                step_size = 1
            updates = [shard_like(update, weight) for update, weight in zip(stacked, weights, strict=True)]
            torch._foreach_add_(weights, updates, alpha=step_size)

    def _step_adamw(self, weights: list[Tensor], group: ParameterGroup) -> None:
        states = [self.get_state(weight, group) for weight in weights]
        gradients = [weight.grad for weight in weights]
        _apply_fused_adamw(weights, gradients, states, group["lr"], group["weight_decay"])

    def _step_affixes(self, embedding: Tensor, group: ParameterGroup, affixes: Affixes) -> None:
        """Add Adam's update of the affix vectors to the embedding, whose own weight decay already covers them."""
        assert embedding.grad is not None
        state = self.state[embedding]
        affix_state = {
            "exp_avg": state["affix_exp_avg"],
            "exp_avg_sq": state["affix_exp_avg_sq"],
            "step": state["step"] - 1,  # the embedding's update has incremented it, and `adamw` increments it again
        }
        gradient = affixes.sum_per_affix(gather_full_tensor(embedding.grad))
        update = torch.zeros_like(gradient)
        _apply_fused_adamw([update], [gradient], [affix_state], group["lr"] * AFFIX_LR_FACTOR, weight_decay=0)
        embedding += shard_like(affixes.sum_per_token(update), embedding)


def _lerp_tensors(tensors: list[Tensor], ends: list[Tensor], weight: float | Tensor) -> None:
    """Interpolate each tensor towards its end, in place. `_foreach_lerp_` would read a tensor `weight` on the host."""
    if not isinstance(weight, Tensor):
        torch._foreach_lerp_(tensors, ends, weight)
        return
    differences = torch._foreach_sub(ends, tensors)
    torch._foreach_mul_(differences, weight)
    torch._foreach_add_(tensors, differences)


def _apply_fused_adamw(
    weights: list[Tensor], gradients: list, states: list[dict[str, Tensor]], lr: float | Tensor, weight_decay: float
) -> None:
    adamw(
        weights,
        gradients,
        exp_avgs=[state["exp_avg"] for state in states],
        exp_avg_sqs=[state["exp_avg_sq"] for state in states],
        max_exp_avg_sqs=[],
        state_steps=[state["step"] for state in states],
        fused=True,
        amsgrad=False,
        beta1=ADAM_BETAS[0],
        beta2=ADAM_BETAS[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=ADAM_EPSILON,
        maximize=False,
    )
