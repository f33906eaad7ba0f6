"""The start-up check that conversations give the same loss packed as padded, on this device and this model."""

from dataclasses import replace
from functools import partial

import numpy as np

from tinygpt.console import log_message
from tinygpt.data.batches import IGNORE_INDEX, Batch, pack_rows, pad_rows
from tinygpt.data.token_store import Tokens
from tinygpt.errors import summarize_error
from tinygpt.training.model.packed_attention import check_attention_kernel
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.runtime.hardware import DTYPES

PROBE_ROW_COUNT = 4
PACKING_TOLERANCE = 0.01  # relative to the loss


def verify_packing(model: PreparedModel, tokens: Tokens) -> bool:
    """Return whether packed rows give correct results on every rank."""
    config = model.module.config.get_text_config(decoder=True)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # The ranks agree after each check, since under FSDP2 the second runs collectives.
    for check in (
        partial(check_attention_kernel, head_dim, DTYPES[model.plan.precision], model.device),
        partial(_check_packed_loss, model, tokens),
    ):
        has_failed = False
        try:
            check()
        except Exception as error:  # such as a GPU without FlashAttention
            log_message(f"Training continues on padded rows, and therefore more slowly: {summarize_error(error)}")
            has_failed = True
        if model.distributed.all_reduce_max(has_failed)[0]:
            return False
    return True


def _check_packed_loss(model: PreparedModel, tokens: Tokens) -> None:
    """A few conversations must have the same loss packed as padded, and must not attend to each other.

    This tests another family's code. In a new TinyGPT model, attention does not affect the loss yet.
    """
    context = model.plan.context
    spans = tokens.rows[np.argsort(tokens.lengths, kind="stable")[:PROBE_ROW_COUNT]]
    expected = model.compute_probe_loss(pad_rows(tokens, spans, context))
    actual = model.compute_probe_loss(pack_rows(tokens, spans, context))
    _check_isolation(model, pack_rows(tokens, spans[[0, -1]], context))
    if not abs(actual - expected) <= PACKING_TOLERANCE * expected:
        raise ArithmeticError(f"the loss is {actual:.4g} packed and {expected:.4g} padded.")


def _check_isolation(model: PreparedModel, batch: Batch) -> None:
    """The loss of a row's second sequence must not depend on the ids of its first."""
    assert batch.sequence_boundaries is not None and batch.logit_positions is not None
    first_length = int(batch.sequence_boundaries[1])
    batch = replace(batch, targets=batch.targets.masked_fill(batch.logit_positions < first_length, IGNORE_INDEX))
    changed_ids = batch.input_ids.clone()
    changed_ids[0, :first_length] = changed_ids[0, 0]
    if model.compute_probe_loss(batch) != model.compute_probe_loss(replace(batch, input_ids=changed_ids)):
        raise ArithmeticError("the model lets packed conversations attend to each other.")
