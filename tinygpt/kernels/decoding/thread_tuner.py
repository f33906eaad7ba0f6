"""Chooses between all threads and one thread for decode steps. The logits are bit-identical either way.

On a busy machine, waiting for a preempted thread takes far longer than a small model's arithmetic.
"""

from statistics import fmean

TRIAL_STEP_COUNT = 4
SLOW_RELATIVE_TIME = 1.3  # above it, one thread is tried
SINGLE_THREAD_TIME_RATIO = 0.85  # one thread is kept if it takes at most this fraction of all threads' time
COOLDOWN_FACTOR = 10  # a choice lasts this many times the slower trial, which bounds the cost of trials
MAX_COOLDOWN = 2000


class ThreadTuner:
    """When a trial on all threads is slow, runs a trial on one, and keeps the faster setting for a cooldown period."""

    def __init__(self) -> None:
        self.use_all_threads = True
        self.all_threads_time = 0.0
        self.cooldown = 0.0
        self.trial_times: list[float] = []

    def record_step(self, relative_time: float) -> None:
        """`relative_time` is the step's duration divided by its estimate."""
        if self.cooldown > 0:
            self.cooldown -= relative_time
            if self.cooldown <= 0:
                self.use_all_threads = True
            return
        self.trial_times.append(relative_time)
        if len(self.trial_times) < TRIAL_STEP_COUNT:
            return
        mean_time = fmean(self.trial_times[1:])  # the first step may run with cold CPU caches
        self.trial_times = []
        if self.use_all_threads:
            self.use_all_threads = mean_time < SLOW_RELATIVE_TIME
            self.all_threads_time = mean_time
        else:
            self.use_all_threads = mean_time > SINGLE_THREAD_TIME_RATIO * self.all_threads_time
            slower_trial_time = TRIAL_STEP_COUNT * max(mean_time, self.all_threads_time)
            self.cooldown = min(COOLDOWN_FACTOR * slower_trial_time, MAX_COOLDOWN)
