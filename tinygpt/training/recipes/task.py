"""Training from scratch on a task: short pairs of prompt and answer. docs/planner.md explains the constants."""

import math
from dataclasses import replace
from typing import override

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.data.augment import Augmenter
from tinygpt.data.batches import TrainingBatches
from tinygpt.data.corpus import CorpusStats
from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.task_tokenizer import TASK_TEMPLATE
from tinygpt.options import TrainOptions
from tinygpt.training.job import Job
from tinygpt.training.planning.formulas import PlanInputs, plan_dropout
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import Budget, round_to_power_of_two
from tinygpt.training.recipes.pretrain import PretrainRecipe

MODEL_SHAPES = ((2, 64), (3, 64), (3, 96), (4, 96), (4, 128), (6, 128), (6, 192), (6, 256), (6, 384), (8, 512))
HEAD_DIM = 32  # several small heads: one locates a position in the prompt while others read around it
MIN_TOKENS_PER_PARAMETER = 8
MAX_PARAMETERS_PER_CHARACTER = 6
MIN_VOCAB_SIZE = 512
MAX_VOCAB_SIZE = 4096
CHARACTERS_PER_VOCAB_ENTRY = 600
MUON_LR = 0.02
WEIGHT_DECAY = 0.08
LABEL_SMOOTHING = 0.1
UNREGULARIZED_EPOCHS = 10  # before dropout is needed
UNREGULARIZED_AUGMENTED_EPOCHS = 25
DROPOUT_SLOPE = 0.08
BATCH_TOKENS_PER_SQRT = 0.65
MIN_BATCH_SIZE = 16
MAX_EPOCHS = 100
MIN_STEPS = 500
EVALUATION_COUNT = 8
MIN_VALIDATION_TOKENS = 2**15


class TaskRecipe(PretrainRecipe):
    """Many epochs of small batches, with strong regularisation. Override `compute_lr_factor` for another schedule."""

    priority = 10

    @classmethod
    @override
    def matches_job(cls, job: Job) -> bool:
        return job.splits.stats.is_task

    @override
    def create_model(self, budget: Budget) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
        if self.job.model is None and not self.options.size:
            self.options = choose_task_shape(self.options, budget, self.job.splits.stats)
        return super().create_model(budget)

    @override
    def create_plan(self, inputs: PlanInputs) -> Plan:
        plan = super().create_plan(inputs)
        options = inputs.options
        row_count = len(inputs.training.rows)
        epoch_tokens = inputs.training.lengths.sum()
        run_tokens = min(inputs.budget_tokens, MAX_EPOCHS * epoch_tokens)
        target_rows = max(BATCH_TOKENS_PER_SQRT * run_tokens**0.5, inputs.saturating_batch_tokens) / inputs.row_tokens
        batch_size = options.batch_size or round_to_power_of_two(min(max(target_rows, MIN_BATCH_SIZE), row_count))
        if plan.optimizer == "muon":
            lr = options.learning_rate or MUON_LR
            plan = replace(plan, learning_rate=lr, embedding_lr=lr)
        augments_rows = inputs.tokenizer.chat_template == TASK_TEMPLATE and not inputs.stats.has_word_prompts
        unregularized_epochs = UNREGULARIZED_AUGMENTED_EPOCHS if augments_rows else UNREGULARIZED_EPOCHS
        min_validation_tokens = min(MIN_VALIDATION_TOKENS, int(inputs.validation.lengths.sum()))
        return replace(
            plan,
            steps=options.steps or max(MAX_EPOCHS * row_count // batch_size, MIN_STEPS),
            batch_size=batch_size,
            batch_tokens=math.ceil(batch_size * inputs.row_tokens),
            weight_decay=WEIGHT_DECAY if options.weight_decay is None else options.weight_decay,
            dropout=plan_dropout(inputs, run_tokens / epoch_tokens / unregularized_epochs, DROPOUT_SLOPE),
            evaluation_count=EVALUATION_COUNT,
            validation_tokens=max(plan.validation_tokens, min_validation_tokens),
            augments_rows=augments_rows,
            averages_weights=True,
            shares_affixes=not inputs.stats.has_word_prompts,
            label_smoothing=LABEL_SMOOTHING,
        )

    @override
    def create_batches(self, plan: Plan, tokens: Tokens, tokenizer: PreTrainedTokenizerFast) -> TrainingBatches:
        batches = super().create_batches(plan, tokens, tokenizer)
        if plan.augments_rows:
            batches.augment = Augmenter(tokenizer, tokens)
        return batches


def choose_task_shape(options: TrainOptions, budget: Budget, stats: CorpusStats) -> TrainOptions:
    """Fill in the unset shape options with the largest shape that both the budget and the data can train."""

    def can_train(layers: int, width: int) -> bool:
        parameter_count = 12 * layers * width**2
        has_enough_tokens = budget.estimate_run_tokens(parameter_count) >= MIN_TOKENS_PER_PARAMETER * parameter_count
        return has_enough_tokens and parameter_count <= MAX_PARAMETERS_PER_CHARACTER * stats.distinct_character_count

    layers, width = next((shape for shape in reversed(MODEL_SHAPES) if can_train(*shape)), MODEL_SHAPES[0])
    vocab_size = MAX_VOCAB_SIZE
    if not stats.has_word_prompts:
        vocab_size = min(
            max(stats.distinct_character_count // CHARACTERS_PER_VOCAB_ENTRY, MIN_VOCAB_SIZE), MAX_VOCAB_SIZE
        )
    options = replace(options, layers=options.layers or layers, vocab_size=options.vocab_size or vocab_size)
    if options.width or options.heads or options.kv_heads or options.head_dim:
        return options
    return replace(options, width=width, heads=width // HEAD_DIM)
