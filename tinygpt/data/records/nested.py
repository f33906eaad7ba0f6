"""Dotted paths into nested records. A path that passes through a list expands the record to one row per item."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tinygpt.data.records.cells import Row, parse_json

WILDCARD = "*"  # expands the values of an object, or a list that would otherwise be one cell
MAX_LISTED_DEPTH = 5


def select_paths(record: Row, paths: Mapping[str, str]) -> list[Row]:
    """Return rows with the value at each of `paths` under its column name, or None where the path is missing.

    Sibling values are kept under their own dotted names. Values outside a list repeat in each of its rows.
    """
    return _select_rows(record, paths, prefix="")[0]


def _select_rows(value: Any, paths: Mapping[str, str], prefix: str) -> tuple[list[Row], str | None]:
    """Return the rows, and the path of the list that they were expanded from, if any."""
    cells = {name: value for name, path in paths.items() if not path}
    paths = {name: path for name, path in paths.items() if path}
    if not paths:
        return [cells], None
    if isinstance(value, str) and value.startswith(("{", "[")):  # CSV stores nested values as JSON text
        with suppress(ValueError):
            value = parse_json(value)
    if not value or not isinstance(value, dict | list):
        return [cells | dict.fromkeys(paths)], None
    if isinstance(value, dict) and all(path.partition(".")[0] == WILDCARD for path in paths.values()):
        value = list(value.values())
    if isinstance(value, dict):
        return _select_keys(value, paths, prefix, cells)

    indexed = {name: path for name, path in paths.items() if path.partition(".")[0].isdecimal()}
    if len(indexed) == len(paths):
        return _select_keys({str(index): item for index, item in enumerate(value)}, paths, prefix, cells)
    if indexed:
        raise ValueError(f"the list {prefix.rstrip('.')!r} has an index in one path and none in another.")
    item_paths = {name: "" if path == WILDCARD else path.removeprefix(f"{WILDCARD}.") for name, path in paths.items()}
    return [cells | row for item in value for row in _select_rows(item, item_paths, prefix)[0]], prefix.rstrip(".")


def _select_keys(value: Row, paths: Mapping[str, str], prefix: str, cells: Row) -> tuple[list[Row], str | None]:
    """Lists under different keys are parallel: item N of one is paired with item N of the other."""
    paths_by_key: dict[str, dict[str, str]] = {}
    for name, path in paths.items():
        if match := _match_key(value, path):
            key, remaining_path = match
            paths_by_key.setdefault(key, {})[name] = remaining_path
        else:
            cells[name] = None
    cells = {f"{prefix}{key}": cell for key, cell in value.items() if key not in paths_by_key} | cells

    rows: list[Row] = [{}]
    expanded_path = None
    for key, key_paths in paths_by_key.items():
        key_rows, list_path = _select_rows(value[key], key_paths, f"{prefix}{key}.")
        if list_path is None:
            cells |= key_rows[0]
        elif expanded_path is None:
            rows, expanded_path = key_rows, list_path
        elif len(key_rows) == len(rows):
            rows = [row | key_row for row, key_row in zip(rows, key_rows, strict=True)]
        else:
            raise ValueError(
                f"the lists {expanded_path!r} and {list_path!r} have {len(rows)} and {len(key_rows)} items, "
                f"so they cannot be paired. Select one item by its index, as in {list_path}.0."
            )
    return [cells | row for row in rows], expanded_path


def _match_key(value: Row, path: str) -> tuple[str, str] | None:
    """Return the longest key that begins `path`, and the remaining path. A key may itself contain dots."""
    steps = path.split(".")
    for step_count in range(len(steps), 0, -1):
        name = ".".join(steps[:step_count])
        key = name if name in value else next((key for key in value if str(key).lower() == name.lower()), None)
        if key is not None:
            return key, ".".join(steps[step_count:])
    return None


def list_paths(path: str, value: Any) -> Iterator[str]:
    """Yield the dotted paths of the leaves of `value`, for error messages. A list is represented by its first item."""
    item = value[0] if isinstance(value, list) and value else value
    if isinstance(item, dict) and item and path.count(".") < MAX_LISTED_DEPTH:
        for key, child in item.items():
            yield from list_paths(f"{path}.{key}", child)
    else:
        yield path


def has_path(value: Any, path: str) -> bool:
    """Return whether `path` exists, with exact keys and an index for each list. The wildcard matches any key."""
    for step in path.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, dict) and value and step == WILDCARD:
            value = next(iter(value.values()))
        else:
            return False
    return True
