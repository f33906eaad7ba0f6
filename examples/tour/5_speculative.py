"""Speculative decoding: a small model drafts several tokens, and a large model verifies them in one forward pass.

python examples/tour/5_speculative.py TEXT_FILE [MINUTES]
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import tinygpt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text_file")
parser.add_argument("minutes", nargs="?", type=float, default=4.0)
arguments = parser.parse_args()

text_file = arguments.text_file
minutes = arguments.minutes
verifier_run = tinygpt.train(text_file, out="runs/verifier", minutes=minutes, layers=6, width=384, vocab_size=4096)
draft_run = tinygpt.train(text_file, out="runs/draft", minutes=minutes / 2, draft_for=verifier_run)  # 2 layers
verifier = tinygpt.optimize(tinygpt.load(verifier_run))
draft = tinygpt.optimize(tinygpt.load(draft_run), "int8")

text = Path(text_file).read_text()
tokenizer = AutoTokenizer.from_pretrained(verifier_run)
prompts = [torch.tensor([tokenizer(text[len(text) * index // 20 :][:60]).input_ids]) for index in range(20)]


def time_generation(**settings):
    start_time = time.perf_counter()
    outputs = [verifier.generate(ids, max_new_tokens=64, do_sample=False, **settings).tolist() for ids in prompts]
    return outputs, time.perf_counter() - start_time


# Decoding is memory-bandwidth bound, so verifying four tokens costs little more than generating one.
baseline_outputs, baseline_seconds = time_generation()
speculative_outputs, speculative_seconds = time_generation(assistant_model=draft)
assert speculative_outputs == baseline_outputs  # a rejected draft token is replaced by the verifier's token
speedup = baseline_seconds / speculative_seconds
print(f"Baseline {baseline_seconds:.2f} s, with the draft {speculative_seconds:.2f} s: a speedup of {speedup:.2f}.")
print(f"All {len(prompts)} outputs are identical.")
