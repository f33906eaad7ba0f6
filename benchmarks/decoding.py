"""Decoding speed beside stock transformers, llama.cpp and CTranslate2, on the same weights and threads.

    python benchmarks/decoding.py [SIZE...] [--parts plain optimized other memory gpu] [--baseline DIRECTORY]

The peers are `llama-cpp-python`, built on this machine, and `ctranslate2` if it is installed.
Weights are random, and times are medians.
`--baseline` names the source of another version, against which `optimize` may lose 3% at most.
"""

import argparse
import copy
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import product
from pydoc_data.topics import topics
from subprocess import PIPE, Popen

import peers
import torch
from common import BENCHMARKS_DIRECTORY, report_result, run_timed

import tinygpt
from modeling_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from tinygpt.data.tokenization.tokenizer import train_tokenizer
from tinygpt.generation.text import DEFAULT_SAMPLING
from tinygpt.models.layouts import convert_to_stock
from tinygpt.storage.cache import get_cache_directory
from tinygpt.training.planning.shape import NAMED_SIZES

SHAPES = NAMED_SIZES | {"135m": (30, 576, 9, 3, 1536, 49152)}  # SmolLM2's
SHAPE_FIELDS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
ROUND_COUNTS = {"1m": 31, "4m": 9, "28m": 3, "124m": 3, "135m": 3}
TARGET_SPEEDUPS = {"1m": 1.7, "4m": 1.7, "28m": 1.4, "124m": 1.3, "135m": 1.3}  # the targets for plain `generate`
PROMPT_TOKENS = 16
NEW_TOKENS = 128
WARMUP_TOKENS = 12
MODES = {"greedy": {}, "sampled": DEFAULT_SAMPLING}
OTHER_WORKLOADS = {  # rows, prompt tokens, new tokens, settings
    "first token": (1, PROMPT_TOKENS, 1, {}),
    "512-token prompt": (1, 512, 16, {}),
    "batch 32": (32, PROMPT_TOKENS, 16, {}),
    "4 beams": (1, PROMPT_TOKENS, 16, {"num_beams": 4}),
}
WORKER = """
import json, sys, torch, tinygpt
model = tinygpt.optimize(tinygpt.load(sys.argv[1]), sys.argv[2])
for line in sys.stdin:
    rows, settings = json.loads(line)
    print(len(model.generate(torch.arange(16 * rows).view(rows, 16), **settings)), flush=True)
"""
MEMORY_PROBE = """
import sys, time, torch, transformers
if sys.argv[2] != "stock": import modeling_tinygpt, tinygpt
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
start_time = time.perf_counter()
if sys.argv[2] in ("float32", "int8"): tinygpt.optimize(model, sys.argv[2])
print(time.perf_counter() - start_time)
model.generate(torch.ones(8, 16, dtype=torch.long), max_new_tokens=32)
"""


def measure_median_seconds(size, runners, count):
    """Return each runner's median time. Rounds are interleaved, after one short warm-up round."""
    seconds = {name: [] for name in runners}
    for round_index in range(ROUND_COUNTS[size] + 1):
        for name, run in runners.items():
            time.sleep(0.02)  # let the previous runner's threads stop spinning
            start_time = time.perf_counter()
            run(count if round_index else min(count, WARMUP_TOKENS))
            seconds[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def time_models(size, models, rows, prompt, count, settings):
    ids = torch.randint(256, (rows, prompt), device=models["stock"].device)
    runners = {
        name: lambda count, model=model: model.generate(ids, max_new_tokens=count, **settings).cpu()
        for name, model in models.items()
    }
    return measure_median_seconds(size, runners, count)


def build_optimized_models(model):
    return {weights: tinygpt.optimize(copy.deepcopy(model), weights) for weights in ("float32", "int8")}


def benchmark_plain(size, model):
    models = {"plain": model, "stock": convert_to_stock(model)}
    for rows in (1, 8):
        for mode, settings in MODES.items():
            seconds = time_models(size, models, rows, PROMPT_TOKENS, NEW_TOKENS, settings)
            speed, reference_speed = (rows * NEW_TOKENS / elapsed for elapsed in seconds.values())
            label = f"{size}, plain, batch {rows}, {mode}: {speed:,.0f} against stock's {reference_speed:,.0f} tokens/s"
            report_result(label, speed / reference_speed, at_least=TARGET_SPEEDUPS[size])


def benchmark_optimized(size, model):
    tokenizer = train_tokenizer(topics.values(), 512)
    prompt = torch.randint(10, 256, (PROMPT_TOKENS,)).tolist()
    runners = peers.start_llama_cpp_variants(model, tokenizer)
    for weights, optimized_model in build_optimized_models(model).items():
        runners["tinygpt", weights] = peers.wrap_generate(optimized_model)
        if find_spec("ctranslate2"):
            runners["CTranslate2", weights] = peers.start_ctranslate2(model, tokenizer, weights)
    for mode in MODES:
        bound_runners = {name: partial(run, prompt, is_sampled=mode == "sampled") for name, run in runners.items()}
        speeds = {
            name: NEW_TOKENS / seconds
            for name, seconds in measure_median_seconds(size, bound_runners, NEW_TOKENS).items()
        }
        llama_cpp_speeds = {
            weight_format: max(speeds["llama.cpp", weight_format, flash] for flash in (False, True))
            for weight_format in peers.LLAMA_CPP_FORMATS
        }
        peer_speeds = llama_cpp_speeds | {
            " ".join(name): speed for name, speed in speeds.items() if name[0] == "CTranslate2"
        }
        print(f"{size}, {mode}, llama.cpp: " + ", ".join(f"{name} {speed:,.0f}" for name, speed in peer_speeds.items()))
        for weights, weight_formats in (("float32", ["float32"]), ("int8", ["float16", "q8_0"])):
            speed = speeds["tinygpt", weights]
            best_peer_speed = max(llama_cpp_speeds[weight_format] for weight_format in weight_formats)
            report_result(
                f"  {weights}, {speed:,.0f} tokens/s", speed / best_peer_speed, at_least=0.7 if size == "1m" else 1
            )


def benchmark_other_workloads(size, model):
    models = {"stock": convert_to_stock(model), "plain": model} | build_optimized_models(model)
    for workload, arguments in OTHER_WORKLOADS.items():
        seconds = time_models(size, models, *arguments)
        stock_seconds = seconds.pop("stock")
        ratios = ", ".join(f"{name} {stock_seconds / elapsed:.2f}" for name, elapsed in seconds.items())
        report_result(
            f"{size}, {workload}, stock {1000 * stock_seconds:,.1f} ms: {ratios}; minimum",
            stock_seconds / max(seconds.values()),
            at_least=1,
        )


def benchmark_memory(size, model):
    build_optimized_models(model)  # fills the cache
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(f"{directory}/tinygpt")
        convert_to_stock(model).save_pretrained(f"{directory}/stock")
        stock_gb = run_timed(sys.executable, "-c", MEMORY_PROBE, f"{directory}/stock", "stock").peak_gb
        for name in ("plain", "float32", "int8"):
            result = run_timed(
                sys.executable, "-c", MEMORY_PROBE, f"{directory}/tinygpt", name, cache=get_cache_directory()
            )
            report_result(f"{size}, {name}, GB of memory", result.peak_gb, at_most=stock_gb)
            if name != "plain":
                report_result("  seconds to optimize, with the kernels in the cache", float(result.stdout), at_most=2)


def compare_with_baseline(size, model, baseline):
    """Each version runs in a separate process, and rounds are interleaved."""

    def generate(worker, rows, settings, count):
        print(json.dumps([rows, settings | {"max_new_tokens": count}]), file=worker.stdin, flush=True)
        assert int(worker.stdout.readline()) == rows

    for weights in ("float32", "int8"):
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            model.save_pretrained(directory)
            command = [sys.executable, "-P", "-c", WORKER, directory, weights]
            workers = {}
            for name, source in (("tinygpt", BENCHMARKS_DIRECTORY.parent), ("baseline", baseline)):
                env = os.environ | {"PYTHONPATH": str(source)}
                workers[name] = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=env))
            for rows, (mode, settings) in product((1, 8), MODES.items()):
                runners = {name: partial(generate, worker, rows, settings) for name, worker in workers.items()}
                speed, reference_speed = (
                    rows * NEW_TOKENS / elapsed
                    for elapsed in measure_median_seconds(size, runners, NEW_TOKENS).values()
                )
                label = f"{size}, {weights}, batch {rows}, {mode}: "
                label += f"{speed:,.0f} against baseline's {reference_speed:,.0f} tokens/s"
                report_result(label, speed / reference_speed, at_least=0.97)


def benchmark_gpu(size, model):
    models = {"stock": convert_to_stock(model).cuda(), "optimized": tinygpt.optimize(copy.deepcopy(model).cuda())}
    for mode, settings in MODES.items():
        stock_seconds, optimized_seconds = time_models(size, models, 1, PROMPT_TOKENS, NEW_TOKENS, settings).values()
        report_result(
            f"{size}, CUDA, {mode}: {NEW_TOKENS / optimized_seconds:,.0f} tokens/s, speedup",
            stock_seconds / optimized_seconds,
            at_least=5,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parts = {
        "plain": benchmark_plain,
        "optimized": benchmark_optimized,
        "other": benchmark_other_workloads,
        "memory": benchmark_memory,
        "gpu": benchmark_gpu,
    }
    parser.add_argument("sizes", nargs="*", default=["1m", "4m", "28m", "135m"])
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts)[:-1])
    parser.add_argument("--baseline")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        *shape, vocab_size = SHAPES[size]
        config = TinyGPTConfig(
            **dict(zip(SHAPE_FIELDS, shape, strict=True)), vocab_size=vocab_size, max_position_embeddings=1024
        )
        model = TinyGPTForCausalLM(config).eval()
        for part in arguments.parts:
            parts[part](size, model)
        if arguments.baseline:
            compare_with_baseline(size, model, arguments.baseline)
