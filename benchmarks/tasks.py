"""Exact-match accuracy of task models trained from scratch, with no option but the seed.

    python benchmarks/tasks.py TASK_DIRECTORY... [--minutes 5] [--seeds 0 1 2]

Each directory contains train.jsonl and test.jsonl. The test file is for reporting: tune on the validation score.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from common import TINYGPT_COMMAND, report_result, run_timed

TARGETS = {"g2p_french": 92, "g2p_english": 60, "snips": 78}  # percent, in five minutes on two cores


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for task in arguments.tasks:
        accuracies = []
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as run_directory:
                options = ["--out", run_directory, "--minutes", arguments.minutes, "--seed", seed]
                training = run_timed(*TINYGPT_COMMAND, "train", task / "train.jsonl", *options)
                evaluation = run_timed(
                    *TINYGPT_COMMAND, "eval", run_directory, task / "test.jsonl", "--accuracy", "--json"
                )
            accuracies.append(100 * json.loads(evaluation.stdout)["exact_match"])
            summary = training.stdout.strip().partition(": ")[2]
            print(
                f"{task.name}, seed {seed}: {accuracies[-1]:.1f}% of the test in {training.seconds:.0f} s; {summary}",
                flush=True,
            )
        report_result(f"{task.name}, median", statistics.median(accuracies), at_least=TARGETS.get(task.name, 0))


if __name__ == "__main__":
    main()
