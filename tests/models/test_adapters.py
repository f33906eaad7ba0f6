"""Loading and exporting PEFT adapters. PEFT's model provides the expected logits."""

import shutil
from pathlib import Path

import pytest
import torch
from families import save_stock_model
from model_support import (
    CONVERTIBLE_OVERRIDES,
    assert_same_logits,
    attach_random_adapter,
    create_lora_run,
    update_adapter_config,
)
from peft import AutoPeftModelForCausalLM, IA3Config
from safetensors.torch import load_file, save_file
from support import read_directory_files
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygpt
from tinygpt import TinyGPTError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("family", "is_tied", "settings"),
    [
        ("llama", False, {"use_dora": True}),
        ("gpt2", True, {}),
        ("gemma3_text", True, {"vocab_size": 402, "trainable_token_indices": [400, 401]}),
        ("phi", False, {"vocab_size": 402, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", True, {"vocab_size": 390}),
        ("llama", True, {"modules_to_save": ["lm_head"]}),
        ("llama", True, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("mistral", True, {"vocab_size": 402, "target_modules": ["lm_head"]}),
        ("mistral", False, {"config": IA3Config(task_type="CAUSAL_LM")}),
    ],
)
def test_adapter_is_merged_into_its_base(text_run, family, is_tied, settings):
    _, base, _ = save_stock_model(
        family, text_run, tie_word_embeddings=is_tied, **CONVERTIBLE_OVERRIDES.get(family, {})
    )
    peft_model = attach_random_adapter(base, **settings)
    peft_model.save_pretrained("adapter")
    model = tinygpt.load("adapter")
    assert_same_logits(model, peft_model)
    model.save_pretrained("merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), peft_model)


def test_adapter_is_accepted_wherever_a_model_is(chat_run, chat_file):
    peft_model = attach_random_adapter(tinygpt.load(chat_run))
    peft_model.save_pretrained("adapter")
    greedy = {"greedy": True, "max_new_tokens": 9}
    assert tinygpt.generate("adapter", "Say cat.", **greedy) == tinygpt.chat(peft_model, **greedy).reply("Say cat.")
    loss = tinygpt.eval(peft_model, chat_file)["loss"]
    assert loss > 1.1 * tinygpt.eval(chat_run, chat_file)["loss"]
    for model in ("adapter", tinygpt.load("adapter"), tinygpt.export("adapter", to="transformers", out="stock")):
        assert tinygpt.eval(model, chat_file)["loss"] == pytest.approx(loss, rel=1e-4)
    assert tinygpt.attention("adapter", "Say cat.").exists()
    assert tinygpt.eval(tinygpt.train(chat_file, from_="adapter", steps=4, batch_size=4), chat_file)["loss"] < loss


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"base_model_name_or_path": "./gone"}, "base model of the adapter.*no model directory ./gone"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "adapter"}, "an adapter too"),
        ({"peft_type": "PROMPT_TUNING"}, "cannot be merged"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "cannot be merged"),
        ({"task_type": "SEQ_CLS"}, "for SEQ_CLS"),
        ({"r": 3}, "does not fit its base"),
        ({"target_modules": ["q_proj"]}, "does not fit its base.*are unexpected"),
        ({"target_modules": ".*_proj|lm_head"}, "does not fit its base.*missing"),
    ],
)
def test_invalid_adapter_is_rejected(text_run, fields, message):
    attach_random_adapter(tinygpt.load(text_run)).save_pretrained("adapter")
    update_adapter_config("adapter", **fields)
    with pytest.raises(TinyGPTError, match=message):
        tinygpt.load("adapter")


def test_pickles_missing_embedding_rows_and_mixed_directories_are_rejected(text_run):
    _, base, _ = save_stock_model("olmo2", text_run, tie_word_embeddings=False)
    attach_random_adapter(base, vocab_size=401, trainable_token_indices=[400]).save_pretrained(
        "adapter", save_embedding_layers=False
    )
    with pytest.raises(TinyGPTError, match="lacks some of their weights"):
        tinygpt.load("adapter")
    file = Path("adapter/adapter_model.safetensors")
    torch.save(load_file(file), "adapter/adapter_model.bin")
    file.unlink()
    with pytest.raises(TinyGPTError, match="safetensors only"):
        tinygpt.load("adapter")
    with pytest.raises(TinyGPTError, match="a model and an adapter"):
        tinygpt.load(shutil.copytree("adapter", "olmo2", dirs_exist_ok=True))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"vocab_size": 402, "trainable_token_indices": [400, 401]}),
        ("gpt2", {"vocab_size": 402, "trainable_token_indices": {"embed_tokens": [400, 401]}}),
        ("gpt2", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "layers_to_transform": [1]}),
    ],
)
def test_peft_loads_an_exported_adapter_onto_the_stock_base(text_run, family, settings):
    run = create_lora_run(family, text_run, **settings)
    directory = tinygpt.export(run, to="adapter", out="out")
    peft_model = AutoPeftModelForCausalLM.from_pretrained(directory)
    assert type(peft_model.get_base_model()).__module__.startswith("transformers.")
    assert_same_logits(peft_model, tinygpt.load(run))
    assert AutoTokenizer.from_pretrained(directory).get_vocab() == AutoTokenizer.from_pretrained(run).get_vocab()
    assert tinygpt.chat(run / "adapter").encoder.special_tokens == tinygpt.chat(run).encoder.special_tokens


def test_adapter_export_verifies_logits_and_overwrites_only_an_export(text_run):
    with pytest.raises(TinyGPTError, match="has no adapter.*--lora"):
        tinygpt.export(text_run, to="adapter", out="out")
    run = create_lora_run("llama", text_run)
    with pytest.raises(TinyGPTError, match="not an earlier export"):
        tinygpt.export(run, to="adapter", out=run / "adapter", overwrite=True)
    tinygpt.export(run, to="adapter", out="out")
    files_before = read_directory_files(tinygpt.export(tinygpt.load(run), to="adapter", out="out", overwrite=True))
    base = "llama/model.safetensors"
    save_file({name: -weight for name, weight in load_file(base).items()}, base)
    with pytest.raises(TinyGPTError, match="does not reproduce the merged model's logits"):
        tinygpt.export(run, to="adapter", out="out", overwrite=True)
    assert read_directory_files("out") == files_before


def test_exported_adapter_has_no_absolute_path_and_rejects_a_changed_base(text_run, monkeypatch):
    run = create_lora_run("llama", text_run)
    update_adapter_config(run / "adapter", base_model_name_or_path=str(Path("llama").absolute()))
    tinygpt.export(run, to="adapter", out="exports/adapter")
    assert not any(str(Path.cwd()).encode() in data for data in read_directory_files("exports/adapter").values())
    monkeypatch.chdir("exports")
    assert_same_logits(tinygpt.load("adapter"), tinygpt.load("../run"))

    weights = load_file("../llama/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] = weights["model.layers.1.mlp.up_proj.weight"] * 1.001
    save_file(weights, "changed.safetensors")
    Path("changed.safetensors").replace("../llama/model.safetensors")
    with pytest.raises(TinyGPTError, match="weights of .*llama differ"):
        tinygpt.load("adapter")


def test_run_adapter_rejects_a_changed_base(text_run, text_file):
    shutil.copytree(text_run, "base")
    run = tinygpt.train(
        text_file, from_="base", lora=True, steps=1, batch_size=2, precision="fp32", device="cpu"
    ).folder
    assert_same_logits(tinygpt.load(run / "adapter"), tinygpt.load(run))
    save_file({name: -weight for name, weight in load_file(text_run / "model.safetensors").items()}, "changed")
    Path("changed").replace("base/model.safetensors")
    with pytest.raises(TinyGPTError, match="weights of .*base differ"):
        tinygpt.load(run / "adapter")
