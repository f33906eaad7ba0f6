"""The `load` and `optimize` functions, and the model loading that the commands share."""

import os
from typing import Annotated, Any, Literal

lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.errors import TinyGPTError, explain_system_errors
from tinygpt.options import Option, PathLike
from tinygpt.storage.model_names import check_model_name, is_name_or_path
lazy from modeling_tinygpt import TinyGPTForCausalLM
lazy from tinygpt.devices import select_device
lazy from tinygpt.generation.optimize import optimize_model
lazy from tinygpt.models.layouts import convert_from_stock, convert_to_tinygpt, is_convertible, is_unedited_tinygpt
lazy from tinygpt.models.loaded import check_model_instance, copy_for_inference
lazy from tinygpt.models.loading import check_origin, check_tokenizer_fits, load_model, resolve_tokenizer, set_origin
lazy from tinygpt.resources import limit_threads_to_cpu_quota

MAX_CPU_PREFERRED_PARAMETERS = 3e7  # for a single sequence of a smaller model, a GPU mostly waits for Python
Model = Annotated[PathLike | Any, Option("A model directory, or a model's name on the Hub.", positional=True)]
Revision = Annotated[str | None, Option("The branch or commit of a Hub model.")]
type ModelSource = PathLike | PreTrainedModel


@explain_system_errors()
def load(model: PathLike, *, revision: str | None = None, device: str | None = "cpu") -> "PreTrainedModel":
    """Load a causal language model in float32. GPT-2, Llama and Qwen3 become TinyGPTs; others keep their class."""
    name = os.path.expanduser(model)
    check_model_name(name)  # before the slow imports

    target_device = select_device(device)  # before the weights are read
    return load_model(name, revision).to(target_device)


@explain_system_errors()
def optimize(model: "PreTrainedModel", weights: Literal["float32", "int8"] = "float32") -> "TinyGPTForCausalLM":
    """Return `model` with a compiled decode step or, on CUDA, with CUDA graphs. Call `generate` on the result.

    On a CPU the model becomes float32. `int8` decodes with quantized copies, which do not affect `forward` or saving.
    """
    if weights not in ("float32", "int8"):
        raise TinyGPTError(f'weights must be "float32" or "int8", not {weights!r}.')
    if not is_name_or_path(model):
        check_model(model)
    return optimize_model(convert_to_tinygpt(model), weights)


def get_model_name(model: ModelSource) -> str:
    if is_name_or_path(model):
        return os.path.expanduser(model)
    return model.name_or_path or type(model).__name__


def check_model(model: ModelSource) -> None:
    if is_name_or_path(model):
        return check_model_name(get_model_name(model))
    check_model_instance(model)
    check_origin(model)


def open_model(
    model: ModelSource,
    revision: str | None,
    device: str | None,
    tokenizer: "PreTrainedTokenizerFast | None" = None,
    is_single_sequence: bool = False,
) -> tuple["PreTrainedModel", "PreTrainedTokenizerFast"]:
    """Return a model and a tokenizer that a command may modify. A model instance is copied, and keeps its class."""
    check_model(model)
    limit_threads_to_cpu_quota()
    if is_name_or_path(model):
        target_device = select_device(device)
        loaded_model = load(model, revision=revision)
        if is_convertible(loaded_model.config):  # Qwen2, which then uses the faster decode loop
            loaded_model = convert_from_stock(loaded_model)
            set_origin(loaded_model, get_model_name(model), revision)
        if device or not is_single_sequence or loaded_model.num_parameters() > MAX_CPU_PREFERRED_PARAMETERS:
            loaded_model = loaded_model.to(target_device)
    else:
        if not hasattr(model, "generate") or getattr(model.config, "is_encoder_decoder", False):
            raise TinyGPTError(f"A {type(model).__name__} cannot generate text. Load it with AutoModelForCausalLM.")
        loaded_model = copy_for_inference(model)
        if device:
            loaded_model = loaded_model.to(select_device(device))
        if is_unedited_tinygpt(model):
            loaded_model = convert_to_tinygpt(
                loaded_model.float() if loaded_model.device.type == "cpu" else loaded_model
            )
    tokenizer = resolve_tokenizer(loaded_model if is_name_or_path(model) else model, tokenizer, revision)
    check_tokenizer_fits(loaded_model, tokenizer)
    return loaded_model, tokenizer
