"""Validation of model names. A mistyped local path must fail immediately, and never be sent to the Hub."""

import os
import re
from pathlib import Path
from typing import TypeIs

from tinygpt.errors import TinyGPTError

_HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]{,95}/)?\w[\w.-]{,95}", re.ASCII)
_FILE_NAME_PATTERN = re.compile(
    r".*\.(txt|text|md|rst|jsonl?|ndjson|[ct]sv|parquet|xls[xm]?|ods|docx?|pdf|epub|html?|rtf|srt|vtt|ass"
    r"|zip|tar|t?gz|zst|gguf|safetensors)",
    re.IGNORECASE,
)


def is_name_or_path(value: object) -> TypeIs[str | os.PathLike[str]]:
    """Return whether `value` is a path or a Hub name, as opposed to a loaded model or tokenizer."""
    return isinstance(value, str | os.PathLike)


def is_hub_name(name: str) -> bool:
    path = Path(name)
    is_local = path.exists() or name.startswith("runs/") or ("/" in name and path.parent.exists())
    return bool(_HUB_NAME_PATTERN.fullmatch(name)) and not is_local and not _FILE_NAME_PATTERN.fullmatch(name)


def check_model_name(name: str) -> None:
    path = Path(name)
    if is_hub_name(name):
        return
    if path.is_file():
        raise TinyGPTError(f"{name} is a file. Pass a model directory or a Hub name.")
    if not path.is_dir():
        raise TinyGPTError(f"There is no model directory {name}.")
    if (path / "checkpoints").is_dir() and not any(path.glob("*.safetensors")):
        raise TinyGPTError(f"The run in {name} has not saved a model yet.")
    if not (path / "config.json").is_file() and not (path / "adapter_config.json").is_file():
        raise TinyGPTError(f"{name} is not a model directory: it has no config.json.")
