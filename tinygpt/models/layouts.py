"""Conversion between TinyGPT and the stock Qwen3, Qwen2, Llama and GPT-2 classes, driven by one table."""

import copy
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from configuration_tinygpt import CHOICES, TinyGPTConfig
from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.console import silence_transformers
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.models.edits import find_edit
from tinygpt.models.model_code import CLASS_NAMES, MODEL_TYPE, is_model_file_edited
from tinygpt.storage.migrations import FORMER_KIND_FIELDS

StateDict = dict[str, Tensor]
CONVERTIBLE_FAMILIES = "TinyGPT, GPT-2, Llama, Qwen2 or Qwen3"
MAX_LISTED_WEIGHTS = 5  # in an error message
COMPILE_HINT = (
    "To compile it, set model.forward = torch.compile(model.forward) and call "
    'model.generate(..., cache_implementation="static"). Or run it in llama.cpp: docs/export.md has the steps.'
)


@dataclass(frozen=True)
class Layout:
    required_values: dict[str, Any]  # required values of TinyGPTConfig
    field_names: dict[str, str]  # TinyGPT config field -> stock config field
    stock_required_values: dict[str, Any] = field(default_factory=dict)  # required values of the stock config
    module_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # stock -> TinyGPT, if different
    zero_bias_name: str | None = None  # a per-layer bias that the stock class lacks, so it must be zero


def _map_to_same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_COMMON_FIELDS = _map_to_same_names("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
_LLAMA_FIELDS = _COMMON_FIELDS | _map_to_same_names(
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "max_position_embeddings", "rope_parameters", "rms_norm_eps", "attention_bias", "attention_dropout"),
)
_LLAMA_VALUES = {"position_embedding_type": "rope", "norm_type": "rmsnorm", "hidden_act": "silu"}

LAYOUTS = {
    "qwen3": Layout(_LLAMA_VALUES | {"use_qk_norm": True, "mlp_bias": False}, _LLAMA_FIELDS, {"hidden_act": "silu"}),
    "qwen2": Layout(
        _LLAMA_VALUES | {"use_qk_norm": False, "attention_bias": True, "mlp_bias": False},
        {name: name for name in _LLAMA_FIELDS if name != "attention_bias"},
        {"hidden_act": "silu"},
        zero_bias_name="model.layers.{}.self_attn.o_proj.bias",
    ),
    "llama": Layout(
        _LLAMA_VALUES | {"use_qk_norm": False}, _LLAMA_FIELDS | _map_to_same_names("mlp_bias"), {"hidden_act": "silu"}
    ),
    "gpt2": Layout(
        required_values={
            "position_embedding_type": "learned",
            "norm_type": "layernorm",
            "use_qk_norm": False,
            "attention_bias": True,
            "mlp_bias": True,
        },
        field_names=_COMMON_FIELDS
        | {
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "rms_norm_eps": "layer_norm_epsilon",
            "hidden_act": "activation_function",
            "attention_dropout": "attn_pdrop",
            "hidden_dropout": "resid_pdrop",
        },
        stock_required_values={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        module_names={
            "transformer.wte": ("model.embed_tokens",),
            "transformer.wpe": ("model.embed_positions",),
            "transformer.h.{}.ln_1": ("model.layers.{}.input_layernorm",),
            "transformer.h.{}.attn.c_attn": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
            "transformer.h.{}.attn.c_proj": ("model.layers.{}.self_attn.o_proj",),
            "transformer.h.{}.ln_2": ("model.layers.{}.post_attention_layernorm",),
            "transformer.h.{}.mlp.c_fc": ("model.layers.{}.mlp.up_proj",),
            "transformer.h.{}.mlp.c_proj": ("model.layers.{}.mlp.down_proj",),
            "transformer.ln_f": ("model.norm",),
        },
    ),
}


def _get_tinygpt_names(layout: Layout, stock_name: str) -> list[str]:
    """Return the names of the TinyGPT weights whose concatenation, along the output dimension, is the stock weight."""
    *path, parameter_name = stock_name.split(".")
    layer_index = next((part for part in path if part.isdigit()), "")
    module_template = ".".join("{}" if part.isdigit() else part for part in path)
    templates = layout.module_names.get(module_template, (module_template,))
    return [f"{template.format(layer_index)}.{parameter_name}" for template in templates]


def transpose_if_conv1d(stock_name: str, weight: Tensor) -> Tensor:
    """Transpose the weights of GPT-2's Conv1D, to or from nn.Linear's layout. Other weights are unchanged."""
    return weight.t() if ".c_" in stock_name else weight


def _get_prompt_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the optional fields that determine how a model is prompted. Every layout preserves them."""
    return {
        name: value for name in ("model_kind", "prefix", *FORMER_KIND_FIELDS) if (value := getattr(config, name, None))
    }


def convert_config_from_stock(stock: PreTrainedConfig) -> TinyGPTConfig:
    layout = LAYOUTS[stock.model_type]
    for name, required_value in (
        layout.stock_required_values | {"quantization_config": None, "is_causal": True}
    ).items():
        if getattr(stock, name, required_value) != required_value:
            raise TinyGPTError(f"TinyGPT cannot represent {stock.model_type} with {name}={getattr(stock, name)!r}.")
    if "sliding_attention" in (getattr(stock, "layer_types", None) or ()):
        raise TinyGPTError("TinyGPT cannot represent sliding-window attention (use_sliding_window).")
    values: dict[str, Any] = {name: getattr(stock, stock_name, None) for name, stock_name in layout.field_names.items()}
    values = copy.deepcopy(values) | layout.required_values | _get_prompt_fields(stock)
    if stock.model_type == "gpt2":
        values["intermediate_size"] = stock.n_inner or 4 * stock.n_embd
        values["hidden_act"] = {"gelu_new": "gelu_pytorch_tanh"}.get(values["hidden_act"], values["hidden_act"])
        if values["hidden_act"] == "silu" or values["hidden_act"] not in CHOICES["hidden_act"]:
            raise TinyGPTError(f"TinyGPT cannot represent gpt2 with activation_function={values['hidden_act']!r}.")
    try:
        return TinyGPTConfig(**values, name_or_path=stock.name_or_path)
    except (ValueError, StrictDataclassError) as error:
        raise TinyGPTError(f"TinyGPT cannot represent this {stock.model_type}: {summarize_error(error)}") from error


def is_convertible(stock: PreTrainedConfig) -> bool:
    with suppress(TinyGPTError):
        return stock.model_type in LAYOUTS and bool(convert_config_from_stock(stock))
    return False


def _get_zero_bias_names(layout: Layout, config: PreTrainedConfig) -> list[str]:
    if layout.zero_bias_name is None:
        return []
    return [layout.zero_bias_name.format(layer_index) for layer_index in range(config.num_hidden_layers)]


def _find_incompatible_fields(config: TinyGPTConfig, model_type: str) -> list[str]:
    """Return the fields of `config` whose values the stock `model_type` cannot represent."""
    names = [name for name, value in LAYOUTS[model_type].required_values.items() if getattr(config, name) != value]
    if model_type == "gpt2":
        if config.hidden_act == "silu":
            names.append("hidden_act")
        if config.num_key_value_heads != config.num_attention_heads:
            names.append("num_key_value_heads")
        if config.head_dim != config.hidden_size / config.num_attention_heads:
            names.append("head_dim")
    if model_type == "llama" and config.hidden_size % config.num_attention_heads:
        names.append("num_attention_heads")
    return names


def convert_config_to_stock(config: TinyGPTConfig, zero_bias_names: Collection[str] = ()) -> PreTrainedConfig:
    """Return an equivalent stock config. `zero_bias_names` lists the model's biases that are all zero."""
    candidates = [
        name for name, layout in LAYOUTS.items() if set(_get_zero_bias_names(layout, config)) <= set(zero_bias_names)
    ]
    model_type = min(candidates, key=lambda candidate: len(_find_incompatible_fields(config, candidate)))
    if names := _find_incompatible_fields(config, model_type):
        listing = " and ".join(f"{name}={getattr(config, name)!r}" for name in names)
        raise TinyGPTError(f"No stock model equals this one. The nearest, {model_type}, cannot have {listing}.")
    field_names = LAYOUTS[model_type].field_names
    values = {stock_name: copy.deepcopy(getattr(config, name)) for name, stock_name in field_names.items()}
    if model_type == "gpt2":
        values["embd_pdrop"] = config.hidden_dropout
    return AutoConfig.for_model(model_type, **values | _get_prompt_fields(config))


def convert_from_stock(stock: PreTrainedModel) -> TinyGPTForCausalLM:
    layout = LAYOUTS[stock.config.model_type]
    weights: StateDict = {}
    for name, weight in stock.state_dict().items():
        names = _get_tinygpt_names(layout, name)
        weights |= dict(zip(names, transpose_if_conv1d(name, weight).contiguous().chunk(len(names)), strict=True))
    for name in _get_zero_bias_names(layout, stock.config):
        weights[name] = weights["model.norm.weight"].new_zeros(stock.config.hidden_size)
    return build_from_state_dict(
        TinyGPTForCausalLM, convert_config_from_stock(stock.config), weights, stock.generation_config
    )


def find_difference_from_tinygpt(model: PreTrainedModel) -> str | None:
    """Describe the first difference, or return None. A class from a checkpoint's released code counts as TinyGPT's."""
    model_class = type(model)
    file = getattr(sys.modules.get(model_class.__module__), "__file__", None)
    is_tinygpt_class = model_class is TinyGPTForCausalLM or (
        model_class.__qualname__ in CLASS_NAMES and file and not is_model_file_edited(Path(file))
    )
    if not is_tinygpt_class or model.config.model_type != MODEL_TYPE:
        return f"its class, {model_class.__module__}.{model_class.__name__}, is not TinyGPT's"
    return find_edit(model)


def is_unedited_tinygpt(model: PreTrainedModel) -> bool:
    """Return whether the model has TinyGPT's class, and every module is as its config would build it."""
    return find_difference_from_tinygpt(model) is None


def is_stock_class(model: PreTrainedModel) -> bool:
    """Return whether the model's class is a generative model of transformers."""
    return type(model).__module__.startswith("transformers.models.") and isinstance(model, GenerationMixin)


def check_no_adapter(model: PreTrainedModel) -> None:
    if hasattr(model, "merge_and_unload"):
        raise TinyGPTError("Merge the adapter first, with model.merge_and_unload().")


def convert_to_tinygpt(model: PreTrainedModel, hint: str = COMPILE_HINT) -> TinyGPTForCausalLM:
    """Return the model as a TinyGPTForCausalLM on the same device. Raise TinyGPTError if that would change its output.

    `hint` is appended to the error for a stock model that TinyGPT cannot represent.
    """
    check_no_adapter(model)
    name = type(model).__name__
    config = getattr(model, "config", None)
    is_stock = is_stock_class(model)
    if is_stock and not is_convertible(config):
        raise TinyGPTError(f"TinyGPT cannot represent this {name}. {hint}")
    if config is None or not hasattr(model, "lm_head"):
        raise TinyGPTError(f"Expected a loaded {CONVERTIBLE_FAMILIES} with an LM head, not a {name}.")
    if edit := find_edit(model) if is_stock else find_difference_from_tinygpt(model):
        raise TinyGPTError(f"This {name} is not an unedited {CONVERTIBLE_FAMILIES}, so it cannot be converted: {edit}.")
    if type(model) is TinyGPTForCausalLM:
        return model
    if is_stock:
        return convert_from_stock(model).to(model.device)
    config = TinyGPTConfig.from_dict(config.to_dict() | {"name_or_path": model.name_or_path})
    return build_from_state_dict(TinyGPTForCausalLM, config, model.state_dict(), model.generation_config).to(
        model.device
    )


@torch.no_grad()
def compute_probe_logits(model: PreTrainedModel) -> Tensor:
    """Return the logits for the vocabulary's last four and first four tokens, to compare two models."""
    ids = torch.arange(-4, 4)[None, : getattr(model.config, "max_position_embeddings", None)]
    return model(input_ids=ids % model.config.get_text_config().vocab_size, use_cache=False).logits


def _compute_logit_tolerance(expected: Tensor) -> Tensor:
    relative_tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
    return relative_tolerance * expected.abs().max()


def are_logits_close(logits: Tensor, expected: Tensor) -> bool:
    return logits.shape == expected.shape and not (logits - expected).abs().max() > _compute_logit_tolerance(expected)


def convert_to_stock_and_verify(model: TinyGPTForCausalLM) -> PreTrainedModel:
    """Convert the model and compare logits, since the installed model file itself may have been edited."""
    stock = convert_to_stock(model)
    logits = compute_probe_logits(stock)
    expected = compute_probe_logits(model)
    if not are_logits_close(logits, expected):
        raise TinyGPTError(
            f"The logit error after conversion to {stock.config.model_type} is {(logits - expected).abs().max():.2g}, "
            f"which exceeds the tolerance {_compute_logit_tolerance(expected):.2g}. Was the network edited?"
        )
    return stock


def convert_to_stock(model: TinyGPTForCausalLM) -> PreTrainedModel:
    weights = model.state_dict()
    zero_bias_names = [name for name, weight in weights.items() if name.endswith("bias") and not weight.any()]
    config = convert_config_to_stock(model.config, zero_bias_names)
    stock_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        stock_names = stock_class(config).state_dict()
    stock_weights = {}
    for stock_name in stock_names:
        parts = [weights[name] for name in _get_tinygpt_names(LAYOUTS[config.model_type], stock_name)]
        stock_weights[stock_name] = transpose_if_conv1d(stock_name, torch.cat(parts)).contiguous()
    return build_from_state_dict(stock_class, config, stock_weights, model.generation_config)


def build_from_state_dict(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    weights: StateDict,
    generation_config: GenerationConfig,
) -> PreTrainedModel:
    """Build a model from `weights`, skipping random initialisation."""
    weights = {
        name: weight.clone()
        if weight.nbytes < weight.untyped_storage().nbytes()
        else weight  # safetensors rejects views
        for name, weight in weights.items()
        if not (config.tie_word_embeddings and name == "lm_head.weight")
    }
    with silence_transformers(show_warnings=False):
        model, loading_info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=next(iter(weights.values())).dtype,
            output_loading_info=True,
            use_kernels=False,
        )
    if missing_names := sorted(loading_info["missing_keys"]):  # transformers initialises these randomly
        raise TinyGPTError(f"The model has no {missing_names[0]}. If it has an adapter, merge it first.")
    check_no_unexpected_weights("The model", loading_info["unexpected_keys"])
    model.name_or_path = model.config.name_or_path = config.name_or_path  # transformers has written "None"
    model.generation_config = copy.deepcopy(generation_config)
    return model


def check_no_unexpected_weights(owner: str, names: Collection[str]) -> None:
    if not names:
        return
    listing = ", ".join(sorted(names)[:MAX_LISTED_WEIGHTS])
    if len(names) > MAX_LISTED_WEIGHTS:
        listing += f" and {len(names) - MAX_LISTED_WEIGHTS} more"
    raise TinyGPTError(f"{owner} has weights that its config does not define, and that would be lost: {listing}.")
