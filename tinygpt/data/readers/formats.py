"""The table of file formats, by file name suffix.

To add a format, write one reader module and add one entry to `FILE_FORMATS`:

- A table: a function in table_formats/ that yields rows as dicts, and a `TableFormat`. See parquet.py.
- A document: a function in document_formats/ that returns the text, and a `DocumentFormat`. See notebook.py.

Compression, archives, directory traversal, column selection and the caching of extracted text then apply to it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tinygpt.data.readers.document_formats.epub import extract_epub_text
from tinygpt.data.readers.document_formats.html import extract_html_text
from tinygpt.data.readers.document_formats.notebook import extract_notebook_text
from tinygpt.data.readers.document_formats.pdf import extract_pdf_text
from tinygpt.data.readers.document_formats.rtf import extract_rtf_text
from tinygpt.data.readers.document_formats.subtitles import extract_subtitle_text
from tinygpt.data.readers.document_formats.word import extract_word_text
from tinygpt.data.readers.documents import DocumentFormat
from tinygpt.data.readers.table_formats.csv_rows import read_csv_rows
from tinygpt.data.readers.table_formats.excel import read_workbook_rows
from tinygpt.data.readers.table_formats.json_rows import read_json_rows
from tinygpt.data.readers.table_formats.parquet import read_parquet_rows
from tinygpt.data.readers.text import get_format_suffix
from tinygpt.data.records.cells import Row
from tinygpt.data.warnings import WarningLog
from tinygpt.options import ReadOptions


@dataclass(frozen=True)
class TextFormat:
    """Plain text, which is also the format of any suffix that is not registered."""


@dataclass(frozen=True)
class TableFormat:
    read_rows: Callable[[Path, ReadOptions, WarningLog], Iterator[Row]]
    has_sheets: bool = False  # --split selects among them


@dataclass(frozen=True)
class ArchiveFormat:
    """A zip or tar file, which is read as the directory that it extracts to."""


@dataclass(frozen=True)
class UnsupportedFormat:
    """A format that must not be mistaken for plain text."""

    description: str  # completes "FILE is ..."
    remedy: str


type FileFormat = TextFormat | TableFormat | DocumentFormat | ArchiveFormat | UnsupportedFormat

FILE_FORMATS: dict[tuple[str, ...], FileFormat] = {
    (".txt", ".text", ".md", ".rst"): TextFormat(),
    (".jsonl", ".ndjson", ".json"): TableFormat(read_json_rows),
    (".csv", ".tsv"): TableFormat(read_csv_rows),
    (".parquet",): TableFormat(read_parquet_rows),
    (".xlsx", ".xlsm", ".xls", ".ods"): TableFormat(read_workbook_rows, has_sheets=True),
    (".docx", ".docm"): DocumentFormat("a Word document", extract_word_text, ("mammoth", "selectolax")),
    (".html", ".htm", ".xhtml"): DocumentFormat("HTML", extract_html_text, ("selectolax",)),
    (".pdf",): DocumentFormat("a PDF", extract_pdf_text, ("playa",)),
    (".epub",): DocumentFormat("an EPUB", extract_epub_text, ("selectolax",)),
    (".rtf",): DocumentFormat("RTF", extract_rtf_text, ("striprtf",)),
    (".ipynb",): DocumentFormat("a notebook", extract_notebook_text),
    (".srt", ".vtt", ".ass", ".ssa"): DocumentFormat("a subtitle file", extract_subtitle_text, ("pysubs2",)),
    (".zip", ".tar", ".tgz"): ArchiveFormat(),
    (".doc",): UnsupportedFormat("in Word's old format", "Save it as .docx."),
    (".odt", ".pages", ".ppt", ".pptx", ".odp", ".mobi", ".azw3", ".djvu", ".mht", ".mhtml"): UnsupportedFormat(
        "in an unsupported format", "Save it as .docx, PDF or plain text."
    ),
    (".7z", ".rar", ".bz2", ".xz"): UnsupportedFormat(
        "in an unsupported compression format", "Extract it, and pass its contents."
    ),
}
FORMATS_BY_SUFFIX = {suffix: file_format for suffixes, file_format in FILE_FORMATS.items() for suffix in suffixes}


def get_file_format(file: Path) -> FileFormat:
    return FORMATS_BY_SUFFIX.get(get_format_suffix(file), TextFormat())


def is_archive(file: Path) -> bool:
    return isinstance(get_file_format(file), ArchiveFormat)


def is_dataset_file(file: Path) -> bool:
    """Return whether the name of `file` can denote a split. That of train.py or testing.md does not."""
    return isinstance(get_file_format(file), TableFormat) or get_format_suffix(file) in (".txt", ".tokens", ".raw")


def is_workbook(file: Path) -> bool:
    file_format = get_file_format(file)
    return isinstance(file_format, TableFormat) and file_format.has_sheets
