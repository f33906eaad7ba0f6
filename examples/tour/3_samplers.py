"""Compare five decoding strategies on one prompt.

python examples/tour/3_samplers.py MODEL [PROMPT]
"""

import argparse

import tinygpt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("prompt", nargs="?", default="It was a dark")
arguments = parser.parse_args()

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}  # the model's own distribution
SAMPLERS = {
    "greedy": {"greedy": True},  # argmax, which soon repeats itself
    "temperature 0.5": UNFILTERED | {"temperature": 0.5},  # sharpens the distribution, but removes no token
    "temperature 1.5": UNFILTERED | {"temperature": 1.5},
    "top-k 10": UNFILTERED | {"top_k": 10},  # a fixed number of candidates, whatever the entropy
    "top-p 0.9": UNFILTERED | {"top_p": 0.9},  # the smallest set with cumulative probability 0.9
    "min-p 0.1": UNFILTERED | {"min_p": 0.1},  # tokens with at least 0.1 times the maximum probability
}
for name, settings in SAMPLERS.items():
    text = tinygpt.generate(arguments.model, arguments.prompt, max_new_tokens=24, seed=0, **settings)
    print(f"{name:16} {text!r}")
