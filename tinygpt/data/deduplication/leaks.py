"""Finds leakage: text that occurs in both the validation split and the training split."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import numpy as np

from tinygpt.data.corpus import Block
from tinygpt.data.deduplication.fingerprints import Spans, compute_fingerprints, compute_span, find_chains
from tinygpt.data.readers.text import Document

MIN_MATCH_FRACTION = 0.25  # of a chain's windows; low, since a missed leak is worse than a smaller validation split
CHARACTERS_PER_SPACING = 2**21  # every window of a small corpus is compared, and a sample of a large one
MAX_SPACING = 16
FILTER_SIZE = 2**22
CHUNK_CHARACTER_COUNT = 2**20
MAX_BUFFERED_CHUNKS = 4
VERBATIM_SEARCH_CHUNKS = 8


def count_copies(
    validation: list[Block], training: Iterable[Block], compute_keys: Callable[[Document], list[int]]
) -> Counter[int]:
    """Return, for each key of a validation document, the number of training documents that have it."""
    copy_counts = Counter({key: 0 for block in validation for document in block for key in compute_keys(document)})
    training_keys = (key for block in training for document in block for key in compute_keys(document))
    copy_counts.update(key for key in training_keys if key in copy_counts)
    return copy_counts


def remove_verbatim_blocks(validation: list[Block], training: Iterable[Block]) -> list[Block]:
    """Return the validation blocks that are not substrings of the training text.

    This is called only for highly repetitive text, in which searching the first chunks is sufficient.
    """
    training_text = "".join(text for _, text in islice(_iter_chunks(training), VERBATIM_SEARCH_CHUNKS))
    return [block for block in validation if "".join(_iter_texts([block])) not in training_text]


def find_shared_spans(
    validation: list[Block], training: Iterable[Block], training_length: int, min_length: int
) -> tuple[Spans, Spans]:
    """Return the shared spans of at least `min_length` characters: in the validation text, and in the training text.

    Only the validation text is indexed. The training text, of `training_length` characters, is streamed.
    """
    spacing = min(max(training_length // CHARACTERS_PER_SPACING, 1), MAX_SPACING)
    validation_hashes, validation_positions = compute_fingerprints("".join(_iter_texts(validation)), spacing)
    unique_hashes, first_indices, inverse_indices = np.unique(validation_hashes, return_index=True, return_inverse=True)
    hash_filter = np.zeros(FILTER_SIZE, bool)  # a lookup here is many times faster than a binary search
    hash_filter[_compute_filter_slots(unique_hashes)] = True
    is_shared = np.zeros(len(unique_hashes), bool)

    def scan_chunk(chunk: tuple[int, str]) -> Spans:
        """Return the chunk's shared spans, and record their hashes in `is_shared`."""
        offset, text = chunk
        hashes, positions = compute_fingerprints(text, spacing)
        candidates = np.flatnonzero(hash_filter[_compute_filter_slots(hashes)])
        nearest_indices = unique_hashes.searchsorted(hashes[candidates]).clip(max=len(unique_hashes) - 1)
        is_match = unique_hashes[nearest_indices] == hashes[candidates]
        hash_indices, sources = np.full((2, len(hashes)), -1)
        hash_indices[candidates[is_match]] = nearest_indices[is_match]
        sources[candidates[is_match]] = validation_positions[first_indices[nearest_indices[is_match]]]
        chains = list(find_chains(positions, sources, min_length, MIN_MATCH_FRACTION))
        for chain in chains:
            chain_indices = hash_indices[chain]
            is_shared[chain_indices[chain_indices >= 0]] = True
        return [compute_span(positions[chain] + offset) for chain in chains]

    with ThreadPoolExecutor(1) as executor:  # the worker scans while this thread reads
        spans_by_chunk = executor.map(scan_chunk, _iter_chunks(training), buffersize=MAX_BUFFERED_CHUNKS)
        training_spans = [span for spans in spans_by_chunk for span in spans]

    # Chains are found per block, so that a clean block between two leaked blocks is kept.
    validation_spans = []
    sources = np.where(is_shared[inverse_indices], validation_positions, -1)
    block_ends = np.cumsum([sum(map(len, _iter_texts([block]))) for block in validation])
    for start, end in pairwise([0, *validation_positions.searchsorted(block_ends)]):
        positions = validation_positions[start:end]
        chains = find_chains(positions, sources[start:end], min_length=0, min_match_fraction=0)
        validation_spans += [compute_span(positions[chain]) for chain in chains]
    return validation_spans, training_spans


def _compute_filter_slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> 8).view(np.int64) & (FILTER_SIZE - 1)


def _iter_texts(blocks: Iterable[Block]) -> Iterator[str]:
    return (document.text for block in blocks for document in block)


def _iter_chunks(blocks: Iterable[Block]) -> Iterator[tuple[int, str]]:
    """Yield (offset, text) for consecutive chunks of about CHUNK_CHARACTER_COUNT characters."""
    texts = []
    start = end = 0
    for text in _iter_texts(blocks):
        texts.append(text)
        end += len(text)
        if end - start >= CHUNK_CHARACTER_COUNT:
            yield start, "".join(texts)
            texts = []
            start = end
    yield start, "".join(texts)
