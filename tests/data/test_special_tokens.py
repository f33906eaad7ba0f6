"""Special tokens in plain text: ids in a rendered conversation, characters and a warning elsewhere."""

import copy
from importlib import resources

import pytest
from data_support import build_sentencepiece_tokenizer

from tinygpt.data.prepare import prepare_tokens
from tinygpt.data.preview import format_example
from tinygpt.data.readers.text import Document, split_document
from tinygpt.data.splits import Splits
from tinygpt.data.token_store import open_tokens
from tinygpt.data.tokenization.special_tokens import PlainTextEncoder
from tinygpt.data.tokenization.tokenizer import TURN_END, TURN_START, TextEncoder, train_tokenizer
from tinygpt.options import TrainOptions


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(["a b ab ba"] * 3, 270)


def render_conversation(tokenizer, roles, content="a b ab"):
    messages = [{"role": role, "content": content} for role in roles.split()]
    return tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("roles", ["user assistant", "system user assistant tool assistant user assistant"])
@pytest.mark.parametrize("block_size", [4, 16, 1000])
def test_a_rendered_conversation_has_the_same_ids_at_any_block_size(tokenizer, roles, block_size):
    text = render_conversation(tokenizer, roles, "a b\n\nسلام ab")
    documents = list(split_document(Document(text), block_size))
    encoded = PlainTextEncoder(TextEncoder(tokenizer)).encode_documents(documents)
    assert sum(encoded, []) == [*tokenizer(text).input_ids, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    "text",
    [
        "A turn ends with <|im_end|> in ChatML.",
        "Example: <|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n",
        "<|im_start|>user\nWhat is <|im_end|>?<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n",
        "<|im_start|> opens a turn, which ends with <|im_end|>",
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\ntruncated",
        "one<|endoftext|>two<|endoftext|>",
        "<|endoftext|>",
        "<|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>",
    ],
)
def test_special_tokens_in_other_text_are_encoded_literally_and_noted_in_the_preview(tokenizer, text):
    [ids] = PlainTextEncoder(TextEncoder(tokenizer)).encode_documents([Document(text, ends_document=False)])
    assert tokenizer.decode(ids) == text and set(ids).isdisjoint(tokenizer.all_special_ids)
    assert "ordinary characters" in format_example(Document(text), tokenizer)


@pytest.mark.parametrize("has_start_token", [False, True])
def test_bos_and_eos_tokens_are_not_duplicated(has_start_token):
    tokenizer = build_sentencepiece_tokenizer(is_legacy=False)
    text = render_conversation(tokenizer, "user assistant user assistant")
    text = text if has_start_token else text.removeprefix("<s>")
    [ids] = PlainTextEncoder(TextEncoder(tokenizer)).encode_documents([Document(text)])
    assert [token_id for token_id in ids if token_id in tokenizer.all_special_ids] == [1, 1, 0]


@pytest.mark.ecosystem
@pytest.mark.parametrize("family", ["llama3", "qwen2_5", "qwen3", "gemma", "phi3"])
def test_published_templates_are_recognized(tokenizer, family):
    template = (resources.files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokens = (
        "<|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn> <end_of_turn> <|user|> <|assistant|> <|end|>"
    )
    tokenizer.add_tokens(tokens.split(), special_tokens=True)
    tokenizer.chat_template = template
    encoder = PlainTextEncoder(TextEncoder(tokenizer))
    text = render_conversation(tokenizer, "user assistant user assistant user assistant")
    assert encoder.is_rendered(Document(text)) and not encoder.is_rendered(Document(f"Example: {text}"))


def test_a_mixed_corpus_is_encoded_by_document_and_warns_also_from_the_cache(tokenizer, capsys):
    rows = [{"text": render_conversation(tokenizer, "user assistant", f"{index} a " * 30)} for index in range(20)]
    validation_rows = [{"text": render_conversation(tokenizer, "user assistant", "ba ab b " * 30)}]
    options = TrainOptions(val=validation_rows, keep_duplicates=True)
    prepare_tokens(Splits(rows, options), tokenizer, 10**6)
    assert "special tokens" not in capsys.readouterr().err
    assert "single ids" in format_example(Document(rows[0]["text"]), tokenizer)

    rows.append({"text": f"A turn ends with {TURN_END} in ChatML."})
    for _ in range(2):
        directory = prepare_tokens(Splits(rows, options), tokenizer, 10**6)
        message = capsys.readouterr().err
        assert message.count(f"special tokens ({TURN_END})") == 1 and "`messages`" in message
    for split, expected_count in (("train", 40), ("val", 2)):
        ids = open_tokens(directory / split).ids.tolist()
        for token_id in tokenizer.convert_tokens_to_ids([TURN_START, TURN_END]):
            assert ids.count(token_id) == expected_count
