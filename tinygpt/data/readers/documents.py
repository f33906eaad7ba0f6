"""Conversion of a file in a document format (Word, PDF, HTML and others) to a plain text file in the cache."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tinygpt.data.readers.text import build_decoding_error, get_format_suffix, open_bytes, open_text
from tinygpt.data.warnings import UnreadableFileError, WarningKind, WarningLog
from tinygpt.errors import TinyGPTError, require_extra, summarize_error
from tinygpt.storage.atomic import read_json, write_json
from tinygpt.storage.cache import get_or_create_entry, make_entry_name

MAX_DOCUMENT_BYTES = 10**9  # a document is loaded into memory


@dataclass(frozen=True)
class DocumentFile:
    """The input of a text extractor."""

    path: Path
    content: bytes  # decompressed
    encoding: str  # the value of --encoding

    @property
    def suffix(self) -> str:
        return get_format_suffix(self.path)

    def read_text(self) -> str:
        """Decode the file by its byte-order mark, or else by `encoding`."""
        with open_text(self.path, self.encoding) as stream:
            text = stream.read()
            if "\0" in text:
                raise build_decoding_error(self.path, stream.encoding)
            return text

    def check_unzipped_size(self) -> None:
        """Apply the size limit to a format that is a zip container."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as container:
            _check_size(self.path, sum(member.file_size for member in container.infolist()))


@dataclass(frozen=True)
class DocumentFormat:
    description: str  # completes "FILE is corrupt, or is not ..."
    extract_text: Callable[[DocumentFile, WarningLog], str]
    required_modules: tuple[str, ...] = ()  # from the `documents` extra; the reader imports them lazily


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    """Return the non-blank paragraphs in the form that every extractor returns: separated by blank lines."""
    return "\n\n".join(paragraph.strip("\n").rstrip() for paragraph in paragraphs if paragraph.strip()) + "\n"


def convert_to_text_file(file: Path, document_format: DocumentFormat, encoding: str, warnings: WarningLog) -> Path:
    """Return a UTF-8 file with the text. A corpus is read several times, so it is cached under the file's hash."""
    with open_bytes(file) as stream:
        document = DocumentFile(file, stream.read(MAX_DOCUMENT_BYTES + 1), encoding)
    _check_size(file, len(document.content))

    def write_entry(cache_directory: Path) -> None:
        file_warnings = WarningLog()
        try:
            text = _extract_text(document, document_format, file_warnings)
        except UnreadableFileError as error:
            write_json(cache_directory / "result.json", {"error": error.args})
            return
        if not text.strip():
            file_warnings = WarningLog()
            file_warnings.add(WarningKind.EMPTY_FILE)
        (cache_directory / "text.txt").write_text(text.replace("\0", ""), "utf-8", newline="\n")
        write_json(cache_directory / "result.json", {"warnings": file_warnings.to_json()})

    entry_name = make_entry_name("document", hashlib.sha256(document.content).hexdigest(), document.suffix, encoding)
    cache_directory = get_or_create_entry(entry_name, write_entry)
    result = read_json(cache_directory / "result.json")
    if "error" in result:
        raise UnreadableFileError(*result["error"])
    warnings.merge(WarningLog.from_json(result["warnings"]), file.name)
    return cache_directory / "text.txt"


def _extract_text(document: DocumentFile, document_format: DocumentFormat, warnings: WarningLog) -> str:
    try:
        for module in document_format.required_modules:
            require_extra(module, "documents")
    except TinyGPTError as error:
        raise TinyGPTError(f"Cannot read {document.path}. {error}") from error
    try:
        return document_format.extract_text(document, warnings)
    except TinyGPTError, UnreadableFileError:
        raise
    except Exception as error:  # each library has its own exception classes
        cause = summarize_error(error).rstrip(".")
        raise TinyGPTError(f"{document.path} is corrupt, or is not {document_format.description}: {cause}.") from error


def _check_size(file: Path, byte_count: int) -> None:
    if byte_count > MAX_DOCUMENT_BYTES:
        raise TinyGPTError(f"{file} exceeds the limit of {MAX_DOCUMENT_BYTES:,} bytes for a document. Split it.")
