"""The disk cache of corpus statistics, tokenizers, tokens and compiled kernels, keyed by a hash of their inputs."""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

lazy from huggingface_hub.constants import HF_ASSETS_CACHE

from tinygpt.errors import TinyGPTError, is_system_error, summarize_error
from tinygpt.storage.atomic import commit_files, list_files, read_json, stage_files
from tinygpt.storage.locks import hold_lock

VERSION = 3  # increment it when the same inputs would produce different contents
_MANIFEST_FILE = "sizes.json"  # the size of each file in an entry
_HASH_LENGTH = 24
_ENTRY_NAME_PATTERN = re.compile(rf"[\w-]+-[0-9a-f]{{{_HASH_LENGTH}}}")
_OWNER_ONLY_MODE = 0o700


def get_cache_directory() -> Path:
    return Path(os.environ.get("TINYGPT_CACHE") or Path(HF_ASSETS_CACHE, "tinygpt")).expanduser()


def make_entry_name(kind: str, *dependencies: Any) -> str:
    digest = hashlib.sha256(json.dumps([VERSION, *dependencies], default=str).encode()).hexdigest()
    return f"{kind}-{digest[:_HASH_LENGTH]}"


def is_cached(name: str) -> bool:
    """Return whether the entry has a manifest, which is committed last, and every file has its recorded size."""
    entry_directory = get_cache_directory() / name
    try:
        sizes = read_json(entry_directory / _MANIFEST_FILE)
        return all((entry_directory / file_name).stat().st_size == size for file_name, size in sizes.items())
    except OSError, ValueError:
        return False


def get_or_create_entry(name: str, write_files: Callable[[Path], Any]) -> Path:
    """Return the entry's directory. On a cache miss, first call `write_files` with a staging directory."""
    entry_directory = get_cache_directory() / name
    _restrict_permissions()
    if is_cached(name):
        return entry_directory
    with _open_cache_for_writing(), hold_lock(entry_directory.with_suffix(".lock")):
        if not is_cached(name):  # another process may have created it while this one waited
            _create_entry(entry_directory, write_files)
    return entry_directory


def _create_entry(entry_directory: Path, write_files: Callable[[Path], Any]) -> None:
    shutil.rmtree(entry_directory, ignore_errors=True)  # an incomplete or corrupt entry
    with stage_files(entry_directory.with_suffix(".staging"), mode=_OWNER_ONLY_MODE) as staging_directory:
        write_files(staging_directory)
        sizes = {name: (staging_directory / name).stat().st_size for name in list_files(staging_directory)}
        (staging_directory / _MANIFEST_FILE).write_text(json.dumps(sizes))
        entry_directory.mkdir(_OWNER_ONLY_MODE)
        commit_files(staging_directory, entry_directory, last=_MANIFEST_FILE)


@contextmanager
def receive_entry(name: str) -> Iterator[Path]:
    """Yield a directory for the files of an entry that another machine created, and commit them on exit.

    No lock is held during the transfer, because the receiving machines may share one cache.
    """
    with _open_cache_for_writing() as cache_directory, tempfile.TemporaryDirectory(dir=cache_directory) as temporary:
        receive_directory = Path(temporary)
        yield receive_directory

        def move_files(staging_directory: Path) -> None:
            for file in list(receive_directory.iterdir()):
                if file.name != _MANIFEST_FILE:
                    file.rename(staging_directory / file.name)

        get_or_create_entry(name, move_files)


def _restrict_permissions() -> None:
    """Make the cache owner-only, since tokens reveal the user's text.

    If the directory has other uses, as /tmp does, it keeps its mode and the individual entries are restricted.
    """
    cache_directory = get_cache_directory()
    with suppress(OSError):
        children = list(cache_directory.iterdir())
        entries = [path for path in children if _ENTRY_NAME_PATTERN.fullmatch(path.stem)]
        is_shared = len(entries) != len(children) or cache_directory.stat().st_mode & stat.S_ISVTX
        for path in entries if is_shared else [cache_directory]:
            with suppress(OSError):  # owned by another user
                path.chmod(path.stat().st_mode & _OWNER_ONLY_MODE)


@contextmanager
def _open_cache_for_writing() -> Iterator[Path]:
    """Create and yield the cache directory. Explain system errors, except those about files outside the cache."""
    cache_directory = get_cache_directory()
    try:
        cache_directory.mkdir(parents=True, exist_ok=True, mode=_OWNER_ONLY_MODE)
        yield cache_directory
    except Exception as error:
        root = cache_directory.absolute()
        failed_path = Path(str(getattr(error, "filename", None) or root)).absolute()
        is_cache_path = failed_path.is_relative_to(root) or failed_path in root.parents
        if not is_system_error(error) or not is_cache_path:
            raise
        raise TinyGPTError(
            f"Cannot write in the cache, {cache_directory}: {summarize_error(error)}. "
            "Fix the cause, or set the environment variable TINYGPT_CACHE to another directory."
        ) from error
