"""The loss mask under other models' chat templates and tokenizers."""

import copy
import itertools
import re
from functools import partial
from importlib import resources

import pytest
import torch
from data_support import (
    TOOL_CALL,
    TOOL_DEFINITION,
    build_assistant_message,
    build_chat_template,
    build_sentencepiece_tokenizer,
    build_user_message,
)
from hypothesis import given
from hypothesis import strategies as st
from support import build_random_model

import tinygpt
from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer

TWO_TURNS = [
    build_user_message("Why?"),
    build_assistant_message("One."),
    build_user_message("And?"),
    build_assistant_message("Two."),
]
SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def build_encoder(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(sorted(set(SPECIAL_TOKEN.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return ChatEncoder(TextEncoder(tokenizer))


def decode_supervised_spans(encoder, messages, tools=None):
    [(ids, loss_mask)] = encoder.tokenize([encoder.render(messages, tools)])
    spans = itertools.groupby(zip(ids, loss_mask, strict=True), key=lambda pair: pair[1])
    decode = encoder.text.tokenizer.decode
    return [decode([token_id for token_id, _ in span]) for is_supervised, span in spans if is_supervised]


@pytest.fixture(scope="module")
def tokenizer(text_run):
    return load_tokenizer(text_run)


@pytest.mark.parametrize(
    ("template", "expected_spans", "end_of_turn"),
    [
        (
            build_chat_template("<|u|>@<|e|>", "<|a|><|final|>@<|e|>", "<|a|>"),
            ["<|final|>One.<|e|>", "<|final|>Two.<|e|>"],
            "<|e|>",
        ),
        (
            build_chat_template("<|u|>@<|e|>", "<|a|>@<|r|><|e|>", "<|a|>"),
            ["One.<|r|><|e|>", "Two.<|r|><|e|>"],
            "<|e|>",
        ),
        (build_chat_template("<|u|>@<|e|>", "<|a|>@ END<|e|>", "<|a|>"), ["One. END<|e|>", "Two. END<|e|>"], "<|e|>"),
        (build_chat_template("<|u|>@<|e|>", "<|a|>@<|e|>") + "<|u|><|a|>", ["One.<|e|>", "Two.<|e|>"], "<|e|>"),
        (build_chat_template("<|u|>@", "<|a|>@", "<|a|>"), ["One.<|u|>", "Two.<|u|>"], "<|u|>"),
        (build_chat_template("Q: @\n", "A:\n@\n", "A:\n"), ["One.\n", "Two.<|endoftext|>"], "<|endoftext|>"),
        (
            build_chat_template(
                "<|u|>@", "<|a|>{{ '<|so|>' * loop.last }}@{{ '<|done|>' if loop.last else '<|e|>' }}", "<|a|>"
            ),
            ["One.<|e|>", "<|so|>Two.<|done|>"],
            "<|done|>",
        ),
    ],
    ids=[
        "answer prefix",
        "two terminators",
        "text in the terminator",
        "unconditional generation prompt",
        "no terminator",
        "no special tokens",
        "rewrites earlier turns",
    ],
)
def test_every_token_that_the_model_must_generate_is_supervised(tokenizer, template, expected_spans, end_of_turn):
    encoder = build_encoder(tokenizer, template)
    spans = decode_supervised_spans(encoder, TWO_TURNS)
    assert list(map(str.strip, spans)) == list(map(str.strip, expected_spans))
    assert encoder.text.tokenizer.decode(encoder.find_end_of_turn_ids()) == end_of_turn


@pytest.mark.parametrize("is_legacy", [False, True])
def test_sentencepiece_loss_mask_covers_exactly_the_tokens_after_each_prompt(is_legacy):
    tokenizer = build_sentencepiece_tokenizer(is_legacy)
    encoder = ChatEncoder(TextEncoder(tokenizer))

    @given(st.lists(st.text("ab 1س\n").map(str.strip).filter(bool), min_size=4, max_size=4))
    def check_loss_mask(texts):
        messages = [(build_user_message, build_assistant_message)[index % 2](text) for index, text in enumerate(texts)]
        expected = []
        for count in range(1, 5):
            ids = tokenizer.apply_chat_template(messages[:count]).input_ids
            expected += [count % 2 == 0] * (len(ids) - len(expected))
        assert encoder.encode_batch([messages]) == [(ids, expected)] and ids.count(0) == 1

    check_loss_mask()
    [(ids, _)] = encoder.encode_batch([[build_user_message("a"), build_assistant_message("a</s>b<s>")]])
    assert (ids.count(0), ids.count(1)) == (1, 1) and tokenizer.decode(ids).endswith("[/INST] a</s>b<s></s>")


def test_a_sentencepiece_reply_has_no_leading_space(monkeypatch):
    tokenizer = build_sentencepiece_tokenizer(is_legacy=False)
    chat = tinygpt.chat(build_random_model(), tokenizer=tokenizer)
    reply = torch.tensor([[*tokenizer("ab ba", add_special_tokens=False).input_ids, 1]])

    def generate(ids, streamer, **_):
        streamer.put(ids)
        streamer.put(reply)
        return torch.cat((ids, reply), dim=1)

    monkeypatch.setattr(chat.model, "generate", generate)
    assert chat.reply("a") == "ab ba"


def read_published_template(family):
    return resources.read_text("trl", f"chat_templates/{family}.jinja")


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    "family",
    [
        "cohere2",
        "gemma",
        "gemma3",
        "gemma4",
        "gptoss",
        "inkling",
        "lfm2",
        "llama3_2",
        "mistral",
        "olmo3_instruct",
        "qwen2_5",
        "qwen3",
        "qwen3_5_think",
        "qwen3_thinking_2507",
        "smollm3",
    ],
)
def test_a_published_template_supervises_the_text_after_its_generation_prompt(tokenizer, family):
    encoder = build_encoder(tokenizer, read_published_template(family))
    render = partial(encoder.text.tokenizer.apply_chat_template, tokenize=False, enable_thinking=False)
    prompt = render(TWO_TURNS[:3], add_generation_prompt=True)
    full_text = render(TWO_TURNS, add_generation_prompt=False)
    first, second = decode_supervised_spans(encoder, TWO_TURNS)
    assert "One." in first and "?" not in first and second.strip() == full_text.removeprefix(prompt).strip()


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("family", "start", "end"),
    [
        ("gptoss", " to=functions.find", "}<|call|>"),
        ("gemma4", "<|tool_call>call:find", "<tool_call|><|tool_response>"),
        ("glm4_7", "<tool_call>find", "</tool_call><|observation|>"),
        ("olmo3_instruct", "<function_calls>", "</function_calls><|im_end|>"),
        ("qwen3_5_think", "<tool_call>", "</tool_call><|im_end|>"),
    ],
)
def test_tool_calls_are_supervised_through_their_terminator(tokenizer, family, start, end):
    messages = [
        build_user_message("Where?"),
        build_assistant_message("", tool_calls=[TOOL_CALL]),
        {"role": "tool", "content": "shed"},
        build_assistant_message("In."),
    ]
    tool = {"type": "function", "function": TOOL_DEFINITION["function"] | {"description": "Finds."}}
    call, answer = decode_supervised_spans(build_encoder(tokenizer, read_published_template(family)), messages, [tool])
    assert call.startswith(start) and call.endswith(end) and "shed" not in call + answer
