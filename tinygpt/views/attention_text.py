"""Attention as highlighted text. The HTML embeds one attention matrix, and playground.js displays one of its rows."""

import base64
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinygpt.errors import TinyGPTError
from tinygpt.evaluation.loss import restrict_logits
from tinygpt.views.token_spans import Segment, render_spans

MAX_ATTENTION_TOKENS = 2048  # the weights of all layers and heads stay in memory, which is quadratic in this
QUANTIZATION_SCALE = 255


def _quantize_weights(weights: Tensor) -> Tensor:
    """Return round(255 * sqrt(weights)) as uint8. The square root gives small weights a finer resolution."""
    if not weights.is_floating_point():  # already quantized
        return weights
    return weights.float().clamp(0, 1).sqrt_().mul_(QUANTIZATION_SCALE).round_().byte()


@torch.no_grad()
def compute_quantized_attention(model: PreTrainedModel, ids: Sequence[int]) -> Sequence[Tensor]:
    """Return each layer's quantized attention weights, with shape (1, heads, queries, keys)."""
    if len(ids) > MAX_ATTENTION_TOKENS:
        raise TinyGPTError(
            f"The text has {len(ids):,} tokens, but the attention view supports at most {MAX_ATTENTION_TOKENS:,}."
        )
    input_ids = torch.tensor([ids], device=model.device)

    def is_attention_matrix(value: Any) -> bool:
        return torch.is_tensor(value) and value.shape[2:] == (len(ids), len(ids))

    def quantize_output(module: nn.Module, arguments: Any, output: Any) -> Any:
        """Quantize after each layer, since the float weights of all layers would take gigabytes."""
        is_attention_output = type(output) is tuple and len(output) == 2 and is_attention_matrix(output[1])
        return (output[0], _quantize_weights(output[1])) if is_attention_output else None

    with restrict_logits(model, input_ids.new_zeros(1)), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(quantize_output, prepend=True))
        output = model(input_ids=input_ids, use_cache=False, output_attentions=True)
    layer_weights = getattr(output, "attentions", None)
    if not layer_weights or not all(map(is_attention_matrix, layer_weights)):
        raise TinyGPTError(f"A {model.config.model_type} model does not return token-to-token attention weights.")
    return [_quantize_weights(weights) for weights in layer_weights]


def render_attention_text(
    segments: Sequence[Segment], layer_weights: Sequence[Tensor], layer: int, head: int | None
) -> str:
    """Return the HTML for one layer and head, or for the mean of the layer's heads if `head` is None."""
    if layer >= len(layer_weights):
        raise TinyGPTError(f"layer is {layer}, but the model's attention layers are 0 to {len(layer_weights) - 1}.")
    head_weights = layer_weights[layer][0] if head is None else layer_weights[layer][0, head, None]
    token_weights = (head_weights / QUANTIZATION_SCALE).square_().mean(dim=0).cpu().numpy()
    # A multi-token segment uses its last token as the query, and sums the weights of its tokens as a key.
    query_rows = token_weights[[segment.end - 1 for segment in segments]]
    segment_weights = np.add.reduceat(query_rows, [segment.start for segment in segments], axis=1)
    quantized_weights = _quantize_weights(torch.from_numpy(segment_weights)).numpy()
    encoded_weights = base64.b64encode(quantized_weights.tobytes()).decode()
    return (
        '<p class="top-keys" aria-live="polite"></p>'
        f'<div class="tokens" dir="auto" tabindex="0" data-weights="{encoded_weights}">'
        f"{render_spans(segments, [''] * len(segments))}</div>"
        '<p class="note">Select a query token by hovering, tapping or with the arrow keys. Color intensity shows the '
        "attention weight. The gray tokens after it are hidden by the causal mask.</p>"
    )
