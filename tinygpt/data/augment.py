"""Data augmentation for tasks. Variants of a row teach a model to copy values from its prompt, not to memorize them."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
from transformers import PreTrainedTokenizerFast

from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.bpe_dropout import build_merge_table
from tinygpt.data.tokenization.task_tokenizer import BYTE_LEVEL_SPACE
from tinygpt.data.tokenization.word_encoder import CachedWordEncoder

SPLIT_PROBABILITY = 0.05  # BPE-dropout, for each distinct token of a prompt
SWAP_PROBABILITY = 0.7  # for each copied value
SPLICE_PROBABILITY = 0.3  # that a new name is joined from two others
MIN_NAME_FRACTION = 0.3  # in a field of names, this fraction of the values are distinct, and as many have several words
MIN_COPIED_FRACTION = 0.9  # of a field's values; a label that is only sometimes in the prompt must not be swapped
SAMPLED_ROW_COUNT = 20_000
TEMPLATE_CACHE_SIZE = 2**17

type IdString = str  # one character, chr(id), per token, so that str methods search and slice it; spaces are separate
type PoolKey = tuple[IdString, IdString]  # a field's key, and its answer's fields that are not copied
# The part of an answer that follows a JSON key, or the whole answer: the preceding token, the value and its start.
type Field = tuple[IdString, IdString, int]


class ValuePool:
    """Values that can replace each other."""

    def __init__(self, values: list[str]) -> None:
        self.values = values
        multiword_count = sum(" " in value for value in values)
        self.has_names = min(len(set(values)), multiword_count) > MIN_NAME_FRACTION * len(values)

    def sample_value(self, rng: random.Random) -> str:
        """Return one of the values or, for names, possibly the first words of one with the last words of another."""
        value = self.values[int(rng.random() * len(self.values))]
        if not self.has_names or rng.random() >= SPLICE_PROBABILITY:
            return value
        first_words = value.split(" ")
        last_words = self.values[int(rng.random() * len(self.values))].split(" ")
        end = 1 + int(rng.random() * len(first_words))
        start = int(rng.random() * len(last_words))
        return " ".join(first_words[:end] + last_words[start:])


# A row's text, split around its swappable values, with a BOUNDARY after the prompt and after the answer. Then, for each
# of those values, its pool and the indices of its parts in the prompt and in the answer.
type RowTemplate = tuple[list[str], list[tuple[ValuePool, int, int]]]


class Augmenter:
    """Swaps the values that an answer copies from its prompt, then applies BPE-dropout. It needs a task tokenizer.

    Invariant: before BPE-dropout, the ids of a variant are the tokenizer's encoding of its text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, tokens: Tokens) -> None:
        # Slicing a plain array is several times faster than slicing an np.memmap.
        self.tokens = replace(tokens, ids=np.asarray(tokens.ids), loss_mask=np.asarray(tokens.loss_mask))
        self.encoder = CachedWordEncoder(tokenizer)
        self.splitter = TokenSplitter(tokenizer, self.encoder.boundary_id)
        self.space_expansions = {
            token: chr(self.splitter.space_id) + chr(bare_token)
            for bare_token, token in self.splitter.spaced_ids.items()
        }
        added_tokens = re.escape("".join(map(chr, tokenizer.backend_tokenizer.get_added_tokens_decoder())))
        self.field_pattern = re.compile(f"[^{added_tokens}]+(?=[{added_tokens}])")
        self.get_template = lru_cache(TEMPLATE_CACHE_SIZE)(self._build_template)

        sampled_indices = np.unique(np.arange(SAMPLED_ROW_COUNT) * len(tokens.rows) // SAMPLED_ROW_COUNT)
        rows = [self._parse_row(row_index) for row_index in sampled_indices.tolist()]
        field_counts = Counter(key for _, _, fields in rows for key, _, _ in fields)
        copy_counts = Counter(key for prompt, _, fields in rows for key, value, _ in fields if value in prompt)
        self.copied_keys = {key for key in field_counts if copy_counts[key] >= MIN_COPIED_FRACTION * field_counts[key]}

        values = defaultdict[PoolKey, list[IdString]](list)
        for prompt, _, fields in rows:
            copied_fields, other_fields = self._partition_fields(prompt, fields)
            for key, value, _ in copied_fields:
                values[key, other_fields].append(value)
        self.pools = {key: ValuePool(self.encoder.decode_batch(pool_values)) for key, pool_values in values.items()}

    def __call__(self, row_indices: np.ndarray, context: int, seed: int) -> Tokens:
        """Return a variant of each row, or the stored row where its variant exceeds `context`."""
        rng = random.Random(seed)
        texts: list[str] = []
        for parts, slots in map(self.get_template, row_indices.tolist()):
            offset = len(texts)
            texts += parts
            for pool, prompt_index, answer_index in slots:
                if rng.random() < SWAP_PROBABILITY:
                    texts[offset + prompt_index] = texts[offset + answer_index] = pool.sample_value(rng)
        ids = self.splitter.apply_bpe_dropout(self.encoder.encode("".join(texts)), rng)

        is_boundary = ids == self.encoder.boundary_id
        ends = np.flatnonzero(is_boundary) - np.arange(2 * len(row_indices))  # of each prompt and each answer
        loss_mask = np.repeat(np.tile([False, True], len(row_indices)), np.diff(ends, prepend=0))
        row_ends = ends[1::2]
        spans = np.column_stack((np.r_[0, row_ends[:-1]], row_ends, self.tokens.rows[row_indices, 2]))
        variants = Tokens(ids[~is_boundary], spans, self.tokens.separator_ids, loss_mask)
        return self._replace_overlong_rows(variants, row_indices, context)

    def _replace_overlong_rows(self, variants: Tokens, row_indices: np.ndarray, context: int) -> Tokens:
        assert variants.loss_mask is not None and self.tokens.loss_mask is not None
        ids = [variants.ids]
        loss_masks = [variants.loss_mask]
        token_count = len(variants.ids)
        for index in np.flatnonzero(variants.lengths > context):
            start, end, _ = self.tokens.rows[row_indices[index]]
            ids.append(self.tokens.ids[start:end])
            loss_masks.append(self.tokens.loss_mask[start:end])
            variants.rows[index, :2] = token_count, token_count + end - start
            token_count += end - start
        return Tokens(np.concatenate(ids), variants.rows, variants.separator_ids, np.concatenate(loss_masks))

    def _parse_row(self, row_index: int) -> tuple[IdString, IdString, list[Field]]:
        """Return a stored row's prompt, its answer and the answer's fields."""
        assert self.tokens.loss_mask is not None
        start, end, _ = self.tokens.rows[row_index].tolist()
        ids = "".join(map(chr, self.tokens.ids[start:end].tolist()))
        answer_start = self.tokens.loss_mask[start:end].argmax()
        prompt = ids[:answer_start].translate(self.space_expansions)
        answer = ids[answer_start:].translate(self.space_expansions)
        previous_tokens = prompt[-1] + answer
        matches = self.field_pattern.finditer(answer)
        return prompt, answer, [(previous_tokens[match.start()], match[0], match.start()) for match in matches]

    def _partition_fields(self, prompt: IdString, fields: list[Field]) -> tuple[list[Field], IdString]:
        """Return the fields that are copied from the prompt, and the concatenation of the others.

        A pool holds values of answers whose other fields are equal, so that a city never gets the wrong country.
        """
        copied_fields = []
        other_fields = ""
        for field in fields:
            key, value, _ = field
            if key in self.copied_keys and value in prompt:
                copied_fields.append(field)
            else:
                other_fields += key + value
        return copied_fields, other_fields

    def _build_template(self, row_index: int) -> RowTemplate:
        prompt, answer, fields = self._parse_row(row_index)
        copied_fields, other_fields = self._partition_fields(prompt, fields)
        boundary = chr(self.encoder.boundary_id)
        ids = prompt + boundary + answer + boundary
        prompt_spans = [(prompt.find(value), prompt.rfind(value) + len(value)) for _, value, _ in copied_fields]
        slots = []
        cuts = [0, len(ids)]
        for (key, value, field_start), (start, end) in zip(copied_fields, prompt_spans, strict=True):
            pool = self.pools.get((key, other_fields))
            overlap_count = sum([start < other_end and other_start < end for other_start, other_end in prompt_spans])
            if pool and end - start == len(value) and overlap_count == 1:  # it occurs once, and in no other value
                answer_start = len(prompt) + 1 + field_start
                cuts += start, end, answer_start, answer_start + len(value)
                slots.append((pool, start, answer_start))
        cuts = sorted(set(cuts))
        parts = self.encoder.decode_batch([ids[start:end] for start, end in pairwise(cuts)])
        return parts, [(pool, cuts.index(first), cuts.index(second)) for pool, first, second in slots]


class TokenSplitter:
    """BPE-dropout that splits a token the same way in a prompt and in its answer, so that it can still be copied.

    A token with a leading space counts as a space and its bare token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, boundary_id: int) -> None:
        self.boundary_id = boundary_id  # the largest id
        self.space_id: int = tokenizer.convert_tokens_to_ids(BYTE_LEVEL_SPACE)
        merges = build_merge_table(tokenizer)
        self.merges = {token: pair for token, pair in merges.items() if pair[0] != self.space_id}
        self.spaced_ids = {pair[1]: token for token, pair in merges.items() if pair[0] == self.space_id}  # by bare id
        self.table_size = boundary_id + 1
        self.bare_ids = np.arange(self.table_size)
        self.bare_ids[list(self.spaced_ids.values())] = list(self.spaced_ids)
        self.can_split = np.isin(self.bare_ids, list(self.merges))

    def apply_bpe_dropout(self, ids: np.ndarray, rng: random.Random) -> np.ndarray:
        """Split tokens of `ids`, which alternates prompts and answers, each followed by `boundary_id`."""
        indices = np.flatnonzero(self.can_split[ids])
        segment_indices = (ids == self.boundary_id).cumsum()[indices]
        keys = (segment_indices >> 1) * self.table_size + self.bare_ids[ids[indices]]  # one per row and bare token
        prompt_keys = np.sort(keys[segment_indices & 1 == 0])
        prompt_keys = prompt_keys[np.diff(prompt_keys, prepend=-1) > 0]
        draws = np.random.default_rng(rng.getrandbits(64)).random(len(prompt_keys))
        split_keys = prompt_keys[draws < SPLIT_PROBABILITY]
        parts_by_key = {key: self._split_token(key % self.table_size, rng) for key in split_keys.tolist()}

        is_split = np.isin(keys, split_keys, kind="table")
        indices = indices[is_split]
        part_counts = np.ones(len(ids), np.int64)
        replacements: list[int] = []
        replaced_lengths = []
        merged_space_indices = []
        columns = (indices, keys[is_split], ids[indices], ids[indices - 1])
        for index, key, token, previous_token in zip(*(column.tolist() for column in columns), strict=True):
            parts = parts_by_key[key]
            spaced_part = self.spaced_ids.get(parts[0])
            if token != key % self.table_size:  # it has a leading space
                parts = [self.space_id, *parts] if spaced_part is None else [spaced_part, *parts[1:]]
            elif previous_token == self.space_id and spaced_part is not None:
                parts = [spaced_part, *parts[1:]]
                merged_space_indices.append(index - 1)
            replacements += parts
            replaced_lengths.append(len(parts))
        part_counts[indices] = replaced_lengths
        part_counts[merged_space_indices] = 0
        result = np.repeat(ids, part_counts)
        result[np.repeat(part_counts > 1, part_counts)] = replacements
        return result

    def _split_token(self, token: int, rng: random.Random) -> list[int]:
        """Undo the token's last merge, and recursively each half's with SPLIT_PROBABILITY."""
        parts = []
        for half in self.merges[token]:
            if half in self.merges and rng.random() < SPLIT_PROBABILITY:
                parts += self._split_token(half, rng)
            else:
                parts.append(half)
        return parts
