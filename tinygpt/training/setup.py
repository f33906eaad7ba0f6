"""Everything before the first step of a new run: the model, the tokens and the plan."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.console import log_message
from tinygpt.data.prepare import prepare_tokens
from tinygpt.data.token_store import Tokens, open_tokens, report_overlong_conversations
from tinygpt.errors import TinyGPTError
from tinygpt.exporters.serving import configure_plain_prompts
from tinygpt.models.saving import check_source_files
from tinygpt.resources import get_cpu_count
from tinygpt.storage.migrations import FORMAT_VERSION
from tinygpt.storage.model_names import is_hub_name
from tinygpt.training.job import Job
from tinygpt.training.lora.merging import ADAPTER_DIRECTORY, compute_base_digest
from tinygpt.training.loss import has_custom_loss
from tinygpt.training.model.cpu_kernels import resolve_precision
from tinygpt.training.model.initial_model import adapt_to_data, is_resizable, record_plan_in_configs
from tinygpt.training.planning.formulas import UNREGULARIZED_EPOCHS, PlanInputs
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import (
    CHARACTERS_PER_TOKEN,
    DEFAULT_CONTEXT,
    Budget,
    choose_context,
)
from tinygpt.training.planning.step_timer import measure_step_speed
from tinygpt.training.recipes import select_recipe
from tinygpt.training.recipes.base import Recipe
from tinygpt.training.runtime.clock import Clock
from tinygpt.training.runtime.hardware import Hardware
from tinygpt.training.runtime.progress import TrainState

READ_BYTES_PER_TOKEN = 8  # a token is 3 to 6 bytes, and the speed is only an estimate
MIN_READ_BYTES = 2**22
LARGE_CORPUS_BYTES = 10**9  # preparing this much takes minutes, which do not count against --minutes
MIN_DOCUMENTS_FOR_END_OF_TEXT_START = 100  # with fewer, generation starts from a line end
READ_BYTES_PER_CORE_SECOND = 0.5e6  # keeps tokenising, at some 4 MB a second, under a quarter of the time budget


@dataclass
class Setup:
    """What the main process prepares, and sends to the others."""

    model: PreTrainedModel  # under LoRA, the base as it was loaded
    tokenizer: PreTrainedTokenizerFast
    plan: Plan
    tokens_entry: str  # the name of the tokens' directory in the cache
    state: TrainState = field(default_factory=TrainState)
    optimizer_state: Mapping[str, Tensor] = field(default_factory=dict)
    expected_steps: int | None = None  # an estimate, for a new run with --minutes
    restarts_clock: bool = False  # the preparation of a large corpus is not counted
    validation_leaked: bool = False  # an earlier release scored this run on text that it trains on
    new_special_ids: list[int] = field(
        default_factory=list
    )  # special tokens of the chat template that are new to the model
    adapter_weights: dict[str, Tensor] = field(default_factory=dict)  # of a LoRA run that resumes
    lora_reason: str | None = None
    features: list[str] = field(default_factory=list)  # what `prepare_model` enabled


def has_large_corpus(job: Job) -> bool:
    return job.splits.byte_count >= LARGE_CORPUS_BYTES


def open_splits(directory: Path, context: int) -> tuple[Tokens, Tokens]:
    """Return the training and the validation tokens."""
    training, validation = (open_tokens(directory / split).drop_overlong_rows(context) for split in ("train", "val"))
    return training, validation


def create_run(job: Job, hardware: Hardware, clock: Clock) -> Setup:
    """Select the recipe, and call it to create the model and the plan."""
    stats = job.splits.stats
    recipe = select_recipe(job)(job, hardware)

    def deduct_elapsed_time(budget: Budget) -> Budget:
        elapsed_seconds = 0 if has_large_corpus(job) else clock.get_elapsed_seconds()
        return replace(budget, training_seconds=max((job.seconds or 0) - elapsed_seconds, 1))

    budget = _create_budget(job, hardware)
    model, tokenizer = recipe.create_model(deduct_elapsed_time(budget))
    new_special_ids = adapt_to_data(job, model, tokenizer)
    check_source_files(model)
    budget = deduct_elapsed_time(recipe.adjust_budget(budget, model))

    read_bytes = _plan_read_bytes(budget, model)
    tokens = prepare_tokens(job.splits, tokenizer, read_bytes)
    context, (training, validation) = _choose_context_and_open_splits(job, recipe, budget, model, tokens)
    # If only a sample of the corpus is read, it holds fewer of the copies.
    sampling_ratio = max(job.splits.byte_count / read_bytes, 1)
    distinct_fraction = stats.distinct_character_count / job.splits.character_count * sampling_ratio
    inputs = PlanInputs(
        options=recipe.options,
        budget=deduct_elapsed_time(budget),
        model=model,
        tokenizer=tokenizer,
        stats=stats,
        training=training,
        validation=validation,
        context=context,
        distinct_fraction=min(distinct_fraction, 1),
        max_read_bytes=read_bytes,
    )
    plan = _adapt_plan_to_model(recipe.create_plan(inputs), job, model, hardware)

    record_plan_in_configs(model, plan, is_resizable(job, model))
    if (
        not plan.is_pretrained
        and plan.data_kind == "text"
        and stats.document_count < MIN_DOCUMENTS_FOR_END_OF_TEXT_START
    ):
        model.generation_config.bos_token_id = _find_line_end_token(tokenizer, training)
    return Setup(
        model,
        tokenizer,
        plan,
        tokens.name,
        expected_steps=max(1, int(min(plan.steps, inputs.budget_tokens // plan.batch_tokens))),
        restarts_clock=has_large_corpus(job),
        new_special_ids=new_special_ids,
        lora_reason=recipe.lora_reason,
    )


def _adapt_plan_to_model(plan: Plan, job: Job, model: PreTrainedModel, hardware: Hardware) -> Plan:
    """Apply the constraints that hold for every recipe."""
    options = job.options
    if has_custom_loss(model):
        plan = replace(plan, label_smoothing=0.0)  # that loss would not apply it
    plan = resolve_precision(plan, model, hardware.device, options.precision)
    if options.from_ and plan.context > (source_context := model.config.max_position_embeddings):
        plan = replace(plan, source_context=source_context)
        log_message(
            f"The context of {plan.context:,} tokens exceeds the {source_context:,} that {options.from_} was trained "
            "with. Its predictions at the later positions are poor until this run has trained them."
        )
    return plan


def _create_budget(job: Job, hardware: Hardware) -> Budget:
    options, stats = job.options, job.splits.stats
    batch_tokens = None
    if options.batch_size:
        conversation_tokens = stats.character_count / stats.document_count / CHARACTERS_PER_TOKEN
        row_tokens = conversation_tokens if stats.is_chat else options.context or DEFAULT_CONTEXT
        batch_tokens = math.ceil(options.batch_size * row_tokens)
    budget = Budget(
        device=hardware.device.type,
        precision=hardware.precision,
        steps=options.steps,
        seconds=job.seconds,
        batch_tokens=batch_tokens,
        worker_count=hardware.worker_count,
    )
    if not job.seconds:  # a plan for --steps must not depend on a timing
        return budget
    if hardware.device.type == "cpu":
        return replace(budget, flops=hardware.measure_flops())
    return measure_step_speed(budget, hardware)


def _plan_read_bytes(budget: Budget, model: PreTrainedModel) -> int:
    """A short run on a large corpus need not tokenize all of it. Powers of two let other runs reuse the tokens."""
    byte_count = budget.estimate_run_tokens(model.num_parameters()) * READ_BYTES_PER_TOKEN
    if budget.seconds:
        byte_count = min(byte_count, budget.seconds * get_cpu_count() * READ_BYTES_PER_CORE_SECOND)
    return 2 ** math.ceil(math.log2(max(byte_count, MIN_READ_BYTES)))


def _choose_context_and_open_splits(
    job: Job, recipe: Recipe, budget: Budget, model: PreTrainedModel, tokens_directory: Path
) -> tuple[int, tuple[Tokens, Tokens]]:
    lengths = np.concatenate([open_tokens(tokens_directory / split).lengths for split in ("train", "val")])
    can_extend = is_resizable(job, model) and not (
        job.options.from_ and model.config.position_embedding_type == "learned"
    )
    max_context = math.inf if can_extend else model.config.max_position_embeddings
    run_tokens = budget.estimate_run_tokens(model.num_parameters())
    is_repeated = not recipe.is_pretrained and run_tokens > 2 * UNREGULARIZED_EPOCHS * lengths.sum()
    longest_conversation = int(lengths.max()) if job.splits.stats.is_chat else None
    context = choose_context(recipe.options, budget, model.config, longest_conversation, max_context, is_repeated)
    training, validation = open_splits(tokens_directory, context)
    if longest_conversation:
        if not len(training.rows) or (job.splits.held_out.blocks and not len(validation.rows)):
            raise TinyGPTError(
                f"Too few conversations fit in {context} tokens. The longest needs --context {longest_conversation}."
            )
        report_overlong_conversations(lengths, context)
    return context, (training, validation)


def _find_line_end_token(tokenizer: PreTrainedTokenizerFast, tokens: Tokens) -> int:
    """Return the most frequent token that ends a line: the start token of a model that has rarely seen end-of-text."""
    frequent_ids = np.bincount(tokens.ids[: 2**20]).argsort(kind="stable")[::-1][:100].tolist()
    return next((token_id for token_id in frequent_ids if tokenizer.decode(token_id).endswith("\n")), frequent_ids[0])


def init_run_directory(job: Job, setup: Setup) -> None:
    """Write the record, the tokenizer and the configs. --overwrite removes nothing before this point."""

    def write_configs(directory: Path) -> None:
        setup.tokenizer.padding_side = setup.tokenizer.init_kwargs["padding_side"] = "left"
        setup.tokenizer.model_max_length = setup.model.config.max_position_embeddings
        tokenizer = configure_plain_prompts(setup.model.config, setup.tokenizer)
        for part in (tokenizer, setup.model.config, setup.model.generation_config):
            part.save_pretrained(directory)

    source = os.fspath(job.options.from_ or "")
    job.run_directory.clear()
    with suppress(OSError):
        (job.run_directory.path / ADAPTER_DIRECTORY).rmdir()  # if an earlier run's files were all that it held
    # Decided now: once a local directory has been moved, its name may look like a Hub name.
    base_model = source if is_hub_name(source) else None
    job.record = job.compute_identity() | {
        "format": FORMAT_VERSION,
        "split_version": FORMAT_VERSION,
        "plan": asdict(setup.plan),
        "base_model": base_model,
    }
    if setup.plan.lora_rank:
        job.record["base_digest"] = compute_base_digest(setup.model)
    job.run_directory.write_record(job.record)
    job.run_directory.save_files(write_configs)
