"""Typed warnings, and the table of file formats."""

import json
from pathlib import Path

import pytest
from data_support import write_file
from hypothesis import given
from hypothesis import strategies as st
from reader_support import build_zip, read_texts
from support import ROOT

from tinygpt.data.corpus import Corpus
from tinygpt.data.readers.documents import DocumentFormat
from tinygpt.data.readers.formats import FILE_FORMATS, FORMATS_BY_SUFFIX, TableFormat
from tinygpt.data.warnings import WarningKind, WarningLog
from tinygpt.options import ReadOptions


@given(st.lists(st.tuples(st.sampled_from(WarningKind), st.integers(1, 5), st.none() | st.text(), st.text())))
def test_a_log_keeps_every_count_and_round_trips_through_json(entries):
    warnings = WarningLog()
    for kind, count, name, file_name in entries:
        warnings.add(kind, count, name=name, file_name=file_name)
    restored = WarningLog.from_json(json.loads(json.dumps(warnings.to_json())))
    assert restored == warnings
    assert restored.format_messages() == warnings.format_messages()
    assert restored.counts.total() == sum(count for _, count, _, _ in entries)


def test_names_from_the_data_are_not_interpreted():
    warnings = WarningLog()
    warnings.add(WarningKind.UNUSED_COLUMN, 1000, name="{detail}")
    for file_name in ("a, b, c.pdf", "d.pdf"):
        warnings.add(WarningKind.EMPTY_FILE, file_name=file_name)
    assert warnings.format_messages() == [
        "1,000 rows have a column '{detail}', which is not used",
        "2 files contain no text: a, b, c.pdf, d.pdf",
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [({"text": "a"}, False), ({"text": "a", "stars": 1}, True), ({"text": "a", "stars": 1, "year": 2}, True)],
)
def test_unused_columns_are_also_reported_on_a_cache_hit(capsys, row, expected):
    name = write_file("a.jsonl", json.dumps(row))
    for _ in range(2):
        assert Corpus(name, ReadOptions()).stats.has_unused_columns == expected
        assert ("a.jsonl: 1 rows have a column 'stars'" in capsys.readouterr().err) == expected


def test_one_table_entry_adds_a_format(monkeypatch):
    def read_word_rows(file, options, warnings):
        return ({"text": word} for word in file.read_text().split())

    def extract_reversed_text(document, warnings):
        return document.read_text()[::-1]

    monkeypatch.setitem(FORMATS_BY_SUFFIX, ".words", TableFormat(read_word_rows))
    monkeypatch.setitem(FORMATS_BY_SUFFIX, ".reversed", DocumentFormat("reversed text", extract_reversed_text))
    write_file("data/a.zip", build_zip({"a.words": "one two", "b.reversed": "eerht"}))
    assert read_texts("data") == ["one", "two", "three"]


def test_each_suffix_is_registered_once_and_documented():
    assert len(FORMATS_BY_SUFFIX) == sum(map(len, FILE_FORMATS))
    manual = Path(ROOT, "docs/formats.md").read_text("utf-8")
    assert [suffix for suffix in FORMATS_BY_SUFFIX if f"`{suffix}`" not in manual] == []
