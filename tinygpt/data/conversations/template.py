"""Infers the text that a chat template puts around an answer, by rendering short probe conversations."""

import re
import uuid
from contextlib import suppress
from functools import cached_property

from jinja2 import TemplateError

from tinygpt.data.conversations.messages import Tool
from tinygpt.data.readers.text import Message
from tinygpt.data.records.cells import get_common_prefix_length
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError, summarize_error

# Random placeholders, which no template contains.
_QUESTION, _ANSWER, _SECOND_QUESTION = (uuid.uuid4().hex for _ in range(3))
PROBE_CONVERSATION = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
_INCOMPLETE_TAG = re.compile(r"<[^<>]*$")


def find_common_prefix(*texts: str) -> str:
    """Return the longest common prefix that does not end inside a tag such as <think>."""
    return _INCOMPLETE_TAG.sub("", texts[0][: get_common_prefix_length(*texts)])


class ChatTemplate:
    def __init__(self, text_encoder: TextEncoder) -> None:
        self.tokenizer = text_encoder.tokenizer
        special_tokens = sorted(text_encoder.special_tokens.values(), key=len, reverse=True)
        self.special_token_pattern = re.compile("|".join(map(re.escape, special_tokens)))
        self._next_special_token = re.compile(rf"\s*(?:{self.special_token_pattern.pattern})")

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        add_generation_prompt: bool = False,
        enable_thinking: bool = False,
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=enable_thinking,
            )
        except (TemplateError, TypeError) as error:
            raise TinyGPTError(f"The model's chat template rejects a conversation: {summarize_error(error)}") from error

    @cached_property
    def supports_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "b", "reasoning_content": _ANSWER, "thinking": _ANSWER}
        return _ANSWER in self.render([PROBE_CONVERSATION[0], answer], enable_thinking=True)

    @cached_property
    def _generation_prompts(self) -> dict[bool, str]:
        """The text after the question when `add_generation_prompt` is set, keyed by `enable_thinking`."""
        prompts = {}
        for enable_thinking in (False, True):
            text = self.render(PROBE_CONVERSATION[:1], add_generation_prompt=True, enable_thinking=enable_thinking)
            prompts[enable_thinking] = text.rpartition(_QUESTION)[2]
        return prompts

    @cached_property
    def _assistant_header(self) -> str:
        """The text that starts every assistant turn, such as '<|im_start|>assistant' and a newline."""
        after_question = [text.rpartition(_QUESTION)[2] for text in self._rendered_probes]
        prefix = find_common_prefix(*self._generation_prompts.values(), *after_question)
        # A leading special token ends the user turn, unless nothing follows it.
        user_turn_end = self._next_special_token.match(prefix)
        header = prefix[user_turn_end.end() :].lstrip() if user_turn_end else ""
        return header or prefix

    def find_turn_start(self, text: str, position: int, enable_thinking: bool) -> int | None:
        """Return the offset at which generation starts in the assistant turn that contains `position`."""
        header = self._assistant_header
        header_start = text.rfind(header, 0, position)
        if not header or header_start < 0:
            return None
        # The generation prompt can continue after the header, for example with <think>.
        prompt = header + self._generation_prompts[enable_thinking].partition(header)[2]
        return header_start + len(prompt if text.startswith(prompt, header_start, position) else header)

    @cached_property
    def answer_prefixes(self) -> dict[bool, str]:
        """The text between the generation prompt and a plain answer, keyed by `enable_thinking`. It is supervised."""
        return {enable_thinking: self._find_answer_prefix(enable_thinking) for enable_thinking in (False, True)}

    def _find_answer_prefix(self, enable_thinking: bool) -> str:
        prompt = self._generation_prompts[enable_thinking]
        after_question = self.render(PROBE_CONVERSATION, enable_thinking=enable_thinking).rpartition(_QUESTION)[2]
        before_answer, answer, _ = after_question.partition(_ANSWER)
        prefix = before_answer[len(prompt) :] if answer and before_answer.startswith(prompt) else ""
        is_role_name = self._ignores_generation_prompt and prefix.strip()
        return "" if is_role_name else prefix

    def find_turn_end(self, text: str, answer_end: int) -> int:
        """Return the offset after the special tokens that terminate an answer, or `answer_end` if there are none."""
        if self._answer_suffix and text.startswith(self._answer_suffix, answer_end):
            return answer_end + len(self._answer_suffix)
        match = self._next_special_token.match(text, answer_end)
        return match.end() if match else answer_end

    @cached_property
    def fallback_terminator(self) -> str:
        """The terminator for a final answer that has none: the next turn's special token, or else EOS."""
        match = self._next_special_token.match(self._rendered_multi_turn_probe.partition(_ANSWER)[2])
        return match[0] if match else self.tokenizer.eos_token

    @cached_property
    def _answer_suffix(self) -> str:
        """The text that follows both final and earlier answers. It can contain several special tokens."""
        suffix = find_common_prefix(*(text.partition(_ANSWER)[2] for text in self._rendered_probes))
        token_ends = [match.end() for match in self.special_token_pattern.finditer(suffix)] or [0]
        # A template that ignores `add_generation_prompt` can start the next turn after the first token.
        return suffix[: token_ends[0] if self._ignores_generation_prompt else token_ends[-1]]

    @cached_property
    def _ignores_generation_prompt(self) -> bool:
        return self.render(PROBE_CONVERSATION[:1]) == self.render(PROBE_CONVERSATION[:1], add_generation_prompt=True)

    @cached_property
    def _rendered_probes(self) -> tuple[str, str]:
        """The probe with its answer as the final turn and as an earlier turn, whose formats can differ."""
        return self.render(PROBE_CONVERSATION), self._rendered_multi_turn_probe

    @cached_property
    def _rendered_multi_turn_probe(self) -> str:
        with suppress(TinyGPTError):
            text = self.render([*PROBE_CONVERSATION, {"role": "user", "content": _SECOND_QUESTION}])
            if _ANSWER in text:
                return text
        return self.render(PROBE_CONVERSATION)  # the template supports only a single exchange
