"""Bits per byte against time, beside the baseline.

    python benchmarks/quality.py CORPUS_DIRECTORY... [--seeds 3] [--plot FILE.png]

A directory named shakespeare has absolute targets at several budgets. Other targets are relative to the baseline.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from common import BENCHMARKS_DIRECTORY, report_result, run_timed, split_corpus, train_and_score

# Bits per byte, keyed by the fraction of the baseline's time.
SHAKESPEARE_TARGETS = {1 / 10: 2.74, 1 / 5: 2.50, 1 / 3: 2.28, 1: 2.12, 1.5: 2.12}
TARGET_SCORE_RATIO = 0.85  # for other corpora, in a third of the baseline's time


def measure_corpus(corpus, seeds):
    with tempfile.TemporaryDirectory() as directory:
        files = split_corpus(corpus, directory)
        baseline = run_timed(sys.executable, BENCHMARKS_DIRECTORY / "baseline.py", *files)
        baseline_metrics = json.loads(baseline.stdout)
        baseline_seconds = baseline.seconds - baseline_metrics["scoring_seconds"]
        baseline_score = baseline_metrics["bits_per_byte"]
        print(f"{corpus.name}: the baseline ends at {baseline_score:.3f} bits per byte in B = {baseline_seconds:.1f} s")

        targets = SHAKESPEARE_TARGETS if corpus.name == "shakespeare" else {1 / 3: baseline_score * TARGET_SCORE_RATIO}
        points = []
        for time_fraction, target in targets.items():
            budget = time_fraction * baseline_seconds
            runs, scores = zip(*(train_and_score(*files, budget, "--seed", seed) for seed in range(seeds)), strict=True)
            points.append((statistics.median(run.seconds for run in runs), statistics.median(scores)))
            report_result(
                f"bits per byte in {time_fraction:.2f} B, {points[-1][0]:.1f} s", points[-1][1], at_most=target
            )
            report_result(
                "  deviation from the budget in seconds",
                max(abs(run.seconds - budget) for run in runs),
                at_most=max(3, budget / 10),
            )
            report_result("  GB of memory", max(run.peak_gb for run in runs), at_most=1.5)
        return points, (baseline_seconds, baseline_score)


def plot_scores(points, baseline, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds, whole process", ylabel="bits per byte (lower is better)")
    axes.plot(*zip(*points, strict=True), "o-", label="TinyGPT, each point a run of that length")
    axes.plot(*baseline, "s", label="the baseline: nanoGPT's CPU recipe")
    axes.axhline(2.12, color="grey", linestyle=":", label="nanoGPT on an A100, about 3 minutes")
    axes.legend(loc="center right")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    report_result(
        "seconds for --help",
        min(run_timed(sys.executable, "-m", "tinygpt", "--help").seconds for _ in range(3)),
        at_most=0.5,
    )
    for corpus in arguments.corpora:
        measured = measure_corpus(corpus, arguments.seeds)
        if arguments.plot and corpus.name == "shakespeare":
            plot_scores(*measured, arguments.plot)
