import json
import math
import random
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from data_support import write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TINY_OPTIONS

import tinygpt
from tinygpt.data.deduplication import duplicates
from tinygpt.data.splits import Splits
from tinygpt.evaluation.memorization import _find_sequences
from tinygpt.options import TrainOptions

LATIN_LETTERS = "etaoinshrdlu"
PERSIAN_LETTERS = "ابتدرسکلمنوهی"


def generate_prose(seed, word_count, letters=LATIN_LETTERS):
    """Return sentences of random words with a Zipf distribution."""
    rng = random.Random(0)
    lexicon = ["".join(rng.choices(letters, k=rng.randint(2, 8))) for _ in range(2000)]
    words = random.Random(seed).choices(lexicon, [1 / (rank + 5) for rank in range(2000)], k=word_count)
    return "".join(word + (" " if index % 11 else ".\n") for index, word in enumerate(words, 1))


def edit_words(text, seed, edit_fraction):
    rng = random.Random(seed)
    return " ".join(
        word if rng.random() > edit_fraction else rng.choice(["very", "", f"{word} too"]) for word in text.split(" ")
    )


def split_texts(*texts, suffix="txt", **options):
    """Write one file per text. Return the `Splits`, the training texts and the validation texts."""
    names = [write_file(f"{index}.{suffix}", text) for index, text in enumerate(texts)]
    splits = Splits(names, TrainOptions(**options))
    training = [document.text for block in splits.iter_training_blocks(2**40, "") for document in block]
    validation = [document.text for block in splits.held_out.blocks for document in block]
    return splits, training, validation


def compute_overlap(training, validation, length=60):
    """Return the fraction of validation substrings of `length` characters that occur in the training text."""
    training_text = "".join(training)
    is_leaked = [
        text[start : start + length] in training_text for text in validation for start in range(len(text) - length)
    ]
    return sum(is_leaked) / len(is_leaked)


def format_jsonl(pairs):
    return "".join(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs)


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([LATIN_LETTERS, PERSIAN_LETTERS]), st.sampled_from([0, 0.01, 0.04]))
def test_three_drafts_give_the_same_split_as_one(seed, letters, edit_fraction):
    story = generate_prose(seed, 5000, letters)
    _, single_training, single_validation = split_texts(story)
    splits, training, validation = split_texts(
        story, edit_words(story, 1, edit_fraction), textwrap.fill(edit_words(story, 2, edit_fraction))
    )
    assert validation == single_validation and compute_overlap(training, validation) == 0
    assert len("".join(training)) == pytest.approx(len("".join(single_training)), rel=0.03)
    assert splits.stats.distinct_character_count == pytest.approx(len(story), rel=0.03)
    assert "trained on once" in splits.describe_duplicates()[0]


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(0, 3000), st.integers(500, 2000))
def test_only_the_repeated_span_is_removed_from_new_text(seed, start, length):
    first = generate_prose(seed, 5000)
    before = generate_prose(seed + 1000, 300)
    after = generate_prose(seed + 2000, 300)
    quoted = " ".join(first.split(" ")[start : start + length])
    splits, *_ = split_texts(first, before + quoted + " " + after)
    kept = "".join(document.text for document in splits.corpus.read_deduplicated_documents())
    assert kept.startswith(first + before[:-40]) and kept.endswith(after[40:])
    assert len(kept) == pytest.approx(len(first + before + after), abs=150)


def test_only_the_new_paragraphs_of_a_draft_are_kept():
    old = [generate_prose(100 + index, 200) for index in range(20)]
    new = [generate_prose(200 + index, 60) for index in range(20)]
    splits, *_ = split_texts("".join(old), "".join(map(str.__add__, old, new, strict=True)))
    kept = "".join(document.text for document in splits.corpus.read_deduplicated_documents())
    assert all(part[40:-40] in kept for part in new) and len(kept) == pytest.approx(len("".join(old + new)), rel=0.05)


def test_repeats_are_found_after_the_index_is_subsampled(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_FINGERPRINTS", 2000)
    monkeypatch.setattr(duplicates, "CHUNK_CHARACTER_COUNT", 5000)
    finder = duplicates.RepeatFinder()
    texts = [generate_prose(seed, 3000) for seed in (1, 2, 3, 4, 2, 5)]
    for text in texts:
        finder.add(text)
        assert finder.fingerprint_count <= 2000
    [span] = finder.find_repeated_spans()
    assert finder.spacing > 32
    assert span == pytest.approx((len("".join(texts[:4])), len("".join(texts[:5]))), abs=500)


def test_refrains_boilerplate_and_templates_are_kept():
    notice = generate_prose(1, 250)
    refrain = generate_prose(2, 22)
    chapters = [
        notice + "".join(generate_prose(10 * seed + verse, 44) + refrain for verse in range(10)) for seed in range(1, 9)
    ]
    log = "".join(
        f"The sensor in room {number % 7} of the north wing measured {number} units.\n" for number in range(900)
    )
    splits, training, validation = split_texts(*chapters, log)
    assert not splits.stats.repeated_spans and compute_overlap(training, validation, 200) == 0


def test_keep_duplicates_keeps_the_copies_but_not_those_of_the_validation_text():
    story = generate_prose(1, 5000)
    splits, training, validation = split_texts(story, edit_words(story, 1, 0.02), story, keep_duplicates=True)
    assert len("".join(training)) > 2.4 * len(story) and compute_overlap(training, validation) == 0
    assert splits.stats.distinct_character_count == pytest.approx(len(story), rel=0.03)


@pytest.mark.parametrize("documents", ["file", "paragraph"])
def test_records_of_one_template_are_kept_and_have_a_validation_split(documents):
    text = "".join(f"{generate_prose(0, 33)}Request: {generate_prose(seed, 5)}\n\n" for seed in range(1, 400))
    _, training, validation = split_texts(text, documents=documents)
    assert validation and "".join(training + validation).count("Request: ") >= 395
    assert len("".join(training)) > 0.93 * len(text)


def test_filled_in_forms_and_rolling_captions_are_kept():
    forms = [
        "".join(f"{generate_prose(line, 33)}{generate_prose(100 * form + line, 5)}\n" for line in range(20))
        for form in range(1, 12)
    ]
    captions = "".join(line * 3 for line in generate_prose(1, 5000).splitlines(keepends=True))
    assert not split_texts(*forms, captions)[0].stats.repeated_spans


def test_each_of_many_drafts_is_compared_with_the_one_before():
    drafts = [generate_prose(1, 5000)]
    for seed in range(9):
        drafts.append(edit_words(drafts[-1], seed, 0.03))
    assert split_texts(*drafts)[0].stats.distinct_character_count == pytest.approx(len(drafts[0]), rel=0.1)


def test_one_repeated_sentence_has_no_validation_split():
    assert split_texts("The quick brown fox jumps over the lazy dog.\n" * 2000)[2] == []


def test_a_long_answer_does_not_leak_through_a_reworded_prompt():
    pairs = [(f"{verb} {seed}", generate_prose(seed, 60)) for seed in range(80) for verb in ("Tell", "Say", "Please")]
    _, training, validation = split_texts(format_jsonl(pairs), suffix="jsonl")
    assert validation and compute_overlap(training, validation) == 0


def test_repeated_lines_of_one_document_are_excluded_from_validation():
    lines = generate_prose(1, 4400).splitlines(keepends=True) * 3
    random.Random(0).shuffle(lines)
    _, training, validation = split_texts("".join(lines))
    assert compute_overlap(training, validation, 45) == 0


def test_repeated_rows_all_train_and_rows_of_one_template_are_distinct():
    distinct_pairs = [(f"What is {number} plus one?", str(number + 1)) for number in range(600)]
    duplicate_pairs = [(f" what is  {number} PLUS one", "another answer") for number in range(0, 600, 3)]
    _, training, validation = split_texts(format_jsonl(distinct_pairs + duplicate_pairs), suffix="jsonl")
    assert len(training) + len(validation) == 800 and len(validation) >= 8
    numbers = [int(text.split()[2]) for text in validation]
    assert all(number % 3 for number in numbers)


@pytest.mark.parametrize("kind", ["rows", "lines"])
def test_whole_groups_are_held_out_if_every_row_has_duplicates(kind):
    words = [f"word number {number}" for number in range(300)] * 4
    if kind == "rows":
        _, training, validation = split_texts(format_jsonl(zip(words, words, strict=True)), suffix="jsonl")
    else:
        _, training, validation = split_texts("\n".join(words), documents="line")
    assert validation and not set(training) & set(validation)
    assert set(Counter(training).values()) == {4} and len(training) >= (0.8 if kind == "rows" else 0.9) * len(words)


def test_one_prompt_with_many_answers_is_split_by_its_answers():
    _, training, validation = split_texts(
        format_jsonl(("Write a poem.", generate_prose(seed, 9)) for seed in range(100)), suffix="jsonl"
    )
    assert (len(training), len(validation)) == (96, 4)


def test_overlap_with_val_is_removed_from_validation_only():
    story = generate_prose(1, 3000)
    other = generate_prose(2, 500)
    Path("val.txt").write_text(edit_words(story[5000:9000], 1, 0.02) + other + story[:3000])
    splits, training, validation = split_texts(story, val="val.txt")
    assert "".join(training) == story and compute_overlap(training, validation) == 0
    assert len("".join(validation)) == pytest.approx(len(other), rel=0.1)
    assert "overlaps" in splits.describe_duplicates()[0]
    Path("val.txt").write_text(story[1000:4000])
    with pytest.raises(tinygpt.TinyGPTError, match="All of --val"):
        split_texts(story, val="val.txt")
    Path("val.jsonl").write_text(format_jsonl([("Q 1", "new"), ("q 99", "a")]))
    assert split_texts(format_jsonl((f"q {number}", "a") for number in range(9)), suffix="jsonl", val="val.jsonl")[
        2
    ] == ["q 99\na"]


def test_a_corpus_without_a_validation_split_trains_and_reports_memorization(capsys):
    Path("a.txt").write_text(generate_prose(1, 33) * 100)
    result = tinygpt.train("a.txt", **TINY_OPTIONS | {"steps": 120, "context": 64, "dropout": 0, "weight_decay": 0})
    assert math.isnan(result.loss) and "no score" in result.summary()
    assert result.copied > 0.8
    assert f"{result.copied:.0%} of what the model writes is copied" in capsys.readouterr().err
    assert f"{result.copied:.0%} of what" in (result.folder / "README.md").read_text()


def test_memorized_short_answers_count_as_copied(chat_run):
    assert json.loads((chat_run / "checkpoints/run.json").read_text())["result"]["copied"] > 0.8


def test_novel_text_has_a_low_copied_fraction(text_run):
    assert json.loads((text_run / "checkpoints/run.json").read_text())["result"]["copied"] < 0.2


def test_padding_after_the_corpus_matches_no_sequence():
    assert _find_sequences({(9,) * 20, (4, 5, 9)}, np.array([1, 2, 3, 4, 5, 9], np.uint16), 20) == {(4, 5, 9): [3]}


def test_eval_scores_every_copy(text_run):
    story = generate_prose(1, 600) * 3
    Path("a.txt").write_text(story)
    assert tinygpt.eval(text_run, "a.txt")["bytes"] == len(story)
