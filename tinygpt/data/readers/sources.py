"""Resolution of the data arguments (files, directories, globs and Hub names) to a list of sources."""

import glob
import mimetypes
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from tinygpt.console import log_message
from tinygpt.data.readers.formats import FORMATS_BY_SUFFIX
from tinygpt.data.readers.text import get_format_suffix, open_bytes
from tinygpt.errors import TinyGPTError
from tinygpt.storage.model_names import is_hub_name
from tinygpt.storage.run_directory import contains_model_or_run

MAX_PATH_LENGTH = 4096
MAX_PATH_DEPTH = 100
MAX_HUB_NAME_LENGTH = 200
MAX_LISTED_SOURCES = 5
MAX_RUN_FILE_DEPTH = 3  # directory levels between a run directory and its files
SNIFF_BYTES = 8192
_BINARY_MIME_PREFIXES = ("image/", "audio/", "video/mp", "font/", "application/postscript")
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "__pycache__")
_SYSTEM_FILE_NAMES = ("desktop.ini", "thumbs.db")

type FileIdentity = tuple[int, int | Path]


class DiscoveredFile(Path):
    """A file from a directory, a glob or an archive. Unlike a file that the user named, it may be skipped."""


@dataclass
class Sources:
    files: list[Path] = field(default_factory=list)
    hub_names: list[str] = field(default_factory=list)
    skipped_paths: list[Path] = field(default_factory=list)


def find_sources(names: Sequence[str], excluded_files: Sequence[Path] = ()) -> Sources:
    """Return each source once, in an order that does not depend on the operating system."""
    if not names:
        raise TinyGPTError("No data was given.")
    sources = Sources()
    excluded_identities = set(map(_get_file_identity, excluded_files))
    seen_identities: set[FileIdentity] = set()
    repeated_names: list[str] = []
    for name in names:
        files = _find_local_files(name, sources.skipped_paths)
        if files is None:
            _check_hub_name(name)
            if name in sources.hub_names:
                repeated_names.append(name)
            else:
                sources.hub_names.append(name)
            continue
        for file in dict.fromkeys(files):  # the glob ** matches both a directory and its files
            identity = _get_file_identity(file)
            if identity in seen_identities:
                repeated_names.append(str(file))
            elif identity not in excluded_identities:
                seen_identities.add(identity)
                sources.files.append(file)
    if repeated_names:
        _report_repeated_sources(list(dict.fromkeys(repeated_names)))
    skipped_paths = dict.fromkeys(sources.skipped_paths)
    sources.skipped_paths = [path for path in skipped_paths if skipped_paths.keys().isdisjoint(path.parents)]
    if not sources.files and not sources.hub_names:
        qualifier = " besides the validation data" if excluded_files else ""
        raise TinyGPTError(f"There is no text file, document or table in {', '.join(names)}{qualifier}.")
    return sources


def _find_local_files(name: str, skipped_paths: list[Path]) -> list[Path] | None:
    """Return the data files of a file, directory or glob, or None if `name` matches no path."""
    if len(name) > MAX_PATH_LENGTH or name.count("/") > MAX_PATH_DEPTH or "\0" in name:
        raise TinyGPTError(f"{name[:60]!r}... is not a path. If it is the text itself, save it to a file.")
    if not name:
        return None
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return [path]
    if path.is_dir():
        return list(walk_directory(path, skipped_paths))
    if path.exists():
        raise TinyGPTError(f"{name} is a pipe or a device. Data is read more than once, so save it to a file.")
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=lambda match: match.parts)
    if not matches:
        return None
    return [file for match in matches for file in _expand_glob_match(match, skipped_paths)]


def _check_hub_name(name: str) -> None:
    if "/" not in name or len(name) > MAX_HUB_NAME_LENGTH or not is_hub_name(name):
        displayed_name = repr(name) if len(name) <= 300 else f"{name[:60]!r}..."
        raise TinyGPTError(f"{displayed_name} does not exist: no file or directory has that name or matches it.")


def _report_repeated_sources(names: list[str]) -> None:
    if len(names) > MAX_LISTED_SOURCES:
        names = [*names[:MAX_LISTED_SOURCES], f"and {len(names) - MAX_LISTED_SOURCES:,} more"]
    log_message(f"Listed or linked more than once, but read once: {', '.join(names)}")


def _get_file_identity(file: Path) -> FileIdentity:
    status = file.stat()
    return status.st_dev, status.st_ino or file.resolve()  # some file systems report inode 0 for every file


def _expand_glob_match(path: Path, skipped_paths: list[Path]) -> Iterator[Path]:
    """Yield the data files of `path`. A glob such as ** also matches the outputs in run directories: skip those."""
    ancestors = path.parents[:-1][:MAX_RUN_FILE_DEPTH]
    if any(map(contains_model_or_run, (path, *ancestors))):
        skipped_paths.append(path)
    else:
        yield from _expand_path(path, skipped_paths, ())


def walk_directory(directory: Path, skipped_paths: list[Path], ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the data files recursively, sorted by name, and append all other entries to `skipped_paths`."""
    is_symlink_cycle = directory.resolve() in ancestors
    if is_symlink_cycle or contains_model_or_run(directory):
        skipped_paths.append(directory)
        return
    ancestors = (*ancestors, directory.resolve())
    for name in sorted(os.listdir(directory)):
        if name.startswith(_HIDDEN_PREFIXES) or name.lower() in _SYSTEM_FILE_NAMES:
            skipped_paths.append(directory / name)
        else:
            yield from _expand_path(directory / name, skipped_paths, ancestors)


def _expand_path(path: Path, skipped_paths: list[Path], ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_dir():
        yield from walk_directory(path, skipped_paths, ancestors)
    elif path.is_file() and _is_data_file(path):
        yield DiscoveredFile(path)
    else:
        skipped_paths.append(path)


def _is_data_file(file: Path) -> bool:
    """Accept every registered suffix, so that a corrupt file raises later. Accept other files if they are text."""
    if get_format_suffix(file) in FORMATS_BY_SUFFIX:
        return True
    if file.name.endswith("Modelfile"):  # written by the GGUF export
        return False
    mime_type = mimetypes.guess_type(file.name)[0] or ""
    if mime_type.startswith(_BINARY_MIME_PREFIXES):
        return False
    with open_bytes(file) as stream:
        prefix = stream.read(SNIFF_BYTES)
    if mime_type in ("text/css", "text/javascript") and file.parent.name.endswith("_files"):
        return False  # an asset of a page that a browser saved
    return "\0" not in webencodings.decode(prefix, "utf-8")[0]
