"""Validation, identity hashes and the final weight update of a model passed to `train(data, model=...)`."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from modeling_tinygpt import IGNORE_INDEX
from tinygpt.console import log_message, silence_transformers
from tinygpt.devices import autocast_to_weight_dtype
from tinygpt.errors import TinyGPTError
from tinygpt.models.edits import find_source_files
from tinygpt.models.loading import get_origin, read_config_fields, resolve_tokenizer, set_origin
from tinygpt.models.model_code import MODEL_TYPE, compute_function_digest
from tinygpt.models.saving import check_reloadable, has_custom_code, matches_saved_weights
from tinygpt.options import TrainOptions
from tinygpt.training.loss import has_custom_loss

DIGEST_LENGTH = 12
# Training or saving sets the config fields with these suffixes, so they are not part of a model's identity.
_TRAINING_FIELD_SUFFIXES = (
    "_token_id",
    "model_kind",
    "_version",
    "trained_with",
    "architectures",
    "dtype",
    "auto_map",
    "_path",
)


def is_trained(model: PreTrainedModel) -> bool:
    """Return whether the model was loaded or trained, as opposed to randomly initialised."""
    return bool(model.name_or_path or getattr(model.config, "trained_with", None))


def check_given_model(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        hint = " For a directory or a Hub name, pass from_." if isinstance(model, str | Path) else ""
        raise TinyGPTError(
            f"model must be a causal language model of transformers, not a {type(model).__name__}.{hint}"
        )
    check_reloadable(model)
    if has_custom_code(model):  # so that save_pretrained copies its files
        type(model).register_for_auto_class("AutoModelForCausalLM")
        type(model.config).register_for_auto_class()


@torch.no_grad()
def supports_shift_labels(model: PreTrainedModel) -> bool:
    """Return whether the loss uses `shift_labels`. The trainer's targets are shifted and must not be shifted again."""
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    try:
        with autocast_to_weight_dtype(model):
            first_loss, second_loss = (
                model.eval()(input_ids=ids, labels=labels, shift_labels=ids, use_cache=False).loss
                for labels in (ids, ids + IGNORE_INDEX)
            )
    except TypeError:  # its `forward` takes no such argument
        return False
    return first_loss is not None and first_loss.allclose(second_loss)


def check_loss(model: PreTrainedModel) -> None:
    """Require `shift_labels` in custom code, whose loss, unlike a stock model's, may not follow from the logits."""
    if has_custom_code(model) and not supports_shift_labels(model):
        raise TinyGPTError(
            "The model's loss must take its targets from `shift_labels` when that is given. "
            "Compute it in `forward` with self.loss_function(..., **kwargs)."
        )


def inherit_model_dropout(options: TrainOptions, model: PreTrainedModel) -> TrainOptions:
    """Return the options with the model's dropout, unless `options.dropout` is set."""
    return replace(options, dropout=_get_explicit_dropout(model)) if options.dropout is None else options


def _get_explicit_dropout(model: PreTrainedModel) -> float | None:
    """Return the `hidden_dropout` that the caller set. A value loaded with the model belongs to its earlier run."""
    dropout = getattr(model.config, "hidden_dropout", None)
    origin = get_origin(model)
    if dropout and origin.name:
        with suppress(OSError):
            saved_fields = read_config_fields(origin.name, origin.revision)
            gpt2_dropout = saved_fields.get("resid_pdrop")
            if dropout == saved_fields.get("hidden_dropout", gpt2_dropout):
                return None
    return dropout or None


def _compute_digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def _compute_weights_digest(model: PreTrainedModel) -> str:
    hasher = hashlib.sha256()
    for weight in model.state_dict().values():
        hasher.update(weight.cpu().float().contiguous().numpy())
    return hasher.hexdigest()[:DIGEST_LENGTH]


def compute_model_identity(model: PreTrainedModel) -> dict[str, str | None]:
    """Hash the model's code, config and weights. Random weights are excluded, so that a rebuilt model can resume."""
    check_given_model(model)
    files = () if model.config.model_type == MODEL_TYPE else find_source_files(model)
    loss_digest = has_custom_loss(model) and (compute_function_digest(model.loss_function) or "unreadable")
    fields = sorted(model.config.to_dict().items())
    config = {name: value for name, value in fields if not name.endswith(_TRAINING_FIELD_SUFFIXES)}
    return {
        "code": _compute_digest(type(model).__name__, sorted(file.read_text() for file in files), loss_digest),
        "config": _compute_digest(config),
        "weights": _compute_weights_digest(model) if is_trained(model) else None,
    }


def compute_tokenizer_digest(tokenizer: PreTrainedTokenizerFast | str | Path) -> str:
    return _compute_digest(sorted(resolve_tokenizer(None, tokenizer).get_vocab().items()))


def update_given_model(model: PreTrainedModel, directory: Path, has_trained: bool) -> None:
    """Update the model in place to the run's result. A pretrained model is updated only if this call trained it."""
    if is_trained(model) and not has_trained:
        if not matches_saved_weights(model, directory):
            log_message(f"The model that you passed keeps its weights. For the run's result, load {directory}.")
        return
    with silence_transformers():
        best_model = type(model).from_pretrained(directory, use_kernels=False)
    vocab_size = best_model.config.get_text_config(decoder=True).vocab_size
    if vocab_size != model.config.get_text_config(decoder=True).vocab_size:  # special tokens were added
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model.load_state_dict(best_model.state_dict())
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "trained_with", "name_or_path"):
        setattr(model.config, name, getattr(best_model.config, name, None))
    model.generation_config = best_model.generation_config
    model.name_or_path = best_model.name_or_path
    set_origin(model, str(directory))
    model.eval()
