"""Trains with real FSDP2 on CPUs, where Accelerate by itself would silently use DDP.

Usage: sharded_launcher.py TRAIN_OPTIONS_JSON [STEP_TO_INTERRUPT]
"""

import json
import signal
import sys
from contextlib import suppress

import pytest
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from support import patch_step_hook
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

import tinygpt


def create_sharded_accelerator():
    """The plugin takes its other settings from the launcher's config file, if there is one."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = Accelerator(fsdp_plugin=plugin)
    PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def assert_blocks_are_sharded(accelerator):
    [model] = accelerator._models
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    assert blocks and all(isinstance(block, FSDPModule) for block in blocks)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


def train_sharded(options, interrupted_step):
    accelerator = create_sharded_accelerator()
    patch_step_hook(pytest.MonkeyPatch(), lambda step: step == interrupted_step and signal.raise_signal(signal.SIGINT))
    with suppress(tinygpt.Interrupted):
        tinygpt.train(**options, accelerator=accelerator)
    assert_blocks_are_sharded(accelerator)
    [model] = accelerator._models
    assert all(parameter.to_local().numel() < parameter.numel() for parameter in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight


if __name__ == "__main__":
    train_sharded(json.loads(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)
