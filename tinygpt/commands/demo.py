"""The `demo` command."""

import tempfile
from pathlib import Path
from typing import Annotated
lazy from pydoc_data.topics import topics

from tinygpt.commands.decorator import command
from tinygpt.commands.generate import generate
from tinygpt.commands.train import train
from tinygpt.console import log_message
from tinygpt.options import Option, PathLike

DEMO_PROMPTS = ("The assignment statement", "A class definition", "If the exception")
SAMPLE_TOKEN_COUNT = 80


@command()
def demo(
    *,
    minutes: Annotated[float, Option("Wall-clock budget for training.", exclusive_minimum=0)] = 1,
    out: Annotated[PathLike, Option("Run directory.")] = "runs/demo",
    overwrite: Annotated[bool, Option("Replace the existing run in --out instead of resuming it.")] = False,
) -> list[str]:
    """Train a model on the language reference that is bundled with Python, and print samples."""
    # Some topics contain others verbatim, so the paragraphs are deduplicated.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        corpus_path = Path(temporary_directory, "reference.txt")
        corpus_path.write_text("\n\n".join(paragraphs))
        result = train(corpus_path, out=out, minutes=minutes, overwrite=overwrite)
    assert not isinstance(result, str)  # only a dry run returns a string
    log_message(result.summary())
    log_message(f'Now try: tinygpt generate {out} "The import statement"\n')
    return [str(generate(out, prompt, max_new_tokens=SAMPLE_TOKEN_COUNT)) for prompt in DEMO_PROMPTS]
