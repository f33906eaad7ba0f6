"""BPE-dropout (Provilkov et al. 2020): randomizing the tokenization of each batch reduces memorization."""

import json

import numpy as np
from transformers import PreTrainedTokenizerFast


def build_merge_table(tokenizer: PreTrainedTokenizerFast) -> dict[int, list[int]]:
    """Map each merged token's id to the ids of its two parts, except where that would split a UTF-8 character."""
    backend = tokenizer.backend_tokenizer
    model = json.loads(backend.to_str())["model"]
    vocab = model["vocab"]
    return {
        vocab[left + right]: [vocab[left], vocab[right]]
        for left, right in model.get("merges", ())
        if left + right in vocab and "\ufffd" not in backend.decode([vocab[left]])
    }


class BPEDropout:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.merge_table = np.full((max(tokenizer.get_vocab().values()) + 1, 2), -1)
        for token_id, part_ids in build_merge_table(tokenizer).items():
            self.merge_table[token_id] = part_ids

    def __call__(self, windows: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
        """Split each token in two with `probability`, and truncate the windows to their original length."""
        parts = self.merge_table[windows]  # (B, T, 2)
        is_unsplit = (rng.random(windows.shape) >= probability) | (parts[..., 0] < 0)
        parts[is_unsplit] = -1
        parts[is_unsplit, 0] = windows[is_unsplit]
        return np.stack([row[row >= 0][: windows.shape[1]] for row in parts])
