"""The model and the tokenizer that a run starts from: new ones, those of --from, or the caller's."""

import copy
import os
from contextlib import nullcontext

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.prepare import prepare_tokenizer
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.generation.chat import prepare_for_chat
from tinygpt.generation.text import get_default_sampling
from tinygpt.models.kind import supports_chat
from tinygpt.models.loaded import fill_shape_fields, get_eos_ids
from tinygpt.models.loading import check_tokenizer_fits, load_model, resolve_tokenizer
from tinygpt.options import PathLike, TrainOptions
from tinygpt.storage.migrations import FORMER_KIND_FIELDS
from tinygpt.training.job import Job
from tinygpt.training.model.dropout import HIDDEN_DROPOUTS
from tinygpt.training.model.given_model import check_loss, is_trained
from tinygpt.training.planning.plan import Plan
from tinygpt.training.planning.shape import (
    MAX_CHAT_CONTEXT,
    Budget,
    choose_shape,
    count_parameters,
)
from tinygpt.training.runtime.hardware import Hardware
from tinygpt.training.runtime.memory import check_model_fits


def is_resizable(job: Job, model: PreTrainedModel) -> bool:
    return job.model is None and isinstance(model, TinyGPTForCausalLM)


def load_source_model(job: Job, keeps_dtype: bool) -> PreTrainedModel:
    """Return the --from model or a copy of the caller's, on the CPU, in float32 unless `keeps_dtype`."""
    if job.options.from_:
        return load_model(os.fspath(job.options.from_), job.options.revision, "auto" if keeps_dtype else torch.float32)
    assert job.model is not None
    model = copy.deepcopy(job.model).to("cpu", None if keeps_dtype else torch.float32)
    fill_shape_fields(model.config)
    check_loss(model)
    return model


def load_source_tokenizer(job: Job, model: PreTrainedModel) -> PreTrainedTokenizerFast:
    options = job.options
    if options.from_:
        return load_tokenizer(os.fspath(options.from_), options.revision)
    if options.tokenizer is not None or is_trained(model):
        tokenizer = resolve_tokenizer(job.model, options.tokenizer)
    else:
        tokenizer = prepare_tokenizer(job.splits, model.config.vocab_size)
    if not is_trained(model):
        _set_special_ids(model, tokenizer)
    return tokenizer


def create_new_model(
    job: Job,
    options: TrainOptions,
    budget: Budget,
    hardware: Hardware,
    tokenizer_source: PathLike | PreTrainedTokenizerFast | None,
    vocab_size: int | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Return a randomly initialised model and its tokenizer, which is trained on the data if it has no source."""
    if tokenizer_source is None:
        config = choose_shape(options, budget, job.splits.stats, vocab_size)
        tokenizer = prepare_tokenizer(job.splits, config.vocab_size)
    else:
        tokenizer = resolve_tokenizer(None, tokenizer_source)
        config = choose_shape(options, budget, job.splits.stats, vocab_size or len(tokenizer))
    config.vocab_size = vocab_size or max(tokenizer.get_vocab().values()) + 1
    config.max_position_embeddings = options.context or MAX_CHAT_CONTEXT
    check_model_fits(count_parameters(config), hardware.device)
    # A dry run needs no weights.
    with torch.device("meta") if job.run_options.dry_run else nullcontext(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed)
        model = TinyGPTForCausalLM(config)
    _set_special_ids(model, tokenizer)
    return model, tokenizer


def adapt_to_data(job: Job, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Prepare the model and the tokenizer for the data. Return the special tokens that the model has yet to learn."""
    check_tokenizer_fits(model, tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # so that batches work with the saved tokenizer
    if not job.splits.stats.is_chat:
        return []
    supported_chat = supports_chat(model, tokenizer)
    prepare_for_chat(model, tokenizer)
    if supported_chat:
        return []
    encoder = TextEncoder(tokenizer)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    ids = ChatEncoder(encoder).encode_batch([messages])[0].ids
    return sorted((encoder.special_tokens.keys() & ids) - {tokenizer.bos_token_id, tokenizer.eos_token_id})


def _set_special_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    for config in (model.config, model.generation_config):
        config.eos_token_id = tokenizer.eos_token_id
        config.pad_token_id = tokenizer.pad_token_id
        config.bos_token_id = TextEncoder(tokenizer).document_start_ids[0]


def record_plan_in_configs(model: PreTrainedModel, plan: Plan, is_resizable: bool) -> None:
    """Write the kind, the context, the dropout, the optimizer and the sampling defaults into the configs."""
    config = model.config
    if is_resizable:
        trained_context = config.max_position_embeddings if plan.is_pretrained else 0
        config.max_position_embeddings = max(plan.context, trained_context)
        config.attention_dropout = 0.0
        if config.position_embedding_type == "learned":
            table = model.model.embed_positions.weight.data[: config.max_position_embeddings].clone()
            model.model.embed_positions = torch.nn.Embedding.from_pretrained(table, freeze=False)
    if hasattr(config, "hidden_dropout"):
        config.hidden_dropout = plan.dropout
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and name.endswith(HIDDEN_DROPOUTS):
                module.p = plan.dropout
    config.name_or_path = ""
    config.model_kind = plan.data_kind
    for name in FORMER_KIND_FIELDS:
        vars(config).pop(name, None)
    if not plan.is_pretrained:
        config.trained_with = plan.optimizer
    ids = {name: getattr(model.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if ids["pad_token_id"] is None:
        ids["pad_token_id"] = min(get_eos_ids(model), default=None)
    max_length = config.max_position_embeddings if plan.is_pretrained else plan.context
    sampling = {"do_sample": False} if plan.data_kind == "task" else get_default_sampling(model)
    model.generation_config = GenerationConfig(**sampling, **ids, max_length=max_length)
