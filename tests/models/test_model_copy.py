"""A renamed copy of the model file, as docs/python.md creates it, is recognised class by class."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

import modeling_tinygpt
from tinygpt.kernels.training.modules import FusedAttention, FusedMLP, fuse_modules
from tinygpt.models.model_code import is_unedited_copy

# The text to replace, its replacement, and the classes that still count as unedited.
EDITS = {
    "none": ("", "", {"TinyGPTAttention", "TinyGPTMLP"}),
    "line numbers": ("\nimport torch\n", "\n\n\nimport torch\n", {"TinyGPTAttention", "TinyGPTMLP"}),
    "local variable": ("heads_shape", "shape", {"TinyGPTAttention", "TinyGPTMLP"}),
    "parameter": ("output_attentions", "return_weights", {"TinyGPTMLP"}),
    "mlp": ("* self.up_proj(x))", "+ self.up_proj(x))", {"TinyGPTAttention"}),
    "constant": (".transpose(1, 2) for", ".transpose(2, 1) for", {"TinyGPTMLP"}),
    "called function": ("def apply_rope(", "def apply_rope(x, rotation):\n    return x\ndef unused(", {"TinyGPTMLP"}),
    "new method": ("    is_causal = True\n", "    is_causal = True\n    def train(self, mode): ...\n", {"TinyGPTMLP"}),
}


@pytest.fixture
def import_copy(monkeypatch, tmp_path):
    def write_and_import(old_text="", new_text=""):
        assert old_text in (ROOT / "modeling_tinygpt.py").read_text()
        for part in ("configuration", "modeling"):
            source = (ROOT / f"{part}_tinygpt.py").read_text().replace("tinygpt", "copiedgpt")
            Path(f"{part}_copiedgpt.py").write_text(source.replace(old_text, new_text))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("modeling_copiedgpt")

    yield write_and_import
    for part in ("configuration", "modeling"):
        sys.modules.pop(f"{part}_copiedgpt", None)


@pytest.mark.parametrize("edit", EDITS)
def test_only_the_edited_class_differs_from_the_original(import_copy, edit):
    old_text, new_text, expected = EDITS[edit]
    copied_module = import_copy(old_text, new_text)
    names = ("TinyGPTAttention", "TinyGPTMLP")
    unedited = {name for name in names if is_unedited_copy(vars(copied_module)[name], vars(modeling_tinygpt)[name])}
    assert unedited == expected


def test_an_unedited_copy_gets_the_fused_kernels(import_copy):
    copied_module = import_copy()
    config = copied_module.TinyGPTConfig(vocab_size=50, hidden_size=64, num_hidden_layers=1, head_dim=32)
    model = copied_module.TinyGPTForCausalLM(config)
    fuse_modules(model, torch.float32)
    block = model.model.layers[0]
    assert (type(block.self_attn), type(block.mlp)) == (FusedAttention, FusedMLP)
