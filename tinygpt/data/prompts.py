"""Prompts for generation, from any data that `train` reads. No row is skipped, and each keeps its cells."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tinygpt.data.conversations.messages import Tool, read_history, read_tools
from tinygpt.data.corpus import Corpus, open_file
from tinygpt.data.readers.archives import ExtractionTotals, extract_archive
from tinygpt.data.readers.dispatch import read_file, select_files
from tinygpt.data.readers.formats import TextFormat, get_file_format, is_archive
from tinygpt.data.readers.sources import walk_directory
from tinygpt.data.readers.tables import Table
from tinygpt.data.readers.text import Message, open_text
from tinygpt.data.records.cells import EMPTY_CELLS, Row, deduplicate_names, format_prose
from tinygpt.data.records.columns import Columns, RowLayout, find_column, format_column_names, has_generated_answers
from tinygpt.data.records.rows import LAYOUT_CACHE_SIZE, ConversationReader, read_prompt_messages
from tinygpt.data.warnings import UnreadableFileError, WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions


class Prompt(NamedTuple):
    row: Row
    messages: list[Message]
    tools: list[Tool] | None = None
    expected: Message | None = None

    @property
    def text(self) -> str:
        return self.messages[-1]["content"]


def build_text_prompt(text: str) -> Prompt:
    return Prompt({"prompt": text}, [{"role": "user", "content": text}])


def count_prompts(corpus: Corpus) -> int:
    """Return the number of prompts, and log the warnings. An invalid row raises here, before any generation."""
    warnings = WarningLog()
    prompt_count = sum(1 for _ in read_prompts(corpus, warnings))
    warnings.log_messages(corpus.name)
    return prompt_count


def read_prompts(corpus: Corpus, warnings: WarningLog | None = None) -> Iterator[Prompt]:
    warnings = warnings or WarningLog()
    for source in _iterate_sources(corpus):
        if isinstance(source, Table):
            yield from _read_table_prompts(source, warnings)
        else:
            yield from map(build_text_prompt, _read_text_prompts(source, corpus.options, warnings))


def read_examples(corpus: Corpus) -> Iterator[Prompt]:
    """Yield the rows that `train` would train on, each with its last answer as `expected`."""
    warnings = WarningLog()  # discarded: `corpus.stats` has logged the same warnings
    for table in _iterate_sources(corpus):
        if isinstance(table, Path) or not table.profile.row_count:
            continue
        reader = ConversationReader(table.columns)
        for row, cells in _read_rows_and_cells(table, warnings):
            document = reader.read_row(row, cells, warnings) if cells else None
            if document and document.messages:
                *messages, expected = document.messages
                yield Prompt(row, messages or build_text_prompt("").messages, document.tools, expected)


def _read_table_prompts(table: Table, warnings: WarningLog) -> Iterator[Prompt]:
    resolve_layout = lru_cache(maxsize=LAYOUT_CACHE_SIZE)(_choose_prompt_columns(table, warnings).resolve_layout)
    for row_number, (row, cells) in enumerate(_read_rows_and_cells(table, warnings), start=1):
        try:
            yield Prompt(row, *_build_prompt_messages(resolve_layout(tuple(cells)), cells, warnings))
        except ValueError as error:
            raise TinyGPTError(f"{table.source}, row {row_number}: {error}") from error


def _read_rows_and_cells(table: Table, warnings: WarningLog) -> Iterator[tuple[Row, Row]]:
    """Yield each row, and a copy of its non-empty cells."""
    is_model_output = has_generated_answers(table.profile, table.options)
    for row in table.read_rows(warnings):
        if is_model_output:
            row = _rename_generated_answer(row)
        yield row, {name: cell for name, cell in row.items() if cell not in EMPTY_CELLS}


def _rename_generated_answer(row: Row) -> Row:
    """Rename `answer`. Otherwise --out would write an earlier model's output as `expected`."""
    names = deduplicate_names("previous_answer" if name == "answer" else name for name in row)
    return dict(zip(names, row.values(), strict=True))


def _iterate_sources(corpus: Corpus) -> Iterator[Table | Path]:
    """Yield each table, and each file that is not a table, with archives replaced by their members."""
    totals = ExtractionTotals()
    for source in corpus.sources:
        if isinstance(source, Table):
            yield source
            continue
        for file in _expand_archives([source], corpus, totals, depth=1):
            yield open_file(file, corpus.options)


def _expand_archives(files: Iterable[Path], corpus: Corpus, totals: ExtractionTotals, depth: int) -> Iterator[Path]:
    for file in files:
        if not is_archive(file):
            yield file
            continue
        with tempfile.TemporaryDirectory(prefix="tinygpt-") as directory:
            try:
                extract_archive(file, Path(directory), totals, depth)
            except UnreadableFileError as error:
                raise TinyGPTError(f"{file} is {error.description}. {error.remedy}") from error
            members = list(walk_directory(Path(directory), []))
            try:
                members = select_files(members, corpus.options, WarningLog(), corpus.combines_splits)
            except TinyGPTError as error:
                raise TinyGPTError(str(error).replace(directory, str(file))) from error
            yield from _expand_archives(members, corpus, totals, depth + 1)


def _read_text_prompts(file: Path, options: ReadOptions, warnings: WarningLog) -> Iterator[str]:
    """Yield one prompt per line, unless --documents paragraph or --separator defines the boundaries."""
    has_custom_boundaries = options.documents == "paragraph" or options.separator != ReadOptions.separator
    if not has_custom_boundaries:
        if isinstance(get_file_format(file), TextFormat):
            with open_text(file, options.encoding) as lines:  # including blank lines, so that answer N matches line N
                yield from (line.removesuffix("\n") for line in lines)
            return
        options = replace(options, documents="line")
    text = ""
    for chunk in read_file(file, options, warnings):
        text += chunk.text
        if chunk.ends_document:
            yield text.strip()
            text = ""


def _choose_prompt_columns(table: Table, warnings: WarningLog) -> Columns:
    """Return the columns that `train` would choose, or only a prompt column if the table has no answers."""
    profile = table.profile
    options = table.options
    if not profile.row_count:
        return Columns()
    if options.answer_column:
        return table.columns
    if name := options.prompt_column or options.column:
        return replace(_select_prompt_column(find_column(name, profile, table.source)), is_inferred=False)
    training_columns = None
    with suppress(TinyGPTError):
        training_columns = table.columns
    if training_columns and not training_columns.texts:
        return training_columns
    if Columns().resolve_layout(tuple(profile.columns)).prompt:
        return Columns()
    if not training_columns:
        raise TinyGPTError(
            f"Which column of {table.source} holds the prompts? Choose with --prompt-column: "
            f"{format_column_names(profile.columns)}. "
            "If the table has no header, give a number: --prompt-column 1."
        )
    warnings.add(WarningKind.INFERRED_PROMPT_COLUMN, name=training_columns.texts[0])
    return _select_prompt_column(training_columns.texts[0])


def _select_prompt_column(name: str) -> Columns:
    return Columns(messages=(), pairs=((name, ""),), answers=(), contexts=())


def _build_prompt_messages(
    layout: RowLayout, cells: Row, warnings: WarningLog
) -> tuple[list[Message], list[Tool] | None]:
    """Return the messages up to the last user turn, and the tools. A row with no user turn gets an empty one."""
    tools = read_tools(cells[layout.tools]) if layout.tools else []
    messages = read_prompt_messages(layout, cells, tools, warnings)
    if not any(message["role"] == "user" for message in messages):
        messages = messages + build_text_prompt("").messages
    while messages[-1]["role"] != "user":
        messages.pop()
    has_system = messages[0]["role"] == "system"
    if layout.history:
        history_index = 1 if has_system else 0
        messages[history_index:history_index] = read_history(cells[layout.history], warnings)
    if layout.system and not has_system:
        messages.insert(0, {"role": "system", "content": format_prose(cells[layout.system])})
    return messages, tools or None
