"""Special tokens in plain text: ids in a conversation rendered with the model's template, characters elsewhere."""

import re
from contextlib import suppress
from typing import NamedTuple

from tinygpt.data.conversations.template import ChatTemplate
from tinygpt.data.readers.text import MAX_RENDERED_CHARACTERS, Document
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import TinyGPTError

_CONTENT = "MESSAGE_CONTENT"  # the placeholder for each message in the probe conversations
_PROBE_ROLES = (
    "user assistant",
    "user assistant user assistant",
    "system user assistant",
    "user assistant tool assistant",
)
# The special tokens of common templates, which are reported even if this tokenizer lacks them.
_FOREIGN_TOKEN = r"<[|｜][\w▁]{1,40}[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]"


class _Segment(NamedTuple):
    """The text between two consecutive special tokens of a rendered conversation."""

    prefix: str  # the template's own text, such as a role's name
    has_content: bool

    def matches(self, text: str) -> bool:
        return text.startswith(self.prefix) if self.has_content else text.strip() == self.prefix


class PlainTextEncoder:
    """Encodes the documents of a plain text corpus."""

    def __init__(self, encoder: TextEncoder) -> None:
        self.encoder = encoder
        tokens = sorted(encoder.special_tokens.values(), key=len, reverse=True)
        known_tokens = "|".join(map(re.escape, tokens)) or "(?!)"
        self._known_token = re.compile(f"({known_tokens})")
        self._any_token = re.compile(f"{known_tokens}|{_FOREIGN_TOKEN}")
        # The segments that can occur between each pair of special tokens. "" is the start or the end of the text.
        self._segments: dict[tuple[str, str], set[_Segment]] = {}
        if encoder.tokenizer.chat_template:
            self._probe_template(ChatTemplate(encoder))

    def _probe_template(self, template: ChatTemplate) -> None:
        for roles in _PROBE_ROLES:
            with suppress(TinyGPTError):  # a template may reject a role
                rendered = template.render([{"role": role, "content": _CONTENT} for role in roles.split()])
                for token_pair, text in self._split_segments(rendered):
                    prefix, content, _ = text.partition(_CONTENT)
                    prefix = "".join(prefix.partition("\n")[:2]) if content else prefix.strip()
                    if token_pair[0] or prefix or not content:  # otherwise any text could open a conversation
                        self._segments.setdefault(token_pair, set()).add(_Segment(prefix, bool(content)))

    def _split_segments(self, text: str) -> list[tuple[tuple[str, str], str]]:
        """Return ((previous token, next token), text) for each segment of `text`."""
        parts = ["", *self._known_token.split(text), ""]
        return [((parts[index - 1], parts[index + 1]), parts[index]) for index in range(1, len(parts), 2)]

    def is_rendered(self, document: Document) -> bool:
        """Return whether the whole document has the template's special tokens and role names, in its order."""
        text = (document.source_text or document.text).strip()
        if len(text) > MAX_RENDERED_CHARACTERS or not self._known_token.search(text):
            return False
        # Datasets differ in whether they include the start and end tokens.
        tokenizer = self.encoder.tokenizer
        bodies = {text, text.removesuffix(tokenizer.eos_token)}
        candidates = bodies | {(tokenizer.bos_token or "") + body for body in bodies}
        return any(map(self._matches_template, candidates))

    def _matches_template(self, text: str) -> bool:
        return all(
            any(segment.matches(segment_text) for segment in self._segments.get(token_pair, ()))
            for token_pair, segment_text in self._split_segments(text)
        )

    def find_literal_tokens(self, document: Document) -> list[str]:
        """Return the special tokens in `document` that are encoded as characters."""
        tokens = self._any_token.findall(document.text)
        return [] if tokens and self.is_rendered(document) else tokens

    def encode_documents(self, documents: list[Document]) -> list[list[int]]:
        """Return each document's ids, followed by the document separator if it ends."""
        all_ids = self.encoder.encode_batch([document.text for document in documents])
        for index, document in enumerate(documents):
            if self._known_token.search(document.text) and self.is_rendered(document):
                all_ids[index] = self._encode_rendered(document)
            if document.ends_document:
                all_ids[index] += self.encoder.document_separator_ids
        return all_ids

    def _encode_rendered(self, document: Document) -> list[int]:
        """Encode with special token ids, without the start and end tokens that the document separator adds."""
        tokenizer = self.encoder.tokenizer
        ids = tokenizer(document.text, add_special_tokens=False, verbose=False)["input_ids"]
        starts_document = (document.source_text or document.text).startswith(document.text)
        if starts_document and self.encoder.prefix_ids and ids[:1] == self.encoder.prefix_ids:
            ids = ids[1:]
        if document.ends_document and ids[-1:] == [tokenizer.eos_token_id]:
            ids = ids[:-1]
        return ids


def describe_literal_tokens(tokens: list[str]) -> str:
    """Return the warning for `tokens`, which are distinct."""
    return (
        f"The text contains special tokens ({', '.join(tokens[:3])}) outside a conversation rendered with the model's "
        "chat template, so they are encoded as ordinary characters. For conversations, use a table with a `messages` "
        "column, or one rendered conversation per document. If a token separates documents, put it on its own line "
        "and pass it as --separator."
    )
