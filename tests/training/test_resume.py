"""Interrupting, killing and resuming a run in one process."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import (
    TINY_OPTIONS,
    build_flags,
    patch_step_hook,
    read_directory_files,
    read_run_metrics,
    run_python,
    start_python,
    wait_for_exit,
    wait_until,
)
from training_support import OPTIONS, train_until_interrupted

import tinygpt
from tinygpt import TinyGPTError
from tinygpt.training.runtime import checkpoint_files

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


class Killed(BaseException):
    """Simulates SIGKILL: no `except Exception` handles it."""


def raise_killed(*_arguments):
    raise Killed


def read_model_bytes(run_directory):
    return Path(run_directory, "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def uninterrupted_run(text_file, tmp_path_factory):
    return tinygpt.train(
        text_file, out=tmp_path_factory.mktemp("runs") / "uninterrupted", **OPTIONS | {"save_every": None}
    )


def test_resumed_run_reports_its_step_and_matches_uninterrupted_run(text_file, uninterrupted_run, capsys, monkeypatch):
    for step in (1, 6, 10):
        train_until_interrupted(text_file, step)
        assert tinygpt.load("run").config.vocab_size == 400
    assert len(list(Path("run/checkpoints").glob("step-*"))) == 2
    shutil.move("run", "moved")
    monkeypatch.setenv("TINYGPT_CACHE", str(Path("empty cache").absolute()))
    assert read_model_bytes(tinygpt.train(text_file, out="moved", **OPTIONS)) == read_model_bytes(uninterrupted_run)
    assert "from step 10" in capsys.readouterr().err
    assert [record | {"seconds": 0} for record in read_run_metrics("moved")] == [
        record | {"seconds": 0} for record in read_run_metrics(uninterrupted_run)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"steps": 1}, {"steps": 3, "save_every": 1}])
def test_run_resumes_after_kill_before_each_rename(text_file, monkeypatch, options):
    real_replace = os.replace
    renames_until_kill = 0
    options = OPTIONS | options

    def replace(source, target):
        nonlocal renames_until_kill
        if Path(target).parts[0] == "run" and Path(target).suffix != ".py":  # all code files are saved the same way
            renames_until_kill -= 1
        if renames_until_kill == 0:
            renames_until_kill = -1
            raise Killed
        real_replace(source, target)

    monkeypatch.setattr("tinygpt.training.runtime.callbacks.plot_loss", lambda *_: None)  # only for speed
    expected = read_model_bytes(tinygpt.train(text_file, out="uninterrupted", **options))
    monkeypatch.setattr(os, "replace", replace)
    for count in itertools.count(1):
        shutil.rmtree("run", ignore_errors=True)
        renames_until_kill = count
        try:
            tinygpt.train(text_file, out="run", **options)
            break
        except Killed:
            if Path("run/model.safetensors").exists():
                tinygpt.load("run")
        assert read_model_bytes(tinygpt.train(text_file, out="run", **options)) == expected
    assert count > 10


@posix_only
@pytest.mark.slow
def test_run_resumes_after_real_signals_and_excludes_second_process(text_file):
    options = OPTIONS | {"steps": 400, "save_every": 20}
    command = ["-m", "tinygpt", "train", text_file, *build_flags(out="run", threads=1, **options)]

    def find_newest_checkpoint():
        return max(Path("run/checkpoints").glob("step-*"), default=None)

    for signal_number, exit_status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9), (signal.SIGINT, 130)):
        previous = find_newest_checkpoint()
        process = start_python(*command)
        wait_until(lambda previous=previous: find_newest_checkpoint() != previous, process)
        process.send_signal(signal.SIGSTOP)  # or it might finish meanwhile
        with pytest.raises(TinyGPTError, match="Another process"):
            tinygpt.train(text_file, out="run", overwrite=True, **options)
        process.send_signal(signal_number)
        process.send_signal(signal.SIGCONT)
        _, stderr = wait_for_exit(process, exit_status)
        assert "Traceback" not in stderr and ("Stopped and saved" in stderr) == (signal_number != signal.SIGKILL)
    reference_process = start_python(*command, "--out", "uninterrupted")
    run_python(*command)
    wait_for_exit(reference_process)
    assert read_model_bytes("run") == read_model_bytes("uninterrupted")


@pytest.mark.slow
def test_timed_run_excludes_interruptions_and_suspensions(text_file, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def advance_clock(step):
        clock[0] += 1000 if step == 30 else 1

    patch_step_hook(monkeypatch, advance_clock)
    options = TINY_OPTIONS | {"steps": None, "minutes": 1}
    train_until_interrupted(text_file, 20, **options)
    clock[0] += 3600
    result = tinygpt.train(text_file, out="run", **options)
    assert "with 0:40 left" in capsys.readouterr().err
    assert 56 <= result.steps <= 61
    assert read_run_metrics(result)[-1]["learning_rate"] < read_run_metrics(result)[0]["learning_rate"] / 10


def test_checkpoints_use_timer_by_default(text_file, monkeypatch):
    monkeypatch.setattr("tinygpt.training.runtime.progress.MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("tinygpt.training.runtime.checkpoint.Checkpointer.save_if_best", raise_killed)
    with pytest.raises(Killed):
        tinygpt.train(text_file, out="run", **TINY_OPTIONS)
    assert list(Path("run/checkpoints").glob("step-0000000001-*")) and tinygpt.load("run")


def test_finished_run_is_not_modified(text_file, uninterrupted_run, capsys):
    def read_mtimes():
        return {file: file.stat().st_mtime_ns for file in uninterrupted_run.folder.rglob("*")}

    mtimes_before = read_mtimes()
    assert tinygpt.train(text_file, out=uninterrupted_run, **OPTIONS) == uninterrupted_run
    assert "nothing was changed" in capsys.readouterr().err and read_mtimes() == mtimes_before


def test_changed_options_or_data_are_reported_and_require_overwrite(text_file):
    shutil.copy(text_file, "book.txt")
    train_until_interrupted("book.txt", 5)
    Path("run/notes.txt").write_text("mine")
    files_before = read_directory_files("run")
    with pytest.raises(TinyGPTError, match="--steps was 12 and is now 13"):
        tinygpt.train("book.txt", out="run", **OPTIONS | {"steps": 13})
    with open("book.txt", "a") as file:
        file.write("more")
    with pytest.raises(TinyGPTError, match="the data has changed"):
        tinygpt.train("book.txt", out="run", **OPTIONS)
    with pytest.raises(TinyGPTError, match="impossible"):
        tinygpt.train("book.txt", out="run", overwrite=True, **OPTIONS | {"heads": 5})
    assert read_directory_files("run") == files_before
    assert tinygpt.train("book.txt", out="run", overwrite=True, **OPTIONS).steps == 12
    assert Path("run/notes.txt").read_text() == "mine"


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)


def test_corrupt_checkpoint_falls_back_to_previous(text_file, uninterrupted_run, capsys):
    train_until_interrupted(text_file, 7)
    flip_bit(max(Path("run/checkpoints").glob("step-*")))
    assert read_model_bytes(tinygpt.train(text_file, out="run", **OPTIONS)) == read_model_bytes(uninterrupted_run)
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("corrupt_part", ["checkpoints", "record", "tokenizer", "format"])
def test_corrupt_run_is_rejected_and_not_modified(text_file, corrupt_part):
    train_until_interrupted(text_file, 7)
    record = Path("run/checkpoints/run.json")
    if corrupt_part == "checkpoints":
        for file in record.parent.glob("step-*"):
            flip_bit(file)
    elif corrupt_part == "format":
        record.write_text(json.dumps({"format": 99}))
    else:
        (record if corrupt_part == "record" else Path("run/tokenizer.json")).write_text("{")
    files_before = read_directory_files("run")
    with pytest.raises(TinyGPTError, match="newer TinyGPT" if corrupt_part == "format" else "damaged.*--overwrite"):
        tinygpt.train(text_file, out="run", **OPTIONS)
    assert read_directory_files("run") == files_before


def test_full_disk_is_reported_and_run_resumes(text_file, uninterrupted_run, monkeypatch):
    def raise_disk_full(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train_until_interrupted(text_file, 5)
    with monkeypatch.context() as patch, pytest.raises(TinyGPTError, match="No space left.*same command"):
        patch.setattr(checkpoint_files, "save_file", raise_disk_full)
        tinygpt.train(text_file, out="run", **OPTIONS)
    assert read_model_bytes(tinygpt.train(text_file, out="run", **OPTIONS)) == read_model_bytes(uninterrupted_run)
