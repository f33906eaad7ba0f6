"""Each rank's part of a batch, prefetching, and the cached encoder that augmentation uses."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
from batch_support import enable_sampled_softmax_and_bpe_dropout
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, load_run_weights
from torch.testing import assert_close

import tinygpt
from tinygpt.data import augment
from tinygpt.data.batches import IGNORE_INDEX, PARTITION_ROWS, TrainingBatches
from tinygpt.data.prepare import prepare_tokenizer, prepare_tokens
from tinygpt.data.splits import Splits
from tinygpt.data.token_store import Tokens, open_tokens
from tinygpt.data.tokenization.bpe_dropout import BPEDropout
from tinygpt.data.tokenization.word_encoder import CachedWordEncoder
from tinygpt.options import TrainOptions
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.runtime import batch_loader

CONTEXT = 64
CITIES = ["Rome", "New York", "San Luis Obispo", "St. John's", "شیراز"]
ROWS = [
    {"prompt": f"flight {index} to {city}, please", "answer": f'{{"city": "{city}", "kind": "flight"}}'}
    for index, city in enumerate(CITIES * 40)
]


@pytest.fixture(scope="module")
def task_data():
    splits = Splits(ROWS, TrainOptions())
    tokenizer = prepare_tokenizer(splits, 512)
    tokens = open_tokens(prepare_tokens(splits, tokenizer, 2**30) / "train")
    return tokenizer, tokens, augment.Augmenter(tokenizer, tokens)


def count_examples(batches):
    """Count each (token index in the run, input id, target id) of the batches."""
    examples = Counter()
    for batch in batches:
        positions = slice(None) if batch.logit_positions is None else batch.logit_positions
        columns = (batch.token_indices[positions], batch.input_ids.flatten()[positions], batch.targets.flatten())
        examples.update(tuple(row) for row in torch.stack(columns, dim=1).tolist() if row[2] != IGNORE_INDEX)
    return examples


@pytest.mark.parametrize("kind", ["text", "padded", "packed", "augmented padded", "augmented packed"])
@given(st.integers(0, 50), st.integers(1, 50), st.integers(1, 300), st.integers(1, 5))
def test_ranks_together_build_the_single_process_batch(task_data, kind, step, batch_size, max_tokens, world_size):
    tokenizer, tokens, augmenter = task_data
    if kind == "text":
        tokens = Tokens(tokens.ids, tokens.rows, tokens.separator_ids)
    batches = TrainingBatches(tokens, CONTEXT, batch_size, seed=3, balances_lengths="packed" in kind)
    batches.packs_rows = "packed" in kind
    batches.augment = augmenter if "augmented" in kind else None
    batches.bpe_dropout = BPEDropout(tokenizer) if kind == "text" else None
    expected = batches.build_micro_batches(step, 10**6, split_probability=0.3)
    actual = [
        batch
        for rank in range(world_size)
        for batch in batches.build_micro_batches(
            step, max_tokens, rank=rank, world_size=world_size, split_probability=0.3
        )
    ]
    assert count_examples(actual) == count_examples(expected) != {}


@pytest.mark.parametrize("world_size", [1, 4, 64])
def test_rank_augments_only_its_own_rows(task_data, world_size):
    _, tokens, augmenter = task_data
    row_counts = []

    def augment_rows(row_indices, *arguments):
        row_counts.append(len(row_indices))
        return augmenter(row_indices, *arguments)

    batches = TrainingBatches(tokens, CONTEXT, 2 * PARTITION_ROWS * world_size, seed=0, augment=augment_rows)
    batches.build_micro_batches(0, 10**6, rank=world_size - 1, world_size=world_size)
    assert sum(row_counts) == 2 * PARTITION_ROWS * batches.steps_per_pool


@pytest.mark.parametrize("data_fixture", ["text_file", "task_file"])
def test_prefetching_changes_no_weight_even_after_out_of_memory(request, monkeypatch, data_fixture):
    build_micro_batches, compute_loss = TrainingBatches.build_micro_batches, PreparedModel.compute_loss
    threads = set()

    def record_thread(*arguments, **options):
        threads.add(threading.current_thread())
        return build_micro_batches(*arguments, **options)

    def compute_loss_with_memory_limit(self, batch, *arguments):
        is_third_step = batch.token_indices.min() // (TINY_OPTIONS["batch_size"] * CONTEXT) == 2
        if is_third_step and self.memory.micro_batch_tokens > CONTEXT:
            raise torch.OutOfMemoryError
        return compute_loss(self, batch, *arguments)

    enable_sampled_softmax_and_bpe_dropout(monkeypatch)
    monkeypatch.setattr(TrainingBatches, "build_micro_batches", record_thread)
    monkeypatch.setattr(PreparedModel, "compute_loss", compute_loss_with_memory_limit)
    file = request.getfixturevalue(data_fixture)
    options = TINY_OPTIONS | {"context": CONTEXT, "micro_batch_size": 4}
    expected = tinygpt.train(file, out="synchronous", **options)
    assert threads == {threading.main_thread()}

    threads.clear()
    monkeypatch.setattr(batch_loader, "should_prefetch", lambda device: True)
    actual = tinygpt.train(file, out="prefetched", **options)
    assert threads and threading.main_thread() not in threads
    assert_close(load_run_weights(actual), load_run_weights(expected), atol=0, rtol=0)


FRAGMENTS = [*' \t\n\xa0\x1c"{}[],:.?', "  ", "'s", "12", '{"city": "', '", "kind": ', '"}', "<|answer|>", *CITIES]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), min_size=5, max_size=60).map("".join))
def test_cached_word_encoder_matches_the_tokenizer(task_data, text):
    encoder = CachedWordEncoder(task_data[0])
    ids = encoder.encode(text).tolist()
    assert [ids] == encoder.encoder.encode_batch([text])
    assert encoder.decode_batch(["".join(map(chr, ids)), ""]) == [text, ""]


def test_bpe_dropout_preserves_the_text_and_splits_prompt_and_answer_alike(task_data, monkeypatch):
    tokenizer, tokens, augmenter = task_data
    monkeypatch.setattr(augment, "SPLIT_PROBABILITY", 0)
    canonical = augmenter(np.arange(100), 256, 0)
    monkeypatch.setattr(augment, "SPLIT_PROBABILITY", 0.5)
    split = augmenter(np.arange(100), 256, 0)
    assert len(split.ids) > len(canonical.ids) and tokenizer.decode(split.ids) == tokenizer.decode(canonical.ids)
    for start, end, _ in split.rows:
        ids, loss_mask = split.ids[start:end], split.loss_mask[start:end]
        prompt, answer = (tokenizer.convert_ids_to_tokens(ids[mask].tolist()) for mask in (~loss_mask, loss_mask))
        prompt, city = (
            "|".join(part).replace("Ġ|", "Ġ") for part in (prompt, answer[1 : answer.index('", "kind": "')])
        )
        assert city in prompt
