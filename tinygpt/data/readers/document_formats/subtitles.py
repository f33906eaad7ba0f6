"""The text of a subtitle file, with one paragraph per cue."""

import html
import re

lazy import pysubs2

from tinygpt.data.readers.documents import DocumentFile, join_paragraphs
from tinygpt.data.warnings import WarningLog


def extract_subtitle_text(document: DocumentFile, warnings: WarningLog) -> str:
    source = document.read_text()
    format_name = document.suffix.removeprefix(".")
    if source.strip() and not re.search(r"\d:\d\d", source):
        raise ValueError("it has no cue with a start and an end time")
    if format_name == "vtt":  # pysubs2 would read comments, cue identifiers and inline timestamps as text
        cues = re.findall(r"(?m)^.*-->.*(?:\n.+)*", source)
        source = "".join(f"{cue_number}\n{cue}\n\n" for cue_number, cue in enumerate(cues, start=1))
        source = re.sub(r"<[\d:.]+>", "", source)
    texts = [cue.plaintext for cue in pysubs2.SSAFile.from_string(source, format_=format_name) if cue.is_text]
    return join_paragraphs(map(html.unescape, texts) if format_name == "vtt" else texts)
