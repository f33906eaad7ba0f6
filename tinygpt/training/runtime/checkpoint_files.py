"""The two checkpoint formats, which load on any number of processes. Neither contains a pickle.

    step-STEP-CHECKSUM.safetensors   every tensor, with the TrainState in its metadata
    step-STEP-CHECKSUM.shards/       under FSDP2: one safetensors file per rank, and index.json

The checksum in the name is that of the file, or of index.json, which has the checksums of the shard files.
A weight is stored under its parameter's name, and optimizer state as "parameter/key". LoRA stores no frozen weight.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tinygpt.console import log_message
from tinygpt.storage.atomic import commit_file, compute_checksum, read_json, write_json
from tinygpt.storage.migrations import migrate_optimizer_key
from tinygpt.storage.run_directory import (
    CORRUPT_SUFFIX,
    SHARDED_SUFFIX,
    SINGLE_FILE_SUFFIX,
    RunDirectory,
    remove_checkpoint,
)
from tinygpt.training.runtime.progress import TrainState

MAX_CHECKPOINT_COUNT = 2  # the older one is a fallback if the newer one is corrupt
INDEX_FILE = "index.json"

type TensorLoaders = dict[str, Callable[[], Tensor]]


class LazyTensors(Mapping[str, Tensor]):
    """Reads a tensor from the disk at each access, so that only one is in memory at a time."""

    def __init__(self, loaders: TensorLoaders) -> None:
        self._loaders = loaders

    def __getitem__(self, name: str) -> Tensor:
        return self._loaders[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


@dataclass
class Checkpoint:
    state: TrainState
    weights: dict[str, Tensor]
    optimizer_state: Mapping[str, Tensor]


def write_single_file_checkpoint(run_directory: RunDirectory, state: TrainState, tensors: dict[str, Tensor]) -> None:
    with run_directory.stage_files() as staging_directory:
        path = staging_directory / "checkpoint"
        cpu_tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        save_file(cpu_tensors, path, {"position": json.dumps(asdict(state))})
        commit_file(path, _build_checkpoint_path(run_directory, state, compute_checksum(path), SINGLE_FILE_SUFFIX))
    _remove_old_checkpoints(run_directory)


def commit_sharded_checkpoint(
    run_directory: RunDirectory, state: TrainState, shard_directory: Path, index: dict[str, Any]
) -> None:
    """Add index.json to a directory of complete shard files, and rename it into the run."""
    write_json(shard_directory / INDEX_FILE, {"state": asdict(state)} | index)
    path = _build_checkpoint_path(run_directory, state, compute_checksum(shard_directory / INDEX_FILE), SHARDED_SUFFIX)
    if not path.exists():  # otherwise this step has been saved already, with identical contents
        shard_directory.replace(path)
    _remove_old_checkpoints(run_directory)


def _build_checkpoint_path(run_directory: RunDirectory, state: TrainState, checksum: str, suffix: str) -> Path:
    return run_directory.checkpoint_directory / f"step-{state.step:010}-{checksum}{suffix}"


def _remove_old_checkpoints(run_directory: RunDirectory) -> None:
    for path in run_directory.list_checkpoints()[MAX_CHECKPOINT_COUNT:]:
        remove_checkpoint(path)


def load_checkpoint(run_directory: RunDirectory) -> Checkpoint:
    """Load the newest checkpoint that matches its checksums. Its optimizer state is read on demand."""
    paths = run_directory.list_checkpoints()
    path = next(filter(_matches_checksums, paths), None)
    if path is None:
        reason = f"the checkpoint {paths[0].name} fails its checksum" if paths else "it has no checkpoint"
        raise run_directory.create_corruption_error(reason)
    for corrupt_path in paths[: paths.index(path)]:
        log_message(f"The checkpoint {corrupt_path} is damaged. It is renamed, and the previous one is used.")
        remove_checkpoint(corrupt_path.with_suffix(CORRUPT_SUFFIX))
        corrupt_path.replace(corrupt_path.with_suffix(CORRUPT_SUFFIX))
    state, loaders = _open_shards(path) if path.suffix == SHARDED_SUFFIX else _open_single_file(path)
    weights = {name: load_tensor() for name, load_tensor in loaders.items() if "/" not in name}
    optimizer_loaders = {migrate_optimizer_key(name): loaders[name] for name in loaders if "/" in name}
    return Checkpoint(state, weights, LazyTensors(optimizer_loaders))


def _matches_checksums(path: Path) -> bool:
    if path.suffix != SHARDED_SUFFIX:
        return path.stem.endswith(compute_checksum(path))
    try:
        if not path.stem.endswith(compute_checksum(path / INDEX_FILE)):
            return False
        checksums = read_json(path / INDEX_FILE)["checksums"]
        with ThreadPoolExecutor() as executor:
            return list(executor.map(compute_checksum, [path / name for name in checksums])) == list(checksums.values())
    except FileNotFoundError:
        return False


def _open_single_file(path: Path) -> tuple[TrainState, TensorLoaders]:
    file = safe_open(path, "pt", backend="pread")

    def load_tensor(name: str) -> Tensor:
        return file.get_tensor(name).clone()

    state = TrainState(**json.loads(file.metadata()["position"]))
    return state, {name: partial(load_tensor, name) for name in file.keys()}  # noqa: SIM118


def _open_shards(directory: Path) -> tuple[TrainState, TensorLoaders]:
    index = read_json(directory / INDEX_FILE)
    files = {name: safe_open(directory / name, "pt", backend="pread") for name in index["checksums"]}

    def load_tensor(name: str) -> Tensor:
        entry = index["tensors"][name]
        tensor = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
        for file_name, offsets in entry["offsets"].items():
            shard = files[file_name].get_tensor(name)
            region = tuple(slice(offset, offset + size) for offset, size in zip(offsets, shard.shape, strict=True))
            tensor[region] = shard
        return tensor

    return TrainState(**index["state"]), {name: partial(load_tensor, name) for name in index["tensors"]}
