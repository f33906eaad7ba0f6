import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from support import extract_released_run, find_free_port, start_python, wait_until
from transformers import AutoTokenizer

import tinygpt

pytestmark = pytest.mark.ecosystem
HISTORY = [
    {"role": "user", "content": "first"},
    {"role": "assistant", "content": "reply"},
    {"role": "user", "content": "order 12 boxes of abc"},
]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def manage_server(server, port):
    try:
        wait_until(lambda: is_listening(port), server)
        yield port
    finally:
        server.terminate()
        server.communicate()


def start_python_server(*command):
    port = find_free_port()
    return manage_server(
        start_python(*command, "--host", "127.0.0.1", "--port", port, env={"HF_HUB_OFFLINE": "1"}), port
    )


def post_json(port, path, body):
    request = Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request, timeout=120)


def request_chat_completion(port, model):
    body = {"model": model, "messages": [{"role": "user", "content": "Say cat."}], "temperature": 0, "max_tokens": 20}
    choice = json.load(post_json(port, "/v1/chat/completions", body))["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


def test_transformers_serve(chat_run):
    tinygpt.export(chat_run, to="transformers", out="stock")
    with start_python_server("-m", "transformers.cli.transformers", "serve", "stock") as port:
        assert request_chat_completion(port, "stock") == ("It is cat.", "stop")


def test_transformers_serve_returns_only_a_task_models_answer():
    run = extract_released_run("0.3.0").with_name("task_finished")
    tinygpt.export(run, to="transformers", out="stock")
    expected = tinygpt.chat(run, greedy=True, max_new_tokens=20).reply(HISTORY[-1]["content"])
    body = {"model": "stock", "messages": HISTORY, "temperature": 0, "max_tokens": 20}
    with start_python_server("-m", "transformers.cli.transformers", "serve", "stock") as port:
        message = json.load(post_json(port, "/v1/chat/completions", body))["choices"][0]["message"]
        lines = post_json(port, "/v1/chat/completions", body | {"stream": True}).readlines()
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
    streamed = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert expected and message["content"] == streamed == expected


def test_llama_cpp_server(chat_run):
    tinygpt.export(chat_run, to="gguf", out="chat.gguf")
    with start_python_server(
        "-m", "llama_cpp.server", "--model", "chat.gguf", "--n_ctx", 64, "--verbose", "false"
    ) as port:
        assert request_chat_completion(port, "chat.gguf") == ("It is cat.", "stop")


@pytest.fixture
def ollama_port(monkeypatch):
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    port = find_free_port()
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{port}")
    monkeypatch.setenv("OLLAMA_NO_CLOUD", "1")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    with Path("ollama.log").open("w") as log, manage_server(subprocess.Popen(["ollama", "serve"], stderr=log), port):
        yield port


def create_ollama_model(model, name):
    tinygpt.export(model, to="gguf", out=name)
    subprocess.run(["ollama", "create", name, "-f", Path(name, "Modelfile")], check=True)


def test_ollama(chat_run, ollama_port):
    create_ollama_model(chat_run, "chat")
    assert request_chat_completion(ollama_port, "chat") == ("It is cat.", "stop")


def test_ollama_renders_the_prompt_that_each_kind_of_model_was_trained_on(ollama_port):
    released_run = extract_released_run("0.3.0")
    fine_tuned = tinygpt.load(released_run)
    tokenizer = AutoTokenizer.from_pretrained(released_run)
    fine_tuned.config.model_kind = "task"
    fine_tuned.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    messages = [*HISTORY[:2], {"role": "user", "content": "a"}]
    cases = {
        "text": (released_run, "firstreplya"),
        "task": (released_run.with_name("task_finished"), "<|prompt|>a<|answer|>"),
        "tuned": (fine_tuned, tokenizer.apply_chat_template(messages[2:], tokenize=False, add_generation_prompt=True)),
    }
    for name, (model, expected) in cases.items():
        create_ollama_model(model, name)
        body = {"model": name, "messages": messages, "stream": False, "truncate": False, "_debug_render_only": True}
        response = json.load(post_json(ollama_port, "/api/chat", body))
        assert response["_debug_info"]["rendered_template"] == expected
