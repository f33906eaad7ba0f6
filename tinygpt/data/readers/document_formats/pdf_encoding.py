"""Detection of PDF fonts whose ToUnicode map is missing or wrong, so that their text would be garbled."""

import re
import unicodedata
from itertools import pairwise

lazy from playa.font import CIDFont, Font

MAX_UNMAPPED_FRACTION = 0.1  # of a font's glyphs on a page; above it, the font's other glyphs are unreliable too
MAX_IMPLAUSIBLE_FRACTION = 0.2  # of the words
MIN_WORD_COUNT = 20

# Control characters other than white space, surrogates, private-use characters and U+FFFD.
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f\ud800-\uf8ff\ufffd-\uffff]")
_NO_VOWEL = re.compile("[b-df-hj-np-tv-xz]+", re.IGNORECASE)
_ONLY_ACCENTED = re.compile("[\xa1-\u024f]+")  # another alphabet's code page, read as Latin-1


class FontChecker:
    """Counts the glyphs of one font that have no Unicode value."""

    def __init__(self, font: Font) -> None:
        self.glyph_count = 0
        self.unmapped_count = 0
        # For a code that the map lacks, playa returns chr(code). In a CID font, that code is a glyph index.
        to_unicode = font.tounicode if isinstance(font, CIDFont) else None
        self.mapped_texts = None if to_unicode is None else set(to_unicode.bytes2unicode.values())
        self.has_no_map = isinstance(font, CIDFont) and to_unicode is None and font.unicode_map is None

    def check_glyph(self, text: str | None) -> str:
        """Count the glyph and return `text`, or "" if that is not the glyph's Unicode value."""
        self.glyph_count += 1
        is_mapped = bool(text) if self.mapped_texts is None else text in self.mapped_texts
        if text is None or not is_mapped or _NOT_TEXT.search(text):
            self.unmapped_count += 1
            return ""
        return text

    @property
    def is_broken(self) -> bool:
        return self.unmapped_count > MAX_UNMAPPED_FRACTION * self.glyph_count


def is_garbled(text: str) -> bool:
    """Return whether many words are implausible in any language, as when a complete map has the wrong letters."""
    words = re.findall(r"[^\W\d_]{4,}", text[:100_000])
    return len(words) >= MIN_WORD_COUNT and sum(map(_is_implausible, words)) > MAX_IMPLAUSIBLE_FRACTION * len(words)


def _is_implausible(word: str) -> bool:
    if _NO_VOWEL.fullmatch(word) or _ONLY_ACCENTED.fullmatch(word):
        return True
    case_changes = sum(first.islower() and second.isupper() for first, second in pairwise(word))
    # Chinese, Japanese and Korean mix scripts without spaces, and start at U+2E80.
    scripts = {unicodedata.name(letter, "").partition(" ")[0] for letter in word if letter < "\u2e80"}
    return case_changes > 1 or len(scripts - {"MODIFIER"}) > 1
