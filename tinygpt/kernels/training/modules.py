"""Modules that run the fused kernels. Each replaces a standard module and shares its named parameters."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

import modeling_tinygpt
from configuration_tinygpt import TinyGPTConfig
from modeling_tinygpt import Rotation, TinyGPTAttention, TinyGPTForCausalLM, TinyGPTMLP
from tinygpt.kernels.self_check import check_result
from tinygpt.kernels.training.attention import BLOCK_SIZE, Attention
from tinygpt.kernels.training.matmul import Linear
from tinygpt.kernels.training.rowwise import CrossEntropy, RMSNorm, SwiGLU
from tinygpt.models.hooks import has_backward_hooks, has_modified_forward
from tinygpt.models.model_code import compute_file_digest, get_installed_model_file, is_unedited_copy
from tinygpt.storage.migrations import RELEASED_DIGESTS

SUPPORTED_DTYPES = (torch.float32, torch.bfloat16)
TOLERANCES = {torch.float32: 1e-4, torch.int16: 3e-3, torch.bfloat16: 5e-2}  # of the self-check, by matmul dtype


def _is_unmodified(module: nn.Module, module_class: type) -> bool:
    """Whether it is exactly that class, with no hook or patch for a kernel to skip."""
    return type(module) is module_class and not has_modified_forward(module) and not has_backward_hooks(module)


def _is_unmodified_or_copy(module: nn.Module, module_class: type) -> bool:
    """The class may also come from a renamed copy of the model file."""
    return _is_unmodified(module, type(module)) and is_unedited_copy(type(module), module_class)


class _FusedModule(nn.Module):
    def __init__(self, original: nn.Module, matmul_dtype: torch.dtype) -> None:
        vars(self).update(vars(original))
        self.matmul_dtype = matmul_dtype


class FusedLinear(_FusedModule, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _apply_fused_linears(x, [self]) if x.dtype in SUPPORTED_DTYPES else super().forward(x)


def _apply_fused_linears(x: Tensor, layers: list[FusedLinear], is_residual: bool = False) -> Tensor:
    """Return the layers' concatenated outputs. An output for the residual stream is not rounded to bf16."""
    matmul_dtype = layers[0].matmul_dtype
    if matmul_dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu"):  # a model may disable it for a layer
        matmul_dtype = torch.float32
    output_dtype = torch.bfloat16 if matmul_dtype == torch.bfloat16 and not is_residual else torch.float32
    out = Linear.apply(x, matmul_dtype, output_dtype, *(layer.weight for layer in layers))
    if layers[0].bias is None:
        return out
    return out + torch.cat([layer.bias for layer in layers]).to(output_dtype)


def _apply_layers(x: Tensor, layers: list[Any], is_residual: bool = False) -> Tensor:
    """As `_apply_fused_linears`, for any modules, such as layers with adapters."""
    are_fused = all(_is_unmodified(layer, FusedLinear) for layer in layers)
    if are_fused and len({layer.bias is None for layer in layers}) == 1:
        return _apply_fused_linears(x, layers, is_residual)
    outputs = [layer(x) for layer in layers]
    return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


class FusedRMSNorm(_FusedModule, nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.dtype not in SUPPORTED_DTYPES or x.shape[-1:] != self.weight.shape:
            return super().forward(x)
        return RMSNorm.apply(x.contiguous(), self.weight, self.eps)


class FusedMLP(_FusedModule, TinyGPTMLP):
    def forward(self, x: Tensor) -> Tensor:
        gate_and_up = _apply_layers(x, [self.gate_proj, self.up_proj])
        return _apply_layers(SwiGLU.apply(gate_and_up), [self.down_proj], is_residual=True)


class FusedAttention(_FusedModule, TinyGPTAttention):
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        rotation: Rotation | None,
        cache: Cache | None,
        output_attentions: bool,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if mask is not None or cache is not None or output_attentions or rotation is None or len(rotation[0]) > 1:
            return super().forward(x, mask, rotation, cache, output_attentions, **kwargs)
        gains = None
        eps = 0.0
        if isinstance(self.q_norm, nn.RMSNorm) and isinstance(self.k_norm, nn.RMSNorm):
            gains = torch.stack((self.q_norm.weight, self.k_norm.weight))
            eps = self.q_norm.eps or 0.0
        qkv = _apply_layers(x, [self.q_proj, self.k_proj, self.v_proj])
        cos, sin = (table.view(-1, self.head_dim).float() for table in rotation)
        attn_output = Attention.apply(qkv, gains, cos, sin, self.num_key_value_groups, eps)
        return _apply_layers(attn_output, [self.o_proj], is_residual=True), None


def _is_released_code() -> bool:
    """Whether the code that FusedAttention and FusedMLP replace is as released, both on disk and in memory."""
    functions = [TinyGPTAttention.forward, TinyGPTMLP.forward, modeling_tinygpt.apply_rope]
    is_patched = any(getattr(function, "__globals__", None) is not vars(modeling_tinygpt) for function in functions)
    return not is_patched and compute_file_digest(get_installed_model_file()) in RELEASED_DIGESTS


def _is_standard_rms_norm(module: Any) -> bool:
    return _is_unmodified(module, nn.RMSNorm) and module.eps and module.weight is not None and module.weight.ndim == 1


def _is_standard_attention(module: TinyGPTAttention) -> bool:
    norms = (module.q_norm, module.k_norm)
    has_rms_norms = all(map(_is_standard_rms_norm, norms)) and norms[0].eps == norms[1].eps
    has_no_norms = all(_is_unmodified(norm, nn.Identity) for norm in norms)
    return (
        (has_rms_norms or has_no_norms)
        and module.is_causal
        and module.scaling == module.head_dim**-0.5
        and module.head_dim % BLOCK_SIZE == 0
        and not module.config.attention_dropout
        and module.config._attn_implementation in ("sdpa", "tinygpt_bmm")
    )


def _select_fused_class(module: Any, is_released_code: bool) -> type[_FusedModule] | None:
    if _is_unmodified(module, nn.Linear):
        return FusedLinear if module.weight.dtype == torch.float32 else None
    if _is_standard_rms_norm(module):
        return FusedRMSNorm if module.weight.dtype == torch.float32 else None
    if is_released_code and _is_unmodified_or_copy(module, TinyGPTMLP):
        is_silu = _is_unmodified(module.act_fn, type(modeling_tinygpt.ACT2FN["silu"]))
        return FusedMLP if is_silu and module.gate_proj is not None else None
    if is_released_code and _is_unmodified_or_copy(module, TinyGPTAttention):
        return FusedAttention if _is_standard_attention(module) else None
    return None


def fuse_modules(model: nn.Module, matmul_dtype: torch.dtype) -> None:
    """Replace, in place, each module that has a fused equivalent. Modules that the user has modified are kept."""
    is_released_code = _is_released_code()
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module not in replacements and (fused_class := _select_fused_class(module, is_released_code)):
            replacements[module] = fused_class(module, matmul_dtype)
        if module in replacements:
            model.set_submodule(name, replacements[module])


@torch.enable_grad()
def check_fused_kernels(config: PreTrainedConfig, matmul_dtype: torch.dtype) -> None:
    """Raise KernelMismatchError unless a small fused model has torch's gradients.

    The model has the head settings of `config`, so training reuses the kernels that this compiles.
    """
    head_settings = {}
    if hasattr(config, "use_qk_norm") and hasattr(config, "head_dim"):  # TinyGPTConfig, or a renamed copy
        head_settings = {"head_dim": config.head_dim, "use_qk_norm": config.use_qk_norm}
    sizes = {"vocab_size": 75, "hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 1}
    small_config = TinyGPTConfig(**sizes, **head_settings, num_attention_heads=2, use_cache=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        reference_model = TinyGPTForCausalLM(small_config)
        ids = torch.randint(small_config.vocab_size, (2, 37))
        for parameter in reference_model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    fused_model = copy.deepcopy(reference_model)
    fuse_modules(fused_model, matmul_dtype)
    reference_model(ids, labels=ids, shift_labels=ids, num_items_in_batch=1).loss.backward()
    with torch.autocast("cpu", enabled=matmul_dtype == torch.bfloat16):
        logits = fused_model(ids).logits.flatten(0, 1)
    CrossEntropy.apply(logits, ids.flatten(), torch.ones(ids.numel()), 0.0).backward()
    for name, expected in reference_model.named_parameters():
        actual = fused_model.get_parameter(name)
        check_result(f"the gradient of {name}", actual.grad, expected.grad, TOLERANCES[matmul_dtype])
