"""Any causal LM of transformers runs as its own class, with the stock model's loss and output."""

import copy
import json
from pathlib import Path

import jsonschema
import pytest
import torch
from families import FAMILIES, build_stock_model, save_stock_model
from model_support import update_config
from support import make_random_ids
from transformers import AutoModelForCausalLM

import tinygpt
from tinygpt import TinyGPTError
from tinygpt.models.loading import load_model

QUESTION = [{"role": "user", "content": "Say cat."}]
GREEDY = {"greedy": True, "max_new_tokens": 8}


def generate_stock_text(model, tokenizer, ids, eos_ids=(0,)):
    output_ids = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False, eos_token_id=list(eos_ids))
    return tokenizer.decode(output_ids[0, len(ids) :], skip_special_tokens=True).replace("\ufffd", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_the_stock_loss_and_output(text_run, family):
    directory, stock, tokenizer = save_stock_model(family, text_run)
    assert type(tinygpt.load(directory)) is type(stock)

    prompts = ["The value of an expression is", "A name"]
    expected = [generate_stock_text(stock, tokenizer, tokenizer(prompt).input_ids) for prompt in prompts]
    assert tinygpt.generate(directory, prompts[0], **GREEDY) == prompts[0] + expected[0]
    Path("prompts.txt").write_text("\n".join(prompts))
    answers = Path(tinygpt.generate(directory, prompts="prompts.txt", out="answers.jsonl", **GREEDY)).read_text()
    assert [json.loads(line)["answer"] for line in answers.splitlines()] == expected
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
    jsonschema.validate(json.loads(tinygpt.generate(directory, "A", json_schema=schema, **GREEDY)), schema)

    prompt_ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    end_of_turn_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    reply = generate_stock_text(stock, tokenizer, prompt_ids, (0, end_of_turn_id))
    assert tinygpt.chat(directory, **GREEDY).reply("Say cat.") == reply

    answer_ids = [*tokenizer("It is cat.").input_ids, end_of_turn_id]
    loss = stock(
        torch.tensor([prompt_ids + answer_ids]), labels=torch.tensor([[-100] * len(prompt_ids) + answer_ids])
    ).loss
    rows = [{"messages": [*QUESTION, {"role": "assistant", "content": "It is cat."}]}]
    for model in (directory, stock):
        assert tinygpt.eval(model, rows)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    if family in ("gemma3", "mamba"):  # only two families, since generation may run to the context length
        model = tinygpt.load(directory)
        model.config.max_position_embeddings = 64
        tinygpt.eval(model, rows, out="rows.jsonl")
        assert json.loads(Path("rows.jsonl").read_text())["answer"].startswith(reply)


@pytest.mark.parametrize("fields", [{"hidden_act": "silu"}, {}])
def test_model_loads_directly_in_bfloat16(fields):
    build_stock_model("llama", **fields).save_pretrained("m")
    model = load_model("m", dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("bert", {}, "attend to later positions"),
        ("llama", {"is_causal": False}, "attend to later positions"),
        ("mistral", {"model_type": "t5"}, "not a causal language model"),
        ("mistral", {"model_type": "tomorrow"}, "does not support"),
        ("mistral", {"transformers_weights": "adapter_model.bin"}, "not safetensors"),
    ],
)
def test_non_causal_or_non_safetensors_model_is_rejected(family, fields, message):
    build_stock_model(family).save_pretrained("m")
    update_config("m", **fields)
    with pytest.raises(TinyGPTError, match=message):
        tinygpt.load("m")


def test_pickles_and_custom_code_are_never_loaded(capsys):
    model = build_stock_model("phi3")
    model.save_pretrained("m")
    Path("m/own.py").write_text("raise SystemExit('This is never run.')")
    fields = {"auto_map": {"AutoModelForCausalLM": "own.Own"}, "attn_implementation": "someone/kernel"}
    update_config("m", **fields)
    loaded = tinygpt.load("m")
    assert loaded.config._attn_implementation == "sdpa" and "auto_map" not in loaded.config.to_dict()
    assert "custom code is ignored" in capsys.readouterr().err
    Path("m/model.safetensors").unlink()
    torch.save(model.state_dict(), "m/pytorch_model.bin")
    with pytest.raises(TinyGPTError, match="safetensors"):
        tinygpt.load("m")


@pytest.mark.parametrize(("family", "dtype"), [("gemma3", "float16"), ("mamba", "float32"), ("qwen3", "float32")])
def test_unconvertible_family_exports_as_itself_and_gets_hints_for_gguf_and_compilation(text_run, family, dtype):
    directory, stock, _ = save_stock_model(family, text_run)
    reloaded = AutoModelForCausalLM.from_pretrained(
        tinygpt.export(directory, to="transformers", out="again", dtype=dtype)
    )
    torch.testing.assert_close(reloaded.state_dict(), copy.deepcopy(stock).to(getattr(torch, dtype)).state_dict())
    with pytest.raises(TinyGPTError, match=r"convert_hf_to_gguf\.py"):
        tinygpt.export(directory, to="gguf", out="a.gguf")
    for call in (lambda: tinygpt.optimize(stock), lambda: tinygpt.generate(directory, weights="int8")):
        with pytest.raises(TinyGPTError, match=r"torch\.compile"):
            call()
    stock.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
    with pytest.raises(TinyGPTError, match="Was the network edited"):
        tinygpt.export(stock, to="transformers", out="edited")


@pytest.mark.parametrize("family", ["gemma3", "phi"])
def test_base_model_gets_a_chat_template_and_special_tokens_initialised_from_eos(text_run, family):
    directory, _, tokenizer = save_stock_model(family, text_run)
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str().replace("<|im_", "<|other_"))
    Path("tokenizer.json").write_text(json.dumps(tokenizer_json))
    chat = tinygpt.chat(directory, tokenizer="tokenizer.json", **GREEDY)
    logits = chat.model(make_random_ids(1, 3)).logits
    assert chat.model.config.vocab_size == 402 and logits[..., 400].allclose(logits[..., 0], atol=1e-5)
    chat.reply("Say cat.")


def test_qwen2_is_optimized_and_exports_back_to_qwen2(text_run):
    directory, stock, _ = save_stock_model("qwen2", text_run)
    ids = make_random_ids(1, 6)
    optimized = tinygpt.optimize(tinygpt.load(directory))
    assert optimized.generate(ids, max_new_tokens=9).equal(stock.generate(ids, max_new_tokens=9))
    reloaded = AutoModelForCausalLM.from_pretrained(tinygpt.export(optimized, to="transformers", out="again"))
    assert type(reloaded) is type(stock)
    torch.testing.assert_close(reloaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
