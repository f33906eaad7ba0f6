"""Writing a model as one GGUF file for llama.cpp, with a Modelfile for Ollama."""

import json
import re
import reprlib
import unicodedata
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from modeling_tinygpt import RotaryEmbedding, TinyGPTForCausalLM
from tinygpt.console import log_message
from tinygpt.data.tokenization.task_tokenizer import TASK_TEMPLATE
from tinygpt.data.tokenization.tokenizer import SPLIT_PATTERN, TextEncoder
from tinygpt.errors import TinyGPTError
from tinygpt.exporters.serving import find_end_token_ids
from tinygpt.models.kind import get_model_kind
from tinygpt.models.layouts import convert_to_stock_and_verify, transpose_if_conv1d
from tinygpt.options import NEUTRAL_SAMPLING_OPTIONS

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
# For each --dtype: the type of the weight matrices, and the file type in the header.
GGUF_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A GGUF file cannot store a pre-tokenizer pattern, only the name of one that llama.cpp implements.
PRE_TOKENIZER_NAMES = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (_QWEN2_PATTERN, "bytes"): "qwen2",
    (_QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
    ("gpt-2 words",): "gpt-2",
    ("digits", "gpt-2 words"): "smollm",
}
# Ollama renders a template that does not use .Messages once for each earlier turn.
_OLLAMA_LAST_PROMPT = (
    '{{ $prompt := "" }}{{ range .Messages }}{{ if eq .Role "user" }}{{ $prompt = .Content }}{{ end }}{{ end }}'
    "{{ $prompt }}"
)
OLLAMA_TASK_TEMPLATE = "{{ .System }}<|prompt|>" + _OLLAMA_LAST_PROMPT + "<|answer|>"
OLLAMA_SINGLE_TURN_TEMPLATE = (
    "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}"
    "<|im_start|>user\n" + _OLLAMA_LAST_PROMPT + "<|im_end|>\n<|im_start|>assistant\n"
)
OLLAMA_CHAT_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
# A text model needs a template too: llama.cpp uses ChatML for a file that has none.
TEXT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Precedes the template of a pretrained model that was fine-tuned on a task.
_DROP_HISTORY = (
    "{% set last_prompt = namespace(index=0) %}{% for message in messages %}"
    "{% if message.role == 'user' %}{% set last_prompt.index = loop.index0 %}{% endif %}{% endfor %}"
    "{% set messages = (messages[:last_prompt.index] | selectattr('role', 'equalto', 'system') | list)"
    " + messages[last_prompt.index:] %}{{ '' }}"
)
OLLAMA_MAX_CONTEXT = 4096  # Ollama allocates the whole KV cache when it loads a model


def write_gguf(
    model: TinyGPTForCausalLM, tokenizer: PreTrainedTokenizerFast, file: Path, dtype: str, is_chat: bool
) -> None:
    stock_model = convert_to_stock_and_verify(model)
    architecture = stock_model.config.model_type
    config = model.config
    _check_llama_cpp_support(architecture, config)
    writer = gguf.GGUFWriter(file, architecture)
    _, file_type = GGUF_TYPES[dtype]
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_hyperparameters(writer, architecture, config)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    _add_end_tokens(writer, model, tokenizer)
    _add_chat_templates(writer, tokenizer, is_chat, ignores_history=get_model_kind(model, tokenizer) == "task")
    _add_tensors(writer, stock_model, config, dtype)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_tensors(writer: gguf.GGUFWriter, stock_model: PreTrainedModel, config: PreTrainedConfig, dtype: str) -> None:
    architecture = stock_model.config.model_type
    name_map = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config.num_hidden_layers)
    for name, parameter in stock_model.named_parameters():  # omits a tied lm_head, as llama.cpp expects
        weight = transpose_if_conv1d(name, parameter.detach()).float().numpy()
        if architecture == "llama" and (".q_proj" in name or ".k_proj" in name):
            weight = _interleave_rope_channels(weight, config.head_dim)
        is_quantizable = weight.ndim == 2 and ".wpe" not in name
        tensor_type, _ = GGUF_TYPES[dtype if is_quantizable else "float32"]
        block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]
        if weight.shape[-1] % block_size:  # q8_0 needs rows of whole blocks
            tensor_type = gguf.GGMLQuantizationType.F16
        data = gguf.quantize(np.ascontiguousarray(weight), tensor_type)
        gguf_name = str(name_map.get_name(name, try_suffixes=(".weight", ".bias")))
        writer.add_tensor(gguf_name, data, raw_dtype=tensor_type)
    if architecture == "llama" and config.rope_parameters["rope_type"] != "default":
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        unscaled_inv_freq = config.rope_parameters["rope_theta"] ** -exponents
        scaling_factors = unscaled_inv_freq / RotaryEmbedding(config).inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", scaling_factors.astype(np.float32))


def _interleave_rope_channels(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """Reorder each head's rows: llama.cpp's Llama rotates channels (2i, 2i + 1), and not (i, i + head_dim / 2)."""
    halves = weight.reshape(-1, 2, head_dim // 2, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _check_llama_cpp_support(architecture: str, config: PreTrainedConfig) -> None:
    rope_type = config.rope_parameters["rope_type"]
    if architecture == "gpt2" and config.hidden_act != "gelu_pytorch_tanh":
        setting = f"hidden_act={config.hidden_act!r} (only gelu_pytorch_tanh)"
    elif architecture == "qwen3" and config.attention_bias:
        setting = "attention_bias=True"
    elif rope_type == "yarn" or (architecture.startswith("qwen") and rope_type != "default"):
        setting = f"rope_type={rope_type!r}"
    elif architecture == "qwen2" and config.head_dim * config.num_attention_heads != config.hidden_size:
        setting = f"head_dim={config.head_dim}"
    else:
        return
    raise TinyGPTError(f"A {architecture} GGUF file does not support {setting}. Use --to transformers.")


def _add_hyperparameters(writer: gguf.GGUFWriter, architecture: str, config: PreTrainedConfig) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    if architecture == "gpt2":
        writer.add_layer_norm_eps(config.rms_norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _describe_pre_tokenizer_step(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "gpt-2 words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    return step.get("pattern", {}).get("Regex", "unknown")


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerFast, vocab_size: int) -> None:
    encoder = TextEncoder(tokenizer)
    serialized = json.loads(encoder.backend.to_str())
    pre_tokenizer = serialized["pre_tokenizer"] or {"type": "none"}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    pre_tokenizer_name = PRE_TOKENIZER_NAMES.get(tuple(map(_describe_pre_tokenizer_step, steps)))
    if serialized["model"]["type"] != "BPE" or pre_tokenizer_name is None:
        raise TinyGPTError(
            "GGUF export needs a byte-level BPE tokenizer like that of TinyGPT, GPT-2, SmolLM, Qwen or Llama 3."
        )

    if pre_tokenizer_name == "qwen35" and _has_combining_mark_tokens(encoder):
        log_message(
            "This vocabulary has tokens with combining marks, as in Hindi or vowelled Arabic. Ollama (as of 0.24) "
            "splits a prompt at those marks, which may degrade the output. llama.cpp tokenizes them correctly."
        )

    tokens = [encoder.backend.id_to_token(index) for index in range(vocab_size)]
    token_types = [gguf.TokenType.NORMAL if token else gguf.TokenType.UNUSED for token in tokens]
    for token in serialized["added_tokens"]:
        if token["id"] < vocab_size:
            token_types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    if out_of_range_tokens := [token["content"] for token in serialized["added_tokens"] if token["id"] >= vocab_size]:
        log_message(
            f"The model has no embedding for these tokens, so the file omits them: {reprlib.repr(out_of_range_tokens)}"
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name)
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(token_types)
    # llama.cpp requires at least one merge. A merge of two EOS tokens never applies.
    merges = serialized["model"]["merges"] or [[tokenizer.eos_token] * 2]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(encoder.document_start_ids[0])
    writer.add_add_bos_token(bool(encoder.prefix_ids))
    if tokenizer.pad_token_id is not None and tokenizer.pad_token_id < vocab_size:
        writer.add_pad_token_id(tokenizer.pad_token_id)


def _add_chat_templates(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerFast, is_chat: bool, ignores_history: bool
) -> None:
    chat_template = tokenizer.chat_template
    templates = dict(chat_template) if isinstance(chat_template, dict) else {"default": chat_template}
    if not is_chat:
        bos_prefix = "{{ bos_token }}" if TextEncoder(tokenizer).prefix_ids else ""
        templates["default"] = bos_prefix + TEXT_TEMPLATE
    elif ignores_history and chat_template != TASK_TEMPLATE:  # that template drops the history itself
        templates["default"] = _DROP_HISTORY + templates["default"]
    named_templates = [{"name": name, "template": _replace_generation_tags(text)} for name, text in templates.items()]
    writer.add_chat_template(named_templates)


def _has_combining_mark_tokens(encoder: TextEncoder) -> bool:
    """Return whether any token contains both a letter and a combining mark."""
    tokens = encoder.backend.decode_batch([[index] for index in range(encoder.backend.get_vocab_size())])
    token_categories = ({unicodedata.category(character)[0] for character in token} for token in tokens)
    return any({"L", "M"} <= categories for categories in token_categories)


def _replace_generation_tags(template: str) -> str:
    """Replace `generation` tags, which only transformers supports, with `if true`, which trims whitespace alike."""
    tag = re.compile(r"({%[-+]?)\s*(end)?generation\s*([-+]?%})")
    return tag.sub(lambda match: f"{match[1]} {'endif' if match[2] else 'if true'} {match[3]}", template)


def _add_end_tokens(writer: gguf.GGUFWriter, model: TinyGPTForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    """Fill llama.cpp's three end-token fields (it infers any others from their text), and Ollama's list."""
    end_ids = find_end_token_ids(model, tokenizer)
    setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for set_token_id, token_id in zip(setters, end_ids, strict=False):
        set_token_id(token_id)
    writer.add_array("tokenizer.ggml.eos_token_ids", end_ids)


def _is_chatml(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Return whether the template renders conversations as OLLAMA_CHAT_TEMPLATE does."""
    turns = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:2]):
        try:
            rendered = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError:  # some templates reject a system message
            return False
        chatml = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages)
        if rendered.removeprefix(tokenizer.bos_token or "") != f"{chatml}<|im_start|>assistant\n":
            return False
    return True


def render_modelfile(
    model: TinyGPTForCausalLM, tokenizer: PreTrainedTokenizerFast, file_name: str, is_chat: bool
) -> str:
    """Return the Modelfile. It lists the model's sampling settings, since Ollama's defaults suit large chat models."""
    sampling = model.generation_config
    settings: dict[str, Any] = {"num_ctx": min(model.config.max_position_embeddings, OLLAMA_MAX_CONTEXT)}
    if sampling.do_sample is not None:
        if sampling.do_sample:
            settings |= {name: getattr(sampling, name) or neutral for name, neutral in NEUTRAL_SAMPLING_OPTIONS.items()}
        else:
            settings["temperature"] = 0
        settings["repeat_penalty"] = f"{sampling.repetition_penalty or 1:g}"
    lines = [f"FROM ./{file_name}", *(f"PARAMETER {name} {value}" for name, value in settings.items())]
    if not is_chat:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif tokenizer.chat_template == TASK_TEMPLATE:
        lines.append(f'TEMPLATE """{OLLAMA_TASK_TEMPLATE}"""')
    elif _is_chatml(tokenizer):  # Ollama derives any other template from the one in the file
        ignores_history = get_model_kind(model, tokenizer) == "task"
        template = OLLAMA_SINGLE_TURN_TEMPLATE if ignores_history else OLLAMA_CHAT_TEMPLATE
        lines.append(f'TEMPLATE """{template}"""')
    stop_strings = [str(tokenizer.decode(token_id)) for token_id in find_end_token_ids(model, tokenizer)]
    # A Modelfile has no way to escape these characters. The ids in the GGUF file still stop generation.
    lines += [f'PARAMETER stop "{stop}"' for stop in stop_strings if not re.search(r'["\x00-\x1f]', stop)]
    return "\n".join(lines) + "\n"
