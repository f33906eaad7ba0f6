"""Peak host memory of each rank under FSDP2, in real CPU processes, for a run that saves a checkpoint. Linux only.

Usage: python benchmarks/sharded_memory.py [PROCESS_COUNT ...]

On a CPU, a rank's shards and gradients are in host memory too. One process trains without FSDP2.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

import tinygpt
import tinygpt.training.run  # imported once, before the ranks are forked

MODEL_OPTIONS = {"layers": 12, "width": 512, "vocab_size": 400, "context": 16}
TRAIN_OPTIONS = {"steps": 2, "save_every": 1, "batch_size": 4, "optimizer": "adamw", "precision": "fp32", "threads": 1}
FIRST_PORT = 29600


def create_sharded_accelerator() -> Accelerator:
    """Accelerate selects FSDP2 only for GPUs, so its state is overridden here."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = Accelerator(fsdp_plugin=plugin)
    PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def measure_rank(rank: int, process_count: int, directory: Path) -> int:
    """Train as one rank, and return its peak resident set size in MiB."""
    accelerator = None
    if process_count > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        os.environ |= {"WORLD_SIZE": str(process_count), "LOCAL_WORLD_SIZE": str(process_count)}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(FIRST_PORT + process_count)}
        os.environ |= {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
        accelerator = create_sharded_accelerator()
    options = MODEL_OPTIONS | TRAIN_OPTIONS | {"out": directory / "run", "device": "cpu"}
    tinygpt.train(directory / "text.txt", accelerator=accelerator, **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def measure_ranks(process_count: int) -> list[int]:
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(process_count, context) as executor:
        Path(directory, "text.txt").write_text(topics["assignment"])
        futures = [executor.submit(measure_rank, rank, process_count, Path(directory)) for rank in range(process_count)]
        return [future.result() for future in futures]


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (1, 2, 4)):
        print(f"{count} processes, peak MiB per rank: {measure_ranks(count)}", flush=True)
