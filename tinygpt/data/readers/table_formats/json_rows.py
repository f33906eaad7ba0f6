"""The rows of JSON and JSON Lines files, with every value in its source representation."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from tinygpt.data.conversations.messages import contains_messages
from tinygpt.data.readers.table_formats.frame_orients import read_frame_rows
from tinygpt.data.readers.text import build_decoding_error, open_text
from tinygpt.data.records.cells import (
    Row,
    check_nesting_depth,
    convert_json_error,
    count_prose_characters,
    deduplicate_names,
    parse_json,
)
from tinygpt.data.records.columns import MESSAGE_COLUMNS, get_named_columns
from tinygpt.data.records.layouts import find_record_layout
from tinygpt.data.records.unused import is_mostly_unused
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions

_NEXT_VALUE = re.compile(r"\S")


class _SourceFloat(float):
    """A float whose `str` is its source text, so that 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _build_object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):  # a key is repeated
        return dict(zip(deduplicate_names(key for key, _ in pairs), (value for _, value in pairs), strict=True))
    return row


_DECODER = json.JSONDecoder(
    parse_float=_SourceFloat,
    parse_constant=lambda name: None if name == "NaN" else _SourceFloat(name),  # pandas' NaN is an empty cell
    object_pairs_hook=_build_object,
)


def convert_to_row(value: Any, location: str) -> Row:
    """Accept an object, a string, a conversation, or a list of cells, whose columns are numbered from 1."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list):
        if contains_messages(value):
            return {"messages": value}
        return {str(column_number): cell for column_number, cell in enumerate(value, start=1)}
    raise TinyGPTError(f'{location} has a row that is not an object such as {{"text": "..."}}: {str(value)[:40]}')


def read_json_rows(file: Path, options: ReadOptions, warnings: WarningLog) -> Iterator[Row]:
    """Detect JSON or JSON Lines from the first two lines, whatever the suffix. JSON Lines is streamed."""
    encoding = options.encoding
    with open_text(file, encoding) as stream:
        lines = ((line_number, line) for line_number, line in enumerate(stream, start=1) if not line.isspace())
        first = next(lines, None)
        second = next(lines, None)
        if first is None:
            return
        first_line = first[1].strip()
        if "\0" in first_line:
            raise build_decoding_error(file, encoding)
        if second and first_line[0] + first_line[-1] in ("{}", "[]", '""'):
            for line_number, line in chain((first, second), lines):
                try:
                    value = parse_json(line.removeprefix("\ufeff"), _DECODER)  # concatenated files keep their BOMs
                except json.JSONDecodeError as error:
                    raise _build_syntax_error(file, line_number, error.pos + 1, error) from error
                except ValueError as error:
                    raise TinyGPTError(f"{file}, line {line_number}: {error}") from error
                yield value if isinstance(value, dict) else convert_to_row(value, f"{file}, line {line_number},")
            return
    with open_text(file, encoding) as stream:
        values = list(_parse_values(stream.read(), file))
    if len(values) == 1:
        values = _unwrap_rows(values[0], file, get_named_columns(options), warnings)
    yield from (convert_to_row(value, str(file)) for value in values)


def _parse_values(text: str, file: Path) -> Iterator[Any]:
    end = 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise _build_syntax_error(file, error.lineno, error.colno, error) from error
        except (RecursionError, ValueError) as error:
            raise TinyGPTError(f"{file}: {convert_json_error(error)}") from error
        try:
            check_nesting_depth(value)
        except ValueError as error:
            raise TinyGPTError(f"{file}: {error}") from error
        yield value


def _unwrap_rows(value: Any, file: Path, column_names: list[str], warnings: WarningLog) -> list[Any]:
    """Return the rows of a file's only value: a list, a data frame, an object such as {"data": [...]}, or one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not contains_messages(value) else [value]
    if find_record_layout(value):
        return [value]
    if (rows := read_frame_rows(value, column_names)) is not None:
        return rows
    list_keys = [key for key, cell in value.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict)]
    row_keys = {*MESSAGE_COLUMNS, "text", "prompt", "instruction"}
    row_keys |= {name.lower().partition(".")[0] for name in column_names if "." in name}
    if any(key.lower() in row_keys for key in value) or len(list_keys) != 1 or contains_messages(value[list_keys[0]]):
        return [value]
    rows = value.pop(list_keys[0])
    if not column_names and is_mostly_unused(count_prose_characters(value), count_prose_characters(rows)):
        raise TinyGPTError(
            f"Most of the text in {file} is outside its list of rows, {list_keys[0]!r}, under: {', '.join(value)}. "
            "Select the data with --column, or with --prompt-column and --answer-column."
        )
    rows_have_named_column = any(name in row for row in rows if isinstance(row, dict) for name in column_names)
    if not rows_have_named_column and any(name in value for name in column_names):
        return [value]
    for key in value:
        warnings.add(WarningKind.UNUSED_JSON_KEY, name=key)
    return rows


def _build_syntax_error(file: Path, line: int, column: int, error: json.JSONDecodeError) -> TinyGPTError:
    return TinyGPTError(f"{file}, line {line}, is not valid JSON: {error.msg} (column {column}).")
