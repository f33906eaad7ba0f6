"""The single owner of a run's paths and its lock.

Every file is written to a staging directory and then renamed, in an order that makes a kill at any moment harmless:
the record and the tokenizer come first, a checkpoint precedes the first weights, and checkpoints are removed last.
"""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError
from tinygpt.storage.atomic import (
    commit_files,
    compute_checksum,
    list_files,
    read_json,
    remove_file,
    stage_files,
    write_json,
)
from tinygpt.storage.locks import LEASE_SUFFIX, HeldLock, hold_lock
from tinygpt.storage.migrations import FORMAT_VERSION, RELEASED_CODE_FILES, migrate_record
from tinygpt.storage.model_files import CHAT_TEMPLATES_DIRECTORY, PUBLISHED_FILES, WEIGHTS_FILE, read_fields

SINGLE_FILE_SUFFIX = ".safetensors"
SHARDED_SUFFIX = ".shards"  # a directory
CORRUPT_SUFFIX = ".damaged"
_RECORD_FILE = Path("checkpoints", "run.json")
_LOCK_FILE = Path("checkpoints", "tinygpt.lock")
_METRICS_FILE = "metrics.jsonl"
_CHECKPOINT_STEM_PATTERN = re.compile(r"step-\d{10}-[0-9a-f]{16}")
_STANDARD_FILES = {*PUBLISHED_FILES, _METRICS_FILE, *RELEASED_CODE_FILES}
_MAX_PREVIOUS_SCORES = 8


def contains_model_or_run(directory: Path) -> bool:
    return any(os.path.exists(directory / name) for name in (_RECORD_FILE, _LOCK_FILE, WEIGHTS_FILE))


def remove_checkpoint(path: Path) -> None:
    """Remove a single-file or a sharded checkpoint, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        remove_file(path)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights_path = path / WEIGHTS_FILE
        self.metrics_path = path / _METRICS_FILE
        self.log_directory = path / "logs"
        self.checkpoint_directory = path / "checkpoints"
        self._record_path = path / _RECORD_FILE
        self._scores_path = self.checkpoint_directory / "best.json"
        self._manifest_path = self.checkpoint_directory / "files.json"  # the run's files, with their checksums
        self._manifest_mutex = threading.Lock()
        self._background_staging_directory = self.checkpoint_directory / "unfinished-background"
        self._reported_edits: set[str] = set()
        self._lock: HeldLock | None = None

    def require_empty_or_run(self) -> None:
        """Raise if the path has any content that is not a run's."""
        if not self.path.exists() or self._record_path.exists():
            return
        if not self.path.is_dir():
            raise TinyGPTError(f"--out {self.path} is a file. It must be a directory.")
        lock_names = (_LOCK_FILE.name, _LOCK_FILE.stem + LEASE_SUFFIX)
        ignored_names = {".DS_Store", "checkpoints", f"{_RECORD_FILE.name}.partial", *lock_names}
        if any(path.name not in ignored_names for path in self.path.rglob("*")):
            raise TinyGPTError(
                f"{self.path} is not empty and is not a TinyGPT run, so not even --overwrite replaces it. "
                "Choose another --out."
            )

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other training processes. A killed process does not keep the lock."""
        conflict_message = f"Another process is training in {self.path}. Stop it, or choose another --out."
        with hold_lock(self.path / _LOCK_FILE, conflict_message) as self._lock:
            try:
                yield
            finally:
                self._lock = None

    def list_checkpoints(self) -> list[Path]:
        """Return the single-file and the sharded checkpoints, newest first."""
        return sorted(self._find_checkpoints(SINGLE_FILE_SUFFIX, SHARDED_SUFFIX), reverse=True)

    def _find_checkpoints(self, *suffixes: str) -> list[Path]:
        paths = self.checkpoint_directory.glob("step-*")
        return [path for path in paths if path.suffix in suffixes and _CHECKPOINT_STEM_PATTERN.fullmatch(path.stem)]

    def read_record(self) -> dict[str, Any] | None:
        """Return run.json in the current format, or None if the directory has no training results."""
        # The user may have renamed the weights file.
        had_model = self._scores_path.exists() or "result" in read_fields(self._record_path)
        if not (had_model or self.weights_path.exists() or self.list_checkpoints()):
            return None
        try:
            record = read_json(self._record_path)
            version = record["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self.create_corruption_error(f"{_RECORD_FILE.as_posix()} cannot be read") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise TinyGPTError(f"{self.path} has format {version}, which needs a newer TinyGPT. Upgrade to continue.")
        return migrate_record(record, self.read_best_score)

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self._record_path, record)

    def create_corruption_error(self, reason: str) -> TinyGPTError:
        message = f"The run in {self.path} is damaged: {reason}. To start again, give --overwrite."
        if self.weights_path.exists():
            message += f" To continue from its best model, give --from {self.path} and another --out."
        return TinyGPTError(message)

    def clear(self) -> None:
        """Remove the files that a run wrote, and keep those that the user added."""
        if edited_names := self._find_edited_files(list_files(self.path)):
            raise TinyGPTError(
                f"--overwrite does not remove files that were edited after the run in {self.path} wrote them: "
                f"{', '.join(edited_names)}. Move or delete them, or choose another --out."
            )
        for checkpoint in (*self._find_checkpoints(CORRUPT_SUFFIX), *self.list_checkpoints()):
            remove_checkpoint(checkpoint)
        tensorboard_directory = self.log_directory / "tinygpt"
        names = _STANDARD_FILES | (read_fields(self._manifest_path).keys() & list_files(self.path))
        paths = [*tensorboard_directory.glob("events.out.tfevents.*"), *(self.path / name for name in names)]
        for path in (*paths, self._scores_path, self._manifest_path):
            remove_file(path)
        for directory in (tensorboard_directory, self.log_directory, self.path / CHAT_TEMPLATES_DIRECTORY):
            with suppress(OSError):
                directory.rmdir()  # only if it is empty

    def remove_background_staging(self) -> None:
        """Remove what a kill left of a background save, since this run may not use that staging directory."""
        shutil.rmtree(self._background_staging_directory, ignore_errors=True)

    def stage_files(self, in_background: bool = False) -> AbstractContextManager[Path]:
        """The thread that writes sharded checkpoints has its own staging directory, selected by `in_background`."""
        if self._lock:
            self._lock.raise_if_lost()
        if in_background:
            return stage_files(self._background_staging_directory, self.path)
        return stage_files(self.checkpoint_directory / "unfinished", self.path)

    def save_files(
        self, write: Callable[[Path], Any], score: dict[str, Any] | None = None, in_background: bool = False
    ) -> None:
        """Commit the files that `write(directory)` creates. The weights go last, so their presence implies the rest."""
        with self.stage_files(in_background) as staging_directory:
            write(staging_directory)
            if (staging_directory / WEIGHTS_FILE).exists():
                self._record_score(compute_checksum(staging_directory / WEIGHTS_FILE), score)
            for name in self._find_edited_files(list_files(staging_directory)):
                (staging_directory / name).unlink()
                if name not in self._reported_edits:
                    log_message(f"{self.path / name} has been edited, so this run no longer updates it.")
                    self._reported_edits.add(name)
            self._record_checksums(staging_directory)
            commit_files(staging_directory, self.path, last=WEIGHTS_FILE)

    def _record_score(self, weights_checksum: str, score: dict[str, Any] | None) -> None:
        """Key the scores by the weights' checksum, so that whichever version a kill leaves has its own score."""
        previous_scores = list(read_fields(self._scores_path).items())[-_MAX_PREVIOUS_SCORES:]
        write_json(self._scores_path, dict(previous_scores) | {weights_checksum: score})

    def _record_checksums(self, staging_directory: Path) -> None:
        """List each staged file with its old and its new checksum, since a kill may leave either version."""
        entries = {}
        for name in list_files(staging_directory):
            is_editable = not name.endswith(".safetensors") and name != _METRICS_FILE
            versions = [path for path in (self.path / name, staging_directory / name) if path.is_file()]
            entries[name] = [compute_checksum(path) for path in versions] if is_editable else None
        with self._manifest_mutex:
            write_json(self._manifest_path, read_fields(self._manifest_path) | entries)

    def _find_edited_files(self, names: Iterable[str]) -> list[str]:
        """Return the files that match none of their recorded checksums. A file without any counts as unedited."""
        manifest = read_fields(self._manifest_path)
        recorded_names = [name for name in names if manifest.get(name) and (self.path / name).is_file()]
        return [name for name in recorded_names if compute_checksum(self.path / name) not in manifest[name]]

    def read_best_score(self) -> dict[str, Any] | None:
        """Return the validation score of the saved weights."""
        if not self.weights_path.exists():
            return None
        return read_fields(self._scores_path).get(compute_checksum(self.weights_path))
