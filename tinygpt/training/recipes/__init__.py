"""One recipe for each kind of run. To add a kind, add a file here with a subclass of `Recipe`; see base.py."""

import pkgutil
from importlib import import_module

from tinygpt.errors import TinyGPTError
from tinygpt.training.job import Job
from tinygpt.training.recipes.base import Recipe


def list_recipes() -> list[type[Recipe]]:
    """Return the recipe of each file in this directory."""
    recipes: list[type[Recipe]] = []
    for module_info in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{module_info.name}")
        module_recipes: list[type[Recipe]] = [
            value
            for value in vars(module).values()
            if isinstance(value, type) and Recipe in value.__mro__[1:] and value.__module__ == module.__name__
        ]
        if len(module_recipes) > 1:
            raise TinyGPTError(
                f"{module.__file__} defines several recipes: {_format_class_names(module_recipes)}. "
                "A run stores its recipe by file name, so move each to its own file."
            )
        recipes += module_recipes
    return recipes


def select_recipe(job: Job) -> type[Recipe]:
    """Return the recipe with the highest `priority` among those that match `job`."""
    matching_recipes = [recipe for recipe in list_recipes() if recipe.matches_job(job)]
    max_priority = max(recipe.priority for recipe in matching_recipes)
    candidates = [recipe for recipe in matching_recipes if recipe.priority == max_priority]
    if len(candidates) > 1:
        raise TinyGPTError(
            f"Several recipes match this job with priority {max_priority}: {_format_class_names(candidates)}. "
            "Give each a different `priority`. A subclass inherits that of its base class."
        )
    return candidates[0]


def _format_class_names(recipes: list[type[Recipe]]) -> str:
    return ", ".join(sorted(recipe.__name__ for recipe in recipes))


def get_recipe(name: str) -> type[Recipe]:
    """Return the recipe that a stored plan names."""
    for recipe in list_recipes():
        if recipe.get_name() == name:
            return recipe
    raise TinyGPTError(f"This run uses the recipe {name!r}, which this installation of TinyGPT does not have.")
