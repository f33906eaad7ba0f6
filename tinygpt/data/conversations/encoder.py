"""Encodes conversations with the tokenizer's chat template, and computes their loss masks.

A template is an arbitrary Jinja program, so the position of an answer in its output is unknown. The encoder inserts
tags into the messages, renders them, records each tag's offset and removes the tags. A tag that is absent from the
output identifies a part that the template dropped.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

from tinygpt.data.conversations.messages import Tool
from tinygpt.data.conversations.template import PROBE_CONVERSATION, ChatTemplate, find_common_prefix
from tinygpt.data.readers.text import Message
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError

_TAG_NONCE = uuid.uuid4().hex  # random, so that no message contains a tag
_TAG_PATTERN = re.compile(rf"{_TAG_NONCE}([a-z]+)(\d+)_")
_THINK_DELIMITER = re.compile(r"</?think>\s*")  # some templates split an answer here and keep only some parts
_INLINE_REASONING = re.compile(r"<think>\s*+(?!</think>)")
_TOOL_PART_NAMES = {"tool": "tools", "call": "tool calls", "result": "tool results"}

Token = tuple[int, tuple[int, int]]  # an id, and its span in the text
TagKey = tuple[str, int]  # a kind, and the index of a turn or a tool
TagOffsets = dict[TagKey, int]


class EncodedConversation(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]  # true for the assistant's content and its terminator


class RenderedConversation(NamedTuple):
    text: str
    supervised_spans: list[tuple[int, int]]  # each supervised answer, including its terminator
    supervised_byte_count: int  # excluding the terminators
    literal_token_offsets: set[int]  # of the special tokens that are part of a message's content
    dropped_parts: set[str]  # what the template omitted: "reasoning" or "text"


class ChatEncoder:
    """Produces the same ids as `apply_chat_template`, with two exceptions.

    A special token inside a message is encoded as literal text. If the template does not terminate the final answer,
    a terminator is appended, so that the model learns to stop.
    """

    def __init__(self, text_encoder: TextEncoder) -> None:
        self.text = text_encoder
        self.special_tokens = text_encoder.special_tokens
        self.template = ChatTemplate(text_encoder)

    def encode_batch(
        self, conversations: list[list[Message]], add_generation_prompt: bool = False
    ) -> list[EncodedConversation]:
        return self.tokenize([self.render(messages, None, add_generation_prompt) for messages in conversations])

    def find_end_of_turn_ids(self) -> list[int]:
        """Return the id of an answer's last special token, or an empty list if the template renders no answers."""
        [(ids, loss_mask)] = self.encode_batch([PROBE_CONVERSATION])
        return [token_id for token_id in compress(ids, loss_mask) if token_id in self.special_tokens][-1:]

    def tokenize(self, conversations: list[RenderedConversation]) -> list[EncodedConversation]:
        if not conversations:
            return []
        texts = [conversation.text for conversation in conversations]
        encoded = self.text.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(
            map(self._add_loss_mask, conversations, encoded["input_ids"], encoded["offset_mapping"], strict=True)
        )

    def _add_loss_mask(
        self, rendered: RenderedConversation, ids: list[int], spans: list[tuple[int, int]]
    ) -> EncodedConversation:
        character_mask = bytearray(len(rendered.text))
        for start, end in rendered.supervised_spans:
            character_mask[start:end] = b"\1" * (end - start)
        tokens = list(zip(ids, spans, strict=True))
        if rendered.literal_token_offsets:
            tokens = list(self._reencode_literal_tokens(rendered, tokens))
        return EncodedConversation(
            [token_id for token_id, _ in tokens],
            [any(character_mask[start : max(end, start + 1)]) for _, (start, end) in tokens],
        )

    def _reencode_literal_tokens(self, rendered: RenderedConversation, tokens: list[Token]) -> Iterator[Token]:
        """Re-encode as text from each literal special token up to the template's next special token.

        The whole range is re-encoded because SentencePiece inserts a space after every special token.
        """
        literal_start = None
        for token_id, (start, end) in tokens:
            is_special = token_id in self.special_tokens
            if is_special and not rendered.literal_token_offsets.isdisjoint(range(start, end)):
                if literal_start is None:
                    literal_start = start
            elif literal_start is None:
                yield token_id, (start, end)
            elif is_special:
                yield from self._encode_span(rendered.text, literal_start, start)
                literal_start = None
                yield token_id, (start, end)
        if literal_start is not None:
            yield from self._encode_span(rendered.text, literal_start, len(rendered.text))

    def _encode_span(self, text: str, start: int, end: int) -> Iterator[Token]:
        """Encode `text[start:end]`. A prepended newline absorbs SentencePiece's leading space, and is discarded."""
        encoding = self.text.backend.encode("\n" + text[start:end], add_special_tokens=False)
        for token_id, (token_start, token_end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_end > 1:
                yield token_id, (start + max(token_start - 1, 0), start + token_end - 1)

    def render(
        self, messages: list[Message], tools: list[Tool] | None = None, add_generation_prompt: bool = False
    ) -> RenderedConversation:
        expected_tags: list[TagKey] = []
        tagged_messages = [self._tag_message(message, turn, expected_tags) for turn, message in enumerate(messages)]
        tagged_tools = [
            self._tag_function(tool, "tool", index, expected_tags) for index, tool in enumerate(tools or ())
        ]
        enable_thinking = any("reasoning_content" in message for message in messages)
        render_tagged = partial(self.template.render, tools=tagged_tools, enable_thinking=enable_thinking)
        tagged_text = render_tagged(tagged_messages, add_generation_prompt=add_generation_prompt)
        text, offsets, literal_offsets = _remove_tags(tagged_text)
        missing_kinds = {kind for kind, turn in expected_tags if (kind, turn) not in offsets}
        _check_tool_support(missing_kinds)

        supervised_spans = []
        supervised_byte_count = 0
        for turn, message in enumerate(messages):
            turn_offsets = _get_turn_offsets(turn, offsets)
            if message["role"] != "assistant" or message.get("weight") == 0 or not turn_offsets:
                continue
            end = max(turn_offsets)
            if "tool_calls" in message or "reasoning_content" in message:
                # The model must also generate the template's markup around these, so the whole turn is supervised.
                start = self.template.find_turn_start(text, min(turn_offsets), enable_thinking)
                answer_prefix = ""
                if "tool_calls" in message:
                    render_through_turn = partial(render_tagged, tagged_messages[: turn + 1])
                    end = self._find_tool_calls_end(text, turn, offsets, literal_offsets, render_through_turn)
                if start is None or _contains_other_turn(start, end, turn, offsets):
                    raise TinyGPTError(
                        "Cannot locate an answer with tool calls or reasoning in the model's chat template output."
                    )
            elif ("end", turn) not in offsets:
                continue
            else:
                start = offsets.get(("start", turn))
                answer_prefix = self.template.answer_prefixes[enable_thinking]
                if start is None:
                    raise TinyGPTError("The model's chat template rewrites an answer, so its start cannot be located.")
            supervised_byte_count += len(text[start:end].encode())
            if text.endswith(answer_prefix, 0, start):
                start -= len(answer_prefix)
            turn_end = self.template.find_turn_end(text, end)
            if turn_end == end and turn == len(messages) - 1 and not add_generation_prompt:
                text = text[:end] + self.template.fallback_terminator
                turn_end = len(text)
            supervised_spans.append((start, turn_end))
        dropped_parts = {"reasoning" if kind == "reasoning" else "text" for kind in missing_kinds}
        return RenderedConversation(text, supervised_spans, supervised_byte_count, literal_offsets, dropped_parts)

    def _tag_literal_tokens(self, value: Any) -> Any:
        """Return a copy of a JSON value with a tag before each special token in its strings, recursively."""
        if isinstance(value, str):
            return self.template.special_token_pattern.sub(rf"{_format_tag('literal')}\g<0>", value)
        if isinstance(value, dict):
            return {self._tag_literal_tokens(key): self._tag_literal_tokens(item) for key, item in value.items()}
        return list(map(self._tag_literal_tokens, value)) if isinstance(value, list) else value

    def _tag_function(self, tool: Tool, kind: str, index: int, expected_tags: list[TagKey]) -> Tool:
        """Return a copy of a tool definition or a tool call with a tag before its function name."""
        tool = self._tag_literal_tokens(tool)
        if "name" in tool.get("function", ()):
            tool["function"]["name"] = f"{_format_tag(kind, index)}{tool['function']['name']}"
            expected_tags.append((kind, index))
        return tool

    def _tag_message(self, message: Message, turn: int, expected_tags: list[TagKey]) -> Message:
        def create_tag(kind: str) -> str:
            expected_tags.append((kind, turn))
            return _format_tag(kind, turn)

        message = {
            key: value if key == "tool_calls" else self._tag_literal_tokens(value) for key, value in message.items()
        }
        if message["role"] == "tool":
            message["content"] = re.sub(r"^\s*", rf"\g<0>{create_tag('result')}", message["content"])
        if message["role"] != "assistant":
            return message
        content = message["content"].strip()
        if match := _INLINE_REASONING.match(content):
            content = match[0] + create_tag("reasoning") + content[match.end() :]
        if content or "tool_calls" not in message:
            start_tag = _format_tag("start", turn)
            content = start_tag + _THINK_DELIMITER.sub(rf"\g<0>{start_tag}", content) + create_tag("end")
        if reasoning := message.pop("reasoning_content", None):
            if self.template.supports_reasoning:  # templates differ in the key that they read
                message["reasoning_content"] = message["thinking"] = create_tag("reasoning") + reasoning
            else:
                content = f"<think>\n{create_tag('reasoning')}{reasoning}\n</think>\n\n{content}"
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [self._tag_function(call, "call", turn, expected_tags) for call in calls]
        return message | {"content": content}

    def _find_tool_calls_end(
        self,
        text: str,
        turn: int,
        offsets: TagOffsets,
        literal_offsets: set[int],
        render_through_turn: Callable[[], str],
    ) -> int:
        """Return the offset of the terminator of a turn that has tool calls."""
        pattern = self.template.special_token_pattern
        last_offset = max(_get_turn_offsets(turn, offsets))
        matches = (match for match in pattern.finditer(text, last_offset) if match.start() not in literal_offsets)
        end = next((match.start() for match in matches if match[0] in self._end_of_turn_tokens), None)
        if end is not None and not _contains_other_turn(last_offset, end, turn, offsets):
            return end
        # This template has a separate terminator for calls. The turn's text is what remains without the later turns.
        truncated_text, truncated_offsets, _ = _remove_tags(render_through_turn())
        truncated_last_offset = max(_get_turn_offsets(turn, truncated_offsets), default=len(truncated_text))
        suffix = find_common_prefix(text[last_offset:], truncated_text[truncated_last_offset:]).rstrip()
        terminator_starts = (match.start() for match in pattern.finditer(suffix) if match.end() == len(suffix))
        return last_offset + next(terminator_starts, len(suffix))

    @cached_property
    def _end_of_turn_tokens(self) -> list[str]:
        return [self.special_tokens[token_id] for token_id in self.find_end_of_turn_ids()]


def _format_tag(kind: str, index: int = 0) -> str:
    return f"{_TAG_NONCE}{kind}{index}_"


def _remove_tags(tagged_text: str) -> tuple[str, TagOffsets, set[int]]:
    """Return the text without tags, the first offset of each tag, and the offsets of the literal special tokens."""
    parts = _TAG_PATTERN.split(tagged_text)  # text, kind, index, text, ...
    offsets: TagOffsets = {}
    literal_offsets = set()
    offset = 0
    for preceding_text, kind, index in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        offset += len(preceding_text)
        if kind == "literal":
            literal_offsets.add(offset)
        else:
            offsets.setdefault((kind, int(index)), offset)
    return "".join(parts[::3]), offsets, literal_offsets


def _check_tool_support(missing_kinds: set[str]) -> None:
    if unsupported := [name for kind, name in _TOOL_PART_NAMES.items() if kind in missing_kinds]:
        raise TinyGPTError(
            f"The model's chat template does not render the data's {', '.join(unsupported)}. Use a model whose "
            "template supports tools, or a base model without a template, which gets TinyGPT's template."
        )


def _get_turn_offsets(turn: int, offsets: TagOffsets) -> list[int]:
    return [offsets[kind, turn] for kind in ("reasoning", "start", "end", "call") if (kind, turn) in offsets]


def _contains_other_turn(start: int, end: int, turn: int, offsets: TagOffsets) -> bool:
    return any(start < offset < end for (kind, index), offset in offsets.items() if index != turn and kind != "tool")
