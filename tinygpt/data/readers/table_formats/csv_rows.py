"""The rows of CSV and TSV files, with detection of the delimiter and of quoting."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tinygpt.data.readers.table_formats.grid import HEADER_SEARCH_LINES, find_header_index, read_grid_rows
from tinygpt.data.readers.text import build_decoding_error, get_format_suffix, open_text
from tinygpt.data.records.cells import Row
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions

MAX_FIELD_LENGTH = 2**31 - 1  # the maximum that the csv module accepts on every platform
_DELIMITER_HINT = re.compile(r"sep=(.)\n")  # an optional first line, which Excel interprets


def read_csv_rows(file: Path, options: ReadOptions, warnings: WarningLog) -> Iterator[Row]:
    """Yield rows of strings. No type is inferred, so 'NA' and '007' are unchanged."""
    csv.field_size_limit(MAX_FIELD_LENGTH)
    with open_text(file, options.encoding) as stream:
        lines = list(islice((line for line in stream if line.strip()), HEADER_SEARCH_LINES))
    if not lines:
        return
    if "\0" in lines[0]:
        raise build_decoding_error(file, options.encoding)
    hint = _DELIMITER_HINT.fullmatch(lines[0])
    header = lines[find_header_index([re.split(r'[,;\t|"]', line) for line in lines], options)]
    candidates = "\t,;|" if get_format_suffix(file) == ".tsv" else ",;\t|"
    delimiter = hint[1] if hint else _detect_delimiter(header, candidates)
    has_initial_space = f"{delimiter} " in header
    quote = '"' if _detect_quoting(file, options.encoding, delimiter, has_initial_space, warnings) else None
    with open_text(file, options.encoding) as stream:
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=has_initial_space, quotechar=quote)
        if hint:
            next(reader)
        yield from read_grid_rows(reader, str(file), options, warnings)


def _detect_delimiter(line: str, candidates: str) -> str:
    """Return a tab if `line` has one, since a headerless line of prose has commas; else the most frequent candidate."""
    line = re.sub(r'"[^"\t]*"', "", line)
    return "\t" if "\t" in line.strip() else max(candidates, key=line.count)


def _detect_quoting(file: Path, encoding: str, delimiter: str, has_initial_space: bool, warnings: WarningLog) -> bool:
    """Return whether quotes enclose cells. Many TSV files have literal quotes, which would otherwise merge rows."""
    with open_text(file, encoding) as stream:
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=has_initial_space, strict=True)
        try:
            has_multiline_cells = sum(1 for _ in reader) < reader.line_num
        except csv.Error as error:
            if delimiter != "\t":
                raise TinyGPTError(
                    f"{file}, line {reader.line_num}: a quote is not closed, or not doubled inside a cell."
                ) from error
            warnings.add(WarningKind.UNBALANCED_QUOTES)
            return False
    if not has_multiline_cells:
        return True
    with open_text(file, encoding) as stream:
        delimiter_counts = {line.count(delimiter) for line in stream if line.strip()}
    if len(delimiter_counts) > 1 or delimiter_counts == {0}:
        return True
    if delimiter == "\t":
        warnings.add(WarningKind.LITERAL_QUOTES)
        return False
    warnings.add(WarningKind.MULTILINE_CELL)
    return True
