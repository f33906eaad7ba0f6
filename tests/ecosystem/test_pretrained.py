import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.evaluation.attention import compute_attention
from tinygpt.generation.backends.selection import select_backend
from tinygpt.models.loading import load_backbone
from tinygpt.views.labels import build_token_labels

pytestmark = pytest.mark.ecosystem


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_logits_and_greedy_text_equal_the_stock_models(name):
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = "The history of printing begins in China, where"
    inputs = tokenizer(prompt, return_tensors="pt")
    assert_close(tinygpt.load(name)(**inputs).logits, stock(**inputs).logits, atol=1e-3, rtol=0)
    expected = tokenizer.decode(stock.generate(**inputs, do_sample=False, max_new_tokens=30)[0])
    assert tinygpt.generate(name, prompt, greedy=True, max_new_tokens=30) == expected


def test_an_instruction_tuned_model_chats_with_its_own_template():
    chat = tinygpt.chat("HuggingFaceTB/SmolLM2-135M-Instruct", greedy=True, max_new_tokens=30)
    assert "Paris" in chat.reply("What is the capital of France?")


def test_gpt2_gets_the_chat_template_and_special_tokens(chat_file):
    name = "openai-community/gpt2"
    run = tinygpt.train(chat_file, from_=name, lora=False, steps=16, batch_size=4, precision="fp32")
    assert tinygpt.chat(run, greedy=True, max_new_tokens=12).reply("Say dog.") == "It is dog."


@torch.inference_mode()
def test_int8_tolerates_gpt2_outlier_channels(text_file):
    name = "openai-community/gpt2"
    model = tinygpt.optimize(tinygpt.load(name), "int8")
    ids = AutoTokenizer.from_pretrained(name)(text_file.read_text()[:1500], return_tensors="pt").input_ids
    expected_log_probs = model(ids).logits[0].log_softmax(dim=-1)
    step = select_backend(model).create_step(torch.ones_like(ids))
    int8_log_probs = step(ids, ids.shape[1], ids.shape[1])[:, 0].log_softmax(dim=-1)
    assert (
        0
        < torch.nn.functional.kl_div(int8_log_probs, expected_log_probs, log_target=True, reduction="batchmean")
        < 0.01
    )


def test_t5_space_and_unknown_token_labels():
    name = "google-t5/t5-small"
    attention = compute_attention(load_backbone(name), TextEncoder(load_tokenizer(name)), "saw a سلام")
    assert build_token_labels(*attention.keys) == ["saw", "␣", "a", "␣", "<unk>", "</s>"]
