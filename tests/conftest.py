import json
import os
import random
from pydoc_data.topics import topics

import huggingface_hub.constants
import pytest
import torch
from hypothesis import HealthCheck, settings
from support import PERSIAN_TEXT, TINY_OPTIONS, MockHubServer

import tinygpt
from tinygpt.cli import main

# Some Hub mirrors recommend a timeout of years, which overflows in httpcore2 2.19. Cap it at one day.
if huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT > 86_400:
    huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = 86_400
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # the workers inherit this, and so do not compete for cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def isolate_caches(tmp_path_factory):
    os.environ["TINYGPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "book.txt"
    file.write_text("\n".join(topics[name] for name in sorted(topics))[:60_000] + PERSIAN_TEXT * 20)
    return file


@pytest.fixture(scope="session")
def text_run(text_file, tmp_path_factory):
    """A finished run. A test that modifies it must copy it first."""
    return tinygpt.train(
        text_file, out=tmp_path_factory.mktemp("runs") / "book", **TINY_OPTIONS | {"steps": 150}
    ).folder


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    words = ["red", "green", "blue", "cat", "dog", "سیب", "tree", "sun"]
    rng = random.Random(0)
    rows = [
        {"instruction": f"Say {word}.", "context": "", "response": f"It is {word}."}
        for word in rng.choices(words, k=200)
    ]
    for index in range(1, 200, 2):  # unique prompts, for the validation split
        rows[index]["instruction"] = rows[index]["instruction"].replace("Say", str(index))
    rows[0] = {"instruction": "a", "response": "b", "history": [["c", "d"]]}  # a multi-turn row selects the chat recipe
    file = tmp_path_factory.mktemp("data") / "chats.jsonl"
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


@pytest.fixture(scope="session")
def chat_run(chat_file, tmp_path_factory):
    return tinygpt.train(
        chat_file, out=tmp_path_factory.mktemp("runs") / "chat", **TINY_OPTIONS | {"steps": 150, "context": 64}
    ).folder


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    """A task with JSON answers that copy from the prompt."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeکم", k=4)) for _ in range(400)]
    rows = [
        {
            "prompt": f"please {verb} the {word}",
            "completion": json.dumps({"do": verb[0], "to": word}, ensure_ascii=False),
        }
        for word in words
        for verb in ("open", "shut")
    ]
    file = tmp_path_factory.mktemp("data") / "pairs.jsonl"
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


@pytest.fixture(scope="session")
def task_run(task_file, tmp_path_factory):
    options = TINY_OPTIONS | {"steps": 400, "width": 64, "batch_size": 16, "context": 64, "vocab_size": 300}
    return tinygpt.train(task_file, out=tmp_path_factory.mktemp("runs") / "task", **options).folder


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in this process and returns (exit status, stdout, stderr)."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def hub():
    with MockHubServer() as server:
        yield server
