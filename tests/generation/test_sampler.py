"""The sampler, compared with transformers' logits warpers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import build_random_model, make_random_ids

from tinygpt.generation.sampling import WARPERS, compute_probabilities
from tinygpt.models.layouts import convert_to_stock


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.3},
    ],
)
def test_sampling_has_the_stock_distribution(settings):
    model = build_random_model()
    ids = make_random_ids(1, 3)
    sample_count = 6000
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 1} | settings
    stock_output = convert_to_stock(model).generate(ids, **settings, output_scores=True, return_dict_in_generate=True)
    expected = stock_output.scores[0][0].softmax(-1)
    torch.manual_seed(0)
    tokens = model.generate(ids.expand(sample_count, -1), **settings)[:, -1]
    frequencies = tokens.bincount(minlength=50) / sample_count
    assert frequencies[expected == 0].sum() == 0
    assert ((frequencies - expected).abs() <= 4.5 * (expected / sample_count).sqrt() + 1 / sample_count).all()


@given(st.integers(0, 99), st.floats(0.3, 3), st.integers(0, 400), st.floats(0.01, 1), st.floats(0, 1))
def test_probabilities_match_the_stock_warpers(seed, temperature, top_k, top_p, min_p):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    logits = torch.randn(3, 300, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    expected = logits
    for name, warper_type in WARPERS.items():
        if settings[name]:
            expected = warper_type(settings[name])(None, expected)
    torch.testing.assert_close(F.normalize(compute_probabilities(logits, **settings), p=1), expected.softmax(dim=-1))
