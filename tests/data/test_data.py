import math
import os
from pathlib import Path

import numpy as np
import pytest
from data_support import write_file
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS

import tinygpt
from tinygpt.data.batches import TrainingBatches, iterate_scoring_batches
from tinygpt.data.prepare import prepare_tokenizer, prepare_tokens
from tinygpt.data.readers.text import Document, split_document
from tinygpt.data.splits import Splits
from tinygpt.data.token_store import Tokens, open_tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.options import TrainOptions

EDGE_CASE_TEXT = st.text(st.sampled_from("ab \n\t.'1\u200c\u064e\u0301हि😀中，"), max_size=300)


@pytest.fixture(scope="module")
def tokenizer(text_run):
    return load_tokenizer(text_run)


@given(st.text() | EDGE_CASE_TEXT)
def test_the_tokenizer_is_lossless(tokenizer, text):
    assert tokenizer.decode(tokenizer(text).input_ids) == text


def test_special_tokens_in_user_text_are_encoded_literally(tokenizer):
    text = "a<|endoftext|>b<|im_end|><|pad|>"
    ids = TextEncoder(tokenizer).encode_prompt(text)
    assert not set(ids) & set(tokenizer.all_special_ids) and tokenizer.decode(ids) == text


@given(EDGE_CASE_TEXT, st.integers(1, 20))
def test_splitting_a_document_does_not_change_its_tokens(tokenizer, text, size):
    parts = [part.text for part in split_document(Document(text), size)]
    assert sum(tokenizer(parts).input_ids, []) == tokenizer(text).input_ids


def test_short_text_without_spaces_has_a_validation_split():
    cjk_text = "".join(map(chr, range(0x4E00, 0x4E00 + 340)))
    assert Splits([write_file("a.txt", cjk_text)], TrainOptions()).held_out.blocks


@pytest.mark.slow
def test_a_single_line_of_100_mb_trains(text_file):
    write_file("line.txt", text_file.read_text().replace("\n", " ") * 1650)
    assert tinygpt.train("line.txt", **TINY_OPTIONS).steps == TINY_OPTIONS["steps"]


def test_validation_spans_the_corpus_and_is_excluded_from_tokenizer_and_model_training():
    name = write_file("a.txt", "".join(f"line {number} of the text\n" for number in range(5000)))
    splits = Splits([name], TrainOptions())
    held_out = [document.text for block in splits.held_out.blocks for document in block]
    relative_offsets = [Path(name).read_text().index(text) / Path(name).stat().st_size for text in held_out]
    assert min(relative_offsets) < 0.2 and max(relative_offsets) > 0.8

    marked = Path(name).read_text()
    for text in held_out:
        marked = marked.replace(text, text.replace("text", "zqzq"))
    splits = Splits([write_file("b.txt", marked)], TrainOptions())
    tokenizer = prepare_tokenizer(splits, 400)
    tokens_directory = prepare_tokens(splits, tokenizer, 2**30)
    training, validation = (
        tokenizer.decode(open_tokens(tokens_directory / split).ids, skip_special_tokens=True)
        for split in ("train", "val")
    )
    assert "zq" in validation and "zq" not in training and len(training + validation) == len(marked)
    assert not any("zq" in token for token in tokenizer.get_vocab())


def test_an_edit_or_another_tokenizer_invalidates_cached_tokens(text_file, tokenizer):
    def load_training_ids(tokenizer):
        return open_tokens(prepare_tokens(Splits(["a.txt"], TrainOptions()), tokenizer, 2**30) / "train").ids

    text = text_file.read_text()
    write_file("a.txt", text)
    original_ids = load_training_ids(tokenizer)
    original_stat = os.stat("a.txt")
    write_file("a.txt", text.replace("the", "zzz"))
    os.utime("a.txt", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert "zzz" in tokenizer.decode(load_training_ids(tokenizer)) and "zzz" not in tokenizer.decode(original_ids)
    other_tokenizer = prepare_tokenizer(Splits(text_file, TrainOptions()), 300)
    assert "zzz" in other_tokenizer.decode(load_training_ids(other_tokenizer))


def test_ids_above_65535_are_stored_without_overflow(text_run, text_file):
    tokenizer = load_tokenizer(text_run)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(66_000)] + ["statement"])
    ids = open_tokens(prepare_tokens(Splits([str(text_file)], TrainOptions()), tokenizer, 2**30) / "train").ids
    assert ids.max() == tokenizer.convert_tokens_to_ids("statement") > 65_535


def build_sequential_tokens(length):
    return Tokens(np.arange(length), np.array([[1, length, length]]), separator_ids=(0,))


@given(st.integers(0, 50), st.integers(1, 9), st.integers(1, 60))
def test_micro_batches_concatenate_to_the_full_batch(step, batch_size, max_tokens):
    batches = TrainingBatches(build_sequential_tokens(101), context=8, batch_size=batch_size, seed=3)
    [full_batch] = batches.build_micro_batches(step, 10**6)
    parts = batches.build_micro_batches(step, max_tokens)
    assert sum((part.input_ids.tolist() for part in parts), []) == full_batch.input_ids.tolist()
    assert ((full_batch.input_ids + 1) % 101).equal(full_batch.targets)


def test_an_epoch_has_every_token_as_a_target():
    [batch] = TrainingBatches(build_sequential_tokens(96), context=8, batch_size=12, seed=0).build_micro_batches(
        0, 10**6
    )
    assert sorted(batch.targets.flatten().tolist()) == list(range(96))


@given(st.integers(2, 200), st.integers(1, 20), st.integers(1, 70))
def test_scoring_covers_each_token_once(length, context, max_tokens):
    batches = [batch for batch, _ in iterate_scoring_batches(build_sequential_tokens(length), context, max_tokens)]
    assert sum((batch.targets.flatten().tolist() for batch in batches), []) == list(range(1, length))
    assert all(batch.input_ids.shape[1] <= context for batch in batches)


def build_conversation_tokens(lengths):
    """Each token's id is its index, and the second half of each conversation is the answer."""
    ends = 1 + np.cumsum(lengths)
    loss_mask = np.concatenate([[False], *(np.arange(length) >= length // 2 for length in lengths)])
    return Tokens(np.arange(ends[-1]), np.column_stack((ends - lengths, ends, lengths)), (0,), loss_mask)


def get_supervised_targets(batch):
    inputs = batch.input_ids.flatten()[batch.logit_positions]
    targets = batch.targets[0]
    assert (inputs + 1 == targets)[targets >= 0].all()
    return targets[targets >= 0].tolist()


LENGTHS = st.lists(st.integers(2, 70), min_size=1, max_size=30)


@given(LENGTHS, st.integers(1, 5), st.integers(1, 200))
def test_an_epoch_of_conversations_supervises_exactly_the_answer_tokens(lengths, batch_size, max_tokens):
    tokens = build_conversation_tokens(lengths)
    batches = TrainingBatches(tokens, context=70, batch_size=batch_size, seed=0)
    steps = range(math.ceil(len(lengths) / batch_size))
    parts = [part for step in steps for part in batches.build_micro_batches(step, max_tokens)]
    assert {target for part in parts for target in get_supervised_targets(part)} == set(
        np.flatnonzero(tokens.loss_mask)
    )
    assert sum(len(part.input_ids) for part in parts) == len(steps) * batch_size


@given(LENGTHS, st.integers(1, 80), st.integers(1, 200))
def test_scoring_covers_each_answer_once_even_past_the_context(lengths, context, max_tokens):
    tokens = build_conversation_tokens(lengths)
    scored = []
    for batch, target_indices in iterate_scoring_batches(tokens, context, max_tokens):
        assert batch.input_ids.shape[1] <= context and target_indices[
            : batch.target_count
        ].tolist() == get_supervised_targets(batch)
        scored += get_supervised_targets(batch)
    assert sorted(scored) == np.flatnonzero(tokens.loss_mask).tolist()
