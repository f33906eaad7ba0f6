"""Usage: `python make.py demo|check|test|lint`. Installs TinyGPT in .venv, then runs the target without `make`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

SYSTEM = sys.platform
ROOT = Path(__file__).resolve().parent
PYPROJECT_PATH = ROOT / "pyproject.toml"
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if SYSTEM == "win32" else "bin/python")
TARGETS = {
    "demo": ["tinygpt demo"],
    "check": ["tinygpt check"],
    "test": ["pytest --numprocesses 2"],
    "lint": ["ruff check .", "ruff format --check .", "mypy"],
}


def run_python(*arguments: str) -> int:
    return subprocess.run([PYTHON, *arguments], cwd=ROOT).returncode


def has_nvidia_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) or Path("/proc/driver/nvidia").exists()


def select_torch_backend() -> str | None:
    """Return uv's --torch-backend value, or None for pip's default build, which TORCH_BACKEND=default forces."""
    if requested_backend := os.environ.get("TORCH_BACKEND"):
        return None if requested_backend == "default" else requested_backend
    if SYSTEM == "linux" and not has_nvidia_gpu():
        return "cpu"  # the default build includes several GB of CUDA libraries
    if SYSTEM == "win32" and has_nvidia_gpu():
        return "auto"  # the default build has no CUDA support
    return None


def install_torch() -> None:
    """Install torch without its dependencies, if it is missing. On failure, pip later installs the default build."""
    has_torch = not run_python("-c", "import importlib.util as util; raise SystemExit(not util.find_spec('torch'))")
    backend = select_torch_backend()
    if has_torch or not backend:
        return
    requirement = re.findall(r'"(torch>=[\d.]+)"', PYPROJECT_PATH.read_text())[0]
    options = "--no-deps", "--python", str(PYTHON), "--torch-backend", backend
    if run_python("-m", "pip", "install", "uv") or run_python("-m", "uv", "pip", "install", *options, requirement):
        print(f"Cannot install torch with --torch-backend {backend}. Falling back to pip's default build.", flush=True)


def install_project() -> None:
    stamp_file = VENV / "installed"
    if stamp_file.exists() and stamp_file.stat().st_mtime >= PYPROJECT_PATH.stat().st_mtime:
        return
    if sys.version_info < (3, 15):
        sys.exit(f"TinyGPT needs Python 3.15 or newer, and {sys.executable} is {sys.version.split()[0]}.")
    venv.create(VENV, with_pip=True, symlinks=SYSTEM != "win32")
    install_torch()
    if exit_status := run_python("-m", "pip", "install", "-e", ".[test,lint]"):
        sys.exit(exit_status)
    stamp_file.touch()


def main(arguments: list[str]) -> None:
    if not arguments or not TARGETS.keys() >= set(arguments):
        sys.exit(f"Specify one or more targets: {', '.join(TARGETS)}.")
    install_project()
    for target in arguments:
        for command in TARGETS[target]:
            if exit_status := run_python("-m", *command.split()):
                sys.exit(exit_status)


if __name__ == "__main__":
    main(sys.argv[1:])
