"""The real client against a mock Hub server."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from model_support import (
    assert_same_logits,
    create_custom_model_directory,
    create_lora_run,
    load_with_custom_code,
    update_adapter_config,
)
from support import BLOCK_TINYGPT_IMPORTS, TINY_OPTIONS, build_flags, extract_released_run, run_python
from transformers import AutoTokenizer

import tinygpt
from tinygpt.exporters.hub import Uploader, ensure_writable_repo, push_model
from tinygpt.storage.model_files import PUBLISHED_FILES


@pytest.fixture
def connected_hub(hub, monkeypatch):
    """Point this process's Hub client at the mock server, with no delay between retries."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").absolute()))
    monkeypatch.setenv("HF_TOKEN", "writer")
    monkeypatch.setattr("tinygpt.exporters.hub.RETRY_DELAYS_SECONDS", (0, 0, 0))
    return hub


def list_expected_files(run):
    return {*PUBLISHED_FILES, *(file.name for file in run.glob("*_tinygpt.py"))}


def test_push_uploads_only_model_files_privately_and_the_card_example_runs(hub, text_run):
    shutil.copytree(text_run, "run")
    Path("run/diary.txt").write_text("private")
    stdout, _ = run_python("-m", "tinygpt", "push", "run", "poems", env=hub.get_environment())
    assert stdout.strip() == f"{hub.url}/me/poems"
    assert hub.repos["me/poems"].keys() == list_expected_files(text_run) and hub.private["me/poems"]
    card = ModelCard(hub.repos["me/poems"]["README.md"].decode())
    assert card.data.library_name == "transformers" and "loss.png" in card.text and "Muon" in card.text
    snippet = re.search("```python(.*?)```", card.text, re.DOTALL)[1]
    assert run_python("-c", BLOCK_TINYGPT_IMPORTS + snippet, env=hub.get_environment())[0].startswith("Your prompt")


@pytest.mark.slow
def test_push_to_hub_on_a_model_and_pushing_exports(hub, text_run):
    program = f"""
import tinygpt
run = {str(text_run)!r}
model = tinygpt.load(run)
model.push_to_hub("me/same")
model.lm_head.weight.data += 1
model.push_to_hub("me/changed", private=False)
assert tinygpt.load("me/changed").lm_head.weight.equal(model.lm_head.weight)
tinygpt.push(run, "me/stock", to="transformers", public=True)
tinygpt.push(run, "me/gguf", to="gguf", dtype="q8_0")
assert tinygpt.generate("me/stock", greedy=True) == tinygpt.generate(run, greedy=True)
"""
    run_python("-c", program, env=hub.get_environment())
    assert hub.private == {"me/same": True, "me/changed": False, "me/stock": False, "me/gguf": True}
    assert hub.repos["me/same"].keys() == list_expected_files(text_run)
    assert "README.md" not in hub.repos["me/changed"]  # its reported score no longer applies
    assert not any(name.endswith(".py") for name in hub.repos["me/stock"])
    assert hub.repos["me/gguf"].keys() == {"model.gguf", "Modelfile", "README.md", "loss.png"}


@pytest.mark.parametrize("token", ["expired", "reader"])
@pytest.mark.slow
def test_invalid_token_fails_before_training(hub, text_file, token):
    command = ["-m", "tinygpt", "train", text_file, "--push-to-hub", "me/poems"]
    _, stderr = run_python(*command, env=hub.get_environment(token), expected_status=1)
    assert "hf auth login" in stderr and "Traceback" not in stderr and not Path("runs/book").exists()


def test_upload_failure_does_not_stop_training(connected_hub, text_file, capsys):
    connected_hub.commits_to_fail = 4
    tinygpt.train(text_file, push_to_hub="me/poems", save_every=5, **TINY_OPTIONS)
    assert "The upload failed" in capsys.readouterr().err
    for name in ("model.safetensors", "loss.png"):
        assert connected_hub.repos["me/poems"][name] == Path("runs/book", name).read_bytes()


@pytest.mark.slow
def test_training_on_a_hub_dataset(hub, chat_file):
    hub.repos["me/rows"] = {"train.jsonl": chat_file.read_bytes()}
    stdout, stderr = run_python(
        "-m", "tinygpt", "train", "me/rows", *build_flags(**TINY_OPTIONS), env=hub.get_environment()
    )
    assert "200 conversations" in stderr and ModelCard.load("runs/rows/README.md").data.datasets == ["me/rows"]


@pytest.mark.parametrize(
    ("status", "failure_count", "attempt_count", "commit_count"),
    [(503, 3, 3, 1), (None, 2, 2, 1), (429, 9, 4, 0), (400, 9, 1, 0)],
)
def test_only_transient_errors_are_retried_up_to_the_limit(
    connected_hub, text_run, status, failure_count, attempt_count, commit_count
):
    connected_hub.failure_status = status
    connected_hub.commits_to_fail = failure_count
    with contextlib.suppress(tinygpt.TinyGPTError):
        tinygpt.push(text_run, "me/poems")
    assert (failure_count - connected_hub.commits_to_fail, connected_hub.commit_count) == (attempt_count, commit_count)


@pytest.mark.parametrize(("has_model", "failure_count", "commit_count"), [(True, 0, 1), (True, 9, 0), (False, 0, 0)])
def test_final_upload_propagates_an_interruption(connected_hub, text_run, has_model, failure_count, commit_count):
    connected_hub.commits_to_fail = failure_count
    uploader = Uploader(text_run if has_model else Path(), ensure_writable_repo("me/poems", public=False))
    with pytest.raises(tinygpt.Interrupted):
        try:
            raise tinygpt.Interrupted(15)
        finally:
            uploader.finish()
    assert connected_hub.commit_count == commit_count


@pytest.mark.slow
def test_released_and_custom_code_is_uploaded_and_loads_from_the_hub(connected_hub, text_run):
    directories = {
        "first": extract_released_run("0.1.0"),
        "second": extract_released_run("0.2.0"),
        "own": create_custom_model_directory(text_run),
    }
    for name, directory in directories.items():
        expected = {*PUBLISHED_FILES, *(file.name for file in directory.glob("*.py"))} & set(os.listdir(directory))
        (directory / "secret.py").write_text("PASSWORD = 1")
        tinygpt.push(directory, f"me/{name}")
        assert connected_hub.repos[f"me/{name}"].keys() == expected
    assert "lean_tinygpt.py" in connected_hub.repos["me/second"] and "activation.py" in connected_hub.repos["me/own"]
    assert tinygpt.generate("me/first", greedy=True) == tinygpt.generate(directories["first"], greedy=True)
    program = """
from transformers import AutoModelForCausalLM
for name in ("first", "second", "own"):
    print(type(AutoModelForCausalLM.from_pretrained(f"me/{name}", trust_remote_code=True)).__name__)
"""
    stdout, _ = run_python("-c", BLOCK_TINYGPT_IMPORTS + program, env=connected_hub.get_environment())
    assert stdout.split() == ["TinyGPTForCausalLM", "TinyGPTForCausalLM", "OwnForCausalLM"]


def test_loaded_model_is_pushed_with_a_matching_tokenizer(connected_hub, text_run, capsys):
    model = tinygpt.load(text_run)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    assert tinygpt.push(model, "same") == f"{connected_hub.url}/me/same"
    assert connected_hub.repos["me/same"].keys() == list_expected_files(text_run) and connected_hub.private["me/same"]

    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = {"default": tokenizer.chat_template, "plain": "{{ messages[0].content }}"}
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    push_model(model, "me/bare", tags="poems")
    assert "tokenizer.json" not in connected_hub.repos["me/bare"] and "tokenizer=" in capsys.readouterr().err
    assert ModelCard(connected_hub.repos["me/bare"]["README.md"].decode()).data.tags == ["poems"]
    for to in (None, "transformers"):
        tinygpt.push(model, f"me/{to}", tokenizer=tokenizer, to=to)
        files = connected_hub.repos[f"me/{to}"]
        assert b"<new>" in files["tokenizer.json"] and "additional_chat_templates/plain.jinja" in files


def test_edited_model_is_pushed_only_with_its_custom_code(connected_hub, text_run):
    patched = tinygpt.load(text_run)
    patched.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    custom_model = load_with_custom_code(create_custom_model_directory(text_run))
    for model, to in ((patched, None), (patched, "gguf"), (custom_model, "transformers")):
        with pytest.raises(tinygpt.TinyGPTError, match=r"act_fn is a Tanh|OwnForCausalLM"):
            tinygpt.push(model, "me/edited", to=to)
    assert not connected_hub.repos
    tinygpt.push(custom_model, "me/own")
    assert {"own.py", "activation.py", "tokenizer.json"} <= connected_hub.repos["me/own"].keys()


def test_push_replaces_only_an_unedited_card(connected_hub, capsys):
    run = extract_released_run("0.3.0")
    tinygpt.push(run, "me/model")
    files = connected_hub.repos["me/model"]
    (run / "README.md").write_text("Second version\n")
    tinygpt.push(run, "me/model")
    assert files["README.md"].startswith(b"Second version\n")
    for user_card in (b"Edited " + files["README.md"], b"Written on the Hub"):
        files["README.md"] = user_card
        tinygpt.push(run, "me/model")
        assert files["README.md"] == user_card and "Kept the README.md" in capsys.readouterr().err


def test_an_adapter_is_published_only_with_a_base_on_the_hub_and_with_no_path(connected_hub, text_run):
    run = create_lora_run("olmo2", text_run)
    for model, options in ((run, {"to": "adapter"}), (run / "adapter", {})):
        with pytest.raises(tinygpt.TinyGPTError, match="local directory"):
            tinygpt.push(model, "me/adapter", **options)
    assert not connected_hub.repos
    tinygpt.push("olmo2", "me/base")
    update_adapter_config(run / "adapter", base_model_name_or_path="me/base")
    tinygpt.push(run / "adapter", "me/adapter")
    tinygpt.push(run, "me/merged")
    assert_same_logits(tinygpt.load("me/adapter"), tinygpt.load(run))
    assert tinygpt.generate("me/adapter", greedy=True) == tinygpt.generate(run, greedy=True)
    assert not any("adapter" in name for name in connected_hub.repos["me/merged"])
    for files in connected_hub.repos.values():
        assert not any(b"./olmo2" in content or os.getcwd().encode() in content for content in files.values())
