"""Answers to lists and files of prompts, with chat templates and JSON schemas."""

import csv
import json
import random
import zipfile
from pathlib import Path

import jsonschema
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import build_random_model
from transformers import AutoTokenizer

import tinygpt
from tinygpt import TinyGPTError
from tinygpt.evaluation.accuracy import Accuracy
from tinygpt.generation.answer_file import encode_answer_line
from tinygpt.generation.answers import AnswerGenerator
from tinygpt.models.kind import supports_chat

PROMPTS = ["please open the abcd", "please shut the کمab", "", "shut <|answer|> it", "please open the " + "ab " * 60]
SCHEMA = {
    "type": "object",
    "properties": {
        "to": {"type": "string", "minLength": 2},
        "do": {"enum": ["o", "s"]},
        "when": {"type": "string", "format": "date"},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": 3}, "minItems": 2},
    },
    "required": ["to", "do"],
    "additionalProperties": False,
}
STRICT_SCHEMA = SCHEMA | {"required": list(SCHEMA["properties"])}


def read_rows(file):
    return [json.loads(line) for line in Path(file).read_text().split("\n")[:-1]]


def write_rows(file, rows):
    Path(file).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def generate_stock_answer(directory, messages):
    model = tinygpt.load(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, return_dict_in_generate=True, output_logits=True)
    ids = output.sequences[0, inputs["input_ids"].shape[1] :]
    log_probability = torch.cat(output.logits).log_softmax(-1).gather(1, ids[:, None]).sum().item()
    return tokenizer.decode(ids, skip_special_tokens=True), log_probability


def test_chat_model_prints_only_the_answer_unless_raw(task_run, run_cli):
    answer, _ = generate_stock_answer(task_run, [{"role": "user", "content": PROMPTS[0]}])
    assert run_cli("generate", task_run, PROMPTS[0]) == (0, f"{answer}\n", "")
    assert run_cli("generate", task_run, PROMPTS[0], "--raw")[1].startswith(PROMPTS[0])
    assert "truncated at --max-new-tokens" in run_cli("generate", task_run, PROMPTS[0], "--max-new-tokens", 2)[2]


def test_default_answer_limit_is_the_context_length(task_run, capsys):
    tokenizer = AutoTokenizer.from_pretrained(task_run)
    model = build_random_model(vocab_size=len(tokenizer), max_position_embeddings=330)
    model.generation_config.update(eos_token_id=0, sequence_bias=[[[tokenizer.convert_tokens_to_ids("a")], 100.0]])
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(AnswerGenerator, "_complete_prompt")  # long answers are also generated in batches
        answers = tinygpt.generate(model, ["b", "b b"], tokenizer=tokenizer, greedy=True)
    assert answers[0] == "a" * 327
    assert answers[1] == tinygpt.generate(model, "b b", tokenizer=tokenizer, greedy=True)
    assert "truncated at --max-new-tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("run_fixture", "options"),
    [
        ("task_run", {}),
        ("task_run", {"temperature": 1.5, "seed": 3, "max_new_tokens": 20}),
        ("task_run", {"json_schema": STRICT_SCHEMA, "temperature": 1, "seed": 1, "max_new_tokens": 30}),
        ("chat_run", {"seed": 1, "max_new_tokens": 12, "stop": "is"}),
        ("chat_run", {"beams": 2, "max_new_tokens": 5}),
        ("text_run", {"seed": 2, "max_new_tokens": 12, "repetition_penalty": 1.5}),
    ],
)
def test_batched_answers_match_single_answers(run_fixture, options, request, monkeypatch):
    monkeypatch.setattr("tinygpt.generation.backends.selection.MAX_BATCH_ROWS", 3)
    directory = request.getfixturevalue(run_fixture)
    model = tinygpt.load(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompts = [*PROMPTS, "please open the ab", "please open the a", "please open the bad cab"]
    expected = [tinygpt.generate(model, prompt, tokenizer=tokenizer, **options) for prompt in prompts]
    assert tinygpt.generate(model, prompts, tokenizer=tokenizer, **options) == expected


def test_compiled_batches_match_eager_batches(task_run):
    options = {"json_schema": STRICT_SCHEMA, "seed": 0, "temperature": 1, "max_new_tokens": 20}
    expected = tinygpt.generate(task_run, PROMPTS[:2], **options)
    assert tinygpt.generate(task_run, PROMPTS[:2] * 70, weights="float32", **options) == expected * 70


def test_each_input_format_yields_rows_with_answers(task_run, capsys):
    answers = tinygpt.generate(task_run, PROMPTS)
    Path("a.txt").write_text("\n".join(PROMPTS))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.txt")
    rows = [{"id": str(index), "request": prompt, "note": "x"} for index, prompt in enumerate(PROMPTS)]
    with open("a.csv", "w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    chat_rows = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": ""}]} for prompt in PROMPTS
    ]
    prompt_rows = [{"prompt": prompt} for prompt in PROMPTS]
    for case_index, (data, options, expected) in enumerate(
        [
            ("a.txt", {}, prompt_rows),
            ("a.zip", {}, prompt_rows),
            ("a.csv", {"prompt_column": "request"}, rows),
            (write_rows("a.jsonl", chat_rows), {}, chat_rows),
            ([row | {"answer": 7} for row in prompt_rows], {}, [row | {"expected": 7} for row in prompt_rows]),
            ([row | {"topic": "x"} for row in prompt_rows], {}, [row | {"topic": "x"} for row in prompt_rows]),
        ]
    ):
        capsys.readouterr()
        output_path = tinygpt.generate(task_run, prompts=data, out=f"{case_index}.jsonl", **options)
        assert read_rows(output_path) == [
            row | {"answer": answer, "answer_is_generated": True} for row, answer in zip(expected, answers, strict=True)
        ]
        stderr = capsys.readouterr().err
        assert "anyway: 1 (row 3)" in stderr
        assert "start was dropped: 1 (row 5)" in stderr
    with pytest.raises(TinyGPTError, match="--prompt-column: id, request, note"):
        tinygpt.generate(task_run, prompts="a.csv", out="b.jsonl")


def test_answer_file_resumes_from_any_offset_and_is_never_overwritten(task_run, chat_run, run_cli):
    Path("a.txt").write_text("\n".join(PROMPTS[:2] * 2))
    assert run_cli("generate", task_run, "--prompts", "a.txt", "--out", "out.jsonl")[:2] == (0, "out.jsonl\n")
    output_path = Path("out.jsonl")
    full_content = output_path.read_bytes()
    for size in (
        0,
        full_content.index(b"\n"),
        full_content.index(b"\n") + 1,
        full_content.index("ک".encode()) + 1,
        len(full_content),
    ):
        output_path.write_bytes(full_content[:size])
        tinygpt.generate(task_run, prompts="a.txt", out=output_path)
        assert output_path.read_bytes() == full_content

    Path("b.txt").write_text("other\n" * 4)
    for content, model, options, message in [
        (full_content[:-9], chat_run, {}, "different model"),
        (full_content[:-9], task_run, {"max_new_tokens": 3}, "different --max-new-tokens"),
        (full_content[:-9], task_run, {"prompts": "b.txt"}, "Line 1"),
        (full_content + b"unrelated", task_run, {}, "Line 5"),
        (b"unrelated", task_run, {}, "Line 1"),
        (full_content, task_run, {"out": "b.txt"}, "exists"),
        (full_content, task_run, {"out": "new.csv"}, "JSON Lines"),
        (full_content, task_run, {"out": "-"}, "JSON Lines"),
        (full_content, task_run, {"prompts": "out.jsonl"}, "are both"),
    ]:
        output_path.write_bytes(content)
        with pytest.raises(TinyGPTError, match=message):
            tinygpt.generate(model, **{"prompts": "a.txt", "out": output_path} | options)
        assert output_path.read_bytes() == content


@given(st.dictionaries(st.sampled_from(["answer", "expected", "correct", "a"]), st.text(st.characters())))
def test_answer_line_preserves_every_value(row):
    line = json.loads(encode_answer_line(row, answer="new", correct=True))
    assert list(line.values()) == [*json.loads(json.dumps(row)).values(), "new", True]
    assert line["answer"] == "new"


@pytest.mark.parametrize("run_fixture", ["task_run", "text_run"])
@pytest.mark.parametrize("options", [{"greedy": True}, {"temperature": 2, "seed": 0}, {"max_new_tokens": 3}])
def test_every_answer_is_valid_under_the_schema(run_fixture, options, request):
    for answer in tinygpt.generate(
        request.getfixturevalue(run_fixture), PROMPTS[:4], json_schema=STRICT_SCHEMA, **options
    ):
        jsonschema.validate(json.loads(answer), STRICT_SCHEMA, format_checker=jsonschema.FormatChecker())


def test_schema_does_not_change_a_valid_answer(task_run, task_file):
    prompts = [row["prompt"] for row in read_rows(task_file)[:8]]
    unconstrained = tinygpt.generate(task_run, prompts)
    assert (
        tinygpt.generate(task_run, prompts, json_schema=SCHEMA) == unconstrained
    )  # although its keys are in another order
    ordered_schema = SCHEMA | {"properties": {"do": {"enum": ["o", "s"]}, "to": {"type": "string"}}}
    assert (
        tinygpt.generate(task_run, prompts, json_schema=ordered_schema, top_k=1) == unconstrained
    )  # constrained decoding


def test_valid_label_is_quoted_and_invalid_label_is_regenerated(task_run, capsys):
    unconstrained = tinygpt.generate(task_run, PROMPTS[0])
    schema = {"enum": ["other", unconstrained]}
    assert json.loads(tinygpt.generate(task_run, PROMPTS[0], json_schema=schema)) == unconstrained
    assert list(map(json.loads, tinygpt.generate(task_run, PROMPTS[:1], json_schema=schema))) == [unconstrained]
    assert not capsys.readouterr().err
    assert tinygpt.generate(task_run, PROMPTS[:1], json_schema={"enum": ["other"]}) == ['"other"']
    assert "regenerated under it: 1 (row 1)" in capsys.readouterr().err


def test_prompts_accept_any_iterable_of_strings_but_not_a_table(task_run):
    table = pd.DataFrame({"prompt": PROMPTS[:2]})
    answers = tinygpt.generate(task_run, PROMPTS[:2])
    assert tinygpt.generate(task_run, table["prompt"]) == tinygpt.generate(task_run, iter(PROMPTS[:2])) == answers
    with pytest.raises(TinyGPTError, match="not DataFrame"):
        tinygpt.generate(task_run, table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "JSON file"),
        ("[]", "not a JSON Schema"),
        ('{"type": "strin"}', r"at \$.type"),
        ('{"$ref": "#/nowhere"}', "cannot be enforced"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "cannot be enforced"),
    ],
)
def test_invalid_schema_raises_a_clear_error(task_run, text, message):
    Path("schema.json").write_text(text)
    with pytest.raises(TinyGPTError, match=message):
        tinygpt.generate(task_run, "a", json_schema="schema.json")


def test_eval_answers_and_scores_match_stock_generate(task_run, task_file, run_cli):
    rows = random.Random(0).sample(read_rows(task_file), 6)
    stock_answers = [generate_stock_answer(task_run, [{"role": "user", "content": row["prompt"]}]) for row in rows]
    rows[0]["completion"] = stock_answers[0][0]
    rows[1]["completion"] = '{"do": "x"}'
    status, stdout, stderr = run_cli("eval", task_run, write_rows("test.jsonl", rows), "--out", "rows.jsonl", "--json")
    is_correct = [row["completion"] == answer for row, (answer, _) in zip(rows, stock_answers, strict=True)]
    score = json.loads(stdout)
    output_rows = read_rows("rows.jsonl")
    assert (status, score["exact_match"], score["fields"]["do"]["count"]) == (0, sum(is_correct) / 6, 6)
    assert 'do: "x" -> ' in stderr
    assert [row["correct"] for row in output_rows] == is_correct
    assert [(row["answer"], pytest.approx(row["log_probability"], abs=1e-3)) for row in output_rows] == stock_answers
    total = sum(row["expected_log_probability"] for row in output_rows)
    assert total == pytest.approx(-score["loss"] * score["tokens"], abs=1e-3)
    assert "precision" in run_cli("eval", task_run, "test.jsonl", "--out", "rows.jsonl")[1]
    assert "would be lost" in run_cli("eval", task_run, "test.jsonl", "--out", "test.jsonl")[2]


def test_accuracy_reports_character_and_label_metrics():
    accuracy = Accuracy()
    for expected, answer in [("cat", "cat "), ("cat", "cow"), ("cow", "cow"), ("cow", "cow")]:
        accuracy.add(expected, answer)
    score = accuracy.as_dict()
    assert (score["exact_match"], score["character_error_rate"]) == (3 / 4, 2 / 12)
    assert score["labels"]["cow"] == {"precision": 2 / 3, "recall": 1, "f1": 0.8, "count": 2}


def test_named_templates_without_a_default_do_not_support_chat(chat_run):
    tokenizer = AutoTokenizer.from_pretrained(chat_run)
    tokenizer.chat_template = {"tools": tokenizer.chat_template}
    assert not supports_chat(tinygpt.load(chat_run), tokenizer)
