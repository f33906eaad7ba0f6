"""Trains and loads byte-level BPE tokenizers, and encodes user text."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
lazy from transformers import AutoTokenizer

from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.storage.migrations import migrate_chat_template
from tinygpt.storage.model_files import resolve_file_source
from tinygpt.storage.model_names import is_hub_name

END_OF_TEXT = "<|endoftext|>"
PADDING = "<|pad|>"
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
# llama.cpp names this pattern "qwen35". Unlike GPT-2's, it keeps combining marks with their letters.
SPLIT_PATTERN = (
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# ChatML, with tools, calls and reasoning in the tags that servers parse. It must also run in llama.cpp's Jinja.
# The generation tags mark the answers, for trainers that request an assistant mask.
CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- '<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {%- set answer = namespace(text=message.content or '') %}
        {%- for call in message.tool_calls or [] %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set answer.text = answer.text + ('\n' if answer.text else '') + '<tool_call>\n{"name": "' %}
            {%- set answer.text = answer.text + function.name + '", "arguments": ' + arguments + '}\n</tool_call>' %}
        {%- endfor %}
        {%- if message.reasoning_content %}
            {%- set answer.text = '<think>\n' + message.reasoning_content + '\n</think>\n\n' + answer.text %}
        {%- endif %}
        {{- '<|im_start|>assistant\n' }}
        {%- if message.weight is defined and message.weight == 0 %}
            {{- answer.text + '<|im_end|>' }}
        {%- else %}{% generation %}
            {{- answer.text + '<|im_end|>' }}{% endgeneration %}
        {%- endif %}
        {{- '\n' }}
    {%- elif not (tools and loop.first and message.role == 'system') %}
        {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
_LONG_WORD = re.compile(r"(\S{64})")  # the trainer's time is quadratic in the word length
MAX_TOKEN_BYTES = 48


def build_byte_level_bpe(model: models.BPE, *extra_pre_tokenizers: pre_tokenizers.PreTokenizer) -> Tokenizer:
    """Return a lossless tokenizer: it has a token for every byte and no normalizer."""
    bpe = Tokenizer(model)
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated"),
            *extra_pre_tokenizers,
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    return bpe


def train_bpe(
    texts: Iterable[str],
    vocab_size: int,
    special_tokens: tuple[str, ...],
    *extra_pre_tokenizers: pre_tokenizers.PreTokenizer,
) -> Tokenizer:
    bpe = build_byte_level_bpe(models.BPE(), *extra_pre_tokenizers)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        max_token_length=MAX_TOKEN_BYTES,
        special_tokens=[END_OF_TEXT, PADDING, *special_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator((part for text in texts for part in _LONG_WORD.split(text)), trainer)
    return bpe


def wrap_bpe(bpe: Tokenizer, special_tokens: tuple[str, ...], chat_template: str) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token=END_OF_TEXT,
        pad_token=PADDING,
        extra_special_tokens=list(special_tokens),
        chat_template=chat_template,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerFast:
    special_tokens = (TURN_START, TURN_END)
    return wrap_bpe(train_bpe(texts, vocab_size, special_tokens), special_tokens, CHAT_TEMPLATE)


def load_tokenizer(name: str | Path, revision: str | None = None) -> PreTrainedTokenizerFast:
    """Load from a directory, a tokenizer.json or the Hub, without running remote code."""
    import modeling_tinygpt  # noqa: F401  (registers the TinyGPT config with AutoTokenizer)

    if not Path(name).exists() and not is_hub_name(str(name)):
        raise TinyGPTError(f"There is no tokenizer at {name}.")
    try:
        if Path(name).is_file():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(name))
        else:
            name, revision = resolve_file_source(str(name), "tokenizer_config.json", revision)
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        has_vocabulary = tokenizer.backend_tokenizer.get_vocab_size() > len(tokenizer.all_special_ids)
    except Exception as error:  # a corrupt tokenizer.json raises a bare Exception
        raise TinyGPTError(f"Cannot load a tokenizer from {name}: {summarize_error(error)}") from error
    if not has_vocabulary:  # given only a config, AutoTokenizer creates an empty tokenizer
        raise TinyGPTError(f"{name} has no tokenizer files.")
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": END_OF_TEXT})
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = migrate_chat_template(tokenizer.chat_template, CHAT_TEMPLATE)
    return tokenizer


def ensure_chat_template(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Set TinyGPT's template on a tokenizer that has none, and return the ids of the special tokens added for it."""
    if tokenizer.chat_template:
        return []
    tokenizer.add_tokens([TURN_START, TURN_END], special_tokens=True)
    template_prefix = "{{ bos_token }}" if TextEncoder(tokenizer).prefix_ids else ""
    tokenizer.chat_template = template_prefix + CHAT_TEMPLATE
    return tokenizer.convert_tokens_to_ids([TURN_START, TURN_END])


class TextEncoder:
    """Encodes user text literally: '<|endoftext|>' in a corpus or a prompt is 13 characters, not the special token."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.backend: Tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True
        added_tokens = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added_tokens.items() if token.special
        }
        # Llama's tokenizer prepends a BOS token to every text. TinyGPT's and GPT-2's do not.
        adds_bos = tokenizer.bos_token_id in self.backend.encode("").ids
        self.prefix_ids: list[int] = [tokenizer.bos_token_id] if adds_bos else []
        self.document_start_ids: list[int] = self.prefix_ids or [tokenizer.eos_token_id]
        self.document_separator_ids: list[int] = [tokenizer.eos_token_id, *self.prefix_ids]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompt(self, text: str) -> list[int]:
        return self.prefix_ids + self.encode_batch([text])[0]
