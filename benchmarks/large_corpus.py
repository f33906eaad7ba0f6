"""Prepare and train on 2 GB of distinct text, made of a corpus's word pairs in random order.

python benchmarks/large_corpus.py CORPUS_DIRECTORY [GIGABYTES [FILES]]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import TINYGPT_COMMAND, read_corpus, report_result, run_timed

import tinygpt.cli
from tinygpt.data.deduplication.duplicates import RepeatFinder
from tinygpt.data.splits import Splits

CHUNK_CHARACTERS = 8192
BATCH_SIZE = 512
REPEAT_COUNT = 3
# A budget that needs every token, so that a dry run prepares them all.
DRY_RUN_OPTIONS = ["--size", "28m", "--steps", 10**7, "--dry-run"]


def write_corpus(text, directory, gigabytes, files):
    pairs = np.array(re.findall(r"\S+\s+\S+\s+", text), object)
    rng = np.random.default_rng(0)
    part_count = max(files, 2000)
    pairs_per_part = int(gigabytes * 1e9 / part_count / len(text.encode()) * len(pairs))
    directory.mkdir()
    for index in range(part_count):
        with (directory / f"{index % files}.txt").open("a") as file:
            file.write("".join(rng.choice(pairs, pairs_per_part).tolist()))
    return sum(file.stat().st_size for file in directory.iterdir())


def prepare_data(data):
    """Run the command in this process, and print the seconds spent on deduplication."""
    durations = []

    def add_timer(function):
        def wrapper(*arguments):
            start_time = time.perf_counter()
            result = function(*arguments)
            durations.append(time.perf_counter() - start_time)
            return result

        return wrapper

    timed_methods = [
        (RepeatFinder, "add"),
        (RepeatFinder, "find_repeated_spans"),
        (Splits, "_remove_shared_spans"),
    ]
    for owner, name in timed_methods:
        setattr(owner, name, add_timer(getattr(owner, name)))
    try:
        tinygpt.cli.main(["train", data, *map(str, DRY_RUN_OPTIONS)])
    finally:
        print(sum(durations))


def measure_tokenizer_throughput(text, cache):
    """Return the bytes per second of `tokenizers` alone, on text in memory, discarding the ids."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(next(cache.glob("tokenizer-*/tokenizer.json"))))
    chunks = [text[start : start + CHUNK_CHARACTERS] for start in range(0, len(text), CHUNK_CHARACTERS)]
    start_time = time.perf_counter()
    for offset in [*range(0, len(chunks), BATCH_SIZE)] * REPEAT_COUNT:
        tokenizer.encode_batch_fast(chunks[offset : offset + BATCH_SIZE])
    return REPEAT_COUNT * len(text.encode()) / (time.perf_counter() - start_time)


def main(corpus, gigabytes="2", files="1"):
    text = read_corpus(corpus)
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        cache = Path(name, "cache")
        size = write_corpus(text, data, float(gigabytes), int(files))
        cold_run = run_timed(sys.executable, __file__, "--prepare", data, cache=cache)
        print(
            f"{size / 1e9:.2f} GB in {files} files: {cold_run.seconds:.0f} s, {size / cold_run.seconds / 1e6:.1f} MB/s"
        )
        report_result(
            "fraction of time spent on deduplication",
            float(cold_run.stdout.split()[-1]) / cold_run.seconds,
            at_most=0.1,
        )
        report_result("GB of anonymous memory", cold_run.peak_anonymous_gb, at_most=2)
        report_result(
            "speed, against tokenizers alone",
            size / cold_run.seconds / measure_tokenizer_throughput(text, cache),
            at_least=0.8,
        )
        report_result(
            "seconds for a second run",
            run_timed(*TINYGPT_COMMAND, "train", data, *DRY_RUN_OPTIONS, cache=cache).seconds,
            at_most=10,
        )


if __name__ == "__main__":
    if sys.argv[1] == "--prepare":
        prepare_data(sys.argv[2])
    else:
        main(*sys.argv[1:])
