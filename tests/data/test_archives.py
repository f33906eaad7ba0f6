"""Zip and tar archives: their members, unsafe paths and limits."""

import gzip
import os
import tempfile
from compression import zstd
from pathlib import Path

import pytest
from data_support import write_file
from reader_support import (
    build_epub,
    build_tar,
    build_zip,
    get_read_error,
    read_texts,
)

from tinygpt.data.readers import archives
from tinygpt.data.warnings import DataWarning, WarningKind, WarningLog


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz", "tgz", "tar.zst"])
def test_an_archive_is_read_like_its_extracted_directory(suffix):
    members = {
        "z.txt": b"last",
        "کتاب/a.epub": build_epub(["book"]),
        "b/rows.jsonl": b'{"text": "row"}',
        "b/inner.zip": build_zip({"a.html": "<p>page"}),
        "__MACOSX/._z.txt": b"\0",
    }
    data = build_zip(members) if suffix == "zip" else build_tar(members)
    if "zst" in suffix:
        data = zstd.compress(data)
    elif "gz" in suffix:
        data = gzip.compress(data)
    assert read_texts(write_file(f"a.{suffix}", data), warnings=(warnings := WarningLog())) == [
        "page\n",
        "row",
        "last",
        "book\n",
    ]
    assert warnings.file_names == {DataWarning(WarningKind.SKIPPED_ARCHIVE_MEMBER): ["__MACOSX"]}
    assert f"cut.{suffix}" in get_read_error(
        write_file(f"cut.{suffix}", data[: 1100 if suffix == "tar" else len(data) // 2])
    )


def test_an_archive_writes_only_to_its_temporary_directory_and_follows_no_link(monkeypatch, tmp_path):
    write_file("private.txt", "private")
    os.mkdir("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    members = {"../a.txt": b"a", "..\\..\\b.txt": b"b", f"{tmp_path}/c.txt": b"c"}
    write_file("a.zip", build_zip(members))
    write_file("a.tar", build_tar(members | {"link.txt": tmp_path / "private.txt"}))
    assert sorted(read_texts("a.zip")) == sorted(read_texts("a.tar")) == ["a", "b", "c"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "a.zip", "private.txt", "temp"]


def test_an_error_in_a_member_names_the_archive_and_the_member():
    assert str(Path("a.zip/b/c.txt")) in get_read_error(write_file("a.zip", build_zip({"b/c.txt": b"caf\xe9 au lait"})))
    assert "two members" in get_read_error(write_file("a.zip", build_zip({"a.txt": "a", "./a.txt": "b"})))


@pytest.mark.parametrize(("suffix", "build_archive"), [("zip", build_zip), ("tar", build_tar)])
def test_archive_limits_include_nested_archives(monkeypatch, suffix, build_archive):
    nested = build_archive({"a.txt": b"a"})
    for _ in range(2):
        nested = build_archive({f"a.{suffix}": nested})
    assert read_texts(write_file(f"a.{suffix}", nested)) == ["a"]
    assert "limit" in get_read_error(write_file(f"a.{suffix}", build_archive({f"a.{suffix}": nested})))
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 10_000)
    monkeypatch.setattr(archives, "MAX_MEMBER_COUNT", 5)
    inner = build_zip({"a.txt": "a" * 6000})
    assert len(read_texts(write_file(f"a.{suffix}", build_archive({"1.zip": inner})))) == 1
    assert "limit" in get_read_error(write_file(f"a.{suffix}", build_archive({"1.zip": inner, "2.zip": inner})))
    assert "limit" in get_read_error(
        write_file(f"a.{suffix}", build_archive({f"{index}.txt": b"a" for index in range(6)}))
    )
