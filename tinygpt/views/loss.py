"""The loss curve of a run."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure  # pyplot would select a GUI backend and keep global state

CURVE_STYLES: dict[str, dict[str, Any]] = {
    "train_loss": {"label": "training", "linewidth": 1, "alpha": 0.7},
    "val_loss": {"label": "validation", "marker": "o"},
}


def _extract_series(records: list[dict[str, Any]], metric_name: str) -> tuple[list[int], list[float]]:
    """Return the steps at which `metric_name` was logged, and its values."""
    matches = [record for record in records if metric_name in record]
    return [record["step"] for record in matches], [record[metric_name] for record in matches]


def plot_loss(records: list[dict[str, Any]], output_path: Path) -> None:
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.12, top=0.95)
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    for metric_name, style in CURVE_STYLES.items():
        axes.plot(*_extract_series(records, metric_name), **style)
    axes.grid(alpha=0.3)
    steps, accuracies = _extract_series(records, "val_accuracy")
    axes.legend(loc="center right" if accuracies else "upper right")
    if accuracies:
        figure.subplots_adjust(right=0.9)
        accuracy_axes = axes.twinx()
        accuracy_axes.plot(steps, [100 * accuracy for accuracy in accuracies], "s-", color="C2")
        accuracy_axes.set_ylabel("validation exact match (%)", color="C2")
        accuracy_axes.set_ylim(0, 100)
    figure.savefig(output_path, dpi=100)
