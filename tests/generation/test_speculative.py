"""Speculative decoding, and the training of draft models."""

import json
import shutil
from pathlib import Path

import pytest
from decoding_support import build_optimized_model, create_step
from support import TINY_OPTIONS, build_random_model, make_random_ids
from transformers import AutoModelForCausalLM

import tinygpt
from tinygpt.generation.sampling import Sampler
from tinygpt.generation.speculative import Drafter, ModelDrafter
from tinygpt.models.layouts import convert_to_stock


@pytest.fixture
def draft_rounds(monkeypatch):
    """Force drafting, which is never faster for models this small. Return each round's (accepted, proposed) counts."""
    rounds = []
    original_record_round = Drafter.record_round

    def record_round(drafter, accepted_count, proposed_count, *args):
        rounds.append((accepted_count, proposed_count))
        return original_record_round(drafter, accepted_count, proposed_count, *args)

    monkeypatch.setattr(Drafter, "choose_draft_length", lambda _: 3)
    monkeypatch.setattr(Drafter, "record_round", record_round)
    return rounds


def generate_greedily(model, **options):
    return tinygpt.generate(model, "The", greedy=True, max_new_tokens=60, **options)


@pytest.mark.parametrize("weight_format", ["float32", "int8"])
def test_drafting_does_not_change_greedy_tokens(weight_format, draft_rounds):
    model = build_optimized_model(weight_format, hidden_size=64)
    draft = build_optimized_model("int8", hidden_size=64)
    ids = make_random_ids(1, 5)
    expected = model.generate(ids, max_new_tokens=50)
    for options in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 4}):
        assert model.generate(ids, max_new_tokens=50, **options).equal(expected)
    assert {accepted_count for accepted_count, _ in draft_rounds} >= {0, 3}


@pytest.mark.parametrize("drafter", ["imperfect draft", "perfect draft", "lookup"])
def test_speculative_decoding_matches_stock_greedy_decoding(drafter, draft_rounds):
    model, perfect_draft, imperfect_draft = (build_random_model(tie_word_embeddings=False) for _ in range(3))
    imperfect_draft.model.layers[1].mlp.down_proj.weight.data.zero_()
    settings = {
        "imperfect draft": {"assistant_model": imperfect_draft},
        "perfect draft": {"assistant_model": perfect_draft},
        "lookup": {"prompt_lookup_num_tokens": 3},
    }[drafter]
    ids = make_random_ids(1, 5)
    expected = convert_to_stock(model).generate(ids, max_new_tokens=40)
    assert model.generate(ids, max_new_tokens=40, **settings).equal(expected)
    accepted_count, proposed_count = map(sum, zip(*draft_rounds, strict=True))
    assert accepted_count + len(draft_rounds) == 40  # each round adds one token from the verifier
    if drafter == "perfect draft":
        assert accepted_count == proposed_count == 30
    else:
        assert 0 < accepted_count < proposed_count


def test_draft_length_follows_the_acceptance_rate():
    verifier = create_step(build_random_model(num_hidden_layers=12))

    def simulate_draft_lengths(is_accepted):
        drafter = ModelDrafter(verifier, create_step(build_random_model()), Sampler([], False))
        lengths = []
        for _ in range(300):
            length = drafter.choose_draft_length()
            lengths.append(length)
            drafter.record_round(length if is_accepted else 0, length, 1)
        return lengths

    assert 0 < sum(simulate_draft_lengths(is_accepted=False)[20:]) < 20
    assert simulate_draft_lengths(is_accepted=True)[-1] == 8


def test_draft_is_distilled_from_the_verifier_and_not_from_the_text(text_run, text_file):
    shutil.copytree(text_run, "verifier")
    verifier = tinygpt.load("verifier")
    verifier.model.norm.weight.data.neg_()  # negates the logits, so that only distillation can lead to agreement
    verifier.save_pretrained("verifier")
    options = {"steps": 40, "batch_size": 8, "precision": "fp32", "device": "cpu"}
    draft = tinygpt.train(text_file, out="draft", draft_for="verifier", **options)
    config = json.loads(Path(draft, "config.json").read_text())
    assert config["num_hidden_layers"] == 2
    assert config["max_position_embeddings"] == TINY_OPTIONS["context"]
    ids = make_random_ids(20, 20, vocab_size=400)

    def compute_probabilities(directory):
        return AutoModelForCausalLM.from_pretrained(directory)(ids).logits.softmax(-1)

    draft_probabilities = compute_probabilities(draft)
    verifier_overlap = draft_probabilities.minimum(compute_probabilities("verifier")).sum()
    text_overlap = draft_probabilities.minimum(compute_probabilities(text_run)).sum()
    assert verifier_overlap > 2 * text_overlap
    assert generate_greedily("verifier", draft=draft) == generate_greedily("verifier")


def test_draft_run_resolves_the_verifier_path_and_detects_a_new_tokenizer(text_run, text_file, monkeypatch):
    shutil.copytree(text_run, "verifier")
    options = {"steps": 2, "batch_size": 2}
    first_run = tinygpt.train(text_file, out="draft", draft_for="verifier", **options)
    directory = Path.cwd()
    with monkeypatch.context() as patch:
        patch.chdir("draft")
        second_run = tinygpt.train(text_file, out=directory / "draft", draft_for=directory / "verifier", **options)
    assert second_run.loss == first_run.loss
    tinygpt.train(text_file, out="verifier", overwrite=True, **TINY_OPTIONS | {"vocab_size": 350})
    with pytest.raises(tinygpt.TinyGPTError, match="verifier now has another tokenizer"):
        tinygpt.train(text_file, out="draft", draft_for="verifier", **options)


def test_draft_with_a_shorter_context_does_not_change_the_output(text_run, text_file, draft_rounds):
    draft = tinygpt.train(text_file, out="draft", draft_for=text_run, steps=2, context=8, width=16)
    assert generate_greedily(text_run, draft=draft) == generate_greedily(text_run)
    assert draft_rounds[0][1] == 3
    assert draft_rounds[-1][1] == 0
    expected_reply = tinygpt.chat(text_run, greedy=True).reply("Hi")
    assert tinygpt.chat(text_run, draft=draft, greedy=True).reply("Hi") == expected_reply
    for invalid_options in ({"context": 64}, {"vocab_size": 300}, {"from_": text_run}):
        with pytest.raises(tinygpt.TinyGPTError):
            tinygpt.train(text_file, out="other", draft_for=text_run, steps=2, **invalid_options)
