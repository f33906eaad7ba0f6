"""Shared benchmark utilities: timing whole processes, splitting a corpus, and reporting against a target."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCHMARKS_DIRECTORY = Path(__file__).parent
# With -P, PYTHONPATH selects the source to measure, and the working directory does not.
TINYGPT_COMMAND = [sys.executable, "-P", "-m", "tinygpt"]
AVX2_ENVIRONMENT = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass
class ProcessResult:
    stdout: str
    seconds: float
    peak_gb: float
    peak_anonymous_gb: float  # excludes memory-mapped files, which the OS can evict


def run_timed(*command, cache=None, env=None):
    """Run a process, and measure its wall time and peak memory. Without a `cache` directory, the cache is empty."""
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        start_time = time.perf_counter()
        peak_bytes = 0
        peak_anonymous_bytes = 0
        env = os.environ | {"TINYGPT_CACHE": str(cache or empty_cache)} | (env or {})
        process = psutil.Popen(list(map(str, command)), env=env, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss)
                peak_anonymous_bytes = max(peak_anonymous_bytes, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(stderr.read())
        return ProcessResult(stdout.read(), seconds, peak_bytes / 1e9, peak_anonymous_bytes / 1e9)


def read_corpus(corpus_directory):
    return "".join(file.read_text() for file in sorted(Path(corpus_directory).glob("*.txt")))


def split_corpus(corpus_directory, output_directory):
    """Write the first 90% to train.txt and the last 10% to test.txt, and return both paths."""
    text = read_corpus(corpus_directory)
    files = (Path(output_directory, "train.txt"), Path(output_directory, "test.txt"))
    split_index = len(text) * 9 // 10
    for file, part in zip(files, (text[:split_index], text[split_index:]), strict=True):
        file.write_bytes(part.encode())
    return files


def evaluate_model(model, test_file):
    command = [*TINYGPT_COMMAND, "eval", model, test_file, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def train_and_score(train_file, test_file, seconds, *options, env=None):
    """Run `tinygpt train` with a cold cache. Return its ProcessResult and its bits per byte on the test file."""
    with tempfile.TemporaryDirectory() as run_directory:
        result = run_timed(
            *TINYGPT_COMMAND, "train", train_file, "--out", run_directory, "--minutes", seconds / 60, *options, env=env
        )
        return result, evaluate_model(run_directory, test_file)["bits_per_byte"]


def report_result(label, measured, *, at_most=None, at_least=None):
    is_met = (at_most is None or measured <= at_most) and (at_least is None or measured >= at_least)
    target = f"at most {at_most:.4g}" if at_least is None else f"at least {at_least:.4g}"
    print(f"{'met   ' if is_met else 'MISSED'}  {label}: {measured:.4g} ({target})", flush=True)
