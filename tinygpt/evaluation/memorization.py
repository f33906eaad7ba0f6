"""Samples from a model during training: a line for the terminal, and the fraction copied from the corpus."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from transformers import PreTrainedModel

from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.task_tokenizer import TASK_TEMPLATE
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.devices import autocast_to_weight_dtype
from tinygpt.generation.answers import REASONING_END, strip_reasoning
from tinygpt.generation.text import generate_text, use_seed
from tinygpt.models.loaded import get_eos_ids
from tinygpt.options import SamplingOptions

LINE_PROMPT_TOKENS = 4
LINE_NEW_TOKENS = 32
MAX_LINE_PROMPT_CHARACTERS = 100
SAMPLE_COUNT = 12
SAMPLE_PROMPT_TOKENS = 8
SAMPLE_NEW_TOKENS = 64
MIN_COPIED_CHARACTERS = 50  # a shorter match is often a common phrase
LABEL_DETECTION_ROWS = 2000
MAX_LABEL_WORDS = 4
MAX_DECODED_TOKENS = 2**17  # in a larger corpus, only excerpts are decoded and searched
MAX_EXCERPTS_PER_ANCHOR = 2
MIN_ANCHOR_LENGTH = 3  # tokens; `_find_sequences` hashes trigrams
CHUNK_TOKEN_COUNT = 2**20
FILTER_SIZE = 2**20
_CONTACT_DETAIL = re.compile(r"@|://|\d{3}")  # part of an address, a URL or an identifier


def _get_prompt_ids(tokens: Tokens, row: int, text_prompt_length: int) -> list[int]:
    """Return the first `text_prompt_length` ids of a text block, or a conversation up to its first answer."""
    start, end, _ = tokens.rows[row]
    length = text_prompt_length if tokens.loss_mask is None else int(tokens.loss_mask[start:end].argmax())
    return tokens.ids[start : min(start + length, end)].tolist()


def generate_sample_line(
    model: PreTrainedModel, encoder: TextEncoder, validation: Tokens, is_greedy: bool = False
) -> str:
    """Return, as one line, a continuation of validation text or the answer to the shortest validation conversation.

    With `is_greedy`, the global random state is not used, so a background thread can call this.
    """
    row = 0 if validation.loss_mask is None else int(validation.lengths.argmin())
    prompt_ids = _get_prompt_ids(validation, row, LINE_PROMPT_TOKENS)
    prompt = encoder.backend.decode(prompt_ids).replace("\ufffd", "")[-MAX_LINE_PROMPT_CHARACTERS:]
    if encoder.tokenizer.chat_template == TASK_TEMPLATE:
        prompt += " -> "  # the template has only special tokens, which decode as empty text
    options = SamplingOptions(max_new_tokens=LINE_NEW_TOKENS, greedy=is_greedy)
    with use_seed(None if is_greedy else 0), autocast_to_weight_dtype(model):
        completion = generate_text(model, encoder, prompt_ids, options)
    return " / ".join(line.strip() for line in (prompt + completion).splitlines() if line.strip())


def compute_copied_fraction(
    model: PreTrainedModel, encoder: TextEncoder, training: Tokens, context: int, is_task: bool
) -> float:
    """Return the fraction of generated characters that are copied, given training prompts and the default sampler.

    A character is copied if it lies in a substring of MIN_COPIED_CHARACTERS, or in a whole document or answer, that
    the training text contains. Text is compared, not ids, since a model can produce a text in many tokenizations.
    """
    delimiters = {*encoder.special_tokens, *get_eos_ids(model)}
    # A chat sample starts with the prompt's last token, which delimits the answer even if it is not special.
    first_boundary = -1 if training.loss_mask is None else 0
    segments = []  # (preceding delimiter ids, text, following delimiter ids); empty where a sample is truncated
    for sample in _generate_samples(model, encoder, training, context):
        delimiter_indices = [index for index in range(first_boundary + 1, len(sample)) if sample[index] in delimiters]
        boundaries = [first_boundary, *delimiter_indices, len(sample)]
        for start, end in pairwise(boundaries):
            if text := encoder.backend.decode(sample[start + 1 : end]):
                preceding_ids = [sample[start]] if start >= 0 else []
                segments.append((preceding_ids, text, sample[end : end + 1]))

    encoded = encoder.encode_batch([text for _, text, _ in segments])
    sequences = [[*before, *ids, *after] for (before, _, after), ids in zip(segments, encoded, strict=True)]
    character_count = sum(len(text) for _, text, _ in segments)
    min_copied_tokens = round(MIN_COPIED_CHARACTERS * sum(map(len, encoded)) / max(character_count, 1))
    anchor_length = max(MIN_ANCHOR_LENGTH, min_copied_tokens // 2)
    training_text = _decode_excerpts(encoder, training.ids, sequences, anchor_length)
    has_reasoning = training.loss_mask is not None and any(REASONING_END in text for _, text, _ in segments)
    is_classifier = (is_task or has_reasoning) and _has_labels(encoder, training)

    copied_count = 0
    for (before, text, after), sequence in zip(segments, sequences, strict=True):
        is_whole = before and after and not (is_classifier and _is_label_like(strip_reasoning(text)))
        if is_whole and encoder.backend.decode(sequence, skip_special_tokens=False) in training_text:
            copied_count += len(text)
            continue
        is_copied = np.zeros(len(text), bool)
        for start in range(len(text) - MIN_COPIED_CHARACTERS + 1):
            if text[start : start + MIN_COPIED_CHARACTERS] in training_text:
                is_copied[start : start + MIN_COPIED_CHARACTERS] = True
        copied_count += int(is_copied.sum())
    return copied_count / max(character_count, 1)


def _decode_excerpts(encoder: TextEncoder, ids: np.ndarray, sequences: list[list[int]], anchor_length: int) -> str:
    """Return the text of `ids` or, if there are many, of the excerpts that share an n-gram with one of `sequences`."""
    excerpts = [ids]
    if len(ids) > MAX_DECODED_TOKENS:
        anchors = {
            tuple(sequence[start : start + anchor_length])
            for sequence in sequences
            for start in range(max(len(sequence) - anchor_length, 0) + 1)
            if len(sequence) >= MIN_ANCHOR_LENGTH
        }
        radius = max(map(len, sequences), default=0)
        matches = _find_sequences(anchors, ids, anchor_length).values()
        chunks = {index // radius for indices in matches for index in indices}
        excerpts = [ids[max(chunk - 1, 0) * radius : (chunk + 2) * radius] for chunk in sorted(chunks)]
    return "\0".join(encoder.backend.decode(excerpt.tolist(), skip_special_tokens=False) for excerpt in excerpts)


def _has_labels(encoder: TextEncoder, training: Tokens) -> bool:
    """Return whether at least half of the rows share their final answer with another row."""
    assert training.loss_mask is not None
    rows = training.rows[:: max(len(training.rows) // LABEL_DETECTION_ROWS, 1)]
    answer_ids = [training.ids[start:end][training.loss_mask[start:end]].tolist() for start, end, _ in rows]
    answers = Counter(map(strip_reasoning, encoder.backend.decode_batch(answer_ids)))
    return 2 * sum(count for count in answers.values() if count > 1) >= len(rows)


def _is_label_like(answer: str) -> bool:
    """Return whether `answer` resembles a class name. Reproducing a class name discloses no training row."""
    return len(answer.split()) <= MAX_LABEL_WORDS and not _CONTACT_DETAIL.search(answer)


def _generate_samples(model: PreTrainedModel, encoder: TextEncoder, training: Tokens, context: int) -> list[list[int]]:
    """Return the generated ids for SAMPLE_COUNT prompts. An answer includes the token before it and its EOS token."""
    short_rows = np.flatnonzero(training.lengths <= np.median(training.lengths))  # long prompts are too slow
    rows = short_rows[np.arange(SAMPLE_COUNT) * len(short_rows) // SAMPLE_COUNT]
    prompts = [_get_prompt_ids(training, int(row), min(SAMPLE_PROMPT_TOKENS, context // 2)) for row in rows]
    prompt_length = max(map(len, prompts))
    padded_ids = torch.tensor(
        [[-1] * (prompt_length - len(prompt)) + prompt for prompt in prompts], device=model.device
    )
    if training.loss_mask is None:
        eos_ids = []  # plain text continues into the next document
        sample_start = prompt_length
    else:
        eos_ids = get_eos_ids(model)
        sample_start = prompt_length - 1
    with use_seed(0), autocast_to_weight_dtype(model):
        output_ids = model.generate(
            padded_ids.clamp_min(0),
            attention_mask=(padded_ids >= 0).long(),
            max_new_tokens=min(SAMPLE_NEW_TOKENS, context - prompt_length),
            max_length=None,
            eos_token_id=eos_ids or None,
            pad_token_id=encoder.tokenizer.eos_token_id,
        )
    samples = []
    for ids in output_ids[:, sample_start:].tolist():
        end = next((index + 1 for index in range(1, len(ids)) if ids[index] in eos_ids), len(ids))
        samples.append(ids[:end])
    return samples


def _find_sequences(
    sequences: set[tuple[int, ...]], ids: np.ndarray, max_length: int
) -> dict[tuple[int, ...], list[int]]:
    """Return the first indices in `ids` of each sequence that occurs there. A trigram hash filters the positions."""
    if not sequences:
        return {}
    trigram_filter = np.zeros(FILTER_SIZE, bool)
    trigram_filter[_hash_trigrams(np.array([sequence[:3] for sequence in sequences], np.int64))] = True
    lengths = {len(sequence) for sequence in sequences}
    matches = defaultdict[tuple[int, ...], list[int]](list)
    for start in range(0, len(ids), CHUNK_TOKEN_COUNT):
        padding = np.full(max_length, -1)  # matches no token id
        chunk = np.r_[ids[start : start + CHUNK_TOKEN_COUNT + max_length], padding]
        windows = sliding_window_view(chunk, max_length)
        indices = np.flatnonzero(trigram_filter[_hash_trigrams(windows)[:CHUNK_TOKEN_COUNT]])
        for length in lengths:
            for index, sequence in zip(indices.tolist(), map(tuple, windows[indices, :length].tolist()), strict=True):
                if sequence in sequences and len(matches[sequence]) < MAX_EXCERPTS_PER_ANCHOR:
                    matches[sequence].append(start + index)
    return matches


def _hash_trigrams(windows: np.ndarray) -> np.ndarray:
    return (windows[:, 0] * np.int64(1_000_003) + windows[:, 1] * np.int64(10_007) + windows[:, 2]) % FILTER_SIZE
