"""Loading and its checks: unexpected weights, edited models, and models that the caller has loaded."""

import copy
import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given, settings
from hypothesis import strategies as st
from model_support import create_custom_model_directory, load_with_custom_code, update_config
from safetensors.torch import save_file
from support import (
    GPT2_CONFIG_FIELDS,
    TINY_OPTIONS,
    build_random_model,
    extract_released_run,
    load_run_weights,
    make_random_ids,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import modeling_tinygpt
import tinygpt
from tinygpt import TinyGPTError
from tinygpt.models.layouts import convert_to_stock, convert_to_tinygpt, is_unedited_tinygpt
from tinygpt.models.model_code import (
    LOSS_DIGEST,
    compute_file_digest,
    compute_function_digest,
    get_installed_model_file,
    is_model_file_edited,
)
from tinygpt.storage.migrations import RELEASED_DIGESTS

TEXT = "The value of an expression is bound to a name. " * 5


def add_weights(directory, new_weights):
    weights = {name: weight.clone() for name, weight in load_run_weights(directory).items()}
    save_file(weights | new_weights, Path(directory, "model.safetensors"))


@pytest.fixture
def short_text_file():
    Path("text.txt").write_text(TEXT)
    return "text.txt"


def list_loading_calls(directory, data_file):
    return [
        lambda: tinygpt.load(directory),
        lambda: tinygpt.generate(directory),
        lambda: tinygpt.eval(directory, data_file),
        lambda: tinygpt.attention(directory, "The"),
        lambda: tinygpt.export(directory, to="gguf", out="a.gguf"),
        lambda: tinygpt.train(data_file, from_=directory, steps=1),
    ]


@pytest.mark.parametrize("is_stock", [False, True])
def test_unexpected_weights_are_named_in_the_error(text_run, text_file, is_stock):
    directory = tinygpt.export(text_run, to="transformers", out="m") if is_stock else shutil.copytree(text_run, "m")
    add_weights(directory, {"model.layers.0.mlp.gain": torch.ones(3)})
    for call in list_loading_calls(directory, text_file):
        with pytest.raises(TinyGPTError, match=r"layers\.0\.mlp\.gain"):
            call()


@pytest.mark.parametrize(
    ("config_fields", "buffers"),
    [
        (GPT2_CONFIG_FIELDS, ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ({"use_qk_norm": False}, ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_legacy_buffers_are_ignored(config_fields, buffers):
    model = build_random_model(**config_fields)
    convert_to_stock(model).save_pretrained("old")
    add_weights("old", {name: torch.ones(4) for name in buffers})
    torch.testing.assert_close(tinygpt.load("old")(make_random_ids(1, 5)).logits, model(make_random_ids(1, 5)).logits)


def test_untied_lm_head_is_kept_although_the_config_ties_it():
    model = build_random_model(tie_word_embeddings=False)
    convert_to_stock(model).save_pretrained("stock")
    update_config("stock", tie_word_embeddings=True)
    torch.testing.assert_close(tinygpt.load("stock")(make_random_ids(1, 5)).logits, model(make_random_ids(1, 5)).logits)


@pytest.mark.parametrize("is_stock", [False, True])
def test_odd_head_dim_is_rejected(is_stock):
    (convert_to_stock(build_random_model()) if is_stock else build_random_model()).save_pretrained("odd")
    update_config("odd", head_dim=7)
    with pytest.raises(TinyGPTError, match="even"):
        tinygpt.load("odd")


def test_installed_model_file_has_a_released_digest():
    digest = compute_file_digest(get_installed_model_file())
    assert digest in RELEASED_DIGESTS, (
        f"modeling_tinygpt.py has changed. Add {digest!r} to RELEASED_DIGESTS in tinygpt/storage/migrations.py, "
        "replacing any unreleased digest, or later releases will reject this release's models."
    )
    assert compute_function_digest(modeling_tinygpt.next_token_loss) == LOSS_DIGEST


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_released_code_counts_as_unedited(version):
    directory = extract_released_run(version)
    assert compute_file_digest(directory / "modeling_tinygpt.py") in RELEASED_DIGESTS
    model = load_with_custom_code(directory)
    assert is_unedited_tinygpt(model)
    assert tinygpt.generate(model, "The", greedy=True) == tinygpt.generate(directory, "The", greedy=True)


@settings(max_examples=15)
@given(st.data())
def test_comments_and_docstrings_are_not_edits(data):
    lines = get_installed_model_file().read_text().replace('"""', '"""More. ', 1).splitlines()
    indices = [index for index, line in enumerate(lines) if line.startswith(("class", "    def"))]
    lines.insert(data.draw(st.sampled_from(indices)), "# " + data.draw(st.text("ab'\"#\\ سیب")))
    Path("copy.py").write_text("\n".join(lines).replace('."""\n', ', in other words."""\n') + "\nprint('more')\n")
    assert not is_model_file_edited(Path("copy.py"))


@pytest.mark.parametrize(
    ("line", "is_edit"),
    [
        ('ACT2FN = {"silu": nn.Tanh()}', True),
        ('ACT2FN["silu"] = nn.Tanh', True),
        ("IGNORE_INDEX += 1", True),
        ("apply_rope: Any = print", True),
        ("TinyGPTForCausalLM.forward = print", True),
        ("NOTE = 1", False),
    ],
)
def test_assignment_is_an_edit_if_the_model_uses_it(line, is_edit):
    Path("copy.py").write_text(f"{get_installed_model_file().read_text()}{line}\n")
    assert is_model_file_edited(Path("copy.py")) == is_edit


def test_edited_code_with_the_tinygpt_model_type_is_rejected(text_file):
    directory = extract_released_run("0.2.0")
    file = directory / "modeling_tinygpt.py"
    code = file.read_text()
    file.write_text(code.replace("x = x + self.mlp_dropout", "x = x - self.mlp_dropout"))
    misloaded_model = AutoModelForCausalLM.from_pretrained(directory)
    calls = [lambda: tinygpt.generate(misloaded_model), lambda: tinygpt.push(directory, "me/edited")]
    calls += [lambda: tinygpt.train(text_file, model=misloaded_model, steps=1)]
    for call in (*list_loading_calls(directory, text_file), *calls):
        with pytest.raises(TinyGPTError, match=r"different architecture: modeling_tinygpt\.py"):
            call()
    assert not is_unedited_tinygpt(load_with_custom_code(directory))

    file.write_text("raise SystemExit('This is never run, and defines no network.')")
    tinygpt.load(directory)
    update_config(directory, architectures=["MadeInANotebook"])
    with pytest.raises(TinyGPTError, match="MadeInANotebook"):
        tinygpt.load(directory)


def test_loaded_custom_model_runs_its_own_code(text_run, text_file, short_text_file):
    directory = create_custom_model_directory(text_run)
    for call in list_loading_calls(directory, text_file):
        with pytest.raises(TinyGPTError, match="trust_remote_code=True"):
            call()
    model = load_with_custom_code(directory)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=9, do_sample=False)
    assert tinygpt.generate(model, "The", greedy=True, max_new_tokens=9) == tokenizer.decode(ids[0]).replace(
        "\ufffd", ""
    )
    assert tinygpt.eval(model, short_text_file)["loss"] != pytest.approx(
        tinygpt.eval(text_run, short_text_file)["loss"]
    )
    assert tinygpt.attention(model, "The value").exists()


def double_output(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return 2 * function(*arguments)

    return wrapper


def get_first_mlp(model):
    return model.model.layers[0].mlp


EDITS = {
    "act_fn is a Tanh": lambda model, patch: setattr(get_first_mlp(model), "act_fn", torch.nn.Tanh()),
    "mlp.extra was added": lambda model, patch: setattr(get_first_mlp(model), "extra", torch.nn.Linear(2, 2)),
    "layers.1 was removed": lambda model, patch: model.model.layers.pop(1),
    "resized parameter gain": lambda model, patch: setattr(
        get_first_mlp(model), "gain", torch.nn.Parameter(torch.ones(1))
    ),
    "replaced method forward": lambda model, patch: setattr(
        get_first_mlp(model), "forward", double_output(get_first_mlp(model).forward)
    ),
    "a hook": lambda model, patch: get_first_mlp(model).register_forward_hook(
        lambda module, inputs, output: 2 * output
    ),
    "scaling=1.0": lambda model, patch: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "scaling=2": lambda model, patch: setattr(model.model.layers[1].self_attn, "scaling", 2),
    "inv_freq is not saved": lambda model, patch: model.model.rotary_emb.inv_freq.mul_(0.9),
    "MLP.forward comes from": lambda model, patch: patch.setattr(
        type(get_first_mlp(model)), "forward", double_output(type(get_first_mlp(model)).forward)
    ),
    "no longer tied": lambda model, patch: setattr(
        model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight.data)
    ),
    "Subclass": lambda model, patch: setattr(model, "__class__", type("Subclass", (type(model),), {})),
}


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_model_is_never_converted_or_trained(text_run, text_file, monkeypatch, edit, is_stock):
    model = convert_to_stock(tinygpt.load(text_run)) if is_stock else tinygpt.load(text_run)
    assert is_unedited_tinygpt(convert_to_tinygpt(model))
    EDITS[edit](model, monkeypatch)
    assert not is_unedited_tinygpt(model)
    for call in (tinygpt.optimize, lambda model: tinygpt.export(model, to="gguf", out="a.gguf", tokenizer=text_run)):
        with pytest.raises(TinyGPTError, match=edit):
            call(model)
    if not (is_stock and edit == "Subclass"):  # a subclass counts as custom code
        with pytest.raises(TinyGPTError, match=edit):
            tinygpt.train(text_file, model=model, steps=1)


def test_replaced_function_in_the_model_file_is_an_edit(monkeypatch):
    monkeypatch.setattr(modeling_tinygpt, "make_norm", lambda config, width: torch.nn.LayerNorm(width))
    assert not is_unedited_tinygpt(build_random_model())


def test_training_setup_is_not_an_edit():
    model = build_random_model(attention_dropout=0.1).train().bfloat16()
    model.activation_checkpointing_enable()
    model.enable_input_require_grads()
    model.resize_token_embeddings(60, mean_resizing=False)
    add_hook_to_module(model.model.norm, ModelHook())
    assert is_unedited_tinygpt(model)


@pytest.mark.parametrize("is_stock", [False, True])
def test_loaded_model_matches_its_directory(chat_run, chat_file, short_text_file, is_stock):
    stock = tinygpt.export(chat_run, to="transformers", out="stock")
    model = AutoModelForCausalLM.from_pretrained(stock if is_stock else chat_run, attn_implementation="eager")
    assert tinygpt.generate(model, "It", greedy=True) == tinygpt.generate(chat_run, "It", greedy=True)
    assert tinygpt.chat(model, greedy=True).reply("Say cat.") == tinygpt.chat(chat_run, greedy=True).reply("Say cat.")
    for data in (short_text_file, chat_file):
        assert tinygpt.eval(model, data) == pytest.approx(tinygpt.eval(chat_run, data), rel=1e-3)
    exported_weights = load_run_weights(tinygpt.export(model, to="transformers", out="again"))
    torch.testing.assert_close(exported_weights, load_run_weights(stock), rtol=0, atol=0)


@pytest.mark.parametrize("vocab_size", [400, 410])
def test_callers_model_and_tokenizer_are_not_modified(text_run, chat_file, vocab_size):
    model = build_random_model(vocab_size=vocab_size).bfloat16().train()
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.chat_template = None  # so that chat modifies the embedding

    def capture_state():
        modules = {name: (module.training, sorted(vars(module))) for name, module in model.named_modules()}
        tensors = {
            name: (weight.dtype, weight.requires_grad, weight.tolist()) for name, weight in model.named_parameters()
        }
        configs = model.config.to_dict(), model.generation_config.to_dict(), model.config._attn_implementation
        return copy.deepcopy((modules, tensors, configs, tokenizer.chat_template, len(tokenizer)))

    state_before = capture_state()
    tinygpt.generate(model, "The", tokenizer=tokenizer, max_new_tokens=3)
    tinygpt.chat(model, tokenizer=tokenizer, max_new_tokens=3).reply("Hello")
    tinygpt.eval(model, chat_file, tokenizer=tokenizer)
    tinygpt.attention(model, "The value", tokenizer=tokenizer)
    tinygpt.export(model, to="transformers", out="stock", dtype="float16", tokenizer=tokenizer)
    assert capture_state() == state_before


def test_tokenizer_is_required_if_the_saved_one_is_missing_or_stale(text_file, text_run, monkeypatch):
    for model in (build_random_model(), convert_to_tinygpt(convert_to_stock(build_random_model()))):
        with pytest.raises(TinyGPTError, match="not loaded from a directory or the Hub"):
            tinygpt.generate(model)
    with pytest.raises(TinyGPTError, match="not a dict"):
        tinygpt.generate({})

    run = Path(shutil.copytree(text_run, "run")).absolute()
    model = tinygpt.load("run")
    monkeypatch.chdir("run")
    assert tinygpt.generate(model, greedy=True) == tinygpt.generate(text_run, greedy=True)
    Path("other.txt").write_text(text_file.read_text().upper())
    tinygpt.train("other.txt", out=run, overwrite=True, **TINY_OPTIONS)
    with pytest.raises(TinyGPTError, match="no longer that of"):
        tinygpt.generate(model)


def test_edited_installed_file_logs_a_warning(monkeypatch, capsys):
    Path("edited.py").write_text(get_installed_model_file().read_text() + "\ndef more(): ...\n")
    monkeypatch.setattr("tinygpt.models.model_code.get_installed_model_file", lambda: Path("edited.py"))
    tinygpt.load(extract_released_run("0.2.0"))
    assert "edited.py has been edited" in capsys.readouterr().err


@pytest.mark.parametrize("edit", ["act_fn is a Tanh", "replaced method forward", "a hook", "MLP.forward comes from"])
def test_patched_model_generates_with_its_patched_forward(text_run, monkeypatch, edit):
    model = build_random_model(vocab_size=400)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    EDITS[edit](model, monkeypatch)
    ids = tokenizer("The").input_ids
    for _ in range(12):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    expected = tokenizer.decode(ids, skip_special_tokens=True).replace("\ufffd", "")
    assert tinygpt.generate(model, "The", greedy=True, max_new_tokens=12, tokenizer=tokenizer) == expected


def test_peft_model_runs_without_merging(text_run, short_text_file):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tinygpt.load(text_run), lora)
    with pytest.raises(TinyGPTError, match="merge_and_unload"):
        tinygpt.export(model, to="gguf", out="a.gguf")
    score = tinygpt.eval(model, short_text_file)
    generated_text = tinygpt.generate(model, "The", greedy=True, max_new_tokens=9)
    merged = tinygpt.export(model.merge_and_unload(), to="transformers", out="merged")
    assert score == pytest.approx(tinygpt.eval(merged, short_text_file), rel=1e-4) and score != tinygpt.eval(
        text_run, short_text_file
    )
    assert generated_text == tinygpt.generate(merged, "The", greedy=True, max_new_tokens=9)


def test_loaded_model_can_be_a_draft(text_run):
    model = tinygpt.load(text_run)
    assert tinygpt.generate(model, greedy=True, draft=model) == tinygpt.generate(text_run, greedy=True)


def test_eval_accepts_rows_in_memory(chat_run, chat_file):
    rows = [json.loads(line) for line in chat_file.read_text().splitlines()]
    assert tinygpt.eval(chat_run, rows) == pytest.approx(tinygpt.eval(chat_run, chat_file))
