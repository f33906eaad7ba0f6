"""Splits a corpus into training and validation data, with no leakage from one to the other."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tinygpt.console import format_quantity, log_message, open_progress_bar
from tinygpt.data.corpus import Block, Corpus, check_read_options, choose_block_size, split_into_blocks
from tinygpt.data.deduplication.duplicates import MIN_REPEAT_LENGTH, SpanRemover, compute_text_key, extract_prompt
from tinygpt.data.deduplication.spelling import fold_spelling
from tinygpt.data.readers.formats import is_archive, is_workbook
from tinygpt.data.readers.text import Document
from tinygpt.errors import TinyGPTError
from tinygpt.options import TrainOptions
from tinygpt.storage.atomic import read_json, write_json
from tinygpt.storage.cache import get_or_create_entry, make_entry_name
from tinygpt.storage.migrations import FORMAT_VERSION, SplitRules, get_split_rules
lazy from tinygpt.data.deduplication.leaks import count_copies, find_shared_spans, remove_verbatim_blocks
lazy from tinygpt.data.task_split import remove_duplicated_rows, select_validation_groups

MIN_CORPUS_BYTES = 1000
MIN_CONVERSATIONS = 4
VALIDATION_FRACTION = 0.03
MAX_VALIDATION_BYTES = 2**21
MIN_LEAK_LENGTH = 40  # characters
LONG_ANSWER_LENGTH = 100  # characters
LONG_SENTENCE_LENGTH = 60  # characters
MAX_WITHHELD_FRACTION = 0.15  # of the training text, removed because it duplicates the validation text
MAX_GROUP_FRACTION = 0.35  # of the rows; a key that more rows share belongs to a template
HIGH_REPEAT_FRACTION = 0.2  # of the corpus; above it, the corpus consists of drafts of one text
MIN_RETAINED_FRACTION = 0.4  # of the validation candidates, after leaks are removed
# A table with so few distinct rows, each repeated so often, is meant to be memorized. None of its rows is held out.
SMALL_TABLE_ROWS = 30
SMALL_TABLE_MIN_COPIES = 10
_SENTENCE_END = re.compile(r"[.!?؟。]\s|\n")


@dataclass
class HeldOut:
    """The validation blocks, and the duplicates of them that are excluded from training."""

    blocks: list[Block]
    keys: list[int] = field(default_factory=list)  # of the excluded rows and short documents
    spans: list[tuple[int, int]] = field(default_factory=list)  # excluded from the training text
    leaked_characters: int = 0  # removed from validation
    withheld_characters: int = 0  # removed from training


class Splits:
    """Streams the training blocks, and holds the validation blocks in `held_out`.

    `split_into_blocks` gives each block a sampling key in [0, 1). Without --val, the blocks whose key is below
    `validation_fraction` are the validation candidates.
    """

    def __init__(self, data: Any, options: TrainOptions, version: int = FORMAT_VERSION) -> None:
        """`version` is the run's format version, which selects its `SplitRules`."""
        self.rules = rules = get_split_rules(version)
        options = replace(options, separator=rules.separator or options.separator)
        self.corpus, self.validation_corpus = _open_corpora(data, options, self.rules)
        if rules.refuses_unused_options:
            check_read_options(options, *filter(None, (self.corpus, self.validation_corpus)))
        self.stats = stats = self.corpus.stats
        self._check_corpora()
        if stats.task_outlier_count:
            log_message(
                f"{self.corpus.name} is read as chat data, not as a task, since {stats.task_outlier_count:,} of its "
                f"{stats.document_count:,} rows have reasoning, tools or several turns. For the task recipe and its "
                "accuracy, remove those rows, or select the pair with --prompt-column and --answer-column."
            )

        self.removes_repeats = rules.cuts_repeats and not options.keep_duplicates
        self.character_count = stats.character_count
        if self.removes_repeats:
            self.character_count -= stats.repeated_character_count
        self.byte_count = stats.estimate_byte_count(self.character_count)
        self.block_size = (rules.compute_block_size or choose_block_size)(self.character_count)
        if self.validation_corpus:
            self.validation_fraction = 0.0
            self.digest = stats.digest + self.validation_corpus.stats.digest
        else:
            self.validation_fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_BYTES / self.byte_count)
            self.digest = stats.digest
        self.is_training_fixed = rules.is_training_fixed or self.validation_corpus is not None
        self.is_stratified = stats.is_task and rules.is_stratified and not self.is_training_fixed
        self.cache_key = (
            self.digest,
            self.removes_repeats,
            rules.is_training_fixed,
            self.is_stratified,
            rules.folds_spelling,
        )
        self._check_validation_exists()

    def _check_corpora(self) -> None:
        name = self.corpus.name
        stats = self.stats
        if stats.is_chat:
            if stats.document_count < MIN_CONVERSATIONS:
                raise TinyGPTError(
                    f"{name} holds {stats.document_count} conversations. Training needs at least {MIN_CONVERSATIONS}."
                )
        elif stats.byte_count < MIN_CORPUS_BYTES:
            raise TinyGPTError(
                f"{name} holds {stats.byte_count} bytes of text. Training needs at least {MIN_CORPUS_BYTES:,}."
            )
        if self.validation_corpus is None:
            return
        if not self.validation_corpus.stats.byte_count:
            raise TinyGPTError(f"--val {self.validation_corpus.name} holds no text.")
        if self.validation_corpus.stats.is_chat != stats.is_chat:
            raise TinyGPTError("The training data and --val must both be conversations, or both be plain text.")

    def _check_validation_exists(self) -> None:
        if self.validation_corpus is None:
            if not any(sampling_key == 0 for sampling_key, _ in self._iter_blocks()):
                raise TinyGPTError(
                    f"{self.corpus.name} is too short to split into training and validation data. "
                    "Provide at least 400 characters."
                )
        elif not self.held_out.blocks and self.rules.refuses_empty_validation:
            raise TinyGPTError(
                "All of --val is also in the training data. Pass other text or, for a Hub dataset, --val-split."
            )

    def iter_documents(self) -> Iterator[Document]:
        documents = self.corpus.read_deduplicated_documents() if self.removes_repeats else self.corpus.read_documents()
        return map(_add_blank_prompt, documents) if self.stats.is_task else documents

    def _iter_blocks(self) -> Iterator[tuple[float, Block]]:
        return split_into_blocks(self.iter_documents(), self.block_size)

    def _compute_key(self, text: str) -> int:
        return compute_text_key(fold_spelling(text) if self.rules.folds_spelling else text)

    def _compute_keys(self, document: Document) -> list[int]:
        """Return the keys of a row or a short document. Two that share a key are duplicates. Long text has none."""
        if not document.messages:
            is_short = self.stats.short_document_count and len(document.text) < MIN_REPEAT_LENGTH
            return [self._compute_key(document.text)] if is_short else []
        keys = [self._compute_key(extract_prompt(document) if self.stats.prompts_identify_rows else document.text)]
        answer = document.messages[-1]["content"]
        # A memorized long answer leaks under any wording of its prompt.
        if len(answer) > LONG_ANSWER_LENGTH and not self.is_stratified:
            keys.append(self._compute_key(answer))
            # A small edit leaves at least one of the two longest sentences unchanged.
            sentences = sorted(_SENTENCE_END.split(answer), key=len)[-2:]
            keys += [self._compute_key(sentence) for sentence in sentences if len(sentence) > LONG_SENTENCE_LENGTH]
        return keys

    def _iter_blocks_excluding(self, held_out: HeldOut) -> Iterator[tuple[float, Block]]:
        """Yield the blocks without `held_out`. A candidate row that was rejected for validation is included."""
        excluded_keys = set(held_out.keys)
        remove_spans = SpanRemover(held_out.spans, min_fragment_length=0)
        for sampling_key, block in self._iter_blocks():
            if sampling_key < self.validation_fraction:
                block = [] if self.is_training_fixed else list(filter(self._compute_keys, block))
            if excluded_keys:
                block = [document for document in block if excluded_keys.isdisjoint(self._compute_keys(document))]
            remainders = []
            for document in block:
                remainder = remove_spans(document)
                if remainder.text or not document.text:
                    remainders.append(remainder)
            if remainders:
                yield sampling_key, remainders

    def _iter_training_candidates(self, held_out: HeldOut) -> Iterator[Block]:
        return (block for _, block in self._iter_blocks_excluding(held_out))

    def iter_training_blocks(self, max_bytes: int, progress_title: str) -> Iterator[Block]:
        """Yield the training blocks or, if they exceed `max_bytes`, an evenly spaced sample of about that size."""
        sampling_key_limit = self.validation_fraction + max_bytes / self.byte_count
        has_exclusions = self.held_out.blocks or self.is_training_fixed or (self.stats.is_task and self.held_out.keys)
        blocks = self._iter_blocks_excluding(self.held_out) if has_exclusions else self._iter_blocks()
        read_characters = 0
        with open_progress_bar(progress_title) as update:
            for sampling_key, block in blocks:
                read_characters += _count_characters([block])
                if sampling_key < sampling_key_limit:
                    update(read_characters / self.character_count, self._format_size(read_characters))
                    yield block

    @cached_property
    def held_out(self) -> HeldOut:
        def write_entry(directory: Path) -> None:
            write_json(directory / "held_out.json", vars(self._select_held_out()))

        entry_directory = get_or_create_entry(make_entry_name("held-out", self.cache_key), write_entry)
        fields = read_json(entry_directory / "held_out.json")
        fields["blocks"] = [[Document(*values) for values in block] for block in fields["blocks"]]
        return HeldOut(**fields)

    def _select_held_out(self) -> HeldOut:
        if self.is_stratified:
            return self._select_task_rows()
        candidates = self._sample_validation_candidates()
        held_out = self._remove_duplicate_rows(candidates) if self.stats.short_document_count else HeldOut(candidates)
        if held_out.blocks and not self.stats.is_chat:
            held_out = self._remove_shared_spans(held_out)
        if held_out.blocks and self.stats.is_task:
            validation_rows = [row for block in held_out.blocks for row in block]
            training_rows = (row for block in self._iter_training_candidates(held_out) for row in block)
            held_out.blocks = [[row] for row in remove_duplicated_rows(validation_rows, training_rows)]
        held_out.leaked_characters = _count_characters(candidates) - _count_characters(held_out.blocks)
        return held_out

    def _sample_validation_candidates(self) -> list[Block]:
        if self.validation_corpus:
            fraction = MAX_VALIDATION_BYTES / self.validation_corpus.stats.byte_count
            blocks = self.validation_corpus.read_blocks()
        else:
            fraction = self.validation_fraction
            blocks = self._iter_blocks()
        return [block for sampling_key, block in blocks if sampling_key < fraction]

    def _select_task_rows(self) -> HeldOut:
        if self._needs_all_rows():
            return HeldOut([])
        groups = select_validation_groups(self.iter_documents, self.stats.document_count)
        blocks = [[group.row.document] for group in groups]
        keys = sorted({key for group in groups for key, _ in group.members})
        removed_characters = sum(group.character_count for group in groups)
        return HeldOut(blocks, keys, withheld_characters=removed_characters - _count_characters(blocks))

    def _needs_all_rows(self) -> bool:
        distinct_count = self.stats.distinct_short_document_count
        is_repeated = distinct_count * SMALL_TABLE_MIN_COPIES <= self.stats.short_document_count
        return distinct_count < SMALL_TABLE_ROWS and is_repeated

    def _remove_duplicate_rows(self, candidates: list[Block]) -> HeldOut:
        """Keep the candidate rows that have no duplicate in training.

        If that leaves too few, hold out some of the others together with all of their duplicates.
        """
        training = (block for sampling_key, block in self._iter_blocks() if sampling_key >= self.validation_fraction)
        copies_by_key = count_copies(candidates, training, self._compute_keys)
        max_group_size = MAX_GROUP_FRACTION * self.stats.short_document_count
        keys_by_text = {}
        for block in candidates:
            for document in block:
                if keys := self._compute_keys(document):
                    answer_keys = [key for key in keys[1:] if copies_by_key[key] < max_group_size]
                    keys_by_text[document.text] = [keys[0], *answer_keys]
        copies_by_text = {text: max(copies_by_key[key] for key in keys) for text, keys in keys_by_text.items()}

        selected = {text for text, copy_count in copies_by_text.items() if not copy_count}
        can_withhold = not (self.is_training_fixed or self._needs_all_rows())
        if can_withhold and len(selected) < MIN_RETAINED_FRACTION * len(keys_by_text):
            removed_count = len(selected)
            for text in sorted(keys_by_text.keys() - selected, key=keys_by_text.__getitem__):
                if removed_count < len(keys_by_text) and copies_by_text[text] < max_group_size:
                    selected.add(text)
                    removed_count += copies_by_text[text] + 1

        rejected = keys_by_text.keys() - selected
        blocks = [[document for document in block if document.text not in rejected] for block in candidates]
        keys = [] if self.is_training_fixed else sorted({key for text in selected for key in keys_by_text[text]})
        withheld_characters = sum(copies_by_text[text] * len(text) for text in selected)
        return HeldOut(list(filter(None, blocks)), keys, withheld_characters=withheld_characters)

    def _remove_shared_spans(self, held_out: HeldOut) -> HeldOut:
        """Remove the spans that both splits contain: from validation or, if too little would remain, from training."""
        stats = self.stats
        candidates = held_out.blocks
        candidate_characters = _count_characters(candidates)
        validation_spans, training_spans = find_shared_spans(
            candidates, self._iter_training_candidates(held_out), self.character_count, MIN_LEAK_LENGTH
        )
        cleaned_blocks = _remove_spans(candidates, validation_spans)
        if _count_characters(cleaned_blocks) >= MIN_RETAINED_FRACTION * candidate_characters:
            return replace(held_out, blocks=cleaned_blocks)

        # If the shared spans are a small fraction of training, they are copies and can be held out too.
        leaked_characters = sum(end - start for start, end in validation_spans)
        copied_characters = sum(end - start for start, end in training_spans)
        is_repetitive = stats.repeated_character_count > HIGH_REPEAT_FRACTION * stats.character_count
        has_drafts = is_repetitive and not self.removes_repeats
        if has_drafts:
            max_copied_fraction = 1 - MIN_RETAINED_FRACTION
        else:
            max_copied_fraction = MAX_WITHHELD_FRACTION * leaked_characters / candidate_characters
        are_copies = copied_characters < max_copied_fraction * self.character_count
        has_mostly_long_documents = 2 * stats.short_document_count <= stats.document_count
        if are_copies and not self.is_training_fixed and has_mostly_long_documents:
            withheld_characters = held_out.withheld_characters + copied_characters
            return replace(held_out, spans=training_spans, withheld_characters=withheld_characters)
        # --val is not a sample of the corpus, so a template can be distinguished from a leak only in short documents.
        if are_copies or has_drafts or (self.validation_corpus and not stats.short_document_count):
            return replace(held_out, blocks=cleaned_blocks)
        # The shared spans occur throughout training. They are a template, which unseen text would also contain.
        return replace(held_out, blocks=remove_verbatim_blocks(candidates, self._iter_training_candidates(held_out)))

    def _format_size(self, character_count: int) -> str:
        return format_quantity(self.stats.estimate_byte_count(character_count), "B")

    def describe_duplicates(self) -> list[str]:
        """Return messages about duplicates and their handling. They quote no data, so a model card can include them."""
        stats = self.stats
        held_out = self.held_out
        messages = []
        if stats.repeated_spans:
            size = self._format_size(stats.repeated_character_count)
            handling = "is trained on once (--keep-duplicates keeps it)" if self.removes_repeats else "is kept"
            messages.append(f"{size} repeats long spans of earlier text, and {handling}.")
        duplicate_count = stats.short_document_count - stats.distinct_short_document_count
        if duplicate_count > 0:
            unit = "rows" if stats.is_chat else "short documents"
            messages.append(f"{duplicate_count:,} of {stats.short_document_count:,} {unit} are duplicates of others.")
        if not held_out.blocks:
            return [*messages, "All validation candidates also occur in the training text, so this run has no score."]
        if held_out.leaked_characters:
            size = self._format_size(held_out.leaked_characters)
            messages.append(f"Validation excludes {size} that overlaps the training text.")
        if held_out.withheld_characters:
            size = self._format_size(held_out.withheld_characters)
            messages.append(f"Training excludes {size} that duplicates the validation text.")
        return messages


def _open_corpora(data: Any, options: TrainOptions, rules: SplitRules) -> tuple[Corpus, Corpus | None]:
    """Return the training corpus, without the files of --val, and the corpus of --val."""
    if options.val is None:
        return Corpus(data, options, combines_splits=rules.combines_split_files), None
    val_split = options.val_split or options.split
    val_options = replace(options, split=val_split, answer_file=options.val_answer_file)
    if rules.refuses_ambiguous_validation and not options.val_split and val_split == TrainOptions.split:
        val_options = replace(val_options, split=None)  # so that a workbook's training sheet is not taken by default
    validation_corpus = Corpus(options.val, val_options, combines_splits=rules.combines_split_files)
    excluded_files = validation_corpus.files
    if val_split != options.split:  # one workbook or archive can contain both splits
        excluded_files = [file for file in excluded_files if not (is_workbook(file) or is_archive(file))]
    return Corpus(data, options, excluded_files, rules.combines_split_files), validation_corpus


def _add_blank_prompt(row: Document) -> Document:
    """Give a task row that has no user turn an empty one, which is how generation renders a blank prompt."""
    *context, answer = row.messages or []
    if any(message["role"] == "user" for message in context):
        return row
    return row._replace(messages=[*context, {"role": "user", "content": ""}, answer])


def _remove_spans(blocks: list[Block], spans: list[tuple[int, int]]) -> list[Block]:
    """Return `blocks` without `spans`, and without the documents and blocks that become empty."""
    remover = SpanRemover(spans)
    remainders = ([document for document in map(remover, block) if document.text] for block in blocks)
    return list(filter(None, remainders))


def _count_characters(blocks: list[Block]) -> int:
    return sum(len(document.text) for block in blocks for document in block)
