"""The `generate` command."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.commands.decorator import command, select_options
from tinygpt.commands.load import Model, ModelSource, Revision, check_model, get_model_name, is_name_or_path, open_model
from tinygpt.console import log_message, open_progress_bar
from tinygpt.errors import TinyGPTError
from tinygpt.options import Device, Option, PathLike, ReadOptions, SamplingOptions, format_flag
lazy from tinygpt.data.corpus import Corpus, check_read_options
lazy from tinygpt.data.prompts import build_text_prompt, count_prompts, read_prompts
lazy from tinygpt.data.tokenization.tokenizer import TextEncoder
lazy from tinygpt.generation.answer_file import check_answer_file, encode_generated_line, open_answer_file
lazy from tinygpt.generation.answers import AnswerGenerator
lazy from tinygpt.generation.chat import prepare_for_chat
lazy from tinygpt.generation.json_schema import read_schema
lazy from tinygpt.generation.optimize import is_optimization_worthwhile, optimize_model
lazy from tinygpt.generation.text import get_max_new_tokens, use_seed
lazy from tinygpt.models.kind import supports_chat
lazy from tinygpt.models.layouts import convert_to_tinygpt, is_unedited_tinygpt
lazy from tinygpt.models.loading import has_default_template

Draft = Annotated[PathLike | Any | None, Option("A small model with the same tokenizer, for speculative decoding.")]
Schema = Annotated[PathLike | Any | None, Option("A JSON Schema file. Every answer is valid under it.")]
Weights = Annotated[
    Literal["float32", "int8"] | None,
    Option("Optimize decoding, with this weight format. Default: float32, if the job is long enough."),
]
SAMPLE_SEPARATOR = "\n\n---\n\n"


def open_for_generation(
    source: ModelSource,
    tokenizer: "PreTrainedTokenizerFast | None",
    revision: str | None,
    device: str | None,
    draft_source: "ModelSource | None",
    weights: str | None,
    sampling: SamplingOptions,
    sequence_count: int,
    for_chat: bool = False,
    is_batched: bool = False,
) -> tuple["PreTrainedModel", "TextEncoder", "PreTrainedModel | None"]:
    """Return the model, its encoder and its draft, optimized if `weights` is given or the job is long enough.

    Batches select their own backend, so they are optimized only if `weights` is given.
    """
    if sampling.beams > 1 and (draft_source or weights):
        raise TinyGPTError(f"{'--draft' if draft_source else '--weights'} does not work with --beams.")
    requested_device = device or ("cpu" if weights == "int8" else None)
    model, tokenizer = open_model(source, revision, requested_device, tokenizer, is_single_sequence=not is_batched)
    name = get_model_name(source)
    if weights:
        model = convert_to_tinygpt(model)
        if not device and model.device.type != "cuda":  # only CUDA and the CPU have an optimized step
            model = model.cpu()
    draft, draft_tokenizer = _open_draft(draft_source, name, model, tokenizer) if draft_source else (None, None)
    if for_chat:
        if tokenizer.chat_template and not has_default_template(tokenizer):
            raise TinyGPTError(f'{name} has several chat templates, and none is named "default".')
        if not supports_chat(model, tokenizer):
            log_message(
                f"{name} was not trained on conversations, so its replies will be poor. "
                f"To fine-tune it: tinygpt train CHATS --from {name}"
            )
        prepare_for_chat(model, tokenizer)
        if draft:
            prepare_for_chat(draft, draft_tokenizer)

    can_optimize = sampling.beams == 1 and not is_batched and (is_name_or_path(source) or is_unedited_tinygpt(model))
    token_count = sequence_count * get_max_new_tokens(sampling)
    if weights or (can_optimize and is_optimization_worthwhile(model, token_count)):
        optimize_model(model, weights or "float32")
        if draft and is_unedited_tinygpt(draft):  # its tokens are verified, so quantization cannot affect the output
            optimize_model(draft, "int8" if model.device.type == "cpu" else "float32")
    return model, TextEncoder(tokenizer), draft


def _open_draft(
    source: ModelSource, verifier_name: str, verifier: "PreTrainedModel", tokenizer: "PreTrainedTokenizerFast"
) -> tuple["PreTrainedModel", "PreTrainedTokenizerFast"]:
    has_own_tokenizer = is_name_or_path(source) or getattr(source, "name_or_path", None)
    draft, draft_tokenizer = open_model(source, None, str(verifier.device), None if has_own_tokenizer else tokenizer)
    name = get_model_name(source)
    if draft_tokenizer.get_vocab() != tokenizer.get_vocab() or draft.config.vocab_size != verifier.config.vocab_size:
        raise TinyGPTError(f"--draft {name} has a different tokenizer. Train one with --draft-for {verifier_name}.")
    if draft.num_parameters() > verifier.num_parameters():
        log_message(f"--draft {name} is larger than {verifier_name}, so it cannot speed it up. Are the two swapped?")
    return draft, draft_tokenizer


@command(SamplingOptions, ReadOptions)
def generate(
    model: Model,
    prompt: Annotated[
        str | Any, Option("The prompt to answer, or the text to continue. - reads standard input.", positional=True)
    ] = "",
    *,
    raw: Annotated[bool, Option("Continue the text, even if the model was trained on conversations.")] = False,
    prompts: Annotated[PathLike | Any | None, Option("Answer each row of this table, or line of this text.")] = None,
    out: Annotated[PathLike | None, Option("The JSON Lines file for the answers. An existing one is resumed.")] = None,
    json_schema: Schema = None,
    samples: Annotated[int, Option("The number of texts to generate.", minimum=1)] = 1,
    draft: Draft = None,
    weights: Weights = None,
    revision: Revision = None,
    device: Device = None,
    tokenizer: "PreTrainedTokenizerFast | None" = None,
    on_text: Callable[[str], Any] | None = None,
    **options: Any,
) -> str | list[str]:
    """Answer a prompt or a file of prompts, or continue a text.

    Returns the answer or, for a plain text model, the prompt with its continuation. With a list of prompts or several
    `samples` it returns a list, and with `prompts` the path `out`. `on_text` receives a single prompt's text in chunks.
    """
    sampling = select_options(SamplingOptions, options)
    read_options = select_options(ReadOptions, options)
    is_single_prompt = isinstance(prompt, str) and prompts is None
    texts = _list_prompt_texts(prompt)
    if (prompts is None) != (out is None) or (prompts is not None and texts != [""]):
        raise TinyGPTError("Give either a prompt, or both --prompts FILE and --out ANSWERS.jsonl.")
    changed_options = [name for name, value in asdict(read_options).items() if value != getattr(ReadOptions, name)]
    if prompts is None and changed_options:
        raise TinyGPTError(f"{format_flag(changed_options[0])} applies only to --prompts.")
    if not is_single_prompt and (samples > 1 or on_text):
        raise TinyGPTError(f"{'--samples' if samples > 1 else 'on_text'} applies only to a single prompt.")
    if json_schema is not None and (sampling.stop or sampling.beams > 1 or draft):
        raise TinyGPTError("--json-schema does not work with --stop, --beams or --draft.")
    check_model(model)
    schema = None if json_schema is None else read_schema(json_schema)

    def create_generator(sequence_count: int) -> AnswerGenerator:
        is_batched = not is_single_prompt and not draft
        loaded_model, encoder, draft_model = open_for_generation(
            model, tokenizer, revision, device, draft, weights, sampling, sequence_count, is_batched=is_batched
        )
        is_chat = not raw and supports_chat(loaded_model, encoder.tokenizer)
        return AnswerGenerator(loaded_model, encoder, sampling, is_chat, schema, draft_model)

    if out is not None:
        settings = asdict(sampling) | asdict(read_options) | {"raw": raw, "json_schema": schema, "weights": weights}
        settings["answer_file"] = read_options.answer_file and str(read_options.answer_file)
        settings["draft"] = draft and get_model_name(draft)
        settings_by_flag = {format_flag(name): value for name, value in settings.items()}
        return _write_answer_file(create_generator, prompts, read_options, Path(out).expanduser(), settings_by_flag)

    generator = create_generator(samples * len(texts))
    includes_prompt = not generator.is_chat and schema is None
    if is_single_prompt:
        prefix = prompt if includes_prompt else ""
        results = []
        with use_seed(sampling.seed):
            for index in range(samples):
                if on_text:
                    on_text(SAMPLE_SEPARATOR + prefix if index else prefix)
                results.append(prefix + generator.generate_answer(build_text_prompt(prompt), on_text))
    else:
        answers = generator.generate_answers(map(build_text_prompt, texts))
        results = [answer.prompt.text + answer.text if includes_prompt else answer.text for answer in answers]
    generator.log_warnings("\n" if on_text else "")
    return results[0] if is_single_prompt and samples == 1 else results


def _list_prompt_texts(prompt: Any) -> list[str]:
    is_table = isinstance(prompt, Mapping) or hasattr(type(prompt), "columns")  # iterating it yields column names
    is_collection = isinstance(prompt, Iterable) and not (is_table or isinstance(prompt, str | bytes))
    texts = list(prompt) if is_collection else [prompt]
    for text in texts:
        if not isinstance(text, str):
            raise TinyGPTError(f"A prompt must be text, not {type(text).__name__}. For rows, pass prompts= and out=.")
        text.encode()  # raises if the shell passed invalid UTF-8
    return texts


def _write_answer_file(
    create_generator: Callable[[int], "AnswerGenerator"],
    prompt_source: Any,
    read_options: ReadOptions,
    output_path: Path,
    settings: dict[str, Any],
) -> str:
    check_answer_file(output_path, prompt_source)
    excluded_files = [output_path] if output_path.exists() else []
    corpus = Corpus(
        prompt_source, read_options, excluded_files, combines_splits=read_options.split == ReadOptions.split
    )
    check_read_options(read_options, corpus)
    prompt_count = count_prompts(corpus)  # this validates every row before the model is loaded
    if not prompt_count:
        raise TinyGPTError(f"{corpus.name} contains no prompts.")

    generator = create_generator(prompt_count)
    settings = settings | {"model": generator.compute_fingerprint()}
    with open_answer_file(output_path, settings, read_prompts(corpus)) as (file, existing_count):
        if existing_count:
            log_message(f"{output_path} has {existing_count:,} of the {prompt_count:,} answers already.")
        with open_progress_bar("Answering") as update_progress:
            remaining_prompts = islice(read_prompts(corpus), existing_count, None)

            def report_progress(new_count: int) -> None:
                file.flush()
                answer_count = existing_count + new_count
                update_progress(answer_count / prompt_count, f"{answer_count:,} of {prompt_count:,}")

            for answer in generator.generate_answers(remaining_prompts, report_progress, first_row=existing_count + 1):
                file.write(encode_generated_line(answer.prompt.row, answer.text))
    generator.log_warnings()
    return str(output_path)
