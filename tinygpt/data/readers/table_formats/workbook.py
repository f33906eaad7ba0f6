"""The cells of a workbook (Excel or OpenDocument) as displayed text, in a sparse representation."""

import datetime
import hashlib
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

lazy import python_calamine
lazy import xlfmt
lazy from openpyxl.cell.read_only import EMPTY_CELL, ReadOnlyCell
lazy from openpyxl.reader.excel import ExcelReader
lazy from openpyxl.worksheet.cell_range import CellRange

from tinygpt.data.readers.text import open_bytes
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError, require_extra, summarize_error
from tinygpt.storage.atomic import read_json, write_json
from tinygpt.storage.cache import get_or_create_entry, make_entry_name

MAX_COLUMN_GAP = 26  # a longer run of empty columns is removed; a shorter one keeps the column numbers
# Excel displays the last two according to the operating system's locale, which the file does not record.
_DEFAULT_FORMATS = ("general", "@", "mm-dd-yy", "m/d/yy h:mm")
_LOCALE_CODE = re.compile(r"\[\$-[^\]]*\]")
# The calendar of a locale code: 16 in [$-fa-IR,16] and in [$-160429].
_CALENDAR_CODE = re.compile(r"\[\$-(?:[\w-]+,[0-9A-F]*?([0-9A-F]{1,2})|[0-9A-F]*?([0-9A-F]{1,2})[0-9A-F]{4})\]", re.I)
_GREGORIAN_CALENDARS = (0x0, 0x1, 0x2, 0x9, 0xA, 0xB, 0xC)
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")  # how .xlsx stores a control character, such as CR

type SparseRow = list[tuple[int, str]]  # (column index, text) of each non-empty cell
type MergedRanges = dict[tuple[int, int], int]  # the last row index, by the (row, column) index of the first cell


@dataclass
class Sheet:
    name: str
    is_visible: bool
    rows: list[SparseRow] = field(default_factory=list)
    warnings: WarningLog = field(default_factory=WarningLog)

    def add_rows(self, rows: Iterable[Iterable[tuple[int, str]]], merged_ranges: MergedRanges) -> None:
        """Add the non-empty rows. A merged cell's text repeats in each of them that it spans, in its first column."""
        merged_cells: dict[int, tuple[int, str]] = {}  # (last row index, text) by column index
        for row_index, cells in enumerate(rows):
            texts = {column: text for column, text in cells if text.strip()}
            if not texts:
                continue
            merged_cells = {column: cell for column, cell in merged_cells.items() if cell[0] >= row_index}
            for column, text in texts.items():
                if (row_index, column) in merged_ranges:
                    merged_cells[column] = merged_ranges[row_index, column], text
            texts |= {column: text for column, (_, text) in merged_cells.items()}
            self.rows.append(sorted(texts.items()))

    def iterate_lines(self) -> Iterator[list[str]]:
        """Yield dense rows of equal length, starting at the first non-empty column."""
        used_columns = sorted({column for row in self.rows for column, _ in row})
        columns = used_columns[:1]
        for previous, column in pairwise(used_columns):
            columns += range(previous + 1, column + 1) if column - previous <= MAX_COLUMN_GAP else [column]
        for cells in map(dict, self.rows):
            yield [cells.get(column, "") for column in columns]


def load_sheets(file: Path) -> list[Sheet]:
    """Return the non-empty worksheets. A corpus is read several times, so they are cached under the file's hash."""
    for library in ("openpyxl", "python_calamine", "xlfmt"):
        require_extra(library, "documents")
    with open_bytes(file) as stream:
        content = stream.read()

    def write_sheets(cache_directory: Path) -> None:
        parse_sheets = _parse_with_openpyxl if _is_xlsx(content) else _parse_with_calamine
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of features that saving would lose
                sheets = [
                    vars(sheet) | {"warnings": sheet.warnings.to_json()}
                    for sheet in parse_sheets(content)
                    if sheet.rows
                ]
        except Exception as error:  # openpyxl has no exception class of its own for malformed XML
            raise TinyGPTError(f"Cannot read {file} as a workbook: {summarize_error(error)}") from error
        write_json(cache_directory / "sheets.json", {"sheets": sheets})

    cache_directory = get_or_create_entry(make_entry_name("sheets", hashlib.sha256(content).hexdigest()), write_sheets)
    return [
        Sheet(sheet["name"], sheet["is_visible"], sheet["rows"], WarningLog.from_json(sheet["warnings"]))
        for sheet in read_json(cache_directory / "sheets.json")["sheets"]
    ]


def _is_xlsx(content: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {"[Content_Types].xml", "xl/workbook.xml"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


def _parse_with_openpyxl(content: bytes) -> Iterator[Sheet]:
    """Parse .xlsx. Unlike calamine, openpyxl streams the rows and exposes each cell's number format."""
    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    reader.read()
    member_names = {sheet.name: relationship.target for sheet, relationship in reader.parser.find_sheets()}
    with closing(reader.wb) as workbook:
        for worksheet in workbook.worksheets:
            worksheet.reset_dimensions()  # the declared range can be too small, or pad each row to 16,384 cells
            sheet = Sheet(worksheet.title, worksheet.sheet_state == "visible")
            rows = (
                [(cell.column - 1, _format_cell(cell, sheet)) for cell in row if cell is not EMPTY_CELL]
                for row in worksheet.iter_rows()
            )
            sheet.add_rows(rows, _find_merged_ranges(reader.archive.read(member_names[worksheet.title])))
            yield sheet


def _find_merged_ranges(sheet_xml: bytes) -> MergedRanges:
    """Return the merged ranges, which openpyxl's read-only mode does not expose."""
    ranges = (CellRange(reference.decode()) for reference in _MERGED_RANGE.findall(sheet_xml))
    return {(cells.min_row - 1, cells.min_col - 1): cells.max_row - 1 for cells in ranges}


def _parse_with_calamine(content: bytes) -> Iterator[Sheet]:
    """Parse .xls and .ods, without number formats."""
    workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    for metadata in workbook.sheets_metadata:
        if metadata.typ != python_calamine.SheetTypeEnum.WorkSheet:  # such as a chart
            continue
        sheet = Sheet(metadata.name, metadata.visible == python_calamine.SheetVisibleEnum.Visible)
        try:
            worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            merged_ranges = {first_cell: last_row for first_cell, (last_row, _) in worksheet.merged_cell_ranges}
        except python_calamine.MergedCellsNotSupported:  # in .ods
            worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            merged_ranges = {}
        if worksheet.start is None:
            continue
        rows = (
            [(column, _format_calamine_cell(value, sheet)) for column, value in enumerate(row, worksheet.start[1])]
            for row in worksheet.iter_rows(preserve_errors=True)
        )
        sheet.add_rows(rows, merged_ranges)
        yield sheet


def _format_calamine_cell(value: object, sheet: Sheet) -> str:
    if isinstance(value, python_calamine.CellError):
        sheet.warnings.add(WarningKind.ERROR_CELL)
        return ""
    if isinstance(value, float):
        sheet.warnings.add(WarningKind.UNFORMATTED_NUMBER)
    return _format_value(value)


def _has_other_calendar(number_format: str) -> bool:
    match = _CALENDAR_CODE.search(number_format)
    return match is not None and int(match[1] or match[2], 16) not in _GREGORIAN_CALENDARS


def _format_cell(cell: ReadOnlyCell, sheet: Sheet) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        sheet.warnings.add(WarningKind.ERROR_CELL)
        return ""
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
    number_format = cell.number_format
    is_localized_date = cell.is_date and _LOCALE_CODE.search(number_format)  # possibly in another calendar
    if isinstance(value, datetime.date) and _has_other_calendar(number_format):
        sheet.warnings.add(WarningKind.NON_GREGORIAN_DATE)
    if isinstance(value, bool) or number_format.lower() in _DEFAULT_FORMATS or is_localized_date:
        return _format_value(value)
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    return str(xlfmt.format_value(value, _LOCALE_CODE.sub("", number_format))).strip()


def _format_value(value: object) -> str:
    """Format a value that has no number format. Dates are ISO 8601."""
    match value:
        case bool():
            return str(value).upper()
        case float():
            return format(Decimal(f"{value:.15g}"), "f")  # Excel stores 3 as 3.0, and shows 15 digits at most
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)
