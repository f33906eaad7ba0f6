"""Conversion of table rows to plain-text documents or conversations. Each unused cell causes a warning."""

from collections.abc import Iterator
from functools import lru_cache, partial

from tinygpt.data.conversations.messages import (
    Tool,
    contains_messages,
    parse_feedback,
    read_history,
    read_messages,
    read_tools,
)
from tinygpt.data.readers.tables import Table
from tinygpt.data.readers.text import Document, Message
from tinygpt.data.records.cells import (
    EMPTY_CELLS,
    Row,
    decode_json_cell,
    format_cell,
    format_prose,
    get_common_prefix_length,
    is_string_list,
)
from tinygpt.data.records.columns import (
    CHOSEN_COLUMNS,
    FEEDBACK_COLUMNS,
    GENERATED_MARKER,
    ID_COLUMNS,
    MESSAGE_COLUMNS,
    REJECTED_COLUMNS,
    Columns,
    RowLayout,
)
from tinygpt.data.records.profile import TEXT_COLUMNS
from tinygpt.data.records.unused import UnusedTextCounter
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError

LAYOUT_CACHE_SIZE = 256  # distinct key sets; most tables have one


def read_table_documents(table: Table, warnings: WarningLog) -> Iterator[Document]:
    if not table.profile.row_count:
        return
    columns = table.columns
    profile = table.profile
    read_row = partial(_read_text_row, columns.texts) if columns.texts else ConversationReader(columns).read_row
    data_column_count = sum(name.lower() not in ID_COLUMNS for name in profile.columns)
    may_be_pairs = columns.texts and data_column_count == 2  # such as review and stars
    unused_column_kind = WarningKind.UNUSED_ANSWER_CANDIDATE if may_be_pairs else WarningKind.UNUSED_COLUMN
    usage = UnusedTextCounter()
    checks_usage = columns.is_inferred and not profile.has_record_layout
    if table.options.answer_column == "answer" and "expected" in profile.columns:
        warnings.add(WarningKind.GENERATED_ANSWER)
    for row_number, row in enumerate(table.read_rows(warnings), start=1):
        cells = {name: cell for name, cell in row.items() if cell not in EMPTY_CELLS}  # readers pop the cells they use
        if not cells:
            warnings.add(WarningKind.EMPTY_ROW)
            continue
        try:
            document = read_row(row, cells, warnings)
        except ValueError as error:
            message = f"{table.source}, row {row_number}: {error}"
            if columns.is_inferred:
                message += " To read other columns, name them with --column, or --prompt-column and --answer-column."
            raise TinyGPTError(message) from error
        if not (columns.texts and table.options.column):  # --column excludes the other columns explicitly
            for name in cells:
                if name.lower().rpartition(".")[2] not in (*ID_COLUMNS, GENERATED_MARKER):
                    warnings.add(unused_column_kind, name=name)
            if columns.texts and columns.texts != TEXT_COLUMNS:  # the name reveals a data row misread as a header
                warnings.add(WarningKind.INFERRED_TEXT_COLUMN, name=columns.texts[0])
        if checks_usage:
            unused_cells = cells if document else row
            usage.add_row(document, unused_cells and _omit_negative_examples(unused_cells, columns))
        if document:
            yield document
    usage.check_usage(table.source)


def _omit_negative_examples(cells: Row, columns: Columns) -> Row:
    """Omit the cells that are intentionally unused: rejected answers, negative feedback and a model's output."""
    if any(name.lower() in columns.feedback and parse_feedback(cell) is False for name, cell in cells.items()):
        return {}
    return {
        name: cell for name, cell in cells.items() if name.lower() not in (*REJECTED_COLUMNS, columns.generated_answer)
    }


def _read_text_row(names: tuple[str, ...], row: Row, cells: Row, warnings: WarningLog) -> Document | None:
    keys = [key for key in row if key in names] or [key for key in row if key.lower() in map(str.lower, names)]
    if not keys:
        raise ValueError(f"it lacks the column {names[0]!r}.")
    cell = next((cells.pop(key) for key in keys if key in cells), None)
    if isinstance(cell, list | dict) and not is_string_list(cell):
        raise ValueError(f"expected text, but found a value of type {type(cell).__name__}.")
    text = format_prose(cell)
    if not text.strip():
        warnings.add(WarningKind.ROW_WITHOUT_TEXT)
        return None
    return Document(text)


class ConversationReader:
    def __init__(self, columns: Columns) -> None:
        self.feedback = columns.feedback
        self.resolve_layout = lru_cache(maxsize=LAYOUT_CACHE_SIZE)(columns.resolve_layout)

    def read_row(self, row: Row, cells: Row, warnings: WarningLog) -> Document | None:
        """Return the conversation, or None if the row is skipped. Each used cell is removed from `cells`."""
        layout = self.resolve_layout(tuple(cells))
        if not (layout.messages or layout.prompt or layout.rejected):
            full_layout = self.resolve_layout(tuple(row))
            if not (full_layout.messages or full_layout.prompt):
                raise ValueError(f"it has neither messages nor a prompt. Its keys are: {', '.join(row)}.")
        tools = read_tools(cells.pop(layout.tools)) if layout.tools else []
        messages = read_prompt_messages(layout, cells, tools, warnings)
        messages = _append_answer(messages, layout, cells, warnings)
        if layout.history:
            history_index = 1 if messages and messages[0]["role"] == "system" else 0
            messages[history_index:history_index] = read_history(cells.pop(layout.history), warnings)
        if layout.system:
            system = {"role": "system", "content": format_prose(cells[layout.system])}
            if not messages or messages[0]["role"] != "system":
                messages.insert(0, system)
            if messages[0] == system:
                del cells[layout.system]
        for name in (*layout.feedback, layout.answer):  # a label that is not the answer is feedback
            if name not in cells or name.lower() not in self.feedback:
                continue
            is_positive = parse_feedback(cells[name])
            if is_positive is None:
                continue
            del cells[name]
            if not is_positive:
                warnings.add(WarningKind.NEGATIVE_EXAMPLE, detail=name.lower())
                return None
        return _build_conversation(messages, tools, warnings)


def read_prompt_messages(layout: RowLayout, cells: Row, tools: list[Tool], warnings: WarningLog) -> list[Message]:
    name = layout.messages or layout.prompt
    cell = cells.pop(name) if name else None
    if isinstance(cell, dict) and "messages" in cell:  # OpenAI's preference files nest the request
        tools += read_tools(cell.get("tools"))
        cells |= {f"{name}.{key}": value for key, value in cell.items() if key not in ("messages", "tools")}
        return read_messages(cell["messages"], warnings)
    if name and (layout.messages or name.lower() in MESSAGE_COLUMNS):
        return read_messages(decode_json_cell(cell, f"the conversation in {name!r}"), warnings)
    if not isinstance(cell, str) and contains_messages(cell):
        return read_messages(cell, warnings)
    if isinstance(cell, list):  # lines, or content parts
        cell = read_messages({"role": "user", "content": cell}, warnings)[0]["content"]
    request = format_cell(cell).strip()
    if layout.contexts:
        request = "\n\n".join(
            filter(None, (request, *(format_prose(cells.pop(key)).strip() for key in layout.contexts)))
        )
    return [{"role": "user", "content": request}] if request else []


def _append_answer(prompt: list[Message], layout: RowLayout, cells: Row, warnings: WarningLog) -> list[Message]:
    if not layout.answer:
        return prompt
    if layout.answer.lower() in FEEDBACK_COLUMNS and layout.messages and any(map(_is_training_target, prompt)):
        return prompt
    if layout.messages and prompt and prompt[-1]["role"] == "assistant":
        if layout.answer.lower() not in CHOSEN_COLUMNS:
            return prompt  # the conversation has its own answer
        prompt = prompt[:-1]
    cell = cells.pop(layout.answer)
    if not prompt and layout.rejected and isinstance(cell, str):
        prompt, cell = _split_implicit_prompt(cell, format_cell(cells[layout.rejected]))

    if isinstance(cell, str):
        answer = [{"role": "assistant", "content": format_cell(cell)}]
    else:
        answer = read_messages(cell if contains_messages(cell) else {"role": "assistant", "content": cell}, warnings)
    if layout.reasoning and answer[-1]["role"] == "assistant" and "reasoning_content" not in answer[-1]:
        answer[-1]["reasoning_content"] = format_prose(cells.pop(layout.reasoning)).strip()
    if answer[0]["role"] in ("system", "user"):  # preference files often repeat the prompt inside the answer
        answer_turns = [(turn["role"], turn["content"].strip()) for turn in answer]
        prompt = [turn for turn in prompt if (turn["role"], turn["content"].strip()) not in answer_turns]
    elif not prompt:
        warnings.add(WarningKind.ROW_WITHOUT_PROMPT)
    return prompt + answer


def _split_implicit_prompt(chosen: str, rejected: str) -> tuple[list[Message], str]:
    """Return (prompt, answer). TRL's implicit prompt is the common prefix of both texts, in whole words."""
    common_prefix = chosen[: get_common_prefix_length(chosen, rejected)]
    end = max(common_prefix.rfind(" "), common_prefix.rfind("\n"), 0)
    request = format_cell(chosen[:end]).strip()
    return [{"role": "user", "content": request}] if request else [], chosen[end:].lstrip()


def _build_conversation(messages: list[Message], tools: list[Tool], warnings: WarningLog) -> Document | None:
    end = len(messages)
    while end and not _is_training_target(messages[end - 1]):
        end -= 1
    if not end:
        warnings.add(WarningKind.ROW_WITHOUT_ANSWER)
        return None
    if end < len(messages):
        warnings.add(WarningKind.TRAILING_TURN, len(messages) - end)
        del messages[end:]
    texts = [format_cell(tool) for tool in tools]
    for message in messages:
        if "reasoning_content" in message:
            texts.append(message["reasoning_content"])
        texts.append(message["content"])
        if "tool_calls" in message:
            texts += (format_cell(call["function"]) for call in message["tool_calls"])
    return Document("\n".join(texts), messages=messages, tools=tools or None)


def _is_training_target(message: Message) -> bool:
    has_content = message["content"].strip() or "tool_calls" in message or message.get("reasoning_content")
    return message["role"] == "assistant" and "weight" not in message and bool(has_content)
