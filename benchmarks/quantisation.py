"""The loss increase from TinyGPT's int8 weights and llama.cpp's formats, measured with their decoding kernels.

python benchmarks/quantisation.py TEXT_FILE MODEL...
"""

import sys
from pathlib import Path

import peers
import torch
import torch.nn.functional as F
from common import report_result

import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.generation.backends.selection import select_backend

WINDOW_COUNT = 16
WINDOW_LENGTH = 256


@torch.inference_mode()
def compute_loss(model, windows):
    total = 0.0
    for ids in windows.split(1):
        step = select_backend(model).create_step(torch.ones_like(ids))
        logits = step(ids, WINDOW_LENGTH, WINDOW_LENGTH - 1)  # the prompt is one token
        total += F.cross_entropy(logits[:, 0], ids[0, 2:]).item()
    return total


def main(text_file, *names):
    for name in names:
        tokenizer = load_tokenizer(name)
        ids = TextEncoder(tokenizer).encode_prompt(Path(text_file).read_text())
        windows = torch.tensor(ids).unfold(0, WINDOW_LENGTH + 1, len(ids) // WINDOW_COUNT).contiguous()
        model = tinygpt.load(name)
        float32_loss = compute_loss(model, windows)
        for weight_format in peers.LLAMA_CPP_FORMATS[2:]:
            send_request = peers.start_llama_cpp(model, tokenizer, weight_format, flash_attention=False)
            peer_loss = send_request(windows=windows.tolist())
            print(f"{name}: llama.cpp's {weight_format} adds {100 * (peer_loss / float32_loss - 1):.2f}%")
        increase_percent = 100 * (compute_loss(tinygpt.optimize(model, "int8"), windows) / float32_loss - 1)
        report_result(f"{name}: percent more bits per byte", increase_percent, at_most=0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
