"""Plain text files, encodings, and the resolution of paths."""

import gzip
import json
import re
from compression import zstd
from pathlib import Path

import pytest
from data_support import write_file
from hypothesis import given
from hypothesis import strategies as st
from reader_support import (
    get_read_error,
    read_chunks,
    read_texts,
)
from support import PERSIAN_TEXT

from tinygpt import TinyGPTError
from tinygpt.data.readers import text as text_reader
from tinygpt.data.readers.dispatch import check_options_apply
from tinygpt.data.readers.sources import find_sources
from tinygpt.data.warnings import DataWarning, WarningKind, WarningLog
from tinygpt.options import ReadOptions

SEPARATOR = "<|endoftext|>"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(text_reader, "CHUNK_CHARACTERS", 64)
    monkeypatch.setattr(text_reader, "SPLIT_SEARCH_CHARACTERS", 16)


# Plain text


@given(
    st.lists(st.text("ab c", min_size=1, max_size=30).map(lambda text: f"x{text}x"), min_size=1),
    st.sampled_from(["line", "paragraph"]),
)
def test_documents_are_independent_of_chunk_boundaries(small_chunks, parts, kind):
    assert (
        read_texts(write_file("a.txt", ("\n" if kind == "line" else "\n\n").join(parts) + "\n"), documents=kind)
        == parts
    )


@given(st.data(), st.sampled_from([SEPARATOR, "* * *"]), st.sampled_from(["file", "line"]))
def test_separator_lines_are_found_across_chunk_boundaries(small_chunks, data, separator, kind):
    lines = st.sampled_from(["a b", "one two three four", f"x {separator}", f"{separator} x", separator * 2])
    stories = data.draw(st.lists(st.lists(lines, max_size=4).map("\n".join), min_size=2, max_size=12))
    line = data.draw(st.sampled_from(["\n{}\n", "\r\n{} \r\n", "\n\n{}\n\n"])).format(separator)
    expected = [part for story in stories for part in ([story] if kind == "file" else story.split("\n")) if part]
    assert read_texts(write_file("a.txt", line.join(stories)), separator=separator, documents=kind) == expected


@given(
    st.lists(st.sampled_from(["a", " ", "\n", "word ", f"{SEPARATOR}x", f"y{SEPARATOR}."]), min_size=30, max_size=200)
)
def test_chunk_boundaries_are_unchanged_without_a_separator_line(small_chunks, parts):
    name = write_file("a.txt", "a" + "".join(parts))
    assert [chunk.text for chunk in read_chunks(name)] == list(
        filter(None, text_reader.read_chunks(Path(name), "utf-8"))
    )


def test_the_separator_can_be_disabled_and_is_reported():
    text = f"a\n{SEPARATOR}\nb\n{SEPARATOR}"
    name = write_file("a.txt", text)
    warnings = WarningLog()
    assert read_texts(name, warnings=warnings) == ["a", "b"]
    assert warnings.counts == {DataWarning(WarningKind.SEPARATOR_LINE, detail=SEPARATOR): 2}
    assert read_texts(name, separator="none") == read_texts(name, separator="") == [text]
    assert read_texts(name, separator="---", warnings=warnings) == [text]
    assert warnings.counts[DataWarning(WarningKind.MISSING_SEPARATOR, detail="---")] == 1


def test_a_very_long_line_is_read_in_bounded_chunks():
    lengths = [len(chunk.text) for chunk in read_chunks(write_file("a.txt", "x" * 5_000_000))]
    assert sum(lengths) == 5_000_000 and max(lengths) < 2**21


@pytest.mark.parametrize(
    ("option", "file"), [("prompt_column", "a.txt"), ("answer_column", "a.pdf"), ("separator", "a.csv")]
)
def test_an_option_for_another_format_is_rejected(option, file):
    with pytest.raises(TinyGPTError, match="does not apply"):
        check_options_apply(ReadOptions(**{option: "x"}), [Path(file)], False, False, False, file)
    check_options_apply(ReadOptions(**{option: "x"}), [Path("a.zip")], False, False, False, "a.zip")


@pytest.mark.parametrize("suffix", ["txt", "html"])
def test_a_project_gutenberg_license_is_reported_once_per_file(suffix):
    boundary = "*** {} OF THE PROJECT GUTENBERG EBOOK A TALE ***".format
    warnings = WarningLog()
    read_texts(write_file(f"a.{suffix}", "An essay about Project Gutenberg."), warnings=warnings)
    assert not warnings.counts
    read_texts(
        write_file(f"a.{suffix}", f"{boundary('START')}\n\nA tale.\n\n{boundary('END')}\n\nTerms."), warnings=warnings
    )
    assert warnings.counts == {DataWarning(WarningKind.GUTENBERG_LICENSE): 1}


# Encodings


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv"])
@pytest.mark.parametrize("variant", ["utf-8", "utf-16-le", "utf-16-be", "crlf", "gz", "zst"])
def test_bom_crlf_and_compression_do_not_change_the_text(suffix, variant):
    text = f"two\nlines {PERSIAN_TEXT.strip()}"
    clean = {"txt": text, "jsonl": json.dumps({"text": text}, ensure_ascii=False), "csv": f'text,id\n"{text}",1\n'}
    name = f"a.{suffix}"
    clean = clean[suffix]
    if variant in ("gz", "zst"):
        name = write_file(f"{name}.{variant}", {"gz": gzip, "zst": zstd}[variant].compress(clean.encode()))
    else:
        write_file(name, clean.replace("\n", "\r\n") if variant == "crlf" else f"\ufeff{clean}".encode(variant))
    assert read_texts(name) == [text]


def test_a_byte_order_mark_overrides_the_encoding_option():
    for name, encoding in (("a", "utf-8-sig"), ("b", "utf-16"), ("c", "cp1256")):
        write_file(f"data/{name}.txt", "سلام".encode(encoding))
    write_file("data/d.txt", "ascii")
    assert read_texts("data", encoding="cp1256") == ["سلام"] * 3 + ["ascii"]
    assert read_texts(write_file("a.txt", "سلام".encode("utf-32")), encoding="utf-32") == ["سلام"]


def test_a_bom_does_not_move_chunk_boundaries(small_chunks):
    clean, marked = (read_chunks(write_file("a.txt", bom + "a " * 200)) for bom in ("", "\ufeff"))
    assert clean == marked and len(clean) > 2


@pytest.mark.parametrize("encoding", ["cp1256", "latin-1", "utf-16-le"])
def test_the_encoding_option_applies_without_a_byte_order_mark(encoding):
    data = "سلام".encode()
    assert read_texts(write_file("a.txt", data), encoding=encoding) == [data.decode(encoding)]


def test_undecodable_text_is_rejected_with_the_file_name_and_the_option():
    truncated = PERSIAN_TEXT.encode() + "س".encode()[:1]
    for data in ("سلام بر تو".encode("cp1256"), "سلام بر تو".encode("utf-16-be"), b"text " * 2000 + b"\0", truncated):
        assert re.search(r"a\.txt.*--encoding", get_read_error(write_file("a.txt", data)))
    message = get_read_error(write_file("a.txt", b"\xef\xbb\xbfcaf\xe9 au lait"))
    assert "byte-order mark" in message and "--encoding" not in message
    assert all("not a supported text encoding" in get_read_error("a.txt", encoding=name) for name in ("nothing", "hex"))


# Directories and paths


def test_a_directory_yields_only_data_files_and_lists_skipped_paths():
    skipped = [".hidden.txt", "Modelfile", "~$draft.docx", "page_files/site.css"]
    for name in ("b.txt", "sub/a.md", *skipped, ".git/config", "run/checkpoints/run.json", "run/README.md"):
        write_file(f"data/{name}", name)
    write_file("data/picture.png", b"\x89PNG\r\n\x1a\n\0\0")
    write_file("data/NOTES", "wide".encode("utf-16"))
    assert read_texts("data") == ["wide", "b.txt", "sub/a.md"]
    assert set(find_sources(["data"]).skipped_paths) == {
        Path("data", index) for index in (*skipped, ".git", "run", "picture.png")
    }
    assert read_texts("data/**/*.md", "data/sub") == ["sub/a.md"]


def test_a_source_listed_twice_is_reported(capsys):
    write_file("data/sub/a.txt", "a")
    assert read_texts("data/**") == ["a"]
    assert not capsys.readouterr().err
    for names in (["data/sub/a.txt"] * 2, ["data", "data/sub/a.txt"], ["data/*/*.txt", "data"]):
        assert read_texts(*names) == ["a"]
        assert f"read once: {Path('data/sub/a.txt')}" in capsys.readouterr().err
    assert find_sources(["user/name", "user/name"]).hub_names == ["user/name"]
    assert "read once: user/name" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a" * 300, "a/" + "b" * 300, "word * " * 500, "a/*/" * 1000, "x" * 10**6, "~no one"])
def test_text_given_as_a_path_gets_a_short_message(name):
    assert len(get_read_error(name)) < 400
