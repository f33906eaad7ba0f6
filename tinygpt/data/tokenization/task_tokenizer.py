"""The tokenizer and the chat template of a task model, which answers each short prompt independently.

It is a byte-level BPE with the standard split pattern, so llama.cpp can run it. Only the choice of merges differs.
"""

import json
import re
from collections import Counter
from itertools import pairwise

from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tinygpt.data.tokenization.tokenizer import build_byte_level_bpe, train_bpe, wrap_bpe

PROMPT_START = "<|prompt|>"
ANSWER_START = "<|answer|>"
# Renders only the last prompt, trimmed, since the training rows have neither a history nor surrounding whitespace.
TASK_TEMPLATE = r"""
{%- set last = namespace(prompt=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set last.prompt = loop.index0 %}{% endif %}{% endfor %}
{%- for message in messages %}
    {%- if message.role == 'system' %}{{ message.content }}
    {%- elif loop.index0 < last.prompt %}
    {%- elif message.role == 'assistant' %}
        {{- '<|answer|>' }}{% generation %}{{ message.content + '<|endoftext|>' }}{% endgeneration %}
    {%- else %}{{ '<|prompt|>' + (message.content | trim) }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|answer|>' }}{% endif %}
""".strip()
BYTE_LEVEL_SPACE = "Ġ"  # the space character in a byte-level vocabulary
BASE_VOCAB_SIZE = 260  # 256 bytes and 4 special tokens
MAX_SPACE_PREFIXED_TOKENS = 256
MIN_TOKEN_FREQUENCY = 5
_CHARACTER_PATTERN = r" ?\P{M}\p{M}*"  # includes the character's combining marks
# The text between two values of a JSON object, such as '", "city": "'.
_JSON_SYNTAX = re.compile(r'(?:^\{|"?\]?, ?)"[\w .-]{1,40}": ?\[?"?|"\]?\}+$')


def train_task_tokenizer(
    prompts: list[str], answers: list[str], vocab_size: int, by_character: bool
) -> PreTrainedTokenizerFast:
    """Train subword tokens or, with `by_character`, one token per character, for tasks that depend on spelling."""
    max_extra_tokens = (vocab_size - BASE_VOCAB_SIZE) // 4
    syntax_tokens = _select_json_syntax_tokens(answers, max_extra_tokens)
    texts = [*prompts, *(part for answer in answers for part in _JSON_SYNTAX.split(answer))]

    # A copied value follows a space in the prompt and a quote in the answer. Splitting off the leading space during
    # training gives it the same merges in both.
    pre_tokenizer = pre_tokenizers.Split(Regex(_CHARACTER_PATTERN if by_character else "^ "), behavior="isolated")
    space_prefixed_count = 0 if by_character else min(MAX_SPACE_PREFIXED_TOKENS, max_extra_tokens)
    special_tokens = (PROMPT_START, ANSWER_START)
    trained_vocab_size = vocab_size - len(syntax_tokens) - space_prefixed_count
    trained_bpe = train_bpe(texts, trained_vocab_size, special_tokens, pre_tokenizer)
    model = json.loads(trained_bpe.to_str())["model"]
    vocab = model["vocab"]
    merges = list(map(tuple, model["merges"]))
    if space_prefixed_count:
        for token, frequency in _count_tokens_after_space(trained_bpe, texts).most_common(space_prefixed_count):
            if frequency >= MIN_TOKEN_FREQUENCY and BYTE_LEVEL_SPACE + token not in vocab:
                vocab[BYTE_LEVEL_SPACE + token] = len(vocab)
                # With the lowest priority, so that the rest of the word is merged as it is without the space.
                merges.append((BYTE_LEVEL_SPACE, token))

    bpe = build_byte_level_bpe(models.BPE(vocab, merges))
    bpe.add_tokens([AddedToken(token, normalized=False) for token in syntax_tokens])
    return wrap_bpe(bpe, special_tokens, TASK_TEMPLATE)


def _select_json_syntax_tokens(answers: list[str], max_count: int) -> list[str]:
    """Return the frequent strings between JSON values. One token per key halves the length of a JSON answer."""
    frequencies = Counter(text for answer in answers if answer.startswith("{") for text in _JSON_SYNTAX.findall(answer))
    return [
        text
        for text, frequency in frequencies.most_common(max_count)
        # The decoder would read Latin-1 letters as bytes, unless the token contains a space.
        if frequency >= MIN_TOKEN_FREQUENCY and (text.isascii() or " " in text)
    ]


def _count_tokens_after_space(bpe: Tokenizer, texts: list[str]) -> Counter[str]:
    token_pairs = (pair for encoding in bpe.encode_batch(texts) for pair in pairwise(encoding.tokens))
    return Counter(token for previous_token, token in token_pairs if previous_token == BYTE_LEVEL_SPACE)
