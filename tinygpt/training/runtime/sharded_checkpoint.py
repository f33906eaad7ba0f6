"""Writing a checkpoint under FSDP2: each rank saves its own shards through torch.distributed.checkpoint (DCP).

DCP's default storage pickles its metadata, and all its storage classes need a shared file system. ShardWriter needs
neither. checkpoint_files.py describes the format, and loads it.
"""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult

from tinygpt.errors import TinyGPTError, describe_system_error
from tinygpt.storage.atomic import CHECKSUM_LENGTH
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.storage.safetensors_stream import serialize_safetensors
from tinygpt.training.runtime.checkpoint_files import commit_sharded_checkpoint
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.progress import TrainState

MAX_MESSAGE_BYTES = 2**26


class BackgroundSaver:
    """Writes one sharded checkpoint at a time, in a thread. Every rank calls its methods."""

    def __init__(self, run_directory: RunDirectory, distributed: Distributed) -> None:
        self.run_directory = run_directory
        # A separate process group, since the thread's collectives run concurrently with those of training.
        self.distributed = Distributed(distributed.accelerator, distributed.device)
        self.executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.pending_save: Future[None] | None = None

    def start_save(self, state: TrainState, tensors: dict[str, Tensor], write_model: Callable[[], None]) -> None:
        """Copy this rank's shards to host memory, and return. The thread first calls `write_model` on rank 0."""
        self.wait_for_save()
        snapshot = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self.pending_save = self.executor.submit(self._write_checkpoint, replace(state), snapshot, write_model)

    def is_saving(self) -> bool:
        return self.pending_save is not None and not self.pending_save.done()

    def wait_for_save(self) -> None:
        """Block until the pending save is committed. If it failed on any rank, raise on every rank."""
        pending_save, self.pending_save = self.pending_save, None
        if pending_save:
            pending_save.result()

    def close(self) -> None:
        self.executor.shutdown()
        self.distributed.close()

    def _write_checkpoint(
        self, state: TrainState, snapshot: dict[str, Tensor], write_model: Callable[[], None]
    ) -> None:
        run_on_main = self.distributed.run_on_main
        run_on_main(write_model)
        with ExitStack() as stack:

            def create_shard_directory() -> Path:
                staging_directory = stack.enter_context(self.run_directory.stage_files(in_background=True))
                # The name is unique, so a rank that can see this directory shares rank 0's file system.
                directory = staging_directory.absolute() / uuid.uuid4().hex
                directory.mkdir()
                return directory

            writer = ShardWriter(run_on_main(create_shard_directory), self.distributed)
            planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
            try:
                dcp.save(snapshot, storage_writer=writer, planner=planner, process_group=self.distributed.group)
            except dcp.CheckpointException as exception:
                raise self._convert_exception(exception) from exception
            run_on_main(lambda: commit_sharded_checkpoint(self.run_directory, state, writer.directory, writer.index))

    def _convert_exception(self, exception: dcp.CheckpointException) -> BaseException:
        rank, (error, _traceback) = min(exception.failures.items())
        if not isinstance(error, OSError):
            return error
        return TinyGPTError(
            f"Cannot save {self.run_directory.path} on rank {rank}: {describe_system_error(error)}. "
            "Previously saved files are intact. Fix the cause, then run the same command again."
        )


class ShardWriter(dcp.StorageWriter):
    """Writes one safetensors file per rank into `directory`. A rank that cannot see it sends its file to rank 0."""

    def __init__(self, directory: Path, distributed: Distributed) -> None:
        self.directory = directory
        self.distributed = distributed
        self.index: dict[str, Any] = {}  # set on rank 0: the files' checksums, and the shards' offsets

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return replace(plan, storage_data={"can_write": os.access(self.directory, os.W_OK)})

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        remote_ranks = [rank for rank, plan in enumerate(plans) if rank and not plan.storage_data["can_write"]]
        return [replace(plan, storage_data={"remote_ranks": remote_ranks}) for plan in plans]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        shards = {item.index.fqn: cast(Tensor, planner.resolve_data(item)) for item in plan.items}
        digest = hashlib.sha256()

        def serialize_shards() -> Iterator[memoryview]:
            for buffer in serialize_safetensors(shards, shards.values()):
                digest.update(buffer)
                yield buffer

        self._store_file(serialize_shards(), plan.storage_data["remote_ranks"])
        checksum = digest.hexdigest()[:CHECKSUM_LENGTH]
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result([WriteResult(item.index, shards[item.index.fqn].nbytes, checksum) for item in plan.items])
        return future

    def _store_file(self, buffers: Iterator[memoryview], remote_ranks: list[int]) -> None:
        rank = self.distributed.rank
        group = self.distributed.group
        if rank in remote_ranks:
            _send_buffers(buffers, group)
            return
        streams = {rank: buffers}
        if self.distributed.is_main:
            streams |= {source: _receive_buffers(source, group) for source in remote_ranks}
        try:
            for source, stream in streams.items():
                with (self.directory / _format_file_name(source)).open("wb") as file:
                    file.writelines(stream)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            for stream in streams.values():  # a sender blocks until its whole file is received
                for _ in stream:
                    pass
            raise

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        checksums = {}
        tensors: dict[str, dict[str, Any]] = {}
        for name, entry in metadata.state_dict_metadata.items():
            assert isinstance(entry, dcp.TensorStorageMetadata)
            dtype = str(entry.properties.dtype).removeprefix("torch.")
            tensors[name] = {"shape": list(entry.size), "dtype": dtype, "offsets": {}}
        for rank, rank_results in enumerate(results):
            for result in rank_results:
                checksums[_format_file_name(rank)] = result.storage_data
                if result.size_in_bytes:  # a tensor with fewer rows than ranks has empty shards
                    tensors[result.index.fqn]["offsets"][_format_file_name(rank)] = list(result.index.offset or ())
        self.index = {"checksums": checksums, "tensors": tensors}

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        """A writer is used for one checkpoint."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """`directory` already exists."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return False


def _format_file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def _send_buffers(buffers: Iterable[memoryview], group: dist.ProcessGroup) -> None:
    """Send the bytes to rank 0, as messages that are each preceded by their length. A length of 0 ends the stream."""
    for buffer in buffers:
        for start in range(0, len(buffer), MAX_MESSAGE_BYTES):
            message = torch.frombuffer(bytearray(buffer[start : start + MAX_MESSAGE_BYTES]), dtype=torch.uint8)
            dist.send(torch.tensor([len(message)]), dst=0, group=group)
            dist.send(message, dst=0, group=group)
    dist.send(torch.tensor([0]), dst=0, group=group)


def _receive_buffers(source_rank: int, group: dist.ProcessGroup) -> Iterator[memoryview]:
    length = torch.tensor([0])
    while True:
        dist.recv(length, src=source_rank, group=group)
        if not length:
            return
        message = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(message, src=source_rank, group=group)
        yield message.numpy().data
