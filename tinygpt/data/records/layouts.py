"""Well-known nested layouts, which are read without options: SQuAD, and the exports of chat applications."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tinygpt.data.conversations.messages import contains_messages
from tinygpt.data.readers.text import Message
from tinygpt.data.records.cells import Row
from tinygpt.data.records.nested import has_path, select_paths
from tinygpt.data.warnings import WarningKind, WarningLog


class RecordLayout(NamedTuple):
    name: str
    signature: tuple[str, ...]  # the paths that identify it
    convert: Callable[[Row, WarningLog], list[Row]]


def _select_columns(record: Row, warnings: WarningLog, **paths: str) -> list[Row]:
    return select_paths(record, paths)


def _build_transcript(
    record: Row,
    warnings: WarningLog,
    speaker: str,
    text: str,
    time_paths: tuple[str, ...],
    is_newest_first: bool = False,
) -> list[Row]:
    """Return one row with a `speaker: text` line per message, sorted by the first `time_paths` entry they all have."""
    paths = {"speaker": speaker, "text": text} | {path: path for path in time_paths}
    messages = select_paths(record, {name: f"messages.{path}" for name, path in paths.items()})
    if is_newest_first:
        messages.reverse()  # keeps messages with equal timestamps in order
    if time_path := next((path for path in time_paths if all(message[path] for message in messages)), None):
        messages.sort(key=lambda message: str(message[time_path]).zfill(32))  # an integer, or ISO 8601
    lines = []
    for message in messages:
        if content := _join_entities(message["text"]).strip():
            lines.append(f"{message['speaker'] or 'Unknown'}: {content}")
        else:
            warnings.add(WarningKind.EMPTY_MESSAGE)
    return [{"text": "\n".join(lines)}]


def _join_entities(text: Any) -> str:
    """Telegram stores formatted text as a list of strings and {"type": ..., "text": ...} objects."""
    if isinstance(text, list):
        return "".join(map(_join_entities, text))
    return str((text.get("text") if isinstance(text, dict) else text) or "")


_build_telegram_transcript = partial(
    _build_transcript, speaker="from", text="text", time_paths=("date_unixtime", "date")
)


def _build_telegram_transcripts(record: Row, warnings: WarningLog) -> list[Row]:
    """An account export has one transcript per chat."""
    chats = [
        {"messages": row["chat"]}
        for key in ("chats", "left_chats")
        for row in select_paths({key: record.get(key)}, {"chat": f"{key}.list.messages"})
        if row["chat"]
    ]
    return [row for chat in chats for row in _build_telegram_transcript(chat, warnings)]


def _follow_current_node(record: Row, warnings: WarningLog) -> list[Row]:
    """ChatGPT stores a tree of messages. The conversation is the path from its root to `current_node`."""
    unvisited = dict(record["mapping"])
    node_id = record["current_node"]
    nodes = []
    while node_id is not None:
        if not isinstance(node_id, str) or not isinstance(unvisited.get(node_id), dict):
            raise ValueError(f"the node {node_id!r} is missing from `mapping`, or is its own ancestor.")
        nodes.append(unvisited.pop(node_id))
        node_id = nodes[-1].get("parent")
    if unvisited:
        warnings.add(WarningKind.ABANDONED_BRANCH, len(unvisited))

    messages: list[Message] = []
    for node in reversed(nodes):
        if not (message := _read_visible_message(node, warnings)):
            continue
        if messages and messages[-1]["role"] == message["role"]:  # a skipped tool call separated them
            messages[-1]["content"] += f"\n\n{message['content']}"
        else:
            messages.append(message)
    return [{"title": record.get("title"), "messages": messages}]


_CHATGPT_FIELDS = {
    "role": "message.author.role",
    "recipient": "message.recipient",
    "is_hidden": "message.metadata.is_visually_hidden_from_conversation",
    "content_type": "message.content.content_type",
    "parts": "message.content.parts",
}


def _read_visible_message(node: Row, warnings: WarningLog) -> Message | None:
    fields = select_paths(node, _CHATGPT_FIELDS)[0]
    if fields["role"] is None:
        return None
    if fields["is_hidden"] or fields["role"] == "tool" or fields["recipient"] not in (None, "all"):
        warnings.add(WarningKind.HIDDEN_MESSAGE)
        return None
    if not isinstance(fields["parts"], list):
        warnings.add(WarningKind.NON_TEXT_MESSAGE, name=str(fields["content_type"]))
        return None
    parts = [part.get("text") if isinstance(part, dict) else part for part in fields["parts"]]  # voice has `text`
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        warnings.add(WarningKind.NON_TEXT_PART, len(parts) - len(texts))
    content = "\n".join(texts).strip()
    return {"role": fields["role"], "content": content} if content else None


_MESSENGER = RecordLayout(
    "a Messenger export",
    ("messages.0.sender_name", "messages.0.timestamp_ms"),
    partial(
        _build_transcript, speaker="sender_name", text="content", time_paths=("timestamp_ms",), is_newest_first=True
    ),
)
RECORD_LAYOUTS = (
    RecordLayout("SQuAD", ("answers.text", "question", "context"), partial(_select_columns, answer="answers.text.0")),
    RecordLayout(
        "SQuAD",
        ("paragraphs.0.qas", "paragraphs.0.context"),
        partial(
            _select_columns,
            question="paragraphs.qas.question",
            context="paragraphs.context",
            answer="paragraphs.qas.answers.0.text",
        ),
    ),
    RecordLayout("a ChatGPT export", ("current_node", "mapping.*"), _follow_current_node),
    RecordLayout("a Telegram export", ("messages.0.date", "messages.0.type", "type"), _build_telegram_transcript),
    RecordLayout("a Telegram export", ("chats.list.0.messages",), _build_telegram_transcripts),
    _MESSENGER,
    RecordLayout(
        "a Messenger export",  # of end-to-end encrypted chats
        ("messages.0.senderName", "messages.0.timestamp"),
        partial(_build_transcript, speaker="senderName", text="text", time_paths=("timestamp",)),
    ),
)
_SIGNATURE_KEYS = frozenset(layout.signature[0].partition(".")[0] for layout in RECORD_LAYOUTS)


def find_record_layout(record: Row) -> RecordLayout | None:
    if _SIGNATURE_KEYS.isdisjoint(record) or "answer" in record or contains_messages(record.get("messages")):
        return None
    return next((layout for layout in RECORD_LAYOUTS if all(has_path(record, path) for path in layout.signature)), None)


def repair_encoding(record: Row, layout: RecordLayout | None) -> Row:
    """Messenger escapes each UTF-8 byte as a separate character: "é" is written as "\\u00c3\\u00a9"."""
    return _decode_escaped_bytes(record) if layout is _MESSENGER else record


def _decode_escaped_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decode_escaped_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_decode_escaped_bytes, value))
    if isinstance(value, str):
        with suppress(UnicodeError):  # the text was already decoded
            return value.encode("latin-1").decode()
    return value
