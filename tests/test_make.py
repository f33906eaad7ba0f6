"""make.py, with `subprocess.run` mocked to record the commands."""

import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT

PROJECT_INSTALL = "-m pip install -e .[test,lint]"


@pytest.fixture
def run_make(monkeypatch):
    for name in ("make.py", "pyproject.toml"):
        (ROOT / name).copy(name)
    monkeypatch.delenv("TORCH_BACKEND", raising=False)
    monkeypatch.setattr("venv.create", lambda directory, **_: directory.mkdir(exist_ok=True))

    def run_target(target, system="linux", has_gpu=False, failing_commands=("find_spec",)):
        commands = []

        def record_command(command, **_):
            commands.append(" ".join(command[1:]))
            return SimpleNamespace(returncode=int(any(fragment in commands[-1] for fragment in failing_commands)))

        module_globals = runpy.run_path("make.py")["main"].__globals__
        module_globals |= {"has_nvidia_gpu": lambda: has_gpu, "SYSTEM": system}
        monkeypatch.setattr(subprocess, "run", record_command)
        module_globals["main"]([target])
        return commands

    return run_target


@pytest.mark.parametrize(
    ("system", "has_gpu", "backend"),
    [
        ("linux", False, "cpu"),
        ("linux", True, None),
        ("win32", False, None),
        ("win32", True, "auto"),
        ("darwin", False, None),
    ],
)
def test_torch_build_matches_the_platform(run_make, system, has_gpu, backend):
    commands = run_make("demo", system, has_gpu)
    requested = [line.split("--torch-backend ")[1].split(">=")[0] for line in commands if "--torch-backend" in line]
    assert requested == ([f"{backend} torch"] if backend else [])
    assert commands[-2:] == [PROJECT_INSTALL, "-m tinygpt demo"]
    assert run_make("test") == ["-m pytest --numprocesses 2"]  # nothing is installed twice


@pytest.mark.parametrize("step", ["install uv", "--torch-backend"])
def test_install_continues_if_the_cpu_build_is_unavailable(run_make, step):
    assert run_make("test", failing_commands=("find_spec", step))[-2:] == [
        PROJECT_INSTALL,
        "-m pytest --numprocesses 2",
    ]


def test_installed_torch_is_not_replaced(run_make):
    assert not any("uv" in command for command in run_make("test", failing_commands=()))


def test_failed_install_exits_and_is_retried(run_make):
    with pytest.raises(SystemExit, match="1"):
        run_make("test", failing_commands=(PROJECT_INSTALL,))
    assert not Path(".venv/installed").exists() and PROJECT_INSTALL in run_make("test")
