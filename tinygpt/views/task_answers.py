"""A task model's greedy answer and the most probable alternatives, each with its probability."""

import math
import re
from collections import defaultdict
from difflib import SequenceMatcher
from html import escape

import torch
from transformers import PreTrainedModel

from tinygpt.data.conversations.encoder import EncodedConversation
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError
from tinygpt.evaluation.accuracy import compute_log_probabilities
from tinygpt.generation.text import Completion, build_eos_arguments, generate_completion, get_max_new_tokens
from tinygpt.options import SamplingOptions
from tinygpt.views.labels import format_probability

MAX_ALTERNATIVES = 4
BEAM_WIDTH = 8  # larger than MAX_ALTERNATIVES, since some beams are different tokenizations of the same text
MAX_EXTRA_TOKENS = 16  # by which an alternative may be longer than the greedy answer
_WORD_OR_SEPARATOR = re.compile(r"\w+|\W")


def generate_greedy_answer(model: PreTrainedModel, encoder: TextEncoder, prompt_ids: list[int]) -> Completion:
    context_length = model.config.max_position_embeddings
    available_tokens = context_length - len(prompt_ids)
    if available_tokens < 1:
        raise TinyGPTError(
            f"The prompt has {len(prompt_ids):,} tokens, but must be shorter than the context length, "
            f"{context_length:,}."
        )
    options = SamplingOptions(greedy=True)
    max_new_tokens = min(available_tokens, get_max_new_tokens(options, available_tokens))
    return generate_completion(model, encoder, prompt_ids, options, max_new_tokens)


def rank_answers(
    model: PreTrainedModel, encoder: TextEncoder, prompt_ids: list[int], greedy_answer: Completion
) -> list[tuple[str, float]]:
    """Return (text, probability) for `greedy_answer`, then for the most probable alternatives from beam search."""
    context_length = model.config.max_position_embeddings
    eos_arguments = build_eos_arguments(model, encoder)
    input_ids = torch.tensor([prompt_ids], device=model.device)
    beams = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=min(len(greedy_answer.ids) + MAX_EXTRA_TOKENS, context_length - len(prompt_ids)),
        do_sample=False,
        num_beams=BEAM_WIDTH,
        num_return_sequences=BEAM_WIDTH,
        length_penalty=0.0,  # rank by unnormalized probability
        **eos_arguments,
    )
    texts_by_ids = {tuple(greedy_answer.ids): greedy_answer.text}
    for ids in beams[:, len(prompt_ids) :].tolist():
        eos_indices = [index for index, token_id in enumerate(ids) if token_id in eos_arguments["eos_token_id"]]
        if eos_indices:
            texts_by_ids.setdefault(tuple(ids[: eos_indices[0] + 1]), encoder.backend.decode(ids[: eos_indices[0]]))

    rows = [
        EncodedConversation([*prompt_ids, *ids], [False] * len(prompt_ids) + [True] * len(ids)) for ids in texts_by_ids
    ]
    log_probabilities = compute_log_probabilities(model, rows, context_length)
    probabilities = defaultdict[str, float](float)
    for text, log_probability in zip(texts_by_ids.values(), log_probabilities, strict=True):
        probabilities[text] += math.exp(log_probability)
    greedy_item, *alternatives = probabilities.items()
    return [greedy_item, *sorted(alternatives, key=lambda item: -item[1])[:MAX_ALTERNATIVES]]


def _highlight_differences(text: str, reference_text: str) -> str:
    """Return `text` as HTML, with <mark> around the words that differ from `reference_text`."""
    words = _WORD_OR_SEPARATOR.findall(text)
    reference_words = _WORD_OR_SEPARATOR.findall(reference_text)
    parts = []
    for opcode, _, _, start, end in SequenceMatcher(None, reference_words, words, autojunk=False).get_opcodes():
        part = escape("".join(words[start:end]))
        parts.append(part if opcode == "equal" else f"<mark>{part}</mark>")
    return "".join(parts)


def render_answers(ranked_answers: list[tuple[str, float]], is_truncated: bool) -> str:
    (greedy_text, greedy_probability), *alternatives = ranked_answers
    greedy_row, *alternative_rows = (
        f'<div class="answer"><div class="text">{_highlight_differences(text, greedy_text) or "(empty)"}</div>'
        f'<div class="probability">{format_probability(probability)}</div>'
        f'<div class="bar" style="width: {probability:.1%}"></div></div>'
        for text, probability in ranked_answers
    )
    notes = ["Each probability is that of the complete answer. Highlights show where an alternative differs."]
    if is_truncated:
        notes.append("The answer reached the token limit and was truncated.")
    elif any(probability > greedy_probability for _, probability in alternatives):
        notes.append("Greedy decoding missed a more probable answer.")
    alternatives_html = f"<h3>Alternatives</h3>{''.join(alternative_rows)}" if alternative_rows else ""
    return f'<h3>Answer</h3>{greedy_row}{alternatives_html}<p class="note">{" ".join(notes)}</p>'
