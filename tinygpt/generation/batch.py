"""Batched generation, in which each prompt gets the completion that it would get alone."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteria,
)

from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.devices import disable_cudnn_attention
from tinygpt.generation.backends.selection import MAX_CACHE_BYTES, SMALL_BATCH_ROWS, EagerBackend, select_backend
from tinygpt.generation.decode import decode_tokens, find_unsupported_feature
from tinygpt.generation.json_schema import JsonSchema, SchemaProcessor
from tinygpt.generation.sampling import WARPERS, Sampler
from tinygpt.generation.text import (
    PROMPT_TAIL_LENGTH,
    Completion,
    TextStream,
    build_eos_arguments,
    build_generate_arguments,
)
from tinygpt.options import NEUTRAL_SAMPLING_OPTIONS, SamplingOptions, to_string_list

MAX_STOCK_PROMPT_TOKENS = 4096  # of a batch; a state-space model's prefill takes far more memory than its cache
MAX_WORKERS = 4  # more would wait for the GIL
MAX_WIDTH_FOR_WORKERS = 384  # a wider model's matmuls keep all cores busy by themselves
# A row's padding is at most MAX_PADDING_RATIO * (longest prompt + PADDING_SLACK) tokens.
MAX_PADDING_RATIO = 0.25
PADDING_SLACK = 64
TRANSFORMERS_DEFAULTS = NEUTRAL_SAMPLING_OPTIONS | {"do_sample": False, "top_k": 50, "repetition_penalty": 1.0}
# The fields of a saved generation config that the direct call of `decode_tokens` implements or overrides.
SUPPORTED_SETTINGS = {
    *TRANSFORMERS_DEFAULTS,
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens", "num_beams", "use_cache"),
    *("transformers_version", "_from_model_config"),
}
SINGLE_ROW_SETTINGS = {"prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "guidance_scale"}


class BatchGenerator:
    """Runs a TinyGPT in `decode_tokens`, and any other model in `model.generate` on prompts of equal length."""

    def __init__(self, model: PreTrainedModel, encoder: TextEncoder, options: SamplingOptions, is_reply: bool) -> None:
        self.model = model
        self.encoder = encoder
        self.is_reply = is_reply  # a reply is decoded without the prompt, so it has no leading space
        self.seed = options.seed
        self.stop_strings = to_string_list(options.stop)
        self.arguments = build_generate_arguments(model, options) | build_eos_arguments(model, encoder)
        saved_settings = model.generation_config.to_diff_dict()
        self.settings = TRANSFORMERS_DEFAULTS | saved_settings | self.arguments
        enabled_settings = {name for name, value in saved_settings.items() if value}

        self.backend: EagerBackend | None = None
        if enabled_settings <= SUPPORTED_SETTINGS and not find_unsupported_feature(model):
            self.backend = select_backend(model, is_batched=True)
        has_cpu_backend = self.backend is not None and model.device.type == "cpu"

        is_seeded = self.seed is not None and self.settings["do_sample"]
        self.is_usable = (
            options.beams == 1
            and enabled_settings.isdisjoint(SINGLE_ROW_SETTINGS)
            and (has_cpu_backend or not is_seeded)  # only Sampler, on a CPU, can share random numbers among rows
        )
        self.max_workers = MAX_WORKERS if has_cpu_backend and model.config.hidden_size <= MAX_WIDTH_FOR_WORKERS else 1
        self.cancelled = threading.Event()

    def generate_batches(
        self, prompts: dict[int, list[int]], max_new_tokens: int, schema: JsonSchema | None
    ) -> Iterator[dict[int, Completion]]:
        """Yield each batch's completions, keyed like `prompts`. A batch also stops when it fills the context."""
        if not prompts:
            return
        batches = list(self._group_by_length({key: len(ids) for key, ids in prompts.items()}, max_new_tokens))
        if self.backend:
            self.backend.prepare_batches([(len(keys), len(prompts[keys[0]])) for keys in batches], max_new_tokens)
        device_type = self.model.device.type
        autocast_dtype = torch.get_autocast_dtype(device_type)
        uses_autocast = torch.is_autocast_enabled(device_type)

        def complete_batch(keys: list[int]) -> dict[int, Completion]:
            with torch.autocast(device_type, autocast_dtype, enabled=uses_autocast):  # its state is thread-local
                completions = self._complete_prompts([prompts[key] for key in keys], max_new_tokens, schema)
            return dict(zip(keys, completions, strict=True))

        # A small model's operations are too small for torch to share among cores, so each core takes a batch.
        thread_count = torch.get_num_threads()
        worker_count = min(thread_count, self.max_workers, len(batches))
        threads_per_worker = thread_count // worker_count
        workers = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(threads_per_worker,))
        self.cancelled.clear()
        try:
            with disable_cudnn_attention(device_type == "cuda"):
                for future in as_completed([workers.submit(complete_batch, keys) for keys in batches]):
                    yield future.result()
        finally:
            self.cancelled.set()  # so that Ctrl-C need not wait for a whole batch
            workers.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    def _group_by_length(self, lengths: dict[int, int], max_new_tokens: int) -> Iterator[list[int]]:
        """Yield the keys of `lengths`, longest first, in batches of similar length that need little padding."""
        remaining = sorted(lengths, key=lengths.__getitem__, reverse=True)
        while remaining:
            max_length = lengths[remaining[0]]
            max_padding = MAX_PADDING_RATIO * (max_length + PADDING_SLACK) if self.backend else 0
            batch_count = math.ceil(len(remaining) / self._get_max_rows(max_length, max_new_tokens))
            row_count = math.ceil(len(remaining) / batch_count)  # equal sizes, so that no batch is nearly empty
            batch = [key for key in remaining[:row_count] if lengths[key] >= max_length - max_padding]
            yield batch
            del remaining[: len(batch)]

    def _get_max_rows(self, prompt_length: int, max_new_tokens: int) -> int:
        config = self.model.config
        if self.backend:
            max_rows = self.backend.max_batch_rows
            max_cache_bytes = self.backend.max_cache_bytes
            kv_width = config.num_key_value_heads * config.head_dim
        else:  # transformers' loop computes finished rows too
            max_rows = min(SMALL_BATCH_ROWS, MAX_STOCK_PROMPT_TOKENS // prompt_length)
            max_cache_bytes = MAX_CACHE_BYTES
            kv_width = self.model.get_input_embeddings().weight.shape[1]
        row_bytes = (
            (prompt_length + max_new_tokens) * 2 * config.num_hidden_layers * kv_width * self.model.dtype.itemsize
        )
        return max(min(max_rows, max_cache_bytes // row_bytes), 1)

    def _complete_prompts(
        self, prompts: list[list[int]], max_new_tokens: int, schema: JsonSchema | None
    ) -> list[Completion]:
        input_ids, attention_mask = _pad_left(prompts, self.model.device)
        prompt_length = input_ids.shape[1]
        max_new_tokens = min(max_new_tokens, self.model.config.max_position_embeddings - prompt_length)

        prompt_tails = [[] if self.is_reply else prompt[-PROMPT_TAIL_LENGTH:] for prompt in prompts]
        processors = [SchemaProcessor(schema, len(prompts))] if schema else []
        # `decode_tokens` reads the result on the host, and transformers' loop on the model's device.
        criteria_device = torch.device("cpu") if self.backend else self.model.device
        criteria: list[StoppingCriteria] = [_CancellationCriteria(self.cancelled, criteria_device)]
        if self.stop_strings:
            criteria.append(
                _StopStringCriteria([TextStream(self.encoder, tail, self.stop_strings, None) for tail in prompt_tails])
            )
        if self.backend:
            criteria += [
                MaxLengthCriteria(prompt_length + max_new_tokens),
                self._create_eos_criteria(self.backend, prompt_length),
            ]
            step = self.backend.create_step(attention_mask)
            output = decode_tokens(
                step, self._create_sampler(processors), input_ids, criteria, self.settings["pad_token_id"]
            )
        else:
            output = self.model.generate(
                input_ids,
                attention_mask=attention_mask,
                max_new_tokens=max_new_tokens,
                logits_processor=processors,
                stopping_criteria=criteria,
                **self.arguments,
            )

        new_ids = output[:, prompt_length:].numpy(force=True)
        is_eos = np.isin(new_ids, self.settings["eos_token_id"])
        has_eos = is_eos.any(axis=1)
        lengths = np.where(has_eos, is_eos.argmax(axis=1) + 1, new_ids.shape[1])
        rows = [row[:length].tolist() for row, length in zip(new_ids, lengths, strict=True)]
        return self._build_completions(prompt_tails, rows, has_eos.tolist())

    def _create_eos_criteria(self, backend: EagerBackend, prompt_length: int) -> StoppingCriteria:
        eos_ids = self.settings["eos_token_id"]
        if backend.eos_check_interval == 1:
            return EosTokenCriteria(eos_ids)
        eos_tensor = torch.tensor(eos_ids, device=self.model.device)
        return _PeriodicEosCriteria(eos_tensor, prompt_length, backend.eos_check_interval)

    def _create_sampler(self, processors: list) -> Sampler:
        """Return a sampler that applies the repetition penalty, `processors` and the warpers, as transformers does."""
        settings = self.settings
        if settings["repetition_penalty"] != 1:
            processors = [RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"])), *processors]
        if settings["do_sample"]:
            warpers = [
                warper(settings[name])
                for name, warper in WARPERS.items()
                if settings[name] != NEUTRAL_SAMPLING_OPTIONS[name]
            ]
            processors = [*processors, *warpers]
        return Sampler(processors, settings["do_sample"], self.seed)

    def _build_completions(
        self, prompt_tails: list[list[int]], new_ids: list[list[int]], has_eos: list[bool]
    ) -> list[Completion]:
        tokenizer = self.encoder.backend
        prefixes = [""] * len(new_ids) if self.is_reply else tokenizer.decode_batch(prompt_tails)
        texts = tokenizer.decode_batch([tail + ids for tail, ids in zip(prompt_tails, new_ids, strict=True)])
        completions = []
        for tail, ids, prefix, text, is_ended in zip(prompt_tails, new_ids, prefixes, texts, has_eos, strict=True):
            if not self.stop_strings and "\ufffd" not in text and text.startswith(prefix):
                completions.append(Completion(text[len(prefix) :], ids, not is_ended))  # as a stream gives, but faster
                continue
            stream = TextStream(self.encoder, tail, self.stop_strings, None)
            for token_id in ids:
                stream.add_token(token_id)
            completions.append(Completion(stream.finish_text(), ids, not is_ended and not stream.is_stopped))
        return completions


def _pad_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the ids and the attention mask. Padding repeats the first token, to keep a repetition penalty exact."""
    lengths = np.array(list(map(len, prompts)))
    max_length = lengths.max()
    is_token = np.arange(max_length) >= (max_length - lengths)[:, None]
    input_ids = np.array([prompt[0] for prompt in prompts])[:, None].repeat(max_length, axis=1)
    input_ids[is_token] = list(chain.from_iterable(prompts))
    return torch.from_numpy(input_ids).to(device), torch.from_numpy(is_token).long().to(device)


class _CancellationCriteria(StoppingCriteria):
    """Stops every row once `cancelled` is set."""

    def __init__(self, cancelled: threading.Event, device: torch.device) -> None:
        self.cancelled = cancelled
        self.device = device

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.full((len(input_ids),), self.cancelled.is_set(), device=self.device)


class _PeriodicEosCriteria(StoppingCriteria):
    """Reads the tokens only every `interval` steps, because each read waits for the GPU to finish its queue.

    A row may therefore continue for `interval - 1` tokens after its EOS token. The caller discards those.
    """

    def __init__(self, eos_ids: Tensor, prompt_length: int, interval: int) -> None:
        self.eos_ids = eos_ids
        self.prompt_length = prompt_length
        self.interval = interval

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if (input_ids.shape[1] - self.prompt_length) % self.interval:
            return torch.tensor(False)
        return (input_ids[:, -self.interval :, None] == self.eos_ids).flatten(1).any(dim=1)


class _StopStringCriteria(StoppingCriteria):
    """Stops each row whose text contains a stop string."""

    def __init__(self, streams: list[TextStream]) -> None:
        self.streams = streams

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        for stream, token_id in zip(self.streams, input_ids[:, -1].tolist(), strict=True):
            stream.add_token(token_id)
        return torch.tensor([stream.is_stopped for stream in self.streams], device=input_ids.device)
