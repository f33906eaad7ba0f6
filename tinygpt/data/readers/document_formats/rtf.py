"""The text of an RTF document."""

import re

lazy from striprtf.striprtf import rtf_to_text

from tinygpt.data.readers.documents import DocumentFile, join_paragraphs
from tinygpt.data.warnings import WarningKind, WarningLog

# striprtf drops \zwnj and \zwj, and ends both a paragraph and a line with one newline.
_CONTROL_WORD_REPLACEMENTS = {
    "zwnj": r"{\uc0\u8204}",
    "zwj": r"{\uc0\u8205}",
    "cell": r"\tab ",
    "-": "",
    **dict.fromkeys(("par", "row", "\n", "\r"), r"\par\par "),
}
_CONTROL_WORD = re.compile(r"(?s)\\([a-z]+|.)(?:(?<=[a-z]) )?")
_HIDDEN_GROUP_START = re.compile(r"(?<!\\)\{(?=(?:\\[a-z]+-?\d*\s*)*\\(?:deleted|v)\b)")
_HYPERLINK_FIELD = re.compile(r"(\\fldinst[^\"]{0,400}?)HYPERLINK")


def extract_rtf_text(document: DocumentFile, warnings: WarningLog) -> str:
    source = document.content.decode("latin-1").strip("\xef\xbb\xbf\0 \t\r\n")
    if not source.startswith(r"{\rtf") or not source.endswith("}"):
        raise ValueError(r"it must start with {\rtf and end with }")
    if footnote_count := len(re.findall(r"\\footnote\b", source)):
        warnings.add(WarningKind.RTF_FOOTNOTE, footnote_count)
    if r"\bin" not in source:  # escape non-ASCII bytes, so that they are decoded with the file's code page
        source = re.sub("[\x80-\xff]", lambda match: rf"\'{ord(match[0]):x}", source)
    source = _CONTROL_WORD.sub(lambda match: _CONTROL_WORD_REPLACEMENTS.get(match[1], match[0]), source)
    source = _HIDDEN_GROUP_START.sub(r"{\\*", source)  # \* marks a group as ignorable
    source = _HYPERLINK_FIELD.sub(r"\1", source)  # otherwise striprtf appends the URL to the link text
    text = rtf_to_text(source).encode("utf-16", "surrogatepass").decode("utf-16")  # combines surrogate pairs
    return join_paragraphs(text.split("\n\n"))
