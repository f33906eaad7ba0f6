"""Speculative decoding: a drafter proposes a few tokens of one row, and the model verifies them all in one step."""

from abc import ABC, abstractmethod
from functools import lru_cache

import torch
from torch import Tensor

from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.sampling import Sampler, sample_tokens

MAX_DRAFT_TOKENS = 8
SAMPLING_MICROSECONDS = 30
PRIOR_ACCEPTANCE_RATE = 0.7
COUNT_DECAY = 0.98  # of the accepted and verified counts, per round


def verify_draft_token(sampler: Sampler, scores: Tensor, draft_token: Tensor, draft_scores: Tensor | None) -> Tensor:
    """Return `draft_token` or a replacement, preserving the verifier's distribution (Leviathan et al. 2023)."""
    if not sampler.do_sample or draft_scores is None:
        return sampler.choose_tokens(scores)
    token_id = int(draft_token)
    total = scores.sum().item()
    draft_total = draft_scores.sum().item()
    if torch.rand(()).item() * draft_scores[0, token_id].item() / draft_total < scores[0, token_id].item() / total:
        return draft_token
    residual = scores.sub(draft_scores, alpha=total / draft_total).clamp_min_(0)
    return sample_tokens(residual) if residual.sum().item() else draft_token


@lru_cache(maxsize=1024)
def _find_fastest_draft_length(round_costs: tuple[float, ...], acceptance_percent: int) -> int:
    acceptance_rate = acceptance_percent / 100
    speeds = [(1 - acceptance_rate ** (length + 1)) / cost for length, cost in enumerate(round_costs)]
    return speeds.index(max(speeds))


class Drafter(ABC):
    def __init__(self, verifier: DecodeStep, max_draft_length: int, token_microseconds: float) -> None:
        self.round_costs = tuple(
            verifier.estimate_microseconds(length + 1) + length * token_microseconds
            for length in range(max_draft_length + 1)
        )
        self.accepted_count = 0.0
        self.verified_count = 0.0

    @abstractmethod
    def propose_tokens(self, ids: Tensor, length: int, draft_length: int) -> list[Tensor | None]:
        """Write up to `draft_length` tokens to ids[:, length:]. Return the scores that each was sampled from."""

    def choose_draft_length(self) -> int:
        """Return the length with the best throughput. Costs are estimated, not timed, so a seed determines the text."""
        acceptance_percent = int(100 * (self.accepted_count + PRIOR_ACCEPTANCE_RATE) / (self.verified_count + 1))
        return _find_fastest_draft_length(self.round_costs, acceptance_percent)

    def record_round(self, accepted_count: int, proposed_count: int, length: int) -> None:
        """Update the counts. They also decay in a round without a draft, so that drafting is eventually retried."""
        self.accepted_count = self.accepted_count * COUNT_DECAY + accepted_count
        self.verified_count = self.verified_count * COUNT_DECAY + min(accepted_count + 1, proposed_count)


class ModelDrafter(Drafter):
    """Drafts with a smaller model."""

    def __init__(self, verifier: DecodeStep, step: DecodeStep, sampler: Sampler) -> None:
        sampling_microseconds = SAMPLING_MICROSECONDS if sampler.do_sample else 0
        super().__init__(verifier, MAX_DRAFT_TOKENS, step.estimate_microseconds() + sampling_microseconds)
        self.step = step
        self.sampler = sampler
        self.context_length = step.model.config.max_position_embeddings

    def propose_tokens(self, ids: Tensor, length: int, draft_length: int) -> list[Tensor | None]:
        draft_scores: list[Tensor | None] = []
        for end in range(length, min(length + draft_length, self.context_length)):
            scores = self.sampler.compute_scores(self.step(ids, end)[0], ids, end)
            ids[:, end] = self.sampler.choose_tokens(scores)
            draft_scores.append(scores)
        return draft_scores

    def record_round(self, accepted_count: int, proposed_count: int, length: int) -> None:
        super().record_round(accepted_count, proposed_count, length)
        self.step.cache.crop(length - 1)


class LookupDrafter(Drafter):
    """Prompt lookup: drafts the tokens that followed the previous occurrence of the last n-gram."""

    def __init__(self, verifier: DecodeStep, max_draft_length: int, max_ngram_size: int) -> None:
        super().__init__(verifier, max_draft_length, token_microseconds=0)
        self.ngram_sizes = range(max_ngram_size, 0, -1)
        self.tokens: list[int] = []
        self.index_after_ngram: dict[tuple[int, ...], int] = {}

    def propose_tokens(self, ids: Tensor, length: int, draft_length: int) -> list[Tensor | None]:
        tokens = self.tokens
        for token in ids[0, len(tokens) : length].tolist():
            self.index_after_ngram.update((tuple(tokens[-size:]), len(tokens)) for size in self.ngram_sizes)
            tokens.append(token)
        matches = (self.index_after_ngram.get(tuple(tokens[-size:])) for size in self.ngram_sizes)
        start = next(filter(None, matches), length)
        draft_length = min(draft_length, length - start)
        ids[:, length : length + draft_length] = ids[:, start : start + draft_length]
        return [None] * draft_length
