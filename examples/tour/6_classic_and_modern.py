"""Compare GPT-2's components with current ones at equal compute, and plot a small scaling curve.

python examples/tour/6_classic_and_modern.py TEXT_FILE [STEPS]
"""

import argparse
import math
from pathlib import Path

from matplotlib.figure import Figure

import tinygpt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text_file")
parser.add_argument("steps", nargs="?", type=int, default=400)
arguments = parser.parse_args()

COMMON_OPTIONS = {
    "layers": 2,
    "vocab_size": 1024,
    "context": 64,
    "batch_size": 32,
    "out": "runs/tour",
    "overwrite": True,
}
VARIANTS = {  # the GELU MLP has two matrices and SwiGLU has three, so GELU is 1.5 times as wide for equal FLOPs
    "learned, GELU": {"positions": "learned", "activation": "gelu", "feed_forward": 528},
    "sinusoidal, GELU": {"positions": "sinusoidal", "activation": "gelu", "feed_forward": 528},
    "rotary, GELU": {"positions": "rope", "activation": "gelu", "feed_forward": 528},
    "rotary, SwiGLU": {"positions": "rope", "activation": "swiglu", "feed_forward": 352},
}


# The end of the text is held out, so that every run is scored on the same test set.
text = Path(arguments.text_file).read_text()
train_path = Path("runs/tour.txt")
test_path = Path("runs/tour-test.txt")
split_index = len(text) - min(len(text) // 10, 200_000)
train_path.parent.mkdir(exist_ok=True)
train_path.write_text(text[:split_index])
test_path.write_text(text[split_index:])


def train_and_score(width, steps, **architecture_options):
    """Return the training FLOPs (6 * parameters * tokens) and the test bits per byte."""
    run = tinygpt.train(train_path, width=width, steps=steps, **COMMON_OPTIONS, **architecture_options)
    flops = 6 * tinygpt.load(run).num_parameters() * run.tokens
    return flops, tinygpt.eval(run, test_path)["bits_per_byte"]


figure = Figure(figsize=(10, 3.5), layout="constrained")
ablation_axes, scaling_axes = figure.subplots(1, 2)
for name, architecture_options in VARIANTS.items():
    _, score = train_and_score(128, arguments.steps, **architecture_options)
    print(f"{name:17} {score:.3f} bits per byte")
    ablation_axes.plot(score, name, "o", color="C0")
ablation_axes.grid(axis="y")
ablation_axes.set(xlabel="bits per byte (lower is better)", title="Equal compute")

# A smaller model improves faster but plateaus earlier, so the optimal size grows with the compute budget.
for width, step_multipliers in ((32, (0.5, 1.5, 4)), (64, (0.25, 0.75, 2)), (128, (0.1, 0.3, 1))):
    points = [train_and_score(width, max(1, round(multiplier * arguments.steps))) for multiplier in step_multipliers]
    print(f"width {width:3}:", ", ".join(f"{score:.3f} after {flops:.0e}" for flops, score in points))
    scaling_axes.semilogx(*zip(*points, strict=True), "o-", label=f"width {width}")
scaling_axes.set(xlabel="operations", ylabel="bits per byte", title="Scaling")
scaling_axes.minorticks_off()
scaling_axes.set_xlim(left=10 ** int(math.log10(scaling_axes.get_xlim()[0])))
scaling_axes.legend()
figure.savefig("classic_and_modern.png", dpi=90)
