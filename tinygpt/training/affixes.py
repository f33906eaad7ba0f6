"""Sharing of embedding updates between tokens with a common prefix or suffix, which a small model learns slowly."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerFast

MAX_AFFIX_LENGTH = 3  # in characters


class Affixes:
    """The prefixes and suffixes that tokens share, as a sparse matrix of shape (vocab_size, count).

    As in fastText (Bojanowski et al. 2017), an embedding is the sum of a token's own vector and those of its affixes,
    so a gradient for "walking" also updates "talking". The optimizer adds each update of the affix vectors directly to
    the embedding, so they are never parameters of the model.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, vocab_size: int, device: torch.device) -> None:
        texts = tokenizer.backend_tokenizer.decode_batch([[token_id] for token_id in range(vocab_size)])
        token_affixes = [_list_affixes(text) for text in texts]
        token_counts = Counter(affix for affixes in token_affixes for affix in affixes)
        shared_affixes = [affix for affix, token_count in token_counts.items() if token_count > 1]
        index_by_affix = {affix: index for index, affix in enumerate(shared_affixes)}
        pairs = [
            (token_id, index_by_affix[affix])
            for token_id, affixes in enumerate(token_affixes)
            for affix in affixes
            if affix in index_by_affix
        ]
        token_ids, affix_indices = torch.tensor(pairs, device=device).T
        weights = token_ids.bincount()[token_ids].rsqrt()  # so that each token's row has norm 1
        self.count = len(shared_affixes)
        self._token_matrix = _build_sparse_matrix(token_ids, affix_indices, weights, vocab_size)
        self._affix_matrix = _build_sparse_matrix(affix_indices, token_ids, weights, self.count)

    def sum_per_affix(self, token_rows: Tensor) -> Tensor:
        """Return, for each affix, the weighted sum of its tokens' rows."""
        return F.embedding_bag(weight=token_rows, mode="sum", **self._affix_matrix)

    def sum_per_token(self, affix_rows: Tensor) -> Tensor:
        """Return, for each token, the weighted sum of its affixes' rows."""
        return F.embedding_bag(weight=affix_rows, mode="sum", **self._token_matrix)


def _list_affixes(text: str) -> list[tuple[int, str]]:
    """Return (length, prefix) and (-length, suffix) for each length up to MAX_AFFIX_LENGTH."""
    lengths = range(1, MAX_AFFIX_LENGTH + 1)
    return [(length, text[:length]) for length in lengths] + [(-length, text[-length:]) for length in lengths]


def _build_sparse_matrix(rows: Tensor, columns: Tensor, values: Tensor, row_count: int) -> dict[str, Any]:
    """Return the arguments with which `embedding_bag` multiplies by the matrix that has these entries."""
    order = rows.argsort(stable=True)
    entry_counts = rows.bincount(minlength=row_count)
    offsets = entry_counts.cumsum(0) - entry_counts
    return {"input": columns[order], "offsets": offsets, "per_sample_weights": values[order]}
