"""Header detection and row construction for a grid of text cells: a CSV or TSV file, or a worksheet."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from tinygpt.data.records.cells import Row, deduplicate_names
from tinygpt.data.records.columns import KNOWN_COLUMN_NAMES, get_named_columns
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions

HEADER_SEARCH_LINES = 10


def has_known_column(cells: list[str], options: ReadOptions) -> bool:
    """Return whether a cell is a conventional column name, or one that `options` names."""
    named_columns = [name.lower() for name in get_named_columns(options) if not name.isdecimal()]
    names = (cell.strip().lower() for cell in cells)
    return any(name in KNOWN_COLUMN_NAMES or name in named_columns for name in names)


def find_header_index(lines: list[list[str]], options: ReadOptions) -> int:
    """Return 0, unless title lines precede a line that has a known column and more non-empty cells."""
    max_cell_count = 0
    for index, cells in enumerate(lines[:HEADER_SEARCH_LINES]):
        cell_count = sum(bool(cell.strip()) for cell in cells)
        if has_known_column(cells, options):
            return index if cell_count > max_cell_count else 0
        max_cell_count = max(max_cell_count, cell_count)
    return 0


def read_grid_rows(
    lines: Iterable[list[str]], source: str, options: ReadOptions, warnings: WarningLog
) -> Iterator[Row]:
    lines = (cells for cells in lines if any(map(str.strip, cells)))
    first_lines = list(islice(lines, HEADER_SEARCH_LINES))
    if not first_lines:
        return
    named_columns = get_named_columns(options)
    column_count = len(first_lines[0])
    if named_columns and all(name.isdecimal() and 1 <= int(name) <= column_count for name in named_columns):
        warnings.add(WarningKind.NO_HEADER)
        header = None
        names = [str(index + 1) for index in range(column_count)]
    else:
        header_index = find_header_index(first_lines, options)
        if header_index:
            warnings.add(WarningKind.LINE_ABOVE_HEADER, header_index)
        header = first_lines[header_index]
        first_lines = first_lines[header_index + 1 :]
        names = deduplicate_names(name.strip() for name in header)

    for row_number, cells in enumerate(chain(first_lines, lines), start=1):
        if len(cells) != len(names):
            if any(map(str.strip, cells[len(names) :])):
                raise TinyGPTError(
                    f"{source}, row {row_number}, has {len(cells)} cells, but the first line has {len(names)}. "
                    "The first line must be the header, and a cell that contains a comma must be quoted."
                )
            cells += [""] * (len(names) - len(cells))
        if cells == header and len(names) > 1:
            warnings.add(WarningKind.REPEATED_HEADER)
        else:
            yield dict(zip(names, cells, strict=False))
