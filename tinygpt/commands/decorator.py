"""The `command` decorator: one signature, validated identically in the Python API and the CLI."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args

from tinygpt.errors import explain_system_errors
from tinygpt.options import LoadedTokenizer, Option


def get_option(parameter: inspect.Parameter) -> Option | None:
    """Return the `Option` in the parameter's annotation, or None for a parameter that the CLI does not expose."""
    return getattr(parameter.annotation, "__metadata__", (None,))[0]


def accepts_objects(parameter: inspect.Parameter) -> bool:
    """Return whether the parameter is a string in the CLI, and possibly an object in Python."""
    member_types = get_args(parameter.annotation.__origin__)
    return Any in member_types or LoadedTokenizer in member_types


def command[Result](*option_classes: Any) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Replace `**options` in the signature with the fields of `option_classes`, and validate each call's arguments."""

    def decorate_function(function: Callable[..., Result]) -> Callable[..., Result]:
        original_signature = inspect.signature(function)
        named_parameters = [
            parameter
            for parameter in original_signature.parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        field_parameters = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for option_class in option_classes
            for field in dataclasses.fields(option_class)
        ]
        signature = original_signature.replace(parameters=named_parameters + field_parameters)

        @functools.wraps(function)
        def validate_and_call(*args: Any, **kwargs: Any) -> Result:
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                parameter = signature.parameters[name]
                option = get_option(parameter)
                if option and not accepts_objects(parameter):
                    option.validate_value(name, parameter.annotation.__origin__, value)
            with explain_system_errors():
                return function(*args, **kwargs)

        validate_and_call.__signature__ = signature  # type: ignore[attr-defined]
        return validate_and_call

    return decorate_function


def select_options[Options](option_class: type[Options], options: dict[str, Any]) -> Options:
    """Build `option_class` from the entries of `options` that are its fields."""
    field_names = inspect.signature(option_class).parameters
    return option_class(**{name: value for name, value in options.items() if name in field_names})
