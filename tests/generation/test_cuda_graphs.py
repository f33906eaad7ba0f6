"""Decoding with CUDA graphs. Without a GPU, only the capture is mocked."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mock_accelerator import MockCaptureStream
from support import GPT2_CONFIG_FIELDS, build_random_model, make_random_ids
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from transformers import AutoTokenizer

import tinygpt
from tinygpt.generation.backends import graph_runner, paged, paged_graph, selection
from tinygpt.generation.backends.cuda_graph import CUDAGraphStep
from tinygpt.generation.optimize import CompilationCache
from tinygpt.models.layouts import convert_to_stock

GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
PADDED_MASK = (torch.arange(6) >= torch.tensor([[0], [2], [5]])).long()
PROMPTS = [f"The class {'of a ' * (index % 5)}{index}" for index in range(12)]
FALLBACK_MESSAGE = "without CUDA graphs"


class TracingCaptureStream(MockCaptureStream):
    """Like a CUDA graph, an FX trace repeats fixed operations on fixed tensors, and cannot read a value on the host."""

    def capture(self, function):
        return make_fx(function)()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU_MARKS)])
def device(request, monkeypatch):
    """A device on which the CUDA graph backends are selected."""
    monkeypatch.setattr(graph_runner, "_thread_streams", graph_runner._ThreadStreams())
    if request.param == "cpu":
        monkeypatch.setattr(graph_runner, "CaptureStream", TracingCaptureStream)
        monkeypatch.setattr(selection, "GRAPH_DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr("tinygpt.generation.backends.fast_forward.HAS_ONEDNN", False)
    return request.param


@pytest.fixture
def captures(device, monkeypatch):
    """The input shapes of each capture."""
    shapes = []
    original_capture = graph_runner.CaptureStream.capture

    def record_capture(stream, function):
        shapes.append([tuple(tensor.shape) for tensor in function.args])
        return original_capture(stream, function)

    monkeypatch.setattr(graph_runner.CaptureStream, "capture", record_capture)
    return shapes


def build_model(device, **config):
    """Untied embeddings prevent a random model from repeating one token, which would hide errors."""
    model = build_random_model(**{"tie_word_embeddings": False, "num_key_value_heads": 2} | config).to(device)
    model.compilation_cache = CompilationCache("float32")
    return model


def generate_texts(model, tokenizer_directory, prompts, **options):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
    return tinygpt.generate(model, prompts, tokenizer=tokenizer, **{"greedy": True, "max_new_tokens": 10} | options)


def generate_texts_eagerly(model, tokenizer_directory, prompts, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tinygpt.generation.batch.select_backend", lambda model, **_: selection.EagerBackend(model))
        return generate_texts(model, tokenizer_directory, prompts, **options)


@pytest.mark.parametrize("prompt_mask", [PADDED_MASK, torch.ones(1, 6).long()], ids=["padded", "single"])
@torch.inference_mode()
def test_graph_step_matches_forward(device, captures, monkeypatch, prompt_mask):
    monkeypatch.setattr("tinygpt.generation.backends.kv_cache.CAPACITY_MULTIPLE", 8)
    model = build_model(device)
    ids = make_random_ids(len(prompt_mask), 16).to(device)
    mask = torch.nn.functional.pad(prompt_mask, (0, 10), value=1).to(device)
    logits = model(ids, mask, (mask.cumsum(dim=1) - 1).clamp_min(0)).logits
    step = CUDAGraphStep(model, mask[:, :6])
    for end, logits_to_keep in ((6, 1), (7, 1), (8, 1), (11, 3), (14, 2), (15, 1), (16, 1)):
        expected = logits[step.rows, end - logits_to_keep : end].transpose(0, 1)
        assert_close(step(ids, end, logits_to_keep), expected, atol=1e-4, rtol=1e-4)
        if end == 7 and len(ids) > 1:
            step.drop_rows({0})
    assert len(captures) == 3
    assert graph_runner.are_graphs_enabled(model)


def test_graphs_generate_the_stock_tokens(device):
    model = build_model(device)
    ids = make_random_ids(3, 6).to(device)
    options = {"attention_mask": PADDED_MASK.to(device), "max_new_tokens": 18, "pad_token_id": 0}
    assert model.generate(ids, **options).equal(convert_to_stock(model).to(device).generate(ids, **options))
    assert type(selection.select_backend(model)) is selection.CUDAGraphBackend


@pytest.mark.parametrize("config", [{}, GPT2_CONFIG_FIELDS | {"num_key_value_heads": 4}], ids=["grouped", "gpt2"])
@torch.inference_mode()
def test_paged_graph_step_matches_forward(device, monkeypatch, config):
    monkeypatch.setattr(paged_graph, "MIN_ROW_BUCKET", 4)
    monkeypatch.setattr(paged_graph, "MAX_PREFILL_TOKENS", 10)
    model = build_model(device, **config)
    prompts = [[2, 3, 4, 5, 6], [2, 3, 4, 5, 6], [2, 3, 7], [8], [9, 3, 4, 5]]
    new_token_count = 30  # crosses a block and a key bucket
    continuations = (1 + make_random_ids(len(prompts), new_token_count, vocab_size=49)).tolist()
    rows = [[0] * (5 - len(prompt)) + prompt + tail for prompt, tail in zip(prompts, continuations, strict=True)]
    ids = torch.tensor(rows, device=device)
    mask = (ids != 0).long()
    logits = model(ids, mask, (mask.cumsum(dim=1) - 1).clamp_min(0)).logits

    backend = selection.select_backend(model, is_batched=True)
    backend.prepare_batches([(len(prompts), 5)], new_token_count)
    backend.pool.fill_(torch.nan)
    step = backend.create_step(mask[:, :5])
    for end in range(5, 5 + new_token_count):
        if end in (8, 10):
            step.drop_rows({step.rows[0]})
        assert_close(step(ids, end)[0], logits[step.rows, end - 1], atol=1e-4, rtol=1e-4)
    assert [shapes[-1] for shapes in backend.runner.graphs] == [(5, 32), (4, 32), (4, 64)]


@given(st.lists(st.lists(st.integers(1, 3), max_size=5), min_size=1, max_size=8))
def test_tokens_share_a_label_exactly_if_they_share_a_prefix(prompts):
    ids = torch.tensor([[0] * (5 - len(prompt)) + prompt for prompt in prompts]).numpy()
    labels = paged.label_prefixes(ids, ids != 0).tolist()
    prefixes = [tuple(prompt[: index + 1]) for prompt in prompts for index in range(len(prompt))]
    assert len(set(labels)) == len(set(prefixes)) == len(set(zip(labels, prefixes, strict=True)))


@pytest.mark.parametrize(
    "options",
    [{}, {"stop": ["a", "e"], "repetition_penalty": 1.5}, {"json_schema": {"enum": ["red", "dark blue"]}}],
    ids=["eos", "stop", "schema"],
)
def test_batches_share_graphs_and_give_the_eager_answers(device, captures, text_run, monkeypatch, capsys, options):
    monkeypatch.setattr(selection, "MAX_GPU_BATCH_ROWS", 4)
    model = build_model(device, vocab_size=400, num_hidden_layers=1)
    if not options:
        model.generation_config.eos_token_id = list(range(0, 400, 7))
    expected = generate_texts_eagerly(model, text_run, PROMPTS, **options)
    assert generate_texts(model, text_run, PROMPTS, **options) == expected
    assert [shapes[-1] for shapes in captures] == [(3, 32), (4, 32)]  # the self-check, then all three batches
    assert FALLBACK_MESSAGE not in capsys.readouterr().err


class HostReadingActivation(torch.nn.Module):
    def forward(self, x):
        return x.relu() if x.sum().item() < torch.inf else x


def test_failed_capture_is_reported_once_and_decoding_continues(device, text_run, capsys):
    model = build_model(device, vocab_size=400, num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = HostReadingActivation()
    assert generate_texts(model, text_run, PROMPTS) == generate_texts_eagerly(model, text_run, PROMPTS)
    assert capsys.readouterr().err.count(FALLBACK_MESSAGE) == 1

    ids = make_random_ids(1, 5).to(device)
    expected = model.generate(ids, max_new_tokens=8, use_cache=False)
    for options in ({}, {"do_sample": True, "top_k": 1}):  # sampling needs a usable random generator
        assert model.generate(ids, max_new_tokens=8, **options).equal(expected)
    assert capsys.readouterr().err.count(FALLBACK_MESSAGE) == 1


def test_incorrect_replay_is_detected_and_does_not_corrupt_the_cache(device, monkeypatch, capsys):
    def capture_incorrectly(stream, function):
        new_ids, indices = function.args
        return lambda: function.func(new_ids + 1, indices)

    monkeypatch.setattr(graph_runner.CaptureStream, "capture", capture_incorrectly)
    model = build_model(device)
    ids = make_random_ids(1, 5).to(device)
    assert model.generate(ids, max_new_tokens=20).equal(model.generate(ids, max_new_tokens=20, use_cache=False))
    assert "differ from torch" in capsys.readouterr().err


def test_incorrect_paged_attention_is_detected(device, text_run, monkeypatch, capsys):
    attend = paged_graph._attend_gathered
    monkeypatch.setattr(paged_graph, "_attend_gathered", lambda *arguments: 1.1 * attend(*arguments))
    model = build_model(device, vocab_size=400, num_hidden_layers=1)
    assert generate_texts(model, text_run, PROMPTS) == generate_texts_eagerly(model, text_run, PROMPTS)
    assert capsys.readouterr().err.count("differ from torch") == 1
