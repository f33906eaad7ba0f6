"""Formats a training example as the model receives it, for --dry-run."""

import copy

from transformers import PreTrainedTokenizerFast

from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.readers.text import Document
from tinygpt.data.tokenization.special_tokens import PlainTextEncoder
from tinygpt.data.tokenization.tokenizer import TextEncoder, ensure_chat_template

SUPERVISED_START = "[["
SUPERVISED_END = "]]"
TRUNCATED_LENGTH = 300  # characters
MAX_SHOWN_ANSWERS = 3
MAX_SHOWN_TOKENS = 5


def format_example(document: Document, tokenizer: PreTrainedTokenizerFast) -> str:
    """Return the text with each supervised span between [[ and ]]. Long spans are truncated in the middle."""
    if document.messages is None:
        return _format_plain_text(document, tokenizer)
    if not tokenizer.chat_template:
        tokenizer = copy.deepcopy(tokenizer)
        ensure_chat_template(tokenizer)
    rendered = ChatEncoder(TextEncoder(tokenizer)).render(document.messages, document.tools)
    preview = ""
    position = 0
    for start, end in rendered.supervised_spans[:MAX_SHOWN_ANSWERS]:
        preview += _truncate_middle(rendered.text[position:start])
        preview += SUPERVISED_START + _truncate_middle(rendered.text[start:end]) + SUPERVISED_END
        position = end
    omitted_count = len(rendered.supervised_spans) - MAX_SHOWN_ANSWERS
    if omitted_count > 0:
        return f"{preview}\n(... answers not shown: {omitted_count:,} ...)"
    return preview + _truncate_middle(rendered.text[position:].rstrip())


def _format_plain_text(document: Document, tokenizer: PreTrainedTokenizerFast) -> str:
    """A special token and its characters print identically, so a final line states which encoding is used."""
    encoder = PlainTextEncoder(TextEncoder(tokenizer))
    text = document.text
    note = ""
    if encoder.is_rendered(document):
        if document.ends_document:
            text = text.removesuffix(tokenizer.eos_token)
        note = "\n(a conversation in the model's chat template: its special tokens are encoded as single ids)"
    elif tokens := list(dict.fromkeys(encoder.find_literal_tokens(document))):
        note = f"\n(encoded as ordinary characters, not as special tokens: {', '.join(tokens[:MAX_SHOWN_TOKENS])})"
    suffix = tokenizer.eos_token if document.ends_document else ""
    return f"{SUPERVISED_START}{_truncate_middle(text)}{suffix}{SUPERVISED_END}{note}"


def _truncate_middle(text: str) -> str:
    edge_length = TRUNCATED_LENGTH // 2
    omitted_length = len(text) - TRUNCATED_LENGTH
    if omitted_length < edge_length:
        return text
    return f"{text[:edge_length]} (... {omitted_length:,} characters ...) {text[-edge_length:]}"
