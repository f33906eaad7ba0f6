"""Generate text for one prompt, with streaming, stop strings and a sliding context window."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event
from typing import Any, NamedTuple

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteria

from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.generation.decode import log_once
from tinygpt.generation.json_schema import JsonSchema, SchemaProcessor
from tinygpt.models.loaded import get_eos_ids
from tinygpt.options import NEUTRAL_SAMPLING_OPTIONS, SamplingOptions, to_string_list

# A tiny model has a flat distribution, so a low temperature would leave only the most frequent words.
DEFAULT_SAMPLING = {"do_sample": True, "temperature": 1.0, "min_p": 0.02, "top_k": 0}
PRETRAINED_SAMPLING = DEFAULT_SAMPLING | {"temperature": 0.7, "min_p": 0.05}
PRESETS: dict[str | None, dict[str, Any]] = {
    None: {},
    "deterministic": {"temperature": 0},
    "factual": NEUTRAL_SAMPLING_OPTIONS | {"temperature": 0.5, "min_p": 0.1},
    "balanced": NEUTRAL_SAMPLING_OPTIONS | DEFAULT_SAMPLING,
    "creative": NEUTRAL_SAMPLING_OPTIONS | {"temperature": 1.2, "min_p": 0.02},
}
WINDOW_KEEP_FRACTION = 0.75  # of a full context, when the window slides
DEFAULT_TEXT_TOKENS = 200
MAX_DEFAULT_ANSWER_TOKENS = 4096
POLL_SECONDS = 0.05
MIN_TEMPERATURE = 1e-4  # below it the logits would overflow, and sampling is effectively greedy
PROMPT_TAIL_LENGTH = 8  # tokens decoded before a continuation, since some decoders drop the space before the first word


class TextStream:
    """Decodes token ids incrementally. It buffers an incomplete character, and any prefix of a stop string."""

    def __init__(
        self, encoder: TextEncoder, prompt_ids: list[int], stop_strings: Sequence[str], on_text: Callable | None
    ) -> None:
        self.tokenizer = encoder.backend
        self.stop_strings = stop_strings
        self.on_text = on_text
        self.decoder = DecodeStream(skip_special_tokens=True)
        for token_id in prompt_ids[-PROMPT_TAIL_LENGTH:]:
            self.decoder.step(self.tokenizer, token_id)
        self.emitted_chunks: list[str] = []
        self.buffer = ""
        self.is_stopped = False

    def add_token(self, token_id: int) -> None:
        if self.is_stopped:
            return
        # Invalid UTF-8, which an undertrained model generates, decodes as U+FFFD.
        self.buffer += (self.decoder.step(self.tokenizer, token_id) or "").replace("\ufffd", "")
        if stop_indices := [self.buffer.index(stop) for stop in self.stop_strings if stop in self.buffer]:
            self.buffer = self.buffer[: min(stop_indices)]
            self.is_stopped = True
        self._emit_text(self._find_partial_stop_string())

    def _find_partial_stop_string(self) -> int:
        """Return the index of the buffer's longest suffix with which a stop string starts, or the buffer's length."""
        for index in range(len(self.buffer)):
            if any(stop.startswith(self.buffer[index:]) for stop in self.stop_strings):
                return index
        return len(self.buffer)

    def _emit_text(self, length: int) -> None:
        text = self.buffer[:length]
        self.buffer = self.buffer[length:]
        self.emitted_chunks.append(text)
        if text and self.on_text:
            self.on_text(text)

    def finish_text(self) -> str:
        """Flush the buffer, and return the whole text."""
        self._emit_text(len(self.buffer))
        return "".join(self.emitted_chunks)


class _Streamer(StoppingCriteria):
    """Passes `generate`'s tokens to a TextStream, and stops `generate` at a stop string or on cancellation."""

    def __init__(self, stream: TextStream, cancelled: Event) -> None:
        self.stream = stream
        self.cancelled = cancelled
        self.has_received_prompt = False

    def put(self, ids: Tensor) -> None:
        if self.has_received_prompt:
            for token_id in ids.flatten().tolist():
                self.stream.add_token(token_id)
        self.has_received_prompt = True

    def end(self) -> None:
        pass

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        should_stop = self.stream.is_stopped or self.cancelled.is_set()
        return torch.full((len(input_ids),), should_stop, device=input_ids.device)


@contextmanager
def use_seed(seed: int | None) -> Iterator[None]:
    """Make sampling reproducible, and restore the caller's random state afterwards. Do nothing if `seed` is None."""
    with torch.random.fork_rng(enabled=seed is not None, devices=range(torch.cuda.device_count())):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def get_default_sampling(model: PreTrainedModel) -> dict[str, Any]:
    """Return the default sampling settings. docs/generation.md has the measurements behind them."""
    is_trained_from_scratch = bool(getattr(model.config, "trained_with", None))
    return DEFAULT_SAMPLING if is_trained_from_scratch else PRETRAINED_SAMPLING


def get_model_sampling(model: PreTrainedModel) -> dict[str, Any]:
    """Return the model's saved sampling settings or, if it has none, the defaults: greedy text is repetitive."""
    saved_settings = model.generation_config.to_dict()
    if not saved_settings["do_sample"]:
        return get_default_sampling(model)
    return {name: saved_settings[name] for name in NEUTRAL_SAMPLING_OPTIONS if saved_settings.get(name) is not None}


def build_generate_arguments(model: PreTrainedModel, options: SamplingOptions) -> dict[str, Any]:
    """Return the arguments of `model.generate` that implement `options`."""
    option_values = {name: getattr(options, name) for name in NEUTRAL_SAMPLING_OPTIONS}
    overrides = PRESETS[options.preset] | {name: value for name, value in option_values.items() if value is not None}
    # With a saved max_length, transformers would warn that max_new_tokens overrides it.
    arguments: dict[str, Any] = {"num_beams": options.beams, "max_length": None}
    if options.repetition_penalty is not None:
        arguments["repetition_penalty"] = float(options.repetition_penalty)
    has_zero_temperature = overrides.get("temperature", 1) < MIN_TEMPERATURE
    is_greedy_model = model.generation_config.do_sample is False and not overrides  # task models are saved like this
    if options.greedy or options.beams > 1 or has_zero_temperature or is_greedy_model:
        return arguments | {"do_sample": False}
    if "temperature" in overrides:
        overrides["temperature"] = float(overrides["temperature"])
    return arguments | get_model_sampling(model) | overrides


def ensure_start_token(model: PreTrainedModel, encoder: TextEncoder, prompt_ids: list[int]) -> list[int]:
    """Return `prompt_ids` or, if it is empty, the tokens that start a document."""
    bos_id = model.generation_config.bos_token_id
    return prompt_ids or (encoder.document_start_ids if bos_id is None else [bos_id])


def slide_window(window: list[int], context_length: int, remaining_count: int, pinned_count: int) -> list[int]:
    """Drop the oldest tokens after the first `pinned_count`, to make space for up to `remaining_count` new ones."""
    length = max(1, int(context_length * WINDOW_KEEP_FRACTION), context_length - remaining_count)
    if pinned_count >= length:
        log_once(f"The system message is too long for a context of {context_length:,} tokens, so its end is dropped.")
        pinned_count = length // 2
    return window[:pinned_count] + window[pinned_count - length :]


class Completion(NamedTuple):
    text: str
    ids: list[int]  # including the EOS token, if there is one
    is_truncated: bool  # by max_new_tokens


def get_max_new_tokens(options: SamplingOptions, free_context_length: int = 0) -> int:
    """Return the token limit. An answer ends with an EOS token, so by default it may use `free_context_length`."""
    return options.max_new_tokens or min(max(DEFAULT_TEXT_TOKENS, free_context_length), MAX_DEFAULT_ANSWER_TOKENS)


def build_eos_arguments(model: PreTrainedModel, encoder: TextEncoder) -> dict[str, Any]:
    eos_ids = sorted({encoder.tokenizer.eos_token_id, *get_eos_ids(model)})
    return {"eos_token_id": eos_ids, "pad_token_id": eos_ids[0]}


def generate_text(
    model: PreTrainedModel,
    encoder: TextEncoder,
    prompt_ids: list[int],
    options: SamplingOptions,
    on_text: Callable[[str], Any] | None = None,
    draft: PreTrainedModel | None = None,
    cancelled: Event | None = None,
) -> str:
    """Return the text that `model` generates after `prompt_ids`."""
    max_new_tokens = get_max_new_tokens(options)
    completion = generate_completion(
        model, encoder, prompt_ids, options, max_new_tokens, on_text, draft, cancelled=cancelled
    )
    return completion.text


def generate_completion(
    model: PreTrainedModel,
    encoder: TextEncoder,
    prompt_ids: list[int],
    options: SamplingOptions,
    max_new_tokens: int,
    on_text: Callable[[str], Any] | None = None,
    draft: PreTrainedModel | None = None,
    pinned_count: int = 0,
    schema: JsonSchema | None = None,
    is_reply: bool = False,
    cancelled: Event | None = None,
) -> Completion:
    """Generate up to `max_new_tokens` tokens after `prompt_ids`, sliding the window whenever the context is full.

    The first `pinned_count` tokens (a system message) stay in the window, and so does the tokenizer's start token.
    With `is_reply`, the text is decoded without the prompt, so it lacks SentencePiece's leading space.
    If another thread sets `cancelled`, the result is the text generated until then.
    """
    cancelled = cancelled or Event()
    is_empty_prompt = prompt_ids == encoder.prefix_ids
    prompt_ids = ensure_start_token(model, encoder, prompt_ids)
    arguments = build_generate_arguments(model, options) | build_eos_arguments(model, encoder)
    if schema:
        arguments["logits_processor"] = [SchemaProcessor(schema, row_count=1)]
    context_length = model.config.max_position_embeddings
    if prompt_ids[: len(encoder.prefix_ids)] == encoder.prefix_ids:
        pinned_count = max(pinned_count, len(encoder.prefix_ids))

    stream = TextStream(encoder, [] if is_reply else prompt_ids, to_string_list(options.stop), on_text)
    can_stream = options.beams == 1  # the best beam is known only at the end
    window = prompt_ids
    generated_ids: list[int] = []
    has_ended = False
    while (remaining_count := max_new_tokens - len(generated_ids)) and not has_ended:
        if len(window) >= context_length:
            window = slide_window(window, context_length, remaining_count, pinned_count)
        call_arguments = arguments | {"max_new_tokens": min(remaining_count, context_length - len(window))}
        if is_empty_prompt and not generated_ids:
            call_arguments["min_new_tokens"] = 1  # an immediate EOS token would produce no text at all
        if can_stream:
            streamer = _Streamer(stream, cancelled)
            call_arguments |= {"streamer": streamer, "stopping_criteria": [streamer]}
        input_ids = torch.tensor([window], device=model.device)
        attention_mask = torch.ones_like(input_ids)
        output = model.generate(input_ids, attention_mask=attention_mask, assistant_model=draft, **call_arguments)
        new_ids = output[0, len(window) :].tolist()
        if not can_stream:
            for token_id in new_ids:
                stream.add_token(token_id)
        has_ended = stream.is_stopped or cancelled.is_set() or not set(new_ids).isdisjoint(arguments["eos_token_id"])
        window = window + new_ids
        generated_ids += new_ids
    return Completion(stream.finish_text(), generated_ids, not has_ended)


def stream_text(write_text: Callable[[Callable[[str], None], Event], str]) -> Generator[str]:
    """Run `write_text(on_text, cancelled)` in a thread, and yield the growing text. Closing this sets `cancelled`."""
    chunks: list[str] = []
    cancelled = Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(write_text, chunks.append, cancelled)
        try:
            while wait([future], POLL_SECONDS).not_done:
                yield "".join(chunks)
        finally:
            cancelled.set()
    yield future.result()
