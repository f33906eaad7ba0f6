"""Detection of edits to a copy of modeling_tinygpt.py. A file is parsed and never executed."""

import ast
import functools
import hashlib
import importlib.util
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError
from tinygpt.storage.migrations import RELEASED_DIGESTS

MODEL_TYPE = "tinygpt"
MODULE_NAME = "modeling_tinygpt"
CLASS_NAMES = ("TinyGPTForCausalLM", "TinyGPTModel")
LOSS_DIGEST = "b7a882e87acdeb25"  # of next_token_loss
_DEFINITION_TYPES = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IGNORED_METHODS = ("__init__", "__annotate_func__")


def compute_file_digest(file: Path) -> str | None:
    """Hash the file's classes and functions, and the assignments that they use. Return None if it defines neither."""
    return _compute_digest(file.read_bytes())


def compute_function_digest(function: Callable) -> str | None:
    """Hash one function in the same way. Return None if its source is unavailable."""
    try:
        return _compute_digest(inspect.getsource(function.__code__).encode())
    except AttributeError, OSError, SyntaxError:
        return None


@functools.cache
def _compute_digest(source: bytes) -> str | None:
    tree = ast.parse(source)
    definitions = [node for node in tree.body if isinstance(node, _DEFINITION_TYPES)]
    used_names = _collect_names(definitions) | {node.name for node in definitions}
    for node in ast.walk(tree):  # docstrings, like comments, are excluded
        if isinstance(node, _DEFINITION_TYPES) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    statements = [node for node in tree.body if node in definitions or _collect_assigned_names(node) & used_names]
    code = "\n".join(map(ast.unparse, statements))
    return hashlib.sha256(code.encode()).hexdigest()[:16] if definitions else None


def _collect_names(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _collect_assigned_names(statement: ast.stmt) -> set[str]:
    """`a = ...`, `a[key] = ...` and `a.b = ...` all count as assignments to `a`."""
    if isinstance(statement, ast.AnnAssign | ast.AugAssign):
        return _collect_names([statement.target])
    return _collect_names(statement.targets) if isinstance(statement, ast.Assign) else set()


def is_unedited_copy(copied_class: type, original_class: type) -> bool:
    """Return whether a class from a renamed copy of the model file behaves as the original after construction."""
    copied = _get_methods(copied_class)
    original = _get_methods(original_class)
    has_same_interface = copied_class.__bases__ == original_class.__bases__ and copied.keys() == original.keys()
    return has_same_interface and all(_has_same_code(copied[name], original[name]) for name in original)


def _get_methods(module_class: type) -> dict[str, object]:
    attributes = vars(module_class).items()
    return {name: value for name, value in attributes if hasattr(value, "__get__") and name not in _IGNORED_METHODS}


def _has_same_code(copied: object, original: object) -> bool:
    """Compare the bytecode in memory, and recursively that of the global functions that it calls."""
    if copied is original or not (inspect.isfunction(copied) and inspect.isfunction(original)):
        return copied is original
    global_names = original.__globals__.keys() & original.__code__.co_names
    return (
        _describe_bytecode(copied.__code__) == _describe_bytecode(original.__code__)
        and (copied.__defaults__, copied.__kwdefaults__) == (original.__defaults__, original.__kwdefaults__)
        and all(_has_same_code(copied.__globals__.get(name), original.__globals__[name]) for name in global_names)
    )


def _describe_bytecode(code: CodeType) -> tuple:
    """Omit line numbers and the names of local variables, which do not affect behaviour."""
    constants = [_describe_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, inspect.getargs(code), constants


def get_installed_model_file() -> Path:
    spec: Any = importlib.util.find_spec(MODULE_NAME)
    return Path(spec.origin)


def is_model_file_edited(file: Path) -> bool:
    try:
        digest = compute_file_digest(file)
    except SyntaxError:
        return True
    return digest not in (None, *RELEASED_DIGESTS) and digest != compute_file_digest(get_installed_model_file())


def get_model_module_names(config: dict[str, Any]) -> set[str]:
    """Return the modules that the config's `auto_map` names for its model classes."""
    auto_map = config.get("auto_map") or {}
    return {str(path).rpartition(".")[0] for name, path in auto_map.items() if name.startswith("AutoModel")}


def check_model_code_unedited(name: str, config: dict[str, Any], find_file: Callable[[str], Path | None]) -> None:
    """Reject edited code under TinyGPT's `model_type`: transformers would silently load the installed class."""
    if config.get("model_type") != MODEL_TYPE:
        return
    edits = [f"its class is {value}" for value in config.get("architectures") or () if value not in CLASS_NAMES]
    for module_name in sorted({MODULE_NAME, *get_model_module_names(config)}):
        file = find_file(f"{module_name}.py")
        if is_model_file_edited(file) if file else module_name != MODULE_NAME:
            edits.append(f"{module_name}.py matches no release up to this one")
    if edits:
        raise TinyGPTError(
            f'{name} has model_type="{MODEL_TYPE}" but a different architecture: {edits[0]}. If a newer TinyGPT saved '
            "it, upgrade. If you edited it, give it its own model_type, or load it with your class and pass the model."
        )
    installed_file = get_installed_model_file()
    is_installed_file_edited = compute_file_digest(installed_file) not in RELEASED_DIGESTS
    file = find_file(f"{MODULE_NAME}.py")
    if is_installed_file_edited and file and compute_file_digest(file) in RELEASED_DIGESTS:
        log_message(f"{installed_file} has been edited, so {name} runs on different code than it was trained with.")
