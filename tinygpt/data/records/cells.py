"""Conversion of cell values to text, and JSON parsing with limits."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]
EMPTY_CELLS: tuple[Any, ...] = (None, "", [])  # 0 and false are values
MAX_NESTING_DEPTH = 100
_PLAIN_DECODER = json.JSONDecoder()
_PROSE = re.compile(r"[^\W\d_]\W?\s+[^\W\d_]|[^\W\d\x00-\x7f]{2}")  # two words, or a script that may lack spaces
_DEPTH_MESSAGE = f"a value exceeds the limit of {MAX_NESTING_DEPTH} levels of nesting."


def format_cell(cell: Any) -> str:
    """Return a string with its line endings normalized, and an object, a list or a boolean as JSON."""
    if isinstance(cell, bytes):
        raise ValueError("expected text, but found an image, audio or other binary data.")
    if isinstance(cell, dict | list | bool):
        text = json.dumps(cell, ensure_ascii=False, default=str)
    else:
        text = "" if cell is None else str(cell).replace("\r\n", "\n")
    text.encode()  # JSON allows lone surrogates; raise here, where the row number is known
    return text


def is_string_list(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(line, str) for line in cell)


def format_prose(cell: Any) -> str:
    """Like `format_cell`, but join a list of strings with newlines."""
    return format_cell("\n".join(line.removesuffix("\n") for line in cell) if is_string_list(cell) else cell)


def check_nesting_depth(value: Any) -> None:
    """Raise ValueError past MAX_NESTING_DEPTH, before recursive code such as a chat template overflows the stack."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(_DEPTH_MESSAGE)


def parse_json(text: str, decoder: json.JSONDecoder = _PLAIN_DECODER) -> Any:
    """Raise JSONDecodeError for invalid JSON, and another ValueError for valid JSON that exceeds a limit."""
    try:
        value = decoder.decode(text)
    except (RecursionError, ValueError) as error:
        raise convert_json_error(error) from None
    if text.count("{") + text.count("[") > MAX_NESTING_DEPTH:
        check_nesting_depth(value)
    return value


def convert_json_error(error: RecursionError | ValueError) -> ValueError:
    if isinstance(error, json.JSONDecodeError):
        return error
    if isinstance(error, RecursionError):
        return ValueError(_DEPTH_MESSAGE)
    return ValueError(f"an integer exceeds the limit of {sys.get_int_max_str_digits():,} digits. Write it as a string.")


def count_prose_characters(cell: Any) -> int:
    """Count the characters of natural-language strings. Numbers, identifiers and URLs count as 0."""
    if isinstance(cell, dict | list):
        return sum(map(count_prose_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) and _PROSE.search(cell) else 0


def decode_json_cell(cell: Any, description: str) -> Any:
    """Parse `cell` if it is a string. CSV files and many datasets store lists and objects as JSON text."""
    try:
        return parse_json(cell) if isinstance(cell, str) else cell
    except json.JSONDecodeError as error:
        raise ValueError(f"{description} must be valid JSON, not {cell[:60]!r}.") from error


def get_common_prefix_length(*sequences: Sequence[Any]) -> int:
    mismatch_indices = (index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(mismatch_indices, min(map(len, sequences)))


def deduplicate_names(names: Iterable[Any]) -> list[str]:
    """Rename repeated and blank names, so that no cell overwrites another in its row."""
    unique: dict[str, None] = {}
    for column_number, name in enumerate(map(str, names), start=1):
        name = name or f"unnamed {column_number}"
        unique[f"{name} ({column_number})" if name in unique else name] = None
    return list(unique)
