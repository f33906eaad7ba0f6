"""Folding of the spelling variants that depend on the keyboard layout or the typist. It is used only for comparison."""

import re
import unicodedata

_LETTER_VARIANTS = str.maketrans("يىئكةۀأإآٱؤ،؛؟\u200c", "یییکههااااو,;? ")  # ZWNJ is often typed as a space
# Hebrew points, Arabic diacritics, tatweel, and zero-width and bidirectional formatting characters.
_OPTIONAL_MARK = re.compile(
    r"[\u05b0-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\u0640\xad\u200b\u200d-\u200f\u202a-\u202e\u2066-\u2069\ufeff]"
)
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")
_SPACE_BETWEEN_ARABIC_LETTERS = re.compile(r"(?<=[\u0621-\u06d3])\s+(?=[\u0621-\u06d3])")


def fold_characters(text: str) -> str:
    """Return `text` with one form of each letter, ASCII digits and no optional marks. ZWNJ becomes a space."""
    if text.isascii():
        return text
    text = _OPTIONAL_MARK.sub("", unicodedata.normalize("NFKC", text)).translate(_LETTER_VARIANTS)
    return _NON_ASCII_DIGIT.sub(lambda match: str(int(match[0])), text)


def fold_spelling(text: str) -> str:
    """Also join Arabic-script words, since an affix may be attached directly, with ZWNJ or with a space."""
    return text if text.isascii() else _SPACE_BETWEEN_ARABIC_LETTERS.sub("", fold_characters(text))
