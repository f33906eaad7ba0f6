"""The next-token distribution as an HTML bar chart that names the sampling filter that removed each token."""

from dataclasses import dataclass
from html import escape
from typing import Any

import torch
from torch import Tensor

from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.generation.sampling import compute_probabilities
from tinygpt.generation.text import MIN_TEMPERATURE
from tinygpt.views.labels import escape_invisible_characters, format_probability

CHART_TOKEN_COUNT = 15


@dataclass(frozen=True)
class Distribution:
    model_probabilities: Tensor
    sampling_probabilities: Tensor  # after the temperature and the filters
    removal_masks: dict[str, Tensor]  # by filter name: the tokens that this filter is the first to remove


def compute_distribution(logits: Tensor, temperature: float, **filters: Any) -> Distribution:
    """Apply `temperature`, then `filters` (top_k, top_p and min_p) in the given order."""
    settings: dict[str, Any] = {"temperature": max(temperature, MIN_TEMPERATURE)}
    probabilities = compute_probabilities(logits[None], **settings)[0]
    # Near temperature 0, probabilities underflow to zero, and those tokens are never sampled.
    removal_masks = {} if probabilities.all() else {"temperature": probabilities == 0}
    for name, value in filters.items():
        settings[name] = value
        was_kept = probabilities > 0
        probabilities = compute_probabilities(logits[None], **settings)[0]
        removal_masks[name.replace("_", "-")] = was_kept & (probabilities == 0)
    return Distribution(logits.softmax(dim=-1), probabilities / probabilities.sum(), removal_masks)


def _format_token(encoder: TextEncoder, token_id: int) -> str:
    text = encoder.backend.decode([token_id], skip_special_tokens=False)
    if text.strip(" ") and not text.strip(" \ufffd"):
        return "(partial character)"
    return escape_invisible_characters(text).replace("\ufffd", "…").replace("␣", "␣ ")


def _render_summary(distribution: Distribution) -> str:
    clauses = "".join(
        f'<span class="{filter_name}">{filter_name} removes {int(mask.sum()):,}</span>, '
        for filter_name, mask in distribution.removal_masks.items()
        if mask.any()
    )
    if clauses:
        clauses += "and "
    vocab_size = len(distribution.sampling_probabilities)
    kept_count = int((distribution.sampling_probabilities > 0).sum())
    return f'<p class="summary">Of {vocab_size:,} tokens, {clauses}<b>{kept_count:,}</b> can be sampled.</p>'


def render_chart(encoder: TextEncoder, distribution: Distribution) -> str:
    model_probabilities = distribution.model_probabilities
    max_probability = float(torch.maximum(model_probabilities, distribution.sampling_probabilities).max())
    rows = []
    for token_id in model_probabilities.topk(min(CHART_TOKEN_COUNT, len(model_probabilities))).indices.tolist():
        model_probability = float(model_probabilities[token_id])
        sampling_probability = float(distribution.sampling_probabilities[token_id])
        filter_name = next((name for name, mask in distribution.removal_masks.items() if mask[token_id]), "")
        status = f"removed by {filter_name}" if filter_name else format_probability(sampling_probability)
        rows.append(
            f'<div class="token {filter_name}" dir="auto">{escape(_format_token(encoder, token_id))}</div>'
            f'<div><div class="model-bar" style="width: {model_probability / max_probability:.1%}"></div>'
            f'<div class="sampling-bar" style="width: {sampling_probability / max_probability:.1%}"></div></div>'
            f'<div class="token-status {filter_name}">{status}</div>'
        )
    return (
        f'{_render_summary(distribution)}<div class="chart">{"".join(rows)}</div>'
        """<p class="note">Gray is the model's probability, and green is the sampling probability.</p>"""
    )
