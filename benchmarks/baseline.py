"""The baseline: the recipe that nanoGPT's README gives for a CPU, in plain PyTorch, on a corpus's characters.

    python benchmarks/baseline.py TRAIN_FILE TEST_FILE

Prints JSON. It evaluates once, after the last step, and saves nothing, so it has no overhead.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

LAYER_COUNT = 4
HEAD_COUNT = 4
WIDTH = 128
CONTEXT = 64
BATCH_SIZE = 12
STEP_COUNT = 2000
WARMUP_STEPS = 100
PEAK_LR = 1e-3
FINAL_LR = 1e-4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_in = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        parts = self.qkv(self.norms[0](x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2) for part in parts)
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.token_embedding = nn.Embedding(vocab_size, WIDTH)
        self.position_embedding = nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(*(Block() for _ in range(LAYER_COUNT)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYER_COUNT) if "_out" in name else 0.02)

    def forward(self, windows):
        x = self.body(self.token_embedding(windows[:, :-1]) + self.position_embedding.weight)
        return F.cross_entropy(F.linear(x, self.token_embedding.weight).flatten(0, 1), windows[:, 1:].flatten())


def compute_learning_rate(step):
    if step < WARMUP_STEPS:
        return PEAK_LR * (step + 1) / (WARMUP_STEPS + 1)
    return (
        FINAL_LR
        + (PEAK_LR - FINAL_LR) * (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (STEP_COUNT - WARMUP_STEPS))) / 2
    )


def main(train_file, test_file):
    texts = [np.frombuffer(Path(file).read_text().encode("utf-32-le"), np.uint32) for file in (train_file, test_file)]
    is_in_vocabulary = sum(np.bincount(text, minlength=sys.maxunicode + 1) for text in texts) > 0
    train_ids, test_ids = (torch.from_numpy((is_in_vocabulary.cumsum() - 1).astype(np.int32)[text]) for text in texts)

    torch.manual_seed(0)
    model = GPT(int(is_in_vocabulary.sum()))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    windows = train_ids.unfold(0, CONTEXT + 1, 1)
    for step in range(STEP_COUNT):
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(step)
        model(windows[torch.randint(len(windows), (BATCH_SIZE,))].long()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    scoring_start_time = time.perf_counter()
    with torch.inference_mode():
        windows = test_ids.unfold(0, CONTEXT + 1, CONTEXT)
        nats = sum(model(batch.long()).item() * len(batch) for batch in windows.split(32)) / len(windows)
    bits_per_byte = nats / math.log(2) * len(test_ids) / Path(test_file).stat().st_size
    print(json.dumps({"bits_per_byte": bits_per_byte, "scoring_seconds": time.perf_counter() - scoring_start_time}))


if __name__ == "__main__":
    main(*sys.argv[1:])
