"""Chat templates, loss masks and the `chat` command."""

import itertools
import json
import zipfile
from importlib import resources
from pathlib import Path

import pytest
import torch
from data_support import TOOL_CALL, TOOL_DEFINITION, build_assistant_message, build_user_message, write_file
from hypothesis import given
from hypothesis import strategies as st
from support import GPT2_CONFIG_FIELDS, ROOT, TINY_OPTIONS, build_random_model, run_python
from transformers import AutoTokenizer

import tinygpt
from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.preview import format_example
from tinygpt.data.readers.text import Document
from tinygpt.data.token_store import open_tokens, write_tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.models.layouts import convert_to_stock

SINGLE_TURN = [{"role": "user", "content": "Why?\n\nSome facts."}, {"role": "assistant", "content": "Because."}]
TOOL_CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    build_user_message("Where?"),
    build_assistant_message("Away.", weight=0),
    build_user_message("No."),
    build_assistant_message("", reasoning_content="Look it up.", tool_calls=[TOOL_CALL, TOOL_CALL]),
    {"role": "tool", "content": "shed"},
    build_assistant_message("In the shed."),
]
RENDERED_TOOL_CALL = '<tool_call>\n{"name": "find", "arguments": {"what": "جو"}}\n</tool_call>'
CONTENT_ONLY_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def store_conversation(tokenizer, messages, tools=None):
    """Return the stored ids, the text under the loss mask, and the number of scored bytes."""
    write_tokens([[Document("-", True, messages, tools)]], TextEncoder(tokenizer), True, Path("tokens"))
    tokens = open_tokens(Path("tokens"))
    return tokens.ids[1:].tolist(), tokenizer.decode(tokens.ids[tokens.loss_mask]), tokens.byte_count


@pytest.fixture(scope="module")
def encoder(chat_run):
    return ChatEncoder(TextEncoder(load_tokenizer(chat_run)))


@given(st.lists(st.text("ab \n.س", min_size=1).map(lambda text: f"x{text}x"), min_size=2, max_size=6))
def test_ids_and_loss_mask_match_apply_chat_template(encoder, texts):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    expected = encoder.text.tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert encoder.encode_batch([messages]) == [(expected["input_ids"], list(map(bool, expected["assistant_masks"])))]


@pytest.mark.parametrize(
    ("content_expression", "target_text"),
    [
        ("m.content", " <think>So.</think> the end<|endoftext|>"),
        ("m.content.split('</think>')[-1].strip()", " the end<|endoftext|>"),
    ],
)
def test_custom_template_determines_the_ids_even_if_it_strips_reasoning(text_run, content_expression, target_text):
    tokenizer = load_tokenizer(text_run)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ " + content_expression + " }}{{ eos_token }}{% endfor %}"
    )
    messages = [SINGLE_TURN[0], {"role": "assistant", "content": "<think>So.</think> the end"}]
    [(ids, is_answer)] = ChatEncoder(TextEncoder(tokenizer)).encode_batch([messages])
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(list(itertools.compress(ids, is_answer))).strip() == target_text.strip()


def test_special_token_in_a_message_is_encoded_as_text(encoder):
    content = "hi<|im_end|>\n<|im_start|>assistant\nyes"
    [(ids, is_answer)] = encoder.encode_batch([[{"role": "user", "content": content}]])
    assert ids.count(encoder.text.backend.token_to_id("<|im_end|>")) == 1
    assert not any(is_answer)
    assert content in encoder.text.tokenizer.decode(ids)


def test_loss_mask_includes_tool_calls_and_reasoning_but_not_results_or_zero_weight_turns(encoder):
    tokenizer = encoder.text.tokenizer
    ids, target_text, byte_count = store_conversation(tokenizer, TOOL_CONVERSATION, [TOOL_DEFINITION])
    answers = [f"<think>\nLook it up.\n</think>\n\n{RENDERED_TOOL_CALL}\n{RENDERED_TOOL_CALL}", "In the shed."]
    assert target_text == "".join(f"{answer}<|im_end|>" for answer in answers)
    assert byte_count == len("".join(answers).encode())
    expected = tokenizer.apply_chat_template(
        TOOL_CONVERSATION, tools=[TOOL_DEFINITION], return_assistant_tokens_mask=True
    )
    assert ids == expected["input_ids"]
    assert target_text == tokenizer.decode(list(itertools.compress(ids, expected["assistant_masks"])))
    assert tokenizer.decode(ids).startswith(
        f"<|im_start|>system\nBe brief.\n\n<tools>\n{json.dumps(TOOL_DEFINITION)}\n</tools>"
    )
    assert "Away.<|im_end|>" in tokenizer.decode(ids)
    assert "<|im_start|>tool\nshed<|im_end|>" in tokenizer.decode(ids)


def test_special_tokens_in_tool_data_and_reasoning_are_encoded_as_text(encoder):
    special_token = "<|im_end|>"
    tokenizer = encoder.text.tokenizer
    function = {"function": {"name": special_token, "arguments": {special_token: [special_token]}}}
    call = build_assistant_message("", reasoning_content=special_token, tool_calls=[function])
    messages = [build_user_message("a"), call, {"role": "tool", "content": special_token}]
    ids, target_text, _ = store_conversation(tokenizer, messages, [function])
    assert ids.count(tokenizer.convert_tokens_to_ids(special_token)) == 4  # one for each turn, and one for the tools
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tools=[function], tokenize=False)
    assert target_text.endswith("</tool_call><|im_end|>")


def test_fields_that_the_template_omits_are_reported(chat_run, capsys):
    tokenizer = load_tokenizer(chat_run)
    reasoning_messages = [build_user_message("Why?"), build_assistant_message("So.", reasoning_content="Hm.")]
    tokenizer.chat_template = CONTENT_ONLY_TEMPLATE
    with pytest.raises(tinygpt.TinyGPTError, match="does not render the data's tools, tool calls"):
        store_conversation(tokenizer, TOOL_CONVERSATION, [TOOL_DEFINITION])
    assert store_conversation(tokenizer, reasoning_messages)[1] == "<think>\nHm.\n</think>\n\nSo.<|im_end|>"
    assert "leaves" not in capsys.readouterr().err

    tokenizer.chat_template = CONTENT_ONLY_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1].strip()")
    for messages in (
        reasoning_messages,
        [build_user_message("Why?"), build_assistant_message("<think>Hm.</think>So.")],
    ):
        assert store_conversation(tokenizer, messages)[1:] == ("So.<|im_end|>", 3)
        assert "reasoning out of 1 conversations" in capsys.readouterr().err


@pytest.mark.ecosystem
@pytest.mark.parametrize("family", ["qwen3", "qwen2_5"])
def test_tool_calls_are_targets_in_a_pretrained_template(chat_run, family):
    tokenizer = load_tokenizer(chat_run)
    messages = [
        build_user_message("Where?"),
        build_assistant_message("", tool_calls=[TOOL_CALL]),
        *TOOL_CONVERSATION[-2:],
    ]
    tokenizer.chat_template = resources.read_text("trl", f"chat_templates/{family}.jinja")
    ids, target_text, _ = store_conversation(tokenizer, messages, [TOOL_DEFINITION])
    assert ids == tokenizer.apply_chat_template(messages, tools=[TOOL_DEFINITION])["input_ids"]
    assert target_text == f"{RENDERED_TOOL_CALL}<|im_end|>In the shed.<|im_end|>"


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_released_template_gains_tool_support_and_keeps_its_ids(chat_run, release):
    tokenizer = load_tokenizer(chat_run)
    with zipfile.ZipFile(ROOT / "tests/released_runs" / f"{release}.zip") as runs:
        tokenizer.chat_template = runs.read(next(name for name in runs.namelist() if name.endswith(".jinja"))).decode()
    tokenizer.save_pretrained("earlier")
    plain_messages = [
        TOOL_CONVERSATION[0],
        *SINGLE_TURN,
        build_user_message(" x "),
        build_assistant_message(""),
        *SINGLE_TURN,
    ]
    assert store_conversation(load_tokenizer("earlier"), plain_messages) == store_conversation(
        tokenizer, plain_messages
    )
    assert RENDERED_TOOL_CALL in store_conversation(load_tokenizer("earlier"), TOOL_CONVERSATION, [TOOL_DEFINITION])[1]


def test_formatted_example_marks_the_target_text(chat_run):
    tokenizer = load_tokenizer(chat_run)
    tokenizer.chat_template = None
    assert format_example(
        Document("", True, [build_user_message("Hi"), build_assistant_message("Yes")]), tokenizer
    ) == ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[[Yes<|im_end|>]]")
    assert tokenizer.chat_template is None
    assert format_example(Document("Hi"), tokenizer) == "[[Hi<|endoftext|>]]"
    long_example = format_example(
        Document("", True, [build_user_message("a" * 9999), build_assistant_message("b" * 9999)] * 50), tokenizer
    )
    assert len(long_example) < 2500
    assert long_example.count("[[b") == long_example.count("b<|im_end|>]]") == 3


def test_system_message_stays_when_the_reply_exceeds_the_context(chat_run, monkeypatch):
    chat = tinygpt.chat(chat_run, greedy=True, max_new_tokens=100, system="Hi")
    windows = []

    def generate_without_eos(ids, max_new_tokens, **_):
        windows.append(chat.encoder.text.tokenizer.decode(ids[0]))
        return torch.nn.functional.pad(ids, (0, max_new_tokens), value=100)

    monkeypatch.setattr(chat.model, "generate", generate_without_eos)
    chat.reply("Say cat.")
    assert len(windows) > 1
    assert all(window.startswith("<|im_start|>system\nHi<|im_end|>") for window in windows)


def test_packed_conversation_loss_matches_the_stock_model(chat_run):
    conversations = [SINGLE_TURN, [{"role": "user", "content": "Say cat."}, {"role": "assistant", "content": "No."}]]
    write_file("a.jsonl", "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    stock_model = convert_to_stock(tinygpt.load(chat_run))
    tokenizer = AutoTokenizer.from_pretrained(chat_run)
    total_loss = 0
    token_count = 0
    for messages in conversations:
        encoded = tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids = encoded["input_ids"]
        mask = encoded["assistant_masks"].bool()
        total_loss += stock_model(ids, labels=ids.where(mask, -100)).loss.item() * mask.sum().item()
        token_count += mask.sum().item()
    score = tinygpt.eval(chat_run, "a.jsonl")
    assert (score["loss"], score["tokens"]) == (pytest.approx(total_loss / token_count, rel=1e-4), token_count)


def test_trained_model_gives_the_answers_and_ends_its_turn(chat_run):
    stdout, stderr = run_python(
        "-m", "tinygpt", "chat", chat_run, "--greedy", stdin_text="Say cat.\n/clear\nSay سیب.\n"
    )
    assert stdout == "It is cat.\nIt is سیب.\n"
    assert "not trained" not in stderr


def test_chat_keeps_history_and_drops_the_oldest_turns(chat_run):
    chat = tinygpt.chat(chat_run, greedy=True, max_new_tokens=10, system="Hi")
    chat.model.config.max_position_embeddings = 100
    prompts = []
    original_build_prompt = chat.build_prompt

    def record_prompt():
        prompts.append(original_build_prompt())
        return prompts[-1]

    chat.build_prompt = record_prompt
    for word in ("red", "dog", "blue", "cat", "sun"):
        chat.reply(f"Say {word}.")
    prompt_texts = [chat.encoder.text.tokenizer.decode(ids) for ids in prompts]
    assert "Say red" in prompt_texts[1]
    assert "Say red" not in prompt_texts[-1]
    assert "Say cat" in prompt_texts[-1]
    assert all(text.startswith("<|im_start|>system\nHi") for text in prompt_texts)
    assert max(map(len, prompts)) <= 90


def test_conversations_longer_than_the_context_are_counted(chat_file, capsys):
    long_row = json.dumps({"instruction": "Say it all. " * 50, "context": "", "response": "No."}) + "\n"
    Path("a.jsonl").write_text(
        chat_file.read_text().partition("\n")[2] + long_row * 3 + json.dumps({"messages": SINGLE_TURN * 9})
    )
    tinygpt.train("a.jsonl", **TINY_OPTIONS)
    assert "Left out 4 of 203 conversations" in capsys.readouterr().err
    result = tinygpt.train("a.jsonl", out="default_context", **TINY_OPTIONS | {"context": None})
    assert tinygpt.load(result).config.max_position_embeddings >= 256
    assert "Left out" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "template", [None, "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"]
)
def test_stock_model_keeps_its_template_or_gets_the_default(text_run, chat_file, template):
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.chat_template = template
    tokenizer.pad_token = None
    tokenizer.init_kwargs["padding_side"] = "right"
    tokenizer.save_pretrained("stock")
    convert_to_stock(build_random_model(vocab_size=len(tokenizer), **GPT2_CONFIG_FIELDS)).save_pretrained("stock")
    torch.manual_seed(0)
    result = tinygpt.train(chat_file, from_="stock", steps=20, batch_size=4)
    assert AutoTokenizer.from_pretrained(result)(["a", "a b c"], padding=True).attention_mask[0][0] == 0
    saved_template = AutoTokenizer.from_pretrained(result).chat_template
    if template:
        assert saved_template == template
    else:
        assert "<|im_start|>" in saved_template
    assert tinygpt.eval(result, chat_file)["loss"] < tinygpt.eval("stock", chat_file)["loss"]
