"""Rows that differ only in spelling variants are duplicates."""

import random

import pytest

from tinygpt.data.deduplication.spelling import fold_spelling
from tinygpt.data.splits import Splits
from tinygpt.options import TrainOptions

ARABIC_KEYBOARD = str.maketrans("یک", "يك")


@pytest.mark.parametrize(
    "variants",
    [
        ("کیف", "كيف", "كىف", "کِیف", "کیـف", "\u200fکیف"),
        ("می\u200cروم", "می روم", "میروم"),
        ("12", "۱۲", "١٢", "१२"),
    ],
)
def test_variants_have_one_folded_form(variants):
    assert len(set(map(fold_spelling, variants))) == 1


def test_distinct_words_stay_distinct():
    words = ["کیف", "کف", "گیف", "má", "ma", "कम", "काम", "a b", "ab"]
    assert len(set(map(fold_spelling, words))) == len(words)


def build_rows(answer_padding=""):
    """Return each of 300 prompts twice, as typed on a Persian and on an Arabic keyboard."""
    rng = random.Random(0)
    rows = []
    for _ in range(300):
        prompt = " ".join(f"ک{''.join(rng.choices('بپتجدرسفلمن', k=3))}ی" for _ in range(4))
        answer = rng.choice("ABCD") + answer_padding
        rows += [{"prompt": text, "answer": answer} for text in (prompt, prompt.translate(ARABIC_KEYBOARD))]
    return rows


def extract_prompts(blocks):
    return [row.messages[0]["content"].translate(ARABIC_KEYBOARD) for block in blocks for row in block]


@pytest.mark.parametrize("answer_padding", ["", " word" * 50], ids=["task", "chat"])
def test_no_validation_row_has_a_variant_in_training(answer_padding):
    splits = Splits(build_rows(answer_padding), TrainOptions())
    validation = set(extract_prompts(splits.held_out.blocks))
    assert validation and validation.isdisjoint(extract_prompts(splits.iter_training_blocks(2**30, "")))


def test_an_earlier_format_keeps_its_training_rows():
    rows = build_rows()
    splits = Splits(rows, TrainOptions(), version=2)
    candidate_count = sum(key < splits.validation_fraction for key, _ in splits._iter_blocks())
    assert len(extract_prompts(splits.iter_training_blocks(2**30, ""))) == len(rows) - candidate_count
