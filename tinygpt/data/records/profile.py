"""Statistics of a table's columns over all of its rows, so that column selection does not depend on row order."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from tinygpt.data.conversations.messages import contains_messages, parse_feedback
from tinygpt.data.records.cells import EMPTY_CELLS, Row, is_string_list

TEXT_COLUMNS = ("text", "content")
MAX_CLASS_COUNT = 100
MAX_INVALID_FEEDBACK_FRACTION = 0.05  # above this, `label` is a class, not feedback with a few typos
MIN_CLASS_AGREEMENT = 0.8  # above this, `label` may be a class index with a few errors
_LETTER = re.compile(r"[^\W\d_]")


@dataclass
class ColumnProfile:
    non_empty_count: int = 0
    text_length: int = 0  # characters, in cells that contain a letter
    has_lines: bool = False
    has_messages: bool = False
    has_objects: bool = False  # a cell is a list of objects
    nested_example: Any = None
    counts_by_value: dict[str, Counter[bool]] = field(default_factory=dict)  # of positive and negative labels

    def add_cell(self, cell: Any) -> None:
        self.non_empty_count += 1
        if isinstance(cell, list | dict):
            self.nested_example = self.nested_example or cell
            self.has_messages |= contains_messages(cell)
            self.has_objects |= isinstance(cell, list) and isinstance(cell[0], dict)
            if is_string_list(cell):
                self.has_lines = True
                cell = "".join(cell)
        if isinstance(cell, str) and _LETTER.search(cell):
            self.text_length += len(cell)

    def add_feedback(self, value: str, is_positive: bool) -> None:
        if len(self.counts_by_value) <= MAX_CLASS_COUNT:
            self.counts_by_value.setdefault(value, Counter())[is_positive] += 1

    @property
    def has_classes(self) -> bool:
        """Whether the rows with a binary label have a few repeated values."""
        return 0 < len(self.counts_by_value) <= min(MAX_CLASS_COUNT, self.non_empty_count / 2)

    def compute_agreement(self, is_positive: bool) -> float:
        """Return the fraction of the rows labeled `is_positive` whose value has that label in most of its rows."""
        all_counts = self.counts_by_value.values()
        majority_count = sum(counts[is_positive] for counts in all_counts if 2 * counts[is_positive] > counts.total())
        return majority_count / max(sum(counts[is_positive] for counts in all_counts), 1)


class TableProfile:
    def __init__(self) -> None:
        self.columns: dict[str, ColumnProfile] = defaultdict(ColumnProfile)
        self.row_count = 0
        self.has_record_layout = False
        self.is_model_output = False  # the file is known to come from `generate --out`
        self.has_several_texts = False  # a row has a value in more than one of TEXT_COLUMNS
        self.feedback_counts = Counter[str]()  # values of the column `label` that can be binary feedback
        self.other_label_count = 0
        self.has_class_numbers = False  # `label` has an integer above 1
        self.names_before_answer: set[str] = set()  # non-empty columns that precede `answer` in some row
        self.names_equal_to_answer: set[str] = set()  # those that also equal it in some row

    def add_row(self, row: Row) -> None:
        self.row_count += 1
        text_count = 0
        for name, cell in row.items():
            column = self.columns[name]
            if cell in EMPTY_CELLS:
                continue
            column.add_cell(cell)
            text_count += name.lower() in TEXT_COLUMNS
            if name.lower() == "label":
                self._add_label(cell, row)
        self.has_several_texts |= text_count > 1
        if "answer" in row:
            for name in takewhile(lambda name: name != "answer", row):
                if row[name] not in EMPTY_CELLS:
                    self.names_before_answer.add(name)
                    if str(row[name]) == str(row["answer"]):
                        self.names_equal_to_answer.add(name)

    def _add_label(self, label: Any, row: Row) -> None:
        text = str(label).strip().lower()
        if (is_positive := parse_feedback(label)) is None:
            self.other_label_count += 1
            self.has_class_numbers |= text.removesuffix(".0").isdecimal()
            return
        self.feedback_counts[text] += 1
        for name, cell in row.items():
            if cell not in EMPTY_CELLS:
                self.columns[name].add_feedback(str(cell), is_positive)

    def is_label_feedback(self, answer_names: list[str]) -> bool:
        """Return whether `label` marks answers as good or bad, and is not a class whose 0 would drop rows."""
        if self.has_class_numbers or {"-1", "0"} <= self.feedback_counts.keys():
            return False
        if self.other_label_count > MAX_INVALID_FEEDBACK_FRACTION * self.feedback_counts.total():
            return False
        return not any(map(self._is_encoded_by_label, answer_names))

    def may_be_label_class(self, answer_name: str) -> bool:
        """Return whether a `label` that can be feedback can also be the class of the column `answer_name`."""
        column = self.columns[answer_name]
        is_kto_layout = answer_name.lower() == "completion" and self._has_boolean_labels
        if is_kto_layout or not column.has_classes:
            return False
        return min(column.compute_agreement(True), column.compute_agreement(False)) >= MIN_CLASS_AGREEMENT

    @property
    def _has_boolean_labels(self) -> bool:
        return self.feedback_counts.keys() <= {"true", "false"}

    def _is_encoded_by_label(self, name: str) -> bool:
        """Return whether the column holds a few repeated classes, each of which always has the same label."""
        column = self.columns[name]
        value_counts = column.counts_by_value.items()
        if not value_counts or any(len(counts) > 1 for _, counts in value_counts):
            return False
        if all(parse_feedback(value) in counts for value, counts in value_counts):
            return True
        return column.has_classes and not self._has_boolean_labels
