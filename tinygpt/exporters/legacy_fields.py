"""The field and weight names that transformers 4 and MLX-LM read. Without them, both silently use defaults, or fail.

transformers 5 reads both spellings.
"""

from pathlib import Path
from typing import Any

lazy from safetensors.torch import load_file, save_file

from tinygpt.storage.atomic import read_json, write_json
from tinygpt.storage.model_files import CONFIG_FILE, TOKENIZER_CONFIG_FILE, WEIGHTS_FILE

# Families with other names for rope_theta and partial_rotary_factor.
_ROPE_FIELD_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}


def add_legacy_fields(model_directory: Path) -> None:
    config = read_json(model_directory / CONFIG_FILE)
    _add_config_fields(config)
    write_json(model_directory / CONFIG_FILE, config)
    if config["model_type"] == "gpt2" and config.get("tie_word_embeddings", True):
        _remove_weight_prefix(model_directory / WEIGHTS_FILE, "transformer.")  # as in OpenAI's checkpoint

    tokenizer_config = read_json(model_directory / TOKENIZER_CONFIG_FILE)
    tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"  # loads tokenizer.json unchanged
    tokenizer_config["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(tokenizer_config.get("extra_special_tokens"), list):
        tokenizer_config["additional_special_tokens"] = tokenizer_config.pop("extra_special_tokens")
    write_json(model_directory / TOKENIZER_CONFIG_FILE, tokenizer_config)


def _remove_weight_prefix(file: Path, prefix: str) -> None:
    weights = load_file(file, backend="pread")  # not memory-mapped, since the file is rewritten
    save_file({name.removeprefix(prefix): weight for name, weight in weights.items()}, file, {"format": "pt"})


def _add_config_fields(config: dict[str, Any]) -> None:
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    if config.get("model_type") == "gpt2":
        config["n_ctx"] = config["n_positions"]
    if text_config := config.get("text_config"):
        _add_config_fields(text_config)

    rope = config.get("rope_parameters") or {}
    if sliding_rope := rope.get("sliding_attention"):  # Gemma 3 has parameters for each layer type
        config["rope_local_base_freq"] = sliding_rope["rope_theta"]
    scaling = dict(rope.get("full_attention") or rope)
    if "rope_theta" not in scaling:
        return
    field_names = _ROPE_FIELD_NAMES.get(config["model_type"], {})
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in scaling:
            config[field_names.get(name, name)] = scaling.pop(name)
    if scaling["rope_type"] == "default":
        return
    if config["model_type"] == "phi3":  # transformers 4 accepts exactly these three keys
        scaling = {"type": scaling["rope_type"]} | {name: scaling[name] for name in ("short_factor", "long_factor")}
    config["rope_scaling"] = scaling
