"""Every command on a device that is not the CPU: on the mock accelerator, and on CUDA if it is present.

Each test's body runs in a worker process, in which that device is the default one. The CPU gives the expected values.
"""

import json
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, contextmanager
from functools import wraps
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from families import save_stock_model
from mock_accelerator import DEVICE_TYPE, MockCaptureStream, register_mock_accelerator
from support import TINY_OPTIONS, build_random_model, load_run_weights, make_random_ids, patch_step_hook
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tinygpt
from tinygpt import devices
from tinygpt.diagnostics import checks
from tinygpt.diagnostics.report import Report
from tinygpt.generation.backends import graph_runner, selection
from tinygpt.training import prepare_model

TRAINING = TINY_OPTIONS | {"steps": 4, "layers": 1, "context": 64, "batch_size": 4, "device": None}
FINE_TUNING = {"steps": 2, "batch_size": 2, "context": 64, "learning_rate": 0.01}
PROMPTS = ["Say red.", "Say the word cat.", "سیب", "12 sun."]
LOSS_TOLERANCES = {"fp32": 1e-3, "bf16": 0.02, "fp16": 0.02}  # relative
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = pytest.mark.slow


def initialize_worker(device_type):
    if device_type == DEVICE_TYPE:
        register_mock_accelerator()
    devices.get_device_availability = lambda: {device_type: True, "cpu": True}


@pytest.fixture(scope="module", params=[DEVICE_TYPE, pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
def worker(request):
    with ProcessPoolExecutor(1, get_context("spawn"), initialize_worker, (request.param,)) as executor:
        yield executor


def run_test_body(test_name, directory, arguments):
    torch.manual_seed(0)
    try:
        with chdir(directory):
            globals()[test_name].__wrapped__(devices.select_device(), **arguments)
    except pytest.fail.Exception as failure:  # it cannot be pickled
        raise AssertionError(str(failure)) from None


def run_in_worker(test):
    """Run `test` in the worker process. Its first parameter, `worker`, receives that process's default device."""

    @wraps(test)
    def submit_test(worker, **arguments):
        worker.submit(run_test_body, test.__name__, os.getcwd(), arguments).result()

    return submit_test


@contextmanager
def assert_runs_on(device):
    """Fail unless an embedding lookup ran on `device`, so that a fallback to the CPU cannot pass a test."""
    device_types = set()
    embedding = torch.nn.functional.embedding

    def record_embedding(input_ids, *args, **kwargs):
        device_types.add(input_ids.device.type)
        return embedding(input_ids, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "embedding", record_embedding)
        yield
    assert device.type in device_types, f"expected a forward pass on {device.type}, but saw {device_types}"


def train_and_compare_loss(device, /, data, precision, **options):
    """Train on `device`. The validation loss that the run reports must be the saved model's loss on the CPU."""
    with assert_runs_on(device):
        result = tinygpt.train(data, out="run", **options | {"precision": precision, "val": write_validation(data)})
    expected = tinygpt.eval(result, write_validation(data), device="cpu", context=options["context"])
    assert result.loss == pytest.approx(expected["loss"], rel=LOSS_TOLERANCES[precision])
    return result


def write_validation(data):
    """Write a small validation file in the format of `data`, with none of its rows."""
    path = Path("validation").with_suffix(data.suffix)
    if data.suffix == ".txt":
        path.write_text("The class of an object is the value that the function returns.\n")
    else:
        rows = [{"prompt": f"Now say {word} twice.", "completion": f"It is {word}."} for word in ("oak", "pink", "ox")]
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@run_in_worker
def test_device_computes_real_values_and_rejects_cpu_tensors(worker):
    model = build_random_model()
    input_ids = make_random_ids(2, 5)
    expected = model(input_ids).logits.detach()
    logits = model.to(worker)(input_ids.to(worker)).logits.detach()
    assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    for mix_devices in (lambda: model(input_ids), lambda: logits + expected, lambda: torch.cat([logits, expected])):
        with pytest.raises(RuntimeError, match="same device"):
            mix_devices()
    with pytest.raises(TypeError, match="numpy"):
        logits.numpy()
    with torch.autocast("cpu", torch.bfloat16):
        assert (logits @ logits.mT).dtype == torch.float32
    with torch.autocast(worker.type, torch.float16):
        assert (logits @ logits.mT).dtype == torch.float16


@run_in_worker
def test_lora_probe_with_input_ids_on_the_cpu_is_detected(worker, chat_file, text_run):
    def probe_with_cpu_input_ids(model):
        return model(input_ids=make_random_ids(1, 2))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="same device"):
        patch.setattr(prepare_model, "has_unscaled_logits", probe_with_cpu_input_ids)
        tinygpt.train(chat_file, from_=text_run, lora=True, **FINE_TUNING)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", ["text", "chat", "task"])
@run_in_worker
def test_training_from_scratch(worker, text_file, chat_file, task_file, kind, precision):
    data = {"text": text_file, "chat": chat_file, "task": task_file}[kind]
    train_and_compare_loss(worker, data, **TRAINING | {"precision": precision, "dropout": 0.1})


@pytest.mark.parametrize(
    ("family", "precision", "lora"),
    [
        ("qwen2", "bf16", True),
        *((family, "bf16", True) for family in ("llama", "phi3", "granite")),
        *((family, "fp16", True) for family in ("mistral", "gemma3")),
        ("gpt2", "fp32", True),
        ("qwen2", "bf16", False),
    ],
)
@run_in_worker
def test_fine_tuning(worker, chat_file, text_run, family, precision, lora):
    base_directory = save_stock_model(family, text_run)[0]
    result = train_and_compare_loss(worker, chat_file, precision, from_=base_directory, lora=lora, **FINE_TUNING)
    if lora:
        tinygpt.export(result, to="adapter", out="adapter")
        assert Path("adapter/adapter_model.safetensors").is_file()


@pytest.mark.parametrize("lora", [False, True])
@run_in_worker
def test_interrupted_run_resumes_exactly(worker, text_file, text_run, lora):
    options = FINE_TUNING | {"from_": text_run, "lora": True, "steps": 4, "context": 32} if lora else TRAINING
    expected = load_run_weights(tinygpt.train(text_file, out="uninterrupted", **options))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tinygpt.Interrupted):
        patch_step_hook(patch, lambda step: step == 2 and signal.raise_signal(signal.SIGINT))
        tinygpt.train(text_file, out="run", **options)
    with assert_runs_on(worker):
        assert_close(load_run_weights(tinygpt.train(text_file, out="run", **options)), expected, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [False, True])
@run_in_worker
def test_training_a_model_that_is_already_on_the_device(worker, text_file, text_run, lora):
    model = tinygpt.load(text_run, device=None)
    result = tinygpt.train(text_file, model=model, lora=lora, **FINE_TUNING | {"context": 32})
    assert model.device.type == worker.type
    assert_close(model.cpu().state_dict(), tinygpt.load(result).state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@run_in_worker
def test_draft_trains_and_does_not_change_greedy_text(worker, text_file, text_run, precision):
    options = {"steps": 4, "layers": 1, "width": 32, "batch_size": 4, "precision": precision}
    with assert_runs_on(worker):
        draft = tinygpt.train(text_file, draft_for=text_run, **options)
    expected = tinygpt.generate(text_run, "The class", greedy=True, max_new_tokens=12, device="cpu")
    model = tinygpt.load(text_run, device=None)
    with assert_runs_on(worker):
        assert tinygpt.generate(model, "The class", draft=draft, greedy=True, max_new_tokens=12) == expected
    samples = [tinygpt.generate(model, "The class", draft=draft, seed=1, max_new_tokens=12) for _ in range(2)]
    assert samples[0] == samples[1] != "The class"


@run_in_worker
def test_eval_with_accuracy_matches_the_cpu(worker, task_run, task_file):
    Path("test.jsonl").write_text("".join(task_file.read_text().splitlines(keepends=True)[:6]))
    expected = tinygpt.eval(task_run, "test.jsonl", out="expected.jsonl", device="cpu")
    with assert_runs_on(worker):
        scores = tinygpt.eval(task_run, "test.jsonl", out="rows.jsonl", html="page.html")
    assert scores["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    assert scores["exact_match"] == expected["exact_match"] > 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": " is", "repetition_penalty": 1.5},
        {"beams": 2},
        {"json_schema": {"enum": ["red", "cat"]}},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
@pytest.mark.parametrize("prompt", [PROMPTS[0], PROMPTS], ids=["single", "batch"])
@run_in_worker
def test_greedy_generation_matches_the_cpu(worker, chat_run, prompt, options):
    options = options | {"greedy": "beams" not in options, "max_new_tokens": 8}
    expected = tinygpt.generate(chat_run, prompt, device="cpu", **options)
    with assert_runs_on(worker):
        assert tinygpt.generate(tinygpt.load(chat_run, device=None), prompt, **options) == expected


@run_in_worker
def test_graph_backends_match_the_cpu(worker, chat_run):
    options = {"greedy": True, "max_new_tokens": 8}
    expected = tinygpt.generate(chat_run, PROMPTS, device="cpu", **options)
    model = tinygpt.load(chat_run, device=None)
    with pytest.MonkeyPatch.context() as patch, assert_runs_on(worker):
        patch.setattr(selection, "disable_graphs", raise_error)
        patch.setattr(graph_runner, "disable_graphs", raise_error)
        if worker.type == DEVICE_TYPE:
            patch.setattr(selection, "GRAPH_DEVICE_TYPES", (DEVICE_TYPE,))
            patch.setattr(graph_runner, "CaptureStream", MockCaptureStream)
        assert tinygpt.generate(model, PROMPTS, **options) == expected
        assert tinygpt.generate(tinygpt.optimize(model), PROMPTS[0], **options) == expected[0]


def raise_error(model, error):
    raise error


@run_in_worker
def test_stock_family_generates_and_samples_in_batches(worker, text_run):
    directory = save_stock_model("mistral", text_run)[0]
    expected = tinygpt.generate(directory, PROMPTS, greedy=True, max_new_tokens=4, device="cpu")
    with assert_runs_on(worker):
        assert tinygpt.generate(directory, PROMPTS, greedy=True, max_new_tokens=4) == expected
    for model in (directory, text_run):
        sampling = {"seed": 3, "top_p": 0.9, "max_new_tokens": 4}
        assert tinygpt.generate(model, PROMPTS, **sampling) == tinygpt.generate(model, PROMPTS, **sampling)


@run_in_worker
def test_optimized_model_and_prompt_lookup_match_the_cpu(worker):
    model = build_random_model()
    input_ids = torch.tensor([[5, 6, 7, 5, 6]])
    options = {"max_new_tokens": 10, "do_sample": False}
    expected = model.generate(input_ids, **options)
    model = model.to(worker)
    input_ids = input_ids.to(worker)
    assert model.generate(input_ids, prompt_lookup_num_tokens=3, **options).cpu().equal(expected)
    assert tinygpt.optimize(model).generate(input_ids, **options).cpu().equal(expected)


@run_in_worker
def test_export_of_a_model_on_the_device(worker, text_run):
    model = tinygpt.load(text_run, device=None)
    input_ids = make_random_ids(1, 8)
    tinygpt.export(model, to="transformers", out="exported")
    assert model.device.type == worker.type
    logits = AutoModelForCausalLM.from_pretrained("exported")(input_ids).logits
    assert_close(logits, model(input_ids.to(worker)).logits.cpu(), atol=1e-3, rtol=1e-3)

    from_device = tinygpt.export(model, to="gguf", out="device/model.gguf")
    from_cpu = tinygpt.export(model.cpu(), to="gguf", out="cpu/model.gguf")
    assert from_device.read_bytes() == from_cpu.read_bytes()


@run_in_worker
def test_lora_and_task_checks_pass(worker):
    reference = checks.TrainingCheck(Path.cwd(), "cpu", "fp32")
    reference.run_and_report(Report(), None)
    with assert_runs_on(worker):
        assert "confirmed" in checks.check_lora(reference, worker)
    with assert_runs_on(worker):
        assert "confirmed" in checks.check_task(Path.cwd(), worker)
