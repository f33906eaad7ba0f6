"""Rejection of a table whose inferred columns would leave most of its text unused."""

from collections import Counter
from typing import Any

from tinygpt.data.readers.text import Document
from tinygpt.data.records.cells import Row, count_prose_characters
from tinygpt.errors import TinyGPTError

MIN_UNUSED_CHARACTERS = 200  # a smaller amount causes only a warning
COPY_PREFIX_LENGTH = 40


def is_mostly_unused(unused_count: int, used_count: int) -> bool:
    return unused_count > max(used_count, MIN_UNUSED_CHARACTERS)


class UnusedTextCounter:
    def __init__(self) -> None:
        self.used_count = 0
        self.unused_counts = Counter[str]()  # characters, by a description of their location

    def add_row(self, document: Document | None, unused_cells: Row) -> None:
        """Count the characters of one row. If it produced no document, `unused_cells` is the whole row."""
        if document:
            self.used_count += len(document.text)
        for name, cell in unused_cells.items():
            if not document:
                self.unused_counts["rows with no answer or text to train on"] += count_prose_characters(cell)
            elif not _is_copy(cell, document):
                self.unused_counts[f"the column {name[:40]!r}"] += count_prose_characters(cell)

    def check_usage(self, source: str) -> None:
        unused_count = self.unused_counts.total()
        if is_mostly_unused(unused_count, self.used_count):
            location = self.unused_counts.most_common(1)[0][0]
            raise TinyGPTError(
                f"{unused_count / (unused_count + self.used_count):.0%} of the text in {source} would be unused, "
                f"chiefly in {location}. Select the data with --column, or with --prompt-column and --answer-column "
                "(dotted paths reach nested values). Named columns are read whatever else the table contains."
            )


def _is_copy(cell: Any, document: Document) -> bool:
    """Return whether `cell` restates the whole conversation, as Alpaca's `text` column does."""
    if not document.messages:
        return False
    texts = [turn.get("content") for turn in cell if isinstance(turn, dict)] if isinstance(cell, list) else [cell]
    text = "\n".join(text for text in texts if isinstance(text, str))
    prefixes = (turn["content"].strip()[:COPY_PREFIX_LENGTH].partition("\n")[0] for turn in document.messages)
    return all(prefix in text for prefix in prefixes)
