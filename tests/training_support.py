"""Helpers for the tests of training."""

import signal

import pytest
from support import TINY_OPTIONS, patch_step_hook

import tinygpt
from tinygpt import Interrupted

OPTIONS = TINY_OPTIONS | {"dropout": 0.1, "save_every": 4}


def train_until_interrupted(data, at_step, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch_step_hook(patch, lambda step: step == at_step and signal.raise_signal(signal.SIGINT))
        tinygpt.train(data, out="run", **options or OPTIONS)
