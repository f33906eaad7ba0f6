"""Derive causal attention from a prefix average.

python examples/tour/1_triangle.py MODEL [PROMPT]
"""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import tinygpt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("prompt", nargs="?", default="The old man looked at the sea, and the sea")
arguments = parser.parse_args()

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = tinygpt.load(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
ids = tokenizer(arguments.prompt, return_tensors="pt").input_ids
embeddings = model.model.embed_tokens(ids[0])  # (token_count, width)
token_count, width = embeddings.shape
causal_mask = torch.ones(token_count, token_count, dtype=torch.bool).tril()


def apply_causal_softmax(scores):
    """Normalize each row to weights that sum to 1, with weight 0 at future positions."""
    return scores.masked_fill(~causal_mask, -torch.inf).softmax(dim=-1)


# 1. The mean of each prefix is one matrix product with a lower-triangular matrix of uniform weights.
uniform_weights = apply_causal_softmax(torch.zeros(token_count, token_count))
prefix_means = torch.stack([embeddings[: position + 1].mean(dim=0) for position in range(token_count)])
torch.testing.assert_close(uniform_weights @ embeddings, prefix_means)
print("The triangular matrix times the embeddings equals the mean of each prefix.")

# 2. The scores can be learned parameters, here trained to copy the previous token. They do not depend on the input.
scores = torch.zeros(token_count, token_count, requires_grad=True)
optimizer = torch.optim.Adam([scores], lr=0.1)
with torch.enable_grad():
    for _ in range(30):
        inputs = torch.randn(32, token_count, width)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss((apply_causal_softmax(scores) @ inputs)[:, 1:], inputs[:, :-1]).backward()
        optimizer.step()
learned_weights = apply_causal_softmax(scores)
print(f"Learned scores give the previous token {learned_weights.diagonal(-1).mean():.0%} of the attention.")

# 3. The scores can be query-key dot products. With identity projections, each token attends to similar tokens.
query = key = torch.nn.functional.rms_norm(embeddings, [width])
content_weights = apply_causal_softmax(query @ key.T / width**0.5 / 3)

# 4. The trained model does the same with learned query and key projections, in each head of each layer.
model_weights = model(ids, output_attentions=True).attentions[-1][0, 0]
assert not model_weights[~causal_mask].any()
print("In the trained model too, no token attends to a future position.")

figure = Figure(figsize=(13, 3.7), layout="constrained")
labels = [tokenizer.decode(token_id) for token_id in ids[0]]
panels = {
    "prefix average": uniform_weights,
    "learned weights": learned_weights,
    "by content": content_weights,
    "the real model": model_weights,
}
for axes, (title, weights) in zip(figure.subplots(1, 4), panels.items(), strict=True):
    axes.imshow(weights.masked_fill(~causal_mask, torch.nan).numpy(), vmin=0, vmax=1)
    axes.set(title=title, xticks=range(token_count), yticks=range(token_count), yticklabels=labels)
    axes.set_xticklabels(labels, rotation=90)
figure.savefig("triangle.png", dpi=80)
