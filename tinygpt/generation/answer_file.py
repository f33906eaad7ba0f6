"""The answer file: one JSON line for each input row. An existing file is resumed, never overwritten."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

from tinygpt.data.prompts import Prompt
from tinygpt.data.readers.tables import get_settings_path
from tinygpt.data.records.cells import Row, deduplicate_names
from tinygpt.data.records.columns import GENERATED_MARKER
from tinygpt.errors import TinyGPTError
from tinygpt.storage.atomic import read_json, write_json
from tinygpt.storage.locks import hold_lock

NON_JSON_SUFFIXES = {
    *(".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".arrow"),
    *(".gz", ".zst", ".xz", ".bz2", ".zip"),
}
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def encode_answer_line(row: Row, **added_fields: Any) -> bytes:
    """Return `row` and `added_fields` as a JSON line. The row's `answer` becomes `expected`, and no value is lost."""
    return _encode_line(_add_fields(row, added_fields))


def encode_generated_line(row: Row, answer: str) -> bytes:
    """Return a line of `generate --out`. Its marker keeps `answer` from being read as a target, even in a copy."""
    return _encode_line(_add_fields(row, {"answer": answer}) | {GENERATED_MARKER: True})


def _add_fields(row: Row, added_fields: Row) -> Row:
    row = {name: cell for name, cell in row.items() if name != GENERATED_MARKER}  # it describes the earlier `answer`
    if "answer" in row or not added_fields.keys().isdisjoint(row):
        names = deduplicate_names([*added_fields, *("expected" if name == "answer" else name for name in row)])
        row = dict(zip(names[len(added_fields) :], row.values(), strict=True))
    return row | added_fields


def _encode_line(row: Row) -> bytes:
    line = f"{_JSON_ENCODER.encode(row)}\n"
    return line.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def check_json_lines_name(path: Path) -> None:
    if path.name == "-" or path.suffix.lower() in NON_JSON_SUFFIXES:
        raise TinyGPTError(f"--out is written as JSON Lines, so it needs a name such as answers.jsonl, not {path}.")


def check_answer_file(path: Path, prompt_source: Any) -> None:
    """Raise unless `path` is new, empty, or an answer file that can be resumed."""
    check_json_lines_name(path)
    if isinstance(prompt_source, str | PathLike) and Path(prompt_source).expanduser().resolve() == path.resolve():
        raise TinyGPTError(f"--prompts and --out are both {path}. Specify a different --out.")
    if path.exists() and (not path.is_file() or (path.stat().st_size and not get_settings_path(path).exists())):
        raise TinyGPTError(f"{path} exists, and is not an answer file that can be resumed. Specify a different --out.")


@contextmanager
def open_answer_file(path: Path, settings: dict[str, Any], prompts: Iterator[Prompt]) -> Iterator[tuple[BinaryIO, int]]:
    """Yield the file, open for appending, and its number of answers, after validating them against `prompts`.

    `settings` is everything except the row that determines an answer. It is stored in a hidden file beside `path`.
    """
    lock = hold_lock(path.with_name(f".{path.name}.lock"), f"Another command is writing {path}.")
    with lock, path.open("a+b") as file:
        if not path.stat().st_size:
            write_json(get_settings_path(path), settings)
        saved_settings = read_json(get_settings_path(path))
        current_settings = json.loads(json.dumps(settings))
        if changed_names := [name for name, value in current_settings.items() if saved_settings.get(name) != value]:
            raise TinyGPTError(
                f"{path} was written with a different {', '.join(changed_names)}. "
                "Delete it, or specify a different --out."
            )
        yield file, _count_existing_answers(file, path, prompts)


def _count_existing_answers(file: BinaryIO, path: Path, prompts: Iterator[Prompt]) -> int:
    """Check that each line starts with its row, and remove an incomplete last line left by a killed process."""
    file.seek(0)
    answer_count = 0
    valid_size = 0
    for line in file:
        is_complete = line.endswith(b"\n")
        prompt = next(prompts, None)
        prefix = encode_answer_line(prompt.row, answer="").removesuffix(b'"}\n') if prompt else None
        if not prefix or not (line.startswith(prefix) or (not is_complete and prefix.startswith(line))):
            raise TinyGPTError(
                f"Line {answer_count + 1:,} of {path} does not match the corresponding row of --prompts. "
                "Delete the file, or specify a different --out."
            )
        if is_complete:
            answer_count += 1
            valid_size += len(line)
        elif _is_valid_json(line):  # an editor removed the final newline
            file.write(b"\n")
            return answer_count + 1
    file.truncate(valid_size)
    return answer_count


def _is_valid_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
