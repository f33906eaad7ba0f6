"""Answers per second for a file of short prompts, whole command, against llama.cpp and stock `generate`.

python benchmarks/answers.py MODEL ROWS.jsonl [--rows 10000] [--max-new-tokens 64] [--repeats 3]

All run the same float32 weights greedily on two threads. Each peer is first tuned on the 20% of the prompts
closest to the median length. A random sample would pad large batches more than the whole file does.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from common import BENCHMARKS_DIRECTORY, TINYGPT_COMMAND, report_result, run_timed

import tinygpt
from tinygpt.commands.load import open_model
from tinygpt.data.corpus import Corpus
from tinygpt.data.prompts import read_prompts
from tinygpt.models.kind import supports_chat
from tinygpt.models.layouts import convert_to_stock
from tinygpt.options import ReadOptions

TASK_TARGETS = {"llama.cpp": 2, "stock": 3}
PRETRAINED_TARGETS = {"llama.cpp": 1.2}
CANDIDATE_SETTINGS = {
    "llama.cpp": [
        {"slots": slots, "unified": unified, "flash": flash}
        for slots in (16, 32, 64, 128)
        for unified in (False, True)
        for flash in (0, 1)
    ],
    "stock": [{"batch_size": batch_size} for batch_size in (32, 64, 128, 256, 512)],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompts")
parser.add_argument("--rows", type=int, default=10_000)
parser.add_argument("--max-new-tokens", type=int, default=64)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument(
    "--settings", type=json.loads, default=CANDIDATE_SETTINGS, help="The candidate settings of each peer, as JSON."
)
args = parser.parse_args()
os.environ["OMP_NUM_THREADS"] = "2"

texts = [prompt.text for prompt in islice(cycle(read_prompts(Corpus(args.prompts, ReadOptions()))), args.rows)]
model, tokenizer = open_model(args.model, None, "cpu")
rendered = texts
if supports_chat(model, tokenizer):
    chats = [[{"role": "user", "content": text}] for text in texts]
    rendered = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
targets = TASK_TARGETS if getattr(model.config, "trained_with", None) else PRETRAINED_TARGETS

with tempfile.TemporaryDirectory() as temporary:
    directory = Path(temporary)
    (directory / "rows.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    (directory / "all.json").write_text(json.dumps(rendered))
    (directory / "tuning.json").write_text(
        json.dumps(sorted(rendered, key=len)[args.rows * 2 // 5 : args.rows * 3 // 5])
    )
    model_paths = {"llama.cpp": tinygpt.export(args.model, to="gguf", dtype="float32", out=directory / "model.gguf")}
    model_paths["stock"] = directory / "stock"
    convert_to_stock(model).save_pretrained(model_paths["stock"])
    tokenizer.save_pretrained(model_paths["stock"])

    def run_peer(name, prompts, settings):
        script = BENCHMARKS_DIRECTORY / "answer_peers.py"
        return run_timed(
            sys.executable,
            script,
            name,
            model_paths[name],
            directory / prompts,
            args.max_new_tokens,
            json.dumps(settings),
        )

    def tune_peer(name, candidates):
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda settings: run_peer(name, "tuning.json", settings).seconds)

    best_settings = {name: tune_peer(name, candidates) for name, candidates in args.settings.items()}
    seconds = {name: [] for name in ("tinygpt", *best_settings)}
    answers = {}
    for repeat in range(args.repeats):
        output_file = directory / f"{repeat}.jsonl"
        options = ["--prompts", directory / "rows.jsonl", "--out", output_file]
        options += ["--greedy", "--max-new-tokens", args.max_new_tokens]
        seconds["tinygpt"].append(run_timed(*TINYGPT_COMMAND, "generate", args.model, *options).seconds)
        answers["tinygpt"] = [json.loads(line)["answer"] for line in output_file.read_bytes().splitlines()]
        for name, settings in best_settings.items():
            result = run_peer(name, "all.json", settings)
            seconds[name].append(result.seconds)
            answers[name] = json.loads(result.stdout)

medians = {name: statistics.median(times) for name, times in seconds.items()}
for name, median in medians.items():
    match_fraction = statistics.mean(map(str.__eq__, answers[name], answers["tinygpt"], strict=True))
    throughput = args.rows / median
    settings = best_settings.get(name, "")
    print(f"{name:10}{median:6.1f} s {throughput:7.1f} answers/s, {match_fraction:.2%} identical {settings}")
for name in sorted(targets.keys() & medians.keys()):
    report_result(f"answers per second, against {name}", medians[name] / medians["tinygpt"], at_least=targets[name])
