"""How much sooner this trainer reaches the bits per byte at which an earlier release ends.

    python benchmarks/previous_release.py SOURCE CORPUS_DIRECTORY... [--seconds 90 300] [--cpu native avx2 fp32]

The directory SOURCE has 0.2.0, from `git archive 5e5b15c`. Both run as whole commands from cold caches, on the
same libraries. The time budget shrinks until the score is worse, and the speedup is interpolated between the last
two budgets. A corpus that is trained for many epochs is instead compared at equal budgets.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

from common import AVX2_ENVIRONMENT, report_result, split_corpus, train_and_score

CPU_CONFIGS = {  # the environment, the current options, the earlier release's options, and the target speedup
    "native": ({}, [], [], 1.5),
    "avx2": (AVX2_ENVIRONMENT, [], ["--precision", "fp32"], 1.5),
    "fp32": ({}, ["--precision", "fp32"], ["--precision", "fp32"], 1.8),
}
MULTI_EPOCH_CORPORA = ("shakespeare", "persian_prose", "wikitext2")
BUDGET_RATIO = 1.5  # the ratio between consecutive budgets


def compare_releases(source, corpus, files, seconds, cpu, seeds, first_ratio):
    env, current_options, earlier_options, target = CPU_CONFIGS[cpu]

    def measure_medians(name, budget, options, env):
        runs = [train_and_score(*files, budget, "--seed", seed, *options, env=env) for seed in range(seeds)]
        time = statistics.median(run.seconds for run, _ in runs)
        score = statistics.median(score for _, score in runs)
        step_summary = runs[0][0].stdout.rpartition("(")[2].strip()
        print(f"  {name}: {score:.4f} bits per byte in {time:.1f} s ({step_summary}", flush=True)
        return time, score

    print(f"{corpus.name}, {seconds:g} s, {cpu}")
    earlier_time, earlier_score = measure_medians(
        "earlier", seconds, earlier_options, env | {"PYTHONPATH": str(source.resolve())}
    )
    if corpus.name in MULTI_EPOCH_CORPORA:
        score = measure_medians("current", seconds, current_options, env)[1]
        return report_result("percent fewer bits per byte", 100 * (1 - score / earlier_score), at_least=2)

    budget = seconds / (first_ratio or target)
    points = [measure_medians("current", budget, current_options, env)]
    while len({score <= earlier_score for _, score in points}) == 1:
        budget = budget / BUDGET_RATIO if points[-1][1] <= earlier_score else budget * BUDGET_RATIO
        points.append(measure_medians("current", budget, current_options, env))
    (time_a, score_a), (time_b, score_b) = points[-2:]
    time = time_a * math.exp(math.log(time_b / time_a) * (earlier_score - score_a) / (score_b - score_a))
    report_result("speedup", earlier_time / time, at_least=target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("source", type=Path)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--seconds", nargs="+", type=float, default=[90, 300])
    parser.add_argument("--cpu", nargs="+", choices=CPU_CONFIGS, default=list(CPU_CONFIGS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-ratio", type=float, help="where the search starts; by default at the target")
    arguments = parser.parse_args()
    for corpus in arguments.corpora:
        with tempfile.TemporaryDirectory() as directory:
            files = split_corpus(corpus, directory)
            for seconds in arguments.seconds:
                for cpu in arguments.cpu:
                    compare_releases(
                        arguments.source, corpus, files, seconds, cpu, arguments.seeds, arguments.first_ratio
                    )
