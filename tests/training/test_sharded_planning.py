"""The planner's choices for 1, 8 and 64 mocked GPUs of 80 GB, with models from 4M to 70B parameters."""

import functools
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tinygpt.data.corpus import CorpusStats
from tinygpt.errors import TinyGPTError
from tinygpt.options import TrainOptions
from tinygpt.training.lora.planner import _choose_base_precision, choose_lora
from tinygpt.training.planning.shape import Budget, choose_shape, count_parameters
from tinygpt.training.runtime.hardware import Hardware

SHAPES = {  # layers, width, feed-forward, heads, key and value heads, vocabulary
    "4M": (4, 256, 704, 4, 4, 4096),
    "1B": (16, 2048, 8192, 32, 8, 128_256),
    "7B": (32, 4096, 11_008, 32, 32, 32_000),
    "32B": (64, 5120, 27_648, 40, 8, 152_064),
    "70B": (80, 8192, 28_672, 64, 8, 128_256),
}
FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
LARGE_CORPUS = CorpusStats("", 10**11, 10**11, 1, False)


@pytest.fixture(autouse=True)
def mock_gpu_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))


@functools.cache
def build_meta_model(size):
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**dict(zip(FIELDS, SHAPES[size], strict=True)))).bfloat16()


def create_budget(gpu_count):
    return Budget("cuda", "bf16", None, 86_400, 86_400, 4e14 * gpu_count, worker_count=gpu_count)


def choose_method(size, gpu_count, is_sharded):
    """Return "full", or the precision of the base under LoRA."""
    hardware = Hardware(torch.device("cuda"), "bf16", gpu_count, is_sharded)
    model = build_meta_model(size)
    if not choose_lora(TrainOptions(), create_budget(gpu_count), model, LARGE_CORPUS, hardware):
        return "full"
    return _choose_base_precision(model, 16, 2048, hardware)


@pytest.mark.parametrize(
    ("size", "on_1", "on_8", "on_64"),
    [
        ("4M", "full", "full", "full"),
        ("1B", "full", "full", "full"),
        ("7B", "bf16", "full", "full"),
        ("32B", "int8", "bf16", "full"),
        ("70B", None, "bf16", "full"),
    ],
)
def test_sharding_lets_more_gpus_train_more_of_a_model(size, on_1, on_8, on_64):
    assert choose_method(size, 8, is_sharded=True) == on_8
    assert choose_method(size, 64, is_sharded=True) == on_64
    for gpu_count in (1, 8, 64):  # under DDP, each GPU holds the whole model
        if on_1:
            assert choose_method(size, gpu_count, is_sharded=False) == on_1
        else:
            with pytest.raises(TinyGPTError, match="with FSDP2" if gpu_count > 1 else "smaller model"):
                choose_method(size, gpu_count, is_sharded=False)


def test_more_gpus_pretrain_a_larger_model():
    configs = [choose_shape(TrainOptions(), create_budget(count), LARGE_CORPUS, None) for count in (1, 8, 64)]
    on_1, on_8, on_64 = map(count_parameters, configs)
    assert 1e8 < on_1 < on_8 <= on_64
