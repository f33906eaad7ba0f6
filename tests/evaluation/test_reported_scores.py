"""The metrics that a task run reports, compared with an independent computation from the text of stock `generate`."""

import json
import math
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from support import TINY_OPTIONS, build_random_model, extract_released_run, read_run_metrics
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygpt
from tinygpt.commands.generate import open_for_generation
from tinygpt.data import augment
from tinygpt.data.prepare import prepare_tokenizer, prepare_tokens
from tinygpt.data.prompts import build_text_prompt
from tinygpt.data.splits import Splits
from tinygpt.data.token_store import Tokens, open_tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder, train_tokenizer
from tinygpt.evaluation import memorization
from tinygpt.evaluation.accuracy import Accuracy
from tinygpt.evaluation.loss import Score
from tinygpt.generation.answers import AnswerGenerator
from tinygpt.options import SamplingOptions, TrainOptions
from tinygpt.significance import compute_wilson_interval, is_significantly_greater
from tinygpt.training.runtime.checkpoint import serialize_score, should_replace_best
from tinygpt.training.trainer import Trainer

SCRIPTS = ("etaoinshr", "ابتدرسکلم", "оеаинтсрв", "的一是不了人我在有")
NUMBERS = ("7", "42", "۱۴", "3.5", "1/2", "(x)", "- 4", "½")


def generate_words(rng, count, scripts=SCRIPTS):
    return ["".join(rng.choices(rng.choice(scripts), k=rng.randint(3, 6))) for _ in range(count)]


def generate_extraction_rows(rng, row_count=200):
    values = [*generate_words(rng, 12), *NUMBERS]
    rows = []
    for verb in rng.choices(["rate", "play"], k=row_count):
        name = " ".join(rng.sample(values, 2))
        amount = rng.choice(NUMBERS)
        answer = json.dumps({"intent": verb.upper(), "name": name, "amount": amount}, ensure_ascii=False)
        rows.append({"prompt": f"let's {verb} {name} at{rng.choice(['', ' ', '  '])} {amount} now", "answer": answer})
    return rows


def generate_contact_rows(rng):
    """Answers repeat a word of the prompt, so BPE-dropout trains on several tokenizations of each answer."""
    names = ("mike", "rosa", "سارا", "иван")
    answers = {name: f"{name}.{rng.randint(10, 99)}@x.org, {rng.randint(1000, 9999)}" for name in names}
    return [
        {"prompt": " ".join([*generate_words(rng, 3, SCRIPTS[:1]), name]), "answer": answers[name]}
        for name in names
        for _ in range(50)
    ]


def generate_label_rows(rng):
    """Return 25 classes of 8 rows, a class of one row, near-duplicates and blank cells."""
    rows = [
        {"prompt": f"{cue} {' '.join(generate_words(rng, 3))}, {rng.choice(NUMBERS)}!", "answer": f"topic_{cue}"}
        for cue in generate_words(rng, 25)
        for _ in range(8)
    ]
    rows += [row | {"prompt": f"please {row['prompt']}"} for row in rows[::10]]
    return [*rows, {"prompt": "the only one", "answer": "rare"}, {"prompt": "no answer", "answer": ""}]


def generate_random_label_rows(rng, variants, group_count=150):
    """The answer of a row can be predicted only from another row of its group. Also return each prompt's group."""
    vocabulary = generate_words(rng, 400, SCRIPTS[:3])
    rows = []
    groups = {}
    for group in range(group_count):
        text = " ".join(rng.sample(vocabulary, rng.randint(5, 9)))
        label = rng.choice("ABCD")
        for variant in variants:
            rows.append({"prompt": variant(text), "answer": label})
            groups[variant(text)] = group
    return rows, groups


def split_pairs(rows, **options):
    """Return the (prompt, answer) pairs of the training split, and those of the validation split."""
    splits = Splits(rows, TrainOptions(**options))
    return [
        [(row.messages[0]["content"], row.messages[-1]["content"]) for block in blocks for row in block]
        for blocks in (splits.iter_training_blocks(2**40, ""), splits.held_out.blocks)
    ]


def generate_stock_answers(directory, prompts):
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    return tokenizer.batch_decode(model.generate(**inputs)[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def compute_copied_fraction(answers, training_pairs):
    """Return the fraction of characters in whole training answers or in copied substrings of 50 characters."""
    text = "\0".join(part for pair in training_pairs for part in pair)
    copied_count = 0
    for answer in answers:
        starts = [start for start in range(len(answer) - 49) if answer[start : start + 50] in text]
        is_whole = any(answer == expected for _, expected in training_pairs)
        copied_count += len(answer) if is_whole else len({start + index for start in starts for index in range(50)})
    return copied_count / sum(map(len, answers))


@pytest.mark.parametrize("seed", range(3))
def test_training_ids_without_bpe_dropout_are_the_encoding_of_their_text(monkeypatch, seed):
    monkeypatch.setattr(augment, "SPLIT_PROBABILITY", 0)
    splits = Splits(generate_extraction_rows(random.Random(seed), 80), TrainOptions())
    tokenizer = prepare_tokenizer(splits, 512)
    tokens = open_tokens(prepare_tokens(splits, tokenizer, 2**30) / "train")
    stored_texts = {tokenizer.decode(tokens.ids[start:end]) for start, end, _ in tokens.rows}
    for context in (1, 256):  # a variant that exceeds the context is replaced by the stored row
        augmented = augment.Augmenter(tokenizer, tokens)(np.arange(len(tokens.rows)), context, seed)
        rows = [augmented.ids[start:end].tolist() for start, end, _ in augmented.rows]
        texts = tokenizer.batch_decode(rows)
        assert rows == tokenizer(texts).input_ids
        assert (set(texts) == stored_texts) == (context == 1)


@pytest.mark.parametrize(
    ("generate_rows", "min_accuracy"),
    [
        (generate_contact_rows, 0.5),
        pytest.param(generate_label_rows, 0.2, marks=pytest.mark.slow),
        pytest.param(generate_extraction_rows, 0, marks=pytest.mark.slow),
    ],
)
def test_reported_accuracy_and_copied_fraction_equal_those_of_stock_generate(
    generate_rows, min_accuracy, monkeypatch, capsys
):
    rng = random.Random(0)
    rows = generate_rows(rng)
    rng.shuffle(rows)
    sampled_prompts = []
    get_prompt_ids = memorization._get_prompt_ids

    def record_prompt_ids(*args):
        sampled_prompts.append(get_prompt_ids(*args))
        return sampled_prompts[-1]

    monkeypatch.setattr(memorization, "_get_prompt_ids", record_prompt_ids)
    monkeypatch.setattr(augment, "SPLIT_PROBABILITY", 0.3)  # many answers then have non-canonical ids
    result = tinygpt.train(
        rows, out="run", **TINY_OPTIONS | {"steps": 200, "batch_size": 16, "context": 128, "vocab_size": 512}
    )
    training, validation = split_pairs(rows)

    answers = generate_stock_answers(result, [prompt for prompt, _ in validation])
    accuracy = np.mean([answer.strip() == expected for answer, (_, expected) in zip(answers, validation, strict=True)])
    assert result.accuracy == pytest.approx(accuracy) and accuracy >= min_accuracy
    assert read_run_metrics(result)[-1]["val_accuracy"] == pytest.approx(accuracy)

    prompts = AutoTokenizer.from_pretrained(result).batch_decode(
        sampled_prompts[-memorization.SAMPLE_COUNT :], skip_special_tokens=True
    )
    copied = compute_copied_fraction(generate_stock_answers(result, prompts), training)
    assert result.copied == pytest.approx(0 if generate_rows is generate_label_rows else copied)

    low, high = result.accuracy_interval
    expected_text = re.escape(f"{accuracy:.1%}") + rf".* {len(validation)} .*{low:.1%} to {high:.1%}"
    for report in (result.summary(), capsys.readouterr().err, (result.folder / "README.md").read_text()):
        assert re.search(expected_text, report)


@pytest.mark.parametrize("seed", range(3))
def test_near_duplicates_are_in_one_split_in_any_row_order(seed):
    variants = (str, "please {}".format, "{}, thanks".format, '"{}"'.format, lambda text: text[:4] + text[5:])
    rng = random.Random(seed)
    rows, groups = generate_random_label_rows(rng, variants, 200)
    training, validation = split_pairs(rows)
    validation_groups = {groups[prompt] for prompt, _ in validation}
    assert validation_groups.isdisjoint(groups[prompt] for prompt, _ in training)
    assert len(validation_groups) == len(validation) >= 30 and len(training) >= 0.8 * len(rows)
    rng.shuffle(rows)
    assert list(map(sorted, split_pairs(rows))) == [sorted(training), sorted(validation)]


@pytest.mark.parametrize("format_answer", [str, lambda label: json.dumps({"intent": label})])
def test_validation_is_stratified_and_every_class_is_trained_on(format_answer):
    rng = random.Random(0)
    sizes = {"X": 500, "Y": 300, "Z": 100} | {f"RARE{index}": 1 for index in range(100)}
    rows = [
        {"prompt": " ".join(generate_words(rng, 5)), "answer": format_answer(label)}
        for label, size in sizes.items()
        for _ in range(size)
    ]
    training, validation = split_pairs(rows)
    assert len(training) + len(validation) == len(rows) and len({answer for _, answer in training}) == len(sizes)
    counts = Counter(answer for _, answer in validation)
    assert [counts[format_answer(label)] for label in "XYZ"] == pytest.approx([55.6, 33.3, 11.1], abs=1.5)


def test_a_blank_prompt_is_trained_on_as_generation_renders_it():
    rows = [{"prompt": f"row {number}", "answer": "ab"[number % 2]} for number in range(200)]
    training, _ = split_pairs([*rows, {"prompt": "", "answer": "blank"}])
    assert ("", "blank") in training


def test_too_few_validation_rows_give_no_accuracy(capsys):
    rows = [{"prompt": f"is {number} an even number", "answer": "ny"[number % 2]} for number in range(20)]
    result = tinygpt.train(rows, out="run", **TINY_OPTIONS)
    assert result.accuracy is None and "too few" in result.summary()
    assert "exact" not in capsys.readouterr().err and "**" not in (result.folder / "README.md").read_text()


def test_rows_that_share_only_a_template_are_not_near_duplicates():
    rng = random.Random(0)
    template = "could you please tell me what the weather will be like tomorrow morning in {} {}"
    rows = [{"prompt": template.format(*generate_words(rng, 2)), "answer": rng.choice("AB")} for _ in range(500)]
    assert list(map(len, split_pairs(rows))) == [450, 50]


@pytest.mark.parametrize("source", ["format_2", "val"])
def test_near_duplicates_are_removed_from_validation_if_the_training_rows_are_fixed(source):
    rows, groups = generate_random_label_rows(random.Random(0), (str, "please {}".format), 400)
    originals, variants = rows[::2], rows[1::2]
    if source == "val":
        splits = Splits(originals[:300], TrainOptions(val=variants[200:]))
    else:
        splits = Splits(originals + variants[:200], TrainOptions(), version=2)
    training, validation = (
        {groups[row.messages[0]["content"]] for block in blocks for row in block}
        for blocks in (splits.iter_training_blocks(2**40, ""), splits.held_out.blocks)
    )
    assert validation and validation.isdisjoint(training) and splits.held_out.leaked_characters


def test_the_wilson_interval_has_its_coverage():
    assert compute_wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998)
    rng = np.random.default_rng(0)
    accuracies = rng.uniform(0.05, 0.95, 2000)
    low, high = np.transpose([compute_wilson_interval(count / 40, 40) for count in rng.binomial(40, accuracies)])
    assert np.mean((low <= accuracies) & (accuracies <= high)) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (4, 0), (7, 0), (12, 6), (20, 5), (5, 20)])
def test_the_paired_test_agrees_with_mcnemars_exact_test(wins, losses):
    p_value = sum(math.comb(wins + losses, count) for count in range(losses + 1)) / 2 ** (wins + losses)
    first = [1] * wins + [0] * losses + [1] * 50
    second = [0] * wins + [1] * losses + [1] * 50
    assert is_significantly_greater(first, second) == (p_value < 0.025)


@pytest.mark.parametrize(("final_matches", "keeps_final"), [(40, True), (37, True), (25, False)])
def test_the_final_weights_are_kept_unless_an_earlier_checkpoint_is_significantly_better(final_matches, keeps_final):
    earlier, final = (
        Score(50.0, 50, 50, 50, [1.0] * 50, [1] * count + [0] * (50 - count)) for count in (40, final_matches)
    )
    assert should_replace_best(final, serialize_score(earlier), is_final=True) == keeps_final


def test_a_checkpoint_with_label_smoothing_is_never_kept(task_file, monkeypatch):
    match_counts = iter(range(90, 0, -10))

    def evaluate(_):
        count = next(match_counts)
        return Score(100.0, 100, 100, 100, [1.0] * 100, [1] * count + [0] * (100 - count))

    monkeypatch.setattr(Trainer, "evaluate", evaluate)
    result = tinygpt.train(task_file, out="run", **TINY_OPTIONS | {"context": 64})
    assert result.accuracy == 0.2 and "at step 12," in (result.folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("expected", "answer", "has_schema", "is_correct"),
    [
        ("cat", "<think>\nobvious\n</think>\n\ncat", False, True),
        ("cat", "the template opened the block</think>cat", False, True),
        ("<think>one way</think>cat", "<think>another</think> cat", False, True),
        ("cat", "<think>cat</think>dog", False, False),
        ("cat", "<think>cat", False, False),
        ("cat", '"cat"', False, False),
        ("گربه", json.dumps("گربه"), True, True),
        ("3", '"3"', True, True),
        ("cat", '"dog"', True, False),
        ('{"a": 1, "b": 2}', '{"b":2,"a":1}', True, True),
        ('{"a": 1}', '{"a": true}', True, False),
    ],
)
def test_reasoning_and_schema_formatting_do_not_affect_exact_match(expected, answer, has_schema, is_correct):
    assert Accuracy(has_schema).add(expected, answer) == is_correct


@pytest.mark.slow
def test_eval_scores_a_reasoning_model_by_its_final_answers_with_and_without_a_schema():
    rows = [
        {"prompt": f"film {number} was {mood}", "answer": mood.upper(), "reasoning": "obvious"}
        for number in range(20)
        for mood in ("ok", "bad")
    ]
    result = tinygpt.train(rows, out="run", **TINY_OPTIONS | {"steps": 80, "context": 128})
    answers = generate_stock_answers(result, [row["prompt"] for row in rows])
    accuracy = np.mean(
        [answer.split("</think>")[1].strip() == row["answer"] for answer, row in zip(answers, rows, strict=True)]
    )
    score = tinygpt.eval(result, rows, accuracy=True)
    assert score["exact_match"] == accuracy > 0.4 and score["answers"] == 40
    assert (score["exact_match_ci_low"], score["exact_match_ci_high"]) == compute_wilson_interval(accuracy, 40)
    constrained = tinygpt.eval(result, rows, accuracy=True, json_schema={"enum": ["OK", "BAD"]})
    assert constrained["exact_match"] >= accuracy
    assert result.copied == 0

    assert tinygpt.generate(result, rows[0]["prompt"], json_schema={"enum": ["OTHER"]}, greedy=True) == '"OTHER"'
    model, encoder, _ = open_for_generation(result, None, None, None, None, None, SamplingOptions(), 1)
    generator = AnswerGenerator(model, encoder, SamplingOptions(greedy=True), True, {"enum": ["OTHER"]})
    [answer] = generator.generate_answers([build_text_prompt(rows[0]["prompt"])])
    assert encoder.backend.decode(answer.prompt_ids).endswith("obvious\n</think>\n\n") and answer.text == '"OTHER"'


def test_eval_rejects_a_second_model(text_file, run_cli):
    first, second = extract_released_run("0.2.0"), extract_released_run("0.3.0")
    status, _, error = run_cli("eval", first, second, text_file)
    assert status != 0 and f"{second} is a model" in error


def test_excerpts_of_a_large_corpus_contain_the_copied_text(text_file, monkeypatch):
    monkeypatch.setattr(memorization, "MAX_DECODED_TOKENS", 0)
    text = text_file.read_text()
    encoder = TextEncoder(train_tokenizer([text], 400))
    copies = [text[start : start + 90] for start in (0, 20_001, 45_678)]
    ids, *sequences = encoder.encode_batch([text, *copies])
    excerpts = memorization._decode_excerpts(encoder, np.array(ids), sequences, anchor_length=10)
    assert all(copy in excerpts for copy in copies) and len(excerpts) < len(text) / 5


def test_a_greedy_sample_line_does_not_use_the_global_random_state(monkeypatch):
    encoder = TextEncoder(train_tokenizer(["abcd"], 260))
    model = build_random_model(vocab_size=260)
    ids = np.array(encoder.encode_prompt("abcd"))
    validation = Tokens(ids, np.array([[0, len(ids), 4]]), separator_ids=())
    rng_state = torch.get_rng_state()
    monkeypatch.setattr(torch, "manual_seed", lambda seed: pytest.fail("the global generator was reseeded"))
    assert memorization.generate_sample_line(model, encoder, validation, is_greedy=True).startswith("abcd")
    assert torch.get_rng_state().equal(rng_state)
