"""Display labels for tokens. They are sliced from the source text, not taken from the tokenizer's vocabulary."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby

from tinygpt.errors import TinyGPTError

MAX_TEXT_LENGTH = 10_000  # characters; a loose bound on the token limit that can be checked without a tokenizer
WHITESPACE_SYMBOLS = {" ": "␣", "\n": "↵", "\r": "↵", "\t": "⇥"}
ZERO_WIDTH_JOINER = "\u200d"
ZERO_WIDTH_NON_JOINER = "\u200c"
NON_LEFT_JOINING_LETTERS = "اأإآٱدذڈرزژڑوؤۆةۀءے"  # they never join the following letter
HAMZA = "ء"  # it joins on neither side


def check_text_length(text: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise TinyGPTError(
            f"The text has {len(text):,} characters, but attention is displayed for at most {MAX_TEXT_LENGTH:,}."
        )


def format_probability(probability: float) -> str:
    """Format as a percentage, without rounding to 0% or 100%."""
    if 0 < probability < 0.001:
        return "under 0.1%"
    if 0.999 < probability < 1:
        return "over 99.9%"
    return f"{probability:.1%}"


def is_right_to_left(text: str) -> bool:
    directions = [unicodedata.bidirectional(character) for character in text]
    return directions.count("R") + directions.count("AL") > directions.count("L")


def format_code_point(character: str) -> str:
    return f"[U+{ord(character):04X}]"


def _escape_character(character: str) -> str:
    if character in WHITESPACE_SYMBOLS:
        return WHITESPACE_SYMBOLS[character]
    return format_code_point(character) if unicodedata.category(character) == "Cc" else character


def escape_invisible_characters(text: str) -> str:
    """Replace whitespace and control characters with visible symbols."""
    return "ZWNJ" if text == ZERO_WIDTH_NON_JOINER else "".join(map(_escape_character, text))


def _is_cursive_join(text: str, index: int) -> bool:
    """Return whether `text[index - 1]` and `text[index]` are Arabic-script letters that join."""
    pair = text[max(index - 1, 0) : index + 1]
    are_letters = all(unicodedata.bidirectional(character) == "AL" and character.isalpha() for character in pair)
    return len(pair) == 2 and are_letters and pair[0] not in NON_LEFT_JOINING_LETTERS and pair[1] != HAMZA


def build_token_labels(text: str, spans: Sequence[tuple[int, int] | str]) -> list[str]:
    """Return one label per span, which is a token's character offsets in `text` or a special token's name.

    Zero-width joiners preserve the contextual form that an Arabic-script letter has in its word.
    """
    labels = []
    for span, group in groupby(spans):
        token_count = len(list(group))
        if isinstance(span, str):
            labels += [span] * token_count
            continue
        start, end = span
        # A leading space is dropped, since its symbol resembles a Persian letter.
        label = escape_invisible_characters(text[start:end].removeprefix(" ") or " ")
        if _is_cursive_join(text, start):
            label = ZERO_WIDTH_JOINER + label
        if _is_cursive_join(text, end):
            label += ZERO_WIDTH_JOINER
        if token_count == 1:
            labels.append(label)
        else:  # a rare character is encoded as several byte tokens with the same offsets
            labels += [f"{label} {index + 1}/{token_count}" for index in range(token_count)]
    return labels
