"""Token ids on disk, written in bounded batches and read back memory-mapped."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tinygpt.console import log_message
from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.corpus import Block
from tinygpt.data.tokenization.special_tokens import PlainTextEncoder, describe_literal_tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.storage.atomic import read_json, write_json

BATCH_CHARACTER_COUNT = 2**20  # `tokenizers` allocates hundreds of bytes per character
ENCODER_THREAD_COUNT = 2  # keeps the cores busy while the main thread reads and writes

EncodedRow = tuple[list[int], list[bool], int]  # ids, loss mask (empty for plain text), scored byte count


@dataclass(frozen=True)
class Tokens:
    """The token ids of one split.

    Plain text is one stream: a row is a block, `separator_ids` stand between documents, and `loss_mask` is None.
    In chat data, a row is a conversation and `loss_mask` selects the supervised tokens.
    """

    ids: np.ndarray
    rows: np.ndarray  # (start, end, scored byte count) for each row
    separator_ids: tuple[int, ...]
    loss_mask: np.ndarray | None = None

    @property
    def lengths(self) -> np.ndarray:
        return self.rows[:, 1] - self.rows[:, 0]

    @property
    def byte_count(self) -> int:
        return int(self.rows[:, 2].sum())

    def select_rows(self, selection: np.ndarray) -> Tokens:
        """Return the rows given by `selection`, an index array or a mask. Plain text is copied into a new stream."""
        rows = self.rows[selection]
        if self.loss_mask is not None:
            return Tokens(self.ids, rows, self.separator_ids, self.loss_mask)
        ids = np.concatenate([self.ids[:1], *(self.ids[start:end] for start, end, _ in rows)])
        ends = 1 + np.cumsum(rows[:, 1] - rows[:, 0])
        starts = np.r_[1, ends[:-1]]
        return Tokens(ids, np.column_stack((starts, ends, rows[:, 2])), self.separator_ids)

    def subsample_rows(self, target_token_count: int) -> Tokens:
        """Return evenly spaced whole rows with about `target_token_count` tokens in total."""
        row_count = max(1, int(len(self.rows) * target_token_count / self.lengths.sum()))
        if row_count >= len(self.rows):
            return self
        return self.select_rows(np.arange(row_count) * len(self.rows) // row_count)

    def drop_overlong_rows(self, context: int) -> Tokens:
        """Drop conversations longer than `context`. Truncating them would train on answers that have no end token."""
        return self if self.loss_mask is None else self.select_rows(self.lengths <= context)


def report_overlong_conversations(lengths: np.ndarray, context: int) -> None:
    if overlong_count := int((lengths > context).sum()):
        log_message(
            f"Left out {overlong_count:,} of {len(lengths):,} conversations "
            f"that are longer than {context} tokens (--context)."
        )


def open_tokens(prefix: Path) -> Tokens:
    metadata = read_json(prefix.with_suffix(".json"))
    ids = np.memmap(prefix.with_suffix(".ids"), metadata["dtype"], mode="r")
    rows = np.fromfile(prefix.with_suffix(".rows"), np.int64).reshape(-1, 3)
    loss_mask = np.memmap(prefix.with_suffix(".mask"), bool, mode="r") if metadata["is_chat"] else None
    return Tokens(ids, rows, tuple(metadata["separator_ids"]), loss_mask)


def write_tokens(
    blocks: Iterable[Block], encoder: TextEncoder, is_chat: bool, prefix: Path, defer_warnings: bool = False
) -> None:
    """Encode `blocks` into the .ids, .rows, .mask and .json files at `prefix`.

    With `defer_warnings`, the caller calls `report_encoding_warnings`, which also works for cached tokens.
    """
    dtype = "uint16" if max(encoder.backend.get_vocab().values()) < 2**16 else "uint32"
    dropped_parts: list[str] = []
    literal_tokens: set[str] = set()
    if is_chat:
        encode_batch = partial(_encode_chat, ChatEncoder(encoder), dropped_parts)
        start_token_mask = [False]
    else:
        encode_batch = partial(_encode_text, PlainTextEncoder(encoder), literal_tokens)
        start_token_mask = []
    with (
        prefix.with_suffix(".ids").open("wb") as ids_file,
        prefix.with_suffix(".rows").open("wb") as rows_file,
        prefix.with_suffix(".mask").open("wb") as mask_file,
    ):
        ids_file.write(np.array(encoder.document_start_ids, dtype).tobytes())
        mask_file.write(bytes(start_token_mask))
        position = 1
        for ids, loss_mask, byte_count in _encode_in_threads(encode_batch, blocks):
            ids_file.write(np.array(ids, dtype).tobytes())
            mask_file.write(bytes(loss_mask))
            rows_file.write(np.array([position, position + len(ids), byte_count], np.int64).tobytes())
            position += len(ids)
    metadata = {
        "dtype": dtype,
        "is_chat": is_chat,
        "separator_ids": encoder.document_separator_ids,
        "dropped_parts": dict(Counter(dropped_parts)),
        "literal_tokens": sorted(literal_tokens),
    }
    write_json(prefix.with_suffix(".json"), metadata)
    if not defer_warnings:
        report_encoding_warnings(prefix)


def report_encoding_warnings(*prefixes: Path) -> None:
    literal_tokens: set[str] = set()
    for prefix in prefixes:
        metadata = read_json(prefix.with_suffix(".json"))
        literal_tokens.update(metadata["literal_tokens"])
        for part, count in metadata["dropped_parts"].items():
            log_message(
                f"The model's chat template leaves some of the assistant's {part} out of {count:,} conversations."
            )
    if literal_tokens:
        log_message(describe_literal_tokens(sorted(literal_tokens)))


def _encode_in_threads(
    encode_batch: Callable[[list[Block]], list[EncodedRow]], blocks: Iterable[Block]
) -> Iterator[EncodedRow]:
    """Yield the encoded rows in order, with a bounded number of batches in memory."""
    with ThreadPoolExecutor(ENCODER_THREAD_COUNT) as executor:
        for rows in executor.map(encode_batch, _batch_blocks(blocks), buffersize=ENCODER_THREAD_COUNT):
            yield from rows


def _batch_blocks(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    batch = []
    character_count = 0
    for block in blocks:
        batch.append(block)
        character_count += sum(len(document.text) for document in block)
        if character_count >= BATCH_CHARACTER_COUNT:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch


def _encode_text(encoder: PlainTextEncoder, literal_tokens: set[str], blocks: list[Block]) -> list[EncodedRow]:
    """Return one row per block, and add the special tokens that were encoded as characters to `literal_tokens`."""
    documents = [document for block in blocks for document in block]
    literal_tokens.update([token for document in documents for token in encoder.find_literal_tokens(document)])
    encoded_documents = iter(encoder.encode_documents(documents))
    rows: list[EncodedRow] = []
    for block in blocks:
        ids: list[int] = []
        for _ in block:
            ids += next(encoded_documents)
        rows.append((ids, [], sum(len(document.text.encode()) for document in block)))
    return rows


def _encode_chat(encoder: ChatEncoder, dropped_parts: list[str], blocks: list[Block]) -> list[EncodedRow]:
    """Return one row per conversation, and append the parts that the template omitted to `dropped_parts`."""
    conversations = [encoder.render(row.messages, row.tools) for block in blocks for row in block if row.messages]
    dropped_parts.extend([part for conversation in conversations for part in conversation.dropped_parts])
    return [
        (ids, loss_mask, conversation.supervised_byte_count)
        for conversation, (ids, loss_mask) in zip(conversations, encoder.tokenize(conversations), strict=True)
    ]
