"""From logits to the next token: logits processors, then temperature, top-k, top-p and min-p, then sampling."""

import math

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

WARPERS = {  # in the order that transformers applies them
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
TOP_P_CANDIDATE_COUNT = 64  # top-p considers this many tokens first, and more only if their sum is below top_p
TOP_P_CANDIDATE_GROWTH = 8


def compute_probabilities(
    logits: Tensor, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Tensor:
    """Return the softmax with the filtered tokens at zero, not renormalized.

    Each filter is a probability threshold, so none needs a full sort.
    """
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(dim=-1)
    vocab_size = probabilities.shape[-1]
    threshold = probabilities.amax(dim=-1, keepdim=True) * min_p if min_p else None
    if top_k or top_p < 1:
        candidates = probabilities.topk(min(top_k or TOP_P_CANDIDATE_COUNT, vocab_size)).values
        while not top_k and candidates.shape[-1] < vocab_size and candidates.sum(dim=-1).min() < top_p:
            candidates = probabilities.topk(min(TOP_P_CANDIDATE_GROWTH * candidates.shape[-1], vocab_size)).values
        smallest_kept = candidates[:, -1:]
        if top_p < 1:
            cumulative = candidates.cumsum(dim=-1)
            required_mass = top_p * cumulative[:, -1:] if top_k else top_p
            last_index = (cumulative < required_mass).sum(dim=-1, keepdim=True)
            smallest_kept = candidates.gather(-1, last_index.clamp_max(candidates.shape[-1] - 1))
        threshold = smallest_kept if threshold is None else threshold.maximum(smallest_kept)
    if threshold is None:
        return probabilities
    return probabilities.clone().ge_(threshold).mul_(probabilities)  # faster than a boolean mask


def sample_tokens(probabilities: Tensor, shared_generator: torch.Generator | None = None) -> Tensor:
    """Sample one token for each row. On a CPU, inverse transform sampling is much faster than torch.multinomial."""
    if not probabilities.is_cpu:
        return torch.multinomial(probabilities, 1)[:, 0]
    cumulative = probabilities.cumsum(dim=-1)
    total = cumulative[:, -1:]
    uniform = torch.rand_like(total) if shared_generator is None else torch.rand(1, 1, generator=shared_generator)
    return torch.searchsorted(cumulative, torch.addcmul(total, total, uniform, value=-1))[:, 0]


class Sampler:
    """Applies the logits processors that `generate` built. `compute_probabilities` replaces the trailing WARPERS."""

    def __init__(self, processors: list, do_sample: bool, seed: int | None = None) -> None:
        """With a `seed`, on a CPU, all rows share each random number, so that a batch matches single calls."""
        self.shared_generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.do_sample = do_sample
        self.processors = list(processors)
        self.settings = {}
        if do_sample:
            for name, warper_type in reversed(WARPERS.items()):
                if self.processors and _is_default_warper(self.processors[-1], warper_type):
                    self.settings[name] = getattr(self.processors.pop(), name)

    def compute_scores(self, logits: Tensor, ids: Tensor, length: int, rows: Tensor | None = None) -> Tensor:
        """Return probabilities when sampling, and logits otherwise. `rows` lists the rows of `ids` in `logits`."""
        logits = logits.float()
        if self.processors:
            if rows is not None:  # a processor may keep state for each row, so it always receives the whole batch
                logits = logits.new_zeros(len(ids), logits.shape[1]).index_copy_(0, rows, logits)
            for processor in self.processors:
                logits = processor(ids[:, :length], logits)
            logits = logits if rows is None else logits[rows]
        return compute_probabilities(logits, **self.settings) if self.do_sample else logits

    def choose_tokens(self, scores: Tensor) -> Tensor:
        if self.do_sample:
            return sample_tokens(scores, self.shared_generator)
        # NumPy's argmax uses vector instructions, and torch's does not.
        return torch.from_numpy(scores.numpy().argmax(axis=-1)) if scores.is_cpu else scores.argmax(dim=-1)


def _is_default_warper(processor: object, warper_type: type) -> bool:
    return (
        type(processor) is warper_type
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "filter_value", -math.inf) == -math.inf
    )
