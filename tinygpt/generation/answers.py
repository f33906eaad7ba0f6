"""Generate answers to one prompt or to a stream of prompts. A plain text model's answer is a continuation."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from tinygpt.console import log_message
from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.prompts import Prompt, build_text_prompt
from tinygpt.data.tokenization.task_tokenizer import TASK_TEMPLATE
from tinygpt.data.tokenization.tokenizer import CHAT_TEMPLATE, TextEncoder
from tinygpt.generation.batch import BatchGenerator
from tinygpt.generation.chat import count_prefix_tokens
from tinygpt.generation.json_schema import JsonSchema
from tinygpt.generation.text import (
    Completion,
    build_eos_arguments,
    build_generate_arguments,
    generate_completion,
    get_max_new_tokens,
    use_seed,
)
from tinygpt.options import SamplingOptions

# Rows are sorted by length within a chunk, whose answers are yielded together. A larger model uses smaller chunks.
MIN_CHUNK_ROWS = 512
MAX_CHUNK_ROWS = 2**14
MAX_CHUNK_COST = 2**37  # rows times parameters
FIRST_PASS_MAX_TOKENS = 256  # the few longer answers are regenerated in smaller batches, to bound the memory
MAX_WARNING_ROWS = 5  # row numbers listed in one warning
REASONING_START = "<think>"
REASONING_END = "</think>"
REASONING_PROBE_PROMPT = "1 + 1?"
REASONING_PROBE_TOKENS = 8  # enough for REASONING_START at one token per byte


def strip_reasoning(text: str) -> str:
    """Return the text after the reasoning block. The opening tag may be absent, since some templates supply it."""
    return text.rpartition(REASONING_END)[2].strip()


class Answer(NamedTuple):
    prompt: Prompt
    prompt_ids: list[int]
    text: str
    ids: list[int]


class AnswerGenerator:
    """Applies the chat template and the JSON schema, and collects warnings. Row number 0 denotes a single prompt."""

    def __init__(
        self,
        model: PreTrainedModel,
        encoder: TextEncoder,
        options: SamplingOptions,
        is_chat: bool,
        schema: dict[str, Any] | None = None,
        draft: PreTrainedModel | None = None,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.options = options
        self.is_chat = is_chat
        self.draft = draft
        self.chat_encoder = ChatEncoder(encoder)
        self.context_length = model.config.max_position_embeddings
        eos_ids = build_eos_arguments(model, encoder)["eos_token_id"]
        self.schema = None if schema is None else JsonSchema(schema, encoder, model.config.vocab_size, eos_ids)
        # llguidance enforces the schema's key order. A task model has learned its own, so it first runs unconstrained.
        is_greedy = build_generate_arguments(model, options).get("do_sample") is False
        is_greedy_task_model = is_chat and is_greedy and model.generation_config.do_sample is False
        # So does a reasoning model, since the schema allows no reasoning block.
        is_unconstrained = is_greedy_task_model or (self.schema is not None and is_chat and self._emits_reasoning())
        self.first_pass_schema = None if is_unconstrained else self.schema
        self.warnings: dict[str, tuple[int, list[int]]] = {}  # by message: the row count and the first row numbers

    def _emits_reasoning(self) -> bool:
        """Return whether the template or the model opens a reasoning block, for a fixed prompt."""
        [prompt_ids] = self.encode_prompts([build_text_prompt(REASONING_PROBE_PROMPT)])
        options = SamplingOptions(greedy=True)
        completion = generate_completion(self.model, self.encoder, prompt_ids, options, REASONING_PROBE_TOKENS)
        text = self.encoder.backend.decode(prompt_ids + completion.ids, skip_special_tokens=False)
        reply = text.rpartition(REASONING_PROBE_PROMPT)[2]
        _, start_tag, reasoning = reply.partition(REASONING_START)
        return bool(start_tag) and not reasoning.lstrip().startswith(REASONING_END)

    def _extract_reasoning_ids(self, completion: Completion) -> list[int]:
        """Return the ids before the final answer, or none if `completion` has no complete reasoning block."""

        def decode_prefix(length: int) -> str:
            return self.encoder.backend.decode(completion.ids[:length], skip_special_tokens=False)

        def includes_final_answer(index: int) -> bool:
            return bool(decode_prefix(index + 1).partition(REASONING_END)[2].strip())

        if REASONING_END not in decode_prefix(len(completion.ids)):
            return []
        return completion.ids[: bisect_left(range(len(completion.ids)), True, key=includes_final_answer)]

    def generate_answer(self, prompt: Prompt, on_text: Callable[[str], Any] | None = None) -> str:
        """Return the answer to `prompt`. With a schema it is not streamed, since it may have to be regenerated."""
        [prompt_ids] = self.encode_prompts([prompt])
        first_pass = self._complete_prompt(prompt, prompt_ids, self.first_pass_schema, None if self.schema else on_text)
        completion = self._validate_completion(first_pass, row_number=0)
        if completion is None:
            prompt_ids = prompt_ids + self._extract_reasoning_ids(first_pass)
            completion = self._complete_prompt(prompt, prompt_ids, self.schema)
        text = self._build_answer(prompt, prompt_ids, completion, row_number=0).text
        if self.schema and on_text:
            on_text(text)
        return text

    def generate_answers(
        self, prompts: Iterable[Prompt], on_progress: Callable[[int], None] | None = None, first_row: int = 1
    ) -> Iterator[Answer]:
        """Yield the answers in order, in bounded memory. `on_progress` receives the number of completed prompts."""
        generator = BatchGenerator(self.model, self.encoder, self.options, self.is_chat)
        is_batched = self.draft is None and generator.is_usable
        chunk_size = 1
        if is_batched:
            chunk_size = min(max(MAX_CHUNK_COST // self.model.num_parameters(), MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)
        complete_prompts = partial(self._complete_prompts, generator if is_batched else None)
        completed_count = 0
        for chunk in batched(prompts, chunk_size, strict=False):
            prompt_ids = self.encode_prompts(chunk)
            indices = range(len(chunk))
            row_offset = first_row + completed_count
            first_pass: dict[int, Completion] = {}
            for finished in complete_prompts(chunk, prompt_ids, indices, self.first_pass_schema):
                first_pass |= finished
                if on_progress:
                    on_progress(completed_count + len(first_pass))

            completions: dict[int, Completion] = {}
            for index in indices:
                if completion := self._validate_completion(first_pass[index], row_offset + index):
                    completions[index] = completion
            invalid_indices = [index for index in indices if index not in completions]
            for index in invalid_indices:
                prompt_ids[index] = prompt_ids[index] + self._extract_reasoning_ids(first_pass[index])
            for finished in complete_prompts(chunk, prompt_ids, invalid_indices, self.schema):
                completions |= finished

            for index in indices:
                yield self._build_answer(chunk[index], prompt_ids[index], completions[index], row_offset + index)
            completed_count += len(chunk)

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        encoder = self.encoder
        if not self.is_chat:
            return [encoder.prefix_ids + ids for ids in encoder.encode_batch([prompt.text for prompt in prompts])]
        prompt_ids = self._encode_plain_prompts(prompts)
        indices = [index for index, ids in enumerate(prompt_ids) if not ids]
        rendered = [self.chat_encoder.render(prompts[index].messages, prompts[index].tools, True) for index in indices]
        for index, conversation in zip(indices, self.chat_encoder.tokenize(rendered), strict=True):
            prompt_ids[index] = conversation.ids
        return prompt_ids

    def _encode_plain_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Return each prompt's ids, or an empty list for a prompt that needs the chat template to be rendered.

        Jinja takes longer than a small model's answer, and TinyGPT's templates wrap a single message in fixed text.
        """
        tokenizer = self.encoder.tokenizer
        if tokenizer.chat_template not in (TASK_TEMPLATE, CHAT_TEMPLATE):
            return [[] for _ in prompts]
        texts = [prompt.text for prompt in prompts]
        if tokenizer.chat_template == TASK_TEMPLATE:
            texts = [text.strip() for text in texts]
        placeholder = {"role": "user", "content": "\0"}
        template_parts = self.chat_encoder.render([placeholder], add_generation_prompt=True).text.split("\0")
        rendered = [
            text.join(template_parts) if self._is_plain_prompt(prompt) else ""
            for text, prompt in zip(texts, prompts, strict=True)
        ]
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(rendered, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _is_plain_prompt(self, prompt: Prompt) -> bool:
        has_special_token = any(map(prompt.text.__contains__, self.encoder.special_tokens.values()))
        is_single_user_message = len(prompt.messages) == 1 and prompt.messages[0]["role"] == "user"
        return is_single_user_message and not prompt.tools and not has_special_token

    def _get_max_new_tokens(self, prompt_ids: list[int]) -> int:
        free_context_length = self.context_length - len(prompt_ids) if self.is_chat or self.schema else 0
        return get_max_new_tokens(self.options, free_context_length)

    def _complete_prompt(
        self,
        prompt: Prompt,
        prompt_ids: list[int],
        schema: JsonSchema | None,
        on_text: Callable[[str], Any] | None = None,
    ) -> Completion:
        max_new_tokens = self._get_max_new_tokens(prompt_ids)
        pinned_count = 0
        if self.is_chat and len(prompt_ids) + max_new_tokens > self.context_length:
            system_messages = [message for message in prompt.messages[:1] if message["role"] == "system"]
            pinned_count = count_prefix_tokens(self.chat_encoder, system_messages)
        return generate_completion(
            self.model,
            self.encoder,
            prompt_ids,
            self.options,
            max_new_tokens,
            on_text,
            self.draft,
            pinned_count,
            schema,
            is_reply=self.is_chat,
        )

    def _complete_prompts(
        self,
        generator: BatchGenerator | None,
        prompts: Sequence[Prompt],
        prompt_ids: list[list[int]],
        indices: Iterable[int],
        schema: JsonSchema | None,
    ) -> Iterator[dict[int, Completion]]:
        """Yield the completions by index. Empty prompts, and rows that need a sliding window, run one at a time."""
        pending_limits = {index: self._get_max_new_tokens(prompt_ids[index]) for index in indices}
        if generator:
            yield from self._complete_in_batches(generator, prompt_ids, pending_limits, schema)
        for index in pending_limits:
            with use_seed(self.options.seed):
                completion = self._complete_prompt(prompts[index], prompt_ids[index], schema)
            yield {index: completion}

    def _complete_in_batches(
        self,
        generator: BatchGenerator,
        prompt_ids: list[list[int]],
        pending_limits: dict[int, int],
        schema: JsonSchema | None,
    ) -> Iterator[dict[int, Completion]]:
        """Yield the completions that batches can finish, and remove their indices from `pending_limits`."""
        batch_limits = {}  # how many tokens a batch can generate for each row
        for index, limit in pending_limits.items():
            free_context_length = self.context_length - len(prompt_ids[index])
            required_length = 1 if self.is_chat or schema else limit
            if len(prompt_ids[index]) > len(self.encoder.prefix_ids) and free_context_length >= required_length:
                batch_limits[index] = min(limit, free_context_length)

        def run_pass(indices: list[int], max_new_tokens: int) -> Iterator[dict[int, Completion]]:
            prompts = {index: prompt_ids[index] for index in indices}
            for completions in generator.generate_batches(prompts, max_new_tokens, schema):
                finished = {}
                for index, completion in completions.items():
                    if not completion.is_truncated or len(completion.ids) == pending_limits[index]:
                        finished[index] = completion
                        del pending_limits[index]
                    if index in finished or len(completion.ids) == batch_limits[index]:
                        del batch_limits[index]
                yield finished

        # Most answers are short. The others are regenerated, in batches of rows with the same limit.
        yield from run_pass(list(batch_limits), min(FIRST_PASS_MAX_TOKENS, max(batch_limits.values(), default=0)))
        for limit in sorted(set(batch_limits.values())):
            yield from run_pass([index for index in batch_limits if batch_limits[index] == limit], limit)

    def _validate_completion(self, completion: Completion, row_number: int) -> Completion | None:
        """Return the first pass's completion, or None if it must be regenerated with constrained decoding."""
        if not self.schema or self.first_pass_schema:
            return completion
        final_answer = completion.text if self.schema.is_valid(completion.text) else strip_reasoning(completion.text)
        if not completion.is_truncated and (text := self.schema.coerce_text(final_answer)):
            return completion._replace(text=text)
        self._add_warning("Answers that violated the schema, and were regenerated under it", row_number)
        return None

    def _build_answer(self, prompt: Prompt, prompt_ids: list[int], completion: Completion, row_number: int) -> Answer:
        text = completion.text
        if len(prompt_ids) >= self.context_length and (self.is_chat or row_number):
            message = f"Prompts longer than the context of {self.context_length:,} tokens, whose start was dropped"
            self._add_warning(message, row_number)
        if row_number and not prompt.text.strip():
            self._add_warning("Empty prompts, which were answered anyway", row_number)
        if self.schema and completion.is_truncated and not self.schema.is_valid(text):
            text = self.schema.complete_truncated(completion.ids)
            self._add_warning("Answers truncated at --max-new-tokens, and completed to be valid", row_number)
        elif self.is_chat and completion.is_truncated:
            self._add_warning("Answers truncated at --max-new-tokens", row_number)
        return Answer(prompt, prompt_ids, text, completion.ids)

    def _add_warning(self, message: str, row_number: int) -> None:
        count, row_numbers = self.warnings.get(message, (0, []))
        if row_number and len(row_numbers) < MAX_WARNING_ROWS:
            row_numbers.append(row_number)
        self.warnings[message] = count + 1, row_numbers

    def log_warnings(self, prefix: str = "") -> None:
        for message, (count, row_numbers) in self.warnings.items():
            ellipsis = ", ..." if count > len(row_numbers) else ""
            location = f" (row {', '.join(map(str, row_numbers))}{ellipsis})" if row_numbers else ""
            log_message(f"{prefix}{message}: {count:,}{location}.")

    def compute_fingerprint(self) -> str:
        """Return a hash of the model's weights, configuration and tokenizer that does not depend on their location."""
        configs = [
            config.to_diff_dict() | {"transformers_version": None}
            for config in (self.model.config, self.model.generation_config)
        ]
        description = [configs, self.encoder.backend.to_str(), self.encoder.tokenizer.chat_template]
        digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode())
        for weight in self.model.parameters():
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:16]
