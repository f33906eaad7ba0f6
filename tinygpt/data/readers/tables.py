"""`Table`: the rows of a table file, a Hub dataset or in-memory data, with their profile and selected columns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tinygpt.data.readers.formats import TableFormat
from tinygpt.data.records.cells import Row
from tinygpt.data.records.columns import Columns, choose_columns, get_named_columns
from tinygpt.data.records.layouts import find_record_layout, repair_encoding
from tinygpt.data.records.nested import select_paths
from tinygpt.data.records.profile import TableProfile
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions


@dataclass
class Table:
    """A source of rows that can be read repeatedly. The first pass profiles it, and nested records become rows."""

    source: str
    read_records: Callable[[WarningLog], Iterable[Row]]
    options: ReadOptions
    is_model_output: bool = False

    def read_rows(self, warnings: WarningLog) -> Iterator[Row]:
        return (row for row, _ in self._expand_records(warnings))

    @cached_property
    def profile(self) -> TableProfile:
        profile = TableProfile()
        profile.is_model_output = self.is_model_output
        for row, has_record_layout in self._expand_records(WarningLog()):
            profile.add_row(row)
            profile.has_record_layout |= has_record_layout
        return profile

    @cached_property
    def columns(self) -> Columns:
        return choose_columns(self.profile, self.source, self.options)

    def _expand_records(self, warnings: WarningLog) -> Iterator[tuple[Row, bool]]:
        """Yield each row, and whether a known record layout produced it."""
        names = get_named_columns(self.options)
        paths = {name: name for name in names if "." in name}
        for record_number, record in enumerate(self.read_records(warnings), start=1):
            layout = find_record_layout(record)
            record = repair_encoding(record, layout)
            try:
                if not paths.keys() <= record.keys():
                    rows = select_paths(record, paths | {name: name for name in names if name in record})
                elif layout and not names:
                    warnings.add(WarningKind.RECORD_LAYOUT, detail=layout.name)
                    rows = layout.convert(record, warnings)
                else:
                    rows = [record]
            except ValueError as error:
                raise TinyGPTError(f"{self.source}, record {record_number}: {error}") from error
            for row in rows:
                yield row, layout is not None


def open_table_file(file: Path, table_format: TableFormat, options: ReadOptions) -> Table:
    read_records = partial(table_format.read_rows, file, options)
    return Table(str(file), read_records, options, is_model_output=get_settings_path(file).exists())


def get_settings_path(answer_file: Path) -> Path:
    """Return the hidden file that `generate --out` writes next to its output."""
    return answer_file.with_name(f".{answer_file.name}.settings")
