"""An HTML page that colors each token by its surprisal, -log2 p(token | context)."""

from html import escape
from pathlib import Path

lazy from tokenizers import Tokenizer

from tinygpt.errors import TinyGPTError
from tinygpt.storage.outputs import check_output_file, write_output_file
from tinygpt.views import token_spans

DOCUMENT_HEADER = '<!doctype html><meta charset="utf-8"><meta name="generator" content="TinyGPT">'
VIEWPORT_TAG = '<meta name="viewport" content="width=device-width, initial-scale=1">'
MAX_PAGE_TOKENS = 50_000  # browsers render more spans slowly
MAX_COLOR_BITS = 14  # the color scale saturates here
STYLESHEET = """
:root { color-scheme: light dark; }
body { max-width: 60em; margin: 2em auto; padding: 0 1em; font: 17px/1.7 system-ui, sans-serif; }
main span:not([title]) { color: light-dark(#666, #aaa); }
@media (hover: none) { /* a touch screen shows no tooltips */
  main [title]:hover::after {
    content: attr(title); position: fixed; inset: auto 0 0; padding: 0.5em; direction: ltr; text-align: center;
    background: CanvasText; color: Canvas;
  }
}
""" + "".join(
    f'[data-bits="{bits}"] {{ background: rgb(255 70 30 / {0.8 * bits / MAX_COLOR_BITS:.2f}); }}\n'
    for bits in range(MAX_COLOR_BITS + 1)
)

Surprisals = list[tuple[int, float | None]]  # (token id, surprisal in bits, or None if the token is not scored)


def _format_span_attributes(surprisals: Surprisals) -> str:
    """Return the HTML attributes of one segment, whose surprisal is the sum over its tokens."""
    scored_bits = [bits for _, bits in surprisals if bits is not None]
    if not scored_bits:
        return ""
    total_bits = sum(scored_bits)
    return f'data-bits="{round(min(MAX_COLOR_BITS, total_bits))}" title="{total_bits:.1f} bits"'


def check_html_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise TinyGPTError(f"--html must be an output path that ends in .html, not {path}.")
    try:
        check_output_file(path)
    except TinyGPTError as error:
        raise TinyGPTError(f"--html: {error}") from error


def write_surprisal_page(path: Path, title: str, tokenizer: Tokenizer, surprisals: Surprisals) -> None:
    legend = " ".join(f'<span data-bits="{bits}">&nbsp;{bits}&nbsp;</span>' for bits in range(0, MAX_COLOR_BITS + 1, 2))
    truncation_note = ""
    if len(surprisals) >= MAX_PAGE_TOKENS:
        truncation_note = f"<p>Only the first {MAX_PAGE_TOKENS:,} tokens are shown. The score includes all tokens."
    segments = token_spans.decode_segments(tokenizer, [token_id for token_id, _ in surprisals])
    span_attributes = (_format_span_attributes(surprisals[segment.start : segment.end]) for segment in segments)
    document = (
        f"{DOCUMENT_HEADER}{VIEWPORT_TAG}<title>{escape(title)}</title>"
        f"<style>{STYLESHEET}{token_spans.STYLESHEET}</style><h2>{escape(title)}</h2>"
        f"<p>Surprisal in bits: {legend}. Each bit halves the probability that the model assigned to the token."
        f'{truncation_note}<hr><main class="tokens">{token_spans.render_spans(segments, span_attributes)}</main>'
    )
    with write_output_file(path) as staged_file:
        staged_file.write_text(document, encoding="utf-8")
