"""Training and decoding on GPUs. What needs no GPU runs everywhere."""

import json
import socket
import time

import psutil
import pytest
import torch
from safetensors import safe_open
from support import TINY_OPTIONS, load_run_weights, patch_step_hook
from torch.testing import assert_close
from training_support import train_until_interrupted

import tinygpt
from tinygpt.commands import load
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training import setup
from tinygpt.training.runtime import distributed
from tinygpt.training.runtime.hardware import choose_precision

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_each_generation_of_gpu_gets_its_precision(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_fp16_backs_off_from_an_overflow_and_resumes_exactly(text_file, monkeypatch, tmp_path, device):
    original = torch.amp.GradScaler
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *arguments, **keywords: original(*arguments, init_scale=2.0**26, **keywords)
    )
    options = TINY_OPTIONS | {"precision": "fp16", "device": device, "steps": 24}
    uninterrupted = tinygpt.train(text_file, out="whole", **options)
    train_until_interrupted(text_file, 12, **options)
    with safe_open(RunDirectory(tmp_path / "run").list_checkpoints()[0], "pt") as checkpoint:
        assert 2**14 < json.loads(checkpoint.metadata()["position"])["loss_scaler"]["scale"] < 2**26
    assert_close(
        load_run_weights(tinygpt.train(text_file, out="run", **options)),
        load_run_weights(uninterrupted),
        atol=0,
        rtol=0,
    )
    assert uninterrupted.loss < tinygpt.train(text_file, out="short", **TINY_OPTIONS | {"steps": 4}).loss


@pytest.mark.slow
def test_preparing_a_large_corpus_does_not_count_against_minutes(text_file, monkeypatch, capsys):
    original, offset = time.monotonic, [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: original() + offset[0])
    monkeypatch.setattr("tinygpt.training.runtime.clock.MIN_SUSPENSION_SECONDS", 1e9)
    prepare_tokens = setup.prepare_tokens
    monkeypatch.setattr(
        setup, "prepare_tokens", lambda *arguments: (offset.insert(0, 3600.0), prepare_tokens(*arguments))[1]
    )
    monkeypatch.setattr(setup, "LARGE_CORPUS_BYTES", 1000)
    patch_step_hook(monkeypatch, lambda step: offset.insert(0, 3600.0 + 60 * step))
    run = tinygpt.train(text_file, **TINY_OPTIONS | {"steps": None, "minutes": 20})
    assert 15 <= run.steps <= 20 and "The --minutes start now" in capsys.readouterr().err


def test_conversations_do_not_use_cudnn_attention(text_file, chat_file, monkeypatch):
    cudnn_states = []
    patch_step_hook(monkeypatch, lambda _: cudnn_states.append(torch.backends.cuda.cudnn_sdp_enabled()))
    for data in (chat_file, text_file):
        tinygpt.train(data, **TINY_OPTIONS | {"steps": 1, "context": 64})
    assert cudnn_states == [False, True]


def test_a_small_model_writes_one_text_on_the_cpu(text_run, monkeypatch):
    monkeypatch.setattr(load, "select_device", lambda name: torch.device(name or "meta"))

    def get_device_type(is_single_sequence):
        return load.open_model(text_run, None, None, is_single_sequence=is_single_sequence)[0].device.type

    assert (get_device_type(True), get_device_type(False)) == ("cpu", "meta")
    monkeypatch.setattr(load, "MAX_CPU_PREFERRED_PARAMETERS", 1000)
    assert get_device_type(True) == "meta"


def test_gloo_gets_the_interface_that_reaches_the_first_machine(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    addresses = psutil.net_if_addrs()[distributed._find_interface_for_address("127.0.0.1")]
    assert "127.0.0.1" in [address.address for address in addresses if address.family == socket.AF_INET]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert distributed._find_interface_for_address("127.0.0.1") is None


@pytest.mark.gpu
def test_a_step_is_bf16_with_flash_attention_and_never_waits(text_file, monkeypatch):
    monkeypatch.setattr("tinygpt.training.runtime.progress.LOSS_LOG_COUNT", 1)
    patch_step_hook(monkeypatch, lambda step: torch.cuda.set_sync_debug_mode("error" if 14 <= step < 18 else "default"))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        run = tinygpt.train(text_file, size="1m", minutes=2)
    assert run.steps > 18 and "cuda, bf16" in (run.folder / "README.md").read_text()


@pytest.mark.gpu
def test_a_batch_too_large_is_accumulated_and_steps_are_reproducible(text_file):
    options = {"size": "28m", "steps": 2, "batch_size": 4096, "context": 512}
    first, second = (tinygpt.train(text_file, out=name, **options) for name in "ab")
    assert_close(load_run_weights(first), load_run_weights(second), atol=0, rtol=0)
    assert "cuda" in (first.folder / "README.md").read_text()


@pytest.mark.gpu
def test_decoding_again_reserves_no_more_memory(text_run):
    model, reserved = tinygpt.optimize(tinygpt.load(text_run, device="cuda")), []
    for _ in range(6):
        model.generate(torch.ones(1, 4, dtype=torch.long, device="cuda"), max_new_tokens=20)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
