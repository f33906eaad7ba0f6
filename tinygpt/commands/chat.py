"""The `chat` command."""

from typing import Annotated, Any

lazy from transformers import PreTrainedTokenizerFast

from tinygpt.commands.decorator import command, select_options
from tinygpt.commands.generate import Draft, Weights, open_for_generation
from tinygpt.commands.load import Model, Revision
from tinygpt.options import Device, Option, SamplingOptions
lazy from tinygpt.generation.chat import Chat

EXPECTED_REPLY_COUNT = 10  # an estimate, for deciding whether to optimize the model


@command(SamplingOptions)
def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option("A system message, which is never dropped.")] = None,
    draft: Draft = None,
    weights: Weights = None,
    revision: Revision = None,
    device: Device = None,
    tokenizer: "PreTrainedTokenizerFast | None" = None,
    **options: Any,
) -> "Chat":
    """Chat with a model.

    Returns a conversation, whose `reply(message)` returns the next answer.
    """
    sampling = select_options(SamplingOptions, options)
    loaded_model, encoder, draft_model = open_for_generation(
        model, tokenizer, revision, device, draft, weights, sampling, EXPECTED_REPLY_COUNT, for_chat=True
    )

    return Chat(loaded_model, encoder, sampling, system, draft_model)
