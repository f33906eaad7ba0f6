"""Progress bars and log messages. They are written to stderr, so that stdout contains only results."""

import html
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

lazy from IPython.display import display
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
lazy from transformers.utils import logging

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
SECONDS_BETWEEN_LOG_LINES = 10
SECONDS_BETWEEN_REDRAWS = 0.5

ProgressCallback = Callable[[float, str], None]  # takes the completed fraction and a status text


def strip_control_characters(text: str) -> str:
    """Remove control characters, so that a terminal does not execute escape sequences from a corpus or file name."""
    return _CONTROL_CHARACTERS.sub("", text)


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


def log_message(text: str) -> None:
    """Write a line to stderr, or to stdout in a notebook, which styles stderr as an error."""
    with suppress(OSError):  # a closed terminal must not abort training
        print(strip_control_characters(text), file=sys.stdout if _is_notebook() else sys.stderr, flush=True)


def format_quantity(number: float, unit: str = "") -> str:
    """Format 1_234_567 as '1.2M', or as '1.2 MB' if `unit` is 'B'."""
    separator = " " if unit else ""
    for scale, prefix in ((1e9, "G" if unit else "B"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.1f}{separator}{prefix}{unit}"
    return f"{number:.0f}{separator}{unit}"


def format_duration(seconds: float) -> str:
    """Format as M:SS, or as H:MM:SS from one hour."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def open_progress_bar(title: str) -> AbstractContextManager[ProgressCallback]:
    """Yield `update(fraction, status)`. Outside a terminal or a notebook, it logs a line periodically."""
    if _is_notebook():
        return _open_notebook_bar(title)
    if sys.stderr and sys.stderr.isatty():  # sys.stderr is None in a Windows GUI process
        return _open_terminal_bar(title)

    def log_progress(fraction: float, status: str) -> None:
        log_message(f"{title} {fraction:.0%}  {status}")

    return nullcontext(_throttle_callback(log_progress, SECONDS_BETWEEN_LOG_LINES))


def _throttle_callback(callback: ProgressCallback, interval_seconds: float) -> ProgressCallback:
    """Return a wrapper that calls `callback` at most once per `interval_seconds`."""
    last_call_time = time.monotonic()

    def call_if_due(fraction: float, status: str) -> None:
        nonlocal last_call_time
        if time.monotonic() - last_call_time >= interval_seconds:
            last_call_time = time.monotonic()
            callback(fraction, status)

    return call_if_due


@contextmanager
def _open_notebook_bar(title: str) -> Iterator[ProgressCallback]:
    """Display an HTML progress element and update it in place. This requires no widget extension."""

    def build_mime_bundle(fraction: float, status: str) -> dict[str, str]:
        text = f"{fraction:.0%} {status}"
        bar = f'{title} <progress value="{fraction:.3f}"></progress> {html.escape(text)}'
        return {"text/html": bar, "text/plain": f"{title} {text}"}

    def redraw_bar(fraction: float, status: str) -> None:
        display_handle.update(build_mime_bundle(fraction, status), raw=True)

    display_handle = display(build_mime_bundle(0, ""), raw=True, display_id=True)
    try:
        yield _throttle_callback(redraw_bar, SECONDS_BETWEEN_REDRAWS)
    finally:
        display_handle.update({"text/html": "", "text/plain": ""}, raw=True)


@contextmanager
def _open_terminal_bar(title: str) -> Iterator[ProgressCallback]:
    columns = (title, BarColumn(bar_width=20), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda fraction, status: bar.update(task, completed=fraction, description=status)


@contextmanager
def silence_transformers(show_warnings: bool = True) -> Iterator[None]:
    """Disable the progress bars of transformers and, unless `show_warnings`, its warnings."""
    previous_verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    if not show_warnings:
        logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        logging.set_tqdm_hook(previous_hook)
