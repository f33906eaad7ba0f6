"""One rank of a training run in which ranks run out of memory at given points. It prints the final memory plan.

Usage: out_of_memory_launcher.py {ddp,fsdp} TRAIN_OPTIONS_JSON..., with torch.distributed's environment variables.
"""

import json
import os
import sys

import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from batch_support import enable_sampled_softmax_and_bpe_dropout
from sharded_launcher import create_sharded_accelerator

import tinygpt
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.runtime import batch_loader
from tinygpt.training.trainer import Trainer

# (step, rank) -> (index of the rank's micro-batch, where it fails). Each step halves the micro-batch once.
FAILURES = {
    (0, 1): (0, "before_forward"),
    (1, 0): (0, "forward"),
    (2, 1): (0, "backward"),
    (3, 0): (0, "backward"),
    (3, 1): (0, "forward"),
    (4, 1): (0, "after_forward"),
    (6, 0): (0, "backward"),  # by now a rank has several micro-batches
    (7, 1): (1, "backward"),
}


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


def inject_failures(patch):
    """Return a dictionary that receives the trainer."""
    get_micro_batches, compute_loss = Trainer.get_micro_batches, PreparedModel.compute_loss
    failures = dict(FAILURES)
    state = {"locations": {}}

    def start_step(self, step, progress):
        index, location = failures.pop((step, int(os.environ["RANK"])), (None, None))
        batch = get_micro_batches(self, step, progress)
        if index:  # a task's short rows may all fit in one micro-batch
            index = min(index, len(batch.micro_batches) - 1)
        state.update(trainer=self, locations={index: location}, index=0)
        return batch

    def compute_loss_or_fail(self, *arguments):
        location = state["locations"].pop(state["index"], None)
        state["index"] += 1
        if location == "before_forward":
            raise_out_of_memory()

        def fail_between_blocks(module, inputs):
            if location == "forward":
                raise_out_of_memory()
            if location == "backward":
                inputs[0].register_hook(raise_out_of_memory)

        with self.module.model.layers[1].register_forward_pre_hook(fail_between_blocks):
            loss = compute_loss(self, *arguments)
        if location == "after_forward":
            raise_out_of_memory()
        return loss

    patch.setattr(Trainer, "get_micro_batches", start_step)
    patch.setattr(PreparedModel, "compute_loss", compute_loss_or_fail)
    return state


if __name__ == "__main__":
    accelerator = create_sharded_accelerator() if sys.argv[1] == "fsdp" else Accelerator()
    for run_index, options in enumerate(map(json.loads, sys.argv[2:])):
        # With small buckets, some are already all-reduced when a backward pass fails.
        accelerator.ddp_handler = DistributedDataParallelKwargs(
            bucket_cap_mb=0.01, find_unused_parameters=run_index > 0
        )
        with pytest.MonkeyPatch.context() as patch:
            enable_sampled_softmax_and_bpe_dropout(patch)
            patch.setattr(batch_loader, "should_prefetch", lambda device: True)
            state = inject_failures(patch)
            tinygpt.train(**options, accelerator=accelerator)
        memory = state["trainer"].model.memory
        print(
            f"micro_batch_size={memory.micro_batch_tokens // memory.context} threshold={memory.checkpointing_threshold}"
        )
