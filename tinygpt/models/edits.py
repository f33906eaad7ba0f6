"""Detection of in-memory edits to a model, by comparison with a reference built from its class and config."""

import ast
import copy
import inspect
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import torch
from torch import nn
from transformers import PreTrainedModel

from tinygpt.models.hooks import list_forward_hooks

# Code from these packages is not a user's edit.
_LIBRARIES = {"torch", "transformers", "huggingface_hub", "accelerate", "kernels", "tinygpt", *sys.stdlib_module_names}
_IGNORED_ATTRIBUTES = ("generate", "push_to_hub", "training", "gradient_checkpointing")  # no effect on the logits
_BFLOAT16_EPSILON = 2**-7  # the tolerance for buffers, since the model may have been cast


def find_edit(model: PreTrainedModel, is_custom_class: bool = False) -> str | None:
    """Describe the first edit, or return None. A custom class may use code from any module but `__main__`."""
    with torch.device("meta"):
        reference = type(model)(copy.deepcopy(model.config))
    return next(_find_state_edits(model, reference), None) or next(_find_code_edits(model, is_custom_class), None)


def _find_state_edits(model: PreTrainedModel, reference: PreTrainedModel) -> Iterator[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    reference_modules = dict(reference.named_modules(remove_duplicate=False))
    yield from (f"{name} was added" for name in modules if name not in reference_modules)
    yield from (f"{name} was removed" for name in reference_modules if name not in modules)
    for name, module in modules.items():  # the caller stops at the first edit, so the names match from here on
        yield from (f"{name or 'the model'} {edit}" for edit in _find_module_edits(module, reference_modules[name]))
    if getattr(model.config, "tie_word_embeddings", False) and has_untied_lm_head(model):
        yield "the LM head is no longer tied to the embedding"
    persistent_names = reference.state_dict().keys()
    buffers = dict(model.named_buffers())
    for name in [name for name, _ in reference.named_buffers() if name not in persistent_names]:
        module_name, _, attribute = name.rpartition(".")
        setattr(reference_modules[module_name], attribute, torch.zeros_like(reference.get_buffer(name), device="cpu"))
        with torch.no_grad():
            reference._init_weights(reference_modules[module_name])  # as from_pretrained does
        actual = buffers.get(name, torch.empty(0)).cpu().float()
        expected = reference.get_buffer(name).float()
        if actual.shape != expected.shape or not actual.allclose(expected, rtol=_BFLOAT16_EPSILON, atol=1e-7):
            yield f"the buffer {name} is not saved, and loading would reset its values"


def _find_module_edits(module: nn.Module, reference: nn.Module) -> Iterator[str]:
    if type(module) is not type(reference):
        yield f"is a {type(module).__name__}"
    for name, _ in sorted(_get_parameter_shapes(module) ^ _get_parameter_shapes(reference)):
        yield f"has an added, removed or resized parameter {name}"
    if _count_user_hooks(module) > _count_user_hooks(reference):
        yield "has a hook"
    attributes = vars(module)
    for name, value in attributes.items():
        if name.startswith("_") or name in _IGNORED_ATTRIBUTES:
            continue
        if name == "forward":  # Accelerate wraps it for mixed precision or a device map, and keeps the original
            value = attributes.get("_original_forward") or attributes.get("_old_forward") or value
        method = vars(type(module)).get(name)
        if inspect.isfunction(method) and getattr(value, "__func__", None) is not method:
            yield f"has a replaced method {name}"
        default = vars(reference).get(name, value)
        is_scalar = isinstance(value, float | bool) or (isinstance(value, int) and isinstance(default, float))
        if is_scalar and value != default and "drop" not in name and not isinstance(module, nn.Dropout):
            yield f"has {name}={value}"


def _get_parameter_shapes(module: nn.Module) -> set[tuple[str, torch.Size]]:
    return {(name, parameter.shape) for name, parameter in module.named_parameters(recurse=False)}


def _count_user_hooks(module: nn.Module) -> int:
    return sum(not _is_from_library(hook) for hook in list_forward_hooks(module))


def _find_code_edits(model: PreTrainedModel, is_custom_class: bool) -> Iterator[str]:
    """Yield the classes, methods and model-file functions that were defined neither in that file nor in a library."""
    model_module = sys.modules[type(model).__module__]
    classes = list(dict.fromkeys(type(module) for module in model.modules()))
    definitions: list[tuple[str, object]] = [(module_class.__name__, module_class) for module_class in classes]
    owners: list[ModuleType | type] = [model_module, *classes]
    for owner in owners:
        definitions += [(f"{owner.__name__}.{name}", value) for name, value in _get_functions(vars(owner)).items()]
    for name, definition in definitions:
        origin = _get_defining_module(definition)
        is_foreign = origin == "__main__" if is_custom_class else not _is_from_library(definition)
        if is_foreign and origin != model_module.__name__ and not name.endswith(_IGNORED_ATTRIBUTES):
            yield f"{name} comes from {origin}"


def find_source_files(model: PreTrainedModel) -> dict[Path, list[FunctionType]]:
    """Map each non-library file that defines the model to its functions, as they were imported."""
    classes = {base for part in (*model.modules(), model.config) for base in type(part).__mro__}
    methods = [method for base in classes if not _is_from_library(base) for method in _unwrap_functions(vars(base))]
    files: dict[Path, list[FunctionType]] = {}
    for method in methods:
        for function in (method, *_unwrap_functions(method.__globals__)):
            if function.__code__.co_filename == method.__globals__.get("__file__") and not _is_from_library(function):
                files.setdefault(Path(function.__code__.co_filename), []).append(function)
    return files


def matches_imported_code(file: Path, functions: list[FunctionType]) -> bool:
    """Return whether `file` still compiles to `functions`, and still has their module's literal constants."""
    try:
        tree = ast.parse(file.read_bytes())
        code_objects = [compile(tree, file, "exec", dont_inherit=True)]
    except OSError, SyntaxError:
        return False
    for code in code_objects:  # breadth-first traversal
        code_objects += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    stores = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if stores.count(name) == 1:
                with suppress(ValueError, TypeError):  # not a literal
                    literal = ast.literal_eval(value)  # a mutable one may be a cache
                    if isinstance(literal, Hashable) and literal != functions[0].__globals__.get(name):
                        return False
    return all(function.__code__ in code_objects for function in functions)


def _get_functions(namespace: Mapping[str, object]) -> dict[str, FunctionType]:
    return {name: value for name, value in list(namespace.items()) if inspect.isfunction(value)}


def _unwrap_functions(namespace: Mapping[str, object]) -> list[FunctionType]:
    return list(filter(inspect.isfunction, map(inspect.unwrap, _get_functions(namespace).values())))


def _get_defining_module(definition: object) -> str:
    definition = getattr(definition, "func", definition)  # of a functools.partial
    # `functools.wraps` overwrites `__module__`, but not the globals.
    return getattr(definition, "__globals__", {}).get("__name__") or getattr(definition, "__module__", None) or ""


def _is_from_library(definition: object) -> bool:
    return _get_defining_module(definition).partition(".")[0] in _LIBRARIES


def has_untied_lm_head(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    return head is not None and head.weight is not embedding.weight and not head.weight.equal(embedding.weight)
