"""Cross-entropy loss of a model on stored tokens."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tinygpt.console import format_quantity, open_progress_bar
from tinygpt.data.batches import IGNORE_INDEX, Batch, iterate_scoring_batches
from tinygpt.data.token_store import Tokens
from tinygpt.significance import MIN_ACCURACY_ROWS

# Limits per scoring batch. On a CPU, a larger batch does not fit in the cache and is no faster.
MAX_CPU_BATCH_TOKENS = 2048
MAX_CPU_LOGITS = 2**25
MAX_GPU_BATCH_TOKENS = 2**14
MAX_GPU_LOGITS = 2**28
MAX_PERPLEXITY_EXPONENT = 700  # math.exp overflows above 709


@dataclass(frozen=True)
class Score:
    nats: float  # the total negative log-likelihood
    token_count: int
    byte_count: int
    answer_count: int = 0  # the number of a task's validation rows
    # Sums over groups of validation rows or tokens, for paired comparisons of checkpoints.
    group_losses: list[float] = field(default_factory=list)
    group_matches: list[float] = field(default_factory=list)  # counts of exact matches, for a task

    @property
    def accuracy(self) -> float | None:
        return sum(self.group_matches) / self.answer_count if self.answer_count >= MIN_ACCURACY_ROWS else None

    @property
    def loss(self) -> float:
        return self.nats / self.token_count

    @property
    def bits_per_byte(self) -> float:
        """Unlike the loss, this is comparable between models with different tokenizers."""
        return self.nats / math.log(2) / self.byte_count

    def as_dict(self) -> dict[str, float]:
        metrics = {
            "loss": self.loss,
            "perplexity": math.exp(min(self.loss, MAX_PERPLEXITY_EXPONENT)),
            "bits_per_byte": self.bits_per_byte,
            "tokens": self.token_count,
            "bytes": self.byte_count,
        }
        if self.answer_count:
            metrics["answers"] = self.answer_count
        if self.accuracy is not None:
            metrics["accuracy"] = self.accuracy
        return metrics


def compute_scoring_batch_tokens(model: PreTrainedModel, device: torch.device) -> int:
    if device.type == "cpu":
        return min(MAX_CPU_BATCH_TOKENS, MAX_CPU_LOGITS // model.config.vocab_size)
    return min(MAX_GPU_BATCH_TOKENS, MAX_GPU_LOGITS // model.config.vocab_size)


def restrict_logits(model: PreTrainedModel, positions: Tensor | None) -> AbstractContextManager:
    """Apply the LM head only at the flattened `positions`. With a large vocabulary it is the most expensive layer."""
    if positions is None:
        return nullcontext()
    head = model.get_output_embeddings()
    return head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1).index_select(0, positions)[None])


@torch.no_grad()
def compute_logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    with restrict_logits(model, batch.logit_positions):
        return model(input_ids=batch.input_ids, use_cache=False).logits.flatten(0, 1).float()


def compute_token_losses(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the negative log-likelihood of each target in nats, and 0 for each IGNORE_INDEX."""
    logits = compute_logits(model, batch)
    return F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORE_INDEX, reduction="none")


def compute_token_bits(
    model: PreTrainedModel, tokens: Tokens, context: int, max_tokens: int
) -> list[tuple[int, float | None]]:
    """Return (id, loss in bits) for the first `max_tokens` tokens. The loss is None for a token that is not scored."""
    tokens = tokens.select_rows(np.flatnonzero(tokens.rows[:, 0] <= max_tokens))
    batch_tokens = compute_scoring_batch_tokens(model, model.device)
    bits_by_index: dict[int, float] = {}
    for batch, target_indices in iterate_scoring_batches(tokens, context, batch_tokens):
        is_scored = batch.targets.flatten() != IGNORE_INDEX
        bits = compute_token_losses(model, batch.to(model.device)).cpu()[is_scored] / math.log(2)
        bits_by_index.update(zip(target_indices[is_scored.numpy()].tolist(), bits.tolist(), strict=True))
    indices = (index for start, end, _ in tokens.rows for index in range(start, end))
    return [(int(tokens.ids[index]), bits_by_index.get(index)) for index in islice(indices, max_tokens)]


def score_tokens(model: PreTrainedModel, tokens: Tokens, context: int) -> Score:
    total_tokens = tokens.lengths.sum()
    nats = 0.0
    target_count = 0
    processed_tokens = 0
    with open_progress_bar("Scoring") as update:
        for batch, _ in iterate_scoring_batches(tokens, context, compute_scoring_batch_tokens(model, model.device)):
            nats += compute_token_losses(model, batch.to(model.device)).sum().item()
            target_count += batch.target_count
            processed_tokens += batch.token_count
            update(processed_tokens / total_tokens, f"{format_quantity(processed_tokens)} tokens")
    return Score(nats, target_count, tokens.byte_count)
