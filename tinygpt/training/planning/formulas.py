"""The planning formulas that recipes share. docs/planner.md explains how the constants were fitted."""

import math
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.data.corpus import CorpusStats
from tinygpt.data.token_store import Tokens
from tinygpt.options import TrainOptions
from tinygpt.training.planning.shape import Budget, round_to_power_of_two

MUON_LR = 0.02  # the three learning rates are for REFERENCE_WIDTH and REFERENCE_STEPS
ADAMW_LR = 0.004
EMBEDDING_LR = 0.02
REFERENCE_WIDTH = 128
REFERENCE_STEPS = 300
LR_STEP_EXPONENT = -0.25  # the best learning rate is proportional to steps ** LR_STEP_EXPONENT
WEIGHT_DECAY_PER_EPOCH = 0.45  # lr * weight_decay * steps_per_epoch
WEIGHT_DECAY_EPOCH_EXPONENT = 0.6
MAX_WEIGHT_DECAY_PER_STEP = 0.02  # lr * weight_decay
UNREGULARIZED_EPOCHS = 4  # text can be repeated this often before it needs dropout and more weight decay
MAX_DROPOUT = 0.3
MIN_PLANNED_STEPS = 10
EVALUATION_COMPUTE_FRACTION = 0.02
MAX_VALIDATION_TOKENS = 2**19
MAX_EVALUATION_COUNT = 50
MIN_SECONDS_TO_COMPILE = {"bf16": 240, "fp16": 1200}  # on CUDA; a GPU without bf16 usually has a slow host CPU


@dataclass(frozen=True)
class PlanInputs:
    """Everything that a plan may depend on. An option that the user has set always overrides a formula."""

    options: TrainOptions
    budget: Budget
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerFast
    stats: CorpusStats
    training: Tokens
    validation: Tokens
    context: int
    distinct_fraction: float  # of the training tokens: those that are not copies of others
    max_read_bytes: int

    @property
    def has_conversations(self) -> bool:
        return self.training.loss_mask is not None

    @cached_property
    def parameter_count(self) -> int:
        return self.model.num_parameters()

    @cached_property
    def row_tokens(self) -> float:
        return float(self.training.lengths.mean()) if self.has_conversations else self.context

    @cached_property
    def unique_tokens(self) -> int:
        return math.ceil(self.training.lengths.sum() * self.distinct_fraction)

    @property
    def budget_tokens(self) -> float:
        return self.budget.estimate_run_tokens(self.parameter_count)

    @property
    def saturating_batch_tokens(self) -> float:
        return self.budget.estimate_saturating_batch_tokens(self.parameter_count)


@dataclass(frozen=True)
class BatchRule:
    """batch_tokens = max(min_tokens, tokens_per_sqrt * sqrt(run_tokens)), if that leaves at least `min_steps`."""

    max_run_tokens: float  # more would overfit
    min_tokens: float
    tokens_per_sqrt: float
    min_steps: int


@dataclass(frozen=True)
class Batching:
    batch_size: int
    batch_tokens: int
    expected_steps: int
    max_steps: int
    expected_epochs: float
    expected_seconds: float  # 0 under --steps


def plan_batching(inputs: PlanInputs, rule: BatchRule) -> Batching:
    options, budget = inputs.options, inputs.budget
    run_tokens = min(inputs.budget_tokens, rule.max_run_tokens)
    target_tokens = max(rule.min_tokens, rule.tokens_per_sqrt * run_tokens**0.5)
    target_tokens = budget.step_tokens or min(target_tokens, rule.max_run_tokens / rule.min_steps)
    target_rows = min(target_tokens, inputs.unique_tokens) / inputs.row_tokens
    batch_size = options.batch_size or round_to_power_of_two(target_rows)
    batch_tokens = math.ceil(batch_size * inputs.row_tokens)
    expected_steps = options.steps or max(MIN_PLANNED_STEPS, round(run_tokens / batch_tokens))
    return Batching(
        batch_size=batch_size,
        batch_tokens=batch_tokens,
        expected_steps=expected_steps,
        max_steps=options.steps or max(MIN_PLANNED_STEPS, round(rule.max_run_tokens / batch_tokens)),
        expected_epochs=expected_steps * batch_tokens / inputs.unique_tokens,
        expected_seconds=budget.training_seconds * run_tokens / inputs.budget_tokens if budget.seconds else 0,
    )


def plan_evaluation(
    inputs: PlanInputs, batching: Batching, *, min_tokens: int, target_count: int, min_count: float
) -> tuple[int, int]:
    """Return the validation tokens to score and the number of evaluations, within EVALUATION_COMPUTE_FRACTION."""
    # Scoring a token costs a third as much as training on it.
    affordable_tokens = 3 * EVALUATION_COMPUTE_FRACTION * batching.expected_steps * batching.batch_tokens
    available_tokens = max(inputs.validation.lengths.sum(), 1)
    token_count = int(min(max(min_tokens, affordable_tokens / target_count), MAX_VALIDATION_TOKENS, available_tokens))
    return token_count, int(min(max(affordable_tokens / token_count, min_count), MAX_EVALUATION_COUNT))


def plan_learning_rates(inputs: PlanInputs, steps: int, optimizer: str, multiplier: float) -> tuple[float, float]:
    """Return the peak learning rate of the blocks' matrices, and that of the embedding and the norms."""
    width = inputs.model.config.hidden_size
    scale = max(steps / REFERENCE_STEPS, 1) ** LR_STEP_EXPONENT * multiplier
    default_lr = scale * (MUON_LR if optimizer == "muon" else ADAMW_LR * REFERENCE_WIDTH / width)
    embedding_lr = scale * EMBEDDING_LR * (REFERENCE_WIDTH / width) ** 0.5
    lr = inputs.options.learning_rate or round_to_two_digits(default_lr)
    return lr, round_to_two_digits(embedding_lr * lr / default_lr)


def plan_weight_decay(inputs: PlanInputs, batching: Batching, lr: float, embedding_lr: float) -> float:
    if inputs.options.weight_decay is not None:
        return inputs.options.weight_decay
    epochs = batching.expected_epochs
    excess = max(epochs / UNREGULARIZED_EPOCHS, 1)
    decay_per_run = WEIGHT_DECAY_PER_EPOCH * max(epochs, 1) * excess**WEIGHT_DECAY_EPOCH_EXPONENT
    decay_per_step = decay_per_run / batching.expected_steps
    return round_to_two_digits(min(decay_per_step / lr, MAX_WEIGHT_DECAY_PER_STEP / max(lr, embedding_lr)))


def plan_dropout(inputs: PlanInputs, excess_epochs: float, slope: float) -> float:
    """Return slope * log(excess_epochs), where `excess_epochs` is the epochs over those that need no dropout."""
    if inputs.options.dropout is not None:
        return inputs.options.dropout
    if not hasattr(inputs.model.config, "hidden_dropout"):  # another family has no such setting
        return 0.0
    return round(min(MAX_DROPOUT, slope * math.log(max(excess_epochs, 1))), 2)


def plan_warmup_steps(batching: Batching) -> int:
    return min(batching.expected_steps // 20, 200)


def plan_gradient_clip(optimizer: str) -> float | None:
    """Muon's update does not depend on the gradient's scale, so only AdamW clips."""
    return 1.0 if optimizer == "adamw" else None


def should_compile(inputs: PlanInputs, batching: Batching, has_lora: bool = False) -> bool:
    """Return whether torch.compile saves more time than it takes. It needs batches of a fixed shape."""
    if inputs.options.compile is not None:
        return inputs.options.compile
    if inputs.budget.device != "cuda" or inputs.has_conversations or has_lora:
        return False
    return batching.expected_seconds > MIN_SECONDS_TO_COMPILE.get(inputs.budget.precision, math.inf)


def can_pack_rows(budget: Budget) -> bool:
    """Packed rows need FlashAttention, which runs on CUDA in 16 bits."""
    return budget.device == "cuda" and budget.precision in ("bf16", "fp16")


def round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
