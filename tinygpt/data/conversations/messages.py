"""Normalization of messages, tool calls and tool definitions to the format that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from tinygpt.data.readers.text import Message
from tinygpt.data.records.cells import EMPTY_CELLS, decode_json_cell, format_cell, format_prose, parse_json
from tinygpt.data.warnings import WarningKind, WarningLog

Tool = dict[str, Any]
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FEEDBACK_VALUES = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "chosen", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "undesirable", "rejected", "incorrect"), False),
}


def parse_feedback(cell: Any) -> bool | None:
    """Return the boolean that a feedback label or a loss flag denotes, or None if it denotes neither."""
    return _FEEDBACK_VALUES.get(str(cell).strip().lower())


def contains_messages(cell: Any) -> bool:
    """Return whether `cell` is a message or a list of messages."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(first, dict):
        return False
    has_content = not first.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))
    return has_content and str(first.get("role") or first.get("from")).strip().lower() in ROLES


def read_messages(cell: Any, warnings: WarningLog) -> list[Message]:
    turns = [cell] if isinstance(cell, dict) else cell
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError('a conversation must be a list of {"role": ..., "content": ...}. For text, use --column.')
    return [_normalize_message(turn, warnings) for turn in turns]


def read_history(cell: Any, warnings: WarningLog) -> list[Message]:
    """Return the earlier turns, given as messages or as LLaMA-Factory's [question, answer] pairs."""
    history = decode_json_cell(cell, "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": roles[index], "content": pair[index]} for pair in history for index in (0, 1)]
    return read_messages(history, warnings)


def read_tools(cell: Any) -> list[Tool]:
    tools = [decode_json_cell(tool, "a tool") for tool in _ensure_list(decode_json_cell(cell, "tools"))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('tools must be a list of {"name": ..., "parameters": ...}.')
    return [
        {"type": "function", "function": tool.get("function") or {key: tool[key] for key in tool if key != "type"}}
        if "function" in tool or "name" in tool
        else tool
        for tool in tools
    ]


def _normalize_message(turn: dict[str, Any], warnings: WarningLog) -> Message:
    fields = {key: value for key, value in turn.items() if value not in EMPTY_CELLS}  # used keys are popped
    source_role = str(_pop_first(fields, "role", "from")).strip().lower()
    if source_role not in ROLES:
        raise ValueError(f"a role must be system, user, assistant or tool, not {source_role!r}.")
    message: Message = {"role": ROLES[source_role], "content": ""}
    content = _pop_first(fields, "content", "value", "text", "refusal")
    if source_role in ("function_call", "tool_call"):
        reasoning_text, _, calls = (
            content.rpartition("</think>") if _starts_with_think_tag(content) else ("", "", content)
        )
        fields.setdefault("tool_calls", calls)
        if reasoning_text:
            fields["reasoning_content"] = reasoning_text.strip().removeprefix("<think>")
    elif _is_content_parts(content):
        message["content"] = _join_parts(content, fields, warnings)
    else:
        message["content"] = format_prose(content) if message["role"] in ("system", "user") else format_cell(content)
    if not fields:
        return message

    if message["role"] == "assistant":
        if reasoning := format_prose(_pop_first(fields, *REASONING_KEYS)).strip():
            message["reasoning_content"] = reasoning
        calls = _ensure_list(decode_json_cell(_pop_first(fields, "tool_calls", "function_call"), "a tool call"))
        if calls:
            message["tool_calls"] = list(map(_normalize_tool_call, calls))
        if not _is_included_in_loss(fields, warnings):
            message["weight"] = 0
    else:
        if message["role"] == "tool":
            message |= {key: format_cell(fields.pop(key)) for key in ("name", "tool_call_id") if key in fields}
        fields = {
            key: value for key, value in fields.items() if key not in WEIGHT_KEYS or parse_feedback(value) is not False
        }
    for key in fields:
        warnings.add(WarningKind.UNUSED_MESSAGE_KEY, name=str(key), detail=message["role"])
    return message


def _is_included_in_loss(fields: dict[str, Any], warnings: WarningLog) -> bool:
    flags = [parse_feedback(fields.pop(key)) for key in WEIGHT_KEYS if key in fields]
    if None in flags:
        warnings.add(WarningKind.NON_BINARY_WEIGHT)
    spans = _ensure_list(
        _pop_first(fields, "train_detail", "training_detail")
    )  # Axolotl's flags for parts of an answer
    if any(parse_feedback(span.get(key)) is False for span in spans if isinstance(span, dict) for key in WEIGHT_KEYS):
        warnings.add(WarningKind.PARTLY_MASKED_ANSWER)
        return False
    return False not in flags


def _is_content_parts(content: Any) -> bool:
    """Return whether `content` is a list of OpenAI content parts, and not an answer that is a list of objects."""
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return False
    kinds = (*_TEXT_PARTS, "thinking", "refusal", "image", "audio", "video", "file", "input_", "tool_")
    return any(str(part["type"]).startswith(kinds) for part in content)


def _join_parts(parts: list[dict[str, Any]], fields: dict[str, Any], warnings: WarningLog) -> str:
    """Concatenate the text parts. Move reasoning and loss flags to `fields`, as if they were the message's own."""
    texts = []
    for part in parts:
        kind = part["type"]
        text = _pop_first({key: value for key, value in part.items() if value is not None}, "text", "value", str(kind))
        if kind in (*_TEXT_PARTS, "refusal"):
            texts.append(format_cell(text or part.get("content")))
        elif kind in REASONING_KEYS:
            fields["reasoning_content"] = fields.get("reasoning_content", "") + format_cell(text)
        else:
            warnings.add(WarningKind.NON_TEXT_PART_TYPE, name=str(kind))
    if masked_parts := [part for part in parts if any(parse_feedback(part.get(key)) is False for key in WEIGHT_KEYS)]:
        fields["train_detail"] = masked_parts
    return "".join(texts)


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call must be {"name": ..., "arguments": ...}.')
    arguments = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    if isinstance(arguments, str):  # OpenAI keeps them as a string, and templates expect an object
        with suppress(json.JSONDecodeError):
            arguments = parse_json(arguments)
    result: dict[str, Any] = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        result["id"] = format_cell(call["id"])
    return result


def _starts_with_think_tag(content: Any) -> bool:
    return isinstance(content, str) and content.lstrip().startswith("<think>")


def _pop_first(cells: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if key in cells:
            return cells.pop(key)
    return None


def _ensure_list(cell: Any) -> list[Any]:
    if cell is None:
        return []
    return cell if isinstance(cell, list) else [cell]
