"""Finds the spans in which one text repeats another, exactly or with small edits.

A fingerprint is the hash of a short window of text. Windows are sampled by the hash of their first characters, so two
copies sample the same windows at any offset. A fingerprint's source is the position of a matching fingerprint, and its
shift is its own position minus its source. A repeat is a chain of matches whose shift is nearly constant.
"""

from collections.abc import Iterator

import numpy as np

WINDOW_LENGTH = 24  # characters; a multiple of 8, so that a window is read as whole 64-bit words
# Two matches can be linked across an edit that is within either of these limits.
MAX_EDIT_LENGTH = 200  # characters
MAX_EDIT_FINGERPRINTS = 12
LINK_STRIDES = (1, 2, 4, 8, 16)  # a link can skip matches whose source is elsewhere
_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)
_NORMALIZATION_TABLE = bytes.maketrans(b"\n\t", b"  ").lower()  # ignores case and line wrapping

type Spans = list[tuple[int, int]]  # (start, end), sorted and disjoint


def compute_fingerprints(text: str, spacing: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and the positions of about one window in `spacing`."""
    # Keeping the low byte of each code point makes byte offsets equal to character offsets in every script.
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    normalized = code_points.astype(np.uint8).tobytes().translate(_NORMALIZATION_TABLE)
    if len(normalized) < WINDOW_LENGTH:
        return np.zeros(0, np.uint64), np.zeros(0, np.int64)
    words = np.ndarray(len(normalized) - 7, np.uint64, normalized, strides=(1,))  # the 8 bytes at each position
    prefix_hashes = words[: len(normalized) - WINDOW_LENGTH + 1] * _HASH_MULTIPLIERS[0]
    positions = np.flatnonzero(is_sampled(prefix_hashes, spacing))
    suffix_hashes = words[positions + 8] * _HASH_MULTIPLIERS[1]
    suffix_hashes ^= (words[positions + 16] * _HASH_MULTIPLIERS[2]).byteswap()
    # The top 20 bits come from the prefix alone, so that `is_sampled` can subsample the hashes later.
    return prefix_hashes[positions] ^ (suffix_hashes ^ suffix_hashes << 20) >> 20, positions


def is_sampled(hashes: np.ndarray, spacing: int) -> np.ndarray:
    return hashes <= (2**64 - 1) // spacing


def find_chains(
    positions: np.ndarray, sources: np.ndarray, min_length: int, min_match_fraction: float
) -> Iterator[slice]:
    """Yield each slice of fingerprints that repeats a span of other text. A source of -1 means no match."""
    match_indices = np.flatnonzero(sources >= 0)
    match_positions = positions[match_indices]
    shifts = (positions - sources)[match_indices]
    # A difference array: its cumulative sum is the number of links that cover the gap after each match.
    link_deltas = np.zeros(len(match_indices) + 1, np.int32)
    for stride in LINK_STRIDES:
        distances = match_positions[stride:] - match_positions[:-stride]
        index_distances = match_indices[stride:] - match_indices[:-stride]
        is_near = (distances <= MAX_EDIT_LENGTH) | (index_distances <= MAX_EDIT_FINGERPRINTS)
        # Rows of one template all match its first row. Their source is constant, so they form no chain.
        is_link = is_near & (2 * abs(shifts[stride:] - shifts[:-stride]) <= distances)
        link_deltas[: len(is_link)] += is_link
        link_deltas[stride : stride + len(is_link)] -= is_link
    firsts, lasts = np.flatnonzero(np.diff(link_deltas.cumsum() > 0, prepend=False)).reshape(-1, 2).T
    is_long = match_positions[lasts] + WINDOW_LENGTH - match_positions[firsts] >= min_length
    is_dense = lasts - firsts + 1 >= min_match_fraction * (match_indices[lasts] - match_indices[firsts] + 1)
    is_chain = is_long & is_dense
    for first, last in zip(firsts[is_chain], lasts[is_chain], strict=True):
        yield slice(match_indices[first], match_indices[last] + 1)


def compute_span(positions: np.ndarray) -> tuple[int, int]:
    """Return the span of text that the windows at `positions` cover."""
    return int(positions[0]), int(positions[-1]) + WINDOW_LENGTH
