"""The text of an EPUB book: its chapters, in spine order."""

import io
import posixpath
import zipfile
from urllib.parse import unquote
from xml.etree import ElementTree

from tinygpt.data.readers.document_formats.html import (
    convert_xhtml_to_text,
    decode_with_charset,
    find_declared_encoding,
)
from tinygpt.data.readers.documents import DocumentFile, join_paragraphs
from tinygpt.data.warnings import UnreadableFileError, WarningLog

_ENCRYPTION_PATH = "META-INF/encryption.xml"


def extract_epub_text(document: DocumentFile, warnings: WarningLog) -> str:
    document.check_unzipped_size()
    with zipfile.ZipFile(io.BytesIO(document.content)) as book:
        package_path = _find_elements(book, "META-INF/container.xml", "rootfile")[0]["full-path"]
        paths_by_id = {item["id"]: unquote(item["href"]) for item in _find_elements(book, package_path, "item")}
        chapter_paths = [
            posixpath.normpath(posixpath.join(posixpath.dirname(package_path), paths_by_id[item["idref"]]))
            for item in _find_elements(book, package_path, "itemref")
        ]
        if _ENCRYPTION_PATH in book.namelist():  # it may list only fonts
            references = _find_elements(book, _ENCRYPTION_PATH, "CipherReference")
            if any(unquote(reference["URI"]) in chapter_paths for reference in references):
                raise UnreadableFileError("protected by DRM", "Use a copy without DRM.")
        return join_paragraphs(_extract_chapter_text(book.read(path)) for path in chapter_paths)


def _find_elements(book: zipfile.ZipFile, path: str, tag: str) -> list[dict[str, str]]:
    """Return the attributes of each element named `tag` in the XML file at `path`."""
    return [element.attrib for element in ElementTree.fromstring(book.read(path)).iterfind(f".//{{*}}{tag}")]


def _extract_chapter_text(chapter: bytes) -> str:
    page, _ = decode_with_charset(chapter, find_declared_encoding(chapter) or "utf-8")
    return convert_xhtml_to_text(page)
