"""The rows of a workbook: which sheets are read, according to their names and their headers."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tinygpt.data.readers.split_names import DEFAULT_SPLIT, get_named_split, parse_split
from tinygpt.data.readers.table_formats.grid import (
    HEADER_SEARCH_LINES,
    find_header_index,
    has_known_column,
    read_grid_rows,
)
from tinygpt.data.readers.table_formats.workbook import Sheet, load_sheets
from tinygpt.data.records.cells import Row
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions


def read_workbook_rows(file: Path, options: ReadOptions, warnings: WarningLog) -> Iterator[Row]:
    """Yield the rows of the visible sheets of `options.split`, and record a warning for each skipped sheet."""
    sheets = load_sheets(file)
    visible_sheets = [sheet for sheet in sheets if sheet.is_visible]
    if not visible_sheets:
        split_sheets = []
    elif options.split is None:
        split_sheets = _select_only_split(visible_sheets, file, options, warnings)
    else:
        split_sheets = _select_split(visible_sheets, options.split, file, options, warnings)
    selected_names = {sheet.name for sheet in _select_tables(split_sheets, options)}
    split_names = {sheet.name for sheet in split_sheets}
    _check_most_rows_are_read(split_sheets, selected_names, file, options)
    for sheet in sheets:
        row_count = _count_data_rows(sheet, options)
        if not sheet.is_visible:
            warnings.add(WarningKind.HIDDEN_SHEET, row_count, name=sheet.name)
        elif sheet.name not in split_names:
            warnings.add(WarningKind.UNSELECTED_SHEET, row_count, name=sheet.name)
        elif sheet.name not in selected_names:
            warnings.add(WarningKind.MISMATCHED_SHEET, row_count, name=sheet.name)
        else:
            warnings.merge(sheet.warnings)
            read_count = 0
            for row in read_grid_rows(sheet.iterate_lines(), f"{file}, sheet {sheet.name!r}", options, warnings):
                read_count += 1
                yield row
            if len(visible_sheets) > 1:
                warnings.add(WarningKind.SELECTED_SHEET, read_count, name=sheet.name)


def _count_data_rows(sheet: Sheet, options: ReadOptions) -> int:
    """Return the number of rows below the header. A single line with no known column is a note, and counts as 1."""
    lines = list(islice(sheet.iterate_lines(), HEADER_SEARCH_LINES))
    if len(lines) == 1 and not has_known_column(lines[0], options):
        return 1
    return len(sheet.rows) - find_header_index(lines, options) - 1


def _check_most_rows_are_read(sheets: list[Sheet], selected_names: set[str], file: Path, options: ReadOptions) -> None:
    skipped_sheets = [sheet for sheet in sheets if sheet.name not in selected_names]
    skipped_count = sum(_count_data_rows(sheet, options) for sheet in skipped_sheets)
    total_count = sum(_count_data_rows(sheet, options) for sheet in sheets)
    if 2 * skipped_count > total_count:
        raise TinyGPTError(
            f"{skipped_count:,} of the {total_count:,} rows in {file} would be skipped, since these sheets have "
            f"different columns: {_format_sheet_names(skipped_sheets)}. Give the sheets the same header, "
            f"or set --split to one of: {_format_sheet_names(sheets)}."
        )


def _select_only_split(sheets: list[Sheet], file: Path, options: ReadOptions, warnings: WarningLog) -> list[Sheet]:
    """Return the sheets for `split=None`, which has no default: no other sheet may be a split or a table."""
    selected = _select_split(sheets, DEFAULT_SPLIT, file, options, warnings)
    selected_names = {sheet.name for sheet in selected}
    table_names = {sheet.name for sheet in _select_tables(sheets, options)}
    if any(name in table_names or parse_split(name) for name in {sheet.name for sheet in sheets} - selected_names):
        raise TinyGPTError(
            f"{file} has sheets of more than one split, so --split is required. "
            f"Set --split to one of: {_format_sheet_names(sheets)}. For --val data, the option is --val-split."
        )
    return selected


def _select_split(
    sheets: list[Sheet], split_name: str, file: Path, options: ReadOptions, warnings: WarningLog
) -> list[Sheet]:
    """Return the sheets of `split_name`, which is the name of a split or of a sheet. They never span two splits."""
    requested = split_name.strip().lower()
    if split := get_named_split(requested):
        matches = [sheet for sheet in sheets if parse_split(sheet.name) == split]
    else:
        matches = [sheet for sheet in sheets if sheet.name.strip().lower() == requested]
    if matches:
        return matches

    tables = _select_tables(sheets, options)
    table_splits = {parse_split(sheet.name) for sheet in tables}
    if split_name == DEFAULT_SPLIT:
        if len(table_splits) == 1:  # nothing can be mixed, as in a test.xlsx whose only sheet is "test"
            return [sheet for sheet in sheets if parse_split(sheet.name) in table_splits]
        if None in table_splits:
            return [sheet for sheet in sheets if parse_split(sheet.name) is None]
    elif len(sheets) == 1 and table_splits == {None}:  # the option may be meant for another source
        warnings.add(WarningKind.IGNORED_SPLIT, name=sheets[0].name)
        return sheets
    raise TinyGPTError(
        f"{file} has no sheet for the split {split_name!r}. Set --split to one of: {_format_sheet_names(sheets)}."
    )


def _format_sheet_names(sheets: list[Sheet]) -> str:
    return ", ".join(repr(sheet.name) for sheet in sheets)


def _select_tables(sheets: list[Sheet], options: ReadOptions) -> list[Sheet]:
    """Return the sheets whose header names a known column, or else those with the longest sheet's header."""
    headers = {}
    for sheet in sheets:
        lines = list(islice(sheet.iterate_lines(), HEADER_SEARCH_LINES))
        headers[sheet.name] = lines[find_header_index(lines, options)]
    if tables := [sheet for sheet in sheets if has_known_column(headers[sheet.name], options)]:
        return tables
    longest = max(sheets, key=lambda sheet: len(sheet.rows), default=None)
    return [sheet for sheet in sheets if longest and headers[sheet.name] == headers[longest.name]]
