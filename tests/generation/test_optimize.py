"""`tinygpt.optimize`: the compiled decode steps against the model's forward pass."""

import copy
import functools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from decoding_support import build_optimized_model, create_step, is_compiled
from hypothesis import given
from hypothesis import strategies as st
from support import GPT2_CONFIG_FIELDS, build_random_model, load_run_weights, make_random_ids, run_python
from torch.testing import assert_close
from transformers import AutoTokenizer, TextIteratorStreamer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

import tinygpt
from tinygpt.generation.backends import compiled as cpu
from tinygpt.generation.decode import log_once
from tinygpt.generation.optimize import is_optimization_worthwhile, optimize_model
from tinygpt.kernels import thread_pool
from tinygpt.kernels.decoding.graph import Op
from tinygpt.kernels.decoding.operations import KERNELS
from tinygpt.kernels.decoding.thread_tuner import ThreadTuner
from tinygpt.kernels.simd import loop
from tinygpt.models.layouts import convert_to_stock

PADDED_MASK = (torch.arange(6) >= torch.tensor([[0], [2], [5]])).long()
MASKS = [PADDED_MASK, torch.ones_like(PADDED_MASK)]
CONFIGS = st.fixed_dictionaries(
    {
        "position_embedding_type": st.sampled_from(["rope", "learned", "sinusoidal"]),
        "norm_type": st.sampled_from(["rmsnorm", "layernorm"]),
        "hidden_act": st.sampled_from(["silu", "gelu", "gelu_pytorch_tanh", "relu"]),
        "num_key_value_heads": st.sampled_from([1, 2, 4]),
        "head_dim": st.sampled_from([2, 6, 16]),
        "hidden_size": st.sampled_from([8, 36, 64]),
        "intermediate_size": st.integers(1, 70),
        "vocab_size": st.integers(50, 57),
        **dict.fromkeys(("use_qk_norm", "attention_bias", "mlp_bias", "tie_word_embeddings"), st.booleans()),
    }
)


def assert_step_matches_forward(model, step, prompt_mask, **tolerances):
    ids = make_random_ids(3, 12)
    mask = F.pad(prompt_mask, (0, 6), value=1)
    positions = (mask.cumsum(dim=1) - 1).clamp_min(0)
    with torch.inference_mode():
        logits = model(ids, mask, positions).logits
        for end, logits_to_keep in ((6, 1), (7, 1), (8, 1), (11, 3), (12, 1)):
            expected = logits[step.rows, end - logits_to_keep : end].transpose(0, 1)
            assert_close(step(ids, end, logits_to_keep), expected, **tolerances)
            if end == 7:
                step.drop_rows({0})


@given(CONFIGS, st.sampled_from(MASKS))
def test_compiled_step_matches_forward(config, mask):
    model = build_optimized_model(**config)
    assert_step_matches_forward(model, create_step(model, mask), mask, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("limit", ["PREFILL_CHUNK_TOKEN_COUNT", "MAX_KERNEL_PREFILL_COST"])
def test_long_prompt_is_prefilled_in_chunks_or_by_torch(monkeypatch, limit):
    monkeypatch.setattr(cpu, limit, 4)
    model = build_optimized_model()
    assert_step_matches_forward(model, create_step(model, PADDED_MASK), PADDED_MASK, atol=1e-4, rtol=1e-4)


def test_compiled_step_accepts_int32_and_strided_ids():
    model = build_optimized_model()
    ids = make_random_ids(3, 6)
    expected = create_step(model, PADDED_MASK)(ids, 6)
    for variant in (ids.int(), ids.T.contiguous().T):
        assert create_step(model, PADDED_MASK)(variant, 6).equal(expected)


@pytest.mark.parametrize("config", [{"num_key_value_heads": 2}, GPT2_CONFIG_FIELDS])
@pytest.mark.parametrize("settings", [{}, {"eos_token_id": list(range(10, 20))}, {"num_beams": 2}])
def test_optimized_batch_generates_the_stock_tokens(config, settings):
    model = build_optimized_model(**config)
    ids = make_random_ids(3, 6)
    # The 19th token is nearly tied.
    settings = settings | {"attention_mask": PADDED_MASK, "max_new_tokens": 18, "pad_token_id": 0}
    assert model.generate(ids, **settings).equal(convert_to_stock(model).generate(ids, **settings))


def test_cache_grows_and_out_of_range_ids_are_rejected():
    model = build_optimized_model()
    ids = make_random_ids(1, 5)
    assert model.generate(ids, max_new_tokens=600).equal(build_random_model().generate(ids, max_new_tokens=600))
    for invalid_id in (50, -1):
        with pytest.raises(IndexError):
            model.generate(torch.tensor([[1, invalid_id]]), max_new_tokens=2)
    with pytest.raises(IndexError):
        build_optimized_model(**GPT2_CONFIG_FIELDS).generate(ids, max_new_tokens=70)


def test_optimizing_does_not_change_sampled_and_streamed_text(text_run):
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    texts = []
    for model in (tinygpt.load(text_run), tinygpt.optimize(tinygpt.load(text_run))):
        torch.manual_seed(0)
        streamer = TextIteratorStreamer(tokenizer)
        model.generate(**tokenizer("The", return_tensors="pt"), streamer=streamer)
        texts.append("".join(streamer))
    assert texts[0] == texts[1]
    assert len(texts[0]) > 40


WEIGHT_CHANGES = {
    "in place": lambda model: model.model.layers[0].mlp.down_proj.weight.detach().neg_(),
    "through data": lambda model: model.model.layers[0].mlp.down_proj.weight.data.neg_(),
    "rows swapped": lambda model: model.lm_head.weight.data.copy_(model.lm_head.weight.data.flip(0)),
    "norm gain": lambda model: model.model.norm.weight.data.neg_(),
    "module replaced": lambda model: setattr(model.model.layers[1].mlp, "up_proj", torch.nn.Linear(32, 64)),
    "layer removed": lambda model: model.model.layers.pop(1),
    "resized": lambda model: model.resize_token_embeddings(40),
}


@pytest.mark.parametrize("weight_format", ["float32", "int8"])
@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_generate_never_uses_stale_weights(weight_format, change):
    model = build_optimized_model(weight_format)
    ids = make_random_ids(1, 5, vocab_size=40)
    before = model.generate(ids, max_new_tokens=20)
    WEIGHT_CHANGES[change](model)
    after = model.generate(ids, max_new_tokens=20)
    assert after.equal(optimize_model(copy.deepcopy(model), weight_format).generate(ids, max_new_tokens=20))
    assert not after.equal(before)


def test_concurrent_calls_do_not_share_a_cache():
    model = build_optimized_model("int8")
    prompts = make_random_ids(16, 1, 5)

    def generate_ids(prompt):
        return model.generate(prompt, max_new_tokens=100).tolist()

    expected = list(map(generate_ids, prompts))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(generate_ids, prompts)) == expected


@pytest.mark.parametrize("weight_format", ["float32", "int8"])
@pytest.mark.parametrize(("worker_count", "has_openmp"), [(2, True), (3, True), (17, True), (3, False)])
def test_logits_are_bit_identical_for_any_worker_count(weight_format, worker_count, has_openmp, monkeypatch):
    """With more workers than threads, some start only after the step has finished."""
    model = build_optimized_model(weight_format, hidden_size=256, intermediate_size=300)
    ids = make_random_ids(3, 40)
    model.compilation_cache.compiled.thread_tuner = ThreadTuner()
    monkeypatch.setattr(ThreadTuner, "record_step", lambda *_: None)
    monkeypatch.setattr("tinygpt.kernels.jit.get_thread_count", lambda: min(worker_count, 3))
    if not has_openmp:
        monkeypatch.setattr(thread_pool, "_openmp_parallel", None)

    def compute_logits(thread_count):
        step = create_step(model, torch.ones(3, 1))
        step.thread_count = thread_count
        return torch.cat([step(ids, end) for end in range(5, 41)])

    assert compute_logits(worker_count).equal(compute_logits(1))


def test_int8_changes_the_loss_by_under_half_a_percent(text_run, text_file):
    model = tinygpt.optimize(tinygpt.load(text_run), "int8")
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    ids = torch.tensor(tokenizer.backend_tokenizer.encode(text_file.read_text()).ids[:3200]).view(-1, 32)
    with torch.inference_mode():
        logits = create_step(model, torch.ones(len(ids), 1))(ids, 31, 31).permute(1, 2, 0)
        int8_loss = F.cross_entropy(logits, ids[:, 1:])
        float32_loss = model(ids, labels=ids).loss
    assert 0 < abs(int8_loss / float32_loss - 1) < 0.005


def test_optimized_model_can_be_saved_pickled_and_cast(text_run):
    model = tinygpt.optimize(tinygpt.load(text_run), "int8")
    ids = make_random_ids(1, 5)
    model.save_pretrained("saved")
    assert_close(load_run_weights("saved"), load_run_weights(text_run), atol=0, rtol=0)
    unpickled = pickle.loads(pickle.dumps(model))
    assert unpickled.generate(ids, do_sample=False).equal(model.generate(ids, do_sample=False))
    assert not is_compiled(model.bfloat16())


def test_stock_and_remote_code_models_are_converted(text_run):
    ids = make_random_ids(1, 5)
    model = tinygpt.load(text_run)
    remote_code_class = get_class_from_dynamic_module("modeling_tinygpt.TinyGPTForCausalLM", text_run)
    for source in (convert_to_stock(model), remote_code_class.from_pretrained(text_run)):
        optimized = tinygpt.optimize(source)
        assert is_compiled(optimized)
        assert optimized.generate(ids, do_sample=False).equal(model.generate(ids, do_sample=False))
    with_adapter = convert_to_stock(model)
    mlp = with_adapter.model.layers[0].mlp
    mlp.up_proj = torch.nn.ModuleDict({"base_layer": mlp.up_proj})
    for arguments in ((str(text_run),), (model, "int4"), (with_adapter,)):
        with pytest.raises(tinygpt.TinyGPTError):
            tinygpt.optimize(*arguments)


CONFIGS_BY_OP = {
    Op.LAYER_NORM: {"norm_type": "layernorm"},
    Op.GELU: {"hidden_act": "gelu"},
    Op.GELU_TANH: {"hidden_act": "gelu_pytorch_tanh"},
    Op.RELU: {"hidden_act": "relu"},
}


@pytest.mark.parametrize("op", Op)
def test_self_check_detects_each_incorrect_kernel(op, monkeypatch, capsys):
    correct_kernel = KERNELS[op]

    @functools.wraps(correct_kernel)
    def scale_output(context, out, *inputs):
        correct_kernel(context, out, *inputs)
        for column in loop(0, out.row_count * out.width, 2):
            out[0, column] *= 1.1

    monkeypatch.setitem(KERNELS, op, scale_output)
    log_once.cache_clear()
    model = tinygpt.optimize(build_random_model(**CONFIGS_BY_OP.get(op, {})), "int8")
    assert not is_compiled(model)
    assert "differ from torch" in capsys.readouterr().err


DECODING_SCRIPT = """
import sys, torch, tinygpt
from tinygpt.generation.backends.selection import select_backend
{setup}
model = tinygpt.optimize(tinygpt.load(sys.argv[1]))
for _ in range(2):
    ids = model.generate(torch.tensor([[5, 6]]), do_sample=False)
print(type(select_backend(model).create_step(torch.ones(1, 1))).__name__, ids.tolist())
"""
FORK_SCRIPT = """
import os
sys.stdout.flush()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
step = select_backend(model).create_step(torch.ones(1, 1))
torch.set_num_threads(1)
print(step.thread_count, model.generate(torch.tensor([[5, 6]]), do_sample=False).equal(ids))
"""


@pytest.mark.slow
def test_decoding_needs_no_c_compiler_and_falls_back_without_llvmlite(text_run):
    expected = tinygpt.load(text_run).generate(torch.tensor([[5, 6]]), do_sample=False).tolist()
    stdout, stderr = run_python("-c", DECODING_SCRIPT.format(setup=""), text_run, env={"PATH": "", "CXX": "none"})
    assert stdout == f"CompiledStep {expected}\n"
    assert stderr == ""
    stdout, stderr = run_python("-c", DECODING_SCRIPT.format(setup="sys.modules['llvmlite'] = None"), text_run)
    assert stdout == f"DecodeStep {expected}\n"
    assert stderr.count("Cannot compile") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.slow
def test_forked_process_decodes_on_one_thread(text_run):
    stdout, _ = run_python("-c", DECODING_SCRIPT.format(setup="torch.set_num_threads(2)") + FORK_SCRIPT, text_run)
    assert stdout.endswith("1 True\n")


def test_commands_optimize_only_long_jobs(text_run, monkeypatch):
    assert not is_optimization_worthwhile(build_random_model(), 200)
    assert is_optimization_worthwhile(build_random_model(), 20_000)
    compiled_calls = []
    original_call = cpu.CompiledStep.__call__

    def record_call(*args, **kwargs):
        compiled_calls.append(args)
        return original_call(*args, **kwargs)

    monkeypatch.setattr(cpu.CompiledStep, "__call__", record_call)
    expected = tinygpt.generate(text_run, "The", greedy=True, max_new_tokens=80)
    assert not compiled_calls
    assert tinygpt.generate(text_run, "The", greedy=True, max_new_tokens=80, weights="float32") == expected
    assert compiled_calls
    compiled_calls.clear()
    tinygpt.chat(text_run, max_new_tokens=10**6, stop=list("etao ")).reply("Hello")
    assert compiled_calls
