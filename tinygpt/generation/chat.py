"""A conversation with history, which drops its oldest turns when the context is full."""

from collections.abc import Callable
from threading import Event
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.console import log_message
from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.readers.text import Message
from tinygpt.data.records.cells import get_common_prefix_length
from tinygpt.data.tokenization.tokenizer import TextEncoder, ensure_chat_template
from tinygpt.generation.text import generate_completion, get_max_new_tokens, use_seed
from tinygpt.models.kind import get_model_kind
from tinygpt.models.loaded import fill_shape_fields, get_eos_ids
from tinygpt.options import SamplingOptions


def prepare_for_chat(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    """Add the default chat template if `tokenizer` has none, and make `model` stop at the end of a turn."""
    if added_ids := ensure_chat_template(tokenizer):
        if max(added_ids) >= model.config.vocab_size:
            model.resize_token_embeddings(max(added_ids) + 1, mean_resizing=False)
            fill_shape_fields(model.config)
        # The added special tokens are untrained, so they start from the EOS embedding, which has a similar meaning.
        with torch.no_grad():
            for weight in (*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()):
                weight[added_ids] = weight[tokenizer.eos_token_id].clone()
    end_of_turn_ids = ChatEncoder(TextEncoder(tokenizer)).find_end_of_turn_ids()
    eos_ids = [*end_of_turn_ids, *get_eos_ids(model), tokenizer.eos_token_id]
    model.generation_config.eos_token_id = list(dict.fromkeys(eos_ids))


def count_prefix_tokens(encoder: ChatEncoder, system_messages: list[Message]) -> int:
    """Count the tokens before the first user message: the start token and the given or default system message."""
    conversations = [[*system_messages, {"role": "user", "content": content}] for content in ("a", "b")]
    return get_common_prefix_length(*(encoded.ids for encoded in encoder.encode_batch(conversations)))


class Chat:
    """A conversation with a model. `turns` holds the user and assistant messages."""

    def __init__(
        self,
        model: PreTrainedModel,
        encoder: TextEncoder,
        options: SamplingOptions,
        system: str | None,
        draft: PreTrainedModel | None = None,
    ) -> None:
        self.model = model
        self.encoder = ChatEncoder(encoder)
        self.options = options
        self.draft = draft
        self.system_messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []
        self.ignores_history = get_model_kind(model, encoder.tokenizer) == "task"

    def build_prompt(self) -> list[int]:
        """Return the prompt's ids, dropping the oldest user and assistant turns until there is space for a reply."""
        context_length = self.model.config.max_position_embeddings
        reply_length = min(get_max_new_tokens(self.options), context_length // 2)
        while True:
            turns = self.turns[-1:] if self.ignores_history else self.turns
            ids = self.encoder.encode_batch([self.system_messages + turns], add_generation_prompt=True)[0].ids
            if len(ids) + reply_length <= context_length or len(turns) == 1:
                if len(ids) >= context_length:
                    log_message(f"The prompt of {len(ids):,} tokens is truncated to the context of {context_length:,}.")
                return ids
            del self.turns[:2]

    def reply(self, message: str, on_text: Callable[[str], Any] | None = None, cancelled: Event | None = None) -> str:
        """Return the model's reply to `message`, and append both to `turns`."""
        self.turns.append({"role": "user", "content": message})
        try:
            with use_seed(self.options.seed):
                prompt_ids = self.build_prompt()
                free_context_length = self.model.config.max_position_embeddings - len(prompt_ids)
                max_new_tokens = get_max_new_tokens(self.options, free_context_length)
                completion = generate_completion(
                    self.model,
                    self.encoder.text,
                    prompt_ids,
                    self.options,
                    max_new_tokens,
                    on_text,
                    self.draft,
                    pinned_count=count_prefix_tokens(self.encoder, self.system_messages),
                    is_reply=True,
                    cancelled=cancelled,
                )
        except BaseException:
            self.turns.pop()  # the message has no reply, and the roles must alternate
            raise
        if completion.is_truncated:
            log_message(f"\nThe answer was truncated at {max_new_tokens:,} tokens (--max-new-tokens).")
        self.turns.append({"role": "assistant", "content": completion.text})
        return completion.text
