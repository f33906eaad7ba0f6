"""Descriptions of a run: its plan for the terminal, and its model card."""

from itertools import islice

import torch
from huggingface_hub import ModelCardData

from tinygpt.console import format_quantity
from tinygpt.data.preview import format_example
from tinygpt.evaluation.memorization import MIN_COPIED_CHARACTERS
from tinygpt.exporters.usage import render_python_usage
from tinygpt.significance import format_accuracy
from tinygpt.storage.cache import get_cache_directory
from tinygpt.storage.model_files import LOSS_PLOT_FILE
from tinygpt.training.job import Job
from tinygpt.training.planning.plan import Plan
from tinygpt.training.recipes import get_recipe
from tinygpt.training.runtime.checkpoint import BestScore
from tinygpt.training.runtime.hardware import Hardware
from tinygpt.training.setup import Setup, open_splits

ROW_NOUNS = {"text": "document", "chat": "conversation", "task": "pair"}
MIN_USEFUL_STEPS = 20
EXAMPLE_COUNT = 3
COPIED_WARNING_FRACTION = 0.2


def describe_plan(job: Job, setup: Setup, hardware: Hardware) -> dict[str, str]:
    """Return the plan's lines by title. They hold no path and none of the user's text, so they can be published."""
    plan, stats = setup.plan, job.splits.stats
    row_noun = ROW_NOUNS[plan.data_kind] + ("" if stats.document_count == 1 else "s")
    lines = {
        "Data": f"{format_quantity(stats.byte_count, 'B')} in {stats.document_count:,} {row_noun}",
        "Model": _describe_model(setup),
    }
    if plan.is_pretrained:
        lines["Trains"] = _describe_trained_weights(setup)
    return lines | {
        "Budget": f"{round(plan.seconds / 60, 3):,g} min" if plan.seconds else f"{plan.steps:,} steps",
        "Recipe": _describe_recipe(plan),
        "Device": _describe_device(plan, hardware),
    }


def _describe_model(setup: Setup) -> str:
    config = setup.model.config
    parts = [f"layers {config.num_hidden_layers}", f"width {config.hidden_size}"]
    if hasattr(config, "num_attention_heads"):
        parts.append(f"heads {config.num_attention_heads}")
    parts += [f"context {setup.plan.context}", f"vocabulary {config.vocab_size:,}"]
    return f"{format_quantity(setup.model.num_parameters())} parameters: {', '.join(parts)}"


def _describe_trained_weights(setup: Setup) -> str:
    plan = setup.plan
    if not plan.lora_rank:
        return "all weights"
    special_tokens = f" and {len(setup.new_special_ids)} special tokens" if setup.new_special_ids else ""
    return f"LoRA of rank {plan.lora_rank}{special_tokens}, on a base in {plan.base_precision}"


def _describe_recipe(plan: Plan) -> str:
    parts = [
        "Muon and AdamW" if plan.optimizer == "muon" else "AdamW",
        f"learning rate {plan.learning_rate:g}",
        f"batch {plan.batch_size} ({plan.batch_tokens:,} tokens)",
        f"weight decay {plan.weight_decay:g}",
        f"dropout {plan.dropout:g}",
    ]
    if plan.augments_rows:
        parts.append("copied values swapped between rows")
    return f"{plan.recipe}: {', '.join(parts)}, seed {plan.seed}"


def _describe_device(plan: Plan, hardware: Hardware) -> str:
    device_type = hardware.device.type
    parts = [
        f"CPU (threads: {torch.get_num_threads()})" if device_type == "cpu" else device_type,
        "int16 matmuls and fp32 weights" if plan.precision == "int16" else plan.precision,
    ]
    if hardware.process_count > 1:
        parts.append(f"{hardware.process_count} processes" + (" with FSDP2" if hardware.is_sharded else ""))
    return ", ".join(parts)


def _describe_expected_steps(plan: Plan, step_count: int, token_count: int) -> str:
    epochs = step_count * plan.batch_tokens / token_count
    estimate = f"roughly {step_count:,} {'step' if step_count == 1 else 'steps'}, or {epochs:.2g} epochs"
    if step_count == plan.steps:
        return f"{estimate}. It will stop there, since more would not help"
    if step_count < MIN_USEFUL_STEPS and not plan.is_pretrained:
        return f"{estimate}. That is too few to learn much: increase --minutes or choose a smaller model"
    return estimate


def format_plan_summary(job: Job, setup: Setup, hardware: Hardware) -> str:
    plan = setup.plan
    lines = describe_plan(job, setup, hardware)
    tokens_directory = get_cache_directory() / setup.tokens_entry
    token_count = open_splits(tokens_directory, plan.context)[0].lengths.sum()
    lines["Data"] += f"; {format_quantity(token_count)} training tokens"
    if plan.max_read_bytes < job.splits.byte_count:
        lines["Data"] += ", spread over it, are enough for this budget"
    recipe = get_recipe(plan.recipe)(job, hardware)
    if purpose := recipe.describe_model_purpose():
        lines["Model"] += f"; {purpose}"
    if setup.lora_reason:
        lines["Trains"] += f", {setup.lora_reason}"
    if setup.expected_steps and plan.seconds:
        lines["Budget"] += f": {_describe_expected_steps(plan, setup.expected_steps, token_count)}"
    lines |= {"Cache": f"{tokens_directory.parent} (safe to delete)", "Output": str(job.run_directory.path)}
    duplicate_lines = [f"{'Repeats':8}{finding}" for finding in job.splits.describe_duplicates()]
    data_line, *other_lines = (f"{title:8}{text}" for title, text in lines.items())
    return "\n".join([data_line, *duplicate_lines, *other_lines])


def format_dry_run_report(job: Job, setup: Setup, hardware: Hardware) -> str:
    """Return the plan, and the first documents as the model will see them."""
    documents = islice(job.splits.iter_documents(), EXAMPLE_COUNT)
    examples = (
        f"Example {number}\n{format_example(document, setup.tokenizer)}" for number, document in enumerate(documents, 1)
    )
    return "\n\n".join([format_plan_summary(job, setup, hardware), *examples])


def format_memorization_note(copied_fraction: float) -> str:
    warning = (
        " Whoever gets this model can read parts of that data." if copied_fraction >= COPIED_WARNING_FRACTION else ""
    )
    return (
        f"Prompted with its training data, {copied_fraction:.0%} of what the model writes is copied word for word from "
        f"it (runs of {MIN_COPIED_CHARACTERS} characters or more, and whole documents or answers).{warning}"
    )


def _format_score(best: BestScore | None, is_chat: bool) -> str:
    if not best:
        return "This model was saved early in its run, and has no score yet."
    score = "This model has no score: no text could be held out that training does not repeat."
    if "loss" in best:
        unit = "bytes of answers" if is_chat else "bytes"
        score = (
            f"**{best['bits_per_byte']:.3f} bits per byte** (loss {best['loss']:.3f}) on {best['bytes']:,} held-out "
            f"{unit}, at step {best['step']:,}, after {best['trained_tokens']:,} tokens."
        )
    if "accuracy" in best:
        score = f"**{format_accuracy(best['accuracy'], best['answers'])}**, with greedy decoding.\n\n{score}"
    elif "answers" in best:
        score = f"This model has {format_accuracy(None, best['answers'])}."
    if "copied" in best:
        return f"{score}\n\n{format_memorization_note(best['copied'])}"
    return f"{score}\n\nHow much it copies from its training text is measured when its run finishes."


def format_model_card(job: Job, setup: Setup, hardware: Hardware, best: BestScore | None) -> str:
    """The card holds metrics and Hub names, and none of the user's text or paths."""
    assert job.record is not None
    is_chat = setup.plan.data_kind != "text"
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["tinygpt", "conversational"] if is_chat else ["tinygpt"],
        base_model=job.record["base_model"],
        datasets=list(job.splits.corpus.hub_datasets) or None,
    )
    lines = [
        *describe_plan(job, setup, hardware).items(),
        *(("Repeats", finding) for finding in job.splits.describe_duplicates()),
    ]
    if setup.features:
        lines.append(("Enabled", ", ".join(setup.features)))
    origin = "from an earlier model" if setup.plan.is_pretrained else "from scratch"
    rows = "\n".join(f"| {title} | {text} |" for title, text in lines)
    return f"""---
{metadata.to_yaml()}
---

# A TinyGPT {setup.plan.data_kind} model

A causal language model, trained with TinyGPT {origin}.
It imitates its training text, may repeat parts of it, and is not a source of facts.

## Score

{_format_score(best, is_chat)}

![Loss during training]({LOSS_PLOT_FILE})

## Recipe

| | |
| --- | --- |
{rows}

{render_python_usage(is_chat, has_own_code=hasattr(setup.model.config, "auto_map"))}"""
