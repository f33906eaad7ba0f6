"""Check that a refactoring changes no result: tiny runs of every kind must give the same plans and the same weights.

    python benchmarks/reference_runs.py DATA_DIRECTORY REFERENCE.json

The first call records the reference, and later calls compare with it. Use one machine and one thread count.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tinygpt

SHAPE = {"layers": 2, "width": 64, "vocab_size": 400}
BASE_SHAPE = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
BASE_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "eos_token_id": 0}
RUNS = {
    "text": ("text.txt", SHAPE | {"context": 128, "batch_size": 32, "dropout": 0.1}),
    "fused": ("large.txt", SHAPE | {"vocab_size": 3000, "context": 128, "precision": "int16", "dropout": 0.1}),
    "adamw": ("text.txt", SHAPE | {"optimizer": "adamw", "batch_size": None}),
    "chat": ("dolly.jsonl", SHAPE | {"context": 256}),
    "task": ("snips.jsonl", {"batch_size": None, "vocab_size": 500, "width": 32}),
    "words": ("g2p_french.jsonl", {}),
    "continued": ("snips.jsonl", {"from_": "text"}),
    "full": ("text.txt", {"from_": "./mistral", "lora": False, "context": 64}),
    "lora": ("dolly.jsonl", {"from_": "./mistral", "lora": True, "context": 256}),
    "lora_task": ("snips.jsonl", {"from_": "text", "lora": True, "precision": "int16"}),
    "draft": ("text.txt", {"draft_for": "text", "context": 32}),
}


def copy_samples(data_directory):
    text = (data_directory / "shakespeare/input.txt").read_text()
    Path("text.txt").write_text(text[:12_000])
    Path("large.txt").write_text(text[:100_000])
    for name in ("dolly", "snips", "g2p_french"):
        lines = (data_directory / name / "train.jsonl").read_bytes().splitlines(keepends=True)
        Path(f"{name}.jsonl").write_bytes(b"".join([line for line in lines if len(line) < 600][:150]))


def save_base_model():
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("mistral", **BASE_SHAPE)).save_pretrained("mistral")
    AutoTokenizer.from_pretrained("text").save_pretrained("mistral")


def record_run(name, data, options):
    run = tinygpt.train(
        data, out=name, **{"steps": 12, "batch_size": 4, "precision": "fp32", "device": "cpu"} | options
    )
    plan = json.loads((run.folder / "checkpoints/run.json").read_text())["plan"]
    return {"plan": plan, "weights": hashlib.sha256((run.folder / "model.safetensors").read_bytes()).hexdigest()}


def main(data_directory, reference_file):
    records = {}
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        copy_samples(data_directory)
        for name, (data, options) in RUNS.items():
            records[name] = record_run(name, data, options)
            if name == "text":
                save_base_model()
    if not reference_file.exists():
        reference_file.write_text(json.dumps(records, indent=1))
        return
    from tinygpt.storage.migrations import migrate_plan

    for name, expected in json.loads(reference_file.read_text()).items():
        plan = records[name]["plan"]
        expected_plan = (
            expected["plan"] if "recipe" in expected["plan"] else migrate_plan(expected["plan"], RUNS[name][1])
        )
        changes = {key: (value, plan[key]) for key, value in expected_plan.items() if value not in (None, plan[key])}
        has_same_weights = records[name]["weights"] == expected["weights"]
        print(f"{name}: {'same' if has_same_weights else 'DIFFERENT'} weights, {changes or 'same'} plan")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
