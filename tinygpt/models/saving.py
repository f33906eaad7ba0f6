"""Saving a loaded model with its tokenizer and, if its weights are unchanged, its run's model card and loss plot."""

import shutil
import sys
from pathlib import Path

from safetensors import safe_open
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.console import log_message, silence_transformers
from tinygpt.errors import TinyGPTError
from tinygpt.models.edits import find_edit, find_source_files, matches_imported_code
from tinygpt.models.layouts import check_no_adapter, find_difference_from_tinygpt
from tinygpt.models.loading import check_origin, get_origin, resolve_tokenizer
from tinygpt.models.model_code import MODEL_TYPE
from tinygpt.storage.model_files import (
    GENERATION_CONFIG_FILE,
    LOSS_PLOT_FILE,
    MODEL_CARD_FILE,
    WEIGHTS_FILE,
    list_code_files,
)

DEFAULT_SHARD_SIZE = "50GB"
DOCS_HINT = "see docs/python.md"


def has_custom_code(model: PreTrainedModel) -> bool:
    return not type(model).__module__.startswith("transformers.")


def check_reloadable(model: PreTrainedModel) -> None:
    """Reject a model whose behaviour would change after saving and reloading."""
    check_no_adapter(model)
    if model.config.model_type == MODEL_TYPE:
        edit = find_difference_from_tinygpt(model)
    else:
        edit = find_edit(model, has_custom_code(model))
    if edit:
        raise TinyGPTError(
            f"This model would reload as a different architecture: {edit}. "
            f"Put the change in a model file with its own model_type: {DOCS_HINT}."
        )
    model_class = type(model)
    if model_class.__module__ == "__main__" or not hasattr(sys.modules.get(model_class.__module__), "__file__"):
        raise TinyGPTError(f"{model_class.__name__} must be defined in a file that can be saved with it: {DOCS_HINT}.")
    check_origin(model)
    check_source_files(model)


def check_source_files(model: PreTrainedModel) -> None:
    """Require the model's source files, which saving copies from disk, to match the code in memory."""
    for file, functions in find_source_files(model).items():
        if not matches_imported_code(file, functions):
            raise TinyGPTError(
                f"{file} has changed since it was imported, so it is not this model's code. "
                "Reload the module or restart Python, then build the model again."
            )


@silence_transformers()
def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast | str | Path | None,
    directory: Path,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> None:
    check_reloadable(model)
    model_class = type(model)
    save_pretrained(model, directory, max_shard_size)
    if has_custom_code(model) and f"{model_class.__module__.rpartition('.')[2]}.py" not in list_code_files(directory):
        raise TinyGPTError(
            f"The code of {model_class.__name__} would not be saved. Define it in a file, "
            f'and call {model_class.__name__}.register_for_auto_class("AutoModelForCausalLM").'
        )
    try:
        resolve_tokenizer(model, tokenizer).save_pretrained(directory)
    except TinyGPTError as error:
        if tokenizer is not None:
            raise
        log_message(f"The model is saved without a tokenizer. {error}")
    if source_directory := find_unchanged_source_directory(model):
        for name in (MODEL_CARD_FILE, LOSS_PLOT_FILE):
            if (source_directory / name).is_file():
                shutil.copyfile(source_directory / name, directory / name)


def save_pretrained(model: PreTrainedModel, directory: Path, max_shard_size: int | str = DEFAULT_SHARD_SIZE) -> None:
    """Write the generation config separately: transformers rejects a temperature with do_sample=False (greedy)."""
    if not model.can_generate():
        return model.save_pretrained(directory, max_shard_size=max_shard_size)
    generation_config = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(directory, max_shard_size=max_shard_size)
    finally:
        model.generation_config = generation_config
    generation_config.to_json_file(directory / GENERATION_CONFIG_FILE)


def find_unchanged_source_directory(model: PreTrainedModel) -> Path | None:
    """Return the directory that the model was loaded from, if it has the same weights, so its model card applies."""
    directory = get_origin(model).name
    return Path(directory) if directory and matches_saved_weights(model, Path(directory)) else None


def matches_saved_weights(model: PreTrainedModel, directory: Path) -> bool:
    """Return whether the model's weights equal those saved in `directory`, after casting to the model's dtype."""
    if not (directory / WEIGHTS_FILE).is_file():
        return False
    weights = model.state_dict()
    with safe_open(directory / WEIGHTS_FILE, "pt") as reader:
        pairs = ((weights.get(name), reader.get_tensor(name)) for name in reader.offset_keys())
        return all(weight is not None and saved_weight.to(weight).equal(weight) for weight, saved_weight in pairs)
