"""The distributed half of test_sharded_checkpoints.py. Each launch runs several scenarios, since imports are slow.

Usage: sharded_scenarios.py {save,reshard} DATA_FILE
"""

import errno
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from sharded_launcher import assert_blocks_are_sharded, create_sharded_accelerator
from support import TINY_OPTIONS, patch_step_hook

import tinygpt
from tinygpt.training import run
from tinygpt.training.runtime import sharded_checkpoint

OPTIONS = TINY_OPTIONS | {"dropout": 0.1, "batch_size": 7, "save_every": 4}
RELEASED_RUNS = [
    *((release, "interrupted") for release in ("0.1.0", "0.2.0", "0.3.0.dev", "0.3.0")),
    ("0.3.0", "task_interrupted"),
    ("0.3.0", "lora_interrupted"),
]
RANK = int(os.environ.get("RANK", 0))


def train_sharded(data, output_directory, options=OPTIONS):
    """Train under FSDP2, and assert which weights this rank holds."""
    accelerator = create_sharded_accelerator()
    prepare_model = run.prepare_model

    def prepare_and_check_model(setup, *arguments):
        assert all(parameter.is_meta == (RANK > 0) for parameter in setup.model.parameters())
        assert RANK == 0 or not (setup.optimizer_state or setup.adapter_weights)
        originals = [] if RANK else list(setup.model.parameters())
        distributed_prepare = arguments[1].prepare
        moved_parameters = []  # FSDP2 moves these to the GPU in place

        def record_parameters(module, optimizer):
            moved_parameters.extend(module.parameters())
            return distributed_prepare(module, optimizer)

        arguments[1].prepare = record_parameters
        model = prepare_model(setup, *arguments)
        if RANK == 0:
            assert set(moved_parameters).isdisjoint([*originals, *model.best_module.parameters()])
        return model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "prepare_model", prepare_and_check_model)
        tinygpt.train(data, out=output_directory, accelerator=accelerator, **options)
    assert_blocks_are_sharded(accelerator)


def hide_run_directory(patch):
    """Simulate a machine that does not share rank 0's file system."""
    if RANK > 0:
        patch.setattr(os, "access", lambda *_: False)
        patch.setattr(os, "fsync", lambda _: pytest.fail("a remote rank wrote a file"))
    patch.setattr(sharded_checkpoint, "MAX_MESSAGE_BYTES", 1000)


def interrupt_at_step_7(data, output_directory, is_remote):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tinygpt.Interrupted):
        if is_remote:
            hide_run_directory(patch)
        patch_step_hook(patch, lambda step: step == 7 and signal.raise_signal(signal.SIGINT))
        train_sharded(data, output_directory)


def train_during_blocked_save(data):
    """Block the commit of step 4's checkpoint until step 6, and copy the run then, as a kill would leave it."""
    options = OPTIONS | {"steps": 200, "save_every": 2}  # so that no evaluation falls in these steps
    shards_written = threading.Event()
    steps_done = threading.Event()
    commit = sharded_checkpoint.commit_sharded_checkpoint

    def commit_after_steps(run_directory, state, *arguments):
        if state.step == 4:
            shards_written.set()
            assert steps_done.wait(timeout=120), "training waited for the save"
        commit(run_directory, state, *arguments)

    def copy_run_and_stop(step):
        if step == 6:
            if RANK == 0:
                assert shards_written.wait(timeout=120)
                shutil.copytree("blocked", "killed")
            steps_done.set()
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(tinygpt.Interrupted):
        patch.setattr(sharded_checkpoint, "commit_sharded_checkpoint", commit_after_steps)
        patch_step_hook(patch, copy_run_and_stop)
        train_sharded(data, "blocked", options)


def fail_save_with_full_disk(data, failing_rank):
    """If rank 0 fails, the other rank is remote, and is still sending its file."""
    format_file_name = sharded_checkpoint._format_file_name

    def raise_disk_full(rank):
        if failing_rank == RANK:
            raise OSError(errno.ENOSPC, "No space left on device")
        return format_file_name(rank)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(tinygpt.TinyGPTError, match="No space left"):
        if failing_rank == 0:
            hide_run_directory(patch)
        patch.setattr(sharded_checkpoint, "_format_file_name", raise_disk_full)
        train_sharded(data, "disk_full")


def copy_run(source, target):
    if RANK == 0:
        shutil.copytree(source, target)
    dist.barrier()


def run_save_scenarios(data):
    train_sharded(data, "uninterrupted")
    interrupt_at_step_7(data, "interrupted", is_remote=False)
    interrupt_at_step_7(data, "interrupted_remote", is_remote=True)
    copy_run("interrupted_remote", "disk_full")
    for failing_rank in (0, 1):
        fail_save_with_full_disk(data, failing_rank)
    train_sharded(data, "disk_full")
    train_during_blocked_save(data)
    for release, name in RELEASED_RUNS:
        os.chdir(release)
        expected = json.loads(Path("expected.json").read_text())
        expected_run = expected["runs"][name]
        train_sharded(expected_run["data"], name, expected_run.get("options") or expected["options"])
        os.chdir("..")


def run_reshard_scenarios(data):
    tinygpt.train(data, out="resumed_ddp", **OPTIONS)
    train_sharded(data, "resumed_fsdp2")


if __name__ == "__main__":
    {"save": run_save_scenarios, "reshard": run_reshard_scenarios}[sys.argv[1]](sys.argv[2])
