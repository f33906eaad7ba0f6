"""LoRA: each linear layer keeps its weight W frozen, and learns a low-rank update B @ A (Hu et al. 2021).

W needs no gradient or optimizer state, and can be quantized to save memory. The scale alpha / rank is 1.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from tinygpt.training.loss import ChunkedLoss
from tinygpt.training.planning.plan import Plan
from tinygpt.training.runtime.hardware import DTYPES, MATMUL_DTYPES
lazy from tinygpt.kernels.training.matmul import (
    PackedMatrix,
    has_kernel,
    multiply_matrices,
    multiply_packed,
    pack_matrix,
)

REFERENCE_WEIGHT_RMS = 0.19  # that of SmolLM2's weights; other families' are up to ten times smaller
MAX_PACKED_BYTES = 2**29  # of frozen weights cached in the fused matmul's layout, which saves 1/8 of a forward pass
STORAGE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
INT8_MAX = 127


class _LinearWithAdapter(torch.autograd.Function):
    """x @ (W + B @ A).T, with in-place sums, and without saving a dequantized W for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor | None, b: Tensor | None, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        output = layer.multiply_by_weight(x, is_forward=True)
        if a is not None and b is not None:
            a = a.to(x.dtype)
            b = b.to(x.dtype)
            low_rank = x @ a.T  # (tokens, rank)
            output.addmm_(low_rank, b.T)
            ctx.save_for_backward(x, a, b, low_rank)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_input = ctx.layer.multiply_by_weight(grad_output, is_forward=False) if ctx.needs_input_grad[0] else None
        if not (saved_tensors := ctx.saved_tensors):
            return grad_input, None, None, None
        x, a, b, low_rank = saved_tensors
        grad_low_rank = grad_output @ b
        if grad_input is not None:
            grad_input.addmm_(grad_low_rank, a)
        return grad_input, grad_low_rank.T @ x, grad_output.T @ low_rank, None


class FrozenLinear(nn.Module):
    """Replaces a linear layer. It stores its weight in `precision`, and computes in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.bias = bias
        self.scale = None
        if precision == "int8":  # symmetric, with one scale per row
            self.scale = _freeze_tensor(weight.abs().amax(dim=1, keepdim=True).float().clamp_min(1e-12) / INT8_MAX)
            self.weight = _freeze_tensor((weight / self.scale).round_().to(torch.int8))
        else:
            self.weight = _freeze_tensor(weight.to(STORAGE_DTYPES[precision]))
        # Checkpoints store these three under the attributes' names.
        self.lora_A: nn.Parameter | None = None
        self.lora_B: nn.Parameter | None = None
        self.markers: SpecialTokenRows | None = None  # only in the output layer
        self.matmul_dtype: torch.dtype | None = None  # set if the fused matmul is used
        self.packed_weight: PackedMatrix | None = None  # W.T in that matmul's layout, within MAX_PACKED_BYTES

    def add_adapter(self, rank: int, scale: float, generator: torch.Generator) -> None:
        out_features, in_features = self.weight.shape
        self.lora_A = nn.Parameter(torch.randn(rank, in_features, generator=generator) * scale / in_features**0.5)
        self.lora_B = nn.Parameter(torch.zeros(out_features, rank))

    def dequantize_weight(self) -> Tensor:
        weight = self.weight.to(self.dtype)
        return weight if self.scale is None else weight.mul_(self.scale)

    def multiply_by_weight(self, x: Tensor, is_forward: bool) -> Tensor:
        """Return x @ W.T, or x @ W for the backward pass."""
        if self.packed_weight and is_forward:
            return multiply_packed(x, self.packed_weight)
        weight = self.weight if self.matmul_dtype and self.scale is None else self.dequantize_weight()
        if is_forward:
            weight = weight.T
        return multiply_matrices(x, weight, self.matmul_dtype) if self.matmul_dtype else x @ weight

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_output(x)

    def compute_output(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype)
        output = _LinearWithAdapter.apply(rows, self.lora_A, self.lora_B, self)
        if self.bias is not None:
            output += self.bias
        if self.markers is not None:
            weight_delta = self.markers.weight - self.weight[self.markers.ids]
            output.index_add_(1, self.markers.ids, rows @ weight_delta.T.to(self.dtype))
        return output.view(*x.shape[:-1], output.shape[1])


class FrozenOutput(FrozenLinear):
    """The output layer. Within `use_chunked_loss`, it returns the loss, and never materializes all the logits."""

    compute_chunked_loss: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_chunked_loss(x) if self.compute_chunked_loss else self.compute_output(x)

    @contextmanager
    def use_chunked_loss(self, compute_loss: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> Iterator[None]:
        """`compute_loss(logits, targets)` is called for each chunk of tokens."""

        def compute_chunk_loss(hidden: Tensor, chunk_targets: Tensor) -> Tensor:
            return compute_loss(self.compute_output(hidden[None]), chunk_targets)

        def compute_chunked_loss(hidden: Tensor) -> Tensor:
            weights = [weight for weight in self.parameters() if weight.requires_grad]
            return ChunkedLoss.apply(compute_chunk_loss, targets.flatten(), hidden.flatten(0, 1), *weights)

        self.compute_chunked_loss = compute_chunked_loss
        try:
            yield
        finally:
            self.compute_chunked_loss = None


class FrozenEmbedding(nn.Module):
    """Replaces the token embedding. Its output is fp32, which keeps the residual stream in fp32."""

    def __init__(self, embedding: nn.Embedding, weight: nn.Parameter, special_rows: SpecialTokenRows | None) -> None:
        super().__init__()
        embedding.register_parameter("weight", None)
        embedding.padding_idx = None
        self.weight = weight
        self.markers = special_rows  # checkpoints store it under this name
        self.original = embedding

    def embed_ids(self, weight: Tensor, ids: Tensor) -> Tensor:
        """Call the family's own embedding class with `weight`, since some scale their output."""
        return torch.func.functional_call(self.original, {"weight": weight}, ids).float()

    def forward(self, ids: Tensor) -> Tensor:
        embeddings = self.embed_ids(self.weight, ids)
        if self.markers is None:
            return embeddings
        is_special, row_indices = (ids[..., None] == self.markers.ids).max(dim=-1)
        return torch.where(is_special[..., None], self.embed_ids(self.markers.weight, row_indices), embeddings)


class SpecialTokenRows(nn.Embedding):
    """The rows of new special tokens in an embedding or an output layer, which are trained at full rank."""

    def __init__(self, matrix: Tensor, ids: list[int]) -> None:
        super().__init__(len(ids), matrix.shape[1], _weight=matrix[ids].detach().float())
        self.ids = nn.Buffer(torch.tensor(ids), persistent=False)


def _freeze_tensor(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def _find_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the transformer blocks by name: the GradientCheckpointingLayers, or else the largest ModuleList."""
    decoder_modules = set(model.get_decoder().modules())  # without a vision tower
    modules = {name: module for name, module in model.named_modules() if module in decoder_modules}
    if blocks := {name: module for name, module in modules.items() if isinstance(module, GradientCheckpointingLayer)}:
        return blocks

    def count_parameters(name: str) -> int:
        return sum(parameter.numel() for parameter in modules[name].parameters())

    list_names = (name for name, module in modules.items() if isinstance(module, nn.ModuleList))
    largest_name = max(list_names, key=count_parameters, default="")
    return {f"{largest_name}.{index}": block for index, block in modules[largest_name].named_children()}


def _get_weight(layer: nn.Linear | Conv1D) -> Tensor:
    """Return the weight as (out_features, in_features). GPT-2's Conv1D stores its transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


@torch.no_grad()
def _is_linear(layer: nn.Module) -> bool:
    """A subclass of nn.Linear is probed, since it may do more than a matmul, as some routers do."""
    if type(layer) in (nn.Linear, Conv1D):
        return True
    if not isinstance(layer, nn.Linear):
        return False
    x = layer.weight.new_ones(1, layer.in_features)
    output = layer(x)
    return isinstance(output, Tensor) and output.allclose(F.linear(x, layer.weight, layer.bias), rtol=0.02, atol=0.02)


def find_linear_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Return the blocks' linear layers by name. A state-space mixer calls only `in_proj`, and reads other weights."""
    modules = {
        name: module
        for block_name, block in _find_blocks(model).items()
        for name, module in block.named_modules(prefix=block_name)
    }
    mixer_names = {name for name, module in modules.items() if hasattr(module, "conv1d")}
    return {
        name: module
        for name, module in modules.items()
        if _is_linear(module) and (name.rpartition(".")[0] not in mixer_names or ".in_proj" in name)
    }


@torch.no_grad()
def compute_adapter_scale(model: PreTrainedModel) -> float:
    """Return a factor for A's initialization and the learning rate, so that B @ A scales with the base's weights."""
    rms_values = [layer.weight[:8].float().square().mean().sqrt() for layer in find_linear_layers(model).values()]
    return max(torch.stack(rms_values).median().item() / REFERENCE_WEIGHT_RMS, 0.01) ** 0.5


def add_adapters(base: PreTrainedModel, plan: Plan, special_ids: list[int]) -> PreTrainedModel:
    """Return a frozen copy of `base` with adapters, and with trainable rows for `special_ids`.

    `base` is not modified. The two share the storage of each weight that needs no conversion.
    """
    assert plan.base_precision
    dtype = DTYPES[plan.precision]
    scale = compute_adapter_scale(base)
    generator = torch.Generator().manual_seed(plan.seed)
    # deepcopy treats the entries of its memo as already copied, so no weight's storage is duplicated.
    model = copy.deepcopy(base, {id(parameter): _freeze_tensor(parameter) for parameter in base.parameters()})
    for parameter in model.parameters():
        if parameter.ndim < 2:
            parameter.data = parameter.data.float()

    for name, layer in find_linear_layers(model).items():
        frozen_layer = FrozenLinear(_get_weight(layer), layer.bias, plan.base_precision, dtype)
        frozen_layer.add_adapter(plan.lora_rank, scale, generator)
        model.set_submodule(name, frozen_layer)
    _freeze_embeddings(model, plan, special_ids)

    # The remaining weights, such as the experts of a mixture, must have the dtype of their inputs.
    for module in model.modules():
        if not isinstance(module, FrozenLinear | SpecialTokenRows):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype if parameter.ndim > 1 else torch.float32)
    return model


def _freeze_embeddings(model: PreTrainedModel, plan: Plan, special_ids: list[int]) -> None:
    """Replace the token embedding and the output layer. If they were tied, they stay tied."""
    dtype = DTYPES[plan.precision]
    embedding = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    is_tied = output_layer.weight is embedding.weight
    module_names = {module: name for name, module in model.named_modules()}

    frozen_output = FrozenOutput(output_layer.weight, output_layer.bias, plan.precision.replace("int16", "fp32"), dtype)
    special_rows = None
    if special_ids:
        special_rows = SpecialTokenRows(embedding.weight, special_ids)
        frozen_output.markers = special_rows if is_tied else SpecialTokenRows(output_layer.weight, special_ids)
    embedding_weight = frozen_output.weight if is_tied else _freeze_tensor(embedding.weight.to(dtype))
    model.set_submodule(module_names[embedding], FrozenEmbedding(embedding, embedding_weight, special_rows))
    model.set_submodule(module_names[output_layer], frozen_output)


def use_fused_matmul(model: PreTrainedModel, best_model: PreTrainedModel | None, plan: Plan) -> None:
    """Multiply by the frozen weights with the fused matmul, except in bf16, where torch's is as fast."""
    if plan.precision == "bf16":
        return
    matmul_dtype = MATMUL_DTYPES[plan.precision]
    available_bytes = MAX_PACKED_BYTES if has_kernel(matmul_dtype) and plan.base_precision != "int8" else 0
    for name, layer in model.named_modules():
        if not isinstance(layer, FrozenLinear):
            continue
        available_bytes -= layer.weight.numel() * matmul_dtype.itemsize
        layer.matmul_dtype = matmul_dtype
        if available_bytes >= 0 and not layer.weight.is_meta:  # under FSDP2 it is, and no rank keeps a full copy
            layer.packed_weight = pack_matrix(layer.weight.T, matmul_dtype)
        if best_model:
            best_layer = best_model.get_submodule(name)
            best_layer.matmul_dtype = matmul_dtype
            best_layer.packed_weight = layer.packed_weight


def copy_adapters(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of `model` that shares its frozen parameters."""
    frozen_parameters = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    return copy.deepcopy(model, frozen_parameters)
