"""Tokenizer and config settings with which other programs prompt a model as it was trained."""

import copy
import re
import uuid

from tokenizers import AddedToken, Regex, normalizers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.tokenization.task_tokenizer import ANSWER_START, PROMPT_START, TASK_TEMPLATE
from tinygpt.data.tokenization.tokenizer import CHAT_TEMPLATE, TextEncoder
from tinygpt.models.loaded import get_eos_ids
from tinygpt.models.loading import has_default_template

PLAIN_PROMPT_PREFIX = "<|plain_prompt|>"
CHATML_ANSWER_START = "<|im_start|>assistant\n"


def configure_plain_prompts(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Make `pipeline` apply a task model's template to a string. Set `config.prefix`; return the tokenizer to save.

    The pipeline prepends `config.prefix` to strings only, and the normalizer rewrites only text with that prefix.
    A post-processor would be simpler, but would wrap the output of `apply_chat_template` a second time.
    """
    if tokenizer.chat_template != TASK_TEMPLATE:
        if getattr(config, "prefix", None) == PLAIN_PROMPT_PREFIX:  # inherited from a task model
            del config.prefix
        return tokenizer
    config.prefix = PLAIN_PROMPT_PREFIX
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    for token in backend.get_added_tokens_decoder().values():  # so that the normalizer sees the whole text
        backend.add_tokens([AddedToken(token.content, normalized=True, special=token.special)])
    prefix = rf"\A{re.escape(PLAIN_PROMPT_PREFIX)}"
    backend.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(rf"{prefix}(?=[\s\S]*{re.escape(PROMPT_START)})"), ""),  # already rendered
            normalizers.Replace(Regex(rf"{prefix}(?:[\s\S]*\S)?\K\s*\z"), ANSWER_START),
            normalizers.Replace(Regex(rf"{prefix}\s*"), PROMPT_START),
        ]
    )
    return tokenizer


def configure_stock_tokenizer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, is_chat: bool
) -> PreTrainedTokenizerFast:
    """Return the tokenizer to save with a stock model."""
    tokenizer = configure_plain_prompts(model.config, tokenizer)
    if not is_chat and tokenizer.chat_template == CHAT_TEMPLATE:
        tokenizer.chat_template = None  # the model was not trained on it, and MLX-LM applies any template
    # Without a response template, `transformers serve` parses a Qwen's output as ChatML, and returns other prompts too.
    if is_chat and model.config.model_type.startswith("qwen") and not tokenizer.response_template:
        answer_start = _render_answer_start(tokenizer)
        if answer_start and CHATML_ANSWER_START not in answer_start:
            end_tokens = [tokenizer.decode(token_id) for token_id in find_end_token_ids(model, tokenizer)]
            tokenizer.response_template = {
                "defaults": {"role": "assistant", "content": ""},
                "start_anchor": answer_start,
                "fields": {"content": {"close": end_tokens, "content": "text", "content_args": {"strip": False}}},
            }
    return tokenizer


def _render_answer_start(tokenizer: PreTrainedTokenizerFast) -> str:
    """Return the text that the chat template puts between a prompt and its answer."""
    prompt = uuid.uuid4().hex
    messages = [{"role": "user", "content": prompt}]
    rendered = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    return rendered.rpartition(prompt)[2]


def find_end_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Return the ids that stop generation: the tokenizer's EOS token, then the end of turn, then any others."""
    turn_end = ChatEncoder(TextEncoder(tokenizer)).find_end_of_turn_ids() if has_default_template(tokenizer) else []
    model_end_ids = sorted(get_eos_ids(model), key=lambda token_id: token_id not in turn_end)
    end_ids = dict.fromkeys([tokenizer.eos_token_id, *model_end_ids])
    return [token_id for token_id in end_ids if token_id < min(model.config.vocab_size, len(tokenizer))]
