"""Whether a model continues text, chats, or answers each prompt of a task on its own."""

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.data.conversations.encoder import ChatEncoder
from tinygpt.data.tokenization.task_tokenizer import TASK_TEMPLATE
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.models.loaded import get_eos_ids
from tinygpt.models.loading import has_default_template
from tinygpt.storage.migrations import infer_model_kind
from tinygpt.storage.model_files import ModelKind


def get_model_kind(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> ModelKind:
    """Return the config's `model_kind`, or infer it for a model that has none.

    "text" is checked too: another trainer, such as TRL, can fine-tune a text model for chat without updating it.
    """
    if not has_default_template(tokenizer):
        return "text"
    if (kind := getattr(model.config, "model_kind", None)) in ("chat", "task"):
        return kind
    eos_ids = {*get_eos_ids(model), tokenizer.eos_token_id}
    stops_after_turn = eos_ids.issuperset(ChatEncoder(TextEncoder(tokenizer)).find_end_of_turn_ids())
    return infer_model_kind(model.config, tokenizer.chat_template == TASK_TEMPLATE, stops_after_turn)


def supports_chat(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> bool:
    """Return whether prompts must go through the chat template."""
    return get_model_kind(model, tokenizer) != "text"
