"""`tinygpt eval` on GPT-2, against stock transformers over the same windows.

python benchmarks/agreement.py TEXT_FILE
"""

import sys
import time
from pathlib import Path

import torch
from common import report_result
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygpt

MODEL = "openai-community/gpt2"
CONTEXT = 1024


@torch.no_grad()
def compute_stock_loss(file):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(tokenizer.eos_token + Path(file).read_text(), return_tensors="pt").input_ids[0]
    windows = zip(ids[:-1].split(CONTEXT), ids[1:].split(CONTEXT), strict=True)
    losses = (
        torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum")
        for inputs, targets in windows
    )
    return sum(map(float, losses)) / (len(ids) - 1)


if __name__ == "__main__":
    start_time = time.perf_counter()
    tinygpt_loss = tinygpt.eval(MODEL, sys.argv[1])["loss"]
    stock_start_time = time.perf_counter()
    stock_loss = compute_stock_loss(sys.argv[1])
    print(f"TinyGPT: {tinygpt_loss:.6f} in {stock_start_time - start_time:.0f} s")
    print(f"stock: {stock_loss:.6f} in {time.perf_counter() - stock_start_time:.0f} s")
    report_result("loss difference in percent", 100 * abs(tinygpt_loss / stock_loss - 1), at_most=0.1)
