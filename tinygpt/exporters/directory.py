"""Writing a stock transformers directory, a PEFT adapter or a GGUF file."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy from safetensors.torch import load_file, save_file
lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.console import log_message, silence_transformers
from tinygpt.errors import TinyGPTError
from tinygpt.exporters.legacy_fields import add_legacy_fields
from tinygpt.exporters.usage import USAGE_HEADING, render_adapter_usage, render_python_usage
from tinygpt.storage.atomic import remove_file, write_json
from tinygpt.storage.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_DIRECTORY,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    LOSS_PLOT_FILE,
    MODEL_CARD_FILE,
    RELATIVE_BASE_PATH,
    read_adapter_config,
)
from tinygpt.storage.outputs import Output, check_overwrite
lazy from modeling_tinygpt import TinyGPTForCausalLM
lazy from tinygpt.exporters.gguf import render_modelfile, write_gguf
lazy from tinygpt.exporters.serving import configure_stock_tokenizer
lazy from tinygpt.models.adapter_base import BASE_FINGERPRINT, compute_fingerprint, make_relative_path
lazy from tinygpt.models.adapters import check_adapter, convert_adapter_to_stock_gpt2, uses_tinygpt_weight_names
lazy from tinygpt.models.layouts import (
    are_logits_close,
    compute_probe_logits,
    convert_to_stock_and_verify,
    is_stock_class,
)
lazy from tinygpt.models.loading import load_model, read_config, resolve_adapter_base
lazy from tinygpt.models.saving import save_pretrained

MODELFILE = "Modelfile"


@contextmanager
def stage_directory(output_directory: Path, overwrite: bool) -> Iterator[Output]:
    """Lock `output_directory`, which must be new, empty or an earlier export."""
    if output_directory.is_file():
        raise TinyGPTError(f"--out {output_directory} is a file, and not an earlier export. Name a directory.")
    output = Output(output_directory, "export", output_directory)
    with output.stage_files():
        previous_names = output.read_checksums().keys()
        is_empty = all(name.startswith(output.state_prefix) for name in os.listdir(output_directory))
        if not previous_names and not is_empty:
            raise TinyGPTError(
                f"{output_directory} is not empty, and is not an earlier export with recorded checksums. "
                "Choose another --out."
            )
        check_overwrite(output, previous_names - {MODEL_CARD_FILE, LOSS_PLOT_FILE}, overwrite)
        yield output


@contextmanager
def stage_gguf(file: Path, overwrite: bool) -> Iterator[Output]:
    """Lock `file`, which must be new or an earlier export."""
    if re.search(r'[\x00-\x1f"]', file.name):
        raise TinyGPTError(f"A Modelfile cannot reference {file.name!r}, which has a quote or a control character.")
    if file.parent.is_file():
        raise TinyGPTError(f"--out {file.parent} is a file. Name a directory, or a file that ends in .gguf.")
    output = Output.for_file(file)
    with output.stage_files():
        check_overwrite(output, [file.name, _choose_modelfile_name(output)], overwrite)
        yield output


def _choose_modelfile_name(output: Output) -> str:
    """Return `Modelfile`, or `NAME.Modelfile` if that file belongs to another model or was edited."""
    return MODELFILE if output.is_replaceable(MODELFILE) else output.display_path.with_suffix(f".{MODELFILE}").name


def find_modelfile(gguf_file: Path) -> Path:
    """Return the path of the Modelfile that names `gguf_file`, which the user may have edited."""
    default_file = gguf_file.with_name(MODELFILE)
    if default_file.is_file() and f"FROM ./{gguf_file.name}".encode() in default_file.read_bytes().splitlines():
        return default_file
    return gguf_file.with_suffix(f".{MODELFILE}")


def export_transformers(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    card_directory: Path | None,
    output: Output,
    dtype: str,
    is_chat: bool,
) -> None:
    """Write a directory that loads with a stock transformers class."""
    is_already_stock = is_stock_class(model)
    stock_model = model if is_already_stock else convert_to_stock_and_verify(model)
    expected_logits = compute_probe_logits(stock_model)
    tokenizer = configure_stock_tokenizer(stock_model, tokenizer, is_chat)
    if dtype == "float16":
        stock_model = stock_model.half()
    staging_directory = output.staging_directory
    with silence_transformers():
        save_pretrained(stock_model, staging_directory)
        tokenizer.save_pretrained(staging_directory)
        add_legacy_fields(staging_directory)
        if is_already_stock:  # a converted model was verified during conversion
            reloaded_logits = compute_probe_logits(load_model(str(staging_directory)))
            if not are_logits_close(reloaded_logits, expected_logits.to(stock_model.dtype)):
                raise TinyGPTError(
                    f"The logits of this {type(stock_model).__name__} change when it is saved and reloaded. "
                    "Was the network edited in memory?"
                )
    copy_card(card_directory, staging_directory, render_python_usage(is_chat, has_own_code=False))
    _commit_directory(output, CONFIG_FILE)


def find_adapter(name: str, revision: str | None = None) -> Path:
    """Return the local directory of the adapter. `name` is a LoRA run, or an adapter's directory or Hub repo."""
    candidates = [(name, revision)]
    if Path(name, ADAPTER_DIRECTORY).is_dir():
        candidates.insert(0, (str(Path(name, ADAPTER_DIRECTORY)), None))
    for adapter_name, adapter_revision in candidates:
        fields = read_adapter_config(adapter_name, adapter_revision)
        if fields is not None:
            resolve_adapter_base(adapter_name, fields, adapter_revision)  # raises if the base is unusable
            return check_adapter(adapter_name, fields, adapter_revision).parent
    raise TinyGPTError(f"{name} has no adapter. Only a run that was trained with --lora has one.")


def export_adapter(
    merged_model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    adapter_directory: Path,
    card_directory: Path | None,
    output: Output,
) -> None:
    """Write a PEFT adapter, after verifying that on its base it reproduces the logits of `merged_model`."""
    fields = read_adapter_config(str(adapter_directory)) or {}
    weights = load_file(adapter_directory / ADAPTER_WEIGHTS_FILE)
    base = fields["base_model_name_or_path"]
    revision = fields.get("revision")
    metadata = {"format": "pt"}
    if fingerprint := compute_fingerprint(base, revision):
        metadata[BASE_FINGERPRINT] = fingerprint
    if os.path.isdir(base):  # PEFT resolves the path against the working directory
        fields["base_model_name_or_path"] = make_relative_path(base, Path.cwd())
        metadata[RELATIVE_BASE_PATH] = make_relative_path(base, output.directory)
    if uses_tinygpt_weight_names(weights, read_config(base, revision)):
        fields, weights = convert_adapter_to_stock_gpt2(fields, weights)
    staging_directory = output.staging_directory
    with silence_transformers():
        write_json(staging_directory / ADAPTER_CONFIG_FILE, fields)
        save_file(weights, staging_directory / ADAPTER_WEIGHTS_FILE, metadata)
        tokenizer.save_pretrained(staging_directory)
        merged_model.generation_config.to_json_file(staging_directory / GENERATION_CONFIG_FILE)
        reloaded_logits = compute_probe_logits(load_model(str(staging_directory)))
        if not are_logits_close(reloaded_logits, compute_probe_logits(merged_model)):
            raise TinyGPTError(
                f"Applied to {base}, the adapter does not reproduce the merged model's logits. "
                "Check whether the base model or the merged model has changed since training."
            )
    copy_card(card_directory, staging_directory, render_adapter_usage())
    _commit_directory(output, ADAPTER_CONFIG_FILE)
    if fields.get("trainable_token_indices"):
        log_message(
            "This adapter trains token embeddings, which vLLM and llama.cpp do not load. "
            "For those, export the merged model with --to transformers or --to gguf."
        )


def _commit_directory(output: Output, config_name: str) -> None:
    """Commit the staged files, preserving a model card or loss plot that the user wrote or edited."""
    preserved_names = [name for name in (MODEL_CARD_FILE, LOSS_PLOT_FILE) if not output.is_replaceable(name)]
    for name in preserved_names:
        remove_file(output.staging_directory / name)
    output.commit(last=config_name, preserved=preserved_names)
    for name in preserved_names:
        log_message(f"Kept {output.directory / name}, which you wrote or edited. It may describe the previous model.")


def export_gguf(
    model: TinyGPTForCausalLM, tokenizer: PreTrainedTokenizerFast, output: Output, dtype: str, is_chat: bool
) -> None:
    """Write a GGUF file and its Modelfile for Ollama."""
    file_name = output.display_path.name
    write_gguf(model, tokenizer, output.staging_directory / file_name, dtype, is_chat)
    modelfile_name = _choose_modelfile_name(output)
    modelfile_text = render_modelfile(model, tokenizer, file_name, is_chat)
    (output.staging_directory / modelfile_name).write_bytes(modelfile_text.encode())
    unused_names = output.read_checksums().keys() - {file_name, modelfile_name}
    output.commit(last=modelfile_name, preserved=[name for name in unused_names if not output.is_replaceable(name)])
    if modelfile_name != MODELFILE:
        log_message(
            f"Kept the existing {MODELFILE}, which is another model's or was edited. "
            f"For this export, run: ollama create NAME -f {modelfile_name}"
        )


def copy_card(source: Path | None, target: Path, usage: str) -> None:
    """Copy the model card and loss plot from `source` to `target`, replacing the card's last section with `usage`."""
    if source and (source / MODEL_CARD_FILE).is_file() and (source / LOSS_PLOT_FILE).is_file():
        card = (source / MODEL_CARD_FILE).read_bytes().replace(b"\r\n", b"\n")  # normalize Windows line endings
        (target / MODEL_CARD_FILE).write_bytes(card.split(USAGE_HEADING.encode())[0] + usage.encode())
        shutil.copyfile(source / LOSS_PLOT_FILE, target / LOSS_PLOT_FILE)
