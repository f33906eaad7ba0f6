"""An adapter's record of its base model, kept in the weights' metadata since PEFT warns of unknown config fields."""

import hashlib
import os
from pathlib import Path

from safetensors import safe_open

from tinygpt.errors import TinyGPTError
from tinygpt.storage.model_files import SHARD_INDEX_FILE, WEIGHTS_FILE, find_file, read_fields, read_metadata

BASE_FINGERPRINT = "base_fingerprint"
SAMPLES_PER_TENSOR = 256


def compute_fingerprint(name: str, revision: str | None = None) -> str | None:
    """Hash values sampled from each saved tensor, ignoring names and shards. Return None without safetensors files."""
    if weights_file := find_file(name, WEIGHTS_FILE, revision):
        files = [weights_file]
    elif index_file := find_file(name, SHARD_INDEX_FILE, revision):
        shard_names = set(read_fields(index_file).get("weight_map", {}).values())
        files = [file for shard_name in shard_names if (file := find_file(name, shard_name, revision))]
    else:
        return None
    digests = set()
    for file in files:
        with safe_open(file, "pt") as reader:
            for key in reader.offset_keys():
                values = reader.get_tensor(key).flatten()
                stride = values.numel() // SAMPLES_PER_TENSOR | 1  # odd, so that the samples span the columns
                digests.add(hashlib.sha256(values[::stride].float().contiguous().numpy()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def check_base_unchanged(adapter_name: str, weights_file: Path, base: str, revision: str | None) -> None:
    expected = read_metadata(weights_file).get(BASE_FINGERPRINT)
    if expected and compute_fingerprint(base, revision) not in (expected, None):
        raise TinyGPTError(
            f"The weights of {base} differ from those that the adapter {adapter_name} was trained on. "
            "Restore that base model, or use the run's directory, which holds the merged model."
        )


def make_relative_path(directory: str, start: Path) -> str:
    """Return the path with a leading dot, so that it is never parsed as a Hub name."""
    relative_path = Path(os.path.relpath(os.path.realpath(directory), start.resolve())).as_posix()
    return relative_path if relative_path.startswith("../") else f"./{relative_path}"
