"""Writing a command's output without replacing a file that TinyGPT did not write, or that was modified since.

A hidden manifest beside the output holds the checksum of each file that was written.
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tinygpt.errors import TinyGPTError
from tinygpt.storage.atomic import (
    commit_file,
    commit_files,
    compute_checksum,
    fsync_file,
    list_files,
    remove_file,
    replace_file,
    stage_files,
    write_json,
)
from tinygpt.storage.locks import hold_lock
from tinygpt.storage.model_files import read_fields


class Output:
    """Files in `directory` that are replaced together. `name` distinguishes it from other outputs there."""

    def __init__(self, directory: Path, name: str, display_path: Path) -> None:
        self.directory = directory
        self.display_path = display_path
        self.state_prefix = f".{name}.tinygpt."
        self.manifest_file = directory / f"{self.state_prefix}json"
        self.lock_file = directory / f"{self.state_prefix}lock"
        self.staging_directory = directory / f"{self.state_prefix}staging"
        self.backup_directory = directory / f"{self.state_prefix}backup"

    @classmethod
    def for_file(cls, file: Path) -> Output:
        return cls(file.parent, file.name, file)

    def read_checksums(self) -> dict[str, str]:
        """Return the checksum of each file, by relative path, at the last commit."""
        return read_fields(self.manifest_file).get("checksums", {})

    def is_replaceable(self, name: str) -> bool:
        """Return whether the file is absent, or is as this output's last commit wrote it."""
        file = self.directory / name
        return not file.exists(follow_symlinks=False) or _has_checksum(file, self.read_checksums().get(name))

    def check_replaceable(self, names: Collection[str]) -> None:
        for name in sorted(names):
            if self.is_replaceable(name):
                continue
            if name in self.read_checksums():
                reason = "was modified after TinyGPT wrote it"
            else:
                reason = "exists, and TinyGPT has no record of writing it"
            raise TinyGPTError(
                f"{self.directory / name} {reason}, so it is never replaced. Move or delete it, or choose another path."
            )

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other writers, and roll back a commit that a kill interrupted."""
        conflict_message = f"Another process is writing {self.display_path}. Wait for it, or choose another path."
        with hold_lock(self.lock_file, conflict_message):
            self._roll_back()
            yield

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Acquire the lock, and yield the directory whose files `commit` publishes."""
        with self.hold_lock(), stage_files(self.staging_directory, self.display_path) as staging_directory:
            yield staging_directory

    def commit(self, last: str, preserved: Collection[str] = ()) -> None:
        """Replace the previous commit's files, except `preserved`, with the staged ones: all of them or none.

        `last` names the file that loading requires. It is absent during the change, so a partial update never loads.
        """
        previous = {name: value for name, value in self.read_checksums().items() if name not in preserved}
        pending = {name: compute_checksum(self.staging_directory / name) for name in list_files(self.staging_directory)}
        for name in pending:
            fsync_file(self.staging_directory / name)
        self.check_replaceable(previous | pending)
        write_json(self.manifest_file, {"checksums": previous, "pending": pending, "last": last})
        try:
            for name in sorted(previous, key=lambda name: name != last):
                if (self.directory / name).exists():
                    (self.backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
                    replace_file(self.directory / name, self.backup_directory / name)
            commit_files(self.staging_directory, self.directory, last)
            write_json(self.manifest_file, {"checksums": pending})
        finally:
            self._roll_back()

    def _roll_back(self) -> None:
        """Restore the last complete commit, if a later one is pending, and remove the backup."""
        manifest = read_fields(self.manifest_file)
        if pending := manifest.get("pending"):
            previous = manifest["checksums"]
            last = manifest["last"]
            backup_names = list_files(self.backup_directory)
            for name in sorted(pending, key=lambda name: name != last):
                is_new = name in backup_names or name not in previous
                if is_new and _has_checksum(self.directory / name, pending[name]):
                    remove_file(self.directory / name)
            for name in sorted(backup_names, key=lambda name: name == last):
                if not (self.directory / name).exists():  # otherwise the user has written it since
                    commit_file(self.backup_directory / name, self.directory / name)
            if previous:
                write_json(self.manifest_file, {"checksums": previous})
            else:
                remove_file(self.manifest_file)
        shutil.rmtree(self.backup_directory, ignore_errors=True)


def _has_checksum(file: Path, expected: str | None) -> bool:
    return expected is not None and file.is_file() and compute_checksum(file) == expected


def check_output_file(file: Path, overwrite: bool = True) -> None:
    """Raise if `write_output_file` would, so that a command fails before its work."""
    if file.exists(follow_symlinks=False):
        output = Output.for_file(file)
        with output.hold_lock():
            check_overwrite(output, [file.name], overwrite)


def check_overwrite(output: Output, names: Collection[str], overwrite: bool) -> None:
    """Raise if any of `names` exists, unless it is unmodified output and `overwrite` is true."""
    output.check_replaceable(names)
    if not overwrite and any((output.directory / name).exists() for name in names):
        raise TinyGPTError(f"{output.display_path} exists. Choose another --out, or give --overwrite.")


@contextmanager
def write_output_file(file: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a path to write, which replaces `file` on success. `overwrite` permits replacing unmodified output."""
    output = Output.for_file(file)
    with output.stage_files() as staging_directory:
        check_overwrite(output, [file.name], overwrite)
        yield staging_directory / file.name
        output.commit(last=file.name)
