"""File names in a model directory, and functions that find and read those files."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

lazy from safetensors import SafetensorError, safe_open
lazy from transformers.utils import cached_file

from tinygpt.storage.atomic import read_json

type ModelKind = Literal["text", "chat", "task"]  # the config's `model_kind`

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
MODEL_CARD_FILE = "README.md"
LOSS_PLOT_FILE = "loss.png"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TOKENIZER_FILES = ("tokenizer.json", TOKENIZER_CONFIG_FILE, "chat_template.jinja")
CHAT_TEMPLATES_DIRECTORY = "additional_chat_templates"  # for a tokenizer with several named templates
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_DIRECTORY = "adapter"  # a subdirectory of a LoRA run
RELATIVE_BASE_PATH = "relative_base_path"  # metadata key: the base model's path, relative to an exported adapter
# The files that every run publishes.
PUBLISHED_FILES = (WEIGHTS_FILE, CONFIG_FILE, GENERATION_CONFIG_FILE, *TOKENIZER_FILES, MODEL_CARD_FILE, LOSS_PLOT_FILE)
MODEL_NAME_PLACEHOLDER = "path/to/this/folder"  # in the model card's example; an upload substitutes the repo id
_SLOW_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "special_tokens_map.json", "added_tokens.json")
_LOCAL_CLASS_REFERENCE = re.compile(r'"([\w-]+)\.\w+"')  # "module.Class"
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


def read_fields(file: Path) -> dict[str, Any]:
    """Return the fields of a JSON file, or an empty dict if it is missing or corrupt."""
    try:
        return dict(read_json(file))
    except OSError, ValueError, TypeError:
        return {}


def read_metadata(safetensors_file: Path) -> dict[str, str]:
    """Return the header metadata, or an empty dict if the file is missing or corrupt."""
    with suppress(OSError, SafetensorError), safe_open(safetensors_file, "numpy") as reader:
        return reader.metadata() or {}
    return {}


def find_file(name: str, file_name: str, revision: str | None = None) -> Path | None:
    """Return the local path of `file_name` in the model directory or Hub repo `name`, or None if it is absent."""
    with suppress(OSError):
        return Path(str(cached_file(name, file_name, revision=revision)))
    return None


def read_adapter_config(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """Return the PEFT config of the directory or Hub repo `name`, or None if it is not an adapter."""
    file = find_file(name, ADAPTER_CONFIG_FILE, revision)
    if not file:
        return None
    fields = read_fields(file)
    base = str(fields.get("base_model_name_or_path"))
    if base.startswith(".") and not Path(base).is_dir():  # relative to another working directory
        relative_path = read_metadata(file.with_name(ADAPTER_WEIGHTS_FILE)).get(RELATIVE_BASE_PATH)
        if relative_path and (file.parent / relative_path).is_dir():
            fields["base_model_name_or_path"] = str((file.parent / relative_path).resolve())
    return fields


def resolve_file_source(name: str, file_name: str, revision: str | None = None) -> tuple[str, str | None]:
    """Return the model and revision that provide `file_name`. An adapter falls back to its run, then to its base."""
    fields = read_adapter_config(name, revision) or {}
    base = fields.get("base_model_name_or_path")
    if not base or find_file(name, file_name, revision):
        return name, revision
    directory = Path(name).absolute()
    run_directory = directory.parent
    is_in_run = directory.name == ADAPTER_DIRECTORY and (run_directory / WEIGHTS_FILE).is_file()
    if is_in_run and (run_directory / file_name).is_file():
        return str(run_directory), None
    return str(base), fields.get("revision")


def list_code_files(directory: Path) -> list[str]:
    """Return the Python files that transformers would run: those in `auto_map`, and their relative imports."""
    auto_maps = [read_fields(directory / name).get("auto_map") for name in (CONFIG_FILE, TOKENIZER_CONFIG_FILE)]
    pending_modules = _LOCAL_CLASS_REFERENCE.findall(json.dumps(auto_maps, ensure_ascii=False))
    file_names: list[str] = []
    while pending_modules:
        file = directory / f"{pending_modules.pop()}.py"
        if file.is_file() and file.name not in file_names:
            file_names.append(file.name)
            pending_modules += _RELATIVE_IMPORT.findall(file.read_text(errors="replace"))
    return sorted(file_names)


def list_published_files(directory: Path) -> list[str]:
    """Return the files to upload. This allowlist excludes training text, optimizer state and local paths."""
    names = [*PUBLISHED_FILES, *list_code_files(directory)]
    template_files = (directory / CHAT_TEMPLATES_DIRECTORY).glob("*.jinja")
    names += [f"{CHAT_TEMPLATES_DIRECTORY}/{file.name}" for file in template_files]
    if (directory / ADAPTER_CONFIG_FILE).exists():
        names += [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE]
    if not (directory / WEIGHTS_FILE).exists():
        shards = read_fields(directory / SHARD_INDEX_FILE).get("weight_map", {}).values()
        names += [SHARD_INDEX_FILE, *(file.name for file in directory.glob("*.safetensors") if file.name in shards)]
    if not (directory / "tokenizer.json").exists():
        names += _SLOW_TOKENIZER_FILES
    return sorted(name for name in names if (directory / name).is_file())
