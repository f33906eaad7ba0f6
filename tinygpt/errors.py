"""Errors that the user can correct. The CLI prints them without a traceback."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

MAX_MESSAGE_LENGTH = 2000
MAX_SUMMARY_LENGTH = 300
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # numpy's tofile discards errno
_INVALID_PATH = re.compile("embedded null|too long for Windows")


class TinyGPTError(Exception):
    """An error whose message states the cause and the remedy."""

    def __init__(self, message: str) -> None:
        if len(message) > MAX_MESSAGE_LENGTH:  # for example, it quotes a document that was passed as a path
            excerpt_length = MAX_MESSAGE_LENGTH // 4
            message = f"{message[:excerpt_length]} [...] {message[-excerpt_length:]}"
        super().__init__(message)


class Interrupted(KeyboardInterrupt):
    """Training received a signal, saved a checkpoint and stopped."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped and saved a checkpoint. Run the same command again to resume.")
        self.signal_number = signal_number


def summarize_error(error: BaseException) -> str:
    """Return the error's message as one truncated line, for inclusion in another message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= MAX_SUMMARY_LENGTH else f"{text[:MAX_SUMMARY_LENGTH]}..."


def is_system_error(error: BaseException) -> bool:
    """Return whether `error` is an OS error. safetensors and tokenizers wrap those in other exception types."""
    return isinstance(error, OSError) or (not isinstance(error, TinyGPTError) and "(os error " in str(error))


def describe_system_error(error: BaseException) -> str:
    if _SHORT_WRITE.search(str(error)):
        return "No space left on device, or a disk quota or file size limit was reached"
    return summarize_error(error)


@contextmanager
def explain_system_errors() -> Iterator[None]:
    """Convert OS errors, invalid paths and Unicode errors to `TinyGPTError`."""
    try:
        yield
    except BrokenPipeError:  # the reader of stdout exited, as `head` does
        raise
    except Exception as error:
        is_invalid_path = isinstance(error, ValueError) and _INVALID_PATH.search(str(error))
        if is_system_error(error) or is_invalid_path or isinstance(error, UnicodeError):
            raise TinyGPTError(describe_system_error(error)) from error
        raise


def require_extra(module_name: str, extra: str) -> None:
    if importlib.util.find_spec(module_name) is None:
        raise TinyGPTError(
            f"{module_name} is not installed. It is in the {extra} extra: "
            f'run `pip install ".[{extra}]"` in the TinyGPT source directory.'
        )
