"""Confidence intervals for accuracies, and the paired test that compares two checkpoints."""

import math
from collections.abc import Sequence

lazy import numpy as np

MIN_ACCURACY_ROWS = 30  # with fewer, the 95% interval can be wider than 35 percentage points
Z_95 = 1.959964
SIGNIFICANCE_LEVEL = 0.025  # one-sided
PERMUTATION_COUNT = 4000


def compute_wilson_interval(accuracy: float, row_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a binomial proportion."""
    pseudocount = Z_95**2
    center = accuracy * row_count + pseudocount / 2
    radius = Z_95 * math.sqrt(accuracy * (1 - accuracy) * row_count + pseudocount / 4)
    total = row_count + pseudocount
    return max((center - radius) / total, 0.0), min((center + radius) / total, 1.0)


def format_accuracy(accuracy: float | None, row_count: int) -> str:
    """Return a validation accuracy with its row count and interval. `accuracy` is None if there are too few rows."""
    if accuracy is None:
        return f"no accuracy (too few validation rows: {row_count}, minimum {MIN_ACCURACY_ROWS})"
    low, high = compute_wilson_interval(accuracy, row_count)
    return f"{accuracy:.1%} exact match on {row_count:,} validation rows (95% CI {low:.1%} to {high:.1%})"


def is_significantly_greater(first: Sequence[float], second: Sequence[float]) -> bool:
    """Run a one-sided paired permutation test on the sums. On 0/1 values it estimates McNemar's exact test."""
    differences = np.subtract(first, second)
    is_swapped = np.random.default_rng(0).random((PERMUTATION_COUNT, len(differences))) < 0.5
    # A permutation's sum reaches the observed sum if the differences that it negates sum to 0 or less.
    p_value = np.mean(is_swapped @ differences <= 0)
    return bool(p_value < SIGNIFICANCE_LEVEL)
