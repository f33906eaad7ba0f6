"""An inter-process lock that is released when its holder is killed, even on a file system without `flock`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError

LEASE_SECONDS = 30.0
LEASE_SUFFIX = ".lease"
FLOCK_UNSUPPORTED_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class HeldLock:
    """The handle that `hold_lock` yields."""

    file_lock: BaseFileLock

    def raise_if_lost(self) -> None:
        """Raise if the lease was taken over, which can happen while this process is suspended for LEASE_SECONDS."""
        lease = self.file_lock
        if not isinstance(lease, SoftFileLease):
            return
        owner = lease.owner
        if owner is None or owner.token != lease.token:
            raise TinyGPTError(f"The lock file {lease.lock_file} was removed or taken over by another process.")


@contextmanager
def hold_lock(lock_file: Path, conflict_message: str | None = None) -> Iterator[HeldLock]:
    """Exclude other writers. If one holds the lock, raise `conflict_message`, or block if that is None.

    Missing parent directories are created. On exit, `lock_file` is removed, and so are those that are still empty.
    """
    created_directories = [directory for directory in lock_file.parents if not directory.exists()]
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        file_lock = _acquire_lock(lock_file, is_blocking=conflict_message is None)
    except Timeout as error:
        raise TinyGPTError(f"{conflict_message} The lock file is {error.lock_file}.") from None
    try:
        yield HeldLock(file_lock)
    finally:
        with suppress(OSError):  # on Windows the file is open, and filelock removes it on release
            lock_file.unlink()
        file_lock.release()
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


def _acquire_lock(lock_file: Path, is_blocking: bool) -> BaseFileLock:
    """Acquire an `flock`, or where that is unsupported, a lease file that a background thread renews.

    filelock's own fallback never expires, because one host cannot tell whether a process on another host is alive.
    """
    file_lock = FileLock(lock_file, fallback_to_soft=False)
    try:
        file_lock.acquire(blocking=is_blocking)
        return file_lock
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRORS:
            raise
    lease_file = lock_file.with_suffix(LEASE_SUFFIX)
    if lease_file.exists():
        log_message(f"Waiting for {lease_file}, which expires in {LEASE_SECONDS:g} s if its process has ended.")
    lease = SoftFileLease(lease_file, lease_duration=LEASE_SECONDS)
    lease.acquire(timeout=-1 if is_blocking else 1.5 * LEASE_SECONDS)  # long enough for a stale lease to expire
    return lease
