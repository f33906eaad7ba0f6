"""Document formats, and files that are unreadable or corrupt."""

import gzip
import html
import json
import re
from pathlib import Path

import pytest
from data_support import write_file
from reader_support import (
    build_docx,
    build_epub,
    build_pdf,
    build_rtf,
    build_word_run,
    build_zip,
    get_read_error,
    read_texts,
)

from tinygpt.data.readers import documents
from tinygpt.data.warnings import WarningLog

PARAGRAPHS = ["Tom & Ann said: <yes> {twice} \\o/ 😀", "می\u200cخواهم ۱۴۰۲ کتاب بخوانم.", "The end."]
PLAIN_TEXT = "\n\n".join(PARAGRAPHS) + "\n"


def test_the_same_paragraphs_give_the_same_text_in_every_format():
    times = "00:00:0{0}{1}000 --> 00:00:0{0}{1}900".format
    escaped = list(map(html.escape, PARAGRAPHS))
    for name, data in {
        "a.docx": build_docx("".join(f"<w:p>{build_word_run(text)}</w:p><w:p/>" for text in PARAGRAPHS)),
        "a.html": "".join(f"<p>\n  {text}\n" for text in escaped),
        "b.html": "".join(f"<div>{text}</div>" for text in escaped).encode("utf-16"),
        "a.HTM.gz": gzip.compress("<br><br>".join(escaped).encode()),
        "a.epub": build_epub(PARAGRAPHS),
        "a.rtf": build_rtf(PARAGRAPHS),
        "a.srt": "".join(
            f"{index + 1}\n{times(index, ',')}\n<i>{text}</i>\n\n" for index, text in enumerate(PARAGRAPHS)
        ),
    }.items():
        expected = PLAIN_TEXT.replace("<yes> {twice}", " ") if name == "a.srt" else PLAIN_TEXT  # markup, in subtitles
        assert read_texts(write_file(name, data)) == [expected], name
        assert read_texts(name, documents="paragraph") == expected.strip().split("\n\n")


def test_a_notebook_yields_its_cell_sources():
    cells = [
        {"cell_type": "markdown", "source": ["# سلام\n", "![plot](data:image/png;base64,AAAA+/==)"]},
        {"cell_type": "code", "source": "if x:\n    y()\n", "outputs": [{"data": {"image/png": "AAAA"}}]},
        {"cell_type": "code", "source": [], "outputs": []},
    ]
    warnings = WarningLog()
    name = write_file("a.ipynb", json.dumps({"cells": cells}))
    assert read_texts(name, warnings=warnings) == ["# سلام\n![plot]()\n\nif x:\n    y()\n"]
    assert warnings.format_messages() == ["2 notebook outputs and embedded images skipped: a.ipynb"]
    assert "not a notebook" in get_read_error(write_file("a.ipynb", "[]"))


def test_html_yields_only_visible_text():
    page = """<title>Tab</title><style>p {}</style><h1>A <b>bold</b>er&nbsp;title</h1><script>let x</script><!-- no -->
        <p hidden>no<p style="DISPLAY: none">no<p>one <br> two <a href="x">link</a> <i>end</i><ul><li>a<li>b</ul>
        <table><tr><th><p>k</p><td> v <tr><td>1<td>2</table><pre>if x:\n    y</pre>"""
    expected = "A bolder\xa0title\n\none\ntwo link end\n\na\n\nb\n\nk\tv\n\n1\t2\n\nif x:\n    y\n"
    assert read_texts(write_file("a.html", page)) == [expected]
    assert read_texts(write_file("a.html", "<span>" * 3000 + "deep")) == ["deep\n"]


def test_html_is_decoded_with_its_declared_charset():
    page = '<meta http-equiv="Content-Type" content="text/html; charset=windows-1256"><p>سلام'
    assert read_texts(write_file("a.html", page.encode("cp1256")), encoding="cp1252") == ["سلام\n"]
    assert read_texts(write_file("a.html", "<p>سلام</p>".encode("cp1256")), encoding="cp1256") == ["سلام\n"]
    assert "is UTF-8, but declares the charset" in get_read_error(write_file("a.html", page))
    assert "declares the charset utf-8" in get_read_error(write_file("a.html", b"<meta charset=utf-8>caf\xe9 au lait"))


def test_word_yields_tables_and_footnotes_but_no_deleted_text():
    changes = f"<w:del><w:r><w:delText>Old</w:delText></w:r></w:del><w:ins>{build_word_run('New')}</w:ins>"
    cells = "".join(f"<w:tc><w:p>{build_word_run(text)}</w:p></w:tc>" for text in "ab")
    body = f'<w:p>{changes}<w:r><w:footnoteReference w:id="2"/></w:r></w:p><w:tbl><w:tr>{cells}</w:tr></w:tbl>'
    footnote = f'<w:footnote w:id="2"><w:p>{build_word_run("Below.")}</w:p></w:footnote>'
    assert read_texts(write_file("a.docx", build_docx(body, footnote))) == ["New[1]\n\na\tb\n\nBelow.\n"]


def test_rtf_uses_its_code_page_and_omits_urls_and_deleted_text():
    link = r'{\field{\*\fldinst{HYPERLINK "page.html"}}{\fldrslt{\ul here}}}'
    source = rf"{{\rtf1\ansi\ansicpg1256 \'d3\'e1ام {{\b\deleted old }}{link}\line C:\\par\par end}}"
    assert read_texts(write_file("a.rtf", source.encode("cp1256"))) == ["سلام here\nC:\\par\n\nend\n"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\n{\\an8}A & B\nsaid\n\n2\n00:00:03,000 --> 00:00:04,000\n1984\n"),
        (
            "a.vtt",
            "WEBVTT\n\nfirst\n00:01.000 --> 00:02.000 align:start\n<v Ann>A &amp; <00:00:01.500><c>B</c>\nsaid\n\n"
            "NOTE not shown\n\nsecond\n00:03.000 --> 00:04.000\n1984\n",
        ),
        (
            "a.ass",
            "[Events]\nDialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\i1}A & B\\Nsaid\n"
            "Comment: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,no\n"
            "Dialogue: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,1984\n",
        ),
    ],
)
def test_subtitles_yield_only_the_cue_text(name, source):
    assert read_texts(write_file(name, source)) == ["A & B\nsaid\n\n1984\n"]


ENCRYPTION_TRAILER = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"
DRM_MEMBERS = {"META-INF/encryption.xml": '<encryption><CipherReference URI="text/ch%201.xhtml"/></encryption>'}


@pytest.mark.parametrize(
    ("suffix", "data", "cause"),
    [
        ("pdf", build_pdf([], []), "a scan"),
        ("pdf", build_pdf(*[[(400, 780, "Scanned with a phone")]] * 3), "a scan"),
        ("pdf", build_pdf([(50, 50, "secret")], trailer=ENCRYPTION_TRAILER), "password"),
        ("docx", b"\xd0\xcf\x11\xe0", "password"),
        ("doc", b"\xd0\xcf\x11\xe0", "old format"),
        ("epub", build_epub(["a"], **DRM_MEMBERS), "DRM"),
        ("zip", build_zip({"a.png": b"\0"}), "no text"),
    ],
    ids=lambda value: value if len(value) < 12 and isinstance(value, str) else "",
)
def test_an_unreadable_file_is_an_error_if_named_and_a_warning_in_a_directory(suffix, data, cause):
    names = [write_file(f"data/{index}.{suffix}", data) for index in range(5)]
    warnings = WarningLog()
    assert cause in get_read_error(names[0]) and str(Path(names[0])) in get_read_error(names[0])
    assert read_texts("data", write_file("a.txt", "text"), warnings=warnings) == ["text"]
    [message] = warnings.format_messages()
    assert message.startswith("5 files skipped") and cause in message
    assert message.endswith(f": 0.{suffix}, 1.{suffix}, 2.{suffix}, ...")


def test_empty_pages_are_also_reported_on_a_cache_hit(monkeypatch):
    name = write_file("a.pdf", build_pdf([], [(50, 50, "One page.")], []))
    for _ in range(2):
        assert read_texts(name, warnings=(warnings := WarningLog())) == ["One page.\n"]
        assert warnings.format_messages() == ["2 PDF pages skipped (scanned or blank, with no text): a.pdf"]
        monkeypatch.setattr("playa.Document", None)  # the second read must not parse the PDF


@pytest.mark.parametrize("suffix", ["pdf", "docx", "epub", "rtf", "srt", "vtt", "zip", "tar", "tar.gz", "txt.zst"])
def test_a_corrupt_file_is_named_in_the_error(suffix):
    message = get_read_error(write_file(f"bad.{suffix}", "not what its name says"))
    assert f"bad.{suffix}" in message and "--encoding" not in message


def test_a_missing_library_is_an_error_even_in_a_directory(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    write_file("data/a.html", "<p>never read before")
    assert re.search(r"a\.html.*pip install.*documents", get_read_error("data"))


def test_a_document_has_a_limit_on_its_decompressed_size(monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 10_000)
    assert "limit" in get_read_error(write_file("a.epub", build_epub(["a" * 20_000])))
    assert "limit" in get_read_error(write_file("a.html.gz", gzip.compress(b"a" * 20_000)))
