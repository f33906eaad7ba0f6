"""BPE-dropout, the sampled softmax, affix sharing and weight averaging, each against a reference computation."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from batch_support import enable_sampled_softmax_and_bpe_dropout
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, build_random_model, load_run_weights, make_random_ids
from torch.testing import assert_close
from training_support import train_until_interrupted

import tinygpt
from tinygpt.data.batches import Batch
from tinygpt.data.tokenization.bpe_dropout import BPEDropout
from tinygpt.data.tokenization.tokenizer import load_tokenizer
from tinygpt.training.affixes import Affixes
from tinygpt.training.model.sampled_softmax import restrict_output_vocabulary, sample_vocabulary
from tinygpt.training.optimizer import ADAM_BETAS, AFFIX_LR_FACTOR, EMA_HORIZON, MuonAdamW, equilibrate, orthogonalize
from tinygpt.training.recipes import pretrain

OPTIMIZER_ARGUMENTS = {
    "matrix_lr": 0,
    "embedding_lr": 0.1,
    "weight_decay": 0,
    "dtype": torch.float32,
    "batch_tokens": 64,
}


@pytest.fixture(scope="module")
def tokenizer(text_run):
    return load_tokenizer(text_run)


@given(st.text(min_size=1) | st.just("the object of the statement, " * 5), st.floats(0, 1), st.integers(0, 99))
def test_bpe_dropout_changes_the_tokens_and_never_the_text(tokenizer, text, probability, seed):
    ids = np.array([tokenizer.encode(text)])
    split_ids = BPEDropout(tokenizer)(ids, probability, np.random.default_rng(seed))
    full_text, prefix = ("".join(tokenizer.convert_ids_to_tokens(rows[0].tolist())) for rows in (ids, split_ids))
    assert split_ids.shape == ids.shape and full_text.startswith(prefix)
    if "statement" in text and probability in (0, 1):
        assert (prefix == full_text) == (probability == 0)


def test_sampled_softmax_has_exact_target_logits_and_an_unbiased_denominator():
    model, ids = build_random_model(), make_random_ids(2, 5)
    with torch.no_grad():
        full_logits = model(ids).logits
        denominators = []
        for seed in range(300):
            [batch] = sample_vocabulary([Batch(ids, ids.flip(1), 10)], model.config.vocab_size, 20, [seed])
            with restrict_output_vocabulary(model, batch):
                logits = model(ids).logits
            denominators.append(logits.exp().sum(dim=-1))
    assert logits.shape[-1] == len(ids.unique()) + 20 and model(ids).logits.shape == full_logits.shape
    assert_close(logits.gather(2, batch.targets[..., None]), full_logits.gather(2, ids.flip(1)[..., None]))
    assert_close(torch.stack(denominators).mean(dim=0), full_logits.exp().sum(dim=-1), rtol=0.15, atol=0)


def test_affix_updates_match_explicit_affix_parameters(tokenizer):
    model = build_random_model(vocab_size=len(tokenizer))
    embedding, affixes = model.lm_head.weight, Affixes(tokenizer, len(tokenizer), torch.device("cpu"))
    matrix = affixes.sum_per_token(torch.eye(affixes.count))
    tokens = tokenizer.convert_tokens_to_ids(["Ġthe", "Ġth", "q"])
    assert matrix[tokens[0]] @ matrix[tokens[1]] > 0 == matrix[tokens[0]] @ matrix[tokens[2]]

    token_vectors, affix_vectors = (
        embedding.detach().clone().requires_grad_(),
        torch.zeros(affixes.count, embedding.shape[1]),
    )
    groups = [{"params": [token_vectors]}, {"params": [affix_vectors.requires_grad_()], "lr": 0.1 * AFFIX_LR_FACTOR}]
    reference_optimizer = torch.optim.AdamW(groups, lr=0.1, betas=ADAM_BETAS, eps=1e-10, weight_decay=0)
    affix_optimizer = MuonAdamW(model, muon=True, affixes=affixes, **OPTIMIZER_ARGUMENTS)
    affix_optimizer.set_schedule(1, 0.85)
    for target in torch.randn(3, *embedding.shape):
        for optimizer, table in (
            (affix_optimizer, embedding),
            (reference_optimizer, token_vectors + matrix @ affix_vectors),
        ):
            optimizer.zero_grad()
            F.mse_loss(table, target, reduction="sum").backward()
            optimizer.step()
    assert_close(embedding, token_vectors + matrix @ affix_vectors, atol=1e-3, rtol=0)


def test_equilibration_improves_orthogonalization_of_low_norm_rows():
    x = torch.randn(1, 16, 48) * torch.logspace(-3, 0, 16)[:, None]
    baseline_minimum, equilibrated_minimum = (
        torch.linalg.svdvals(orthogonalize(matrix)).min() for matrix in (x, equilibrate(x.clone()))
    )
    assert equilibrated_minimum > 10 * baseline_minimum and not equilibrate(torch.zeros(1, 2, 3)).any()


def test_final_weights_are_the_exponential_moving_average():
    model = build_random_model()
    optimizer, gain = MuonAdamW(model, muon=True, uses_ema=True, **OPTIMIZER_ARGUMENTS), model.model.norm.weight
    for value, progress_delta in ((1, 1.0), (3, EMA_HORIZON / 2), (10, EMA_HORIZON / 4)):
        gain.data.fill_(value)
        optimizer.update_ema(progress_delta, is_last=value == 10)
        assert_close(gain, torch.full_like(gain, 4 if value == 10 else value))


def test_run_with_all_techniques_resumes_exactly_and_is_independent_of_micro_batch_size(text_file, monkeypatch):
    enable_sampled_softmax_and_bpe_dropout(monkeypatch)
    monkeypatch.setattr(pretrain, "MIN_EPOCHS_FOR_AVERAGING", 0)
    uninterrupted = tinygpt.train(text_file, out="uninterrupted", **TINY_OPTIONS)
    plan = json.loads((uninterrupted.folder / "checkpoints/run.json").read_text())["plan"]
    assert plan["negative_sample_count"] and plan["bpe_dropout"] and plan["shares_affixes"] and plan["averages_weights"]
    train_until_interrupted(text_file, 5, **TINY_OPTIONS)
    assert_close(
        load_run_weights(tinygpt.train(text_file, out="run", **TINY_OPTIONS)),
        load_run_weights(uninterrupted),
        atol=0,
        rtol=0,
    )
    assert_close(
        load_run_weights(tinygpt.train(text_file, out="split", micro_batch_size=1, **TINY_OPTIONS)),
        load_run_weights(uninterrupted),
        atol=2e-3,
        rtol=0,
    )
