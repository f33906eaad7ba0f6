"""Helpers for the tests of compiled decoding."""

import torch
from support import build_random_model

import tinygpt
from tinygpt.generation.backends.compiled import CompiledStep
from tinygpt.generation.backends.selection import select_backend


def create_step(model, attention_mask=None):
    if attention_mask is None:
        attention_mask = torch.ones(1, 1)
    return select_backend(model).create_step(attention_mask)


def is_compiled(model):
    return type(create_step(model)) is CompiledStep


def build_optimized_model(weights="float32", **config):
    model = tinygpt.optimize(build_random_model(**config), weights)
    assert is_compiled(model)
    return model
