"""Loading an unfinished run: its plan, its model and its newest checkpoint."""

import os

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from configuration_tinygpt import TinyGPTConfig
from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.data.prepare import prepare_tokens
from tinygpt.data.tokenization.tokenizer import load_tokenizer
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.models.layouts import build_from_state_dict
from tinygpt.models.loaded import fill_shape_fields
from tinygpt.models.loading import read_config
from tinygpt.models.saving import check_source_files
from tinygpt.storage.migrations import complete_plan
from tinygpt.storage.model_files import CONFIG_FILE, read_fields
from tinygpt.training.job import Job
from tinygpt.training.lora.merging import compute_base_digest
from tinygpt.training.model.initial_model import (
    adapt_to_data,
    is_resizable,
    load_source_model,
    load_source_tokenizer,
    record_plan_in_configs,
)
from tinygpt.training.planning.plan import Plan
from tinygpt.training.runtime.checkpoint_files import load_checkpoint
from tinygpt.training.setup import Setup, has_large_corpus


def resume_run(job: Job) -> Setup:
    """Rebuild the Setup of the run in `job.run_directory`, at its newest valid checkpoint."""
    assert job.record is not None
    checkpoint = load_checkpoint(job.run_directory)
    has_conversations = job.splits.stats.is_chat
    try:
        plan = Plan(**complete_plan(job.record["plan"], has_conversations))
        tokenizer = load_tokenizer(job.run_directory.path)
        model = None if plan.lora_rank else _build_model(job, checkpoint.weights)
    except Exception as error:
        raise job.run_directory.create_corruption_error(summarize_error(error)) from error
    new_special_ids: list[int] = []
    if model is None:
        model, new_special_ids = _load_base_model(job, plan)
    check_source_files(model)
    if job.model is not None:
        model.loss_function = job.model.loss_function
    model.config.model_kind = plan.data_kind
    return Setup(
        model,
        tokenizer,
        plan,
        prepare_tokens(job.splits, tokenizer, plan.max_read_bytes).name,
        state=checkpoint.state,
        optimizer_state=checkpoint.optimizer_state,
        restarts_clock=has_large_corpus(job),
        validation_leaked=job.splits.rules.is_training_fixed and job.splits.held_out.leaked_characters > 0,
        new_special_ids=new_special_ids,
        adapter_weights=checkpoint.weights if plan.lora_rank else {},
    )


def _build_model(job: Job, weights: dict[str, Tensor]) -> PreTrainedModel:
    """Build the model from the run's config and a checkpoint's weights."""
    path = job.run_directory.path
    if job.model is not None:
        model_class = type(job.model)
        config = type(job.model.config).from_pretrained(path)
    elif read_fields(path / CONFIG_FILE)["model_type"] == TinyGPTConfig.model_type:
        model_class = TinyGPTForCausalLM
        config = TinyGPTConfig.from_pretrained(path)
    else:
        config = read_config(os.fspath(path))
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    fill_shape_fields(config)
    # transformers saves a model under the weight names that it was loaded from.
    if job.model is not None:
        weights = revert_weight_conversion(job.model, weights)
    elif model_class is not TinyGPTForCausalLM:
        with torch.device("meta"):
            weights = revert_weight_conversion(model_class(config), weights)
    return build_from_state_dict(model_class, config, weights, GenerationConfig.from_pretrained(path))


def _load_base_model(job: Job, plan: Plan) -> tuple[PreTrainedModel, list[int]]:
    """Return a LoRA run's base model, which its checkpoints omit, and the ids of the special tokens new to it."""
    assert job.record is not None
    model = load_source_model(job, keeps_dtype=True)
    new_special_ids = adapt_to_data(job, model, load_source_tokenizer(job, model))
    record_plan_in_configs(model, plan, is_resizable(job, model))
    if compute_base_digest(model) != job.record["base_digest"]:
        raise TinyGPTError(
            f"The run in {job.run_directory.path} adapts {job.options.from_ or 'the model'}, "
            "whose weights have changed. Restore the earlier weights, or give --overwrite to start again."
        )
    return model, new_special_ids
