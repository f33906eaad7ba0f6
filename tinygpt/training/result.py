"""What `tinygpt.train` returns."""

import math
from dataclasses import dataclass
from pathlib import Path

from tinygpt.console import format_duration, format_quantity
from tinygpt.significance import compute_wilson_interval, format_accuracy


@dataclass(frozen=True)
class Result:
    """A finished run. It is also a path, so it can be given wherever a model's directory can."""

    folder: Path
    bits_per_byte: float  # NaN, like the loss, if nothing could be held out
    loss: float
    steps: int
    tokens: int
    seconds: float
    accuracy: float | None = None  # a task's exact match on validation; None if the validation rows are too few
    copied: float | None = None  # the fraction of generated tokens that are copied from the training text
    validation_rows: int = 0  # of a task

    @property
    def accuracy_interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of `accuracy`."""
        return None if self.accuracy is None else compute_wilson_interval(self.accuracy, self.validation_rows)

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def summary(self) -> str:
        score = "no score" if math.isnan(self.loss) else f"{self.bits_per_byte:.3f} bits per byte on validation"
        if self.validation_rows:
            accuracy = format_accuracy(self.accuracy, self.validation_rows)
            score = accuracy if self.accuracy is None else f"{accuracy}, {self.bits_per_byte:.3f} bits per byte"
        cost = f"{self.steps:,} steps, {format_quantity(self.tokens)} tokens, {format_duration(self.seconds)}"
        return f"{self.folder}: {score} ({cost})"
