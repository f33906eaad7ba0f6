"""The atomic-write protocol: a kill, a power failure or a full disk leaves either the old file or the new one.

Runs, exports and cache entries are all written in the same way:

    with hold_lock(lock_file, conflict_message), stage_files(staging_directory, output_directory):
        ...  # write into staging_directory
        commit_files(staging_directory, output_directory, last=name)
"""

import hashlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tinygpt.errors import TinyGPTError, describe_system_error, is_system_error

IS_WINDOWS = sys.platform == "win32"
RETRY_DELAYS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
PENDING_DELETE_SUFFIX = ".tinygpt-in-use"  # marks a memory-mapped file that Windows cannot delete yet
CHECKSUM_LENGTH = 16  # hexadecimal digits


@contextmanager
def stage_files(staging_directory: Path, destination: Path | None = None, mode: int = 0o777) -> Iterator[Path]:
    """Yield an empty `staging_directory` with permissions `mode`, and remove it on exit.

    It must be on the same file system as the output, and have a fixed name under the caller's lock, so that the next
    process removes what a killed one left. A system error is reported as a failure to save `destination`, if given.
    """
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        staging_directory.mkdir(mode)
        yield staging_directory
    except Exception as error:
        if destination is None or not is_system_error(error) or isinstance(error, BrokenPipeError):
            raise
        raise TinyGPTError(
            f"Cannot save {destination}: {describe_system_error(error)}. "
            "Previously saved files are intact. Fix the cause, then run the same command again."
        ) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def commit_files(staging_directory: Path, output_directory: Path, last: str | None = None) -> None:
    """Commit each staged file. The file named `last` is committed last, so its presence implies all the others."""
    for name in sorted(list_files(staging_directory), key=lambda name: name == last):
        commit_file(staging_directory / name, output_directory / name)


def commit_file(staged_file: Path, target: Path) -> None:
    """Fsync `staged_file`, give it the default permissions, and rename it to `target`."""
    fsync_file(staged_file)
    apply_umask(staged_file)
    target.parent.mkdir(exist_ok=True)
    replace_file(staged_file, target)


def write_json(target: Path, value: Any) -> None:
    """Replace one JSON file atomically."""
    partial_file = target.with_name(f"{target.name}.partial")
    try:
        partial_file.write_text(json.dumps(value, indent=2), newline="\n")
        fsync_file(partial_file)
        replace_file(partial_file, target)
    finally:
        partial_file.unlink(missing_ok=True)


def read_json(file: Path) -> Any:
    return json.loads(file.read_bytes())


def list_files(directory: Path) -> list[str]:
    """Return relative file paths, recursively and sorted."""
    return sorted(file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file())


def compute_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:CHECKSUM_LENGTH]


def fsync_file(file: Path) -> None:
    with _retry_on_windows(lambda: file.open("rb+")) as stream:
        os.fsync(stream.fileno())


def apply_umask(file: Path) -> None:
    """Give `file` the mode of a newly created file, since safetensors writes with mode 0600.

    The mode is copied from a probe file, because `os.umask` cannot read the mask without changing it.
    """
    probe_file = file.with_name(f".{uuid.uuid4().hex}")
    probe_file.touch()
    with suppress(OSError):  # some file systems have no permission bits
        shutil.copymode(probe_file, file)
    remove_file(probe_file)


def replace_file(source: Path, target: Path) -> None:
    """Call `os.replace`, handling Windows, where it fails while either file is open or `target` is memory-mapped."""
    try:
        os.replace(source, target)
    except PermissionError:
        if not IS_WINDOWS or target.is_dir():
            raise
        _retry_on_windows(lambda: _replace_mapped_file(source, target))
    _remove_marked_files(target.parent)


def remove_file(file: Path) -> None:
    """Remove `file` if it exists. On Windows it is renamed first, since a memory-mapped file would keep its name."""
    if IS_WINDOWS and file.is_file():
        _retry_on_windows(lambda: _mark_for_deletion(file))
    else:
        file.unlink(missing_ok=True)
    _remove_marked_files(file.parent)


def _retry_on_windows[Result](operation: Callable[[], Result]) -> Result:
    """Retry on `PermissionError`: a virus scanner, a backup or a model loader may have the file open briefly."""
    if IS_WINDOWS:
        for delay_seconds in RETRY_DELAYS_SECONDS:
            with suppress(PermissionError):
                return operation()
            time.sleep(delay_seconds)
    return operation()


def _replace_mapped_file(source: Path, target: Path) -> None:
    previous_file = _mark_for_deletion(target) if target.exists() else None
    try:
        os.replace(source, target)
    except BaseException:
        if previous_file:
            previous_file.rename(target)
        raise


def _mark_for_deletion(file: Path) -> Path:
    """Rename `file` to a hidden name, which Windows allows even while it is memory-mapped."""
    return file.rename(file.with_name(f".{uuid.uuid4().hex}{PENDING_DELETE_SUFFIX}"))


def _remove_marked_files(directory: Path) -> None:
    if not IS_WINDOWS:
        return
    for file in directory.glob(f".*{PENDING_DELETE_SUFFIX}"):
        with suppress(OSError):
            file.unlink()
