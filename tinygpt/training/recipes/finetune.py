"""Training a model that is already trained, in full or with LoRA. docs/planner.md explains the constants."""

import math
from dataclasses import replace
from typing import override

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.errors import TinyGPTError
from tinygpt.training.job import Job
from tinygpt.training.lora.layers import compute_adapter_scale
from tinygpt.training.lora.planner import LORA_SPEEDUP, REQUESTED, choose_lora, is_pretrained_with_adamw, plan_adapters
from tinygpt.training.model.given_model import inherit_model_dropout, is_trained
from tinygpt.training.model.initial_model import load_source_model, load_source_tokenizer
from tinygpt.training.planning import formulas
from tinygpt.training.planning.formulas import Batching, BatchRule, PlanInputs
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import Budget
from tinygpt.training.recipes.base import Recipe
from tinygpt.training.runtime.memory import check_model_fits

MAX_EPOCHS = 3
MIN_STEPS = 30
MIN_CONVERSATIONS_PER_BATCH = 2
CPU_SATURATION_FRACTION = 0.3  # a large model's matmuls saturate the cores with fewer tokens than a small one's
FULL_BATCH_RULE = (1024, 1.5)  # min_tokens and tokens_per_sqrt
LORA_BATCH_RULE = (192, 0.45)
FULL_LR = 1e-4  # for AdamW, at FULL_LR_WIDTH
FULL_LR_WIDTH = 576
LORA_LRS = {"muon": 2.5e-3, "adamw": 1e-3}  # at LORA_LR_STEPS
LORA_LR_STEPS = 50
TASK_LR_MULTIPLIER = 2.5  # a task needs a larger change than chat does, and tolerates more forgetting
SPECIAL_TOKEN_LR = 2e-3
MIN_VALIDATION_TOKENS = 2**11


class FinetuneRecipe(Recipe):
    """A few epochs of small batches, to limit forgetting. A model that Muon pretrained continues with its recipe."""

    priority = 20
    is_pretrained = True
    lr_multiplier = 0.5

    @classmethod
    @override
    def matches_job(cls, job: Job) -> bool:
        return bool(job.options.from_) or (job.model is not None and is_trained(job.model))

    @override
    def create_model(self, budget: Budget) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
        model = self._load_model(budget) if self.job.model is None else self._copy_given_model()
        return model, load_source_tokenizer(self.job, model)

    def _load_model(self, budget: Budget) -> PreTrainedModel:
        model = load_source_model(self.job, keeps_dtype=True)  # memory-mapped, so any size can be inspected
        if self.options.dropout and not isinstance(model, TinyGPTForCausalLM):
            raise TinyGPTError(f"--dropout does not apply to a {model.config.model_type} model.")
        self.lora_reason = choose_lora(self.options, budget, model, self.job.splits.stats, self.hardware)
        if self.lora_reason:
            return model
        check_model_fits(model.num_parameters(), self.hardware.device, "LoRA needs far less: give --lora.")
        return model if model.dtype == torch.float32 else load_source_model(self.job, keeps_dtype=False)

    def _copy_given_model(self) -> PreTrainedModel:
        """The caller may have frozen or edited a part on purpose, so LoRA is used only on request."""
        self.options = inherit_model_dropout(self.options, self.job.model)
        if self.options.lora or self.options.lora_rank:
            self.lora_reason = REQUESTED
        return load_source_model(self.job, keeps_dtype=bool(self.lora_reason))

    @override
    def adjust_budget(self, budget: Budget, model: PreTrainedModel) -> Budget:
        return replace(budget, flops=budget.flops * LORA_SPEEDUP) if self.lora_reason else budget

    def _continues_pretraining(self, inputs: PlanInputs) -> bool:
        return not self.lora_reason and not is_pretrained_with_adamw(inputs.model.config)

    @override
    def plan_batching(self, inputs: PlanInputs) -> Batching:
        if self._continues_pretraining(inputs):
            return super().plan_batching(inputs)
        min_tokens, tokens_per_sqrt = LORA_BATCH_RULE if self.lora_reason else FULL_BATCH_RULE
        saturation_fraction = CPU_SATURATION_FRACTION if inputs.budget.device == "cpu" else 1
        conversation_tokens = MIN_CONVERSATIONS_PER_BATCH * inputs.row_tokens if inputs.has_conversations else 0
        rule = BatchRule(
            max_run_tokens=inputs.unique_tokens * MAX_EPOCHS,
            min_tokens=max(min_tokens, inputs.saturating_batch_tokens * saturation_fraction, conversation_tokens),
            tokens_per_sqrt=tokens_per_sqrt,
            min_steps=MIN_STEPS,
        )
        return formulas.plan_batching(inputs, rule)

    @override
    def create_plan(self, inputs: PlanInputs) -> Plan:
        plan = super().create_plan(inputs)
        if self._continues_pretraining(inputs):
            return plan

        options = inputs.options
        batching = self.plan_batching(inputs)
        optimizer = options.optimizer or ("muon" if self.lora_reason else "adamw")
        if self.lora_reason:
            plan = plan_adapters(plan, options, inputs.model, inputs.training, self.hardware)
            default_lr, special_token_lr = _plan_lora_learning_rates(plan, inputs, batching.expected_steps, optimizer)
        else:
            default_lr = FULL_LR * min(FULL_LR_WIDTH / inputs.model.config.hidden_size, 4)
        lr = options.learning_rate or formulas.round_to_two_digits(default_lr)
        # Only a run that repeats its data is likely to peak before its end, so it is evaluated once an epoch.
        validation_tokens, evaluation_count = formulas.plan_evaluation(
            inputs,
            batching,
            min_tokens=MIN_VALIDATION_TOKENS,
            target_count=2,
            min_count=math.ceil(batching.expected_epochs),
        )
        return replace(
            plan,
            compile=formulas.should_compile(inputs, batching, has_lora=bool(self.lora_reason)),
            optimizer=optimizer,
            learning_rate=lr,
            embedding_lr=special_token_lr if self.lora_reason else lr,
            weight_decay=options.weight_decay or 0.0,
            dropout=options.dropout or 0.0,
            gradient_clip=formulas.plan_gradient_clip(optimizer),
            evaluation_count=evaluation_count,
            validation_tokens=validation_tokens,
        )


def _plan_lora_learning_rates(plan: Plan, inputs: PlanInputs, steps: int, optimizer: str) -> tuple[float, float]:
    """Return the default learning rate of the adapters, and that of the new special tokens' embeddings."""
    scale = compute_adapter_scale(inputs.model)
    exponent = formulas.LR_STEP_EXPONENT if steps > LORA_LR_STEPS else -0.5  # a very short run needs larger updates
    lr = LORA_LRS[optimizer] * scale * (max(steps, formulas.MIN_PLANNED_STEPS) / LORA_LR_STEPS) ** exponent
    if plan.data_kind == "task":
        lr *= TASK_LR_MULTIPLIER
    return lr, round(SPECIAL_TOKEN_LR * scale, 5)
