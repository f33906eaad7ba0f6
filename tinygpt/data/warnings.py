"""Typed warnings about input data. Readers record them in a `WarningLog`, and commands format them for display."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum, unique
from typing import Any, NamedTuple, Self

from tinygpt.console import log_message

MAX_WARNING_COUNT = 30  # past this, warnings that differ only in `name` are merged
MAX_NAME_LENGTH = 40
MAX_LISTED_FILES = 3


@unique
class WarningKind(StrEnum):
    """Each value is a message template, which is displayed after the number of occurrences."""

    # Files
    UNREADABLE_FILE = "files skipped ({detail})"
    EMPTY_FILE = "files contain no text"
    SKIPPED_ARCHIVE_MEMBER = "archive members skipped (hidden, links, not text, or a model directory)"
    UNSELECTED_FILE = "files skipped, since they are not in the split '{detail}' (--split; pass a file to read it)"
    COMBINED_SPLIT_FILE = (
        "files are named as HELD-OUT data, but are read together with the other data. "
        "A model that is trained on them cannot be scored on them"
    )
    SEPARATOR_LINE = "lines that contain only {detail} are read as document boundaries (--separator)"
    MISSING_SEPARATOR = "files have no line that contains only {detail} (--separator)"
    GUTENBERG_LICENSE = (
        "files include Project Gutenberg's header or license, which is read as part of the text. "
        "To exclude it, keep only what is between the lines '*** START OF' and '*** END OF'"
    )

    # Document formats
    WORD_EQUATIONS = "Word files are read without their equations"
    RTF_FOOTNOTE = "RTF footnotes skipped (save as .docx to keep them)"
    NOTEBOOK_OUTPUT = "notebook outputs and embedded images skipped"
    PDF_UNMAPPED_GLYPH = "PDF glyphs skipped (their font has a missing or broken ToUnicode map)"
    PDF_EMPTY_PAGE = "PDF pages skipped (scanned or blank, with no text)"
    PDF_PAGE_HEADER = "PDF page numbers, headers and footers skipped"
    PDF_GARBLED_TEXT = "PDF files may be garbled (a wrong ToUnicode map); check with --dry-run, and use OCR if so"

    # Table formats
    NO_HEADER = "tables are read with no header, since the columns were selected by number"
    LINE_ABOVE_HEADER = "lines skipped: they precede a table's header"
    REPEATED_HEADER = "lines skipped: they repeat a table's header"
    UNBALANCED_QUOTES = "tables have unbalanced quotes, so their quotes are read as text"
    LITERAL_QUOTES = "tables have the header's field count on every line, so their quotes are read as text"
    MULTILINE_CELL = "tables have a quoted cell whose lines look like rows; it is read as one cell"
    UNUSED_JSON_KEY = "files have a key {name} outside their list of rows, which is not used"
    SELECTED_SHEET = "rows are read from the sheet {name}"
    HIDDEN_SHEET = "rows skipped: the sheet {name} is hidden"
    UNSELECTED_SHEET = "rows skipped: the sheet {name} is not selected (--split)"
    MISMATCHED_SHEET = "rows skipped: the sheet {name} has different columns"
    IGNORED_SPLIT = "workbooks have only the sheet {name}, which is read regardless of --split"
    ERROR_CELL = "cells contain an error such as #N/A, and are read as empty"
    NON_GREGORIAN_DATE = (
        "dates are displayed in another calendar, such as Jalali, but are read as Gregorian dates "
        "(store them as text to keep them)"
    )
    UNFORMATTED_NUMBER = "numbers are read without their cell format (save as .xlsx to apply it)"

    # Rows and columns
    RECORD_LAYOUT = "records are read as {detail}"
    INFERRED_TEXT_COLUMN = "rows are read as plain text from the column {name}"
    INFERRED_PROMPT_COLUMN = "tables have their prompts read from the column {name}"
    UNUSED_COLUMN = "rows have a column {name}, which is not used"
    UNUSED_ANSWER_CANDIDATE = "rows have a column {name}, which is not used (--answer-column makes it the answer)"
    GENERATED_ANSWER = "tables have 'expected' in addition to --answer-column answer, which may be a model's output"
    EMPTY_ROW = "rows skipped: they are empty"
    ROW_WITHOUT_TEXT = "rows skipped: they have no text"
    ROW_WITHOUT_ANSWER = "rows skipped: they have no answer to train on"
    ROW_WITHOUT_PROMPT = "rows have an answer but no prompt"
    NEGATIVE_EXAMPLE = "rows skipped: {detail} is false"

    # Messages
    TRAILING_TURN = "turns skipped: they follow the last answer that is trained on"
    UNUSED_MESSAGE_KEY = "{detail} turns have a key {name}, which is not used"
    NON_BINARY_WEIGHT = "answers have a weight other than 0 or 1, which counts as 1"
    PARTLY_MASKED_ANSWER = "answers are excluded from the loss, since a span of each is marked as excluded"
    NON_TEXT_PART_TYPE = "message parts skipped: their type {name} is not text"
    NON_TEXT_PART = "message parts skipped: they are not text"
    NON_TEXT_MESSAGE = "messages skipped: their content_type {name} is not text"
    EMPTY_MESSAGE = "messages skipped: they have no text"
    HIDDEN_MESSAGE = "messages skipped: they are hidden, or are tool calls or tool results"
    ABANDONED_BRANCH = "messages skipped: they are on abandoned branches"


class DataWarning(NamedTuple):
    kind: WarningKind
    name: str | None = None  # of a column, key or sheet in the data; None if the kind has none, or names were merged
    detail: str = ""  # one of a small set of values, such as a role

    def format_message(self) -> str:
        name = "of another name" if self.name is None else repr(self.name)
        return self.kind.value.format(name=name, detail=self.detail)


@dataclass
class WarningLog:
    """Counts warnings in the order of their first occurrence. Its size is bounded, whatever the data."""

    counts: Counter[DataWarning] = field(default_factory=Counter)
    file_names: dict[DataWarning, list[str]] = field(default_factory=dict)

    def add(
        self, kind: WarningKind, count: int = 1, *, name: str | None = None, detail: str = "", file_name: str = ""
    ) -> None:
        warning = DataWarning(kind, name and name[:MAX_NAME_LENGTH], detail)
        if len(self.counts) >= MAX_WARNING_COUNT and warning not in self.counts:
            warning = DataWarning(kind, None, detail)
        self.counts[warning] += count
        if file_name:
            file_names = self.file_names.setdefault(warning, [])
            if len(file_names) <= MAX_LISTED_FILES:  # one extra name records that the list is incomplete
                file_names.append(file_name)

    def merge(self, other: WarningLog, file_name: str = "") -> None:
        """Add the counts of `other`, and attribute them to `file_name` if it is given."""
        for warning, count in other.counts.items():
            self.add(warning.kind, count, name=warning.name, detail=warning.detail, file_name=file_name)

    def get_count(self, *kinds: WarningKind) -> int:
        return sum(count for warning, count in self.counts.items() if warning.kind in kinds)

    def format_messages(self) -> list[str]:
        messages = []
        for warning, count in self.counts.items():
            message = f"{count:,} {warning.format_message()}"
            if warning in self.file_names:
                message += f": {format_name_list(self.file_names[warning], MAX_LISTED_FILES)}"
            messages.append(message)
        return messages

    def log_messages(self, data_name: str) -> None:
        for message in self.format_messages():
            log_message(f"{data_name}: {message}")

    def to_json(self) -> list[Any]:
        """Return a JSON value for the cache. It stores each kind by name, so that a message can be reworded."""
        return [
            [warning.kind.name, warning.name, warning.detail, count, self.file_names.get(warning)]
            for warning, count in self.counts.items()
        ]

    @classmethod
    def from_json(cls, entries: list[Any]) -> Self:
        log = cls()
        for kind_name, name, detail, count, file_names in entries:
            warning = DataWarning(WarningKind[kind_name], name, detail)
            log.counts[warning] = count
            if file_names:
                log.file_names[warning] = file_names
        return log


class UnreadableFileError(Exception):
    """A valid file with no extractable text: an error if the user named it, and a warning if it was discovered."""

    def __init__(self, description: str, remedy: str) -> None:
        super().__init__(description, remedy)
        self.description = description  # completes "FILE is ..."
        self.remedy = remedy


def format_name_list(names: list[str], max_count: int) -> str:
    """Join the first `max_count` names, followed by an ellipsis if there are more."""
    return ", ".join(names if len(names) <= max_count else [*names[:max_count], "..."])
