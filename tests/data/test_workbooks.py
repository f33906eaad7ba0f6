"""Workbooks: displayed text, the selection of sheets, and memory use."""

import datetime
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pytest

from tinygpt import TinyGPTError
from tinygpt.data.readers.table_formats.excel import read_workbook_rows
from tinygpt.data.readers.table_formats.workbook import _parse_with_calamine
from tinygpt.data.splits import Splits
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.options import ReadOptions, TrainOptions

HEADER = ["prompt", "answer"]


def build_workbook(*sheet_names):
    """Each sheet has one row, whose answer is the sheet's name."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name in sheet_names:
        sheet = workbook.create_sheet(name)
        sheet.append(HEADER)
        sheet.append(["question", name])
    return workbook


def read_workbook(workbook, **options):
    workbook.save("a.xlsx")
    warnings = WarningLog()
    return list(read_workbook_rows(Path("a.xlsx"), ReadOptions(**options), warnings)), warnings


def test_cells_are_read_as_displayed_text():
    date = datetime.datetime(2023, 3, 15)
    cases = [
        (501, "00000", "00501"),
        (0.15, "0%", "15%"),
        (2.5, "0.00", "2.50"),
        (-1234.5, "#,##0.00;(#,##0.00)", "(1,234.50)"),
        (12000, '#,##0 "ریال"', "12,000 ریال"),
        (5, "[$-3000401]0", "5"),
        (123456789012345, "General", "123456789012345"),
        (1e-5 + 2e-5, "General", "0.00003"),
        (0, "General", "0"),
        (False, "0.00", "FALSE"),
        ("007", "0.00", "007"),
        ("a_x000D_\nb", "General", "a\r\nb"),
        ("#N/A", "General", ""),
        (date, "d mmm yyyy", "15 Mar 2023"),
        (date, "mm-dd-yy", "2023-03-15"),
        (date, "[$-160429]yyyy/mm/dd", "2023-03-15"),
        (datetime.time(10, 30), "h:mm", "10:30"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
    ]
    workbook = build_workbook("data")
    for row_number, (value, number_format, _) in enumerate(cases, start=2):
        workbook["data"].cell(row_number, 1, "question")
        workbook["data"].cell(row_number, 2, value).number_format = number_format
    rows, warnings = read_workbook(workbook)
    assert [row["answer"] for row in rows] == [expected for _, _, expected in cases]
    assert warnings.get_count(WarningKind.ERROR_CELL) == 1
    assert warnings.get_count(WarningKind.NON_GREGORIAN_DATE) == 1


@pytest.mark.parametrize(
    ("locale_code", "count"),
    [
        ("fa-IR,16", 1),
        ("fa-IR,316", 1),
        ("3160429", 1),
        ("60401", 1),
        ("409", 0),
        ("1010409", 0),
        ("en-US,1", 0),
        ("F800", 0),
    ],
)
def test_a_date_in_another_calendar_is_reported(locale_code, count):
    workbook = build_workbook("data")
    workbook["data"].cell(2, 2, datetime.date(2024, 3, 20)).number_format = f"[$-{locale_code}]yyyy/mm/dd;@"
    assert read_workbook(workbook)[1].get_count(WarningKind.NON_GREGORIAN_DATE) == count


def test_a_merged_cell_repeats_in_each_of_its_rows():
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for row in ([], ["A title"], HEADER, ["a", "x"], ["b"], [], ["c"], ["d"], ["e", "y"]):
        sheet.append([None, *row])
    sheet.merge_cells("B2:C2")
    sheet.merge_cells("C4:C7")
    expected = [["a", "x"], ["b", "x"], ["c", "x"], ["d", ""], ["e", "y"]]
    assert [list(row.values()) for row in read_workbook(workbook)[0]] == expected
    [calamine_sheet] = _parse_with_calamine(Path("a.xlsx").read_bytes())  # the parser of .xls
    assert list(calamine_sheet.iterate_lines())[2:] == expected


def test_a_workbook_is_rejected_if_most_rows_would_be_skipped():
    workbook = build_workbook("small")
    sheet = workbook.create_sheet("large")
    for row in [["one", "two"], *[["a", "b"]] * 5]:
        sheet.append(row)
    with pytest.raises(TinyGPTError, match="5 of the 6 rows.*--split to one of: 'small', 'large'"):
        read_workbook(workbook)
    rows, warnings = read_workbook(workbook, split="small")
    assert len(rows) == 1 and warnings.get_count(WarningKind.UNSELECTED_SHEET) == 5


@pytest.mark.parametrize(
    ("sheet_names", "split", "expected"),
    [
        (["train", "test"], "train", ["train"]),
        (["train", "test"], "test", ["test"]),
        (["Training set", "train_2", "TestData", "extra"], "train", ["Training set", "train_2"]),
        (["Training set", "TestData", "Valid"], "validation", ["Valid"]),
        (["آموزش", "آزمون"], "test", ["آزمون"]),
        (["traindata", "testdata"], "train", ["traindata"]),
        (["داده\u200cهای آموزشی", "داده\u200cهای آزمایشی"], "test", ["داده\u200cهای آزمایشی"]),
        (["آموزشي", "ارزیابی"], "train", ["آموزشي"]),
        (["data", "test"], "train", ["data"]),
        (["test"], "train", ["test"]),
        (["2023", "contest"], "train", ["2023", "contest"]),
        (["2023", "2024"], "2024", ["2024"]),
        (["test 1", "test 2"], "Test 2", ["test 2"]),
        (["Sheet1"], "test", ["Sheet1"]),
    ],
)
def test_split_selects_sheets_and_the_warnings_name_every_sheet(sheet_names, split, expected):
    rows, warnings = read_workbook(build_workbook(*sheet_names), split=split)
    assert [row["answer"] for row in rows] == expected
    if len(sheet_names) > 1:
        for name in sheet_names:
            [kind] = [warning.kind for warning in warnings.counts if warning.name == name]
            assert kind == (WarningKind.SELECTED_SHEET if name in expected else WarningKind.UNSELECTED_SHEET)


@pytest.mark.parametrize(
    ("sheet_names", "split"), [(["dev", "test"], "train"), (["train"], "test"), (["2023", "2024"], "2025")]
)
def test_a_missing_split_is_rejected_with_the_sheet_names(sheet_names, split):
    with pytest.raises(TinyGPTError, match=f"--split to one of: '{sheet_names[0]}'"):
        read_workbook(build_workbook(*sheet_names), split=split)


@pytest.mark.parametrize(
    "sheet_names", [["train", "test"], ["data", "test"], ["train", "validation"], ["dev", "test"], ["train", "extra"]]
)
def test_no_default_split_rejects_a_workbook_with_several_splits(sheet_names):
    with pytest.raises(TinyGPTError, match=f"--split to one of: '{sheet_names[0]}', '{sheet_names[1]}'"):
        read_workbook(build_workbook(*sheet_names), split=None)


@pytest.mark.parametrize("sheet_names", [["test"], ["train"], ["Sheet1"], ["2023", "2024"]])
def test_no_default_split_reads_a_workbook_with_one_split(sheet_names):
    workbook = build_workbook(*sheet_names)
    workbook.create_sheet("about").append(["Made by us"])
    rows, _ = read_workbook(workbook, split=None)
    assert [row["answer"] for row in rows] == sheet_names


def test_validation_never_defaults_to_the_training_sheet():
    build_workbook("train", "test").save("validation.xlsx")
    rows = [{"prompt": f"question {index}", "answer": str(index)} for index in range(20)]
    with pytest.raises(TinyGPTError, match="--val-split"):
        Splits(rows, TrainOptions(val="validation.xlsx"))
    [[row]] = Splits(rows, TrainOptions(val="validation.xlsx", val_split="test")).held_out.blocks
    assert row.messages[-1]["content"] == "test"


def test_a_hidden_sheet_is_not_a_split():
    workbook = build_workbook("data", "test")
    workbook["test"].sheet_state = "hidden"
    rows, warnings = read_workbook(workbook)
    assert len(rows) == 1 and warnings.format_messages() == ["1 rows skipped: the sheet 'test' is hidden"]
    workbook["data"].title = "train"
    with pytest.raises(TinyGPTError, match="one of: 'train'"):
        read_workbook(workbook, split="test")


@pytest.mark.parametrize(("stray_text", "column_count"), [(" ", 2), ("note", 3)])
def test_memory_is_proportional_to_the_non_empty_cells(stray_text, column_count):
    workbook = build_workbook("data")
    read_workbook(workbook)  # imports are not measured
    for index in range(300):
        workbook["data"].append([f"question {index}", "answer"])
    workbook["data"]["XFD2"] = stray_text
    tracemalloc.start()
    try:
        rows, _ = read_workbook(workbook)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows) == 301 and len(rows[0]) == column_count
    assert peak_bytes < 10**7  # a dense grid takes 40 MB in pointers alone


def test_an_empty_column_keeps_the_column_numbers():
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", None, "answer"])
    rows, _ = read_workbook(workbook, prompt_column="1", answer_column="3")
    assert rows == [{"1": "question", "2": "", "3": "answer"}]


def test_opendocument_numbers_are_reported_as_unformatted():
    cells = [
        '<table:table-cell office:value-type="string"><text:p>text</text:p></table:table-cell>',
        '<table:table-cell office:value-type="float" office:value="3"/>',
    ]
    rows = "".join(f"<table:table-row>{cell}</table:table-row>" for cell in cells)
    tables = f'<table:table table:name="data">{rows}</table:table><table:table table:name="empty"></table:table>'
    with zipfile.ZipFile("a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest></manifest:manifest>")
        archive.writestr("content.xml", f"<office:document-content>{tables}</office:document-content>")
    warnings = WarningLog()
    assert list(read_workbook_rows(Path("a.ods"), ReadOptions(), warnings)) == [{"text": "3"}]
    assert warnings.get_count(WarningKind.UNFORMATTED_NUMBER) == 1
