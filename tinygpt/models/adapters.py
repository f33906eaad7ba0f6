"""Adapters in PEFT's format: merging one into its base model, and converting one to stock GPT-2's weight names."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
lazy from peft import PeftConfig, PeftModel

from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.models.edits import has_untied_lm_head
from tinygpt.models.layouts import LAYOUTS, StateDict, are_logits_close, compute_probe_logits, convert_from_stock
from tinygpt.storage.model_files import ADAPTER_WEIGHTS_FILE, find_file

WEIGHT_NAME_PREFIX = "base_model.model."
# Some of PEFT's other methods cannot be merged, and some open further files or import code that the config names.
MERGEABLE_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "TRAINABLE_TOKENS")
# PEFT saves resized embeddings under two names.
_DUPLICATE_WEIGHT_PATTERN = re.compile(r"\.(modules_to_save|token_adapter)\.")


def check_adapter(name: str, fields: dict[str, Any], revision: str | None) -> Path:
    """Validate the adapter's config before the base model is downloaded, and return the adapter's weights file."""
    if fields.get("peft_type") not in MERGEABLE_METHODS or fields.get("megatron_config"):
        raise TinyGPTError(
            f"{name} cannot be merged. Its peft_type must be one of {', '.join(MERGEABLE_METHODS)}, "
            "and it must have no megatron_config."
        )
    if fields.get("task_type") not in (None, "CAUSAL_LM"):
        raise TinyGPTError(f"{name} is an adapter for {fields['task_type']}, and not for a causal language model.")
    if not (file := find_file(name, ADAPTER_WEIGHTS_FILE, revision)):
        raise TinyGPTError(f"{name} has no {ADAPTER_WEIGHTS_FILE}. TinyGPT reads safetensors only.")
    return file


def merge_adapter(base: PreTrainedModel, name: str, fields: dict[str, Any], file: Path) -> PreTrainedModel:
    """Merge the adapter into `base`, and verify that the result has the logits of the unmerged PEFT model."""
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    try:
        with safe_open(file, "pt") as reader:
            shapes = {
                key.removeprefix(WEIGHT_NAME_PREFIX): reader.get_slice(key).get_shape() for key in reader.offset_keys()
            }
        if uses_tinygpt_weight_names(shapes, base.config):
            base = convert_from_stock(base)
        _resize_vocabulary(base, fields, shapes)
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            peft_model = _attach_adapter(base, fields, str(file.parent))
            expected_logits = compute_probe_logits(peft_model)
            _untie_for_merging(base)
            model = peft_model.merge_and_unload()
    except Exception as error:
        raise TinyGPTError(f"The adapter {name} does not fit its base model: {summarize_error(error)}") from error
    if any(layer.weight.isnan().any() for layer in _get_embedding_layers(model)):
        raise TinyGPTError(f"The adapter {name} adds tokens, but lacks some of their weights.")
    if not are_logits_close(compute_probe_logits(model), expected_logits):
        raise TinyGPTError(
            f"Merging the adapter {name} would change its logits. In Python, pass the PeftModel instead."
        )
    model.config.tie_word_embeddings = is_tied and not has_untied_lm_head(model)
    if model.config.tie_word_embeddings:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return model.requires_grad_()


def _attach_adapter(base: PreTrainedModel, fields: dict[str, Any], directory: str) -> PeftModel:
    config = PeftConfig.from_peft_type(**fields)
    peft_model = PeftModel.from_pretrained(base, directory, config=config, torch_device="cpu")
    load_result = peft_model.load_adapter(directory, "default", torch_device="cpu")  # only this call reports mismatches
    unexpected_names = [name for name in load_result.unexpected_keys if not _DUPLICATE_WEIGHT_PATTERN.search(name)]
    for problem, names in (("missing", load_result.missing_keys), ("unexpected", unexpected_names)):
        if names:
            raise TinyGPTError(
                f"{len(names)} weights are {problem}, such as {names[0].removeprefix(WEIGHT_NAME_PREFIX)}."
            )
    return peft_model.eval()


def _get_embedding_layers(model: PreTrainedModel) -> tuple[nn.Embedding, nn.Linear]:
    return model.get_input_embeddings(), model.get_output_embeddings()


@torch.no_grad()
def _resize_vocabulary(base: PreTrainedModel, fields: dict[str, Any], shapes: dict[str, list[int]]) -> None:
    """Resize the embeddings to their size in training. New rows are NaN, to detect any that the adapter omits."""
    name_pattern = "|".join(
        re.escape(name) for name, module in base.named_modules() if module in _get_embedding_layers(base)
    )
    matrix_pattern = re.compile(rf"({name_pattern})(\.token_adapter)?(\.base_layer)?\.weight")
    saved_row_counts = [shape[0] for key, shape in shapes.items() if matrix_pattern.fullmatch(key)]
    token_ids = fields.get("trainable_token_indices") or fields.get("token_indices") or []
    if isinstance(token_ids, dict):
        token_ids = [token_id for layer_ids in token_ids.values() for token_id in layer_ids]
    base_row_count = len(base.get_input_embeddings().weight)
    required_row_count = max(base_row_count, max(token_ids, default=0) + 1)
    row_count = max(saved_row_counts, default=required_row_count)
    if row_count != base_row_count:
        base.resize_token_embeddings(row_count, mean_resizing=False)
        for layer in _get_embedding_layers(base):
            layer.weight[base_row_count:] = torch.nan


def _untie_for_merging(base: PreTrainedModel) -> None:
    """Untie the LM head, or an adapter on one of the two tied matrices would be merged into both."""
    head = base.get_output_embeddings()
    if not hasattr(head, "token_adapter"):  # trainable token rows must be merged into both
        layer = getattr(head, "base_layer", head)
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter(layer.weight.detach().clone())


def uses_tinygpt_weight_names(names: Iterable[str], base_config: PreTrainedConfig) -> bool:
    """Return whether a GPT-2 adapter was trained on TinyGPT's class. For other families, the names are the same."""
    return base_config.model_type == "gpt2" and any(
        name.removeprefix(WEIGHT_NAME_PREFIX).startswith("model.") for name in names
    )


def convert_adapter_to_stock_gpt2(fields: dict[str, Any], weights: StateDict) -> tuple[dict[str, Any], StateDict]:
    """Return the LoRA config and weights under GPT-2's names. The q, k and v adapters become one block-diagonal one."""

    def convert_name(name: str) -> str:
        layer_index = next(iter(re.findall(r"\.(\d+)\.", name)), "")
        for stock_name, tinygpt_names in LAYOUTS["gpt2"].module_names.items():
            for tinygpt_name in tinygpt_names:
                name = name.replace(tinygpt_name.format(layer_index), stock_name.format(layer_index))
        return name

    converted = {convert_name(name): weight for name, weight in weights.items()}
    for name, weight in weights.items():
        if match := re.fullmatch(r"(.*)\.[qkv]_proj(\.lora_([AB])\.weight)", name):
            attention_name, suffix, factor = match.groups()
            parts = [weights.get(f"{attention_name}.{projection}_proj{suffix}", 0 * weight) for projection in "qkv"]
            converted[convert_name(name)] = torch.cat(parts) if factor == "A" else torch.block_diag(*parts)
    targets = [name.removeprefix(WEIGHT_NAME_PREFIX).partition(".lora_A")[0] for name in converted if ".lora_A" in name]
    # Tripling the rank must preserve the scale, which is alpha / rank or alpha / sqrt(rank).
    alpha = fields["lora_alpha"] * 3 ** (0.5 if fields.get("use_rslora") else 1)
    fields = fields | {"target_modules": targets, "layers_to_transform": None, "layers_pattern": None}
    fields |= {"fan_in_fan_out": True, "rank_pattern": {"c_attn": 3 * fields["r"]}, "alpha_pattern": {"c_attn": alpha}}
    if isinstance(token_ids := fields.get("trainable_token_indices"), dict):
        fields["trainable_token_indices"] = {
            "wte" if "embed_tokens" in name else name: ids for name, ids in token_ids.items()
        }
    return fields, converted
