"""Helpers for the tests of loading and exporting models."""

import json
from pathlib import Path

import torch
from families import save_stock_model
from peft import LoraConfig, get_peft_model
from transformers.dynamic_module_utils import get_class_from_dynamic_module

import tinygpt

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


CONVERTIBLE_OVERRIDES = {"gpt2": {"scale_attn_by_inverse_layer_idx": False}, "llama": {"hidden_act": "silu"}}


def assert_same_logits(model, expected):
    ids = torch.tensor([[7, 300, expected.get_input_embeddings().weight.shape[0] - 1, 9, 11, 12]])
    torch.testing.assert_close(model(input_ids=ids).logits, expected(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


def attach_random_adapter(base, vocab_size=None, config=None, **lora_fields):
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = config or LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 2} | lora_fields)
    model = get_peft_model(base, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def update_adapter_config(directory, **fields):
    file = Path(directory, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def create_lora_run(family, text_run, vocab_size=None, **lora_fields):
    """Write a LoRA run's directory: the merged model, with its adapter in a subdirectory."""
    base, _, tokenizer = save_stock_model(family, text_run, **CONVERTIBLE_OVERRIDES.get(family, {}))
    model = attach_random_adapter(tinygpt.load(base), vocab_size, **lora_fields)
    model.save_pretrained("run/adapter", save_embedding_layers=False)
    model.merge_and_unload().save_pretrained("run")
    tokenizer.add_tokens([f"<|new{token_id}|>" for token_id in range(400, vocab_size or 0)], special_tokens=True)
    tokenizer.save_pretrained("run")
    return Path("run")


CUSTOM_MODEL_SOURCE = """
from transformers import Qwen3Config, Qwen3ForCausalLM

from .activation import Square


class OwnConfig(Qwen3Config):
    model_type = "own"


class OwnForCausalLM(Qwen3ForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.act_fn = Square()
"""


ACTIVATION_SOURCE = "import torch\n\nclass Square(torch.nn.Module):\n    def forward(self, x):\n        return x * x\n"


def update_config(directory, **fields):
    file = Path(directory, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def create_custom_model_directory(run):
    directory = tinygpt.export(run, to="transformers", out="own")
    (directory / "own.py").write_text(CUSTOM_MODEL_SOURCE)
    (directory / "activation.py").write_text(ACTIVATION_SOURCE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    update_config(directory, model_type="own", architectures=["OwnForCausalLM"], auto_map=auto_map)
    return directory


def load_with_custom_code(directory):
    model_class = get_class_from_dynamic_module(
        json.loads(Path(directory, "config.json").read_text())["auto_map"]["AutoModelForCausalLM"], directory
    )
    model_class.register_for_auto_class("AutoModelForCausalLM")
    model_class.config_class.register_for_auto_class()
    return model_class.from_pretrained(directory)
