"""Constrained decoding for a JSON Schema: llguidance computes the allowed tokens, and all others are masked."""

import json
import math
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import jsonschema
lazy from llguidance import LLMatcher, LLTokenizer

from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError, summarize_error

# Allow any formatting that the model was trained on, but no unbounded run of whitespace.
GRAMMAR_OPTIONS: Any = {"whitespace_pattern": r"[ \n\t]{1,40}", "json_allow_general_unicode_escapes": True}
CLOSING_CHARACTERS = '}]",:'  # those that end a value soonest come first
MAX_CLOSING_TOKENS = 2000
MAX_ERROR_LENGTH = 300  # characters
JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"')


def read_schema(source: Any) -> dict[str, Any]:
    """Return the validated schema from `source`, which is a path or a dict."""
    name = "The schema" if isinstance(source, dict) else str(source)
    try:
        schema = json.loads(json.dumps(source) if isinstance(source, dict) else Path(source).expanduser().read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise TinyGPTError(f"--json-schema must be a JSON file, but {name} is not: {summarize_error(error)}") from error
    if not isinstance(schema, dict):
        raise TinyGPTError(f'{name} is not a JSON Schema, which is an object such as {{"type": "object"}}.')
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise TinyGPTError(f"{name} is not a valid JSON Schema: at {error.json_path}, {error.message}.") from error
    # This also rejects a $ref to another file or to a URL, so the validator never fetches one.
    grammar = LLMatcher.grammar_from_json_schema(schema, GRAMMAR_OPTIONS)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error or messages:
        raise TinyGPTError(f"{name} cannot be enforced: {' '.join(messages[0].split())}")
    return schema


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class JsonSchema:
    """A schema, compiled for one model's vocabulary."""

    def __init__(self, schema: dict[str, Any], encoder: TextEncoder, vocab_size: int, eos_ids: list[int]) -> None:
        self.eos_ids = eos_ids
        self.tokenizer = LLTokenizer(encoder.backend.to_str(), n_vocab=vocab_size, eos_token=eos_ids)
        grammar = LLMatcher.grammar_from_json_schema(schema, GRAMMAR_OPTIONS)
        self.initial_matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        validator_class = jsonschema.validators.validator_for(schema)
        self.validator = validator_class(schema, format_checker=validator_class.FORMAT_CHECKER)

    def is_valid(self, text: str) -> bool:
        try:
            return self.validator.is_valid(json.loads(text, parse_constant=_reject_constant))
        except ValueError, RecursionError:
            return False

    def coerce_text(self, text: str) -> str | None:
        """Return the first valid one of `text` and `text` quoted as a JSON string, or None if neither is valid."""
        return next(filter(self.is_valid, (text, json.dumps(text, ensure_ascii=False))), None)

    def compute_token_mask(self, matchers: Sequence[LLMatcher]) -> np.ndarray:
        """Return which tokens are allowed next, as a boolean array of shape (matchers, vocabulary)."""
        bitmasks = b"".join(matcher.compute_bitmask() for matcher in matchers)
        for matcher in matchers:
            if matcher.is_error():
                reason = " ".join(matcher.get_error().split())[:MAX_ERROR_LENGTH]
                raise TinyGPTError(f"The schema cannot be enforced: {reason}")
        bits = np.frombuffer(bitmasks, np.uint8).reshape(len(matchers), -1)
        return np.unpackbits(bits, axis=1, count=self.tokenizer.vocab_size, bitorder="little").view(bool)

    def complete_truncated(self, ids: list[int]) -> str:
        """Return the text of the truncated answer `ids`, followed by a short suffix that makes it valid."""
        matcher = self.initial_matcher.deep_copy()
        matcher.consume_tokens(ids)
        ids = list(ids)
        rng = random.Random(0)
        for _ in range(MAX_CLOSING_TOKENS):
            text = self.tokenizer.decode_str(ids)
            if matcher.is_accepting():
                return text
            is_in_string = '"' in JSON_STRING_PATTERN.sub("", text)
            characters = '"' if is_in_string else CLOSING_CHARACTERS
            closing_ids = (self.tokenizer.greedy_tokenize(character)[0] for character in characters)
            is_allowed = self.compute_token_mask([matcher])[0]
            closing_id = next((token_id for token_id in closing_ids if is_allowed[token_id]), None)
            # A required value or a string pattern may allow no closing token. A fixed choice could then loop forever.
            ids.append(closing_id or self._choose_random_token(is_allowed, rng))
            matcher.consume_token(ids[-1])
        raise TinyGPTError("A truncated answer cannot be made valid under the schema. Increase --max-new-tokens.")

    def _choose_random_token(self, is_allowed: np.ndarray, rng: random.Random) -> int:
        allowed_ids = np.flatnonzero(is_allowed).tolist()
        non_whitespace_ids = [token_id for token_id in allowed_ids if self.tokenizer.decode_bytes([token_id]).strip()]
        return rng.choice(non_whitespace_ids or allowed_ids)


class SchemaProcessor:
    """A logits processor for one call of `generate` or, with a sliding window, for consecutive calls."""

    def __init__(self, schema: JsonSchema, row_count: int) -> None:
        self.schema = schema
        self.has_started = False
        self.matchers = {row: schema.initial_matcher.deep_copy() for row in range(row_count)}  # of the unfinished rows

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        if self.has_started:
            last_ids = ids[:, -1].tolist()
            for row in list(self.matchers):
                if last_ids[row] in self.schema.eos_ids:
                    del self.matchers[row]
                else:
                    self.matchers[row].consume_token(last_ids[row])
        self.has_started = True
        is_allowed = np.ones(logits.shape, bool)
        if self.matchers:
            is_allowed[list(self.matchers)] = self.schema.compute_token_mask(list(self.matchers.values()))
        return logits.where(torch.from_numpy(is_allowed).to(logits.device), -math.inf)
