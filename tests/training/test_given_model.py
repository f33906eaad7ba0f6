"""Data in memory, and models that the caller built."""

import importlib
import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from datasets import Dataset
from support import (
    BLOCK_TINYGPT_IMPORTS,
    ROOT,
    TINY_OPTIONS,
    load_run_weights,
    make_random_ids,
    patch_step_hook,
    read_run_metrics,
    run_python,
)
from torch.testing import assert_close
from training_support import train_until_interrupted
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tinygpt
from modeling_tinygpt import TinyGPTConfig, TinyGPTForCausalLM

SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TRAIN_OPTIONS = {"steps": 12, "context": 32, "batch_size": 8, "precision": "fp32", "device": "cpu"}


def test_rows_in_memory_train_like_their_file():
    frame = pd.DataFrame({"question": [f"What follows {number}?" for number in range(60)], "answer": range(1, 61)})
    frame.to_csv("rows.csv", index=False)
    options = TINY_OPTIONS | {"steps": 3, "context": 64}
    expected = load_run_weights(tinygpt.train("rows.csv", **options))
    for index, data in enumerate((frame, Dataset.from_pandas(frame), frame.to_dict("records"))):
        assert_close(load_run_weights(tinygpt.train(data, out=str(index), **options)), expected, atol=0, rtol=0)
    with pytest.raises(tinygpt.TinyGPTError, match="data has changed"):
        tinygpt.train(frame[1:], out="0", **options)
    with pytest.raises(tinygpt.TinyGPTError, match="list of rows"):
        tinygpt.train(iter(frame.to_dict("records")))


@pytest.mark.parametrize("family", ["tinygpt", "qwen2"])
def test_given_model_is_trained_in_place_and_resumes(text_file, text_run, family):
    def build_seeded_model():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_key_value_heads=1, **SHAPE))

    tokenizer = AutoTokenizer.from_pretrained(text_run)
    model = build_seeded_model()
    ids = make_random_ids(1, 9)
    initial_loss = tinygpt.eval(model, text_file, tokenizer=tokenizer, context=32)["loss"]
    uninterrupted_run = tinygpt.train(text_file, model=model, tokenizer=tokenizer, **TRAIN_OPTIONS)
    assert tinygpt.eval(model, text_file, context=32)["loss"] < initial_loss - 0.5
    assert_close(AutoModelForCausalLM.from_pretrained(uninterrupted_run)(ids).logits, model(ids).logits)
    train_until_interrupted(text_file, 5, model=build_seeded_model(), tokenizer=tokenizer, **TRAIN_OPTIONS)
    assert_close(
        load_run_weights(
            tinygpt.train(text_file, out="run", model=build_seeded_model(), tokenizer=tokenizer, **TRAIN_OPTIONS)
        ),
        load_run_weights(uninterrupted_run),
    )


@pytest.fixture
def copied_module(monkeypatch):
    """Import a renamed copy of the two model files, as in docs/python.md, with an edited block."""
    for name in ("configuration", "modeling"):
        text = (ROOT / f"{name}_tinygpt.py").read_text().replace("tinygpt", "mygpt")
        Path(f"{name}_mygpt.py").write_text(re.sub(r"x = x \+ (self\.mlp_dropout)", r"x = x - 2 * \1", text))
    assert "x - 2 *" in Path("modeling_mygpt.py").read_text()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("modeling_mygpt")
    del sys.modules["modeling_mygpt"], sys.modules["configuration_mygpt"]


@pytest.mark.slow
def test_edited_copy_is_saved_with_its_code_and_never_converted(text_file, copied_module):
    model = copied_module.TinyGPTForCausalLM(copied_module.TinyGPTConfig(**SHAPE))
    run = tinygpt.train(text_file, model=model, **TRAIN_OPTIONS)
    expected = model(torch.tensor([[5, 6, 7]])).logits.sum().item()
    program = f"""
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(run)!r}, trust_remote_code=True)
print(model(torch.tensor([[5, 6, 7]])).logits.sum().item())
"""
    assert float(run_python("-P", "-c", BLOCK_TINYGPT_IMPORTS + program)[0]) == pytest.approx(expected, rel=1e-4)
    assert tinygpt.generate(model, "The", max_new_tokens=5).startswith("The")
    for call in (
        lambda: tinygpt.load(run),
        lambda: tinygpt.optimize(model),
        lambda: tinygpt.export(model, to="gguf", out="a"),
    ):
        with pytest.raises(tinygpt.TinyGPTError):
            call()


def test_model_that_would_reload_differently_is_rejected(text_file):
    patched = TinyGPTForCausalLM(TinyGPTConfig(**SHAPE))
    patched.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE))
    stock.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    for model, message in ((patched, "is a Tanh"), (stock, "is a Tanh"), ("runs/book", "pass from_")):
        with pytest.raises(tinygpt.TinyGPTError, match=message):
            tinygpt.train(text_file, model=model, **TRAIN_OPTIONS)
    assert not Path("runs").exists()


def build_model(module=sys.modules["modeling_tinygpt"], **fields):
    return module.TinyGPTForCausalLM(module.TinyGPTConfig(**SHAPE | fields))


def edit_model_file(old, new):
    file = Path("modeling_mygpt.py")
    code = file.read_text()
    assert old in code
    file.write_text(code.replace(old, new))


def read_plan(run):
    return json.loads(Path(run, "checkpoints/run.json").read_text())["plan"]


@pytest.mark.parametrize(("old", "new"), [("x - 2 *", "x - 3 *"), ("= -100 ", "= -101 "), ("// 2, dims", "// 4, dims")])
def test_file_edited_since_its_import_is_rejected(text_file, copied_module, old, new):
    model = build_model(copied_module)
    edit_model_file(old, new)
    with pytest.raises(tinygpt.TinyGPTError, match="changed since it was imported"):
        tinygpt.train(text_file, model=model, **TRAIN_OPTIONS)
    assert tinygpt.train(text_file, model=build_model(importlib.reload(copied_module)), dry_run=True, **TRAIN_OPTIONS)


def test_copy_edited_in_memory_is_rejected(text_file, copied_module):
    model = build_model(copied_module)
    model.model.layers[0].self_attn.scaling = 4.0
    with pytest.raises(tinygpt.TinyGPTError, match="scaling=4"):
        tinygpt.train(text_file, model=model, **TRAIN_OPTIONS)


def test_each_checkpoint_keeps_the_code_that_it_was_trained_with(text_file, copied_module, monkeypatch):
    assert "mygpt" not in CONFIG_MAPPING
    with monkeypatch.context() as patch:
        patch_step_hook(patch, lambda step: step == 1 and edit_model_file("x - 2 *", "x - 3 *"))
        first = build_model(copied_module)
        tinygpt.train(text_file, model=first, out="first", **TRAIN_OPTIONS)
    second = build_model(importlib.reload(copied_module))
    tinygpt.train(text_file, model=second, out="second", **TRAIN_OPTIONS)
    for directory, model in (("second", second), ("first", first)):
        loaded = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
        assert_close(loaded(make_random_ids(1, 9)).logits, model(make_random_ids(1, 9)).logits)
    assert tinygpt.train(text_file, model=loaded, dry_run=True, **TRAIN_OPTIONS)


def test_documented_script_can_be_rerun_after_an_edit(text_file, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("book.txt").write_text(text_file.read_text())
    script = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[-2:])
    assert "steps=300" in script
    script = script.replace("steps=300", "steps=1, batch_size=1, context=32")
    namespace = {"tinygpt": tinygpt}
    exec(script, namespace)
    edit_model_file("ACT2FN[config.hidden_act]", "nn.Mish()")
    exec(script, namespace)
    del sys.modules["modeling_mygpt"], sys.modules["configuration_mygpt"]
    assert isinstance(namespace["model"].model.layers[0].mlp.act_fn, torch.nn.Mish)
    assert "nn.Mish()" in Path("runs/mygpt/modeling_mygpt.py").read_text()


@pytest.mark.slow
def test_training_uses_an_edited_loss(task_file, copied_module):
    options = TRAIN_OPTIONS | {"steps": 2, "context": 64}
    default_plan = read_plan(tinygpt.train(task_file, model=build_model(copied_module), out="usual", **options))
    edit_model_file("return total /", "return 0 * total /")
    run = tinygpt.train(task_file, model=build_model(importlib.reload(copied_module)), out="own", **options)
    assert {record["train_loss"] for record in read_run_metrics(run) if "train_loss" in record} == {0}
    assert default_plan["label_smoothing"] > read_plan(run)["label_smoothing"] == 0

    edit_model_file("if shift_labels is None:", "if True:")
    with pytest.raises(tinygpt.TinyGPTError, match="shift_labels"):
        tinygpt.train(task_file, model=build_model(importlib.reload(copied_module)), out="shifted", **options)


def test_trained_model_changes_only_by_training(text_file, text_run):
    first, other, initial = (tinygpt.load(text_run) for _ in range(3))
    other.model.norm.weight.data += 1
    train_until_interrupted(text_file, 5, model=first, **TRAIN_OPTIONS)
    run = tinygpt.train(text_file, model=first, out="run", **TRAIN_OPTIONS)
    assert first.model.norm.weight.equal(load_run_weights(run)["model.norm.weight"])
    assert tinygpt.train(text_file, model=first, out="run", **TRAIN_OPTIONS).loss == run.loss
    assert tinygpt.train(text_file, model=initial, out="run", **TRAIN_OPTIONS).loss == run.loss
    assert initial.model.norm.weight.equal(load_run_weights(text_run)["model.norm.weight"])

    first.model.norm.weight.data += 1  # as if trained further
    for model in (other, first):
        weight_before = model.model.norm.weight.clone()
        with pytest.raises(tinygpt.TinyGPTError, match=r"run: the model differs in its weights\. Choose"):
            tinygpt.train(text_file, model=model, out="run", **TRAIN_OPTIONS)
        assert model.model.norm.weight.equal(weight_before)


def test_model_resized_for_chat_finds_its_new_tokenizer_and_its_run(chat_file, text_run):
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    Path("tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str().replace("<|im_", "<|no_"))
    model = tinygpt.load(text_run)
    options = TRAIN_OPTIONS | {"steps": 2, "tokenizer": "tokenizer.json"}
    run = tinygpt.train(chat_file, model=model, **options)
    assert model.config.vocab_size > 400
    assert tinygpt.generate(model, "Hi", greedy=True) == tinygpt.generate(run, "Hi", greedy=True)
    assert tinygpt.train(chat_file, model=model, **options).loss == run.loss


def test_explicit_dropout_is_kept_and_saved_dropout_is_not(text_file):
    run = tinygpt.train(text_file, model=build_model(hidden_dropout=0.3), out="run", **TRAIN_OPTIONS)
    assert read_plan(run)["dropout"] == 0.3
    assert "dropout 0," in tinygpt.train(text_file, model=tinygpt.load(run), dry_run=True, **TRAIN_OPTIONS)
    model = AutoModelForCausalLM.from_pretrained(run, hidden_dropout=0.2)
    assert "dropout 0.2," in tinygpt.train(text_file, model=model, dry_run=True, **TRAIN_OPTIONS)


def test_tokenizer_without_eos_gets_an_eos_token(text_file, text_run):
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.eos_token = None
    run = tinygpt.train(text_file, model=build_model(), tokenizer=tokenizer, **TRAIN_OPTIONS | {"steps": 1})
    assert AutoTokenizer.from_pretrained(run).eos_token and tokenizer.eos_token is None
