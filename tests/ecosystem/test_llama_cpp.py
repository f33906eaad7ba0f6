import json
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from families import save_stock_model
from model_support import LLAMA3_ROPE
from support import PERSIAN_TEXT, TINY_OPTIONS, build_random_model, run_python
from transformers import AutoTokenizer

import tinygpt

pytestmark = pytest.mark.ecosystem
CONVERTER = shutil.which("convert_hf_to_gguf.py")
HINDI = "मुझे हिन्दी में किताबें पढ़ना पसंद है।\n"
TEXTS = [PERSIAN_TEXT, HINDI, "كَتَبَ 12345 ۱۴۰۲ 😀👨\u200d👩\u200d👧", "one\n\n\ntwo \n \t three   it's <|endoftext|>"]


def load_llama_cpp(file, **settings):
    from llama_cpp import Llama

    return Llama(str(file), **{"n_ctx": 64, "verbose": False, "type_k": 0, "type_v": 0} | settings)


def assert_same_ids(llama, tokenizer):
    for text in TEXTS:
        assert llama.tokenize(text.encode(), special=True) == tokenizer(text).input_ids


def compute_llama_cpp_logits(llama, ids):
    llama.reset()
    llama.eval(ids)
    return np.array(llama.scores[: len(ids)])


@pytest.fixture(scope="module")
def multilingual_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multilingual")
    (directory / "text.txt").write_text((PERSIAN_TEXT + HINDI + "\n") * 100 + topics["assignment"])
    return tinygpt.train(
        directory / "text.txt", out=directory / "run", **TINY_OPTIONS | {"steps": 100, "width": 64, "vocab_size": 600}
    )


def test_token_ids_and_greedy_text_match(multilingual_run):
    llama = load_llama_cpp(tinygpt.export(multilingual_run, to="gguf", out="model.gguf"))
    assert_same_ids(llama, AutoTokenizer.from_pretrained(multilingual_run))
    for prompt in ("می\u200cخواهم", "मुझे", "The target"):
        actual = llama(prompt, max_tokens=20, temperature=0)["choices"][0]["text"]
        assert prompt + actual == tinygpt.generate(multilingual_run, prompt, greedy=True, max_new_tokens=20)


def test_the_id_check_fails_under_the_wrong_split_pattern(multilingual_run):
    llama = load_llama_cpp(
        tinygpt.export(multilingual_run, to="gguf", out="model.gguf"), kv_overrides={"tokenizer.ggml.pre": "gpt-2"}
    )
    with pytest.raises(AssertionError):
        assert_same_ids(llama, AutoTokenizer.from_pretrained(multilingual_run))


@pytest.mark.parametrize(
    ("config_fields", "dtype", "tolerance"),
    [
        ({"num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": False}, "float32", 0.002),
        ({}, "float16", 0.01),
        ({"intermediate_size": 40}, "q8_0", 0.1),
        ({"use_qk_norm": False, "num_key_value_heads": 2, "rope_parameters": LLAMA3_ROPE}, "float32", 0.002),
        ({"use_qk_norm": False, "attention_bias": True, "mlp_bias": True}, "float32", 0.002),
    ],
)
def test_logits_match_in_each_layout_and_type(text_run, config_fields, dtype, tolerance):
    model = build_random_model(vocab_size=400, **config_fields)
    ids = list(range(100, 140))
    model.save_pretrained("model")
    AutoTokenizer.from_pretrained(text_run).save_pretrained("model")
    actual = compute_llama_cpp_logits(
        load_llama_cpp(tinygpt.export("model", to="gguf", out="a.gguf", dtype=dtype), logits_all=True), ids
    )
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    assert np.abs(actual - expected).mean() < tolerance * expected.std()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pretrained_models_export_too(name):
    llama = load_llama_cpp(tinygpt.export(name, to="gguf", out="model.gguf"))
    prompt = "The capital of France is"
    assert_same_ids(llama, AutoTokenizer.from_pretrained(name))
    actual = llama(prompt, max_tokens=10, temperature=0)["choices"][0]["text"]
    assert prompt + actual == tinygpt.generate(name, prompt, greedy=True, max_new_tokens=10)


def assert_same_logits(file, stock):
    ids = list(range(100, 140))
    expected = stock(torch.tensor([ids])).logits[0].detach().numpy()
    assert (
        np.abs(compute_llama_cpp_logits(load_llama_cpp(file, logits_all=True), ids) - expected).mean()
        < 0.002 * expected.std()
    )


def test_qwen2_is_written_as_qwen2(text_run):
    directory, stock, _ = save_stock_model("qwen2", text_run)
    file = tinygpt.export(directory, to="gguf", out="a.gguf")
    assert_same_logits(file, stock)
    assert load_llama_cpp(file).metadata["general.architecture"] == "qwen2"


@pytest.mark.skipif(not CONVERTER, reason="needs llama.cpp's convert_hf_to_gguf.py on the PATH")
def test_llama_cpp_converts_another_family():
    """Follow docs/export.md. The converter identifies tokenizers by hash, so this uses a published one."""
    directory, *_ = save_stock_model("olmo2", "openai-community/gpt2", vocab_size=50257)
    run = tinygpt.export(directory, to="transformers", out="run")
    run_python(CONVERTER, run, "--outfile", "a.gguf", "--outtype", "f32")
    assert_same_logits("a.gguf", tinygpt.load(run))


def test_custom_end_token_stops_llama_cpp(text_run):
    model = build_random_model(vocab_size=401, tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.add_tokens(["<|over|>"], special_tokens=True)
    prompt = tokenizer("The").input_ids
    top_token_id = model(torch.tensor([prompt])).logits[0, -1].argmax()
    model.lm_head.weight.data[400] = 2 * model.lm_head.weight.data[top_token_id]
    for eos_ids, reason in (([0], "length"), ([0, 400], "stop")):
        model.generation_config.eos_token_id = eos_ids
        llama = load_llama_cpp(tinygpt.export(model, to="gguf", out=f"{reason}.gguf", tokenizer=tokenizer))
        assert llama(prompt, max_tokens=1, temperature=0)["choices"][0]["finish_reason"] == reason


def test_a_task_model_gives_the_same_ids_and_answers_through_its_chat_template(task_run, task_file):
    llama = load_llama_cpp(tinygpt.export(task_run, to="gguf", out="model.gguf"))
    tokenizer = AutoTokenizer.from_pretrained(task_run)
    rows = list(map(json.loads, task_file.read_text().splitlines()[:30]))
    assert_same_ids(llama, tokenizer)
    for row, answer in zip(rows, tinygpt.generate(task_run, [row["prompt"] for row in rows]), strict=True):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        assert llama.tokenize(text.encode(), special=True) == tokenizer(text).input_ids
        reply = llama.create_chat_completion(chat[:1], temperature=0)
        assert reply["choices"][0]["message"]["content"] == answer
        assert reply["usage"]["prompt_tokens"] == len(
            tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids
        )
