"""LoRA: the layers, merging, resuming and the planner's choices."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES, SHAPE, build_stock_model, save_stock_model
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file
from support import build_random_model, load_run_weights, make_random_ids, read_run_metrics
from torch.testing import assert_close
from training_support import train_until_interrupted
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tinygpt
from tinygpt import TinyGPTError
from tinygpt.data.batches import Batch
from tinygpt.devices import autocast_to_weight_dtype
from tinygpt.models.loaded import fill_shape_fields
from tinygpt.options import TrainOptions
from tinygpt.training import prepare_model
from tinygpt.training.lora import planner as lora_planner
from tinygpt.training.lora.layers import FrozenLinear, add_adapters
from tinygpt.training.lora.merging import BaseModel
from tinygpt.training.loss import compute_causal_lm_loss
from tinygpt.training.planning.shape import Budget
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.runtime import memory
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.hardware import Hardware

SHORT_RUN_OPTIONS = {"steps": 6, "batch_size": 4, "precision": "fp32", "device": "cpu", "learning_rate": 0.02}


@pytest.fixture(autouse=True)
def disable_loss_plot(monkeypatch):
    monkeypatch.setattr("tinygpt.training.runtime.callbacks.plot_loss", lambda *_: None)  # saves time


def build_adapted_model(base, special_ids=(3, 7), precision="fp32", base_precision="fp32"):
    """Return `base` with perturbed adapters and special-token rows, as after training."""
    fill_shape_fields(base.config)
    plan = SimpleNamespace(precision=precision, base_precision=base_precision, lora_rank=4, seed=0)
    model = add_adapters(base, plan, list(special_ids))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def compute_training_loss(model, input_ids, targets, precision="fp32"):
    plan = SimpleNamespace(precision=precision, lora_rank=4)
    loss_site = prepare_model.choose_loss_site(model, plan)
    model.loss_function = compute_causal_lm_loss
    prepared = PreparedModel(
        **dict.fromkeys(("best_module", "optimizer", "dropout_masks", "teacher")),
        module=model,
        wrapped_module=model,
        plan=plan,
        distributed=Distributed(None, model.device),
        memory=SimpleNamespace(set_gradient_checkpointing=lambda batch: None),
        loss_site=loss_site,
    )
    return prepared.compute_loss(Batch(input_ids, targets, input_ids.numel()), targets.numel())


def remove_chat_template(directory):
    Path(directory, "chat_template.jinja").unlink()
    return directory


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.sampled_from(["fp32", "bf16", "int8"]))
def test_layer_output_and_gradients_match_the_lora_formula(in_features, out_features, rank, precision):
    torch.manual_seed(in_features)
    weight, bias, x = (
        torch.randn(out_features, in_features),
        torch.randn(out_features),
        torch.randn(2, 3, in_features, requires_grad=True),
    )
    layer = FrozenLinear(weight, bias, precision, torch.float32)
    layer.add_adapter(rank, 1.0, torch.Generator())
    layer.lora_B.data.normal_()
    assert (layer.dequantize_weight() - weight).abs().max() <= weight.abs().max() / 250 * (precision != "fp32")
    actual, expected = layer(x), F.linear(x, layer.dequantize_weight() + layer.lora_B @ layer.lora_A, bias)
    results = [(y, torch.autograd.grad(y.sin().sum(), (x, layer.lora_A, layer.lora_B))) for y in (actual, expected)]
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral"])
def test_each_family_keeps_its_loss_and_merges_to_the_same_logits(family, monkeypatch):
    monkeypatch.setattr("tinygpt.training.loss.CPU_CHUNK_TOKEN_COUNT", 5)
    build_stock_model(family, **{"num_key_value_heads": 2} if family == "mixtral" else {}).save_pretrained("base")
    base, ids = AutoModelForCausalLM.from_pretrained("base"), make_random_ids(2, 9, vocab_size=12)
    model = build_adapted_model(base)
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    logits = model(input_ids=ids, use_cache=False).logits
    expected = F.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten())

    Path("run").mkdir()
    BaseModel(base).save(model, Path("run"))
    assert load_run_weights("run").keys() == load_run_weights("base").keys()
    for reloaded in (AutoModelForCausalLM.from_pretrained("run"), PeftModel.from_pretrained(base, "run/adapter")):
        assert_close(reloaded(input_ids=ids, use_cache=False).logits, logits, atol=2e-3, rtol=1e-3)

    loss = compute_training_loss(model, ids, ids.flip(1))
    assert_close(
        *((value, torch.autograd.grad(value, trainable_parameters)) for value in (loss, expected)), atol=1e-4, rtol=1e-3
    )


def test_adapter_is_merged_into_the_unquantized_base():
    base = build_random_model()
    model = build_adapted_model(base, special_ids=(), precision="bf16", base_precision="int8")
    BaseModel(base).save(model, Path.cwd())
    name, merged = "model.layers.1.mlp.up_proj", load_run_weights(".")
    layer = model.get_submodule(name)
    assert layer.weight.dtype == torch.int8
    assert_close(merged[f"{name}.weight"], base.get_submodule(name).weight + layer.lora_B @ layer.lora_A)
    assert merged["model.embed_tokens.weight"].equal(base.model.embed_tokens.weight)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_run_trains_new_special_tokens_and_peft_reproduces_its_logits(chat_file, text_run, precision, capsys):
    config = AutoConfig.for_model("llama", **SHAPE)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained("gpt2")
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.chat_template = None
    tokenizer.save_pretrained("gpt2")
    result = tinygpt.train(chat_file, from_="./gpt2", lora_rank=2, **SHORT_RUN_OPTIONS | {"precision": precision})
    assert "LoRA of rank 2 and 2 special tokens, on a base in bf16, as requested" in capsys.readouterr().err
    assert str(Path.cwd()) not in "".join(Path(result, name).read_text() for name in ("README.md", "config.json"))

    base, merged = AutoModelForCausalLM.from_pretrained("gpt2", dtype=torch.float32), tinygpt.load(result)
    ids = torch.tensor([tokenizer.encode("<|im_start|>user<|im_end|>")])
    base_logits = base(ids).logits
    assert_close(PeftModel.from_pretrained(base, result.folder / "adapter")(ids).logits, merged(ids).logits)
    assert not base_logits.allclose(merged(ids).logits, atol=0.01)
    embeddings = merged.get_input_embeddings().weight
    assert not embeddings[ids[0, -1]].equal(embeddings[tokenizer.eos_token_id])


@pytest.mark.parametrize(("family", "lora"), [("gemma2", True), ("gpt_neox", False), ("mamba", False)])
def test_any_family_resumes_exactly(chat_file, text_run, family, lora, caplog):
    directory = remove_chat_template(save_stock_model(family, text_run, attention_dropout=0.1)[0])
    options = SHORT_RUN_OPTIONS | {"from_": directory, "lora": lora, "learning_rate": 0.003}
    uninterrupted = tinygpt.train(chat_file, out="uninterrupted", **options)
    assert uninterrupted.loss < read_run_metrics(uninterrupted)[0]["val_loss"]
    train_until_interrupted(chat_file, 3, **options)
    names = load_file(max(Path("run/checkpoints").glob("step-*")))
    assert all("lora_" in name or "markers" in name for name in names) == lora
    assert_close(
        load_run_weights(tinygpt.train(chat_file, out="run", **options)),
        load_run_weights(uninterrupted),
        atol=0,
        rtol=0,
    )
    assert not list(Path("run").rglob("checkpoints/*.safetensors")) and "max_length" not in caplog.text


def test_task_model_ignores_history_until_it_is_trained_on_text(task_file, text_file, text_run):
    def uses_history(model):
        chat = tinygpt.chat(model, max_new_tokens=2)
        chat.turns += [{"role": "user", "content": "b"}]
        single_turn_prompt = chat.build_prompt()
        chat.turns[:0] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
        return chat.build_prompt() != single_turn_prompt

    task = tinygpt.train(task_file, from_=text_run, out="task", **SHORT_RUN_OPTIONS)
    assert not uses_history(task) and uses_history(
        tinygpt.train(text_file, from_=task, out="text", **SHORT_RUN_OPTIONS)
    )


def test_a_run_does_not_resume_on_another_base(text_file, text_run):
    shutil.copytree(text_run, "base")
    train_until_interrupted(text_file, 2, from_="./base", lora=True, **SHORT_RUN_OPTIONS)
    changed = tinygpt.load("base")
    changed.model.norm.weight.data += 1
    changed.save_pretrained("base")
    with pytest.raises(TinyGPTError, match="whose weights have changed"):
        tinygpt.train(text_file, out="run", from_="./base", lora=True, **SHORT_RUN_OPTIONS)
    tinygpt.train(text_file, out="run", from_="./base", overwrite=True, **SHORT_RUN_OPTIONS | {"steps": 1})
    assert not Path("run/adapter").exists()


def test_adapter_is_merged_into_the_callers_model(chat_file, text_run):
    model = tinygpt.load(text_run)
    result = tinygpt.train(chat_file, model=model, lora=True, **SHORT_RUN_OPTIONS)
    name = "model.layers.0.mlp.up_proj.weight"
    assert model.get_parameter(name).equal(load_run_weights(result)[name])
    assert torch.linalg.matrix_rank(load_run_weights(result)[name] - load_run_weights(text_run)[name], atol=1e-5) == 16


def test_loss_that_differs_from_the_reference_loss_is_rejected(chat_file, text_run, monkeypatch):
    monkeypatch.setattr(prepare_model, "has_unscaled_logits", lambda _: True)  # skips Gemma's logit soft-capping
    directory, model, _ = save_stock_model("gemma2", text_run)
    model.model.norm.weight.data += 10
    model.save_pretrained(directory)
    with pytest.raises(TinyGPTError, match="cannot train this gemma2 correctly: its loss would be"):
        tinygpt.train(chat_file, from_=directory, lora=True, **SHORT_RUN_OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": True}, "need --from"),
        ({"from_": "x", "lora": False, "lora_rank": 4}, "cannot be given together"),
        ({"model": build_random_model(), "lora": True}, "newly initialised"),
    ],
)
def test_lora_requires_a_pretrained_model(text_file, options, message):
    with pytest.raises(TinyGPTError, match=message):
        tinygpt.train(text_file, **options)


def build_meta_model(width, layers):
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "vocab_size": 32_000}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("mistral", **shape))


@pytest.mark.parametrize(
    ("width", "character_count", "gigabytes", "expected_reason"),
    [(512, 1e6, 16, "faster"), (512, 1e9, 16, None), (512, 1e9, 2, "would not fit"), (128, 1e4, 16, None)],
)
def test_planner_selects_lora_for_small_data_or_insufficient_memory(
    monkeypatch, width, character_count, gigabytes, expected_reason
):
    monkeypatch.setattr(memory, "get_device_memory", lambda _: gigabytes * 1e9)
    budget = Budget("cpu", "fp32", steps=10**5)
    stats = SimpleNamespace(distinct_character_count=character_count)
    hardware = Hardware(torch.device("cpu"), "fp32", 1)
    reason = lora_planner.choose_lora(TrainOptions(), budget, build_meta_model(width, 12), stats, hardware)
    assert expected_reason in reason if expected_reason else reason is None


def test_base_precision_is_the_highest_that_fits_the_memory(monkeypatch):
    def choose_precision(gigabytes):
        monkeypatch.setattr(memory, "get_device_memory", lambda _: gigabytes * 1e9)
        return lora_planner._choose_base_precision(model, 16, 512, Hardware(torch.device("cpu"), "fp32", 1))

    model = build_meta_model(4096, 32)  # 6.4 billion parameters
    assert [choose_precision(gigabytes) for gigabytes in (64, 32, 16)] == ["fp32", "bf16", "int8"]
    with pytest.raises(
        TinyGPTError, match=r"needs 9\.\d GB of memory per device for rows of 512 tokens, and there is 8"
    ):
        choose_precision(8)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", [*FAMILIES, "mixtral"])
def test_the_loss_is_installed_and_correct_in_half_precision(family, precision):
    base = build_stock_model(family, **{"num_key_value_heads": 2} if family == "mixtral" else {})
    model = build_adapted_model(base, precision=precision, base_precision=precision)
    ids = make_random_ids(2, 9, vocab_size=12)
    with torch.no_grad(), autocast_to_weight_dtype(model):
        logits = model(input_ids=ids, use_cache=False).logits
        loss = compute_training_loss(model, ids, ids, precision)
    assert_close(loss, F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()), atol=0, rtol=0.01)
