"""The report of `tinygpt check`. It is meant for public bug reports, so it contains no user name, host name or path."""

import importlib.metadata
import io
import os
import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch

from tinygpt.console import format_quantity
from tinygpt.errors import Interrupted, summarize_error
from tinygpt.resources import get_cpu_count, get_total_memory

PACKAGES = ("tinygpt", "torch", "transformers", "tokenizers", "accelerate", "peft", "numpy", "llvmlite")
CPU_FEATURES = ("avx2", "avx512_f", "avx512_bf16", "amx_bf16", "neon", "sve", "bf16")
_PATH_PATTERN = re.compile(
    r"""(?<=['"])(?:<path>|[A-Za-z]:|~)?[\\/][^'"]+"""  # a quoted path, which may contain spaces
    r"""|(?:<path>|(?<![\w/:])(?:[A-Za-z]:|~)?[\\/](?=\S))[^\s'"]*"""
)


class CheckFailedError(Exception):
    """A check completed, but its result differs from the reference."""


class Report:
    def __init__(self, on_line: Callable[[str], Any] | None = None) -> None:
        self.lines: list[str] = []
        self.failures: list[str] = []  # the names of the failed checks
        self._on_line = on_line

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        return "\n".join(self.lines)

    def add_line(self, line: str) -> None:
        self.lines.append(line)
        if self._on_line:
            self._on_line(line)

    def run_check(self, name: str, check: Callable[[], str]) -> bool:
        """Call `check`, add a line with its result or its exception, and return whether it passed."""
        try:
            with redirect_stderr(io.StringIO()):  # discards the training log
                detail = check()
            status = "ok"
        except Interrupted:  # its message says that the run can be resumed, but the run is temporary
            raise KeyboardInterrupt from None
        except Exception as error:
            status = "FAILED"
            detail = _describe_error(error)
            self.failures.append(name)
        self.add_line(f"{status:7} {name:25} {detail}")
        return status == "ok"

    def skip_check(self, name: str, reason: str) -> None:
        self.add_line(f"{'skipped':7} {name:25} {reason}")


def _describe_error(error: Exception) -> str:
    if isinstance(error, CheckFailedError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = summarize_error(Exception(redact_paths(str(error))))
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {text}"


def redact_paths(text: str) -> str:
    """Replace paths with <path>. Known directories come first, since the pattern stops at a space in a user name."""
    directories = {tempfile.gettempdir(), os.path.expanduser("~"), os.getcwd(), sys.prefix}
    for directory in sorted(directories, key=len, reverse=True):
        if Path(directory).name:  # not the root
            text = text.replace(directory, "<path>").replace(repr(directory)[1:-1], "<path>")
    return _PATH_PATTERN.sub("<path>", text)


def describe_machine(devices: list[torch.device]) -> Iterator[str]:
    versions = {"python": platform.python_version()} | dict.fromkeys(PACKAGES, "missing")
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    yield ", ".join(f"{name} {version}" for name, version in versions.items())
    yield f"{platform.platform()}, {format_quantity(get_total_memory(), 'B')} of memory"
    for device in devices:
        yield f"{device.type}: {_describe_device(device)}"


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        memory = format_quantity(properties.total_memory, "B")
        description = f"{properties.name}, {memory}, capability {properties.major}.{properties.minor}"
        return f"{torch.cuda.device_count()} x {description}, CUDA {torch.version.cuda}"
    if device.type == "mps":
        return f"{format_quantity(torch.mps.recommended_max_memory(), 'B')} recommended maximum memory"
    capabilities = torch.cpu.get_capabilities()
    features = " ".join(name for name in CPU_FEATURES if capabilities.get(name)) or "no SIMD"
    return (
        f"{capabilities.get('cpu_name') or platform.machine()} ({features}), torch uses "
        f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} of {get_cpu_count()} threads"
    )
