"""Reading runs and models that earlier releases saved. No other file knows an earlier format.

Format 1 is that of 0.1.0 and 0.2.0, format 2 that of 0.3.0. To rename a stored key, raise FORMAT_VERSION and map the
old key here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygpt.significance import MIN_ACCURACY_ROWS
from tinygpt.storage.model_files import ModelKind

FORMAT_VERSION = 3
# The code files that any release has copied into a run directory. Formats 1 and 2 recorded no checksums of a run's
# files, so their files count as unedited.
RELEASED_CODE_FILES = tuple(
    f"{name}_tinygpt.py" for name in ("configuration", "modeling", "generation", "reader", "lean", "sampling", "hub")
)
# `compute_file_digest` of each released modeling_tinygpt.py.
RELEASED_DIGESTS = (
    "4ee744b42af6e7f5",  # 0.1.0 and 0.2.0
    "057a302f6a6906b1",  # 0.3.0
    "f15bd47fcac88345",  # the next release
)
FORMER_KIND_FIELDS = ("ignores_history",)  # config fields that `model_kind` replaces
_FORMAT_1_CHAT_TEMPLATE = (  # renders the same text as the current one, but drops tools, calls and reasoning
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_RECORD_KEYS = {"folders": "source_directories", "verifiers_tokenizer": "verifier_tokenizer_checksum"}
_PLAN_KEYS = {
    "embedding_rate": "embedding_lr",
    "short_windows": "window_divisor",
    "evaluations": "evaluation_count",
    "read_bytes": "max_read_bytes",
    "starts_trained": "is_pretrained",
    "closing_seconds": "finalization_seconds",
    "augments": "augments_rows",
    "negatives": "negative_sample_count",
}
_OPTIMIZER_KEYS = {
    "mean": "exp_avg",
    "square": "exp_avg_sq",
    "affix_mean": "affix_exp_avg",
    "affix_square": "affix_exp_avg_sq",
}


@dataclass(frozen=True)
class SplitRules:
    """How the data is divided. A run keeps its initial rules, so that it resumes on the same text."""

    separator: str | None = None  # overrides --separator
    refuses_unused_options: bool = True
    refuses_empty_validation: bool = True
    refuses_ambiguous_validation: bool = True  # a --val workbook with several splits needs --val-split
    cuts_repeats: bool = True
    is_training_fixed: bool = False  # overlaps are removed from the validation text, never from the training text
    is_stratified: bool = True  # a task's rows, by label and with near-duplicates grouped
    folds_spelling: bool = True  # duplicate rows may differ in letter variants, diacritics and the script of digits
    combines_split_files: bool = False  # a directory's train.csv and test.csv are both read
    compute_block_size: Callable[[int], int] | None = None  # from the character count; overrides the default


_SPLIT_RULES = {
    1: SplitRules(
        separator="none",
        refuses_unused_options=False,
        refuses_empty_validation=False,
        refuses_ambiguous_validation=False,
        cuts_repeats=False,
        is_training_fixed=True,
        is_stratified=False,
        folds_spelling=False,
        combines_split_files=True,
        compute_block_size=lambda character_count: max(64, min(character_count // 300, 8192)),
    ),
    2: SplitRules(
        refuses_empty_validation=False,
        refuses_ambiguous_validation=False,
        is_stratified=False,
        folds_spelling=False,
        combines_split_files=True,
    ),
}


def get_split_rules(version: int) -> SplitRules:
    return _SPLIT_RULES.get(version, SplitRules())


def migrate_record(record: dict[str, Any], read_best_score: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
    """Return the contents of run.json in the current format."""
    if record["format"] == FORMAT_VERSION:
        return record
    migrated = {_RECORD_KEYS.get(key, key): value for key, value in record.items()}
    migrated |= {"format": FORMAT_VERSION, "split_version": record["format"]}
    if "plan" in record:
        migrated["plan"] = migrate_plan(record["plan"], record.get("options", {}))
    result = record.get("result", {})
    if result.get("accuracy") is not None:
        row_count = (read_best_score() or {}).get("answers", 0)
        accuracy = result["accuracy"] if row_count >= MIN_ACCURACY_ROWS else None
        migrated["result"] = result | {"accuracy": accuracy, "validation_rows": row_count}
        migrated["notice"] = (
            "An earlier release computed its accuracy from token ids. Measure it again with `eval --accuracy`."
        )
    return migrated


def migrate_plan(plan: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    plan = {_PLAN_KEYS.get(key, key): value for key, value in plan.items()}
    is_task = plan.pop("is_task", False)
    if plan.get("is_pretrained"):
        recipe = "finetune"
    elif options.get("draft_for"):
        recipe = "distill"
    else:
        recipe = "task" if is_task else "pretrain"
    return plan | {"recipe": recipe, "data_kind": "task" if is_task else None}


def complete_plan(plan: dict[str, Any], has_conversations: bool) -> dict[str, Any]:
    """Fill in what only the data can tell: formats 1 and 2 did not record whether it is text or conversations."""
    return plan | {"data_kind": plan["data_kind"] or ("chat" if has_conversations else "text")}


def migrate_optimizer_key(name: str) -> str:
    """Return the current form of a checkpoint's "parameter/key"."""
    parameter_name, _, key = name.rpartition("/")
    return f"{parameter_name}/{_OPTIMIZER_KEYS.get(key, key)}"


def migrate_chat_template(template: str, current_template: str) -> str:
    """Replace the template of format 1 within `template`, which may have a prefix."""
    return template.replace(_FORMAT_1_CHAT_TEMPLATE, current_template)


def is_outdated_score(score: dict[str, Any]) -> bool:
    """Return whether a stored validation score lacks the per-group sums that comparing checkpoints needs."""
    return "loss" in score and "group_losses" not in score


def infer_model_kind(config: object, has_task_template: bool, stops_after_turn: bool) -> ModelKind:
    """Return the kind of a model whose config does not state one."""
    if not stops_after_turn:
        return "text"
    return "task" if has_task_template or getattr(config, "ignores_history", False) else "chat"
