"""Verify the loss, the parallel forward pass and the KV cache on a model with a 20-token vocabulary.

python examples/tour/2_by_hand.py
"""

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

from modeling_tinygpt import TinyGPTConfig, TinyGPTForCausalLM

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = TinyGPTConfig(vocab_size=20, hidden_size=32, intermediate_size=64, num_hidden_layers=2)
model = TinyGPTForCausalLM(config).eval()
ids = torch.randint(20, (1, 32))
for weight in model.parameters():  # at initialization each layer is the identity, which makes the checks trivial
    weight += 0.2 * torch.randn_like(weight)
positions = range(ids.shape[1])

# 1. The loss is the mean negative log-probability that each position assigns to the next token.
output = model(ids, labels=ids)
probabilities = output.logits[0].softmax(dim=-1)
losses = [-probabilities[position, ids[0, position + 1]].log() for position in positions[:-1]]
manual_loss = torch.stack(losses).mean()
torch.testing.assert_close(manual_loss, output.loss)
print(f"The loss by hand is {manual_loss:.4f}, and the model's is {output.loss:.4f}.")

# 2. With a causal mask, one forward pass gives the logits of every prefix, so all positions train in parallel.
with FlopCounterMode(display=False) as uncached_counter:
    prefix_logits = torch.stack([model(ids[:, : position + 1]).logits[0, -1] for position in positions])
torch.testing.assert_close(prefix_logits, output.logits[0], atol=1e-4, rtol=0)
max_error = (prefix_logits - output.logits[0]).abs().max()
print(f"One pass and {len(positions)} passes differ by {max_error:.0e} at most.")

# 3. For the same reason, a token's keys and values never change. With a KV cache, each token is processed once.
cache = DynamicCache()
with FlopCounterMode(display=False) as cached_counter:
    cached_logits = torch.stack([model(ids[:, [position]], cache=cache).logits[0, -1] for position in positions])
torch.testing.assert_close(cached_logits, output.logits[0], atol=1e-4, rtol=0)
cached_flops = cached_counter.get_total_flops()
uncached_flops = uncached_counter.get_total_flops()
print(f"The KV cache gives the same logits in {cached_flops:,} FLOPs instead of {uncached_flops:,}.")
