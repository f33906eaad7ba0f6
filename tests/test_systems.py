"""Platform differences: Windows file sharing, CPU instruction sets, and wheel availability."""

import os
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT, read_directory_files, run_python

from tinygpt.console import open_progress_bar
from tinygpt.storage import atomic


@pytest.fixture
def files_in_use(monkeypatch):
    """Emulate Windows sharing violations in `os`. Return the set of (inode, "open" or "mapped") pairs in use."""
    in_use = set()

    def deny_if_in_use(function, *denied_uses):
        def call_or_deny(*paths):
            for path, uses in zip(paths, denied_uses, strict=True):
                if os.path.exists(path) and any((os.stat(path).st_ino, use) in in_use for use in uses):
                    raise PermissionError(13, "Access is denied", os.fspath(path))
            return function(*paths)

        return lambda *paths, **options: function(*paths, **options) if options else call_or_deny(*paths)

    if sys.platform != "win32":
        monkeypatch.setattr(atomic, "IS_WINDOWS", True)
        monkeypatch.setattr(os, "replace", deny_if_in_use(os.replace, ["open"], ["open", "mapped"]))
        monkeypatch.setattr(os, "rename", deny_if_in_use(os.rename, ["open"], ["open", "mapped"]))
        monkeypatch.setattr(os, "unlink", deny_if_in_use(os.unlink, ["open", "mapped"]))
    Path("model").write_text("old")
    Path("staged").write_text("new")
    return in_use


def hold_file(in_use, name, use):
    """Open or memory-map the file as another process would, and return a function that releases it."""
    key = os.stat(name).st_ino, use
    handles = []
    if use == "open":
        handles.append(open(name, "rb"))  # noqa: SIM115
    else:
        handles.append(torch.from_file(name, size=3, dtype=torch.uint8))  # as safetensors maps it
    in_use.add(key)

    def release():
        handle = handles.pop()  # a mapping ends with its last reference
        if use == "open":
            handle.close()
        in_use.remove(key)

    return release


def test_mapped_file_is_replaced_or_removed_without_leftovers(files_in_use):
    release = hold_file(files_in_use, "model", "mapped")
    atomic.commit_file(Path("staged"), Path("model"))
    assert Path("model").read_text() == "new"
    release()
    release = hold_file(files_in_use, "model", "mapped")
    atomic.remove_file(Path("model"))
    assert not Path("model").exists()
    release()
    atomic.write_json(Path("next"), 1)
    assert os.listdir() == ["next"]


@pytest.mark.parametrize("name", ["model", "staged"])
def test_replace_is_retried_until_the_file_is_closed(files_in_use, monkeypatch, name):
    release = hold_file(files_in_use, name, "open")
    monkeypatch.setattr(atomic.time, "sleep", lambda _: release())
    atomic.commit_file(Path("staged"), Path("model"))
    assert read_directory_files(".") == {Path("model"): b"new"}


@pytest.mark.parametrize("name", ["model", "staged"])
def test_replace_fails_without_data_loss_if_the_file_stays_open(files_in_use, monkeypatch, name):
    release = hold_file(files_in_use, name, "open")
    expected = read_directory_files(".")
    monkeypatch.setattr(atomic, "RETRY_DELAYS_SECONDS", (0, 0))
    with pytest.raises(PermissionError):
        atomic.commit_file(Path("staged"), Path("model"))
    release()
    assert read_directory_files(".") == expected


def test_progress_bar_works_without_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    with open_progress_bar("Training") as update:
        update(0.5, "")


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("darwin", "arm64", True),
        ("win32", "AMD64", True),
        ("linux", "riscv64", False),
        ("darwin", "x86_64", False),
        ("win32", "ARM64", False),
    ],
)
def test_llvmlite_is_required_only_where_it_has_a_wheel(system, machine, has_wheel):
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    markers = [requirement.marker for requirement in requirements if requirement.name == "llvmlite"]
    environment = {"sys_platform": system, "platform_machine": machine}
    assert any(marker.evaluate(environment) for marker in markers) == has_wheel


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
def test_training_and_kernels_are_correct_when_limited_to_avx2():
    """Most laptops have no AVX-512. Each library reads its own setting at import."""
    env = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    program = "import tinygpt.cli, tinygpt.kernels.simd as simd; assert simd.LANES == 8; tinygpt.cli.main()"
    stdout, _ = run_python("-c", program, "check", "--device", "cpu", env=env)
    assert "torch uses AVX2" in stdout and "int16 fused resuming" in stdout and "optimize int8" in stdout
    assert "skipped" not in stdout
