"""The targets for one H100 or H200, and the tests that need a GPU. Each part takes under 8 minutes.

    python benchmarks/gpu.py DATA_DIRECTORY PREVIOUS_SOURCE [--parts PART...] [--rehearse]

DATA_DIRECTORY holds english_books, snips and dolly. PREVIOUS_SOURCE holds 0.3.0, from `git archive fbd62e6`.
The parts are tests, small, quality, large, lora and generation.
`--rehearse` runs every part at tiny sizes, on any device; its figures mean nothing.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from itertools import cycle, islice, pairwise
from pathlib import Path

from common import BENCHMARKS_DIRECTORY, TINYGPT_COMMAND, report_result, run_timed, split_corpus

WORKER = [sys.executable, "-P", BENCHMARKS_DIRECTORY / "gpu_workers.py"]
SPEED_INTERVAL_COUNT = 10
LORA_BATCH_SIZE = 32
LORA_SHAPES = {  # model type, vocabulary, width, feed-forward, layers, heads, key and value heads, head width
    "SmolLM2-135M": ("llama", 49_152, 576, 1536, 30, 9, 3, 64),
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128),
}
REHEARSAL_LORA_SHAPES = {"tiny": ("llama", 49_152, 32, 64, 1, 2, 1, 16)}
PROMPT_COUNT = 10_000


def run_worker(name, *arguments, env=None):
    """Run a function of gpu_workers.py in a new process. Return its result and the process's wall time."""
    process = run_timed(*WORKER, name, json.dumps(arguments, default=str), env=env)
    return json.loads(process.stdout.splitlines()[-1]), process.seconds


def read_metrics(run_directory):
    return [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]


def compute_steady_speed(run_directory, start_fraction=0.3):
    """Return the median tokens a second over equal intervals of the run's later part."""
    records = read_metrics(run_directory)
    records = records[int(start_fraction * len(records)) :]
    records = records[:: max(len(records) // SPEED_INTERVAL_COUNT, 1)]
    intervals = [(start, end) for start, end in pairwise(records) if end["seconds"] > start["seconds"]]
    return statistics.median(
        (end["tokens"] - start["tokens"]) / (end["seconds"] - start["seconds"]) for start, end in intervals
    )


class Benchmark:
    def __init__(self, arguments, directory):
        self.data = arguments.data_directory
        self.previous_env = {"PYTHONPATH": arguments.previous_source}
        self.is_rehearsal = arguments.rehearse
        self.tokenizer = arguments.tokenizer
        self.directory = directory

    def train(self, name, runs, env=None):
        """Train each (data, options) in one process. Return the results, each with its output directory."""
        tiny = {"size": None, "layers": 1, "width": 32, "vocab_size": 512, "batch_size": 2, "compile": False}
        overrides = tiny | {"minutes": None, "steps": 40} if self.is_rehearsal else {}
        runs = [
            (data, options | overrides | {"out": self.directory / f"{name}-{index}"})
            for index, (data, options) in enumerate(runs)
        ]
        return run_worker("train_all", runs, env=env)[0]

    def measure_tests(self):
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu"],
            cwd=BENCHMARKS_DIRECTORY.parent,
            check=not self.is_rehearsal,
        )

    def measure_small(self):
        runs = {
            "4m at 8,192 tokens a step": (
                self.data / "english_books",
                {"size": "4m", "batch_size": 32, "context": 256},
            ),
            "snips": (self.data / "snips/train.jsonl", {}),
        }
        runs = {name: (data, options | {"minutes": 0.3}) for name, (data, options) in runs.items()}
        previous = self.train("previous", runs.values(), self.previous_env)
        current = self.train("current", runs.values())
        for name, *results in zip(runs, previous, current, strict=True):
            previous_speed, speed = (compute_steady_speed(result["directory"]) for result in results)
            label = f"{name}: {speed:,.0f} tokens/s against {previous_speed:,.0f} for 0.3.0"
            report_result(label, speed / previous_speed, at_least=3)

    def measure_quality(self):
        """Interpolate the time at which runs of several lengths reach the score of 0.3.0's one-minute run."""
        train_file, test_file = split_corpus(self.data / "english_books", self.directory)

        def measure(name, budgets, env=None):
            runs = [(train_file, {"minutes": seconds / 60, "test_file": test_file}) for seconds in budgets]
            points = [(result["training_seconds"], result["bits_per_byte"]) for result in self.train(name, runs, env)]
            print(f"        {name}:", ", ".join(f"{score:.4f} bits per byte in {time:.1f} s" for time, score in points))
            return points

        [(previous_seconds, goal)] = measure("previous", [60], self.previous_env)
        (short_seconds, short_score), (long_seconds, long_score) = measure("current", [20, 35])
        fraction = (short_score - goal) / (short_score - long_score or math.nan)
        seconds = short_seconds * (long_seconds / short_seconds) ** min(max(fraction, 0), 1)
        if long_score > goal:
            seconds = math.inf
        report_result("training time to 0.3.0's bits per byte, as a fraction", seconds / previous_seconds, at_most=0.5)

    def measure_large(self):
        options = {"size": "124m", "batch_size": 256, "minutes": 2, "dropout": 0, "compile": True}
        [result] = self.train("large", [(self.data / "english_books", options)])
        for name, start_fraction in (("after the first 30%", 0.3), ("at the full context", 0.76)):
            speed = compute_steady_speed(result["directory"], start_fraction)
            report_result(f"124m, tokens/s {name}", speed, at_least=600_000)

    def measure_lora(self):
        """Three epochs at the same batch size and rank. Random weights train as fast as trained ones."""
        data = self.data / "dolly/train.jsonl"
        if self.is_rehearsal:
            lines = sorted(data.read_bytes().splitlines(keepends=True), key=len)[:30]
            (data := self.directory / "dolly.jsonl").write_bytes(b"".join(lines))
        for name, shape in (REHEARSAL_LORA_SHAPES if self.is_rehearsal else LORA_SHAPES).items():
            base = self.directory / name
            run_worker("save_random_model", shape, self.tokenizer, base)
            options = {"from_": base, "lora": True, "batch_size": LORA_BATCH_SIZE, "out": f"{base}-run"}
            if self.is_rehearsal:
                options["steps"] = 2
            [ours], seconds = run_worker("train_all", [(data, options)])
            peer, peer_seconds = run_worker("train_with_trl", data, base, LORA_BATCH_SIZE, ours["steps"])
            print(f"        {name}, {ours['steps']} steps: whole command {seconds:.1f} s against {peer_seconds:.1f} s")
            report_result(f"{name}: whole command, times as fast as TRL", peer_seconds / seconds, at_least=2)
            report_result(f"{name}: training alone", peer["training_seconds"] / ours["training_seconds"], at_least=2)
            report_result(f"{name}: GB of GPU memory", ours["gpu_gb"], at_most=peer["gpu_gb"])

    def measure_generation(self):
        books, snips = self.data / "english_books", self.data / "snips"
        runs = [(books, {"size": "28m", "minutes": 0.15}), (snips / "train.jsonl", {"minutes": 0.2})]
        text_model, task_model = (result["directory"] for result in self.train("generation", runs))
        seconds = run_worker("time_one_prompt", text_model)[0]
        report_result("one prompt, steady state, times stock generate", seconds["stock"] / seconds["ours"], at_least=5)

        prompts = self.directory / "prompts.jsonl"
        lines = (snips / "train.jsonl").read_bytes().splitlines(keepends=True)
        prompts.write_bytes(b"".join(islice(cycle(lines), 20 if self.is_rehearsal else PROMPT_COUNT)))
        answers = self.directory / "answers.jsonl"
        ours = run_timed(
            *TINYGPT_COMMAND, "generate", task_model, "--prompts", prompts, "--out", answers, "--max-new-tokens", 64
        )
        run_timed(*TINYGPT_COMMAND, "export", task_model, "--to", "transformers", "--out", self.directory / "stock")
        stock, stock_seconds = run_worker("answer_with_stock", self.directory / "stock", prompts)
        actual = [json.loads(line)["answer"] for line in answers.read_bytes().splitlines()]
        agreement = statistics.mean(map(str.__eq__, actual, stock["answers"], strict=True))
        print(f"        {ours.seconds:.1f} s against {stock_seconds:.1f} s; {agreement:.2%} the same answers")
        report_result("10,000 prompts, whole command, times stock generate", stock_seconds / ours.seconds, at_least=3)
        seconds = run_worker("time_prompts", task_model, prompts)[0]
        report_result("10,000 prompts, without imports", stock["seconds"] / seconds, at_least=3)


def main():
    parts = [name.removeprefix("measure_") for name in vars(Benchmark) if name.startswith("measure_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("previous_source")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="for the LoRA bases")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as directory:
            getattr(Benchmark(arguments, Path(directory)), f"measure_{part}")()


if __name__ == "__main__":
    main()
