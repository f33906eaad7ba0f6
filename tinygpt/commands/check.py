"""The `check` command."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from tinygpt.commands.decorator import command
from tinygpt.options import Option
lazy from tinygpt.diagnostics.checks import run_checks
lazy from tinygpt.diagnostics.report import Report


@command()
def check(
    *,
    device: Annotated[
        Literal["cpu", "cuda", "mps"] | None,
        Option("Device to test in addition to the CPU. Default: the fastest available."),
    ] = None,
    on_line: Callable[[str], Any] | None = None,
) -> "Report":
    """Test training, resuming, LoRA, a task and decoding on this machine, and print a diagnostic report.

    Return the report, whose `passed` is false if any check failed. `on_line` is called with each line as it is added.
    """
    report = Report(on_line)
    run_checks(report, device)
    return report
