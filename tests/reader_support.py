"""Helpers that read files, and builders of minimal files in each format."""

import html
import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from tinygpt import TinyGPTError
from tinygpt.data.readers.dispatch import read_file
from tinygpt.data.readers.sources import find_sources
from tinygpt.data.warnings import WarningLog
from tinygpt.options import ReadOptions


def read_chunks(*names, warnings=None, **options):
    warnings = warnings or WarningLog()
    return [chunk for file in find_sources(names).files for chunk in read_file(file, ReadOptions(**options), warnings)]


def read_texts(*names, **options):
    """Return the text of each document."""
    chunks = read_chunks(*names, **options)
    return "".join(f"{chunk.text}\0" if chunk.ends_document else chunk.text for chunk in chunks).split("\0")[:-1]


def get_read_error(*names, **options):
    with pytest.raises(TinyGPTError) as error_info:
        read_texts(*names, **options)
    return str(error_info.value)


def build_zip(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def build_tar(members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def build_word_run(text):
    return f"<w:r><w:t>{html.escape(text)}</w:t></w:r>"


def build_docx(body, footnotes=""):
    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    return build_zip(
        {
            "word/document.xml": f"<w:document {namespace}><w:body>{body}</w:body></w:document>",
            "word/footnotes.xml": f"<w:footnotes {namespace}>{footnotes}</w:footnotes>",
        }
    )


def build_epub(paragraphs, **extra_members):
    """Build a book whose chapter names and manifest are in the reverse of the spine order."""
    numbers = range(len(paragraphs), 0, -1)
    manifest = "".join(f'<item id="c{index}" href="../text/ch%20{index}.xhtml"/>' for index in sorted(numbers))
    spine = "".join(f'<itemref idref="c{index}"/>' for index in numbers)
    members = {
        "META-INF/container.xml": '<container xmlns="urn:c"><rootfile full-path="book/a.opf"/></container>',
        "book/a.opf": f'<package xmlns="urn:p"><manifest>{manifest}</manifest><spine>{spine}</spine></package>',
    }
    for index, text in zip(numbers, paragraphs, strict=True):
        members[f"text/ch {index}.xhtml"] = f"<html><head><title/></head><body><p>{html.escape(text)}</p></body></html>"
    return build_zip(dict(sorted(members.items())) | extra_members)


def build_rtf(paragraphs):
    def escape_text(text):
        units = memoryview(text.encode("utf-16")[2:]).cast("h")
        return "".join(chr(unit) if 0 < unit < 92 else rf"\u{unit}?" for unit in units).replace(r"\u8204?", r"\zwnj ")

    return r"{\rtf1\ansi " + "\\par\n".join(map(escape_text, paragraphs)) + "}"


def build_pdf(*pages, trailer="", encoding="/WinAnsiEncoding", font=None, to_unicode=""):
    """Each page is a list of (x, y from the top, text), in a 10-point font whose letters are 6 points wide.

    A page may also be a content stream. `font` replaces the font's entries, and can refer to `to_unicode` as {}.
    """
    widths = f"/FirstChar 0/LastChar 255/Widths[{'600 ' * 256}]"
    entries = (font or f"/Subtype/Type1/Encoding{encoding}{widths}").format(f"{3 + 2 * len(pages)} 0 R")
    font = f"<</Font<</F<</Type/Font/BaseFont/Mono{entries}>>>>>>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for lines in pages:
        if isinstance(lines, str):
            visual_text = f"BT /F 10 Tf 50 750 Td {lines} ET"
        else:
            visual_text = "".join(f"BT /F 10 Tf {x} {800 - y} Td ({text}) Tj ET\n" for x, y, text in lines)
        visual_text = visual_text or "BI /W 1 /H 1 /BPC 8 /CS /G ID x EI\n"
        page = f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Resources{font}/Contents {len(objects) + 2} 0 R>>"
        objects += [page, f"<</Length {len(visual_text)}>>\nstream\n{visual_text}\nendstream"]
    objects.append(f"<</Length {len(to_unicode)}>>\nstream\n{to_unicode}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body_text in enumerate(objects, start=1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{body_text}\nendobj\n"
    return f"{body}{table}trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"
