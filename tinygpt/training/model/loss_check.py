"""Probes of how a model of any family computes its loss, and the check that training computes the same."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tinygpt.data.batches import Batch
from tinygpt.devices import autocast_to_weight_dtype
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.training.lora.layers import FrozenLinear

PROBE_TOKEN_COUNT = 16
LOSS_TOLERANCE = 0.05  # relative; it allows for a base that is quantized to int8


@torch.no_grad()
def has_unscaled_logits(model: PreTrainedModel) -> bool:
    """Return whether the output layer's result is the logits. Gemma 2 caps it afterwards, and Granite scales it."""
    input_ids = create_probe_batch(model).input_ids[:, :2].to(model.device)
    hook = model.get_output_embeddings().register_forward_hook(lambda *call: torch.full_like(call[2], 64))
    with hook, autocast_to_weight_dtype(model):
        return bool((_compute_logits(model, input_ids) == 64).all())


def _compute_logits(model: PreTrainedModel, input_ids: Tensor) -> Tensor:
    return model(input_ids=input_ids, use_cache=False).logits


def create_probe_batch(model: PreTrainedModel) -> Batch:
    """Return a batch of random tokens, whose loss depends strongly on the scale of the logits."""
    count = min(PROBE_TOKEN_COUNT, model.config.max_position_embeddings)
    ids = torch.randint(model.config.vocab_size // 2, (1, count + 1), generator=torch.Generator().manual_seed(0))
    return Batch(ids[:, :-1], ids[:, 2:], count, logit_positions=torch.arange(1, count))


@torch.no_grad()
def compute_reference_loss(model: PreTrainedModel) -> float:
    """Return the probe batch's summed loss, from the logits of the unmodified model."""
    batch = create_probe_batch(model)
    logits = _compute_logits(model.eval(), batch.input_ids.to(model.device)).cpu()[0, batch.logit_positions]
    return F.cross_entropy(logits.float(), batch.targets[0], reduction="sum").item()


def check_training_loss(model: PreTrainedModel, expected: float, compute_loss: Callable[[Batch], float]) -> None:
    try:
        loss = compute_loss(create_probe_batch(model))
        problem = f"its loss would be {loss:.3g} where its own is {expected:.3g}"
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        loss = torch.nan
        problem = summarize_error(error).rstrip(".")
    if not abs(loss - expected) <= LOSS_TOLERANCE * expected:
        remedy = " Try --no-lora." if isinstance(model.get_output_embeddings(), FrozenLinear) else ""
        raise TinyGPTError(f"TinyGPT cannot train this {model.config.model_type} correctly: {problem}.{remedy}")
