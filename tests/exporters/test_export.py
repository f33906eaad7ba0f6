import json
import os
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from support import (
    BLOCK_TINYGPT_IMPORTS,
    PERSIAN_TEXT,
    TINY_OPTIONS,
    build_random_model,
    read_directory_files,
    run_python,
)
from transformers import AutoTokenizer, GenerationConfig, pipeline

import modeling_tinygpt
import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, train_tokenizer
from tinygpt.models.layouts import convert_to_stock_and_verify

TEXT = f"e\u0301 हिन्दी كَتَبَ 123 😀\n\n{PERSIAN_TEXT}"


@pytest.mark.slow
def test_stock_export_loads_without_tinygpt(text_run):
    tinygpt.export(text_run, to="transformers", out="stock")
    assert not list(Path("stock").glob("*.py")) and "trust_remote_code" not in Path("stock/README.md").read_text()
    program = f"""
import json
from transformers import pipeline
generator = pipeline("text-generation", "stock")
text = generator("The", do_sample=False, max_new_tokens=20)[0]["generated_text"]
print(json.dumps([type(generator.model).__name__, text, generator.tokenizer({TEXT!a}).input_ids]))
"""
    assert json.loads(run_python("-c", BLOCK_TINYGPT_IMPORTS + program)[0]) == [
        "Qwen3ForCausalLM",
        tinygpt.generate(text_run, "The", greedy=True, max_new_tokens=20),
        AutoTokenizer.from_pretrained(text_run)(TEXT).input_ids,
    ]


@pytest.mark.parametrize(
    ("options", "model_type"),
    [
        ({"qk_norm": False}, "llama"),
        ({"qk_norm": False, "positions": "learned", "norm": "layernorm", "activation": "gelu", "bias": True}, "gpt2"),
    ],
)
def test_architecture_options_select_the_stock_model_type(text_file, options, model_type):
    run = tinygpt.train(text_file, **TINY_OPTIONS, **options)
    tinygpt.export(run, to="transformers", out="stock")
    assert json.loads(Path("stock/config.json").read_text())["model_type"] == model_type
    Path("text.txt").write_text(TEXT)
    assert tinygpt.eval("stock", "text.txt") == pytest.approx(tinygpt.eval(run, "text.txt"))


@pytest.mark.parametrize("to", ["transformers", "gguf"])
def test_config_without_stock_equivalent_is_rejected_with_the_field_name(text_file, to):
    run = tinygpt.train(text_file, positions="sinusoidal", **TINY_OPTIONS)
    with pytest.raises(tinygpt.TinyGPTError, match="position_embedding_type='sinusoidal'"):
        tinygpt.export(run, to=to, out="new/directory")
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_overwrite_removes_stale_files(text_run, chat_run):
    tinygpt.export(chat_run, to="transformers", out="stock")
    shutil.copytree(text_run, "bare", ignore=shutil.ignore_patterns("README.md", "*.jinja"))
    tinygpt.export("bare", to="transformers", out="stock", overwrite=True)
    assert not Path("stock/README.md").exists() and not Path("stock/chat_template.jinja").exists()


def test_gguf_files_their_modelfiles_and_overwriting(text_run, chat_run, capsys):
    tinygpt.export(text_run, to="gguf", out="book.gguf", dtype="q8_0")
    tinygpt.export(chat_run, to="gguf", out="chat.gguf", dtype="float16")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader("book.gguf").tensors} == {"F32", "Q8_0"}
    modelfile = Path("Modelfile").read_text()
    assert modelfile.startswith("FROM ./book.gguf\n") and "im_start" not in modelfile
    assert "<|im_start|>assistant" in Path("chat.Modelfile").read_text()
    assert "-f chat.Modelfile" in capsys.readouterr().err
    with pytest.raises(tinygpt.TinyGPTError, match="--overwrite"):
        tinygpt.export(text_run, to="gguf", out="book.gguf")
    tinygpt.export(text_run, to="gguf", out="book.gguf", overwrite=True)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader("book.gguf").tensors} == {"F32"}


def test_overwrite_preserves_user_files(text_run):
    tinygpt.export(text_run, to="transformers", out="stock")
    for name in ("README.md", "notes.txt", "serve.py"):
        Path("stock", name).write_text("mine")
    tinygpt.export(text_run, to="transformers", out="stock", overwrite=True, dtype="float16")
    assert {Path("stock", name).read_text() for name in ("README.md", "notes.txt", "serve.py")} == {"mine"}
    assert json.loads(Path("stock/config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(
    ("to", "name"), [("transformers", "README.md"), ("transformers", "loss.png"), ("gguf", "Modelfile")]
)
def test_an_edited_card_or_modelfile_survives_overwrite(text_run, chat_run, capsys, to, name):
    tinygpt.export(text_run, to=to, out="export")
    file = Path("export", name)
    edited = file.read_bytes() + b"# my edit\n"
    file.write_bytes(edited)
    for _ in range(2):
        tinygpt.export(chat_run, to=to, out="export", overwrite=True)
        assert file.read_bytes() == edited and "Kept" in capsys.readouterr().err
    assert "im_start" in Path("export", "model.Modelfile" if to == "gguf" else "chat_template.jinja").read_text()


@pytest.mark.parametrize(("to", "name"), [("transformers", "generation_config.json"), ("gguf", "model.gguf")])
def test_overwrite_refuses_a_modified_or_foreign_model_file(text_run, to, name):
    tinygpt.export(text_run, to=to, out="export")
    Path("foreign").mkdir()
    for directory, message in (("export", "was modified"), ("foreign", "no record|not an earlier export")):
        Path(directory, name).write_text("mine")
        expected = read_directory_files(directory)
        with pytest.raises(tinygpt.TinyGPTError, match=message):
            tinygpt.export(text_run, to=to, out=directory, overwrite=True)
        assert read_directory_files(directory) == expected


@pytest.mark.parametrize("to", ["transformers", "gguf"])
def test_a_concurrent_export_is_refused_and_a_killed_one_can_be_retried(text_run, monkeypatch, to):
    real_replace = os.replace

    def interrupt_rename(source, target):
        real_replace(source, target)
        if Path(target).name.startswith("model."):
            shutil.copytree("export", "killed")  # the state that a kill would leave
            with pytest.raises(tinygpt.TinyGPTError, match="Another process is writing"):
                tinygpt.export(text_run, to=to, out="export", overwrite=True)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", interrupt_rename)
        tinygpt.export(text_run, to=to, out="export")
    tinygpt.export(text_run, to=to, out="killed")
    assert sorted(os.listdir("killed")) == sorted(os.listdir("export"))
    assert sorted(read_directory_files("killed").values()) == sorted(read_directory_files("export").values())


@pytest.mark.parametrize("size_limit", [20_000, 40_000])
def test_a_short_write_is_explained_and_leaves_no_files(text_run, size_limit):
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limits[1]))
    try:
        with pytest.raises(tinygpt.TinyGPTError, match="Cannot save .*model.gguf: .*(No space left|too large)"):
            tinygpt.export(text_run, to="gguf", out="export")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert os.listdir() == []


def test_an_edit_to_the_installed_model_file_is_not_exported(text_run, monkeypatch):
    monkeypatch.setattr(modeling_tinygpt.TinyGPTMLP, "forward", lambda self, x: torch.zeros_like(x))
    with pytest.raises(tinygpt.TinyGPTError, match="exceeds the tolerance"):
        convert_to_stock_and_verify(tinygpt.load(text_run))


def read_tokenizer_field(file, name):
    return gguf.GGUFReader(file).fields[f"tokenizer.{name}"].contents()


def test_named_chat_templates_and_out_of_range_added_tokens(chat_run, capsys):
    tokenizer = AutoTokenizer.from_pretrained(chat_run)
    vocab_size = len(tokenizer)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "plain": "{{ messages[0].content }}"}
    tokenizer.add_special_tokens({"pad_token": "<extra>"})
    tinygpt.export(chat_run, to="transformers", out="stock", tokenizer=tokenizer)
    assert AutoTokenizer.from_pretrained("stock").chat_template == tokenizer.chat_template
    file = tinygpt.export("stock", to="gguf", out="a.gguf")
    assert read_tokenizer_field(file, "chat_template.plain") == "{{ messages[0].content }}"
    assert len(read_tokenizer_field(file, "ggml.tokens")) == vocab_size and "<extra>" in capsys.readouterr().err
    assert "<|im_start|>assistant" in Path("Modelfile").read_text()
    del tokenizer.chat_template["default"]
    tinygpt.export(chat_run, to="gguf", out="b.gguf", tokenizer=tokenizer)


def test_tokenizer_larger_than_the_embedding_is_rejected(text_run):
    model = tinygpt.load(text_run)
    model.resize_token_embeddings(300)
    with pytest.raises(tinygpt.TinyGPTError, match="400 tokens, but the model's embedding has only 300"):
        tinygpt.export(model, to="gguf", out="a.gguf", tokenizer=text_run)


def test_custom_end_tokens_are_written_to_gguf_and_modelfile(text_run):
    model = tinygpt.load(text_run)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.add_tokens(["<|call|>", "<|over|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content }}<|over|>{% endfor %}"
    )
    model.resize_token_embeddings(402, mean_resizing=False)
    model.generation_config.eos_token_id = [400, 401, tokenizer.eos_token_id]
    file = tinygpt.export(model, to="gguf", out="a.gguf", tokenizer=tokenizer)
    assert [read_tokenizer_field(file, f"ggml.{name}_token_id") for name in ("eos", "eot", "eom")] == [0, 401, 400]
    modelfile = Path("Modelfile").read_text()
    assert (
        'PARAMETER stop "<|over|>"' in modelfile
        and 'PARAMETER stop "<|call|>"' in modelfile
        and "TEMPLATE" not in modelfile
    )


def test_greedy_generation_config_is_preserved(chat_run):
    model = tinygpt.load(chat_run)
    model.generation_config = GenerationConfig(do_sample=False, temperature=0.0, eos_token_id=[0, 3])
    tinygpt.export(model, to="gguf", out="a.gguf")
    assert {"PARAMETER temperature 0", "PARAMETER repeat_penalty 1"} <= set(Path("Modelfile").read_text().splitlines())
    tinygpt.export(model, to="transformers", out="stock")
    assert GenerationConfig.from_pretrained("stock").temperature == 0


@pytest.mark.parametrize(("words", "expects_warning"), [("हिन्दी किताबें ", True), (PERSIAN_TEXT, False)])
def test_combining_mark_tokens_trigger_an_ollama_warning(capsys, words, expects_warning):
    tinygpt.export(
        build_random_model(vocab_size=400), to="gguf", out="a.gguf", tokenizer=train_tokenizer([words * 9], 400)
    )
    assert ("combining marks" in capsys.readouterr().err) == expects_warning


HISTORY = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "first"},
    {"role": "assistant", "content": "reply"},
    {"role": "user", "content": "second"},
]


def render_gguf_template(file, tokenizer):
    template = read_tokenizer_field(file, "chat_template")
    return tokenizer.apply_chat_template(HISTORY, chat_template=template, tokenize=False, add_generation_prompt=True)


def test_a_text_model_is_exported_without_chatml(text_run):
    file = tinygpt.export(text_run, to="gguf", out="text.gguf")
    assert render_gguf_template(file, AutoTokenizer.from_pretrained(text_run)) == "Sfirstreplysecond"
    assert AutoTokenizer.from_pretrained(tinygpt.export(text_run, to="transformers", out="stock")).chat_template is None


def test_a_model_that_ignores_history_does_so_in_gguf(chat_run):
    model = tinygpt.load(chat_run)
    tokenizer = AutoTokenizer.from_pretrained(chat_run)
    model.config.model_kind = "task"
    file = tinygpt.export(tinygpt.export(model, to="transformers", out="stock"), to="gguf", out="task.gguf")
    expected = tokenizer.apply_chat_template([HISTORY[0], HISTORY[-1]], tokenize=False, add_generation_prompt=True)
    assert render_gguf_template(file, tokenizer) == expected


def test_pipeline_answers_a_plain_string_as_it_answers_a_message(task_run):
    generator = pipeline("text-generation", str(tinygpt.export(task_run, to="transformers", out="stock")), device="cpu")
    for prompt in ("please open the abcd", ' please "} shut the کمab\n'):
        expected = tinygpt.chat(task_run, greedy=True, max_new_tokens=20).reply(prompt)
        messages = [{"role": "user", "content": prompt}]
        rendered = generator.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert generator(messages, max_new_tokens=20)[0]["generated_text"][-1]["content"] == expected
        expected_ids = AutoTokenizer.from_pretrained(task_run)(rendered).input_ids
        for text in (prompt, rendered):
            [result] = generator(text, max_new_tokens=1, return_tensors=True)
            assert result["generated_token_ids"][:-1] == expected_ids
        assert generator.tokenizer(rendered).input_ids == expected_ids
    texts = ['a<|answer|> {"do": "o"}<|endoftext|>', TEXT]
    original_encoder = TextEncoder(AutoTokenizer.from_pretrained(task_run))
    assert TextEncoder(generator.tokenizer).encode_batch(texts) == original_encoder.encode_batch(texts)
