"""Duplicates within a corpus: long repeated spans, which are removed, and rows or short documents, which are counted.

fingerprints.py defines the terms fingerprint, source, shift and chain.
"""

import hashlib
import unicodedata
from collections import deque
from itertools import takewhile

lazy import numpy as np

from tinygpt.data.readers.text import Document, find_split_index
lazy from tinygpt.data.deduplication.fingerprints import (
    WINDOW_LENGTH,
    Spans,
    compute_fingerprints,
    compute_span,
    find_chains,
    is_sampled,
)

MIN_REPEAT_LENGTH = 2000  # characters; refrains, headers and license notices are shorter, and are kept
MIN_MATCH_FRACTION = 0.4  # of a chain's windows; more than this still match if one word in ten is changed
MIN_CHAIN_LENGTH = 200  # characters
MIN_MATCH_COUNT = 6  # fingerprints are sparse in a large corpus, and a shared header and footer must not form a repeat
SHIFT_COMPARISON_STRIDE = 32  # matches
MIN_FORM_COPIES = 4
MIN_FORM_UNIQUE_FRACTION = 0.02  # of the windows in each copy of a form
INITIAL_SPACING = 8
MAX_FINGERPRINTS = 2**23  # the spacing doubles at this count, which bounds the memory
CHUNK_CHARACTER_COUNT = 2**17  # so that the arrays fit in the CPU cache
MAX_STORED_KEYS = 2**18
MIN_FRAGMENT_LENGTH = 100  # characters next to a removed span; a shorter fragment is an unmatched end of the repeat


class RepeatFinder:
    """Receives a corpus's text incrementally, and finds the long spans that repeat earlier text."""

    def __init__(self) -> None:
        self.spacing = INITIAL_SPACING
        self.indexed_length = 0
        self.fingerprint_count = 0
        self.buffer: list[str] = []
        self.buffer_length = 0
        self.chunks: list[tuple[np.ndarray, np.ndarray]] = []  # (hashes, positions)

    def add(self, text: str) -> None:
        self.buffer.append(text)
        self.buffer_length += len(text)
        if self.buffer_length >= CHUNK_CHARACTER_COUNT:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        text = "".join(self.buffer)
        self.buffer = []
        self.buffer_length = 0
        hashes, positions = compute_fingerprints(text, self.spacing)
        self.chunks.append((hashes, positions + self.indexed_length))
        self.indexed_length += len(text)
        self.fingerprint_count += len(hashes)
        while self.fingerprint_count > MAX_FINGERPRINTS:
            self.spacing *= 2
            for index, (hashes, positions) in enumerate(self.chunks):
                is_kept = is_sampled(hashes, self.spacing)
                self.chunks[index] = hashes[is_kept], positions[is_kept]
            self.fingerprint_count = sum(len(hashes) for hashes, _ in self.chunks)

    def find_repeated_spans(self) -> Spans:
        self._flush_buffer()
        hashes, positions = map(np.concatenate, zip(*self.chunks, strict=True))
        self.chunks.clear()
        if not len(hashes):
            return []
        sources, occurrence_counts = _match_fingerprints(hashes, positions)

        # A rewritten paragraph breaks a chain, so chains that continue each other are grouped into one repeat.
        repeats: list[Spans] = []
        previous_start = previous_end = previous_shift = -MIN_REPEAT_LENGTH
        for chain in find_chains(positions, sources, MIN_CHAIN_LENGTH, MIN_MATCH_FRACTION):
            if not _has_single_source(positions[chain], sources[chain]):
                continue
            if _is_filled_in_form(chain, positions, sources, occurrence_counts):
                continue
            start, end = compute_span(positions[chain])
            shift = start - int(sources[chain.start])
            is_distant = start - previous_end >= MIN_REPEAT_LENGTH
            has_other_source = 2 * abs(shift - previous_shift) > min(start - previous_start, MIN_REPEAT_LENGTH)
            if is_distant or has_other_source:
                repeats.append([])
            repeats[-1].append((start, end))
            previous_start, previous_end = start, end
            previous_shift = end - WINDOW_LENGTH - int(sources[chain.stop - 1])
        long_repeats = (spans for spans in repeats if sum(end - start for start, end in spans) >= MIN_REPEAT_LENGTH)
        return [span for spans in long_repeats for span in spans]


def _match_fingerprints(hashes: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each fingerprint's source (-1 for none), and the number of occurrences of its hash in the corpus."""
    order = hashes.argsort(kind="stable")
    equals_previous = np.diff(hashes[order]) == 0
    # The source is the most recent occurrence, so that each draft is compared with the preceding draft.
    sources = np.full_like(positions, -1)
    sources[order[1:][equals_previous]] = positions[order[:-1][equals_previous]]
    sources[positions - sources < MIN_REPEAT_LENGTH] = -1  # a nearby match is a refrain or a rolling caption
    run_lengths = np.diff(np.flatnonzero(np.r_[True, ~equals_previous, True]))
    occurrence_counts = np.empty(len(positions), np.int32)
    occurrence_counts[order] = run_lengths.repeat(run_lengths)
    return sources, occurrence_counts


def _has_single_source(positions: np.ndarray, sources: np.ndarray) -> bool:
    """Return whether the shift is stable, as in a copy. Lines of a log or a table match many different sources."""
    is_matched = sources >= 0
    match_positions = positions[is_matched]
    shifts = (positions - sources)[is_matched]
    if len(match_positions) < MIN_MATCH_COUNT:
        return False
    stride = min(len(match_positions) // 2, SHIFT_COMPARISON_STRIDE)
    is_stable = 4 * abs(shifts[stride:] - shifts[:-stride]) <= match_positions[stride:] - match_positions[:-stride]
    return is_stable.mean() * len(match_positions) >= MIN_MATCH_FRACTION * len(positions)


def _is_filled_in_form(chain: slice, positions: np.ndarray, sources: np.ndarray, occurrence_counts: np.ndarray) -> bool:
    """Return whether the chain's copies all differ at the same offsets. Drafts differ at arbitrary offsets."""
    chain_positions = positions[chain]
    is_matched = sources[chain] >= 0
    is_unique = occurrence_counts[chain] == 1
    copy_count = np.median(occurrence_counts[chain][is_matched])
    if copy_count < MIN_FORM_COPIES or is_unique.mean() < MIN_FORM_UNIQUE_FRACTION:
        return False
    match_shifts = (chain_positions - sources[chain])[is_matched]
    unique_shifts = np.interp(chain_positions[is_unique], chain_positions[is_matched], match_shifts)
    source_indices = positions.searchsorted((chain_positions[is_unique] - unique_shifts).astype(np.int64))
    return (occurrence_counts[source_indices] == 1).mean() > 0.5


class SpanRemover:
    """Removes spans from a stream of documents. Call it, in order, with every document that the offsets count."""

    def __init__(self, spans: Spans, min_fragment_length: int = MIN_FRAGMENT_LENGTH) -> None:
        self.spans = deque(spans)
        self.min_fragment_length = min_fragment_length
        self.position = 0

    def __call__(self, document: Document) -> Document:
        text = document.text
        offset = self.position
        self.position += len(text)
        if not self.spans or self.spans[0][0] >= self.position:
            return document
        fragments = []
        fragment_start = 0
        while self.spans and self.spans[0][0] < self.position:
            start, end = (position - offset for position in self.spans[0])
            if start > fragment_start:
                fragments.append(text[fragment_start : find_split_index(text, start - 1)])  # at a word boundary
            fragment_start = find_split_index(text, max(end - 1, 0)) if end < len(text) else len(text)
            if end > len(text):  # the span continues in the next document
                break
            self.spans.popleft()
        fragments.append(text[fragment_start:])
        kept_fragments = [fragment for fragment in fragments if len(fragment) >= self.min_fragment_length]
        return document._replace(text="".join(kept_fragments))


def compute_text_key(text: str) -> int:
    """Return a 64-bit hash that ignores case, whitespace, Unicode normalization form and trailing punctuation."""
    normalized = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".?!؟。 ")
    return int.from_bytes(hashlib.blake2b(normalized.encode(), digest_size=8).digest())


def extract_prompt(row: Document) -> str:
    """Return the content of the messages before the first answer, without system messages."""
    prompt_messages = takewhile(lambda message: message["role"] != "assistant", row.messages or ())
    return "\n".join(message["content"] for message in prompt_messages if message["role"] != "system")


class DistinctCounter:
    """Counts distinct keys and sums their sizes: exactly up to MAX_STORED_KEYS, and from a uniform sample beyond."""

    def __init__(self) -> None:
        self.spacing = 1
        self.sizes: dict[int, int] = {}

    def add(self, key: int, size: int = 0) -> None:
        if key % self.spacing == 0:
            self.sizes[key] = size
            if len(self.sizes) > MAX_STORED_KEYS:
                self.spacing *= 2
                self.sizes = {key: size for key, size in self.sizes.items() if key % self.spacing == 0}

    @property
    def count(self) -> int:
        return len(self.sizes) * self.spacing

    @property
    def total_size(self) -> int:
        return sum(self.sizes.values()) * self.spacing
