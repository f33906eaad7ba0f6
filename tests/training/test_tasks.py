"""Training on short prompt-answer pairs."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, load_run_weights, read_run_metrics
from torch.testing import assert_close
from training_support import train_until_interrupted
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinygpt
from tinygpt.data.augment import Augmenter
from tinygpt.data.corpus import Corpus
from tinygpt.data.prepare import prepare_tokens
from tinygpt.data.splits import Splits
from tinygpt.data.token_store import open_tokens
from tinygpt.data.tokenization.task_tokenizer import train_task_tokenizer
from tinygpt.data.tokenization.tokenizer import load_tokenizer
from tinygpt.options import ReadOptions, TrainOptions
from tinygpt.training.loss import compute_causal_lm_loss


@pytest.fixture(scope="module")
def tokenizer(task_run):
    return load_tokenizer(task_run)


@pytest.mark.parametrize(
    ("build_row", "is_task"),
    [
        (lambda index: {"question": f"{index}?", "answer": index}, True),
        (lambda index: {"text": f"{index} " * 900, "label": "good"}, True),
        (lambda index: {"question": f"{index}?", "answer": "word " * 100}, False),
        (lambda index: {"question": "Name a number.", "answer": index}, False),
        (lambda index: {"instruction": f"{index}?", "output": index, "history": [["a", "b"]]}, False),
        (lambda index: {"text": f"line {index}"}, False),
    ],
)
def test_short_answers_determined_by_their_prompts_are_detected_as_a_task(build_row, is_task):
    assert Corpus(list(map(build_row, range(40))), ReadOptions()).stats.is_task == is_task


def test_reported_accuracy_matches_transformers_generate_on_the_best_model(task_run, task_file):
    model, tokenizer = (auto_class.from_pretrained(task_run) for auto_class in (AutoModelForCausalLM, AutoTokenizer))
    validation_rows = [row.messages for block in Splits(task_file, TrainOptions()).held_out.blocks for row in block]
    inputs = tokenizer.apply_chat_template(
        [row[:1] for row in validation_rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = tokenizer.batch_decode(
        model.generate(**inputs)[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )
    accuracy = np.mean([answer == row[1]["content"] for answer, row in zip(answers, validation_rows, strict=True)])
    assert accuracy == pytest.approx(read_run_metrics(task_run)[-1]["val_accuracy"]) and accuracy > 0.7
    assert read_run_metrics(task_run)[-1]["train_loss"] < 0.4  # label smoothing is off in the last steps
    assert (
        f"{accuracy:.1%} exact match on {len(validation_rows)} validation rows" in (task_run / "README.md").read_text()
    )
    assert model.generation_config.do_sample is False


def test_chat_with_a_task_model_ignores_the_history(task_run):
    chat = tinygpt.chat(task_run)
    assert len({chat.reply("please open the abcd") for _ in range(3)}) == 1


@given(st.text() | st.text('{}":, dot'))
def test_the_task_tokenizer_is_lossless(tokenizer, text):
    for sample in (text, json.dumps({"do": text, "to": text}, ensure_ascii=False)):
        assert tokenizer.decode(tokenizer(sample).input_ids) == sample


def test_words_have_one_token_per_character_and_json_keys_have_one_token(tokenizer):
    character_tokenizer = train_task_tokenizer(["سلام", "chanson"] * 9, ["s a l ɑ̃ m"] * 18, 512, by_character=True)
    assert [character_tokenizer.decode(token_id) for token_id in character_tokenizer("سلام chanson ɑ̃").input_ids] == [
        *"سلام",
        " ",
        *"chanson",
        " ɑ̃",
    ]
    assert tokenizer.tokenize('{"do": "o", "to": "a"}') == ['{"do": "', "o", '", "to": "', "a", '"}']


@given(st.integers(0, 10**6))
def test_augmented_rows_differ_and_keep_correct_answers(tokenizer, task_file, seed):
    tokens = open_tokens(prepare_tokens(Splits(task_file, TrainOptions()), tokenizer, 2**30) / "train")
    augmented = Augmenter(tokenizer, tokens)(np.arange(20), 64, seed)
    changed_count = 0
    for (start, end, _), (stored_start, stored_end, _) in zip(augmented.rows, tokens.rows, strict=False):
        ids, loss_mask = augmented.ids[start:end], augmented.loss_mask[start:end]
        prompt, answer = (tokenizer.decode(ids[mask], skip_special_tokens=True) for mask in (~loss_mask, loss_mask))
        _, verb, _, word = prompt.split(" ")
        assert verb in ("open", "shut") and json.loads(answer) == {"do": verb[0], "to": word}
        changed_count += tokenizer.decode(ids) != tokenizer.decode(tokens.ids[stored_start:stored_end])
    assert changed_count


def test_a_swapped_value_never_contradicts_the_rest_of_its_answer():
    cities = {f"town{letter}{other}": f"land {letter}" for letter in "abcd" for other in "pqrstu"}
    rows = [
        {"prompt": f"trip {index} goes to {city} today", "answer": json.dumps({"city": city, "country": cities[city]})}
        for index, city in enumerate(list(cities) * 8)
    ]
    tokenizer = train_task_tokenizer(*zip(*(row.values() for row in rows), strict=True), 512, by_character=False)
    tokens = open_tokens(prepare_tokens(Splits(rows, TrainOptions()), tokenizer, 2**30) / "train")
    augmented = Augmenter(tokenizer, tokens)(np.zeros(50, int), 64, 0)
    answers = tokenizer.decode(augmented.ids[augmented.loss_mask]).split(tokenizer.eos_token)[:-1]
    city_country_pairs = {tuple(json.loads(answer).values()) for answer in answers}
    assert len(city_country_pairs) > 3 and city_country_pairs <= cities.items()


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_label_smoothed_loss_matches_torch(smoothing):
    logits, targets = torch.randn(1, 5, 7, requires_grad=True), torch.tensor([[3, 0, -100, 6, 3]])
    actual = compute_causal_lm_loss(
        logits.clone(), targets, 7, shift_labels=targets, num_items_in_batch=4, label_smoothing=smoothing
    )
    expected = F.cross_entropy(logits[0], targets[0], label_smoothing=smoothing)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_a_task_run_resumes_exactly(task_file):
    options = TINY_OPTIONS | {"context": 64}
    train_until_interrupted(task_file, 5, **options)
    resumed, uninterrupted = (tinygpt.train(task_file, out=name, **options) for name in ("run", "uninterrupted"))
    assert_close(load_run_weights(resumed), load_run_weights(uninterrupted), atol=0, rtol=0)


@pytest.mark.slow
def test_word_task_is_learned_with_default_options():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdef", k=rng.randint(2, 5))) for _ in range(900)]
    table = str.maketrans("abcdef", "ابجدهف")
    Path("words.csv").write_text("input,output\n" + "".join(f"{word},{word.translate(table)}\n" for word in words))
    assert tinygpt.train("words.csv", steps=300, batch_size=32, precision="fp32").accuracy > 0.8


def test_a_classifier_copies_nothing_and_is_not_scored_on_its_prompts():
    rows = [
        {"review": f"film {index} was {sentiment}", "stars": len(sentiment)}
        for index in range(99)
        for sentiment in ("ok", "bad")
    ]
    run = tinygpt.train(rows, answer_column="stars", out="run", **TINY_OPTIONS | {"steps": 80})
    assert tinygpt.generate(run, "film 7 was ok") in ("2", "3") and run.copied == 0
    with pytest.raises(tinygpt.TinyGPTError, match="--answer-column"):
        tinygpt.eval(run, rows)
    assert tinygpt.eval(run, rows, answer_column="stars")["tokens"] == 2 * len(rows)
