"""An edited model is either compiled correctly or not compiled."""

import pytest
import torch
import torch.nn.functional as F
from decoding_support import build_optimized_model, is_compiled
from support import make_random_ids

from modeling_tinygpt import TinyGPTMLP
from tinygpt.generation.decode import log_once
from tinygpt.kernels.decoding.tracing import trace_model

UNSUPPORTED_EDITS = {
    "alpha": lambda mlp, x: torch.add(x, x, alpha=3),
    "value": lambda mlp, x: torch.addcmul(x, x, x, value=0.5),
    "no kernel": lambda mlp, x: x.tanh(),
    "in place": lambda mlp, x: (x + 1).mul_(2),
    "out": lambda mlp, x: torch.mul(x, 2, out=torch.empty(x.shape)),
    "slice": lambda mlp, x: torch.cat((x[..., :16], x[..., :16]), dim=-1),
    "transpose": lambda mlp, x: x.view(*x.shape[:2], 4, 8).mT.reshape(x.shape),
    "roll over time": lambda mlp, x: x.roll(1, dims=1),
    "branch": lambda mlp, x: x if 0 in x.tolist() else -x,
    "computed weight": lambda mlp, x: x * (1 + mlp.down_proj.weight[:, 0]),
    "broadcast": lambda mlp, x: (x.view(*x.shape[:2], 4, 8) * mlp.up_proj.weight[0, :4, None]).flatten(2),
}
SUPPORTED_EDITS = {
    "keyword inputs": lambda mlp, x: torch.mul(input=x, other=F.gelu(input=x, approximate="tanh")),
    "scalar": lambda mlp, x: torch.sin(x * 0.5) + x,
}
UNTRACEABLE_EDITS = {"length": lambda mlp, x: x * x.shape[1], "first token": lambda mlp, x: x + x[:, :1]}
EDITS = UNSUPPORTED_EDITS | SUPPORTED_EDITS | UNTRACEABLE_EDITS


@pytest.mark.parametrize("name", EDITS)
def test_edited_mlp_is_compiled_correctly_or_falls_back(name, monkeypatch, capsys):
    model = build_optimized_model(tie_word_embeddings=False)
    ids = make_random_ids(2, 5)
    original_forward = TinyGPTMLP.forward
    monkeypatch.setattr(TinyGPTMLP, "forward", lambda mlp, x: EDITS[name](mlp, original_forward(mlp, x)))
    log_once.cache_clear()
    if name in UNSUPPORTED_EDITS:
        with pytest.raises(NotImplementedError):
            trace_model(model)
    expected = model.generate(ids, max_new_tokens=9, return_dict_in_generate=True).sequences  # transformers' loop
    assert model.generate(ids, max_new_tokens=9).equal(expected)
    assert is_compiled(model) == (name in SUPPORTED_EDITS)
    assert capsys.readouterr().err.count("Cannot compile") == (name not in SUPPORTED_EDITS)
