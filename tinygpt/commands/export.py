"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.commands.decorator import command
from tinygpt.commands.load import Model, Revision, check_model, get_model_name, is_name_or_path, open_model
from tinygpt.errors import TinyGPTError, require_extra
from tinygpt.exporters.directory import (
    export_adapter,
    export_gguf,
    export_transformers,
    find_adapter,
    stage_directory,
    stage_gguf,
)
from tinygpt.options import Option, PathLike
lazy from tinygpt.models.kind import supports_chat
lazy from tinygpt.models.layouts import convert_to_tinygpt, is_convertible, is_stock_class
lazy from tinygpt.models.loading import get_origin
lazy from tinygpt.models.saving import find_unchanged_source_directory

GGUF_CONVERTER_HINT = "Pass its directory to llama.cpp's convert_hf_to_gguf.py instead: docs/export.md has the steps."
ExportFormat = Literal["transformers", "gguf", "adapter"]
Dtype = Annotated[Literal["float32", "float16", "q8_0"], Option("The data type of the weights. q8_0 needs --to gguf.")]


@command()
def export(
    model: Model,
    *,
    to: Annotated[ExportFormat, Option("A stock transformers directory, a GGUF file or a LoRA run's PEFT adapter.")],
    out: Annotated[PathLike, Option("The output directory or, for GGUF, the output file.")],
    dtype: Dtype = "float32",
    overwrite: Annotated[bool, Option("Replace an earlier export. Modified files are never replaced.")] = False,
    revision: Revision = None,
    tokenizer: "PreTrainedTokenizerFast | None" = None,
) -> Path:
    """Write a model in a format that needs none of TinyGPT's code."""
    output_path = Path(out).expanduser()
    if to == "gguf":
        require_extra("gguf", "gguf")
        if output_path.suffix.lower() != ".gguf":
            output_path /= "model.gguf"
        staging = stage_gguf(output_path, overwrite)
    elif dtype == "q8_0" or (to == "adapter" and dtype != "float32"):
        raise TinyGPTError(f"--dtype {dtype} is not supported with --to {to}. Use --to gguf.")
    else:
        staging = stage_directory(output_path, overwrite)

    with staging as output:
        adapter_directory = find_adapter_directory(model, revision) if to == "adapter" else None
        loaded_model, tokenizer = open_model(model, revision, "cpu", tokenizer)
        loaded_model = loaded_model.float()
        is_chat = supports_chat(loaded_model, tokenizer)
        if adapter_directory:
            export_adapter(loaded_model, tokenizer, adapter_directory, find_card_directory(model), output)
        elif to == "gguf":
            loaded_model = convert_to_tinygpt(loaded_model, hint=GGUF_CONVERTER_HINT)
            export_gguf(loaded_model, tokenizer, output, dtype, is_chat)
        else:
            if not is_stock_class(loaded_model) or is_convertible(loaded_model.config):
                loaded_model = convert_to_tinygpt(loaded_model)
            card_directory = find_card_directory(model)
            export_transformers(loaded_model, tokenizer, card_directory, output, dtype, is_chat)
    return output_path


def find_adapter_directory(model: PathLike | PreTrainedModel, revision: str | None = None) -> Path:
    """Return the directory of the model's adapter. For a loaded model, search where it was loaded from."""
    check_model(model)
    if is_name_or_path(model):
        return find_adapter(get_model_name(model), revision)
    if hasattr(model, "peft_config"):
        raise TinyGPTError("This is a PEFT model. Call its save_pretrained method to write the adapter.")
    origin = get_origin(model)
    return find_adapter(origin.name or get_model_name(model), origin.revision)


def find_card_directory(model: PathLike | PreTrainedModel) -> Path | None:
    """Return the directory whose model card describes this model, if any."""
    return Path(model).expanduser() if is_name_or_path(model) else find_unchanged_source_directory(model)
