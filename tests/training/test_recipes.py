"""The discovery and the selection of recipes."""

import importlib
import sys
from pathlib import Path

import pytest
from support import TINY_OPTIONS
from training_support import OPTIONS, train_until_interrupted
from transformers import AutoModelForCausalLM

import tinygpt
from configuration_tinygpt import TinyGPTConfig
from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.errors import TinyGPTError
from tinygpt.options import RunOptions, TrainOptions
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training import recipes
from tinygpt.training.job import Job

CUSTOM_RECIPE_SOURCE = """
from tinygpt.training.recipes.pretrain import PretrainRecipe

scheduled_steps = []

class CustomRecipe(PretrainRecipe):
    priority = {priority}

    @classmethod
    def matches_job(cls, job):
        return job.options.seed == 7

    def compute_lr_factor(self, plan, step, progress):
        scheduled_steps.append(step)
        return 0.0
"""


@pytest.fixture
def write_custom_recipe(tmp_path, monkeypatch):
    """Return a function that adds custom.py to the recipes package, without writing to the source tree."""
    directory = tmp_path / "recipes"
    directory.mkdir()
    monkeypatch.setattr(recipes, "__path__", [*recipes.__path__, str(directory)])

    def write_file(priority, extra_source=""):
        (directory / "custom.py").write_text(CUSTOM_RECIPE_SOURCE.format(priority=priority) + extra_source)
        importlib.invalidate_caches()

    yield write_file
    sys.modules.pop(f"{recipes.__name__}.custom", None)
    vars(recipes).pop("custom", None)


def select_recipe_name(data, model=None, **options):
    return recipes.select_recipe(Job(data, TrainOptions(**options), RunOptions(), model)).get_name()


@pytest.mark.parametrize(
    ("data_fixture", "options", "expected_name"),
    [
        ("text_file", {}, "pretrain"),
        ("chat_file", {}, "pretrain"),
        ("task_file", {}, "task"),
        ("text_file", {"from_": "base"}, "finetune"),
        ("task_file", {"from_": "base"}, "finetune"),
        ("text_file", {"draft_for": "base"}, "distill"),
        ("task_file", {"draft_for": "base"}, "distill"),
    ],
)
def test_options_and_data_select_the_recipe(data_fixture, options, expected_name, request):
    assert select_recipe_name(request.getfixturevalue(data_fixture), **options) == expected_name


def test_given_model_is_fine_tuned_only_if_it_is_trained(text_file, task_file, text_run):
    new_model = TinyGPTForCausalLM(
        TinyGPTConfig(vocab_size=300, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    )
    assert select_recipe_name(text_file, new_model) == "pretrain"
    assert select_recipe_name(task_file, new_model) == "task"
    assert select_recipe_name(text_file, AutoModelForCausalLM.from_pretrained(text_run)) == "finetune"


def test_task_with_a_base_model_has_the_task_data_kind(task_file, text_run):
    tinygpt.train(task_file, from_=text_run, out="run", steps=1, batch_size=2, context=128)
    plan = RunDirectory(Path("run")).read_record()["plan"]
    assert (plan["recipe"], plan["data_kind"]) == ("finetune", "task")


def test_distill_recipe_describes_the_draft_and_plans_for_the_full_softmax(text_file, text_run, monkeypatch):
    def fail_on_sampled_softmax(config):
        pytest.fail("the shape was chosen for a sampled softmax")

    monkeypatch.setattr("tinygpt.training.planning.shape.count_skipped_parameters", fail_on_sampled_softmax)
    summary = tinygpt.train(text_file, draft_for=text_run, steps=2, device="cpu", dry_run=True)
    assert f"; a draft for {text_run}\n" in summary


def test_new_file_is_discovered_selected_stored_and_used_for_the_schedule(text_file, write_custom_recipe):
    write_custom_recipe(priority=5)
    assert select_recipe_name(text_file) == "pretrain"
    options = OPTIONS | {"seed": 7}
    train_until_interrupted(text_file, 5, **options)
    assert RunDirectory(Path("run")).read_record()["plan"]["recipe"] == "custom"
    tinygpt.train(text_file, out="run", **options)
    assert recipes.custom.scheduled_steps == list(range(TINY_OPTIONS["steps"]))
    # With a learning rate of 0, the gains of the norms keep their initial value.
    assert tinygpt.load("run").model.norm.weight.eq(1).all()


def test_tied_priorities_are_an_error_only_if_both_recipes_match(text_file, write_custom_recipe):
    write_custom_recipe(priority=0)
    assert select_recipe_name(text_file) == "pretrain"
    with pytest.raises(TinyGPTError, match="priority 0: CustomRecipe, PretrainRecipe"):
        select_recipe_name(text_file, seed=7)


def test_two_recipes_in_one_file_are_an_error(write_custom_recipe):
    write_custom_recipe(priority=5, extra_source="\nclass SecondRecipe(CustomRecipe):\n    priority = 6\n")
    with pytest.raises(TinyGPTError, match=r"custom\.py defines several recipes: CustomRecipe, SecondRecipe"):
        recipes.list_recipes()
