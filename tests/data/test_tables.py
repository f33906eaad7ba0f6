"""Column selection, nested records, aligned files and output files that are read back."""

import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygpt
from tinygpt import TinyGPTError
from tinygpt.data.corpus import Corpus, check_read_options
from tinygpt.data.prompts import read_examples, read_prompts
from tinygpt.data.records.nested import select_paths
from tinygpt.data.splits import Splits
from tinygpt.data.warnings import DataWarning, WarningKind, WarningLog
from tinygpt.generation.answer_file import encode_answer_line, encode_generated_line
from tinygpt.options import ReadOptions, TrainOptions

PASSAGE = "A long passage of ordinary words. " * 10
NAMED_COLUMNS = {"prompt_column": "request", "answer_column": "topic"}


def write_json(value, name="data.json"):
    Path(name).write_text(json.dumps(value))
    return name


def write_json_lines(rows, name="data.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def read_contents(data, warnings=None, **options):
    """Return the text of each plain document, and the list of message contents of each conversation."""
    documents = Corpus(data, ReadOptions(**options)).read_documents(warnings)
    return [[turn["content"] for turn in row.messages] if row.messages else row.text for row in documents]


@pytest.mark.parametrize(
    "other_cells",
    [{"label": 0}, {"kto_tag": False}, {"history": "smoker"}, {"tools": "saw"}, {"system": "x"}, {"reasoning": "x"}],
)
def test_named_columns_are_the_only_ones_interpreted(other_cells):
    rows = [{"request": "a", "topic": "b"} | other_cells]
    [document] = Corpus(rows, ReadOptions(**NAMED_COLUMNS)).read_documents(warnings := WarningLog())
    assert document.messages == [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert list(warnings.counts) == [DataWarning(WarningKind.UNUSED_COLUMN, next(iter(other_cells)))]
    [prompt] = read_prompts(Corpus(rows, ReadOptions(prompt_column="request")))
    assert (prompt.messages, prompt.tools) == (document.messages[:1], None)


def test_a_label_is_not_a_candidate_for_the_unnamed_prompt():
    assert read_contents([{"review": "a", "mood": "b", "label": 0}], answer_column="mood") == [["a", "b"]]


@pytest.mark.parametrize("labels", [(0, 1), (0, 1, 2), (-1, 0, 1), ("no", "yes", "maybe")])
def test_class_indices_with_class_names_drop_no_rows(labels):
    rows = [
        {"text": f"row {index}", "target": f"class {label}", "label": label} for label in labels for index in range(120)
    ]
    assert len(read_contents(rows)) == len(read_contents(rows[::-1])) == len(rows)


def test_one_invalid_feedback_label_does_not_turn_negative_examples_into_targets():
    rows = [{"prompt": "a", "completion": str(index), "label": index % 2 == 0} for index in range(40)]
    contents = read_contents([*rows, {"prompt": "a", "completion": "40", "label": "ture"}])
    assert contents == [["a", str(index)] for index in range(0, 41, 2)]


CELLS = st.sampled_from(["", "a", "b c", 0, 1, 2, True, ["d", "e"]])
ROWS = st.dictionaries(st.sampled_from(["text", "content", "answer", "label", "expected", "note"]), CELLS, min_size=1)


@given(st.lists(ROWS, min_size=2, max_size=3))
def test_the_result_does_not_depend_on_row_order(rows):
    def read_sorted(ordered_rows):
        try:
            return sorted(map(str, read_contents(ordered_rows)))
        except TinyGPTError:
            return "rejected"

    rows = rows[:1] * 101 + rows[1:]
    assert read_sorted(rows) == read_sorted(rows[::-1])


def test_a_named_column_may_first_appear_in_a_late_row():
    rows = [{"request": "a"}] * 150 + [{"request": "b", "topic": "c"}]
    assert read_contents(rows, **NAMED_COLUMNS) == [["b", "c"]]


@pytest.mark.parametrize(
    ("record", "prompt_path", "answer_path", "expected"),
    [
        ({"pair": {"en": "a", "de": "b"}}, "pair.en", "Pair.DE", [["a", "b"]]),
        ({"pair": '{"en": "a", "de": "b"}'}, "pair.en", "pair.de", [["a", "b"]]),
        ({"v1.0": {"q.text": "a"}, "x.y": "b"}, "v1.0.q.text", "x.y", [["a", "b"]]),
        ({"q": "a", "all": [{"text": "b"}, {"text": "c"}]}, "q", "all.text", [["a", "b"], ["a", "c"]]),
        ({"q": "a", "all": [{"text": "b"}, {"text": "c"}]}, "q", "all.1.text", [["a", "c"]]),
        ({"x": {"q": "a", "r": "b"}, "y": {"q": "c", "r": "d"}}, "*.q", "*.r", [["a", "b"], ["c", "d"]]),
        ({"q": ["a", "b"], "r": [{"t": "c"}, {"t": "d"}]}, "q.*", "r.t", [["a", "c"], ["b", "d"]]),
        (
            {"p": [{"c": "a", "q": [{"t": "b"}, {}]}, {"c": "d", "q": [{"t": "e"}]}]},
            "p.c",
            "p.q.t",
            [["a", "b"], ["d", "e"]],
        ),
    ],
)
def test_dotted_paths_select_nested_values(record, prompt_path, answer_path, expected):
    options = {"prompt_column": prompt_path, "answer_column": answer_path}
    assert read_contents([record], **options) == read_contents(write_json(record), **options) == expected
    examples = read_examples(Corpus([record], ReadOptions(**options)))
    assert [[example.text, example.expected["content"]] for example in examples] == expected


@given(st.lists(st.tuples(st.integers(), st.lists(st.integers(), min_size=1)), min_size=1))
def test_list_expansion_equals_a_nested_loop(groups):
    record = {"groups": [{"key": key, "items": [{"value": value} for value in values]} for key, values in groups]}
    rows = select_paths(record, {"key": "groups.key", "value": "groups.items.value"})
    assert rows == [{"key": key, "value": value} for key, values in groups for value in values]


def test_errors_list_the_paths_and_the_lists_that_cannot_be_paired():
    rows = [{"pair": {"en": "a", "de": "b"}}]
    for options in ({}, {"column": "pair.fr"}):
        with pytest.raises(TinyGPTError, match=r"pair\.en, pair\.de"):
            read_contents(rows, **options)
    with pytest.raises(TinyGPTError, match="record 1: the lists 'q' and 'r' have 2 and 3 items"):
        read_contents([{"q": ["a", "b"], "r": ["c", "d", "e"]}], prompt_column="q.*", answer_column="r.*")


def test_a_path_may_begin_inside_or_outside_the_list_of_rows():
    name = write_json({"data": [{"post": {"body": "a"}}, {"post": {"body": "b"}}]})
    assert read_contents(name, column="post.body") == read_contents(name, column="data.post.body") == ["a", "b"]


def test_squad_gives_one_pair_per_answerable_question():
    answers_by_question = {"Who?": ["Sara", "she"], "Why?": [], "When?": ["today"]}
    flat = [
        {"context": "Facts.", "question": key, "answers": {"text": texts}} for key, texts in answers_by_question.items()
    ]
    questions = [
        {"question": key, "answers": [{"text": text} for text in texts]} for key, texts in answers_by_question.items()
    ]
    nested = {"version": 2, "data": [{"title": PASSAGE, "paragraphs": [{"context": "Facts.", "qas": questions}]}]}
    expected = [["Who?\n\nFacts.", "Sara"], ["When?\n\nFacts.", "today"]]
    assert read_contents(write_json_lines(flat)) == read_contents(write_json(nested)) == expected


def build_chatgpt_node(parent, role, *parts, **fields):
    content = {"content_type": "text", "parts": parts}
    return {"parent": parent, "message": {"author": {"role": role}, "content": content} | fields}


def test_a_chatgpt_export_follows_current_node():
    mapping = {
        "last": build_chatgpt_node("result", "assistant", "Kept."),
        "abandoned": build_chatgpt_node("question", "assistant", "Abandoned."),
        "root": {"parent": None, "message": None},
        "system": build_chatgpt_node("root", "system", "x", metadata={"is_visually_hidden_from_conversation": True}),
        "question": build_chatgpt_node("system", "user", {"content_type": "image_asset_pointer"}, "Why?"),
        "call": build_chatgpt_node("question", "assistant", "search()", recipient="browser"),
        "result": build_chatgpt_node("call", "tool", "Results."),
    }
    conversation = {"title": "Title", "current_node": "last", "mapping": mapping}
    assert read_contents(write_json([conversation] * 2), warnings := WarningLog()) == [["Why?", "Kept."]] * 2
    assert warnings.get_count(WarningKind.ABANDONED_BRANCH) == 2
    mapping["root"]["parent"] = "last"
    with pytest.raises(TinyGPTError, match="'last' .* its own ancestor"):
        read_contents(write_json(conversation))


def test_a_telegram_export_is_a_transcript_in_time_order():
    messages = [
        {"type": "service", "date": "2024-01-01T09:00:00", "actor": "Ali", "text": ""},
        {"type": "message", "date": "2024-01-01T11:00:00", "from": "Ali", "text": ["See ", {"text": "this"}]},
        {"type": "message", "date": "2024-01-01T10:00:00", "from": "سارا", "text": "سلام"},
    ]
    chat = {"name": "Ali", "type": "personal_chat", "messages": messages}
    assert read_contents(write_json(chat)) == ["سارا: سلام\nAli: See this"]
    account = {"profile_pictures": [{"photo": "a.jpg"}], "chats": {"list": [chat, chat | {"messages": []}, chat]}}
    assert read_contents(write_json(account)) == ["سارا: سلام\nAli: See this"] * 2


def test_a_messenger_export_is_decoded_and_sorted():
    newest_first = [("René", 1000, "😀"), ("سارا", 999, "سلام"), ("René", 999, "café")]
    messages = [
        {
            "sender_name": name.encode().decode("latin-1"),
            "timestamp_ms": time,
            "content": text.encode().decode("latin-1"),
        }
        for name, time, text in newest_first
    ]
    name = write_json({"participants": [{"name": "x"}], "messages": messages})
    assert read_contents(name) == ["René: café\nسارا: سلام\nRené: 😀"]
    assert read_contents(name, column="messages.content") == ["😀", "سلام", "café"]


@pytest.mark.parametrize("index", [[7, 3, 5], ["x", "y", "z"]])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "values", "list"])
def test_every_pandas_orient_gives_the_same_rows(orient, index):
    pairs = [["a", "b"], ["c", "d"], ["e", "f"]]
    frame = pd.DataFrame(pairs, index, ["question", "answer"])
    name = write_json(frame.to_dict("list") if orient == "list" else json.loads(frame.to_json(orient=orient)))
    options = {"prompt_column": "1", "answer_column": "2"} if orient == "values" else {}
    assert read_contents(name, **options) == pairs


@pytest.mark.parametrize("template", ['{{"text": "a"}}\n{}\n', "[{}]"])
@pytest.mark.parametrize(
    ("value", "message"),
    [("1" * 5000, "4,300 digits"), *(("[" * depth + "]" * depth, "100 levels") for depth in (101, 200_000))],
    ids=["integer", "deep", "deeper than the stack"],
)
def test_json_past_a_limit_is_rejected(template, value, message):
    Path("data.json").write_text(template.format(f'{{"text": "a", "other": {value}}}'))
    with pytest.raises(TinyGPTError, match=message):
        read_contents("data.json")
    with pytest.raises(TinyGPTError, match=message):
        read_contents([{"prompt": "a", "answer": "b", "tools": value}])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([{"title": "A title", "sections": [{"body": PASSAGE}]}], {"column": "sections.body"}),
        ([{"question": "Who?", "passage": PASSAGE, "answer": "Sara"}], {"prompt_column": "question"}),
        ([{"prompt": "a", "answer": "b"}, {"prompt": PASSAGE, "answer": ""}], {"answer_column": "answer"}),
        ({"authors": [{"name": "A name"}], "chapters": [PASSAGE, PASSAGE]}, {"column": "chapters"}),
    ],
)
def test_mostly_unused_text_is_rejected_unless_columns_are_named(data, options):
    with pytest.raises(TinyGPTError, match="of the text in data.json.*--column"):
        read_contents(write_json(data))
    assert len(read_contents("data.json", **options)) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Short.", "url": "https://example.org/" + "a" * 500, "embedding": [0.5] * 500},
        {"instruction": "Why?", "input": "Facts.", "output": "So.", "text": f"{PASSAGE} Why? Facts. So."},
        {"prompt": "Why?", "chosen": "So.", "rejected": PASSAGE},
    ],
)
def test_metadata_copies_and_rejected_answers_are_not_unused_text(row):
    assert len(read_contents([row])) == 1


def test_aligned_files_pair_line_n_with_line_n():
    Path("a.en").write_bytes("\ufeffone\r\n\r\nthree\u2028more\r\nfour".encode())
    Path("a.de").write_text("eins\n\ndrei\nvier\n")
    expected = [["one", "eins"], ["three\u2028more", "drei"], ["four", "vier"]]
    assert read_contents("a.en", answer_file="a.de") == read_contents("a.*", answer_file=Path("a.de")) == expected
    corpus = Corpus("a.en", ReadOptions(answer_file="a.de"))
    assert [example.expected["content"] for example in read_examples(corpus)] == ["eins", "drei", "vier"]
    assert corpus.stats.document_count == 3

    Path("a.de").write_text("eins\nzwei\n")
    with pytest.raises(TinyGPTError, match="a.en has 4 lines and --answer-file a.de has 2"):
        _ = Corpus("a.en", ReadOptions(answer_file="a.de")).stats
    for data, answer_file, message in [
        ("a.en", "missing", "not a file"),
        ("a.de", "a.de", "exactly one other"),
        (write_json([]), "a.de", "data.json is not one"),
    ]:
        with pytest.raises(TinyGPTError, match=message):
            read_contents(data, answer_file=answer_file)
    for option in ({"documents": "line"}, {"column": "text"}):
        with pytest.raises(TinyGPTError, match="does not apply"):
            check_read_options(options := ReadOptions(answer_file="a.de", **option), Corpus("a.en", options))


def test_validation_data_has_its_own_answer_file():
    for name, word in {"train.en": "a", "train.de": "b", "val.en": "c", "val.de": "d"}.items():
        Path(name).write_text("".join(f"{word}{index}\n" for index in range(8)))
    splits = Splits("train.en", TrainOptions(answer_file="train.de", val="val.en", val_answer_file="val.de"))
    assert [row.text for row in splits.validation_corpus.read_documents()] == [
        f"c{index}\nd{index}" for index in range(8)
    ]


@pytest.mark.parametrize("target", ["answer", "label", "target", "solution"])
@pytest.mark.parametrize("command", ["eval", "generate"])
def test_an_output_file_is_read_back_with_the_true_target(task_run, command, target):
    pairs = [["please open the a", "yes"], ["please shut the b", "no"]]
    data = [{"text": prompt, target: answer} for prompt, answer in pairs]
    for output_file in ("first.jsonl", "second.jsonl"):
        if command == "eval":
            tinygpt.eval(task_run, data, out=output_file)
        else:
            tinygpt.generate(task_run, prompts=data, out=output_file, max_new_tokens=2)
        assert read_contents(output_file) == read_contents(output_file, prompt_column="text") == pairs
        data = output_file


def test_an_edited_last_answer_with_no_newline_is_kept(task_run):
    Path("a.en").write_text("one\ntwo\n")
    Path("a.de").write_text("eins\nzwei\n")
    options = {"prompts": "a.en", "answer_file": Path("a.de"), "out": "out.jsonl", "max_new_tokens": 2}
    tinygpt.generate(task_run, **options)
    second_line = Path("out.jsonl").read_text().splitlines()[1]
    Path("out.jsonl").write_text(edited_line := '{"prompt": "one", "expected": "eins", "answer": "edited"}')
    tinygpt.generate(task_run, **options)
    assert Path("out.jsonl").read_text().splitlines() == [edited_line, second_line]


def test_a_generated_answer_is_a_target_only_if_it_is_named():
    rows = [{"prompt": "a", "answer": "b"}, {"prompt": "c", "answer": ""}]
    Path("out.jsonl").write_bytes(b"".join(encode_answer_line(row, answer="generated") for row in rows))
    assert read_contents("out.jsonl") == [["a", "b"]]
    assert read_contents("out.jsonl", answer_column="answer") == [["a", "generated"], ["c", "generated"]]

    write_json_lines([{"prompt": "a", "answer": "generated"}], "unlabeled.jsonl")
    write_json({}, ".unlabeled.jsonl.settings")
    with pytest.raises(TinyGPTError, match="--answer-column answer"):
        read_contents("unlabeled.jsonl")


@pytest.mark.parametrize("target", ["answer", "label", "target", "پاسخ"])
def test_a_copied_output_file_is_recognized_without_its_settings_file(target):
    Path("copy.jsonl").write_bytes(encode_generated_line({"question": "a", target: "b"}, "generated"))
    assert read_contents("copy.jsonl") == [["a", "b"]]
    Path("unlabeled.jsonl").write_bytes(encode_generated_line({"question": "a"}, "generated"))
    with pytest.raises(TinyGPTError, match="is a model's output"):
        read_contents("unlabeled.jsonl")


@pytest.mark.parametrize(
    ("target", "answers"), [("target", "ccc"), ("target", "bbb"), ("label", "bbc"), ("label", "bcc")]
)
def test_two_possible_targets_are_rejected_unless_one_is_named(target, answers):
    rows = [{"question": "a", target: "b", "answer": answer} for answer in answers]
    with pytest.raises(TinyGPTError, match=f"--answer-column {target} or --answer-column answer"):
        read_contents(rows)
    assert read_contents(rows, answer_column=target) == [["a", "b"]] * 3
    assert read_contents(rows, answer_column="answer") == [["a", answer] for answer in answers]


@pytest.mark.parametrize(("labels", "error_count"), [((0, 1), 1), ((0, 1), 10), ((False, True), 0), ((False, True), 1)])
def test_a_label_that_may_be_the_class_is_rejected(labels, error_count):
    rows = [{"text": f"row {index}", "target": "np"[index % 2], "label": labels[index % 2]} for index in range(400)]
    for row in rows[:error_count]:
        row["label"] = labels[not row["label"]]
    with pytest.raises(TinyGPTError, match="--answer-column target.*kto_tag"):
        read_contents(rows)
    assert len(read_contents(rows, answer_column="target")) == 400


def test_feedback_on_repeated_answers_skips_the_negative_examples():
    rows = [{"prompt": f"row {index}", "completion": "np"[index % 2], "label": index % 2 == 1} for index in range(40)]
    assert len(read_contents(rows)) == 20
    rows = [{"prompt": f"row {index}", "response": "np"[index % 2], "label": int(index < 30)} for index in range(40)]
    assert len(read_contents(rows)) == 30


@pytest.mark.parametrize(("reasoning_count", "is_reported"), [(0, False), (1, True), (40, False)])
def test_rows_that_prevent_the_task_recipe_are_reported(reasoning_count, is_reported, capsys):
    rows = [{"prompt": f"row {index}", "answer": "a"} for index in range(40)]
    for row in rows[:reasoning_count]:
        row["reasoning"] = "obvious"
    Splits(rows, TrainOptions())
    assert ("not as a task, since 1 of its 40 rows have reasoning" in capsys.readouterr().err) == is_reported


@pytest.mark.parametrize(("blank_count", "is_task"), [(1, True), (5, True), (60, False)])
def test_a_few_blank_prompts_keep_the_task_recipe(blank_count, is_task):
    rows = [{"prompt": f"row {index}", "answer": "a"} for index in range(40)]
    stats = Corpus(rows + [{"prompt": " ", "answer": "b"}] * blank_count, ReadOptions()).stats
    assert (stats.is_task, stats.document_count) == (is_task, 40 + blank_count)
