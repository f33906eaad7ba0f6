"""Reading the documents of one file, with the reader that formats.py registers for its suffix."""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from tinygpt.data.readers.archives import ExtractionTotals, extract_archive
from tinygpt.data.readers.documents import DocumentFormat, convert_to_text_file
from tinygpt.data.readers.formats import (
    FORMATS_BY_SUFFIX,
    ArchiveFormat,
    TableFormat,
    TextFormat,
    UnsupportedFormat,
    get_file_format,
    is_dataset_file,
    is_workbook,
)
from tinygpt.data.readers.sources import DiscoveredFile, walk_directory
from tinygpt.data.readers.split_names import find_file_splits, report_combined_splits, select_split_files
from tinygpt.data.readers.tables import open_table_file
from tinygpt.data.readers.text import Document, read_text_documents
from tinygpt.data.records.rows import read_table_documents
from tinygpt.data.warnings import UnreadableFileError, WarningKind, WarningLog
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions, format_flag


def select_files(
    files: list[Path],
    options: ReadOptions,
    warnings: WarningLog,
    combines_splits: bool,
    named_paths: Collection[Path] = (),
) -> list[Path]:
    """Return the files of `options.split`, or all `files` if `combines_splits`. The `named_paths` are always read."""
    if not combines_splits:
        discovered_files = [file for file in files if file not in named_paths]
        file_splits = find_file_splits(list(filter(is_dataset_file, discovered_files)), named_paths)
        selected_files = set(select_split_files(discovered_files, file_splits, options.split, warnings))
        files = [file for file in files if file in selected_files or file in named_paths]
    report_combined_splits(list(filter(is_dataset_file, files)), warnings)
    return files


def read_file(
    file: Path, options: ReadOptions, warnings: WarningLog, combines_splits: bool = False
) -> Iterator[Document]:
    """Yield the documents of `file`, and record skipped or unused content in `warnings`."""
    return _read_file(file, options, warnings, combines_splits, ExtractionTotals(), depth=0)


def _read_file(
    file: Path, options: ReadOptions, warnings: WarningLog, combines_splits: bool, totals: ExtractionTotals, depth: int
) -> Iterator[Document]:
    try:
        match get_file_format(file):
            case TextFormat():
                yield from read_text_documents(file, options, warnings)
            case TableFormat() as table_format:
                yield from read_table_documents(open_table_file(file, table_format, options), warnings)
            case DocumentFormat() as document_format:
                text_file = convert_to_text_file(file, document_format, options.encoding, warnings)
                yield from read_text_documents(text_file, replace(options, encoding="utf-8"), warnings)
            case ArchiveFormat():
                yield from _read_archive(file, options, warnings, combines_splits, totals, depth + 1)
            case UnsupportedFormat(description, remedy):
                raise UnreadableFileError(description, remedy)
    except UnreadableFileError as error:
        if not isinstance(file, DiscoveredFile):
            raise TinyGPTError(f"{file} is {error.description}. {error.remedy}") from error
        warnings.add(WarningKind.UNREADABLE_FILE, detail=error.description, file_name=file.name)


def _read_archive(
    archive: Path,
    options: ReadOptions,
    warnings: WarningLog,
    combines_splits: bool,
    totals: ExtractionTotals,
    depth: int,
) -> Iterator[Document]:
    """Read the extracted directory. Messages name `archive` instead of the temporary directory."""
    with tempfile.TemporaryDirectory(prefix="tinygpt-") as directory_name:
        directory = Path(directory_name)
        skipped_paths = list(map(Path, extract_archive(archive, directory, totals, depth)))
        files = list(walk_directory(directory, skipped_paths))
        if not files:
            raise UnreadableFileError("an archive with no text file, document or table", "Pass other data.")
        try:
            for file in select_files(files, options, warnings, combines_splits):
                yield from _read_file(file, options, warnings, combines_splits, totals, depth)
        except TinyGPTError as error:
            raise TinyGPTError(str(error).replace(directory_name, str(archive))) from error
        for path in skipped_paths:
            warnings.add(WarningKind.SKIPPED_ARCHIVE_MEMBER, file_name=archive.name if path == directory else path.name)


def check_options_apply(
    options: ReadOptions,
    files: list[Path],
    has_rows: bool,
    has_hub_dataset: bool,
    has_split_files: bool,
    data_name: str,
) -> None:
    """Reject an option that applies to none of the sources. It indicates a mistake, such as a table named *.txt."""
    format_types = {type(get_file_format(file)) for file in files}
    has_archives = ArchiveFormat in format_types
    has_tables = has_rows or has_archives or TableFormat in format_types
    has_workbooks = has_archives or any(map(is_workbook, files))
    has_text = bool(format_types - {TableFormat}) and options.answer_file is None
    table_suffixes = ", ".join(key for key, value in FORMATS_BY_SUFFIX.items() if isinstance(value, TableFormat))
    for option_names, is_applicable, source_description in (
        (("column", "prompt_column", "answer_column"), has_tables, f"a table, whose name ends in {table_suffixes}"),
        (("documents", "separator"), has_text, "a text file; in a table, each row is a document"),
        (("subset", "data_revision"), has_hub_dataset, "a Hub dataset"),
        (
            ("split",),
            has_hub_dataset or has_workbooks or has_split_files,
            "a Hub dataset or a workbook, or a directory with a file for each split",
        ),
    ):
        for name in option_names:
            if not is_applicable and getattr(options, name) not in (None, getattr(ReadOptions(), name)):
                flag = format_flag(name)
                raise TinyGPTError(f"{flag} does not apply to {data_name}. It is for {source_description}.")
