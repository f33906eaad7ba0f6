"""Finds the rows of a task table that duplicate a bounded set of candidate rows, in time linear in the table.

Two rows are duplicates if their prompts have the same key. They are near-duplicates if their answers are equal and
their prompts differ only in a typo or in low-weight words. Words are weighted by inverse document frequency, so the
words of a template have almost no weight, and rows that share only a template are distinct.
"""

import json
import math
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property

from rapidfuzz.distance import OSA

from tinygpt.data.deduplication.duplicates import compute_text_key, extract_prompt
from tinygpt.data.deduplication.spelling import fold_characters, fold_spelling
from tinygpt.data.readers.text import Document

MIN_SHARED_WEIGHT = 0.7  # as a fraction of the larger of the two prompts' total weights
MAX_TYPO_EDITS = 2
MIN_TYPO_PROMPT_LENGTH = 16  # characters
MIN_CONTENT_WORD_WEIGHT = math.log(20)  # a word in more than 1 prompt in 20 is a stop word or part of a template
MAX_POSTINGS = 16  # candidates per (answer, word), which bounds the comparisons per row
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # each character is a word
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W{_UNSPACED_SCRIPTS}]+")
_NUMBER = re.compile(r"\d+")


class TaskRow:
    def __init__(self, document: Document) -> None:
        assert document.messages is not None
        self.document = document
        self.prompt = extract_prompt(document)
        self.answer: str = document.messages[-1]["content"].strip()
        self.key = compute_text_key(fold_spelling(self.prompt))
        self.folded_answer = fold_spelling(self.answer)

    @cached_property
    def words(self) -> list[str]:
        return _WORD.findall(fold_characters(self.prompt).casefold())

    @cached_property
    def label(self) -> str:
        """The class of the row: its answer or, for a JSON object, the fields that are not copied from the prompt."""
        if self.answer.startswith("{"):
            with suppress(ValueError, RecursionError):
                fields = json.loads(self.answer).items()
                return repr(sorted((name, value) for name, value in fields if str(value) not in self.prompt))
        return self.answer


class DuplicateIndex:
    def __init__(self, candidates: list[TaskRow]) -> None:
        self.candidates = candidates
        frequencies = Counter(word for row in candidates for word in set(row.words))
        self.unknown_word_weight = math.log(len(candidates) + 1)
        self.weights = {word: math.log((len(candidates) + 1) / count) for word, count in frequencies.items()}
        self.answers = {row.folded_answer for row in candidates}
        self.indices_by_key = defaultdict[int, list[int]](list)
        self.postings = defaultdict[tuple[str, str], list[int]](list)
        for index, row in enumerate(candidates):
            self.indices_by_key[row.key].append(index)
            for word in self._select_index_words(row):
                if len(self.postings[row.folded_answer, word]) < MAX_POSTINGS:
                    self.postings[row.folded_answer, word].append(index)

    def find_duplicates(self, row: TaskRow) -> set[int]:
        """Return the indices of the candidates of which `row` is a duplicate or a near-duplicate."""
        duplicates = set(self.indices_by_key.get(row.key, ()))
        if row.folded_answer in self.answers:
            indices = {index for word in row.words for index in self.postings.get((row.folded_answer, word), ())}
            duplicates.update(index for index in indices - duplicates if self._is_similar(row, self.candidates[index]))
        return duplicates

    def _sum_weights(self, words: set[str]) -> float:
        return math.fsum(self.weights.get(word, self.unknown_word_weight) for word in words)

    def _select_index_words(self, row: TaskRow) -> list[str]:
        """Prefix filtering: a similar prompt must contain one of these, the rarest words. One extra covers a typo."""
        words = sorted(set(row.words), key=lambda word: (-self.weights[word], word))
        missing_weight_limit = (1 - MIN_SHARED_WEIGHT) * self._sum_weights(set(words))
        for count, word in enumerate(words, start=1):
            missing_weight_limit -= self.weights[word]
            if missing_weight_limit < 0:
                return words[: count + 1]
        return words

    def _is_similar(self, first: TaskRow, second: TaskRow) -> bool:
        first_words, second_words = set(first.words), set(second.words)
        total_weight = max(self._sum_weights(first_words), self._sum_weights(second_words))
        if self._sum_weights(first_words & second_words) >= MIN_SHARED_WEIGHT * total_weight:
            return True
        if _differ_by_typo(first.words, second.words):
            return True
        return _differ_by_typo(self._select_content_words(first), self._select_content_words(second))

    def _select_content_words(self, row: TaskRow) -> list[str]:
        return [word for word in row.words if self.weights.get(word, math.inf) >= MIN_CONTENT_WORD_WEIGHT]


def _differ_by_typo(first_words: list[str], second_words: list[str]) -> bool:
    first, second = " ".join(first_words), " ".join(second_words)
    return (
        len(first) >= MIN_TYPO_PROMPT_LENGTH
        and OSA.distance(first, second, score_cutoff=MAX_TYPO_EDITS) <= MAX_TYPO_EDITS
        and _NUMBER.findall(first) == _NUMBER.findall(second)
    )
