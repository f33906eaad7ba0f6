"""Training a draft for speculative decoding: a small model that learns the probabilities of a larger one."""

import os
from dataclasses import replace
from functools import cached_property
from typing import override

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.errors import TinyGPTError
from tinygpt.models.loading import load_tinygpt_config
from tinygpt.options import TrainOptions
from tinygpt.storage.model_files import ModelKind
from tinygpt.training.job import Job
from tinygpt.training.model.initial_model import create_new_model
from tinygpt.training.model.teacher import Teacher
from tinygpt.training.planning.formulas import PlanInputs
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import Budget, count_parameters, round_to_power_of_two
from tinygpt.training.recipes.pretrain import PretrainRecipe
from tinygpt.training.runtime.hardware import DTYPES

LAYER_COUNT = 2  # the minimum that can learn to copy from earlier in the text
WIDTH_FRACTION = 0.25  # of the verifier's width, so that a draft token costs a small part of a verifier's step
MIN_WIDTH = 64
MAX_WIDTH = 256
MAX_CONTEXT = 512


class DistillRecipe(PretrainRecipe):
    priority = 30

    @classmethod
    @override
    def matches_job(cls, job: Job) -> bool:
        return bool(job.options.draft_for)

    @property
    def verifier_name(self) -> str:
        return os.fspath(self.job.options.draft_for or "")

    @cached_property
    def verifier_config(self) -> PreTrainedConfig:
        return load_tinygpt_config(self.verifier_name)

    @override
    def create_model(self, budget: Budget) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
        self.options = choose_draft_shape(self.options, self.verifier_config)
        budget = replace(budget, allows_sampled_softmax=False)  # a draft learns all of its teacher's logits
        model, tokenizer = create_new_model(
            self.job, self.options, budget, self.hardware, self.verifier_name, self.verifier_config.vocab_size
        )
        if self.job.splits.stats.is_chat and not tokenizer.chat_template:
            raise TinyGPTError(f"{self.verifier_name} has no chat template, so its draft must learn from plain text.")
        return model, tokenizer

    @override
    def adjust_budget(self, budget: Budget, model: PreTrainedModel) -> Budget:
        """Deduct the verifier's forward passes, which cost a third of what training it would."""
        draft_cost = 3 * count_parameters(model.config)
        return replace(budget, flops=budget.flops * draft_cost / (draft_cost + count_parameters(self.verifier_config)))

    @override
    def get_data_kind(self, inputs: PlanInputs) -> ModelKind:
        """A draft is judged by its loss, also on a task's data."""
        return "chat" if inputs.has_conversations else "text"

    @override
    def describe_model_purpose(self) -> str:
        return f"a draft for {self.verifier_name}"

    @override
    def create_teacher(self, plan: Plan) -> Teacher:
        return Teacher(self.verifier_name, self.hardware.device, DTYPES[plan.precision])


def choose_draft_shape(options: TrainOptions, verifier_config: PreTrainedConfig) -> TrainOptions:
    """Fill in the unset shape options for the fastest decoding, not for the lowest loss."""
    max_context = verifier_config.max_position_embeddings
    if options.context and options.context > max_context:
        raise TinyGPTError(f"--context is {options.context}, but the context of {options.draft_for} is {max_context}.")
    options = replace(options, context=options.context or min(max_context, MAX_CONTEXT))
    if options.size:
        return options
    width = min(max(round_to_power_of_two(WIDTH_FRACTION * verifier_config.hidden_size), MIN_WIDTH), MAX_WIDTH)
    return replace(options, layers=options.layers or LAYER_COUNT, width=options.width or width)
