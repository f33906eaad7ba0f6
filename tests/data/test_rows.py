"""Conversion of table rows to documents: column conventions, warnings, and each table format."""

import csv
import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import (
    FUNCTION_CALL,
    TOOL_CALL,
    TOOL_DEFINITION,
    build_assistant_message,
    build_user_message,
    write_file,
)
from datasets import Audio, ClassLabel, Dataset, Features, Value
from hypothesis import given
from hypothesis import strategies as st

from tinygpt import TinyGPTError
from tinygpt.data.corpus import open_file
from tinygpt.data.readers.table_formats.in_memory import read_in_memory_rows
from tinygpt.data.readers.tables import Table
from tinygpt.data.records.rows import read_table_documents
from tinygpt.data.warnings import DataWarning, WarningKind, WarningLog
from tinygpt.options import ReadOptions

CELLS = ["007", "NA", 'she said "no, thanks"', "two\nlines", "می\u200cخواهم", "2020-01-02"]


def build_sharegpt_turns(*turns):
    return [{"from": role, "value": value} for role, value in zip(turns[::2], turns[1::2], strict=True)]


def read_table(data, **options):
    """Return the documents and the warnings of a file, or of in-memory rows."""
    warnings = WarningLog()
    options = ReadOptions(**options)
    if isinstance(data, str):
        table = open_file(Path(data), options)
    else:
        table = Table("data", lambda _: read_in_memory_rows(data), options)
    return list(read_table_documents(table, warnings)), warnings


def read_contents(data, **options):
    """Return the text of each plain document, and the list of message contents of each conversation."""
    documents, _ = read_table(data, **options)
    return [
        [turn["content"] for turn in document.messages] if document.messages else document.text
        for document in documents
    ]


QUESTION = build_user_message("Why?")
ANSWER = build_assistant_message("So.")
BAD_ANSWER = build_assistant_message("No.")
SYSTEM = {"role": "system", "content": "Be brief."}
# Each entry has the normalized messages, followed by rows that must produce them.
ROW_CONVENTIONS = [
    (
        [QUESTION, ANSWER],
        {"messages": [QUESTION, ANSWER]},
        {"Messages": json.dumps([QUESTION, ANSWER]), "id": 7},
        {"conversation": [QUESTION, ANSWER]},
        {"conversations": build_sharegpt_turns("human", "Why?", "gpt", "So."), "tools": "[]", "system": ""},
        {"prompt": "Why?", "completion": "So."},
        {"prompt": [QUESTION], "completion": [ANSWER], "label": True},
        {"Question": " Why? ", "Answer": "So."},
        {"input": "Why?", "output": "So."},
        {"instruction": "", "input": "Why?", "output": "So.", "response": None, "kto_tag": "true", "history": []},
        {"text": "Why?", "label": "So."},
        {"text": "Why?", "label": 0, "label_text": "So."},
        {"tweet": "Why?", "label": "So."},
        {"source": "Why?", "target": "So."},
        {"پرسش": "Why?", "پاسخ": "So."},
        {"messages": [QUESTION], "answer": "So."},
        {
            "messages": [
                build_user_message([{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]),
                ANSWER | {"weight": 1},
            ]
        },
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [BAD_ANSWER]},
        {
            "prompt": "Why?",
            "chosen": [QUESTION, ANSWER],
            "rejected": [QUESTION, BAD_ANSWER],
            "messages": [QUESTION, ANSWER],
        },
        {"prompt": "Why?", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, BAD_ANSWER]},
        {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, BAD_ANSWER]},
        {"chosen": "Why? So.", "rejected": "Why? Since."},
        {
            "conversations": build_sharegpt_turns("human", "Why?"),
            "chosen": build_sharegpt_turns("gpt", "So.")[0],
            "rejected": BAD_ANSWER,
        },
        {"instruction": "Why?", "chosen_response": "So.", "rejected_response": "No."},
        {"input": {"messages": [QUESTION]}, "preferred_output": [ANSWER], "non_preferred_output": [BAD_ANSWER]},
    ),
    (
        [build_user_message("Why?\n\nFacts."), ANSWER],
        {"instruction": "Why?", "context": "Facts.", "response": "So."},
        {"instruction": "Why?", "input": "Facts.", "output": "So."},
    ),
    (
        [SYSTEM, build_user_message("Hi"), build_assistant_message("Yes?"), QUESTION, ANSWER],
        {"instruction": "Why?", "output": "So.", "history": [["Hi", "Yes?"]], "system": "Be brief."},
        {"messages": [SYSTEM | {"role": "developer"}, QUESTION, ANSWER], "history": '[["Hi", "Yes?"]]'},
        {
            "messages": [build_user_message("Hi"), build_assistant_message("Yes?"), QUESTION, ANSWER],
            "system": "Be brief.",
        },
    ),
    (
        [QUESTION, BAD_ANSWER | {"weight": 0}, QUESTION, ANSWER],
        {"messages": [QUESTION, BAD_ANSWER | {"weight": 0.0}, QUESTION, ANSWER, QUESTION, BAD_ANSWER | {"weight": 0}]},
        {"messages": [QUESTION | {"train": False}, BAD_ANSWER | {"train": False}, QUESTION, ANSWER | {"train": True}]},
        {"messages": [QUESTION, BAD_ANSWER | {"training": False}, QUESTION, ANSWER]},
        {
            "messages": [
                QUESTION,
                BAD_ANSWER | {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
                QUESTION,
                ANSWER,
            ]
        },
        {
            "messages": [
                QUESTION,
                build_assistant_message([{"type": "text", "text": "No.", "train": False}]),
                QUESTION,
                ANSWER,
            ]
        },
    ),
    (
        [QUESTION, ANSWER | {"reasoning_content": "Hm."}],
        {"messages": [QUESTION, ANSWER | {"reasoning_content": "Hm."}]},
        {"messages": [QUESTION, ANSWER | {"thinking": "Hm."}]},
        {
            "messages": [
                QUESTION,
                build_assistant_message([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]),
            ]
        },
        {"question": "Why?", "reasoning": "Hm.", "answer": "So."},
    ),
    (
        [QUESTION, build_assistant_message("0")],
        {"messages": [QUESTION, build_assistant_message(0)]},
        {"text": "Why?", "label": 0},
        {"input": "Why?", "output": 0},
    ),
    ([QUESTION, build_assistant_message('{"n": "جو"}')], {"prompt": "Why?", "completion": {"n": "جو"}}),
    ([QUESTION, build_assistant_message('[{"type": "city"}]')], {"prompt": "Why?", "completion": [{"type": "city"}]}),
]


@pytest.mark.parametrize(
    ("expected_messages", "row"),
    [(expected_messages, row) for expected_messages, *rows in ROW_CONVENTIONS for row in rows],
)
def test_every_convention_produces_the_normalized_messages(expected_messages, row):
    [document], _ = read_table(write_file("a.jsonl", json.dumps(row)))
    assert json.dumps(document.messages) == json.dumps(expected_messages)  # the corpus digest depends on key order


def test_each_row_of_a_file_has_its_own_keys():
    rows = [{"instruction": "a", "response": "b"}] * 200 + [
        {"instruction": "c", "output": "d"},
        {"messages": [QUESTION, ANSWER]},
    ]
    assert (
        read_contents(rows)[-3:] == read_contents(pd.DataFrame(rows))[-3:] == [["a", "b"], ["c", "d"], ["Why?", "So."]]
    )


def test_every_format_of_tools_and_tool_calls_is_normalized():
    serialized_call = FUNCTION_CALL | {"arguments": json.dumps(FUNCTION_CALL["arguments"])}
    result = {"role": "tool", "content": "7"}
    turns = build_sharegpt_turns(
        "human", "Why?", "function_call", json.dumps(FUNCTION_CALL), "observation", "7", "gpt", "So."
    )
    rows = [
        {
            "messages": [
                QUESTION,
                build_assistant_message(None, tool_calls=[TOOL_CALL | {"function": serialized_call}]),
                result,
                ANSWER,
            ],
            "tools": [TOOL_DEFINITION],
        },
        {
            "messages": [
                QUESTION,
                build_assistant_message(None, function_call=serialized_call),
                result | {"role": "function"},
                ANSWER,
            ]
        }
        | {"functions": [TOOL_DEFINITION["function"]]},
        {"conversations": turns, "tools": json.dumps([TOOL_DEFINITION["function"]])},
    ]
    documents, warnings = read_table(rows)
    expected = ([QUESTION, build_assistant_message("", tool_calls=[TOOL_CALL]), result, ANSWER], [TOOL_DEFINITION])
    assert [(document.messages, document.tools) for document in documents] == [expected] * 3 and not warnings.counts


@pytest.mark.parametrize("feedback", [False, 0, "False", "0"])
def test_negative_examples_are_skipped_and_counted(feedback):
    rows = [
        {"messages": [QUESTION, BAD_ANSWER], "label": feedback},
        {"messages": [QUESTION, BAD_ANSWER, QUESTION], "label": feedback},
    ]
    documents, warnings = read_table([*rows, {"messages": [QUESTION, ANSWER], "label": True}])
    assert [document.messages for document in documents] == [[QUESTION, ANSWER]]
    assert warnings.counts == {DataWarning(WarningKind.NEGATIVE_EXAMPLE, detail="label"): 2}
    assert read_contents([{"prompt": "a", "completion": "b", "kto_tag": feedback}]) == []


def test_a_label_is_not_mistaken_for_an_answer_or_for_feedback():
    _, warnings = read_table([{"prompt": "a", "completion": "", "label": True}])
    assert warnings.get_count(WarningKind.ROW_WITHOUT_ANSWER) == 1
    documents, warnings = read_table([{"question": "a", "answer": "b", "label": topic} for topic in (0, 1, 2)])
    assert len(documents) == 3 and warnings.counts == {DataWarning(WarningKind.UNUSED_COLUMN, "label"): 3}
    assert read_contents([{"text": "a", "label": False}], column="text") == ["a"]


KEYS = ["system", "input", "context", "output", "answer", "text", "label", "kto_tag", "reasoning", "chosen", "topic"]


@given(
    st.lists(st.sampled_from(KEYS), unique=True),
    st.sampled_from([{"prompt": "a"}, {"messages": [SYSTEM, QUESTION, ANSWER]}]),
)
def test_every_cell_is_used_or_reported(keys, base_row):
    row = base_row | {key: f"<{key}>" for key in ("completion", *keys)}
    [document], warnings = read_table([row])
    for key in row.keys() - base_row.keys():
        assert (f"<{key}>" in document.text) != any(warning.name == key for warning in warnings.counts)


def test_unused_message_content_is_reported():
    image_message = build_user_message(
        [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Why?"}]
    )
    [document], warnings = read_table(
        [{"messages": [image_message | {"name": "Sara"}, ANSWER | {"weight": 0.5}, QUESTION]}]
    )
    assert document.messages == [QUESTION, ANSWER]
    assert warnings.counts.keys() == {
        DataWarning(WarningKind.NON_TEXT_PART_TYPE, "image_url"),
        DataWarning(WarningKind.UNUSED_MESSAGE_KEY, "name", "user"),
        DataWarning(WarningKind.NON_BINARY_WEIGHT),
        DataWarning(WarningKind.TRAILING_TURN),
    }


def test_the_number_of_warnings_is_bounded():
    _, warnings = read_table([{"text": "a", f"key{number}": 1} for number in range(1000)])
    assert len(warnings.counts) < 40 and warnings.counts.total() == 1000


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "row 2.*'narrator'"),
        ({"messages": [QUESTION, build_assistant_message("", tool_calls=["find"])]}, "row 2: a tool call"),
        ({"messages": [QUESTION, ANSWER], "tools": "find it"}, "row 2: tools must be valid JSON"),
        ({"messages": [QUESTION, ANSWER], "history": ["a"]}, "row 2: a conversation must"),
        ({"promt": "a", "completion": "b"}, "row 2.*keys are: promt, completion"),
    ],
)
def test_an_invalid_row_is_rejected_with_its_number(row, message):
    with pytest.raises(TinyGPTError, match=message):
        read_table([{"messages": [QUESTION, ANSWER]}, row])


def test_ambiguous_columns_raise_an_error_that_lists_the_options():
    rows = [{"title": "t", "poem": "p", "year": 1}]
    with pytest.raises(TinyGPTError, match="--column: title, poem.*--prompt-column and --answer-column"):
        read_table(rows)
    assert read_contents(rows, column="poem") == ["p"]
    assert read_contents(rows, prompt_column="Title", answer_column="poem") == [["t", "p"]]
    assert read_contents([{"id": 1, "en": "a", "fa": "b"}], answer_column="en") == [["b", "a"]]
    with pytest.raises(TinyGPTError, match="no column 'verse'"):
        read_table(rows, prompt_column="verse")


@pytest.mark.parametrize("pairs", [[["Hi, you, there", "سلام"], ["b", "c"]], [["good", "1"], ["bad", "0"]]])
def test_a_table_with_no_header_keeps_its_first_row(pairs):
    name = write_file("a.tsv", "".join("\t".join(pair) + "\n" for pair in pairs))
    with pytest.raises(TinyGPTError, match="--prompt-column 1 --answer-column 2"):
        read_table(name)
    assert read_contents(name, prompt_column="1", answer_column="2") == pairs


def test_a_list_of_strings_is_joined_with_newlines():
    rows = [{"title": "Rain", "verses": ["It falls,", "and stops."]}]
    assert read_contents(rows) == read_contents(rows, column="verses") == ["It falls,\nand stops."]


def test_every_table_format_preserves_cell_text():
    rows = [{"id": 1, "body": cell} for cell in CELLS]
    pq.write_table(pa.Table.from_pylist(rows), "a [1].parquet")
    write_file("a.jsonl", lines := "".join(json.dumps(row) + "\n" for row in rows))
    write_file("lines.json.gz", gzip.compress(lines.encode("utf-16")))
    write_file("a.json", json.dumps(rows, indent=1))
    write_file("wrapped.json", json.dumps({"data": rows}))
    write_file("strings.json", json.dumps(CELLS))
    for name, separator in (("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t")):
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=separator).writerows([("Text", "who"), *((cell, "me") for cell in CELLS)])
    for file in Path().iterdir():
        assert read_contents(file.name) == CELLS, file


def test_json_values_keep_their_source_representation():
    answers = ['"سلام\\nدنیا"', "42", "1.50", "true", '"2020-01-02"']
    name = write_file(
        "a.json", "[" + ",".join(f'{{"prompt": "a", "completion": {answer}}}' for answer in answers) + "]"
    )
    assert [answer for _, answer in read_contents(name)] == ["سلام\nدنیا", "42", "1.50", "true", "2020-01-02"]


def test_json_rows_may_differ_in_their_other_keys_but_not_lack_the_text():
    rows = '{"text": "2024-01-01", "id": null}\n' * 3 + '{"content": "b", "id": 1, "late": {"x": []}}\n'
    assert read_contents(write_file("a.jsonl", rows)) == ["2024-01-01"] * 3 + ["b"]
    cases = {'{"txt": "c"}': "row 5: it lacks the column 'text'", '{"text": "\\ud83d"}': "row 5", "{": "line 5"}
    for invalid_text, message in cases.items():
        with pytest.raises(TinyGPTError, match=message):
            read_table(write_file("a.jsonl", rows + invalid_text))


def test_a_repeated_column_is_renamed_and_reported():
    for name in (write_file("a.csv", "text,text\na,b\n"), write_file("a.json", '[{"text": "a", "text": "b"}]')):
        assert read_contents(name) == ["a"]
        assert read_table(name)[1].format_messages() == [
            "1 rows have a column 'text (2)', which is not used (--answer-column makes it the answer)"
        ]


@given(
    st.lists(st.tuples(*[st.text('ab ,;"\n', min_size=1).map("x{}x".format)] * 2), min_size=1), st.sampled_from(",;\t")
)
def test_csv_writer_output_round_trips(task_file, separator):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("input", "output"), *task_file])
    assert read_contents("a.csv") == list(map(list, task_file))


def test_quotes_spaces_and_titles_in_tables():
    assert read_contents(write_file("a.tsv", 'id\tsaid\n1\t"Hi, he said\n2\tthird" x\n')) == [
        '"Hi, he said',
        'third" x',
    ]
    assert read_contents(write_file("a.csv", '\ufeffsep=;\r\nid;text\r\n1;"a; b"\r\n')) == ["a; b"]
    assert read_contents(write_file("a.csv", 'id, said\n1, "Hello, world"\n')) == ["Hello, world"]
    assert read_contents(write_file("a.csv", "My quiz\n\nquestion;answer\na;b\n;\nquestion;answer\nc;d;\n")) == [
        ["a", "b"],
        ["c", "d"],
    ]
    for invalid_text, message in (
        ('1,"Hi he said\n2,third" x\n', "line 3: a quote"),
        ("1,Hi, you\n", "row 1, has 3 cells"),
    ):
        with pytest.raises(TinyGPTError, match=message):
            read_table(write_file("b.csv", "id,text\n" + invalid_text))


def test_balanced_literal_quotes_do_not_merge_rows():
    documents, warnings = read_table(write_file("a.tsv", 'id\ttext\n1\t"one\n2\ttwo\n3\tthree"\n'))
    assert [document.text for document in documents] == ['"one', "two", 'three"']
    assert warnings.get_count(WarningKind.LITERAL_QUOTES) == 1


def test_an_audio_column_is_reported_and_not_decoded():
    schema = Features({"text": Value("string"), "sound": Audio()}).arrow_schema
    pq.write_table(pa.table({"text": ["a"], "sound": [{"bytes": b"x", "path": None}]}, schema), "a.parquet")
    assert read_contents("a.parquet") == ["a"]
    assert [warning.name for warning in read_table("a.parquet")[1].counts] == ["sound"]


def test_class_labels_are_read_as_names():
    features = Features({"text": Value("string"), "label": ClassLabel(names=["sad", "glad"])})
    data = Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    data.to_parquet("a.parquet")
    assert read_contents(data.with_format("numpy")) == read_contents("a.parquet") == [["a", "glad"], ["b", "sad"]]


def test_arrow_adds_no_arguments_to_a_call():
    calls = [{"type": "function", "function": {"name": "find", "arguments": {key: 1}}} for key in "ab"]
    rows = [{"messages": [QUESTION, build_assistant_message("", tool_calls=[call])]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert [document.messages for document in read_table("a.parquet")[0]] == [row["messages"] for row in rows]


def test_data_frame_missing_values_and_arrays_are_converted():
    frame = pd.DataFrame({"question": ["a", "b", "c"], "answer": [3, np.nan, 0]})
    assert read_contents(frame) == read_contents(frame.set_index("question")) == [["a", "3"], ["c", "0"]]
    assert read_contents(pd.DataFrame({"messages": [np.array([QUESTION, ANSWER])], "label": [np.True_]})) == [
        ["Why?", "So."]
    ]
    with pytest.raises(TinyGPTError, match="keys train, test"):
        read_table({"train": frame, "test": frame})


def write_workbook(**sheets):
    """Write a minimal .xlsx file. A cell is a string, or a (type, value) pair."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return '<c t="{}"><v>{}</v></c>'.format(*value)

    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationship Id="{}" Type="' + namespace + '/{}" Target="{}"/>'
    with zipfile.ZipFile("a.xlsx", "w") as file:
        sheet_elements = links = ""
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            file.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")
            sheet_elements += f'<sheet name="{name}" r:id="{name}" state="{"hidden" if name == "old" else "visible"}"/>'
            links += link.format(name, "worksheet", f"worksheets/{name}.xml")
        file.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{namespace}"><sheets>{sheet_elements}</sheets></workbook>'
        )
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = link.format("book", "officeDocument", "xl/workbook.xml")
        file.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
    return "a.xlsx"


def test_a_workbook_is_read_as_displayed_and_skipped_sheets_are_reported():
    pytest.importorskip("python_calamine")
    header, values = ["question", "answer"], [("n", "3.0"), ("n", 1e-5 + 2e-5), ("d", "2020-01-02T00:00:00"), ("b", 1)]
    name = write_workbook(
        about=[["Made by us"]],
        first=[["A quiz"], header, *(["a", value] for value in values), ["a", ("e", "#N/A")]],
        second=[header[::-1], ["007", "b"]],
        old=[header, ["c", "d"]],
    )
    assert read_contents(name) == [["a", "3"], ["a", "0.00003"], ["a", "2020-01-02"], ["a", "TRUE"], ["b", "007"]]
    assert read_table(name)[1].counts.keys() >= {
        DataWarning(WarningKind.MISMATCHED_SHEET, "about"),
        DataWarning(WarningKind.HIDDEN_SHEET, "old"),
        DataWarning(WarningKind.ERROR_CELL),
    }
    with pytest.raises(TinyGPTError, match="b.xlsx as a workbook"):
        read_table(write_file("b.xlsx", "question,answer\n"))
