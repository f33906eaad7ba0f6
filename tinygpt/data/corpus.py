"""A corpus as a repeatable stream of documents, its statistics, and its division into blocks."""

import hashlib
import json
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tinygpt.console import format_quantity, log_message, open_progress_bar
from tinygpt.data.deduplication.duplicates import (
    MIN_REPEAT_LENGTH,
    DistinctCounter,
    RepeatFinder,
    SpanRemover,
    compute_text_key,
    extract_prompt,
)
from tinygpt.data.readers.aligned import find_aligned_files, open_aligned_table
from tinygpt.data.readers.dispatch import check_options_apply, read_file, select_files
from tinygpt.data.readers.formats import TableFormat, get_file_format
from tinygpt.data.readers.sources import MAX_LISTED_SOURCES, Sources, find_sources
from tinygpt.data.readers.split_names import DEFAULT_SPLIT
from tinygpt.data.readers.table_formats.in_memory import load_hub_dataset, read_dataset_rows, read_in_memory_rows
from tinygpt.data.readers.tables import Table, open_table_file
from tinygpt.data.readers.text import Document, Message, split_document
from tinygpt.data.records.rows import read_table_documents
from tinygpt.data.warnings import MAX_LISTED_FILES, WarningKind, WarningLog, format_name_list
from tinygpt.errors import TinyGPTError
from tinygpt.options import ReadOptions, to_string_list
from tinygpt.storage.atomic import IS_WINDOWS, compute_checksum, read_json, write_json
from tinygpt.storage.cache import get_or_create_entry, make_entry_name

TARGET_BLOCK_COUNT = 300  # enough for a few percent of the blocks to cover the whole corpus
MIN_BLOCK_SIZE = 64  # characters
MAX_BLOCK_SIZE = 8192
SMALL_CORPUS_BLOCK_SIZE = 256  # takes precedence over TARGET_BLOCK_COUNT, down to SMALL_CORPUS_BLOCK_COUNT blocks
SMALL_CORPUS_BLOCK_COUNT = 30
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2

# Limits on means over the rows.
MAX_TASK_ANSWER_LENGTH = 200  # characters; longer answers are prose, for which exact match is meaningless
MAX_WORD_PROMPT_LENGTH = 32  # characters
MAX_WORD_PROMPT_WORDS = 3
MAX_ANSWERS_PER_PROMPT = 10  # with this many ("Write a poem"), the prompt does not determine the answer

PROGRESS_INTERVAL_BYTES = 2**22
_DOCUMENT_TERMINATOR = b"\xff"  # never occurs in UTF-8

Block = list[Document]


@dataclass(frozen=True)
class CorpusStats:
    """Statistics of the decoded text, so a BOM, CRLF or a new file name changes nothing.

    A short document is a conversation, or a whole document of fewer than MIN_REPEAT_LENGTH characters.
    """

    digest: str
    byte_count: int
    character_count: int
    document_count: int
    is_chat: bool
    repeated_spans: list[tuple[int, int]] = field(default_factory=list)  # offsets into the long documents only
    short_document_count: int = 0
    distinct_short_document_count: int = 0
    distinct_prompt_count: int = 0
    duplicate_character_count: int = 0  # in the second and later copies of short documents
    pair_count: int = 0  # rows with one prompt and one plain answer
    blank_prompt_count: int = 0  # rows with one plain answer and no prompt
    prompt_character_count: int = 0  # this and the next two are totals over the pairs
    prompt_word_count: int = 0
    answer_character_count: int = 0
    warnings: WarningLog = field(default_factory=WarningLog)

    @property
    def has_unused_columns(self) -> bool:
        return self.warnings.get_count(WarningKind.UNUSED_COLUMN, WarningKind.UNUSED_ANSWER_CANDIDATE) > 0

    @property
    def prompts_identify_rows(self) -> bool:
        return self.distinct_prompt_count > max(self.distinct_short_document_count / MAX_ANSWERS_PER_PROMPT, 1)

    @property
    def is_task(self) -> bool:
        """Whether each row is a prompt with one short correct answer."""
        has_short_answers = self.answer_character_count <= MAX_TASK_ANSWER_LENGTH * self.pair_count
        has_only_pairs = self.pair_count + self.blank_prompt_count == self.document_count
        has_prompts = self.pair_count > self.blank_prompt_count
        return has_only_pairs and has_prompts and has_short_answers and self.prompts_identify_rows

    @property
    def task_outlier_count(self) -> int:
        """The number of rows that are not pairs, if they are a minority without which the data would be a task."""
        outlier_count = self.document_count - self.pair_count - self.blank_prompt_count
        has_task_majority = replace(self, document_count=self.document_count - outlier_count).is_task
        return outlier_count if has_task_majority and outlier_count < self.pair_count else 0

    @property
    def has_word_prompts(self) -> bool:
        has_short_prompts = self.prompt_character_count <= MAX_WORD_PROMPT_LENGTH * self.pair_count
        return has_short_prompts and self.prompt_word_count <= MAX_WORD_PROMPT_WORDS * self.pair_count

    @cached_property
    def repeated_character_count(self) -> int:
        return sum(end - start for start, end in self.repeated_spans)

    @property
    def distinct_character_count(self) -> int:
        return max(self.character_count - self.repeated_character_count - self.duplicate_character_count, 1)

    def estimate_byte_count(self, character_count: int) -> int:
        return round(character_count * self.byte_count / self.character_count)

    def save(self, file: Path) -> None:
        values = {stats_field.name: getattr(self, stats_field.name) for stats_field in fields(self)}
        write_json(file, values | {"warnings": self.warnings.to_json()})

    @classmethod
    def load(cls, file: Path) -> CorpusStats:
        values = read_json(file)
        values["warnings"] = WarningLog.from_json(values["warnings"])
        return cls(**values)


def get_source_names(data: Any) -> list[str] | None:
    """Return the paths and Hub names in `data`, or None if it is in-memory rows."""
    items = data if isinstance(data, list | tuple) else [data]
    return to_string_list(data) if all(isinstance(item, str | os.PathLike) for item in items) else None


def open_file(file: Path, options: ReadOptions) -> Table | Path:
    """Return a `Table` for a file in a table format, and otherwise the path itself."""
    file_format = get_file_format(file)
    return open_table_file(file, file_format, options) if isinstance(file_format, TableFormat) else file


class Corpus:
    def __init__(
        self, data: Any, options: ReadOptions, excluded_files: Sequence[Path] = (), combines_splits: bool = False
    ) -> None:
        """With `combines_splits`, the files of every split are read from a directory or an archive."""
        self.options = options
        self.combines_splits = combines_splits
        names = get_source_names(data)
        if names is None and (isinstance(data, Iterator) or not isinstance(data, Iterable)):
            raise TinyGPTError(f"Data is paths, a Dataset, a data frame or a list of rows, not {reprlib.repr(data)}.")
        self.rows = data if names is None else None
        self.name = "the data" if names is None else format_name_list(names, MAX_LISTED_FILES)
        sources = Sources() if names is None else find_sources(names, excluded_files)
        named_paths = {Path(os.path.expanduser(name)) for name in names or ()}
        selection_warnings = WarningLog()
        self.files = select_files(sources.files, options, selection_warnings, combines_splits, named_paths)
        self.has_split_files = len(self.files) < len(sources.files)
        selection_warnings.log_messages(self.name)
        if options.answer_file is not None:
            if sources.hub_names:
                raise TinyGPTError(f"--answer-file does not apply to the Hub dataset {sources.hub_names[0]}.")
            self.files = find_aligned_files(self.files, options.answer_file)
        self.hub_datasets = {
            name: load_hub_dataset(name, options.subset, options.split or DEFAULT_SPLIT, options.data_revision)
            for name in sources.hub_names
        }
        self._fingerprint = self._compute_fingerprint()
        if skipped_names := list(map(str, sources.skipped_paths)):
            listed_names = format_name_list(skipped_names, MAX_LISTED_SOURCES)
            log_message(f"Skipped {len(skipped_names)} (hidden, not text, or a model directory): {listed_names}")

    def _compute_fingerprint(self) -> str:
        """Return a hash of the options and the file metadata. It includes ctime, which an editor cannot restore."""
        statuses = ((file.absolute(), file.stat()) for file in self.files)
        return make_entry_name(
            "corpus-stats",
            [
                (file, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
                for file, status in statuses
            ],
            [dataset._fingerprint for dataset in self.hub_datasets.values()],
            [getattr(self.options, option.name) for option in fields(ReadOptions)],
            self.combines_splits,
        )

    @cached_property
    def sources(self) -> list[Table | Path]:
        """The sources in reading order. They are cached, so that each table is profiled once for all passes."""
        options = self.options
        if options.answer_file is not None:
            return [open_aligned_table(self.files, options)]
        sources = [open_file(file, options) for file in self.files]
        sources += map(self._open_hub_table, self.hub_datasets)
        if self.rows is not None:
            sources.append(Table(self.name, lambda _: read_in_memory_rows(self.rows), options))
        return sources

    def _open_hub_table(self, name: str) -> Table:
        return Table(name, lambda _: read_dataset_rows(self.hub_datasets[name]), self.options)

    def read_documents(self, warnings: WarningLog | None = None) -> Iterator[Document]:
        warnings = warnings or WarningLog()
        for source in self.sources:
            if isinstance(source, Table):
                yield from read_table_documents(source, warnings)
            else:
                yield from read_file(source, self.options, warnings, self.combines_splits)
        if self._compute_fingerprint() != self._fingerprint:
            raise TinyGPTError(f"{self.name} changed while it was being read. Run the command again.")

    @cached_property
    def stats(self) -> CorpusStats:
        """The statistics. The first access logs the readers' warnings."""
        # In-memory rows have no fingerprint, so their statistics are not cached.
        stats = self._load_cached_stats() if self.rows is None else self._compute_stats()
        stats.warnings.log_messages(self.name)
        return stats

    def _load_cached_stats(self) -> CorpusStats:
        entry_name = self._fingerprint
        if IS_WINDOWS:  # it has no ctime, so only a checksum detects an edit that preserves the size and mtime
            entry_name = make_entry_name("corpus-stats", self._fingerprint, *map(compute_checksum, self.files))
        entry = get_or_create_entry(entry_name, lambda directory: self._compute_stats().save(directory / "stats.json"))
        return CorpusStats.load(entry / "stats.json")

    def _compute_stats(self) -> CorpusStats:
        digest = hashlib.sha256()
        byte_count = character_count = document_count = short_document_count = short_character_count = 0
        has_conversations = has_plain_text = False
        warnings = WarningLog()
        repeat_finder = RepeatFinder()
        distinct_documents = DistinctCounter()
        distinct_prompts = DistinctCounter()
        pair_counts = Counter[str]()  # by CorpusStats field
        file_byte_count = sum(file.stat().st_size for file in self.files) + 1
        with open_progress_bar("Reading") as update_progress:
            for document, is_short in _mark_short_documents(self.read_documents(warnings)):
                text, ends_document, messages, tools = document[:4]
                encoded = text.encode()
                if messages:
                    digest.update(json.dumps([messages, tools] if tools else messages).encode())
                else:
                    digest.update(encoded)
                if ends_document:
                    digest.update(_DOCUMENT_TERMINATOR)
                    document_count += 1
                if byte_count % PROGRESS_INTERVAL_BYTES + len(encoded) >= PROGRESS_INTERVAL_BYTES:
                    update_progress(min(byte_count / file_byte_count, 1), format_quantity(byte_count, "B"))
                byte_count += len(encoded)
                character_count += len(text)
                has_conversations |= messages is not None
                has_plain_text |= messages is None
                if is_short:
                    short_document_count += 1
                    short_character_count += len(text)
                    distinct_documents.add(compute_text_key(text), len(text))
                else:
                    repeat_finder.add(text)
                if messages:
                    prompt = extract_prompt(document)
                    distinct_prompts.add(compute_text_key(prompt))
                    if not tools:
                        _count_pair(messages, prompt, pair_counts)
        if has_conversations and has_plain_text:
            raise TinyGPTError(f"{self.name} mixes conversations and plain text. Give one kind at a time.")
        return CorpusStats(
            digest=digest.hexdigest(),
            byte_count=byte_count,
            character_count=character_count,
            document_count=document_count,
            is_chat=has_conversations,
            repeated_spans=repeat_finder.find_repeated_spans() if character_count > short_character_count else [],
            short_document_count=short_document_count,
            distinct_short_document_count=min(distinct_documents.count, short_document_count),
            distinct_prompt_count=distinct_prompts.count,
            duplicate_character_count=max(short_character_count - distinct_documents.total_size, 0),
            warnings=warnings,
            **pair_counts,
        )

    def read_deduplicated_documents(self) -> Iterator[Document]:
        """Yield the documents without `stats.repeated_spans`."""
        remove_spans = SpanRemover(self.stats.repeated_spans)
        is_inside_document = False
        for document, is_short in _mark_short_documents(self.read_documents()):
            remainder = document if is_short else remove_spans(document)
            if remainder.text or (is_inside_document and remainder.ends_document):
                is_inside_document = not remainder.ends_document
                yield remainder

    def read_blocks(self) -> Iterator[tuple[float, Block]]:
        """Yield the blocks of the whole corpus, including repeated spans."""
        return split_into_blocks(self.read_documents(), choose_block_size(self.stats.character_count))


def _count_pair(messages: list[Message], prompt: str, counts: Counter[str]) -> None:
    """Update `counts` if the conversation is one plain answer, with or without one prompt."""
    if not messages[-1].keys() <= {"role", "content", "weight"}:
        return
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if roles == ["assistant"]:
        counts["blank_prompt_count"] += 1
    elif roles == ["user", "assistant"]:
        counts["pair_count"] += 1
        counts["prompt_character_count"] += len(prompt)
        counts["prompt_word_count"] += len(prompt.split())
        counts["answer_character_count"] += len(messages[-1]["content"])


def _mark_short_documents(documents: Iterable[Document]) -> Iterator[tuple[Document, bool]]:
    """Yield each chunk, and whether it is a conversation or a whole short document."""
    starts_document = True
    for chunk in documents:
        is_short_text = starts_document and chunk.ends_document and len(chunk.text) < MIN_REPEAT_LENGTH
        yield chunk, bool(chunk.messages) or is_short_text
        starts_document = chunk.ends_document


def check_read_options(options: ReadOptions, *corpora: Corpus) -> None:
    """Reject an option that applies to none of `corpora`."""
    files = [file for corpus in corpora for file in corpus.files]
    has_hub_dataset = any(corpus.hub_datasets for corpus in corpora)
    has_rows = has_hub_dataset or any(corpus.rows is not None for corpus in corpora)
    has_split_files = any(corpus.has_split_files for corpus in corpora)
    check_options_apply(options, files, has_rows, has_hub_dataset, has_split_files, corpora[0].name)


def choose_block_size(character_count: int) -> int:
    """Return a power of two, so that appending a little text moves no block boundary and keeps the validation set."""
    small_corpus_size = min(character_count // SMALL_CORPUS_BLOCK_COUNT, SMALL_CORPUS_BLOCK_SIZE)
    target_size = max(character_count // TARGET_BLOCK_COUNT, small_corpus_size, MIN_BLOCK_SIZE)
    return min(2 ** (target_size.bit_length() - 1), MAX_BLOCK_SIZE)


def split_into_blocks(documents: Iterable[Document], block_size: int) -> Iterator[tuple[float, Block]]:
    """Yield (sampling key, block). A block has about `block_size` characters, or one conversation.

    The keys are a low-discrepancy sequence in [0, 1), so an interval of length f selects a fraction f of the blocks,
    evenly spaced. Intervals select the validation set, the tokenizer's sample and, on a small budget, the training set.
    """
    block = Block()
    character_count = 0
    block_index = -1  # the second block has key 0, so that no interval that starts at 0 is empty
    for document in documents:
        for chunk in split_document(document, block_size):
            block.append(chunk)
            character_count += len(chunk.text)
            if character_count >= block_size or chunk.messages:
                yield block_index * GOLDEN_RATIO_CONJUGATE % 1, block
                block = Block()
                character_count = 0
                block_index += 1
    if block:
        yield block_index * GOLDEN_RATIO_CONJUGATE % 1, block
