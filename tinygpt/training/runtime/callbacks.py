"""The callbacks of a run's main process: the terminal, the metrics file and its plot, trackers and the Hub."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import asdict
from typing import Any

lazy from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from tinygpt.console import format_duration, format_quantity, log_message
from tinygpt.errors import TinyGPTError
from tinygpt.exporters.hub import Uploader
from tinygpt.options import to_string_list
from tinygpt.significance import format_accuracy
from tinygpt.storage.model_files import LOSS_PLOT_FILE
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.runtime.progress import Progress, TrainState
from tinygpt.views.loss import plot_loss

MAX_SAMPLING_TIME_FRACTION = 0.01

Logs = dict[str, float]


class Callback:
    def on_log(self, logs: Logs) -> None:
        """Called after each step. On most steps `logs` is empty."""

    def on_save(self) -> None:
        """Called after each checkpoint."""

    def on_train_end(self) -> None:
        """Called when the run has finished, or has saved and stopped."""


class CallbackList(Callback, list[Callback]):
    def on_log(self, logs: Logs) -> None:
        for callback in self:
            callback.on_log(logs)

    def on_save(self) -> None:
        for callback in self:
            callback.on_save()

    def on_train_end(self) -> None:
        for callback in self:
            callback.on_train_end()


class TerminalCallback(Callback):
    """Prints each validation score, and updates the progress bar."""

    def __init__(self, progress: Progress, update_bar: Callable[[float, str], None]) -> None:
        self.progress = progress
        self.update_bar = update_bar
        self.score_text = ""

    def on_log(self, logs: Logs) -> None:
        progress = self.progress
        state = progress.state
        if "val_loss" in logs:
            self.score_text = f", {logs['val_bits_per_byte']:.3f} bits per byte"
            report = f"{self.score_text} on validation"
            if "val_accuracy" in logs:
                report = f", {format_accuracy(logs['val_accuracy'], int(logs['val_answers']))}{self.score_text}"
            log_message(f"{format_duration(progress.get_elapsed_seconds()):>7}  step {state.step:,}{report}")
        if progress_since_start := state.progress - progress.initial_state.progress:
            training_seconds = progress.clock.get_elapsed_seconds() - progress.start_time
            remaining_time = format_duration(training_seconds / progress_since_start * (1 - state.progress))
            throughput = format_quantity((state.tokens - progress.initial_state.tokens) / training_seconds)
            self.update_bar(state.progress, f"{remaining_time} left, {throughput} tokens/s{self.score_text}")


class SampleCallback(Callback):
    """Prints a line of generated text after an evaluation. With an `executor`, training does not wait for it."""

    def __init__(self, progress: Progress, generate_sample: Callable[[], str], executor: Executor | None) -> None:
        self.progress = progress
        self.generate_sample = generate_sample
        self.executor = executor
        self.next_sample_time = 0.0
        self.pending_sample: Future[None] | None = None

    def on_log(self, logs: Logs) -> None:
        if self.pending_sample and self.pending_sample.done():
            self.pending_sample.result()  # raises the thread's exception
            self.pending_sample = None
        if "val_loss" not in logs or self.pending_sample:
            return
        if self.progress.clock.get_elapsed_seconds() < self.next_sample_time:
            return
        if self.executor is None:
            self._print_sample()
        elif self.progress.state.progress < 1:  # after the last step, the run would have to wait for it
            self.pending_sample = self.executor.submit(self._print_sample)

    def _print_sample(self) -> None:
        start_time = self.progress.clock.get_elapsed_seconds()
        log_message(f"{'':9}{self.generate_sample()}")
        sample_seconds = self.progress.clock.get_elapsed_seconds() - start_time
        self.next_sample_time = start_time + sample_seconds / MAX_SAMPLING_TIME_FRACTION


class MetricsCallback(Callback):
    """Writes metrics.jsonl and its plot. `keeps_scores` is false if the earlier validation scores are invalid."""

    def __init__(self, run_directory: RunDirectory, state: TrainState, keeps_scores: bool) -> None:
        self.run_directory = run_directory
        self.state = state
        self.records: list[dict[str, Any]] = []
        with suppress(FileNotFoundError):
            for line in run_directory.metrics_path.read_bytes().splitlines():
                with suppress(ValueError):  # a kill may have truncated the last line
                    record = json.loads(line)
                    if not keeps_scores:
                        record = {key: value for key, value in record.items() if "val_" not in key}
                    if record["step"] <= state.step:  # later steps are repeated
                        self.records.append(record)
        text = "".join(f"{json.dumps(record)}\n" for record in self.records)
        run_directory.save_files(lambda directory: (directory / run_directory.metrics_path.name).write_text(text))

    def on_log(self, logs: Logs) -> None:
        if not logs:
            return
        record = {"step": self.state.step, "tokens": self.state.tokens, "seconds": round(self.state.seconds, 2)} | logs
        self.records.append(record)
        with suppress(OSError), self.run_directory.metrics_path.open("a") as file:  # the next save reports a full disk
            file.write(f"{json.dumps(record)}\n")

    def on_save(self) -> None:
        self.run_directory.save_files(lambda directory: plot_loss(self.records, directory / LOSS_PLOT_FILE))

    on_train_end = on_save


def check_trackers(names: str | Sequence[str] | None) -> None:
    """Reject a tracker that is unknown or not installed, which Accelerate would skip silently."""
    for name in to_string_list(names):
        if name not in LOGGER_TYPE_TO_CLASS:
            raise TinyGPTError(f"--report-to must be one of {', '.join(LOGGER_TYPE_TO_CLASS)}, not {name!r}.")
        if name not in map(str, get_available_trackers()):
            raise TinyGPTError(f"--report-to {name} needs its package: run `pip install {name}`.")


class TrackerCallback(Callback):
    """Passes the logs to one of Accelerate's trackers."""

    def __init__(self, name: str, run_directory: RunDirectory, progress: Progress) -> None:
        self.state = progress.state
        tracker_class = LOGGER_TYPE_TO_CLASS[name]
        if tracker_class.requires_logging_directory:
            self.tracker = tracker_class("tinygpt", os.fspath(run_directory.log_directory))
        else:
            self.tracker = tracker_class("tinygpt")
        self.tracker.start()
        hyperparameters = {key: value for key, value in asdict(progress.plan).items() if value is not None}
        self.tracker.store_init_configuration(hyperparameters)

    def on_log(self, logs: Logs) -> None:
        if logs:
            self.tracker.log(logs, step=self.state.step)

    def on_train_end(self) -> None:
        self.tracker.finish()


class HubCallback(Callback):
    def __init__(self, run_directory: RunDirectory, repo_id: str) -> None:
        self.uploader = Uploader(run_directory.path, repo_id)

    def on_save(self) -> None:
        self.uploader.start()

    def on_train_end(self) -> None:
        self.uploader.finish()
