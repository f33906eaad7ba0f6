"""Compare beam search with greedy decoding by the perplexity of their continuations of ten prompts.

python examples/tour/4_beams.py MODEL TEXT_FILE
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import tinygpt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("text_file", type=Path)
arguments = parser.parse_args()

PROMPT_LENGTH = 8
NEW_TOKEN_COUNT = 20
IGNORE_INDEX = -100
model = tinygpt.load(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
text = arguments.text_file.read_text()
prompts = [tokenizer(text[len(text) * index // 10 :][:80]).input_ids[:PROMPT_LENGTH] for index in range(10)]


@torch.no_grad()
def compute_perplexity(prompt, beam_width):
    """Beam search keeps the `beam_width` most probable prefixes at each step. A width of 1 is greedy decoding."""
    lengths = {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT}
    ids = model.generate(torch.tensor([prompt]), do_sample=False, num_beams=beam_width, **lengths)
    labels = ids.clone()
    labels[:, : len(prompt)] = IGNORE_INDEX  # score only the generated tokens
    return model(ids, labels=labels).loss.exp().item()


perplexities = torch.tensor([[compute_perplexity(prompt, beam_width) for beam_width in (1, 4)] for prompt in prompts])
print("greedy  4 beams  prompt")
for (greedy_perplexity, beam_perplexity), prompt in zip(perplexities, prompts, strict=True):
    print(f"{greedy_perplexity:6.2f} {beam_perplexity:8.2f}  {tokenizer.decode(prompt)!r}")
greedy_perplexity, beam_perplexity = perplexities.log().mean(dim=0).exp()  # geometric mean
win_count = (perplexities[:, 1] < perplexities[:, 0]).sum()
print(f"{greedy_perplexity:6.2f} {beam_perplexity:8.2f}  all ten; beams win on {win_count}")
