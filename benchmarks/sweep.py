"""Train with the plan, then vary one hyperparameter at a time, to measure the plan's distance from the best result.

python benchmarks/sweep.py CORPUS_DIRECTORY... [--minutes 1 5] [--changes smaller larger] [--threads N]
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import TINYGPT_COMMAND, evaluate_model, report_result, run_timed, split_corpus

from tinygpt.training.planning.shape import MODEL_SHAPES


def build_shape_options(config, offset):
    index = MODEL_SHAPES.index((config["num_hidden_layers"], config["hidden_size"])) + offset
    layers, width = MODEL_SHAPES[max(0, min(index, len(MODEL_SHAPES) - 1))]
    return ["--layers", layers, "--width", width, "--vocab-size", config["vocab_size"]]


CHANGES = {
    "smaller": lambda config, plan: build_shape_options(config, -2),
    "larger": lambda config, plan: build_shape_options(config, 2),
    "half vocabulary": lambda config, plan: ["--vocab-size", config["vocab_size"] // 2],
    "double vocabulary": lambda config, plan: ["--vocab-size", config["vocab_size"] * 2],
    "half batch": lambda config, plan: ["--batch-size", max(1, plan["batch_size"] // 2)],
    "double batch": lambda config, plan: ["--batch-size", plan["batch_size"] * 2],
    "half learning rate": lambda config, plan: ["--learning-rate", plan["learning_rate"] / 2],
    "double learning rate": lambda config, plan: ["--learning-rate", plan["learning_rate"] * 2],
    "more weight decay": lambda config, plan: ["--weight-decay", plan["weight_decay"] * 3],
    "more dropout": lambda config, plan: ["--dropout", plan["dropout"] + 0.1],
}


def sweep_corpus(corpus, minutes, changes, fixed_options):
    with tempfile.TemporaryDirectory() as directory:
        train_file, test_file = split_corpus(corpus, directory)
        run_directory = Path(directory, "run")
        scores = []

        def train_variant(name, options):
            command = [*TINYGPT_COMMAND, "train", train_file, "--out", run_directory, "--overwrite"]
            run_timed(*command, "--minutes", minutes, *fixed_options, *options)
            scores.append(evaluate_model(run_directory, test_file)["bits_per_byte"])
            config, record = (
                json.loads((run_directory / name).read_text()) for name in ("config.json", "checkpoints/run.json")
            )
            shape = [config[name] for name in ("num_hidden_layers", "hidden_size", "vocab_size")]
            print(
                f"{corpus.name}, {minutes} min, {name}: {scores[-1]:.4f} {shape} {record['result']['tokens']:,} tokens",
                flush=True,
            )
            return config, record["plan"]

        config, plan = train_variant("the plan", [])
        for name in changes:
            # The later of two values of an option applies.
            train_variant(name, build_shape_options(config, 0) + CHANGES[name](config, plan))
    report_result("percent from the plan to the best", 100 * (scores[0] / min(scores) - 1), at_most=2)
    return scores[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--minutes", nargs="+", type=float, default=[1, 5])
    parser.add_argument("--changes", nargs="*", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    fixed_options = ["--threads", arguments.threads] if arguments.threads else []
    for corpus in arguments.corpora:
        scores = [
            sweep_corpus(corpus, minutes, arguments.changes, fixed_options) for minutes in sorted(arguments.minutes)
        ]
        for shorter_run_score, longer_run_score in zip(scores, scores[1:], strict=False):
            report_result("bits per byte with more time", longer_run_score, at_most=shorter_run_score)
