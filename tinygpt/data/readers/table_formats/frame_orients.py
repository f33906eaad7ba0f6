"""Rows from a data frame that was saved as one JSON object, in any `orient` of pandas' `to_json` or `to_dict`."""

import re
from collections.abc import Iterable
from typing import Any

from tinygpt.data.conversations.messages import contains_messages
from tinygpt.data.records.cells import Row, deduplicate_names
from tinygpt.data.records.columns import KNOWN_COLUMN_NAMES

_GENERATED_INDEX = re.compile(r"-?\d[\d.:TZ +-]*")  # a row number or a timestamp


def read_frame_rows(frame: Row, column_names: list[str]) -> list[Any] | None:
    """Return None if `frame` is not a data frame. `column_names` are the columns that the options name."""
    values = list(frame.values())
    if not frame or any(map(contains_messages, values)):
        return None
    if frame.keys() == {"schema", "data"} and isinstance(frame["data"], list):  # orient="table"
        return frame["data"]
    if all(isinstance(value, list) for value in values):
        return _read_lists(frame, column_names)
    if all(isinstance(value, dict) for value in values):
        return _read_mappings(frame, column_names)
    return values if len(frame) > 1 and _is_generated_index(frame) else None  # a Series


def _read_lists(frame: dict[str, list[Any]], column_names: list[str]) -> list[Row] | None:
    if frame.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        names = deduplicate_names(frame["columns"])
        data = frame["data"]
        index = frame.get("index", range(len(data)))
        if len(index) != len(data) or not all(isinstance(cells, list) and len(cells) == len(names) for cells in data):
            return None
        return _attach_index(list(map(str, index)), [dict(zip(names, cells, strict=True)) for cells in data])
    lengths = set(map(len, frame.values()))
    is_flat = any(not isinstance(cell, dict) for cells in frame.values() for cell in cells)
    if len(frame) < 2 or len(lengths) > 1 or not is_flat or any(".*" in name for name in column_names):
        return None
    return [dict(zip(frame, cells, strict=True)) for cells in zip(*frame.values(), strict=True)]  # orient="list"


def _read_mappings(frame: dict[str, Row], column_names: list[str]) -> list[Row] | None:
    """orient="columns" is {column: {index: cell}}, and orient="index" is {index: {column: cell}}."""
    inner_keys = list(dict.fromkeys(key for cells in frame.values() for key in cells))
    known_names = KNOWN_COLUMN_NAMES | {name.lower() for name in column_names}
    if _is_generated_index(inner_keys) != _is_generated_index(frame):
        are_outer_keys_columns = _is_generated_index(inner_keys)
    elif any("." in name for name in column_names):
        return None
    elif not known_names.isdisjoint(map(str.lower, frame)):
        are_outer_keys_columns = True
    elif not known_names.isdisjoint(map(str.lower, inner_keys)):
        are_outer_keys_columns = False
    else:
        return None
    if not are_outer_keys_columns:
        return _attach_index(list(frame), list(frame.values()))
    rows: dict[str, Row] = {key: {} for key in inner_keys}
    for name, cells in frame.items():
        for key, cell in cells.items():
            rows[key][name] = cell
    return _attach_index(inner_keys, list(rows.values()))


def _is_generated_index(keys: Iterable[str]) -> bool:
    return all(map(_GENERATED_INDEX.fullmatch, keys))


def _attach_index(index: list[str], rows: list[Row]) -> list[Row]:
    """Add a text index as the column `key`, since it may be data."""
    if _is_generated_index(index):
        return rows
    return [
        dict(zip(deduplicate_names([*row, "key"]), [*row.values(), key], strict=True))
        for key, row in zip(index, rows, strict=True)
    ]
