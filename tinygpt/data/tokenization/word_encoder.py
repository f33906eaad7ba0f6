"""Fast encoding of text whose words recur, for the byte-level BPE tokenizers that TinyGPT trains."""

import re
from collections.abc import Callable

import numpy as np
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tinygpt.data.tokenization.tokenizer import TextEncoder

# Valid text has no surrogate code points, so they stand for special tokens, and for boundaries between texts.
BOUNDARY = "\ud800"
SEPARATOR = "\ud801"
FIRST_SPECIAL_CODE_POINT = 0xD802
SURROGATES = "\ud800-\udfff"
WORD_CACHE_SIZE = 2**17


class _WordCache(dict[str, str]):
    """A hit is a plain dictionary lookup, which is faster than a call through `lru_cache`."""

    def __init__(self, encode_word: Callable[[str], str]) -> None:
        self.encode_word = encode_word

    def __missing__(self, word: str) -> str:
        if len(self) >= WORD_CACHE_SIZE:
            self.clear()
        self[word] = self.encode_word(word)
        return self[word]


class CachedWordEncoder:
    """Splits text where no token can cross, and caches the tokenizer's encoding of each part.

    Those positions are the edges of added tokens and, by the pre-tokenizer's pattern, a space after a non-whitespace
    character.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.encoder = TextEncoder(tokenizer)
        self.boundary_id = max(tokenizer.get_vocab().values()) + 1
        self.ids_by_surrogate = {BOUNDARY: self.boundary_id}
        for index, token_id in enumerate(self.encoder.special_tokens):
            self.ids_by_surrogate[chr(FIRST_SPECIAL_CODE_POINT + index)] = token_id
        added_tokens = {
            token_id: token.content
            for token_id, token in self.encoder.backend.get_added_tokens_decoder().items()
            if not token.special
        }
        self.word_pattern = _compile_word_pattern(list(added_tokens.values()))
        self.word_cache = _WordCache(self._encode_word)

        # Each token's UTF-8 bytes, as Latin-1 text for `str.translate`.
        byte_table = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        self.token_bytes = {token_id: token.translate(byte_table) for token, token_id in tokenizer.get_vocab().items()}
        texts = added_tokens | {token_id: surrogate for surrogate, token_id in self.ids_by_surrogate.items()}
        texts[self.boundary_id + 1] = SEPARATOR
        for token_id, text in texts.items():
            self.token_bytes[token_id] = text.encode("utf-8", "surrogatepass").decode("latin-1")

    def encode(self, text: str) -> np.ndarray:
        ids = "".join(map(self.word_cache.__getitem__, self.word_pattern.findall(text)))
        return np.frombuffer(ids.encode("utf-32-le", "surrogatepass"), "<i4").astype(np.int64)

    def decode_batch(self, sequences: list[str]) -> list[str]:
        """Return the text of each sequence, which has one character, chr(id), per token."""
        text = chr(self.boundary_id + 1).join(sequences).translate(self.token_bytes)
        return text.encode("latin-1").decode("utf-8", "surrogatepass").split(SEPARATOR)

    def _encode_word(self, word: str) -> str:
        if word in self.ids_by_surrogate:
            return chr(self.ids_by_surrogate[word])
        return "".join(map(chr, self.encoder.backend.encode(word, add_special_tokens=False).ids))


def _compile_word_pattern(added_tokens: list[str]) -> re.Pattern[str]:
    """Return a pattern that matches a surrogate, an added token, or a word with its leading whitespace."""
    added_token = _build_trie_pattern(added_tokens) or "(?!)"
    initials = re.escape("".join(sorted({token[0] for token in added_tokens})))
    ordinary_characters = f"[^ {SURROGATES}{initials}]*+"
    other_character = rf"(?<=\s) |(?!{added_token})[^ {SURROGATES}]"
    word = f".{ordinary_characters}(?:(?:{other_character}){ordinary_characters})*+"
    return re.compile(f"{added_token}|[{SURROGATES}]|{word}", re.DOTALL)


def _build_trie_pattern(strings: list[str]) -> str:
    """Return a pattern that matches the longest of `strings`. Shared prefixes are compared once."""
    branches = [
        re.escape(initial) + _build_trie_pattern([string[1:] for string in strings if string.startswith(initial)])
        for initial in sorted({string[0] for string in strings if string})
    ]
    if "" in strings:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
