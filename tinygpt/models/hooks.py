"""Detection of hooks and patches on a module. torch has no public list of hooks."""

from collections.abc import Callable

from torch import nn


def list_forward_hooks(module: nn.Module) -> list[Callable]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_modified_forward(module: nn.Module) -> bool:
    """Return whether the instance has a forward hook or its own `forward`, which a faster implementation would skip."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)
