"""A run's progress, by steps or by time, and when it must log, evaluate, save or stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tinygpt.training.planning.plan import Plan
from tinygpt.training.runtime.clock import Clock
from tinygpt.training.runtime.distributed import Distributed

LOSS_LOG_COUNT = 200  # per run; reading the loss synchronizes with a GPU, so it is not done at each step
MIN_SAVE_INTERVAL_SECONDS = 30
MAX_SAVE_TIME_FRACTION = 0.01  # a model that is slow to save is saved less often
FORWARDED_SIGNAL_SECONDS = 1  # a signal that repeats within this time is a launcher's copy of the first


@dataclass
class TrainState:
    step: int = 0
    progress: float = 0.0  # from 0 to 1; the input of the schedules
    seconds: float = 0.0  # summed over all restarts of the run
    tokens: int = 0
    loss_scaler: dict[str, float] = field(default_factory=dict)  # the GradScaler's state, in fp16


class StepActions(NamedTuple):
    """What the training loop must do after a step."""

    log: bool
    evaluate: bool
    save: bool
    stop_signal: int  # 0 for none


class Progress:
    def __init__(
        self,
        plan: Plan,
        state: TrainState,
        clock: Clock,
        distributed: Distributed,
        save_every: int | None,
        is_saving: Callable[[], bool],
    ) -> None:
        """`is_saving()` returns whether a checkpoint is still being written in the background."""
        self.plan = plan
        self.state = state
        self.clock = clock
        self.distributed = distributed
        self.save_every = save_every
        self.is_saving = is_saving
        self.initial_state = replace(state)
        self.start_time = clock.get_elapsed_seconds()
        self.next_save_time = self.start_time + MIN_SAVE_INTERVAL_SECONDS
        self.evaluation_seconds: float | None = None
        self.signal_times: dict[int, float] = {}  # signal number -> the time of its first arrival

    def get_elapsed_seconds(self) -> float:
        """Return the run's duration so far, summed over all restarts."""
        return self.initial_state.seconds + self.clock.get_elapsed_seconds()

    def needs_initial_evaluation(self, best_score: dict | None) -> bool:
        """Return whether to evaluate before the first step, because there should be a best score and there is none.

        A pretrained model is evaluated so that the result is never worse than it. A resumed run is evaluated if it was
        killed while saving its first evaluation.
        """
        is_past_first_evaluation = _crosses_interval(0, self.state.progress, self.plan.evaluation_count)
        return best_score is None and (self.plan.is_pretrained or is_past_first_evaluation)

    def finish_step(self, tokens: int) -> StepActions:
        """Count a completed step, and return what must follow it."""
        state = self.state
        previous_progress = state.progress
        state.step += 1
        state.tokens += tokens
        state.seconds = self.get_elapsed_seconds()
        # Clocks and signals differ between ranks, so all act on the maximum values.
        progress, is_save_due, stop_signal = self.distributed.all_reduce_max(
            max(previous_progress, state.step / self.plan.steps, self._compute_time_progress()),
            self._is_save_due(),
            max(self.signal_times, default=0),
        )
        state.progress = min(progress, 1.0)
        must_save = bool(is_save_due or stop_signal) and progress < 1
        return StepActions(
            log=must_save or _crosses_interval(previous_progress, state.progress, LOSS_LOG_COUNT),
            evaluate=_crosses_interval(previous_progress, state.progress, self.plan.evaluation_count),
            save=must_save,
            stop_signal=int(stop_signal) if must_save else 0,
        )

    def _is_save_due(self) -> bool:
        if self.save_every:
            return self.state.step % self.save_every == 0
        now = self.clock.get_elapsed_seconds()
        if self.is_saving():  # the next save would have to wait for it
            self.next_save_time = max(self.next_save_time, now + MIN_SAVE_INTERVAL_SECONDS)
        return now >= self.next_save_time

    def _compute_time_progress(self) -> float:
        """Return the progress by time. It reaches 1 early enough for the final evaluation and save."""
        plan = self.plan
        if plan.seconds is None:
            return 0
        training_seconds = self.clock.get_elapsed_seconds() - self.start_time
        step_seconds = training_seconds / (self.state.step - self.initial_state.step)
        # Until an evaluation is timed, assume 1/3 of training's cost per token, capped since early steps are slow.
        evaluation_estimate = min(step_seconds * plan.validation_tokens / plan.batch_tokens / 3, plan.seconds / 20)
        evaluation_seconds = self.evaluation_seconds or evaluation_estimate
        reserved_seconds = evaluation_seconds + plan.finalization_seconds + step_seconds / 2
        remaining_seconds = max(plan.seconds - self.get_elapsed_seconds() - reserved_seconds, 0)
        return 1 - (1 - self.initial_state.progress) * remaining_seconds / (training_seconds + remaining_seconds)

    @contextmanager
    def time_save(self) -> Iterator[None]:
        """Schedule the next save from the duration of this one."""
        start_time = self.clock.get_elapsed_seconds()
        yield
        now = self.clock.get_elapsed_seconds()
        self.next_save_time = now + max(MIN_SAVE_INTERVAL_SECONDS, (now - start_time) / MAX_SAVE_TIME_FRACTION)

    @contextmanager
    def time_evaluation(self) -> Iterator[None]:
        start_time = self.clock.get_elapsed_seconds()
        yield
        self.evaluation_seconds = self.clock.get_elapsed_seconds() - start_time

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Only record SIGINT and SIGTERM, so that the loop can finish its step and save. A second SIGINT raises."""

        def record_signal(signal_number: int, _frame: object) -> None:
            first_time = self.signal_times.setdefault(signal_number, time.monotonic())
            if signal_number == signal.SIGINT and time.monotonic() - first_time > FORWARDED_SIGNAL_SECONDS:
                raise KeyboardInterrupt

        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            signal_numbers.append(signal.SIGHUP)
        if hasattr(signal, "SIGBREAK"):  # on Windows, the only signal that one process can send to another
            signal_numbers.append(signal.SIGBREAK)
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def _crosses_interval(start: float, end: float, interval_count: int) -> bool:
    """Return whether `start` and `end` lie in different parts of [0, 1], divided into `interval_count` equal ones."""
    return int(start * interval_count) != int(end * interval_count)
