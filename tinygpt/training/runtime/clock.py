"""The clock of a --minutes run. It excludes the time that the process is suspended, by system sleep or Ctrl-Z."""

import threading
import time

POLL_INTERVAL_SECONDS = 0.1
MIN_SUSPENSION_SECONDS = 1.5  # even a loaded machine schedules a runnable thread sooner


class Clock:
    """A thread polls the time. A long interval in which the process used no CPU time counts as a suspension."""

    def __init__(self) -> None:
        self._elapsed_seconds = 0.0
        self._last_wall_time = time.monotonic()
        self._last_cpu_time = time.process_time()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._poll_time, daemon=True).start()

    def _poll_time(self) -> None:
        while not self._closed.wait(POLL_INTERVAL_SECONDS):
            self.get_elapsed_seconds()

    def get_elapsed_seconds(self) -> float:
        """Return the seconds since the clock was created or restarted, without suspensions."""
        with self._lock:
            wall_time = time.monotonic()
            cpu_time = time.process_time()
            wall_seconds = wall_time - self._last_wall_time
            cpu_seconds = cpu_time - self._last_cpu_time  # a long call that holds the GIL also delays the thread
            was_suspended = wall_seconds - cpu_seconds > MIN_SUSPENSION_SECONDS
            self._elapsed_seconds += cpu_seconds if was_suspended else wall_seconds
            self._last_wall_time = wall_time
            self._last_cpu_time = cpu_time
            return self._elapsed_seconds

    def restart(self) -> None:
        self.get_elapsed_seconds()
        with self._lock:
            self._elapsed_seconds = 0.0

    def close(self) -> None:
        self._closed.set()
