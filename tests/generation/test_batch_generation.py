"""Batched generation, compared with generation for one prompt at a time."""

from functools import partial
from unittest import mock

import pytest
import torch
from families import save_stock_model
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_random_model
from transformers import AutoTokenizer, GenerationConfig

import tinygpt
from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.generation.answers import AnswerGenerator
from tinygpt.generation.backends import paged
from tinygpt.generation.backends.fast_forward import create_fast_forward
from tinygpt.generation.batch import BatchGenerator
from tinygpt.options import SamplingOptions


@pytest.mark.parametrize("thread_count", [1, 2])
def test_large_batch_with_a_shared_prefix_matches_single_prompts(text_run, thread_count, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    model = build_random_model(vocab_size=400, num_key_value_heads=2)
    prompts = ["The same opening words" + " a" * count for count in (0, 1, 3, 8)]
    options = {"tokenizer": AutoTokenizer.from_pretrained(text_run), "greedy": True, "max_new_tokens": 5}
    expected = [tinygpt.generate(model, prompt, **options) for prompt in prompts]
    assert tinygpt.generate(model, prompts * 100, **options) == expected * 100
    assert torch.get_num_threads() == thread_count


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=9), min_size=1, max_size=6), st.integers(1, 7))
def test_paged_step_matches_forward(prompts, chunk_size):
    model = build_random_model(num_key_value_heads=2)
    prompt_length = max(map(len, prompts))
    new_token_count = paged.BLOCK_SIZE + 2
    sequences = [prompt + [5 + row] * new_token_count for row, prompt in enumerate(prompts)]
    total_length = prompt_length + new_token_count
    ids = torch.tensor([[0] * (total_length - len(sequence)) + sequence for sequence in sequences])
    pool = paged.allocate_pool(model.config, paged.count_required_slots(len(ids), total_length), model.device)
    pool.fill_(torch.nan)
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(paged, "PREFILL_CHUNK_TOKEN_COUNT", chunk_size)
        logits = [model(torch.tensor([sequence])).logits[0] for sequence in sequences]
        forward = create_fast_forward(model, paged.PAGED_ATTENTION)
        step = paged.PagedStep(forward, pool, new_token_count, model, ids[:, :prompt_length] != 0)
        for index in range(new_token_count):
            if index == 2 and len(ids) > 1:
                step.drop_rows({0})
            expected = torch.stack([logits[row][len(prompts[row]) - 1 + index] for row in step.rows])
            torch.testing.assert_close(step(ids, prompt_length + index)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "mistral", "gpt_neox", "lfm2", "mamba"])
def test_batches_of_other_families_match_stock_generate(family, text_run, monkeypatch):
    directory, model, tokenizer = save_stock_model(family, text_run)
    prompts = ["a b c", "b", "c b a", "c", "a b c d e f g"]
    expected = []
    for prompt in prompts:
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, do_sample=False)[0]
        expected.append(tokenizer.decode(ids, skip_special_tokens=True).replace("\ufffd", ""))
    monkeypatch.delattr(AnswerGenerator, "_complete_prompt")
    assert tinygpt.generate(directory, prompts, greedy=True, max_new_tokens=6) == expected


@pytest.mark.parametrize(
    ("saved_settings", "uses_decode_loop"),
    [
        ({"do_sample": True}, True),  # with the default top_k of transformers
        ({"do_sample": True, "temperature": 3.0, "top_k": 0, "top_p": 0.9, "min_p": 0.01}, True),
        ({"do_sample": False, "repetition_penalty": 2.0}, True),
        ({"do_sample": False, "no_repeat_ngram_size": 1}, False),
        ({"do_sample": True, "typical_p": 0.5}, False),
    ],
)
def test_batches_apply_the_saved_generation_config(text_run, saved_settings, uses_decode_loop):
    model = build_random_model(vocab_size=400)
    model.generation_config = GenerationConfig(**saved_settings)
    prompts = ["a b c", "b", "the class of an object"]
    options = {"tokenizer": AutoTokenizer.from_pretrained(text_run), "seed": 1, "max_new_tokens": 10}
    expected = [tinygpt.generate(model, prompt, **options) for prompt in prompts]
    original_generate = TinyGPTForCausalLM.generate
    with mock.patch.object(TinyGPTForCausalLM, "generate", autospec=True, side_effect=original_generate) as spy:
        assert tinygpt.generate(model, prompts, **options) == expected
    assert spy.called != uses_decode_loop


def test_batch_workers_inherit_autocast(text_run):
    model = build_random_model(vocab_size=400)
    encoder = TextEncoder(load_tokenizer(text_run))
    logit_dtypes = set()
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logit_dtypes.add(logits.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        generator = BatchGenerator(model, encoder, SamplingOptions(greedy=True), is_reply=False)
        list(generator.generate_batches({0: [5, 6]}, max_new_tokens=2, schema=None))
    assert logit_dtypes == {torch.bfloat16}
