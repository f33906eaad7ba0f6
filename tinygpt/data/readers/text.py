"""Plain text, read in bounded chunks that end only at pre-tokenizer boundaries, so that tokenization is unchanged."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.options import ReadOptions

DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".tgz": gzip.open, ".zst": zstd.open}
CHUNK_CHARACTERS = 2**20
SPLIT_SEARCH_CHARACTERS = 4096
MAX_RENDERED_CHARACTERS = 2**17  # of a document that is a conversation rendered with a chat template
# Positions that no token spans, in order of preference: before a space, after a line, before CJK punctuation.
_SPLIT_PATTERNS = tuple(map(re.compile, (r"\S(?= )", r"\S\n(?=\S)", r"[^\W\d_](?=[，。、；！？])")))
_LINE_ENDS = re.compile(r"\n+")
_DOCUMENT_BREAKS = {"line": re.compile(r"\n"), "paragraph": re.compile(r"\n(?:[^\S\n]*\n)+")}
_GUTENBERG_BOUNDARY = re.compile(r"\*\*\* ?(?:START|END) OF TH(?:E|IS) PROJECT GUTENBERG")

Message = dict[str, Any]


class Document(NamedTuple):
    """A document, or a chunk of a long one. A conversation is never split, and its `text` is its message contents."""

    text: str
    ends_document: bool = True
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    source_text: str | None = None  # the text before `split_document`, if that may be a rendered conversation


def find_split_index(text: str, start: int) -> int:
    """Return the first token boundary at or after `start`, or a nearby index if the text has no boundary."""
    for pattern in _SPLIT_PATTERNS:
        if match := pattern.search(text, start, start + SPLIT_SEARCH_CHARACTERS):
            return match.end()
    end = min(start + SPLIT_SEARCH_CHARACTERS // 16, len(text))
    line_ends = _LINE_ENDS.match(text, end - 1, end + SPLIT_SEARCH_CHARACTERS)  # a blank line may divide documents
    return line_ends.end() if line_ends else end


def split_document(document: Document, size: int) -> Iterator[Document]:
    """Yield the same text in chunks of about `size` characters."""
    text = document.text
    start = 0
    source_text = document.source_text or (text if _may_be_rendered(text) else None)
    while document.messages is None and len(text) - start > 2 * size:
        end = find_split_index(text, start + size)
        if end == len(text):
            break
        yield Document(text[start:end], ends_document=False, source_text=source_text)
        start = end
    yield document._replace(text=text[start:], source_text=source_text) if start else document


def _may_be_rendered(text: str) -> bool:
    """Return whether `text` can start or end with a special token. The tokenizer decides later."""
    return len(text) <= MAX_RENDERED_CHARACTERS and (
        text.lstrip().startswith(("<", "[")) or text.rstrip().endswith(">")
    )


def get_format_suffix(file: Path) -> str:
    """Return the lower-case suffix without the compression suffix: '.jsonl' for a.jsonl and for a.JSONL.gz."""
    return Path(file.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


@contextmanager
def open_bytes(file: Path) -> Iterator[Any]:
    """Open `file` for binary reading, and decompress it according to its suffix."""
    try:
        with DECOMPRESSORS.get(file.suffix.lower(), open)(file, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise TinyGPTError(f"Cannot read {file}: {summarize_error(error)}") from error


@contextmanager
def open_text(file: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Open `file` in the encoding of its byte-order mark, or else in `encoding`. The mark is skipped."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise TinyGPTError(
            f"--encoding {encoding} is not a supported text encoding, such as utf-8 or cp1256."
        ) from error
    codec = codecs.lookup(encoding)
    fallback = webencodings.Encoding(codec.name, codec)
    with open_bytes(file) as stream:
        _, selected = webencodings.decode(stream.peek(3)[:3], fallback, "ignore")
        if fallback.name.startswith("utf-32") and selected.name == "utf-16le":  # webencodings has no UTF-32 mark
            selected = fallback
        try:
            text = io.TextIOWrapper(stream, selected.name)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
        except UnicodeError as error:
            if selected is fallback:
                raise build_decoding_error(file, encoding) from error
            message = f"{file} has a {selected.name} byte-order mark, but is not valid {selected.name}: {error}."
            raise TinyGPTError(message) from error


def build_decoding_error(file: Path, encoding: str) -> TinyGPTError:
    return TinyGPTError(
        f"{file} is not {encoding} text. If it is in another encoding, set --encoding (such as cp1252, cp1256 or "
        "utf-16-le). Otherwise it is corrupt, or is a binary format whose name needs its suffix (such as .pdf or .gz)."
    )


def read_chunks(file: Path, encoding: str) -> Iterator[str]:
    with open_text(file, encoding) as stream:
        remainder = stream.read(1)
        while chunk := stream.read(CHUNK_CHARACTERS):
            text = remainder + chunk
            if "\0" in text:
                raise build_decoding_error(file, encoding)
            end = (
                find_split_index(text, len(text) - 2 * SPLIT_SEARCH_CHARACTERS) if len(chunk) == CHUNK_CHARACTERS else 0
            )
            if end:
                yield text[:end]
            remainder = text[end:]
        yield remainder


def read_text_documents(file: Path, options: ReadOptions, warnings: WarningLog) -> Iterator[Document]:
    """Yield the non-blank documents of a text file."""
    chunks = _detect_gutenberg_license(read_chunks(file, options.encoding), warnings)
    separator = options.separator.strip()
    if "\n" in separator:
        raise TinyGPTError("--separator must be a single line.")
    if separator.lower() in ("", "none"):
        yield from _split_into_documents(chunks, options.documents)
        return
    separator_count = 0
    for separator_count, section in groupby(_split_into_sections(chunks, separator), lambda item: item[0]):  # noqa: B007
        yield from _split_into_documents((text for _, text in section), options.documents)
    if separator_count:
        warnings.add(WarningKind.SEPARATOR_LINE, separator_count, detail=separator)
    elif separator != ReadOptions().separator:
        warnings.add(WarningKind.MISSING_SEPARATOR, detail=separator)


def _detect_gutenberg_license(chunks: Iterator[str], warnings: WarningLog) -> Iterator[str]:
    """Yield `chunks` unchanged, and count the file once if it has Project Gutenberg's boilerplate."""
    for chunk in chunks:
        yield chunk
        if _GUTENBERG_BOUNDARY.search(chunk):
            warnings.add(WarningKind.GUTENBERG_LICENSE)
            break
    yield from chunks


def _split_into_sections(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, str]]:
    """Yield (section index, text) for the text between separator lines. All other chunk boundaries are kept."""
    separator_line = re.compile(rf"\n[^\S\n]*{re.escape(separator)}[^\S\n]*(?=\n)")
    text = next(chunks)
    section_index = 0
    starts_line = True
    is_section_start = False
    for next_chunk in chain(chunks, [None]):
        if next_chunk:
            head, newline, remainder = next_chunk.partition("\n")
            if (text[text.rfind("\n") + 1 :] + head).strip() == separator:  # a separator line spans two chunks
                text += head + newline
                next_chunk = remainder
        parts = [text]
        if separator in text:
            # NUL, which never occurs in the text, represents the part of a line that is in an adjacent chunk.
            prefix = "\n" if starts_line else "\0"
            suffix = "\0" if next_chunk else "\n"
            parts = separator_line.split(prefix + text + suffix)
            parts[0] = parts[0][1:]
            parts[-1] = parts[-1][:-1]
        for index, part in enumerate(parts):
            if index > 0:
                section_index += 1
                is_section_start = True
            if is_section_start:
                part = part.lstrip("\n")
                is_section_start = not part
            ends_section = index < len(parts) - 1 or (section_index > 0 and not next_chunk)
            yield section_index, part.rstrip("\n") if ends_section else part
        starts_line = text.endswith("\n")
        text = next_chunk or ""


def _split_into_documents(chunks: Iterable[str], unit: str) -> Iterator[Document]:
    """Split the text into documents. `unit` is the value of --documents: "file", "paragraph" or "line"."""
    pending_text = ""  # buffered until it is known whether its document continues
    for chunk in chunks:
        parts = [chunk] if unit == "file" else _DOCUMENT_BREAKS[unit].split(chunk)
        for index, part in enumerate(parts):
            if pending_text and index > 0:
                yield Document(pending_text)
                pending_text = ""
            elif pending_text and part:
                yield Document(pending_text, ends_document=False)
                pending_text = part
                continue
            if part.strip():
                pending_text = part
    if pending_text:
        yield Document(pending_text if unit == "file" else pending_text.removesuffix("\n"))
