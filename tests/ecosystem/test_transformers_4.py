"""Stock exports in transformers 4. OLD_PYTHON is an interpreter with torch, and TRANSFORMERS_4 is the directory
that contains transformers 4.
"""

import copy
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from families import build_stock_model
from support import GPT2_CONFIG_FIELDS, PERSIAN_TEXT, build_random_model, extract_released_run
from transformers import AutoTokenizer

import tinygpt
from tinygpt.storage.atomic import read_json

OLD_PYTHON = os.environ.get("OLD_PYTHON")
TRANSFORMERS_4 = os.environ.get("TRANSFORMERS_4")
pytestmark = [
    pytest.mark.ecosystem,
    pytest.mark.skipif(not (OLD_PYTHON and TRANSFORMERS_4), reason="needs OLD_PYTHON and TRANSFORMERS_4"),
]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = f"It's 12345 😀<|im_end|>\n\n{PERSIAN_TEXT}"
SCALED_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE = SCALED_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TINYGPT_CONFIG_FIELDS = {
    "qwen3": {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}, "num_key_value_heads": 2},
    "yarn": {"rope_parameters": SCALED_ROPE | {"rope_type": "yarn"}},
    "llama3": {"use_qk_norm": False, "rope_parameters": LLAMA3_ROPE},
    "gpt2": GPT2_CONFIG_FIELDS,
}
ROPE = {"rope_type": "default", "rope_theta": 77.0}
LONG_ROPE = ROPE | {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [4.0] * 4}
LINEAR_ROPE = ROPE | {"rope_type": "linear", "factor": 4.0}
FAMILY_ROPE_PARAMETERS = [
    *((family, ROPE) for family in ("mistral", "phi3", "olmo2", "granite", "gemma2", "cohere")),
    *((family, ROPE | {"partial_rotary_factor": 0.75}) for family in ("phi", "gpt_neox")),
    ("phi3", LONG_ROPE),
    ("gemma3_text", {"full_attention": LINEAR_ROPE, "sliding_attention": ROPE | {"rope_theta": 33.0}}),
]
DESCRIBE_MODEL_SOURCE = """
from transformers import AutoModelForCausalLM, AutoTokenizer

def describe_model(directory, text):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, torch_dtype="auto", attn_implementation="eager")
    inputs = tokenizer(text, return_tensors="pt")
    chat = [{"role": "user", "content": text}]
    return {
        "dtype": str(model.dtype),
        "inputs": {name: tensor.tolist() for name, tensor in inputs.items()},
        "special": sorted(tokenizer.all_special_tokens),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(chat, tokenize=False),
        "logits": model.float()(**inputs).logits[0, :, :400].tolist(),
    }
"""


def test_stock_exports_give_the_same_ids_and_logits():
    text_directory = extract_released_run("0.3.0")
    sources = {
        name: (build_random_model(vocab_size=400, max_position_embeddings=128, **fields), text_directory)
        for name, fields in TINYGPT_CONFIG_FIELDS.items()
    }
    for index, (family, rope) in enumerate(FAMILY_ROPE_PARAMETERS):
        model = build_stock_model(family, rope_parameters=copy.deepcopy(rope))
        model.set_attn_implementation("eager")  # SDPA ignores Gemma 2's attn_logit_softcapping
        sources[f"{family}-{index}"] = model, text_directory
    task_directory = text_directory.with_name("task_finished")
    sources["task"] = tinygpt.load(task_directory), task_directory
    smollm_vocab_size = len(AutoTokenizer.from_pretrained(SMOLLM))
    smollm_model = build_random_model(vocab_size=smollm_vocab_size, use_qk_norm=False, max_position_embeddings=128)
    sources["smollm"] = smollm_model, SMOLLM
    for name, (model, tokenizer) in sources.items():
        tinygpt.export(model, to="transformers", out=name, tokenizer=tokenizer)
    tinygpt.export(text_directory, to="transformers", out="half", dtype="float16")
    program = f"""{DESCRIBE_MODEL_SOURCE}
import json, transformers
print(json.dumps([transformers.__version__, {{name: describe_model(name, {TEXT!a}) for name in {[*sources, "half"]}}}]))
"""
    process = subprocess.run(
        [OLD_PYTHON, "-c", program], env=os.environ | {"PYTHONPATH": TRANSFORMERS_4}, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    version, descriptions = json.loads(process.stdout)
    assert version.startswith("4.") and descriptions["half"]["dtype"] == "torch.float16"

    for name, (model, source) in sources.items():
        tokenizer = AutoTokenizer.from_pretrained(source)
        actual = descriptions[name]
        assert actual["inputs"] == dict(tokenizer([TEXT])), name
        assert actual["special"] == sorted(tokenizer.all_special_tokens), name
        chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
        assert actual["chat"] == (None if source == text_directory else chat), name
        expected_logits = model(torch.tensor(actual["inputs"]["input_ids"])).logits[0, :, :400]
        torch.testing.assert_close(
            torch.tensor(actual["logits"]), expected_logits, atol=2e-3, rtol=1e-3, msg=f"{name}: {{}}".format
        )
    assert read_json(Path("gpt2/config.json"))["n_ctx"] == 128  # for MLX-LM
