"""The memory of `generate --prompts` while it answers a million rows, each with a few tokens.

python benchmarks/many_rows.py MODEL [--rows 1000000]
"""

import argparse
import json
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import TINYGPT_COMMAND, report_result

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--rows", type=int, default=1_000_000)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as directory:
    prompts_file = Path(directory, "rows.jsonl")
    output_file = Path(directory, "answers.jsonl")
    rng = random.Random(0)
    with prompts_file.open("w") as file:
        for row in range(args.rows):
            print(json.dumps({"id": row, "prompt": f"play {rng.randrange(10 ** rng.randint(1, 6))}"}), file=file)
    options = ("--prompts", prompts_file, "--out", output_file, "--max-new-tokens", "2")
    process = psutil.Popen([*TINYGPT_COMMAND, "generate", args.model, *options])
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            samples.append((output_file.stat().st_size, process.memory_info().rss / 1e6))
        time.sleep(0.1)
    with output_file.open() as file:
        assert [json.loads(line)["id"] for line in file] == list(range(args.rows))
    size = output_file.stat().st_size

peaks = [
    max(rss for written_bytes, rss in samples if tenth <= 10 * written_bytes / size <= tenth + 1) for tenth in range(10)
]
print("Peak MB in each tenth of the output:", *map(round, peaks))
report_result("memory in the last tenth, against the second", peaks[-1] / peaks[1], at_most=1.1)
