"""The atomic-write protocol, and the manifest that protects users' files."""

import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tinygpt.errors import TinyGPTError
from tinygpt.storage.atomic import list_files
from tinygpt.storage.cache import get_cache_directory, get_or_create_entry, is_cached, make_entry_name
from tinygpt.storage.locks import hold_lock
from tinygpt.storage.outputs import Output, check_output_file, write_output_file

OLD_FILES = {"config": "old", "weights": "old", "same": "same", "obsolete": "old"}
NEW_FILES = {"config": "new", "weights": "new", "same": "same", "nested/added": "new"}


def read_visible_files(directory):
    return {name: Path(directory, name).read_text() for name in list_files(Path(directory)) if not name.startswith(".")}


def open_output(directory):
    return Output(Path(directory), "test", Path(directory))


def write_files(directory, texts):
    output = open_output(directory)
    with output.stage_files() as staging_directory:
        for name, text in texts.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)
        output.commit(last="config")


def write_text(file, text, overwrite=True):
    with write_output_file(Path(file), overwrite) as staged_file:
        staged_file.write_text(text)


@pytest.mark.parametrize("old_files", [OLD_FILES, {}])
def test_an_error_or_a_kill_at_any_rename_is_rolled_back(monkeypatch, old_files):
    if old_files:
        write_files("output", old_files)
    real_replace = os.replace
    for failing_index in itertools.count():
        call_indices = itertools.count()

        def fail_once(source, target, call_indices=call_indices, failing_index=failing_index):
            if next(call_indices) == failing_index:
                shutil.copytree("output", f"killed-{failing_index}")  # the state that a kill would leave
                raise OSError(28, "No space left on device")
            real_replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", fail_once)
            try:
                write_files("output", NEW_FILES)
                break
            except TinyGPTError as error:
                assert "Cannot save output" in str(error) and "No space left" in str(error)
        assert read_visible_files("output") == old_files

        killed_directory = f"killed-{failing_index}"
        remaining_files = read_visible_files(killed_directory)
        assert "config" not in remaining_files or remaining_files in (old_files, NEW_FILES)
        with open_output(killed_directory).hold_lock():
            assert read_visible_files(killed_directory) == old_files
        write_files(killed_directory, NEW_FILES)
        assert list_files(Path(killed_directory)) == sorted([".test.tinygpt.json", *NEW_FILES])
    assert failing_index == len(old_files) + len(NEW_FILES) + 2  # the manifest is written twice
    assert read_visible_files("output") == NEW_FILES


def test_only_unmodified_output_is_replaced():
    write_text("page", "first")
    with pytest.raises(TinyGPTError, match="--overwrite"):
        write_text("page", "second", overwrite=False)
    write_text("page", "second")
    assert Path("page").read_text() == "second"
    Path("page").write_text("edited")
    Path("notes").write_text("mine")
    for name, message in (("page", "was modified"), ("notes", "no record")):
        with pytest.raises(TinyGPTError, match=message):
            check_output_file(Path(name))
        with pytest.raises(TinyGPTError, match=message):
            write_text(name, "third")
    assert read_visible_files(".") == {"page": "edited", "notes": "mine"}


def test_a_file_that_appears_during_the_write_is_preserved():
    with pytest.raises(TinyGPTError, match="no record"), write_output_file(Path("page")) as staged_file:
        staged_file.write_text("output")
        Path("page").write_text("mine")
    assert os.listdir() == ["page"] and Path("page").read_text() == "mine"


def test_a_second_writer_is_refused():
    with write_output_file(Path("page")) as staged_file:
        staged_file.write_text("first")
        with pytest.raises(TinyGPTError, match="Another process is writing page"):
            write_text("page", "second")
    assert Path("page").read_text() == "first"


def test_removing_the_lock_file_preserves_mutual_exclusion():
    counter_file = Path("counter")
    counter_file.write_text("0")

    def increment_counter(_):
        with hold_lock(Path("lock")):
            counter_file.write_text(str(int(counter_file.read_text()) + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(200)))
    assert counter_file.read_text() == "200" and os.listdir() == ["counter"]


@pytest.mark.parametrize("failing_index", range(3))
def test_a_cache_entry_killed_at_any_rename_is_rebuilt(monkeypatch, failing_index):
    monkeypatch.setenv("TINYGPT_CACHE", "cache")
    name = make_entry_name("tokens", 1)
    real_replace = os.replace
    call_indices = itertools.count()

    def write_entry(directory):
        assert not (get_cache_directory() / name).exists()
        assert os.name == "nt" or directory.stat().st_mode & 0o077 == 0
        for file_name in ("train", "val"):
            (directory / file_name).write_text(file_name)

    def fail_once(source, target):
        if next(call_indices) == failing_index:
            shutil.copytree("cache", "killed")  # the state that a kill would leave
            raise OSError(28, "No space left on device")
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", fail_once)
    with pytest.raises(TinyGPTError, match="Cannot write in the cache.*No space left"):
        get_or_create_entry(name, write_entry)
    for cache_directory in ("cache", "killed"):
        monkeypatch.setenv("TINYGPT_CACHE", cache_directory)
        assert not is_cached(name)
        assert list_files(get_or_create_entry(name, write_entry)) == ["sizes.json", "train", "val"]
        assert is_cached(name) and os.listdir(cache_directory) == [name]


def test_concurrent_cache_misses_create_the_entry_once(monkeypatch):
    monkeypatch.setenv("TINYGPT_CACHE", "cache")
    name = make_entry_name("tokens", 1)
    staging_directories = []
    with ThreadPoolExecutor(4) as executor:
        results = set(executor.map(lambda _: get_or_create_entry(name, staging_directories.append), range(40)))
    assert len(staging_directories) == 1 and results == {Path("cache", name)}
