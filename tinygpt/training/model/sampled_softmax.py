"""Sampled softmax (Jean et al. 2015). In a small model, the output layer is most of a step's work.

A step computes only the logits of its target tokens and of a uniform sample of the others, the negatives. A bias of
log(non-target count / negative count) on each negative keeps the softmax's denominator unbiased. Evaluation always
uses the full vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinygpt.data.batches import Batch


def sample_vocabulary(
    batches: list[Batch],
    vocab_size: int,
    negative_count: int,
    seed: list[int],
    all_reduce_any: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> list[Batch]:
    """Return the micro-batches of text with one sampled vocabulary, and with their targets as indices into it.

    `all_reduce_any` merges a mask over the ranks, so that all of them sample the global batch's vocabulary.
    """
    is_target = np.zeros(vocab_size, bool)
    for batch in batches:
        is_target[batch.targets.numpy()] = True
    is_target = all_reduce_any(is_target)
    target_ids = np.flatnonzero(is_target)
    other_ids = np.flatnonzero(~is_target)
    if len(other_ids) <= negative_count:
        return batches
    negative_ids = np.random.default_rng(seed).choice(other_ids, negative_count, replace=False)
    vocabulary = torch.from_numpy(np.concatenate([target_ids, negative_ids]))
    bias = torch.zeros(len(vocabulary))
    bias[len(target_ids) :] = np.log(len(other_ids) / negative_count)
    index_by_id = is_target.cumsum() - 1
    return [
        replace(
            batch, targets=torch.from_numpy(index_by_id[batch.targets.numpy()]), vocabulary=vocabulary, logit_bias=bias
        )
        for batch in batches
    ]


class _SampledOutput(nn.Module):
    def __init__(self, output: nn.Linear, vocabulary: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.output = output
        self.vocabulary = vocabulary
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        weight = F.embedding(self.vocabulary, self.output.weight)
        logits = torch.func.functional_call(self.output, {"weight": weight}, x)
        logits.data += self.bias  # a constant changes no gradient, so it bypasses autograd and saves a copy
        return logits


@contextmanager
def restrict_output_vocabulary(model: PreTrainedModel, batch: Batch) -> Iterator[None]:
    """Make the output layer compute only the logits of `batch.vocabulary`."""
    if batch.vocabulary is None or batch.logit_bias is None:
        yield
        return
    output = model.get_output_embeddings()
    model.set_output_embeddings(_SampledOutput(output, batch.vocabulary, batch.logit_bias))
    try:
        yield
    finally:
        model.set_output_embeddings(output)
