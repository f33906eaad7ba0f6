"""Where a model looks: ours, or any stock one that can tell."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tinygpt.console import log_message
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError

MOST_TOKENS = 512
ANSWER_TOKENS = 32  # that an encoder-decoder writes, so that its decoder has something to look from
SENTENCEPIECE_SPACE = "\u2581"
Spans = list[tuple[int, int] | str]  # for each token, its place in the text or the name of a marker


@dataclass(frozen=True)
class Attention:
    weights: np.ndarray  # (layers, heads, queries, keys)
    queries: tuple[str, Spans]
    keys: tuple[str, Spans]


def _encode(encoder: TextEncoder, text: str) -> tuple[list[int], Spans]:
    has_gap = (mask := encoder.tokenizer.mask_token) and mask in text  # only then is a marker more than text
    encoding = (encoder.tokenizer.backend_tokenizer if has_gap else encoder.backend).encode(text)
    if not encoding.ids or all(encoding.special_tokens_mask):
        raise TinyGPTError("The text is empty.")
    if (unknown := encoder.tokenizer.unk_token_id) in encoding.ids:
        log_message(f"The model does not know all of this text, and sees {encoder.tokenizer.unk_token} in places.")
    spans: Spans = list(encoding.offsets)
    tokens = zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, strict=True)
    for place, (token_id, token, is_special) in enumerate(tokens):
        if is_special or token_id == unknown:
            spans[place] = encoder.backend.id_to_token(token_id)
        elif token == SENTENCEPIECE_SPACE:  # its span would be the letter after it
            spans[place] = (0, 0)
    return encoding.ids, spans


@torch.no_grad()
def compute_attention(model: Any, encoder: TextEncoder, text: str, part: str | None = None) -> Attention:
    """`part` is for an encoder-decoder: "encoder", "decoder" or "cross"."""
    ids, spans = _encode(encoder, text)
    most = min(MOST_TOKENS, getattr(model.config, "max_position_embeddings", None) or MOST_TOKENS)
    if len(ids) > most:
        raise TinyGPTError(f"The text is {len(ids):,} tokens. The most that can be drawn for this model is {most}.")
    inputs, source = {"input_ids": torch.tensor([ids], device=model.device)}, (text, spans)
    field, queries, keys = "attentions", source, source
    if getattr(model.config, "is_encoder_decoder", False):
        written = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False, num_beams=1)
        inputs["decoder_input_ids"], answer = written, _decode(encoder, written[0].tolist())
        part = part or "encoder"
        field = f"{part}_attentions"
        queries, keys = source if part == "encoder" else answer, answer if part == "decoder" else source
    elif part:
        raise TinyGPTError("--part is for a model with an encoder and a decoder, such as T5.")
    layers = getattr(model(**inputs, output_attentions=True), field, None)
    if not layers or any(each is None or each.shape[2:] != (len(queries[1]), len(keys[1])) for each in layers):
        raise TinyGPTError(f"A {model.config.model_type} model does not give a map of tokens by tokens.")
    return Attention(torch.cat(layers).float().cpu().numpy(), queries, keys)


def _decode(encoder: TextEncoder, ids: list[int]) -> tuple[str, Spans]:
    text, spans = "", Spans()
    for count, token_id in enumerate(ids, 1):
        start, text = len(text.rstrip("\ufffd")), encoder.backend.decode(ids[:count])
        spans.append(encoder.special_tokens.get(token_id) or (start, len(text)))
    return text, spans
