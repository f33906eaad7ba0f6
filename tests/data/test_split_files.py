"""Directories and archives that have a file for each split."""

import pytest
from data_support import write_file
from reader_support import build_zip

from tinygpt import TinyGPTError
from tinygpt.data.corpus import Corpus, check_read_options
from tinygpt.data.prompts import read_examples
from tinygpt.data.splits import Splits
from tinygpt.options import EvalOptions, ReadOptions, TrainOptions


def write_dataset(names, is_archive=False):
    """Write tables whose answer is their own name, and return the path of the directory or archive."""
    tables = {name: "prompt,answer\n" + "".join(f"{name} {index},{name}\n" for index in range(8)) for name in names}
    if is_archive:
        return write_file("data.zip", build_zip(tables))
    for name, table in tables.items():
        write_file(f"data/{name}", table)
    return "data"


def read_answers(corpus):
    answers = {row.messages[-1]["content"] for row in corpus.read_documents()}
    assert answers == {example.expected["content"] for example in read_examples(corpus)}
    return answers


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize(
    ("training_name", "test_name"),
    [
        ("train.csv", "test.csv"),
        ("a/news_train.csv", "a/news_test.csv"),
        ("train-00000-of-00002.csv", "test-00000-of-00001.csv"),
        ("train/a.csv", "test/b.csv"),
        ("آموزشی.csv", "آزمایشی.csv"),
    ],
)
def test_split_selects_the_files(training_name, test_name, is_archive, capsys):
    data = write_dataset([training_name, test_name, "extra.csv"], is_archive)
    assert read_answers(Splits(data, TrainOptions()).corpus) == {training_name, "extra.csv"}
    assert "1 files skipped" in capsys.readouterr().err

    corpus = Corpus(data, EvalOptions(split="test"))
    check_read_options(corpus.options, corpus)
    assert read_answers(corpus) == {test_name}
    with pytest.raises(TinyGPTError, match="set --split to one of"):
        read_answers(Corpus(data, EvalOptions()))

    splits = Splits(data, TrainOptions(val=data, val_split="test"))
    assert read_answers(splits.corpus) == {training_name, "extra.csv"}
    assert read_answers(splits.validation_corpus) == {test_name}


@pytest.mark.parametrize("is_archive", [False, True])
def test_a_run_of_an_earlier_format_keeps_every_file(is_archive, capsys):
    data = write_dataset(["train.csv", "test.csv"], is_archive)
    assert read_answers(Splits(data, TrainOptions(), version=2).corpus) == {"train.csv", "test.csv"}
    assert "HELD-OUT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "data"),
    [
        (["train.csv", "test.csv"], ["data/train.csv", "data/test.csv"]),
        (["train/a.csv", "test/b.csv"], ["data/train", "data/test"]),
        (["pairs.csv", "test.csv"], "data"),
    ],
)
def test_named_and_unpaired_test_files_are_read_with_a_warning(names, data, capsys):
    write_dataset(names)
    assert read_answers(Corpus(data, ReadOptions())) == set(names)
    assert "HELD-OUT" in capsys.readouterr().err


def test_source_code_and_titles_are_not_splits(capsys):
    names = ["train.py", "test.py", "training.md", "testing.md", "The night train.txt", "A driving test.txt"]
    for name in names:
        write_file(f"data/{name}", name)
    assert len(Corpus("data", ReadOptions()).files) == len(names)
    assert not capsys.readouterr().err
