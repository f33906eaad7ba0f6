"""The `push` command."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.commands.decorator import command
from tinygpt.commands.export import Dtype, ExportFormat, export, find_adapter_directory, find_card_directory
from tinygpt.commands.load import check_model, is_name_or_path
from tinygpt.errors import TinyGPTError
from tinygpt.exporters.directory import copy_card, find_modelfile
from tinygpt.exporters.hub import ensure_writable_repo, get_repo_url, push_model, upload_directory
from tinygpt.exporters.usage import render_gguf_usage
from tinygpt.models.model_code import check_model_code_unedited
from tinygpt.options import Option, PathLike
from tinygpt.storage.atomic import list_files
from tinygpt.storage.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    SHARD_INDEX_FILE,
    WEIGHTS_FILE,
    read_fields,
)
from tinygpt.storage.model_names import is_hub_name


@command()
def push(
    model: Annotated[PathLike | Any, Option("A run directory, an export or a GGUF file.", positional=True)],
    repo: Annotated[str, Option("The repo on the Hub, as USER/NAME.", positional=True)],
    *,
    public: Annotated[bool, Option("Make the repo public, if it is new.")] = False,
    to: Annotated[ExportFormat | None, Option("Export to this format, and publish the export.")] = None,
    dtype: Dtype = "float32",
    tokenizer: "PreTrainedTokenizerFast | None" = None,
) -> str:
    """Publish a model on the Hugging Face Hub. Only the model, tokenizer, model card and loss plot are uploaded.

    Return the repo's URL.
    """
    if dtype != "float32" and not to:
        raise TinyGPTError("--dtype needs --to.")
    if to:
        return _push_export(model, repo, public, to=to, dtype=dtype, tokenizer=tokenizer)
    if not is_name_or_path(model):
        check_model(model)
        commit = push_model(model, repo, tokenizer=tokenizer, private=not public)
        return get_repo_url(commit.repo_url.repo_id)
    if tokenizer is not None:
        raise TinyGPTError("tokenizer= needs a loaded model or to=. A directory is published with its own tokenizer.")
    path = Path(model).expanduser()
    if path.is_file() and path.suffix.lower() == ".gguf":
        names = (path.name, find_modelfile(path).name)
        return upload_directory(path.parent, ensure_writable_repo(repo, public), names)
    _check_model_directory(path)
    if (path / ADAPTER_CONFIG_FILE).exists():  # export first, since PEFT's model card may contain a local path
        return _push_export(path, repo, public, to="adapter")
    return upload_directory(path, ensure_writable_repo(repo, public))


def _check_model_directory(path: Path) -> None:
    if not any((path / name).is_file() for name in (WEIGHTS_FILE, SHARD_INDEX_FILE, ADAPTER_WEIGHTS_FILE)):
        raise TinyGPTError(f"{path} is not a model directory: it has no {WEIGHTS_FILE}.")
    check_model(path)
    code_files = {file.name: file for file in path.glob("*.py")}
    check_model_code_unedited(str(path), read_fields(path / CONFIG_FILE), code_files.get)


def _check_base_is_on_hub(adapter_directory: Path) -> None:
    """Raise if the base is a local path, which others cannot load and which would leak this machine's layout."""
    config_file = adapter_directory / ADAPTER_CONFIG_FILE
    base = read_fields(config_file)["base_model_name_or_path"]
    if not is_hub_name(base):
        raise TinyGPTError(
            f"The adapter's base is a local directory, {base}. Push that base, and set its repo id as "
            f"base_model_name_or_path in {config_file}. Or publish the merged model."
        )


def _push_export(model: PathLike | PreTrainedModel, repo: str, public: bool, **export_options: Any) -> str:
    if is_name_or_path(model):
        _check_model_directory(Path(model).expanduser())
    if export_options["to"] == "adapter":
        _check_base_is_on_hub(find_adapter_directory(model))
    with tempfile.TemporaryDirectory() as temporary:
        export_directory = Path(temporary)
        export(model, out=export_directory, **export_options)
        if export_options["to"] == "gguf":
            copy_card(find_card_directory(model), export_directory, render_gguf_usage())
        names = [name for name in list_files(export_directory) if not name.startswith(".")]  # skip the manifest
        return upload_directory(export_directory, ensure_writable_repo(repo, public), names)
