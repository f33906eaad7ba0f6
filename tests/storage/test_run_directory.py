"""Which files the run directory and the cache keep and remove, and their permissions."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from support import TINY_OPTIONS, extract_released_run, read_directory_files
from transformers import AutoTokenizer

import tinygpt
from tinygpt.storage.cache import get_or_create_entry, make_entry_name
from tinygpt.storage.migrations import FORMAT_VERSION
from tinygpt.storage.run_directory import RunDirectory

requires_posix_modes = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_clear_removes_only_files_of_run():
    run_directory = RunDirectory(extract_released_run("0.2.0"))
    step = "checkpoints/step-0000000005-0123456789abcdef"
    user_files = ["logs/notes.txt", "logs/tinygpt/notes.txt", "my_tinygpt.py", "checkpoints/step-best.safetensors"]
    run_files = ["logs/tinygpt/events.out.tfevents.1.host", f"{step}.safetensors", f"{step}.damaged"]
    run_files += [f"{step}.shards/index.json", f"{step.replace('5-', '6-')}.damaged/index.json"]
    for name in (*user_files, *run_files):
        (run_directory.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run_directory.path / name).write_text("text")
    run_directory.save_files(lambda directory: (directory / "own_model.py").write_text(""))
    run_directory.clear()
    remaining_files = {
        file.relative_to(run_directory.path).as_posix() for file in read_directory_files(run_directory.path)
    }
    assert remaining_files == {*user_files, "checkpoints/run.json", "checkpoints/tinygpt.lock"}


@pytest.mark.parametrize("steps", [150, 12])
def test_a_finished_run_without_its_weights_needs_overwrite(text_file, text_run, steps):
    shutil.copytree(text_run, "run")
    Path("run/model.safetensors").rename("run/best.safetensors")
    files_before = read_directory_files("run")
    with pytest.raises(tinygpt.TinyGPTError, match="--overwrite"):
        tinygpt.train(text_file, out="run", **TINY_OPTIONS | {"steps": steps})
    assert read_directory_files("run") == files_before


@pytest.mark.parametrize("name", ["README.md", "generation_config.json", "chat_template.jinja", "modeling_tinygpt.py"])
def test_overwrite_refuses_to_remove_an_edited_file(text_file, text_run, name):
    shutil.copytree(text_run, "run")
    with Path("run", name).open("a") as file:
        file.write("\n")
    files_before = read_directory_files("run")
    with pytest.raises(tinygpt.TinyGPTError, match=f"edited .*: {name}. Move or delete"):
        tinygpt.train(text_file, out="run", overwrite=True, **TINY_OPTIONS)
    assert read_directory_files("run") == files_before


def test_saving_keeps_an_edited_file_and_updates_the_others(capsys):
    def save_version(text):
        run_directory.save_files(
            lambda directory: [(directory / name).write_text(text) for name in ("README.md", "config.json")]
        )

    run_directory = RunDirectory(Path("run"))
    run_directory.checkpoint_directory.mkdir(parents=True)
    save_version("first")
    Path("run/README.md").write_text("edited")
    save_version("second")
    save_version("third")
    assert Path("run/README.md").read_text() == "edited"
    assert Path("run/config.json").read_text() == "third"
    assert capsys.readouterr().err.count("README.md has been edited") == 1


def test_a_migrated_record_keeps_its_split_rules():
    run_directory = RunDirectory(extract_released_run("0.1.0"))
    run_directory.write_record(run_directory.read_record() | {"more": 1})
    assert run_directory.read_record()["split_version"] == 1
    assert run_directory.read_record()["more"] == 1
    assert run_directory.read_record()["format"] == FORMAT_VERSION


def test_named_chat_templates_are_saved_and_overwritten(text_file, text_run):
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "plain": "{{ messages[0].content }}"}
    tokenizer.save_pretrained("tokenizer")
    tinygpt.train(text_file, out="run", tokenizer="tokenizer", **TINY_OPTIONS | {"vocab_size": None})
    assert AutoTokenizer.from_pretrained("run").chat_template == tokenizer.chat_template
    tinygpt.train(text_file, out="run", overwrite=True, **TINY_OPTIONS)
    assert isinstance(AutoTokenizer.from_pretrained("run").chat_template, str)


@requires_posix_modes
def test_saved_files_respect_umask(text_file):
    previous_umask = os.umask(0o027)
    try:
        run = tinygpt.train(text_file, out="out/run", **TINY_OPTIONS)
        for export_format in ("transformers", "gguf"):
            tinygpt.export(run, to=export_format, out=f"out/{export_format}")
    finally:
        os.umask(previous_umask)
    assert {get_mode(file) for file in read_directory_files("out") if file.suffix != ".lock"} == {0o640}
    assert {get_mode(directory) for directory in Path("out").iterdir()} == {0o750}


@requires_posix_modes
@pytest.mark.parametrize("is_shared", [False, True])
def test_existing_cache_directory_becomes_private(monkeypatch, is_shared):
    monkeypatch.setenv("TINYGPT_CACHE", "cache")
    old_entry = Path("cache", make_entry_name("tokens", 1))
    old_entry.mkdir(parents=True)
    for directory in (old_entry, old_entry.parent):
        directory.chmod(0o755)
    if is_shared:
        Path("cache/another program's").touch()
    new_entry = get_or_create_entry(make_entry_name("tokens", 2), lambda _directory: None)
    assert get_mode(new_entry) == 0o700 and (get_mode("cache"), get_mode(old_entry)) == (
        (0o755, 0o700) if is_shared else (0o700, 0o755)
    )


def test_cache_write_error_names_cache_and_data_error_does_not(text_file, monkeypatch):
    with pytest.raises(FileNotFoundError):
        get_or_create_entry(make_entry_name("tokens", 3), lambda _directory: Path("data.txt").read_text())
    Path("file").touch()
    monkeypatch.setenv("TINYGPT_CACHE", "file/cache")
    with pytest.raises(tinygpt.TinyGPTError, match="TINYGPT_CACHE"):
        tinygpt.train(text_file, **TINY_OPTIONS)
