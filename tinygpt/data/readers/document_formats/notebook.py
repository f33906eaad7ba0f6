"""The cell sources of a Jupyter notebook, without outputs and embedded images."""

import json
import re

from tinygpt.data.readers.documents import DocumentFile, join_paragraphs
from tinygpt.data.readers.text import open_text
from tinygpt.data.warnings import WarningKind, WarningLog

_DATA_URI = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")


def extract_notebook_text(document: DocumentFile, warnings: WarningLog) -> str:
    with open_text(document.path, "utf-8") as stream:  # the notebook format requires UTF-8
        notebook = json.load(stream)
    if not isinstance(notebook, dict) or "cells" not in notebook:
        raise ValueError('it has no "cells" key, which version 4 of the notebook format requires')
    texts = []
    for cell in notebook["cells"]:
        text = "".join(cell["source"]).replace("\r\n", "\n")  # a string, or a list of lines
        image_count = len(cell.get("attachments") or ())
        if cell["cell_type"] == "markdown":
            text, inline_count = _DATA_URI.subn("", text)
            image_count += inline_count
        if skipped_count := image_count + len(cell.get("outputs") or ()):
            warnings.add(WarningKind.NOTEBOOK_OUTPUT, skipped_count)
        texts.append(text)
    return join_paragraphs(texts)
