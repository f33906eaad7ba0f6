"""Inspection and inference of a model that the caller loaded, without modifying it."""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tinygpt.errors import TinyGPTError, summarize_error

DEFAULT_CONTEXT_LENGTH = 2048  # for a family whose config states none
SHAPE_FIELDS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


def check_model_instance(model: object) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "config") or not hasattr(model, "get_input_embeddings"):
        raise TinyGPTError(
            f"model must be a directory, a Hub name or a transformers model, not a {type(model).__name__}."
        )


def get_eos_ids(model: PreTrainedModel) -> list[int]:
    eos_ids = model.generation_config.eos_token_id
    return [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or ())


def fill_shape_fields(config: PreTrainedConfig) -> None:
    """Copy SHAPE_FIELDS to the top level from a multimodal model's text config, and default the context length."""
    text_config = config.get_text_config(decoder=True)
    for name in SHAPE_FIELDS:
        if text_config is not config and hasattr(text_config, name):
            setattr(config, name, getattr(text_config, name))
    if not getattr(config, "max_position_embeddings", None):
        config.max_position_embeddings = getattr(text_config, "max_seq_len", None) or DEFAULT_CONTEXT_LENGTH


@torch.no_grad()
def check_causal(model: PreTrainedModel, name: str) -> None:
    """Reject an encoder such as BERT: transformers builds a "causal" LM from it that attends to later tokens."""
    try:
        logits, changed_logits = (
            model(input_ids=torch.tensor([[5, 6, last_id]]), use_cache=False).logits for last_id in (7, 8)
        )
    except Exception as error:
        raise TinyGPTError(f"{name} does not accept text-only input: {summarize_error(error)}") from error
    max_differences = (logits - changed_logits).abs().amax(dim=-1)[0]
    relative_tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps)  # for rounding error
    if max_differences[:2].max() > relative_tolerance * max_differences[2]:
        raise TinyGPTError(f"{name} is not a causal language model: its tokens attend to later positions.")


def copy_for_inference(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy to move, cast and resize. It shares all weights but the embeddings, which chat modifies."""
    embedding_layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding_weight_ids = {
        id(weight) for layer in embedding_layers if layer is not None for weight in layer.parameters()
    }
    shared_weights = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) if type(weight) is nn.Parameter else weight
        for weight in model.parameters()
        if id(weight) not in embedding_weight_ids
    }
    # deepcopy rejects a non-leaf tensor that a module has cached in its last forward pass.
    cached_tensors = {
        id(value): value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)
    }
    try:
        copied = copy.deepcopy(model, memo=shared_weights | cached_tensors)
    except (TypeError, RuntimeError) as error:
        raise TinyGPTError(
            f"Cannot copy this {type(model).__name__} for inference: {summarize_error(error)}"
        ) from error
    fill_shape_fields(copied.config)
    return copied.eval()
