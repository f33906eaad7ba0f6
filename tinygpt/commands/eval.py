"""The `eval` command."""

import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

lazy from transformers import PreTrainedTokenizerFast

from tinygpt.commands.decorator import command, select_options
from tinygpt.commands.generate import Schema
from tinygpt.commands.load import Model, Revision, check_model, get_model_name, open_model
from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError
from tinygpt.options import Device, EvalOptions, Option, PathLike, Paths, SamplingOptions
from tinygpt.storage.model_files import ADAPTER_WEIGHTS_FILE, SHARD_INDEX_FILE
from tinygpt.storage.run_directory import contains_model_or_run
from tinygpt.views.surprisal import MAX_PAGE_TOKENS, check_html_path, write_surprisal_page
lazy from tinygpt.data.corpus import Corpus, check_read_options, get_source_names
lazy from tinygpt.data.token_store import open_tokens, write_tokens
lazy from tinygpt.data.tokenization.tokenizer import TextEncoder
lazy from tinygpt.evaluation.accuracy import check_results_file, score_answers
lazy from tinygpt.evaluation.loss import compute_token_bits, score_tokens
lazy from tinygpt.generation.answers import AnswerGenerator
lazy from tinygpt.generation.chat import prepare_for_chat
lazy from tinygpt.generation.json_schema import read_schema
lazy from tinygpt.models.kind import get_model_kind

MAX_DEFAULT_CONTEXT = 2048  # the logits of a 100,000-token window would not fit in memory


def _reject_models_in_data(data: Paths | Any) -> None:
    for name in get_source_names(data) or ():
        path = Path(os.path.expanduser(name))
        has_weights = any(os.path.exists(path / file_name) for file_name in (SHARD_INDEX_FILE, ADAPTER_WEIGHTS_FILE))
        if has_weights or contains_model_or_run(path) or path.suffix in (".gguf", ".safetensors"):
            raise TinyGPTError(f"{name} is a model, not data. `eval` scores one model: run it once for each.")


@command(EvalOptions)
def eval(
    model: Model,
    data: Annotated[
        Paths | Any, Option("Evaluation data: files, directories, globs or Hub datasets.", positional=True)
    ],
    *,
    accuracy: Annotated[bool, Option("Also decode each prompt greedily, and report exact-match accuracy.")] = False,
    out: Annotated[
        PathLike | None,
        Option("Output file for per-row predictions, correctness and log-probabilities. Implies --accuracy."),
    ] = None,
    json_schema: Schema = None,
    context: Annotated[
        int | None, Option("Window length in tokens. Default: the model's context length, up to 2,048.", minimum=1)
    ] = None,
    html: Annotated[PathLike | None, Option("Output HTML file that colors each token by its surprisal.")] = None,
    revision: Revision = None,
    device: Device = None,
    tokenizer: "PathLike | PreTrainedTokenizerFast | None" = None,
    **options: Any,
) -> dict[str, Any]:
    """Compute a model's loss, perplexity and bits per byte on text, or on the answers in conversations.

    In Python, `data` may also be a Dataset, a data frame or a list of rows.
    Return loss, perplexity, bits_per_byte, tokens and bytes. `accuracy`, which `out` implies, adds exact_match,
    its 95% confidence interval, answers, character_error_rate and, where they apply, fields or labels.
    """
    check_model(model)
    _reject_models_in_data(data)
    html_path = Path(html).expanduser() if html else None
    if html_path:
        check_html_path(html_path)
    results_path = Path(out).expanduser() if out else None
    accuracy = accuracy or bool(out)
    if json_schema is not None and not accuracy:
        raise TinyGPTError("--json-schema applies only to --accuracy.")
    schema = None if json_schema is None else read_schema(json_schema)

    corpus = Corpus(data, select_options(EvalOptions, options))
    check_read_options(corpus.options, corpus)
    if not corpus.stats.byte_count:
        raise TinyGPTError(f"{corpus.name} contains no text.")
    if accuracy and not corpus.stats.is_chat:
        raise TinyGPTError(
            f"--accuracy and --out require prompts with answers, but {corpus.name} is plain text. "
            "For a table, pass --prompt-column and --answer-column."
        )
    if results_path:
        check_results_file(results_path, corpus)

    loaded_model, loaded_tokenizer = open_model(model, revision, device, tokenizer)
    lacks_answers = not corpus.stats.is_chat and corpus.stats.has_unused_columns
    if lacks_answers and get_model_kind(loaded_model, loaded_tokenizer) == "task":
        raise TinyGPTError(
            f"This is a task model, but {corpus.name} would be scored as plain text. "
            "Pass --prompt-column and --answer-column, as in training, or --column for plain text."
        )
    max_context = loaded_model.config.max_position_embeddings
    if context and context > max_context:
        raise TinyGPTError(f"--context is {context}, but the model's context length is {max_context}.")
    context = context or min(max_context, MAX_DEFAULT_CONTEXT)
    if corpus.stats.is_chat:
        prepare_for_chat(loaded_model, loaded_tokenizer)

    encoder = TextEncoder(loaded_tokenizer)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        tokens_path = Path(temporary_directory, "text")
        blocks = (block for _, block in corpus.read_blocks())
        write_tokens(blocks, encoder, corpus.stats.is_chat, tokens_path)
        tokens = open_tokens(tokens_path)
        score = score_tokens(loaded_model, tokens, context)
        if html_path:
            title = f"{Path(get_model_name(model)).name}: {score.bits_per_byte:.3f} bits per byte"
            surprisals = compute_token_bits(loaded_model, tokens, context, MAX_PAGE_TOKENS)
            write_surprisal_page(html_path, title, encoder.backend, surprisals)
            log_message(f"Wrote {html_path}")
        del tokens  # Windows cannot delete a memory-mapped file
    if not accuracy:
        return score.as_dict()
    answer_generator = AnswerGenerator(loaded_model, encoder, SamplingOptions(greedy=True), True, schema)
    return score.as_dict() | score_answers(answer_generator, corpus, context, results_path)
