"""The visible text of an HTML page, by paragraph. The Word and EPUB readers also use it."""

import codecs
import re

import webencodings
lazy from selectolax.lexbor import LexborHTMLParser

from tinygpt.data.readers.documents import DocumentFile, join_paragraphs
from tinygpt.data.warnings import WarningLog
from tinygpt.errors import TinyGPTError

CHARSET_SEARCH_BYTES = 8192
_HIDDEN_SELECTOR = (
    "head, title, script, style, template, noscript, iframe, object, svg, canvas, audio, video, select, datalist, rp, "
    "annotation, dialog:not([open]), [hidden]:not([hidden=until-found]), "
    'a[href^="#footnote-ref-"], a[href^="#endnote-ref-"]'  # the backlinks that mammoth appends to footnotes
)
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_BLOCK_TAG = re.compile(
    "address|article|aside|blockquote|caption|center|d[dlt]|details|div|fieldset|figcaption|figure|footer|form|h[1-6r]"
    "|header|legend|li|main|nav|[ou]l|p|pre|section|summary"
)
_CHARSET = re.compile(rb"""<(?:meta\b[^>]*?charset|\?xml\b[^>]*?encoding)\s*=\s*["']?([\w:.-]+)""", re.IGNORECASE)


def extract_html_text(document: DocumentFile, warnings: WarningLog) -> str:
    page = _decode_page(document)
    return convert_xhtml_to_text(page) if document.suffix == ".xhtml" else convert_html_to_text(page)


def _decode_page(document: DocumentFile) -> str:
    """Decode HTML. The page's charset overrides --encoding, so errors about the charset do not suggest that option."""
    content = document.content
    charset = find_declared_encoding(content)
    if not charset:
        return document.read_text()
    try:
        page, encoding = decode_with_charset(content, charset)
    except UnicodeError as error:
        message = f"{document.path} declares the charset {charset}, but is not valid {charset}. Save it as UTF-8."
        raise TinyGPTError(message) from error
    # An editor that converts a page to UTF-8 keeps the old charset declaration, which no option overrides.
    if encoding.name != "utf-8" and not page.isascii() and content.decode("utf-8", "ignore").encode() == content:
        raise TinyGPTError(f"{document.path} is UTF-8, but declares the charset {charset}. Correct the charset.")
    return page


def decode_with_charset(content: bytes, charset: str) -> tuple[str, webencodings.Encoding]:
    """Return the text and the encoding that was used: that of the byte-order mark, or else `charset`."""
    return webencodings.decode(content, webencodings.Encoding(charset, codecs.lookup(charset)), "strict")


def find_declared_encoding(page: bytes) -> str | None:
    """Return the Python codec name for the page's <meta> or XML declaration."""
    match = _CHARSET.search(re.sub(rb"(?s)<!--.*?-->", b"", page[:CHARSET_SEARCH_BYTES]))
    encoding = webencodings.lookup(match[1].decode()) if match else None
    if not encoding or encoding.name == "replacement":
        return None
    if encoding.name.startswith("utf-16"):  # impossible, since the declaration was matched as ASCII
        return "utf-8"
    return encoding.codec_info.name


def convert_html_to_text(page: str, preserve_whitespace: bool = False) -> str:
    """Return the visible text. A table row becomes a paragraph with tabs between its cells."""
    tree = LexborHTMLParser(page)
    hidden_ids = {node.mem_id for node in tree.css(_HIDDEN_SELECTOR)}
    hidden_ids |= {node.mem_id for node in tree.css("[style]") if _HIDDEN_STYLE.search(node.attributes["style"] or "")}
    parts: list[str] = []  # separators alternate with text
    separator = ""  # precedes the next text
    row_start_index = 0
    is_cell_start = False
    stack = [(tree.root, False, preserve_whitespace)]  # iterative, since unclosed tags nest very deeply
    while stack:
        node, is_end_tag, is_preformatted = stack.pop()
        if node is None or node.mem_id in hidden_ids:
            continue
        tag = node.tag or ""
        if node.is_text_node:
            text = content = (node.text_content or "").replace("\xad", "")
            if not is_preformatted:
                text = re.sub(r"[ \t\n\r\f]+", " ", text)
                content = text.strip(" ")
            if content:
                if not separator and text[0] != content[0]:
                    separator = " "
                parts += [separator, content]
                separator = " " if text[-1] != content[-1] else ""
                is_cell_start = False
            elif text:
                separator = separator or " "
        elif tag in ("tr", "table"):
            separator = "\n\n"
            row_start_index = len(parts)
            is_cell_start = False
        elif tag in ("td", "th") and not is_end_tag:
            separator = "\t" if len(parts) > row_start_index else "\n\n"
            is_cell_start = True
        elif tag == "br" and not is_end_tag and not is_cell_start:
            separator = "\n\n" if "\n" in separator else "\n"
        elif _BLOCK_TAG.fullmatch(tag) and not is_cell_start:
            separator = "\n\n"
        if node.is_element_node and not is_end_tag:
            stack.append((node, True, False))
            children = reversed(list(node.iter(include_text=True)))
            stack += [(child, False, is_preformatted or tag == "pre") for child in children]
    return join_paragraphs("".join(parts[1:]).split("\n\n"))


def convert_xhtml_to_text(page: str) -> str:
    """Expand self-closing tags first: an HTML parser treats <title/> as a start tag, and the page as its content."""
    return convert_html_to_text(re.sub(r"<(?!br\b)(\w+)(\s[^<>]*)?/>", r"<\1\2></\1>", page))
