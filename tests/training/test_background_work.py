"""Work that must not block training: progress samples, and checkpoints that are still being written."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load
from support import ROOT
from torch.distributed.launcher.api import LaunchConfig
from torch.testing import assert_close

from tinygpt.storage.safetensors_stream import DTYPE_NAMES, serialize_safetensors
from tinygpt.training import run
from tinygpt.training.runtime.callbacks import SampleCallback
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.progress import MIN_SAVE_INTERVAL_SECONDS, Progress, TrainState

EVALUATION_LOGS = {"val_loss": 1.0}


def create_progress(get_seconds=lambda: 0.0, is_saving=lambda: False):
    plan = SimpleNamespace(steps=1000, seconds=None, evaluation_count=10)
    clock = SimpleNamespace(get_elapsed_seconds=get_seconds)
    return Progress(plan, TrainState(), clock, Distributed(None, torch.device("cpu")), None, is_saving)


def test_background_sample_does_not_block_and_does_not_queue(capsys):
    training_continued = threading.Event()

    def generate_sample():
        return "generated text" if training_continued.wait(timeout=10) else "training was blocked"

    with ThreadPoolExecutor(1) as executor:
        callback = SampleCallback(create_progress(), generate_sample, executor)
        callback.on_log(EVALUATION_LOGS)
        callback.on_log(EVALUATION_LOGS)
        training_continued.set()
    assert capsys.readouterr().err.strip() == "generated text"


@pytest.mark.parametrize(
    ("training_device", "parameter_count", "is_background"),
    [("cuda", 7 * 10**9, True), ("cuda", 4 * 10**6, False), ("cpu", 7 * 10**9, False)],
)
def test_only_large_cpu_copy_samples_in_background(training_device, parameter_count, is_background, monkeypatch):
    monkeypatch.setattr(run, "TextEncoder", lambda _tokenizer: None)
    monkeypatch.setattr(run, "generate_sample_line", lambda *_, is_greedy=False: is_greedy)
    best_module = SimpleNamespace(device=torch.device("cpu"), num_parameters=lambda: parameter_count)
    model = SimpleNamespace(best_module=best_module, device=torch.device(training_device))
    with ThreadPoolExecutor(1) as executor:
        callback = run._create_sample_callback(SimpleNamespace(tokenizer=None), model, None, None, executor)
    assert (callback.executor is executor) == is_background
    assert callback.generate_sample() == is_background


def test_save_timer_restarts_when_background_save_ends():
    now = 0
    save_end_time = 100
    progress = create_progress(lambda: now, is_saving=lambda: now <= save_end_time)
    while not progress.finish_step(tokens=1).save:
        now += 1
    assert now == save_end_time + MIN_SAVE_INTERVAL_SECONDS


def test_slurm_script_gives_workers_almost_all_of_the_signal_lead_time(monkeypatch):
    script = (ROOT / "examples/train.slurm").read_text()
    lead_seconds = int(re.search(r"--signal=TERM@(\d+)", script)[1])
    for name, value in re.findall(r"^export (\w+)=(\S+)$", script, re.MULTILINE):
        monkeypatch.setenv(name, value)
    config = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1)
    assert lead_seconds - 10 <= config.shutdown_timeout < lead_seconds


@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=str)
def test_streamed_tensors_load_with_safetensors(dtype):
    matrix = torch.arange(6).view(2, 3).to(dtype)
    tensors = {"transposed": matrix.T, "empty": matrix[:0], "scalar": matrix[1, 1]}
    assert_close(load(b"".join(serialize_safetensors(tensors, tensors.values()))), tensors, atol=0, rtol=0)
