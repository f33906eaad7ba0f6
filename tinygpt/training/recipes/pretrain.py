"""Training from scratch on text or conversations. docs/planner.md explains how the constants were fitted."""

import math
from dataclasses import replace
from typing import override

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.data.batches import TrainingBatches
from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.bpe_dropout import BPEDropout
from tinygpt.errors import TinyGPTError
from tinygpt.training.job import Job
from tinygpt.training.loss import has_custom_loss
from tinygpt.training.model.given_model import inherit_model_dropout
from tinygpt.training.model.initial_model import create_new_model, load_source_model, load_source_tokenizer
from tinygpt.training.planning.formulas import UNREGULARIZED_EPOCHS, PlanInputs, plan_dropout
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import Budget, can_sample_softmax, count_skipped_parameters
from tinygpt.training.recipes.base import Recipe

WINDOW_DIVISOR = 4
MIN_CONTEXT_FOR_SHORT_WINDOWS = 128
DROPOUT_SLOPE = 0.06  # lower than the default, since BPE-dropout regularises too
BPE_DROPOUT_SLOPE = 0.06
BPE_DROPOUT_START_EPOCHS = 2
MAX_BPE_DROPOUT = 0.1
NEGATIVE_SAMPLE_COUNT = 400
MAX_TOKENS_PER_ENTRY_FOR_AFFIXES = 5000  # with more, each vocabulary entry is learned well on its own
MIN_EPOCHS_FOR_AVERAGING = 16  # the strong weight decay of such a run keeps its updates noisy to the end


class PretrainRecipe(Recipe):
    priority = 0

    @classmethod
    @override
    def matches_job(cls, job: Job) -> bool:
        return True

    @override
    def create_model(self, budget: Budget) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
        job = self.job
        if job.model is None:
            return create_new_model(job, self.options, budget, self.hardware, self.options.tokenizer)
        if self.options.lora or self.options.lora_rank:
            raise TinyGPTError("LoRA adapts a trained model, and this one is newly initialised.")
        self.options = inherit_model_dropout(self.options, job.model)
        model = load_source_model(job, keeps_dtype=False)
        return model, load_source_tokenizer(job, model)

    @override
    def adjust_budget(self, budget: Budget, model: PreTrainedModel) -> Budget:
        job = self.job
        if (
            job.model is None
            and can_sample_softmax(self.options, budget, job.splits.stats)
            and not has_custom_loss(model)
        ):
            return replace(budget, skipped_parameters=count_skipped_parameters(model.config))
        return budget

    @override
    def create_plan(self, inputs: PlanInputs) -> Plan:
        config = inputs.model.config
        batching = self.plan_batching(inputs)
        epochs = batching.expected_epochs
        run_tokens = batching.expected_steps * batching.batch_tokens
        plan = replace(
            super().create_plan(inputs),
            negative_sample_count=NEGATIVE_SAMPLE_COUNT if inputs.budget.skipped_parameters else 0,
            shares_affixes=run_tokens < MAX_TOKENS_PER_ENTRY_FOR_AFFIXES * config.vocab_size,
            averages_weights=epochs > MIN_EPOCHS_FOR_AVERAGING,
        )
        if inputs.has_conversations:
            return plan

        bpe_dropout = BPE_DROPOUT_SLOPE * math.log(max(epochs / BPE_DROPOUT_START_EPOCHS, 1))
        has_rope = getattr(config, "position_embedding_type", None) == "rope"
        can_divide_context = inputs.context >= MIN_CONTEXT_FOR_SHORT_WINDOWS and inputs.context % WINDOW_DIVISOR == 0
        return replace(
            plan,
            dropout=plan_dropout(inputs, epochs / UNREGULARIZED_EPOCHS, DROPOUT_SLOPE),
            bpe_dropout=round(min(bpe_dropout, MAX_BPE_DROPOUT), 3),
            window_divisor=WINDOW_DIVISOR if has_rope and can_divide_context else 1,
        )

    @override
    def create_batches(self, plan: Plan, tokens: Tokens, tokenizer: PreTrainedTokenizerFast) -> TrainingBatches:
        batches = super().create_batches(plan, tokens, tokenizer)
        if plan.bpe_dropout:
            batches.bpe_dropout = BPEDropout(tokenizer)
        return batches
