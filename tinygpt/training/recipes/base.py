"""What a recipe decides, and the defaults that it inherits."""

from abc import ABC, abstractmethod
from typing import ClassVar

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.data.batches import TrainingBatches
from tinygpt.data.token_store import Tokens
from tinygpt.evaluation.loss import Score
from tinygpt.storage.model_files import ModelKind
from tinygpt.training.job import Job
from tinygpt.training.model.teacher import Teacher
from tinygpt.training.planning import formulas
from tinygpt.training.planning.formulas import Batching, BatchRule, PlanInputs
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import Budget
from tinygpt.training.runtime.hardware import Hardware
from tinygpt.training.validation import Validator

LR_DECAY_FRACTION = 0.8  # the learning rate decays to zero over this last part of a run
MAX_EPOCHS = 30
MIN_STEPS = 300  # a small corpus gets smaller batches, not fewer steps
MIN_BATCH_TOKENS = 1024
BATCH_TOKENS_PER_SQRT = 1.5
MIN_VALIDATION_TOKENS = 2**12
MIN_EVALUATION_COUNT = 4
SAMPLING_PARAMETERS_PER_SECOND = 2e7  # on a CPU, a run's last samples take parameter_count / this many seconds


class Recipe(ABC):
    """A kind of run: it supplies the tokenizer, the model, the plan, the augmentation, the schedule and the metric.

    Of the recipes whose `matches_job` is true, the one with the highest `priority` is selected. To vary an existing
    kind, subclass its recipe in a new file, with a higher priority and a narrower `matches_job`.
    """

    priority: ClassVar[int]
    is_pretrained: ClassVar[bool] = False  # the model has been trained before
    lr_multiplier: ClassVar[float] = 1.0

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job = job
        self.hardware = hardware
        self.options = job.options  # `create_model` may replace this with a copy that fills in unset options
        self.lora_reason: str | None = None  # set by a recipe that chooses LoRA

    @classmethod
    def get_name(cls) -> str:
        return cls.__module__.rpartition(".")[2]

    # A new run calls the methods below once, in this order, on the main process.

    @classmethod
    @abstractmethod
    def matches_job(cls, job: Job) -> bool:
        """Decide from `job.options` and from `job.splits.stats`, which describes the data."""

    @abstractmethod
    def create_model(self, budget: Budget) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
        """Return the initial model and its tokenizer."""

    def adjust_budget(self, budget: Budget, model: PreTrainedModel) -> Budget:
        """Correct the budget for whatever makes this recipe's steps cheaper or costlier than plain training."""
        return budget

    def create_plan(self, inputs: PlanInputs) -> Plan:
        """Choose the hyperparameters. An override usually calls this, then `dataclasses.replace`."""
        options, budget = inputs.options, inputs.budget
        batching = self.plan_batching(inputs)
        optimizer = options.optimizer or "muon"
        lr, embedding_lr = formulas.plan_learning_rates(inputs, batching.expected_steps, optimizer, self.lr_multiplier)
        # The more often a corpus is repeated, the more likely the best checkpoint precedes the last.
        min_count = max(MIN_EVALUATION_COUNT, min(batching.expected_epochs, MAX_EPOCHS) / 2)
        validation_tokens, evaluation_count = formulas.plan_evaluation(
            inputs, batching, min_tokens=MIN_VALIDATION_TOKENS, target_count=MIN_EVALUATION_COUNT, min_count=min_count
        )
        sampling_seconds = inputs.parameter_count / SAMPLING_PARAMETERS_PER_SECOND if budget.device == "cpu" else 0
        return Plan(
            recipe=self.get_name(),
            data_kind=self.get_data_kind(inputs),
            is_pretrained=self.is_pretrained,
            seconds=budget.seconds,
            steps=batching.max_steps,
            seed=options.seed,
            context=inputs.context,
            batch_size=batching.batch_size,
            batch_tokens=batching.batch_tokens,
            precision=budget.precision,
            compile=formulas.should_compile(inputs, batching),
            optimizer=optimizer,
            learning_rate=lr,
            embedding_lr=embedding_lr,
            weight_decay=formulas.plan_weight_decay(inputs, batching, lr, embedding_lr),
            dropout=formulas.plan_dropout(inputs, batching.expected_epochs / formulas.UNREGULARIZED_EPOCHS, slope=0.1),
            warmup_steps=formulas.plan_warmup_steps(batching) if optimizer == "adamw" or self.is_pretrained else 0,
            gradient_clip=formulas.plan_gradient_clip(optimizer),
            evaluation_count=evaluation_count,
            validation_tokens=validation_tokens,
            max_read_bytes=inputs.max_read_bytes,
            finalization_seconds=Plan.finalization_seconds + sampling_seconds,
            packs_rows=inputs.has_conversations and formulas.can_pack_rows(budget),
        )

    def plan_batching(self, inputs: PlanInputs) -> Batching:
        rule = BatchRule(
            max_run_tokens=max(inputs.unique_tokens * MAX_EPOCHS, round(MIN_STEPS * inputs.row_tokens)),
            min_tokens=max(MIN_BATCH_TOKENS, inputs.saturating_batch_tokens),
            tokens_per_sqrt=BATCH_TOKENS_PER_SQRT,
            min_steps=MIN_STEPS,
        )
        return formulas.plan_batching(inputs, rule)

    def get_data_kind(self, inputs: PlanInputs) -> ModelKind:
        if inputs.stats.is_task:
            return "task"
        return "chat" if inputs.has_conversations else "text"

    # Any process may call the methods below, also on resuming. They must not read the job's data.

    def describe_model_purpose(self) -> str | None:
        """Return a note for the "Model" line of the printed plan. The model card omits it, so it may contain a path."""
        return None

    def create_batches(self, plan: Plan, tokens: Tokens, tokenizer: PreTrainedTokenizerFast) -> TrainingBatches:
        """Return the source of training batches, with any augmentation."""
        return TrainingBatches(tokens, plan.context, plan.batch_size, plan.seed, balances_lengths=plan.packs_rows)

    def create_teacher(self, plan: Plan) -> Teacher | None:
        """Return the model whose probabilities replace the targets, if there is one."""
        return None

    def compute_lr_factor(self, plan: Plan, step: int, progress: float) -> float:
        """The learning-rate schedule, as a fraction of the peak: linear warm-up, constant, linear decay to zero."""
        return min(1.0, (step + 1) / (plan.warmup_steps + 1), (1 - progress) / LR_DECAY_FRACTION)

    def compute_score(self, plan: Plan, validator: Validator, tokens: Tokens) -> Score:
        """The validation metric: the loss and, on a task's data, the exact match."""
        return validator.compute_score(tokens, plan.data_kind == "task")
