"""Loading a model from a directory or the Hub. Only safetensors are read, and a checkpoint's code is never executed."""

import copy
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from configuration_tinygpt import TinyGPTConfig
from modeling_tinygpt import TinyGPTForCausalLM, TinyGPTModel
from tinygpt.console import log_message, silence_transformers
from tinygpt.data.tokenization.tokenizer import END_OF_TEXT, load_tokenizer
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.models.adapter_base import check_base_unchanged
from tinygpt.models.adapters import check_adapter, merge_adapter
from tinygpt.models.edits import has_untied_lm_head
from tinygpt.models.layouts import (
    CONVERTIBLE_FAMILIES,
    LAYOUTS,
    check_no_unexpected_weights,
    convert_config_from_stock,
    convert_from_stock,
    is_convertible,
    is_unedited_tinygpt,
)
from tinygpt.models.loaded import check_causal, fill_shape_fields
from tinygpt.models.model_code import MODEL_TYPE, check_model_code_unedited, get_model_module_names
from tinygpt.storage.atomic import compute_checksum
from tinygpt.storage.model_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    SHARD_INDEX_FILE,
    WEIGHTS_FILE,
    find_file,
    read_adapter_config,
    resolve_file_source,
)
from tinygpt.storage.model_names import check_model_name

CUSTOM_CODE_HINT = (
    "TinyGPT never executes a checkpoint's code. In Python, load it with "
    "AutoModelForCausalLM.from_pretrained(..., trust_remote_code=True), and pass the model."
)
# Qwen2 is convertible too, but training would then update the o_proj bias, which Qwen2 lacks.
AUTO_CONVERTED_TYPES = ("gpt2", "llama", "qwen3")
# Older checkpoints store these buffers, which models now compute.
_LEGACY_BUFFER_PATTERN = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.position_ids$")


class Origin(NamedTuple):
    """Where a model was loaded from."""

    name: str
    revision: str | None = None
    tokenizer_checksum: str | None = None  # a later run may overwrite the directory


def get_origin(model: PreTrainedModel) -> Origin:
    return getattr(model, "loaded_from", None) or Origin(model.name_or_path or "")


def set_origin(model: PreTrainedModel, name: str, revision: str | None = None) -> None:
    location = os.path.abspath(name) if os.path.isdir(name) else name
    model.loaded_from = Origin(location, revision, _compute_tokenizer_checksum(name))


def check_origin(model: PreTrainedModel) -> None:
    """Reject an edited checkpoint that transformers loaded with the installed class, despite `trust_remote_code`."""
    directory = get_origin(model).name
    if os.path.isdir(directory) and is_unedited_tinygpt(model):
        read_config_fields(directory)


def _compute_tokenizer_checksum(name: str) -> str | None:
    return compute_checksum(file) if (file := Path(name, "tokenizer.json")).is_file() else None


def read_config_fields(name: str, revision: str | None = None) -> dict[str, Any]:
    """Return the fields of config.json. Reject edited code under TinyGPT's `model_type`."""
    fields = PreTrainedConfig.get_config_dict(name, revision=revision)[0]
    check_model_code_unedited(name, fields, lambda file_name: find_file(name, file_name, revision))
    return fields


def resolve_adapter_base(
    name: str, adapter_config: dict[str, Any], revision: str | None = None
) -> tuple[str, str | None]:
    """Return the name and revision of an adapter's base model."""
    weight_files = (WEIGHTS_FILE, SHARD_INDEX_FILE)
    if find_file(name, CONFIG_FILE, revision) and any(find_file(name, file, revision) for file in weight_files):
        raise TinyGPTError(
            f"{name} contains a model and an adapter, which may be merged already. Move them to separate directories."
        )
    base = adapter_config.get("base_model_name_or_path")
    base_revision = adapter_config.get("revision")
    try:
        if not base or not isinstance(base, str):
            raise TinyGPTError("Its config names no base model.")
        check_model_name(base)
        if read_adapter_config(base, base_revision) is not None:
            raise TinyGPTError(f"{base} is an adapter too. Merge that one with export --to transformers.")
    except TinyGPTError as error:
        hint = f"Set base_model_name_or_path in its {ADAPTER_CONFIG_FILE}."
        raise TinyGPTError(f"Cannot open the base model of the adapter {name}. {error} {hint}") from error
    return base, base_revision


def read_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    """Return the config as its own family's class. For an adapter, return the base model's config."""
    check_model_name(name)
    if (adapter_config := read_adapter_config(name, revision)) is not None:
        return read_config(*resolve_adapter_base(name, adapter_config, revision))
    try:
        fields = read_config_fields(name, revision)
        model_type = fields.get("model_type")
        if not fields.get("transformers_weights", WEIGHTS_FILE).endswith((".safetensors", ".safetensors.index.json")):
            raise TinyGPTError(f"The config of {name} names weights that are not safetensors.")
        if model_type == MODEL_TYPE:  # not through an Auto class, for which an edited copy may have registered
            return TinyGPTConfig.from_pretrained(name, revision=revision)
        # Other families often still include custom code from before transformers supported them.
        if get_model_module_names(fields) and (model_type in AUTO_CONVERTED_TYPES or model_type not in CONFIG_MAPPING):
            raise TinyGPTError(f"{name} is a {model_type!r} model with custom code. {CUSTOM_CODE_HINT}")
        if model_type not in CONFIG_MAPPING:
            raise TinyGPTError(
                f"{name} is a {model_type!r} model, which this version of transformers does not support."
            )
        # A config may name an attention kernel on the Hub, which is code.
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False, attn_implementation=None)
    except TinyGPTError:
        raise
    except Exception as error:
        reason = summarize_error(error)
        if Path(name).exists():
            raise TinyGPTError(f"Cannot read the config in {name}: {reason}") from error
        raise TinyGPTError(f"{name} is not a local directory, and cannot be loaded from the Hub: {reason}") from error


@silence_transformers(show_warnings=False)  # missing and unexpected weights are reported as errors
def _read_weights(
    model_class: type[PreTrainedModel], name: str, revision: str | None, **kwargs: Any
) -> tuple[PreTrainedModel, list[str]]:
    """Return the model and the names of the saved weights that it does not define."""
    # With `use_kernels`, transformers would download GPU kernels from the Hub and execute them.
    safety_kwargs = {
        "use_safetensors": True,
        "trust_remote_code": False,
        "use_kernels": False,
        "output_loading_info": True,
    }
    try:
        model, loading_info = model_class.from_pretrained(name, revision=revision, **safety_kwargs, **kwargs)
    except Exception as error:
        raise TinyGPTError(f"Cannot load the weights of {name}: {summarize_error(error)}") from error
    # transformers initialises these randomly. BERT's pooler, which many checkpoints lack, comes after all attention.
    if missing_names := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
        raise TinyGPTError(
            f"{name} lacks {len(missing_names)} of a language model's weights, such as {missing_names[0]}."
        )
    return model, [key for key in loading_info["unexpected_keys"] if not _LEGACY_BUFFER_PATTERN.search(key)]


def load_tinygpt_config(name: str, revision: str | None = None) -> TinyGPTConfig:
    """Return the config as a TinyGPTConfig, to train a draft for that model. No weights are downloaded."""
    config = read_config(name, revision)
    if config.model_type not in (MODEL_TYPE, *LAYOUTS):
        raise TinyGPTError(f"{name} is a {config.model_type!r} model. A draft is for {CONVERTIBLE_FAMILIES}.")
    return config if isinstance(config, TinyGPTConfig) else convert_config_from_stock(config)


def load_model(name: str, revision: str | None = None, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
    """Load any causal LM on the CPU, directly in `dtype`. "auto" selects the dtype in which it was saved.

    GPT-2, Llama and Qwen3 become a TinyGPTForCausalLM if it can represent them. Other models keep their class.
    An adapter is merged into its base.
    """
    check_model_name(name)
    model = _load_without_conversion(name, revision, dtype)
    if model.config.model_type in AUTO_CONVERTED_TYPES and is_convertible(model.config):
        model = convert_from_stock(model)
    elif not isinstance(model, TinyGPTForCausalLM):
        check_causal(model, name)
        fill_shape_fields(model.config)
    set_origin(model, name, revision)
    return model


def _load_with_adapter(
    name: str, revision: str | None, dtype: torch.dtype | str, adapter_config: dict[str, Any]
) -> PreTrainedModel:
    base, base_revision = resolve_adapter_base(name, adapter_config, revision)
    file = check_adapter(name, adapter_config, revision)
    dtype = torch.float32 if dtype == "auto" else dtype  # a 16-bit base would round the adapter's update
    base_model = _load_without_conversion(base, base_revision, dtype)
    check_base_unchanged(name, file, base, base_revision)
    model = merge_adapter(base_model, name, adapter_config, file)
    source, source_revision = resolve_file_source(name, GENERATION_CONFIG_FILE, revision)
    if source != base:
        model.generation_config = GenerationConfig.from_pretrained(source, revision=source_revision)
    model.name_or_path = name
    return model


def _load_without_conversion(name: str, revision: str | None, dtype: torch.dtype | str) -> PreTrainedModel:
    if (adapter_config := read_adapter_config(name, revision)) is not None:
        return _load_with_adapter(name, revision, dtype, adapter_config)
    config = read_config(name, revision)
    if getattr(config, "is_encoder_decoder", False) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise TinyGPTError(f"{name} is a {config.model_type!r} model, which is not a causal language model.")
    is_stock = not isinstance(config, TinyGPTConfig)
    if is_stock and vars(config).pop("auto_map", None):  # a run would reference code that it lacks
        log_message(f"{name} runs with transformers' {config.model_type} class. Its custom code is ignored.")
    model_class = AutoModelForCausalLM if is_stock else TinyGPTForCausalLM
    model, unexpected_names = _read_weights(model_class, name, revision, config=config, dtype=dtype)
    if type(model.config) is type(config):
        check_no_unexpected_weights(name, unexpected_names)
    else:
        log_message(f"Only the language model of {name} is loaded, as a {type(model).__name__}.")
    if has_untied_lm_head(model):  # tying would discard the LM head
        model.config.tie_word_embeddings = False
    return model


def load_backbone(name: str, revision: str | None = None) -> PreTrainedModel:
    """Load a model of any family without its head, with eager attention so that attention weights are returned."""
    config = read_config(name, revision)
    if read_adapter_config(name, revision) is not None:
        model = load_model(name, revision).base_model
        model.set_attn_implementation("eager")
        set_origin(model, name, revision)
        return model
    auto_class = AutoModelForSeq2SeqLM if getattr(config, "is_encoder_decoder", False) else AutoModel
    model_class = TinyGPTModel if isinstance(config, TinyGPTConfig) else auto_class
    model, unexpected_names = _read_weights(
        model_class, name, revision, dtype=torch.float32, attn_implementation="eager"
    )
    backbone_prefixes = (model.base_model_prefix, *dict(model.named_children()))
    check_no_unexpected_weights(
        name, [key for key in unexpected_names if key.split(".")[0] in backbone_prefixes and "pooler." not in key]
    )
    if model.main_input_name != "input_ids":
        raise TinyGPTError(f"{name} does not take text input.")
    return model


@silence_transformers(show_warnings=False)  # transformers warns about an unregistered model_type
def resolve_tokenizer(
    model: PreTrainedModel | None,
    source: PreTrainedTokenizerFast | str | Path | None = None,
    revision: str | None = None,
) -> PreTrainedTokenizerFast:
    """Return a copy of `source`, or load it if it is a path. Default to the tokenizer saved with the model."""
    if source is None:
        return _load_saved_tokenizer(model, revision)
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(os.path.expanduser(source))
    if not hasattr(source, "backend_tokenizer"):
        raise TinyGPTError(f"tokenizer= takes a path or a transformers tokenizer, not a {type(source).__name__}.")
    tokenizer = copy.deepcopy(source)  # since tokens may be added to it
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": END_OF_TEXT})
    return tokenizer


def _load_saved_tokenizer(model: PreTrainedModel, revision: str | None) -> PreTrainedTokenizerFast:
    name, loaded_revision, loaded_checksum = get_origin(model)
    if not name:
        raise TinyGPTError("The model was not loaded from a directory or the Hub. Pass tokenizer=.")
    revision = revision or loaded_revision
    try:
        tokenizer = load_tokenizer(name, revision)
        saved_vocab_size = PreTrainedConfig.get_config_dict(name, revision=revision)[0].get("vocab_size")
        if read_adapter_config(name, revision):  # a config.json in an adapter's directory is the base model's
            saved_vocab_size = None
    except (TinyGPTError, OSError) as error:
        raise TinyGPTError(
            f"{summarize_error(error).rstrip('.')}. In Python, pass tokenizer= to use another one."
        ) from error
    is_resized = saved_vocab_size not in (None, getattr(model.config, "vocab_size", None))
    if is_resized or loaded_checksum not in (None, _compute_tokenizer_checksum(name)):
        raise TinyGPTError(f"The model's vocabulary is no longer that of {name}. Pass tokenizer=.")
    return tokenizer


def check_tokenizer_fits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    """Require an embedding for each regular token and for EOS. Other added tokens, such as padding, need none."""
    token_count = max(tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.eos_token_id + 1)
    row_count = model.get_input_embeddings().weight.shape[0]
    if token_count > row_count:
        raise TinyGPTError(
            f"The tokenizer has {token_count:,} tokens, but the model's embedding has only {row_count:,}."
        )


def has_default_template(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Return whether there is a default chat template. A tokenizer may have several named templates."""
    templates = tokenizer.chat_template
    return "default" in templates if isinstance(templates, dict) else bool(templates)
