"""Tokens as running HTML text, with one span per segment so that each can be styled."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

lazy from tokenizers import Tokenizer
lazy from tokenizers.decoders import DecodeStream

from tinygpt.console import strip_control_characters

STYLESHEET = """
.tokens { white-space: pre-wrap; overflow-wrap: anywhere; }
.tokens div { unicode-bidi: plaintext; text-align: start; }
.tokens .special-token { unicode-bidi: isolate; direction: ltr; font: 0.8em monospace; }
.tokens .invisible { padding-inline: 0.15em; }
.tokens .newline::before { content: "↵"; opacity: 0.6; }
"""


@dataclass
class Segment:
    """The text of the tokens `ids[start:end]`: one token, or several that form one character."""

    text: str
    start: int
    end: int
    is_special_token: bool = False


def decode_segments(tokenizer: Tokenizer, ids: Sequence[int]) -> list[Segment]:
    """Decode `ids` into segments. Every token belongs to exactly one."""
    special_ids = {token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    decoder = DecodeStream(skip_special_tokens=False)
    segments: list[Segment] = []
    start = 0
    for end, token_id in enumerate(ids, 1):
        if text := decoder.step(tokenizer, token_id):
            # A combining mark has zero width, so it is merged into the previous segment.
            if segments and all(unicodedata.category(character) == "Mn" for character in text):
                segments[-1].text += text
                segments[-1].end = end
            else:
                segments.append(Segment(text, start, end, token_id in special_ids))
            start = end
    if start < len(ids):  # the last tokens are an incomplete UTF-8 sequence
        segments.append(Segment(tokenizer.decode(ids[start:], skip_special_tokens=False), start, len(ids)))
    return segments


def _get_css_class(segment: Segment) -> str:
    if segment.is_special_token:
        return "special-token"
    if all(unicodedata.category(character) in ("Cc", "Cf") and character != "\t" for character in segment.text):
        return "newline" if "\n" in segment.text else "invisible"  # such as ZWNJ
    return ""


def render_spans(segments: Sequence[Segment], span_attributes: Iterable[str]) -> str:
    """Return one span per segment. `span_attributes` contains the additional HTML attributes of each."""
    parts = []
    is_mid_line = False
    for segment, attributes in zip(segments, span_attributes, strict=True):
        # A block's direction is that of its first letter, so the text after a special token needs a new block.
        if segment.is_special_token and is_mid_line:
            parts.append("</div><div>")
        start_tag = "span"
        if css_class := _get_css_class(segment):
            start_tag += f' class="{css_class}"'
        if attributes:
            start_tag += f" {attributes}"
        parts.append(f"<{start_tag}>{escape(strip_control_characters(segment.text))}</span>")
        is_mid_line = not (segment.is_special_token or segment.text.endswith("\n"))
    return f"<div>{''.join(parts)}</div>"
