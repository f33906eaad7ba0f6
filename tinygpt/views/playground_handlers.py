"""The playground's event handlers. All user and model text must pass through `escape`."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import lru_cache, partial, wraps
from html import escape
from threading import Event
from typing import Any, NamedTuple

import gradio as gr
import torch
from transformers import PreTrainedModel

from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.readers.text import Message
from tinygpt.data.tokenization.task_tokenizer import ANSWER_START
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.evaluation.loss import restrict_logits
from tinygpt.generation.chat import Chat
from tinygpt.generation.text import ensure_start_token, generate_text, stream_text
from tinygpt.models.kind import supports_chat
from tinygpt.options import NEUTRAL_SAMPLING_OPTIONS, SamplingOptions
from tinygpt.views.attention_text import compute_quantized_attention, render_attention_text
from tinygpt.views.labels import check_text_length
from tinygpt.views.next_token import compute_distribution, render_chart
from tinygpt.views.task_answers import generate_greedy_answer, rank_answers, render_answers
from tinygpt.views.token_spans import decode_segments


class SliderRange(NamedTuple):
    minimum: float
    maximum: float
    step: float


TASK_MODE = "Task"
CHAT_MODE = "Chat"
COMPLETION_MODE = "Complete"
MEAN_OF_HEADS = "mean of all"
MAX_PROMPT_LENGTH = 100_000  # characters
SLIDER_RANGES = {
    "temperature": SliderRange(0, 2, 0.05),
    "top_k": SliderRange(0, 100, 1),
    "top_p": SliderRange(0.05, 1, 0.01),
    "min_p": SliderRange(0, 1, 0.01),
    "max_new_tokens": SliderRange(1, 1000, 1),
}


def clamp_slider_values(names: Iterable[str], values: Iterable[float | None]) -> dict[str, Any]:
    """Return valid values by name. While the user is typing, a value can be None or out of range."""
    settings = {}
    for name, value in zip(names, values, strict=True):
        minimum, maximum, step = SLIDER_RANGES[name]
        if value is None:
            value = NEUTRAL_SAMPLING_OPTIONS.get(name, minimum)
        value = min(max(value, minimum), maximum)
        settings[name] = int(value) if step == 1 else value
    return settings


def _render_note(text: str, css_class: str = "note") -> str:
    return f'<p class="{css_class}">{escape(text)}</p>' if text else ""


def _render_error(error: Exception) -> str:
    """Render any exception, since an arbitrary model architecture can raise any."""
    message = str(error) if isinstance(error, TinyGPTError) else f"Error: {summarize_error(error)}"
    return _render_note(message, "failure")


def _wrap_view(html: str, inputs: Iterable[Any]) -> str:
    """Attach `inputs` to the view. playground.js marks it as stale when the controls have other values."""
    return f'<div class="view" data-inputs="{escape(json.dumps(list(inputs)))}">{html}</div>'


def _decorate_view_handler(method: Callable[..., str]) -> Callable[..., str]:
    """Decorate a method so that its HTML, or its exception, is returned as a view."""

    @wraps(method)
    def render_view(self: Any, *inputs: Any) -> str:
        try:
            return _wrap_view(method(self, *inputs), inputs)
        except Exception as error:
            return _wrap_view(_render_error(error), inputs)

    return render_view


def _validate_prompt(prompt: str) -> str:
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise TinyGPTError(f"The prompt has {len(prompt):,} characters, but the maximum is {MAX_PROMPT_LENGTH:,}.")
    return prompt


def _build_user_message(prompt: str) -> Message:
    return {"role": "user", "content": _validate_prompt(prompt)}


def _wrap_scrollable(html: str) -> str:
    return f'<div class="scroll"><div>{html}</div></div>'


def _render_transcript(turns: list[Message]) -> str:
    html = "".join(f'<div class="text {turn["role"]}">{escape(turn["content"])}</div>' for turn in turns)
    return _wrap_scrollable(html)


def _get_supported_modes(model: PreTrainedModel, encoder: TextEncoder) -> list[str]:
    if not supports_chat(model, encoder.tokenizer):
        return [COMPLETION_MODE]
    if ANSWER_START in encoder.special_tokens.values():  # trained from scratch on one task
        return [TASK_MODE]
    if model.generation_config.do_sample is False:  # task models are saved with this setting
        return [TASK_MODE, CHAT_MODE, COMPLETION_MODE]
    return [CHAT_MODE, COMPLETION_MODE]


class Playground:
    """The handlers for one model. Each browser tab stores its conversation and passes it as JSON in `history`."""

    def __init__(self, model: PreTrainedModel, encoder: TextEncoder) -> None:
        self.model = model
        self.encoder = encoder
        self.context_length = model.config.max_position_embeddings
        self.chat_encoder = ChatEncoder(encoder)
        self.modes = _get_supported_modes(model, encoder)
        self.stopped_sessions: set[str] = set()
        # Cached, so that selecting another layer or head needs no forward pass.
        self._compute_attention = lru_cache(1)(partial(compute_quantized_attention, model))
        self._generate_answer = lru_cache(1)(lambda ids: generate_greedy_answer(model, encoder, list(ids)))

    def _create_chat(self, turns: list[Message], options: SamplingOptions | None = None) -> Chat:
        chat = Chat(self.model, self.encoder, options or SamplingOptions(), None)
        chat.turns = list(turns)
        return chat

    def _encode_prompt(self, mode: str, prompt: str, turns: list[Message]) -> list[int]:
        if mode == COMPLETION_MODE:
            return ensure_start_token(self.model, self.encoder, self.encoder.encode_prompt(_validate_prompt(prompt)))
        if mode == CHAT_MODE:
            return self._create_chat([*turns, _build_user_message(prompt)]).build_prompt()
        return self.chat_encoder.encode_batch([[_build_user_message(prompt)]], add_generation_prompt=True)[0].ids

    def _truncate_to_context(self, ids: list[int]) -> tuple[list[int], str]:
        """Return the last `context_length` ids, and an HTML note if any were dropped."""
        if len(ids) <= self.context_length:
            return ids, ""
        note = f"The input is truncated to the last {self.context_length:,} of its {len(ids):,} tokens."
        return ids[-self.context_length :], _render_note(note)

    @_decorate_view_handler
    def render_chart_view(self, mode: str, prompt: str, history: str, *slider_values: Any) -> str:
        turns = json.loads(history) if mode == CHAT_MODE else []
        if mode == COMPLETION_MODE:
            caption = ""
        elif prompt.strip():
            caption = "The first token of the answer."
        elif turns:
            caption = "The first token of the last answer."
            prompt = turns[-2]["content"]
            turns = turns[:-2]
        else:
            return _render_note("Type a prompt to see the distribution of its answer's first token.")
        ids, truncation_note = self._truncate_to_context(self._encode_prompt(mode, prompt, turns))
        input_ids = torch.tensor([ids], device=self.model.device)
        with torch.no_grad(), restrict_logits(self.model, input_ids.new_tensor([len(ids) - 1])):
            logits = self.model(input_ids=input_ids, use_cache=False).logits[0, -1].float().cpu()
        distribution = compute_distribution(logits, **clamp_slider_values(NEUTRAL_SAMPLING_OPTIONS, slider_values))
        return _render_note(caption) + truncation_note + render_chart(self.encoder, distribution)

    @_decorate_view_handler
    def render_attention_view(
        self, mode: str, prompt: str, history: str, layer: int, head: int | str, is_visible: bool
    ) -> str:
        if not is_visible:
            return ""
        check_text_length(prompt)
        turns = json.loads(history) if mode == CHAT_MODE else []
        if prompt.strip():
            ids = self._encode_prompt(mode, prompt, turns)
            if mode == TASK_MODE:
                answer = self._generate_answer(tuple(ids))
                ids += answer.ids if answer.is_truncated else answer.ids[:-1]  # EOS is never an input token
        elif turns:
            ids = self.chat_encoder.encode_batch([turns])[0].ids
        else:
            return _render_note("Type a prompt to see its attention weights.")
        ids, truncation_note = self._truncate_to_context(ids)
        segments = decode_segments(self.encoder.backend, ids)
        layer_weights = self._compute_attention(tuple(ids))
        head_index = None if head == MEAN_OF_HEADS else int(head)
        return truncation_note + render_attention_text(segments, layer_weights, layer, head_index)

    @_decorate_view_handler
    def render_answers_view(self, mode: str, prompt: str) -> str:
        if mode != TASK_MODE or not prompt.strip():
            return _render_note("Type a prompt to see its answer.")
        ids = self._encode_prompt(mode, prompt, [])
        answer = self._generate_answer(tuple(ids))
        return render_answers(rank_answers(self.model, self.encoder, ids, answer), answer.is_truncated)

    def stream_output(
        self, request: gr.Request, mode: str, history: str, prompt: str, *slider_values: Any
    ) -> Iterator[tuple]:
        """Yield updates for the (completion, transcript, history, prompt) components."""
        options = SamplingOptions(**clamp_slider_values(SLIDER_RANGES, slider_values))
        turns = json.loads(history)
        unchanged = gr.skip()

        def generate_continuation(on_text: Callable[[str], None], cancelled: Event) -> str:
            prompt_ids = self.encoder.encode_prompt(_validate_prompt(prompt))
            return generate_text(self.model, self.encoder, prompt_ids, options, on_text, cancelled=cancelled)

        def generate_reply(on_text: Callable[[str], None], cancelled: Event) -> str:
            return self._create_chat(turns, options).reply(_validate_prompt(prompt), on_text, cancelled)

        try:
            if mode == COMPLETION_MODE:
                for text, status in self._stream_with_status(request, generate_continuation):
                    html = _wrap_scrollable(f'<div class="text"><b>{escape(prompt)}</b>{escape(text)}</div>') + status
                    yield _wrap_view(html, [prompt, *slider_values]), unchanged, unchanged, unchanged
            elif prompt.strip():
                for update_index, (text, status) in enumerate(self._stream_with_status(request, generate_reply)):
                    new_turns = [*turns, _build_user_message(prompt), {"role": "assistant", "content": text}]
                    new_prompt = "" if update_index == 0 else unchanged
                    yield unchanged, _render_transcript(new_turns) + status, json.dumps(new_turns), new_prompt
        except Exception as error:
            if mode == COMPLETION_MODE:
                yield _wrap_view(_render_error(error), [prompt, *slider_values]), unchanged, unchanged, unchanged
            else:  # restore the history and the prompt
                yield unchanged, _render_transcript(turns) + _render_error(error), history, prompt

    def _stream_with_status(self, request: gr.Request, generate: Callable) -> Iterator[tuple[str, str]]:
        """Yield the text generated so far, and an HTML status line."""
        text = ""
        final_status = ""
        with closing(stream_text(generate)) as partial_texts:
            for text in partial_texts:
                if request.session_hash in self.stopped_sessions:
                    final_status = _render_note("Stopped.")
                    break
                yield text, _render_note("Generating…", "busy")
        yield text, final_status

    def reset_stop_request(self, request: gr.Request) -> None:
        self.stopped_sessions.discard(request.session_hash)

    def request_stop(self, request: gr.Request) -> None:
        self.stopped_sessions.add(request.session_hash)

    def clear_output(self, mode: str) -> tuple:
        """Return updates for the (completion, transcript, history) components that clear only those of `mode`."""
        return (gr.skip(), "", "[]") if mode == CHAT_MODE else ("", gr.skip(), gr.skip())
