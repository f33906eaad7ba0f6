"""The speedup from a 2-layer draft model for a 6-layer verifier, on 100 outputs of 64 tokens.

    python benchmarks/speculative.py CORPUS_DIRECTORY RUNS_DIRECTORY [--width 256] [--minutes 4] [--only-train]

Both are trained first, the draft for half as long, unless RUNS_DIRECTORY has them already.
"""

import argparse
import copy
import time
from pathlib import Path

import peers
import torch
from common import report_result, split_corpus

import tinygpt
from tinygpt.data.tokenization.tokenizer import load_tokenizer

OUTPUT_COUNT = 100
PROMPT_TOKENS = 16
NEW_TOKENS = 64


def run_interleaved(runners, prompts, is_sampled):
    """Return tokens per second and the outputs. Runners alternate every ten prompts, so weights stay in CPU cache."""
    seconds = dict.fromkeys(runners, 0.0)
    outputs = {name: [] for name in runners}
    for offset in range(0, len(prompts), 10):
        for name, run in runners.items():
            run(prompts[offset], 2, is_sampled)
            start_time = time.perf_counter()
            outputs[name] += [run(prompt, NEW_TOKENS, is_sampled) for prompt in prompts[offset : offset + 10]]
            seconds[name] += time.perf_counter() - start_time
    return {name: sum(map(len, outputs[name])) / seconds[name] for name in runners}, outputs


def measure_speedup(verifier_run, draft_run, test_file):
    verifier = tinygpt.load(verifier_run)
    draft = tinygpt.load(draft_run)
    tokenizer = load_tokenizer(verifier_run)
    ids = tokenizer.backend_tokenizer.encode(test_file.read_text()).ids
    prompts = [ids[start : start + PROMPT_TOKENS] for start in range(0, len(ids), len(ids) // OUTPUT_COUNT)][
        :OUTPUT_COUNT
    ]
    untrained = type(draft)(copy.deepcopy(draft.config))
    # Otherwise it would echo its input, which is often correct.
    torch.nn.init.normal_(untrained.model.layers[0].mlp.down_proj.weight)
    drafts = {"alone": None, "draft": tinygpt.optimize(draft, "int8"), "untrained": tinygpt.optimize(untrained, "int8")}
    llama_cpp = peers.start_llama_cpp_variants(verifier, tokenizer)
    for mode, is_sampled in (("greedy", False), ("sampled", True)):
        best_peer = max(run_interleaved(llama_cpp, prompts[:10], is_sampled)[0].values())
        for weights in ("float32", "int8"):
            tinygpt.optimize(verifier, weights)
            runners = {
                name: peers.wrap_generate(verifier, assistant_model=draft_model) for name, draft_model in drafts.items()
            }
            speeds, outputs = run_interleaved(runners, prompts, is_sampled)
            base_speed, draft_speed, untrained_speed = speeds.values()
            label = f"{weights}, {mode}: {draft_speed:,.0f} against {base_speed:,.0f} tokens/s"
            label += f" (llama.cpp's best {best_peer:,.0f})"
            report_result(label, draft_speed / base_speed, at_least=1.3)
            report_result("  with a draft that is always wrong", untrained_speed / base_speed, at_least=0.9)
            if not is_sampled:
                match_count = sum(
                    expected == actual for expected, actual in zip(outputs["alone"], outputs["draft"], strict=True)
                )
                report_result("  identical outputs", match_count, at_least=OUTPUT_COUNT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("corpus", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--only-train", action="store_true")
    arguments = parser.parse_args()
    runs = arguments.runs
    minutes = arguments.minutes
    runs.mkdir(parents=True, exist_ok=True)
    train_file, test_file = split_corpus(arguments.corpus, runs)
    shape = {"layers": 6, "width": arguments.width, "vocab_size": 4096}
    verifier = tinygpt.train(train_file, out=runs / "verifier", minutes=minutes, **shape)
    draft = tinygpt.train(train_file, out=runs / "draft", minutes=minutes / 2, draft_for=verifier)
    if not arguments.only_train:
        measure_speedup(verifier, draft, test_file)
